//! Opens any file by its content: binsparse containers, and other libraries' formats.

mod level;
mod mtx;
pub(crate) mod parts;
mod reorder;
mod repair;
mod saved;
mod sort;
#[cfg(test)]
mod tests;

use std::path::Path;

pub use parts::Part;
pub(crate) use repair::repair;

use crate::{
    DType, Error, Number, Result, bits,
    container::{self, Found, Opened, bspnpy, fault::broken, hdf5, json, npy::Npy, npz::Npz, zarr},
};

/// Opens a file or directory. Of a binsparse container, it reads no array data.
pub(crate) fn open(path: &Path, group: Option<&str>) -> Result<Opened> {
    let contents = match container::identify(path)? {
        Found::Hdf5(source) => hdf5::open(source, group),
        Found::Zarr => zarr::open(path, group),
        _ if group.is_some() => {
            Err(Error::request(format!("{path:?} has no groups; only HDF5 and Zarr do")))
        }
        Found::Json(source) => return json::parse(&source.text()?),
        Found::Bspnpy => bspnpy::open(path),
        Found::Zip(source) => match Npz::open(source)? {
            archive if archive.has_descriptor() => archive.tensor(),
            archive if archive.is_saved_sparse() => saved::open(archive),
            _ => Err(broken(
                "container-descriptor",
                format!("{path:?} has no binsparse.npy, and is not from SciPy or PyData/Sparse"),
            )),
        },
        Found::Npy(source) => {
            let array = Npy::open(source)?;
            parts::dense(&array.shape, Part::lazy(&array)?, array.fortran)
        }
        Found::MatrixMarket(source) => mtx::open(&source, false),
        Found::Gzip(source) => mtx::open(&source, true),
    };
    contents.map(Opened::Tensor)
}

fn invalid(message: impl Into<String>) -> Error {
    broken("import-invalid", message)
}

/// Element `position` of an array of integers.
fn integer(bytes: &[u8], dtype: DType, position: usize) -> i128 {
    match Number::decode(dtype, bits::get(bytes, dtype.bits(), position)) {
        Number::Integer(n) => n,
        _ => i128::MIN,
    }
}
