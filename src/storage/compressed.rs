//! A shortcut past the walk, for whole fibres of CSR, CSC and BSR in any order, and of COO in memory.
//!
//! The walk gives each entry a coordinate of 64 bits along every dimension. Here a fibre is only its
//! range of positions, and its indices are checked where they lie. With the pointers `[0, 2, 2, 5]`,
//! the fibres `[2, 0]` are the positions `2..5` and `0..2`.

use std::{mem::MaybeUninit, ops::Range};

use rayon::prelude::*;

use super::{ArraySlice, IndexArray, SparseLevel, Storage, StoredLevel};
use crate::{
    Buffer, DType, Error, Result,
    format::bits,
    system::simd::{LINE_BYTES, prefetch, vectorized},
};

/// Reading through a gap of this many pointers or entries costs about as much as a second read.
const GAP: u64 = 1024;

/// Without pointers each fibre takes two searches, which only pays if it has so many entries.
const SEARCHED_FIBRE: u64 = 16;
/// Fewer are not worth waking one.
const SEARCHES_OF_A_THREAD: usize = 256;

/// A dense level above a sparse one, or a sparse one of two dimensions, perhaps with blocks of two dimensions below.
#[derive(Clone, Copy)]
pub(crate) struct Compressed<'a> {
    storage: &'a Storage,
    level: &'a SparseLevel,
    /// The height and the width of a block. Single entries are blocks of 1 x 1.
    pub block: [u64; 2],
}

/// The indices and the values at neighbouring positions.
pub(crate) struct Span<'a> {
    source: Compressed<'a>,
    first: u64,
    indices: Buffer,
    pub values: Buffer,
}

impl Storage {
    /// The storage as compressed fibres, if it is that, with a value of whole bytes for each element.
    pub fn compressed(&self) -> Option<Compressed<'_>> {
        let level = match &self.levels[..] {
            [StoredLevel::Dense { .. }, StoredLevel::Sparse(level)] if level.allows_empty => level,
            [StoredLevel::Sparse(level)]
                if level.indices.iter().all(|indices| indices.array.in_memory().is_some())
                    && level.indices[0].len() / SEARCHED_FIBRE >= self.shape[0] =>
            {
                level
            }
            _ => return None,
        };
        let block = match self.shape[self.tail..] {
            [] => [1, 1],
            [height, width] => [height, width],
            _ => return None,
        };
        let is_plain = !self.iso && self.formula.is_none() && self.structure.is_none();
        let is_narrow = self.shape.get(1)?.saturating_mul(block[1]) <= i32::MAX as u64;
        (self.tail == 2 && is_plain && !self.dtype.is_packed() && is_narrow).then_some(Compressed {
            storage: self,
            level,
            block,
        })
    }
}

