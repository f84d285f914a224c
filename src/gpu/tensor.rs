//! A dense tensor on the device.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use binsparse_kernels::output::FAULT_NOT_FINITE;
use cubecl::server::Handle;

use super::{Gpu, array::DeviceArray, launch::Launch};
use crate::{
    DType, Detail, Error, Formula, Packing, Quantization, Result, Role, Strided, Unit, ViewOp,
    layout::{self, Region, Step, extents, view_methods},
    values::scheme::not_finite,
};

/// A dense tensor on a device: one [`Shard`], or several if it is larger than a buffer.
///
/// View operations only change metadata, for packed and quantized tensors too, and lose nothing.
/// [`contiguous`](Self::contiguous) then moves the elements in one pass.
#[derive(Clone, Debug)]
pub struct GpuTensor {
    pub(super) gpu: Gpu,
    pub(super) shape: Vec<u64>,
    pub(super) shards: Vec<Shard>,
    /// The word in which kernels report values that they could not convert.
    pub(super) faults: Option<Faults>,
    /// The formula with its operands' blocks, which no one of several shards can tell.
    pub(super) formula_across_shards: Option<Quantization>,
}

#[derive(Clone, Debug)]
pub(super) struct Faults {
    word: Handle,
    /// Once a fault is reported, the next job that writes the tensor starts afresh.
    reported: Arc<AtomicBool>,
}

/// A box of a [`GpuTensor`] that lies in one buffer.
#[derive(Clone, Debug)]
pub struct Shard {
    pub(super) corner: Vec<u64>,
    pub(super) values: DeviceArray,
    pub(super) formula: Option<Formula<DeviceArray>>,
}

impl Shard {
    /// The coordinates of its first element in the tensor.
    pub fn corner(&self) -> &[u64] {
        &self.corner
    }

    /// Its logical shape.
    pub fn shape(&self) -> Vec<u64> {
        self.values.layout.shape()
    }

    /// The buffer of its values, or of its codes.
    pub fn handle(&self) -> &Handle {
        &self.values.handle
    }

    /// The buffer of an operand, which lies in it by a layout of its own. See [`GpuTensor::operand`].
    pub fn operand_handle(&self, role: Role) -> Option<&Handle> {
        Some(&self.formula.as_ref()?.get(role)?.handle)
    }

    /// Where its elements lie in the buffer, if strides can say so.
    pub fn strided(&self) -> Option<Strided> {
        self.values.layout.strided_view()
    }

    /// Its physical shape and strides, if its elements lie in whole units.
    pub fn packing(&self, unit: Unit) -> Option<Packing> {
        Packing::from_logical(self.values.dtype, unit, &self.strided()?).ok()
    }

    /// The elements and their formula after a view operation.
    pub(super) fn then(&self, step: &Step) -> (DeviceArray, Option<Formula<DeviceArray>>) {
        let view = |formula: &Formula<DeviceArray>| formula.map(|_, operand| operand.then(step));
        (self.values.then(step), self.formula.as_ref().map(view))
    }

    pub(super) fn region(&self) -> Region {
        self.corner.iter().zip(self.shape()).map(|(&start, extent)| start..start + extent).collect()
    }
}

impl GpuTensor {
    pub(super) fn single(
        gpu: &Gpu,
        values: DeviceArray,
        formula: Option<Formula<DeviceArray>>,
    ) -> Self {
        let shape = values.layout.shape();
        Self {
            gpu: gpu.clone(),
            shards: vec![Shard { corner: vec![0; shape.len()], values, formula }],
            shape,
            faults: None,
            formula_across_shards: None,
        }
    }

    pub(super) fn allocate(
        gpu: &Gpu,
        dtype: DType,
        shape: &[u64],
        regions: &[Region],
    ) -> Result<Self> {
        let shard = |region: &Region| {
            let values = DeviceArray::allocate(gpu, dtype, &extents(region));
            gpu.check(&values.handle)?;
            Ok(Shard { corner: layout::corner(region), values, formula: None })
        };
        let shards = regions.iter().map(shard).collect::<Result<_>>()?;
        Ok(Self {
            gpu: gpu.clone(),
            shape: shape.to_vec(),
            shards,
            faults: None,
            formula_across_shards: None,
        })
    }

    /// The device.
    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    /// The logical shape.
    pub fn shape(&self) -> &[u64] {
        &self.shape
    }

    /// The logical type, which is `float32` if the tensor is quantized.
    pub fn dtype(&self) -> DType {
        if self.is_quantized() { DType::F32 } else { self.element_type() }
    }

