//! Tiles that are filled from the stored side, so that the work follows the stored elements.
//!
//! The blocks of a tile lie in a few *segments*: ranges of neighbouring keys. A CSR tile is one
//! segment of one row; a CSC tile has a short one for each of its columns.

use cubecl::prelude::*;

use crate::{
    codec::{Codec, Run},
    fields::{element, ones, shift_of},
    gather::fill_word,
    index::{Term, lower_bound, sums},
    number::{Divisor, Number},
    output::Output,
    tile::{TileShape, Tiles, unit, word_slot},
};

/// The keys that each tile takes.
#[derive(CubeLaunch, CubeType)]
pub struct Segments {
    /// From a tile to its first key and its first offset in a block.
    pub(crate) tiles: Sequence<Term>,
    /// From a segment to its first key in the tile, and its local index.
    pub(crate) starts: Sequence<Term>,
    pub(crate) first_key: Number,
    pub(crate) per_tile: Number,
}

/// Finds the blocks of each segment of `span` keys: `table` gets the first and the end of each.
#[cube(launch_unchecked)]
pub fn find_segments(
    keys: &[u32],
    count: u32,
    segments: Segments,
    span: u32,
    table: &mut [u32],
    entries: u32,
) {
    let entry = ABSOLUTE_POS as u32;
    if entry < entries {
        let (tile_key, _) = sums(&segments.tiles, entry / 2 / segments.per_tile.get());
        let (start_key, _) = sums(&segments.starts, entry / 2 % segments.per_tile.get());
        // A tile that hangs over the edge of a flipped axis starts below 0.
        let key =
            i32::reinterpret(segments.first_key.get() + tile_key + start_key + entry % 2 * span)
                .max(0);
        table[ABSOLUTE_POS] = lower_bound(keys, count, key as u32);
    }
}

/// The keys of a sparse tensor, with the table from [`find_segments`].
#[derive(CubeLaunch, CubeType)]
pub struct Lookup {
    pub(crate) keys: Box<[u32]>,
    pub(crate) table: Box<[Vector<u32, Const<2>>]>,
    /// From a key in its segment to a local index, in the second sum.
    pub(crate) places: Sequence<Term>,
}

/// Stored blocks, and how they fall into the tiles.
#[derive(CubeLaunch, CubeType)]
pub struct Layer {
    pub(crate) data: Box<[u32]>,
    pub(crate) index: ComptimeOption<Lookup>,
    pub(crate) segments: Segments,
    /// From one of a block's runs in the tile to its offset in the block, and its local index.
    pub(crate) runs: Sequence<Term>,
    pub(crate) runs_per_block: Divisor,
    pub(crate) block_size: Number,
    pub(crate) first_offset: Number,
    pub(crate) first_local: Number,
    /// The units that share a segment, a power of two.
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
    layers: Sequence<Layer>,
    codec: Codec,
    tiles: Tiles,
    fill: Sequence<Number>,
    output: &mut Output,
    #[comptime] passes: Passes,
) {
    let index = CUBE_POS as u32;
    if index >= tiles.count {
        terminate!();
    }
    let tile =
        Shared::<[Atomic<u32>]>::new_slice(comptime!(passes.shared_words(tiles.shape) as usize));
    let corner = tiles.corner(index);
    if comptime!(matches!(passes, Passes::Measure | Passes::Both { .. })) {
        visit(&layers, &codec, &tiles, &corner, &fill, &tile, output, passes, true);
    }
    if comptime!(matches!(passes, Passes::Both { .. })) {
        sync_cube();
        codec.settle_scales(&tiles, &corner, &tile);
    }
    if comptime!(passes != Passes::Measure) {
        visit(&layers, &codec, &tiles, &corner, &fill, &tile, output, passes, false);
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
    Overwrite,
    /// Raises the largest magnitude of each block, which are the output's words.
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
            Self::Measure | Self::Overwrite => 1,
            Self::Both { blocks } => shape.words + blocks.next_multiple_of(shape.units),
        }
    }
}

