//! Which stored coordinate each coordinate of a view is. This is arithmetic only: it reads no data.
//!
//! The descriptor's keys and the user's view operations all compose into one [`Layout`].
//!
//! Take a 4 x 6 matrix in blocks of 2 x 3, which is stored with the shape `[2, 2, 2, 3]`: block row,
//! block column, row in the block, column in the block. Its layout writes each coordinate as two
//! *digits*, the way that 75 minutes are 1 hour and 15 minutes:
//!
//! ```text
//! row 3    = 1 * 2 + 1      so block row 1,    and row 1 in the block
//! column 5 = 1 * 3 + 2      so block column 1, and column 2 in the block
//! ```
//!
//! So element `(3, 5)` is stored at `(1, 1, 1, 2)`. Such a map is a *stage*. A transpose swaps its
//! axes, a slice gives an axis an offset, and a flip negates strides, so most views are one stage.
//! Where the digits cannot express an operation, a new stage goes on top, and its results are the
//! coordinates of the stage below. Flattening the matrix's first five columns takes two stages:
//! element 19 is `(3, 4)` of the matrix, which is stored at `(1, 1, 1, 1)`.

mod axis;
mod columns;
mod footprint;
mod grain;
mod list;
mod nesting;
pub(crate) mod packing;
mod program;
mod region;
mod span;
mod stage;
mod view;

use std::ops::Range;

pub(crate) use axis::{Axis, Digit};
pub(crate) use columns::{Columns, Points};
pub(crate) use footprint::{Ranges, close_gaps};
pub(crate) use list::IndexList;
#[cfg(feature = "cubecl")]
pub(crate) use program::Edge;
pub(crate) use program::Program;
#[cfg(feature = "hdf5")]
pub(crate) use region::boxes;
#[cfg(feature = "cubecl")]
pub(crate) use region::split;
pub(crate) use region::{
    Cut, Region, bands, bytes, corner, count, extents, grid_shape, inverse, position, row_major,
    split_at, whole,
};
pub use span::{Integer, Span};
pub(crate) use stage::{Group, Stage};
pub use view::ViewOp;
pub(crate) use view::{Step, view_methods};

use span::Progression;
pub(crate) use span::to_shape;

use crate::Descriptor;

/// Where elements lie in a buffer, counted in elements.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Strided {
    /// The logical shape.
    pub shape: Vec<u64>,
    /// The elements from one coordinate to the next along each axis.
    pub strides: Vec<i64>,
    /// The elements before the first one.
    pub offset: u64,
}

/// A map from the coordinates of a view to stored ones: a short stack of stages, nearly always one.
///
/// After any [`Step`], coordinate `x` maps where NumPy would have taken element `x` from. Besides:
///
/// 1. Each stage is cut to the box that the stage above it reaches. So the bounds of the lowest
///    stage are the bounds of the view.
/// 2. The lowest stage has no index list. So stored coordinates are sums of digits times strides,
///    and can be shifted or made into positions by changing those strides.
/// 3. A view without elements is one stage whose digits all have a stride of 0.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    /// From the storage up.
    stages: Vec<Stage>,
}

impl Layout {
    pub fn identity(shape: &[u64]) -> Self {
        Self { stages: vec![Stage::identity(shape)] }
    }

    /// A view into one buffer, which is the only stored dimension.
    pub fn strided(shape: &[u64], strides: &[i64], offset: i64) -> Self {
        let axis = |(&extent, &stride)| Axis::of(Digit { extent, dim: 0, stride });
        let axes = shape.iter().zip(strides).map(axis).collect();
        Self { stages: vec![Stage::new(axes, vec![offset])] }
    }

    /// Maps each element of `shape` to its block, in a grid of `ceil(extent / block)`.
    pub fn blocks(shape: &[u64], block: &[u64]) -> Self {
        let mut stage = Stage::identity(shape);
        if !shape.contains(&0) {
            for (dim, (axis, &block)) in stage.axes.iter_mut().zip(block).enumerate() {
                let block = block.min(axis.extent);
                let grid = Digit { extent: axis.extent.div_ceil(block), dim, stride: 1 };
                axis.digits = vec![grid, Digit::broadcast(block)];
                axis.normalize(&mut stage.base);
            }
        }
        Self { stages: vec![stage] }
    }

    /// Applies the descriptor's four keys, in their fixed order, to a layout of its stored shape.
    pub fn described_by(mut self, descriptor: &Descriptor) -> Self {
        if let Some(split) = &descriptor.split_dims {
            self = self.then(&Step::Reshape(split.concat()));
        }
        if let Some(groups) = &descriptor.combine_dims {
            let shape = self.shape();
            let extent = |group: &Vec<usize>| count(group.iter().map(|&dim| shape[dim])) as u64;
            self = self.then(&Step::Permute(groups.concat()));
            self = self.then(&Step::Reshape(groups.iter().map(extent).collect()));
        }
        if let Some(slice) = &descriptor.slice {
            self = self.then(&Step::Slice(slice.iter().map(|&[start, end]| start..end).collect()));
        }
        if let Some(transpose) = &descriptor.transpose {
            self = self.then(&Step::Permute(inverse(transpose)));
        }
        self
    }

