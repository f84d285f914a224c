//! Quantizing on the device: the blocks are measured, get their scales, and are then encoded.
//!
//! Each step runs through the scatter kernel, so a sparse tensor is quantized from its stored
//! values, and never exists as dense floats. A view that tiles cannot read is first made dense in a
//! scratch buffer, a window at a time.

use binsparse_kernels::{
    codec::{CodecArgs, EncoderLaunch, NestedLaunch},
    number::Number,
    quantize::{
        self as kernel, BlockAxisLaunch, Codes, FitterLaunch, GridLaunch, NarrowingLaunch,
        OffsetsLaunch, clear, fit_blocks,
    },
    scatter::Passes,
};
use cubecl::server::Handle;

use super::{
    Gpu,
    arguments::{GIVEN, buffer, cube, format, units},
    array::{DeviceArray, padded},
    launch::{Launch, Placement},
    upload::Inputs,
};
use crate::{
    DType, Formula, Result,
    gpu::choice::{Job, Kernel, LAUNCH_LIMIT, Nesting},
    layout::{self, Layout, Stage, count, row_major, split},
    plan::Gather,
    values::{
        rule::{Narrowing, Rule, SPAN_END},
        scheme::{Fit, Recipe, Rounding},
    },
};

/// The floats that are held at once for a view that tiles cannot read directly.
const SCRATCH_ELEMENTS: u64 = 1 << 24;

/// The blocks of a part of a tensor that shares one buffer of scales.
pub(super) struct BlockGrid {
    pub rule: Rule,
    pub block: Vec<u64>,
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
    /// How the blocks lie in the tiles, if one launch can both measure and encode them.
    nesting: Option<Nesting>,
}

impl BlockGrid {
    /// The launches for the shard at `origin` of the grid's part of the tensor.
    pub fn encodings(&self, gpu: &Gpu, shard: &Gather, origin: &[u64]) -> Result<Vec<Encoding>> {
        let (shape, dtype) = (shard.shape(), self.rule.recipe.dtype.lane());
        let scratch_elements = SCRATCH_ELEMENTS.min(gpu.limit / 4);
        let (mut encodings, mut scratch) = (Vec::new(), None);
        split(&shape, &mut |region| {
            let window = shard.window(region);
            let direct = self.reads_directly(&window);
            if window.count() > if direct { LAUNCH_LIMIT } else { scratch_elements }.into() {
                return Ok(false);
            }
            let Some(inputs) = Inputs::upload(gpu, &window)? else { return Ok(false) };
            let local = layout::corner(region);
            let corner: Vec<u64> =
                origin.iter().zip(&local).map(|(origin, local)| origin + local).collect();
            let placement = Placement::new(&local, &shape, &padded(&shape, dtype), 1);
            let (extents, last) = (window.shape(), shape.len() - 1);
            // The elements of a run share one scale, so its length must divide both of these. Runs
            // are powers of two, and the lowest set bit of either is the longest that does.
            let (block, phase) = local_block(self.block[last], corner[last], extents[last]);
            let plan = |inputs: &Inputs| {
                let job = Job { bits: dtype.bits() as u64, ..inputs.job(gpu, placement) };
                let stages: Option<Vec<&Stage>> =
                    job.layers.iter().map(Layout::single_stage).collect();
                job.scatter(&stages?, Some(block | phase))
            };
            let (preparations, kernel, inputs) = match plan(&inputs).filter(|_| direct) {
                Some(kernel) => (Vec::new(), kernel, inputs),
                None if window.count() > scratch_elements.into() => return Ok(false),
                None => {
                    let allocate =
                        || gpu.allocate(4 * shard.count().min(scratch_elements.into()) as u64);
                    let floats = DeviceArray::rows(
                        scratch.get_or_insert_with(allocate).clone(),
                        DType::F32,
                        &extents,
                    );
                    let preparation =
                        (Launch::new(gpu, inputs, Placement::START), floats.handle.clone());
                    let floats = Inputs::dense(
                        floats.input().expect("the scratch buffer is small"),
                        DType::F32,
                    );
                    (vec![preparation], plan(&floats).expect("a row-major array has tiles"), floats)
                }
            };
            let nests = self.has_whole_blocks(&corner, &extents) && self.can_nest(gpu, &inputs);
            let nesting = kernel.nesting(&self.block).filter(|_| nests);
            let launch =
                Launch::of(gpu, Kernel::Scatter(kernel), inputs, placement, dtype.bits() as u64);
            encodings.push(Encoding {
                launch: launch.after(preparations),
                corner,
                shape: extents,
                nesting,
            });
            Ok(true)
        })?;
        Ok(encodings)
    }

