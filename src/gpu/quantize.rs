//! Quantizing on the device: one pass measures the blocks, and a second one writes the codes.

use binsparse_kernels::{
    quantize::{BlockAxisLaunch, Codes, GridLaunch, clear, finish_scales},
    scatter::{CodecArgs, EncoderLaunch},
};
use cubecl::server::Handle;

use super::{
    Gpu,
    arguments::{buffer, cube, format, units},
    inputs::Inputs,
    launch::{Launch, Placement},
    plane::{Plane, padded},
};
use crate::{
    DType, Result, Scheme,
    layout::{Layout, Stage, count, row_major, split},
    plan::{Gather, Job, Kernel, LAUNCH_LIMIT},
};

/// The floats that are held at once for a view that tiles cannot read directly.
const SCRATCH_ELEMENTS: u64 = 1 << 24;

/// The blocks of a part of a tensor that shares one buffer of scales.
pub(super) struct Grid {
    pub scheme: Scheme,
    pub block: Vec<u64>,
    pub shape: Vec<u64>,
}

/// Quantizes one window of a shard.
pub(super) struct Encoding {
    /// Writes the window's floats for `launch`, if that cannot read the storage itself.
    feeder: Option<Launch>,
    launch: Launch,
    /// The window's corner in the grid's part of the tensor, and its shape.
    corner: Vec<u64>,
    shape: Vec<u64>,
}

impl Grid {
    /// The launches for the shard at `origin` of the grid's part of the tensor.
    pub fn encodings(&self, gpu: &Gpu, shard: &Gather, origin: &[u64]) -> Result<Vec<Encoding>> {
        let (shape, dtype) = (shard.shape(), self.scheme.codes.dtype());
        let scratch_elements = SCRATCH_ELEMENTS.min(gpu.limit / 4);
        let (mut encodings, mut scratch) = (Vec::new(), None);
        split(&shape, &mut |region| {
            let window = shard.window(region);
            let regular = window.layers().iter().all(|layer| layer.layout.single_stage().is_some());
            let direct = regular
                && !window.dequantizes
                && !window.tests_triangle()
                && window.storage.fill == 0;
            if window.count() > if direct { LAUNCH_LIMIT } else { scratch_elements }.into() {
                return Ok(false);
            }
            let Some(inputs) = Inputs::upload(gpu, &window)? else { return Ok(false) };
            let local: Vec<u64> = region.iter().map(|range| range.start).collect();
            let corner: Vec<u64> =
                origin.iter().zip(&local).map(|(origin, local)| origin + local).collect();
            let placement = Placement::new(&local, &shape, &padded(&shape, dtype), 1);
            let (extents, last) = (window.shape(), shape.len() - 1);
            let (block, phase) = local_block(self.block[last], corner[last], extents[last]);
            let plan = |inputs: &Inputs| {
                let job = Job { bits: dtype.bits() as u64, ..inputs.job(gpu, placement) };
                let stages: Option<Vec<&Stage>> =
                    job.layers.iter().map(Layout::single_stage).collect();
                job.scatter(&stages?, Some(block | phase)).map(Kernel::Scatter)
            };
            let (feeder, kernel, inputs) = match plan(&inputs).filter(|_| direct) {
                Some(kernel) => (None, kernel, inputs),
                None if window.count() > scratch_elements.into() => return Ok(false),
                None => {
                    let floats = scratch.get_or_insert_with(|| {
                        gpu.allocate(4 * shard.count().min(scratch_elements.into()) as u64)
                    });
                    let floats = Inputs::resident(
                        &Plane::rows(floats.clone(), DType::F32, &extents),
                        None,
                        DType::F32,
                    );
                    let floats = floats.expect("the scratch buffer is small");
                    let feeder = Launch::new(gpu, inputs, Placement::new(&[], &[], &[], 1));
                    (Some(feeder), plan(&floats).expect("a row-major array has tiles"), floats)
                }
            };
            let launch = Launch::of(gpu, kernel, inputs, placement, dtype.bits() as u64);
            encodings.push(Encoding { feeder, launch, corner, shape: extents });
            Ok(true)
        })?;
        Ok(encodings)
    }

    /// Queues both passes over the shards, each given with its output. Gives the scales.
    pub fn run(&self, gpu: &Gpu, shards: &[(&[Encoding], &Handle)], faults: &Handle) -> Handle {
        let (blocks, scale_type) = (count(&self.shape) as u64, self.scheme.scale_type);
        let (low, high) = self.scheme.codes.range();
        let codes = Codes { format: format(self.scheme.codes.dtype()), low, high };
        let divisors = gpu.allocate(4 * blocks);
        let narrow = gpu.allocate(if scale_type == DType::F32 {
            0
        } else {
            scale_type.bytes(blocks as usize) as u64
        });
        let feed = |encoding: &Encoding| {
            encoding.feeder.iter().for_each(|feeder| {
                feeder.run(gpu, &encoding.launch.inputs.layers[0].data, Some(faults))
            });
        };
        // SAFETY: the kernel checks the length of its buffer.
        unsafe {
            clear::launch_unchecked(
                gpu.client(),
                units(blocks.div_ceil(4)),
                cube(),
                buffer(&divisors, 4),
            )
        };
        let encodings = || {
            shards.iter().flat_map(|&(encodings, output)| {
                encodings.iter().map(move |encoding| (encoding, output))
            })
        };
        for (encoding, _) in encodings() {
            feed(encoding);
            encoding.launch.scatter(gpu, CodecArgs::Measure(self.arguments(encoding)), &divisors);
        }
        let words = (blocks * scale_type.bits() as u64).div_ceil(32);
        // SAFETY: both buffers have room for `blocks` scales; `float32` ones go only to the first.
        unsafe {
            let (grid, packed) = (buffer(&divisors, 1), buffer(&narrow, 1));
            finish_scales::launch_unchecked(
                gpu.client(),
                units(words),
                cube(),
                grid,
                packed,
                buffer(faults, 1),
                blocks as u32,
                codes,
                format(scale_type),
            );
        }
        let scratch_is_reused = encodings().count() > 1;
        for (encoding, output) in encodings() {
            if scratch_is_reused {
                feed(encoding);
            }
            let encoder = EncoderLaunch::new(self.arguments(encoding), buffer(&divisors, 1), codes);
            encoding.launch.scatter(gpu, CodecArgs::Quantize(encoder), output);
        }
        if scale_type == DType::F32 { divisors } else { narrow }
    }

    fn arguments(&self, Encoding { corner, shape, .. }: &Encoding) -> GridLaunch {
        let strides = row_major(&self.shape);
        let axis = |axis: usize| {
            let (block, phase) = local_block(self.block[axis], corner[axis], shape[axis]);
            BlockAxisLaunch::new(block as u32, phase as u32, strides[axis] as u32)
        };
        let first: u64 =
            (0..shape.len()).map(|axis| corner[axis] / self.block[axis] * strides[axis]).sum();
        GridLaunch::new((0..shape.len()).rev().map(axis).collect(), first as u32)
    }
}

/// A block no longer than the window, and a phase, that give the window the same block edges.
fn local_block(block: u64, corner: u64, extent: u64) -> (u64, u64) {
    let local = block.min(extent);
    (local, local - (block - corner % block).min(local))
}
