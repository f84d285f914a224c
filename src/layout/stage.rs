//! One map from coordinates to the coordinates below them, and how two such maps become one.
//!
//! Flatten a 3 x 4 matrix, and one axis has two digits: 3 rows and 4 columns. Every fourth element
//! from 1 on is then a second stage, `x -> 1 + 4 * x`, above that one. The two become one in steps:
//!
//! 1. The upper stage reaches `1..10`, so the lower axis is sliced to that.
//! 2. A stride of 4 never changes the lower digit of extent 4. It stays at column 1 and is dropped,
//!    and the stride becomes 1.
//! 3. The lower axis now has one digit, so the upper digit can take over its dimension and stride.
//!
//! What is left is the single stage `x -> (x, 1)`: a column of the matrix.

use std::ops::Range;

use num_integer::gcd;

use super::{Axis, Digit, IndexList, Region};

/// Maps a coordinate to `base` plus every digit's value times its stride. A dimension that has a list
/// then takes that sum as a place in the list, and gives the index there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Stage {
    pub axes: Vec<Axis>,
    pub base: Vec<i64>,
    /// The dimensions of the result that go through a list, each with its list.
    pub lists: Vec<(usize, IndexList)>,
}

impl Stage {
    pub fn new(axes: Vec<Axis>, base: Vec<i64>) -> Self {
        Self { axes, base, lists: Vec::new() }
    }

    pub fn identity(shape: &[u64]) -> Self {
        let axis = |(dim, &extent)| Axis::of(Digit { extent, dim, stride: 1 });
        Self::new(shape.iter().enumerate().map(axis).collect(), vec![0; shape.len()])
    }

    pub fn list(&self, dim: usize) -> Option<&IndexList> {
        self.lists.iter().find(|(listed, _)| *listed == dim).map(|(_, list)| list)
    }

    /// The axes that have a digit along `dim`.
    pub fn axes_along(&self, dim: usize) -> impl Iterator<Item = usize> {
        let moves = move |axis: &Axis| axis.digits.iter().any(|digit| digit.moves_along(dim));
        (0..self.axes.len()).filter(move |&axis| moves(&self.axes[axis]))
    }

    pub fn shape(&self) -> Vec<u64> {
        self.axes.iter().map(|axis| axis.extent).collect()
    }

    pub fn digits(&self) -> impl Iterator<Item = Digit> {
        self.axes.iter().flat_map(|axis| &axis.digits).copied()
    }

    /// Each digit as a triple: its axis, the digit, and its weight in that axis.
    pub fn placed_digits(&self) -> impl Iterator<Item = (usize, Digit, u64)> {
        let axes = self.axes.iter().enumerate();
        axes.flat_map(|(index, axis)| {
            axis.weighted().map(move |(digit, weight)| (index, digit, weight))
        })
    }

    /// The smallest box that holds every sum of the digits. For a dimension with a list, those are
    /// places in the list.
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

    /// Gives the smallest box around the stage's results, and from now on counts them from its
    /// corner. Each list keeps only the places that are reached, and gives way to a stride if their
    /// indices are evenly spaced.
    pub fn trim(&mut self) -> Region {
        let mut bounds = self.bounds();
        self.rebase(&bounds);
        for (dim, list) in std::mem::take(&mut self.lists) {
            let step = self.common_stride(dim).max(1);
            self.rescale(dim, |distance| distance / step);
            let list = list.part(bounds[dim].clone(), step as u64);
            bounds[dim] = list.bounds();
            match list.difference() {
                Some(difference) => {
                    self.rescale(dim, |distance| distance * difference);
                    self.base[dim] += (list.indices()[0] - bounds[dim].start) as i64;
                    self.axes.iter_mut().for_each(|axis| axis.normalize(&mut self.base));
                }
                None => self.lists.push((dim, list.rebased())),
            }
        }
        bounds
    }

    /// The greatest common divisor of the strides along `dim`, or 0 if there are none.
    fn common_stride(&self, dim: usize) -> i64 {
        let digits = self.digits().filter(|digit| digit.moves_along(dim));
        digits.fold(0, |common, digit| gcd(common, digit.stride))
    }

    /// Applies `scale` to the base and to the strides along `dim`.
    fn rescale(&mut self, dim: usize, scale: impl Fn(i64) -> i64) {
        self.base[dim] = scale(self.base[dim]);
        let digits = self.axes.iter_mut().flat_map(|axis| &mut axis.digits);
        for digit in digits.filter(|digit| digit.moves_along(dim)) {
            *digit = match scale(digit.stride) {
                0 => Digit::broadcast(digit.extent),
                stride => Digit { stride, ..*digit },
            };
        }
    }

