//! What happens to stored elements on their way into a tile of the scatter kernel.
//!
//! Quantizing needs the scale of a block before any of its codes. If every block lies in one tile,
//! a cube measures its own blocks and then encodes them, in one launch. Otherwise one launch
//! measures all blocks, [`fit_blocks`](crate::quantize::fit_blocks) gives them their scales, and a
//! third launch encodes.

use cubecl::prelude::*;

use crate::{
    fields::element,
    formula::{Decoder, NOTHING_NOTED, is_tiny},
    index::{KernelDigit, KernelProgram, sums},
    number::Number,
    output::Output,
    quantize::{Fit, Fitter, Grid, encode, key},
    tile::{Tiles, unit},
};

/// Elements that lie side by side both in a block and in the tile.
#[derive(CubeType)]
pub(crate) struct Run {
    /// The stored block, and the first element's offset in it.
    pub(crate) block: u32,
    pub(crate) offset: u32,
    /// The first element's index in the tile.
    pub(crate) local: u32,
    pub(crate) values: Array<u32>,
    #[cube(comptime)]
    pub(crate) len: usize,
}

/// An operand of codes in stored blocks.
#[derive(CubeLaunch, CubeType)]
pub struct BlockOperand {
    pub(crate) data: Box<[u32]>,
    /// From a code's offset in its block, as the column, to its element among the block's.
    pub(crate) layout: KernelProgram,
    pub(crate) per_block: Number,
}

/// The parts of a formula after the codes.
#[derive(CubeLaunch, CubeType)]
pub struct BlockOperands {
    pub(crate) operands: Sequence<BlockOperand>,
    pub(crate) decoder: Decoder,
}

#[cube]
impl BlockOperands {
    /// The value of the code at `offset` in a stored `block`, and whether it is out of range.
    fn dequantize(&self, code: u32, block: u32, offset: u32) -> (u32, bool) {
        let formula = comptime!(self.decoder.formula);
        let mut elements = Array::<u32>::new(comptime!(formula.count()));
        elements[0] = code;
        #[unroll]
        for part in 1..comptime!(formula.count()) {
            let operand = &self.operands[comptime!(part - 1)];
            let place = operand.layout.offset(offset);
            let position = block * operand.per_block.get() + place;
            elements[part] =
                element(&operand.data, position, comptime!(formula.part(part).format.bits));
        }
        let mut least = NOTHING_NOTED.runtime();
        let (quick, quick_overflows) = self.decoder.value(&elements, &mut least, false);
        let mut value = quick;
        let mut overflows = quick_overflows;
        if comptime!(formula.can_be_tiny()) {
            let needs_care = is_tiny(least);
            if needs_care {
                let (exact, exact_overflows) = self.decoder.value(&elements, &mut least, true);
                value = exact;
                overflows = exact_overflows;
            }
        }
        (value, overflows)
    }
}

/// Scales and offsets that an earlier launch has found.
#[derive(CubeLaunch, CubeType)]
pub struct Encoder {
    pub(crate) grid: Grid,
    /// The `f32` scale of each block, followed by its offset if it has one.
    pub(crate) fitted: Box<[u32]>,
}

/// Blocks that each lie in one tile, which keeps a word for each after its own words.
#[derive(CubeLaunch, CubeType)]
pub struct Nested {
    pub(crate) grid: Grid,
    /// From a local index to its block, and from a block to its first local index: second sums.
    pub(crate) blocks: Sequence<KernelDigit>,
    pub(crate) corners: Sequence<KernelDigit>,
    /// Gets `f32` scales. Narrower ones share words between tiles, so for those it gets the blocks'
    /// keys, and a later launch fits them again.
    pub(crate) scales: Box<[Atomic<u32>]>,
    pub(crate) fitter: Fitter,
    #[cube(comptime)]
    pub(crate) count: u32,
}

/// How a stored element becomes one of the output.
#[derive(CubeLaunch, CubeType)]
#[allow(clippy::large_enum_variant, reason = "it exists only while a kernel is traced")]
pub enum Codec {
    /// Keeps its bits.
    Move,
    /// Takes it as the code of a formula.
    Dequantize(BlockOperands),
    /// Only takes it into its block's keys.
    Measure(Grid),
    /// Rounds it to a code, with a known scale.
    Quantize(Encoder),
    /// Measures and quantizes in one launch.
    QuantizeNested(Nested),
}

