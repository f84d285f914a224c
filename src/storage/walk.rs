//! The walk down the levels that finds, and checks, the blocks inside a region.
//!
//! A CSR matrix has a dense level of rows above a sparse level of columns. Say that its pointers are
//! `[0, 2, 2, 5]` and its indices `[0, 3, 1, 2, 3]`, and that the region is rows `1..3` and columns
//! `2..4`. The walk goes:
//!
//! 1. The dense level gives positions `1..3`, which are rows 1 and 2.
//! 2. Their pointers lead to positions `2..5` of the sparse level. Only those three indices are read
//!    and checked. Each inherits its parent's row: `(2, 1)`, `(2, 2)` and `(2, 3)`.
//! 3. The first is outside the region, so the batch has positions `3..5`.
//!
//! Long ranges of positions are cut into chunks, and each chunk goes on down on a thread of its own.

use std::ops::Range;

use super::{Selection, SparseLevel, Storage, StoredLevel};
use crate::{
    Diagnostic, Error, Result,
    layout::{Columns, Region, bands, count, extents, whole},
    system::parallel,
};

/// The positions that one thread takes at a time: their columns stay in its cache.
const BATCH_POSITIONS: u64 = 1 << 14;
/// The values of a batch, 512 KiB, stay in the cache beside them.
const BATCH_VALUE_BITS: u64 = 8 * (512 << 10);
/// Reading this many indices at once takes less time than the single reads of two searches in them.
const SHORT_FIBRE: u64 = 1024;
/// A batch of fewer elements is not worth a visit of its own, if it has neighbours to join.
const SMALL_BATCH: usize = BATCH_POSITIONS as usize / 8;
/// Boxes differ in size, so each thread gets several shares of them, and the work evens out.
const SHARES_PER_THREAD: u64 = 8;

/// Checked blocks inside a region, in stored order. Only this module can make one.
pub(crate) struct Batch {
    /// The coordinates that tell the blocks apart. Dense storage is one block, and has none.
    pub columns: Columns,
    /// The blocks' positions in the last sparse level.
    pub(super) positions: Vec<Range<u64>>,
    /// The box within each block that lies in the region.
    pub tail: Region,
}

impl Batch {
    pub fn blocks(&self) -> usize {
        self.positions.iter().map(|range| (range.end - range.start) as usize).sum()
    }

    pub fn block_size(&self) -> usize {
        count(extents(&self.tail)) as usize
    }

    /// The elements of a block that differ only in its last `dims` dimensions.
    pub fn run(&self, dims: usize) -> usize {
        count(extents(&self.tail[self.tail.len() - dims..])) as usize
    }

    pub fn elements(&self) -> usize {
        self.blocks() * self.block_size()
    }
}

/// Small batches with the same part of each block, on their way to becoming one.
#[derive(Default)]
struct Pending {
    batch: Option<Batch>,
    elements: usize,
}

impl Pending {
    /// Whether `next` may join. Positions must rise, which broken pointers between two boxes undo.
    fn has_room_for(&self, next: &Batch) -> bool {
        let end = self.batch.as_ref().and_then(|batch| batch.positions.last()).map_or(0, |p| p.end);
        self.elements < BATCH_POSITIONS as usize && end <= next.positions[0].start
    }

    fn push(&mut self, next: Batch) {
        self.elements += next.elements();
        let Some(batch) = &mut self.batch else { return self.batch = Some(next) };
        batch.positions.extend(next.positions);
        batch.columns.iter_mut().zip(next.columns).for_each(|(all, more)| all.extend(more));
    }

    fn take(&mut self) -> Option<Batch> {
        std::mem::take(self).batch
    }
}

/// Neighbouring positions of one level, with their coordinates.
struct Frontier {
    positions: Range<u64>,
    columns: Columns,
}

struct Descent<'a, T> {
    storage: &'a Storage,
    region: &'a [Range<u64>],
    /// `None` only checks, and builds no batches.
    visit: Option<&'a (dyn Fn(Batch) -> Result<T> + Sync)>,
}

