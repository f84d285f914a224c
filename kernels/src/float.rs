//! Exact conversions and arithmetic, on the bits of `f32`s.
//!
//! A GPU may flush subnormals to zero and round conversions as it likes, so whatever can meet
//! either is done in integers. A float is a sign, an exponent and a mantissa, and formats differ
//! only in the widths of the last two. Here is 1.5 in two of them:
//!
//! ```text
//! float16   0  01111     1000000000
//! float32   0  01111111  10000000000000000000000
//! ```
//!
//! So a normal `float16` is widened by shifting it 13 bits to the left, and adding 127 - 15 to its
//! exponent. Narrowing does the reverse, and rounds as it shifts.

use cubecl::prelude::*;

pub(crate) const SIGN: u32 = 0x8000_0000;
pub(crate) const MAGNITUDE: u32 = 0x7fff_ffff;
pub(crate) const INFINITY: u32 = 0x7f80_0000;
pub(crate) const LARGEST: u32 = INFINITY - 1;
const NAN: u32 = 0x7fc0_0000;
const LEAST_NORMAL: u32 = 0x0080_0000;

/// 2^-127, the least value of `float8_e8m0`, is subnormal.
const LEAST_POWER: u32 = LEAST_NORMAL / 2;

/// An `f32` is its mantissa, as an integer, times 2 to its exponent field less this.
const INTEGER_BIAS: i32 = 127 + 23;

/// The bits of `2^exponent`.
pub(crate) const fn power_of_two(exponent: i32) -> u32 {
    ((127 + exponent) as u32) << 23
}

/// Below this, a number's sums and reciprocal are not safe in `f32`. [`lifted`] makes them so.
pub(crate) const TINY: u32 = power_of_two(-64);

/// How an element's bits mean a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Format {
    /// The bits of an element.
    pub bits: u32,
    /// The bits of the exponent: 0 for an integer, and all of them for a power of two.
    pub exponent: u32,
    /// Whether an integer is in two's complement.
    pub signed: bool,
    /// The bits of the largest finite value.
    pub largest: u32,
    /// Whether the bits after `largest` mean infinity.
    pub has_infinity: bool,
}

impl Format {
    pub(crate) fn mantissa(self) -> u32 {
        (self.bits - self.exponent).saturating_sub(1)
    }

    /// The exponent of the smallest normal value.
    pub(crate) fn least_exponent(self) -> i32 {
        2 - (1 << (self.exponent - 1))
    }

    /// What turns its exponent into an `f32`'s.
    fn rebias(self) -> u32 {
        power_of_two(self.least_exponent() - 1)
    }

    /// The exponent of its subnormals' spacing.
    fn spacing(self) -> i32 {
        self.least_exponent() - self.mantissa() as i32
    }
}

/// The `f32` that an element means.
#[cube]
pub(crate) fn widen(element: u32, #[comptime] format: Format) -> u32 {
    let unused = comptime!(32 - format.bits);
    if comptime!(format.exponent == 0 && !format.signed) {
        u32::reinterpret(f32::cast_from(element))
    } else if comptime!(format.exponent == 0) {
        u32::reinterpret(f32::cast_from(
            i32::reinterpret(element << unused) >> comptime!(unused as i32),
        ))
    } else if comptime!(format.exponent == format.bits) {
        select(element == 255, NAN, (element << 23).max(LEAST_POWER))
    } else if comptime!(format.bits == 32) {
        element
    } else if comptime!(format.exponent == 8) {
        // Every NaN of a narrow type becomes the same one, as on the host.
        let wide = element << unused;
        select((wide & MAGNITUDE) > INFINITY, (wide & SIGN) | NAN, wide)
    } else {
        let magnitude = element & comptime!((1u32 << (format.bits - 1)) - 1);
        let normal = (magnitude << comptime!(23 - format.mantissa())) + comptime!(format.rebias());
        let subnormal = f32::cast_from(magnitude) * comptime!(2f32.powi(format.spacing()));
        let is_normal = magnitude >= comptime!(1u32 << format.mantissa());
        let mut wide = select(is_normal, normal, u32::reinterpret(subnormal));
        if comptime!(format.bits > 4) {
            wide = select(magnitude > comptime!(format.largest), NAN, wide);
        }
        if comptime!(format.has_infinity) {
            wide = select(magnitude == comptime!(format.largest + 1), INFINITY, wide);
        }
        wide | ((element << unused) & SIGN)
    }
}

