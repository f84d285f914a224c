//! Where a tensor stores its values, counted on a grid that is small enough to draw.

use std::{
    hash::{BuildHasher, RandomState},
    ops::Range,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use crate::{
    Descriptor, Device, Result, Tensor,
    format::bits,
    layout::{Columns, Layout, Step, count, extents},
    plan::Gather,
};

/// What a view stores, with its last axis across and all others down, and the padding around it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Pattern {
    /// The rows of cells.
    pub rows: usize,
    /// The columns of cells.
    pub columns: usize,
    /// The cells, row by row.
    pub cells: Vec<PatternCell>,
}

/// One element of a [`Pattern`], or a rectangle of them if the tensor is large.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct PatternCell {
    /// The stored values that differ from the fill.
    pub values: u32,
    /// The elements that a `structure` gives from the other triangle.
    pub mirrors: u32,
    /// The stored values that equal the fill.
    pub fills: u32,
    /// Whether the cell's corner lies outside the tensor, in the padding of its blocks.
    pub is_padding: bool,
    /// A number that is the same for the cells whose corners are in one block. Without blocks, 0.
    pub block: u64,
}

impl Tensor {
    /// Counts what the view stores, in time that follows the stored values.
    pub fn pattern(&self) -> Result<Pattern> {
        let gather = self.values(&Device::Cpu)?;
        Pattern::count(&gather, &Padded::of(&self.settled(&Device::Cpu)?))
    }
}

/// A view with the padding that borders on it.
struct Padded {
    /// To stored coordinates.
    layout: Layout,
    /// The part that is the view.
    shown: Vec<Range<u64>>,
    /// The stored dimensions that tell blocks apart, if there are blocks.
    block_dims: Option<usize>,
}

impl Padded {
    fn of(tensor: &Tensor) -> Self {
        let descriptor = tensor.descriptor();
        let (stored, tail) = (&descriptor.storage_shape, descriptor.tail_start());
        let uncut = Descriptor { slice: None, ..descriptor.clone() };
        let mut padded = Self {
            layout: Layout::identity(stored).described_by(&uncut),
            shown: descriptor.padded_axes().into_iter().map(|(_, shown)| shown).collect(),
            block_dims: (tail > 0 && count(&stored[tail..]) > 1).then_some(tail),
        };
        tensor.steps.iter().for_each(|step| padded.apply(step));
        // Padding may be vast, and must not crowd out the tensor.
        padded.trim(|_, shown| [(shown.end - shown.start).max(32); 2]);
        padded
    }

    fn apply(&mut self, step: &Step) {
        let shape = self.layout.shape();
        match step {
            Step::Permute(order) => {
                self.shown = order.iter().map(|&k| self.shown[k].clone()).collect()
            }
            Step::Flip(axes) => {
                for &k in axes {
                    self.shown[k] = shape[k] - self.shown[k].end..shape[k] - self.shown[k].start;
                }
            }
            Step::Slice(region) => {
                let old = extents(&self.shown);
                for (shown, cut) in self.shown.iter_mut().zip(region) {
                    *shown = shown.start + cut.start..shown.start + cut.end;
                }
                let borders = |k: usize| [region[k].start == 0, region[k].end == old[k]];
                return self.trim(|k, _| borders(k).map(|kept| if kept { u64::MAX } else { 0 }));
            }
            Step::Reshape(_) | Step::Expand(_) | Step::Sample(_) | Step::Take(..) => {
                self.trim(|_, _| [0; 2]);
                self.shown = crate::layout::whole(&step.shape_after(&self.layout.shape()));
            }
        }
        self.layout = self.layout.clone().then(step);
    }

    /// Keeps so much padding before and after the view, along each axis.
    fn trim(&mut self, most: impl Fn(usize, &Range<u64>) -> [u64; 2]) {
        let trim = |(axis, (shown, extent)): (usize, (&mut Range<u64>, u64))| {
            let [before, after] = most(axis, shown);
            let kept =
                shown.start.saturating_sub(before)..shown.end.saturating_add(after).min(extent);
            *shown = shown.start - kept.start..shown.end - kept.start;
            kept
        };
        let axes = self.shown.iter_mut().zip(self.layout.shape()).enumerate();
        self.layout = self.layout.window(&axes.map(trim).collect::<Vec<_>>());
    }
}

/// The rows or the columns of the pattern. Places are floats, since rows have no bound.
struct Side {
    axes: Range<usize>,
    places: f64,
    cells: usize,
}

