//! Tensors from the arrays that other libraries keep them in. Indices get sorted and duplicates
//! summed; arrays that need neither are shared.

use std::{fmt, sync::Arc};

use super::{integer, invalid, repair};
use crate::{
    Buffer, DType, Descriptor, Element, Error, Result,
    format::array::{Array, Arrays, MemoryArray},
    io::npy::Npy,
    storage::Contents,
};

/// A typed 1-D array: the pointers, indices or values of a tensor that is being built.
#[derive(Clone)]
pub struct Part {
    pub(crate) dtype: DType,
    /// Of the carrier type.
    pub(crate) array: Arc<dyn Array>,
}

impl Part {
    /// Whole elements of `dtype` in the machine's byte order. They are shared if they are aligned.
    pub fn new(dtype: DType, bytes: Buffer) -> Result<Self> {
        let len = bytes.len();
        if !len.is_multiple_of(dtype.bytes(1)) {
            return Err(Error::request(format!("{len} bytes are no whole number of {dtype}")));
        }
        Ok(Self::shared(dtype, bytes.aligned_for(dtype)?))
    }

    pub(crate) fn shared(dtype: DType, bytes: Buffer) -> Self {
        Self { dtype, array: MemoryArray::shared(dtype, bytes) }
    }

    pub(crate) fn lazy(array: &Npy) -> Result<Self> {
        array.flat().map(|(dtype, array)| Self { dtype, array })
    }

    pub(crate) fn len(&self) -> u64 {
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

/// Gives a descriptor its arrays, with `indices` in level order, and checks types and lengths.
pub(crate) fn assemble(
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

/// Compressed rows of a matrix, or a vector as one such row.
pub(crate) fn csr(shape: &[u64], pointers: Part, indices: Part, values: Part) -> Result<Contents> {
    match shape {
        [_] => {
            let bounds = pointers.array.read_all()?;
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
    let descriptor = Descriptor::bsr(shape, block, values.dtype, indices.len()).map_err(invalid)?;
    repair(&assemble(descriptor, vec![pointers, indices], values, None)?)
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
    let descriptor = Descriptor::gcxs(shape, compressed_axes, values.dtype, indices.len());
    repair(&assemble(descriptor.map_err(invalid)?, vec![pointers, indices], values, fill)?)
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
        let descriptor = Descriptor::dense(shape, value.dtype, false);
        return assemble(descriptor, Vec::new(), value, fill);
    };
    let descriptor = Descriptor::coo(shape, values.dtype, count);
    repair(&assemble(descriptor, coords, values, fill)?)
}

/// Every value, in C or in Fortran order.
pub(crate) fn dense(shape: &[u64], values: Part, fortran: bool) -> Result<Contents> {
    assemble(Descriptor::dense(shape, values.dtype, fortran), Vec::new(), values, None)
}
