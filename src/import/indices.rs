//! The pointers and indices of one sparse level, before they are known to be sorted.

use std::ops::Range;

use rayon::prelude::*;

use super::parts::load;
use crate::{Buffer, DType, Diagnostic, Error, Number, Result, bits, container::Contents, memory};

/// The positions that are widened at a time, so that they stay in the first-level cache.
const RUN: usize = 2048;

/// Element `position` of an array of integers.
pub(super) fn integer(bytes: &[u8], dtype: DType, position: usize) -> i128 {
    match Number::decode(dtype, bits::get(bytes, dtype.bits(), position)) {
        Number::Integer(n) => n,
        _ => i128::MIN,
    }
}

/// An array of pointers or indices in memory.
pub(super) struct Column {
    pub name: String,
    pub dtype: DType,
    pub bytes: Buffer,
}

impl Column {
    fn load(contents: &Contents, name: String) -> Result<Self> {
        let array = &*contents.arrays[&name];
        Ok(Self { dtype: array.dtype(), bytes: load(array)?, name })
    }

    fn len(&self) -> usize {
        self.bytes.len() / self.dtype.bytes(1)
    }

    /// The bits of the elements from `start` on. A negative one is past its type's largest.
    fn widen(&self, start: usize, out: &mut [u64]) {
        fn widen<const N: usize>(bytes: &[u8], out: &mut [u64]) {
            for (wide, narrow) in out.iter_mut().zip(bytes.as_chunks::<N>().0) {
                let mut padded = [0; 8];
                padded[..N].copy_from_slice(narrow);
                *wide = u64::from_le_bytes(padded);
            }
        }
        let bytes = &self.bytes[self.dtype.bytes(start)..];
        match self.dtype.bits() {
            8 => widen::<1>(bytes, out),
            16 => widen::<2>(bytes, out),
            32 => widen::<4>(bytes, out),
            _ => widen::<8>(bytes, out),
        }
    }

    /// The first position whose element is negative, or `end` or more.
    fn first_outside(&self, end: u64) -> Option<usize> {
        let signed = self.dtype.is_signed_integer();
        let end = if signed { end.min(1 << (self.dtype.bits() - 1)) } else { end };
        runs(self.len()).find_map_first(|run| {
            let wide = &mut [0; RUN][..run.len()];
            self.widen(run.start, wide);
            wide.iter().position(|&index| index >= end).map(|k| run.start + k)
        })
    }

    fn fault(&self, rule: &'static str, position: usize, what: &str, expected: String) -> Error {
        Diagnostic::error(rule, format!("{}[{position}] {what}", self.name))
            .in_array(&self.name, Some(position as u64))
            .expected(expected, integer(&self.bytes, self.dtype, position))
            .into()
    }

    /// The pointers into `count` positions, if they keep the rules.
    fn bounds(&self, count: u64) -> Result<Vec<u64>> {
        let mut bounds = memory::zeroed(self.len() as u64, "the pointers")?;
        self.widen(0, &mut bounds);
        if bounds[0] != 0 {
            return Err(self.fault("pointers-start", 0, "is not 0", "0".into()));
        }
        let outside = self.first_outside(count + 1);
        let inside = &bounds[..outside.unwrap_or(bounds.len())];
        let negative = outside.filter(|&k| integer(&self.bytes, self.dtype, k) < 0);
        if let Some(k) = inside.windows(2).position(|w| w[0] > w[1]).map(|k| k + 1).or(negative) {
            return Err(self.fault(
                "pointers-order",
                k,
                "falls",
                format!("{} or more", bounds[k - 1]),
            ));
        }
        match (outside, bounds.len() - 1) {
            (Some(k), _) => Err(self.fault(
                "pointers-end",
                k,
                "lies past the indices",
                format!("at most {count}"),
            )),
            (_, last) if bounds[last] != count => Err(self.fault(
                "pointers-end",
                last,
                "is not the number of indices",
                count.to_string(),
            )),
            _ => Ok(bounds),
        }
    }
}

fn runs(len: usize) -> impl IndexedParallelIterator<Item = Range<usize>> {
    let run = move |k: usize| k * RUN..len.min((k + 1) * RUN);
    (0..len.div_ceil(RUN)).into_par_iter().with_min_len(16).map(run)
}

