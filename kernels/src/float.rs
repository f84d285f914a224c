//! Exact conversions and products, on the bits of `f32`s.
//!
//! A GPU may flush subnormals to zero and round conversions as it likes, so whatever can meet
//! either is done in integers.

use cubecl::prelude::*;

pub(crate) const SIGN: u32 = 0x8000_0000;
pub(crate) const MAGNITUDE: u32 = 0x7fff_ffff;
pub(crate) const INFINITY: u32 = 0x7f80_0000;
const NAN: u32 = 0x7fc0_0000;

/// The bits of `2^exponent`.
pub(crate) const fn power_of_two(exponent: i32) -> u32 {
    ((127 + exponent) as u32) << 23
}

/// Below this, a scale's products and reciprocal are not safe in `f32`.
pub(crate) const TINY: u32 = power_of_two(-64);

/// How an element's bits mean a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Format {
    /// The bits of an element.
    pub bits: u32,
    /// The bits of the exponent: 0 for a signed integer, and all of them for a power of two.
    pub exponent: u32,
    /// The bits of the largest finite value.
    pub largest: u32,
    /// Whether the bits after `largest` mean infinity.
    pub has_infinity: bool,
}

impl Format {
    fn mantissa(self) -> u32 {
        (self.bits - self.exponent).saturating_sub(1)
    }

    /// The exponent of the smallest normal value.
    fn least_exponent(self) -> i32 {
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
    if comptime!(format.exponent == 0) {
        u32::reinterpret(f32::cast_from(
            i32::reinterpret(element << unused) >> comptime!(unused as i32),
        ))
    } else if comptime!(format.exponent == format.bits) {
        select(element == 255, NAN, (element << 23).max(0x0040_0000u32))
    } else if comptime!(format.exponent == 8) {
        element << unused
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

#[cube]
fn shift_to_nearest(value: u32, shift: u32) -> u32 {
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
        narrow = select(magnitude <= 0x0040_0000u32, 0u32, narrow);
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
    (magnitude - ((field - 1) << 23), field as i32 - 150)
}

/// The magnitude nearest to `mantissa * 2^exponent`, for a mantissa that is not 0.
#[cube]
fn compose(mantissa: u32, exponent: i32) -> u32 {
    let zeros = mantissa.leading_zeros();
    let top = mantissa << zeros;
    let field = exponent + 158 - zeros as i32;
    let shift = (6 + (1 - field).max(0)).min(31) as u32;
    ((field.max(1) as u32 - 1) << 23) + shift_to_nearest((top >> 2) | (top & 3).min(1u32), shift)
}

/// `code * scale`, for a code with at most 8 significant bits.
#[cube]
pub(crate) fn product(code: u32, scale: u32) -> u32 {
    let mut result = u32::reinterpret(f32::reinterpret(code) * f32::reinterpret(scale));
    if (scale & MAGNITUDE) - 1 < TINY {
        result = code & MAGNITUDE;
        if result - 1 < comptime!(INFINITY - 1) {
            let (code_mantissa, code_exponent) = decompose(result);
            let (mantissa, exponent) = decompose(scale & MAGNITUDE);
            result = compose((code_mantissa >> 16) * mantissa, code_exponent + 16 + exponent);
        }
        result |= (code ^ scale) & SIGN;
    }
    result
}

/// `2 * magnitude / divisor`, exactly rounded. The divisor's odd part is below 256.
#[cube]
pub(crate) fn twice_over(magnitude: u32, #[comptime] divisor: u32) -> u32 {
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
        magnitude < 0x0080_0000u32,
        subnormal,
        f32::reinterpret(magnitude + comptime!(64u32 << 23)),
    )
}

/// The formats of a quantized tensor, and the one that its values are wanted in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Dequantization {
    /// Of the stored elements.
    pub codes: Format,
    /// Of their factors.
    pub scales: Format,
    /// Of the products.
    pub values: Format,
}

impl Dequantization {
    /// The magnitudes of the scales whose products with any code are all 0 or normal values. Codes
    /// that can be NaN have none.
    fn ordinary_scales(self) -> (u32, u32) {
        let (codes, values) = (self.codes, self.values);
        match codes.exponent {
            0 | 2 => {
                let greatest = 1 - values.least_exponent() - codes.bits as i32;
                (power_of_two(values.least_exponent() + 1), power_of_two(greatest))
            }
            _ => (1, 0),
        }
    }
}

/// Whether [`dequantize_ordinary`] is right for this scale.
#[cube]
pub(crate) fn is_ordinary(scale: u32, #[comptime] formats: Dequantization) -> bool {
    let magnitude = widen(scale, comptime!(formats.scales)) & MAGNITUDE;
    let range = comptime!(formats.ordinary_scales());
    comptime!(range.1 > 0).runtime()
        && (magnitude == 0 || magnitude >= comptime!(range.0) && magnitude <= comptime!(range.1))
}

/// The value of a code and a scale, in half the instructions of [`dequantize`].
#[cube]
pub(crate) fn dequantize_ordinary(
    code: u32,
    scale: u32,
    #[comptime] formats: Dequantization,
) -> u32 {
    let values = comptime!(formats.values);
    // With this factor, the product's exponent field is already the narrow format's.
    let rebias = comptime!(2f32.powi(-126 - values.least_exponent()));
    let scale = f32::reinterpret(widen(scale, comptime!(formats.scales))) * rebias;
    let product = u32::reinterpret(f32::reinterpret(widen(code, comptime!(formats.codes))) * scale);
    let mut value = product;
    if comptime!(values.bits < 32) {
        value = shift_to_nearest(product, comptime!(23 - values.mantissa()));
    }
    if comptime!(values.exponent < 8) {
        value = (value & 0x7fff) | ((product >> 16) & 0x8000);
    }
    value
}

/// The value of a code and a scale, and whether it is out of the wanted format's range.
#[cube]
pub(crate) fn dequantize(
    code: u32,
    scale: u32,
    #[comptime] formats: Dequantization,
) -> (u32, bool) {
    let value =
        product(widen(code, comptime!(formats.codes)), widen(scale, comptime!(formats.scales)));
    narrow(value, comptime!(formats.values))
}
