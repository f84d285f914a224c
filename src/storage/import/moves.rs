//! The order that sorts one sparse level.

use rayon::prelude::*;

use super::{
    level::{RawLevel, SORTING},
    reorder::reorder,
};
use crate::{
    Buffer, Result,
    storage::sort::{PIECE, sort_parts, sorted},
    system::{memory, watch::checkpoint},
};

/// A key that orders as an index tuple does, and that tuple's old position.
pub(super) type Placed = [u64; 2];

/// The old positions of a sparse level that make up each new one.
pub(crate) struct Moves {
    entries: Vec<Placed>,
    /// Where each new position starts in `entries`, and their end; none without duplicates.
    starts: Option<Vec<usize>>,
}

impl Moves {
    /// Sorts a level whose parents are blocks of the positions that moved by `outer`. Gives the new
    /// pointers too.
    pub fn sort(
        level: &RawLevel,
        outer: Option<&Self>,
        block: usize,
    ) -> Result<(Self, Vec<usize>)> {
        let (keys, mut entries) = level.entries()?;
        let parents = outer.map_or(level.bounds.len() - 1, |outer| outer.len() * block);
        let mut bounds = memory::zeroed::<usize>(parents as u64 + 1, SORTING)?;
        if parents == 1 {
            entries = sorted(&entries.chunks(PIECE).collect::<Vec<_>>(), &keys)?;
            bounds[1] = entries.len();
        } else {
            match outer {
                Some(outer) => entries = outer.regroup(level, &entries, block, &mut bounds)?,
                None => {
                    bounds.iter_mut().zip(&level.bounds).for_each(|(new, &old)| *new = old as usize)
                }
            }
            sort_parts(&mut entries, &bounds, 0..keys.bits())?;
        }
        let starts = merge_duplicates(&entries, &mut bounds)?;
        Ok((Self { entries, starts }, bounds))
    }

    /// The `entries` of the level below, with each fibre where its parent has gone. Fibres whose
    /// parents were duplicates become one.
    fn regroup(
        &self,
        level: &RawLevel,
        entries: &[Placed],
        block: usize,
        bounds: &mut [usize],
    ) -> Result<Vec<Placed>> {
        let (mut regrouped, mut end) = (memory::zeroed(entries.len() as u64, SORTING)?, 0);
        for (parent, bound) in bounds[1..].iter_mut().enumerate() {
            checkpoint()?;
            for old in self.sources(parent / block).map(|old| old * block + parent % block) {
                let fibre = &entries[level.bounds[old] as usize..level.bounds[old + 1] as usize];
                regrouped[end..][..fibre.len()].copy_from_slice(fibre);
                end += fibre.len();
            }
            *bound = end;
        }
        Ok(regrouped)
    }

    pub fn has_duplicates(&self) -> bool {
        self.starts.is_some()
    }

    pub fn len(&self) -> usize {
        self.starts.as_ref().map_or(self.entries.len(), |starts| starts.len() - 1)
    }

    /// The old positions of a new one, in their old order.
    #[inline]
    pub fn sources(&self, new: usize) -> impl ExactSizeIterator<Item = usize> {
        let run = self.starts.as_ref().map_or(new..new + 1, |at| at[new]..at[new + 1]);
        self.entries[run].iter().map(|entry| entry[1] as usize)
    }

    /// For each new position, the `block` elements of the first old one.
    pub fn pick(&self, source: &[u8], bits: usize, block: usize) -> Result<Buffer> {
        let (entries, bits) = (&self.entries[..], bits * block);
        match &self.starts {
            None => reorder(source, bits, self.len(), |new| entries[new][1] as usize),
            Some(starts) => {
                reorder(source, bits, self.len(), |new| entries[starts[new]][1] as usize)
            }
        }
    }
}

/// If there are duplicates, gives the start of each run of them, and makes `bounds` count runs.
fn merge_duplicates(entries: &[Placed], bounds: &mut [usize]) -> Result<Option<Vec<usize>>> {
    let runs = |from: usize, to: usize| entries[from..to].chunk_by(|a, b| a[0] == b[0]);
    let count: usize = bounds.par_windows(2).map(|pair| runs(pair[0], pair[1]).count()).sum();
    if count == entries.len() {
        return Ok(None);
    }
    let (mut starts, mut done) = (memory::zeroed::<usize>(count as u64 + 1, SORTING)?, 0);
    for bound in &mut bounds[1..] {
        for run in runs(starts[done], *bound) {
            starts[done + 1] = starts[done] + run.len();
            done += 1;
            if done % PIECE == 0 {
                checkpoint()?;
            }
        }
        *bound = done;
    }
    Ok(Some(starts))
}
