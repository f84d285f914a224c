//! Sorting more entries than memory holds.
//!
//! Whenever a thread has gathered its share, it sorts that and writes it to a file as a *run*. Later,
//! each band of keys takes its part of every run. With the runs `[1, 4, 8]` and `[2, 3, 9]` and a cut
//! at 4, the first band has `[1]` and `[2, 3]`. So each entry is written once and read once.

use std::sync::{Arc, Mutex, PoisonError};

use crate::{
    DType, Result,
    format::array::Array,
    io::{Scratch, Spool},
    storage::{
        keys::Keys,
        sort::{self, Entry, PIECE},
    },
};

/// A band has about this many samples.
const SAMPLES_PER_BAND: u64 = 1 << 11;

pub(super) struct Runs<'a> {
    keys: &'a Keys,
    /// The entries of a band, and those from one sample to the next.
    band: usize,
    stride: usize,
    written: Mutex<(Spool, Vec<Run>)>,
}

struct Run {
    /// The byte of the file at which it starts.
    start: u64,
    len: usize,
    /// The keys of some blocks, evenly spaced. They tell roughly where a band lies, without a read.
    samples: Vec<u64>,
    /// The entries that earlier bands have taken.
    taken: usize,
}

impl<'a> Runs<'a> {
    pub fn new<E: Entry>(keys: &'a Keys, scratch: &Scratch) -> Self {
        let band = (scratch.band_bytes() / size_of::<E>() as u64).max(1);
        let (stride, written) =
            (band.div_ceil(SAMPLES_PER_BAND) as usize, (Spool::new(scratch), Vec::new()).into());
        Self { keys, band: band as usize, stride, written }
    }

    /// The entries of a band.
    pub fn band(&self) -> usize {
        self.band
    }

    pub fn is_empty(&self) -> bool {
        self.written.lock().unwrap_or_else(PoisonError::into_inner).1.is_empty()
    }

    /// Sorts and writes one run, on this thread alone.
    pub fn push<E: Entry>(&self, mut entries: Vec<E>) -> Result<()> {
        sort::sort_here(&mut entries, self.keys)?;
        let samples = entries.iter().step_by(self.stride).map(|entry| self.block(entry)).collect();
        let (spool, runs) = &mut *self.written.lock().unwrap_or_else(PoisonError::into_inner);
        runs.push(Run { start: spool.len(), len: entries.len(), samples, taken: 0 });
        let bits = 8 * size_of_val(&entries[..]);
        spool.push(entries.into(), bits)
    }

    fn block<E: Entry>(&self, entry: &E) -> u64 {
        entry.key() >> self.keys.offset_bits
    }

    /// Gives `visit` all entries in order, in bands that cut no block.
    pub fn merge<E: Entry>(mut self, mut visit: impl FnMut(&[E]) -> Result<()>) -> Result<()> {
        let empty = (Spool::new(&Scratch::default()), Vec::new()).into();
        let (spool, mut runs) = std::mem::replace(&mut self.written, empty)
            .into_inner()
            .unwrap_or_else(PoisonError::into_inner);
        let file: Arc<dyn Array> = spool.finish(DType::U64)?;
        let mut samples = Vec::from_iter(runs.iter().flat_map(|run| run.samples.iter().copied()));
        samples.sort_unstable();
        let mut cuts = Vec::from_iter(samples.into_iter().step_by(self.band / self.stride).skip(1));
        cuts.dedup();
        for cut in cuts.into_iter().chain([u64::MAX]) {
            let mut parts = Vec::new();
            for run in &mut runs {
                let end =
                    run.len.min(self.stride * run.samples.partition_point(|&block| block < cut));
                if end > run.taken {
                    let word = |entry: usize| (run.start + (entry * size_of::<E>()) as u64) / 8;
                    let read = file.read(word(run.taken)..word(end))?;
                    let entries: &[E] = bytemuck::cast_slice(&read);
                    let len = entries.partition_point(|entry| self.block(entry) < cut);
                    parts.extend((len > 0).then(|| read.slice(0..len * size_of::<E>())));
                    run.taken += len;
                }
            }
            // If the entries came in order, this leaves nothing to sort.
            parts.sort_by_key(|part| bytemuck::cast_slice::<_, E>(part)[0].key());
            let pieces =
                parts.iter().flat_map(|part| bytemuck::cast_slice::<_, E>(part).chunks(PIECE));
            let band = sort::sorted(&Vec::from_iter(pieces), self.keys)?;
            drop(parts);
            visit(&band)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_example() -> Result<()> {
        let (folder, keys) =
            (tempfile::tempdir().unwrap(), Keys::new(&[10], 1, 63, || unreachable!())?);
        let runs =
            Runs::new::<u64>(&keys, &Scratch::beside(&folder.path().join("out"), Some(3 * 8 * 8)));
        for run in [[8, 1, 4], [2, 3, 9]] {
            runs.push(run.map(|key| u64::new(key, 0)).into())?;
        }
        let mut bands = Vec::new();
        runs.merge(|band: &[u64]| {
            bands.push(Vec::from_iter(band.iter().map(|entry| entry.key())));
            Ok(())
        })?;
        assert_eq!(bands, [[1, 2, 3], [4, 8, 9]]);
        Ok(())
    }
}
