//! The arguments of the kernels that work in tiles: the scatter and the transpose.
//!
//! A cube builds one tile, and gets a unit for each 8 words of it: 128 units for a tile of 1,024 words.
//! `choice::tiling` has decided the tiles' shape. What is decided here depends on the buffer, such as
//! whether each row of a tile starts at a whole vector of the output.

use binsparse_kernels::{
    CUBE_UNITS,
    codec::CodecArgs,
    output::OutputArgs,
    rows::PicksLaunch,
    scatter::{Passes, find_ranges, scatter},
    tile::{BANKS, TileShape, TilesLaunch},
    transpose::{SourceColumnsLaunch, transpose},
};
use cubecl::{CubeDim, server::Handle};
use num_integer::gcd;

use super::{Launch, Placement, VECTOR_WORDS, Work, widest_chunk};
use crate::{
    Gpu,
    gpu::{
        arguments::{self, GIVEN, buffer, cube, cubes, fill_words, tile_count, units},
        choice::{LAUNCH_LIMIT, Scatter, TileAxis, TileSource, Transpose, alignment, size},
        input::{BlockKeys, Input, bind},
    },
};

/// The words of a tile, or of a row of it, that one unit handles.
const WORDS_PER_UNIT: u64 = 8;
/// A GPU runs units in groups of 32, so a smaller cube would leave some idle.
const LEAST_UNITS: u64 = 32;
/// The units that write one row together fill at least a sector of 32 bytes.
const LEAST_LANES: u64 = 8;

/// Which tiles a scatter builds, and where it writes them.
struct ScatterTarget<'a> {
    axes: &'a [TileAxis],
    placement: Placement,
    output: &'a Handle,
    picks: PicksLaunch,
}

impl Launch {
    /// For a scatter whose tiles are one row high, the number that they give its first row.
    pub fn first_row(&self) -> u32 {
        let Work::Scatter(plan, _) = &self.work else { return 0 };
        plan.axes.last().map_or(0, |rows| rows.offset as u32)
    }

    /// Queues only some rows of such a scatter. The `list` has so many `pairs`, each the number of a
    /// row, and its row in a result at `placement`.
    pub fn run_rows(
        &self,
        gpu: &Gpu,
        (list, pairs): (&Handle, u64),
        placement: Placement,
        output: &Handle,
        faults: Option<&Handle>,
    ) {
        let Work::Scatter(plan, _) = &self.work else { return };
        let (&rows, inner) = plan.axes.split_last().expect("rows are an axis");
        let picks =
            PicksLaunch::new(Some(buffer(list, 2)).into(), GIVEN.divisor(tile_count(inner)));
        let rows = TileAxis { tiles: pairs, offset: 0, extent: LAUNCH_LIMIT, ..rows };
        let target = ScatterTarget { axes: &[inner, &[rows]].concat(), placement, output, picks };
        self.scatter_to(gpu, self.placing(gpu, plan, faults), target);
    }

    /// How a scatter converts and writes its elements, unless it quantizes them.
    pub(super) fn placing(
        &self,
        gpu: &Gpu,
        plan: &Scatter,
        faults: Option<&Handle>,
    ) -> (CodecArgs, Passes) {
        let codec = self.inputs.formula.as_ref().zip(faults).map(|(formula, faults)| {
            CodecArgs::Dequantize(formula.for_scatter(self.fixed, self.inputs.dtype, faults))
        });
        let overwrite = Passes::Overwrite { fences: !gpu.is_cuda() };
        (codec.unwrap_or(CodecArgs::Move), if plan.overwrites { overwrite } else { Passes::Place })
    }

    pub(super) fn transpose(&self, gpu: &Gpu, plan: &Transpose, output: &Handle) {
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
            // Another thread's calls that are made together would overtake those queued here, so the
            // queue must pass them first. A failure shows when the result is waited for.
            _ = gpu.together(|| Ok(()));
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

/// The bytes that [`range_table`] has for each tile: a start and an end for each of its ranges.
pub(in crate::gpu) fn table_bytes(source: &TileSource) -> u64 {
    8 * size(&source.ranges)
}

/// Queues the search for the blocks in each key range of so many `tiles`.
pub(in crate::gpu) fn range_table(
    gpu: &Gpu,
    keys: &BlockKeys,
    source: &TileSource,
    tiles: u64,
) -> Handle {
    let entries = tiles * table_bytes(source) / 4;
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
