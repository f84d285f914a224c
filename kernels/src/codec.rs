//! What happens to stored elements on their way into a tile.

use cubecl::prelude::*;

use crate::{
    fields::element,
    float::{Dequantization, Format, MAGNITUDE, dequantize, widen},
    index::{Program, Term, sums},
    number::Number,
    output::{FAULT_VALUE_RANGE, Output},
    quantize::{Codes, Grid, encode, scale_of},
    tile::{Tiles, unit},
};

/// Elements that lie side by side both in a block and in the tile.
#[derive(CubeType)]
pub(crate) struct Run {
    pub(crate) block: u32,
    pub(crate) offset: u32,
    pub(crate) local: u32,
    pub(crate) values: Array<u32>,
    #[cube(comptime)]
    pub(crate) len: usize,
}

/// The scales of stored codes.
#[derive(CubeLaunch, CubeType)]
pub struct Scales {
    pub(crate) data: Box<[u32]>,
    /// From an offset in a block, as the column, to its scale among the block's.
    pub(crate) layout: Program,
    pub(crate) per_block: Number,
    pub(crate) faults: Box<[Atomic<u32>]>,
    #[cube(comptime)]
    pub(crate) formats: Dequantization,
}

/// Scales that an earlier launch has found.
#[derive(CubeLaunch, CubeType)]
pub struct Encoder {
    pub(crate) grid: Grid,
    pub(crate) scales: Box<[u32]>,
    #[cube(comptime)]
    pub(crate) codes: Codes,
}

/// Blocks that each lie in one tile, which keeps their scales after its own words.
#[derive(CubeLaunch, CubeType)]
pub struct Nested {
    pub(crate) grid: Grid,
    /// From a local index to its block, and from a block to its first local index: second sums.
    pub(crate) blocks: Sequence<Term>,
    pub(crate) corners: Sequence<Term>,
    /// Gets `f32` scales. For a narrower format, it gets the largest magnitudes to finish.
    pub(crate) scales: Box<[Atomic<u32>]>,
    pub(crate) faults: Box<[Atomic<u32>]>,
    #[cube(comptime)]
    pub(crate) count: u32,
    #[cube(comptime)]
    pub(crate) codes: Codes,
    #[cube(comptime)]
    pub(crate) format: Format,
}

/// How a stored element becomes one of the output.
#[derive(CubeLaunch, CubeType)]
pub enum Codec {
    /// Keeps its bits.
    Move,
    /// Multiplies it by its scale.
    Dequantize(Scales),
    /// Only takes it into its block's largest magnitude.
    Measure(Grid),
    /// Divides it by a known scale, and rounds it to a code.
    Quantize(Encoder),
    /// Measures and quantizes in one launch.
    QuantizeNested(Nested),
}

#[cube]
impl Nested {
    fn slot(&self, local: u32, tiles: &Tiles) -> usize {
        let (_, block) = sums(&self.blocks, local);
        (comptime!(tiles.shape.words) + block) as usize
    }
}

#[cube]
impl Codec {
    /// Takes a run of `f32` values into its block's largest magnitude.
    pub(crate) fn measure(
        &self,
        run: &Run,
        tiles: &Tiles,
        corner: &Array<u32>,
        tile: &[Atomic<u32>],
        output: &mut Output,
    ) {
        let (coordinates, inside) = tiles.locate(corner, run.local, 0usize);
        let row = &tiles.axes[0];
        let (mut largest, left) = (0u32, row.extent.get() - coordinates[0]);
        #[unroll]
        for index in 0..comptime!(run.len) {
            largest = largest.max(select(
                comptime!(index as u32) < left,
                run.values[index] & MAGNITUDE,
                0u32,
            ));
        }
        if inside {
            match self {
                Codec::Measure(grid) => output.raise(grid.block_of(&coordinates), largest),
                Codec::QuantizeNested(nested) => {
                    tile[nested.slot(run.local, tiles)].fetch_max(largest);
                }
                Codec::Move | Codec::Dequantize(_) | Codec::Quantize(_) => {}
            }
        }
    }

    /// Turns the largest magnitudes of a tile's own blocks into scales, and writes them out.
    pub(crate) fn settle_scales(&self, tiles: &Tiles, corner: &Array<u32>, tile: &[Atomic<u32>]) {
        match self {
            Codec::QuantizeNested(nested) => {
                let shape = comptime!(tiles.shape);
                let format = comptime!(nested.format);
                let mut block = unit(shape);
                while block < comptime!(nested.count) {
                    let slot = &tile[(comptime!(shape.words) + block) as usize];
                    let largest = slot.load();
                    let mut scale = 0u32;
                    if largest != 0 {
                        scale = widen(
                            scale_of(largest, &nested.faults, comptime!(nested.codes), format),
                            format,
                        );
                        slot.store(scale);
                    }
                    let (_, local) = sums(&nested.corners, block);
                    let (coordinates, inside) = tiles.locate(corner, local, 0usize);
                    if inside {
                        let result = if comptime!(format.bits == 32) { scale } else { largest };
                        nested.scales[nested.grid.block_of(&coordinates) as usize].store(result);
                    }
                    block += comptime!(shape.units);
                }
            }
            Codec::Move | Codec::Dequantize(_) | Codec::Measure(_) | Codec::Quantize(_) => {}
        }
    }

    /// The output elements of a run.
    pub(crate) fn convert(
        &self,
        run: &Run,
        tiles: &Tiles,
        corner: &Array<u32>,
        tile: &[Atomic<u32>],
    ) -> Array<u32> {
        let mut values = Array::<u32>::new(comptime!(run.len));
        match self {
            Codec::Dequantize(scales) => {
                let formats = comptime!(scales.formats);
                #[unroll]
                for index in 0..comptime!(run.len) {
                    let (_, place, _) =
                        scales.layout.run(0u32, run.offset + comptime!(index as u32));
                    let place = run.block * scales.per_block.get() + place;
                    let scale = element(&scales.data, place, comptime!(formats.scales.bits));
                    let (value, overflows) = dequantize(run.values[index], scale, formats);
                    values[index] = value;
                    if overflows {
                        let (_, inside) =
                            tiles.locate(corner, run.local + comptime!(index as u32), 0usize);
                        if inside {
                            scales.faults[0].fetch_or(FAULT_VALUE_RANGE);
                        }
                    }
                }
            }
            Codec::Quantize(encoder) => {
                let (coordinates, _) = tiles.locate(corner, run.local, 0usize);
                let scale = element(&encoder.scales, encoder.grid.block_of(&coordinates), 32u32);
                encode(
                    &run.values,
                    scale,
                    &mut values,
                    comptime!(run.len),
                    comptime!(encoder.codes),
                );
            }
            Codec::QuantizeNested(nested) => {
                let scale = tile[nested.slot(run.local, tiles)].load();
                encode(
                    &run.values,
                    scale,
                    &mut values,
                    comptime!(run.len),
                    comptime!(nested.codes),
                );
            }
            Codec::Move | Codec::Measure(_) =>
            {
                #[unroll]
                for index in 0..comptime!(run.len) {
                    values[index] = run.values[index];
                }
            }
        }
        values
    }
}