impl<'a> Compressed<'a> {
    /// Each block's place in its fibre.
    fn indices(self) -> &'a IndexArray {
        self.level.indices.last().expect("a sparse level has indices")
    }

    /// The stored blocks.
    pub fn len(self) -> u64 {
        self.indices().len()
    }

    pub fn index_type(self) -> DType {
        self.indices().array.dtype()
    }

    pub fn is_in_memory(self) -> bool {
        self.storage.values.in_memory().is_some() && self.indices().array.in_memory().is_some()
    }

    /// The checked positions of each of these `fibres`. Pointers that are near are read together.
    pub fn positions(self, fibres: &[u64]) -> Result<Vec<Range<u64>>> {
        let Some(pointers) = &self.level.pointers else { return self.searched(fibres) };
        let mut order = Vec::from_iter(0..fibres.len());
        let gap = if pointers.array.in_memory().is_some() { u64::MAX } else { GAP };
        if gap == GAP {
            order.sort_unstable_by_key(|&k| fibres[k]);
        }
        let (mut found, width) = (vec![0..0; fibres.len()], pointers.array.dtype().bits());
        for near in order.chunk_by(|&a, &b| fibres[a].abs_diff(fibres[b]) <= gap) {
            let span = match gap {
                GAP => fibres[near[0]]..fibres[near[near.len() - 1]] + 2,
                _ => 0..pointers.len(),
            };
            let bytes = pointers.array.read(span.clone())?;
            let bytes = &bytes[..];
            // A negative pointer would pass for a large one.
            let most = self.len().min(u64::MAX >> (64 - width + 1));
            for &k in near {
                let (fibre, place) = (fibres[k], (fibres[k] - span.start) as usize);
                let [start, end] = [place, place + 1].map(|k| bits::get(bytes, width, k) as u64);
                let is_inner = fibre > 0 && fibre + 2 < pointers.len();
                if !(is_inner && start <= end && end <= most) {
                    self.level.starts(fibre..fibre + 1)?;
                }
                found[k] = start..end;
            }
        }
        Ok(found)
    }

    /// The same for COO, which lists each entry's fibre. A search finds where each starts and ends, and
    /// all between must be of that fibre. So a read of all fibres checks the whole list.
    fn searched(self, fibres: &[u64]) -> Result<Vec<Range<u64>>> {
        let (listed, last) = (&self.level.indices[0].array, self.storage.shape[0] - 1);
        let bytes = listed.in_memory().expect("only COO in memory is taken");
        bits::with_bytes!(listed.dtype().bits(), N => {
            let all = bytes.as_chunks::<N>().0;
            let number = |bytes: &[u8; N]| bits::get(bytes, 8 * N, 0) as u64;
            let find = |&fibre: &u64| {
                let [start, end] = [fibre, fibre + 1].map(|k| all.partition_point(|x| number(x) < k));
                let end = if fibre == last { all.len() } else { end };
                // A negative index would pass for a large one.
                let own = all.get(start..end).filter(|own| own.is_empty() || listed.dtype().holds_index(fibre));
                let same = |own: &[[u8; N]]| own.iter().fold(true, |all, x| all & (number(x) == fibre));
                match own.is_some_and(|own| vectorized(#[inline(always)] || same(own))) {
                    true => Ok(start as u64..end as u64),
                    false => Err(self.fault(&(0..self.len()))),
                }
            };
            fibres.par_iter().with_min_len(SEARCHES_OF_A_THREAD).map(find).collect()
        })
    }

    /// What is wrong with the indices at these `positions`, which should be in order.
    #[cold]
    fn fault(self, positions: &Range<u64>) -> Error {
        let (starts, extents) =
            ([positions.start, positions.end], &self.storage.shape[self.level.dim..]);
        let checked = self.level.read_checked(positions.clone(), &starts, extents);
        checked.err().unwrap_or_else(changed_meanwhile)
    }

    /// Whether a read of `span` should go on through `next`.
    pub fn joins(self, span: &Range<u64>, next: &Range<u64>) -> bool {
        let gap = GAP / (self.block[0] * self.block[1]).min(GAP);
        span.start <= next.start && next.start <= span.end + gap
    }

    /// The blocks at these `positions`, without a copy if they are in memory.
    pub fn read(self, positions: Range<u64>, with_values: bool) -> Result<Span<'a>> {
        let Storage { values, first, dtype, .. } = self.storage;
        let (size, width) = (self.block[0] * self.block[1], dtype.bits() as u64);
        let indices = self.indices().array.read(positions.clone())?;
        let values = ArraySlice {
            array: values.clone(),
            start: (first + positions.start * size) * width / 8,
            bits: (positions.end - positions.start) * size * width * u64::from(with_values),
        };
        Ok(Span { source: self, first: positions.start, indices, values: values.read()? })
    }

    /// Reads `fibres` of single entries that follow each other from position `first` on, straight to
    /// their place. The indices become `uint32`s.
    pub fn read_run<'r>(
        self,
        first: u64,
        mut fibres: impl Iterator<Item = &'r Range<u64>>,
        indices: &mut [u32],
        values: &mut [u8],
    ) -> Result<()> {
        let (storage, end) = (self.storage, first + indices.len() as u64);
        let own = |fibre: &Range<u64>| (fibre.start - first) as usize..(fibre.end - first) as usize;
        if self.index_type().bits() == 32 {
            self.indices().array.read_into(first, bytemuck::cast_slice_mut(indices))?;
            fibres.try_for_each(|fibre| self.check(&indices[own(fibre)], fibre))?;
        } else {
            let (span, spare) = (self.read(first..end, false)?, &mut Vec::new());
            for fibre in fibres {
                indices[own(fibre)].copy_from_slice(span.fibre(fibre, spare)?);
            }
        }
        let parts = (storage.dtype.bits() / storage.values.dtype().bits()) as u64;
        storage.values.read_into((storage.first + first) * parts, values)
    }

    /// Checks the `indices` of the whole fibre at `positions`.
    #[inline(always)]
    fn check(self, indices: &[u32], positions: &Range<u64>) -> Result<()> {
        let is_right = indices.last().is_none_or(|&last| self.is_in_range(last) && rise(indices));
        if is_right { Ok(()) } else { Err(self.fault(positions)) }
    }

    /// A negative index would pass for a large one.
    fn is_in_range(self, index: u32) -> bool {
        let index = u64::from(index);
        index < self.storage.shape[1] && self.index_type().holds_index(index)
    }
}

