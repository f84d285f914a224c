//! Opens any file by its content: binsparse containers, and other libraries' formats.

use std::{path::Path, sync::Arc};

use super::{
    Contents, Opened,
    directory::Directory,
    fault::{at, changed},
    identify::{self, Found},
    json,
    npy::Npy,
    revision::Version,
    source::Source,
};
use crate::{
    Detail, Error, OpenOptions, Part, Result,
    storage::import::{parts, repair},
};

/// How often a file is opened that keeps changing while it is opened.
const ATTEMPTS: usize = 3;

/// Opens a file or directory. Of a binsparse container, it reads no array data unless it repairs.
pub(crate) fn open(path: &Path, options: &OpenOptions) -> Result<Opened> {
    let attempt = || match path.is_dir() {
        true => open_directory(path, options),
        false => open_file(path, options),
    };
    // Another program may have put a whole new output in place just then.
    let is_final = |outcome: &Result<Opened>| !matches!(outcome, Err(Error::Changed { .. }));
    match (1..ATTEMPTS).map(|_| attempt()).find(is_final).unwrap_or_else(attempt)? {
        Opened::Tensor { contents, version } if options.repair => {
            Ok(Opened::Tensor { contents: repair(&contents)?, version })
        }
        opened => Ok(opened),
    }
}

fn open_file(path: &Path, options: &OpenOptions) -> Result<Opened> {
    let source = Arc::new(Source::open(path)?);
    let mut version = Version::default();
    version.add(&source.revision);
    let version = Some(wanted(path, version.token(), options)?);
    Ok(match source.vouch(read_file(&source, options.group.as_deref()))? {
        Opened::Tensor { contents, .. } => Opened::Tensor { contents, version },
        descriptor => descriptor,
    })
}

fn read_file(source: &Arc<Source>, group: Option<&str>) -> Result<Opened> {
    let contents = match identify::file(source)? {
        #[cfg(feature = "hdf5")]
        Found::Hdf5 => super::hdf5::open(source, group),
        #[cfg(not(feature = "hdf5"))]
        Found::Hdf5 => Err(super::feature::HDF5.missing(&source.path)),
        _ if group.is_some() => Err(no_groups(&source.path)),
        Found::Json => return json::parse(&source.text()?),
        Found::Npy => {
            let array = Npy::open(source, source.clone())?;
            parts::dense(&array.shape, Part::lazy(&array)?, array.fortran)
        }
        #[cfg(feature = "npz")]
        Found::Zip => super::npz::open(source),
        #[cfg(not(feature = "npz"))]
        Found::Zip => Err(super::feature::NPZ.missing(&source.path)),
        #[cfg(feature = "matrix-market")]
        Found::MatrixMarket => super::mtx::open(source),
        #[cfg(not(feature = "matrix-market"))]
        Found::MatrixMarket => Err(super::feature::MATRIX_MARKET.missing(&source.path)),
    };
    contents.map(|contents| Opened::Tensor { contents, version: None })
}

fn open_directory(path: &Path, options: &OpenOptions) -> Result<Opened> {
    // Some files are opened later, when the working directory may be another.
    let root = std::path::absolute(path).map_err(at(path))?;
    let directory = Directory::new(options.follow_links);
    let contents: Result<Contents> = match identify::is_zarr(path)? {
        #[cfg(feature = "zarr")]
        true => super::zarr::open(&directory, &root, options.group.as_deref()),
        #[cfg(not(feature = "zarr"))]
        true => Err(super::feature::ZARR.missing(&root)),
        false if options.group.is_some() => Err(no_groups(path)),
        #[cfg(feature = "bspnpy")]
        false => super::bspnpy::open(&directory, &root),
        #[cfg(not(feature = "bspnpy"))]
        false => Err(super::feature::BSPNPY.missing(&root)),
    };
    // A fault that a change explains is reported as that change.
    let version = directory.version()?;
    match contents {
        Err(error @ (Error::Io { .. } | Error::Cancelled)) => Err(error),
        contents => {
            let version = Some(wanted(path, version, options)?);
            Ok(Opened::Tensor { contents: contents?, version })
        }
    }
}

/// The `version` that was found, unless the options insist on another.
fn wanted(path: &Path, version: String, options: &OpenOptions) -> Result<String> {
    match &options.version {
        Some(wanted) if *wanted != version => Err(changed(path)),
        _ => Ok(version),
    }
}

fn no_groups(path: &Path) -> Error {
    Error::request(format!("{path:?} has no groups; only HDF5 and Zarr do"))
        .with(Detail::Option { name: "group" })
}