impl Side {
    fn new(axes: Range<usize>, shape: &[u64]) -> Self {
        let places = shape[axes.clone()].iter().map(|&extent| extent as f64).product::<f64>();
        let most = Pattern::MOST_CELLS;
        // A lone entry among millions of rows still gets more than one pixel.
        let cells = if places > most as f64 { most / 2 } else { (places as usize).max(1) };
        Self { axes, places, cells }
    }

    fn cell(&self, shape: &[u64], coordinate: impl Fn(usize) -> u64) -> usize {
        let place =
            self.axes.clone().fold(0.0, |outer, k| outer * shape[k] as f64 + coordinate(k) as f64);
        ((place * self.cells as f64 / self.places) as usize).min(self.cells - 1)
    }

    /// The first coordinates of a cell.
    fn corner(&self, shape: &[u64], cell: usize) -> Vec<u64> {
        let mut rest = (cell as f64 * self.places / self.cells as f64).ceil();
        let mut corner = shape[self.axes.clone()].to_vec();
        for extent in corner.iter_mut().rev() {
            let radix = *extent as f64;
            (*extent, rest) = (((rest % radix) as u64).min(*extent - 1), (rest / radix).floor());
        }
        corner
    }
}

impl Pattern {
    /// The most cells along a side. Past it, a cell stands for several rows or columns.
    pub const MOST_CELLS: usize = 1024;

    fn count(gather: &Gather, padded: &Padded) -> Result<Self> {
        super::summary::check_countable(gather.repeated()?)?;
        let shape = padded.layout.shape();
        let last = shape.len().saturating_sub(1);
        let [down, across] = [Side::new(0..last, &shape), Side::new(last..shape.len(), &shape)];
        let counts: Vec<[AtomicU32; 3]> =
            (0..down.cells * across.cells).map(|_| Default::default()).collect();
        let (fill, width) = (gather.fill()?, gather.dtype().bits());
        let triangle = gather.storage.structure.as_ref().zip(gather.mirror.as_ref());
        gather.entries(&|found, values| {
            let len = found.sources.len();
            let triangle = triangle.map(|((structure, _), mirror)| {
                (structure, mirror.matrix.to_stored(found.columns.clone(), len))
            });
            for (k, &source) in found.sources.iter().enumerate() {
                let at = |axis: usize| found.columns[axis][k] + padded.shown[axis].start;
                let kind = match &triangle {
                    _ if bits::get(values, width, source) == fill => 2,
                    Some((structure, matrix)) if !structure.stores(matrix[0][k], matrix[1][k]) => 1,
                    _ => 0,
                };
                let cell = down.cell(&shape, at) * across.cells + across.cell(&shape, at);
                counts[cell][kind].fetch_add(1, Relaxed);
            }
            Ok(())
        })?;
        let cell = |counts: [AtomicU32; 3]| {
            let [values, mirrors, fills] = counts.map(AtomicU32::into_inner);
            PatternCell { values, mirrors, fills, ..Default::default() }
        };
        let cells = counts.into_iter().map(cell).collect();
        let mut pattern = Self { rows: down.cells, columns: across.cells, cells };
        if !padded.layout.is_empty() {
            pattern.locate(padded, &shape, [&down, &across]);
        }
        Ok(pattern)
    }

    /// Finds which cells are padding, and their blocks.
    fn locate(&mut self, padded: &Padded, shape: &[u64], [down, across]: [&Side; 2]) {
        let hasher = RandomState::new();
        let last: Columns = across
            .axes
            .clone()
            .map(|_| (0..across.cells).map(|cell| across.corner(shape, cell)[0]).collect())
            .collect();
        for (row, cells) in self.cells.chunks_mut(across.cells).enumerate() {
            let leading = down.corner(shape, row).into_iter().map(|x| vec![x; cells.len()]);
            let corners: Columns = leading.chain(last.clone()).collect();
            let stored = padded.layout.to_stored(corners.clone(), cells.len());
            for (k, cell) in cells.iter_mut().enumerate() {
                cell.is_padding =
                    corners.iter().zip(&padded.shown).any(|(x, shown)| !shown.contains(&x[k]));
                let block = stored[..padded.block_dims.unwrap_or(0)].iter();
                cell.block = block.fold(0, |hash, column| hasher.hash_one((hash, column[k])));
            }
        }
    }
}
