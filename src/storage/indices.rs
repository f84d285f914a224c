//! Reading arrays of pointers and indices, and the rules that their data must follow.

use std::{ops::Range, sync::Arc};

use crate::{
    Buffer, Diagnostic, Error, Number, Result,
    format::{array::Array, bits},
    system::simd::vectorized,
};

/// Runs `$body` on the bytes as unsigned integers, so that a negative one is out of any range.
macro_rules! as_unsigned {
    ($bytes:expr, $bits:expr, |$slice:ident| $body:expr) => {
        match $bits {
            8 => as_unsigned!(u8, $bytes, $slice, $body),
            16 => as_unsigned!(u16, $bytes, $slice, $body),
            32 => as_unsigned!(u32, $bytes, $slice, $body),
            _ => as_unsigned!(u64, $bytes, $slice, $body),
        }
    };
    ($type:ty, $bytes:expr, $slice:ident, $body:expr) => {{
        let $slice: &[$type] = if $bytes.is_empty() { &[] } else { bytemuck::cast_slice($bytes) };
        $body
    }};
}

#[derive(Clone)]
pub(crate) struct IndexArray {
    pub array: Arc<dyn Array>,
    pub name: String,
}

/// Part of an [`IndexArray`], in memory.
pub(crate) struct Column<'a> {
    of: &'a IndexArray,
    start: u64,
    bytes: Buffer,
}

impl IndexArray {
    pub fn new(array: Arc<dyn Array>, name: String) -> Self {
        Self { array, name }
    }

    pub fn len(&self) -> u64 {
        self.array.len()
    }

    pub fn read(&self, range: Range<u64>) -> Result<Column<'_>> {
        Ok(Column { of: self, start: range.start, bytes: self.array.read(range)? })
    }

    /// The first position in `range` whose index is `index` or more. The answer rises with `index`
    /// even if the data is not sorted, so neighbouring windows leave no position unchecked.
    pub fn search(&self, mut range: Range<u64>, index: u64) -> Result<u64> {
        while !range.is_empty() {
            let middle = range.start.midpoint(range.end);
            match self.read(middle..middle + 1)?.widen(0)[0] < index {
                true => range.start = middle + 1,
                false => range.end = middle,
            }
        }
        Ok(range.start)
    }

    /// The checked pointers in `range`, into index arrays of `length`.
    pub fn read_pointers(
        &self,
        range: Range<u64>,
        length: u64,
        allows_empty: bool,
    ) -> Result<Vec<u64>> {
        let column = self.read(range.clone())?;
        let pointers = column.widen(0);
        let last = pointers.len() - 1;
        if range.start == 0 && pointers[0] != 0 {
            let fault = column.diagnostic("pointers-start", "the first pointer is not 0", 0);
            let fault = fault.expected(0, column.number(0));
            let mend = "pointers and indices count from 0; if these count from 1, as in Julia, \
                        MATLAB and Fortran, subtract 1 from both";
            return Err(if pointers[0] == 1 { fault.help(mend) } else { fault }.into());
        }
        let negative = column.first_not_below(u64::MAX);
        if let Some(k) = negative.or_else(|| (1..=last).find(|&k| pointers[k] < pointers[k - 1])) {
            let expected = format!("{} or more", pointers[k.saturating_sub(1)] * u64::from(k > 0));
            return Err(column.fault("pointers-order", "the pointers fall", k, expected));
        }
        if range.end == self.len() && pointers[last] != length {
            let message = "the last pointer is not the length of the indices";
            return Err(column.fault("pointers-end", message, last, length));
        }
        if pointers[last] > length {
            let (message, k) = (
                "a pointer is past the end of the indices",
                pointers.partition_point(|&p| p <= length),
            );
            return Err(column.fault("pointers-end", message, k, format!("at most {length}")));
        }
        match (1..=last).take_while(|_| !allows_empty).find(|&k| pointers[k] == pointers[k - 1]) {
            Some(k) => {
                let expected = format!("more than {}", pointers[k]);
                Err(column.fault(
                    "empty-fibre",
                    "this format lists no empty row or column",
                    k,
                    expected,
                ))
            }
            None => Ok(pointers),
        }
    }
}

