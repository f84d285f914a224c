//! A dense tensor on the device.

use binsparse_kernels::output::{FAULT_NOT_FINITE, FAULT_SCALE_RANGE};
use cubecl::server::Handle;

use super::{
    Gpu,
    inputs::Inputs,
    launch::{Launch, Placement},
    plane::{Plane, bytes, padded},
};
use crate::{
    Buffer, DType, Dense, Error, Packing, Result, ScaleGrid, Strided, Unit, ViewOp, bits,
    layout::{Layout, Region, Step, count, extents, row_major, split, view_methods},
    memory,
    packing::grid_shape,
    plan::LAUNCH_LIMIT,
    scheme::{not_finite, scale_out_of_range},
};

/// A dense tensor on a device: one [`Shard`], or several if it is larger than a buffer.
///
/// View operations only change metadata, for packed and quantized tensors too, and lose nothing.
/// [`contiguous`](Self::contiguous) then moves the elements in one pass.
#[derive(Clone, Debug)]
pub struct GpuTensor {
    gpu: Gpu,
    shape: Vec<u64>,
    pub(super) shards: Vec<Shard>,
    /// The word in which kernels report values that they could not convert.
    pub(super) faults: Option<Handle>,
    /// The block of the scales, which no one of several shards can tell.
    pub(super) block_across_shards: Option<Vec<u64>>,
}

/// A box of a [`GpuTensor`] that lies in one buffer.
#[derive(Clone, Debug)]
pub struct Shard {
    corner: Vec<u64>,
    values: Plane,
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