/// A sparse level whose pointers keep the rules, and whose indices are in range.
pub(super) struct SparseLevel {
    /// None at the root.
    pub pointers: Option<Column>,
    /// The pointers, or the two that the root would have.
    pub bounds: Vec<u64>,
    pub indices: Vec<Column>,
    extents: Vec<u64>,
}

impl SparseLevel {
    /// Reads the level that takes the stored dimensions `dims`.
    pub(super) fn read(contents: &Contents, dims: Range<usize>) -> Result<Self> {
        let column = |dim| Column::load(contents, format!("indices_{dim}"));
        let indices: Vec<_> = dims.clone().into_par_iter().map(column).collect::<Result<_>>()?;
        let pointers = (dims.start > 0).then(|| format!("pointers_to_{}", dims.start));
        let pointers = pointers.map(|name| Column::load(contents, name)).transpose()?;
        let count = indices[0].len() as u64;
        let bounds = pointers.as_ref().map_or(Ok(vec![0, count]), |column| column.bounds(count))?;
        let extents = contents.descriptor.storage_shape[dims].to_vec();
        for (column, &extent) in indices.iter().zip(&extents) {
            if let Some(position) = column.first_outside(extent) {
                let expected = format!("an index of 0 or more, below {extent}");
                return Err(column.fault("index-range", position, "is out of range", expected));
            }
        }
        Ok(Self { pointers, bounds, indices, extents })
    }

    pub(super) fn len(&self) -> usize {
        self.indices[0].len()
    }

    /// Whether the tuples between each two pointers are unique and in order.
    pub(super) fn is_sorted(&self) -> bool {
        runs(self.len().saturating_sub(1)).all(|run| {
            // Whether position `run.start + k + 1` may follow the one before it.
            let (rises, wide) = (&mut [false; RUN][..run.len()], &mut [0; RUN + 1][..=run.len()]);
            for column in self.indices.iter().rev() {
                column.widen(run.start, wide);
                for (rises, pair) in rises.iter_mut().zip(wide.windows(2)) {
                    *rises = (pair[0] < pair[1]) | (pair[0] == pair[1]) & *rises;
                }
            }
            let later = &self.bounds[self.bounds.partition_point(|&b| b <= run.start as u64)..];
            for &bound in later.iter().take_while(|&&bound| bound <= run.end as u64) {
                rises[bound as usize - run.start - 1] = true;
            }
            !rises.contains(&false)
        })
    }

    /// For each position a number that orders as its tuple does, and the bits that those take.
    pub(super) fn keys(&self) -> Result<(Vec<u64>, u32)> {
        let width = |extent: &u64| u64::BITS - extent.saturating_sub(1).leading_zeros();
        let total: u32 = self.extents.iter().map(width).sum();
        let mut keys = memory::zeroed::<u64>(self.len() as u64, "sorting the indices")?;
        if total > u64::BITS {
            self.rank(&mut keys)?;
            return Ok((keys, width(&(self.len() as u64))));
        }
        keys.par_chunks_mut(RUN).enumerate().for_each(|(run, keys)| {
            let wide = &mut [0; RUN][..keys.len()];
            for (column, shift) in self.indices.iter().zip(self.extents.iter().map(width)) {
                column.widen(run * RUN, wide);
                keys.iter_mut().zip(&*wide).for_each(|(key, index)| *key = *key << shift | index);
            }
        });
        Ok((keys, total))
    }

    /// Tuples that do not fit 64 bits are numbered in order.
    fn rank(&self, keys: &mut [u64]) -> Result<()> {
        let columns: Vec<_> = self.indices.iter().map(|c| (&*c.bytes, c.dtype.bits())).collect();
        let tuple =
            |at: usize| columns.iter().map(move |&(bytes, bits)| bits::get(bytes, bits, at));
        let mut order = memory::zeroed::<usize>(keys.len() as u64, "sorting the indices")?;
        order.iter_mut().enumerate().for_each(|(k, position)| *position = k);
        order.par_sort_unstable_by(|&a, &b| tuple(a).cmp(tuple(b)));
        for pair in order.windows(2) {
            keys[pair[1]] = keys[pair[0]] + u64::from(tuple(pair[0]).ne(tuple(pair[1])));
        }
        Ok(())
    }
}
