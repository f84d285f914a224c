//! Tensors from the arrays that other libraries keep them in. Indices get sorted and duplicates
//! summed; arrays that need neither are shared.

use std::{fmt, sync::Arc};

use rayon::prelude::*;

use super::{indices::integer, invalid, repair};
use crate::{
    Buffer, DType, Descriptor, Element, Error, Level, Result,
    array::{Array, Arrays, MemoryArray},
    container::{Contents, npy::Npy},
};

/// A typed 1-D array: the pointers, indices or values of a tensor that is being built.
#[derive(Clone)]
pub struct Part {
    pub(super) dtype: DType,
    /// Of the carrier type.
    pub(crate) array: Arc<dyn Array>,
}

impl Part {
    /// Shares `bytes`, which hold whole, aligned elements of `dtype` in the machine's byte order.
    pub fn new(dtype: DType, bytes: Buffer) -> Result<Self> {
        let (len, alignment) = (bytes.len(), dtype.carrier().bytes(1));
        if !len.is_multiple_of(dtype.bytes(1)) {
            return Err(Error::request(format!("{len} bytes are no whole number of {dtype}")));
        }
        if len > 0 && !bytes.as_ptr().addr().is_multiple_of(alignment) {
            return Err(Error::request(format!("the buffer is not aligned for {dtype}")));
        }
        Ok(Self::shared(dtype, if len == 0 { Vec::<u64>::new().into() } else { bytes }))
    }

    pub(super) fn shared(dtype: DType, bytes: Buffer) -> Self {
        Self { dtype, array: MemoryArray::shared(dtype, bytes) }
    }

    pub(super) fn lazy(array: &Npy) -> Result<Self> {
        array.flat().map(|(dtype, array)| Self { dtype, array })
    }

    pub(super) fn len(&self) -> u64 {
        self.array.len() / if self.dtype.is_complex() { 2 } else { 1 }
    }
}

impl<T: Element> From<Vec<T>> for Part {
    fn from(elements: Vec<T>) -> Self {
        Self::shared(T::DTYPE, elements.into())
    }
}

impl fmt::Debug for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Part({} of {})", self.len(), self.dtype)
    }
}

/// A whole array, read by all cores unless it is in memory.
pub(crate) fn load(array: &dyn Array) -> Result<Buffer> {
    const PIECE: usize = 2 << 20;
    if let Some(bytes) = array.in_memory() {
        return Ok(bytes.clone());
    }
    let size = array.dtype().bytes(1);
    Buffer::build(array.len().saturating_mul(size as u64), "an array", |out| {
        let read = |(k, out)| array.read_into((k * PIECE / size) as u64, out);
        out.par_chunks_mut(PIECE).enumerate().try_for_each(read)
    })
}

/// Gives a descriptor its arrays, with `indices` in level order, and checks types and lengths.
pub(super) fn assemble(
    mut descriptor: Descriptor,
    indices: Vec<Part>,
    values: Part,
    fill: Option<Part>,
) -> Result<Contents> {
    let mut arrays = Arrays::from([("values".into(), values.array)]);
    for ((name, dtype), part) in descriptor.index_types.iter_mut().zip(indices) {
        *dtype = part.dtype;
        arrays.insert(name.clone(), part.array);
    }
    descriptor.fill = fill.as_ref().map(|fill| fill.dtype);
    arrays.extend(fill.map(|fill| ("fill_value".into(), fill.array)));
    descriptor.check(&arrays)?;
    Ok(Contents { descriptor, arrays, warnings: Default::default() })
}

/// The product, or a number that the descriptor's check refuses.
fn product(extents: impl IntoIterator<Item = u64>) -> u64 {
    extents.into_iter().fold(1, u64::saturating_mul)
}

/// Compressed rows of a matrix, or a vector as one such row.
pub(crate) fn csr(shape: &[u64], pointers: Part, indices: Part, values: Part) -> Result<Contents> {
    match shape {
        [_] => {
            let bounds = load(&*pointers.array)?;
            let bound = |k| integer(&bounds, pointers.dtype, k);
            if pointers.len() != 2 || [bound(0), bound(1)] != [0, indices.len().into()] {
                let count = indices.len();
                return Err(invalid(format!("the pointers of this vector must be [0, {count}]")));
            }
            coo(shape, vec![indices], values, None)
        }
        _ => compressed("CSR", shape, [pointers, indices], values, None),
    }
}

/// Compressed columns of a matrix.
pub(crate) fn csc(shape: &[u64], pointers: Part, indices: Part, values: Part) -> Result<Contents> {
    compressed("CSC", shape, [pointers, indices], values, None)
}

fn compressed(
    format: &str,
    shape: &[u64],
    indices: [Part; 2],
    values: Part,
    fill: Option<Part>,
) -> Result<Contents> {
    let descriptor = Descriptor::named(format, shape.into(), values.dtype, indices[1].len())?;
    repair(&assemble(descriptor, indices.into(), values, fill)?)
}

/// Compressed rows of row-major blocks. Blocks that reach past `shape` are padded.
pub(crate) fn bsr(
    shape: &[u64],
    block: [u64; 2],
    pointers: Part,
    indices: Part,
    values: Part,
) -> Result<Contents> {
    let descriptor = bsr_layout(shape, block, values.dtype, indices.len()).map_err(invalid)?;
    repair(&assemble(descriptor, vec![pointers, indices], values, None)?)
}