impl Storage {
    /// Visits the blocks inside `region` in parallel, and gives the results in stored order. Reads
    /// only the pointers and indices between the region's first block and its last.
    pub fn walk<T: Send>(
        &self,
        region: &[Range<u64>],
        visit: impl Fn(Batch) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        if region.iter().any(Range::is_empty) {
            return Ok(Vec::new());
        }
        if self.is_sparse() {
            return Descent { storage: self, region, visit: Some(&visit) }.start();
        }
        let parts: Vec<_> =
            bands(&extents(region), BATCH_VALUE_BITS / self.dtype.bits() as u64, &[]).collect();
        let batch = |part: &Region| {
            let shift = |(part, whole): (&Range<u64>, &Range<u64>)| {
                whole.start + part.start..whole.start + part.end
            };
            let tail = part.iter().zip(region).map(shift).collect();
            visit(Batch { columns: Vec::new(), positions: std::iter::once(0..1).collect(), tail })
        };
        gather_faults(parallel::map(&parts, batch))
    }

    /// Like [`walk`](Self::walk), through all the boxes of a selection.
    pub fn walk_selection<T: Send>(
        &self,
        selection: &Selection,
        visit: impl Fn(Batch) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        enum Outcome<T> {
            Visited(T),
            Small(Batch),
        }
        let joins = self.is_sparse() && selection.skips();
        let visit_large = |batch: Batch| match joins && batch.elements() < SMALL_BATCH {
            true => Ok(Outcome::Small(batch)),
            false => visit(batch).map(Outcome::Visited),
        };
        let shares = SHARES_PER_THREAD * rayon::current_num_threads() as u64;
        in_chunks(0..selection.boxes(), selection.boxes().div_ceil(shares), &|numbers| {
            let (mut results, mut pending) = (Vec::new(), Pending::default());
            for number in numbers {
                for found in self.walk(&selection.region(number), visit_large)? {
                    if !matches!(&found, Outcome::Small(next) if pending.has_room_for(next)) {
                        results.extend(pending.take().map(&visit).transpose()?);
                    }
                    match found {
                        Outcome::Visited(result) => results.push(result),
                        Outcome::Small(next) => pending.push(next),
                    }
                }
            }
            results.extend(pending.take().map(&visit).transpose()?);
            Ok(results)
        })
    }

    /// Whether nothing is stored under these `parents` of the dense level at `depth` and `dim`.
    fn has_no_entries(&self, depth: usize, dim: usize, parents: Range<u64>) -> Result<bool> {
        for level in &self.levels[depth..] {
            if let StoredLevel::Sparse(SparseLevel {
                dim: sparse, pointers: Some(pointers), ..
            }) = level
            {
                let each = count(&self.shape[dim..*sparse]) as u64;
                let at = |k: u64| pointers.read(k..k + 1).map(|pointer| pointer.widen(0));
                return Ok(at(parents.start * each)? == at(parents.end * each)?);
            }
        }
        Ok(false)
    }

    /// Checks all pointers, and then all indices.
    pub fn check_levels(&self) -> Result<()> {
        let pointer_checks = self.levels.iter().map(|level| match level {
            StoredLevel::Sparse(level @ SparseLevel { pointers: Some(pointers), .. }) => {
                let check = |parents| level.starts(parents).map(|_| Vec::<()>::new());
                in_chunks(0..pointers.len() - 1, BATCH_POSITIONS, &check)
            }
            _ => Ok(Vec::new()),
        });
        gather_faults(pointer_checks.collect())?;
        Descent::<()> { storage: self, region: &whole(&self.shape), visit: None }.start().map(drop)
    }
}

