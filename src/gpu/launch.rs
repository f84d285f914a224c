//! One kernel with its inputs, ready to run any number of times.
//!
//! Making a launch does all that needs doing only once: it chooses the kernel, compiles the layouts to
//! programs, and finds each tile's keys. Running it only queues the kernel.
//!
//! A launch writes one window of a buffer, which is always a stretch of it. In a 5 x 10 result of 4-bit
//! codes, whose rows are padded to 16, the window of rows `2..4` starts at element 32 and has a pitch
//! of 16.

use binsparse_kernels::{
    CUBE_UNITS,
    codec::CodecArgs,
    gather::{CUBE_CHUNKS, RowsLaunch, SecondArgs, gather},
    index::ListsLaunch,
    output::OutputArgs,
    scatter::{Passes, find_ranges, scatter},
    tile::{BANKS, TileShape, TilesLaunch},
    transpose::{SourceColumnsLaunch, transpose},
};
use cubecl::{CubeDim, server::Handle};
use num_integer::gcd;

use super::{
    Gpu,
    arguments::{self, Fixed, GIVEN, buffer, cube, cubes, fill_words, tile_count, units},
    input::{Input, bind},
    upload::Inputs,
};
use crate::{
    DType, Result,
    gpu::choice::{
        Job, Kernel, LAUNCH_LIMIT, Scatter, TILE_WORDS, TileAxis, Transpose, alignment, size,
    },
    layout::{Layout, Program, Region, corner, count, extents, position, split, whole},
};

/// The words of a vector, which a unit stores at once where the output is aligned for it.
const VECTOR_WORDS: u32 = 4;
/// The words of a tile, or of a row of it, that one unit handles.
const WORDS_PER_UNIT: u64 = 8;
/// A GPU runs units in groups of 32, so a smaller cube would leave some idle.
const LEAST_UNITS: u64 = 32;
/// The units that write one row together fill at least a sector of 32 bytes.
const LEAST_LANES: u64 = 8;

/// Where a window lies in its buffer, in elements of at most 32 bits.
#[derive(Clone, Copy)]
pub(super) struct Placement {
    start: u64,
    /// The elements from row to row, if each row's last word is padded.
    pitch: Option<u64>,
}

impl Placement {
    pub const START: Self = Self { start: 0, pitch: None };

    /// For the window at `corner` of `shape`, in a row-major buffer of shape `padded`.
    pub fn new(corner: &[u64], shape: &[u64], padded: &[u64], words: u64) -> Self {
        let start = position(corner.iter().copied(), padded);
        Self { start: start * words, pitch: padded.last().copied().filter(|_| padded != shape) }
    }
}

pub(super) struct Launch {
    inputs: Inputs,
    /// Launches that first write some of the inputs, each with its output.
    preparations: Vec<(Launch, Handle)>,
    placement: Placement,
    bits: u64,
    pub fixed: Fixed,
    work: Work,
}

enum Work {
    Gather(Programs),
    /// With each sparse layer's table of the blocks in every key range.
    Scatter(Scatter, Vec<Option<Handle>>),
    Transpose(Transpose),
}

/// The layouts of a gather, over an output of so many `rows`. Unless rows are padded, that is one.
struct Programs {
    rows: u64,
    layers: Vec<Program>,
    triangle: Option<Program>,
    operands: Vec<Program>,
    /// The index lists of all of them.
    lists: Option<Handle>,
}

impl Inputs {
    pub fn job(&self, gpu: &Gpu, placement: Placement) -> Job {
        Job {
            layers: self.layers.iter().map(|input| input.layout.clone()).collect(),
            sparse: self.layers[0].keys.is_some(),
            tests_triangle: self.tests_triangle,
            scaled: self.formula.is_some(),
            stored: self.layers[0]
                .keys
                .as_ref()
                .map(|keys| u64::from(keys.count) * u64::from(keys.block_size)),
            bits: self.dtype.bits().min(32) as u64,
            pitch: placement.pitch,
            tile_words: gpu.tile_words(),
        }
    }
}

