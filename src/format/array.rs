//! The named 1-D arrays of a tensor, in a file or in memory.

use std::{
    collections::BTreeMap,
    fmt,
    ops::{Deref, Range},
    sync::Arc,
};

use bytemuck::NoUninit;

use crate::{
    DType, Result,
    storage::fields::FieldArray,
    system::{memory, parallel, recycle::Block},
};

/// An array whose contents are not checked yet. Many threads read ranges of it at once.
pub(crate) trait Array: Send + Sync {
    /// The type that the container gives it, which is never a packed one.
    fn dtype(&self) -> DType;

    /// The number of elements of that type.
    fn len(&self) -> u64;

    /// Fills `out` with the elements from `start` on, in the machine's byte order.
    fn read_into(&self, start: u64, out: &mut [u8]) -> Result<()>;

    /// The whole array, if it is in memory.
    fn in_memory(&self) -> Option<&Buffer> {
        None
    }

    /// The bit fields that its elements are put together from, if that is how it is read.
    fn fields(&self) -> Option<&FieldArray> {
        None
    }

    /// How its container stores it.
    fn chunking(&self) -> Chunking {
        Chunking::default()
    }

    /// If the elements are sums of duplicates that their own type cannot hold: a wider type, and
    /// the sums in it.
    fn overflowed(&self) -> Option<(DType, Buffer)> {
        None
    }

    /// The elements in `range`, without a copy if they are in memory.
    fn read(&self, range: Range<u64>) -> Result<Buffer> {
        crate::system::watch::checkpoint()?;
        let size = self.dtype().bytes(1);
        if let Some(whole) = self.in_memory() {
            return Ok(whole.slice(range.start as usize * size..range.end as usize * size));
        }
        let bytes = (range.end - range.start).saturating_mul(size as u64);
        Buffer::overwrite(bytes, "an array", |out| self.read_into(range.start, out))
    }
}

/// How a container stores an array.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Chunking {
    /// The elements in one chunk, unless the array is in one piece.
    pub elements: Option<u64>,
    /// The names of its filters and codecs, in the order in which a writer applies them.
    pub codecs: Vec<String>,
}

impl dyn Array + '_ {
    /// Like [`read_into`](Array::read_into), on all cores.
    pub fn read_in_parallel(&self, start: u64, out: &mut [u8]) -> Result<()> {
        const PIECE: usize = 1 << 20;
        let size = self.dtype().bytes(1);
        let read = |(k, out)| self.read_into(start + (k * PIECE / size) as u64, out);
        parallel::try_for_each(out.chunks_mut(PIECE).enumerate(), read)
    }

    /// All the elements, without a copy if they are in memory.
    pub fn read_all(&self) -> Result<Buffer> {
        if let Some(whole) = self.in_memory() {
            return Ok(whole.clone());
        }
        let bytes = self.dtype().checked_bytes(self.len()).unwrap_or(u64::MAX);
        Buffer::build(bytes, "an array", |out| self.read_in_parallel(0, out))
    }
}

/// A tensor's arrays by name.
pub(crate) type Arrays = BTreeMap<String, Arc<dyn Array>>;

/// Shared bytes in memory, aligned for the elements that they hold.
#[derive(Clone)]
pub struct Buffer {
    owner: Arc<dyn AsRef<[u8]> + Send + Sync>,
    range: Range<usize>,
}

struct Elements<T>(Vec<T>);

impl<T: NoUninit> AsRef<[u8]> for Elements<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl Buffer {
    /// Shares the bytes of `owner` without a copy.
    pub fn from_owner(owner: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        Self { range: 0..owner.as_ref().len(), owner: Arc::new(owner) }
    }

    /// Allocates zeros that are aligned for any element, and lets `fill` write them.
    pub(crate) fn build(
        bytes: u64,
        what: &str,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Self> {
        let mut words = memory::zeroed::<u64>(bytes.div_ceil(8), what)?;
        fill(&mut bytemuck::cast_slice_mut(&mut words)[..bytes as usize])?;
        Ok(Self::from(words).slice(0..bytes as usize))
    }

    /// [`build`](Self::build), for a `fill` that writes every byte.
    pub(crate) fn overwrite(
        bytes: u64,
        what: &str,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Self> {
        let fill = |out: &mut [u8]| {
            // Tests then notice a byte that is left out.
            if cfg!(debug_assertions) {
                out.fill(0xa5);
            }
            fill(out)
        };
        match Block::for_work(bytes, what)? {
            Some(block) => Self::within(block, bytes, fill),
            None => Self::build(bytes, what, fill),
        }
    }

    /// The first `bytes` of a block, once `fill` has written them all.
    pub(crate) fn within(
        mut block: Block,
        bytes: u64,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Self> {
        fill(&mut block.bytes_mut()[..bytes as usize])?;
        Ok(Self::from_owner(block).slice(0..bytes as usize))
    }

    /// The same bytes, copied if their address does not suit elements of `dtype`.
    pub(crate) fn aligned_for(self, dtype: DType) -> Result<Self> {
        let size = dtype.carrier().bytes(1);
        if !self.len().is_multiple_of(size) {
            return Err(crate::Error::request(format!(
                "{} bytes are not whole elements of {dtype}",
                self.len()
            )));
        }
        if self.as_ptr().addr().is_multiple_of(size) {
            return Ok(self);
        }
        Self::build(self.len() as u64, "an aligned copy", |out| {
            out.copy_from_slice(&self);
            Ok(())
        })
    }

    pub(crate) fn slice(&self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len());
        let start = self.range.start;
        Self { owner: self.owner.clone(), range: start + range.start..start + range.end }
    }
}

impl<T: NoUninit + Send + Sync> From<Vec<T>> for Buffer {
    fn from(elements: Vec<T>) -> Self {
        Self::from_owner(Elements(elements))
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &(*self.owner).as_ref()[self.range.clone()]
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.len())
    }
}

/// An array in memory.
pub(crate) struct MemoryArray {
    dtype: DType,
    bytes: Buffer,
}

impl MemoryArray {
    /// Holds elements of `dtype` as a container would: in an array of its carrier type.
    pub(crate) fn shared(dtype: DType, bytes: impl Into<Buffer>) -> Arc<dyn Array> {
        Arc::new(Self { dtype: dtype.carrier(), bytes: bytes.into() })
    }
}

impl Array for MemoryArray {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn len(&self) -> u64 {
        (self.bytes.len() / self.dtype.bytes(1)) as u64
    }

    fn read_into(&self, start: u64, out: &mut [u8]) -> Result<()> {
        out.copy_from_slice(&self.bytes[self.dtype.bytes(start as usize)..][..out.len()]);
        Ok(())
    }

    fn in_memory(&self) -> Option<&Buffer> {
        Some(&self.bytes)
    }
}
