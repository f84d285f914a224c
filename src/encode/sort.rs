//! A stable, parallel radix sort of entries by their blocks.

use std::ops::Range;

use rayon::prelude::*;

use super::{
    entries::Entry,
    keys::{BlockKeys, Keys},
};
use crate::{Result, system::memory};

/// A bucket of about this size is sorted within one core's cache.
const BUCKET_BYTES: usize = 128 << 10;
const DIGIT_BITS: u32 = 11;
/// The places of this many entries are found before any is written, so that loads do not wait for
/// stores whose addresses are still unknown.
const GROUP: usize = 8;

/// The entries of `pieces` in the order of their blocks.
pub(super) fn sorted<E: Entry>(pieces: &[&[E]], keys: &Keys) -> Result<Vec<E>> {
    let len: usize = pieces.iter().map(|piece| piece.len()).sum();
    let mut entries = memory::zeroed::<E>(len as u64, "the sorted entries")?;
    let bits = keys.offset_bits + ordered_bits(pieces, keys)..keys.bits();
    if bits.is_empty() {
        let parts = cut(&mut entries, pieces.iter().map(|piece| piece.len()));
        parts.into_par_iter().zip(pieces).for_each(|(part, piece)| part.copy_from_slice(piece));
        return Ok(entries);
    }
    let leading = (size_of_val(&entries[..]) / BUCKET_BYTES).next_power_of_two().ilog2();
    let split = bits.end - leading.min(DIGIT_BITS).min(bits.end - bits.start);
    let sizes = distribute(pieces, split..bits.end, &mut entries);
    cut(&mut entries, sizes).into_par_iter().for_each_init(Vec::new, |spare, bucket| {
        sort_bucket(bucket, spare, bits.start..split);
    });
    Ok(entries)
}

/// Neighbouring parts of `all`, of these lengths.
pub(super) fn cut<T>(mut all: &mut [T], lengths: impl IntoIterator<Item = usize>) -> Vec<&mut [T]> {
    let take = |len| all.split_off_mut(..len).expect("the lengths add up to the whole");
    lengths.into_iter().map(take).collect()
}

/// Reads some bits of an entry's key.
pub(super) fn digit<E: Entry>(bits: Range<u32>) -> impl Fn(&E) -> usize + Copy {
    let (shift, mask) = (bits.start, (1_u64 << bits.len()) - 1);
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
        width == 0
            || pieces.windows(2).all(joins)
                && pieces.par_iter().all(|piece| piece.iter().map(low).is_sorted())
    };
    widths.iter().copied().find(ordered).unwrap_or(0)
}

/// Moves the entries to buckets by these bits. Gives the buckets' sizes.
fn distribute<E: Entry>(pieces: &[&[E]], bits: Range<u32>, out: &mut [E]) -> Vec<usize> {
    let (buckets, bucket) = (1 << bits.len(), digit(bits));
    let each = pieces.len().div_ceil(4 * rayon::current_num_threads()).max(1);
    let count = |task: &[&[E]]| {
        let mut counts = vec![0; buckets];
        task.iter().for_each(|piece| tally(piece, bucket, &mut counts));
        counts
    };
    let counts: Vec<Vec<usize>> = pieces.par_chunks(each).map(count).collect();
    let shares = |bucket: usize| counts.iter().map(move |counts| counts[bucket]);
    let mut slots: Vec<Vec<_>> = counts.iter().map(|_| Vec::with_capacity(buckets)).collect();
    for (k, part) in cut(out, (0..buckets).flat_map(shares)).into_iter().enumerate() {
        slots[k % counts.len()].push(part);
    }
    pieces.par_chunks(each).zip(slots).for_each(|(task, mut slots)| {
        task.iter().for_each(|piece| deal(piece, bucket, &mut slots));
    });
    (0..buckets).map(|bucket| shares(bucket).sum()).collect()
}

/// Sorts by these bits, lowest digit first.
fn sort_bucket<E: Entry>(bucket: &mut [E], spare: &mut Vec<E>, bits: Range<u32>) {
    if bucket.len() < 256 || bits.is_empty() {
        return bucket.sort_by_key(digit(bits));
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
        deal(from, digit, &mut cut(to, counts));
        (from, to) = (to, from);
    }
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
