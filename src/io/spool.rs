//! Arrays that are built a band at a time, and wait beside the output if memory cannot hold them.

use std::{
    fs::File,
    io::{self, Write},
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{
    fault::at,
    replace::parent,
    revision::Revision,
    source::{FileArray, Source},
};
use crate::{
    Buffer, DType, Result,
    format::{
        array::{Array, MemoryArray},
        bits::Joiner,
    },
    storage::{ArraySlice, JoinedSlices},
    system::memory,
};

/// The room that a conversion has.
#[derive(Clone, Default)]
pub(crate) struct Scratch {
    /// The file that is being written, and the bytes that may be in memory meanwhile. Without it, the
    /// result is for memory.
    limited: Option<(PathBuf, Option<u64>)>,
}

impl Scratch {
    /// Unless the `memory` is given, it is a quarter of what the process may use.
    pub fn beside(output: &Path, memory: Option<u64>) -> Self {
        Self { limited: Some((output.into(), memory)) }
    }

    /// Whether so many `bytes` may be held at once.
    pub fn holds(&self, bytes: u128) -> bool {
        match self.limited {
            None => true,
            Some((_, Some(memory))) => bytes <= memory.into(),
            Some((_, None)) => memory::fits(bytes.saturating_mul(4)),
        }
    }

    /// The output, and the bytes of a band for it. With `None`, all is one band.
    pub fn band(&self) -> Option<(&Path, u64)> {
        /// Enough to keep all cores busy. A conversion holds a few bands at once.
        const BAND_BYTES: u64 = 16 << 20;
        let (output, memory) = self.limited.as_ref()?;
        Some((output, memory.map_or(BAND_BYTES, |memory| (memory / 8).clamp(1, BAND_BYTES))))
    }

    /// The bytes of a band, which are any number if all is one.
    pub fn band_bytes(&self) -> u64 {
        self.band().map_or(u64::MAX, |(_, bytes)| bytes)
    }
}

/// An array that grows at its end. Past the size of a band it goes to a file that has no name, and so
/// is gone however the process ends.
pub(crate) struct Spool {
    scratch: Scratch,
    held: Vec<ArraySlice>,
    file: Option<File>,
    bytes: u64,
    joiner: Joiner,
}

impl Spool {
    pub fn new(scratch: &Scratch) -> Self {
        let (scratch, joiner) = (scratch.clone(), Joiner::default());
        Self { scratch, held: Vec::new(), file: None, bytes: 0, joiner }
    }

    /// The whole bytes so far.
    pub fn len(&self) -> u64 {
        self.bytes
    }

    /// Adds the first `bits` of `data`.
    pub fn push(&mut self, data: Buffer, bits: usize) -> Result<()> {
        match self.joiner.shifted(&data, bits) {
            Some(shifted) => self.push_bytes(shifted.into()),
            None => self.push_bytes(data.slice(0..bits / 8)),
        }
    }

    fn push_bytes(&mut self, data: Buffer) -> Result<()> {
        let len = data.len();
        self.bytes += len as u64;
        self.held.extend((len > 0).then(|| ArraySlice::of(data, 8 * len)));
        let Some((output, _)) = self.scratch.band().filter(|(_, most)| self.bytes > *most) else {
            return memory::reserve(self.bytes.into(), "the stored array");
        };
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(tempfile::tempfile_in(parent(output)).map_err(at(output))?),
        };
        self.held.drain(..).try_for_each(|part| file.write_all(&part.read()?).map_err(at(output)))
    }

    /// The array, for elements of `dtype`.
    pub fn finish(mut self, dtype: DType) -> Result<Arc<dyn Array>> {
        self.push_bytes(Vec::from_iter(self.joiner.rest()).into())?;
        let Some((file, (output, _))) = self.file.zip(self.scratch.band()) else {
            return Ok(MemoryArray::shared(
                dtype,
                JoinedSlices::new(self.held)?.read()?.aligned_for(dtype.carrier())?,
            ));
        };
        let revision = Revision::of(&file.metadata().map_err(at(output))?);
        let bytes = Arc::new(Source { file, path: output.into(), len: self.bytes, revision });
        let (dtype, len) = (dtype.carrier(), self.bytes / dtype.carrier().bytes(1) as u64);
        Ok(Arc::new(FileArray { bytes, offset: 0, dtype, len, big_endian: false }))
    }
}

impl Write for Spool {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.push(bytes.to_vec().into(), 8 * bytes.len()).map_err(|error| match error {
            crate::Error::Io { source, .. } => source,
            other => io::Error::other(other),
        })?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
