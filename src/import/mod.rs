//! Opens any file by its content: binsparse containers, and other libraries' formats.

mod indices;
mod mtx;
pub(crate) mod parts;
mod repair;
mod saved;
#[cfg(test)]
mod tests;

use std::path::Path;

pub use parts::Part;
pub(crate) use repair::repair;

pub(crate) use crate::container::Opened;
use crate::{
    Error, Result,
    container::{self, Found, bspnpy, fault::broken, hdf5, json, npy::Npy, npz::Npz, zarr},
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
