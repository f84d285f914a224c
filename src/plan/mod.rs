//! Lowering: from a view to strides or to one gather. No device is involved.

mod band;
mod gather;
mod values;

use std::fmt;

pub(crate) use gather::{Gather, Layer, Mirror, Window};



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
