//! Many elements at once, from one type to another.

use bytemuck::Pod;
use half::{f16, slice::HalfFloatSliceExt};
use num_traits::NumCast;

use crate::{DType, Number, format::bits, system::simd::vectorized};

/// Converts `len` elements into `out`. Gives the indices of those that could not be converted.
#[inline(always)]
fn map(
    (values, len): (&[u8], usize),
    [from, to]: [DType; 2],
    out: &mut [u8],
    convert: impl Fn(u128) -> Option<u128>,
) -> Vec<usize> {
    let mut failed = Vec::new();
    for index in 0..len {
        let converted = convert(bits::get(values, from.bits(), index));
        failed.extend(converted.is_none().then_some(index));
        bits::set(out, to.bits(), index, converted.unwrap_or(0));
    }
    failed
}

/// [`map`], which converts each bit pattern of a narrow type only once.
#[inline(always)]
pub(crate) fn map_by_table(
    values: (&[u8], usize),
    types: [DType; 2],
    out: &mut [u8],
    convert: impl Fn(u128) -> Option<u128>,
) -> Vec<usize> {
    if types[0].bits() > 8 {
        return map(values, types, out, convert);
    }
    let table: Vec<_> = (0..1 << types[0].bits()).map(convert).collect();
    map(values, types, out, |bits| table[bits as usize])
}

/// Writes `len` elements to `out` in another type. Gives the indices of those that it cannot hold.
pub(crate) fn cast(values: &[u8], len: usize, types: [DType; 2], out: &mut [u8]) -> Vec<usize> {
    let values = &values[..types[0].bytes(len)];
    if cast_finite(values, types, out).or_else(|| cast_native(values, types, out)) == Some(true) {
        return Vec::new();
    }
    // The common pairs get loops with their types compiled in.
    macro_rules! specialized {
        ($($from:ident $to:ident),*) => {
            match types {
                $([DType::$from, DType::$to] => map((values, len), [DType::$from, DType::$to], out, |bits| {
                    Number::decode(DType::$from, bits).encode(DType::$to)
                }),)*
                [from, to] => map_by_table((values, len), types, out, |bits| {
                    Number::decode(from, bits).encode(to)
                }),
            }
        };
    }
    specialized!(F64 F32, F32 F64, F32 F16, F32 BF16, F16 F32, BF16 F32)
}

/// A cast between Rust's own numbers, in vector instructions. Gives whether all of them were finite
/// and in range; or nothing for other types and unaligned memory.
fn cast_native(values: &[u8], [from, to]: [DType; 2], out: &mut [u8]) -> Option<bool> {
    fn all<A: Pod + NumCast, B: Pod + NumCast>(values: &[u8], out: &mut [u8]) -> Option<bool> {
        let values: &[A] = bytemuck::try_cast_slice(values).ok()?;
        let out: &mut [B] = bytemuck::try_cast_slice_mut(out).ok()?;
        let one = |all, (to, &from): (&mut B, &A)| {
            let converted = num_traits::cast::<A, B>(from);
            *to = converted.unwrap_or(B::zeroed());
            all & converted.is_some() & to.to_f64().is_some_and(f64::is_finite)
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

/// A cast between `float32` and the floats of 16 bits, in vector instructions. Gives whether it is
/// right, as it is if all results are finite; or nothing for other types and unaligned memory.
fn cast_finite(values: &[u8], types: [DType; 2], out: &mut [u8]) -> Option<bool> {
    use bytemuck::{cast_slice, try_cast_slice, try_cast_slice_mut};
    /// Whether the greatest of these magnitudes is below that of `infinity`.
    #[inline(always)]
    fn are_finite(halves: &[u16], infinity: u16) -> bool {
        halves.iter().fold(0, |most, half| most.max(half & 0x7fff)) < infinity
    }
    const INFINITIES: [u16; 2] = [f16::INFINITY.to_bits(), half::bf16::INFINITY.to_bits()];
    vectorized(
        #[inline(always)]
        || match types {
            [DType::F32, DType::F16] => {
                let out: &mut [f16] = try_cast_slice_mut(out).ok()?;
                out.convert_from_f32_slice(try_cast_slice(values).ok()?);
                Some(are_finite(cast_slice(out), INFINITIES[0]))
            }
            [DType::F16, DType::F32] => {
                let values: &[f16] = try_cast_slice(values).ok()?;
                values.convert_to_f32_slice(try_cast_slice_mut(out).ok()?);
                Some(are_finite(cast_slice(values), INFINITIES[0]))
            }
            [DType::F32, DType::BF16] => {
                let (values, out): (&[u32], &mut [u16]) =
                    (try_cast_slice(values).ok()?, try_cast_slice_mut(out).ok()?);
                // Just under half a step is added, and one more to an odd number, so ties go to even.
                // That sum could carry a NaN into a zero, which the test after it would miss.
                for (half, &bits) in out.iter_mut().zip(values) {
                    let magnitude = (bits & !(1 << 31)).min(f32::INFINITY.to_bits());
                    let rounded = magnitude + 0x7fff + (magnitude >> 16 & 1);
                    *half = ((rounded | bits & 1 << 31) >> 16) as u16;
                }
                Some(are_finite(out, INFINITIES[1]))
            }
            [DType::BF16, DType::F32] => {
                let (values, out): (&[u16], &mut [u32]) =
                    (try_cast_slice(values).ok()?, try_cast_slice_mut(out).ok()?);
                out.iter_mut().zip(values).for_each(|(bits, &half)| *bits = (half as u32) << 16);
                Some(are_finite(values, INFINITIES[1]))
            }
            _ => None,
        },
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quick_cast_gives_what_the_exact_one_does() {
        // The last lies just above a tie of `float32`, which a detour through `float64` would lose.
        let integers = (0..64).flat_map(|k| [-1, 0, 1].map(|by| (1_i128 << k) + by));
        let integers = integers.chain([(1 << 60) + (1 << 36) + 1]).flat_map(|n| [n, -n]);
        let reals = [0.0, 0.5, 0.999, 127.5, 255.5, 1e-46, 3.5e38, f64::INFINITY, f64::NAN];
        let reals = reals.into_iter().flat_map(|x| [x, -x]).map(Number::Real);
        for number in integers.map(Number::Integer).chain(reals) {
            for &from in DType::ALL.iter().filter(|dtype| dtype.is_value()) {
                let Some(bits) = number.encode(from) else { continue };
                for &to in DType::ALL.iter().filter(|dtype| dtype.is_value()) {
                    let mut out = [0_u128];
                    let bytes = &mut bytemuck::bytes_of_mut(&mut out)[..to.bytes(1)];
                    let failed = cast(bytemuck::bytes_of(&bits), 1, [from, to], bytes);
                    let expected = Number::decode(from, bits).encode(to);
                    assert_eq!(
                        failed.is_empty().then_some(out[0]),
                        expected,
                        "{number} {from} {to}"
                    );
                }
            }
        }
    }
}
