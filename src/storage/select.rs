//! Which parts of a storage to read for a view that skips much of the box around it.
//!
//! A view's footprint says which coordinates it reaches. But a gap is only worth skipping if reading
//! through it would cost more than starting another read. Take rows 90, 2 and 4 of a dense matrix of
//! 100 x 1000. Row 3 is a gap of 1000 elements, which is read through, and rows 5 to 89 are skipped.
//! So two boxes are read: `[2..5, 0..1000]` and `[90..91, 0..1000]`.

use std::ops::Range;

use super::{Batch, SparseLevel, Storage, StoredLevel};
use crate::layout::{Layout, Ranges, Region, close_gaps, count, extents, row_major};

/// A box that pointers lead to costs about as much as reading and checking this many entries.
const POINTED_BOX_COST: f64 = 256.0;
/// The same for a box that takes a binary search, and for a dense one, whose elements are cheaper.
const OTHER_BOX_COST: f64 = 4096.0;
/// So few ranges cost next to nothing. Along the outer dimension of sparse storage they are read
/// exactly, however narrow the gaps, so that a fault in a row between them troubles nobody.
const FEW_RANGES: u64 = 1024;
/// Working out a range is only worth it for every so many stored elements.
const ELEMENTS_PER_RANGE: f64 = 64.0;

/// The ranges along one dimension take at most 64 MiB. A view that has more reads through its gaps.
const MOST_RANGES: u64 = 1 << 22;

/// The boxes to read for a view, in stored order.
#[derive(PartialEq)]
pub(crate) struct Selection {
    /// What the view may show, in each stored dimension.
    footprint: Vec<Ranges>,
    /// Each choice of one range in every dimension is a box.
    read: Vec<Ranges>,
}

impl Storage {
    /// The boxes that hold all that `layout` shows.
    pub fn select(&self, layout: &Layout) -> Selection {
        let bounds = layout.bounds();
        let (size, shown) = (count(extents(&bounds)), count(layout.shape()));
        let mut read: Vec<Ranges> = bounds.iter().map(|range| vec![range.clone()]).collect();
        // Most views fill their box, or all but its edges. They pay for no footprint.
        if shown == 0 || layout.lists().next().is_none() && shown / layout.repeats() > size / 4 * 3
        {
            return Selection { footprint: read.clone(), read };
        }
        let in_box = self.elements_under(self.shape.len()) * size as f64;
        let worthwhile = ((in_box / ELEMENTS_PER_RANGE) as u64).clamp(FEW_RANGES, MOST_RANGES);
        let footprint = layout.footprint(worthwhile);
        for (dim, cost) in self.box_costs().into_iter().enumerate() {
            read[dim] = footprint[dim].clone();
            if !(self.is_sparse() && dim == 0 && read[dim].len() as u64 <= FEW_RANGES) {
                close_gaps(&mut read[dim], (cost / self.elements_under(dim + 1)) as u64);
            }
            // A gap further in would need a range for each of these coordinates.
            if extents(&read[dim]).iter().sum::<u64>() > MOST_RANGES {
                break;
            }
        }
        // For the boxes to come in stored order, they are one coordinate thick above the last gap.
        let last_gap = read.iter().rposition(|ranges| ranges.len() > 1).unwrap_or(0);
        for ranges in &mut read[..last_gap] {
            *ranges = ranges.iter().cloned().flatten().map(|x| x..x + 1).collect();
        }
        Selection { footprint, read }
    }

    /// What one more box costs, for each of the outer dimensions in which a walk can skip a gap.
    /// It cannot inside a block, nor past the first index of a level that lists tuples.
    fn box_costs(&self) -> Vec<f64> {
        if !self.is_sparse() {
            return vec![OTHER_BOX_COST; self.shape.len()];
        }
        let (mut costs, mut cost) = (Vec::new(), POINTED_BOX_COST);
        for level in &self.levels {
            if let StoredLevel::Sparse(SparseLevel { indices, .. }) = level {
                cost = OTHER_BOX_COST;
                if indices.len() > 1 {
                    costs.push(cost);
                    break;
                }
            }
            costs.push(cost);
        }
        costs
    }

    /// The elements that are stored under one coordinate of the first `dims` dimensions, on average.
    fn elements_under(&self, dims: usize) -> f64 {
        let size = |shape: &[u64]| shape.iter().map(|&extent| extent as f64).product::<f64>();
        let blocks = match self.levels.last() {
            Some(StoredLevel::Sparse(level)) => level.indices[0].len() as f64,
            _ => 1.0,
        };
        blocks * size(&self.shape[self.tail..]) / size(&self.shape[..dims])
    }
}

impl Selection {
    pub fn boxes(&self) -> u64 {
        self.read.iter().map(|ranges| ranges.len() as u64).product()
    }

    /// Whether anything within the box around the view is left unread.
    pub fn skips(&self) -> bool {
        self.boxes() > 1
    }

    /// The same blocks, of this storage or of one with the same levels, with this part of each.
    #[cfg(feature = "cubecl")]
    pub fn with_block(mut self, part: &[Range<u64>]) -> Self {
        self.read.truncate(self.read.len() - part.len());
        self.read.extend(part.iter().map(|range| vec![range.clone()]));
        Self { footprint: self.read.clone(), ..self }
    }

    /// Whether what is read is just this box.
    #[cfg(feature = "cubecl")]
    pub fn is_box(&self, region: &[Range<u64>]) -> bool {
        self.boxes() == 1 && self.region(0) == region
    }

    /// The box with this `number`.
    pub(super) fn region(&self, mut number: u64) -> Region {
        let mut region = vec![0..0; self.read.len()];
        for (range, ranges) in region.iter_mut().zip(&self.read).rev() {
            *range = ranges[(number % ranges.len() as u64) as usize].clone();
            number /= ranges.len() as u64;
        }
        region
    }

    /// The elements of a batch of dense storage that lie in the footprint, or `None` if that is all
    /// of them or the storage is sparse. Along the last `whole_dims`, only the first one is listed.
    pub fn shown(&self, batch: &Batch, whole_dims: usize) -> Option<Vec<usize>> {
        if !batch.columns.is_empty() || self.footprint.iter().all(|ranges| ranges.len() == 1) {
            return None;
        }
        let (dims, strides) = (batch.tail.len() - whole_dims, row_major(&extents(&batch.tail)));
        let mut elements = vec![0];
        for ((held, ranges), stride) in batch.tail[..dims].iter().zip(&self.footprint).zip(strides)
        {
            let near = ranges[ranges.partition_point(|range| range.end <= held.start)..].iter();
            let clip = |range: &Range<u64>| range.start.max(held.start)..range.end.min(held.end);
            let coordinates = near.take_while(|range| range.start < held.end).flat_map(clip);
            let offsets: Vec<_> =
                coordinates.map(|x| ((x - held.start) * stride) as usize).collect();
            elements = elements.iter().flat_map(|at| offsets.iter().map(move |k| at + k)).collect();
        }
        Some(elements)
    }
}

#[cfg(test)]
mod tests;