    /// Whether tiles can take the window's values as they are stored.
    fn reads_directly(&self, window: &Gather) -> bool {
        // A tile neither measures what is not stored, nor gives it any other code than 0.
        let skips_zeros = self.rule.recipe.fit != Fit::Span && self.rule.code_of_zero() == 0;
        // It also measures the mirror of a diagonal, which has the right magnitude but maybe not sign.
        let measures_right = self.rule.recipe.fit == Fit::Magnitude || window.mirror.is_none();
        window.layers().iter().all(|layer| layer.layout.single_stage().is_some())
            && measures_right
            && !(window.dequantizes || window.kernels_convert())
            && !window.tests_triangle()
            && window.storage.fill == 0
            && (skips_zeros || !window.storage.is_sparse())
    }

    fn has_whole_blocks(&self, corner: &[u64], extents: &[u64]) -> bool {
        (0..corner.len()).all(|axis| {
            let (end, block) = (corner[axis] + extents[axis], self.block[axis]);
            corner[axis].is_multiple_of(block)
                && (end.is_multiple_of(block) || end == self.extents[axis])
        })
    }

    /// A tile has one word for each block, which starts from nothing. Its launch binds up to three
    /// buffers for each layer, and then the scales, the faults and the output.
    fn can_nest(&self, gpu: &Gpu, inputs: &Inputs) -> bool {
        self.rule.recipe.fit.keys() == 1
            && self.rule.floor == [0; 2]
            && 3 * inputs.layers.len() + 3 <= gpu.bindings()
    }

    /// Queues the work on the shards, each given with its output. Gives the operands, seen from the
    /// elements of the grid's part of the tensor.
    pub fn run(
        &self,
        gpu: &Gpu,
        shards: &[(&[Encoding], &Handle)],
        faults: &Handle,
    ) -> Formula<DeviceArray> {
        let (blocks, rule) = (count(&self.shape) as u64, &self.rule);
        let fitted = gpu.allocate(4 * blocks * rule.recipe.fit.keys() as u64);
        let in_place = rule.scales.dtype == DType::F32 && rule.offsets.is_none();
        let operand = |narrowing: &Narrowing| {
            gpu.allocate(if in_place { 0 } else { narrowing.dtype.bytes(blocks as usize) as u64 })
        };
        let windows =
            shards.iter().flat_map(|&(all, output)| all.iter().map(move |one| (one, output)));
        let operands = rule.narrowings().map(operand).collect();
        let run =
            Quantizing { grid: self, gpu, windows: windows.collect(), fitted, operands, faults };
        match run.windows.iter().map(|(encoding, _)| encoding.nesting.as_ref()).collect() {
            Some(nestings) => run.in_one_pass(nestings),
            None => run.in_two_passes(),
        }
        let all: Vec<u64> = self.extents.iter().map(|&extent| extent.max(1)).collect();
        rule.formula(
            |index, dtype| {
                let handle = if in_place { &run.fitted } else { &run.operands[index] };
                DeviceArray::grid(handle.clone(), dtype, &self.extents, &self.block)
            },
            |outer| {
                let handle = gpu.client().create_from_slice(&outer.to_le_bytes());
                DeviceArray::grid(handle, DType::F32, &self.extents, &all)
            },
        )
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
        let axes = (0..shape.len()).rev().map(axis).collect();
        GridLaunch::new(axes, GIVEN.number(first), codes(self.rule.recipe))
    }
}

/// One quantization of a grid's windows.
struct Quantizing<'a> {
    grid: &'a BlockGrid,
    gpu: &'a Gpu,
    windows: Vec<(&'a Encoding, &'a Handle)>,
    /// Each block's keys at first, and then its scale and offset as `float32`s.
    fitted: Handle,
    /// The scales and the offsets in their own type, unless `fitted` is just that.
    operands: Vec<Handle>,
    faults: &'a Handle,
}

