//! Lowering: from a view to strides or to one gather. No device is involved.

mod band;
mod gather;
mod values;

use std::fmt;

pub(crate) use gather::{Gather, Layer, Mirror, Window};

use crate::{
    gpu::choice::{Kernel, LAUNCH_LIMIT, Scatter, TILE_WORDS, size},
    layout::{bands, count, extents},
};

/// How a tensor becomes dense.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Plan {
    /// The stored values already are the tensor: nothing is copied.
    View {
        /// The position of the first element among the stored values.
        offset: u64,
        /// The positions from one element to the next along each axis.
        strides: Vec<i64>,
    },
    /// One pass writes every element.
    Gather {
        /// Why no view is possible.
        reason: &'static str,
        /// How a GPU does it.
        strategy: Strategy,
    },
}

/// The kernel that a plan's structure selects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Strategy {
    /// Stored runs, such as the rows of blocks, are copied whole.
    ContiguousRuns,
    /// Each tile of the output takes its entries from fibres along its rows.
    SparseFibres,
    /// Tiles are read across the output's rows, and written along them.
    TransposingTiles,
    /// Each part of the output looks up its elements.
    General,
}

impl Gather {
    pub fn lower(&self) -> Plan {
        let reason = match () {
            () if self.storage.is_sparse() => "the storage is sparse",
            () if self.mirror.is_some() => "one triangle is mirrored",
            () if self.dequantizes => "codes are multiplied by their scales",
            () if !self.casts.is_empty() => "the values change type",
            () => match self.layout.positions_in(&self.storage.shape).strided_view() {
                Some(view) => {
                    return Plan::View {
                        offset: self.storage.first + view.offset,
                        strides: view.strides,
                    };
                }
                None => "no strides describe this order",
            },
        };
        Plan::Gather { reason, strategy: self.strategy() }
    }

    /// The strategy of the first launch.
    pub fn strategy(&self) -> Strategy {
        let first = bands(&self.shape(), LAUNCH_LIMIT / self.words(), &[])
            .next()
            .map(|band| self.window(&band));
        let fits = |window: &Self| {
            let block = |layer: &Layer| count(extents(&layer.layout.bounds()[self.storage.tail..]));
            let small = window.layers().iter().all(|layer| block(layer) <= LAUNCH_LIMIT.into());
            window.count() > 0 && small && window.is_addressable()
        };
        let Some(job) = first.filter(fits).map(|window| window.job(TILE_WORDS)) else {
            return Strategy::General;
        };
        match job.kernel() {
            Kernel::Transpose(_) => Strategy::TransposingTiles,
            Kernel::Scatter(Scatter { sources, .. }) => {
                let (source, run) = &sources[sources.len() - 1];
                match source.places.first() {
                    _ if !job.sparse => Strategy::TransposingTiles,
                    _ if size(&source.tail) * run > self.words() => Strategy::ContiguousRuns,
                    Some(place) if place.adds[1].unsigned_abs() > self.words() => {
                        Strategy::TransposingTiles
                    }
                    _ => Strategy::SparseFibres,
                }
            }
            Kernel::Gather => match job.layers[0].clone().coalesced(false).program().step {
                Some((_, -1..=1)) if !job.sparse && !job.tests_triangle => Strategy::ContiguousRuns,
                _ => Strategy::General,
            },
        }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::View { offset, strides } => {
                write!(f, "stride view, no copy: offset {offset}, strides {strides:?}")
            }
            Self::Gather { reason, strategy } => {
                let strategy = match strategy {
                    Strategy::ContiguousRuns => "contiguous runs",
                    Strategy::SparseFibres => "sparse fibres",
                    Strategy::TransposingTiles => "transposing tiles",
                    Strategy::General => "general",
                };
                write!(f, "one gather ({strategy}), because {reason}")
            }
        }
    }
}