/// One pass over the stored elements of the cube's tile. The first one also fills the tile.
#[cube]
#[expect(clippy::too_many_arguments, reason = "kernels pass their context by hand")]
fn visit(
    layers: &Sequence<Layer>,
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
    let index = CUBE_POS as u32;
    #[unroll]
    for depth in 0..layers.len() {
        let layer = &layers[depth];
        let (tile_key, tile_offset) = sums(&layer.segments.tiles, index);
        let (segments, lanes) = (layer.segments.per_tile.get(), layer.lanes.get());
        let (group, lane) = layer.lanes.div_mod(unit(shape));
        let mut segment = group;
        // This load is under way while the tile is filled.
        let mut blocks = layer.blocks(index * segments + segment.min(segments - 1));
        if comptime!(depth == 0 && (measures || passes == Passes::Place)) {
            #[unroll]
            for round in 0..comptime!(passes.shared_words(shape) / shape.units) {
                // See `slot`: a round lies in one plane, or each unit stays with one word of four.
                let plane = comptime!(round * shape.units / (shape.words / shape.width));
                let word = if comptime!(shape.width == 1) { unit(shape) } else { plane.runtime() };
                tile[(unit(shape) + comptime!(round * shape.units)) as usize]
                    .store(fill_word(fill, word));
            }
        }
        if comptime!(passes == Passes::Overwrite) {
            #[unroll]
            for round in 0..comptime!(if depth == 0 { shape.words / shape.units } else { 0 }) {
                let local = unit(shape) + comptime!(round * shape.units);
                tiles.store_word(corner, local, fill_word(fill, unit(shape)), output);
            }
            sync_storage();
        } else if comptime!(passes != Passes::Measure) {
            sync_cube();
        }
        while segment < segments {
            let (start_key, start_local) = sums(&layer.segments.starts, segment);
            let first = blocks.extract(0usize);
            let tasks = (blocks.extract(1usize) - first) * layer.runs_per_block.get();
            let mut task = lane;
            while task < tasks {
                let mut runs = Sequence::<Run>::new();
                #[unroll]
                for ahead in 0..comptime!(layer.unroll) {
                    let task = (task + ahead * lanes).min(tasks - 1);
                    runs.push(layer.run(
                        task,
                        first,
                        tile_key + start_key,
                        tile_offset,
                        start_local,
                    ));
                }
                #[unroll]
                for ahead in 0..comptime!(layer.unroll as usize) {
                    let run = &runs[ahead];
                    if comptime!(ahead == 0).runtime()
                        || task + comptime!(ahead as u32) * lanes < tasks
                    {
                        if measures {
                            codec.measure(run, tiles, corner, tile, output);
                        } else if comptime!(passes == Passes::Overwrite) {
                            #[unroll]
                            for word in 0..comptime!(run.len) {
                                tiles.store_word(
                                    corner,
                                    run.local + comptime!(word as u32),
                                    run.values[word],
                                    output,
                                );
                            }
                        } else {
                            let values = codec.convert(run, tiles, corner, tile);
                            put(
                                tile,
                                run.local,
                                &values,
                                fill_word(fill, 0u32),
                                comptime!(layer.run),
                                comptime!(depth > 0),
                                shape,
                            );
                        }
                    }
                }
                task += lanes * comptime!(layer.unroll);
            }
            let (groups, _) = layer.lanes.div_mod(comptime!(shape.units).runtime());
            segment += groups;
            if segment < segments {
                blocks = layer.blocks(index * segments + segment);
            }
        }
    }
}

#[cube]
impl Layer {
    /// The first block of a segment, and the one after its last.
    fn blocks(&self, segment: u32) -> Vector<u32, Const<2>> {
        #[comptime]
        match &self.index {
            ComptimeOption::Some(index) => index.table[segment as usize],
            ComptimeOption::None => {
                let mut only = Vector::<u32, Const<2>>::new(0u32);
                only.insert(1usize, 1u32);
                only
            }
        }
    }

    /// Reads one run of a segment, which starts at the given block, key, offset and local index.
    fn run(&self, task: u32, block: u32, key: u32, offset: u32, local: u32) -> Run {
        let (blocks, run) = self.runs_per_block.div_mod(task);
        let (run_offset, run_local) = sums(&self.runs, run);
        let (block, offset) = (block + blocks, offset + self.first_offset.get() + run_offset);
        let mut local = local + self.first_local.get() + run_local;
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
                    index.keys[block as usize] - self.segments.first_key.get() - key,
                );
                local += place;
            }
            ComptimeOption::None => {}
        }
        Run { block, offset, local, values, len }
    }
}

/// Puts a run into the tile, where the fill is, or an earlier layer if `covers`.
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