impl Quantizing<'_> {
    /// Each tile measures its own blocks.
    fn in_one_pass(&self, nestings: Vec<&Nesting>) {
        let Self { grid, gpu, fitted, faults, .. } = self;
        for (&(encoding, output), nesting) in self.windows.iter().zip(nestings) {
            let (launch, blocks) = (&encoding.launch, nesting.blocks as u32);
            let nested = NestedLaunch::new(
                grid.arguments(encoding),
                launch.fixed.digits(&nesting.to_block),
                launch.fixed.digits(&nesting.to_corner),
                buffer(fitted, 1),
                self.fitter(),
                blocks,
            );
            launch.prepare(gpu, Some(faults));
            launch.scatter(gpu, CodecArgs::QuantizeNested(nested), Passes::Both { blocks }, output);
        }
        if grid.rule.scales.dtype != DType::F32 {
            self.fit_blocks();
        }
    }

    fn in_two_passes(&self) {
        let Self { grid, gpu, fitted, faults, .. } = self;
        let (keys, floor) = (grid.rule.recipe.fit.keys(), grid.rule.floor);
        let vectors = units((count(&grid.shape) as u64 * keys as u64).div_ceil(4));
        // SAFETY: the kernel checks the length of its buffer.
        unsafe {
            clear::launch_unchecked(
                gpu.client(),
                vectors,
                cube(),
                buffer(fitted, 4),
                floor[0],
                floor[keys - 1],
            )
        };
        for (encoding @ Encoding { launch, .. }, _) in &self.windows {
            launch.prepare(gpu, Some(faults));
            launch.scatter(
                gpu,
                CodecArgs::Measure(grid.arguments(encoding)),
                Passes::Measure,
                fitted,
            );
        }
        self.fit_blocks();
        let scratch_is_reused = self.windows.len() > 1;
        for (encoding @ Encoding { launch, .. }, output) in &self.windows {
            if scratch_is_reused {
                launch.prepare(gpu, Some(faults));
            }
            let encoder = EncoderLaunch::new(grid.arguments(encoding), buffer(fitted, 1));
            launch.scatter(gpu, CodecArgs::Quantize(encoder), Passes::Place, output);
        }
    }

    fn fitter(&self) -> FitterLaunch {
        let rule = &self.grid.rule;
        FitterLaunch::new(narrowing(&rule.scales), buffer(self.faults, 1), codes(rule.recipe))
    }

    fn fit_blocks(&self) {
        let (blocks, rule) = (count(&self.grid.shape) as u64, &self.grid.rule);
        let offsets = rule
            .offsets
            .map(|offsets| OffsetsLaunch::new(narrowing(&offsets), buffer(&self.operands[1], 1)));
        // SAFETY: each buffer that the kernel writes has room for `blocks` of its elements.
        unsafe {
            fit_blocks::launch_unchecked(
                self.gpu.client(),
                units((blocks * rule.scales.dtype.bits() as u64).div_ceil(32)),
                cube(),
                buffer(&self.fitted, 1),
                buffer(&self.operands[0], 1),
                offsets.into(),
                self.fitter(),
                blocks as u32,
            );
        }
    }
}

fn codes(&Recipe { dtype, range: (low, high), table, fit, twice_divisor, .. }: &Recipe) -> Codes {
    let fit = match fit {
        Fit::Magnitude => kernel::Fit::Magnitude,
        Fit::SignedPeak => kernel::Fit::SignedPeak,
        Fit::Span => kernel::Fit::Span { end: SPAN_END.to_bits() },
    };
    Codes {
        format: format(dtype.lane()),
        low,
        high,
        table: bytemuck::cast_slice(table),
        fit,
        twice_divisor,
    }
}

fn narrowing(own @ &Narrowing { dtype, rounding, outer, largest }: &Narrowing) -> NarrowingLaunch {
    let rounding = match rounding {
        Rounding::Up => kernel::Rounding::Up,
        Rounding::Nearest => kernel::Rounding::Nearest,
        Rounding::Down => kernel::Rounding::Down,
    };
    // Without an outer scale, the numbers follow from the scheme, and so can be compiled in.
    let number = |bits| Number::argument(bits, outer.is_none());
    let [scale, inverse] = [outer.unwrap_or(1.0), own.inverse()].map(|x| number(x.to_bits()));
    NarrowingLaunch::new(scale, inverse, number(largest), outer.is_some(), format(dtype), rounding)
}

/// A block no longer than the window, and a phase, that give the window the same block edges. So
/// for blocks of 100, a window of 30 from 90 on has blocks of 30 and the phase 20: an edge after 10.
fn local_block(block: u64, corner: u64, extent: u64) -> (u64, u64) {
    let local = block.min(extent);
    (local, local - (block - corner % block).min(local))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_window_keeps_the_edges_of_longer_blocks() {
        assert_eq!(super::local_block(100, 90, 30), (30, 20));
        assert_eq!(super::local_block(32, 64, 128), (32, 0));
    }
}
