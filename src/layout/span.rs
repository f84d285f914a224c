//! The arguments of view operations: integers of any type, and Python's slices.

use std::{
    ops::{Range, RangeFrom, RangeFull, RangeTo},
    str::FromStr,
};

use crate::{Error, Result};

/// An extent, an axis, an index or a bound: any primitive integer, or a reference to one.
///
/// Rust takes a literal that nothing else gives a type for an `i32`, so write a larger one with a
/// suffix, as in `1_u64 << 40`.
pub trait Integer: Copy {
    /// The nearest `i64`. No extent is larger, so a bound beyond it is clamped all the same.
    fn to_i64(self) -> i64;

    /// The number as an extent, unless it is negative.
    fn to_extent(self) -> Option<u64>;
}

macro_rules! integers {
    ($($type:ty)*) => {$(
        impl Integer for $type {
            fn to_i64(self) -> i64 {
                i64::try_from(i128::try_from(self).unwrap_or(i128::MAX)).unwrap_or(i64::MAX)
            }

            fn to_extent(self) -> Option<u64> {
                u64::try_from(i128::try_from(self).ok()?).ok()
            }
        }
    )*};
}
integers!(i8 i16 i32 i64 isize u8 u16 u32 u64 usize);

impl<T: Integer> Integer for &T {
    fn to_i64(self) -> i64 {
        T::to_i64(*self)
    }

    fn to_extent(self) -> Option<u64> {
        T::to_extent(*self)
    }
}

/// The extents of a shape that a caller gives.
pub(crate) fn to_shape(shape: impl IntoIterator<Item: Integer>) -> Result<Vec<u64>> {
    let negative = |extent: i64| Error::request(format!("an extent cannot be {extent}"));
    shape
        .into_iter()
        .map(|extent| extent.to_extent().ok_or_else(|| negative(extent.to_i64())))
        .collect()
}

/// A slice with Python's rules: a negative bound counts from the end, bounds are clamped, and a
/// negative step goes backward from `start`.
///
/// ```
/// use binsparse::{Span, Tensor};
///
/// let digits = Tensor::from_ndarray(ndarray::Array1::from_iter(0..10))?;
/// let odd = digits.slice([Span::from(1..).with_step(2)])?;
/// assert_eq!(odd.to_ndarray::<i32>()?.as_slice(), Some(&[1, 3, 5, 7, 9][..]));
/// let falling = digits.slice(["8:1:-3".parse::<Span>()?])?;
/// assert_eq!(falling.to_ndarray::<i32>()?.as_slice(), Some(&[8, 5, 2][..]));
/// # Ok::<(), binsparse::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Span {
    /// The first coordinate. `None` starts at the edge of the axis.
    pub start: Option<i64>,
    /// The coordinate at which to stop, which is left out. `None` goes on to the other edge.
    pub end: Option<i64>,
    /// The distance from one coordinate to the next, which is not 0. `None` is 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub step: Option<i64>,
}

/// The coordinates that a [`Span`] names on one axis.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Progression {
    /// From the lowest coordinate to just past the highest.
    pub range: Range<u64>,
    /// Negative if the highest comes first. It is 1 if there are fewer than two coordinates.
    pub step: i64,
}

impl Progression {
    pub fn len(&self) -> u64 {
        (self.range.end - self.range.start).div_ceil(self.step.unsigned_abs())
    }
}

impl Span {
    /// The same bounds with a step. As in Python, `(8, 1)` with a step of -3 is 8, 5 and 2.
    pub fn with_step(self, step: impl Integer) -> Self {
        Self { step: Some(step.to_i64()), ..self }
    }

    /// The coordinates on an axis of `extent`, or `None` if the step is 0.
    pub(super) fn within(self, extent: u64) -> Option<Progression> {
        let (extent, step) = (i128::from(extent), i128::from(self.step.unwrap_or(1)));
        // The edges between which the slice can move. Going backward, it stops before 0.
        let (first, stop) = if step > 0 { (0, extent) } else { (extent - 1, -1) };
        let clamp = |bound: i64| {
            let from_start = i128::from(bound) + if bound < 0 { extent } else { 0 };
            from_start.clamp(first.min(stop), first.max(stop))
        };
        let start = self.start.map_or(first, clamp);
        let distance = (self.end.map_or(stop, clamp) - start) * step.signum();
        let len = (distance + step.abs() - 1).checked_div(step.abs())?;
        if len <= 0 {
            return Some(Progression { range: start.max(0) as u64..start.max(0) as u64, step: 1 });
        }
        let last = start + (len - 1) * step;
        let range = start.min(last) as u64..start.max(last) as u64 + 1;
        Some(Progression { range, step: if len > 1 { step as i64 } else { 1 } })
    }
}

impl<T: Integer> From<Range<T>> for Span {
    fn from(range: Range<T>) -> Self {
        (range.start, range.end).into()
    }
}

/// A start and an end, for bounds such as `(1, -1)` that would look like an empty range.
impl<T: Integer> From<(T, T)> for Span {
    fn from((start, end): (T, T)) -> Self {
        Self { start: Some(start.to_i64()), end: Some(end.to_i64()), step: None }
    }
}

impl<T: Integer> From<RangeFrom<T>> for Span {
    fn from(range: RangeFrom<T>) -> Self {
        Self { start: Some(range.start.to_i64()), ..Self::default() }
    }
}

impl<T: Integer> From<RangeTo<T>> for Span {
    fn from(range: RangeTo<T>) -> Self {
        Self { end: Some(range.end.to_i64()), ..Self::default() }
    }
}

impl From<RangeFull> for Span {
    fn from(_: RangeFull) -> Self {
        Self::default()
    }
}

/// Python's form: `START:END` or `START:END:STEP`, where any number may be left out.
impl FromStr for Span {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let number = |text: &str| match text.trim() {
            "" => Some(None),
            number => number.parse().ok().map(Some),
        };
        match text.split(':').map(number).collect::<Option<Vec<_>>>().as_deref() {
            Some(&[start, end]) => Ok(Self { start, end, step: None }),
            Some(&[start, end, step]) => Ok(Self { start, end, step }),
            Some(&[Some(index @ 0..)]) => Err(Error::request(format!(
                "{text:?} is not a range; for that one index, say {index}:{}",
                index.unsigned_abs() + 1
            ))),
            _ => Err(Error::request(format!("{text:?} is not a range such as 2:5, 2:, : or ::-2"))),
        }
    }
}
