//! A tensor's checked data on the device, from which it is made dense any number of times.
//!
//! The upload prepares the launches of every shard. Each later materialization only queues them, and
//! sends nothing more to the device.

use std::{ops::Range, sync::OnceLock};

use cubecl::server::Handle;

use super::{
    Gpu, GpuTensor, Shard,
    array::{DeviceArray, padded},
    launch::Launch,
    quantize::{BlockGrid, Encoding},
    rows::RowWindow,
    tensor::Faults,
    upload::Inputs,
};
use crate::{
    DType, Error, Formula, Operand, Quantization, Result,
    gpu::choice::LAUNCH_LIMIT,
    layout::{self, Layout, Region, Step, bands, bytes, count, extents, grid_shape},
    plan::Gather,
    values::rule::Rule,
};

/// A sparse tensor is uploaded in windows of its dense form, however few entries they have.
const MOST_WINDOWS: u128 = 1 << 14;

/// A tensor on the device that is still sparse. See [`Tensor::upload`](crate::Tensor::upload).
pub struct Resident {
    pub(super) gpu: Gpu,
    shape: Vec<u64>,
    pub(super) dtype: DType,
    /// Where each shard lies, in order.
    regions: Vec<Region>,
    parts: Vec<ShardWork>,
    formula: Option<Quantization>,
    /// The word for faults, once a result has had none. No later one can, so it is not read again.
    faultless: OnceLock<Option<Faults>>,
    row_windows: OnceLock<Option<Vec<RowWindow>>>,
}

enum ShardWork {
    /// One shard, with the operands of its codes if it has codes.
    Moved(Vec<Launch>, Option<Formula<DeviceArray>>),
    /// Shards that share a grid of scales, each with its region in that grid's part of the tensor.
    Quantized(BlockGrid, Vec<(Region, Vec<Encoding>)>),
}

/// Kernels need an axis to run along.
fn at_least_1d(gather: &Gather) -> Gather {
    if gather.shape().is_empty() {
        gather.clone().then(&Step::Reshape(vec![1]))
    } else {
        gather.clone()
    }
}

impl Gpu {
    /// Cuts `shape` into shards whose elements, at `bits` each, fit in a buffer.
    pub(super) fn shards(&self, shape: &[u64], dtype: DType, bits: usize) -> Result<Vec<Region>> {
        self.reserve_dense(shape, dtype).map(|()| self.cut(shape, dtype, bits))
    }

    pub(crate) fn reserve_dense(&self, shape: &[u64], dtype: DType) -> Result<()> {
        self.reserve(bytes(&padded(shape, dtype), dtype.lane()))
    }

    /// [`shards`](Self::shards), whether or not the device can hold them.
    fn cut(&self, shape: &[u64], dtype: DType, bits: usize) -> Vec<Region> {
        let (padded, dtype) = (padded(shape, dtype), dtype.lane());
        let mut unit = vec![1; shape.len()];
        unit.last_mut().into_iter().for_each(|last| *last = (32 / dtype.bits() as u64).max(1));
        let cut = |band: Region| {
            band.into_iter()
                .zip(shape)
                .map(|(range, &extent)| range.start..range.end.min(extent))
                .collect()
        };
        bands(&padded, self.limit * 8 / bits as u64, &unit).map(cut).collect()
    }

    /// Launches that write the view to a buffer of shape `padded`.
    pub(super) fn launches(&self, gather: &Gather, padded: &[u64]) -> Result<Vec<Launch>> {
        let windows = at_least_1d(gather);
        let inputs = |region: &Region| Inputs::upload(self, &windows.window(region));
        Launch::covering(self, (&gather.shape(), padded), gather.dtype(), inputs)
    }

    /// The values of a plan that is a view, with strides over them; `None` if no buffer holds them.
    pub(crate) fn upload_view(&self, gather: &Gather) -> Result<Option<GpuTensor>> {
        let (bounds, dtype) = (gather.layout.bounds(), gather.dtype());
        if bytes(&extents(&bounds), dtype) > self.limit.into() {
            return Ok(None);
        }
        let values = DeviceArray::new(
            self.upload(&gather.layers()[0].slices()?)?,
            dtype,
            gather.layout.positions_in_bounds(),
        );
        Ok(Some(GpuTensor::single(self, values, None)))
    }

