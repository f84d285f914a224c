//! Which stored coordinate a logical one is.
//!
//! The descriptor's keys and the user's view operations all compose into a [`Layout`].

mod axis;
mod columns;
mod grain;
mod nesting;
pub(crate) mod packing;
mod program;
mod region;
mod stage;
mod view;

use std::ops::Range;

pub(crate) use axis::{Axis, Digit};
pub(crate) use columns::{Columns, Preimages};
#[cfg(feature = "gpu")]
pub(crate) use program::{Edge, Program};
#[cfg(feature = "gpu")]
pub(crate) use region::split;
pub(crate) use region::{
    Cut, Region, bands, bytes, corner, count, extents, grid_shape, inverse, position, row_major,
    split_at, whole,
};
pub(crate) use stage::{Group, Stage};
pub use view::{Span, ViewOp};
pub(crate) use view::{Step, view_methods};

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
/// After any [`Step`], coordinate `x` maps where NumPy would have taken element `x` from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    /// From the storage up.
    stages: Vec<Stage>,
}

impl Layout {
    pub fn identity(shape: &[u64]) -> Self {
        Self { stages: vec![Stage::identity(shape)] }
    }

    /// A view into one buffer.
    pub fn strided(shape: &[u64], strides: &[i64], offset: i64) -> Self {
        let axis = |(&extent, &stride)| Axis::of(Digit { extent, dim: 0, stride });
        let axes = shape.iter().zip(strides).map(axis).collect();
        Self { stages: vec![Stage { axes, base: vec![offset] }] }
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

    pub fn then(mut self, step: &Step) -> Self {
        let shape = step.shape_after(&self.shape());
        if shape.contains(&0) {
            let axes = shape.iter().map(|&extent| Axis::of(Digit::broadcast(extent))).collect();
            return Self { stages: vec![Stage { axes, base: vec![0; self.stages[0].base.len()] }] };
        }
        let top = self.top_mut();
        match step {
            Step::Reshape(_) => self.reshape(&shape),
            Step::Permute(order) => top.axes = order.iter().map(|&i| top.axes[i].clone()).collect(),
            Step::Slice(region) => top.slice(region),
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

    /// Merges axes, then splits them. Either step that the digits do not allow goes on a new stage.
    fn reshape(&mut self, shape: &[u64]) {
        let groups = Group::pair(&self.shape(), shape).expect("steps are checked");
        self.rewrite(|stage| stage.merged(&groups));
        self.rewrite(|stage| stage.split(&groups, shape));
    }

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
            let bounds = above.bounds();
            above.rebase(&bounds);
            below.slice(&bounds);
            above.skip_constant_digits(below);
            if let Some(folded) = above.fold(below) {
                self.stages.splice(upper - 1..=upper, [folded]);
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

    /// Replaces the stored coordinates by `rank` sums of them: dimension `d` adds `strides[d].1`
    /// times its coordinate to sum `strides[d].0`.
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

    /// The same elements as a matrix of `rows`, which are 1 or all but the last axis.
    pub fn flattened(&self, rows: u64) -> Self {
        let shape = vec![rows, count(self.shape()) as u64 / rows];
        self.clone().coalesced(rows > 1).then(&Step::Reshape(shape))
    }

    /// The simplest layout that lists the same elements in the same row-major order. Its uncut axes
    /// have one digit each. With `keep_rows`, the last axis stays as it is.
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

    /// A layout to one number as one to a key and an offset, with the same sign in 32 bits.
    /// An element of several `words` becomes an innermost axis.
    #[cfg(feature = "gpu")]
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
