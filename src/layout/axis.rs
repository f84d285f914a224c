//! One axis of a stage: an offset, and the digits that a coordinate is split into.
//!
//! An axis of 12 coordinates in blocks of 4 has two digits: an outer one of extent 3, which counts
//! blocks, and an inner one of extent 4. Slice it to `5..11`, and it shows this part:
//!
//! ```text
//! outer digit    0 0 0 0 1 1 1 1 2 2 2 2
//! inner digit    0 1 2 3 0 1 2 3 0 1 2 3
//! coordinate               0 1 2 3 4 5
//! ```
//!
//! Block 0 is never reached, so it moves into the stage's base, and the outer digit shrinks to an
//! extent of 2. The axis now has an offset of 1 and an extent of 6. Its digits could spell 8 values,
//! so it is *cut*: one value is hidden at each end.

use std::ops::Range;

/// One digit of a coordinate. Its value, from 0 to `extent - 1`, is multiplied by `stride` and added
/// to dimension `dim` of the stage's result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Digit {
    pub extent: u64,
    pub dim: usize,
    /// Negative if flipped, zero if broadcast.
    pub stride: i64,
}

impl Digit {
    pub fn broadcast(extent: u64) -> Self {
        Self { extent, dim: 0, stride: 0 }
    }

    pub fn moves_along(self, dim: usize) -> bool {
        self.stride != 0 && self.dim == dim
    }

    /// The distance from the digit's first value to its last.
    pub fn span(self) -> i64 {
        self.stride * (self.extent - 1) as i64
    }

    /// The one digit that equals `self` followed by `inner`. There is one if a step of `self` goes
    /// on exactly where `inner` ends, as rows do in a row-major array.
    pub fn join(self, inner: Self) -> Option<Self> {
        let same_line = self.dim == inner.dim || self.stride == 0;
        let follows =
            i128::from(self.stride) == i128::from(inner.stride) * i128::from(inner.extent);
        let extent = self.extent.checked_mul(inner.extent)?;
        (same_line && follows).then_some(Self { extent, ..inner })
    }

    fn advance(self, steps: u64, base: &mut [i64]) {
        if self.stride != 0 {
            base[self.dim] += self.stride * steps as i64;
        }
    }
}

/// Coordinate `x` is written as the digits of `offset + x`, outermost first.
///
/// Every operation leaves an axis in *normal form*:
///
/// 1. No digit has an extent of 1.
/// 2. No two neighbouring digits can be joined.
/// 3. The outermost digit takes each of its values for some coordinate.
///
/// By 3, an axis of one digit has no offset, and so is a plain stride. Also by 3, the digits' ranges
/// are the axis's bounds: the outermost one changes, so each inner one passes through both its ends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Axis {
    pub extent: u64,
    pub offset: u64,
    pub digits: Vec<Digit>,
}

impl Axis {
    pub fn of(digit: Digit) -> Self {
        let digits = if digit.extent > 1 { vec![digit] } else { vec![] };
        Self { extent: digit.extent, offset: 0, digits }
    }

    /// The number of values that the digits can spell. If that is more than `extent`, the axis is cut.
    pub fn uncut(&self) -> u128 {
        self.digits.iter().map(|digit| u128::from(digit.extent)).product()
    }

    pub fn is_uncut(&self) -> bool {
        self.uncut() == u128::from(self.extent)
    }

    /// Each digit with its weight, innermost first. The weights of a decimal number would be 1, 10
    /// and 100.
    pub fn weighted(&self) -> impl Iterator<Item = (Digit, u64)> {
        self.digits.iter().rev().scan(1, |next: &mut u64, &digit| {
            let weight = *next;
            *next = weight.saturating_mul(digit.extent);
            Some((digit, weight))
        })
    }

    /// What coordinate `x` adds to the stage's result, in all dimensions together.
    pub fn distance(&self, x: u64) -> i64 {
        let value = |digit: Digit, weight| ((self.offset + x) / weight % digit.extent) as i64;
        self.weighted().map(|(digit, weight)| value(digit, weight) * digit.stride).sum()
    }

