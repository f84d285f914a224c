//! A short way through the gather kernel, for dequantizing a transposed matrix in one pass.
//!
//! Each unit takes a box of the output that is one chunk wide. A column of it is 16 bytes of a stored
//! row, which share their operands or have a few. With 4-bit codes and a 16-bit output, a unit loads 32
//! codes and one scale from each of 8 stored rows. Row 5 of its box is then code 5 of each.
//!
//! Neighbouring units write neighbouring chunks, and the next 32 units read the next 16 bytes of the
//! same stored rows. So a cube uses all of each memory line that it reads or writes.
//!
//! Rows of the output need not be whole chunks. With 19 columns and chunks of 8, row 1 starts at element
//! 19, so its first whole chunk starts at column 5, and that of row 2 at column 2. A box then loads 15
//! stored rows, of which each of its rows takes its own 8. The chunks at the end of a row, which the
//! boxes leave out, are written the general way by the launch's first cubes.

use cubecl::prelude::*;

use crate::{
    CUBE_UNITS,
    fields::{ones, pick},
    formula::NOTHING_NOTED,
    index::Lists,
    number::Divisor,
    output::Output,
    source::{Operands, Source},
};

/// The units of a cube that write one row of the output.
pub const LANES: u32 = 32;
/// The most chunks that start in a row after its last box.
pub const EDGE_CHUNKS: u32 = 2;

/// What is compiled into a kernel about its boxes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BoxShape {
    /// The elements of a chunk, a power of two.
    pub size: u32,
    /// The rows of a box, which are the codes in 16 bytes.
    pub height: u32,
    /// The elements of an output row that are left after it is cut into chunks.
    pub excess: u32,
    /// The words of codes down a column that share their operands: 1, 2 or 4.
    pub shared_words: u32,
}

impl BoxShape {
    /// The column at which the first whole chunk of this row of a box starts.
    fn shift(self, row: u32) -> u32 {
        (row * self.excess).wrapping_neg() % self.size
    }

    /// After so many rows, the shifts repeat.
    fn period(self) -> u32 {
        self.size >> (self.excess | self.size).trailing_zeros()
    }

    /// The columns that a box loads.
    pub fn width(self) -> u32 {
        2 * self.size - self.size / self.period()
    }
}

/// How a transposed matrix is cut into boxes.
#[derive(CubeLaunch, CubeType)]
pub struct Boxes {
    /// The codes once more, to be loaded 16 bytes at a time.
    pub(crate) codes: Box<[Vector<u32, Const<4>>]>,
    /// The elements in a row of the output.
    pub(crate) columns: u32,
    /// The boxes along a row, the cubes that cover those, and the boxes down a column.
    pub(crate) along: u32,
    pub(crate) row_cubes: Divisor,
    pub(crate) down: u32,
    /// The cubes that write the ends of rows.
    pub(crate) edge_cubes: u32,
    #[cube(comptime)]
    pub(crate) shape: BoxShape,
}

#[cube]
impl Boxes {
    /// The unit's first element, counted from the launch's, and how many rows it has. A box has its
    /// height, the end of a row has 1, and a spare unit has none. In each row the unit writes the first
    /// chunk that starts in this column or after it.
    pub(crate) fn share(&self) -> (u32, u32) {
        let shape = comptime!(self.shape);
        let (down, along) = self.row_cubes.div_mod(CUBE_POS as u32 - self.edge_cubes);
        let mut row = (down * comptime!(CUBE_UNITS / LANES) + UNIT_POS_X / LANES) * shape.height;
        let mut chunk = along * LANES + UNIT_POS_X % LANES;
        let mut rows = select(chunk < self.along, comptime!(shape.height), 0u32);
        if (CUBE_POS as u32) < self.edge_cubes {
            let edge = CUBE_POS as u32 * CUBE_UNITS + UNIT_POS_X;
            row = edge / EDGE_CHUNKS;
            chunk = self.along + edge % EDGE_CHUNKS;
            let start = (row * self.columns).div_ceil(shape.size) + chunk;
            rows = select(start * shape.size < (row + 1) * self.columns, 1u32, 0u32);
        }
        (
            row * self.columns + chunk * shape.size,
            select(row < self.down * shape.height, rows, 0u32),
        )
    }