impl Column<'_> {
    fn bits(&self) -> usize {
        self.of.array.dtype().bits()
    }

    /// The indices after the first `skip`.
    pub fn widen(&self, skip: usize) -> Vec<u64> {
        fn widen<T: Copy + Into<u64>>(indices: &[T]) -> Vec<u64> {
            indices.iter().map(|&index| index.into()).collect()
        }
        as_unsigned!(&self.bytes[..], self.bits(), |indices| widen(&indices[skip..]))
    }

    /// Adds `stride` times each index after the first `skip` to its key, which is a `u32`.
    #[cfg(feature = "cubecl")]
    pub fn add_to(&self, keys: &mut [[u8; 4]], skip: usize, stride: u32) {
        fn add<T: Copy + Into<u64>>(
            keys: &mut [[u8; 4]],
            indices: &[T],
            term: impl Fn(u32) -> u32,
        ) {
            for (key, &index) in keys.iter_mut().zip(indices) {
                *key = (u32::from_ne_bytes(*key) + term(index.into() as u32)).to_ne_bytes();
            }
        }
        // Most levels have one column, and their loop is twice as fast without the product.
        as_unsigned!(&self.bytes[..], self.bits(), |indices| match stride {
            1 => add(keys, &indices[skip..], |index| index),
            _ => add(keys, &indices[skip..], |index| index * stride),
        })
    }

    fn number(&self, k: usize) -> Number {
        Number::decode(self.of.array.dtype(), bits::get(&self.bytes, self.bits(), k))
    }

    fn diagnostic(&self, rule: &'static str, message: &str, k: usize) -> Diagnostic {
        Diagnostic::error(rule, message).in_array(&self.of.name, Some(self.start + k as u64))
    }

    fn fault(&self, rule: &'static str, message: &str, k: usize, expected: impl ToString) -> Error {
        self.diagnostic(rule, message, k).expected(expected, self.number(k)).into()
    }

    /// The first index that is negative, or `limit` or more.
    fn first_not_below(&self, limit: u64) -> Option<usize> {
        fn find<T: Copy + Ord + TryFrom<u64>>(indices: &[T], limit: u64) -> Option<usize> {
            let limit = T::try_from(limit).ok()?;
            // A pass without an early exit is vectorised.
            let any = vectorized(
                #[inline(always)]
                || indices.iter().fold(false, |any, &index| any | (index >= limit)),
            );
            any.then(|| indices.iter().position(|&index| index >= limit))?
        }
        let signed = self.of.array.dtype().is_signed_integer();
        let limit = if signed { limit.min(1 << (self.bits() - 1)) } else { limit };
        as_unsigned!(&self.bytes[..], self.bits(), |indices| find(indices, limit))
    }

    /// Takes this column into `rises`: whether each tuple is above the one before.
    fn compare(&self, rises: &mut [bool]) {
        fn compare<T: Ord>(indices: &[T], rises: &mut [bool]) {
            let pairs = rises[1..].iter_mut().zip(&indices[1..]).zip(indices);
            vectorized(
                #[inline(always)]
                || {
                    for ((rises, index), before) in pairs {
                        *rises = (index > before) | (index == before) & *rises;
                    }
                },
            );
        }
        as_unsigned!(&self.bytes[..], self.bits(), |indices| compare(indices, rises))
    }
}

/// Checks that each column's indices are below its extent.
pub(crate) fn check_range(columns: &[Column], extents: &[u64]) -> Result<()> {
    let mut faults = Vec::new();
    for (column, &extent) in columns.iter().zip(extents) {
        if let Some(k) = column.first_not_below(extent) {
            let expected = format!("0 or more and below {extent}");
            let fault = column.diagnostic("index-range", "an index is out of range", k);
            faults.push(fault.expected(expected, column.number(k)));
        }
    }
    if faults.is_empty() { Ok(()) } else { Err(Error::Invalid(faults.into())) }
}

/// Checks that the tuples rise, except where a fibre starts. `starts` are the level's pointers.
pub(crate) fn check_order(columns: &[Column], starts: &[u64]) -> Result<()> {
    let (first, len) = (columns[0].start, columns[0].bytes.len() * 8 / columns[0].bits());
    let mut rises = vec![false; len];
    columns.iter().rev().for_each(|column| column.compare(&mut rises));
    rises[0] = true;
    let inside = starts[starts.partition_point(|&start| start < first)..].iter();
    for k in inside.map(|&start| start - first).take_while(|&k| k < len as u64) {
        rises[k as usize] = true;
    }
    if rises.iter().fold(true, |all, &rises| all & rises) {
        return Ok(());
    }
    let k = rises.iter().take_while(|&&rises| rises).count();
    let tuple = |k| {
        let numbers: Vec<_> = columns.iter().map(|column| column.number(k).to_string()).collect();
        if columns.len() == 1 { numbers.concat() } else { format!("({})", numbers.join(", ")) }
    };
    let fault = match columns.iter().find(|column| column.number(k) != column.number(k - 1)) {
        Some(column) => column.diagnostic("index-order", "the indices are unsorted", k),
        None => columns[columns.len() - 1].diagnostic("index-unique", "an index is a duplicate", k),
    };
    let fault = fault.expected(format!("more than {}", tuple(k - 1)), tuple(k));
    let mend = "the option to repair sorts the indices and sums duplicates";
    Err(fault.help(mend).with_option("repair").into())
}
