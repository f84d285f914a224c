//! The pointers and indices of one sparse level, before they are known to be sorted.

use std::ops::Range;

use super::moves::Placed;
use crate::{
    Result,
    format::{
        array::MemoryArray,
        descriptor::{indices_name, pointers_name},
    },
    layout::Columns,
    storage::{
        Contents,
        indices::{Column, IndexArray, check_order, check_range},
        keys::{self, Keys},
    },
    system::{memory, parallel},
};

pub(super) const SORTING: &str = "sorting the indices";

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
        let load = |name: String| -> Result<_> {
            let array = &contents.arrays[&name];
            Ok(IndexArray::new(MemoryArray::shared(array.dtype(), array.read_all()?), name))
        };
        let indices = parallel::try_map(dims.clone().map(indices_name), load)?;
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
        let runs: Vec<Result<bool>> = parallel::map(0..level.len().div_ceil(RUN), check);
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

    /// The indices of one run of positions.
    fn run(&self, run: usize) -> Result<Columns> {
        Ok(self.columns(run * RUN..(run + 1) * RUN)?.iter().map(|column| column.widen(0)).collect())
    }

    /// Each position, with a key that orders as its tuple does.
    pub(super) fn entries(&self) -> Result<(Keys, Vec<Placed>)> {
        let rank = self.extents.len();
        let keys = Keys::new(&self.extents, rank, u64::BITS, || {
            let mut tuples = memory::zeroed::<u64>((self.len() * rank) as u64, SORTING)?;
            parallel::try_for_each(tuples.chunks_mut(RUN * rank).enumerate(), |(run, out)| {
                self.run(run).map(|columns| out.copy_from_slice(&keys::tuples(&columns)))
            })?;
            Ok(tuples)
        })?;
        let mut entries = memory::zeroed::<Placed>(self.len() as u64, SORTING)?;
        parallel::try_for_each(
            entries.chunks_mut(RUN).enumerate(),
            |(run, entries)| -> Result<()> {
                let placed =
                    keys.of(self.run(run)?, entries.len()).into_iter().zip((run * RUN) as u64..);
                entries
                    .iter_mut()
                    .zip(placed)
                    .for_each(|(entry, (key, position))| *entry = [key, position]);
                Ok(())
            },
        )?;
        Ok((keys, entries))
    }
}
