//! Tiles that are filled from the stored side, so that the work follows the stored elements.
//!
//! The blocks of a tile lie in a few *segments*: ranges of neighbouring keys. A CSR tile is one
//! segment of one row; a CSC tile has a short one for each of its columns.

use cubecl::{prelude::*, std::FastDivmod};

use crate::{
    CUBE_UNITS,
    fields::{element, ones, shift_of},
    float::{Dequantization, MAGNITUDE, dequantize},
    gather::fill_word,
    index::{Program, Term, lower_bound, sums},
    output::{FAULT_VALUE_RANGE, Output},
    quantize::{Codes, Grid, encode},
    tile::{TileShape, Tiles, slot},
};

/// The keys that each tile takes.
#[derive(CubeLaunch, CubeType)]
pub struct Segments {
    /// From a tile to its first key and its first offset in a block.
    pub tiles: Sequence<Term>,
    /// From a segment to its first key in the tile, and its local index.
    pub starts: Sequence<Term>,
    pub first_key: u32,
    pub per_tile: u32,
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
        let (tile_key, _) = sums(&segments.tiles, entry / 2 / segments.per_tile);
        let (start_key, _) = sums(&segments.starts, entry / 2 % segments.per_tile);
        // A tile that hangs over the edge of a flipped axis starts below 0.
        let key =
            i32::reinterpret(segments.first_key + tile_key + start_key + entry % 2 * span).max(0);
        table[ABSOLUTE_POS] = lower_bound(keys, count, key as u32);
    }
}

/// The keys of a sparse tensor, with the table from [`find_segments`].
#[derive(CubeLaunch, CubeType)]
pub struct Lookup {
    pub keys: Box<[u32]>,
    pub table: Box<[Vector<u32, Const<2>>]>,
    /// From a key in its segment to a local index, in the second sum.
    pub places: Sequence<Term>,
}

/// Stored blocks, and how they fall into the tiles.
#[derive(CubeLaunch, CubeType)]
pub struct Layer {
    pub data: Box<[u32]>,
    pub index: ComptimeOption<Lookup>,
    pub segments: Segments,
    /// The units that share a segment are `2^lanes`.
    pub lanes: u32,
    /// From one of a block's runs in the tile to its offset in the block, and its local index.
    pub runs: Sequence<Term>,
    pub runs_per_block: u32,
    pub run_divisor: FastDivmod<u32>,
    pub block_size: u32,
    pub first_offset: u32,
    pub first_local: u32,
    /// The elements that lie side by side both in a block and in the tile.
    #[cube(comptime)]
    pub run: u32,
    #[cube(comptime)]
    pub bits: u32,
}

/// The scales of a quantized layer.
#[derive(CubeLaunch, CubeType)]
pub struct Scales {
    pub data: Box<[u32]>,
    /// From an offset in a block, as the column, to its scale among the block's.
    pub layout: Program,
    pub per_block: u32,
    pub faults: Box<[Atomic<u32>]>,
    #[cube(comptime)]
    pub formats: Dequantization,
}

/// The scales that `f32` values are quantized with.
#[derive(CubeLaunch, CubeType)]
pub struct Encoder {
    pub grid: Grid,
    pub scales: Box<[u32]>,
    #[cube(comptime)]
    pub codes: Codes,
}

/// What happens to the stored elements.
#[derive(CubeLaunch, CubeType)]
pub enum Codec {
    Move,
    Dequantize(Scales),
    Quantize(Encoder),
    /// Nothing is written but the largest magnitude of each block, as the output's words.
    Measure(Grid),
}