impl<T: Send> Descent<'_, T> {
    fn start(&self) -> Result<Vec<T>> {
        self.descend(0, Frontier { positions: 0..1, columns: Vec::new() })
    }

    fn descend(&self, depth: usize, parents: Frontier) -> Result<Vec<T>> {
        let Some(level) = self.storage.levels.get(depth) else { return self.finish(parents) };
        let Some(parents) = self.trimmed(parents) else { return Ok(Vec::new()) };
        match level {
            StoredLevel::Dense { dim } => self.dense_level(depth, *dim, parents),
            StoredLevel::Sparse(level) => self.sparse_level(depth, level, parents),
        }
    }

    /// The positions from the first one inside the region to the last, if there is one.
    fn trimmed(&self, mut frontier: Frontier) -> Option<Frontier> {
        if let Some(inside) = self.inside(&frontier) {
            let first = inside.iter().position(|&inside| inside)?;
            let end = inside.iter().rposition(|&inside| inside)? + 1;
            frontier.columns.iter_mut().for_each(|column| *column = column[first..end].to_vec());
            let start = frontier.positions.start;
            frontier.positions = start + first as u64..start + end as u64;
        }
        Some(frontier)
    }

    fn dense_level(&self, depth: usize, dim: usize, parents: Frontier) -> Result<Vec<T>> {
        let Range { start: first, end } = parents.positions;
        // A walk that only checks has seen all the pointers already. So it can skip positions with
        // no entry below them, of which there may be far more than the file has bytes.
        if self.visit.is_none() && self.storage.has_no_entries(depth, dim, first..end)? {
            return Ok(Vec::new());
        }
        let (wanted, extent) = (&self.region[dim], self.storage.shape[dim]);
        let starts: Vec<u64> = (first..=end).map(|parent| parent * extent).collect();
        let children = first * extent + wanted.start..(end - 1) * extent + wanted.end;
        in_chunks(children, BATCH_POSITIONS, &|positions| {
            let mut columns = inherit(&parents.columns, &starts, &positions);
            let coordinates = (0..extent).cycle().skip((positions.start % extent) as usize);
            columns.push(coordinates.take((positions.end - positions.start) as usize).collect());
            self.descend(depth + 1, Frontier { positions, columns })
        })
    }

    fn sparse_level(&self, depth: usize, level: &SparseLevel, parents: Frontier) -> Result<Vec<T>> {
        let SparseLevel { dim, indices, .. } = level;
        let starts = level.starts(parents.positions)?;
        let mut children = starts[0]..starts[starts.len() - 1];
        // Under a single parent the indices are sorted, so a search finds the region's part of them.
        if starts.len() == 2 && (depth == 0 || starts[1] - starts[0] > SHORT_FIBRE) {
            let (wanted, extent) = (&self.region[*dim], self.storage.shape[*dim]);
            let search = |index, all| match index % extent.max(1) {
                0 => Ok(all),
                _ => indices[0].search(starts[0]..starts[1], index),
            };
            children = search(wanted.start, children.start)?..search(wanted.end, children.end)?;
        }
        let is_last = depth + 1 == self.storage.levels.len();
        let only_checks = is_last && self.visit.is_none() && self.storage.structure.is_none();
        let chunk = if is_last { self.blocks_per_batch() } else { BATCH_POSITIONS };
        in_chunks(children, chunk, &|positions| {
            let extents = &self.storage.shape[*dim..];
            let (read, before) = level.read_checked(positions.clone(), &starts, extents)?;
            if only_checks {
                return Ok(Vec::new());
            }
            let mut columns = inherit(&parents.columns, &starts, &positions);
            columns.extend(read.iter().map(|column| column.widen(before)));
            self.descend(depth + 1, Frontier { positions, columns })
        })
    }

    fn blocks_per_batch(&self) -> u64 {
        let block = count(extents(&self.region[self.storage.tail..])).max(1);
        let values = u128::from(BATCH_VALUE_BITS / self.storage.dtype.bits() as u64);
        ((values / block) as u64).clamp(1, BATCH_POSITIONS)
    }

    /// Which positions lie inside the region; `None` if all do.
    fn inside(&self, frontier: &Frontier) -> Option<Vec<bool>> {
        let mut inside = None;
        for ((column, range), &extent) in
            frontier.columns.iter().zip(self.region).zip(&self.storage.shape)
        {
            if *range != (0..extent) {
                let inside = inside.get_or_insert_with(|| vec![true; column.len()]);
                let width = range.end - range.start;
                inside
                    .iter_mut()
                    .zip(column)
                    .for_each(|(inside, x)| *inside &= x.wrapping_sub(range.start) < width);
            }
        }
        inside.filter(|inside| !inside.iter().fold(true, |all, &inside| all & inside))
    }

    /// Makes a batch of the positions of the last level that lie inside the region, and visits it.
    fn finish(&self, frontier: Frontier) -> Result<Vec<T>> {
        self.storage.check_triangle(&frontier.columns, frontier.positions.start)?;
        let Some(visit) = self.visit else { return Ok(Vec::new()) };
        let inside = self.inside(&frontier);
        let Frontier { positions, mut columns } = frontier;
        let mut kept = vec![positions.clone()];
        if let Some(inside) = inside {
            kept.clear();
            let mut start = positions.start;
            for run in inside.chunk_by(|a, b| a == b) {
                kept.extend(run[0].then_some(start..start + run.len() as u64));
                start += run.len() as u64;
            }
            let local = |range: &Range<u64>| {
                (range.start - positions.start) as usize..(range.end - positions.start) as usize
            };
            for column in &mut columns {
                *column = kept.iter().flat_map(|range| &column[local(range)]).copied().collect();
            }
        }
        if kept.is_empty() {
            return Ok(Vec::new());
        }
        Ok(vec![visit(Batch {
            columns,
            positions: kept,
            tail: self.region[self.storage.tail..].to_vec(),
        })?])
    }
}

