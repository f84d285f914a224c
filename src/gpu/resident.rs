//! A tensor's checked data on the device, from which it is made dense any number of times.

use std::ops::Range;

use super::{
    Gpu, GpuTensor, Shard,
    inputs::Inputs,
    launch::Launch,
    plane::{Plane, padded},
    quantize::{Encoding, Grid},
};
use crate::{
    DType, Result, Scheme,
    gpu::choice::LAUNCH_LIMIT,
    layout::{self, Layout, Region, Step, bands, bytes, count, extents, grid_shape},
    plan::Gather,
};

/// A tensor on the device that is still sparse. See [`Tensor::upload`](crate::Tensor::upload).
pub struct Resident {
    gpu: Gpu,
    shape: Vec<u64>,
    dtype: DType,
    /// Where each shard lies, in order.
    regions: Vec<Region>,
    parts: Vec<Work>,
    scale_block: Option<Vec<u64>>,
}

enum Work {
    /// One shard, with the scales of its codes if they have any.
    Moved(Vec<Launch>, Option<Plane>),
    /// Shards that share a grid of scales, each with its region in that grid's part of the tensor.
    Quantized(Grid, Vec<(Region, Vec<Encoding>)>),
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
        let padded = padded(shape, dtype);
        self.reserve(bytes(&padded, dtype))?;
        let mut unit = vec![1; shape.len()];
        unit.last_mut().into_iter().for_each(|last| *last = (32 / dtype.bits() as u64).max(1));
        let cut = |band: Region| {
            band.into_iter()
                .zip(shape)
                .map(|(range, &extent)| range.start..range.end.min(extent))
                .collect()
        };
        Ok(bands(&padded, self.limit * 8 / bits as u64, &unit).map(cut).collect())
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
        let values = Plane::new(
            self.upload(&gather.layers()[0].chain()?)?,
            dtype,
            gather.layout.positions_in_bounds(),
        );
        let view = GpuTensor::single(self, values, None);
        view.wait().map(|()| Some(view))
    }

    pub(crate) fn upload_gather(
        &self,
        gather: &Gather,
        scales: Option<&Gather>,
    ) -> Result<Resident> {
        let (shape, dtype) = (gather.shape(), gather.dtype());
        // At worst, a shard needs one scale for each element.
        let oversized = scales.filter(|scales| {
            bytes(&compact_scales(scales).0.shape(), scales.dtype()) > self.limit.into()
        });
        let regions = self.shards(
            &shape,
            dtype,
            oversized.map_or(0, |scales| scales.dtype().bits()).max(dtype.bits()),
        )?;
        let part = |region: &Region| {
            let scales =
                scales.map(|scales| self.dense_scales(&scales.window(region))).transpose()?;
            Ok(Work::Moved(
                self.launches(&gather.window(region), &padded(&extents(region), dtype))?,
                scales,
            ))
        };
        let parts = regions.iter().map(part).collect::<Result<_>>()?;
        let scale_block = scales.map(|scales| scales.layout.grain());
        Ok(Resident { gpu: self.clone(), shape, dtype, regions, parts, scale_block })
    }

    fn dense_scales(&self, scales: &Gather) -> Result<Plane> {
        let (compact, layout) = compact_scales(scales);
        let plane = Plane::allocate(self, compact.dtype(), &compact.shape());
        self.launches(&compact, &compact.shape())?
            .iter()
            .for_each(|launch| launch.run(self, &plane.handle, None));
        Ok(Plane { layout: layout.positions_in(&compact.shape()), ..plane })
    }

    pub(crate) fn upload_quantized(
        &self,
        gather: &Gather,
        scheme: &Scheme,
        block: &[u64],
        least: f32,
    ) -> Result<Resident> {
        let (shape, dtype) = (gather.shape(), scheme.codes.dtype());
        self.reserve(bytes(&padded(&shape, dtype), dtype))?;
        let block = if block.is_empty() { &[1] } else { block };
        let gather = at_least_1d(gather);
        let grid = grid_shape(&gather.shape(), block);
        // A part is as many whole blocks as fit in one buffer of scales.
        let (mut regions, mut parts) = (Vec::new(), Vec::new());
        for blocks in bands(&grid, (self.limit / 4).min(LAUNCH_LIMIT), &[]) {
            let scale = |((range, block), extent): ((&Range<u64>, &u64), u64)| {
                range.start * block..(range.end * block).min(extent)
            };
            let region: Region = blocks.iter().zip(block).zip(gather.shape()).map(scale).collect();
            let (part, grid) = (
                gather.window(&region),
                Grid {
                    scheme: scheme.clone(),
                    least,
                    block: block.to_vec(),
                    extents: extents(&region),
                    shape: extents(&blocks),
                },
            );
            let mut shards = Vec::new();
            for shard in self.shards(&part.shape(), dtype, dtype.bits())? {
                let origin = layout::corner(&shard);
                let placed = shard
                    .iter()
                    .zip(&region)
                    .map(|(shard, part)| part.start + shard.start..part.start + shard.end);
                regions.push(placed.take(shape.len()).collect());
                let encodings = grid.encodings(self, &part.window(&shard), &origin)?;
                shards.push((shard, encodings));
            }
            parts.push(Work::Quantized(grid, shards));
        }
        Ok(Resident {
            gpu: self.clone(),
            shape,
            dtype,
            regions,
            parts,
            scale_block: Some(block.to_vec()),
        })
    }
}