impl Input {
    /// If a dense input is transposed, a launch that copies one element of each `block` to a
    /// row-major buffer, which the input then reads.
    fn turned(&mut self, gpu: &Gpu, dtype: DType, block: &[u64]) -> Option<(Launch, Handle)> {
        let layout = self.layout.sampled(block);
        let (grid, copy) = (layout.shape(), Inputs::dense(Self { layout, ..self.clone() }, dtype));
        let (job, bytes) =
            (copy.job(gpu, Placement::START), dtype.bytes(count(&grid) as usize) as u64);
        let kernel = Some(job.kernel())
            .filter(|kernel| matches!(kernel, Kernel::Transpose(_)) && bytes <= gpu.limit)?;
        self.layout = Layout::blocks(&self.layout.shape(), block).addressed(&whole(&grid), 0, 1);
        self.data = gpu.allocate(bytes);
        Some((Launch::of(gpu, kernel, copy, Placement::START, job.bits), self.data.clone()))
    }
}

impl Launch {
    /// The launches that write elements of `shape` to a buffer of shape `padded`. `inputs` gives
    /// what a region reads, unless that is too much for one launch; a scalar's region has one axis.
    pub fn covering(
        gpu: &Gpu,
        (shape, padded): (&[u64], &[u64]),
        dtype: DType,
        inputs: impl Fn(&Region) -> Result<Option<Inputs>>,
    ) -> Result<Vec<Self>> {
        let mut launches = Vec::new();
        split(if shape.is_empty() { &[1] } else { shape }, &mut |region| {
            if count(extents(region)) * u128::from(dtype.words()) > LAUNCH_LIMIT.into() {
                return Ok(false);
            }
            let Some(inputs) = inputs(region)? else { return Ok(false) };
            let placement = Placement::new(&corner(region), shape, padded, dtype.words());
            launches.push(Self::new(gpu, inputs, placement));
            Ok(true)
        })?;
        Ok(launches)
    }

    pub fn new(gpu: &Gpu, mut inputs: Inputs, placement: Placement) -> Self {
        // Dequantizing across the stored order would fetch a memory line for every code and operand.
        // All of those are small beside the values, so they are turned first.
        let mut preparations = Vec::new();
        let codes = &mut inputs.layers[0];
        if let Some(formula) = inputs.formula.as_mut().filter(|_| codes.keys.is_none()) {
            preparations.extend(codes.turned(
                gpu,
                formula.codes,
                &vec![1; codes.layout.shape().len()],
            ));
            for operand in formula.operands.operands_mut() {
                let block = operand.input.layout.grain();
                preparations.extend(operand.input.turned(gpu, operand.dtype, &block));
            }
        }
        let job = inputs.job(gpu, placement);
        Self::of(gpu, job.kernel(), inputs, placement, job.bits).after(preparations)
    }

    /// A launch of a chosen kernel, whose output has elements of `bits`.
    pub fn of(gpu: &Gpu, kernel: Kernel, inputs: Inputs, placement: Placement, bits: u64) -> Self {
        let shape = inputs.layers[0].layout.shape();
        let work = match kernel {
            Kernel::Gather => {
                let rows = placement.pitch.map_or(1, |_| count(&shape[..shape.len() - 1]) as u64);
                let program = |layout: &Layout| layout.flattened(rows).program();
                let layers = inputs.layers.iter().map(|input| program(&input.layout)).collect();
                let operands =
                    inputs.formula.iter().flat_map(|formula| formula.operands.operands());
                let operands =
                    operands.map(|(_, operand)| program(&operand.input.layout)).collect();
                let triangle = inputs.triangle.as_ref().map(program);
                let mut all = Programs { rows, layers, triangle, operands, lists: None };
                let programs =
                    all.layers.iter_mut().chain(&mut all.triangle).chain(&mut all.operands);
                let lists = Program::join_lists(programs);
                let upload = || gpu.client().create_from_slice(bytemuck::cast_slice(&lists));
                Work::Gather(Programs { lists: (!lists.is_empty()).then(upload), ..all })
            }
            Kernel::Scatter(plan) => {
                let table = |layer| range_table(gpu, &inputs.layers[layer], &plan, layer);
                let tables = (0..inputs.layers.len()).map(table).collect();
                Work::Scatter(plan, tables)
            }
            Kernel::Transpose(plan) => Work::Transpose(plan),
        };
        // A low buffer limit shrinks the tiles. What counts as a large launch shrinks far faster, so
        // that even the small tensors of tests reach the kernels that have their numbers compiled in.
        let scale = (TILE_WORDS / gpu.tile_words().min(TILE_WORDS)).pow(4);
        let fixed = Fixed::within_tiles(count(shape) * u128::from(bits * scale));
        Self { inputs, preparations: Vec::new(), placement, bits, fixed, work }
    }