#[cube]
impl Nested {
    /// The word of shared memory for the block of a local index.
    fn slot(&self, local: u32, tiles: &Tiles) -> usize {
        let (_, block) = sums(&self.blocks, local);
        (comptime!(tiles.shape.words) + block) as usize
    }
}

/// The greatest key number `which` among the run's first `count` values.
#[cube]
fn greatest_key(run: &Run, count: u32, #[comptime] fit: Fit, #[comptime] which: u32) -> u32 {
    let mut greatest = 0u32;
    #[unroll]
    for index in 0..comptime!(run.len) {
        let own = key(run.values[index], fit, which);
        greatest = greatest.max(select(comptime!(index as u32) < count, own, 0u32));
    }
    greatest
}

#[cube]
impl Codec {
    /// Takes a run of `f32` values into its block's keys.
    pub(crate) fn measure(
        &self,
        run: &Run,
        tiles: &Tiles,
        corner: &Array<u32>,
        tile: &[Atomic<u32>],
        output: &mut Output,
    ) {
        let (coordinates, inside) = tiles.locate(corner, run.local, 0usize);
        // A run can hang over the end of the output's row.
        let row = &tiles.axes[0];
        let left = row.extent.get() - coordinates[0];
        if inside {
            match self {
                Codec::Measure(grid) => {
                    let fit = comptime!(grid.codes.fit);
                    let first = grid.block_of(&coordinates) * comptime!(fit.keys());
                    #[unroll]
                    for which in 0..comptime!(fit.keys()) {
                        output.raise(first + which, greatest_key(run, left, fit, which));
                    }
                }
                Codec::QuantizeNested(nested) => {
                    let greatest = greatest_key(run, left, comptime!(nested.grid.codes.fit), 0u32);
                    tile[nested.slot(run.local, tiles)].fetch_max(greatest);
                }
                Codec::Move | Codec::Dequantize(_) | Codec::Quantize(_) => {}
            }
        }
    }

    /// Turns the keys of a tile's own blocks into scales, and writes them out.
    pub(crate) fn settle_scales(&self, tiles: &Tiles, corner: &Array<u32>, tile: &[Atomic<u32>]) {
        match self {
            Codec::QuantizeNested(nested) => {
                let shape = comptime!(tiles.shape);
                let is_wide = comptime!(nested.fitter.scales.format.bits == 32);
                let mut block = unit(shape);
                while block < comptime!(nested.count) {
                    let slot = &tile[(comptime!(shape.words) + block) as usize];
                    let greatest = slot.load();
                    let mut scale = 0u32;
                    if greatest != 0 {
                        let (_, value) = nested.fitter.scale_of_peak(greatest);
                        scale = value;
                        slot.store(scale);
                    }
                    let (_, local) = sums(&nested.corners, block);
                    let (coordinates, inside) = tiles.locate(corner, local, 0usize);
                    if inside {
                        let result = if is_wide { scale } else { greatest };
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
        let len = comptime!(run.len);
        let mut values = Array::<u32>::new(len);
        match self {
            Codec::Dequantize(operands) => {
                #[unroll]
                for index in 0..len {
                    let ahead = comptime!(index as u32);
                    let (value, overflows) =
                        operands.dequantize(run.values[index], run.block, run.offset + ahead);
                    values[index] = value;
                    // Padding may hold anything, so only a value inside the output is at fault.
                    if overflows {
                        let (_, inside) = tiles.locate(corner, run.local + ahead, 0usize);
                        if inside {
                            operands.decoder.report_overflow();
                        }
                    }
                }
            }
            Codec::Quantize(encoder) => {
                let codes = comptime!(encoder.grid.codes);
                let (coordinates, _) = tiles.locate(corner, run.local, 0usize);
                let first = encoder.grid.block_of(&coordinates) * comptime!(codes.fit.keys());
                let scale = element(&encoder.fitted, first, 32u32);
                let offset =
                    element(&encoder.fitted, first + comptime!(codes.fit.keys() - 1), 32u32);
                encode(&run.values, scale, offset, &mut values, len, codes);
            }
            Codec::QuantizeNested(nested) => {
                let scale = tile[nested.slot(run.local, tiles)].load();
                encode(&run.values, scale, 0u32, &mut values, len, comptime!(nested.grid.codes));
            }
            Codec::Move | Codec::Measure(_) =>
            {
                #[unroll]
                for index in 0..len {
                    values[index] = run.values[index];
                }
            }
        }
        values
    }
}
