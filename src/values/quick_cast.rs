//! Casts in vector instructions, for the usual case that every element fits.
//!
//! Only a few pairs of types have a loop. The others take two steps, through a type that loses
//! nothing: `bfloat16` becomes `float32`, and that becomes `float16`. Each function here gives whether
//! it has written the exact result. If not, as for a value out of range or for unaligned memory, the
//! caller does the work again, one element at a time.

use bytemuck::{Pod, cast_slice, try_cast_slice, try_cast_slice_mut};
use half::{bf16, f16, slice::HalfFloatSliceExt};
use num_traits::NumCast;

use crate::{
    DType,
    format::{bits, number::Minifloat},
    system::simd::{to_halves, vectorized},
};

/// The most elements of one call. Between two steps they stay in the nearest cache.
pub(super) const STRIP: usize = 2048;

/// Writes the `values` to `out` in another type. Neither type is packed.
pub(super) fn convert(values: &[u8], [from, to]: [DType; 2], out: &mut [u8]) -> bool {
    use DType::{BF16, Bool, F8E4M3, F8E5M2, F8E8M0, F16, F32, F64, U8};
    let is_narrow = |dtype| matches!(dtype, F16 | BF16 | F8E4M3 | F8E5M2);
    let middle = match [from, to] {
        [F8E8M0, _] | [_, F8E8M0] => return false,
        [_, Bool] => return to_booleans(values, from, out),
        [Bool, _] => {
            let are_bits = values.iter().fold(0, |all, byte| all | byte) <= 1;
            return are_bits && convert(values, [U8, to], out);
        }
        _ if from.is_complex() && to.is_complex() => {
            return native(values, [from.carrier(), to.carrier()], out) == Some(true);
        }
        _ if from.is_complex() => from.carrier(),
        _ if to.is_complex() => to.carrier(),
        [F32, _] if is_narrow(to) => return from_singles(values, to, out) == Some(true),
        [_, F32] if is_narrow(from) => return to_singles(values, from, out) == Some(true),
        // An integer that `float32` rounds is out of range for the other narrow floats.
        [_, BF16] if from.is_whole() && from.bits() > 16 => F64,
        _ if is_narrow(from) || is_narrow(to) => F32,
        _ => return native(values, [from, to], out) == Some(true),
    };
    in_two_steps(values, [from, middle, to], out)
}

fn in_two_steps(values: &[u8], [from, middle, to]: [DType; 3], out: &mut [u8]) -> bool {
    let (mut room, len) = ([0_u64; STRIP], values.len() / from.bytes(1));
    let between = &mut bytemuck::cast_slice_mut(&mut room)[..middle.bytes(len)];
    let has_arrived = match [from, middle] {
        [DType::F64, DType::F32] if !to.is_complex() => to_odd_singles(values, between).is_some(),
        _ if from.is_complex() => real_parts(values, middle, between),
        _ => convert(values, [from, middle], between),
    };
    if has_arrived && to.is_complex() {
        add_imaginary_zeros(between, middle, out);
        return true;
    }
    has_arrived && convert(between, [middle, to], out)
}

/// Whether an element of `N` bytes is not zero. The signs of a float's parts do not count.
/// [`DType::equals`] says the same, but a loop around it does not become vector instructions.
#[inline(always)]
fn is_nonzero<const N: usize>(dtype: DType) -> impl Fn(&[u8; N]) -> bool {
    let signs = 1_u128 << (dtype.bits() - 1) | 1 << (dtype.carrier().bits() - 1);
    let counted = if dtype.is_whole() { u128::MAX } else { !signs }.to_le_bytes();
    move |element| bits::get(element, 8 * N, 0) & bits::get(&counted, 8 * N, 0) != 0
}

fn to_booleans(values: &[u8], from: DType, out: &mut [u8]) -> bool {
    bits::with_bytes!(from.bits(), N => vectorized(#[inline(always)] || {
        let (elements, is_true) = (values.as_chunks::<N>().0, is_nonzero(from));
        out.iter_mut().zip(elements).for_each(|(to, element)| *to = is_true(element).into());
    }));
    true
}

/// Fails unless all the imaginary parts are zero. A `part` is the type of each.
fn real_parts(values: &[u8], part: DType, out: &mut [u8]) -> bool {
    bits::with_bytes!(part.bits(), N => {
        let (pairs, is_lost) = (values.as_chunks::<N>().0.as_chunks::<2>().0, is_nonzero(part));
        out.as_chunks_mut::<N>().0.iter_mut().zip(pairs).fold(true, |all, (to, [real, imaginary])| {
            *to = *real;
            all & !is_lost(imaginary)
        })
    })
}

fn add_imaginary_zeros(values: &[u8], part: DType, out: &mut [u8]) {
    bits::with_bytes!(part.bits(), N => {
        let pairs = out.as_chunks_mut::<N>().0.as_chunks_mut::<2>().0;
        pairs.iter_mut().zip(values.as_chunks::<N>().0).for_each(|(to, &real)| *to = [real, [0; N]]);
    })
}

