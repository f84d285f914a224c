//! One kernel with its inputs, ready to run any number of times.
//!
//! Making a launch does all that needs doing only once: it chooses the kernel, compiles the layouts to
//! programs, and finds each tile's keys. Running it only queues the kernel.
//!
//! A launch writes one window of a buffer, which is always a stretch of it. In a 5 x 10 result of 4-bit
//! codes, whose rows are padded to 16, the window of rows `2..4` starts at element 32 and has a pitch
//! of 16.

use std::sync::OnceLock;

use binsparse_kernels::{
    CUBE_UNITS,
    across::{BoxesLaunch, LANES},
    codec::CodecArgs,
    gather::{RowsLaunch, SecondArgs, gather},
    index::ListsLaunch,
    output::OutputArgs,
    rows::PicksLaunch,
    scatter::{Passes, find_ranges, scatter},
    tile::{BANKS, TileShape, TilesLaunch},
    transpose::{SourceColumnsLaunch, transpose},
};
use cubecl::{CubeDim, server::Handle};
use num_integer::gcd;

use super::{
    Gpu,
    arguments::{self, Fixed, GIVEN, buffer, cube, cubes, fill_words, tile_count, units},
    input::{BlockKeys, Input, bind},
    upload::Inputs,
};
use crate::{
    DType, Result,
    gpu::choice::{
        Job, Kernel, LAUNCH_LIMIT, Scatter, TILE_WORDS, TileAxis, TileSource, Transpose, alignment,
        size,
    },
    layout::{Layout, Program, Region, corner, count, extents, position, split},
};

/// The words of a vector, which a unit stores at once where the output is aligned for it.
const VECTOR_WORDS: u32 = 4;
/// The chunks that a unit of the gather kernel writes. Two halve the cost of loading the arguments.
const CHUNKS_PER_UNIT: u32 = 2;
/// The same where it has the loads of all of them under way at once.
const ALIGNED_CHUNKS_PER_UNIT: u32 = 4;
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
    pub inputs: Inputs,
    /// Launches that first write some of the inputs, each with its output.
    preparations: Vec<(Launch, Handle)>,
    pub placement: Placement,
    bits: u64,
    pub fixed: Fixed,
    work: Work,
}

/// Which tiles a scatter builds, and where it writes them.
struct ScatterTarget<'a> {
    axes: &'a [TileAxis],
    placement: Placement,
    output: &'a Handle,
    picks: PicksLaunch,
}

