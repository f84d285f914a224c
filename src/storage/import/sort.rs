//! The order that sorts one sparse level.

use std::ops::Range;

use rayon::prelude::*;

use super::{level::RawLevel, reorder::reorder};
use crate::{Buffer, Result, system::memory};

const SORTING: &str = "sorting the indices";

/// A key that orders as an index tuple does, and that tuple's old position.
type Entry = (u64, usize);

/// The old positions of a sparse level that make up each new one.
pub(super) struct Moves {
    entries: Vec<Entry>,
    /// Where each new position starts in `entries`, and their end; none without duplicates.
    starts: Option<Vec<usize>>,
}

impl Moves {
    pub fn has_duplicates(&self) -> bool {
        self.starts.is_some()
    }

    pub fn len(&self) -> usize {
        self.starts.as_ref().map_or(self.entries.len(), |starts| starts.len() - 1)
    }

    #[inline]
    pub fn sources(&self, new: usize) -> &[Entry] {
        &self.entries[self.starts.as_ref().map_or(new..new + 1, |at| at[new]..at[new + 1])]
    }

    /// For each new position, the `block` elements of the first old one.
    pub fn pick(&self, source: &[u8], bits: usize, block: usize) -> Result<Buffer> {
        let (entries, bits) = (&self.entries[..], bits * block);
        match &self.starts {
            None => reorder(source, bits, self.len(), |new| entries[new].1),
            Some(starts) => reorder(source, bits, self.len(), |new| entries[starts[new]].1),
        }
    }
}

/// Sorts a level whose parents are blocks of the positions that moved by `outer`. Gives the new
/// pointers too.
pub(super) fn sort(
    level: &RawLevel,
    outer: Option<&Moves>,
    block: usize,
) -> Result<(Moves, Vec<usize>)> {
    let (keys, width) = level.keys()?;
    let parents = outer.map_or(level.bounds.len() - 1, |outer| outer.len() * block);
    let mut entries = memory::zeroed::<Entry>(keys.len() as u64, SORTING)?;
    let mut bounds = memory::zeroed::<usize>(parents as u64 + 1, SORTING)?;
    if parents == 1 {
        let buckets = distribute(&keys, width, &mut entries);
        sort_between(&mut entries, &buckets);
        bounds[1] = entries.len();
    } else {
        let mut end = 0;
        for parent in 0..parents {
            let mut adopt = |old: usize| {
                let (from, to) = (level.bounds[old] as usize, level.bounds[old + 1] as usize);
                for (&key, position) in keys[from..to].iter().zip(from..) {
                    entries[end] = (key, position);
                    end += 1;
                }
            };
            match outer.map(|outer| outer.sources(parent / block)) {
                Some(merged) => merged.iter().for_each(|old| adopt(old.1 * block + parent % block)),
                None => adopt(parent),
            }
            bounds[parent + 1] = end;
        }
        sort_between(&mut entries, &bounds);
    }
    drop(keys);
    let starts = merge_duplicates(&entries, &mut bounds)?;
    Ok((Moves { entries, starts }, bounds))
}

/// A counting sort by the keys' leading bits, into buckets that fit the cache. Gives their bounds.
fn distribute(keys: &[u64], width: u32, entries: &mut [Entry]) -> Vec<usize> {
    const BUCKET_BITS: u32 = 11;
    let bucket = |key: u64| (key >> width.saturating_sub(BUCKET_BITS)) as usize;
    let mut bounds = vec![0; (1 << BUCKET_BITS) + 1];
    keys.iter().for_each(|&key| bounds[bucket(key) + 1] += 1);
    (1..bounds.len()).for_each(|k| bounds[k] += bounds[k - 1]);
    let mut next = bounds.clone();
    for (position, &key) in keys.iter().enumerate() {
        entries[next[bucket(key)]] = (key, position);
        next[bucket(key)] += 1;
    }
    bounds
}

/// Sorts between each two `bounds`, of which the first is where `entries` start.
fn sort_between(entries: &mut [Entry], bounds: &[usize]) {
    let order = |&(key, position): &Entry| u128::from(key) << 64 | position as u128;
    let part = |pair: &[usize]| -> Range<usize> { pair[0] - bounds[0]..pair[1] - bounds[0] };
    if entries.len() < 1 << 15 {
        bounds.windows(2).for_each(|pair| entries[part(pair)].sort_unstable_by_key(order));
    } else if bounds.len() == 2 {
        entries.par_sort_unstable_by_key(order);
    } else {
        let middle = bounds.len() / 2;
        let (low, high) = entries.split_at_mut(bounds[middle] - bounds[0]);
        rayon::join(
            || sort_between(low, &bounds[..=middle]),
            || sort_between(high, &bounds[middle..]),
        );
    }
}

/// If there are duplicates, gives the start of each run of them, and makes `bounds` count runs.
fn merge_duplicates(entries: &[Entry], bounds: &mut [usize]) -> Result<Option<Vec<usize>>> {
    let runs = |from: usize, to: usize| entries[from..to].chunk_by(|a, b| a.0 == b.0);
    let count: usize = bounds.par_windows(2).map(|pair| runs(pair[0], pair[1]).count()).sum();
    if count == entries.len() {
        return Ok(None);
    }
    let (mut starts, mut done) = (memory::zeroed::<usize>(count as u64 + 1, SORTING)?, 0);
    for bound in &mut bounds[1..] {
        for run in runs(starts[done], *bound) {
            starts[done + 1] = starts[done] + run.len();
            done += 1;
        }
        *bound = done;
    }
    Ok(Some(starts))
}