/// Between Rust's own numbers.
fn native(values: &[u8], [from, to]: [DType; 2], out: &mut [u8]) -> Option<bool> {
    fn all<A: Pod + NumCast, B: Pod + NumCast>(values: &[u8], out: &mut [u8]) -> Option<bool> {
        let values: &[A] = try_cast_slice(values).ok()?;
        let out: &mut [B] = try_cast_slice_mut(out).ok()?;
        let one = |all, (to, &from): (&mut B, &A)| {
            let converted = num_traits::cast::<A, B>(from);
            *to = converted.unwrap_or(B::zeroed());
            let is_finite = |number: Option<f64>| number.is_some_and(f64::is_finite);
            all & converted.is_some() & (is_finite(to.to_f64()) | !is_finite(from.to_f64()))
        };
        Some(vectorized(
            #[inline(always)]
            || out.iter_mut().zip(values).fold(true, one),
        ))
    }
    macro_rules! as_native {
        ($dtype:expr, $name:ident => $body:expr) => {
            as_native!($dtype, $name => $body, I8 i8 I16 i16 I32 i32 I64 i64 U8 u8 U16 u16 U32 u32 U64 u64 F32 f32 F64 f64)
        };
        ($dtype:expr, $name:ident => $body:expr, $($variant:ident $type:ident)*) => {
            match $dtype {
                $(DType::$variant => {
                    type $name = $type;
                    $body
                })*
                _ => None,
            }
        };
    }
    as_native!(from, A => as_native!(to, B => all::<A, B>(values, out)))
}

/// From `float64` to `float32`, on the way to a narrower float.
///
/// Rounding to the nearest twice can go wrong: `1 + 2^-8 + 2^-40` would become `1 + 2^-8`, which is a
/// tie of `bfloat16`'s, and then 1. So a number that is not exact becomes its odd neighbour, which is
/// never such a tie.
fn to_odd_singles(values: &[u8], out: &mut [u8]) -> Option<()> {
    let (values, out): (&[f64], &mut [u32]) =
        (try_cast_slice(values).ok()?, try_cast_slice_mut(out).ok()?);
    vectorized(
        #[inline(always)]
        || {
            for (to, &exact) in out.iter_mut().zip(values) {
                let (bits, near) = ((exact as f32).to_bits(), exact as f32 as f64);
                *to = (bits - (near.abs() > exact.abs()) as u32) | (near != exact) as u32;
            }
        },
    );
    Some(())
}

/// Whether none of these floats of 16 bits reaches `infinity`.
#[inline(always)]
fn are_finite(halves: &[u16], infinity: u16) -> bool {
    halves.iter().fold(0, |most, half| most.max(half & 0x7fff)) < infinity
}

/// From `float32` to a narrower float.
fn from_singles(values: &[u8], to: DType, out: &mut [u8]) -> Option<bool> {
    /// Beyond any float of 8 bits, and within what [`Minifloat::nearest`] takes.
    const BEYOND: f32 = 1e9;
    let (values, format): (&[f32], _) = (try_cast_slice(values).ok()?, Minifloat::of(to)?);
    vectorized(
        #[inline(always)]
        || match to {
            DType::F16 => {
                let out: &mut [f16] = try_cast_slice_mut(out).ok()?;
                to_halves(values, out);
                Some(are_finite(cast_slice(out), f16::INFINITY.to_bits()))
            }
            DType::BF16 => {
                let out: &mut [u16] = try_cast_slice_mut(out).ok()?;
                // Just under half a step is added, and one more to an odd number, so ties go to even.
                // That sum could carry a NaN into a zero, which the test after it would miss.
                for (half, bits) in out.iter_mut().zip(values.iter().map(|x| x.to_bits())) {
                    let magnitude = (bits & !(1 << 31)).min(f32::INFINITY.to_bits());
                    let rounded = magnitude + 0x7fff + (magnitude >> 16 & 1);
                    *half = ((rounded | bits & 1 << 31) >> 16) as u16;
                }
                Some(are_finite(out, bf16::INFINITY.to_bits()))
            }
            _ => {
                let greatest = out.iter_mut().zip(values).fold(0, |most, (byte, x)| {
                    let capped = f32::from_bits(x.abs().to_bits().min(BEYOND.to_bits()));
                    let magnitude = format.nearest(capped);
                    *byte = (magnitude | x.to_bits() >> 31 << 7) as u8;
                    magnitude.max(most)
                });
                Some(greatest <= format.largest)
            }
        },
    )
}

/// From a narrower float to `float32`.
fn to_singles(values: &[u8], from: DType, out: &mut [u8]) -> Option<bool> {
    let (out, format): (&mut [f32], _) = (try_cast_slice_mut(out).ok()?, Minifloat::of(from)?);
    vectorized(
        #[inline(always)]
        || match from {
            DType::F16 => {
                let values: &[f16] = try_cast_slice(values).ok()?;
                values.convert_to_f32_slice(out);
                Some(are_finite(cast_slice(values), f16::INFINITY.to_bits()))
            }
            DType::BF16 => {
                let values: &[u16] = try_cast_slice(values).ok()?;
                let widen = |half| f32::from_bits((half as u32) << 16);
                out.iter_mut().zip(values).for_each(|(x, &half)| *x = widen(half));
                Some(are_finite(values, bf16::INFINITY.to_bits()))
            }
            _ => {
                out.iter_mut().zip(values).for_each(|(x, &byte)| *x = format.single(byte.into()));
                let greatest = values.iter().fold(0, |most, byte| most.max(byte & 0x7f));
                Some(greatest as u32 <= format.largest)
            }
        },
    )
}
