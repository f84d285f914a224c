//! One axis of a stage: an offset and a mixed-radix list of digits.

use std::ops::Range;

/// A digit of an axis's coordinate. Each of its values is one `stride` along `dim` of the stage below.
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

    /// The distance from the digit's first value to its last.
    pub fn span(self) -> i64 {
        self.stride * (self.extent - 1) as i64
    }

    /// The one digit that equals `self` followed by `inner`, if there is one.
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

/// Coordinate `x` has the digits of `offset + x`, outermost first.
///
/// In normal form no digit is constant, no neighbours can be joined, and the outermost digit takes
/// all of its values. So a lone digit has no offset, and the digits' ranges are tight bounds.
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

    /// The number of values that the digits can spell. The excess over `extent` is cut off.
    pub fn uncut(&self) -> u128 {
        self.digits.iter().map(|digit| u128::from(digit.extent)).product()
    }

    pub fn is_uncut(&self) -> bool {
        self.uncut() == u128::from(self.extent)
    }

    /// Each digit with the coordinates that one of its values spans, innermost first.
    pub fn weighted(&self) -> impl Iterator<Item = (Digit, u64)> {
        self.digits.iter().rev().scan(1, |next: &mut u64, &digit| {
            let weight = *next;
            *next = weight.saturating_mul(digit.extent);
            Some((digit, weight))
        })
    }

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

    /// Keeps only every `n`th coordinate, for the largest `n` that divides `step` and is spelled by
    /// whole inner digits. Gives `n`.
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

    /// Counting down from the end complements every digit.
    pub fn flip(&mut self, base: &mut [i64]) {
        self.offset = (self.uncut() - u128::from(self.offset + self.extent)) as u64;
        for digit in &mut self.digits {
            digit.advance(digit.extent - 1, base);
            digit.stride = -digit.stride;
        }
    }

    /// The axis that runs over `self` and then `inner`, unless `inner` is cut.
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

    /// Takes off an inner axis of `extent`, if that falls between digits or divides one.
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
