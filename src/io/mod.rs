//! Files that hold a descriptor and its arrays.

mod access;
#[cfg(feature = "bspnpy")]
mod bspnpy;
pub(crate) mod catalog;
#[cfg(any(feature = "hdf5", feature = "zarr"))]
mod cells;
#[cfg(feature = "safetensors")]
pub(crate) mod checkpoint;
mod chunks;
#[cfg(any(feature = "hdf5", feature = "npz", feature = "zarr", feature = "matrix-market"))]
mod codec;
mod crc;
#[cfg(any(feature = "hdf5", feature = "npz", feature = "safetensors", feature = "zarr"))]
mod described;
mod directory;
pub(crate) mod fault;
pub(crate) mod feature;
#[cfg(feature = "gguf")]
pub(crate) mod gguf;
#[cfg(feature = "hdf5")]
mod hdf5;
mod identify;
pub(crate) mod json;
mod limits;
pub(crate) mod members;
#[cfg(feature = "matrix-market")]
pub(crate) mod mtx;
pub(crate) mod npy;
#[cfg(feature = "npz")]
mod npz;
mod open;
mod outgoing;
mod replace;
pub(crate) mod revision;
#[cfg(feature = "safetensors")]
pub(crate) mod safetensors;
pub(crate) mod saved;
mod shipment;
pub(crate) mod source;
mod spool;
mod sync;
#[cfg(all(test, feature = "containers"))]
pub(crate) mod tests;
#[cfg(feature = "zarr")]
mod zarr;

use std::path::Path;

#[cfg(not(feature = "matrix-market"))]
pub(crate) use feature::mtx;
pub(crate) use open::{Listed, list, open};
pub(crate) use outgoing::{Outgoing, for_each_piece, put};
pub(crate) use replace::{replace_file, reserve_disk};
pub(crate) use shipment::{DenseForm, Parcel, ParcelSink, Shipment};
pub(crate) use spool::{Scratch, Spool};

use crate::{Descriptor, Detail, Diagnostics, Error, Result, storage::Contents};

impl Contents {
    /// The arrays that the descriptor implies, ready for [`write`]. They report their progress.
    pub(crate) fn outgoing(&self) -> Vec<Outgoing<'static>> {
        let names = self.descriptor.array_types().into_iter();
        let one = |(name, dtype): (String, crate::DType)| {
            let array = self.arrays[&name].clone();
            let bits = u128::from(array.len()) * array.dtype().bits() as u128;
            Outgoing::from_array(name, dtype, (bits / dtype.bits() as u128) as u64, array)
        };
        outgoing::reported(names.map(one).collect())
    }
}

/// What a file holds.
pub(crate) enum Opened {
    /// A tensor, and the version of the files that it comes from.
    Tensor { contents: Contents, version: Option<String> },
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
    Safetensors,
    Gguf,
}

impl Kind {
    /// The container that the extension of `path` names, if it can do what `options` ask.
    pub(crate) fn for_output(path: &Path, options: &WriteOptions) -> Result<Self> {
        let refusal = |why: &str| Error::request(format!("cannot write {path:?}: {why}"));
        let refuse = |name, why| Err(refusal(why).with(Detail::Option { name }));
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        let kind = match extension.to_str() {
            Some("h5" | "hdf5") => Self::Hdf5,
            Some("npz") => Self::Npz,
            Some("zarr") => Self::Zarr,
            Some("bspnpy") => Self::Bspnpy,
            Some("json") => Self::Json,
            Some("safetensors") => Self::Safetensors,
            Some("gguf") => Self::Gguf,
            _ => {
                return Err(refusal(
                    "the extension must be .h5, .hdf5, .npz, .zarr, .bspnpy, .json or .safetensors for a \
                     container, or else .gguf, .mtx, .mtx.gz or .npy; the path of a checkpoint's \
                     folder ends in a slash, which only a string keeps in Python",
                ));
            }
        };
        kind.feature().map_or(Ok(()), |feature| feature.require(path))?;
        match (kind, options.level()) {
            (_, Some(10..)) => refuse("compress", "the compression level goes from 0 to 9"),
            (Self::Bspnpy | Self::Json | Self::Safetensors | Self::Gguf, Some(_)) => {
                refuse("compress", "only HDF5, NPZ and Zarr compress")
            }
            (Self::Npz | Self::Bspnpy | Self::Json, _) if options.group.is_some() => {
                refuse("group", "only HDF5, Zarr, safetensors and GGUF take a group")
            }
            _ => Ok(kind),
        }
    }

    fn feature(self) -> Option<feature::Feature> {
        match self {
            Self::Hdf5 => Some(feature::HDF5),
            Self::Npz => Some(feature::NPZ),
            Self::Zarr => Some(feature::ZARR),
            Self::Bspnpy => Some(feature::BSPNPY),
            Self::Safetensors => Some(feature::SAFETENSORS),
            Self::Gguf => Some(feature::GGUF),
            Self::Json => None,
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
    let kind = Kind::for_output(path, options)?;
    if options.level().is_none() {
        reserve_disk(outgoing::total_bytes(&arrays), path)?;
    }
    match kind {
        #[cfg(feature = "hdf5")]
        Kind::Hdf5 => hdf5::write(path, descriptor, arrays, options),
        #[cfg(feature = "npz")]
        Kind::Npz => npz::write(path, descriptor, arrays, options.level()),
        #[cfg(feature = "zarr")]
        Kind::Zarr => zarr::write(path, descriptor, arrays, options),
        #[cfg(feature = "bspnpy")]
        Kind::Bspnpy => bspnpy::write(path, descriptor, arrays),
        Kind::Json => json::write(path, descriptor, arrays),
        #[allow(unreachable_patterns, reason = "only a build without some container comes here")]
        _ => unreachable!(
            "`for_output` refuses a container that is not built, and the others are written whole"
        ),
    }
}

/// Writes a container of many tensors, whole or not at all.
#[cfg_attr(not(feature = "containers"), allow(unused_variables))]
pub(crate) fn write_all(path: &Path, shipment: &Shipment, options: &WriteOptions) -> Result<()> {
    match Kind::for_output(path, options)? {
        #[cfg(feature = "hdf5")]
        Kind::Hdf5 => hdf5::write_all(path, shipment, options.level()),
        #[cfg(feature = "npz")]
        Kind::Npz => npz::write_all(path, shipment, options.level()),
        #[cfg(feature = "zarr")]
        Kind::Zarr => zarr::write_all(path, shipment, options.level()),
        #[cfg(feature = "safetensors")]
        Kind::Safetensors => safetensors::write(path, shipment),
        _ => unreachable!("the caller has a container that holds many tensors"),
    }
}
