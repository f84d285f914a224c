//! The Rust types that arrays of values and indices are given and returned in.

use bytemuck::{NoUninit, Zeroable};
use half::{bf16, f16};
use num_complex::Complex;

use crate::DType;

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that matches a [`DType`].
pub trait Element: sealed::Sealed + NoUninit + Zeroable + Send + Sync {
    /// The matching type.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $rust {}

        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements! {
    bool => Bool, i8 => I8, i16 => I16, i32 => I32, i64 => I64,
    u8 => U8, u16 => U16, u32 => U32, u64 => U64,
    f16 => F16, bf16 => BF16, f32 => F32, f64 => F64, Complex<f32> => C64, Complex<f64> => C128
}
