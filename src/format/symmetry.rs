//! The entry across the diagonal of a matrix that stores one triangle.

use crate::{DType, Number};

/// What the mirror of an entry is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Symmetry {
    /// Equal.
    Symmetric,
    /// Conjugated.
    Hermitian,
    /// Negated.
    Skew,
}

impl Symmetry {
    pub(crate) fn mirror(self, entry: Number) -> Number {
        match (self, entry) {
            (Self::Skew, Number::Integer(n)) => Number::Integer(-n),
            (Self::Skew, Number::Real(x)) => Number::Real(-x),
            (Self::Skew, Number::Complex(x, y)) => Number::Complex(-x, -y),
            (Self::Hermitian, Number::Complex(x, y)) => Number::Complex(x, -y),
            _ => entry,
        }
    }

    /// [`mirror`](Self::mirror) on an element's bits, which keeps a NaN's payload. `None` for the
    /// least integer, which has no negative.
    #[inline(always)]
    pub(crate) fn mirror_bits(self, dtype: DType, bits: u128) -> Option<u128> {
        let (last_sign, real_sign) = (1 << (dtype.bits() - 1), 1 << (dtype.bits() / 2 - 1));
        match (self, Number::decode(dtype, bits)) {
            (Self::Skew, Number::Integer(n)) => Number::Integer(-n).encode(dtype),
            (Self::Skew, Number::Complex(..)) => Some(bits ^ last_sign ^ real_sign),
            (Self::Skew, Number::Real(_)) | (Self::Hermitian, Number::Complex(..)) => {
                Some(bits ^ last_sign)
            }
            _ => Some(bits),
        }
    }
}