/// Builds the tiles from `layers`; a later one covers an earlier one.
#[cube(launch_unchecked)]
pub fn scatter(
    layers: Sequence<Layer>,
    codec: Codec,
    tiles: Tiles,
    fill: Sequence<u32>,
    output: &mut Output,
    #[comptime] writes_tiles: bool,
) {
    let index = CUBE_POS as u32;
    if index >= tiles.count {
        terminate!();
    }
    let shape = comptime!(tiles.shape);
    let tile = Shared::<[Atomic<u32>]>::new_slice(comptime!(if writes_tiles {
        shape.words as usize
    } else {
        1
    }));
    let corner = tiles.corner(index);
    if writes_tiles {
        #[unroll]
        for round in 0..comptime!(shape.words / CUBE_UNITS) {
            let chunk = UNIT_POS + comptime!(round / shape.width * CUBE_UNITS);
            let word = chunk * comptime!(shape.width) + comptime!(round % shape.width);
            tile[slot(word, shape)].store(fill_word(&fill, word));
        }
    }
    #[unroll]
    for depth in 0..layers.len() {
        let layer = &layers[depth];
        if writes_tiles {
            sync_cube();
        }
        let (tile_key, tile_offset) = sums(&layer.segments.tiles, index);
        let lanes = 1u32 << layer.lanes;
        let mut segment = UNIT_POS >> layer.lanes;
        while segment < layer.segments.per_tile {
            let (start_key, start_local) = sums(&layer.segments.starts, segment);
            let (first, end) = layer.blocks(index * layer.segments.per_tile + segment);
            let mut task = UNIT_POS & (lanes - 1);
            while task < (end - first) * layer.runs_per_block {
                let (block, offset, local) = layer.task(task, first, tile_key + start_key);
                let (offset, local) = (offset + tile_offset, local + start_local);
                let values = convert(layer, &codec, &tiles, &corner, block, offset, local, output);
                if writes_tiles {
                    put(
                        &tile,
                        local,
                        &values,
                        fill[0],
                        comptime!(layer.run),
                        comptime!(depth > 0),
                        shape,
                    );
                }
                task += lanes;
            }
            segment += CUBE_UNITS >> layer.lanes;
        }
    }
    if writes_tiles {
        sync_cube();
        tiles.write(&corner, &tile, output);
    }
}

#[cube]
impl Layer {
    /// The first block of a segment, and the one after its last.
    fn blocks(&self, segment: u32) -> (u32, u32) {
        let mut first = 0u32;
        let mut end = 1u32;
        #[comptime]
        match &self.index {
            ComptimeOption::Some(index) => {
                let both = index.table[segment as usize];
                first = both.extract(0usize);
                end = both.extract(1usize);
            }
            ComptimeOption::None => {}
        }
        (first, end)
    }

    /// The block, offset and local index of one run of a segment.
    fn task(&self, task: u32, first_block: u32, segment_key: u32) -> (u32, u32, u32) {
        let mut block = first_block + task;
        let mut offset = self.first_offset;
        let mut local = self.first_local;
        if self.runs.len().comptime() > 0 {
            let (blocks, run) = self.run_divisor.div_mod(task);
            let (run_offset, run_local) = sums(&self.runs, run);
            block = first_block + blocks;
            offset += run_offset;
            local += run_local;
        }
        #[comptime]
        match &self.index {
            ComptimeOption::Some(index) => {
                let (_, place) = sums(
                    &index.places,
                    index.keys[block as usize] - self.segments.first_key - segment_key,
                );
                local += place;
            }
            ComptimeOption::None => {}
        }
        (block, offset, local)
    }
}

/// The output elements of one run.
#[cube]
#[expect(clippy::too_many_arguments, reason = "kernels pass their context by hand")]
fn convert(
    layer: &Layer,
    codec: &Codec,
    tiles: &Tiles,
    corner: &Array<u32>,
    block: u32,
    offset: u32,
    local: u32,
    output: &mut Output,
) -> Array<u32> {
    let run = comptime!(layer.run as usize);
    let mut values = Array::<u32>::new(run);
    #[unroll]
    for index in 0..run {
        let position = block * layer.block_size + offset + comptime!(index as u32);
        values[index] = element(&layer.data, position, comptime!(layer.bits));
    }
    match codec {
        Codec::Move => {}
        Codec::Dequantize(scales) => {
            let formats = comptime!(scales.formats);
            #[unroll]
            for index in 0..run {
                let (_, place, _) = scales.layout.run(0u32, offset + comptime!(index as u32));
                let scale = element(
                    &scales.data,
                    block * scales.per_block + place,
                    comptime!(formats.scales.bits),
                );
                let (value, overflows) = dequantize(values[index], scale, formats);
                values[index] = value;
                if overflows {
                    let (_, inside) = tiles.locate(corner, local + comptime!(index as u32), 0usize);
                    if inside {
                        scales.faults[0].fetch_or(FAULT_VALUE_RANGE);
                    }
                }
            }
        }
        Codec::Quantize(encoder) => {
            let (coordinates, _) = tiles.locate(corner, local, 0usize);
            let scale = element(&encoder.scales, encoder.grid.block_of(&coordinates), 32u32);
            #[unroll]
            for index in 0..run {
                values[index] = encode(values[index], scale, comptime!(encoder.codes));
            }
        }
        Codec::Measure(grid) => {
            let mut largest = 0u32;
            #[unroll]
            for index in 0..run {
                largest = largest.max(values[index] & MAGNITUDE);
            }
            let (coordinates, inside) = tiles.locate(corner, local, 0usize);
            if inside {
                output.raise(grid.block_of(&coordinates), largest);
            }
        }
    }
    values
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
        let word = &tile[slot(first / comptime!(32 / bits), shape)];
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
