//! Sorts the indices of any levels, and sums duplicates.

use std::ops::Range;

use rayon::prelude::*;

use super::{
    indices::{Column, SparseLevel},
    parts::load,
};
use crate::{
    Buffer, DType, Descriptor, Error, Level, Number, Result, array::MemoryArray, bits,
    container::Contents, memory,
};

const SORTING: &str = "sorting the indices";

/// The same tensor with sorted, unique indices. If they were so already, the values stay unread.
/// Pointers that break the rules, and indices out of range, are errors.
pub(crate) fn repair(contents: &Contents) -> Result<Contents> {
    let mut repaired = contents.clone();
    // None while every position is where it was.
    let mut moves: Option<Moves> = None;
    // The positions that the dense levels since the last sparse one make of each of its own.
    let (mut dim, mut block, mut old_count) = (0, 1, 1);
    for level in &contents.descriptor.levels {
        let dims = dim..dim + level.rank();
        dim = dims.end;
        if let Level::Dense(_) = level {
            let extents = &contents.descriptor.storage_shape[dims];
            block = extents
                .iter()
                .fold(block, |all, &extent| usize::saturating_mul(all, extent as usize));
            continue;
        }
        let level = SparseLevel::read(contents, dims)?;
        let mut keep = |column: &Column, bytes| {
            repaired.arrays.insert(column.name.clone(), MemoryArray::shared(column.dtype, bytes));
        };
        if moves.is_none() && level.is_sorted() {
            level.pointers.iter().chain(&level.indices).for_each(|c| keep(c, c.bytes.clone()));
        } else {
            let (sorted, bounds) = sort(&level, moves.as_ref(), block)?;
            if let Some(pointers) = &level.pointers {
                keep(pointers, narrow(&bounds, pointers.dtype)?);
            }
            for column in &level.indices {
                keep(column, sorted.pick(&column.bytes, column.dtype.bits(), 1)?);
            }
            moves = Some(sorted);
        }
        (block, old_count) = (1, level.len());
    }
    if let Some(moves) = moves {
        move_values(&mut repaired, &moves, block, old_count)?;
    }
    Ok(repaired)
}

/// A key that orders as an index tuple does, and that tuple's old position.
type Entry = (u64, usize);

/// The old positions of a sparse level that make up each new one.
struct Moves {
    entries: Vec<Entry>,
    /// Where each new position starts in `entries`, and their end; none without duplicates.
    starts: Option<Vec<usize>>,
}

impl Moves {
    fn len(&self) -> usize {
        self.starts.as_ref().map_or(self.entries.len(), |starts| starts.len() - 1)
    }

    #[inline]
    fn sources(&self, new: usize) -> &[Entry] {
        &self.entries[self.starts.as_ref().map_or(new..new + 1, |at| at[new]..at[new + 1])]
    }

    /// For each new position, the `block` elements of the first old one.
    fn pick(&self, source: &[u8], bits: usize, block: usize) -> Result<Buffer> {
        let (entries, bits) = (&self.entries[..], bits * block);
        match &self.starts {
            None => gather(source, bits, self.len(), |new| entries[new].1),
            Some(starts) => gather(source, bits, self.len(), |new| entries[starts[new]].1),
        }
    }
}

/// `count` items of `bits` each, of which item `k` is item `from(k)` of `source`.
pub(super) fn gather(
    source: &[u8],
    bits: usize,
    count: usize,
    from: impl Fn(usize) -> usize + Sync,
) -> Result<Buffer> {
    fn fixed<const N: usize>(source: &[u8], out: &mut [u8], from: impl Fn(usize) -> usize + Sync) {
        const RUN: usize = 256;
        let (source, out) = (source.as_chunks::<N>().0, out.as_chunks_mut::<N>().0);
        out.par_chunks_mut(RUN).with_min_len(16).enumerate().for_each(|(run, out)| {
            // With the places known first, the cache misses of the copies overlap.
            let mut places = [0; RUN];
            places.iter_mut().zip(run * RUN..).take(out.len()).for_each(|(at, k)| *at = from(k));
            out.iter_mut().zip(places).for_each(|(item, at)| *item = source[at]);
        });
    }
    Buffer::build((count * bits).div_ceil(8) as u64, "a reordered array", |out| {
        match bits {
            0 => {}
            8 => fixed::<1>(source, out, from),
            16 => fixed::<2>(source, out, from),
            32 => fixed::<4>(source, out, from),
            64 => fixed::<8>(source, out, from),
            _ if bits.is_multiple_of(8) => {
                out.par_chunks_mut(bits / 8).enumerate().for_each(|(k, o)| {
                    o.copy_from_slice(&source[from(k) * (bits / 8)..][..bits / 8]);
                })
            }
            // Every packed type is a whole number of 2-bit elements.
            _ => (0..count).for_each(|k| {
                bits::copy(source, from(k) * (bits / 2), out, k * (bits / 2), bits / 2, 2);
            }),
        }
        Ok(())
    })
}

