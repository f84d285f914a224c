//! Reading ranges of data that is stored in compressed chunks.

use std::{
    collections::VecDeque,
    sync::{
        Arc, Mutex, PoisonError,
        mpsc::{RecvTimeoutError, channel},
    },
    thread,
    time::Duration,
};

use super::source::Bytes;
use crate::{
    Buffer, Error, Result,
    format::array::Chunking,
    system::{memory, watch::checkpoint},
};

/// A chunk of this many bytes can take a noticeable time to decode.
const SLOW_CHUNK: u64 = 32 << 20;

/// Decodes one chunk. It must not call rayon: other threads wait for it, and a stolen task could
/// wait for the chunk that its own thread is decoding.
pub(super) trait Decoder: Send + Sync + 'static {
    /// Fills `out`, which is shorter than a chunk only for the last one.
    fn decode(&self, index: u64, out: &mut [u8]) -> Result<()>;

    /// The names of the filters and codecs, in the order in which a writer applies them.
    fn codecs(&self) -> Vec<String>;
}

/// The first thread that needs a chunk decodes it under this lock, and the others wait.
type Slot = Arc<Mutex<Option<Buffer>>>;

/// Whole chunks go straight to the reader. Those that a read cuts are kept for the next read.
pub(super) struct Chunked<D> {
    decoder: Arc<D>,
    len: u64,
    chunk: u64,
    /// The most recently used comes first.
    recent: Mutex<VecDeque<(u64, Slot)>>,
}

impl<D: Decoder> Chunked<D> {
    /// `len` bytes in chunks of `chunk` bytes.
    pub(super) fn new(decoder: D, len: u64, chunk: u64) -> Self {
        Self { decoder: Arc::new(decoder), len, chunk, recent: Mutex::default() }
    }

    fn capacity(&self) -> usize {
        const BUDGET: u64 = 32 << 20;
        // With fewer slots than threads, they would evict each other's chunks.
        let least = rayon::current_num_threads() + 1;
        ((BUDGET / self.chunk) as usize).clamp(least, 4 * least + 32)
    }

    fn slot(&self, index: u64, insert: bool) -> Option<Slot> {
        let mut recent = self.recent.lock().unwrap_or_else(PoisonError::into_inner);
        let entry = match recent.iter().position(|(held, _)| *held == index) {
            Some(position) => recent.remove(position)?,
            None if insert => (index, Slot::default()),
            None => return None,
        };
        let slot = entry.1.clone();
        recent.push_front(entry);
        recent.truncate(self.capacity());
        Some(slot)
    }

    fn decoded(&self, slot: &Slot, index: u64, size: u64) -> Result<Buffer> {
        let mut held = slot.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(chunk) = &*held {
            return Ok(chunk.clone());
        }
        let decoder = self.decoder.clone();
        let decode =
            move || Buffer::overwrite(size, "a compressed chunk", |out| decoder.decode(index, out));
        if size < SLOW_CHUNK {
            return Ok(held.insert(decode()?).clone());
        }
        let cached = u128::from(self.chunk) * self.capacity() as u128;
        memory::reserve(cached.min(self.len.into()), "the chunks that are read at once")?;
        Ok(held.insert(abandon_if_cancelled(decode)?).clone())
    }
}

/// A codec cannot be interrupted, so it runs on a thread that a cancelled read leaves behind.
fn abandon_if_cancelled(
    decode: impl FnOnce() -> Result<Buffer> + Send + 'static,
) -> Result<Buffer> {
    checkpoint()?;
    let (finished, outcome) = channel();
    let worker = thread::Builder::new().spawn(move || drop(finished.send(decode())));
    let worker = worker.map_err(Error::no_thread)?;
    loop {
        match outcome.recv_timeout(Duration::from_millis(50)) {
            Ok(chunk) => return chunk,
            Err(RecvTimeoutError::Timeout) => checkpoint()?,
            Err(RecvTimeoutError::Disconnected) => {
                std::panic::resume_unwind(worker.join().expect_err("only a panic sends nothing"))
            }
        }
    }
}

impl<D: Decoder> Bytes for Chunked<D> {
    fn read_at(&self, mut offset: u64, mut out: &mut [u8]) -> Result<()> {
        while !out.is_empty() {
            checkpoint()?;
            let (index, skip) = (offset / self.chunk, offset % self.chunk);
            let size = self.chunk.min(self.len - index * self.chunk);
            let count = (size - skip).min(out.len() as u64);
            let part = out.split_off_mut(..count as usize).expect("no more than is left");
            match self.slot(index, count < size) {
                Some(slot) => {
                    let chunk = self.decoded(&slot, index, size)?;
                    part.copy_from_slice(&chunk[skip as usize..][..part.len()]);
                }
                None => self.decoder.decode(index, part)?,
            }
            offset += count;
        }
        Ok(())
    }

    fn chunking(&self, size: u64) -> Chunking {
        let elements = (self.chunk != self.len).then_some(self.chunk / size);
        Chunking { elements, codecs: self.decoder.codecs() }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

    use rayon::prelude::*;

    use super::*;

    #[derive(Default)]
    struct Counting(AtomicU64);

    impl Decoder for Counting {
        fn decode(&self, index: u64, out: &mut [u8]) -> Result<()> {
            self.0.fetch_add(1, Relaxed);
            out.iter_mut().zip(index * 10..).for_each(|(byte, position)| *byte = position as u8);
            Ok(())
        }

        fn codecs(&self) -> Vec<String> {
            Vec::new()
        }
    }

    #[test]
    fn each_chunk_is_decoded_once_wherever_reads_cut_it() {
        for piece in [1, 7, 10, 33, 205] {
            let chunked = Chunked::new(Counting::default(), 205, 10);
            let mut out = [0; 205];
            let read = |(k, out)| chunked.read_at((k * piece) as u64, out);
            out.par_chunks_mut(piece).enumerate().try_for_each(read).unwrap();
            assert!(out.iter().copied().eq(0..205));
            assert_eq!(chunked.decoder.0.load(Relaxed), 21);
        }
    }

    #[test]
    fn a_window_decodes_only_its_chunks_and_the_cache_is_bounded() {
        let chunked = Chunked::new(Counting::default(), 100_000, 10);
        chunked.read_at(25, &mut [0; 20]).unwrap();
        assert_eq!(chunked.decoder.0.load(Relaxed), 3);
        (0..10_000).for_each(|index| chunked.read_at(index * 10, &mut [0]).unwrap());
        assert_eq!(chunked.recent.lock().unwrap().len(), chunked.capacity());
    }
}
