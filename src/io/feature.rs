//! The cargo features that bring in the containers, and what a build without one says.

use std::path::Path;

use crate::{Error, Result};

pub(crate) struct Feature {
    name: &'static str,
    /// The files that it reads and writes.
    files: &'static str,
    is_built: bool,
}

macro_rules! features {
    ($($constant:ident $name:literal $files:literal,)*) => {$(
        pub(crate) const $constant: Feature =
            Feature { name: $name, files: $files, is_built: cfg!(feature = $name) };
    )*};
}

features! {
    HDF5 "hdf5" "HDF5",
    NPZ "npz" "NPZ",
    ZARR "zarr" "Zarr",
    BSPNPY "bspnpy" ".bspnpy directories",
    MATRIX_MARKET "matrix-market" "Matrix Market",
    SAFETENSORS "safetensors" "safetensors",
    GGUF "gguf" "GGUF",
}

impl Feature {
    pub(crate) fn missing(&self, path: &Path) -> Error {
        let Self { name, files, .. } = self;
        Error::request(format!(
            "{path:?} needs support for {files}; build binsparse with its cargo feature `{name}`"
        ))
    }

    pub(crate) fn require(&self, path: &Path) -> Result<()> {
        if self.is_built { Ok(()) } else { Err(self.missing(path)) }
    }
}

/// Stands in for the writer, so that its callers need not know how the library was built.
#[cfg(not(feature = "matrix-market"))]
pub(crate) mod mtx {
    use super::{MATRIX_MARKET, Path, Result};

    pub(crate) fn is_named(path: &Path) -> bool {
        let name = path.to_string_lossy().to_ascii_lowercase();
        name.ends_with(".mtx") || name.ends_with(".mtx.gz")
    }

    pub(crate) fn write(path: &Path, _: &crate::storage::Contents) -> Result<()> {
        Err(MATRIX_MARKET.missing(path))
    }
}
