//! Many elements at once, from one type to another.

use half::{f16, slice::HalfFloatSliceExt};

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
    if cast_finite(values, types, out) == Some(true) {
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
                out.iter_mut().zip(values).for_each(|(bits, &half)| *bits = u32::from(half) << 16);
                Some(are_finite(values, INFINITIES[1]))
            }
            _ => None,
        },
    )
}