/// `value >> shift`, rounded to the nearest with ties to even. The shift is 1 or more.
#[cube]
pub(crate) fn shift_to_nearest(value: u32, shift: u32) -> u32 {
    (value + ((1u32 << (shift - 1)) - 1) + ((value >> shift) & 1)) >> shift
}

/// The bits of the float nearest to a finite `magnitude`: above `largest` if it is out of range.
#[cube]
pub(crate) fn round_to_nearest(magnitude: u32, #[comptime] format: Format) -> u32 {
    let shift = comptime!(23 - format.mantissa());
    let mut narrow = shift_to_nearest(magnitude - comptime!(format.rebias()), shift);
    if comptime!(format.exponent < 8) {
        // Adding a number whose last bit is one subnormal step rounds to whole steps.
        let magic = comptime!(power_of_two(format.spacing() + 23));
        let steps =
            u32::reinterpret(f32::reinterpret(magnitude) + comptime!(f32::from_bits(magic)))
                - magic;
        narrow =
            select(magnitude < comptime!(power_of_two(format.least_exponent())), steps, narrow);
    }
    narrow
}

/// The bits of the least value that is `magnitude` or more: above `largest` if there is none.
#[cube]
pub(crate) fn round_up(magnitude: u32, #[comptime] format: Format) -> u32 {
    let shift = comptime!(23 - format.mantissa());
    let mut narrow =
        (magnitude - comptime!(format.rebias()) + comptime!((1u32 << shift) - 1)) >> shift;
    if comptime!(format.exponent == format.bits) {
        narrow = select(magnitude <= LEAST_POWER, 0u32, narrow);
    } else if comptime!(format.exponent < 8) {
        let steps = (f32::reinterpret(magnitude) * comptime!(2f32.powi(-format.spacing()))).ceil();
        let steps = u32::cast_from(steps).max(magnitude.min(1u32));
        narrow =
            select(magnitude < comptime!(power_of_two(format.least_exponent())), steps, narrow);
    }
    narrow
}

/// `value` in a float format with an infinity, and whether it is finite but out of that range.
#[cube]
pub(crate) fn narrow(value: u32, #[comptime] format: Format) -> (u32, bool) {
    let mut element = value;
    let mut overflows = false;
    if comptime!(format.bits < 32) {
        let magnitude = value & MAGNITUDE;
        element = round_to_nearest(magnitude, format);
        if element > comptime!(format.largest) {
            overflows = magnitude < INFINITY;
            let quiet =
                select(magnitude > INFINITY, comptime!(1u32 << (format.mantissa() - 1)), 0u32);
            element = comptime!(format.largest + 1) | quiet;
        }
        element |= (value & SIGN) >> comptime!(32 - format.bits);
    }
    (element, overflows)
}

/// A finite magnitude as `mantissa * 2^exponent`.
#[cube]
fn decompose(magnitude: u32) -> (u32, i32) {
    let field = (magnitude >> 23).max(1u32);
    (magnitude - ((field - 1) << 23), field as i32 - INTEGER_BIAS)
}

/// The magnitude nearest to `mantissa * 2^exponent`, for a mantissa that is not 0. A result that is
/// too large has the bits of infinity or greater ones.
#[cube]
fn compose(mantissa: u32, exponent: i32) -> u32 {
    let zeros = mantissa.leading_zeros();
    let top = mantissa << zeros;
    // `top` has 8 bits more than a mantissa. Two are folded into one that says whether either was
    // set, which is all that rounding needs of them, and which leaves room for its carry.
    let field = exponent + comptime!(INTEGER_BIAS + 8) - zeros as i32;
    let shift = (6 + (1 - field).max(0)).min(31) as u32;
    ((field.max(1) as u32 - 1) << 23) + shift_to_nearest((top >> 2) | (top & 3).min(1u32), shift)
}

