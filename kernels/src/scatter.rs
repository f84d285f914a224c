//! The kernel for sparse storage. Its work follows the stored elements, not the output's.
//!
//! One cube builds one tile of the output:
//!
//! 1. It fills the tile, in shared memory, with the value of what is not stored.
//! 2. It places the stored elements that fall into the tile.
//! 3. It writes the tile to the output, in order and in whole memory lines.
//!
//! The blocks of a tile lie in a few *key ranges*. Say that an 8 x 8 CSR matrix has the sorted keys
//! `[3, 20, 22, 29, 40]`, and that a tile covers rows `2..4` and columns `4..8`. Its key ranges are
//! `20..24` and `28..32`, which hold the blocks `1..3` and `3..4`. [`find_ranges`] looks those up
//! once, at upload, so that building the tile needs no search. The units of the cube split into groups
//! that take one range each, and each unit of a group takes every so-manyth run of its blocks.

use cubecl::prelude::*;

use crate::{
    codec::{Codec, Run},
    fields::{element, ones, shift_of},
    gather::fill_word,
    index::{KernelDigit, lower_bound, sums},
    number::{Divisor, Number},
    output::Output,
    rows::Picks,
    tile::{TileShape, Tiles, unit, word_slot},
};

/// The keys that each tile takes.
#[derive(CubeLaunch, CubeType)]
pub struct KeyRanges {
    /// From the number of a tile to its first key, and its first offset in a block.
    pub(crate) tiles: Sequence<KernelDigit>,
    /// From the number of a range in its tile to how far on its keys start, and its local index.
    pub(crate) starts: Sequence<KernelDigit>,
    pub(crate) first_key: Number,
    pub(crate) per_tile: Number,
}

/// Finds the blocks in each range of `span` keys. `table` gets two entries for each range of each
/// tile: its first block, and the one after its last.
#[cube(launch_unchecked)]
pub fn find_ranges(
    keys: &[u32],
    count: u32,
    ranges: KeyRanges,
    span: u32,
    table: &mut [u32],
    entries: u32,
) {
    let entry = ABSOLUTE_POS as u32;
    if entry < entries {
        let (tile_key, _) = sums(&ranges.tiles, entry / 2 / ranges.per_tile.get());
        let (start_key, _) = sums(&ranges.starts, entry / 2 % ranges.per_tile.get());
        // A tile that hangs over the edge of a flipped axis starts below 0.
        let key =
            i32::reinterpret(ranges.first_key.get() + tile_key + start_key + entry % 2 * span)
                .max(0);
        table[ABSOLUTE_POS] = lower_bound(keys, count, key as u32);
    }
}

/// The keys of a sparse tensor, with the table from [`find_ranges`].
#[derive(CubeLaunch, CubeType)]
pub struct Lookup {
    pub(crate) keys: Box<[u32]>,
    pub(crate) table: Box<[Vector<u32, Const<2>>]>,
    /// From a key's place in its range to a local index, which is the second sum.
    pub(crate) places: Sequence<KernelDigit>,
}

/// Stored blocks, and how they fall into the tiles. Dense storage is one block, and has no `index`.
#[derive(CubeLaunch, CubeType)]
pub struct StoredBlocks {
    pub(crate) data: Box<[u32]>,
    pub(crate) index: ComptimeOption<Lookup>,
    pub(crate) ranges: KeyRanges,
    /// From the number of a run in its block to its offset in the block, and its local index.
    pub(crate) runs: Sequence<KernelDigit>,
    pub(crate) runs_per_block: Divisor,
    pub(crate) block_size: Number,
    pub(crate) first_offset: Number,
    pub(crate) first_local: Number,
    /// The units that share a key range, a power of two.
    pub(crate) lanes: Divisor,
    /// The runs that a unit loads before it places any, to overlap their latency.
    #[cube(comptime)]
    pub(crate) unroll: u32,
    /// The elements that lie side by side both in a block and in the tile.
    #[cube(comptime)]
    pub(crate) run: u32,
    #[cube(comptime)]
    pub(crate) bits: u32,
}

/// Builds the tiles from `layers`; a later one covers an earlier one.
#[cube(launch_unchecked)]
pub fn scatter(
    layers: Sequence<StoredBlocks>,
    codec: Codec,
    tiles: Tiles,
    picks: Picks,
    fill: Sequence<Number>,
    output: &mut Output,
    #[comptime] passes: Passes,
) {
    if CUBE_POS as u32 >= tiles.count {
        terminate!();
    }
    let (index, written) = picks.tiles(CUBE_POS as u32);
    let tile =
        Shared::<[Atomic<u32>]>::new_slice(comptime!(passes.shared_words(tiles.shape) as usize));
    let corner = tiles.corner(written);
    if comptime!(matches!(passes, Passes::Measure | Passes::Both { .. })) {
        visit(&layers, index, &codec, &tiles, &corner, &fill, &tile, output, passes, true);
    }
    if comptime!(matches!(passes, Passes::Both { .. })) {
        sync_cube();
        codec.settle_scales(&tiles, &corner, &tile);
    }
    if comptime!(passes != Passes::Measure) {
        visit(&layers, index, &codec, &tiles, &corner, &fill, &tile, output, passes, false);
    }
    if comptime!(matches!(passes, Passes::Place | Passes::Both { .. })) {
        sync_cube();
        tiles.write(&corner, &tile, output);
    }
}

