//! The pointers and indices of one sparse level, before they are known to be sorted.

use std::ops::Range;

use rayon::prelude::*;

use crate::{
    Result,
    format::{
        array::MemoryArray,
        bits,
        descriptor::{indices_name, pointers_name},
    },
    storage::{
        Contents,
        indices::{Column, IndexArray, check_order, check_range},
    },
    system::memory,
};

/// The positions that one thread takes at a time, so that they stay in its cache.
const RUN: usize = 1 << 14;

/// A sparse level in memory, whose pointers keep the rules and whose indices are in range.
pub(crate) struct RawLevel {
    /// None at the root.
    pub pointers: Option<IndexArray>,
    /// The pointers, or the two that the root would have.
    pub bounds: Vec<u64>,
    pub indices: Vec<IndexArray>,
    /// Whether the tuples between each two pointers are unique and in order.
    pub is_sorted: bool,
    extents: Vec<u64>,
}

impl RawLevel {
    /// Reads the level that takes the stored dimensions `dims`.
    pub(crate) fn read(contents: &Contents, dims: Range<usize>) -> Result<Self> {
        let load = |name: String| {
            let array = &contents.arrays[&name];
            Ok(IndexArray::new(MemoryArray::shared(array.dtype(), array.read_all()?), name))
        };
        let names = dims.clone().into_par_iter().map(indices_name);
        let indices: Vec<_> = names.map(load).collect::<Result<_>>()?;
        let pointers = pointers_name(dims.start).map(load);
        let (pointers, count) = (pointers.transpose()?, indices[0].len());
        let bounds = match &pointers {
            Some(pointers) => {
                let mut bounds = memory::zeroed::<u64>(pointers.len(), "the pointers")?;
                for start in (0..bounds.len()).step_by(RUN) {
                    let run = start.saturating_sub(1)..bounds.len().min(start + RUN);
                    let read =
                        pointers.read_pointers(run.start as u64..run.end as u64, count, true)?;
                    bounds[run].copy_from_slice(&read);
                }
                bounds
            }
            None => vec![0, count],
        };
        let extents = contents.descriptor.storage_shape[dims].to_vec();
        let mut level = Self { pointers, bounds, indices, is_sorted: true, extents };
        let check = |run: usize| {
            // The entry before the run shows whether the order holds across the cut.
            let columns = level.columns((run * RUN).saturating_sub(1)..(run + 1) * RUN)?;
            check_range(&columns, &level.extents)?;
            Ok(check_order(&columns, &level.bounds).is_ok())
        };
        let runs: Vec<Result<bool>> =
            (0..level.len().div_ceil(RUN)).into_par_iter().map(check).collect();
        level.is_sorted = runs.into_iter().try_fold(true, |all, run| run.map(|run| all & run))?;
        Ok(level)
    }

    pub(crate) fn len(&self) -> usize {
        self.indices[0].len() as usize
    }

    fn columns(&self, range: Range<usize>) -> Result<Vec<Column<'_>>> {
        let range = range.start as u64..range.end.min(self.len()) as u64;
        self.indices.iter().map(|array| array.read(range.clone())).collect()
    }

    /// For each position a number that orders as its tuple does, and the bits that those take.
    pub(crate) fn keys(&self) -> Result<(Vec<u64>, u32)> {
        let widths: Vec<u32> = self.extents.iter().map(|&extent| bits::to_count(extent)).collect();
        let total: u32 = widths.iter().sum();
        let mut keys = memory::zeroed::<u64>(self.len() as u64, "sorting the indices")?;
        if total > u64::BITS {
            self.rank(&mut keys)?;
            return Ok((keys, bits::to_count(self.len() as u64)));
        }
        keys.par_chunks_mut(RUN).enumerate().try_for_each(|(run, keys)| -> Result<()> {
            for (column, shift) in self.columns(run * RUN..(run + 1) * RUN)?.iter().zip(&widths) {
                let pairs = keys.iter_mut().zip(column.widen(0));
                pairs.for_each(|(key, index)| *key = *key << shift | index);
            }
            Ok(())
        })?;
        Ok((keys, total))
    }

    /// Tuples that do not fit 64 bits are numbered in order.
    fn rank(&self, keys: &mut [u64]) -> Result<()> {
        let read = |index: &IndexArray| Ok((index.array.read_all()?, index.array.dtype().bits()));
        let columns: Vec<_> = self.indices.iter().map(read).collect::<Result<_>>()?;
        let columns: Vec<(&[u8], usize)> =
            columns.iter().map(|(bytes, bits)| (&**bytes, *bits)).collect();
        let tuple =
            |at: usize| columns.iter().map(move |&(bytes, bits)| bits::get(bytes, bits, at));
        let mut order = memory::zeroed::<usize>(keys.len() as u64, "sorting the indices")?;
        order.iter_mut().enumerate().for_each(|(k, position)| *position = k);
        order.par_sort_unstable_by(|&a, &b| tuple(a).cmp(tuple(b)));
        for pair in order.windows(2) {
            keys[pair[1]] = keys[pair[0]] + u64::from(tuple(pair[0]).ne(tuple(pair[1])));
        }
        Ok(())
    }
}
