//! A shortcut past the walk, for whole rows of CSR, BSR, GCXS and their like, and for whole COO.
//!
//! The blocks of such a region lie together, so their keys and values can each be read as one array,
//! straight to their place. The keys are made from the indices as they are read. Say that a matrix with
//! 4 columns has the pointers `[0, 2, 2, 5]` and the indices `[0, 3, 1, 2, 3]`, and that the region is
//! rows `1..3`. It has positions `2..5`, all in its second row, so their keys are 5, 6 and 7.

use std::{ops::Range, sync::Arc};

use super::{ArraySlice, SparseLevel, Storage, StoredLevel, compressed::rise};
use crate::{
    DType, Result,
    format::array::Array,
    layout::{count, row_major, whole},
};

/// The pointers of a stretch are all in memory, where this many take 128 MiB.
const MOST_FIBRES: u128 = 1 << 24;
/// The indices that are read at once. They stay in the cache for their checks.
const INDICES_AT_ONCE: usize = 1 << 16;

/// All the blocks of a region, in stored order.
pub(crate) struct Stretch {
    /// Each block's row-major number in the region, as a `u32`. Reading them checks the indices.
    pub keys: ArraySlice,
    pub values: ArraySlice,
}

struct Keys {
    level: SparseLevel,
    /// The extents of the level's dimensions.
    extents: Vec<u64>,
    /// Where each fibre of the region starts, and where the last one ends.
    starts: Vec<u64>,
}

impl Storage {
    /// The blocks of `region`, of which there can be fewer than 2^32, if they lie together.
    pub fn stretch(&self, region: &[Range<u64>]) -> Result<Option<Stretch>> {
        let Some((StoredLevel::Sparse(level), above)) = self.levels.split_last() else {
            return Ok(None);
        };
        // Only a dense outermost level may be cut.
        let (cut, all) = (above.len().min(1), whole(&self.shape));
        let lies_together = above.iter().all(|level| matches!(level, StoredLevel::Dense { .. }))
            && region[cut..] == all[cut..]
            && !region.iter().any(Range::is_empty);
        let fibres = count(region[..level.dim].iter().map(|range| range.end - range.start));
        if !lies_together || fibres > MOST_FIBRES || self.iso || self.structure.is_some() {
            return Ok(None);
        }
        let first = region[0].start * count(&self.shape[cut..level.dim]) as u64;
        let starts = level.starts(first..first + fibres as u64)?;
        let (start, blocks) = (starts[0], starts[starts.len() - 1] - starts[0]);
        let (size, width) = (count(&self.shape[self.tail..]) as u64, self.dtype.bits() as u64);
        let first_bit = (self.first + start * size) * width;
        let extents = self.shape[level.dim..self.tail].to_vec();
        let keys = Arc::new(Keys { level: level.clone(), extents, starts });
        Ok(first_bit.is_multiple_of(8).then(|| Stretch {
            keys: ArraySlice { array: keys, start: 0, bits: blocks * 32 },
            values: ArraySlice {
                array: self.values.clone(),
                start: first_bit / 8,
                bits: blocks * size * width,
            },
        }))
    }
}

/// Reads 64-bit numbers from position `start` on, and says whether all fit in 32 bits.
fn read_narrowed(array: &dyn Array, start: u64, narrow: &mut [u32]) -> Result<bool> {
    const AT_ONCE: usize = 1 << 14;
    let (mut wide, mut all_bits) = (vec![0_u64; AT_ONCE.min(narrow.len())], 0);
    for (part, start) in narrow.chunks_mut(AT_ONCE).zip((start..).step_by(AT_ONCE)) {
        let wide = &mut wide[..part.len()];
        array.read_into(start, bytemuck::cast_slice_mut(wide))?;
        for (narrow, &number) in part.iter_mut().zip(&*wide) {
            (*narrow, all_bits) = (number as u32, all_bits | number);
        }
    }
    Ok(all_bits >> 32 == 0)
}

impl Keys {
    /// Each fibre that has any of `len` positions from `start` on: its first key, and its part of those.
    fn fibres(&self, start: u64, len: usize) -> impl Iterator<Item = (u32, Range<usize>)> {
        let (Self { extents, starts, .. }, end) = (self, start + len as u64);
        let (first, size) = (starts.partition_point(|&at| at <= start) - 1, count(extents) as u32);
        let own = move |at: u64| (at.clamp(start, end) - start) as usize;
        let fibres = (first..starts.len() - 1).take_while(move |&fibre| starts[fibre] < end);
        fibres.map(move |fibre| (fibre as u32 * size, own(starts[fibre])..own(starts[fibre + 1])))
    }

