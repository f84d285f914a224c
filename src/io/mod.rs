//! Files that hold a descriptor and its arrays.

mod access;
pub(crate) mod bspnpy;
mod chunks;
mod codec;
mod crc;
mod directory;
pub(crate) mod fault;
pub(crate) mod hdf5;
mod identify;
pub(crate) mod json;
mod members;
pub(crate) mod mtx;
pub(crate) mod npy;
pub(crate) mod npz;
mod open;
mod outgoing;
mod replace;
pub(crate) mod safetensors;
mod scipy;
pub(crate) mod source;
#[cfg(test)]
pub(crate) mod tests;
pub(crate) mod zarr;

use std::path::Path;

pub(crate) use identify::{Found, identify};
pub(crate) use open::open;
pub(crate) use outgoing::{Outgoing, put};
pub(crate) use replace::{replace_file, reserve_disk};

use crate::{Descriptor, Diagnostics, Error, Result, storage::Contents};

impl Contents {
    /// The arrays that the descriptor implies, ready for [`write`].
    pub(crate) fn outgoing(&self) -> Vec<Outgoing<'static>> {
        let names = self.descriptor.array_types().into_iter();
        let one = |(name, dtype): (String, crate::DType)| {
            let array = self.arrays[&name].clone();
            let bits = u128::from(array.len()) * array.dtype().bits() as u128;
            Outgoing::from_array(name, dtype, (bits / dtype.bits() as u128) as u64, array)
        };
        names.map(one).collect()
    }
}

/// What a file holds.
pub(crate) enum Opened {
    Tensor(Contents),
    /// A `.json` file without `"arrays"`, and its warnings.
    DescriptorOnly(Descriptor, Diagnostics),
}

/// How a container is written.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct WriteOptions {
    /// The group of an HDF5 or Zarr container that gets the tensor. Other groups are kept.
    pub group: Option<String>,
    /// The deflate level of an HDF5, NPZ or Zarr container, from 0 (none) to 9.
    pub compress: Option<u8>,
}

impl WriteOptions {
    fn level(&self) -> Option<u8> {
        self.compress.filter(|&level| level > 0)
    }
}

/// The containers that can be written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Hdf5,
    Npz,
    Zarr,
    Bspnpy,
    Json,
}

impl Kind {
    /// The container that the extension of `path` names, if it can do what `options` ask.
    pub(crate) fn for_output(path: &Path, options: &WriteOptions) -> Result<Self> {
        let refuse = |why: &str| Err(Error::request(format!("cannot write {path:?}: {why}")));
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        let kind = match extension.to_str() {
            Some("h5" | "hdf5") => Self::Hdf5,
            Some("npz") => Self::Npz,
            Some("zarr") => Self::Zarr,
            Some("bspnpy") => Self::Bspnpy,
            Some("json") => Self::Json,
            _ => {
                return refuse(
                    "a container's extension is .h5, .hdf5, .npz, .zarr, .bspnpy or .json; \
                     `load` also writes .npy and .safetensors, and `convert` .mtx and .mtx.gz",
                );
            }
        };
        match (kind, options.level()) {
            (_, Some(10..)) => refuse("the compression level goes from 0 to 9"),
            (Self::Bspnpy | Self::Json, Some(_)) => refuse("only HDF5, NPZ and Zarr compress"),
            (Self::Npz | Self::Bspnpy | Self::Json, _) if options.group.is_some() => {
                refuse("only HDF5 and Zarr have groups")
            }
            _ => Ok(kind),
        }
    }
}

/// Writes the container that the extension of `path` names, whole or not at all. `descriptor`
/// is the JSON wrapper.
pub(crate) fn write(
    path: &Path,
    descriptor: &str,
    arrays: Vec<Outgoing>,
    options: &WriteOptions,
) -> Result<()> {
    match Kind::for_output(path, options)? {
        Kind::Hdf5 => hdf5::write(path, descriptor, arrays, options),
        Kind::Npz => npz::write(path, descriptor, arrays, options.level()),
        Kind::Zarr => zarr::write(path, descriptor, arrays, options),
        Kind::Bspnpy => bspnpy::write(path, descriptor, arrays),
        Kind::Json => json::write(path, descriptor, arrays),
    }
}