    /// The same launch, with others that write some of its inputs first.
    pub fn after(self, preparations: Vec<(Self, Handle)>) -> Self {
        Self { preparations, ..self }
    }

    pub fn dequantizes(&self) -> bool {
        self.inputs.formula.is_some()
    }

    pub fn prepare(&self, gpu: &Gpu, faults: Option<&Handle>) {
        self.preparations
            .iter()
            .for_each(|(preparation, output)| preparation.run(gpu, output, faults));
    }

    /// Queues the kernel. Only one that dequantizes needs `faults`.
    pub fn run(&self, gpu: &Gpu, output: &Handle, faults: Option<&Handle>) {
        self.prepare(gpu, faults);
        match &self.work {
            Work::Gather(programs) => self.gather(gpu, programs, output, faults),
            Work::Scatter(plan, _) => {
                let overwrite = Passes::Overwrite { fences: !gpu.is_cuda() };
                let passes = if plan.overwrites { overwrite } else { Passes::Place };
                let codec = self.inputs.formula.as_ref().zip(faults).map(|(formula, faults)| {
                    CodecArgs::Dequantize(formula.for_scatter(
                        self.fixed,
                        self.inputs.dtype,
                        faults,
                    ))
                });
                self.scatter(gpu, codec.unwrap_or(CodecArgs::Move), passes, output);
            }
            Work::Transpose(plan) => self.transpose(gpu, plan, output),
        }
    }

    fn gather(&self, gpu: &Gpu, programs: &Programs, output: &Handle, faults: Option<&Handle>) {
        let (Self { inputs, fixed, .. }, Programs { rows, layers, triangle, operands, lists }) =
            (self, programs);
        let source = |layer: usize| fixed.source(&inputs.layers[layer], &layers[layer]);
        let second = match (triangle, inputs.formula.as_ref().zip(faults)) {
            (_, Some((formula, faults))) => {
                SecondArgs::Formula(formula.for_gather(*fixed, operands, inputs.dtype, faults))
            }
            (Some(triangle), None) => SecondArgs::Mirror(source(0), fixed.program(triangle)),
            (None, None) => SecondArgs::Nothing,
        };
        let (output, margin) = bind(output, self.placement.start, self.bits);
        let columns = count(inputs.layers[0].layout.shape()) as u64 / rows;
        let pitch = self.placement.pitch.filter(|_| *rows > 1);
        let total = pitch.map_or(columns, |pitch| rows * pitch);
        let width = widest_chunk(&output);
        let pitch = pitch.map(|pitch| GIVEN.divisor(pitch)).into();
        let rows = RowsLaunch::new(GIVEN.number(margin), total as u32, columns as u32, pitch);
        // After the margin, the window may start inside a chunk, and so touch one more.
        let chunks = (total * self.bits).div_ceil(32 * u64::from(width)) + 1;

        let (values, output) = (source(layers.len() - 1), arguments::output(&output, width));
        // SAFETY: reads are clamped to their buffers, and writes end with the window, which
        // lies in the output.
        unsafe {
            gather::launch_unchecked(
                gpu.client(),
                cubes(chunks.div_ceil(CUBE_CHUNKS.into())),
                cube(),
                values,
                second,
                ListsLaunch::new(lists.as_ref().map(|lists| buffer(lists, 1)).into()),
                rows,
                fill_words(inputs.fill, inputs.dtype),
                output,
                self.bits as u32,
                width as usize,
            );
        }
    }

    fn transpose(&self, gpu: &Gpu, plan: &Transpose, output: &Handle) {
        let swizzle = (plan.row_words * 32 / self.bits).ilog2();
        let words = plan.axes.iter().map(|axis| axis.side).product::<u64>() * self.bits / 32;
        let (tiles, output) = self.tiles(&plan.axes, output, words, Some(swizzle), CUBE_UNITS);
        let starts = plan.tiles.iter().map(|digit| digit.adds[1]).chain([plan.start, plan.stride]);
        let aligned = starts.fold(0, gcd) % (32 / self.bits as i64) == 0;
        let columns = SourceColumnsLaunch::new(
            GIVEN.digits(&plan.tiles),
            plan.start as u32,
            plan.stride as u32,
            aligned,
            plan.flipped,
            plan.column_words as u32,
            plan.row_words as u32,
        );
        let data = buffer(&self.inputs.layers[0].data, 1);
        // SAFETY: reads are clamped to their buffer, and tiles are cut to the window, which
        // lies in the output.
        unsafe {
            transpose::launch_unchecked(
                gpu.client(),
                cubes(tile_count(&plan.axes)),
                cube(),
                data,
                columns,
                tiles,
                output,
            );
        }
    }

