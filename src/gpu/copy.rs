//! Moving a dense tensor's elements: on the device, and back to the host.

use cubecl::server::Handle;

use super::{
    GpuTensor, Shard,
    array::{DeviceArray, padded},
    formula::FormulaInput,
    launch::Launch,
    upload::Inputs,
};
use crate::{
    Buffer, DType, Dense, Error, Formula, Operand, Result,
    format::bits,
    layout::{Layout, Region, Step, bytes, count, row_major},
    system::memory,
};

impl GpuTensor {
    /// Whether the elements are row-major from the buffer's start, with packed rows in whole words.
    pub fn is_contiguous(&self) -> bool {
        self.shards.iter().all(|shard| shard.values.is_rows())
    }

    /// The tensor with contiguous elements: itself, or a copy. Codes do not change, and operands are shared.
    pub fn contiguous(&self) -> Result<Self> {
        if self.is_contiguous() && !self.may_have_dirty_padding() {
            Ok(self.clone())
        } else {
            self.copy()
        }
    }

    /// The tensor with contiguous elements in a new buffer. Operands are shared.
    pub fn copy(&self) -> Result<Self> {
        self.copied(self.element_type(), false)
    }

    /// A slice can leave other codes where a row's padding must be zero.
    fn may_have_dirty_padding(&self) -> bool {
        self.shards.iter().any(|shard| {
            !shard.values.is_whole && padded(&shard.shape(), self.element_type()) != shard.shape()
        })
    }

    /// The values of a quantized tensor, or of a plain one of a type that codes or operands can have, as
    /// `float32`, `float16` or `bfloat16`.
    pub fn dequantize(&self, dtype: DType) -> Result<Self> {
        self.copied(dtype, true)
    }

    fn copied(&self, dtype: DType, dequantizes: bool) -> Result<Self> {
        self.gpu.together(|| self.copy_and_wait(dtype, dequantizes))
    }

    fn copy_and_wait(&self, dtype: DType, dequantizes: bool) -> Result<Self> {
        if self.faults.is_some() {
            self.wait()?;
        }
        let mut regions = Vec::new();
        for shard in &self.shards {
            let place = |part: Region| {
                part.iter()
                    .zip(&shard.corner)
                    .map(|(range, start)| start + range.start..start + range.end)
                    .collect()
            };
            regions.extend(
                self.gpu.shards(&shard.shape(), dtype, dtype.lane().bits())?.into_iter().map(place),
            );
        }
        let mut copy = Self::allocate(&self.gpu, dtype, &self.shape, &regions)?;
        self.enqueue(&mut copy, dequantizes)?;
        copy.finished()
    }

    /// Queues a copy into the contiguous `target`, such as one from [`from_handle`](Self::from_handle).
    /// If its type is another, the values are dequantized. Errors come from [`wait`](Self::wait).
    pub fn enqueue_into(&self, target: &mut Self) -> Result<()> {
        self.enqueue(target, target.element_type().lane() != self.element_type().lane())
    }

    fn enqueue(&self, target: &mut Self, dequantizes: bool) -> Result<()> {
        let dtype = if dequantizes { target.element_type() } else { self.element_type() };
        if dequantizes {
            self.check_dequantizes(dtype)?;
        }
        let regions: Vec<Region> = target.shards.iter().map(Shard::region).collect();
        let outputs = target.outputs(dtype, &self.shape, &regions)?;
        let inputs = self.shards.iter().map(|shard| shard.handle().clone().binding().claim_key());
        for (memory, start, end) in inputs {
            let mut outputs = outputs.iter().map(|output| output.clone().binding().claim_key());
            if outputs.any(|output| output.0 == memory && output.1 < end && start < output.2) {
                return Err(Error::request("the target shares its buffer with the source"));
            }
        }
        if regions.len() > 1 {
            target.formula_across_shards = self.formula().filter(|_| !dequantizes);
        }
        for (index, region) in regions.iter().enumerate() {
            let within = |shard: &Shard| {
                let inside = |(part, all): (&std::ops::Range<u64>, std::ops::Range<u64>)| {
                    (all.start <= part.start && part.end <= all.end)
                        .then(|| part.start - all.start..part.end - all.start)
                };
                let step = Step::Slice(
                    region.iter().zip(shard.region()).map(inside).collect::<Option<_>>()?,
                );
                Some(shard.then(&step))
            };
            let (values, formula) = self
                .shards
                .iter()
                .find_map(within)
                .ok_or_else(|| Error::request("the target's shards are cut elsewhere"))?;
            let launches = match dequantizes {
                true => {
                    self.launches(&values, Some(&formula.clone().unwrap_or_default()), dtype)?
                }
                false => self.launches(&values, None, dtype.lane())?,
            };
            target.run(&outputs[index], &launches);
            target.shards[index].formula = formula.filter(|_| !dequantizes);
        }
        self.gpu.start(outputs.iter().map(Handle::size_in_used).sum())
    }

