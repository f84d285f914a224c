//! What a file with many tensors holds, known from its header alone.

use std::{collections::BTreeSet, path::Path, sync::Arc};

use super::{
    fault::{broken, damaged},
    members,
    source::{FileArray, Source},
};
use crate::{
    Buffer, DType, Part, Result,
    format::array::Array,
    layout::bytes,
    storage::{Contents, import::parts},
};

/// The name of a tensor that has none: the one at a container's root.
pub(crate) const ROOT: &str = "/";

/// A file's tensors, in its order, and what it holds beside them.
#[derive(Default)]
pub(crate) struct Catalog {
    pub entries: Vec<Entry>,
    pub keys: Vec<Key>,
    pub model: Option<Arc<Model>>,
    /// The version of all the files that were opened.
    pub version: Option<String>,
}

/// A tensor that is opened on request. If it cannot be, the file's others still can.
#[derive(Clone)]
pub(crate) struct Entry {
    pub name: String,
    /// What another tool calls its packing, if it has one of those.
    pub packing: Option<String>,
    /// The arrays of a safetensors or GGUF file that it is made of.
    pub parts: Vec<Raw>,
    pub open: Arc<dyn Fn() -> Result<Contents> + Send + Sync>,
}

/// One item of a file's metadata.
#[derive(Clone)]
pub(crate) struct Key {
    pub name: String,
    pub value: KeyValue,
}

#[derive(Clone)]
pub(crate) enum KeyValue {
    Text(String),
    /// Any other type of GGUF's, as that file has it: the type's number, and then the value.
    Gguf(Buffer),
}

/// What a checkpoint's folder has beside its tensors.
pub(crate) struct Model {
    /// The text of `config.json`, if there is one.
    pub config: Option<String>,
    /// Its `quantization_config`, or null.
    pub quantization: serde_json::Value,
    pub folder: std::path::PathBuf,
    /// The folder in which the weights really lie. In a Hugging Face cache, links lead there.
    pub store: std::path::PathBuf,
    pub follow_links: bool,
    /// Whether the parts of its layers were opened as tensors of their own.
    pub is_raw: bool,
}

/// An array as a safetensors or GGUF file lists it. Its bytes lie inside the file.
#[derive(Clone)]
pub(crate) struct Raw {
    pub name: String,
    /// The file's name for its type.
    pub type_name: String,
    /// That type, if it is one of ours.
    pub dtype: Option<DType>,
    /// Its number, if it is a type of GGUF's whose size is known.
    pub ggml: Option<u32>,
    pub shape: Vec<u64>,
    pub source: Arc<Source>,
    pub offset: u64,
    pub size: u64,
}

impl Raw {
    /// Its bytes, as a container would hold elements of `dtype`.
    pub fn array(&self, dtype: DType) -> Arc<dyn Array> {
        let (bytes, dtype) = (self.source.clone(), dtype.carrier());
        let len = self.size / dtype.bytes(1) as u64;
        Arc::new(FileArray { bytes, offset: self.offset, dtype, len, big_endian: false })
    }

    /// Its type, unless that is not read.
    pub fn known_type(&self) -> Result<DType> {
        let Self { name, type_name, .. } = self;
        let unknown = || not_read(format_args!("{name:?} has the type {type_name}"));
        self.dtype.ok_or_else(unknown)
    }

    /// It alone, as a dense tensor. A type that only scales can have gives its bits.
    pub fn plain(&self) -> Result<Contents> {
        let dtype = Some(self.known_type()?).filter(|dtype| dtype.is_value()).unwrap_or(DType::U8);
        parts::dense(&self.shape, Part { dtype, array: self.array(dtype) }, false)
    }

    pub fn into_entry(self) -> Entry {
        let (name, parts) = (self.name.clone(), vec![self.clone()]);
        let packing = self.dtype.is_none().then(|| self.type_name.clone());
        Entry { name, packing, parts, open: Arc::new(move || self.plain()) }
    }
}

/// Checks that the arrays of one file have names of their own, and bytes of their own within it.
pub(super) fn check_arrays(path: &Path, arrays: &[Raw]) -> Result<()> {
    let (mut in_order, mut names, mut end) = (Vec::from_iter(arrays), BTreeSet::new(), 0);
    in_order.sort_by_key(|raw| (raw.offset, raw.size));
    for Raw { name, dtype, shape, source, offset, size, .. } in in_order {
        let fault = match () {
            () if !names.insert(name) => "two tensors have that name",
            () if dtype.is_some_and(|dtype| bytes(shape, dtype) != u128::from(*size)) => {
                "its bytes do not fit its shape"
            }
            () if *size == 0 => continue,
            () if *offset < end => "it overlaps another tensor",
            () if offset.saturating_add(*size) > source.len => "the file ends too soon",
            () => {
                end = offset + size;
                continue;
            }
        };
        return Err(damaged(format_args!("{name:?} in {path:?}"), fault));
    }
    Ok(())
}

/// The error for a sound part of a file that this library has no reader for.
pub(super) fn not_read(what: impl std::fmt::Display) -> crate::Error {
    broken("container-format", format!("{what}, which is not read"))
}

impl Catalog {
    /// The tensor of this name. Without a name, the root's or the only one.
    pub(super) fn pick(&self, name: Option<&str>) -> Result<Contents> {
        let named = self.entries.iter().find(|entry| entry.name == name.unwrap_or(ROOT));
        match (named, &self.entries[..], name) {
            (Some(entry), ..) | (_, [entry], None) => (entry.open)(),
            _ => Err(members::no_tensor(name, &self.names())),
        }
    }

    fn names(&self) -> Vec<String> {
        self.entries.iter().map(|entry| entry.name.clone()).collect()
    }

    /// Refuses to replace this catalog's file by one that has only the tensors of these `names`.
    pub(super) fn keep_others(&self, path: &Path, names: &[String]) -> Result<()> {
        let names = BTreeSet::from_iter(names);
        let is_kept = |entry: &&Entry| {
            let has_parts = entry.parts.iter().all(|part| names.contains(&part.name));
            names.contains(&entry.name) || has_parts && !entry.parts.is_empty()
        };
        let others = self.entries.iter().filter(|entry| !is_kept(entry));
        let others = Vec::from_iter(others.map(|entry| entry.name.clone()));
        members::keep_others(path, &others, "write to a new file")
    }
}

impl Key {
    pub fn text(name: impl Into<String>, text: impl Into<String>) -> Self {
        Self { name: name.into(), value: KeyValue::Text(text.into()) }
    }

    /// The keys for a file that holds only text.
    pub fn texts(keys: &[Self]) -> Vec<(String, String)> {
        #[cfg(feature = "gguf")]
        let keys = &super::gguf::keys::untyped(keys);
        let text = |key: &Self| match &key.value {
            KeyValue::Text(text) => Some((key.name.clone(), text.clone())),
            KeyValue::Gguf(_) => None,
        };
        keys.iter().filter_map(text).collect()
    }
}