    fn region(&self) -> Region {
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
            Ok(Shard {
                corner: region.iter().map(|range| range.start).collect(),
                values,
                scales: None,
            })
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

    /// Wraps the caller's buffer of row-major elements. Rows of a packed type are whole words.
    pub fn from_handle(gpu: &Gpu, handle: Handle, dtype: DType, shape: &[u64]) -> Result<Self> {
        let too_long = shape.len() > crate::Descriptor::MAX_RANK
            || shape.iter().any(|&extent| extent >= 1 << 62);
        let needed = if too_long {
            u128::MAX
        } else {
            bytes(&padded(shape, dtype), dtype).max(1).div_ceil(4).saturating_mul(4)
        };
        let Some(spare) = u128::from(handle.size_in_used()).checked_sub(needed) else {
            let held = handle.size_in_used();
            return Err(Error::request(format!(
                "{dtype} of shape {shape:?} needs {needed} bytes, and the buffer has {held}"
            )));
        };
        gpu.check(&handle)?;
        Ok(Self::single(gpu, Plane::rows(handle.offset_end(spare as u64), dtype, shape), None))
    }

    /// Wraps the caller's buffer of elements at any strides: the inverse of [`Shard::strided`].
    ///
    /// ```
    /// use binsparse::{DType, Gpu, GpuTensor, Strided};
    ///
    /// let gpu = Gpu::new()?;
    /// let handle = gpu.client().create_from_slice(&[0, 0, 1, 0, 2, 0, 3, 0]);
    /// let wrap = |offset| {
    ///     let at = Strided { shape: vec![2], strides: vec![-2], offset };
    ///     GpuTensor::from_strided(&gpu, handle.clone(), DType::U16, &at)
    /// };
    /// assert_eq!(*wrap(3)?.to_dense()?.values, [3, 0, 1, 0]);
    /// assert!(wrap(4).is_err() && wrap(1).is_err()); // past either end
    /// # Ok::<(), binsparse::Error>(())
    /// ```
    pub fn from_strided(gpu: &Gpu, handle: Handle, dtype: DType, at: &Strided) -> Result<Self> {
        gpu.check(&handle)?;
        let held = handle.size_in_used() / 4 * 32 / dtype.bits() as u64;
        // With one byte standing for each element, a packing counts elements.
        let bytes = Packing::new(DType::U8, Unit::U8, at.shape.clone());
        let layout = Packing { offset: at.offset, ..bytes.with_strides(at.strides.clone()) };
        Ok(Self::single(gpu, Plane::new(handle, dtype, layout.layout(held)?), None))
    }

    /// Wraps the caller's packed buffer, and its scales, without a copy.
    pub fn from_packed(
        gpu: &Gpu,
        handle: Handle,
        packing: &Packing,
        scales: Option<ScaleGrid<Handle>>,
    ) -> Result<Self> {
        let words = |handle: &Handle| gpu.check(handle).map(|()| handle.size_in_used() / 4 * 4);
        let layout = packing.layout(words(&handle)?)?;
        let scales = scales.map(|grid| {
            grid.check(packing.dtype, &layout.shape(), words(&grid.data)?)?;
            Ok::<_, Error>(Plane::grid(grid.data, grid.dtype, &layout.shape(), &grid.block))
        });
        let scales = scales.transpose()?;
        Ok(Self::single(gpu, Plane::new(handle, packing.dtype, layout), scales))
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
        self.shards
            .get(index)
            .map(|shard| Self::single(&self.gpu, shard.values.clone(), shard.scales.clone()))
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
            !shard.values.zero_padded && padded(&shard.shape(), self.dtype()) != shard.shape()
        })
    }

    /// The values of a quantized tensor, or of one of scales, as `float32`, `float16` or `bfloat16`.
    pub fn dequantize(&self, dtype: DType) -> Result<Self> {
        self.copied(dtype, true)
    }

    fn copied(&self, dtype: DType, dequantizes: bool) -> Result<Self> {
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
        target.expect(dtype, &self.shape, &regions)?;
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
            target.run(index, &launches);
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
        let (shape, words) = (values.layout.shape(), dtype.bits().div_ceil(32) as u64);
        let (values, scales, mut launches) =
            (values.at_least_1d(), scales.map(Plane::at_least_1d), Vec::new());
        split(&values.layout.shape(), &mut |region| {
            let step = Step::Slice(region.to_vec());
            let small = count(extents(region)) * u128::from(words) <= LAUNCH_LIMIT.into();
            let inputs = small.then(|| {
                Inputs::resident(
                    &values.then(&step),
                    scales.as_ref().map(|scales| scales.then(&step)).as_ref(),
                    dtype,
                )
            });
            let Some(inputs) = inputs.flatten() else { return Ok(false) };
            let corner: Vec<u64> = region.iter().map(|range| range.start).collect();
            launches.push(Launch::new(
                &self.gpu,
                inputs,
                Placement::new(&corner, &shape, &padded(&shape, dtype), words),
            ));
            Ok(true)
        })?;
        Ok(launches)
    }

    pub(super) fn expect(&self, dtype: DType, shape: &[u64], regions: &[Region]) -> Result<()> {
        let same_shards = self.shards.iter().map(Shard::region).eq(regions.iter().cloned());
        if (self.dtype(), self.shape()) == (dtype, shape) && same_shards && self.is_contiguous() {
            return Ok(());
        }
        Err(Error::request(format!(
            "the target must be contiguous {dtype} of shape {shape:?} in {} buffers; it is {} of shape {:?} in {}",
            regions.len(),
            self.dtype(),
            self.shape,
            self.shards.len()
        )))
    }

    pub(super) fn faults(&mut self) -> Handle {
        self.faults.get_or_insert_with(|| self.gpu.client().create_from_slice(&[0; 4])).clone()
    }

    pub(super) fn run(&mut self, shard: usize, launches: &[Launch]) {
        let faults = launches.iter().any(|launch| launch.dequantizes()).then(|| self.faults());
        launches
            .iter()
            .for_each(|launch| launch.run(&self.gpu, self.shards[shard].handle(), faults.as_ref()));
    }

    /// Waits for the queued work on the tensor, and reports whatever went wrong in it.
    pub fn wait(&self) -> Result<()> {
        self.gpu.wait(
            self.shards
                .iter()
                .flat_map(|shard| [shard.handle()].into_iter().chain(shard.scales_handle())),
        )?;
        let Some(faults) = &self.faults else { return Ok(()) };
        match (u32::from(self.gpu.download(faults)?[0]), self.scale_type()) {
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
