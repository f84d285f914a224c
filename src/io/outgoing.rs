//! Arrays on their way to a file.

use std::{
    io::{self, Write},
    path::Path,
    sync::Arc,
};

use super::fault::at;
use crate::{DType, Error, Result, format::array::Array};

/// Pushes an array's little-endian bytes to a sink. Use [`put`] for that.
type Producer<'a> = Box<dyn FnOnce(&mut dyn Write) -> Result<()> + 'a>;

/// An array that is produced while it is written.
pub(crate) struct Outgoing<'a> {
    pub name: String,
    /// The declared type of an element. A container stores its carrier.
    pub dtype: DType,
    /// The number of elements of that type.
    pub count: u64,
    pub write: Producer<'a>,
}

impl Outgoing<'_> {
    /// All the bytes of `array`, as `count` elements of `dtype`.
    pub(crate) fn from_array(
        name: impl Into<String>,
        dtype: DType,
        count: u64,
        array: Arc<dyn Array>,
    ) -> Self {
        let write = Box::new(move |sink: &mut dyn Write| copy(&*array, sink));
        Self { name: name.into(), dtype, count, write }
    }

    pub(super) fn bytes(&self) -> Result<u64> {
        let bytes = self.dtype.checked_bytes(self.count).filter(|&bytes| bytes < 1 << 63);
        bytes.ok_or_else(|| Error::too_large(format!("{:?} is too large for a file", self.name)))
    }

    /// The number of elements of the carrier type.
    pub(super) fn carried(&self) -> Result<u64> {
        Ok(self.bytes()? / self.dtype.carrier().bytes(1) as u64)
    }

    /// Produces the bytes, and checks their number.
    pub(super) fn stream(self, path: &Path, sink: &mut dyn Write) -> Result<()> {
        let mut counted = Counted { sink, left: self.bytes()? };
        (self.write)(&mut counted).map_err(|error| match error {
            Error::Io { path: none, source } if none.as_os_str().is_empty() => at(path)(source),
            other => other,
        })?;
        match counted.left {
            0 => Ok(()),
            left => Err(Error::request(format!("{:?} ends {left} bytes too soon", self.name))),
        }
    }

    /// Hands `take` the bytes and their offset, in multiples of `unit` except at the end. Only
    /// what is left over between two pieces is copied.
    pub(super) fn stream_units(
        self,
        path: &Path,
        unit: usize,
        take: impl FnMut(u64, &[u8]) -> io::Result<()>,
    ) -> Result<()> {
        let mut units = Units { unit, offset: 0, held: Vec::new(), take };
        self.stream(path, &mut units)?;
        if units.held.is_empty() {
            return Ok(());
        }
        (units.take)(units.offset, &units.held).map_err(at(path))
    }
}

/// Writes to a producer's sink. [`Outgoing::stream`] puts the path in the error.
pub(crate) fn put(sink: &mut dyn Write, bytes: &[u8]) -> Result<()> {
    sink.write_all(bytes).map_err(at(Path::new("")))
}

fn copy(array: &dyn Array, sink: &mut dyn Write) -> Result<()> {
    const PIECE: usize = 1 << 20;
    if let Some(bytes) = array.in_memory() {
        return bytes.chunks(8 * PIECE).try_for_each(|piece| put(sink, piece));
    }
    let size = array.dtype().bytes(1);
    let batch = PIECE * rayon::current_num_threads().max(4) / size;
    let mut buffer = vec![0; size * array.len().min(batch as u64) as usize];
    for start in (0..array.len()).step_by(batch) {
        let bytes = &mut buffer[..size * (array.len() - start).min(batch as u64) as usize];
        array.read_in_parallel(start, bytes)?;
        put(sink, bytes)?;
    }
    Ok(())
}

struct Counted<'a> {
    sink: &'a mut dyn Write,
    left: u64,
}

impl Write for Counted<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let left = self.left.checked_sub(bytes.len() as u64);
        self.left = left.ok_or_else(|| io::Error::other("an array is longer than declared"))?;
        self.sink.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Units<F> {
    unit: usize,
    offset: u64,
    held: Vec<u8>,
    take: F,
}

impl<F: FnMut(u64, &[u8]) -> io::Result<()>> Write for Units<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.held.is_empty() && bytes.len() >= self.unit {
            let whole = bytes.len() - bytes.len() % self.unit;
            (self.take)(self.offset, &bytes[..whole])?;
            self.offset += whole as u64;
            return Ok(whole);
        }
        let count = bytes.len().min(self.unit - self.held.len());
        self.held.extend_from_slice(&bytes[..count]);
        if self.held.len() == self.unit {
            (self.take)(self.offset, &self.held)?;
            self.offset += self.unit as u64;
            self.held.clear();
        }
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
