//! Single instructions of NVIDIA's devices, from Ampere on, that follow IEEE 754 to the bit.
//!
//! Each does the work of several portable ones. Sums and products that name their rounding are never
//! fused, and keep subnormal numbers. CubeCL's own casts to 16 bits would need a toolkit's headers.
//!
//! Each input is the result of an operation, since CubeCL would pass a variable by its address.

use cubecl::prelude::*;

#[cube]
pub(crate) fn sum(a: u32, b: u32) -> u32 {
    let (a, b) = (f32::reinterpret(a), f32::reinterpret(b));
    let result: u32;
    gpu_asm!("add.rn.f32 {}, {}, {};", out(_) result, in(_) a, in(_) b, options(pure, nomem));
    result
}

#[cube]
pub(crate) fn product(a: u32, b: u32) -> u32 {
    let (a, b) = (f32::reinterpret(a), f32::reinterpret(b));
    let result: u32;
    gpu_asm!("mul.rn.f32 {}, {}, {};", out(_) result, in(_) a, in(_) b, options(pure, nomem));
    result
}

/// The `f32` of a `float16`. A NaN stays one, with other bits than the host gives it.
#[cube]
pub(crate) fn widen_half(element: u32) -> u32 {
    let half = element & 0xffffu32;
    let result: u32;
    gpu_asm!("cvt.f32.f16 {}, {};", out(_) result, in(_) half, options(pure, nomem));
    result
}

/// Two `f32`s rounded to the 16-bit type with this many bits of `exponent`, in one word.
#[cube]
pub(crate) fn narrow_pair(low: u32, high: u32, #[comptime] exponent: u32) -> u32 {
    let (low, high) = (f32::reinterpret(low), f32::reinterpret(high));
    let result: u32;
    let kind = comptime!(if exponent == 8 { "bf16x2" } else { "f16x2" });
    gpu_asm!(
        "cvt.rn.{kind}.f32 {}, {}, {};",
        out(_) result, in(_) high, in(_) low, options(pure, nomem)
    );
    result
}
