//! The sums of duplicates: exact for integers, in `float64` for floats, and *or* for booleans.

use std::sync::Arc;

use super::moves::Moves;
use crate::{
    Buffer, DType, Detail, Error, Number, Result,
    format::{
        array::{Array, MemoryArray},
        bits,
    },
    storage::Contents,
    system::watch::checkpoint,
};

/// The terms that are added between two checks for a cancellation.
const RUN: usize = 1 << 16;

/// The values before they moved, in blocks of `block`.
pub(super) struct Terms<'a> {
    pub values: &'a [u8],
    pub dtype: DType,
    pub iso: bool,
    pub block: usize,
    pub moves: &'a Moves,
}

/// The sums in some type, or the first one that it cannot hold.
type Sums = Result<Buffer, Number>;

impl Terms<'_> {
    /// The new values. If their type cannot hold a sum, they fail when they are read, so that the
    /// tensor can still be cast to a wider type.
    pub fn summed(&self) -> Result<Arc<dyn Array>> {
        let dtype = self.dtype;
        let sum = match self.sums_as(dtype)? {
            Ok(sums) => return Ok(MemoryArray::shared(dtype, sums)),
            Err(sum) => sum,
        };
        let widest = match sum {
            Number::Integer(_) if dtype.is_unsigned_integer() => DType::U64,
            Number::Integer(_) => DType::I64,
            Number::Real(_) => DType::F64,
            Number::Complex(..) => DType::C128,
        };
        let wide = self.sums_as(widest)?.map_err(|sum| too_large(sum, widest, ""))?;
        let len = dtype.bytes(self.moves.len() * self.block) / dtype.carrier().bytes(1);
        Ok(Arc::new(Overflow { dtype, len: len as u64, sum, wide: (widest, wide) }))
    }

    fn sums_as(&self, target: DType) -> Result<Sums> {
        let Self { values, dtype, iso, block, moves } = *self;
        let (count, mut unfit, mut added) = (moves.len() * block, None, 0);
        let bytes = target.checked_bytes(count as u64).unwrap_or(u64::MAX);
        let sums = Buffer::build(bytes, "the summed values", |out| {
            for position in 0..count {
                let sources = moves.sources(position / block);
                let place = |old| if iso { 0 } else { old * block + position % block };
                let mut terms = sources.map(|old| bits::get(values, dtype.bits(), place(old)));
                let first = terms.next().unwrap_or_default();
                added += 1 + terms.len();
                if added >= RUN {
                    added = 0;
                    checkpoint()?;
                }
                // A value without a duplicate keeps its bits, a NaN's payload too.
                let total = match terms.len() {
                    0 if target == dtype => Ok(first),
                    _ => total(first, terms, dtype, target),
                };
                match total {
                    Ok(total) => bits::set(out, target.bits(), position, total),
                    Err(sum) => {
                        unfit = Some(sum);
                        break;
                    }
                }
            }
            Ok(())
        })?;
        Ok(unfit.map_or(Ok(sums), Err))
    }
}

/// The bits in `target` of a sum of elements of `dtype`, or that sum if it does not fit.
fn total(
    first: u128,
    rest: impl Iterator<Item = u128>,
    dtype: DType,
    target: DType,
) -> Result<u128, Number> {
    let mut sum = Number::decode(dtype, first);
    let mut terms_are_finite = is_finite(sum);
    for term in rest.map(|bits| Number::decode(dtype, bits)) {
        terms_are_finite &= is_finite(term);
        sum = match (sum, term) {
            (Number::Integer(a), Number::Integer(b)) => Number::Integer(a + b),
            (Number::Complex(a, i), Number::Complex(b, j)) => Number::Complex(a + b, i + j),
            (a, b) => Number::Real(a.real() + b.real()),
        };
    }
    let overflows = terms_are_finite && !is_finite(sum);
    sum.encode(target).filter(|_| !overflows).ok_or(sum)
}

fn is_finite(number: Number) -> bool {
    match number {
        Number::Integer(_) => true,
        Number::Real(x) => x.is_finite(),
        Number::Complex(x, y) => x.is_finite() && y.is_finite(),
    }
}

fn too_large(sum: Number, dtype: DType, mend: &str) -> Error {
    Error::request(format!("duplicates add up to {sum}, which {dtype} cannot hold{mend}"))
        .with(Detail::Value { value: sum, dtype })
}

/// Values of which one is a `sum` that `dtype` cannot hold.
struct Overflow {
    dtype: DType,
    len: u64,
    sum: Number,
    wide: (DType, Buffer),
}

impl Array for Overflow {
    fn dtype(&self) -> DType {
        self.dtype.carrier()
    }

    fn len(&self) -> u64 {
        self.len
    }

    fn read_into(&self, _: u64, _: &mut [u8]) -> Result<()> {
        Err(too_large(self.sum, self.dtype, "; cast the values to a wider type"))
    }

    fn overflowed(&self) -> Option<(DType, Buffer)> {
        Some(self.wide.clone())
    }
}

/// The same tensor in a type of 64-bit numbers, if its own cannot hold the sums of its duplicates.
/// A cast starts from this one.
pub(crate) fn widened(contents: &Contents) -> Option<Contents> {
    let (dtype, sums) = contents.arrays["values"].overflowed()?;
    let mut wide = contents.clone();
    wide.descriptor.value_type = dtype;
    wide.arrays.insert("values".into(), MemoryArray::shared(dtype, sums));
    Some(wide)
}
