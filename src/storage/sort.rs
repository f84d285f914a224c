//! The one sort of the library: a stable, parallel radix sort of entries by their keys.
//!
//! The leading bits of the keys deal the entries to buckets that fit a core's cache. Each bucket is
//! then sorted by the other bits, lowest digit first. With decimal digits, `[31, 12, 35, 11]` would
//! become the buckets `[12, 11]` and `[31, 35]`, and then `[11, 12]` and `[31, 35]`.

use std::ops::Range;

use bytemuck::Pod;
use rayon::prelude::*;

use super::keys::{BlockKeys, Keys};
use crate::{
    Result,
    system::{memory, parallel, watch::checkpoint},
};

/// The entries that a task takes at a time, and between two checks for a cancellation.
pub(crate) const PIECE: usize = 1 << 16;
/// Fewer entries than this are sorted sooner by comparing them than by counting their digits.
const LEAST_COUNTED: usize = 256;
/// A bucket of about this size is sorted within one core's cache.
const BUCKET_BYTES: usize = 128 << 10;
const DIGIT_BITS: u32 = 11;
/// The places of this many entries are found before any is written, so that loads do not wait for
/// stores whose addresses are still unknown.
const GROUP: usize = 8;

/// A key and the bits of a value, in as few words as they need.
pub(crate) trait Entry: Pod + Send + Sync {
    fn new(key: u64, value: u128) -> Self;
    fn key(self) -> u64;
    fn value(self) -> u128;
}

impl Entry for u64 {
    fn new(key: u64, value: u128) -> Self {
        key << 32 | value as u64
    }

    fn key(self) -> u64 {
        self >> 32
    }

    fn value(self) -> u128 {
        (self as u32).into()
    }
}

impl<const WORDS: usize> Entry for [u64; WORDS]
where
    Self: Pod,
{
    fn new(key: u64, value: u128) -> Self {
        std::array::from_fn(
            |word| if word == 0 { key } else { (value >> (64 * (word - 1))) as u64 },
        )
    }

    fn key(self) -> u64 {
        self[0]
    }

    fn value(self) -> u128 {
        self[1..].iter().rfold(0, |high, &word| high << 64 | u128::from(word))
    }
}

/// The entries of `pieces` in the order of their blocks.
pub(crate) fn sorted<E: Entry>(pieces: &[&[E]], keys: &Keys) -> Result<Vec<E>> {
    sorted_by(pieces, keys.offset_bits + ordered_bits(pieces, keys)..keys.bits())
}

/// The same in place, on this thread alone.
pub(crate) fn sort_here<E: Entry>(entries: &mut [E], keys: &Keys) -> Result<()> {
    let bits = keys.offset_bits + ordered_bits(&[entries], keys)..keys.bits();
    sort_bucket(entries, &mut Vec::new(), bits)
}

/// The entries of `pieces` in the order of these bits of their keys.
pub(crate) fn sorted_by<E: Entry>(pieces: &[&[E]], bits: Range<u32>) -> Result<Vec<E>> {
    let len: usize = pieces.iter().map(|piece| piece.len()).sum();
    if bits.is_empty() {
        let mut entries = memory::zeroed::<E>(len as u64, "the sorted entries")?;
        let parts = cut(&mut entries, pieces.iter().map(|piece| piece.len()));
        parallel::for_each(parts.into_iter().zip(pieces), |(part, piece)| {
            part.copy_from_slice(piece)
        });
        return Ok(entries);
    }
    sorted_from(len, (pieces.len(), &|piece, visit| visit(pieces[piece])), bits)
}

/// So many pieces, and a function that shows the entries of one. It may make them anew each time.
pub(crate) type Pieces<'a, E> = (usize, &'a (dyn Fn(usize, &mut dyn FnMut(&[E])) + Sync));

