//! A buffer that many threads write at once, each its own elements.

use std::{
    marker::PhantomData,
    sync::atomic::{AtomicU8, Ordering::Relaxed},
};

use crate::bits;

/// The executors give each element to one thread at a time: a layout gives each output element one
/// stored coordinate, and a checked walk visits each stored coordinate once. Elements that share a
/// byte are written with atomics.
pub(super) struct Output<'a> {
    start: *mut u8,
    len: usize,
    bits: usize,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: threads write disjoint bytes, or share a byte through atomics, as said above.
unsafe impl Sync for Output<'_> {}

impl<'a> Output<'a> {
    pub fn new(bytes: &'a mut [u8], bits: usize) -> Self {
        Self { start: bytes.as_mut_ptr(), len: bytes.len(), bits, borrow: PhantomData }
    }

    #[inline(always)]
    fn write(&self, at: usize, bytes: &[u8]) {
        assert!(at <= self.len && bytes.len() <= self.len - at);
        // SAFETY: the range is inside the borrowed buffer, and no other thread has these elements.
        unsafe { self.start.add(at).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
    }

    fn write_packed(&self, index: usize, value: u128) {
        let (at, shift) = (index * self.bits / 8, index * self.bits % 8);
        assert!(at < self.len);
        // SAFETY: the byte is inside the borrowed buffer, and threads that share it all come here.
        let byte = unsafe { AtomicU8::from_ptr(self.start.add(at)) };
        byte.fetch_and(!(((1 << self.bits) - 1) << shift), Relaxed);
        byte.fetch_or((value as u8) << shift, Relaxed);
    }

    /// Copies `len` elements for each pair of a source index and an output index.
    #[inline(always)]
    pub fn copy_runs(&self, source: &[u8], len: usize, runs: impl Iterator<Item = (usize, usize)>) {
        let size = self.bits / 8;
        // A length that is known at compile time makes each copy a move or two.
        macro_rules! by_length {
            ($($bytes:literal)*) => {
                match len * size {
                    0 => runs.for_each(|(from, to)| self.copy_packed(source, from, to, len)),
                    $($bytes => runs.for_each(|(from, to)| self.write(to * size, &source[from * size..][..$bytes])),)*
                    bytes => runs.for_each(|(from, to)| self.write(to * size, &source[from * size..][..bytes])),
                }
            };
        }
        by_length!(1 2 4 8 12 16 32 64)
    }

    /// Copies `len` elements that lie `stride` apart in the source to neighbouring places.
    #[inline(always)]
    pub fn copy_strided(&self, source: &[u8], from: usize, stride: isize, to: usize, len: usize) {
        const PART: usize = 256;
        let place = |k: usize| from.wrapping_add_signed(k as isize * stride);
        if stride == 1 {
            return self.copy_runs(source, len, std::iter::once((from, to)));
        }
        if self.bits >= 8 {
            return self.copy_runs(source, 1, (0..len).map(|k| (place(k), to + k)));
        }
        // Whole bytes need no atomics, so packed elements are first brought together.
        let (width, mask) = (self.bits, (1 << self.bits) - 1);
        for first in (0..len).step_by(PART) {
            let (mut together, count) = ([0_u8; PART / 2], PART.min(len - first));
            for k in 0..count {
                let bit = place(first + k) * width;
                together[k * width / 8] |= (source[bit / 8] >> (bit % 8) & mask) << (k * width % 8);
            }
            self.copy_packed(&together, 0, to + first, count);
        }
    }

    fn copy_packed(&self, source: &[u8], from: usize, to: usize, len: usize) {
        // Shifts, since this runs for every short run and a division would be most of its cost.
        let shift = (8 / self.bits).trailing_zeros();
        let starts_byte = |index: usize| index.trailing_zeros() >= shift;
        let mut done = 0;
        while done < len {
            let (from, to, bytes) = (from + done, to + done, ((len - done) >> shift).min(256));
            if bytes == 0 || !starts_byte(to) {
                self.write_packed(to, bits::get(source, self.bits, from));
                done += 1;
                continue;
            }
            if starts_byte(from) {
                self.write(to >> shift, &source[from >> shift..][..bytes]);
            } else {
                let mut aligned = [0; 256];
                bits::copy(source, from, &mut aligned, 0, bytes << shift, self.bits);
                self.write(to >> shift, &aligned[..bytes]);
            }
            done += bytes << shift;
        }
    }
}
