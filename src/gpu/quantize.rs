//! Quantizing on the device: one pass measures the blocks, and a second one writes the codes.

use binsparse_kernels::{
    codec::{CodecArgs, EncoderLaunch, NestedLaunch},
    quantize::{BlockAxisLaunch, Codes, GridLaunch, clear, finish_scales},
    scatter::Passes,
};
use cubecl::server::Handle;

use super::{
    Gpu,
    arguments::{GIVEN, buffer, cube, format, units},
    inputs::Inputs,
    launch::{Launch, Placement},
    plane::{Plane, padded},
};
use crate::{
    DType, Result, Scheme,
    gpu::choice::{Job, Kernel, LAUNCH_LIMIT, Nesting},
    layout::{self, Layout, Stage, count, row_major, split},
    plan::Gather,
};

/// The floats that are held at once for a view that tiles cannot read directly.
const SCRATCH_ELEMENTS: u64 = 1 << 24;

/// The blocks of a part of a tensor that shares one buffer of scales.
pub(super) struct Grid {
    pub scheme: Scheme,
    pub block: Vec<u64>,
    /// Each block's largest magnitude counts as this or more.
    pub least: f32,
    /// The part's extents, in elements and in blocks.
    pub extents: Vec<u64>,
    pub shape: Vec<u64>,
}

/// Quantizes one window of a shard.
pub(super) struct Encoding {
    launch: Launch,
    /// The window's corner in the grid's part of the tensor, and its shape.
    corner: Vec<u64>,
    shape: Vec<u64>,
    /// How the blocks lie in the tiles, if none crosses the edge of one.
    nesting: Option<Nesting>,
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
            let local = layout::corner(region);
            let corner: Vec<u64> =
                origin.iter().zip(&local).map(|(origin, local)| origin + local).collect();
            let placement = Placement::new(&local, &shape, &padded(&shape, dtype), 1);
            let (extents, last) = (window.shape(), shape.len() - 1);
            let (block, phase) = local_block(self.block[last], corner[last], extents[last]);
            let plan = |inputs: &Inputs| {
                let job = Job { bits: dtype.bits() as u64, ..inputs.job(gpu, placement) };
                let stages: Option<Vec<&Stage>> =
                    job.layers.iter().map(Layout::single_stage).collect();
                job.scatter(&stages?, Some(block | phase))
            };
            let (feeders, kernel, inputs) = match plan(&inputs).filter(|_| direct) {
                Some(kernel) => (Vec::new(), kernel, inputs),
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
                    let feeder =
                        (Launch::new(gpu, inputs, Placement::START), floats.layers[0].data.clone());
                    (vec![feeder], plan(&floats).expect("a row-major array has tiles"), floats)
                }
            };
            let whole_blocks = (0..=last).all(|axis| {
                let (end, block) = (corner[axis] + extents[axis], self.block[axis]);
                corner[axis].is_multiple_of(block)
                    && (end.is_multiple_of(block) || end == self.extents[axis])
            });
            let nesting = kernel.nesting(&self.block).filter(|_| whole_blocks && self.least == 0.0);
            let launch =
                Launch::of(gpu, Kernel::Scatter(kernel), inputs, placement, dtype.bits() as u64)
                    .fed_by(feeders);
            encodings.push(Encoding { launch, corner, shape: extents, nesting });
            Ok(true)
        })?;
        Ok(encodings)
    }

    /// Queues the work on the shards, each given with its output. Gives the scales.
    pub fn run(&self, gpu: &Gpu, shards: &[(&[Encoding], &Handle)], faults: &Handle) -> Handle {
        let (blocks, scale_type) = (count(&self.shape) as u64, self.scheme.scale_type);
        let (low, high) = self.scheme.codes.range();
        let narrow_bytes =
            if scale_type == DType::F32 { 0 } else { scale_type.bytes(blocks as usize) };
        let run = Run {
            grid: self,
            gpu,
            windows: shards
                .iter()
                .flat_map(|&(all, output)| all.iter().map(move |one| (one, output)))
                .collect(),
            codes: Codes { format: format(self.scheme.codes.dtype()), low, high },
            divisors: gpu.allocate(4 * blocks),
            narrow: gpu.allocate(narrow_bytes as u64),
            faults,
        };
        match run.windows.iter().map(|(encoding, _)| encoding.nesting.as_ref()).collect() {
            Some(nestings) => run.in_one_pass(nestings),
            None => run.in_two_passes(),
        }
        if scale_type == DType::F32 { run.divisors } else { run.narrow }
    }

    fn arguments(&self, Encoding { corner, shape, launch, .. }: &Encoding) -> GridLaunch {
        let strides = row_major(&self.shape);
        let axis = |axis: usize| {
            let (block, phase) = local_block(self.block[axis], corner[axis], shape[axis]);
            BlockAxisLaunch::new(
                launch.fixed.if_small(block).divisor(block),
                GIVEN.number(phase),
                GIVEN.number(strides[axis]),
            )
        };
        let first: u64 =
            (0..shape.len()).map(|axis| corner[axis] / self.block[axis] * strides[axis]).sum();
        GridLaunch::new((0..shape.len()).rev().map(axis).collect(), GIVEN.number(first))
    }
}

