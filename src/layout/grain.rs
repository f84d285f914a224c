//! The *grain* of a layout: the blocks of a view within which all elements map to one coordinate.
//!
//! Scales are exported on this grid. Say that 32 elements have one scale for each 16. Their grain is
//! 16. Slice off the first 4, and the scale changes at element 12 of the view. A grid starts at
//! element 0 and has blocks of one size, so its blocks must divide both 12 and 16: the grain is 4.
//!
//! Within this file a grain of 0 means that nothing changes along an axis. That suits `gcd`, since
//! `gcd(0, n)` is `n`.

use num_integer::gcd;

use super::{Axis, Digit, Layout, Stage};

impl Layout {
    /// A block extent for each axis such that all elements of a block map to one stored coordinate.
    /// It comes from rules, not from a search, so a coarser one may exist.
    pub fn grain(&self) -> Vec<u64> {
        let mut grain = vec![1; self.stages[0].base.len()];
        for stage in &self.stages {
            for (dim, list) in &stage.lists {
                grain[*dim] = list.grain(grain[*dim]);
            }
            grain = stage.axes.iter().map(|axis| axis_grain(stage, axis, &grain)).collect();
        }
        grain
            .iter()
            .zip(self.shape())
            .map(|(&grain, extent)| finite(grain, extent.max(1)))
            .collect()
    }

    /// The layout of the first element of each block.
    pub fn sampled(&self, block: &[u64]) -> Self {
        let first = |(dim, (extent, &block)): (usize, (u64, &u64))| {
            Axis::of(Digit { extent: extent.div_ceil(block), dim, stride: block as i64 })
        };
        let axes = self.shape().into_iter().zip(block).enumerate().map(first).collect();
        Self { stages: vec![Stage::new(axes, vec![0; block.len()])] }.over(self)
    }

    /// The number of blocks of its grain.
    #[cfg(feature = "cubecl")]
    pub fn grid_size(&self) -> u128 {
        super::count(
            self.shape().iter().zip(self.grain()).map(|(extent, block)| extent.div_ceil(block)),
        )
    }
}

/// The grain as a block's extent, which is at most the whole axis.
fn finite(grain: u64, extent: u64) -> u64 {
    if grain == 0 { extent } else { grain.min(extent) }
}

/// The grain of one axis, given the grain of each dimension `below`. The innermost digit that
/// crosses blocks decides. Blocks also end where that digit wraps, and are shifted by the offset.
fn axis_grain(stage: &Stage, axis: &Axis, below: &[u64]) -> u64 {
    for (place, (digit, weight)) in axis.weighted().enumerate() {
        let values = digit_grain(stage, digit, below);
        if values != 0 {
            let wraps = if place + 1 < axis.digits.len() { digit.extent } else { 0 };
            let grain = gcd(gcd(values, wraps).saturating_mul(weight), axis.offset);
            return if grain >= axis.extent { 0 } else { grain };
        }
    }
    0
}

/// How many neighbouring values of `digit` stay in one block below, whatever the other digits are.
fn digit_grain(stage: &Stage, digit: Digit, below: &[u64]) -> u64 {
    if digit.stride == 0 || below[digit.dim] == 0 {
        return 0;
    }
    let step = digit.stride.unsigned_abs();
    // Other digits move along the same dimension. Coarser ones shift this digit's range against the
    // blocks, so block edges can fall at any multiple of `period`. Finer ones add up to
    // `finer_span`. All of it is counted from `least`, the lowest coordinate that is reached.
    let (mut period, mut least, mut finer_span) = (below[digit.dim], stage.base[digit.dim], 0);
    for other in stage.digits().filter(|other| other.stride != 0 && other.dim == digit.dim) {
        least += other.span().min(0);
        match other.stride.unsigned_abs() {
            stride if stride > step => period = gcd(period, stride),
            stride if stride < step => finer_span += other.span().unsigned_abs(),
            _ => {}
        }
    }
    let least = least as u64;
    // The digit never reaches an edge.
    if least % period + finer_span + digit.span().unsigned_abs() < period {
        return 0;
    }
    // The edges do not fall between two of its values, or not always between the same two.
    if !period.is_multiple_of(step) || least % step + finer_span >= step {
        return 1;
    }
    let first_boundary = least / step + if digit.stride < 0 { digit.extent } else { 0 };
    gcd(period / step, first_boundary)
}

#[cfg(test)]
mod tests {
    use crate::layout::{IndexList, Layout, Step};

    #[test]
    fn the_example() {
        let scales = Layout::blocks(&[32], &[16]);
        assert_eq!(scales.grain(), [16]);
        assert_eq!(scales.window(std::slice::from_ref(&(4..32))).grain(), [4]);
    }

    #[test]
    fn a_list_keeps_the_grain_at_which_it_changes_block() {
        let list = IndexList::new(vec![20, 31, 17, 3, 0, 9, 5, 5, 5]);
        assert_eq!(Layout::blocks(&[32], &[16]).then(&Step::Take(0, list)).grain(), [3]);
    }
}
