//! What a caller can ask of an output, and which files can do it.
//!
//! The command and Python only fill in these options, so all three accept and refuse the same.

use std::{path::Path, str::FromStr};

use super::Stamp;
use crate::{
    Descriptor, Detail, Device, EncodeOptions, Error, Format, Library, Result,
    format::descriptor::Provenance,
    io::{DenseForm, Kind, Outgoing, Parcel, WriteOptions, feature, mtx, saved},
};

/// How [`Tensor::save`](crate::Tensor::save) and [`save_dense`](crate::Tensor::save_dense) write.
///
/// No option is ever ignored: one that the file cannot follow is an error, whose
/// [`Detail::Option`] names it.
///
/// ```
/// use binsparse::{Format, SaveOptions};
///
/// let options = SaveOptions::new().with_format(Format::Bsr([4, 4])).with_compress(1);
/// assert!(options.check("weights.bsp.h5").is_ok());
/// assert!(options.check("weights.npy").is_err());
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SaveOptions {
    /// The new layout. With `None` it is kept, as far as the view's rank allows.
    pub format: Option<Format>,
    /// Whether sparse levels leave out stored values that equal the fill.
    pub drop_zeros: bool,
    /// Whether a matrix with a `structure` is stored in full, for readers that ignore that key.
    pub both_triangles: bool,
    /// The name that the tensor gets in an HDF5, Zarr, safetensors or GGUF file, which keeps its others.
    pub group: Option<String>,
    /// The deflate level of an HDF5, NPZ or Zarr container, from 0 (none) to 9.
    pub compress: Option<u8>,
    /// How the descriptor is spelt.
    pub stamp: Stamp,
    /// Writes the `.npz` that this library's `load_npz` reads, in place of a binsparse container.
    pub library: Option<Library>,
    /// Keys to put beside `binsparse`, which replace the tensor's own of the same name. Each value
    /// is JSON text, so that a number keeps all its digits.
    pub user_keys: Vec<(String, String)>,
    /// Where a dense output is made.
    pub device: Device,
    /// Writes a checkpoint's folder, whose quantized layers are packed for this tool.
    pub packing: Option<CheckpointPacking>,
    /// Of many tensors, the globs for those that get the format, the user's keys, `drop_zeros` and
    /// `both_triangles`. With none, all do.
    pub matching: Vec<String>,
    /// About the most bytes that a change of layout holds in memory. What is more waits in files
    /// beside the output. With `None` it is a quarter of what the process may use.
    pub memory: Option<u64>,
}

/// A way to pack a checkpoint's layers. It parses from `compressed-tensors`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CheckpointPacking {
    /// What transformers and vLLM read.
    CompressedTensors,
}

impl FromStr for CheckpointPacking {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        const NAME: &str = "compressed-tensors";
        let unknown = || Error::unknown_name("packing", name, [NAME]);
        (name == NAME).then_some(Self::CompressedTensors).ok_or_else(unknown)
    }
}

/// What the extension of an output asks for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Output {
    /// `.npy`, which holds a dense array and no descriptor.
    Array,
    MatrixMarket,
    Safetensors,
    Gguf,
    /// A checkpoint's folder.
    Folder,
    /// Any other. [`Kind::for_output`] refuses an extension that names no container.
    Container,
}

impl Output {
    pub fn of(path: &Path, options: &SaveOptions) -> Self {
        let has_slash = path.to_string_lossy().ends_with(std::path::is_separator);
        match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("npy") => Self::Array,
            Some("safetensors") => Self::Safetensors,
            Some("gguf") => Self::Gguf,
            Some("h5" | "hdf5" | "npz" | "zarr" | "bspnpy" | "json") => Self::Container,
            _ if mtx::is_named(path) => Self::MatrixMarket,
            _ if has_slash || options.packing.is_some() || path.is_dir() => Self::Folder,
            _ => Self::Container,
        }
    }
}

impl SaveOptions {
    /// The defaults, which keep all that the file can hold.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets [`format`](Self::format).
    pub fn with_format(self, format: Format) -> Self {
        Self { format: Some(format), ..self }
    }

    /// Sets [`drop_zeros`](Self::drop_zeros).
    pub fn with_drop_zeros(self, drop_zeros: bool) -> Self {
        Self { drop_zeros, ..self }
    }

    /// Sets [`both_triangles`](Self::both_triangles).
    pub fn with_both_triangles(self, both_triangles: bool) -> Self {
        Self { both_triangles, ..self }
    }

