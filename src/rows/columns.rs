//! From rows to compressed columns, by counting.
//!
//! Each thread takes a share of the rows and counts its entries in every column. That tells each where
//! its part of a column starts. If two threads count `[1, 2]` and `[3, 0]`, the columns start at 0 and
//! 4, and the second thread writes from the positions 1 and 6 on.

use super::{Band, Fibres, Row, piece::Piece};
use crate::{
    Result,
    cpu::SharedOutput,
    storage::changed_meanwhile,
    system::{memory, parallel, watch::checkpoint},
};

/// The place of an `entry`. Each lies in another memory line of the output, so that of a later entry is
/// fetched meanwhile.
#[inline(always)]
fn announced(output: &SharedOutput, places: &[usize], entry: usize) -> usize {
    const AHEAD: usize = 24;
    places.get(entry + AHEAD).inspect(|&&later| output.prefetch(later, 1));
    places[entry]
}

impl Band<'_> {
    /// The compressed form of the rows' transpose.
    pub fn into_columns(self) -> Result<Fibres> {
        let (columns, pieces) = (self.of.shape()[1], self.pieces(1));
        // A share that has fewer entries than there are columns would spend its time on the counts.
        let shares =
            (self.stored_entries() / columns).clamp(1, rayon::current_num_threads() as u64);
        let shares = Vec::from_iter(pieces.chunks(pieces.len().div_ceil(shares as usize)));
        let counts = shares.iter().map(|_| memory::zeroed::<u64>(columns, "the columns' lengths"));
        let mut next = counts.collect::<Result<Vec<_>>>()?;
        self.in_shares(&shares, &mut next, false, |_, piece, counts, _| {
            piece.columns().iter().for_each(|&column| counts[column as usize] += 1);
            Ok(())
        })?;

        let (mut end, mut ends) = (0, next.clone());
        let length = |column: usize| {
            let start = end;
            for (next, ends) in next.iter_mut().zip(&mut ends) {
                end += std::mem::replace(&mut next[column], end);
                ends[column] = end;
            }
            end - start
        };
        let lengths = Vec::from_iter((0..columns as usize).map(length));
        let write = |_: &[u64], indices: &SharedOutput, values: &SharedOutput| {
            self.in_shares(&shares, &mut next, true, |rows, piece, next, places| {
                places.clear();
                places.extend(piece.columns().iter().map(|&column| {
                    next[column as usize] += 1;
                    next[column as usize] as usize - 1
                }));
                if places.iter().fold(false, |any, &place| any | (place as u64 >= end)) {
                    return Err(changed_meanwhile());
                }
                let places = &places[..];
                for (row, entries) in rows.iter().zip(piece.rows()) {
                    let moves = entries.map(|entry| (0, announced(indices, places, entry)));
                    indices.copy_runs(&row.place.to_ne_bytes(), 1, moves);
                }
                let moves =
                    (0..places.len()).map(|entry| (entry, announced(values, places, entry)));
                values.copy_runs(piece.values(), 1, moves);
                Ok(())
            })?;
            let is_full = next.iter().zip(&ends).all(|(next, ends)| next == ends);
            is_full.then_some(()).ok_or_else(changed_meanwhile)
        };
        // SAFETY: each share has written from its start in each column up to its end there.
        unsafe { Fibres::build(lengths, (1, self.of.gather.dtype()), write) }
    }

    /// Visits the pieces of each share in order, with the share's number for each column.
    fn in_shares(
        &self,
        shares: &[&[&[Row]]],
        numbers: &mut [Vec<u64>],
        with_values: bool,
        visit: impl Fn(&[Row], &Piece, &mut [u64], &mut Vec<usize>) -> Result<()> + Sync,
    ) -> Result<()> {
        let outcome = parallel::try_for_each(shares.iter().zip(numbers), |(share, numbers)| {
            let (mut piece, mut spare) = (Piece::default(), Vec::new());
            share.iter().try_for_each(|rows| {
                checkpoint()?;
                piece.read(self.of, rows, with_values)?;
                visit(rows, &piece, numbers, &mut spare)
            })
        });
        outcome.map_err(|error| self.of.in_full(error))
    }
}