enum Work {
    Gather(Programs),
    /// With each sparse layer's table of the blocks in every key range, which the first run finds.
    Scatter(Scatter, OnceLock<Vec<Option<Handle>>>),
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
    /// Whether chunks of four words can take the kernel's short way for whole rows.
    aligned: bool,
    /// The same for a transposed matrix. See [`Inputs::words_down`].
    words_down: Option<u32>,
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
            by_rows: false,
        }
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
        if inputs.words_down(placement.start).is_none() {
            inputs.turn_codes(gpu);
        }
        let job = inputs.job(gpu, placement);
        Self::of(gpu, job.kernel(), inputs, placement, job.bits)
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
                let aligned =
                    inputs.is_aligned(u64::from(32 * VECTOR_WORDS) / bits, placement.start);
                let mut all = Programs {
                    rows,
                    layers,
                    triangle,
                    operands,
                    lists: None,
                    aligned,
                    words_down: inputs.words_down(placement.start),
                };
                let programs =
                    all.layers.iter_mut().chain(&mut all.triangle).chain(&mut all.operands);
                let lists = Program::join_lists(programs);
                Work::Gather(Programs {
                    lists: (!lists.is_empty()).then(|| gpu.send(&lists)),
                    ..all
                })
            }
            Kernel::Scatter(plan) => Work::Scatter(plan, OnceLock::new()),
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
                let (codec, passes) = self.placing(gpu, plan, faults);
                self.scatter(gpu, codec, passes, output);
            }
            Work::Transpose(plan) => self.transpose(gpu, plan, output),
        }
    }

    /// For a scatter whose tiles are one row high, queues only some rows. Each of the `pairs` is one
    /// of them, and its row in a result at `placement`.
    pub fn run_rows(
        &self,
        gpu: &Gpu,
        mut pairs: Vec<[u32; 2]>,
        placement: Placement,
        output: &Handle,
        faults: Option<&Handle>,
    ) {
        let Work::Scatter(plan, _) = &self.work else { return };
        let (&rows, inner) = plan.axes.split_last().expect("rows are an axis");
        pairs.iter_mut().for_each(|[row, _]| *row += rows.offset as u32);
        let list = gpu.send(&pairs);
        let picks =
            PicksLaunch::new(Some(buffer(&list, 2)).into(), GIVEN.divisor(tile_count(inner)));
        let rows = TileAxis { tiles: pairs.len() as u64, offset: 0, extent: LAUNCH_LIMIT, ..rows };
        let target = ScatterTarget { axes: &[inner, &[rows]].concat(), placement, output, picks };
        self.scatter_to(gpu, self.placing(gpu, plan, faults), target);
    }

    /// How a scatter converts and writes its elements, unless it quantizes them.
    fn placing(&self, gpu: &Gpu, plan: &Scatter, faults: Option<&Handle>) -> (CodecArgs, Passes) {
        let codec = self.inputs.formula.as_ref().zip(faults).map(|(formula, faults)| {
            CodecArgs::Dequantize(formula.for_scatter(self.fixed, self.inputs.dtype, faults))
        });
        let overwrite = Passes::Overwrite { fences: !gpu.is_cuda() };
        (codec.unwrap_or(CodecArgs::Move), if plan.overwrites { overwrite } else { Passes::Place })
    }

    fn gather(&self, gpu: &Gpu, programs: &Programs, output: &Handle, faults: Option<&Handle>) {
        let Self { inputs, fixed, .. } = self;
        let Programs { rows, layers, triangle, operands, lists, aligned, words_down } = programs;
        let (output, margin) = bind(output, self.placement.start, self.bits);
        let width = widest_chunk(&output);
        let aligned = *aligned && width == VECTOR_WORDS;
        let source = |layer: usize| fixed.source(&inputs.layers[layer], &layers[layer]);
        let second = match (triangle, inputs.formula.as_ref().zip(faults)) {
            (_, Some((formula, faults))) => SecondArgs::Formula(formula.for_gather(
                *fixed,
                operands,
                aligned,
                inputs.dtype,
                faults,
            )),
            (Some(triangle), None) => SecondArgs::Mirror(source(0), fixed.program(triangle)),
            (None, None) => SecondArgs::Nothing,
        };
        let columns = count(inputs.layers[0].layout.shape()) as u64 / rows;
        let pitch = self.placement.pitch.filter(|_| *rows > 1);
        let total = pitch.map_or(columns, |pitch| rows * pitch);
        let mut per_unit = if aligned { ALIGNED_CHUNKS_PER_UNIT } else { CHUNKS_PER_UNIT };
        // After the margin, the window may start inside a chunk, and so touch one more.
        let chunks = (total * self.bits).div_ceil(32 * u64::from(width)) + 1;
        let mut cube_count = chunks.div_ceil((per_unit * CUBE_UNITS).into());
        let boxes = words_down.filter(|_| width == VECTOR_WORDS).map(|shared_words| {
            let (codes, shape) = (&inputs.layers[0], inputs.layers[0].layout.shape());
            per_unit = 32 * VECTOR_WORDS / codes.bits;
            let (row_chunks, down) =
                ((shape[1] * self.bits / 128) as u32, shape[0] as u32 / per_unit);
            let row_cubes = row_chunks.div_ceil(LANES).into();
            cube_count = row_cubes * u64::from(down.div_ceil(CUBE_UNITS / LANES));
            BoxesLaunch::new(
                buffer(&codes.data, 4),
                row_chunks,
                GIVEN.divisor(row_cubes),
                down,
                shared_words,
            )
        });
        let pitch = pitch.map(|pitch| GIVEN.divisor(pitch)).into();
        let (margin, total, columns) = (GIVEN.number(margin), total as u32, columns as u32);
        let rows = RowsLaunch::new(margin, total, columns, pitch, per_unit, aligned, boxes.into());

        let (values, output) = (source(layers.len() - 1), arguments::output(&output, width));
        // SAFETY: reads are clamped to their buffers, and writes end with the window, which
        // lies in the output.
        unsafe {
            gather::launch_unchecked(
                gpu.client(),
                cubes(cube_count),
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
        let (tiles, output) =
            self.tiles(&plan.axes, (output, self.placement), words, Some(swizzle), CUBE_UNITS);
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
        let Work::Scatter(plan, _) = &self.work else { return };
        let picks = PicksLaunch::new(None.into(), GIVEN.divisor(1));
        let target = ScatterTarget { axes: &plan.axes, placement: self.placement, output, picks };
        self.scatter_to(gpu, (codec, passes), target);
    }

    fn scatter_to(&self, gpu: &Gpu, (codec, passes): (CodecArgs, Passes), target: ScatterTarget) {
        let Work::Scatter(plan, tables) = &self.work else { return };
        let ScatterTarget { axes, placement, output, picks } = target;
        let table = |(input, (source, _)): (&Input, &(TileSource, u64))| {
            Some(range_table(gpu, input.keys.as_ref()?, source, tile_count(&plan.axes)))
        };
        // They are found outside the lock, as that may wait for a thread that would wait for the lock.
        let tables = tables.get().unwrap_or_else(|| {
            let found = self.inputs.layers.iter().zip(&plan.sources).map(table).collect();
            tables.get_or_init(|| found)
        });
        let units = (plan.words / WORDS_PER_UNIT).clamp(LEAST_UNITS, CUBE_UNITS.into()) as u32;

        let layers = (self.inputs.layers.iter().zip(&plan.sources).zip(tables))
            .map(|((input, source), table)| self.fixed.layer(input, source, table.as_ref(), units));
        // Only a dense source fills whole columns of a tile, which would all meet in one bank.
        let row_words = plan.axes[0].side * self.bits / 32;
        let swizzle = (tables[0].is_none() && row_words >= BANKS.into()).then(|| row_words.ilog2());
        let (tiles, tiled_output) =
            self.tiles(axes, (output, placement), plan.words, swizzle, units);
        let output = match passes {
            Passes::Measure => arguments::output(output, 1),
            Passes::Overwrite { .. } => {
                arguments::output(&bind(output, placement.start, self.bits).0, 1)
            }
            _ => tiled_output,
        };
        // SAFETY: the table lists only existing keys, other reads are clamped, a tile holds all that
        // its ranges list, and tiles are cut to the window, which lies in the output.
        unsafe {
            scatter::launch_unchecked(
                gpu.client(),
                cubes(tile_count(axes)),
                CubeDim::new_1d(units),
                layers.collect(),
                codec,
                tiles,
                picks,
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
        (output, placement): (&Handle, Placement),
        words: u64,
        swizzle: Option<u32>,
        units: u32,
    ) -> (TilesLaunch, OutputArgs) {
        let (output, margin) = bind(output, placement.start, self.bits);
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
            padded: placement.pitch.is_some(),
            swizzle,
        };
        (self.fixed.tiles(axes, margin, shape), arguments::output(&output, width))
    }
}

/// The words that a unit can store at once. A caller's buffer need not be whole vectors.
fn widest_chunk(output: &Handle) -> u32 {
    if output.size_in_used().is_multiple_of((4 * VECTOR_WORDS).into()) { VECTOR_WORDS } else { 1 }
}

/// Queues the search for the blocks in each key range of so many `tiles`.
pub(super) fn range_table(gpu: &Gpu, keys: &BlockKeys, source: &TileSource, tiles: u64) -> Handle {
    let entries = 2 * tiles * size(&source.ranges);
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
    table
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