/// The same for `len` entries that need not be in memory together.
pub(crate) fn sorted_from<E: Entry>(
    len: usize,
    pieces: Pieces<E>,
    bits: Range<u32>,
) -> Result<Vec<E>> {
    let mut entries = memory::zeroed::<E>(len as u64, "the sorted entries")?;
    let leading = (size_of_val(&entries[..]) / BUCKET_BYTES).next_power_of_two().ilog2();
    let split = bits.end - leading.min(DIGIT_BITS).min(bits.end - bits.start);
    let sizes = distribute(pieces, split..bits.end, &mut entries)?;
    cut(&mut entries, sizes).into_par_iter().try_for_each_init(Vec::new, |spare, bucket| {
        checkpoint()?;
        sort_bucket(bucket, spare, bits.start..split)
    })?;
    Ok(entries)
}

/// Sorts between each two `bounds`, of which the first is where `entries` start. The keys lie within
/// `bits`, and the values of equal keys must rise, as positions do.
pub(crate) fn sort_parts(
    entries: &mut [[u64; 2]],
    bounds: &[usize],
    bits: Range<u32>,
) -> Result<()> {
    checkpoint()?;
    if entries.len() > PIECE && bounds.len() > 2 {
        let middle = bounds.len() / 2;
        let (low, high) = entries.split_at_mut(bounds[middle] - bounds[0]);
        let (low, high) = parallel::join(
            || sort_parts(low, &bounds[..=middle], bits.clone()),
            || sort_parts(high, &bounds[middle..], bits.clone()),
        );
        return low.and(high);
    }
    let mut spare = Vec::new();
    for pair in bounds.windows(2) {
        let part = &mut entries[pair[0] - bounds[0]..pair[1] - bounds[0]];
        if part.len() < 2 * LEAST_COUNTED || part.is_sorted() {
            // The values break ties, so the quicker sort that is not stable will do.
            part.sort_unstable_by_key(|&[key, value]| u128::from(key) << 64 | u128::from(value));
        } else if part.len() > PIECE {
            let sorted = sorted_by(&part.chunks(PIECE).collect::<Vec<_>>(), bits.clone())?;
            part.copy_from_slice(&sorted);
        } else {
            sort_bucket(part, &mut spare, bits.clone())?;
        }
    }
    Ok(())
}

/// Neighbouring parts of `all`, of these lengths.
pub(crate) fn cut<T>(mut all: &mut [T], lengths: impl IntoIterator<Item = usize>) -> Vec<&mut [T]> {
    let take = |len| all.split_off_mut(..len).expect("the lengths add up to the whole");
    lengths.into_iter().map(take).collect()
}

/// Reads some bits of an entry's key.
pub(crate) fn digit<E: Entry>(bits: Range<u32>) -> impl Fn(&E) -> usize + Copy {
    let (shift, mask) = (bits.start.min(u64::BITS - 1), ((1_u128 << bits.len()) - 1) as u64);
    move |entry| (entry.key() >> shift & mask) as usize
}

/// The most low bits of the blocks' keys that already never fall. A stable sort can skip them: from
/// rows to columns, it sorts by the column alone.
fn ordered_bits<E: Entry>(pieces: &[&[E]], keys: &Keys) -> u32 {
    let widths = match &keys.blocks {
        BlockKeys::Fields { widths } => &widths[..],
        BlockKeys::Ranks { .. } => &[keys.bits() - keys.offset_bits],
    };
    let ordered = |&width: &u32| {
        let low = digit(keys.offset_bits..keys.offset_bits + width);
        let joins = |pair: &[&[E]]| pair[0].last().map(low) <= pair[1].first().map(low);
        let rises = |piece: &&[E]| piece.iter().map(low).is_sorted();
        width == 0 || pieces.windows(2).all(joins) && parallel::all(pieces, rises)
    };
    widths.iter().copied().find(ordered).unwrap_or(0)
}

