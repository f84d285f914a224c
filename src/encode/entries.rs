//! The stored elements of a view, as entries with the keys of their new places.

use std::{
    ops::Range,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use super::runs::Runs;
use crate::{
    Descriptor, Error, Result, Structure,
    format::bits,
    io::Scratch,
    layout::{Layout, Points},
    plan::Gather,
    storage::{
        keys::{self, Keys},
        sort::{self, Entry},
    },
    system::{memory, parallel},
};

/// The elements that the target stores.
pub(super) struct Elements<'a> {
    pub gather: &'a Gather,
    /// From logical coordinates to the target's stored ones.
    pub layout: Layout,

    pub fill: u128,
    drops_fill: bool,
    structure: Option<Structure>,
}

impl<'a> Elements<'a> {
    pub fn new(gather: &'a Gather, target: &Descriptor, fill: u128, drop_zeros: bool) -> Self {
        Self {
            gather,
            layout: Layout::identity(&target.storage_shape).described_by(target),

            fill,
            drops_fill: target.tail_start() > 0 && (drop_zeros || !gather.storage.is_sparse()),
            structure: target.structure,
        }
    }

    /// Visits the elements in parallel, with the target's stored coordinates.
    pub fn visit<T: Send>(
        &self,
        visit: impl Fn(Points, &[u8]) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let (width, is_fill) = (self.gather.dtype().bits(), self.gather.dtype().equals(self.fill));
        self.gather.entries(&|mut found, values| {
            let values = &values[..];
            if let Some(structure) = self.structure {
                let pairs = found.columns[0].iter().zip(&found.columns[1]);
                found.retain(&pairs.map(|(&i, &j)| structure.stores(i, j)).collect::<Vec<_>>());
            }
            if self.drops_fill {
                let values = found.sources.iter().map(|&k| bits::get(values, width, k));
                found.retain(&values.map(|value| !is_fill(value)).collect::<Vec<_>>());
            }
            let columns = self.layout.to_stored(found.columns, found.sources.len());
            visit(Points { columns, sources: found.sources }, values)
        })
    }

    /// The keys that order the elements as `target` stores them.
    pub fn keys(&self, target: &Descriptor) -> Result<Keys> {
        let tail = target.tail_start();
        Keys::new(&target.storage_shape, tail, u64::BITS - 1, || {
            let pieces = self.visit(|found, _| Ok(keys::tuples(&found.columns[..tail])))?;
            let words: u128 = pieces.iter().map(|piece| piece.len() as u128).sum();
            memory::reserve(words * 32, "sorting the coordinates")?;
            Ok(pieces.concat())
        })
    }

    /// All entries with their keys. Those that `scratch` has no room for are sorted into runs.
    pub fn entries<'k, E: Entry>(
        &self,
        keys: &'k Keys,
        scratch: &Scratch,
    ) -> Result<Gathered<'k, E>> {
        const WHAT: &str = "sorting the entries";
        let (threads, runs) = (rayon::current_num_threads(), Runs::new::<E>(keys, scratch));
        // All threads together hold four bands, and each sorts its share with as much again.
        let share = (runs.band().saturating_mul(4) / threads).max(1);
        let likely = self.gather.count().min(self.gather.storage.stored_elements().into());
        let arena = || {
            let mut arena = Vec::<E>::with_capacity(share.min(likely.min(1 << 22) as usize));
            memory::advise_huge_pages(arena.spare_capacity_mut());
            arena
        };
        let arenas: Vec<_> = (0..threads).map(|_| Mutex::new(arena())).collect();
        let total = AtomicU64::new(0);
        let pieces = self.visit(|Points { columns, sources }, values| {
            let total = total.fetch_add(sources.len() as u64, Relaxed);
            if scratch.band().is_none() {
                memory::reserve(u128::from(total) * 2 * size_of::<E>() as u128, WHAT)?;
            }
            let pairs = keys.of(columns, sources.len()).into_iter().zip(&sources);
            let thread = rayon::current_thread_index().unwrap_or(0) % threads;
            let mut own = arenas[thread].lock().expect("no thread panics");
            if !own.is_empty() && own.len() + sources.len() > share {
                runs.push(std::mem::take(&mut *own))?;
                *own = arena();
            }
            let full = |_| Error::too_large(format!("{WHAT} needs more memory than is free"));
            own.try_reserve(sources.len()).map_err(full)?;
            let start = own.len();
            match self.gather.dtype().bits() {
                width @ ..8 => own.extend(pairs.map(|(key, &k)| E::new(key, bits::get(values, width, k)))),
                width => bits::with_bytes!(width, N => {
                    own.extend(pairs.map(move |(key, &k)| E::new(key, bits::get(values, 8 * N, k))));
                }),
            }
            Ok((thread, start..own.len()))
        })?;
        let arenas = arenas.into_iter().map(|arena| arena.into_inner().expect("no thread panics"));
        Ok(Gathered { arenas: arenas.collect(), pieces, runs, keys, len: total.into_inner() })
    }
}

/// Entries in one allocation for each thread: many small ones would cost more in page faults than
/// the sort does.
pub(super) struct Gathered<'a, E> {
    arenas: Vec<Vec<E>>,
    /// Unless there are runs: the entries in the source's order, by their arena and their place there.
    pieces: Vec<(usize, Range<usize>)>,
    runs: Runs<'a>,
    keys: &'a Keys,
    pub len: u64,
}

impl<E: Entry> Gathered<'_, E> {
    /// Gives `visit` the entries in order, in one band or more, which cut no block.
    pub fn for_each_band(self, mut visit: impl FnMut(&[E]) -> Result<()>) -> Result<()> {
        let Self { arenas, pieces, runs, keys, .. } = self;
        if !runs.is_empty() {
            parallel::try_for_each(arenas, |arena| runs.push(arena))?;
            return runs.merge(visit);
        }
        let pieces = pieces.into_iter().filter(|(_, range)| !range.is_empty());
        let sorted =
            sort::sorted(&Vec::from_iter(pieces.map(|(k, range)| &arenas[k][range])), keys)?;
        drop(arenas);
        visit(&sorted)
    }
}