/// Like [`decompose`], with a mantissa of exactly 24 bits, for a magnitude that is not 0.
#[cube]
fn normalized(magnitude: u32) -> (u32, i32) {
    let (mantissa, exponent) = decompose(magnitude);
    let shift = mantissa.leading_zeros() - 8;
    (mantissa << shift, exponent - shift as i32)
}

/// `a * b` as IEEE 754 has it.
#[cube]
pub(crate) fn multiply(a: u32, b: u32) -> u32 {
    let (low, high) = ((a & MAGNITUDE).min(b & MAGNITUDE), (a & MAGNITUDE).max(b & MAGNITUDE));
    let mut result = 0u32;
    if high >= INFINITY {
        result = select(low == 0, NAN, high);
    } else if low != 0 {
        // The product has 48 bits, so the mantissas are multiplied in halves of 12. Its top 32 bits
        // are kept, and the last of them is set if any bit below was.
        let (x, x_exponent) = normalized(low);
        let (y, y_exponent) = normalized(high);
        let bottom = (x & 0xfff) * (y & 0xfff);
        let middle = (x >> 12) * (y & 0xfff) + (x & 0xfff) * (y >> 12) + (bottom >> 12);
        let top = (((x >> 12) * (y >> 12)) << 8) + (middle >> 4);
        let inexact = ((bottom & 0xfff) | (middle & 0xf)).min(1u32);
        result = compose(top | inexact, x_exponent + y_exponent + 16).min(INFINITY);
    }
    result | ((a ^ b) & SIGN)
}

/// `a + b` as IEEE 754 has it.
#[cube]
pub(crate) fn add(a: u32, b: u32) -> u32 {
    // Beside a number that is not tiny, a subnormal one changes nothing, so it may be flushed.
    let mut result = u32::reinterpret(f32::reinterpret(a) + f32::reinterpret(b));
    if (a & MAGNITUDE).max(b & MAGNITUDE) < TINY {
        let x = u32::reinterpret(lifted(a & MAGNITUDE)) | (a & SIGN);
        let y = u32::reinterpret(lifted(b & MAGNITUDE)) | (b & SIGN);
        let sum = u32::reinterpret(f32::reinterpret(x) + f32::reinterpret(y));
        // A sum that is exactly 0 is negative only if both numbers are.
        result = a & b & SIGN;
        if sum & MAGNITUDE != 0 {
            let (mantissa, exponent) = decompose(sum & MAGNITUDE);
            result = compose(mantissa, exponent - 64) | (sum & SIGN);
        }
    }
    result
}

/// `2 * magnitude / divisor`, exactly rounded. The divisor's odd part is below 256.
#[cube]
pub(crate) fn twice_over(magnitude: u32, #[comptime] divisor: u32) -> u32 {
    // The power of two in the divisor only changes the exponent. The rest is a long division in two
    // steps, whose last bit says whether anything remained.
    let odd = comptime!(divisor >> divisor.trailing_zeros());
    let extra = comptime!(odd.ilog2());
    let (mantissa, exponent) = decompose(magnitude);
    let zeros = mantissa.leading_zeros() % 32;
    let top = mantissa << zeros;
    let rest = (top % odd) << extra;
    let quotient = ((top / odd) << extra) | (rest / odd) | (rest % odd).min(1u32);
    let exponent =
        exponent - zeros as i32 + comptime!(1 - (extra + divisor.trailing_zeros()) as i32);
    select(magnitude == 0, 0u32, compose(quotient.max(1u32), exponent))
}

/// `magnitude * 2^64`, for a small one that may be subnormal.
#[cube]
pub(crate) fn lifted(magnitude: u32) -> f32 {
    let subnormal = f32::cast_from(magnitude) * comptime!(2f32.powi(64 - 149));
    select(
        magnitude < LEAST_NORMAL,
        subnormal,
        f32::reinterpret(magnitude + comptime!(64u32 << 23)),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_normal_half_widens_by_a_shift_and_a_sum() {
        let half =
            Format { bits: 16, exponent: 5, signed: true, largest: 0x7bff, has_infinity: true };
        let one_and_a_half = 0b0_01111_10000_00000;
        assert_eq!(half.rebias(), (127 - 15) << 23);
        assert_eq!((one_and_a_half << (23 - half.mantissa())) + half.rebias(), 1.5_f32.to_bits());
    }
}