    /// Uploads a tensor's elements, and makes its operands dense on their grids.
    pub(crate) fn upload_parts(
        &self,
        elements: &Gather,
        formula: Option<&Formula<Gather>>,
    ) -> Result<Resident> {
        let (shape, dtype) = (elements.shape(), elements.declared());
        // If an operand does not fit in one buffer, a shard may need one of its elements for each code.
        let operands = formula.into_iter().flat_map(Formula::operands).map(|(_, operand)| operand);
        let oversized = operands.filter(|operand| {
            bytes(&compact(operand).0.shape(), operand.dtype()) > self.limit.into()
        });
        let widest =
            oversized.fold(dtype.lane().bits(), |bits, operand| bits.max(operand.dtype().bits()));
        // Rows can be taken from a sparse tensor that the device could never hold dense.
        if !elements.storage.is_sparse() || formula.is_some() {
            self.reserve_dense(&shape, dtype)?;
        } else if elements.count() > MOST_WINDOWS * u128::from(self.limit.min(LAUNCH_LIMIT)) {
            return Err(Error::too_large(format!(
                "the shape {shape:?} has too many elements for a device, stored or not; upload a slice"
            )));
        }
        let regions = self.cut(&shape, dtype, widest);
        let part = |region: &Region| {
            let gpu = self.for_one_upload();
            let operand = |_, operand: &Gather| gpu.dense_operand(&operand.window(region));
            let operands = formula.map(|formula| formula.try_map(operand)).transpose()?;
            let launches =
                gpu.launches(&elements.window(region), &padded(&extents(region), dtype))?;
            Ok(ShardWork::Moved(launches, operands))
        };
        let parts = regions.iter().map(part).collect::<Result<_>>()?;
        let formula = formula.map(|formula| formula.map(|_, operand| operand.as_operand()));
        Ok(Resident::new(self, (shape, dtype), regions, parts, formula))
    }

    /// An operand in a buffer of its own, where its elements lie flat.
    fn dense_operand(&self, operand: &Gather) -> Result<DeviceArray> {
        let (compact, layout) = compact(operand);
        let handle = self.allocate(bytes(&compact.shape(), compact.dtype()) as u64);
        let launches = self.launches(&compact, &compact.shape())?;
        launches.iter().for_each(|launch| launch.run(self, &handle, None));
        Ok(DeviceArray::new(handle, compact.declared(), layout.positions_in(&compact.shape())))
    }

    /// Uploads `float32` values, to be quantized by `rule` each time that they are made dense.
    pub(crate) fn upload_quantized(
        &self,
        gather: &Gather,
        rule: &Rule,
        block: &[u64],
    ) -> Result<Resident> {
        let (shape, dtype) = (gather.shape(), rule.recipe.dtype);
        self.reserve_dense(&shape, dtype)?;
        let operand = |dtype, block: &[u64]| Operand {
            dtype,
            block: Some(Layout::blocks(&shape, block).grain()),
        };
        let formula =
            rule.formula(|_, dtype| operand(dtype, block), |_| operand(DType::F32, &shape));
        let block = if block.is_empty() { &[1] } else { block };
        let gather = at_least_1d(gather);
        let grid = grid_shape(&gather.shape(), block);
        // A part is as many whole blocks as fit in one buffer of scales.
        let (mut regions, mut parts) = (Vec::new(), Vec::new());
        for blocks in
            bands(&grid, (self.limit / 4).min(LAUNCH_LIMIT) / rule.recipe.fit.keys() as u64, &[])
        {
            let scale = |((range, block), extent): ((&Range<u64>, &u64), u64)| {
                range.start * block..(range.end * block).min(extent)
            };
            let region: Region = blocks.iter().zip(block).zip(gather.shape()).map(scale).collect();
            let (part, grid) = (
                gather.window(&region),
                BlockGrid {
                    rule: rule.clone(),
                    block: block.to_vec(),
                    extents: extents(&region),
                    shape: extents(&blocks),
                },
            );
            let mut shards = Vec::new();
            for shard in self.shards(&part.shape(), dtype, dtype.lane().bits())? {
                let origin = layout::corner(&shard);
                let placed = shard
                    .iter()
                    .zip(&region)
                    .map(|(shard, part)| part.start + shard.start..part.start + shard.end);
                regions.push(placed.take(shape.len()).collect());
                let encodings = grid.encodings(self, &part.window(&shard), &origin)?;
                shards.push((shard, encodings));
            }
            parts.push(ShardWork::Quantized(grid, shards));
        }
        Ok(Resident::new(self, (shape, dtype), regions, parts, Some(formula)))
    }
}