fn narrow(bounds: &[usize], dtype: DType) -> Result<Buffer> {
    Buffer::build(dtype.bytes(bounds.len()) as u64, "the pointers", |out| {
        bounds.iter().enumerate().for_each(|(k, &at)| bits::set(out, dtype.bits(), k, at as u128));
        Ok(())
    })
}

/// Sorts a level whose parents are blocks of the positions that moved by `outer`. Gives the new
/// pointers too.
fn sort(level: &SparseLevel, outer: Option<&Moves>, block: usize) -> Result<(Moves, Vec<usize>)> {
    let (keys, width) = level.keys()?;
    let parents = outer.map_or(level.bounds.len() - 1, |outer| outer.len() * block);
    let mut entries = memory::zeroed::<Entry>(keys.len() as u64, SORTING)?;
    let mut bounds = memory::zeroed::<usize>(parents as u64 + 1, SORTING)?;
    if parents == 1 {
        let buckets = distribute(&keys, width, &mut entries);
        sort_between(&mut entries, &buckets);
        bounds[1] = entries.len();
    } else {
        let mut end = 0;
        for parent in 0..parents {
            let mut adopt = |old: usize| {
                let (from, to) = (level.bounds[old] as usize, level.bounds[old + 1] as usize);
                for (&key, position) in keys[from..to].iter().zip(from..) {
                    entries[end] = (key, position);
                    end += 1;
                }
            };
            match outer.map(|outer| outer.sources(parent / block)) {
                Some(merged) => merged.iter().for_each(|old| adopt(old.1 * block + parent % block)),
                None => adopt(parent),
            }
            bounds[parent + 1] = end;
        }
        sort_between(&mut entries, &bounds);
    }
    drop(keys);
    let starts = merge_duplicates(&entries, &mut bounds)?;
    Ok((Moves { entries, starts }, bounds))
}

/// A counting sort by the keys' leading bits, into buckets that fit the cache. Gives their bounds.
fn distribute(keys: &[u64], width: u32, entries: &mut [Entry]) -> Vec<usize> {
    const BUCKET_BITS: u32 = 11;
    let bucket = |key: u64| (key >> width.saturating_sub(BUCKET_BITS)) as usize;
    let mut bounds = vec![0; (1 << BUCKET_BITS) + 1];
    keys.iter().for_each(|&key| bounds[bucket(key) + 1] += 1);
    (1..bounds.len()).for_each(|k| bounds[k] += bounds[k - 1]);
    let mut next = bounds.clone();
    for (position, &key) in keys.iter().enumerate() {
        entries[next[bucket(key)]] = (key, position);
        next[bucket(key)] += 1;
    }
    bounds
}

/// Sorts between each two `bounds`, of which the first is where `entries` start.
fn sort_between(entries: &mut [Entry], bounds: &[usize]) {
    let order = |&(key, position): &Entry| u128::from(key) << 64 | position as u128;
    let part = |pair: &[usize]| -> Range<usize> { pair[0] - bounds[0]..pair[1] - bounds[0] };
    if entries.len() < 1 << 15 {
        bounds.windows(2).for_each(|pair| entries[part(pair)].sort_unstable_by_key(order));
    } else if bounds.len() == 2 {
        entries.par_sort_unstable_by_key(order);
    } else {
        let middle = bounds.len() / 2;
        let (low, high) = entries.split_at_mut(bounds[middle] - bounds[0]);
        rayon::join(
            || sort_between(low, &bounds[..=middle]),
            || sort_between(high, &bounds[middle..]),
        );
    }
}

