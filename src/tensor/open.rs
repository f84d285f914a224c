//! Tensors from files.

use std::{path::Path, sync::Arc};

use super::{Origin, Tensor};
use crate::{
    Descriptor, Diagnostics, Error, Result, Tensors,
    io::{self, Listed, Opened},
};

/// How a file is opened.
///
/// ```
/// use binsparse::OpenOptions;
///
/// let options = OpenOptions::new().with_follow_links(true);
/// let tensor = options.open("fixtures/bsr_11x37.npy")?;
///
/// // Later, or in another process: the same data, or `Error::Changed`.
/// let version = tensor.file_version().map(String::from);
/// options.with_version(version).open("fixtures/bsr_11x37.npy")?;
/// # Ok::<(), binsparse::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct OpenOptions {
    /// The tensor's name in a file that has many: its group, in HDF5 and Zarr.
    pub group: Option<String>,
    /// Whether symbolic links inside a `.zarr` or `.bspnpy` directory are followed, as DVC and
    /// git-annex need. A link can lead to any file that this process may read.
    pub follow_links: bool,
    /// Whether unsorted indices are sorted and duplicates summed, as by [`Tensor::repaired`]. All
    /// indices are then read on opening. The file stays as it is.
    pub repair: bool,
    /// Whether the parts of a checkpoint's packed layers are tensors of their own, and GGUF's blocks
    /// are bytes.
    pub raw: bool,
    /// The JSON of a descriptor for arrays that have none, in HDF5, Zarr, NPZ or safetensors.
    pub descriptor: Option<String>,
    /// The file's names for that descriptor's arrays, below the [`group`](Self::group). An array that
    /// is not here has its own name.
    pub arrays: std::collections::BTreeMap<String, String>,
    /// The [`file_version`](Tensor::file_version) of an earlier tensor from the same path and group.
    /// If the file has another by now, opening fails with [`Error::Changed`].
    pub version: Option<String>,
}

impl OpenOptions {
    /// The options of a plain [`open`].
    pub fn new() -> Self {
        Self::default()
    }

    /// The same with this [`group`](Self::group).
    pub fn with_group(self, group: impl Into<String>) -> Self {
        Self { group: Some(group.into()), ..self }
    }

    /// The same with [`follow_links`](Self::follow_links) set.
    pub fn with_follow_links(self, follow_links: bool) -> Self {
        Self { follow_links, ..self }
    }

    /// The same with [`repair`](Self::repair) set.
    pub fn with_repair(self, repair: bool) -> Self {
        Self { repair, ..self }
    }

    /// The same with [`raw`](Self::raw) set.
    pub fn with_raw(self, raw: bool) -> Self {
        Self { raw, ..self }
    }

    /// The same with this [`descriptor`](Self::descriptor).
    pub fn with_descriptor(self, json: impl Into<String>) -> Self {
        Self { descriptor: Some(json.into()), ..self }
    }

    /// The same with one more of the [`arrays`](Self::arrays).
    pub fn with_array(mut self, ours: impl Into<String>, theirs: impl Into<String>) -> Self {
        self.arrays.insert(ours.into(), theirs.into());
        self
    }

    /// The same with this [`version`](Self::version).
    pub fn with_version(self, version: Option<String>) -> Self {
        Self { version, ..self }
    }
    /// Like [`open`], with these options.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Tensor> {
        Tensor::opened(io::open(path.as_ref(), self)?)
    }

    /// Like [`validate`], with these options.
    pub fn validate(&self, path: impl AsRef<Path>) -> Result<Validation> {
        match io::list(path.as_ref(), self)? {
            Listed::One(Opened::DescriptorOnly(descriptor, warnings)) => {
                Ok(Validation { descriptor, warnings, has_arrays: false, tensors: 1 })
            }
            listed => Tensors::listed(listed, self)?.validate(),
        }
    }

    pub(crate) fn for_group(group: Option<&str>) -> Self {
        Self { group: group.map(Into::into), ..Self::default() }
    }
}

/// Opens the tensor in a file of any known kind. Checks the descriptor and the arrays' types and
/// lengths; the data of a binsparse container is not read.
///
/// The tensor is a snapshot. If its file changes later, a read gives the old values or
/// [`Error::Changed`].
pub fn open(path: impl AsRef<Path>) -> Result<Tensor> {
    OpenOptions::default().open(path)
}

/// Like [`open`], for the tensor of this name in a file that has many.
pub fn open_group(path: impl AsRef<Path>, group: Option<&str>) -> Result<Tensor> {
    OpenOptions::for_group(group).open(path)
}

/// What a valid file holds.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Validation {
    /// The descriptor of its first tensor.
    pub descriptor: Descriptor,
    /// The dialects that it uses.
    pub warnings: Diagnostics,
    /// False for a JSON descriptor without arrays, which is checked alone.
    pub has_arrays: bool,
    /// How many tensors were checked.
    pub tensors: usize,
}

/// Checks the descriptor and all the data of a file's tensors, or of the one in `group`. A broken file gives [`Error::Invalid`].
pub fn validate(path: impl AsRef<Path>, group: Option<&str>) -> Result<Validation> {
    OpenOptions::for_group(group).validate(path)
}

impl Tensor {
    pub(crate) fn opened(opened: Opened) -> Result<Self> {
        let Opened::Tensor { contents, version } = opened else {
            let message = "the file has a descriptor but no \"arrays\", so it holds no tensor";
            return Err(Error::request(message));
        };
        let mut tensor = Self::from_contents(contents)?;
        if let Some(Origin::Stored(stored)) = Arc::get_mut(&mut tensor.origin) {
            stored.file_version = version;
        }
        Ok(tensor)
    }

    /// A token for the version of the file, or of all the files of a directory, that this tensor or
    /// view was opened from. It is `None` for a tensor that was built in memory.
    ///
    /// Every write to the file gives it another token, and so does a change of its name, links or
    /// permissions. [`OpenOptions::version`] insists on one.
    pub fn file_version(&self) -> Option<&str> {
        self.stored().file_version.as_deref()
    }
}
