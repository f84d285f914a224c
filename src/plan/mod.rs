//! From a view to the way in which it becomes dense. No device is involved.
//!
//! If strides over the stored values describe the view, nothing is copied. The transpose of a dense
//! 2 x 3 matrix is the strides `[1, 3]`. Flatten that, and the elements lie at 0, 3, 1, 4, 2 and 5,
//! which no stride gives. Such a view is a [`Gather`]: one pass that writes every element.

mod band;
mod gather;
mod values;

use std::fmt;

pub(crate) use gather::{Gather, Layer, Mirror, Window};
pub(crate) use values::out_of_range;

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

/// The kind of kernel that runs first on a GPU whose buffers hold the result.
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
    /// The plan of the view. It reads no data.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_example() -> crate::Result<()> {
        let matrix = crate::Tensor::from_ndarray(ndarray::arr2(&[[0, 1, 2], [3, 4, 5]]))?;
        let turned = matrix.permute([1, 0])?;
        assert_eq!(turned.plan(), Plan::View { offset: 0, strides: vec![1, 3] });
        let flat = turned.reshape([6])?;
        assert!(matches!(flat.plan(), Plan::Gather { .. }));
        assert_eq!(flat.to_ndarray::<i32>()?.as_slice(), Some(&[0, 3, 1, 4, 2, 5][..]));
        Ok(())
    }
}
