//! Writes many tensors to one file, in one pass and one tensor at a time.

use std::{ops::Range, path::Path};

use super::{Choice, Tensors};
use crate::{
    Detail, Error, OpenOptions, Result, SaveOptions, Tensor,
    io::{self, ParcelSink, Shipment, catalog::ROOT, members::unreadable, revision::Revision},
    system::watch,
    tensor::save::Output,
};

/// One call to write some tensors.
pub(super) struct Job<'a> {
    pub tensors: &'a Tensors,
    pub path: &'a Path,
    options: &'a SaveOptions,
    /// The tensors that the options' layout is for, and whether it is the dense one.
    choice: Choice,
    is_dense: bool,
    /// Each tensor's share of the progress.
    shares: Vec<Range<u64>>,
}

impl Tensors {
    /// Checks the tensors and writes them, whole or not at all, with the metadata of their file.
    ///
    /// The path is that of a `.safetensors`, `.gguf`, HDF5, Zarr or NPZ file, or of a checkpoint's
    /// folder, which ends in a slash. Memory is needed for one tensor at most.
    pub fn save(&self, path: impl AsRef<Path>, options: &SaveOptions) -> Result<()> {
        let path = path.as_ref();
        options.check(path)?;
        let refusal = |why: &str| Error::request(format!("cannot write {path:?}: {why}"));
        if self.names().eq([ROOT]) && self.keys.is_empty() {
            return self.get(ROOT)?.save(path, options);
        } else if !options.holds_many(path) {
            return Err(refusal(
                "it holds one tensor; many go into .safetensors, .gguf, .h5, .zarr or .npz",
            ));
        } else if options.group.is_some() {
            return Err(
                refusal("each tensor has its own name").with(Detail::Option { name: "group" })
            );
        }
        self.write(path, options, false, None)
    }

    /// Writes one tensor to a file that is only ever written whole. With a group, the file's other
    /// tensors are written again.
    pub(crate) fn save_one(
        tensor: &Tensor,
        path: &Path,
        options: &SaveOptions,
        is_dense: bool,
    ) -> Result<()> {
        let (revision, mut options) = (Revision::at(path), options.clone());
        let Some(name) = options.group.take() else {
            return Self::from_iter([(ROOT, tensor.clone())]).write(path, &options, is_dense, None);
        };
        let is_file = revision.is_some_and(|old| old.len > 0) && path.is_file();
        let old = is_file.then(|| OpenOptions::new().with_raw(true).open_all(path));
        let mut all = old.transpose().map_err(unreadable(path))?.unwrap_or_default();
        let whole = is_file.then(|| crate::open_all(path).ok()).flatten().unwrap_or_default();
        let entry = whole.places.get(&name).and_then(|&place| whole.slots[place].entry.as_ref());
        if entry.is_some_and(|old| old.packing.is_some() && old.parts.len() > 1) {
            return Err(Error::request(format!(
                "cannot replace {name:?} alone in {path:?}, where it is a layer of several parts; \
                 convert the whole model, and choose the tensor with a glob"
            )));
        }
        all.insert(&name, tensor.clone());
        options.matching = vec![glob::Pattern::escape(&name)];
        all.write(path, &options, is_dense, is_file.then_some(revision))
    }

    fn write(
        &self,
        path: &Path,
        options: &SaveOptions,
        is_dense: bool,
        extends: Option<Option<Revision>>,
    ) -> Result<()> {
        let output = Output::of(path, options);
        // Opening each tensor first finds most faults before anything is written.
        let (mut shares, mut end) = (Vec::new(), 0_u64);
        for slot in &self.slots {
            let size = match slot.copied_to(output) {
                Some(parts) => parts.iter().map(|part| part.size).sum(),
                None => slot.open()?.descriptor().stored_values,
            };
            shares.push(end..end.saturating_add(size));
            end = end.saturating_add(size);
        }
        let choice = Choice::new(&options.matching, self)?;
        let job = Job { tensors: self, path, options, choice, is_dense, shares };
        let produce = |index, sink: ParcelSink| {
            job.with_tensor(index, |tensor| job.parcel(index, tensor, sink))
        };
        let names = self.names().map(String::from).collect();
        // This key names the type that most tensors have. Without it, llama.cpp counts them itself.
        let is_changed = self.slots.iter().any(|slot| slot.entry.is_none());
        let keys = self.keys.iter().filter(|key| !is_changed || key.name != "general.file_type");
        let keys = Vec::from_iter(keys.cloned());
        let shipment = Shipment { names, keys: &keys, extends, produce: &produce };
        match output {
            #[cfg(feature = "gguf")]
            Output::Gguf => super::gguf::write(&job, shipment),
            #[cfg(feature = "safetensors")]
            Output::Folder => super::compressed::write_folder(&job, shipment, options.packing),
            _ => io::write_all(path, &shipment, &options.container()),
        }
    }
}

impl super::Slot {
    /// The parts that go to the `output` byte for byte, whether or not they can be read.
    pub(super) fn copied_to(&self, output: Output) -> Option<&[io::catalog::Raw]> {
        let parts = &self.entry.as_ref().filter(|_| output == Output::Gguf)?.parts;
        (!parts.is_empty() && parts.iter().all(|part| part.ggml.is_some())).then_some(parts)
    }
}

impl Job<'_> {
    /// Takes later reports of progress to be about the tensor with this `index`.
    pub fn begin(&self, index: usize) {
        watch::begin_part(
            self.shares[index].clone(),
            self.shares.last().map_or(0, |last| last.end),
        );
    }

    /// Does `work` on one tensor, which lives only meanwhile. An error names it.
    pub fn with_tensor<T>(
        &self,
        index: usize,
        work: impl FnOnce(&Tensor) -> Result<T>,
    ) -> Result<T> {
        let slot = &self.tensors.slots[index];
        self.begin(index);
        work(&slot.open()?).map_err(|error| slot.blame(error))
    }

    pub fn parcel(&self, index: usize, tensor: &Tensor, sink: ParcelSink) -> Result<()> {
        let Self { path, options, .. } = *self;
        let wants_rows = Output::of(path, options) != Output::Container;
        if !self.choice.has(&self.tensors.slots[index].name) {
            let others = SaveOptions {
                compress: options.compress,
                stamp: options.stamp.clone(),
                ..SaveOptions::new()
            };
            tensor.parcel(path, &others, wants_rows, sink)
        } else if self.is_dense {
            tensor.dense_parcel(path, options, sink)
        } else {
            tensor.parcel(path, options, wants_rows, sink)
        }
    }
}
