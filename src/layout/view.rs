//! The view operations: as users give them, and checked against a shape.

use std::fmt;

use super::{Group, IndexList, Region, Span, count, extents, span::Progression};
use crate::{Descriptor, Detail, Error, Result};

const MAX_RANK: usize = Descriptor::MAX_RANK;

/// A lazy change of shape or order, with NumPy's meaning. Axes may count from the end.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ViewOp {
    /// `reshape`; one extent may be -1.
    Reshape(Vec<i64>),
    /// `transpose`.
    Permute(Vec<i64>),
    /// Indexing by slices; the last dimensions may be left out.
    Slice(Vec<Span>),
    /// `flip` along these axes.
    Flip(Vec<i64>),
    /// `broadcast_to`.
    Expand(Vec<i64>),
    /// `take`.
    Take {
        /// The axis that is indexed.
        axis: i64,
        /// Its coordinates, in any order and with any repeats. Negative ones count from the end.
        indices: Vec<i64>,
    },
}

/// A view operation that fits the shape that it is applied to, so applying it cannot fail.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Reshape(Vec<u64>),
    Permute(Vec<usize>),
    Slice(Region),
    /// A slice that skips coordinates or goes backward, along one axis at least.
    Sample(Vec<Progression>),
    Flip(Vec<usize>),
    Expand(Vec<u64>),
    Take(usize, IndexList),
}

/// Why an operation does not fit, with a detail if there is a better one than the shape.
struct Misfit(String, Option<Detail>);

impl<T: Into<String>> From<T> for Misfit {
    fn from(why: T) -> Self {
        Self(why.into(), None)
    }
}

impl Step {
    pub fn check(op: &ViewOp, shape: &[u64]) -> Result<Self> {
        let step = match op {
            ViewOp::Reshape(new) => reshaped(shape, new).map(Self::Reshape),
            ViewOp::Permute(order) => permutation(order, shape.len()).map(Self::Permute),
            ViewOp::Slice(spans) => sliced(shape, spans),
            ViewOp::Flip(axes) => distinct_axes(axes, shape.len()).map(Self::Flip),
            ViewOp::Expand(new) => expanded(shape, new).map(Self::Expand),
            ViewOp::Take { axis, indices } => taken(shape, *axis, indices),
        };
        let step = step.map_err(|Misfit(why, detail)| {
            let what = match op {
                ViewOp::Reshape(new) => format!("reshape {shape:?} to {new:?}"),
                ViewOp::Permute(order) => format!("permute {shape:?} by {order:?}"),
                ViewOp::Slice(spans) if spans.len() == 1 => format!("slice {shape:?}"),
                ViewOp::Slice(spans) => format!("slice {shape:?} by {} ranges", spans.len()),
                ViewOp::Flip(axes) => format!("flip {shape:?} along {axes:?}"),
                ViewOp::Expand(new) => format!("expand {shape:?} to {new:?}"),
                ViewOp::Take { axis, .. } => format!("take from {shape:?} along axis {axis}"),
            };
            Error::request(format!("cannot {what}: {why}"))
                .with(detail.unwrap_or_else(|| Detail::Shape { shape: shape.to_vec() }))
        })?;
        match step.shape_after(shape).len() {
            rank if rank > MAX_RANK => {
                Err(Error::request(format!("rank {rank} is above the limit of {MAX_RANK}"))
                    .with(Detail::Limit { found: rank as u128, limit: MAX_RANK as u128 }))
            }
            _ => Ok(step),
        }
    }

    pub fn shape_after(&self, shape: &[u64]) -> Vec<u64> {
        match self {
            Self::Reshape(new) | Self::Expand(new) => new.clone(),
            Self::Permute(order) => order.iter().map(|&axis| shape[axis]).collect(),
            Self::Slice(region) => extents(region),
            Self::Sample(axes) => axes.iter().map(Progression::len).collect(),
            Self::Flip(_) => shape.to_vec(),
            Self::Take(axis, list) => [&shape[..*axis], &[list.len()], &shape[axis + 1..]].concat(),
        }
    }

    /// Whether the operation can leave elements out.
    pub fn selects(&self) -> bool {
        matches!(self, Self::Slice(_) | Self::Sample(_) | Self::Take(..))
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Reshape(_) => write!(f, "reshape"),
            Self::Permute(order) => write!(f, "permute {order:?}"),
            Self::Slice(region) => write!(f, "slice {region:?}"),
            Self::Sample(axes) => {
                let text = |Progression { range, step }: &Progression| match step {
                    1 => format!("{range:?}"),
                    _ => format!("{range:?} by {step}"),
                };
                write!(f, "slice [{}]", axes.iter().map(text).collect::<Vec<_>>().join(", "))
            }
            Self::Flip(axes) => write!(f, "flip {axes:?}"),
            Self::Expand(_) => write!(f, "expand"),
            Self::Take(axis, list) => write!(f, "take {} along axis {axis}", list.len()),
        }
    }
}

/// The place that `index` means among `len`, where -1 is the last.
fn from_start(index: i64, len: u64) -> Option<u64> {
    let place = if index < 0 { len.checked_add_signed(index)? } else { index as u64 };
    (place < len).then_some(place)
}

fn existing_axis(axis: i64, rank: usize) -> Result<usize, Misfit> {
    let missing = || Misfit(format!("there is no axis {axis}"), Some(Detail::Axis { axis, rank }));
    Ok(from_start(axis, rank as u64).ok_or_else(missing)? as usize)
}

fn distinct_axes(axes: &[i64], rank: usize) -> Result<Vec<usize>, Misfit> {
    let mut seen = Vec::new();
    for &axis in axes {
        let axis = existing_axis(axis, rank)?;
        if seen.contains(&axis) {
            return Err(format!("axis {axis} is repeated").into());
        }
        seen.push(axis);
    }
    Ok(seen)
}