/// What a cube does with the stored elements of its tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Passes {
    /// Converts them and places them.
    Place,
    /// Writes the fill straight to the output's words, and then the elements over it while it is
    /// still in the cache. The stores wait for no load, which pays if the elements are few.
    Overwrite {
        /// Whether the fill needs a fence to stay before the elements. In CUDA the cube's barrier
        /// orders them, and a fence would wait for the whole device to see the fill.
        fences: bool,
    },
    /// Finds the largest magnitude in each block of a quantization. The output has a word for each.
    Measure,
    /// Measures blocks that lie wholly in the tile, and then places their codes.
    Both {
        /// How many a tile has.
        blocks: u32,
    },
}

impl Passes {
    fn shared_words(self, shape: TileShape) -> u32 {
        match self {
            Self::Place => shape.words,
            Self::Measure | Self::Overwrite { .. } => 1,
            Self::Both { blocks } => shape.words + blocks.next_multiple_of(shape.units),
        }
    }
}

/// One pass over the stored elements of tile `index`, which measures them or places them.
#[cube]
#[expect(clippy::too_many_arguments, reason = "kernels pass their context by hand")]
fn visit(
    layers: &Sequence<StoredBlocks>,
    index: u32,
    codec: &Codec,
    tiles: &Tiles,
    corner: &Array<u32>,
    fill: &Sequence<Number>,
    tile: &[Atomic<u32>],
    output: &mut Output,
    #[comptime] passes: Passes,
    #[comptime] measures: bool,
) {
    let shape = comptime!(tiles.shape);
    #[unroll]
    for depth in 0..layers.len() {
        let layer = &layers[depth];
        let pass = comptime!(Pass { passes, measures, covers: depth > 0 });
        let (tile_key, tile_offset) = sums(&layer.ranges.tiles, index);
        let ranges = layer.ranges.per_tile.get();
        let (group, lane) = layer.lanes.div_mod(unit(shape));
        let mut range = group;
        // This load comes first, so that it is under way while the tile is filled.
        let mut blocks = layer.blocks(index * ranges + range.min(ranges - 1));
        prepare(tiles, corner, fill, tile, output, pass);
        while range < ranges {
            let (range_key, local) = sums(&layer.ranges.starts, range);
            let start = RangeStart {
                block: blocks.extract(0usize),
                key: tile_key + range_key,
                offset: tile_offset,
                local,
            };
            let runs = (blocks.extract(1usize) - start.block) * layer.runs_per_block.get();
            visit_range(layer, &start, lane, runs, codec, tiles, corner, fill, tile, output, pass);
            let (groups, _) = layer.lanes.div_mod(comptime!(shape.units).runtime());
            range += groups;
            if range < ranges {
                blocks = layer.blocks(index * ranges + range);
            }
        }
    }
}

/// What one pass does with the elements of one layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Pass {
    passes: Passes,
    /// Whether it only measures them.
    measures: bool,
    /// Whether an earlier layer has been placed already.
    covers: bool,
}

/// Where a key range begins: in the blocks, in the keys, within each block, and in the tile.
#[derive(CubeType)]
struct RangeStart {
    block: u32,
    key: u32,
    offset: u32,
    local: u32,
}

/// Writes the fill if nothing has been placed yet, and waits until the whole cube may go on.
#[cube]
fn prepare(
    tiles: &Tiles,
    corner: &Array<u32>,
    fill: &Sequence<Number>,
    tile: &[Atomic<u32>],
    output: &mut Output,
    #[comptime] pass: Pass,
) {
    let shape = comptime!(tiles.shape);
    if comptime!(!pass.covers && (pass.measures || pass.passes == Passes::Place)) {
        #[unroll]
        for round in 0..comptime!(pass.passes.shared_words(shape) / shape.units) {
            // The fill repeats every four words. With chunks of one word, a unit meets the same one
            // of the four in each round. With chunks of four, `slot` keeps each word of a chunk in
            // its own quarter of the tile, and a round lies within one quarter.
            let quarter = comptime!(round * shape.units / (shape.words / shape.width));
            let word = if comptime!(shape.width == 1) { unit(shape) } else { quarter.runtime() };
            tile[(unit(shape) + comptime!(round * shape.units)) as usize]
                .store(fill_word(fill, word));
        }
    }
    if comptime!(matches!(pass.passes, Passes::Overwrite { .. })) {
        #[unroll]
        for round in 0..comptime!(if pass.covers { 0 } else { shape.words / shape.units }) {
            let local = unit(shape) + comptime!(round * shape.units);
            tiles.store_word(corner, local, fill_word(fill, unit(shape)), output);
        }
    }
    if comptime!(pass.passes == Passes::Overwrite { fences: true }) {
        sync_storage();
    } else if comptime!(pass.passes != Passes::Measure) {
        sync_cube();
    }
}