    /// Sets [`group`](Self::group).
    pub fn with_group(self, group: impl Into<String>) -> Self {
        Self { group: Some(group.into()), ..self }
    }

    /// Sets [`compress`](Self::compress).
    pub fn with_compress(self, level: u8) -> Self {
        Self { compress: Some(level), ..self }
    }

    /// Sets [`stamp`](Self::stamp).
    pub fn with_stamp(self, stamp: Stamp) -> Self {
        Self { stamp, ..self }
    }

    /// Sets [`library`](Self::library).
    pub fn with_library(self, library: Library) -> Self {
        Self { library: Some(library), ..self }
    }

    /// Adds to [`user_keys`](Self::user_keys) a `serde_json::Value`, a number, or JSON text.
    pub fn with_user_key(mut self, name: impl Into<String>, json: impl ToString) -> Self {
        self.user_keys.push((name.into(), json.to_string()));
        self
    }

    /// Sets [`device`](Self::device).
    pub fn with_device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// Sets [`packing`](Self::packing).
    pub fn with_packing(self, packing: CheckpointPacking) -> Self {
        Self { packing: Some(packing), ..self }
    }

    /// Sets [`memory`](Self::memory).
    pub fn with_memory(self, bytes: u64) -> Self {
        Self { memory: Some(bytes), ..self }
    }

    /// Adds a glob to [`matching`](Self::matching).
    pub fn with_match(mut self, glob: impl Into<String>) -> Self {
        self.matching.push(glob.into());
        self
    }

    /// Whether the file at `path` can be written with many tensors.
    pub fn holds_many(&self, path: impl AsRef<Path>) -> bool {
        let kind = || Kind::for_output(path.as_ref(), &WriteOptions::default());
        match Output::of(path.as_ref(), self) {
            Output::Array | Output::MatrixMarket => false,
            Output::Container => {
                self.library.is_none() && matches!(kind(), Ok(Kind::Hdf5 | Kind::Zarr | Kind::Npz))
            }
            Output::Safetensors | Output::Gguf | Output::Folder => true,
        }
    }

    /// Makes those checks of [`save`](crate::Tensor::save) that need no tensor, so that a program
    /// can refuse a request before it reads a large input.
    pub fn check(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let output = Output::of(path, self);
        if matches!(output, Output::Array | Output::Gguf) || self.packing.is_some() {
            return self.check_dense(path);
        }
        let on_gpu = !matches!(self.device, Device::Cpu);
        refuse_any(path, [("device", on_gpu, "only a dense output is made on a GPU")])?;
        if self.library.is_some() {
            saved::check(path, &self.container())?;
            return self.check_no_descriptor(path);
        }
        if output != Output::MatrixMarket {
            return self.check_container(path);
        }
        // A named format still says whether the file lists coordinates or is an array.
        let is_named = matches!(self.format, None | Some(Format::Named(_)));
        let only_named = "Matrix Market holds a list of entries or a dense array, not this layout";
        refuse_any(path, [("format", !is_named, only_named)])?;
        self.check_no_container(path)
    }

    /// Like [`check`](Self::check), for [`save_dense`](crate::Tensor::save_dense).
    pub fn check_dense(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        refuse_any(
            path,
            [
                ("format", self.format.is_some(), "this output is dense, and takes no format"),
                ("drop_zeros", self.drop_zeros, NO_SPARSE_LEVEL),
                ("library", self.library.is_some(), "another library's layout is a sparse .npz"),
            ],
        )?;
        let output = Output::of(path, self);
        let only_folders = "a checkpoint is a folder, so its path has no file's extension";
        refuse_any(
            path,
            [("packing", self.packing.is_some() && output != Output::Folder, only_folders)],
        )?;
        if output == Output::Gguf || self.packing.is_some() {
            let on_gpu = !matches!(self.device, Device::Cpu);
            refuse_any(path, [("device", on_gpu, "another tool's packing is made on the CPU")])?;
            self.check_no_descriptor(path)?;
        }
        match output {
            Output::Array => self.check_no_descriptor(path).and(self.check_no_container(path)),
            Output::MatrixMarket => Err(Error::request(format!(
                "cannot write {path:?}: Matrix Market is not written a band at a time; convert \
                 the tensor to it with the format `dense`"
            ))),
            _ => self.check_container(path),
        }
    }