impl Span<'_> {
    /// Where a position lies in the span.
    pub fn place(&self, position: u64) -> usize {
        (position - self.first) as usize
    }

    /// Starts to fetch a fibre of single entries, so that the wait for it overlaps work on another.
    /// The processor fetches all but the first few lines by itself.
    pub fn prefetch(&self, positions: &Range<u64>) {
        let (place, source) = (self.place(positions.start), self.source);
        for (bytes, dtype) in
            [(&*self.indices, source.index_type()), (&*self.values, source.storage.dtype)]
        {
            prefetch(bytes.as_ptr().wrapping_add(dtype.bytes(place)), 0..3 * LINE_BYTES);
        }
    }

    /// The checked indices of the whole fibre at `positions`. If they are stored in another type,
    /// they are converted into `spare`.
    #[inline(always)]
    pub fn fibre<'a>(
        &'a self,
        positions: &Range<u64>,
        spare: &'a mut Vec<u32>,
    ) -> Result<&'a [u32]> {
        let dtype = self.source.index_type();
        let places = self.place(positions.start)..self.place(positions.end);
        let bytes = &self.indices[dtype.bytes(places.start)..dtype.bytes(places.end)];
        let indices = match dtype.bits() {
            _ if bytes.is_empty() => return Ok(&[]),
            32 => bytemuck::cast_slice(bytes),
            width => {
                spare.clear();
                bits::with_bytes!(width, N => spare.extend((0..places.len()).map(|k| {
                    (bits::get(bytes, 8 * N, k) as u64).min(u32::MAX.into()) as u32
                })));
                &spare[..]
            }
        };
        self.source.check(indices, positions).map(|()| indices)
    }

    /// The same indices, of single entries, with their values.
    #[inline(always)]
    pub fn entries<'a>(
        &'a self,
        positions: &Range<u64>,
        spare: &'a mut Vec<u32>,
    ) -> Result<(&'a [u32], &'a [u8])> {
        let byte = |position| self.source.storage.dtype.bytes(self.place(position));
        Ok((
            self.fibre(positions, spare)?,
            &self.values[byte(positions.start)..byte(positions.end)],
        ))
    }

    /// Copies a whole fibre of single entries, with indices of 32 bits, and checks them on the way. For
    /// each memory line that it copies, it starts to fetch one of the fibre at position `next`. In one
    /// loop the waits for all of them overlap, so the check costs nothing.
    pub fn copy_fibre<const N: usize>(
        &self,
        (positions, next): (&Range<u64>, u64),
        to_indices: &mut [MaybeUninit<[u8; 4]>],
        to_values: &mut [MaybeUninit<[u8; N]>],
    ) -> Result<()> {
        const LINE: usize = LINE_BYTES / 4;
        let (places, next) =
            (self.place(positions.start)..self.place(positions.end), self.place(next));
        let (all_indices, all_values) = (&self.indices[..], &self.values[..]);
        let indices = &all_indices.as_chunks::<4>().0[places.clone()];
        let values = &all_values.as_chunks::<N>().0[places];
        let Some(&last) = indices.last() else { return Ok(()) };
        let fetch = |entry: usize| {
            prefetch(all_indices.as_ptr().wrapping_add(4 * entry), 0..4 * LINE);
            prefetch(all_values.as_ptr().wrapping_add(N * entry), 0..N * LINE);
        };
        (to_indices[0], to_values[0]) = (MaybeUninit::new(indices[0]), MaybeUninit::new(values[0]));
        let rises = vectorized(
            #[inline(always)]
            || {
                let (mut start, mut rises) = (1, true);
                let mut arrays = (indices, values, to_indices, to_values);
                while start + LINE <= indices.len() {
                    fetch(next + start);
                    rises &= copy_rising(&mut arrays, start, LINE);
                    start += LINE;
                }
                fetch(next + start);
                rises & copy_rising(&mut arrays, start, indices.len() - start)
            },
        );
        let is_right = rises && self.source.is_in_range(u32::from_ne_bytes(last));
        if is_right { Ok(()) } else { Err(self.source.fault(positions)) }
    }
}

