//! One element: its bits, the number they mean, and conversion between types.

use std::fmt;

use crate::DType;

/// The number that an element's bits mean. Every type's values fit exactly.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Number {
    /// An integer or a boolean.
    Integer(i128),
    /// A float of any width.
    Real(f64),
    /// The real and the imaginary part.
    Complex(f64, f64),
}

impl DType {
    /// A test of whether an element's bits equal `other` as numbers do, but for NaN, which equals
    /// NaN. So -0 equals 0.
    pub(crate) fn equals(self, other: u128) -> impl Fn(u128) -> bool + Copy {
        let number = Number::decode(self, other);
        let same = move |bits| Number::decode(self, bits).same_value(number);
        // Without a NaN, only the sign of a part that is zero can differ.
        let signs =
            [1 << (self.bits() - 1), u128::from(self.is_complex()) << (self.bits() / 2 - 1)];
        let ignored: u128 = signs.into_iter().filter(|sign| same(other ^ sign)).sum();
        let has_nan =
            matches!(number, Number::Complex(_, part) if part.is_nan()) || number.real().is_nan();
        move |bits| if has_nan { same(bits) } else { (bits ^ other) & !ignored == 0 }
    }
    /// The `float32` that the bits of a code or of an operand mean. That is exact.
    #[inline]
    pub(crate) fn single(self, bits: u128) -> f32 {
        Number::decode(self, bits).real() as f32
    }
}

impl Number {
    #[inline(always)]
    pub(crate) fn decode(dtype: DType, bits: u128) -> Self {
        let single = |bits: u128| f64::from(f32::from_bits(bits as u32));
        let double = |bits: u128| f64::from_bits(bits as u64);
        let unused = 128 - dtype.bits();
        match dtype {
            DType::Bool => Self::Integer((bits != 0).into()),
            DType::F32 => Self::Real(single(bits)),
            DType::F64 => Self::Real(double(bits)),
            DType::C64 => Self::Complex(single(bits), single(bits >> 32)),
            DType::C128 => Self::Complex(double(bits), double(bits >> 64)),
            DType::F8E8M0 if bits == 255 => Self::Real(f64::NAN),
            DType::F8E8M0 => Self::Real(power_of_two(bits as i32 - 127)),
            _ => match Minifloat::of(dtype) {
                Some(format) => Self::Real(format.decode(bits as u32)),
                None if dtype.is_signed_integer() => {
                    Self::Integer((bits << unused) as i128 >> unused)
                }
                None => Self::Integer(bits as i128),
            },
        }
    }

    /// Converts as NumPy's `astype` does; `None` if the number is out of the type's range, or has
    /// an imaginary part that would be dropped.
    #[inline(always)]
    pub(crate) fn encode(self, dtype: DType) -> Option<u128> {
        let (real, imaginary) = match self {
            // Through `f64`, a wide integer would be rounded twice.
            Self::Integer(n) if matches!(dtype, DType::F32 | DType::C64) => {
                (f64::from(n as f32), 0.0)
            }
            Self::Integer(n) => (n as f64, 0.0),
            Self::Real(x) => (x, 0.0),
            Self::Complex(real, imaginary) => (real, imaginary),
        };
        let single = |x: f64| {
            ((x as f32).is_finite() || !x.is_finite()).then(|| u128::from((x as f32).to_bits()))
        };
        match dtype {
            DType::Bool => Some((real != 0.0 || imaginary != 0.0).into()),
            DType::C64 => Some(single(real)? | single(imaginary)? << 32),
            DType::C128 => Some(u128::from(real.to_bits()) | u128::from(imaginary.to_bits()) << 64),
            _ if imaginary != 0.0 => None,
            DType::F32 => single(real),
            DType::F64 => Some(real.to_bits().into()),
            DType::F8E8M0 => (0..=255).find(|&bits| Self::decode(dtype, bits) == Self::Real(real)),
            _ => match (Minifloat::of(dtype), self) {
                (Some(format), _) => format.encode(real, nearest).map(u128::from),
                (None, Self::Integer(n)) => encode_integer(n, dtype),
                (None, _) if real.is_finite() => encode_integer(real as i128, dtype),
                (None, _) => None,
            },
        }
    }

    /// Converts only if no part of the number changes.
    pub(crate) fn encode_exactly(self, dtype: DType) -> Option<u128> {
        self.encode(dtype).filter(|&bits| self.same_value(Self::decode(dtype, bits)))
    }

    /// Equality across kinds of number, under which NaN equals NaN.
    #[inline]
    pub(crate) fn same_value(self, other: Self) -> bool {
        let same = |a: f64, b: f64| a == b || a.is_nan() && b.is_nan();
        match (self, other) {
            (Self::Integer(a), Self::Integer(b)) => a == b,
            (Self::Real(a), Self::Real(b)) => same(a, b),
            (Self::Complex(a, i), Self::Complex(b, j)) => same(a, b) && same(i, j),
            (Self::Complex(a, i), b) | (b, Self::Complex(a, i)) => {
                i == 0.0 && Self::Real(a).same_value(b)
            }
            (Self::Integer(n), Self::Real(x)) | (Self::Real(x), Self::Integer(n)) => {
                x.fract() == 0.0 && x as i128 == n
            }
        }
    }

    /// The real part.
    pub fn real(self) -> f64 {
        match self {
            Self::Integer(n) => n as f64,
            Self::Real(x) | Self::Complex(x, _) => x,
        }
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A `float32` prints as it was typed, not with the digits that widening adds.
        let short = |x: f64| match x as f32 {
            single if f64::from(single) == x => format!("{single:?}"),
            _ => format!("{x:?}"),
        };
        f.pad(&match *self {
            Self::Integer(n) => n.to_string(),
            Self::Real(x) => short(x),
            Self::Complex(x, y) if y.is_sign_negative() => format!("{}-{}j", short(x), short(-y)),
            Self::Complex(x, y) => format!("{}+{}j", short(x), short(y)),
        })
    }
}