    /// Writes the box from the launch's element `first` on, where the launch starts at element `margin`.
    /// Gives false if a value needs the general way.
    pub(crate) fn dequantize(
        &self,
        source: &Source,
        operands: &Operands,
        lists: &Lists,
        margin: u32,
        first: u32,
        output: &mut Output,
    ) -> bool {
        let shape = comptime!(self.shape);
        let (width, per_word) = (comptime!(shape.width() as usize), comptime!(shape.height / 4));
        let rows_at_once = comptime!(shape.period().min(per_word));
        let words_at_once = comptime!(shape.period() / rows_at_once);

        let mut columns = Array::<Vector<u32, Const<4>>>::new(width);
        #[unroll]
        for column in 0..width {
            let position = source.find(lists, 0u32, first + comptime!(column as u32)).position;
            columns[column] = self.codes[(position / shape.height) as usize];
        }

        let mut all_right = true;
        let mut numbers = Array::<u32>::new(comptime!(width * operands.decoder.formula.count()));
        let mut least = NOTHING_NOTED.runtime();
        // Written out for all its rows, a box with shifts would take seconds to compile.
        #[unroll(shape.excess == 0)]
        for group in 0..comptime!(4 / words_at_once) {
            #[unroll]
            for within in 0..words_at_once {
                let word = group * words_at_once + within;
                let top = first + word * per_word * self.columns;
                let mut codes = Array::<u32>::new(width);
                #[unroll]
                for column in 0..width {
                    codes[column] = pick(columns[column], word);
                }
                if word % shape.shared_words == 0 {
                    load_operands(operands, lists, top, &mut numbers, &mut least, width);
                }
                // A row's shift must be known as the kernel is compiled, or the columns could not stay
                // in registers. So the rows of one period are written out one by one.
                for round in 0..comptime!(per_word / rows_at_once) {
                    #[unroll]
                    for step in 0..rows_at_once {
                        let row = round * rows_at_once + step;
                        let shift = comptime!(shape.shift(within * per_word + step));
                        let mut words = Array::<u32>::new(4usize);
                        let right = row_of(
                            operands, &codes, &numbers, row, &mut least, &mut words, shift, shape,
                        );
                        all_right = all_right && right;
                        output.store(
                            (margin + top + row * self.columns + shift) / shape.size,
                            &words,
                        );
                    }
                }
            }
        }
        all_right
    }
}

/// Decodes the operands of `width` neighbouring elements, from element `first` on.
#[cube]
fn load_operands(
    operands: &Operands,
    lists: &Lists,
    first: u32,
    numbers: &mut Array<u32>,
    least: &mut u32,
    #[comptime] width: usize,
) {
    let parts = comptime!(operands.decoder.formula.count());
    #[unroll]
    for column in 0..width {
        #[unroll]
        for part in 1..parts {
            let operand = &operands.operands[comptime!(part - 1)];
            numbers[comptime!(column * parts + part)] =
                operand.source.dense_element(lists, first + comptime!(column as u32));
        }
        operands.decoder.decode_operands(numbers, least, comptime!(column * parts), false);
    }
}

/// The chunk that has code `row` of each word, from column `shift` on. Gives whether it is right.
#[cube]
#[expect(clippy::too_many_arguments, reason = "kernels pass their context by hand")]
fn row_of(
    operands: &Operands,
    words: &Array<u32>,
    numbers: &Array<u32>,
    row: u32,
    least: &mut u32,
    chunk: &mut Array<u32>,
    #[comptime] shift: u32,
    #[comptime] shape: BoxShape,
) -> bool {
    let (size, bits) = (comptime!(shape.size as usize), comptime!(128 / shape.height));
    let parts = comptime!(operands.decoder.formula.count());
    let mut codes = Array::<u32>::new(size);
    let mut own = Array::<u32>::new(comptime!(size * parts));
    #[unroll]
    for index in 0..size {
        let column = comptime!(shift as usize + index);
        codes[index] = (words[column] >> (row * bits)) & comptime!(ones(bits));
        #[unroll]
        for part in 1..parts {
            own[comptime!(index * parts + part)] = numbers[comptime!(column * parts + part)];
        }
    }
    let right = operands.quickly(&codes, &own, least, chunk, comptime!(shape.size), 32u32);
    right && !operands.needs_integers(&codes, *least, comptime!(shape.size))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_example() {
        let shape = BoxShape { size: 8, height: 32, excess: 19 % 8, shared_words: 4 };
        assert_eq!([0, 1, 2].map(|row| shape.shift(row)), [0, 5, 2]);
        assert_eq!((shape.width(), BoxShape { excess: 0, ..shape }.width()), (15, 8));
    }
}
