//! Moving a dense tensor's elements: on the device, and back to the host.

use super::{
    GpuTensor, Shard,
    inputs::Inputs,
    launch::Launch,
    plane::{Plane, padded},
};
use crate::{
    Buffer, DType, Dense, Error, Result, ScaleGrid,
    format::bits,
    layout::{Layout, Region, Step, bytes, count, row_major},
    system::memory,
};

impl GpuTensor {
    /// Whether the elements are row-major from the buffer's start, with packed rows in whole words.
    pub fn is_contiguous(&self) -> bool {
        self.shards.iter().all(|shard| shard.values.is_rows())
    }

    /// The tensor with contiguous elements: itself, or a copy. Codes do not change, and scales are shared.
    pub fn contiguous(&self) -> Result<Self> {
        if self.is_contiguous() && !self.may_have_dirty_padding() {
            Ok(self.clone())
        } else {
            self.copied(self.dtype(), false)
        }
    }

    /// A slice can leave other codes where a row's padding must be zero.
    fn may_have_dirty_padding(&self) -> bool {
        self.shards.iter().any(|shard| {
            !shard.values.is_whole && padded(&shard.shape(), self.dtype()) != shard.shape()
        })
    }

    /// The values of a quantized tensor, or of one of scales, as `float32`, `float16` or `bfloat16`.
    pub fn dequantize(&self, dtype: DType) -> Result<Self> {
        self.copied(dtype, true)
    }

    fn copied(&self, dtype: DType, dequantizes: bool) -> Result<Self> {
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
                self.gpu.shards(&shard.shape(), dtype, dtype.bits())?.into_iter().map(place),
            );
        }
        let mut copy = Self::allocate(&self.gpu, dtype, &self.shape, &regions)?;
        self.enqueue(&mut copy, dequantizes)?;
        copy.wait().map(|()| copy)
    }

    /// Queues a copy into the contiguous `target`, such as one from [`from_handle`](Self::from_handle).
    /// If its type is another, the values are dequantized. Errors come from [`wait`](Self::wait).
    pub fn enqueue_into(&self, target: &mut Self) -> Result<()> {
        self.enqueue(target, target.dtype() != self.dtype())
    }

    fn enqueue(&self, target: &mut Self, dequantizes: bool) -> Result<()> {
        let (dtype, regions): (_, Vec<_>) =
            (target.dtype(), target.shards.iter().map(Shard::region).collect());
        let outputs = target.outputs(dtype, &self.shape, &regions)?;
        let inputs = self.shards.iter().map(|shard| shard.handle().clone().binding().claim_key());
        for (memory, start, end) in inputs {
            let mut outputs = outputs.iter().map(|output| output.clone().binding().claim_key());
            if outputs.any(|output| output.0 == memory && output.1 < end && start < output.2) {
                return Err(Error::request("the target shares its buffer with the source"));
            }
        }
        if regions.len() > 1 {
            target.block_across_shards = self.scale_block().filter(|_| !dequantizes);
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
                Some((
                    shard.values.then(&step),
                    shard.scales.as_ref().map(|scales| scales.then(&step)),
                ))
            };
            let (values, scales) = self
                .shards
                .iter()
                .find_map(within)
                .ok_or_else(|| Error::request("the target's shards are cut elsewhere"))?;
            let launches = match dequantizes {
                true => self
                    .factors(values, scales.clone(), dtype)
                    .and_then(|(codes, scales)| self.launches(&codes, Some(&scales), dtype))?,
                false => self.launches(&values, None, dtype)?,
            };
            target.run(&outputs[index], &launches);
            target.shards[index].scales = scales.filter(|_| !dequantizes);
        }
        self.gpu.start()
    }

    /// Codes and scales whose product is the tensor; plain scales go with a code of 1.
    fn factors(
        &self,
        values: Plane,
        scales: Option<Plane>,
        dtype: DType,
    ) -> Result<(Plane, Plane)> {
        match scales {
            _ if !matches!(dtype, DType::F32 | DType::F16 | DType::BF16) => Err(Error::request(
                format!("a GPU dequantizes to float32, float16 or bfloat16, not to {dtype}"),
            )),
            Some(scales) => Ok((values, scales)),
            None if DType::SCALES.contains(&values.dtype) => {
                let one = Plane::rows(self.gpu.client().create_from_slice(&[1; 4]), DType::I8, &[]);
                Ok((one.then(&Step::Expand(values.layout.shape())), values))
            }
            None => Err(Error::request(format!(
                "a tensor of {} without scales cannot be dequantized",
                values.dtype
            ))),
        }
    }

    fn launches(
        &self,
        values: &Plane,
        scales: Option<&Plane>,
        dtype: DType,
    ) -> Result<Vec<Launch>> {
        let shape = values.layout.shape();
        let (values, scales) = (values.at_least_1d(), scales.map(Plane::at_least_1d));
        Launch::covering(&self.gpu, (&shape, &padded(&shape, dtype)), dtype, |region| {
            let window = |plane: &Plane| plane.then(&Step::Slice(region.to_vec()));
            Ok(Inputs::resident(&window(&values), scales.as_ref().map(window).as_ref(), dtype))
        })
    }

    /// Reads the tensor back. Codes stay codes, with their scales on a grid.
    pub fn to_dense(&self) -> Result<Dense> {
        let (dtype, size) = (self.dtype(), bytes(&self.shape, self.dtype()));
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
        let grid = |block: Vec<u64>| {
            let Dense { shape, dtype, values, .. } = self.scales(&block)?.to_dense()?;
            Ok::<_, Error>(ScaleGrid { block, shape, dtype, data: values })
        };
        Ok(Dense {
            shape: self.shape.clone(),
            dtype,
            values,
            scales: self.scale_block().map(grid).transpose()?,
        })
    }
}