    /// The checks for a single tensor.
    pub(super) fn check_one(&self, path: &Path) -> Result<()> {
        let is_nameless = Output::of(path, self) == Output::Folder && self.group.is_none();
        refuse_any(
            path,
            [
                (
                    "matching",
                    !self.matching.is_empty(),
                    "only one tensor is written, so there are none to choose among",
                ),
                ("group", is_nameless, "the tensors of a checkpoint need names"),
            ],
        )
    }

    fn check_container(&self, path: &Path) -> Result<()> {
        if Output::of(path, self) != Output::Folder {
            return Kind::for_output(path, &self.container()).map(drop);
        }
        feature::SAFETENSORS.require(path)?;
        let compresses = self.compress.is_some_and(|level| level > 0);
        refuse_any(path, [("compress", compresses, "only HDF5, NPZ and Zarr compress")])
    }

    fn check_no_descriptor(&self, path: &Path) -> Result<()> {
        refuse_any(
            path,
            [
                ("user_keys", !self.user_keys.is_empty(), "it has no place for the user's keys"),
                ("stamp", self.stamp != Stamp::Standard, NO_VERSION),
            ],
        )
    }

    fn check_no_container(&self, path: &Path) -> Result<()> {
        let no_levels = "only HDF5, NPZ and Zarr have compression levels; Matrix Market is \
                         compressed if its name ends in .mtx.gz";
        refuse_any(
            path,
            [
                ("group", self.group.is_some(), "it holds one tensor, which has no name"),
                ("compress", self.compress.is_some_and(|level| level > 0), no_levels),
                ("stamp", self.stamp != Stamp::Standard, NO_VERSION),
            ],
        )
    }

    /// The options that the writer of a container needs.
    pub(crate) fn container(&self) -> WriteOptions {
        WriteOptions { group: self.group.clone(), compress: self.compress }
    }

    pub(super) fn encoding(&self) -> EncodeOptions {
        let Self { drop_zeros, both_triangles, .. } = *self;
        EncodeOptions { format: self.format.clone(), drop_zeros, both_triangles }
    }

    /// A tensor with the user's keys and the stamp.
    pub(super) fn parcel<'a>(
        &self,
        mut descriptor: Descriptor,
        arrays: Vec<Outgoing<'a>>,
        dense: Option<DenseForm>,
    ) -> Result<Parcel<'a>> {
        self.add_user_keys(&mut descriptor)?;
        let text = self
            .stamp
            .text(&descriptor)
            .map_err(|error| error.with(Detail::Option { name: "stamp" }))?;
        Ok(Parcel { descriptor, text, arrays, dense })
    }

    /// Puts [`user_keys`](Self::user_keys) into a descriptor.
    pub(super) fn add_user_keys(&self, descriptor: &mut Descriptor) -> Result<()> {
        let refuse = |why: String| Error::request(why).with(Detail::Option { name: "user_keys" });
        for (name, text) in &self.user_keys {
            if name == "binsparse" {
                return Err(refuse(format!("the key {name:?} is the descriptor's own")));
            }
            let value = text.parse().map_err(|error| {
                refuse(format!("the value of the key {name:?} is not JSON, where text has double quotes: {error}"))
            })?;
            descriptor.user_keys.insert(name.clone(), value);
            descriptor.user_key_text.insert(name.clone(), text.clone());
        }
        if self.user_keys.is_empty() {
            return Ok(());
        }
        // Keys that are too long or too deep would make a file that cannot be opened.
        Descriptor::parse(&descriptor.to_text(), Provenance::Written, None).map(drop).map_err(
            |faults| {
                let why = faults.iter().next().map_or("", |fault| &fault.message);
                refuse(format!("the user's keys could not be read back: {why}"))
            },
        )
    }
}

const NO_VERSION: &str = "only a binsparse container has a version";
pub(super) const NO_SPARSE_LEVEL: &str = "a dense layout stores every zero, so none can be dropped";

/// Refuses the first of the `rules` that is broken. Each has the option's name, whether it is
/// broken, and why the file cannot follow the option.
pub(super) fn refuse_any<const N: usize>(
    path: &Path,
    rules: [(&'static str, bool, &str); N],
) -> Result<()> {
    match rules.into_iter().find(|&(_, is_broken, _)| is_broken) {
        Some((name, _, why)) => {
            let refusal = Error::request(format!("cannot write {path:?}: {why}"));
            Err(refusal.with(Detail::Option { name }))
        }
        None => Ok(()),
    }
}
