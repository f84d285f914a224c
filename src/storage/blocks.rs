//! Reading the values of a batch.
//!
//! Values lie block after block, and row-major within a block. A batch may want only a part of each
//! block. Columns `1..3` of block 5, in blocks of 2 x 4, are the values `41..43` and `45..47`. Ranges
//! that are this close are fetched in one read, `41..47`, and then copied out of it.

use std::ops::Range;

use super::{ArraySlice, Batch, Storage, walk::gather_faults};
use crate::{
    Buffer, Result,
    format::bits,
    layout::{count, extents, row_major},
    system::parallel,
};

/// Reading through a gap of this many bits costs about as much as a second read.
const GAP_BITS: u64 = 8 * (16 << 10);
/// A read that spans gaps ends at 1 MiB, so that its buffer stays in the cache.
const READ_BITS: u64 = 8 * (1 << 20);

/// So many ranges of `len` values, each a `step` after the one before. One read fetches them all.
#[derive(Clone, Copy)]
struct Spaced {
    start: u64,
    len: u64,
    step: u64,
    count: u64,
}

impl Spaced {
    fn end(self) -> u64 {
        self.start + (self.count - 1) * self.step + self.len
    }

    fn ranges(self) -> impl Iterator<Item = Range<u64>> {
        (0..self.count).map(move |k| self.start + k * self.step).map(move |at| at..at + self.len)
    }

    /// Copies the values to `out` from element `to` on. `source` starts with the value at `first`.
    fn copy(self, (source, first): (&[u8], u64), out: &mut [u8], to: usize, width: usize) {
        let [from, len, step] = [self.start - first, self.len, self.step].map(|n| n as usize);
        let bits = len * width;
        if width >= 8 && bits <= 128 && bits.is_power_of_two() {
            // A call to copy each would take ten times as long.
            let ranges =
                source[from * width / 8..].chunks(step * width / 8).take(self.count as usize);
            return bits::with_bytes!(bits, N => {
                let places = out[to * width / 8..].as_chunks_mut::<N>().0.iter_mut();
                places.zip(ranges).for_each(|(place, range)| place.copy_from_slice(&range[..N]));
            });
        }
        for k in 0..self.count as usize {
            bits::copy(source, from + k * step, out, to + k * len, len, width);
        }
    }
}

impl Storage {
    /// The ranges of `values` that a batch's elements come from, in order.
    fn ranges(&self, batch: &Batch) -> impl Iterator<Item = Range<u64>> {
        self.spaced_ranges(batch).flat_map(Spaced::ranges)
    }