/// A fibre's indices and values, and the room for their copies.
type Copying<'a, const N: usize> =
    (&'a [[u8; 4]], &'a [[u8; N]], &'a mut [MaybeUninit<[u8; 4]>], &'a mut [MaybeUninit<[u8; N]>]);

/// Copies `len` entries from `start` on, and says whether each index is above the one before.
#[inline(always)]
fn copy_rising<const N: usize>(arrays: &mut Copying<N>, start: usize, len: usize) -> bool {
    let (before, own) = (&arrays.0[start - 1..][..len], &arrays.0[start..][..len]);
    arrays.2[start..][..len].write_copy_of_slice(own);
    arrays.3[start..][..len].write_copy_of_slice(&arrays.1[start..][..len]);
    let rises = |(&a, &b)| u32::from_ne_bytes(a) < u32::from_ne_bytes(b);
    before.iter().zip(own).fold(true, |all, pair| all & rises(pair))
}

/// The error for arrays in a caller's memory that gave something else when they were read again.
pub(crate) fn changed_meanwhile() -> Error {
    Error::request("the tensor's arrays were changed while they were read")
}

/// Whether each of some indices is above the one before.
#[inline(always)]
pub(super) fn rise(indices: &[u32]) -> bool {
    /// Choosing the instructions takes as long as checking so many.
    const FEW: usize = 32;
    #[inline(always)]
    fn all(indices: &[u32]) -> bool {
        indices.iter().zip(&indices[1..]).fold(true, |all, (before, index)| all & (before < index))
    }
    match indices.len() < FEW {
        true => all(indices),
        false => vectorized(
            #[inline(always)]
            || all(indices),
        ),
    }
}

#[cfg(test)]
mod tests {
    use crate::Tensor;

    #[test]
    fn the_example() -> crate::Result<()> {
        let matrix = Tensor::from_csr([3, 4], vec![0, 2, 2, 5], vec![0, 3, 1, 2, 3], vec![1; 5])?;
        let fibres = matrix.stored().storage.compressed().expect("CSR is compressed");
        assert_eq!(fibres.positions(&[2, 0])?, [2..5, 0..2]);
        assert_eq!(fibres.read(0..5, false)?.fibre(&(2..5), &mut Vec::new())?, [1, 2, 3]);
        Ok(())
    }
}