    /// Queues the scatter kernel, if that is the launch's, with another codec.
    pub fn scatter(&self, gpu: &Gpu, codec: CodecArgs, passes: Passes, output: &Handle) {
        let Work::Scatter(plan, tables) = &self.work else { return };
        let units = (plan.words / WORDS_PER_UNIT).clamp(LEAST_UNITS, CUBE_UNITS.into()) as u32;

        let layers = (self.inputs.layers.iter().zip(&plan.sources).zip(tables))
            .map(|((input, source), table)| self.fixed.layer(input, source, table.as_ref(), units));
        // Only a dense source fills whole columns of a tile, which would all meet in one bank.
        let row_words = plan.axes[0].side * self.bits / 32;
        let swizzle = (tables[0].is_none() && row_words >= BANKS.into()).then(|| row_words.ilog2());
        let (tiles, tiled_output) = self.tiles(&plan.axes, output, plan.words, swizzle, units);
        let output = match passes {
            Passes::Measure => arguments::output(output, 1),
            Passes::Overwrite { .. } => {
                arguments::output(&bind(output, self.placement.start, self.bits).0, 1)
            }
            _ => tiled_output,
        };
        // SAFETY: the table lists only existing keys, other reads are clamped, a tile holds all that
        // its ranges list, and tiles are cut to the window, which lies in the output.
        unsafe {
            scatter::launch_unchecked(
                gpu.client(),
                cubes(tile_count(&plan.axes)),
                CubeDim::new_1d(units),
                layers.collect(),
                codec,
                tiles,
                fill_words(self.inputs.fill, self.inputs.dtype),
                output,
                passes,
            );
        }
    }

    /// The output side of a kernel that works in tiles of `words`, with cubes of `units`.
    fn tiles(
        &self,
        axes: &[TileAxis],
        output: &Handle,
        words: u64,
        swizzle: Option<u32>,
        units: u32,
    ) -> (TilesLaunch, OutputArgs) {
        let (output, margin) = bind(output, self.placement.start, self.bits);
        let (row, alignment) = (axes[0], alignment(axes, margin, self.bits));
        let width = if alignment >= (32 * VECTOR_WORDS).into() { widest_chunk(&output) } else { 1 };
        let units = u64::from(units);
        let lanes = (row.side * self.bits / 32 / WORDS_PER_UNIT)
            .next_power_of_two()
            .clamp(LEAST_LANES, units);
        let shape = TileShape {
            units: units as u32,
            words: words.max(u64::from(VECTOR_WORDS) * units) as u32,
            width,
            bits: self.bits as u32,
            ragged: (alignment < 32).then_some(lanes as u32),
            padded: self.placement.pitch.is_some(),
            swizzle,
        };
        (self.fixed.tiles(axes, margin, shape), arguments::output(&output, width))
    }
}

/// The words that a unit can store at once. A caller's buffer need not be whole vectors.
fn widest_chunk(output: &Handle) -> u32 {
    if output.size_in_used().is_multiple_of((4 * VECTOR_WORDS).into()) { VECTOR_WORDS } else { 1 }
}

/// Queues the search for the blocks of each key range of each tile, if the layer is sparse.
fn range_table(gpu: &Gpu, input: &Input, plan: &Scatter, layer: usize) -> Option<Handle> {
    let (keys, (source, _)) = (input.keys.as_ref()?, &plan.sources[layer]);
    let entries = 2 * tile_count(&plan.axes) * size(&source.ranges);
    let table = gpu.allocate(4 * entries);
    // SAFETY: the search stays below the count of keys, and the table has room for every entry.
    unsafe {
        find_ranges::launch_unchecked(
            gpu.client(),
            units(entries),
            cube(),
            buffer(&keys.handle, 1),
            keys.count,
            GIVEN.ranges(source),
            source.span as u32,
            buffer(&table, 1),
            entries as u32,
        );
    }
    Some(table)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_example() {
        let placement = Placement::new(&[2, 0], &[5, 10], &[5, 16], 1);
        assert_eq!((placement.start, placement.pitch), (32, Some(16)));
    }
}
