//! One word that orders as a tuple of stored coordinates does.

use std::ops::Range;

use rayon::prelude::*;

use super::entries::Elements;
use crate::{
    Descriptor, Error, Result,
    format::bits,
    layout::{Columns, count, row_major},
    system::memory,
};

/// An entry's key is its block's key, above the bits of its offset in the block.
pub(super) struct Keys {
    pub offset_bits: u32,
    pub blocks: BlockKeys,
    /// The dimensions above the dense tail.
    tail: usize,
    tail_strides: Vec<u64>,
}

pub(super) enum BlockKeys {
    /// A field of bits for each dimension. The dimensions from `d` on take `widths[d]` bits.
    Fields { widths: Vec<u32> },
    /// Where the fields pass one word: the place in this sorted list of coordinates.
    Ranks { tuples: Vec<u64> },
}

impl Keys {
    pub fn new(source: &Elements, target: &Descriptor) -> Result<Self> {
        let (tail, shape) = (target.tail_start(), &target.storage_shape);
        let offset_bits = bits::to_count(count(&shape[tail..]) as u64);
        let width =
            |dim: usize| shape[dim..tail].iter().map(|&extent| bits::to_count(extent)).sum();
        let blocks = match width(0) + offset_bits < u64::BITS {
            true => BlockKeys::Fields { widths: (0..=tail).map(width).collect() },
            false => BlockKeys::Ranks { tuples: distinct_tuples(source, tail)? },
        };
        let keys = Self { offset_bits, blocks, tail, tail_strides: row_major(&shape[tail..]) };
        match keys.bits() < u64::BITS {
            true => Ok(keys),
            false => Err(Error::too_large("the blocks would hold 2^61 values or more")),
        }
    }

    pub fn bits(&self) -> u32 {
        self.offset_bits
            + match &self.blocks {
                BlockKeys::Fields { widths } => widths[0],
                BlockKeys::Ranks { tuples } => bits::to_count((tuples.len() / self.tail) as u64),
            }
    }

    /// The keys of `len` entries.
    pub fn of(&self, mut columns: Columns, len: usize) -> Vec<u64> {
        let tail = columns.split_off(self.tail).into_iter().zip(self.tail_strides.iter().copied());
        let mut terms: Vec<(Vec<u64>, u64)> = match &self.blocks {
            BlockKeys::Fields { widths } => {
                let factors = widths[1..].iter().map(|width| 1 << (width + self.offset_bits));
                columns.into_iter().zip(factors).chain(tail).collect()
            }
            BlockKeys::Ranks { tuples } => {
                let ranks = (0..len).map(|entry| rank(tuples, &columns, entry)).collect();
                [(ranks, 1 << self.offset_bits)].into_iter().chain(tail).collect()
            }
        };
        let (mut keys, mut factor) = terms.pop().unwrap_or_else(|| (vec![0; len], 1));
        for (column, weight) in terms.into_iter().chain((factor > 1).then(|| (vec![0; len], 0))) {
            let pairs = keys.iter_mut().zip(column);
            // Shifts are vectorised, and products of 64 bits are not.
            match (factor, weight.is_power_of_two().then(|| weight.trailing_zeros())) {
                (1, Some(shift)) => pairs.for_each(|(key, x)| *key += x << shift),
                _ => pairs.for_each(|(key, x)| *key = *key * factor + x * weight),
            }
            factor = 1;
        }
        keys
    }

    /// The bits of a key that hold a coordinate above the tail, unless blocks are ranked.
    pub fn field(&self, dim: usize) -> Option<Range<u32>> {
        let BlockKeys::Fields { widths } = &self.blocks else { return None };
        Some(widths[dim + 1] + self.offset_bits..widths[dim] + self.offset_bits)
    }

    /// An entry's coordinate above the tail.
    #[inline]
    pub fn coordinate(&self, key: u64, dim: usize) -> u64 {
        let block = key >> self.offset_bits;
        match &self.blocks {
            BlockKeys::Fields { widths } => (block & ((1 << widths[dim]) - 1)) >> widths[dim + 1],
            BlockKeys::Ranks { tuples } => tuples[block as usize * self.tail + dim],
        }
    }

    /// Whether two entries have the same coordinates before `dim`.
    #[inline]
    pub fn agree(&self, a: u64, b: u64, dim: usize) -> bool {
        match &self.blocks {
            BlockKeys::Fields { widths } => (a ^ b) >> (widths[dim] + self.offset_bits) == 0,
            BlockKeys::Ranks { .. } => {
                (0..dim).all(|dim| self.coordinate(a, dim) == self.coordinate(b, dim))
            }
        }
    }
}

/// The coordinates of the blocks that have entries, sorted, one after the other.
fn distinct_tuples(source: &Elements, rank: usize) -> Result<Vec<u64>> {
    let pieces = source.visit(|found, _| {
        let columns = &found.columns[..rank];
        let tuple = |entry| columns.iter().map(move |column: &Vec<u64>| column[entry]);
        Ok((0..found.sources.len()).flat_map(tuple).collect::<Vec<u64>>())
    })?;
    let words: u128 = pieces.iter().map(|piece| piece.len() as u128).sum();
    memory::reserve(words * 32, "sorting the coordinates")?;
    let mut tuples: Vec<&[u64]> = pieces.iter().flat_map(|piece| piece.chunks(rank)).collect();
    tuples.par_sort_unstable();
    tuples.dedup();
    Ok(tuples.concat())
}

fn rank(tuples: &[u64], columns: &Columns, entry: usize) -> u64 {
    let (mut low, mut high) = (0, tuples.len() / columns.len());
    while high - low > 1 {
        let middle = low.midpoint(high);
        let tuple = tuples[middle * columns.len()..][..columns.len()].iter();
        match tuple.le(columns.iter().map(|column| &column[entry])) {
            true => low = middle,
            false => high = middle,
        }
    }
    low as u64
}