/// If there are duplicates, gives the start of each run of them, and makes `bounds` count runs.
fn merge_duplicates(entries: &[Entry], bounds: &mut [usize]) -> Result<Option<Vec<usize>>> {
    let runs = |from: usize, to: usize| entries[from..to].chunk_by(|a, b| a.0 == b.0);
    let count: usize = bounds.par_windows(2).map(|pair| runs(pair[0], pair[1]).count()).sum();
    if count == entries.len() {
        return Ok(None);
    }
    let (mut starts, mut done) = (memory::zeroed::<usize>(count as u64 + 1, SORTING)?, 0);
    for bound in &mut bounds[1..] {
        for run in runs(starts[done], *bound) {
            starts[done + 1] = starts[done] + run.len();
            done += 1;
        }
        *bound = done;
    }
    Ok(Some(starts))
}

/// Moves the `block` values, and the scales, of each of the last sparse level's positions.
fn move_values(
    contents: &mut Contents,
    moves: &Moves,
    block: usize,
    old_count: usize,
) -> Result<()> {
    let Contents { descriptor, arrays, .. } = contents;
    let Descriptor { value_type: dtype, iso, .. } = *descriptor;
    descriptor.stored_values = (moves.len() * block) as u64;
    if let Some(quantization) = &descriptor.quantization {
        if moves.starts.is_some() {
            return Err(Error::request("duplicates of quantized values cannot be summed exactly"));
        }
        if quantization.block.is_some() {
            let (scales, dtype) = (&*arrays["scales"], quantization.scale_type);
            let each = scales.len() as usize / old_count.max(1);
            let moved = moves.pick(&load(scales)?, dtype.bits(), each)?;
            arrays.insert("scales".into(), MemoryArray::shared(dtype, moved));
        }
    }
    if iso && (moves.starts.is_none() || dtype == DType::Bool) {
        return Ok(());
    }
    let (old, width) = (load(&*arrays["values"])?, dtype.bits());
    let old = &*old;
    let value = |position| bits::get(old, width, if iso { 0 } else { position });
    let sum = |out: &mut [u8]| {
        for position in 0..moves.len() * block {
            let mut terms = moves.sources(position / block).iter();
            let mut term = || terms.next().map(|old| value(old.1 * block + position % block));
            let mut total = term().unwrap_or_default();
            while let Some(next) = term() {
                total = add(dtype, total, next)?;
            }
            bits::set(out, width, position, total);
        }
        Ok(())
    };
    let values = match moves.starts {
        None => moves.pick(old, width, block)?,
        Some(_) => {
            let bytes = dtype.checked_bytes(descriptor.stored_values).unwrap_or(u64::MAX);
            Buffer::build(bytes, "the summed values", sum)?
        }
    };
    descriptor.iso = false;
    arrays.insert("values".into(), MemoryArray::shared(dtype, values));
    Ok(())
}

/// Adds as NumPy does: integers wrap, floats overflow to infinity, and booleans are or-ed.
fn add(dtype: DType, a: u128, b: u128) -> Result<u128> {
    let sum = match (Number::decode(dtype, a), Number::decode(dtype, b)) {
        _ if dtype == DType::Bool => Some((a != 0 || b != 0).into()),
        (Number::Integer(_), _) => Some((a + b) & ((1 << dtype.bits()) - 1)),
        (Number::Complex(..), _) => {
            let (part, half) = (dtype.carrier(), dtype.bits() / 2);
            Some(add(part, a, b)? | add(part, a >> half, b >> half)? << half)
        }
        (a, b) => {
            let sum = a.real() + b.real();
            let infinity = Number::Real(f64::INFINITY.copysign(sum));
            Number::Real(sum).encode(dtype).or_else(|| infinity.encode(dtype))
        }
    };
    sum.ok_or_else(|| Error::request(format!("the sum of two duplicates is too large for {dtype}")))
}