    /// [`make`](Self::make) for one array of 32-bit or 64-bit indices, which are read into `keys` and
    /// checked there. Says whether they are such indices, and right.
    fn make_in_place(&self, start: u64, keys: &mut [[u8; 4]]) -> Result<bool> {
        let ([indices], Ok(keys)) =
            (&self.level.indices[..], bytemuck::try_cast_slice_mut::<_, u32>(keys))
        else {
            return Ok(false);
        };
        match indices.array.dtype().bits() {
            _ if self.extents[0] > 1 << 31 => return Ok(false),
            32 => indices.array.read_into(start, bytemuck::cast_slice_mut(keys))?,
            64 if read_narrowed(&*indices.array, start, keys)? => {}
            _ => return Ok(false),
        }
        let goes_on = self.starts.binary_search(&start).is_err();
        if goes_on && indices.read(start - 1..start)?.widen(0)[0] >= keys[0].into() {
            return Ok(false);
        }
        Ok(self.fibres(start, keys.len()).all(|(corner, own)| {
            let own = &mut keys[own];
            let is_right =
                own.last().is_none_or(|&last| u64::from(last) < self.extents[0] && rise(own));
            own.iter_mut().for_each(|key| *key = key.wrapping_add(corner));
            is_right
        }))
    }

    /// Writes the keys from position `start` of the level on.
    fn make(&self, start: u64, keys: &mut [[u8; 4]]) -> Result<()> {
        let (Self { level, extents, starts }, end) = (self, start + keys.len() as u64);
        let (columns, before) = level.read_checked(start..end, starts, extents)?;
        for (corner, own) in self.fibres(start, keys.len()) {
            keys[own].fill(corner.to_ne_bytes());
        }
        for (column, stride) in columns.iter().zip(row_major(extents)) {
            column.add_to(keys, before, stride as u32);
        }
        Ok(())
    }
}

impl Array for Keys {
    fn dtype(&self) -> DType {
        DType::U32
    }

    fn len(&self) -> u64 {
        self.starts[self.starts.len() - 1] - self.starts[0]
    }

    fn read_into(&self, start: u64, out: &mut [u8]) -> Result<()> {
        let positions = (self.starts[0] + start..).step_by(INDICES_AT_ONCE);
        let parts = out.as_chunks_mut().0.chunks_mut(INDICES_AT_ONCE);
        parts.zip(positions).try_for_each(|(keys, start)| {
            match self.make_in_place(start, keys)? {
                true => Ok(()),
                false => self.make(start, keys),
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::read_narrowed;
    use crate::{DType, Tensor, format::array::MemoryArray};

    #[test]
    fn an_index_of_64_bits_is_not_taken_for_its_low_half() -> crate::Result<()> {
        let narrowed = |last: i64| {
            let wide = Vec::from_iter((0..20_000).chain([last]));
            let mut narrow = vec![0; 20_000];
            let fits = read_narrowed(&*MemoryArray::shared(DType::I64, wide), 1, &mut narrow)?;
            Ok::<_, crate::Error>(fits.then_some(narrow))
        };
        assert_eq!(narrowed(7)?, Some(Vec::from_iter((1..20_000).chain([7]))));
        assert_eq!([narrowed((1 << 32) + 7)?, narrowed(7 - (1 << 32))?], [None, None]);
        Ok(())
    }

    #[test]
    fn the_example() -> crate::Result<()> {
        let (pointers, indices) = (vec![0, 2, 2, 5], vec![0, 3, 1, 2, 3]);
        let matrix = Tensor::from_csr([3, 4], pointers, indices, vec![1_u8, 2, 3, 4, 5])?;
        let storage = &matrix.stored().storage;
        let rows = storage.stretch(&[1..3, 0..4])?.expect("whole rows lie together");
        assert_eq!(bytemuck::cast_slice::<_, u32>(&rows.keys.read()?), [5, 6, 7]);
        assert_eq!(*rows.values.read()?, [3, 4, 5]);
        assert!(storage.stretch(&[1..3, 1..4])?.is_none());
        Ok(())
    }
}
