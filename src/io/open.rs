//! Opens any file by its content: binsparse containers, and other libraries' formats.

use std::path::Path;

use super::{
    Found, Opened, bspnpy, fault::broken, hdf5, identify, json, mtx, npy::Npy, npz::Npz, scipy,
    zarr,
};
use crate::{Error, Part, Result, storage::import::parts};

/// Opens a file or directory. Of a binsparse container, it reads no array data.
pub(crate) fn open(path: &Path, group: Option<&str>) -> Result<Opened> {
    let contents = match identify(path)? {
        Found::Hdf5(source) => hdf5::open(source, group),
        Found::Zarr => zarr::open(path, group),
        _ if group.is_some() => {
            Err(Error::request(format!("{path:?} has no groups; only HDF5 and Zarr do")))
        }
        Found::Json(source) => return json::parse(&source.text()?),
        Found::Bspnpy => bspnpy::open(path),
        Found::Zip(source) => match Npz::open(source)? {
            archive if archive.has_descriptor() => archive.tensor(),
            archive if archive.is_saved_sparse() => scipy::open(archive),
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