/// The fewest elements of an operand that serve a view, and its layout over them: those stored
/// within its bounds, or else its own grid.
fn compact(operand: &Gather) -> (Gather, Layout) {
    let (bounds, block) = (operand.layout.bounds(), operand.layout.grain());
    let (layout, view) = match count(extents(&bounds)) < operand.layout.grid_size() {
        true => (
            Layout::identity(&operand.storage.shape).window(&bounds),
            operand.layout.clone().relative_to(&bounds),
        ),
        false => (operand.layout.sampled(&block), Layout::blocks(&operand.shape(), &block)),
    };
    (Gather { layout, ..operand.clone() }, view)
}

impl Resident {
    fn new(
        gpu: &Gpu,
        (shape, dtype): (Vec<u64>, DType),
        regions: Vec<Region>,
        parts: Vec<ShardWork>,
        formula: Option<Quantization>,
    ) -> Self {
        let (faultless, row_windows) = Default::default();
        Self { gpu: gpu.clone(), shape, dtype, regions, parts, formula, faultless, row_windows }
    }

    /// The windows, and the operands if the elements are codes. `None` if a window cuts a row, or if
    /// rows can only be had from the whole result.
    pub(super) fn row_windows(&self) -> Option<(&[RowWindow], Option<&Formula<DeviceArray>>)> {
        let find = || {
            let mut windows = Vec::<RowWindow>::new();
            for part in &self.parts {
                let ShardWork::Moved(launches, _) = part else { return None };
                for launch in launches {
                    let first = windows.last().map_or(0, RowWindow::end);
                    windows.push(RowWindow::new(&self.gpu, launch, first, &self.shape)?);
                }
            }
            Some(windows)
        };
        let formula = match &self.parts[..] {
            [ShardWork::Moved(_, formula)] => formula.as_ref(),
            _ if self.formula.is_some() => return None,
            _ => None,
        };
        Some((self.row_windows.get_or_init(find).as_deref()?, formula))
    }

    /// The device.
    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    /// The shape of the dense tensor.
    pub fn shape(&self) -> &[u64] {
        &self.shape
    }

    /// Makes the tensor dense in new buffers.
    pub fn materialize(&self) -> Result<GpuTensor> {
        self.gpu.together(|| {
            let mut dense = self.enqueue()?;
            let faults = dense.faults.clone();
            dense.faults.take_if(|_| self.faultless.get().is_some());
            dense.finished().inspect(|_| _ = self.faultless.set(faults))
        })
    }

    /// The same, but only queues the work.
    pub(super) fn enqueue(&self) -> Result<GpuTensor> {
        self.gpu.reserve_dense(&self.shape, self.dtype)?;
        let mut dense = GpuTensor::allocate(&self.gpu, self.dtype, &self.shape, &self.regions)?;
        dense.faults = self.faultless.get().cloned().flatten();
        self.enqueue_into(&mut dense).map(|()| dense)
    }

    /// Makes the tensor dense in the buffers of `target`: an earlier result, or the caller's own from
    /// [`GpuTensor::from_handle`]. Operands get buffers of their own.
    pub fn materialize_into(&self, target: &mut GpuTensor) -> Result<()> {
        target.faults = None;
        self.enqueue_into(target)?;
        target.wait()
    }

    /// Like [`materialize_into`](Self::materialize_into), but only queues the work. Its errors come
    /// from [`GpuTensor::wait`].
    pub fn enqueue_into(&self, target: &mut GpuTensor) -> Result<()> {
        let outputs = target.outputs(self.dtype, &self.shape, &self.regions)?;
        target.formula_across_shards = self.formula.clone().filter(|_| self.regions.len() > 1);
        let mut next = 0;
        for part in &self.parts {
            match part {
                ShardWork::Moved(launches, formula) => {
                    target.run(&outputs[next], launches);
                    target.shards[next].formula = formula.clone();
                    next += 1;
                }
                ShardWork::Quantized(grid, encodings) => {
                    let faults = target.faults();
                    let shards: &mut [Shard] = &mut target.shards[next..][..encodings.len()];
                    let work: Vec<_> = encodings
                        .iter()
                        .zip(&outputs[next..])
                        .map(|((_, encodings), output)| (&encodings[..], output))
                        .collect();
                    let formula = grid.run(&self.gpu, &work, &faults);
                    for (shard, (region, _)) in shards.iter_mut().zip(encodings) {
                        let steps = [Step::Slice(region.clone()), Step::Reshape(shard.shape())];
                        shard.formula =
                            Some(formula.map(|_, all| all.then(&steps[0]).then(&steps[1])));
                    }
                    next += encodings.len();
                }
            }
        }
        self.gpu.start(outputs.iter().map(Handle::size_in_used).sum())
    }
}