/// The fewest scales that serve a view, and its layout over them: those stored within its bounds,
/// or else its own grid.
fn compact_scales(scales: &Gather) -> (Gather, Layout) {
    let (bounds, block) = (scales.layout.bounds(), scales.layout.grain());
    let (layout, view) = match count(extents(&bounds)) < scales.layout.grid_size() {
        true => (
            Layout::identity(&scales.storage.shape).window(&bounds),
            scales.layout.clone().relative_to(&bounds),
        ),
        false => (scales.layout.sampled(&block), Layout::blocks(&scales.shape(), &block)),
    };
    (Gather { layout, ..scales.clone() }, view)
}

impl Resident {
    /// The shape of the dense tensor.
    pub fn shape(&self) -> &[u64] {
        &self.shape
    }

    /// Makes the tensor dense in new buffers.
    pub fn materialize(&self) -> Result<GpuTensor> {
        let mut dense = GpuTensor::allocate(&self.gpu, self.dtype, &self.shape, &self.regions)?;
        self.materialize_into(&mut dense).map(|()| dense)
    }

    /// Makes the tensor dense in the buffers of `target`: an earlier result, or the caller's own from
    /// [`GpuTensor::from_handle`]. Scales get a buffer of their own.
    pub fn materialize_into(&self, target: &mut GpuTensor) -> Result<()> {
        target.faults = None;
        self.enqueue_into(target)?;
        target.wait()
    }

    /// Like [`materialize_into`](Self::materialize_into), but only queues the work. Its errors come
    /// from [`GpuTensor::wait`].
    pub fn enqueue_into(&self, target: &mut GpuTensor) -> Result<()> {
        let outputs = target.outputs(self.dtype, &self.shape, &self.regions)?;
        target.block_across_shards = self.scale_block.clone();
        let mut next = 0;
        for part in &self.parts {
            match part {
                Work::Moved(launches, scales) => {
                    target.run(&outputs[next], launches);
                    target.shards[next].scales = scales.clone();
                    next += 1;
                }
                Work::Quantized(grid, encodings) => {
                    let faults = target.faults();
                    let shards: &mut [Shard] = &mut target.shards[next..][..encodings.len()];
                    let work: Vec<_> = encodings
                        .iter()
                        .zip(&outputs[next..])
                        .map(|((_, encodings), output)| (&encodings[..], output))
                        .collect();
                    let scales = Plane::grid(
                        grid.run(&self.gpu, &work, &faults),
                        grid.scheme.scale_type,
                        &grid.extents,
                        &grid.block,
                    );
                    for (shard, (region, _)) in shards.iter_mut().zip(encodings) {
                        shard.scales = Some(
                            scales
                                .then(&Step::Slice(region.clone()))
                                .then(&Step::Reshape(shard.shape())),
                        );
                    }
                    next += encodings.len();
                }
            }
        }
        self.gpu.start()
    }
}
