//! From rows to BSR, with no sort of the entries.
//!
//! The entries of a row of blocks each set a bit for their column of blocks. Read in order, the bits
//! are the row's indices. With blocks of 2 x 2, rows with the columns `[5, 6]` and `[0, 4]` set the
//! bits 2, 3, 0 and 2. So the blocks 0, 2 and 3 are stored, and column 5 goes to the second of them.

use std::ops::Range;

use strength_reduce::StrengthReducedU32 as Divisor;

use super::{Band, Fibres, piece::Piece};
use crate::{
    Result,
    cpu::SharedOutput,
    format::bits,
    storage::{changed_meanwhile, sort::cut},
    system::simd::vectorized,
};

/// The blocks of one row of blocks.
struct Marks {
    width: Divisor,
    /// A bit for each column of blocks, and for each word of those, the blocks before it.
    words: Vec<(u64, u32)>,
    /// The words that have a bit set.
    touched: Vec<u32>,
}

impl Marks {
    fn new(columns: u64, width: u64) -> Self {
        let words = vec![(0, 0); columns.div_ceil(width).div_ceil(64) as usize];
        Self { width: Divisor::new(width as u32), words, touched: Vec::new() }
    }

    /// Marks the blocks of these `rows` of `columns`, and no others. Gives their number.
    fn mark(&mut self, columns: &[u32], rows: &[Range<usize>]) -> usize {
        self.touched.drain(..).for_each(|word| self.words[word as usize].0 = 0);
        // Unless the words are many more than the entries, it is quicker to look at them all.
        let lists_words = self.words.len() > 4 * (rows[rows.len() - 1].end - rows[0].start);
        // In a matrix that is made of blocks, most rows have just the columns of the one before.
        let rows = Vec::from_iter(rows.iter().map(|row| &columns[row.clone()]));
        for &column in rows.chunk_by(|a, b| a == b).flat_map(|alike| alike[0]) {
            let block = column / self.width;
            let (word, _) = &mut self.words[block as usize / 64];
            if lists_words && *word == 0 {
                self.touched.push(block / 64);
            }
            *word |= 1 << (block % 64);
        }
        match lists_words {
            true => self.touched.sort_unstable(),
            false => self
                .touched
                .extend((0..).zip(&self.words).filter(|(_, word)| word.0 != 0).map(|(k, _)| k)),
        }
        self.touched.iter().fold(0, |before, &word| {
            self.words[word as usize].1 = before as u32;
            before + self.words[word as usize].0.count_ones() as usize
        })
    }

    fn blocks(&self) -> impl Iterator<Item = u32> {
        self.touched.iter().flat_map(|&word| {
            let rest = |bits: &u64| Some(bits & (bits - 1)).filter(|&bits| bits != 0);
            let bits = std::iter::successors(Some(self.words[word as usize].0), rest);
            bits.map(move |bits| 64 * word + bits.trailing_zeros())
        })
    }

    /// The place of a column's block among the marked ones, and its own place in that block.
    #[inline(always)]
    fn locate(&self, column: u32) -> (usize, usize) {
        let (block, within) = Divisor::div_rem(column, self.width);
        let (word, before) = self.words[block as usize / 64];
        ((before + (word & ((1 << (block % 64)) - 1)).count_ones()) as usize, within as usize)
    }
}

impl Band<'_> {
    /// The rows as BSR with blocks of this height and width, in which all else is 0.
    pub fn into_blocks(self, [height, width]: [u64; 2]) -> Result<Fibres> {
        let (dtype, size) = (self.of.gather.dtype(), (height * width) as usize);
        let (marks, height) = (|| Marks::new(self.of.shape()[1], width), height as usize);
        let groups = self.pieces(height);

        let mut lengths = vec![0; self.rows.len().div_ceil(height)];
        let parts = cut(&mut lengths, groups.iter().map(|rows| rows.len().div_ceil(height)));
        self.visit(
            groups.iter().copied().zip(parts).collect(),
            false,
            marks,
            |_, piece, lengths, marks| {
                for (length, rows) in
                    lengths.iter_mut().zip(Vec::from_iter(piece.rows()).chunks(height))
                {
                    *length = marks.mark(piece.columns(), rows) as u64;
                }
                Ok(())
            },
        )?;

        let write = |pointers: &[u64], indices: &SharedOutput, values: &SharedOutput| {
            let groups = groups.into_iter().map(|rows| (rows, rows[0].place as usize / height));
            self.visit(groups.collect(), true, marks, |_, piece, first, marks| {
                for (rows, pair) in
                    Vec::from_iter(piece.rows()).chunks(height).zip(pointers[first..].windows(2))
                {
                    let (start, len) = (pair[0] as usize, (pair[1] - pair[0]) as usize);
                    if marks.mark(piece.columns(), rows) != len {
                        return Err(changed_meanwhile());
                    }
                    // SAFETY: the pointers give each row of blocks a part of its own.
                    let (indices, out) = unsafe {
                        (
                            indices.zeroed_part(start, len),
                            values.zeroed_part(start * size, len * size),
                        )
                    };
                    let mut indices = indices.as_chunks_mut().0.iter_mut();
                    marks.blocks().for_each(|block| {
                        indices.next().into_iter().for_each(|index| *index = block.to_ne_bytes())
                    });
                    bits::with_bytes!(dtype.bits(), N => place::<N>(piece, rows, marks, size, out));
                }
                Ok(())
            })
        };
        // SAFETY: each row of blocks is cleared and written, with the length that was counted.
        unsafe { Fibres::build(lengths, (size as u64, dtype), write) }
    }
}

/// Writes the entries of `rows` to their marked blocks, which have `size` elements of `N` bytes.
fn place<const N: usize>(
    piece: &Piece,
    rows: &[Range<usize>],
    marks: &Marks,
    size: usize,
    out: &mut [u8],
) {
    let (out, values) = (out.as_chunks_mut::<N>().0, piece.values().as_chunks::<N>().0);
    // This is for the instruction that counts bits.
    vectorized(
        #[inline(always)]
        || {
            for (entries, left) in rows.iter().zip((0..).step_by(marks.width.get() as usize)) {
                for (&column, value) in
                    piece.columns()[entries.clone()].iter().zip(&values[entries.clone()])
                {
                    let (block, within) = marks.locate(column);
                    out[block * size + left + within] = *value;
                }
            }
        },
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_example() {
        let mut marks = Marks::new(8, 2);
        assert_eq!(marks.mark(&[5, 6, 0, 4], &[0..2, 2..4]), 3);
        assert!(marks.blocks().eq([0, 2, 3]));
        assert_eq!(marks.locate(5), (1, 1));
    }
}
