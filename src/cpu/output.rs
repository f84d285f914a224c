//! A buffer that many threads write at once, each its own elements.

use std::{
    marker::PhantomData,
    mem::MaybeUninit,
    sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering::Relaxed},
};

use num_integer::gcd;

use crate::{
    Buffer, Result,
    format::bits,
    system::{
        memory,
        recycle::Block,
        simd::{LINE_BYTES, prefetch},
    },
};

/// Packed elements are shifted or collected in a buffer on the stack of this many bytes.
const SCRATCH_BYTES: usize = 256;

/// Stored indices decide where [`copy_runs`](Self::copy_runs) writes. In a broken file, two threads
/// can write the same element before a third finds the fault. That must not be undefined behaviour,
/// so the stores are relaxed atomics, which compile to plain moves.
pub(crate) struct SharedOutput<'a> {
    start: *mut u8,
    len: usize,
    pub bits: usize,
    /// The bytes of one atomic store: the largest power of two, up to 8, that divides the address
    /// of every element.
    unit: usize,
    /// Whether it may have bytes that were never written, which must not be lent as bytes.
    is_new: bool,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: bytes that threads can share are written with atomics, all of one size.
unsafe impl Sync for SharedOutput<'_> {}

impl<'a> SharedOutput<'a> {
    pub fn new(bytes: &'a mut [u8], bits: usize) -> Self {
        Self { is_new: false, ..Self::at(bytes.as_mut_ptr(), bytes.len(), bits) }
    }

    fn at(start: *mut u8, len: usize, bits: usize) -> Self {
        let unit = gcd(gcd(bits.div_ceil(8), start.addr()), size_of::<AtomicU64>());
        Self { start, len, bits, unit, is_new: true, borrow: PhantomData }
    }

    /// A new array of `len` elements of `T`, for elements of `bits`. It is not cleared first, which for
    /// a few MiB would take one core as long as all cores take to write it.
    ///
    /// # Safety
    ///
    /// Unless `write` fails it must leave a valid `T` everywhere, and it reads only what it has written.
    pub unsafe fn written<T>(
        (len, bits): (u64, usize),
        what: &str,
        write: impl FnOnce(&SharedOutput) -> Result<()>,
    ) -> Result<Vec<T>> {
        let mut elements = memory::with_capacity::<T>(len, what)?;
        let start = elements.as_mut_ptr().cast::<u8>();
        write(&SharedOutput::at(start, len as usize * size_of::<T>(), bits))?;
        // SAFETY: the caller has written them all.
        unsafe { elements.set_len(len as usize) };
        Ok(elements)
    }

    /// [`written`](Self::written), as so many `bytes` that are aligned for any element.
    ///
    /// # Safety
    ///
    /// Unless `write` fails it must write all the bytes, and it reads only what it has written.
    pub unsafe fn buffer(
        (bytes, bits): (u64, usize),
        what: &str,
        write: impl FnOnce(&SharedOutput) -> Result<()>,
    ) -> Result<Buffer> {
        if let Some(block) = Block::take(bytes, what)? {
            return Buffer::within(block, bytes, |out| write(&SharedOutput::new(out, bits)));
        }
        let padded = |output: &SharedOutput| {
            let spare = output.len - bytes as usize;
            // SAFETY: the rest of the last word is no element's.
            unsafe { output.place(bytes as usize, spare).write_bytes(0, spare) };
            write(output)
        };
        // SAFETY: the caller writes all but that rest.
        let words = unsafe { Self::written::<u64>((bytes.div_ceil(8), bits), what, padded) }?;
        Ok(Buffer::from(words).slice(0..bytes as usize))
    }