    /// The type that the elements are kept in: that of the codes, if the tensor is quantized. The
    /// buffers hold its [lane](DType::lane).
    pub fn element_type(&self) -> DType {
        self.shards[0].values.declared
    }

    /// Whether the elements are codes, whose values come from a [`formula`](Self::formula).
    pub fn is_quantized(&self) -> bool {
        self.shards[0].formula.is_some()
    }

    /// The shards, which cut the tensor along its outer axes.
    pub fn shards(&self) -> &[Shard] {
        &self.shards
    }

    /// The one shard of a tensor that fits in a buffer.
    pub fn only_shard(&self) -> Result<&Shard> {
        match &self.shards[..] {
            [only] => Ok(only),
            shards => Err(Error::request(format!(
                "the tensor lies in {} buffers; work on each `shard`, or apply views before `to_gpu`",
                shards.len()
            ))),
        }
    }

    /// One shard as a tensor of its own.
    pub fn shard(&self, index: usize) -> Option<Self> {
        let Shard { values, formula, .. } = self.shards.get(index)?.clone();
        Some(Self { faults: self.faults.clone(), ..Self::single(&self.gpu, values, formula) })
    }

    /// Applies a view operation to a tensor of one shard.
    pub fn view(&self, op: &ViewOp) -> Result<Self> {
        self.then(&Step::check(op, &self.shape)?)
    }

    view_methods!();

    pub(crate) fn then(&self, step: &Step) -> Result<Self> {
        let (values, formula) = self.only_shard()?.then(step);
        Ok(Self { faults: self.faults.clone(), ..Self::single(&self.gpu, values, formula) })
    }

    /// The buffers to write a result to, if the tensor can take it.
    pub(super) fn outputs(
        &mut self,
        dtype: DType,
        shape: &[u64],
        regions: &[Region],
    ) -> Result<Vec<Handle>> {
        super::fault::check_not_forked()?;
        self.faults.take_if(|faults| faults.reported.load(Relaxed));
        let same_shards = self.shards.iter().map(Shard::region).eq(regions.iter().cloned());
        if (self.element_type().lane(), self.shape()) == (dtype.lane(), shape) && same_shards {
            self.shards.iter_mut().for_each(|shard| shard.values.declared = dtype);
            let outputs: Option<_> =
                self.shards.iter().map(|shard| shard.values.output()).collect();
            return outputs.ok_or_else(|| {
                Error::request(
                    "the target is a view that is not contiguous, or that ends inside a word",
                )
            });
        }
        Err(Error::request(format!(
            "the target must be {dtype} of shape {shape:?} in {} buffers; it is {} of shape {:?} in {}",
            regions.len(),
            self.element_type(),
            self.shape,
            self.shards.len()
        ))
        .with(match self.shape == shape {
            true => Detail::Type { expected: dtype, found: self.element_type() },
            false => Detail::Shape { shape: self.shape.clone() },
        }))
    }

    pub(super) fn faults(&mut self) -> Handle {
        let fresh = || Faults { word: self.gpu.send_words(&[0]), reported: Arc::default() };
        self.faults.get_or_insert_with(fresh).word.clone()
    }

    pub(super) fn run(&mut self, output: &Handle, launches: &[Launch]) {
        let faults = launches.iter().any(Launch::dequantizes).then(|| self.faults());
        launches.iter().for_each(|launch| launch.run(&self.gpu, output, faults.as_ref()));
    }

    /// The tensor once its work has ended without a fault, which no later call need look for again.
    pub(crate) fn finished(self) -> Result<Self> {
        self.wait().map(|()| Self { faults: None, ..self })
    }

    /// Waits for the queued work on the tensor, and reports whatever went wrong in it.
    pub fn wait(&self) -> Result<()> {
        let operands =
            self.shards.iter().flat_map(|shard| &shard.formula).flat_map(Formula::operands);
        let arrays =
            self.shards.iter().map(|shard| &shard.values).chain(operands.map(|(_, array)| array));
        // Queued before the wait, the word's copy needs no wait of its own.
        let word = self.faults.as_ref().map(|faults| self.gpu.start_download(&faults.word));
        self.gpu.wait(arrays.map(|array| &array.handle))?;
        let Some((faults, word)) = self.faults.as_ref().zip(word) else { return Ok(()) };
        let found = u32::from(word?()?[0]);
        faults.reported.store(found != 0, Relaxed);
        match found {
            0 => Ok(()),
            faults if faults & FAULT_NOT_FINITE != 0 => Err(not_finite()),
            _ => Err(Error::request(format!(
                "cannot convert a value to {}: it is out of range",
                self.dtype()
            ))),
        }
    }
}