/// Moves the entries to buckets by these bits. Gives the buckets' sizes.
fn distribute<E: Entry>(
    (pieces, show): Pieces<E>,
    bits: Range<u32>,
    out: &mut [E],
) -> Result<Vec<usize>> {
    let (buckets, bucket) = (1 << bits.len(), digit(bits));
    let each = pieces.div_ceil(4 * rayon::current_num_threads()).max(1);
    let pieces = Vec::from_iter(0..pieces);
    let count = |task: &[usize]| -> Result<_> {
        let mut counts = vec![0; buckets];
        task.iter().try_for_each(|&k| {
            checkpoint().map(|()| show(k, &mut |piece| tally(piece, bucket, &mut counts)))
        })?;
        Ok(counts)
    };
    let counts: Vec<Vec<usize>> = parallel::try_map(pieces.chunks(each), count)?;
    let shares = |bucket: usize| counts.iter().map(move |counts| counts[bucket]);
    let mut slots: Vec<Vec<_>> = counts.iter().map(|_| Vec::with_capacity(buckets)).collect();
    for (k, part) in cut(out, (0..buckets).flat_map(shares)).into_iter().enumerate() {
        slots[k % counts.len()].push(part);
    }
    parallel::try_for_each(pieces.chunks(each).zip(slots), |(task, mut slots)| {
        task.iter().try_for_each(|&k| {
            checkpoint().map(|()| show(k, &mut |piece| deal(piece, bucket, &mut slots)))
        })
    })?;
    Ok((0..buckets).map(|bucket| shares(bucket).sum()).collect())
}

/// Sorts by these bits, lowest digit first.
fn sort_bucket<E: Entry>(bucket: &mut [E], spare: &mut Vec<E>, bits: Range<u32>) -> Result<()> {
    if bucket.len() < LEAST_COUNTED || bits.is_empty() {
        bucket.sort_by_key(digit(bits));
        return Ok(());
    }
    let passes = bits.len().div_ceil(DIGIT_BITS as usize);
    let width = bits.len().div_ceil(passes);
    spare.resize(spare.len().max(bucket.len()), E::zeroed());
    let (mut from, mut to) = (&mut *bucket, &mut spare[..]);
    to = &mut to[..from.len()];
    if passes % 2 == 1 {
        to.copy_from_slice(from);
        (from, to) = (to, from);
    }
    for pass in 0..passes {
        let start = bits.start + (pass * width) as u32;
        let digit = digit(start.min(bits.end)..bits.end.min(start + width as u32));
        let mut counts = vec![0; 1 << width];
        tally(from, digit, &mut counts);
        let mut slots = cut(to, counts);
        // If the keys' leading bits are all alike, one bucket holds every entry.
        for piece in from.chunks(PIECE) {
            checkpoint()?;
            deal(piece, digit, &mut slots);
        }
        (from, to) = (to, from);
    }
    Ok(())
}

#[inline(never)]
fn tally<E: Entry>(entries: &[E], digit: impl Fn(&E) -> usize, counts: &mut [usize]) {
    let (groups, rest) = entries.as_chunks::<GROUP>();
    for group in groups {
        let digits: [usize; GROUP] = std::array::from_fn(|k| digit(&group[k]));
        match all_same(digits) {
            true => counts[digits[0]] += GROUP,
            false => digits.iter().for_each(|&digit| counts[digit] += 1),
        }
    }
    rest.iter().for_each(|entry| counts[digit(entry)] += 1);
}

/// Moves each entry to the next slot of its digit.
#[inline(never)]
fn deal<E: Entry>(entries: &[E], digit: impl Fn(&E) -> usize, slots: &mut [&mut [E]]) {
    const COUNTED: &str = "the entries were counted";
    let (groups, rest) = entries.as_chunks::<GROUP>();
    for group in groups {
        let digits: [usize; GROUP] = std::array::from_fn(|k| digit(&group[k]));
        if all_same(digits) {
            slots[digits[0]].split_off_mut(..GROUP).expect(COUNTED).copy_from_slice(group);
            continue;
        }
        let places: [&mut E; GROUP] =
            std::array::from_fn(|k| slots[digits[k]].split_off_first_mut().expect(COUNTED));
        places.into_iter().zip(group).for_each(|(place, entry)| *place = *entry);
    }
    for entry in rest {
        *slots[digit(entry)].split_off_first_mut().expect(COUNTED) = *entry;
    }
}

#[inline(always)]
fn all_same(digits: [usize; GROUP]) -> bool {
    digits.iter().fold(0, |differ, digit| differ | (digit ^ digits[0])) == 0
}
