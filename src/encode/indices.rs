//! Arrays of pointers or indices while they grow, and the types that they end up with.

use super::Encoded;
use crate::{
    Buffer, DType, Result,
    format::bits,
    io::{Scratch, Spool},
    storage::indices::IndexArray,
    system::parallel,
};

/// The numbers that one thread writes at a time.
const PIECE: usize = 1 << 15;
/// Single numbers are gathered until there are this many.
const PENDING: usize = 1 << 18;

pub(super) struct Indices {
    name: String,
    /// The type of the source's array that is most like this one.
    wanted: Option<DType>,
    /// A type that is sure to hold all numbers, in which they wait.
    dtype: DType,
    /// The largest so far, if the wanted type may not hold it.
    largest: u64,
    pending: Vec<u64>,
    spool: Spool,
    scratch: Scratch,
}

/// The `wanted` type if it holds `largest`, or else 32 or 64 bits for any number up to `bound`.
fn choose(wanted: Option<DType>, largest: u64, bound: u64) -> DType {
    let fallback = if DType::I32.holds_index(bound) { DType::I32 } else { DType::I64 };
    wanted.filter(|&dtype| dtype.holds_index(largest)).unwrap_or(fallback)
}

impl Indices {
    /// For numbers up to `bound`. `types` are the source's.
    pub fn new(name: String, types: &[(String, DType)], bound: u64, scratch: &Scratch) -> Self {
        let kind = name.trim_end_matches(|c: char| c.is_ascii_digit());
        let nearest =
            types.iter().max_by_key(|(other, _)| (*other == name, other.starts_with(kind)));
        let wanted = nearest.map(|&(_, dtype)| dtype).filter(|dtype| dtype.is_index());
        let (dtype, spool) = (choose(wanted, bound, bound), Spool::new(scratch));
        Self {
            name,
            wanted,
            dtype,
            largest: 0,
            pending: Vec::new(),
            spool,
            scratch: scratch.clone(),
        }
    }

    /// Adds the number of each of the `items`.
    pub fn extend<T: Sync>(
        &mut self,
        items: &[T],
        number: impl Fn(&T) -> u64 + Copy + Sync + Send,
    ) -> Result<()> {
        fn write<T, const N: usize>(out: &mut [u8], items: &[T], number: impl Fn(&T) -> u64) {
            for (bytes, item) in out.as_chunks_mut::<N>().0.iter_mut().zip(items) {
                bytes.copy_from_slice(&u128::from(number(item)).to_le_bytes()[..N]);
            }
        }
        let dtype = self.dtype;
        if self.wanted != Some(dtype) {
            let largest =
                parallel::map(items.chunks(PIECE), |items| items.iter().map(number).max());
            self.largest = largest.into_iter().flatten().fold(self.largest, u64::max);
        }
        let bytes = Buffer::build(dtype.bytes(items.len()) as u64, "the indices", |out| {
            let pieces = out.chunks_mut(dtype.bytes(PIECE)).zip(items.chunks(PIECE));
            parallel::for_each(
                pieces,
                |(out, items)| bits::with_bytes!(dtype.bits(), N => write::<T, N>(out, items, number)),
            );
            Ok(())
        })?;
        self.spool.push(bytes, dtype.bits() * items.len())
    }

    /// Adds `uint32`s that are below 2^31, without a copy if that is their width.
    pub fn extend_narrow(&mut self, numbers: Buffer) -> Result<()> {
        match (self.dtype.bits(), self.wanted.is_none_or(|wanted| wanted == self.dtype)) {
            _ if numbers.is_empty() => Ok(()),
            (32, true) => self.spool.push(numbers.clone(), 8 * numbers.len()),
            _ => self.extend(bytemuck::cast_slice(&numbers), |&number: &u32| number.into()),
        }
    }

    /// Adds one number, so many `times`. An array that gets this gets nothing else.
    pub fn repeat(&mut self, number: u64, mut times: u64) -> Result<()> {
        while times > 0 {
            let some = times.min((PENDING - self.pending.len()) as u64);
            self.pending.resize(self.pending.len() + some as usize, number);
            times -= some;
            if self.pending.len() == PENDING {
                crate::system::watch::checkpoint()?;
                self.flush()?;
            }
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        let mut pending = std::mem::take(&mut self.pending);
        self.extend(&pending, |&number| number)?;
        pending.clear();
        self.pending = pending;
        Ok(())
    }

    /// Stores the array, in which no number is above `bound`.
    pub fn finish(mut self, bound: u64, encoded: &mut Encoded) -> Result<()> {
        self.flush()?;
        let dtype = choose(self.wanted, self.largest, bound);
        let array = IndexArray::new(self.spool.finish(self.dtype)?, self.name.clone());
        if dtype != self.dtype {
            let mut narrower =
                Self { wanted: Some(dtype), dtype, spool: Spool::new(&self.scratch), ..self };
            for start in (0..array.len()).step_by(PENDING) {
                let numbers = array.read(start..array.len().min(start + PENDING as u64))?.widen(0);
                narrower.extend(&numbers, |&number| number)?;
            }
            return narrower.finish(bound, encoded);
        }
        let types = encoded.descriptor.index_types.iter_mut();
        types.filter(|(name, _)| *name == array.name).for_each(|(_, known)| *known = dtype);
        encoded.arrays.insert(array.name, array.array);
        Ok(())
    }
}