    /// Hands lists to the stage `below` where it can take them, so that the two may fold. A list
    /// into a broadcast changes nothing, and is dropped. The lowest stage takes no lists.
    pub fn pass_lists_down(&mut self, below: &mut Self, is_lowest: bool) {
        self.lists.retain(|(index, list)| {
            let axis = &below.axes[*index];
            let Some(dim) = axis.digits.iter().find(|digit| digit.stride != 0).map(|d| d.dim)
            else {
                below.axes[*index] = Axis::of(Digit::broadcast(list.len()));
                return false;
            };
            let one_to_one = below.axes_along(dim).all(|other| other == *index)
                && axis.digits.iter().all(|digit| digit.stride == 0 || digit.dim == dim);
            if is_lowest || !one_to_one {
                return true;
            }
            let (base, old) = (below.base[dim], below.list(dim));
            let places = list.indices().iter().map(|&x| (base + axis.distance(x)) as u64);
            let indices = places.map(|k| old.map_or(k, |old| old.indices()[k as usize])).collect();
            below.lists.retain(|(listed, _)| *listed != dim);
            below.lists.push((dim, IndexList::new(indices)));
            below.axes[*index] = Axis::of(Digit { extent: list.len(), dim, stride: 1 });
            below.base[dim] = 0;
            false
        });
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
        let axes = groups.iter().map(merge).collect::<Option<_>>()?;
        Some(Self { axes, base, lists: self.lists.clone() })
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
        Some(Self { axes, base, lists: self.lists.clone() })
    }

    /// Removes the inner digits of `below` that `self` always steps over, and so keeps constant.
    /// `below` is cut to the bounds of `self`.
    pub fn skip_constant_digits(&mut self, below: &mut Self) {
        for (dim, axis) in below.axes.iter_mut().enumerate() {
            if self.list(dim).is_none() {
                let step = self.common_stride(dim) as u64;
                let skipped = axis.skip_inner_digits(step, &mut below.base) as i64;
                self.rescale(dim, |distance| distance / skipped);
            }
        }
    }

    /// The one stage that equals `self` followed by `below`, if there is one.
    /// `below` is cut to the bounds of `self`.
    pub fn fold(&self, below: &Self) -> Option<Self> {
        if !self.lists.is_empty() {
            return None;
        }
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
                // The axis below has several digits. They can replace this digit only if it runs
                // over that whole axis. A cut can only be kept at the outside of the new axis.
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
        Some(Self { axes, base, lists: below.lists.clone() })
    }
}

/// Neighbouring axes of two shapes whose extents have the same product.
pub(crate) struct Group {
    old: Range<usize>,
    new: Range<usize>,
}

impl Group {
    /// Pairs two shapes without zeros into the smallest groups: `[2, 3, 8]` and `[6, 4, 2]` have the
    /// groups `[2, 3]` to `[6]` and `[8]` to `[4, 2]`. Working by groups, a reshape never numbers
    /// all elements, of which a sparse tensor may have more than 2^64.
    ///
    /// `None` if the sizes differ, or if a group has 2^63 elements or more.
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        ViewOp,
        layout::tests::{slice, take, viewed},
    };

    #[test]
    fn the_example() {
        let layout = viewed(&[3, 4], &[ViewOp::Reshape(vec![12]), slice("1::4")]);
        let rows = Axis::of(Digit { extent: 3, dim: 0, stride: 1 });
        assert_eq!(layout.stages(), [Stage::new(vec![rows], vec![0, 1])]);
    }

    #[test]
    fn a_list_with_even_spacing_is_a_stride() {
        assert_eq!(viewed(&[9], &[take(0, &[7, 4, 1])]), viewed(&[9], &[slice("7::-3")]));
    }

    #[test]
    fn lists_of_lists_share_one_stage() {
        let shuffles = [take(0, &[2, 0, 3, 1]), take(1, &[1, 0, 2]), take(0, &[1, 3, 0, 2])];
        assert_eq!(viewed(&[4, 3], &shuffles), viewed(&[4, 3], &shuffles[1..2]));
        assert_eq!(viewed(&[4, 3], &shuffles[..2]).stages().len(), 2);
    }
}
