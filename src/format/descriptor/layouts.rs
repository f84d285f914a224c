//! The descriptors of the well-known layouts. All have `uint64` indices and no optional keys.

use super::{
    Descriptor, Level,
    names::{self, COOR, CSC, CSR, CVEC, DMATC, DMATR, DVEC, NamedFormat},
    reshape::stored_order,
    saturating_product, total_rank,
};
use crate::{DType, Error, Result};

impl Descriptor {
    /// A named format such as `CSC`, for a logical shape.
    pub fn named(
        name: &str,
        shape: Vec<u64>,
        value_type: DType,
        stored_values: u64,
    ) -> Result<Self> {
        let format = NamedFormat::find(name).ok_or_else(|| names::unknown_format(name))?;
        let rank = total_rank(format.levels);
        if shape.len() != rank {
            let message = format!("{name} holds a tensor of rank {rank}, not of shape {shape:?}");
            return Err(Error::request(message));
        }
        Ok(Self::in_format(format, shape, value_type, stored_values))
    }

    fn in_format(format: &NamedFormat, shape: Vec<u64>, value_type: DType, count: u64) -> Self {
        let plain = Self::new(shape, format.levels.to_vec(), value_type, count);
        Self { format: Some(format.name), ..plain.transposed(format.transpose()) }
    }

    /// Every value, with the last axis innermost; or with the first, if `column_major`.
    pub fn dense(shape: &[u64], value_type: DType, column_major: bool) -> Self {
        let (rank, count) = (shape.len(), saturating_product(shape.iter().copied()));
        let format = match (rank, column_major) {
            (0, _) => return Self::new(Vec::new(), Vec::new(), value_type, count),
            (1, _) => DVEC,
            (2, false) => DMATR,
            (2, true) => DMATC,
            _ => {
                let plain = Self::new(shape.into(), vec![Level::Dense(rank)], value_type, count);
                return plain.transposed(column_major.then(|| (0..rank).rev().collect()));
            }
        };
        Self::in_format(&format, shape.into(), value_type, count)
    }

    /// A sorted list of `entries`, with one array of coordinates for each axis. A scalar has none,
    /// so it is dense.
    pub fn coo(shape: &[u64], value_type: DType, entries: u64) -> Self {
        match shape.len() {
            0 => Self::dense(shape, value_type, false),
            1 => Self::in_format(&CVEC, shape.into(), value_type, entries),
            2 => Self::in_format(&COOR, shape.into(), value_type, entries),
            rank => Self::new(shape.into(), vec![Level::Sparse(rank)], value_type, entries),
        }
    }

    /// Compressed rows of so many row-major `blocks`, padded where they overhang; or why not.
    pub(crate) fn bsr(
        shape: &[u64],
        block: [u64; 2],
        value_type: DType,
        blocks: u64,
    ) -> Result<Self, String> {
        let (&[rows, columns], [height @ (1..), width @ (1..)]) = (shape, block) else {
            return Err(format!("blocks of {block:?} cannot tile the shape {shape:?}"));
        };
        let levels = vec![Level::Dense(1), Level::Sparse(1), Level::Dense(2)];
        let padded = rows % height != 0 || columns % width != 0;
        Ok(Self {
            storage_shape: vec![rows.div_ceil(height), columns.div_ceil(width), height, width],
            combine_dims: Some(vec![vec![0, 2], vec![1, 3]]),
            slice: padded.then(|| vec![[0, rows], [0, columns]]),
            ..Self::new(
                shape.into(),
                levels,
                value_type,
                saturating_product([blocks, height, width]),
            )
        })
    }

    /// The CSR whose rows run over the `compressed` axes, and whose columns over the rest; or why not.
    pub(crate) fn gcxs(
        shape: &[u64],
        compressed: &[usize],
        value_type: DType,
        entries: u64,
    ) -> Result<Self, String> {
        let rest: Vec<_> = (0..shape.len()).filter(|axis| !compressed.contains(axis)).collect();
        let order = [compressed, &rest].concat();
        match (shape.len(), compressed) {
            (1, []) => return Ok(Self::coo(shape, value_type, entries)),
            (2, &[axis @ (0 | 1)]) => {
                return Ok(Self::in_format(&[CSR, CSC][axis], shape.into(), value_type, entries));
            }
            (rank, _) if order.len() != rank || compressed.is_empty() || rest.is_empty() => {
                return Err(format!(
                    "the compressed axes must be some but not all of the {rank} axes, each once, \
                     not {compressed:?}"
                ));
            }
            _ => {}
        }
        let split = [compressed, &rest].map(|axes| stored_order(shape, Some(axes)));
        Ok(Self {
            storage_shape: split.clone().map(saturating_product).into(),
            split_dims: Some(split.into()),
            transpose: (!order.is_sorted()).then_some(order),
            ..Self::new(shape.into(), vec![Level::Dense(1), Level::Sparse(1)], value_type, entries)
        })
    }

    fn transposed(self, transpose: Option<Vec<usize>>) -> Self {
        Self { storage_shape: stored_order(&self.shape, transpose.as_deref()), transpose, ..self }
    }
}
