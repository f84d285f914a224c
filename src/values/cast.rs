//! Many elements at once, from one type to another.

use super::quick_cast::{self, STRIP};
use crate::{DType, Number, format::bits};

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
    let [from, to] = types;
    if from.is_packed() || to.is_packed() {
        return one_by_one(values, len, types, out);
    }
    let mut failed = Vec::new();
    for first in (0..len).step_by(STRIP) {
        let len = STRIP.min(len - first);
        let values = &values[from.bytes(first)..][..from.bytes(len)];
        let out = &mut out[to.bytes(first)..][..to.bytes(len)];
        if !quick_cast::convert(values, types, out) {
            failed.extend(one_by_one(values, len, types, out).iter().map(|index| first + index));
        }
    }
    failed
}

/// The same for any elements of any types.
fn one_by_one(values: &[u8], len: usize, types: [DType; 2], out: &mut [u8]) -> Vec<usize> {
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
    specialized!(F32 F16, F32 BF16, F16 F32, BF16 F32)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value_types() -> impl Iterator<Item = DType> {
        DType::ALL.iter().copied().filter(|dtype| dtype.is_value())
    }

    /// Each element is cast alone, so that no other one can send it the slow way.
    fn assert_exact(from: DType, bits: u128) {
        for to in value_types() {
            let mut out = [0_u128];
            let bytes = &mut bytemuck::bytes_of_mut(&mut out)[..to.bytes(1)];
            let failed = cast(bytemuck::bytes_of(&bits), 1, [from, to], bytes);
            let number = Number::decode(from, bits);
            assert_eq!(
                failed.is_empty().then_some(out[0]),
                number.encode(to),
                "{number} {from} {to}"
            );
        }
    }

    #[test]
    fn a_quick_cast_gives_what_the_exact_one_does() {
        // The last lies just above a tie of `float32`, which a detour through `float64` would lose.
        let integers = (0..64).flat_map(|k| [-1, 0, 1].map(|by| (1_i128 << k) + by));
        let integers = integers.chain([(1 << 60) + (1 << 36) + 1]).flat_map(|n| [n, -n]);
        let reals = [0.0, 0.5, 0.999, 127.5, 255.5, 1e-46, 3.5e38, f64::INFINITY, f64::NAN];
        let reals = reals.into_iter().flat_map(|x| [x, -x]);
        let complex =
            reals.clone().flat_map(|x| [Number::Complex(x, -0.0), Number::Complex(0.0, x)]);
        for number in integers.map(Number::Integer).chain(reals.map(Number::Real)).chain(complex) {
            for from in value_types() {
                number.encode(from).into_iter().for_each(|bits| assert_exact(from, bits));
            }
        }
    }

    #[test]
    fn every_narrow_float_and_every_tie_is_exact() {
        for dtype in [DType::F8E4M3, DType::F8E5M2, DType::F16, DType::BF16] {
            for bits in 0..1 << dtype.bits() {
                assert_exact(dtype, bits);
                let [x, next] = [bits, bits + 1].map(|bits| Number::decode(dtype, bits).real());
                let tie = x.midpoint(next);
                for near in
                    [tie.next_down(), tie, tie.next_up()].into_iter().filter(|x| x.is_finite())
                {
                    assert_exact(DType::F64, near.to_bits().into());
                    assert_exact(DType::I64, u128::from((near as i64 | 1) as u64));
                }
            }
        }
    }

    #[test]
    fn a_failure_has_its_place_among_all_strips() {
        let mut values = vec![1_f64; 2 * STRIP + 5];
        (values[STRIP + 3], values[2 * STRIP + 4]) = (1e6, f64::NAN);
        let mut out = vec![half::f16::ZERO; values.len()];
        let (bytes, types) = (bytemuck::cast_slice(&values), [DType::F64, DType::F16]);
        assert_eq!(
            cast(bytes, values.len(), types, bytemuck::cast_slice_mut(&mut out)),
            [STRIP + 3]
        );
        assert!(out[2 * STRIP + 4].is_nan());
        assert_eq!(out.iter().filter(|&&x| x == half::f16::ONE).count(), values.len() - 2);
    }
}