/// Handles this unit's share of the `count` runs of a key range, starting with run `lane`.
#[cube]
#[expect(clippy::too_many_arguments, reason = "kernels pass their context by hand")]
fn visit_range(
    layer: &StoredBlocks,
    start: &RangeStart,
    lane: u32,
    count: u32,
    codec: &Codec,
    tiles: &Tiles,
    corner: &Array<u32>,
    fill: &Sequence<Number>,
    tile: &[Atomic<u32>],
    output: &mut Output,
    #[comptime] pass: Pass,
) {
    let lanes = layer.lanes.get();
    let mut next = lane;
    while next < count {
        // All loads come before any use, so that their waits overlap. A load past the end reads the
        // last run again, and is not used.
        let mut runs = Sequence::<Run>::new();
        #[unroll]
        for ahead in 0..comptime!(layer.unroll) {
            runs.push(layer.run((next + ahead * lanes).min(count - 1), start));
        }
        #[unroll]
        for ahead in 0..comptime!(layer.unroll as usize) {
            let run = &runs[ahead];
            if comptime!(ahead == 0).runtime() || next + comptime!(ahead as u32) * lanes < count {
                deliver(run, codec, tiles, corner, fill, tile, output, pass);
            }
        }
        next += lanes * comptime!(layer.unroll);
    }
}

/// Measures a run, writes it straight to the output, or converts it and puts it into the tile.
#[cube]
#[expect(clippy::too_many_arguments, reason = "kernels pass their context by hand")]
fn deliver(
    run: &Run,
    codec: &Codec,
    tiles: &Tiles,
    corner: &Array<u32>,
    fill: &Sequence<Number>,
    tile: &[Atomic<u32>],
    output: &mut Output,
    #[comptime] pass: Pass,
) {
    if comptime!(pass.measures) {
        codec.measure(run, tiles, corner, tile, output);
    } else if comptime!(matches!(pass.passes, Passes::Overwrite { .. })) {
        #[unroll]
        for word in 0..comptime!(run.len) {
            tiles.store_word(corner, run.local + comptime!(word as u32), run.values[word], output);
        }
    } else {
        let values = codec.convert(run, tiles, corner, tile);
        let len = comptime!(run.len as u32);
        let shape = comptime!(tiles.shape);
        put(tile, run.local, &values, fill_word(fill, 0u32), len, comptime!(pass.covers), shape);
    }
}

#[cube]
impl StoredBlocks {
    /// The first block of a key range, and the one after its last.
    fn blocks(&self, range: u32) -> Vector<u32, Const<2>> {
        #[comptime]
        match &self.index {
            ComptimeOption::Some(index) => index.table[range as usize],
            ComptimeOption::None => {
                let mut only = Vector::<u32, Const<2>>::new(0u32);
                only.insert(1usize, 1u32);
                only
            }
        }
    }

    /// Reads the run with this `number` in a key range.
    fn run(&self, number: u32, start: &RangeStart) -> Run {
        let (blocks, run) = self.runs_per_block.div_mod(number);
        let (run_offset, run_local) = sums(&self.runs, run);
        let block = start.block + blocks;
        let offset = start.offset + self.first_offset.get() + run_offset;
        let mut local = start.local + self.first_local.get() + run_local;
        let len = comptime!(self.run as usize);
        let mut values = Array::<u32>::new(len);
        #[unroll]
        for index in 0..len {
            let position = block * self.block_size.get() + offset + comptime!(index as u32);
            values[index] = element(&self.data, position, comptime!(self.bits));
        }
        #[comptime]
        match &self.index {
            ComptimeOption::Some(index) => {
                let (_, place) = sums(
                    &index.places,
                    index.keys[block as usize] - self.ranges.first_key.get() - start.key,
                );
                local += place;
            }
            ComptimeOption::None => {}
        }
        Run { block, offset, local, values, len }
    }
}

/// Puts a run into the tile. Narrow elements share their word with other units', so they are
/// written with atomics. Over the fill, whose bits are known, one `xor` does it. If the run
/// `covers` an earlier layer, its place is cleared first.
#[cube]
fn put(
    tile: &[Atomic<u32>],
    local: u32,
    values: &Array<u32>,
    fill: u32,
    #[comptime] run: u32,
    #[comptime] covers: bool,
    #[comptime] shape: TileShape,
) {
    let bits = comptime!(shape.bits);
    let together = comptime!(run.min(32 / bits));
    #[unroll]
    for group in 0..comptime!(run / together) {
        let mut packed = 0u32;
        #[unroll]
        for place in 0..together {
            packed |=
                values[comptime!((group * together + place) as usize)] << comptime!(place * bits);
        }
        let first = local + comptime!(group * together);
        let word = &tile[word_slot(first / comptime!(32 / bits), shape)];
        let mask = comptime!(ones(together * bits));
        if comptime!(together * bits == 32) {
            word.store(packed);
        } else if covers {
            word.fetch_and((mask << shift_of(first, bits)) ^ 0xffff_ffffu32);
            word.fetch_or(packed << shift_of(first, bits));
        } else {
            word.fetch_xor((packed ^ (fill & mask)) << shift_of(first, bits));
        }
    }
}