    pub fn shape(&self) -> Vec<u64> {
        self.top().shape()
    }

    pub fn is_empty(&self) -> bool {
        self.top().axes.iter().any(|axis| axis.extent == 0)
    }

    pub fn stages(&self) -> &[Stage] {
        &self.stages
    }

    pub fn single_stage(&self) -> Option<&Stage> {
        (self.stages.len() == 1).then(|| self.top())
    }

    /// The index lists of all stages.
    pub fn lists(&self) -> impl Iterator<Item = &IndexList> {
        self.stages.iter().flat_map(|stage| &stage.lists).map(|(_, list)| list)
    }

    fn top(&self) -> &Stage {
        &self.stages[self.stages.len() - 1]
    }

    fn top_mut(&mut self) -> &mut Stage {
        self.stages.last_mut().expect("a layout has a stage")
    }

    /// A box that holds every stored coordinate of the view.
    pub fn bounds(&self) -> Region {
        let bottom = &self.stages[0];
        if self.is_empty() { vec![0..0; bottom.base.len()] } else { bottom.bounds() }
    }

    /// The layout of the view after one more operation.
    pub fn then(mut self, step: &Step) -> Self {
        let shape = step.shape_after(&self.shape());
        if shape.contains(&0) {
            let axes = shape.iter().map(|&extent| Axis::of(Digit::broadcast(extent))).collect();
            return Self { stages: vec![Stage::new(axes, vec![0; self.stages[0].base.len()])] };
        }
        let top = self.top_mut();
        match step {
            Step::Reshape(_) => self.reshape(&shape),
            Step::Permute(order) => top.axes = order.iter().map(|&i| top.axes[i].clone()).collect(),
            Step::Slice(region) => top.slice(region),
            Step::Sample(axes) => {
                let spaced = |(dim, axis): (usize, &Progression)| {
                    Axis::of(Digit { extent: axis.len(), dim, stride: axis.step })
                };
                let first = |Progression { range, step }: &Progression| {
                    (if *step > 0 { range.start } else { range.end - 1 }) as i64
                };
                let base = axes.iter().map(first).collect();
                self.stages.push(Stage::new(axes.iter().enumerate().map(spaced).collect(), base));
            }
            Step::Take(axis, list) => {
                let lists = vec![(*axis, list.clone())];
                self.stages.push(Stage { lists, ..Stage::identity(&shape) });
            }
            Step::Flip(axes) => axes.iter().for_each(|&i| top.axes[i].flip(&mut top.base)),
            Step::Expand(_) => {
                let mut old = std::mem::take(&mut top.axes);
                for &extent in shape.iter().rev() {
                    let kept = old.pop().filter(|axis| axis.extent == extent);
                    top.axes.insert(0, kept.unwrap_or(Axis::of(Digit::broadcast(extent))));
                }
            }
        }
        self.simplified()
    }

    pub fn window(&self, region: &[Range<u64>]) -> Self {
        self.clone().then(&Step::Slice(region.to_vec()))
    }

    /// Reshapes by merging groups of axes and then splitting them. Merging can fail at a cut axis,
    /// and splitting in the middle of a digit.
    fn reshape(&mut self, shape: &[u64]) {
        let groups = Group::pair(&self.shape(), shape).expect("steps are checked");
        self.rewrite(|stage| stage.merged(&groups));
        self.rewrite(|stage| stage.split(&groups, shape));
    }

    /// Changes the top stage, or if its digits do not allow that, a new stage above it.
    fn rewrite(&mut self, change: impl Fn(&Stage) -> Option<Stage>) {
        match change(self.top()) {
            Some(stage) => *self.top_mut() = stage,
            None => {
                let stage = change(&Stage::identity(&self.shape()));
                self.stages.push(stage.expect("an identity can take any shape"));
            }
        }
    }

    /// The layout that takes `self`'s stored coordinates on through `below`.
    pub fn over(&self, below: &Self) -> Self {
        if self.is_empty() {
            return below.clone().then(&Step::Reshape(self.shape()));
        }
        Self { stages: [&below.stages[..], &self.stages].concat() }.simplified()
    }