    fn spaced_ranges<'a>(&self, batch: &'a Batch) -> Box<dyn Iterator<Item = Spaced> + 'a> {
        let shape = &self.shape[self.tail..];
        let (size, strides, taken) = (count(shape) as u64, row_major(shape), extents(&batch.tail));
        let (positions, first) = (batch.positions.iter().cloned(), self.first);
        // A range of values ends at the innermost dimension of which the batch has only a part.
        let Some(cut) = (0..shape.len()).rfind(|&dim| taken[dim] != shape[dim]) else {
            return Box::new(positions.map(move |Range { start, end }| {
                let len = (end - start) * size;
                Spaced { start: first + start * size, len, step: len, count: 1 }
            }));
        };
        let corner: u64 =
            batch.tail.iter().zip(&strides).map(|(range, stride)| range.start * stride).sum();
        // Along the dimension outside that one, the ranges are evenly spaced.
        let (len, outer, width) =
            (taken[cut] * strides[cut], cut.saturating_sub(1), self.dtype.bits() as u64);
        let (all, step) = if cut > 0 { (taken[outer], strides[outer]) } else { (1, len) };
        let is_near = step - len <= GAP_BITS / width;
        let at_once = if is_near { (READ_BITS / width / step).max(1) } else { 1 };
        let lines = count(&taken[..outer]) as u64;
        let lines =
            positions.flatten().flat_map(move |block| (0..lines).map(move |line| (block, line)));
        Box::new(lines.flat_map(move |(block, mut line)| {
            let mut start = first + block * size + corner;
            for dim in (0..outer).rev() {
                start += line % taken[dim] * strides[dim];
                line /= taken[dim];
            }
            let some =
                move |k| Spaced { start: start + k * step, len, step, count: at_once.min(all - k) };
            (0..all).step_by(at_once as usize).map(some)
        }))
    }

    /// The position in `values` of one of a batch's elements.
    pub fn position(&self, batch: &Batch, element: usize) -> u64 {
        if self.iso { 0 } else { self.ranges(batch).flatten().nth(element).unwrap_or(0) }
    }

    /// The batch's values as they lie in the array, if they lie together from a byte's start.
    pub fn array_slice(&self, batch: &Batch) -> Option<ArraySlice> {
        let mut ranges = self.ranges(batch);
        let only = ranges.next().filter(|_| ranges.next().is_none() && !self.iso)?;
        let start = only.start * self.dtype.bits() as u64;
        let len = (only.end - only.start) * self.dtype.bits() as u64;
        start.is_multiple_of(8).then(|| ArraySlice {
            array: self.values.clone(),
            start: start / 8,
            bits: len,
        })
    }

    /// The batch's values: block after block, and row-major within the wanted part of each.
    pub fn read(&self, batch: &Batch) -> Result<Buffer> {
        if let Some(slice) = self.array_slice(batch) {
            return slice.read();
        }
        let width = self.dtype.bits();
        Buffer::build(self.dtype.bytes(batch.elements()) as u64, "a batch of values", |out| {
            if self.iso {
                bits::fill(out, self.first_value()?, width);
                return Ok(());
            }
            let (mut ranges, mut written) = (self.spaced_ranges(batch).peekable(), 0);
            let mut together = Vec::new();
            while let Some(first) = ranges.next() {
                // A read starts on a byte, even if the first packed value does not.
                let start = first.start - first.start % (8 / width).max(1) as u64;
                let mut end = first.end();
                together.push(first);
                let near = |next: &Spaced, end| {
                    (next.start - end) * width as u64 <= GAP_BITS
                        && (next.end() - start) * width as u64 <= READ_BITS
                };
                while let Some(next) = ranges.next_if(|next| near(next, end)) {
                    end = next.end();
                    together.push(next);
                }
                let (array, width_bits) = (self.values.clone(), width as u64);
                let hull = ArraySlice {
                    array,
                    start: start * width_bits / 8,
                    bits: (end - start) * width_bits,
                }
                .read()?;
                for some in together.drain(..) {
                    some.copy((&hull, start), out, written, width);
                    written += (some.len * some.count) as usize;
                }
            }
            Ok(())
        })
    }

    /// Reads all values and scales, so that the container finds any damage in them.
    pub fn check_readable(&self) -> Result<()> {
        let step = READ_BITS / self.values.dtype().bits() as u64;
        let len = self.values.len();
        let read = |k: u64| self.values.read(k * step..len.min((k + 1) * step)).map(drop);
        gather_faults(parallel::map(0..len.div_ceil(step), read))?;
        self.operands().try_for_each(|operand| operand.storage.check_readable())
    }
}

#[cfg(test)]
mod tests {
    use crate::{Format, Tensor};

    #[test]
    fn the_example() -> crate::Result<()> {
        let ones = Tensor::from_ndarray(ndarray::Array2::<f32>::ones((2, 24)))?;
        let storage = ones.encode(&Format::Bsr([2, 4]).into())?.stored().storage.clone();
        let ranges = storage
            .walk(&[0..1, 5..6, 0..2, 1..3], |batch| Ok(Vec::from_iter(storage.ranges(&batch))))?;
        assert_eq!(ranges, [[41..43, 45..47]]);
        Ok(())
    }
}
