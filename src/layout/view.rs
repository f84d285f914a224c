//! The view operations: as users give them, and checked against a shape.

use std::{
    fmt,
    ops::{Range, RangeFrom, RangeFull, RangeTo},
    str::FromStr,
};

use super::{Group, Region, count, extents};
use crate::{Descriptor, Error, Result};

const MAX_RANK: usize = Descriptor::MAX_RANK;

/// A lazy change of shape or order, with NumPy's meaning. Axes may count from the end.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ViewOp {
    /// `reshape`; one extent may be -1.
    Reshape(Vec<i64>),
    /// `transpose`.
    Permute(Vec<i64>),
    /// Indexing by ranges; the last dimensions may be left out.
    Slice(Vec<Span>),
    /// `flip` along these axes.
    Flip(Vec<i64>),
    /// `broadcast_to`.
    Expand(Vec<i64>),
}

/// A range with Python's rules: a negative bound counts from the end, and bounds are clamped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Span {
    /// The first coordinate, or `None` for 0.
    pub start: Option<i64>,
    /// The coordinate after the last, or `None` for the extent.
    pub end: Option<i64>,
}

impl Span {
    fn within(self, extent: u64) -> Range<u64> {
        let clamp = |bound: i64| match u64::try_from(bound) {
            Ok(bound) => bound.min(extent),
            Err(_) => extent.saturating_add_signed(bound),
        };
        let start = self.start.map_or(0, clamp);
        start..self.end.map_or(extent, clamp).max(start)
    }
}

impl From<Range<i64>> for Span {
    fn from(range: Range<i64>) -> Self {
        Self { start: Some(range.start), end: Some(range.end) }
    }
}

/// A start and an end, for bounds such as `(1, -1)` that would look like an empty range.
impl From<(i64, i64)> for Span {
    fn from((start, end): (i64, i64)) -> Self {
        (start..end).into()
    }
}

impl From<RangeFrom<i64>> for Span {
    fn from(range: RangeFrom<i64>) -> Self {
        Self { start: Some(range.start), end: None }
    }
}

impl From<RangeTo<i64>> for Span {
    fn from(range: RangeTo<i64>) -> Self {
        Self { start: None, end: Some(range.end) }
    }
}

impl From<RangeFull> for Span {
    fn from(_: RangeFull) -> Self {
        Self::default()
    }
}

impl FromStr for Span {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let bound = |text: &str| match text.trim() {
            "" => Some(None),
            number => number.parse().ok().map(Some),
        };
        let bounds = text.split_once(':');
        bounds
            .and_then(|(start, end)| Some(Self { start: bound(start)?, end: bound(end)? }))
            .ok_or_else(|| {
                Error::request(format!(
                    "{text:?} is not a range such as 2:5, 2: or :, with no step"
                ))
            })
    }
}

/// A view operation that fits the shape that it is applied to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Reshape(Vec<u64>),
    Permute(Vec<usize>),
    Slice(Region),
    Flip(Vec<usize>),
    Expand(Vec<u64>),
}

impl Step {
    pub fn check(op: &ViewOp, shape: &[u64]) -> Result<Self> {
        let step = match op {
            ViewOp::Reshape(new) => reshaped(shape, new)
                .map(Self::Reshape)
                .map_err(|why| format!("cannot reshape {shape:?} to {new:?}: {why}")),
            ViewOp::Permute(order) => distinct_axes(order, shape.len())
                .and_then(|axes| match axes.len() == shape.len() {
                    true => Ok(Self::Permute(axes)),
                    false => Err(format!("it needs all {} axes", shape.len())),
                })
                .map_err(|why| format!("cannot permute {shape:?} by {order:?}: {why}")),
            ViewOp::Slice(spans) if spans.len() > shape.len() => {
                Err(format!("cannot slice {shape:?} by {} ranges: it has fewer axes", spans.len()))
            }
            ViewOp::Slice(spans) => {
                let span = |axis| spans.get(axis).copied().unwrap_or_default();
                Ok(Self::Slice((0..shape.len()).map(|i| Span::within(span(i), shape[i])).collect()))
            }
            ViewOp::Flip(axes) => distinct_axes(axes, shape.len())
                .map(Self::Flip)
                .map_err(|why| format!("cannot flip {shape:?} along {axes:?}: {why}")),
            ViewOp::Expand(new) => expanded(shape, new)
                .map(Self::Expand)
                .map_err(|why| format!("cannot expand {shape:?} to {new:?}: {why}")),
        };
        let step = step.map_err(Error::request)?;
        match step.shape_after(shape).len() {
            rank if rank > MAX_RANK => {
                Err(Error::request(format!("rank {rank} is above the limit of {MAX_RANK}")))
            }
            _ => Ok(step),
        }
    }

