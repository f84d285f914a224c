//! The kernel for dense storage across its order: a tile is read by columns and written by rows.
//!
//! Elements narrower than a word are not moved one by one. A unit loads a square of them, such as 4
//! words of 4 bytes, and transposes it in its registers by swapping corners of growing size:
//!
//! ```text
//! a b c d     swap across     a e c g     swap across     a e i m
//! e f g h     within each     b f d h     the whole       b f j n
//! i j k l     2 x 2 square    i m k o     4 x 4 square    c g k o
//! m n o p                     j n l p                     d h l p
//! ```

use cubecl::prelude::*;

use crate::{
    fields::{element, low_halves, word_from},
    index::{KernelDigit, sums},
    output::Output,
    tile::{Tiles, unit, word_slot},
};

/// Where the tiles lie in the source.
#[derive(CubeLaunch, CubeType)]
pub struct SourceColumns {
    /// From the number of a tile to the lowest position of its first column, which is the second sum.
    pub(crate) tiles: Sequence<KernelDigit>,
    pub(crate) start: u32,
    /// The elements of the source from one column to the next.
    pub(crate) stride: u32,
    /// Whether every column of every tile starts on a word.
    #[cube(comptime)]
    pub(crate) aligned: bool,
    /// Whether going down a column goes backward in the source.
    #[cube(comptime)]
    pub(crate) flipped: bool,
    /// The words of a tile's column and of its row, powers of two.
    #[cube(comptime)]
    pub(crate) column_words: u32,
    #[cube(comptime)]
    pub(crate) row_words: u32,
}

/// Builds each tile from its columns in `data`.
#[cube(launch_unchecked)]
pub fn transpose(data: &[u32], columns: SourceColumns, tiles: Tiles, output: &mut Output) {
    let index = CUBE_POS as u32;
    if index >= tiles.count {
        terminate!();
    }
    let shape = comptime!(tiles.shape);
    let bits = comptime!(shape.bits);
    let side = comptime!(32 / bits);
    let row_words = comptime!(columns.row_words);
    let column_words = comptime!(columns.column_words);
    let tile = Shared::<[Atomic<u32>]>::new_slice(comptime!(shape.words as usize));
    let (_, start) = sums(&columns.tiles, index);
    #[unroll]
    for round in 0..comptime!((column_words * row_words).div_ceil(shape.units)) {
        let square = unit(shape) + comptime!(round * shape.units);
        let (top, left) = (square % column_words * side, square / column_words);
        if left < row_words {
            let mut words = Array::<u32>::new(comptime!(side as usize));
            let corner = columns.start + start + top + left * side * columns.stride;
            #[unroll]
            for line in 0..side {
                words[comptime!(line as usize)] = if comptime!(columns.aligned) {
                    element(data, (corner + line * columns.stride) / side, 32u32)
                } else {
                    word_from(data, corner + line * columns.stride, bits)
                };
            }
            turn(&mut words, bits);
            #[unroll]
            for line in 0..side {
                let row = if comptime!(columns.flipped) {
                    comptime!(column_words * side - 1) - top - line
                } else {
                    top + line
                };
                tile[word_slot(row * row_words + left, shape)]
                    .store(words[comptime!(line as usize)]);
            }
        }
    }
    sync_cube();
    tiles.write(&tiles.corner(index), &tile, output);
}

/// Transposes a square of elements, one word to a row. Each round swaps the two corners off the
/// diagonal of every square that is twice as wide as in the round before.
#[cube]
fn turn(words: &mut Array<u32>, #[comptime] bits: u32) {
    #[unroll]
    for round in 0..comptime!((32 / bits).ilog2()) {
        let size = comptime!(bits << round);
        let low = comptime!(low_halves(size));
        let high = comptime!(!low_halves(size));
        #[unroll]
        for upper in 0..comptime!(32 / bits as usize) {
            let lower = comptime!(upper | (1usize << round));
            if comptime!(lower != upper) {
                let (a, b) = (words[upper], words[lower]);
                words[upper] = (a & low) | ((b << size) & high);
                words[lower] = ((a >> size) & low) | (b & high);
            }
        }
    }
}