fn permutation(order: &[i64], rank: usize) -> Result<Vec<usize>, Misfit> {
    let axes = distinct_axes(order, rank)?;
    if axes.len() == rank { Ok(axes) } else { Err(format!("it needs all {rank} axes").into()) }
}

fn sliced(shape: &[u64], spans: &[Span]) -> Result<Step, Misfit> {
    if spans.len() > shape.len() {
        return Err("it has fewer axes".into());
    }
    let within = |(axis, &extent): (usize, &u64)| {
        let span = spans.get(axis).copied().unwrap_or_default();
        span.within(extent).ok_or_else(|| format!("the step along axis {axis} is 0"))
    };
    let axes = shape.iter().enumerate().map(within).collect::<Result<Vec<_>, _>>()?;
    Ok(match axes.iter().all(|axis| axis.step == 1) {
        true => Step::Slice(axes.into_iter().map(|axis| axis.range).collect()),
        false => Step::Sample(axes),
    })
}

fn taken(shape: &[u64], axis: i64, indices: &[i64]) -> Result<Step, Misfit> {
    let axis = existing_axis(axis, shape.len())?;
    let extent = shape[axis];
    let place = |&index: &i64| {
        from_start(index, extent).ok_or_else(|| {
            let why = format!("index {index} is out of range for an extent of {extent}");
            Misfit(why, Some(Detail::Index { axis, index, extent }))
        })
    };
    Ok(Step::Take(axis, IndexList::new(indices.iter().map(place).collect::<Result<_, _>>()?)))
}

fn reshaped(shape: &[u64], new: &[i64]) -> Result<Vec<u64>, Misfit> {
    const TOO_LONG: &str = "it would merge axes into one of 2^63 elements or more";
    if new.iter().any(|&extent| extent < -1) || new.iter().filter(|&&e| e == -1).count() > 1 {
        return Err("only one extent can be negative, and only -1".into());
    }
    let mut extents: Vec<u64> = new.iter().map(|extent| extent.unsigned_abs()).collect();
    let (size, known) = (count(shape), count(&extents));
    if let Some(free) = new.iter().position(|&extent| extent == -1) {
        if known == 0 || !size.is_multiple_of(known) {
            return Err(format!("no extent for -1 gives its {size} elements").into());
        }
        extents[free] = i64::try_from(size / known).map_err(|_| TOO_LONG)? as u64;
    } else if size != known {
        return Err(format!("it has {size} elements, not {known}").into());
    }
    match size == 0 || Group::pair(shape, &extents).is_some() {
        true => Ok(extents),
        false => Err(TOO_LONG.into()),
    }
}

fn expanded(shape: &[u64], new: &[i64]) -> Result<Vec<u64>, Misfit> {
    let extents: Result<Vec<u64>, _> = new.iter().map(|&extent| extent.try_into()).collect();
    let extents = extents.map_err(|_| "an extent is negative")?;
    let added = extents.len().checked_sub(shape.len()).ok_or("it cannot lose axes")?;
    match shape.iter().zip(&extents[added..]).find(|&(old, new)| old != new && *old != 1) {
        Some((old, new)) => Err(format!("only an extent of 1 can grow, not {old} to {new}").into()),
        None => Ok(extents),
    }
}

/// The view operations as methods, for a type with `fn view(&self, &ViewOp) -> Result<Self>`.
macro_rules! view_methods {
    () => {
        /// The same elements in row-major order with a new shape. One extent may be -1.
        pub fn reshape(
            &self,
            shape: impl IntoIterator<Item: $crate::Integer>,
        ) -> $crate::Result<Self> {
            let shape = shape.into_iter().map($crate::Integer::to_i64).collect();
            self.view(&$crate::ViewOp::Reshape(shape))
        }

        /// Reorders the axes: new axis `k` is old axis `order[k]`.
        pub fn permute(
            &self,
            order: impl IntoIterator<Item: $crate::Integer>,
        ) -> $crate::Result<Self> {
            let order = order.into_iter().map($crate::Integer::to_i64).collect();
            self.view(&$crate::ViewOp::Permute(order))
        }

        /// Cuts the first axes to these ranges, with Python's rules for bounds and steps.
        pub fn slice(
            &self,
            spans: impl IntoIterator<Item: Into<$crate::Span>>,
        ) -> $crate::Result<Self> {
            self.view(&$crate::ViewOp::Slice(spans.into_iter().map(Into::into).collect()))
        }

        /// Picks these coordinates of one axis, as NumPy's `take` does. They may come in any order,
        /// repeat, and count from the end.
        pub fn take(
            &self,
            axis: impl $crate::Integer,
            indices: impl IntoIterator<Item: $crate::Integer>,
        ) -> $crate::Result<Self> {
            let indices = indices.into_iter().map($crate::Integer::to_i64).collect();
            self.view(&$crate::ViewOp::Take { axis: axis.to_i64(), indices })
        }

        /// Reverses these axes.
        pub fn flip(&self, axes: impl IntoIterator<Item: $crate::Integer>) -> $crate::Result<Self> {
            let axes = axes.into_iter().map($crate::Integer::to_i64).collect();
            self.view(&$crate::ViewOp::Flip(axes))
        }

        /// Repeats axes of extent 1, and adds leading ones, as NumPy's `broadcast_to` does.
        pub fn expand(
            &self,
            shape: impl IntoIterator<Item: $crate::Integer>,
        ) -> $crate::Result<Self> {
            let shape = shape.into_iter().map($crate::Integer::to_i64).collect();
            self.view(&$crate::ViewOp::Expand(shape))
        }
    };
}
pub(crate) use view_methods;