/// The parents' coordinates at each of `positions`. Parent `k` owns `starts[k]..starts[k + 1]`.
fn inherit(parents: &[Vec<u64>], starts: &[u64], positions: &Range<u64>) -> Columns {
    let first = starts.partition_point(|&start| start <= positions.start) - 1;
    let last = starts.partition_point(|&start| start < positions.end);
    let repeat = |parents: &Vec<u64>| {
        let mut column = Vec::with_capacity((positions.end - positions.start) as usize);
        for (&coordinate, &end) in parents[first..last].iter().zip(&starts[first + 1..]) {
            column.resize((end.min(positions.end) - positions.start) as usize, coordinate);
        }
        column
    };
    parents.iter().map(repeat).collect()
}

/// Does `work` on chunks of `range` in parallel, and joins the results in order.
fn in_chunks<T: Send>(
    range: Range<u64>,
    size: u64,
    work: &(dyn Fn(Range<u64>) -> Result<Vec<T>> + Sync),
) -> Result<Vec<T>> {
    let middle = match (range.end - range.start).div_ceil(size) {
        0 => return Ok(Vec::new()),
        1 => return work(range),
        chunks => range.start + chunks / 2 * size,
    };
    let half = |range| move || in_chunks(range, size, work);
    // Faults are merged as they come, since a small compressed file can have one in every chunk.
    match parallel::join(half(range.start..middle), half(middle..range.end)) {
        (Ok(mut left), Ok(right)) => {
            left.extend(right);
            Ok(left)
        }
        (left, right) => gather_faults(vec![left, right]).map(|_| Vec::new()),
    }
}

/// All results, or else the first fault against each rule in each array. The report is thus the same
/// however the threads ran.
pub(crate) fn gather_faults<T>(results: Vec<Result<T>>) -> Result<Vec<T>> {
    let (mut values, mut faults) = (Vec::new(), Vec::<Diagnostic>::new());
    for result in results {
        match result {
            Ok(value) => values.push(value),
            Err(Error::Invalid(found)) => {
                for fault in found.iter() {
                    if !faults
                        .iter()
                        .any(|known| (known.rule, known.array()) == (fault.rule, fault.array()))
                    {
                        faults.push(fault.clone());
                    }
                }
            }
            Err(other) => return Err(other),
        }
    }
    if faults.is_empty() { Ok(values) } else { Err(Error::Invalid(faults.into())) }
}

#[cfg(test)]
mod tests {
    use crate::Tensor;

    #[test]
    fn the_example() -> crate::Result<()> {
        let matrix = Tensor::from_csr([3, 4], vec![0, 2, 2, 5], vec![0, 3, 1, 2, 3], vec![1; 5])?;
        let batches = matrix.stored().storage.walk(&[1..3, 2..4], Ok)?;
        assert_eq!(batches.len(), 1);
        assert_eq!(batches[0].columns, [[2, 2], [2, 3]]);
        assert!(batches[0].positions.iter().cloned().flatten().eq(3..5));
        Ok(())
    }
}