    /// Cuts each stage to what the one above reaches, and folds stages together where it can.
    fn simplified(mut self) -> Self {
        let mut upper = self.stages.len() - 1;
        while upper > 0 {
            let [below, above] =
                self.stages.get_disjoint_mut([upper - 1, upper]).expect("two stages");
            below.slice(&above.trim());
            above.pass_lists_down(below, upper == 1);
            above.skip_constant_digits(below);
            if let Some(folded) = above.fold(below) {
                self.stages.splice(upper - 1..=upper, [folded]);
                // The new stage may in turn fold with the one above it, so start again at the top.
                upper = self.stages.len();
            }
            upper -= 1;
        }
        self
    }

    /// Gives stored coordinates from the corner of `region`.
    pub fn relative_to(mut self, region: &[Range<u64>]) -> Self {
        if !self.is_empty() {
            self.stages[0].rebase(region);
        }
        self
    }

    /// Replaces the stored coordinates by `rank` weighted sums of them. Each entry of `strides`
    /// says which sum a stored dimension adds to, and with what weight. For example,
    /// `[(0, 4), (0, 1)]` turns `(row, column)` into the one number `4 * row + column`.
    pub fn linearized(&self, strides: &[(usize, i64)], rank: usize) -> Self {
        let mut layout = self.clone();
        let bottom = &mut layout.stages[0];
        let mut base = vec![0; rank];
        if self.is_empty() {
            bottom.base = base;
            return layout.then(&Step::Reshape(self.shape()));
        }
        bottom
            .base
            .iter()
            .zip(strides)
            .for_each(|(start, &(sum, stride))| base[sum] += start * stride);
        for axis in &mut bottom.axes {
            for digit in axis.digits.iter_mut().filter(|digit| digit.stride != 0) {
                let (dim, stride) = strides[digit.dim];
                *digit = Digit { dim, stride: digit.stride * stride, ..*digit };
            }
            axis.normalize(&mut base);
        }
        bottom.base = base;
        layout.simplified()
    }

    /// The positions of the stored coordinates in a row-major array of `shape`.
    pub fn positions_in(&self, shape: &[u64]) -> Self {
        let strides: Vec<_> = row_major(shape).into_iter().map(|step| (0, step as i64)).collect();
        self.linearized(&strides, 1)
    }

    /// The positions in a row-major array of just the stored box that the view reaches.
    pub fn positions_in_bounds(&self) -> Self {
        let bounds = self.bounds();
        self.clone().relative_to(&bounds).positions_in(&extents(&bounds))
    }

    /// The offset and strides of a view into one buffer, if strides can describe it.
    pub fn strided_view(&self) -> Option<Strided> {
        let stage = self.single_stage()?;
        let stride = |axis: &Axis| match axis.digits[..] {
            [] => Some(0),
            [digit] => Some(digit.stride),
            _ => None,
        };
        let strides = stage.axes.iter().map(stride).collect::<Option<_>>()?;
        Some(Strided { shape: stage.shape(), strides, offset: stage.base[0] as u64 })
    }

    /// Whether a view into one buffer lists neighbouring positions in order.
    pub fn is_contiguous(&self) -> bool {
        let flat = (!self.is_empty()).then(|| self.clone().coalesced(false));
        flat.is_none_or(|flat| {
            flat.strided_view().is_some_and(|view| view.strides == [1] || view.shape == [1])
        })
    }

    /// How many of the view's last axes are the last stored dimensions, one for one and in their
    /// order. Along those, what lies together in the storage lies together in the view.
    pub fn intact_axes(&self) -> usize {
        let is_intact = |stage: &Stage, from_end: usize| {
            let axis = stage.axes.len().checked_sub(from_end)?;
            let dim = stage.base.len().checked_sub(from_end)?;
            let Axis { extent, digits, .. } = &stage.axes[axis];
            let same = Axis::of(Digit { extent: *extent, dim, stride: 1 });
            let alone = stage.list(dim).is_none() && stage.axes_along(dim).all(|k| k == axis);
            Some(*digits == same.digits && alone)
        };
        let in_all = |k: &usize| self.stages.iter().all(|stage| is_intact(stage, *k) == Some(true));
        (1..).take_while(in_all).count()
    }

    /// The stored dimensions that may change along an axis of the view.
    pub fn dims_along(&self, axis: usize) -> Vec<usize> {
        self.stages.iter().rev().fold(vec![axis], |axes, stage| {
            let moves = |dim: &usize| stage.axes_along(*dim).any(|axis| axes.contains(&axis));
            (0..stage.base.len()).filter(moves).collect()
        })
    }

    /// For a view into one buffer: whether every row has the same distances between its elements.
    /// That is so unless the last axis meets another one in a coordinate that a lower stage reads.
    pub fn rows_are_alike(&self) -> bool {
        let rank = self.top().axes.len();
        let mut of_row: Vec<bool> = (1..=rank).map(|axis| axis == rank).collect();
        self.stages[1..].iter().rev().all(|stage| {
            let moved_by = |row: bool, dim| stage.axes_along(dim).any(|axis| of_row[axis] == row);
            let dims = 0..stage.base.len();
            let apart = dims.clone().all(|dim| !(moved_by(true, dim) && moved_by(false, dim)));
            of_row = dims.map(|dim| moved_by(true, dim)).collect();
            apart
        })
    }