    /// Writes whole elements from `first` on.
    ///
    /// # Safety
    ///
    /// Nothing else may use them meanwhile.
    #[inline(always)]
    pub unsafe fn put(&self, first: usize, bytes: &[u8]) {
        let place = self.place(first * self.bits / 8, bytes.len());
        // SAFETY: `place` checks the bounds, and the caller has the bytes to itself.
        unsafe { place.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
    }

    /// The room for `len` elements of `N` bytes, from `first` on.
    ///
    /// # Safety
    ///
    /// Nothing else may use them meanwhile, and they must be given nothing but bytes.
    #[expect(clippy::mut_from_ref, reason = "threads share the output, and each has its own part")]
    pub unsafe fn room<const N: usize>(
        &self,
        first: usize,
        len: usize,
    ) -> &mut [MaybeUninit<[u8; N]>] {
        // SAFETY: as for `put`.
        unsafe { std::slice::from_raw_parts_mut(self.place(first * N, len * N).cast(), len) }
    }

    /// [`part`](Self::part), for a caller who overwrites it. Only memory that is new is cleared.
    ///
    /// # Safety
    ///
    /// Nothing else may use them meanwhile.
    #[expect(clippy::mut_from_ref, reason = "threads share the output, and each has its own part")]
    pub unsafe fn any_part(&self, first: usize, len: usize) -> &mut [u8] {
        // SAFETY: as for `put`.
        unsafe { if self.is_new { self.zeroed_part(first, len) } else { self.part(first, len) } }
    }

    /// [`part`](Self::part), set to zeros.
    ///
    /// # Safety
    ///
    /// Nothing else may use them meanwhile.
    #[expect(clippy::mut_from_ref, reason = "threads share the output, and each has its own part")]
    pub unsafe fn zeroed_part(&self, first: usize, len: usize) -> &mut [u8] {
        let bytes = len * self.bits / 8;
        // SAFETY: as for `put`.
        unsafe {
            self.place(first * self.bits / 8, bytes).write_bytes(0, bytes);
            self.part(first, len)
        }
    }

    #[inline(always)]
    fn place(&self, at: usize, len: usize) -> *mut u8 {
        assert!(at <= self.len && len <= self.len - at);
        self.start.wrapping_add(at)
    }

    /// Starts to fetch the memory of `len` elements from `first` on, which are soon to be written.
    #[inline(always)]
    pub fn prefetch(&self, first: usize, len: usize) {
        // The last element may lie in one line more than their bytes would fill.
        let [start, last] = [first, first + len - 1].map(|element| element * self.bits / 8);
        prefetch(self.start, start..last + LINE_BYTES);
    }

    /// Whether elements are whole bytes, at addresses that suit their type.
    pub fn is_aligned(&self) -> bool {
        self.bits >= 8 && self.unit == (self.bits / 8).min(size_of::<AtomicU64>())
    }

    /// The bytes of `len` elements from `first` on, which are whole bytes.
    ///
    /// # Safety
    ///
    /// They have been written, and nothing else may use them meanwhile.
    #[expect(clippy::mut_from_ref, reason = "threads share the output, and each has its own part")]
    pub unsafe fn part(&self, first: usize, len: usize) -> &mut [u8] {
        let (at, len) = (first * self.bits / 8, len * self.bits / 8);
        // SAFETY: `place` checks the bounds, and the caller has the bytes to itself.
        unsafe { std::slice::from_raw_parts_mut(self.place(at, len), len) }
    }

    /// `UNIT` is `self.unit`, and `at` the start of an element.
    #[inline(always)]
    fn write<const UNIT: usize>(&self, at: usize, bytes: &[u8]) {
        let place = self.place(at, bytes.len());
        for (index, unit) in bytes.as_chunks::<UNIT>().0.iter().enumerate() {
            let (place, value) = (place.wrapping_add(index * UNIT), bits::get(unit, 8 * UNIT, 0));
            // SAFETY: the place is inside the borrowed buffer, and aligned to the unit.
            unsafe {
                match UNIT {
                    1 => AtomicU8::from_ptr(place).store(value as u8, Relaxed),
                    2 => AtomicU16::from_ptr(place.cast()).store(value as u16, Relaxed),
                    4 => AtomicU32::from_ptr(place.cast()).store(value as u32, Relaxed),
                    _ => AtomicU64::from_ptr(place.cast()).store(value as u64, Relaxed),
                }
            }
        }
    }

    fn write_packed(&self, index: usize, value: u128) {
        let shift = index * self.bits % 8;
        // SAFETY: the byte is inside the borrowed buffer.
        let byte = unsafe { AtomicU8::from_ptr(self.place(index * self.bits / 8, 1)) };
        byte.fetch_and(!(((1 << self.bits) - 1) << shift), Relaxed);
        byte.fetch_or((value as u8) << shift, Relaxed);
    }

    /// Copies `len` elements for each pair of a source index and an output index.
    #[inline(always)]
    pub fn copy_runs(&self, source: &[u8], len: usize, runs: impl Iterator<Item = (usize, usize)>) {
        let size = self.bits / 8;
        // A length that is known at compile time makes each copy a move or a few.
        macro_rules! by_unit {
            ($($unit:literal)*) => {
                match (self.unit, len * size / self.unit) {
                    $(($unit, 1) => runs.for_each(|(from, to)| self.write::<$unit>(to * size, &source[from * size..][..$unit])),
                    ($unit, 4) => runs.for_each(|(from, to)| self.write::<$unit>(to * size, &source[from * size..][..4 * $unit])),
                    ($unit, 2..) => runs.for_each(|(from, to)| self.write::<$unit>(to * size, &source[from * size..][..len * size])),)*
                    _ => runs.for_each(|(from, to)| self.copy_packed(source, from, to, len)),
                }
            };
        }
        by_unit!(1 2 4 8)
    }

    /// Copies `len` elements that lie `stride` apart in the source to neighbouring places.
    ///
    /// # Safety
    ///
    /// No other thread writes these elements meanwhile.
    #[inline(always)]
    pub unsafe fn copy_strided(
        &self,
        source: &[u8],
        from: usize,
        stride: isize,
        to: usize,
        len: usize,
    ) {
        // As many elements as fill half the scratch buffer at 4 bits.
        const PART: usize = SCRATCH_BYTES;
        let (size, place) =
            (self.bits / 8, |k: usize| from.wrapping_add_signed(k as isize * stride));
        match (size, stride) {
            (0, 1) => self.copy_packed(source, from, to, len),
            (0, _) => {
                // Whole bytes need no locked instruction, so packed elements are first brought together.
                let (width, mask) = (self.bits, (1 << self.bits) - 1);
                for first in (0..len).step_by(PART) {
                    let (mut together, count) = ([0_u8; PART / 2], PART.min(len - first));
                    for k in 0..count {
                        let bit = place(first + k) * width;
                        together[k * width / 8] |=
                            (source[bit / 8] >> (bit % 8) & mask) << (k * width % 8);
                    }
                    self.copy_packed(&together, 0, to + first, count);
                }
            }
            // SAFETY: the caller has these elements to itself.
            (_, 1) => unsafe { self.put(to, &source[from * size..][..len * size]) },
            (_, 2..) => bits::with_bytes!(self.bits, N => {
                let out = self.place(to * N, len * N).cast::<[u8; N]>();
                let elements = source.as_chunks::<N>().0[from..].iter().step_by(stride as usize);
                assert!(elements.len() >= len);
                // SAFETY: as above.
                elements.take(len).enumerate().for_each(|(k, x)| unsafe { out.add(k).write(*x) });
            }),
            (_, -1) => bits::with_bytes!(self.bits, N => {
                // SAFETY: as above.
                let out = unsafe { self.room::<N>(to, len) };
                let elements = source.as_chunks::<N>().0[from + 1 - len..=from].iter().rev();
                out.iter_mut().zip(elements).for_each(|(place, x)| _ = place.write(*x));
            }),
            _ => self.copy_runs(source, 1, (0..len).map(|k| (place(k), to + k))),
        }
    }

    fn copy_packed(&self, source: &[u8], from: usize, to: usize, len: usize) {
        // This runs for every short run, and a division would be most of its cost, so it shifts.
        let shift = (8 / self.bits).trailing_zeros();
        let starts_byte = |index: usize| index.trailing_zeros() >= shift;
        let mut done = 0;
        while done < len {
            let (from, to, bytes) =
                (from + done, to + done, ((len - done) >> shift).min(SCRATCH_BYTES));
            if bytes == 0 || !starts_byte(to) {
                self.write_packed(to, bits::get(source, self.bits, from));
                done += 1;
                continue;
            }
            if starts_byte(from) {
                self.write::<1>(to >> shift, &source[from >> shift..][..bytes]);
            } else {
                let mut aligned = [0; SCRATCH_BYTES];
                bits::copy(source, from, &mut aligned, 0, bytes << shift, self.bits);
                self.write::<1>(to >> shift, &aligned[..bytes]);
            }
            done += bytes << shift;
        }
    }
}