    /// Restores the normal form. What has become constant is added to the stage's `base`.
    pub fn normalize(&mut self, base: &mut [i64]) {
        self.digits.retain(|digit| digit.extent > 1);
        self.digits.dedup_by(|inner, outer| outer.join(*inner).map(|both| *outer = both).is_some());
        while let Some((top, weight)) = self.weighted().last() {
            top.advance(self.offset / weight, base);
            self.offset %= weight;
            self.digits[0].extent = (self.offset + self.extent).div_ceil(weight);
            if self.digits[0].extent > 1 {
                break;
            }
            self.digits.remove(0);
        }
    }

    pub fn slice(&mut self, range: Range<u64>, base: &mut [i64]) {
        self.offset += range.start;
        self.extent = range.end - range.start;
        self.normalize(base);
    }

    /// Drops the inner digits that a stride of `step` never changes, and gives the product `n` of
    /// their extents. The axis then has only every `n`th of its coordinates.
    pub fn skip_inner_digits(&mut self, step: u64, base: &mut [i64]) -> u64 {
        let mut skipped = 1;
        while let [_, .., inner] = self.digits[..]
            && (step / skipped).is_multiple_of(inner.extent)
        {
            inner.advance(self.offset % inner.extent, base);
            (self.offset, self.extent) =
                (self.offset / inner.extent, self.extent.div_ceil(inner.extent));
            skipped *= inner.extent;
            self.digits.pop();
        }
        self.normalize(base);
        skipped
    }

    /// Reverses the axis. Counting down from 99 is counting up with each digit `d` read as `9 - d`,
    /// so each digit starts at its last value and steps backward. The two hidden ends swap.
    pub fn flip(&mut self, base: &mut [i64]) {
        self.offset = (self.uncut() - u128::from(self.offset + self.extent)) as u64;
        for digit in &mut self.digits {
            digit.advance(digit.extent - 1, base);
            digit.stride = -digit.stride;
        }
    }

    /// The one axis that lists `inner` for each coordinate of `self`. There is none if `inner` is
    /// cut, because its hidden values would lie in the middle of the new axis.
    pub fn merge(&self, inner: &Self) -> Option<Self> {
        if self.extent == 1 {
            return Some(inner.clone());
        }
        (inner.is_uncut() && self.uncut() * inner.uncut() < 1 << 63).then(|| Self {
            extent: self.extent * inner.extent,
            offset: self.offset * inner.extent,
            digits: [&self.digits[..], &inner.digits].concat(),
        })
    }

    /// Takes off an inner axis of `extent`, and leaves the outer one. That works if the split falls
    /// between two digits or divides one evenly. If it fails, `self` is of no more use.
    pub fn split_off(&mut self, extent: u64) -> Option<Self> {
        if extent == self.extent {
            return Some(std::mem::replace(self, Self::of(Digit::broadcast(1))));
        }
        let (mut digits, mut missing) = (Vec::new(), extent);
        while missing > 1 {
            let digit = self.digits.pop()?;
            let taken = digit.extent.min(missing);
            if !digit.extent.is_multiple_of(taken) || !missing.is_multiple_of(taken) {
                return None;
            }
            if taken < digit.extent {
                let stride = digit.stride * taken as i64;
                self.digits.push(Digit { extent: digit.extent / taken, stride, ..digit });
            }
            digits.insert(0, Digit { extent: taken, ..digit });
            missing /= taken;
        }
        let aligned = self.offset.is_multiple_of(extent);
        self.offset /= extent;
        self.extent /= extent;
        aligned.then_some(Self { extent, offset: 0, digits })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_example() {
        let digit = |extent, dim| Digit { extent, dim, stride: 1 };
        let mut axis = Axis { extent: 12, offset: 0, digits: vec![digit(3, 0), digit(4, 1)] };
        let mut base = [0, 0];
        axis.slice(5..11, &mut base);
        assert_eq!(axis, Axis { extent: 6, offset: 1, digits: vec![digit(2, 0), digit(4, 1)] });
        assert_eq!((base, axis.uncut()), ([1, 0], 8));
    }
}
