//! A list of indices that a coordinate goes through, as in `take`.
//!
//! The list `[7, 2, 7, 4]` sends place 0 to index 7, place 1 to index 2, and so on. Sparse storage
//! needs the other direction, from a stored index to where it shows: index 7 is at places 0 and 2,
//! and index 3 is nowhere.

use std::{
    ops::Range,
    sync::{Arc, OnceLock},
};

use num_integer::gcd;

/// The inverse has up to this many buckets for each entry, so most buckets are empty or hold one.
const BUCKETS_PER_ENTRY: u64 = 4;
/// So many buckets cost next to nothing to build, and spare a short list its searches.
const LEAST_BUCKETS: u64 = 4096;

/// Clones share the indices, and their inverse once it is built.
#[derive(Clone, Debug)]
pub(crate) struct IndexList(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    indices: Vec<u64>,
    bounds: Range<u64>,
    difference: Option<i64>,
    inverse: OnceLock<Inverse>,
}

/// The places of a list, found by their index.
#[derive(Debug)]
pub(super) struct Inverse {
    /// Each index with its place, in rising order.
    sorted: Vec<(u64, u64)>,
    /// Where each bucket starts in `sorted`. Index `i` is in bucket `i >> shift`.
    buckets: Vec<usize>,
    shift: u32,
    distinct: u64,
}

impl IndexList {
    pub fn new(indices: Vec<u64>) -> Self {
        let (least, most) = (indices.iter().min(), indices.iter().max());
        let bounds = least.zip(most).map_or(0..0, |(&least, &most)| least..most + 1);
        let mut differences = indices.windows(2).map(|pair| pair[1] as i64 - pair[0] as i64);
        let first = differences.next().unwrap_or(0);
        let difference = differences.all(|next| next == first).then_some(first);
        Self(Arc::new(Shared { indices, bounds, difference, inverse: OnceLock::new() }))
    }

    pub fn indices(&self) -> &[u64] {
        &self.0.indices
    }

    pub fn len(&self) -> u64 {
        self.indices().len() as u64
    }

    /// From the least index to just past the greatest.
    pub(super) fn bounds(&self) -> Range<u64> {
        self.0.bounds.clone()
    }

    /// The difference between neighbours, if it is always the same. A stride can then do the job.
    pub(super) fn difference(&self) -> Option<i64> {
        self.0.difference
    }

    /// The list of every `step`th place in `places`.
    pub(super) fn part(self, places: Range<u64>, step: u64) -> Self {
        if places == (0..self.len()) && step == 1 {
            return self;
        }
        let indices = &self.indices()[places.start as usize..places.end as usize];
        Self::new(indices.iter().step_by(step as usize).copied().collect())
    }

    /// The list with its indices counted from the least one.
    pub(super) fn rebased(self) -> Self {
        match self.bounds().start {
            0 => self,
            least => Self::new(self.indices().iter().map(|index| index - least).collect()),
        }
    }

    /// The greatest `n` such that each `n` places, counted from the start, have their indices in
    /// one block of `block` indices. Both numbers are 0 for "all of them".
    pub(super) fn grain(&self, block: u64) -> u64 {
        let changes = |pair: &[u64]| pair[0].checked_div(block) != pair[1].checked_div(block);
        let places = self.indices().windows(2).zip(1..).filter(|(pair, _)| changes(pair));
        places.fold(0, |grain, (_, place)| gcd(grain, place))
    }

    /// How often the list names an index, on average and rounded down.
    pub(super) fn repeats(&self) -> u64 {
        self.len() / self.inverse().distinct
    }

    pub(super) fn inverse(&self) -> &Inverse {
        // The sort is not parallel: other threads wait for it, and a thread of rayon could take up
        // a task that waits for the sort that this very thread is in.
        self.0.inverse.get_or_init(|| {
            let mut sorted: Vec<_> = self.indices().iter().copied().zip(0..).collect();
            sorted.sort_unstable();
            let end = self.bounds().end;
            let most = (BUCKETS_PER_ENTRY * self.len()).max(LEAST_BUCKETS);
            let shift = end.div_ceil(most).next_power_of_two().ilog2();
            let mut buckets = Vec::new();
            for (start, (index, _)) in sorted.iter().enumerate() {
                buckets.resize((index >> shift) as usize + 1, start);
            }
            buckets.push(sorted.len());
            let distinct = sorted.chunk_by(|a, b| a.0 == b.0).count() as u64;
            Inverse { sorted, buckets, shift, distinct }
        })
    }
}

impl Inverse {
    /// The entries of the list that hold `index`, which is not above the greatest one.
    #[inline]
    pub fn find(&self, index: u64) -> &[(u64, u64)] {
        let bucket = (index >> self.shift) as usize;
        let near = &self.sorted[self.buckets[bucket]..self.buckets[bucket + 1]];
        let from = &near[near.partition_point(|entry| entry.0 < index)..];
        &from[..from.partition_point(|entry| entry.0 == index)]
    }

    /// The indices in rising order, with their repeats.
    pub fn indices(&self) -> impl Iterator<Item = u64> {
        self.sorted.iter().map(|&(index, _)| index)
    }
}

impl PartialEq for IndexList {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.indices() == other.indices()
    }
}

impl Eq for IndexList {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_example() {
        let list = IndexList::new(vec![7, 2, 7, 4]);
        assert_eq!(list.inverse().find(7), [(7, 0), (7, 2)]);
        assert_eq!(list.inverse().find(3), []);
    }

    #[test]
    fn indices_that_share_a_bucket_stay_apart() {
        let far = 1 << 60;
        let list = IndexList::new(vec![far, 5, 0, far - 1, 5]);
        let found = [0, 4, 5, far / 2, far - 1, far].map(|index| list.inverse().find(index).len());
        assert_eq!(found, [1, 0, 2, 0, 1, 1]);
    }
}
