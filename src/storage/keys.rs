//! One word that orders as a tuple of stored coordinates does.
//!
//! In the shape `[5, 3, 2, 2]` with blocks of 2 x 2, the first two coordinates take 3 and 2 bits, and
//! the offset in a block 2. So `(4, 1, 1, 0)` has the key `0b100_01_10`.

use std::ops::Range;

use super::sort::{PIECE, sorted_by};
use crate::{
    Error, Result,
    format::bits,
    layout::{Columns, count, row_major},
    system::{memory, watch::checkpoint},
};

/// An entry's key is its block's key, above the bits of its offset in the block.
pub(crate) struct Keys {
    pub offset_bits: u32,
    pub blocks: BlockKeys,
    /// The dimensions above the dense tail.
    tail: usize,
    tail_strides: Vec<u64>,
}

pub(crate) enum BlockKeys {
    /// A field of bits for each dimension. The dimensions from `d` on take `widths[d]` bits.
    Fields { widths: Vec<u32> },
    /// Where the fields pass one word: the place in this sorted list of coordinates.
    Ranks { tuples: Vec<u64> },
}

impl Keys {
    /// Keys of at most `most_bits` for a `shape` whose dense tail starts at `tail`. To read
    /// coordinates back from a key, that must be less than 64.
    ///
    /// If the fields do not fit, `tuples` is asked for all entries' coordinates above the tail, one
    /// entry after the other.
    pub fn new(
        shape: &[u64],
        tail: usize,
        most_bits: u32,
        tuples: impl FnOnce() -> Result<Vec<u64>>,
    ) -> Result<Self> {
        let offset_bits = bits::to_count(count(&shape[tail..]) as u64);
        let width =
            |dim: usize| shape[dim..tail].iter().map(|&extent| bits::to_count(extent)).sum();
        let blocks = match width(0) + offset_bits <= most_bits {
            true => BlockKeys::Fields { widths: (0..=tail).map(width).collect() },
            false => BlockKeys::Ranks { tuples: distinct(&tuples()?, &shape[..tail])? },
        };
        let keys = Self { offset_bits, blocks, tail, tail_strides: row_major(&shape[tail..]) };
        match keys.bits() <= most_bits {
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
                let factors =
                    widths[1..].iter().map(|width| 1_u64.unbounded_shl(width + self.offset_bits));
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

/// The coordinates in `columns`, one entry after the other.
pub(crate) fn tuples(columns: &[Vec<u64>]) -> Vec<u64> {
    let entries = 0..columns.first().map_or(0, Vec::len);
    entries.flat_map(|entry| columns.iter().map(move |column| column[entry])).collect()
}

/// The different ones of `tuples` in order, each with a coordinate below each of the `extents`.
fn distinct(tuples: &[u64], extents: &[u64]) -> Result<Vec<u64>> {
    const WHAT: &str = "sorting the coordinates";
    let rank = extents.len();
    let tuple = |number: u64| &tuples[number as usize * rank..][..rank];
    let mut order = memory::zeroed::<[u64; 2]>((tuples.len() / rank) as u64, WHAT)?;
    order.iter_mut().zip(0..).for_each(|(entry, number)| entry[1] = number);
    // The sort is stable, so after the last coordinate, and so on up to the first, all are in order.
    for (dim, &extent) in extents.iter().enumerate().rev() {
        for piece in order.chunks_mut(PIECE) {
            checkpoint()?;
            piece.iter_mut().for_each(|entry| entry[0] = tuple(entry[1])[dim]);
        }
        order = sorted_by(&order.chunks(PIECE).collect::<Vec<_>>(), 0..bits::to_count(extent))?;
    }
    let (mut distinct, mut end) = (memory::zeroed::<u64>(tuples.len() as u64, WHAT)?, 0);
    for piece in order.chunks(PIECE) {
        checkpoint()?;
        for tuple in piece.iter().map(|entry| tuple(entry[1])) {
            if !distinct[..end].ends_with(tuple) {
                distinct[end..][..rank].copy_from_slice(tuple);
                end += rank;
            }
        }
    }
    distinct.truncate(end);
    Ok(distinct)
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
