//! Arrays on their way to a file.

use std::{
    cell::Cell,
    io::{self, Write},
    path::Path,
    rc::Rc,
    sync::Arc,
};

use super::fault::{at, checkpoint};
use crate::{DType, Error, Result, format::array::Array, system::watch};

/// The bytes that are written between two checkpoints.
const STEP: usize = 16 << 20;
/// The same for each thread that compresses them: under a second's work even at libdeflate's slowest.
const COMPRESSED_STEP: usize = 8 << 20;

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
        let write =
            Box::new(move |sink: &mut dyn Write| for_each_piece(&*array, |piece| put(sink, piece)));
        Self { name: name.into(), dtype, count, write }
    }

    /// A few whole elements of `dtype`.
    #[cfg(feature = "npz")]
    pub(super) fn from_bytes(name: &str, dtype: DType, bytes: Vec<u8>) -> Self {
        let count = (bytes.len() / dtype.bytes(1)) as u64;
        Self { name: name.into(), dtype, count, write: Box::new(move |sink| put(sink, &bytes)) }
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
    pub(crate) fn stream(self, path: &Path, sink: &mut dyn Write) -> Result<()> {
        self.stream_in_steps(path, sink, STEP)
    }

    pub(super) fn stream_in_steps(
        self,
        path: &Path,
        sink: &mut dyn Write,
        step: usize,
    ) -> Result<()> {
        let mut counted = Counted { sink, left: self.bytes()?, step };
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
        // Those who take units share them among all threads.
        let step = (COMPRESSED_STEP * rayon::current_num_threads()).next_multiple_of(unit);
        self.stream_in_steps(path, &mut units, step)?;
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

/// The bytes of all the `arrays`.
pub(super) fn total_bytes<'a>(arrays: impl IntoIterator<Item = &'a Outgoing<'a>>) -> u128 {
    let bits = |array: &Outgoing| u128::from(array.count) * array.dtype.bits() as u128;
    arrays.into_iter().map(|array| bits(array).div_ceil(8)).sum()
}

/// The same arrays, which tell the watcher how many of all their bytes are written.
pub(super) fn reported(arrays: Vec<Outgoing<'static>>) -> Vec<Outgoing<'static>> {
    struct Reporting<'a> {
        sink: &'a mut dyn Write,
        done: Rc<Cell<u64>>,
        total: u64,
    }

    impl Write for Reporting<'_> {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            let written = self.sink.write(bytes)?;
            self.done.update(|done| done + written as u64);
            watch::report(self.done.get(), self.total);
            Ok(written)
        }

        fn flush(&mut self) -> io::Result<()> {
            self.sink.flush()
        }
    }

    let (total, done) = (total_bytes(&arrays).try_into().unwrap_or(u64::MAX), Rc::default());
    let wrap = |Outgoing { name, dtype, count, write }| {
        let done = Rc::clone(&done);
        let write =
            Box::new(move |sink: &mut dyn Write| write(&mut Reporting { sink, done, total }));
        Outgoing { name, dtype, count, write }
    };
    arrays.into_iter().map(wrap).collect()
}

/// Hands `take` all the bytes of `array`, in pieces of whole elements.
pub(crate) fn for_each_piece(
    array: &dyn Array,
    mut take: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    const PIECE: usize = 1 << 20;
    if let Some(bytes) = array.in_memory() {
        return bytes.chunks(8 * PIECE).try_for_each(take);
    }
    let size = array.dtype().bytes(1);
    let batch = PIECE * rayon::current_num_threads().max(4) / size;
    let mut buffer = vec![0; size * array.len().min(batch as u64) as usize];
    for start in (0..array.len()).step_by(batch) {
        let bytes = &mut buffer[..size * (array.len() - start).min(batch as u64) as usize];
        array.read_in_parallel(start, bytes)?;
        take(bytes)?;
    }
    Ok(())
}

/// Passes on at most `step` bytes at a time, with a checkpoint before each.
struct Counted<'a> {
    sink: &'a mut dyn Write,
    left: u64,
    step: usize,
}

impl Write for Counted<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        checkpoint()?;
        let bytes = &bytes[..bytes.len().min(self.step)];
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