    fn check_dequantizes(&self, dtype: DType) -> Result<()> {
        let own = self.element_type();
        Err(Error::request(match dtype {
            _ if !own.is_operand() => {
                format!("a tensor of {own} has no codes, so it cannot be dequantized")
            }
            DType::F32 | DType::F16 | DType::BF16 => return Ok(()),
            _ => format!("a GPU dequantizes to float32, float16 or bfloat16, not to {dtype}"),
        }))
    }

    /// The launches that write `values` as rows of `dtype`, through the `formula` if there is one.
    fn launches(
        &self,
        values: &DeviceArray,
        formula: Option<&Formula<DeviceArray>>,
        dtype: DType,
    ) -> Result<Vec<Launch>> {
        let shape = values.layout.shape();
        Launch::covering(&self.gpu, (&shape, &padded(&shape, dtype)), dtype, |region| {
            let window =
                |array: &DeviceArray| array.at_least_1d().then(&Step::Slice(region.to_vec()));
            let Some(input) = window(values).input() else { return Ok(None) };
            let inputs = Inputs::dense(input, dtype);
            let Some(formula) = formula else { return Ok(Some(inputs)) };
            let formula = FormulaInput::resident(
                &self.gpu,
                values.dtype,
                &formula.map(|_, all| window(all)),
            )?;
            Ok(formula.map(|formula| Inputs { formula: Some(formula), ..inputs }))
        })
    }

    /// Reads the tensor back. Codes stay codes, with each operand on a grid.
    pub fn to_dense(&self) -> Result<Dense> {
        let dtype = self.element_type().lane();
        let size = bytes(&self.shape, dtype);
        memory::reserve(size, "the dense tensor")?;
        self.wait()?;
        let values = Buffer::build(size as u64, "the dense tensor", |out| {
            for shard in self.contiguous()?.shards.iter().filter(|_| size > 0) {
                let (shape, rows) = (shard.shape(), self.gpu.download(shard.handle())?);
                let positions =
                    Layout::identity(&self.shape).window(&shard.region()).positions_in(&self.shape);
                let (from, to) =
                    (row_major(&padded(&shape, dtype)), positions.flattened(1).program());
                let (columns, mut registers) = (shape.last().copied().unwrap_or(1), Vec::new());
                let pitch = from.iter().rev().nth(1).copied().unwrap_or(columns);
                for row in 0..count(&shape) as u64 / columns {
                    let (start, _) = to.run(&[0, row * columns], &mut registers);
                    bits::copy(
                        &rows,
                        (row * pitch) as usize,
                        out,
                        start as usize,
                        columns as usize,
                        dtype.bits(),
                    );
                }
            }
            Ok(())
        })?;
        let grid = |role, operand: &Operand| {
            let block = operand.block.clone().unwrap_or_default();
            self.operand(role)?.to_dense().map(|elements| elements.into_grid(block))
        };
        let formula = self.formula().map(|formula| formula.try_map(grid)).transpose()?;
        Ok(Dense { formula, ..Dense::from_lanes(self.shape.clone(), self.element_type(), values)? })
    }
}
