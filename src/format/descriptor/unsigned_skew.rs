//! The dialect of skew-symmetric matrices with unsigned values.
//!
//! The C reference's `mtx2bsp` picks the narrowest type that holds the stored triangle, and forgets
//! that the mirror is negative. Such values are read as the next wider signed type.

use std::sync::Arc;

use super::Descriptor;
use crate::{
    DType, Diagnostic, Result,
    format::{
        array::{Array, Arrays},
        bits,
    },
};

/// The type that values of an unsigned type are read as. None is wider than `int64`.
pub(super) fn signed(dtype: DType) -> Option<DType> {
    match dtype {
        DType::U8 => Some(DType::I16),
        DType::U16 => Some(DType::I32),
        DType::U32 | DType::U64 => Some(DType::I64),
        _ => None,
    }
}

/// Makes unsigned `values` read as their signed type.
pub(super) fn widen(arrays: &mut Arrays) {
    if let Some(values) = arrays.get_mut("values")
        && let Some(dtype) = signed(values.dtype())
    {
        *values = Arc::new(Widened { unsigned: values.clone(), dtype });
    }
}

impl Descriptor {
    /// Makes the `arrays` that this descriptor was [parsed](Self::parse) with hold its types, where
    /// a dialect made those differ from the file's.
    pub(crate) fn adapt(&self, arrays: &mut Arrays) {
        if self.value_type.is_signed_integer() && !self.value_type.is_packed() {
            widen(arrays);
        }
    }
}

struct Widened {
    unsigned: Arc<dyn Array>,
    dtype: DType,
}

impl Array for Widened {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn len(&self) -> u64 {
        self.unsigned.len()
    }

    fn read_into(&self, start: u64, out: &mut [u8]) -> Result<()> {
        let count = out.len() / self.dtype.bytes(1);
        let stored = self.unsigned.read(start..start + count as u64)?;
        let (narrow, wide) = (self.unsigned.dtype().bits(), self.dtype.bits());
        for k in 0..count {
            let value = bits::get(&stored, narrow, k);
            if value >> (wide - 1) != 0 {
                let fault =
                    Diagnostic::error("structure-type", "no type holds this value's mirror");
                let fault = fault.in_array("values", Some(start + k as u64));
                return Err(fault.expected("less than 2^63", value).into());
            }
            bits::set(out, wide, k, value);
        }
        Ok(())
    }
}
