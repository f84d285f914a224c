//! One kernel with its inputs, ready to run any number of times.

use binsparse_kernels::{
    gather::{RowsLaunch, SecondArgs, gather},
    scatter::{CodecArgs, ScalesLaunch, find_segments, scatter},
    tile::TileShape,
    transpose::{ColumnsLaunch, transpose},
};
use cubecl::server::Handle;

use super::{
    Gpu,
    arguments::{self, buffer, cube, cubes, tile_count, units},
    inputs::{Input, Inputs, bind},
};
use crate::{
    layout::{Program, count, row_major},
    plan::{Job, Kernel, Scatter, TILE_WORDS, TileAxis, Transpose, size},
};

/// Where a window lies in its buffer, in elements of at most 32 bits.
#[derive(Clone, Copy)]
pub(super) struct Placement {
    start: u64,
    /// The elements from row to row, if each row's last word is padded.
    pitch: Option<u64>,
}

impl Placement {
    /// For the window at `corner` of `shape`, in a row-major buffer of shape `padded`.
    pub fn new(corner: &[u64], shape: &[u64], padded: &[u64], words: u64) -> Self {
        let start: u64 =
            corner.iter().zip(row_major(padded)).map(|(corner, stride)| corner * stride).sum();
        Self { start: start * words, pitch: padded.last().copied().filter(|_| padded != shape) }
    }
}

pub(super) struct Launch {
    pub inputs: Inputs,
    placement: Placement,
    bits: u64,
    work: Work,
}

enum Work {
    Gather {
        rows: u64,
        layers: Vec<Program>,
        second: Option<Program>,
    },
    /// With each sparse layer's table of segments.
    Scatter(Scatter, Vec<Option<Handle>>),
    Transpose(Transpose),
}

impl Inputs {
    pub fn job(&self, gpu: &Gpu, placement: Placement) -> Job {
        Job {
            layers: self.layers.iter().map(|input| input.layout.clone()).collect(),
            sparse: self.layers[0].keys.is_some(),
            tests_triangle: self.tests_triangle,
            scaled: self.scales.is_some(),
            bits: self.dtype.bits().min(32) as u64,
            pitch: placement.pitch,
            tile_words: gpu.tile_words(),
        }
    }
}

impl Launch {
    pub fn new(gpu: &Gpu, inputs: Inputs, placement: Placement) -> Self {
        let job = inputs.job(gpu, placement);
        Self::of(gpu, job.kernel(), inputs, placement, job.bits)
    }

    pub fn of(gpu: &Gpu, kernel: Kernel, inputs: Inputs, placement: Placement, bits: u64) -> Self {
        let work = match kernel {
            Kernel::Gather => {
                let shape = inputs.layers[0].layout.shape();
                let rows = placement.pitch.map_or(1, |_| count(&shape[..shape.len() - 1]) as u64);
                let layers = inputs
                    .layers
                    .iter()
                    .map(|input| input.layout.flattened(rows).program())
                    .collect();
                let second = inputs
                    .triangle
                    .as_ref()
                    .or(inputs.scales.as_ref().map(|scales| &scales.input.layout));
                Work::Gather {
                    rows,
                    layers,
                    second: second.map(|layout| layout.flattened(rows).program()),
                }
            }
            Kernel::Scatter(plan) => {
                let tables = (0..inputs.layers.len())
                    .map(|layer| segment_table(gpu, &inputs.layers[layer], &plan, layer))
                    .collect();
                Work::Scatter(plan, tables)
            }
            Kernel::Transpose(plan) => Work::Transpose(plan),
        };
        Self { inputs, placement, bits, work }
    }

