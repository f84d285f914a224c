//! Bytes that are put together from parts of arrays, and not read before they are needed.
//!
//! Values that need no conversion can so go from a file straight to their place, such as a buffer that
//! a GPU has mapped, with no copy in between.

use std::sync::Arc;

use crate::{
    Buffer, DType, Result,
    format::{
        array::{Array, MemoryArray},
        bits,
    },
    system::{parallel, watch::checkpoint},
};

/// Some bits of an array, from byte `start` on.
pub(crate) struct ArraySlice {
    pub array: Arc<dyn Array>,
    pub start: u64,
    pub bits: u64,
}

impl ArraySlice {
    pub fn of(bytes: impl Into<Buffer>, bits: usize) -> Self {
        Self { array: MemoryArray::shared(DType::U8, bytes), start: 0, bits: bits as u64 }
    }

    pub fn read(&self) -> Result<Buffer> {
        let size = self.array.dtype().bytes(1) as u64;
        self.array.read(self.start / size..(self.start + self.bits.div_ceil(8)) / size)
    }
}

/// Parts of arrays, one after the other.
pub(crate) struct JoinedSlices {
    /// Each part, with the byte of the whole at which it starts.
    slices: Vec<(usize, ArraySlice)>,
    bits: u64,
}

impl JoinedSlices {
    /// Parts that follow each other in one array become one read. If a part ends inside a byte, the
    /// ones after it need shifting, so all are read and joined at once.
    pub fn new(mut slices: Vec<ArraySlice>) -> Result<Self> {
        slices.dedup_by(|next, last| {
            let follows = Arc::ptr_eq(&last.array, &next.array)
                && last.start * 8 + last.bits == next.start * 8;
            last.bits += if follows { next.bits } else { 0 };
            follows
        });
        let bits: u64 = slices.iter().map(|slice| slice.bits).sum();
        if slices.iter().rev().skip(1).any(|slice| slice.bits % 8 != 0) {
            let joined = Buffer::build(bits.div_ceil(8), "the packed values", |out| {
                slices
                    .iter()
                    .try_fold(0, |done, slice| {
                        let pairs = slice.bits as usize / 2;
                        bits::copy(&slice.read()?, 0, out, done, pairs, 2);
                        Ok(done + pairs)
                    })
                    .map(drop)
            })?;
            slices = vec![ArraySlice::of(joined, bits as usize)];
        }
        let place = |next: &mut usize, slice: ArraySlice| {
            let start = std::mem::replace(next, *next + slice.bits as usize / 8);
            Some((start, slice))
        };
        Ok(Self { slices: slices.into_iter().scan(0, place).collect(), bits })
    }

    /// The one part, if there is no other.
    #[cfg(feature = "cubecl")]
    pub fn only(&self) -> Option<&ArraySlice> {
        self.slices.first().filter(|_| self.slices.len() == 1).map(|(_, slice)| slice)
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.bits.div_ceil(8) as usize
    }

    /// Fills `out` from byte `offset` on. The range must start and end between elements.
    pub fn read_into(&self, mut offset: usize, mut out: &mut [u8]) -> Result<()> {
        let first = self.slices.partition_point(|&(start, _)| start <= offset).saturating_sub(1);
        for (start, slice) in &self.slices[first..] {
            if out.is_empty() {
                break;
            }
            let len = (start + slice.bits.div_ceil(8) as usize - offset).min(out.len());
            let (part, rest) = out.split_at_mut(len);
            let byte = slice.start + (offset - start) as u64;
            slice.array.read_into(byte / slice.array.dtype().bytes(1) as u64, part)?;
            (offset, out) = (offset + len, rest);
        }
        Ok(())
    }

    /// Fills `out` with all the bytes, in parallel.
    pub fn read_all_into(&self, out: &mut [u8]) -> Result<()> {
        /// One huge page, so that no two threads fault on the same one.
        const PART: usize = 2 << 20;

        parallel::try_for_each(out.chunks_mut(PART).enumerate(), |(k, part)| {
            checkpoint().and_then(|()| self.read_into(k * PART, part))
        })
    }

    /// All the bytes, without a copy if they lie together in memory.
    pub fn read(&self) -> Result<Buffer> {
        match &self.slices[..] {
            [(_, slice)] if slice.array.in_memory().is_some() => slice.read(),
            _ => Buffer::build(self.len() as u64, "the values", |out| self.read_all_into(out)),
        }
    }
}
