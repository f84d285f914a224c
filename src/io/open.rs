//! Opens any file by its content: binsparse containers, and other libraries' formats.

use std::{path::Path, sync::Arc};

use super::{
    Contents, Opened,
    catalog::Catalog,
    directory::Directory,
    fault::{at, changed},
    identify::{self, Folder, Found},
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

/// What a file holds.
#[expect(clippy::large_enum_variant, reason = "it is only returned")]
pub(crate) enum Listed {
    One(Opened),
    Many(Catalog),
}

impl From<Contents> for Listed {
    fn from(contents: Contents) -> Self {
        Self::One(Opened::Tensor { contents, version: None })
    }
}

/// Opens one tensor of a file or directory. Of a binsparse container, it reads no array data unless
/// it repairs.
pub(crate) fn open(path: &Path, options: &OpenOptions) -> Result<Opened> {
    let listed = read(path, options, false);
    // A container with just one tensor needs no name for it.
    if let (Err(Error::Invalid(faults)), None) = (&listed, &options.group)
        && let Some([only]) = faults.first().map(|fault| fault.groups())
    {
        return open(path, &options.clone().with_group(only));
    }
    let opened = match listed? {
        Listed::One(opened) => opened,
        Listed::Many(all) => {
            Opened::Tensor { contents: all.pick(options.group.as_deref())?, version: all.version }
        }
    };
    repaired(opened, options)
}

/// Like [`open`], but lists all the tensors unless the options name one, or the file has no names.
pub(crate) fn list(path: &Path, options: &OpenOptions) -> Result<Listed> {
    match options.group {
        Some(_) => open(path, options).map(Listed::One),
        None => match read(path, options, true)? {
            Listed::One(opened) => repaired(opened, options).map(Listed::One),
            many => Ok(many),
        },
    }
}

fn repaired(opened: Opened, options: &OpenOptions) -> Result<Opened> {
    match opened {
        Opened::Tensor { contents, version } if options.repair => {
            Ok(Opened::Tensor { contents: repair(&contents)?, version })
        }
        opened => Ok(opened),
    }
}

/// HDF5 and Zarr can go straight to one group, and are only searched if the caller `wants_all`.
fn read(path: &Path, options: &OpenOptions, wants_all: bool) -> Result<Listed> {
    if options.descriptor.is_none() && !options.arrays.is_empty() {
        let refusal = Error::request("the names of arrays need a descriptor that has them");
        return Err(refusal.with(Detail::Option { name: "descriptor" }));
    }
    let attempt = || match path.is_dir() {
        true => read_directory(path, options, wants_all),
        false => {
            let (source, mut version) = (Arc::new(Source::open(path)?), Version::default());
            version.add(&source.revision);
            let listed = source.vouch(read_file(&source, options, wants_all));
            versioned(listed, version.token(), path, options)
        }
    };
    // Another program may have put a whole new output in place just then.
    let is_final = |outcome: &Result<Listed>| !matches!(outcome, Err(Error::Changed { .. }));
    (1..ATTEMPTS).map(|_| attempt()).find(is_final).unwrap_or_else(attempt)
}

#[cfg_attr(not(feature = "hdf5"), expect(unused_variables))]
fn read_file(source: &Arc<Source>, options: &OpenOptions, wants_all: bool) -> Result<Listed> {
    let (path, group) = (&source.path, options.group.as_deref());
    let found = identify::file(source)?;
    found.feature().map_or(Ok(()), |feature| feature.require(path))?;
    Ok(match found {
        found if options.descriptor.is_some() => described_file(found, source, options)?.into(),
        #[cfg(feature = "hdf5")]
        Found::Hdf5 if wants_all => super::hdf5::list(source)?,
        #[cfg(feature = "hdf5")]
        Found::Hdf5 => super::hdf5::open(source, group)?.into(),
        #[cfg(feature = "gguf")]
        Found::Gguf => Listed::Many(super::gguf::open(source, options.raw)?),
        #[cfg(feature = "safetensors")]
        Found::Safetensors => Listed::Many(super::checkpoint::open_file(source, options)?),
        #[cfg(feature = "safetensors")]
        Found::SafetensorsIndex => Listed::Many(super::checkpoint::open_index(source, options)?),
        #[cfg(feature = "npz")]
        Found::Zip => match super::npz::open(source)? {
            Listed::One(_) if group.is_some() => return Err(no_groups(path)),
            listed => listed,
        },
        _ if group.is_some() => return Err(no_groups(path)),
        Found::Json => Listed::One(json::parse(&source.text()?)?),
        Found::Npy => {
            let array = Npy::open(source, source.clone())?;
            parts::dense(&array.shape, Part::lazy(&array)?, array.fortran)?.into()
        }
        #[cfg(feature = "matrix-market")]
        Found::MatrixMarket => super::mtx::open(source)?.into(),
        #[cfg(feature = "matrix-market")]
        Found::Frostt => super::mtx::frostt::open(source)?.into(),
        #[allow(unreachable_patterns, reason = "only a build without some container comes here")]
        _ => unreachable!("a container that is not built has been refused"),
    })
}

#[allow(unused_variables, reason = "a build may have none of these containers")]
fn described_file(found: Found, source: &Arc<Source>, options: &OpenOptions) -> Result<Contents> {
    match found {
        #[cfg(feature = "hdf5")]
        Found::Hdf5 => super::hdf5::open_described(source, options),
        #[cfg(feature = "npz")]
        Found::Zip => super::npz::open_described(source, options),
        #[cfg(feature = "safetensors")]
        Found::Safetensors => super::safetensors::open_described(source, options),
        _ => Err(no_named_arrays(&source.path)),
    }
}

fn no_named_arrays(path: &Path) -> Error {
    let why = "only HDF5, Zarr, NPZ and one safetensors file are read under a descriptor of yours";
    Error::request(format!("cannot read {path:?}: {why}"))
        .with(Detail::Option { name: "descriptor" })
}

#[cfg_attr(not(feature = "zarr"), expect(unused_variables))]
fn read_directory(path: &Path, options: &OpenOptions, wants_all: bool) -> Result<Listed> {
    // Some files are opened later, when the working directory may be another.
    let root = std::path::absolute(path).map_err(at(path))?;
    let directory = Directory::new(options.follow_links);
    let listed = match identify::folder(path)? {
        Folder::Checkpoint | Folder::Bspnpy if options.descriptor.is_some() => {
            Err(no_named_arrays(path))
        }
        #[cfg(feature = "zarr")]
        Folder::Zarr if options.descriptor.is_some() => {
            super::zarr::open_described(&directory, &root, options).map(Into::into)
        }
        #[cfg(feature = "zarr")]
        Folder::Zarr if wants_all => super::zarr::list(&directory, &root),
        #[cfg(feature = "zarr")]
        Folder::Zarr => {
            super::zarr::open(&directory, &root, options.group.as_deref()).map(Into::into)
        }
        #[cfg(not(feature = "zarr"))]
        Folder::Zarr => Err(super::feature::ZARR.missing(&root)),
        #[cfg(feature = "safetensors")]
        Folder::Checkpoint => super::checkpoint::open_folder(path, options).map(Listed::Many),
        #[cfg(not(feature = "safetensors"))]
        Folder::Checkpoint => Err(super::feature::SAFETENSORS.missing(&root)),
        Folder::Bspnpy if options.group.is_some() => Err(no_groups(path)),
        #[cfg(feature = "bspnpy")]
        Folder::Bspnpy => super::bspnpy::open(&directory, &root).map(Into::into),
        #[cfg(not(feature = "bspnpy"))]
        Folder::Bspnpy => Err(super::feature::BSPNPY.missing(&root)),
    };
    versioned(listed, directory.version()?, path, options)
}

/// What was listed, with its own version or else the one that was `found`, unless the options insist
/// on another. A fault that a change explains is reported as that change.
fn versioned(
    listed: Result<Listed>,
    found: String,
    path: &Path,
    options: &OpenOptions,
) -> Result<Listed> {
    let is_other = |found: &String| options.version.as_ref().is_some_and(|wanted| wanted != found);
    let mut listed = match listed {
        Err(Error::Invalid(_) | Error::Request(_)) if is_other(&found) => {
            return Err(changed(path));
        }
        listed => listed?,
    };
    match &mut listed {
        Listed::One(Opened::Tensor { version, .. }) | Listed::Many(Catalog { version, .. }) => {
            if is_other(version.get_or_insert(found)) {
                Err(changed(path))
            } else {
                Ok(listed)
            }
        }
        _ if is_other(&found) => Err(changed(path)),
        _ => Ok(listed),
    }
}

fn no_groups(path: &Path) -> Error {
    Error::request(format!("{path:?} has no groups; it holds one tensor, which has no name"))
        .with(Detail::Option { name: "group" })
}