    /// The same elements as a matrix. `rows` is 1, or the product of all axes but the last.
    pub fn flattened(&self, rows: u64) -> Self {
        let shape = vec![rows, count(self.shape()) as u64 / rows];
        self.clone().coalesced(rows > 1).then(&Step::Reshape(shape))
    }

    /// The simplest layout that lists the same elements in the same row-major order, in whatever
    /// shape. Each digit of an uncut axis becomes an axis, and neighbours that continue each other
    /// are joined, which makes runs as long as they can be. With `keep_rows`, the last axis stays.
    pub fn coalesced(mut self, keep_rows: bool) -> Self {
        loop {
            let depth = self.stages.len();
            let mut old = std::mem::take(&mut self.top_mut().axes);
            let row = old.pop_if(|_| keep_rows);
            let axes = &mut self.top_mut().axes;
            for axis in old {
                if !axis.is_uncut() {
                    axes.push(axis);
                    continue;
                }
                for digit in axis.digits {
                    let joined = match axes.last().map(|last| &last.digits[..]) {
                        Some([outer]) => outer.join(digit),
                        _ => None,
                    };
                    axes.pop_if(|_| joined.is_some());
                    axes.push(Axis::of(joined.unwrap_or(digit)));
                }
            }
            axes.extend(row);
            if axes.is_empty() {
                axes.push(Axis::of(Digit::broadcast(1)));
            }
            self = self.simplified();
            if self.stages.len() == depth {
                return self;
            }
        }
    }

    /// Turns a layout to one signed number, of which only the sign matters, into what a kernel runs.
    ///
    /// A kernel's layout gives a key and an offset in 32 bits. Here the key is 0, and the offset
    /// has the sign of the number. The base may be far too large for 32 bits, but beyond the
    /// digits' reach it no longer changes any sign, so it is clamped. An element of several `words`
    /// becomes an innermost axis, along which nothing changes.
    #[cfg(feature = "cubecl")]
    pub fn as_sign(&self, words: u64) -> Self {
        let mut sign = if words > 1 { self.clone().with_inner_axis(words) } else { self.clone() };
        let bottom = &mut sign.stages[0];
        let reach: i64 =
            bottom.digits().filter(|digit| digit.dim == 0).map(|digit| digit.span().abs()).sum();
        bottom.base = vec![0, bottom.base[0].clamp(-reach - 1, reach)];
        for digit in bottom.axes.iter_mut().flat_map(|axis| &mut axis.digits) {
            *digit =
                Digit { dim: 1, stride: if digit.dim == 0 { digit.stride } else { 0 }, ..*digit };
        }
        sign
    }

    /// Adds an innermost axis of `extent` that steps along a new last stored dimension.
    pub fn with_inner_axis(mut self, extent: u64) -> Self {
        for stage in &mut self.stages {
            stage.axes.push(Axis::of(Digit { extent, dim: stage.base.len(), stride: 1 }));
            stage.base.push(0);
        }
        self
    }
}

/// Layouts for the worked examples, here and in the modules that use layouts.
#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub fn viewed(shape: &[u64], ops: &[ViewOp]) -> Layout {
        ops.iter().fold(Layout::identity(shape), |layout, op| {
            let step = Step::check(op, &layout.shape()).unwrap();
            layout.then(&step)
        })
    }

    pub fn slice(spans: &str) -> ViewOp {
        ViewOp::Slice(spans.split(',').map(|span| span.parse().unwrap()).collect())
    }

    pub fn take(axis: i64, indices: &[i64]) -> ViewOp {
        ViewOp::Take { axis, indices: indices.to_vec() }
    }

    /// A 4 x 6 matrix in blocks of 2 x 3.
    pub fn blocked_matrix() -> Layout {
        viewed(&[2, 2, 2, 3], &[ViewOp::Permute(vec![0, 2, 1, 3]), ViewOp::Reshape(vec![4, 6])])
    }

    #[test]
    fn the_example() {
        let matrix = blocked_matrix();
        assert_eq!(matrix.stages().len(), 1);
        assert_eq!(matrix.to_stored(vec![vec![3], vec![5]], 1), [[1], [1], [1], [2]]);
        let flat = matrix.window(&[0..4, 0..5]).then(&Step::Reshape(vec![20]));
        assert_eq!(flat.stages().len(), 2);
        assert_eq!(flat.to_stored(vec![vec![19]], 1), [[1], [1], [1], [1]]);
    }
}
