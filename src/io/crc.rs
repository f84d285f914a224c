//! The checksum of a stored zip member, gathered from ranges that are read in any order.

use std::{
    collections::BTreeMap,
    sync::{Mutex, MutexGuard, PoisonError},
};

use crc32fast::Hasher;

/// The runs of a member that have been read, by start: their end and their checksum.
type Runs = BTreeMap<u64, (u64, Hasher)>;

#[derive(Default)]
pub(super) struct Coverage(Mutex<Runs>);

impl Coverage {
    fn runs(&self) -> MutexGuard<'_, Runs> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Notes the `bytes` at `offset`. Once all `len` bytes are noted, gives their checksum.
    pub(super) fn add(&self, offset: u64, bytes: &[u8], len: u64) -> Option<u32> {
        let end = offset + bytes.len() as u64;
        let mut runs = self.runs();
        while let Some(gap) = first_gap(&runs, offset, end) {
            drop(runs);
            let mut hasher = Hasher::new();
            hasher.update(&bytes[(gap.0 - offset) as usize..(gap.1 - offset) as usize]);
            runs = self.runs();
            // Another thread may have filled some of the gap meanwhile.
            if first_gap(&runs, gap.0, gap.1) == Some(gap) {
                insert(&mut runs, gap, hasher);
            }
        }
        runs.get(&0).filter(|run| run.0 == len).map(|run| run.1.clone().finalize())
    }
}

fn first_gap(runs: &Runs, from: u64, to: u64) -> Option<(u64, u64)> {
    let start = runs.range(..=from).next_back().map_or(from, |(_, run)| run.0.max(from));
    let end = runs.range(start..).next().map_or(to, |(&next, _)| next.min(to));
    (start < end).then_some((start, end))
}

fn insert(runs: &mut Runs, (start, mut end): (u64, u64), mut hasher: Hasher) {
    if let Some(next) = runs.remove(&end) {
        hasher.combine(&next.1);
        end = next.0;
    }
    match runs.range_mut(..start).next_back() {
        Some((_, previous)) if previous.0 == start => {
            previous.1.combine(&hasher);
            previous.0 = end;
        }
        _ => drop(runs.insert(start, (end, hasher))),
    }
}

#[test]
fn overlapping_reads_in_any_order_give_the_checksum() {
    let (bytes, coverage): (Vec<u8>, _) = ((0..100).collect(), Coverage::default());
    let add = |from: usize, to: usize| coverage.add(from as u64, &bytes[from..to], 100);
    assert_eq!([add(50, 51), add(90, 100), add(0, 10), add(40, 95), add(5, 39)], [None; 5]);
    assert_eq!(add(30, 60), Some(crc32fast::hash(&bytes)));
}
