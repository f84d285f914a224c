//! Tensors from files.

use std::path::Path;

use super::Tensor;
use crate::{
    Descriptor, Diagnostics, Error, Result,
    io::{self, Opened},
};

/// Opens the tensor in a file of any known kind. Checks the descriptor and the arrays' types and
/// lengths; the data of a binsparse container is not read.
pub fn open(path: impl AsRef<Path>) -> Result<Tensor> {
    open_group(path, None)
}

/// Like [`open`], for the tensor in a group of an HDF5 or Zarr container.
pub fn open_group(path: impl AsRef<Path>, group: Option<&str>) -> Result<Tensor> {
    Tensor::opened(io::open(path.as_ref(), group)?)
}

/// What a valid file holds.
#[derive(Clone, Debug)]
pub struct Validation {
    /// Its descriptor.
    pub descriptor: Descriptor,
    /// The dialects that it uses.
    pub warnings: Diagnostics,
    /// False for a JSON descriptor without arrays, which is checked alone.
    pub has_arrays: bool,
}

/// Checks a file's descriptor and all its data. A broken file gives [`Error::Invalid`].
pub fn validate(path: impl AsRef<Path>, group: Option<&str>) -> Result<Validation> {
    match io::open(path.as_ref(), group)? {
        Opened::DescriptorOnly(descriptor, warnings) => {
            Ok(Validation { descriptor, warnings, has_arrays: false })
        }
        Opened::Tensor(contents) => {
            Tensor::from_contents(contents.clone())?.validate()?;
            Ok(Validation {
                descriptor: contents.descriptor,
                warnings: contents.warnings,
                has_arrays: true,
            })
        }
    }
}

impl Tensor {
    pub(crate) fn opened(opened: Opened) -> Result<Self> {
        match opened {
            Opened::Tensor(contents) => Self::from_contents(contents),
            Opened::DescriptorOnly(..) => Err(Error::request(
                "the file has a descriptor but no \"arrays\", so it holds no tensor",
            )),
        }
    }
}
