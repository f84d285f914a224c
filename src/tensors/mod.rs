//! Many named tensors: those of one file, or those that are to become one.

#[cfg(feature = "safetensors")]
mod compressed;
#[cfg(feature = "gguf")]
mod gguf;
#[cfg(feature = "cubecl")]
mod gpu;
mod listing;
mod save;

use std::{collections::HashMap, fmt, path::Path, sync::Arc};

use glob::Pattern;
pub use listing::Listing;

use crate::{
    Detail, Diagnostic, Diagnostics, Error, OpenOptions, Result, Tensor, Validation,
    io::{
        self, Listed, Opened,
        catalog::{Entry, Key, Model, ROOT},
        members::no_tensor,
    },
    storage::import::repair,
    system::watch::checkpoint,
};

/// A lazy, ordered map from names to tensors, with the metadata of their file.
///
/// A tensor is opened only when it is asked for, so one that cannot be read keeps no other from
/// loading. The one at the root of a container has the name `/`.
///
/// ```
/// use binsparse::{DType, Tensors};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("model.safetensors");
/// let weight = binsparse::open("fixtures/bsr_11x37.bsp.h5")?;
/// let model = Tensors::from_iter([("a.weight", weight.clone()), ("b.weight", weight)]);
/// model.map(&["a.*"], |_, tensor| tensor.astype(DType::BF16))?.save(&path, &Default::default())?;
/// assert_eq!(binsparse::open_all(&path)?.get("a.weight")?.dtype(), DType::BF16);
/// # Ok::<(), binsparse::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Tensors {
    slots: Vec<Slot>,
    places: HashMap<String, usize>,
    keys: Vec<Key>,
    model: Option<Arc<Model>>,
    version: Option<String>,
}

#[derive(Clone)]
struct Slot {
    name: String,
    make: Arc<dyn Fn() -> Result<Tensor> + Send + Sync>,
    /// Its place in its file, while it is just as that file has it.
    entry: Option<Entry>,
}

/// Lists all the tensors of a file or a checkpoint's folder. Only headers are read.
pub fn open_all(path: impl AsRef<Path>) -> Result<Tensors> {
    OpenOptions::default().open_all(path)
}

impl OpenOptions {
    /// Like [`open_all`], with these options. With a group, that tensor is the only one.
    pub fn open_all(&self, path: impl AsRef<Path>) -> Result<Tensors> {
        Tensors::listed(io::list(path.as_ref(), self)?, self)
    }
}

/// Which names some globs choose: all of them, if there are no globs.
struct Choice(Vec<Pattern>);

impl Choice {
    /// A glob that fits none of the `tensors` is taken for a slip.
    fn new(globs: &[impl AsRef<str>], tensors: &Tensors) -> Result<Self> {
        let pattern = |glob: &str| {
            let refusal = |why| Error::request(why).with(Detail::Option { name: "matching" });
            let pattern = Pattern::new(glob)
                .map_err(|cause| refusal(format!("{glob:?} is no glob: {}", cause.msg)))?;
            let example = tensors.names().last().unwrap_or_default();
            let unused =
                || refusal(format!("no tensor's whole name matches {glob:?}; one is {example:?}"));
            tensors.names().any(|name| pattern.matches(name)).then_some(pattern).ok_or_else(unused)
        };
        globs.iter().map(|glob| pattern(glob.as_ref())).collect::<Result<_>>().map(Self)
    }

    fn has(&self, name: &str) -> bool {
        self.0.is_empty() || self.0.iter().any(|pattern| pattern.matches(name))
    }
}

impl Tensors {
    /// No tensors yet.
    pub fn new() -> Self {
        Self::default()
    }

    pub(crate) fn listed(listed: Listed, options: &OpenOptions) -> Result<Self> {
        let all = match listed {
            Listed::Many(all) => all,
            Listed::One(opened) => {
                let tensor = Tensor::opened(opened)?;
                let version = tensor.file_version().map(Into::into);
                let name = options.group.as_deref().unwrap_or(ROOT);
                return Ok(Self { version, ..Self::from_iter([(name, tensor)]) });
            }
        };
        let mut tensors =
            Self { keys: all.keys, model: all.model, version: all.version, ..Self::new() };
        for entry in all.entries {
            let (open, version, repairs) =
                (entry.open.clone(), tensors.version.clone(), options.repair);
            let make = move || {
                let contents = if repairs { repair(&open()?)? } else { open()? };
                Tensor::opened(Opened::Tensor { contents, version: version.clone() })
            };
            if tensors.contains(&entry.name) {
                let message = format!("two tensors have the name {:?}", entry.name);
                return Err(Diagnostic::error("container-damaged", message).into());
            }
            tensors.put(Slot {
                name: entry.name.clone(),
                make: Arc::new(make),
                entry: Some(entry),
            });
        }
        Ok(tensors)
    }