    pub fn shape_after(&self, shape: &[u64]) -> Vec<u64> {
        match self {
            Self::Reshape(new) | Self::Expand(new) => new.clone(),
            Self::Permute(order) => order.iter().map(|&axis| shape[axis]).collect(),
            Self::Slice(region) => extents(region),
            Self::Flip(_) => shape.to_vec(),
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Reshape(_) => write!(f, "reshape"),
            Self::Permute(order) => write!(f, "permute {order:?}"),
            Self::Slice(region) => write!(f, "slice {region:?}"),
            Self::Flip(axes) => write!(f, "flip {axes:?}"),
            Self::Expand(_) => write!(f, "expand"),
        }
    }
}

fn distinct_axes(axes: &[i64], rank: usize) -> Result<Vec<usize>, String> {
    let mut seen = Vec::new();
    for &axis in axes {
        let index = usize::try_from(if axis < 0 { axis + rank as i64 } else { axis }).ok();
        match index.filter(|&index| index < rank) {
            None => return Err(format!("there is no axis {axis}")),
            Some(index) if seen.contains(&index) => {
                return Err(format!("axis {index} is repeated"));
            }
            Some(index) => seen.push(index),
        }
    }
    Ok(seen)
}

fn reshaped(shape: &[u64], new: &[i64]) -> Result<Vec<u64>, String> {
    const TOO_LONG: &str = "it would merge axes into one of 2^63 elements or more";
    if new.iter().any(|&extent| extent < -1) || new.iter().filter(|&&e| e == -1).count() > 1 {
        return Err("only one extent can be negative, and only -1".into());
    }
    let mut extents: Vec<u64> = new.iter().map(|extent| extent.unsigned_abs()).collect();
    let (size, known) = (count(shape), count(&extents));
    if let Some(free) = new.iter().position(|&extent| extent == -1) {
        if known == 0 || !size.is_multiple_of(known) {
            return Err(format!("no extent for -1 gives its {size} elements"));
        }
        extents[free] = i64::try_from(size / known).map_err(|_| TOO_LONG)? as u64;
    } else if size != known {
        return Err(format!("it has {size} elements, not {known}"));
    }
    match size == 0 || Group::pair(shape, &extents).is_some() {
        true => Ok(extents),
        false => Err(TOO_LONG.into()),
    }
}

fn expanded(shape: &[u64], new: &[i64]) -> Result<Vec<u64>, String> {
    let extents: Result<Vec<u64>, _> = new.iter().map(|&extent| extent.try_into()).collect();
    let extents = extents.map_err(|_| "an extent is negative")?;
    let added = extents.len().checked_sub(shape.len()).ok_or("it cannot lose axes")?;
    match shape.iter().zip(&extents[added..]).find(|&(old, new)| old != new && *old != 1) {
        Some((old, new)) => Err(format!("only an extent of 1 can grow, not {old} to {new}")),
        None => Ok(extents),
    }
}

/// The five view operations as methods, for a type with `fn view(&self, &ViewOp) -> Result<Self>`.
macro_rules! view_methods {
    () => {
        /// The same elements in row-major order with a new shape. One extent may be -1.
        pub fn reshape(&self, shape: impl IntoIterator<Item = i64>) -> $crate::Result<Self> {
            self.view(&$crate::ViewOp::Reshape(shape.into_iter().collect()))
        }

        /// Reorders the axes: new axis `k` is old axis `order[k]`.
        pub fn permute(&self, order: impl IntoIterator<Item = i64>) -> $crate::Result<Self> {
            self.view(&$crate::ViewOp::Permute(order.into_iter().collect()))
        }

        /// Cuts the first axes to these ranges, with Python's rules for bounds.
        pub fn slice(
            &self,
            spans: impl IntoIterator<Item: Into<$crate::Span>>,
        ) -> $crate::Result<Self> {
            self.view(&$crate::ViewOp::Slice(spans.into_iter().map(Into::into).collect()))
        }

        /// Reverses these axes.
        pub fn flip(&self, axes: impl IntoIterator<Item = i64>) -> $crate::Result<Self> {
            self.view(&$crate::ViewOp::Flip(axes.into_iter().collect()))
        }

        /// Repeats axes of extent 1, and adds leading ones, as NumPy's `broadcast_to` does.
        pub fn expand(&self, shape: impl IntoIterator<Item = i64>) -> $crate::Result<Self> {
            self.view(&$crate::ViewOp::Expand(shape.into_iter().collect()))
        }
    };
}
pub(crate) use view_methods;
