//! A short way through the gather kernel, for dequantizing a transposed matrix in one pass.
//!
//! Each unit takes a box of the output that is one chunk wide. A column of it is 16 bytes of a stored
//! row, which share their operands or have a few. With 4-bit codes and a 16-bit output, a unit loads 32
//! codes and one scale from each of 8 stored rows. Row 5 of its box is then code 5 of each.
//!
//! Neighbouring units write neighbouring chunks, and the next 32 units read the next 16 bytes of the
//! same stored rows. So a cube uses all of each memory line that it reads or writes.

use cubecl::prelude::*;

use crate::{
    fields::{element, ones},
    formula::NOTHING_NOTED,
    index::Lists,
    number::Divisor,
    output::Output,
    source::{Operands, Source},
};

/// The units of a cube that write one row of the output.
pub const LANES: u32 = 32;

/// How a transposed matrix is cut into boxes.
#[derive(CubeLaunch, CubeType)]
pub struct Boxes {
    /// The codes once more, to be loaded 16 bytes at a time.
    pub(crate) codes: Box<[Vector<u32, Const<4>>]>,
    /// The chunks in a row of the output, the cubes that cover those, and the boxes down a column.
    pub(crate) row_chunks: u32,
    pub(crate) row_cubes: Divisor,
    pub(crate) down: u32,
    /// The words of codes down a column that share their operands: 1, 2 or 4.
    #[cube(comptime)]
    pub(crate) shared_words: u32,
}

#[cube]
impl Boxes {
    /// The first chunk of the unit's box, counted from the launch's, and whether it has a box.
    pub(crate) fn first_chunk(&self, #[comptime] height: u32) -> (u32, bool) {
        let (down, along) = self.row_cubes.div_mod(CUBE_POS as u32);
        let row = down * comptime!(crate::CUBE_UNITS / LANES) + UNIT_POS_X / LANES;
        let column = along * LANES + UNIT_POS_X % LANES;
        (row * height * self.row_chunks + column, row < self.down && column < self.row_chunks)
    }

    /// Writes the box from the launch's chunk `first` on, where the launch starts at chunk `margin`.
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
        let formula = comptime!(operands.decoder.formula);
        let size = comptime!(128 / formula.values.bits);
        let per_word = comptime!(32 / source.bits);
        let parts = comptime!(formula.count());

        let mut columns = Array::<Vector<u32, Const<4>>>::new(comptime!(size as usize));
        #[unroll]
        for column in 0..size {
            let position = source.find(lists, 0u32, first * size + column).position;
            columns[comptime!(column as usize)] =
                self.codes[(position / comptime!(4 * per_word)) as usize];
        }

        let mut all_right = true;
        let mut numbers = Array::<u32>::new(comptime!(size as usize * parts));
        let mut least = NOTHING_NOTED.runtime();
        #[unroll]
        for word in 0..4u32 {
            let top = first + comptime!(word * per_word) * self.row_chunks;
            #[unroll]
            for column in 0..comptime!(if word % self.shared_words == 0 { size } else { 0 }) {
                let start = comptime!(column as usize * parts);
                #[unroll]
                for part in 1..parts {
                    let operand = &operands.operands[comptime!(part - 1)];
                    let place = operand.source.find(lists, 0u32, top * size + column).position;
                    numbers[comptime!(start + part)] =
                        element(&operand.source.data, place, comptime!(operand.source.bits));
                }
                operands.decoder.decode_operands(&mut numbers, &mut least, start, false);
            }
            for row in 0..per_word {
                let mut codes = Array::<u32>::new(comptime!(size as usize));
                #[unroll]
                for column in 0..comptime!(size as usize) {
                    let all = columns[column].extract(comptime!(word as usize));
                    codes[column] = (all >> (row * source.bits)) & comptime!(ones(source.bits));
                }
                let mut words = Array::<u32>::new(4usize);
                let right = operands.quickly(&codes, &numbers, &mut least, &mut words, size, 32u32);
                all_right = all_right && right && !operands.needs_integers(&codes, least, size);
                output.store(margin + top + row * self.row_chunks, &words);
            }
        }
        all_right
    }
}