/// The descriptor of a BSR matrix of so many `blocks`, or why there is none.
pub(crate) fn bsr_layout(
    shape: &[u64],
    block: [u64; 2],
    dtype: DType,
    blocks: u64,
) -> Result<Descriptor, String> {
    let (&[rows, columns], [height @ (1..), width @ (1..)]) = (shape, block) else {
        return Err(format!("blocks of {block:?} cannot tile the shape {shape:?}"));
    };
    let levels = vec![Level::Dense(1), Level::Sparse(1), Level::Dense(2)];
    let padded = rows % height != 0 || columns % width != 0;
    Ok(Descriptor {
        storage_shape: vec![rows.div_ceil(height), columns.div_ceil(width), height, width],
        combine_dims: Some(vec![vec![0, 2], vec![1, 3]]),
        slice: padded.then(|| vec![[0, rows], [0, columns]]),
        ..Descriptor::new(shape.into(), levels, dtype, product([blocks, height, width]))
    })
}

/// The CSR of the tensor that has `compressed_axes` as its rows and the other axes as its columns.
/// With no axes, a vector has no pointers.
pub(crate) fn gcxs(
    shape: &[u64],
    compressed_axes: &[usize],
    pointers: Part,
    indices: Part,
    values: Part,
    fill: Option<Part>,
) -> Result<Contents> {
    match (shape.len(), compressed_axes) {
        (0, []) => return coo(shape, Vec::new(), values, fill),
        (1, []) => return coo(shape, vec![indices], values, fill),
        _ => {}
    }
    let descriptor = gcxs_layout(shape, compressed_axes, values.dtype, indices.len());
    repair(&assemble(descriptor.map_err(invalid)?, vec![pointers, indices], values, fill)?)
}

/// The descriptor of a GCXS tensor of `count` entries, or why there is none.
pub(crate) fn gcxs_layout(
    shape: &[u64],
    compressed_axes: &[usize],
    dtype: DType,
    count: u64,
) -> Result<Descriptor, String> {
    let rest: Vec<_> = (0..shape.len()).filter(|axis| !compressed_axes.contains(axis)).collect();
    let order = [compressed_axes, &rest].concat();
    let named = |name| Descriptor::named(name, shape.into(), dtype, count);
    match (shape.len(), compressed_axes) {
        (1, []) => return named("CVEC").map_err(|error| error.to_string()),
        (2, &[axis @ (0 | 1)]) => {
            return named(["CSR", "CSC"][axis]).map_err(|error| error.to_string());
        }
        (rank, _) if order.len() != rank || compressed_axes.is_empty() || rest.is_empty() => {
            return Err(format!(
                "the compressed axes must be some but not all of the {rank} axes, each once, \
                 not {compressed_axes:?}"
            ));
        }
        _ => {}
    }
    let extents = |axes: &[usize]| axes.iter().map(|&axis| shape[axis]).collect::<Vec<_>>();
    let split = vec![extents(compressed_axes), extents(&rest)];
    Ok(Descriptor {
        storage_shape: split.iter().map(|extents| product(extents.iter().copied())).collect(),
        split_dims: Some(split),
        transpose: (!order.is_sorted()).then_some(order),
        ..Descriptor::new(shape.into(), vec![Level::Dense(1), Level::Sparse(1)], dtype, count)
    })
}

/// One array of coordinates for each dimension.
pub(crate) fn coo(
    shape: &[u64],
    coords: Vec<Part>,
    values: Part,
    fill: Option<Part>,
) -> Result<Contents> {
    if coords.len() != shape.len() {
        let count = coords.len();
        return Err(invalid(format!(
            "{count} arrays of coordinates do not fit the shape {shape:?}"
        )));
    }
    let Some(count) = coords.first().map(Part::len) else {
        // A scalar has one position: its value, or else the fill.
        let zero = || {
            Part::shared(values.dtype, Buffer::from(vec![0u64; 2]).slice(0..values.dtype.bytes(1)))
        };
        let value = if values.len() == 0 { fill.clone().unwrap_or_else(zero) } else { values };
        let descriptor = Descriptor::new(Vec::new(), Vec::new(), value.dtype, 1);
        return assemble(descriptor, Vec::new(), value, fill);
    };
    let descriptor = match shape.len() {
        1 => Descriptor::named("CVEC", shape.into(), values.dtype, count)?,
        2 => Descriptor::named("COOR", shape.into(), values.dtype, count)?,
        rank => Descriptor::new(shape.into(), vec![Level::Sparse(rank)], values.dtype, count),
    };
    repair(&assemble(descriptor, coords, values, fill)?)
}

/// Every value, in C or in Fortran order.
pub(crate) fn dense(shape: &[u64], values: Part, fortran: bool) -> Result<Contents> {
    let (dtype, count) = (values.dtype, product(shape.iter().copied()));
    let named = |format| Descriptor::named(format, shape.into(), dtype, count);
    let descriptor = match (shape.len(), fortran) {
        (0, _) => Descriptor::new(Vec::new(), Vec::new(), dtype, 1),
        (1, _) => named("DVEC")?,
        (2, false) => named("DMATR")?,
        (2, true) => named("DMATC")?,
        (rank, false) => Descriptor::new(shape.into(), vec![Level::Dense(rank)], dtype, count),
        (rank, true) => Descriptor {
            storage_shape: shape.iter().rev().copied().collect(),
            transpose: Some((0..rank).rev().collect()),
            ..Descriptor::new(shape.into(), vec![Level::Dense(rank)], dtype, count)
        },
    };
    assemble(descriptor, Vec::new(), values, None)
}