    /// Queues the kernel. Only one that dequantizes needs `faults`.
    pub fn run(&self, gpu: &Gpu, output: &Handle, faults: Option<&Handle>) {
        let inputs = &self.inputs;
        let scales = inputs.scales.as_ref().zip(faults).zip(inputs.formats());
        match &self.work {
            Work::Gather { rows, layers, second } => {
                let source =
                    |layer: usize| arguments::source(&inputs.layers[layer], &layers[layer]);
                let second = match (second, scales) {
                    (Some(layout), Some(((scales, faults), _))) => SecondArgs::Scales(
                        arguments::source(&scales.input, layout),
                        buffer(faults, 1),
                    ),
                    (Some(triangle), None) => {
                        SecondArgs::Mirror(source(0), arguments::program(triangle))
                    }
                    (None, _) => SecondArgs::Nothing,
                };
                let (output, lead) = bind(output, self.placement.start, self.bits);
                let columns = count(inputs.layers[0].layout.shape()) as u64 / rows;
                let pitch = self.placement.pitch.filter(|_| *rows > 1);
                let total = pitch.map_or(columns, |pitch| rows * pitch);
                let width = if output.size_in_used().is_multiple_of(16) { 4 } else { 1 };
                let rows = RowsLaunch::new(
                    lead as u32,
                    total as u32,
                    columns as u32,
                    pitch.map(|pitch| pitch as u32).into(),
                );
                let chunks = (total * self.bits).div_ceil(32 * u64::from(width)) + 1;
                let (values, output) =
                    (source(layers.len() - 1), arguments::output(&output, width));
                // SAFETY: reads are clamped to their buffers, and writes end with the window, which lies in the output.
                unsafe {
                    gather::launch_unchecked(
                        gpu.client(),
                        units(chunks),
                        cube(),
                        values,
                        second,
                        rows,
                        inputs.fill_words(),
                        output,
                        inputs.formats(),
                        width as usize,
                    );
                }
            }
            Work::Scatter(..) => {
                let codec = scales.map_or(CodecArgs::Move, |((scales, faults), formats)| {
                    let of_offset = scales
                        .of_offset
                        .as_ref()
                        .expect("only sparse codes are scattered")
                        .flattened(1)
                        .program();
                    let per_block = scales.input.keys.as_ref().map_or(0, |keys| keys.block_size);
                    CodecArgs::Dequantize(ScalesLaunch::new(
                        buffer(&scales.input.data, 1),
                        arguments::program(&of_offset),
                        per_block,
                        buffer(faults, 1),
                        formats,
                    ))
                });
                self.scatter(gpu, codec, output);
            }
            Work::Transpose(plan) => {
                let swizzle = (plan.row_words * 32 / self.bits).ilog2();
                let words =
                    plan.axes.iter().map(|axis| axis.take).product::<u64>() * self.bits / 32;
                let (tiles, output) = self.tiles(&plan.axes, output, words, Some(swizzle));
                let columns = ColumnsLaunch::new(
                    arguments::terms(&plan.tiles),
                    plan.start as u32,
                    plan.stride as u32,
                    plan.flipped,
                    plan.row_words as u32,
                );
                // SAFETY: reads are clamped to their buffer, and tiles are cut to the window, which lies in the output.
                unsafe {
                    transpose::launch_unchecked(
                        gpu.client(),
                        cubes(tile_count(&plan.axes)),
                        cube(),
                        buffer(&inputs.layers[0].data, 1),
                        columns,
                        tiles,
                        output,
                    );
                }
            }
        }
    }

    /// Queues the scatter kernel, if that is the launch's, with another codec.
    pub fn scatter(&self, gpu: &Gpu, codec: CodecArgs, output: &Handle) {
        let Work::Scatter(plan, tables) = &self.work else { return };
        let layers = (self.inputs.layers.iter().zip(&plan.sources).zip(tables)).map(
            |((input, (source, run)), table)| arguments::layer(input, source, *run, table.as_ref()),
        );
        // Only a dense source fills whole columns of a tile, which would all meet in one bank.
        let row_words = plan.axes[0].take * self.bits / 32;
        let swizzle = (tables[0].is_none() && row_words >= 32).then(|| row_words.ilog2());
        let writes_tiles = !matches!(codec, CodecArgs::Measure(_));
        let (tiles, tiled_output) = self.tiles(&plan.axes, output, TILE_WORDS, swizzle);
        let output = if writes_tiles { tiled_output } else { arguments::output(output, 1) };
        // SAFETY: the table lists only existing keys, other reads are clamped, a tile holds all that
        // its segments list, and tiles are cut to the window, which lies in the output.
        unsafe {
            scatter::launch_unchecked(
                gpu.client(),
                cubes(tile_count(&plan.axes)),
                cube(),
                layers.collect(),
                codec,
                tiles,
                self.inputs.fill_words(),
                output,
                writes_tiles,
            );
        }
    }

    fn tiles(
        &self,
        axes: &[TileAxis],
        output: &Handle,
        words: u64,
        swizzle: Option<u32>,
    ) -> (binsparse_kernels::tile::TilesLaunch, binsparse_kernels::output::OutputArgs) {
        let (output, lead) = bind(output, self.placement.start, self.bits);
        let edges = axes[1..].iter().filter(|axis| axis.extent > 1).map(|axis| axis.stride);
        let edges = edges
            .fold(lead | axes[0].take | axes[0].offset | axes[0].extent, |all, edge| all | edge);
        let alignment = (edges * self.bits).trailing_zeros();
        let width = if alignment >= 7 && output.size_in_used().is_multiple_of(16) { 4 } else { 1 };
        let shape = TileShape {
            words: words.max(1024) as u32,
            width,
            bits: self.bits as u32,
            ragged: alignment < 5,
            swizzle,
        };
        (
            arguments::tiles(axes, lead, self.placement.pitch.is_some(), shape),
            arguments::output(&output, width),
        )
    }
}

fn segment_table(gpu: &Gpu, input: &Input, plan: &Scatter, layer: usize) -> Option<Handle> {
    let (keys, (source, _)) = (input.keys.as_ref()?, &plan.sources[layer]);
    let entries = 2 * tile_count(&plan.axes) * size(&source.segments);
    let table = gpu.allocate(4 * entries);
    // SAFETY: the search stays below the count of keys, and the table has room for every entry.
    unsafe {
        find_segments::launch_unchecked(
            gpu.client(),
            units(entries),
            cube(),
            buffer(&keys.handle, 1),
            keys.count,
            arguments::segments(source),
            source.span as u32,
            buffer(&table, 1),
            entries as u32,
        );
    }
    Some(table)
}
