//! One map from coordinates to the coordinates below them.

use std::ops::Range;

use num_integer::gcd;

use super::{Axis, Digit, Region};

/// Maps a coordinate to `base` plus every digit's value times its stride.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Stage {
    pub axes: Vec<Axis>,
    pub base: Vec<i64>,
}

impl Stage {
    pub fn identity(shape: &[u64]) -> Self {
        let axis = |(dim, &extent)| Axis::of(Digit { extent, dim, stride: 1 });
        Self { axes: shape.iter().enumerate().map(axis).collect(), base: vec![0; shape.len()] }
    }

    pub fn shape(&self) -> Vec<u64> {
        self.axes.iter().map(|axis| axis.extent).collect()
    }

    pub fn digits(&self) -> impl Iterator<Item = Digit> {
        self.axes.iter().flat_map(|axis| &axis.digits).copied()
    }

    /// Each digit, between its axis and the coordinates that one of its values spans there.
    pub fn placed_digits(&self) -> impl Iterator<Item = (usize, Digit, u64)> {
        let axes = self.axes.iter().enumerate();
        axes.flat_map(|(index, axis)| {
            axis.weighted().map(move |(digit, weight)| (index, digit, weight))
        })
    }

    /// The smallest box that holds every coordinate that the stage gives.
    pub fn bounds(&self) -> Region {
        let mut bounds: Vec<_> = self.base.iter().map(|&base| base..base + 1).collect();
        for digit in self.digits().filter(|digit| digit.stride != 0) {
            bounds[digit.dim].start += digit.span().min(0);
            bounds[digit.dim].end += digit.span().max(0);
        }
        bounds.into_iter().map(|range| range.start as u64..range.end as u64).collect()
    }

    pub fn slice(&mut self, region: &[Range<u64>]) {
        for (axis, range) in self.axes.iter_mut().zip(region) {
            axis.slice(range.clone(), &mut self.base);
        }
    }

    /// Gives coordinates from the corner of `region`.
    pub fn rebase(&mut self, region: &[Range<u64>]) {
        for (base, range) in self.base.iter_mut().zip(region) {
            *base -= range.start as i64;
        }
    }

    /// The stage with each group of neighbouring axes merged, unless an inner one is cut.
    pub fn merged(&self, groups: &[Group]) -> Option<Self> {
        let mut base = self.base.clone();
        let merge = |group: &Group| {
            let mut axes = self.axes[group.old.clone()].iter();
            let mut axis =
                axes.try_fold(Axis::of(Digit::broadcast(1)), |all, next| all.merge(next))?;
            axis.normalize(&mut base);
            Some(axis)
        };
        Some(Self { axes: groups.iter().map(merge).collect::<Option<_>>()?, base })
    }

    /// The stage with one merged axis for each group split to `shape`, unless that cuts a digit.
    pub fn split(&self, groups: &[Group], shape: &[u64]) -> Option<Self> {
        let (mut axes, mut base) = (Vec::new(), self.base.clone());
        for (group, mut merged) in groups.iter().zip(self.axes.clone()).rev() {
            for &extent in shape[group.new.clone()].iter().rev() {
                let mut axis = merged.split_off(extent)?;
                axis.normalize(&mut base);
                axes.push(axis);
            }
        }
        axes.reverse();
        Some(Self { axes, base })
    }

    /// Removes the inner digits of `below` that `self` always steps over, and so keeps constant.
    /// `below` is cut to the bounds of `self`.
    pub fn skip_constant_digits(&mut self, below: &mut Self) {
        for (dim, axis) in below.axes.iter_mut().enumerate() {
            let moves = |digit: &Digit| digit.stride != 0 && digit.dim == dim;
            let step = self.digits().filter(moves).fold(0, |step, digit| gcd(step, digit.stride));
            let skipped = axis.skip_inner_digits(step as u64, &mut below.base) as i64;
            self.base[dim] /= skipped;
            let digits = self.axes.iter_mut().flat_map(|axis| &mut axis.digits);
            digits.filter(|digit| moves(digit)).for_each(|digit| digit.stride /= skipped);
        }
    }

    /// The one stage that equals `self` followed by `below`, if there is one.
    /// `below` is cut to the bounds of `self`.
    pub fn fold(&self, below: &Self) -> Option<Self> {
        let mut base = below.base.clone();
        for (&start, axis) in self.base.iter().zip(&below.axes) {
            if let [digit] = axis.digits[..]
                && digit.stride != 0
            {
                base[digit.dim] += start * digit.stride;
            }
        }
        let mut axes = Vec::new();
        for axis in &self.axes {
            let mut folded = Axis { digits: Vec::new(), ..*axis };
            for (digit, weight) in axis.weighted().collect::<Vec<_>>().into_iter().rev() {
                if digit.stride == 0 {
                    folded.digits.push(digit);
                    continue;
                }
                let mut target = below.axes[digit.dim].clone();
                if let [Digit { dim, stride, .. }] = target.digits[..] {
                    folded.digits.push(Digit { dim, stride: stride * digit.stride, ..digit });
                    continue;
                }
                // Several digits can only stand in for one that runs over all of them.
                let cut_fits =
                    folded.digits.is_empty() && target.uncut() * u128::from(weight) < 1 << 63;
                if digit.extent != target.extent || !(target.is_uncut() || cut_fits) {
                    return None;
                }
                if digit.stride < 0 {
                    target.flip(&mut base);
                }
                folded.offset += target.offset * weight;
                folded.digits.extend(target.digits);
            }
            folded.normalize(&mut base);
            axes.push(folded);
        }
        Some(Self { axes, base })
    }
}

/// Neighbouring axes of two shapes whose extents have the same product.
pub(crate) struct Group {
    old: Range<usize>,
    new: Range<usize>,
}

impl Group {
    /// Pairs two shapes without zeros into the smallest groups. `None` if their sizes differ, or if
    /// a group has 2^63 elements or more.
    pub fn pair(old: &[u64], new: &[u64]) -> Option<Vec<Self>> {
        let mut groups = Vec::new();
        let (mut i, mut j) = (0, 0);
        while i < old.len() || j < new.len() {
            let (first_old, first_new) = (i, j);
            let (mut have, mut want) = (1_i64, 1_i64);
            while have != want || (i, j) == (first_old, first_new) {
                let grow_old = have < want || have == want && i < old.len();
                let (product, shape, next) =
                    if grow_old { (&mut have, old, &mut i) } else { (&mut want, new, &mut j) };
                *product = product.checked_mul(i64::try_from(*shape.get(*next)?).ok()?)?;
                *next += 1;
            }
            groups.push(Self { old: first_old..i, new: first_new..j });
        }
        Some(groups)
    }
}
