//! A dense tensor on the device.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use binsparse_kernels::output::{FAULT_NOT_FINITE, FAULT_SCALE_RANGE};
use cubecl::server::Handle;

use super::{Gpu, launch::Launch, plane::Plane};
use crate::{
    DType, Error, Packing, Result, Strided, Unit, ViewOp,
    layout::{self, Region, Step, extents, grid_shape, view_methods},
    values::scheme::{not_finite, scale_out_of_range},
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
    /// The block of the scales, which no one of several shards can tell.
    pub(super) block_across_shards: Option<Vec<u64>>,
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
    pub(super) values: Plane,
    pub(super) scales: Option<Plane>,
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

    /// The buffer of its scales, which lie in it by a layout of their own. See [`GpuTensor::scales`].
    pub fn scales_handle(&self) -> Option<&Handle> {
        self.scales.as_ref().map(|scales| &scales.handle)
    }

    /// Where its elements lie in the buffer, if strides can say so.
    pub fn strided(&self) -> Option<Strided> {
        self.values.layout.strided_view()
    }

    /// Its physical shape and strides, if its elements lie in whole units.
    pub fn packing(&self, unit: Unit) -> Option<Packing> {
        Packing::from_logical(self.values.dtype, unit, &self.strided()?).ok()
    }

    pub(super) fn region(&self) -> Region {
        self.corner.iter().zip(self.shape()).map(|(&start, extent)| start..start + extent).collect()
    }
}

impl GpuTensor {
    pub(super) fn single(gpu: &Gpu, values: Plane, scales: Option<Plane>) -> Self {
        let shape = values.layout.shape();
        Self {
            gpu: gpu.clone(),
            shards: vec![Shard { corner: vec![0; shape.len()], values, scales }],
            shape,
            faults: None,
            block_across_shards: None,
        }
    }

    pub(super) fn allocate(
        gpu: &Gpu,
        dtype: DType,
        shape: &[u64],
        regions: &[Region],
    ) -> Result<Self> {
        let shard = |region: &Region| {
            let values = Plane::allocate(gpu, dtype, &extents(region));
            gpu.check(&values.handle)?;
            Ok(Shard { corner: layout::corner(region), values, scales: None })
        };
        let shards = regions.iter().map(shard).collect::<Result<_>>()?;
        Ok(Self {
            gpu: gpu.clone(),
            shape: shape.to_vec(),
            shards,
            faults: None,
            block_across_shards: None,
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

    /// The type of the elements in the buffers: of the codes, if the tensor is quantized.
    pub fn dtype(&self) -> DType {
        self.shards[0].values.dtype
    }

    /// The type of the scales, if the tensor is quantized.
    pub fn scale_type(&self) -> Option<DType> {
        self.shards[0].scales.as_ref().map(|scales| scales.dtype)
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
        let Shard { values, scales, .. } = self.shards.get(index)?.clone();
        Some(Self { faults: self.faults.clone(), ..Self::single(&self.gpu, values, scales) })
    }

    /// Applies a view operation to a tensor of one shard.
    pub fn view(&self, op: &ViewOp) -> Result<Self> {
        self.then(&Step::check(op, &self.shape)?)
    }

    view_methods!();

    pub(crate) fn then(&self, step: &Step) -> Result<Self> {
        let Shard { values, scales, .. } = self.only_shard()?;
        let view = Self::single(
            &self.gpu,
            values.then(step),
            scales.as_ref().map(|scales| scales.then(step)),
        );
        Ok(Self { faults: self.faults.clone(), ..view })
    }

    /// The buffers to write a result to, if the tensor can take it.
    pub(super) fn outputs(
        &mut self,
        dtype: DType,
        shape: &[u64],
        regions: &[Region],
    ) -> Result<Vec<Handle>> {
        self.faults.take_if(|faults| faults.reported.load(Relaxed));
        let same_shards = self.shards.iter().map(Shard::region).eq(regions.iter().cloned());
        if (self.dtype(), self.shape()) == (dtype, shape) && same_shards {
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
            self.dtype(),
            self.shape,
            self.shards.len()
        )))
    }

    pub(super) fn faults(&mut self) -> Handle {
        let fresh = || Faults {
            word: self.gpu.client().create_from_slice(&[0; 4]),
            reported: Arc::default(),
        };
        self.faults.get_or_insert_with(fresh).word.clone()
    }

    pub(super) fn run(&mut self, output: &Handle, launches: &[Launch]) {
        let faults = launches.iter().any(Launch::dequantizes).then(|| self.faults());
        launches.iter().for_each(|launch| launch.run(&self.gpu, output, faults.as_ref()));
    }

    /// Waits for the queued work on the tensor, and reports whatever went wrong in it.
    pub fn wait(&self) -> Result<()> {
        self.gpu.wait(
            self.shards
                .iter()
                .flat_map(|shard| [shard.handle()].into_iter().chain(shard.scales_handle())),
        )?;
        let Some(faults) = &self.faults else { return Ok(()) };
        let found = u32::from(self.gpu.download(&faults.word)?[0]);
        faults.reported.store(found != 0, Relaxed);
        match (found, self.scale_type()) {
            (0, _) => Ok(()),
            (faults, _) if faults & FAULT_NOT_FINITE != 0 => Err(not_finite()),
            (faults, Some(scale_type)) if faults & FAULT_SCALE_RANGE != 0 => {
                Err(scale_out_of_range(scale_type))
            }
            _ => Err(Error::request(format!(
                "cannot convert a value to {}: it is out of range",
                self.dtype()
            ))),
        }
    }

    /// The coarsest block that the rules give within which all elements share a scale, if the
    /// tensor is quantized.
    pub fn scale_block(&self) -> Option<Vec<u64>> {
        match &self.shards[..] {
            [only] => only.scales.as_ref().map(|scales| scales.layout.grain()),
            _ => self.block_across_shards.clone(),
        }
    }

    /// A view of the scales on the grid of `block`, which is [`scale_block`](Self::scale_block) or
    /// divides it.
    pub fn scales(&self, block: &[u64]) -> Result<Self> {
        let coarsest =
            self.scale_block().ok_or_else(|| Error::request("the tensor has no scales"))?;
        let refines = |axis: usize| {
            block[axis] > 0
                && (coarsest[axis] >= self.shape[axis]
                    || coarsest[axis].is_multiple_of(block[axis]))
        };
        if block.len() != coarsest.len() || !(0..block.len()).all(refines) {
            return Err(Error::request(format!(
                "the scales change within blocks of {block:?}; their block is {coarsest:?}"
            )));
        }
        let block: Vec<u64> = block
            .iter()
            .zip(&self.shape)
            .map(|(&block, &extent)| block.min(extent.max(1)))
            .collect();
        // Each scale comes from the shard that has the first element of its block.
        let sample = |shard: &Shard| {
            let corner = grid_shape(&shard.corner, &block);
            let starts = |(axis, extent): (usize, u64)| {
                let skipped = corner[axis] * block[axis] - shard.corner[axis];
                (skipped < extent.max(1)).then_some(skipped..extent)
            };
            let region =
                shard.shape().into_iter().enumerate().map(starts).collect::<Option<_>>()?;
            let scales = shard.scales.as_ref()?.then(&Step::Slice(region));
            let values = Plane { layout: scales.layout.sampled(&block), ..scales };
            Some(Shard { corner, values, scales: None })
        };
        let block_across_shards = None;
        Ok(Self {
            block_across_shards,
            shape: grid_shape(&self.shape, &block),
            shards: self.shards.iter().filter_map(sample).collect(),
            ..self.clone()
        })
    }
}