/// One quantization of a grid's windows.
struct Run<'a> {
    grid: &'a Grid,
    gpu: &'a Gpu,
    windows: Vec<(&'a Encoding, &'a Handle)>,
    codes: Codes,
    /// Each block's largest magnitude at first, and then its scale as a `float32`.
    divisors: Handle,
    /// The scales in their own type, unless that is `float32`.
    narrow: Handle,
    faults: &'a Handle,
}

impl Run<'_> {
    /// Each tile measures its own blocks.
    fn in_one_pass(&self, nestings: Vec<&Nesting>) {
        let Self { grid, gpu, codes, divisors, faults, .. } = self;
        for (&(encoding, output), nesting) in self.windows.iter().zip(nestings) {
            let (launch, blocks) = (&encoding.launch, nesting.blocks as u32);
            let nested = NestedLaunch::new(
                grid.arguments(encoding),
                launch.fixed.terms(&nesting.to_block),
                launch.fixed.terms(&nesting.to_corner),
                buffer(divisors, 1),
                buffer(faults, 1),
                blocks,
                *codes,
                format(grid.scheme.scale_type),
            );
            launch.feed(gpu, Some(faults));
            launch.scatter(gpu, CodecArgs::QuantizeNested(nested), Passes::Both { blocks }, output);
        }
        if grid.scheme.scale_type != DType::F32 {
            self.finish_scales();
        }
    }

    fn in_two_passes(&self) {
        let Self { grid, gpu, codes, divisors, faults, .. } = self;
        let vectors = units(count(&grid.shape).div_ceil(4) as u64);
        let least = grid.least.to_bits();
        // SAFETY: the kernel checks the length of its buffer.
        unsafe {
            clear::launch_unchecked(gpu.client(), vectors, cube(), buffer(divisors, 4), least)
        };
        for (encoding @ Encoding { launch, .. }, _) in &self.windows {
            launch.feed(gpu, Some(faults));
            let codec = CodecArgs::Measure(grid.arguments(encoding));
            launch.scatter(gpu, codec, Passes::Measure, divisors);
        }
        self.finish_scales();
        let scratch_is_reused = self.windows.len() > 1;
        for (encoding @ Encoding { launch, .. }, output) in &self.windows {
            if scratch_is_reused {
                launch.feed(gpu, Some(faults));
            }
            let encoder = EncoderLaunch::new(grid.arguments(encoding), buffer(divisors, 1), *codes);
            launch.scatter(gpu, CodecArgs::Quantize(encoder), Passes::Place, output);
        }
    }

    fn finish_scales(&self) {
        let (blocks, scale_type) = (count(&self.grid.shape) as u64, self.grid.scheme.scale_type);
        // SAFETY: both buffers have room for `blocks` scales; `float32` ones go only to the first.
        unsafe {
            finish_scales::launch_unchecked(
                self.gpu.client(),
                units((blocks * scale_type.bits() as u64).div_ceil(32)),
                cube(),
                buffer(&self.divisors, 1),
                buffer(&self.narrow, 1),
                buffer(self.faults, 1),
                blocks as u32,
                self.codes,
                format(scale_type),
            );
        }
    }
}

/// A block no longer than the window, and a phase, that give the window the same block edges.
fn local_block(block: u64, corner: u64, extent: u64) -> (u64, u64) {
    let local = block.min(extent);
    (local, local - (block - corner % block).min(local))
}