#[inline]
fn encode_integer(n: i128, dtype: DType) -> Option<u128> {
    let bits = n as u128 & ((1 << dtype.bits()) - 1);
    (Number::decode(dtype, bits) == Number::Integer(n)).then_some(bits)
}

/// Rounds half to even, below 2^51. The library's rounding is a call on baseline x86-64.
#[inline]
pub(crate) fn nearest(x: f64) -> f64 {
    const SHIFT: f64 = 1.5 * (1_u64 << 52) as f64;
    (x + SHIFT) - SHIFT
}

#[inline]
fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((1023 + exponent) as u64) << 52)
}

/// A signed float that is narrower than `float32`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Minifloat {
    pub exponent: u32,
    pub mantissa: u32,
    /// The bits of the largest finite value. Greater bits are infinity or NaN.
    pub largest: u32,
    pub has_infinity: bool,
}

impl Minifloat {
    #[inline]
    pub(crate) const fn of(dtype: DType) -> Option<Self> {
        let (exponent, mantissa, largest, has_infinity) = match dtype {
            DType::F16 => (5, 10, 0x7bff, true),
            DType::BF16 => (8, 7, 0x7f7f, true),
            DType::F8E5M2 => (5, 2, 0x7b, true),
            DType::F8E4M3 => (4, 3, 0x7e, false),
            DType::F4E2M1 => (2, 1, 0x7, false),
            _ => return None,
        };
        Some(Self { exponent, mantissa, largest, has_infinity })
    }

    const fn sign(self) -> u32 {
        1 << (self.exponent + self.mantissa)
    }

    const fn least_exponent(self) -> i32 {
        2 - (1 << (self.exponent - 1))
    }

    #[inline]
    fn decode(self, bits: u32) -> f64 {
        let magnitude = bits & (self.sign() - 1);
        let value = if magnitude <= self.largest {
            let binade = (magnitude >> self.mantissa).saturating_sub(1);
            let steps = magnitude - (binade << self.mantissa);
            f64::from(steps)
                * power_of_two(self.least_exponent() + binade as i32 - self.mantissa as i32)
        } else if self.has_infinity && magnitude == self.largest + 1 {
            f64::INFINITY
        } else {
            f64::NAN
        };
        if bits & self.sign() == 0 { value } else { -value }
    }

    /// [`decode`](Self::decode) without a branch, for a finite number of 8 bits or fewer.
    #[inline(always)]
    pub(crate) fn single(self, bits: u32) -> f32 {
        let magnitude = bits & (self.sign() - 1);
        let least = (127 + self.least_exponent()) as u32;
        let normal = (magnitude << (23 - self.mantissa)) + ((least - 1) << 23);
        let subnormal = magnitude as i32 as f32 * f32::from_bits((least - self.mantissa) << 23);
        let value = if magnitude >> self.mantissa == 0 { subnormal.to_bits() } else { normal };
        f32::from_bits(value | bits >> (self.exponent + self.mantissa) << 31)
    }

    /// [`encode`](Self::encode) to the nearest, without a branch, for an `x` far below the largest
    /// `float32`. Past the type's range, the magnitude's bits just go on rising.
    ///
    /// Added to a power of two whose last place is one step of the type, `x` is rounded to whole steps,
    /// and the sum's last bits count them.
    #[inline(always)]
    pub(crate) fn nearest(self, x: f32) -> u32 {
        let least = (127 + self.least_exponent()) as u32;
        let exponent = (x.abs().to_bits() >> 23).max(least);
        let power = (exponent + 23 - self.mantissa) << 23;
        let steps = (x.abs() + f32::from_bits(power)).to_bits().wrapping_sub(power);
        ((x.to_bits() >> 31) * self.sign()) | (((exponent - least) << self.mantissa) + steps)
    }

    /// The bits of `x`, whose magnitude `round` takes to a whole number of steps.
    #[inline]
    pub(crate) fn encode(self, x: f64, round: impl Fn(f64) -> f64) -> Option<u32> {
        let sign = if x.is_sign_negative() { self.sign() } else { 0 };
        if x.is_nan() {
            let quiet = if self.has_infinity { 1 << (self.mantissa - 1) } else { 0 };
            return (self.largest + 1 < self.sign()).then_some(sign | (self.largest + 1) | quiet);
        }
        if x.is_infinite() {
            return self.has_infinity.then_some(sign | (self.largest + 1));
        }
        let exponent = ((x.abs().to_bits() >> 52) as i32 - 1023).max(self.least_exponent());
        let steps = round(x.abs() * power_of_two(self.mantissa as i32 - exponent)) as u32;
        let magnitude = (((exponent - self.least_exponent()) as u32) << self.mantissa) + steps;
        (magnitude <= self.largest).then_some(sign | magnitude)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_without_a_branch_agrees_at_every_tie() {
        for dtype in [DType::F16, DType::F8E5M2, DType::F8E4M3, DType::F4E2M1] {
            let format = Minifloat::of(dtype).unwrap();
            for bits in 0..format.largest {
                let tie = format.decode(bits).midpoint(format.decode(bits + 1)) as f32;
                for x in [format.decode(bits) as f32, tie.next_down(), tie, tie.next_up()] {
                    for x in [x, -x] {
                        assert_eq!(Some(format.nearest(x)), format.encode(x.into(), nearest));
                    }
                }
            }
        }
    }
}
