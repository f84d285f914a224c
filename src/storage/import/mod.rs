//! Storage from the arrays of other libraries, whose indices may be unsorted or repeated.

#[cfg(any(feature = "hdf5", feature = "zarr"))]
mod fibres;
pub(crate) mod level;
pub(crate) mod moves;
pub(crate) mod parts;
pub(crate) mod reorder;
mod repair;
mod sums;
#[cfg(test)]
mod tests;

#[cfg(any(feature = "hdf5", feature = "zarr"))]
pub(crate) use fibres::sorted_on_reading;
pub use parts::Part;
pub(crate) use repair::repair;
pub(crate) use sums::widened;

use crate::{DType, Diagnostic, Error, Number, format::bits};

pub(crate) fn invalid(message: impl Into<String>) -> Error {
    Diagnostic::error("import-invalid", message).into()
}

/// Element `position` of an array of integers.
pub(crate) fn integer(bytes: &[u8], dtype: DType, position: usize) -> i128 {
    match Number::decode(dtype, bits::get(bytes, dtype.bits(), position)) {
        Number::Integer(n) => n,
        _ => i128::MIN,
    }
}