    /// The names, in the file's order.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.slots.iter().map(|slot| &*slot.name)
    }

    /// How many tensors there are.
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    /// Whether a tensor has this name.
    pub fn contains(&self, name: &str) -> bool {
        self.places.contains_key(name)
    }

    /// Opens one tensor. The error for a wrong name suggests the nearest.
    pub fn get(&self, name: &str) -> Result<Tensor> {
        match self.places.get(name) {
            Some(&place) => self.slots[place].open(),
            None => Err(no_tensor(Some(name), &Vec::from_iter(self.names().map(String::from)))),
        }
    }

    /// Adds a tensor at the end, or in the place of the one with that name.
    pub fn insert(&mut self, name: impl Into<String>, tensor: Tensor) {
        self.put(Slot {
            name: name.into(),
            make: Arc::new(move || Ok(tensor.clone())),
            entry: None,
        });
    }

    fn put(&mut self, slot: Slot) {
        match self.places.get(&slot.name) {
            Some(&place) => self.slots[place] = slot,
            None => {
                self.places.insert(slot.name.clone(), self.slots.len());
                self.slots.push(slot);
            }
        }
    }

    /// The same tensors, after `change` to those whose whole name matches one of the `globs`, or to
    /// all if there are none. It is called whenever such a tensor is opened.
    pub fn map(
        &self,
        globs: &[impl AsRef<str>],
        change: impl Fn(&str, Tensor) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Result<Self> {
        let (choice, change, mut changed) =
            (Choice::new(globs, self)?, Arc::new(change), self.clone());
        for slot in changed.slots.iter_mut().filter(|slot| choice.has(&slot.name)) {
            let (name, make, change) = (slot.name.clone(), slot.make.clone(), change.clone());
            (slot.make, slot.entry) = (Arc::new(move || change(&name, make()?)), None);
        }
        Ok(changed)
    }

    /// Only the tensors whose whole name matches one of the `globs`, with the same metadata.
    pub fn filter(&self, globs: &[impl AsRef<str>]) -> Result<Self> {
        let choice = Choice::new(globs, self)?;
        let mut kept = Self { slots: Vec::new(), places: HashMap::new(), ..self.clone() };
        self.slots
            .iter()
            .filter(|slot| choice.has(&slot.name))
            .for_each(|slot| kept.put(slot.clone()));
        Ok(kept)
    }

    /// The file's keys. A value of GGUF's that is no string is JSON, and `gguf.types` has its type.
    pub fn metadata(&self) -> Vec<(String, String)> {
        Key::texts(&self.keys)
    }

    /// Like [`Tensor::file_version`], for all the files that were opened.
    pub fn file_version(&self) -> Option<&str> {
        self.version.as_deref()
    }

    /// Checks every tensor, and reports the faults of all.
    pub(crate) fn validate(&self) -> Result<Validation> {
        let (mut found, mut first) = (Vec::new(), None);
        for slot in &self.slots {
            checkpoint()?;
            let checked = (slot.make)().and_then(|tensor| tensor.validate().map(|()| tensor));
            match checked {
                Ok(tensor) => {
                    found.extend_from_slice(&slot.named(tensor.warnings()));
                    first.get_or_insert_with(|| tensor.descriptor().clone());
                }
                Err(Error::Invalid(faults)) => found.extend_from_slice(&slot.named(&faults)),
                Err(other) => return Err(slot.blame(other)),
            }
        }
        let warnings = Diagnostics::from(found);
        match first {
            _ if warnings.has_errors() => Err(warnings.into()),
            Some(descriptor) => {
                Ok(Validation { descriptor, warnings, has_arrays: true, tensors: self.len() })
            }
            None => {
                Err(Diagnostic::error("container-descriptor", "the file holds no tensor").into())
            }
        }
    }
}

impl Slot {
    fn open(&self) -> Result<Tensor> {
        checkpoint()?;
        (self.make)().map_err(|error| self.blame(error))
    }

    /// A `message` that says which tensor it is about.
    fn about(&self, message: impl fmt::Display) -> String {
        let (name, message) = (format!("{:?}", self.name), message.to_string());
        if self.name == ROOT || message.contains(&name) {
            message
        } else {
            format!("{name}: {message}")
        }
    }

    fn named(&self, faults: &Diagnostics) -> Diagnostics {
        let mut faults = faults.to_vec();
        faults.iter_mut().for_each(|fault| fault.message = self.about(&fault.message));
        faults.into()
    }

    fn blame(&self, error: Error) -> Error {
        let renamed = match &error {
            Error::Invalid(faults) => return self.named(faults).into(),
            Error::Request(why) => Error::request(self.about(why)),
            Error::TooLarge(why) => Error::too_large(self.about(why)),
            _ => return error,
        };
        error.detail().cloned().into_iter().fold(renamed, Error::with)
    }
}

impl<Name: Into<String>> FromIterator<(Name, Tensor)> for Tensors {
    fn from_iter<I: IntoIterator<Item = (Name, Tensor)>>(all: I) -> Self {
        let mut tensors = Self::new();
        all.into_iter().for_each(|(name, tensor)| tensors.insert(name, tensor));
        tensors
    }
}

impl fmt::Debug for Tensors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.names()).finish()
    }
}
