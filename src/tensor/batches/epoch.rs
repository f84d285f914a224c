//! Which rows each rank gets in an epoch, and in which order. This is arithmetic only.
//!
//! All ranks put the chunks of rows in the same order, and each takes a stretch of that. With 10 rows
//! in chunks of 4 and the order `[2, 0, 1]`, the first of two ranks gets the rows `8..10` and `0..3`,
//! and the second `3..8`.

use std::{collections::VecDeque, ops::Range};

use fastrand::Rng;

use super::BatchOptions;

pub(super) struct Epoch {
    /// The rank's rows that are still to come.
    rows: VecDeque<Range<u64>>,
    size: u64,
    /// All its rows, all its batches, and the batches that were given.
    share: u64,
    pub batches: u64,
    given: u64,
    shuffler: Option<Rng>,
}

impl Epoch {
    /// For so many `rows`, of which a `chunk` is best read together.
    pub fn new(rows: u64, chunk: u64, options: &BatchOptions) -> Self {
        let &BatchOptions { size, seed, rank, world_size, .. } = options;
        let mut shuffler = seed.map(Rng::with_seed);
        let chunk = if seed.is_some() { chunk } else { rows }.max(1);
        let mut chunks = Vec::from_iter(0..rows.div_ceil(chunk));
        shuffler.iter_mut().for_each(|rng| rng.shuffle(&mut chunks));

        let edge =
            |rank: u64| (u128::from(rows) * u128::from(rank) / u128::from(world_size)) as u64;
        let (mut all, own) = (VecDeque::new(), edge(rank)..edge(rank + 1));
        let mut before = 0;
        for first in chunks.into_iter().map(|number| number * chunk) {
            let end = before + chunk.min(rows - first);
            let [from, to] = [own.start, own.end].map(|edge| edge.clamp(before, end) - before);
            all.extend((from < to).then_some(first + from..first + to));
            before = end;
        }
        let shuffler = shuffler.map(|mut rng| Rng::with_seed(rng.u64(..) ^ rank));
        let batches = options.batches_in(rows);
        Self { rows: all, size, share: own.end - own.start, batches, given: 0, shuffler }
    }

    /// The rows in the first so many `batches`. A rank with one row less than the others keeps one
    /// back for its last batch, which would otherwise be empty.
    fn rows_in(&self, batches: u64) -> u64 {
        batches.saturating_mul(self.size).min(self.share.saturating_sub(self.batches - batches))
    }

    /// The next batches, with about so many `rows` or one batch. Gives their rows in rising order, and
    /// each batch as places in that list.
    pub fn next(&mut self, rows: u64) -> Option<(Vec<u64>, Vec<Vec<u64>>)> {
        let batches =
            self.given..self.batches.min(self.given.saturating_add((rows / self.size).max(1)));
        let len = (self.rows_in(batches.end) - self.rows_in(batches.start)) as usize;
        let mut listed = Vec::with_capacity(len);
        while let Some(next) = self.rows.front_mut().filter(|_| listed.len() < len) {
            listed.extend(next.by_ref().take(len - listed.len()));
            self.rows.pop_front_if(|next| next.is_empty());
        }
        listed.sort_unstable();
        let mut places = Vec::from_iter(0..len as u64);
        self.shuffler.iter_mut().for_each(|rng| rng.shuffle(&mut places));
        let (mut places, given) = (places.into_iter(), batches.end);
        let batch =
            |k| places.by_ref().take((self.rows_in(k + 1) - self.rows_in(k)) as usize).collect();
        let batches: Vec<_> = batches.map(batch).collect();
        self.given = given;
        (!batches.is_empty()).then_some((listed, batches))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_comes_once_and_ranks_get_as_many_batches() {
        let cases = (0..40).flat_map(|rows| (1..6).map(move |size| (rows, size)));
        for ((rows, size), world_size) in cases.flat_map(|case| (1..5).map(move |n| (case, n))) {
            let (mut seen, mut counts) = (Vec::new(), Vec::new());
            for rank in 0..world_size {
                let options = BatchOptions::new(size).with_shuffle(7).with_rank(rank, world_size);
                let mut epoch = Epoch::new(rows, 4, &options);
                counts.push(0);
                while let Some((listed, batches)) = epoch.next(9) {
                    let has_enough = epoch.share >= epoch.batches;
                    let fits = |len: usize| len as u64 <= size && (len > 0 || !has_enough);
                    assert!(batches.iter().all(|batch| fits(batch.len())));
                    counts[rank as usize] += batches.len() as u64;
                    seen.extend(batches.concat().iter().map(|&place| listed[place as usize]));
                }
                assert_eq!([counts[0], counts[rank as usize]], [epoch.batches; 2]);
            }
            seen.sort_unstable();
            assert!(seen.into_iter().eq(0..rows), "{rows} {size} {world_size}");
        }
    }
}
