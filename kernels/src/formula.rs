//! The formula `(table[code] - zero) * scale + offset`, whose shape is compiled into a kernel.
//!
//! A formula is a list of *parts*: the codes first, and each operand after the part that it applies
//! to. So going through the list backward finds every operand before it is needed. This is
//! `code * (scale * scale_of_scales)`:
//!
//! ```text
//! part 0   codes             scale: part 1
//! part 1   scales            scale: part 2
//! part 2   scale of scales
//! ```
//!
//! The device's own arithmetic gives the right bits unless it meets a subnormal number. So it is
//! used first, and the rare element with a tiny operand is computed again in integers. The instructions
//! of `ptx` need no such care.

use cubecl::prelude::*;

use crate::{
    float::{
        Format, MAGNITUDE, SIGN, add, multiply, narrow, power_of_two, shift_to_nearest, widen,
    },
    number::Number,
    output::FAULT_VALUE_RANGE,
    ptx,
};

/// The codes, their three operands, and three each for the scales and for the offsets.
const MOST_PARTS: usize = 10;

/// Numbers of this size or more are multiples of 2^-63. Their differences, the products of those,
/// and the sums after that are then multiples of 2^-126, and so never subnormal.
const LEAST_SAFE: u32 = power_of_two(-40);

/// The codes or one operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Part {
    /// How an element is stored.
    pub format: Format,
    /// Where its table starts in the buffer of tables.
    pub table: Option<u32>,
    /// The part that is subtracted from it.
    pub zero: Option<usize>,
    /// The part that it is then multiplied by.
    pub scale: Option<usize>,
    /// The part that is then added.
    pub offset: Option<usize>,
}

impl Part {
    fn operations(self) -> usize {
        [self.zero, self.scale, self.offset].iter().flatten().count()
    }

    /// Only a table, or a type with the range of `f32`, has numbers below [`LEAST_SAFE`].
    fn can_be_tiny(self) -> bool {
        self.table.is_some() || self.format.exponent == 8
    }
}

/// The parts of a formula, and the format that its values are wanted in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Formula {
    parts: [Option<Part>; MOST_PARTS],
    pub(crate) values: Format,
    /// Whether the device has the instructions of `ptx`.
    pub(crate) ptx: bool,
}

impl Formula {
    /// The formula of these parts, whose results are rounded once to `values`.
    /// With `ptx` it uses inline PTX, which takes CUDA's C++ backend and Ampere or later.
    pub fn new(parts: &[Part], values: Format, ptx: bool) -> Self {
        Self { parts: std::array::from_fn(|index| parts.get(index).copied()), values, ptx }
    }

    /// The number of parts.
    pub fn count(self) -> usize {
        self.parts.iter().flatten().count()
    }

    /// Whether a compiler could fuse two operations, as the result of one goes into the other.
    pub fn chains_operations(self) -> bool {
        self.count() > 2 && !self.ptx
    }

    pub(crate) fn part(self, index: usize) -> Part {
        self.parts[index].expect("an operand is a part of its formula")
    }

    /// Whether any element can need the exact arithmetic.
    pub(crate) fn can_be_tiny(self) -> bool {
        let has_tiny = self.parts.iter().flatten().any(|part| part.can_be_tiny());
        let is_nested = (1..self.count()).any(|index| self.part(index).operations() > 0);
        !self.ptx && (self.count() > 1 && has_tiny || is_nested)
    }

    /// Whether this is `code * scale` with plain scales, where a code of no set bits gives a zero.
    pub(crate) fn is_product(self) -> bool {
        self.count() == 2 && self.part(0).scale.is_some() && self.part(0).table.is_none()
    }

    /// For a product of a finite code and a scale: the least and the greatest magnitude of a scale
    /// with which every value is 0, or normal in its format. [`ordinary_product`] needs one of them.
    pub(crate) fn ordinary_scales(self) -> Option<(u32, u32)> {
        let (codes, least_exponent) = (self.part(0), self.values.least_exponent());
        let is_finite = codes.format.exponent <= 2 && codes.table.is_none();
        let greatest = 1 - least_exponent - codes.format.bits as i32;
        (is_finite && codes.scale.is_some() && codes.operations() == 1 && !self.ptx)
            .then(|| (power_of_two(least_exponent + 1), power_of_two(greatest)))
    }
}

/// What a kernel needs to evaluate a formula, besides the elements.
#[derive(CubeLaunch, CubeType)]
pub struct Decoder {
    pub(crate) tables: ComptimeOption<Box<[u32]>>,
    pub(crate) faults: Box<[Atomic<u32>]>,
    /// A 0 that the compiler cannot see. Results pass through it, or else the compiler could fuse a
    /// product with the sum after it, and round once where the formula rounds twice.
    pub(crate) opaque_zero: Number,
    #[cube(comptime)]
    pub(crate) formula: Formula,
}

#[cube]
impl Decoder {
    /// Turns the operands' elements in `numbers[first..]` into the `f32`s that they mean.
    pub(crate) fn decode_operands(
        &self,
        numbers: &mut Array<u32>,
        least: &mut u32,
        #[comptime] first: usize,
        #[comptime] exact: bool,
    ) {
        let count = comptime!(self.formula.count());
        #[unroll]
        for step in 1..count {
            let index = comptime!(count - step);
            let element = numbers[comptime!(first + index)];
            let number = self.decode(element, &*numbers, least, first, index, exact);
            numbers[comptime!(first + index)] = number;
        }
    }

    /// The `f32` that an element of part `index` means, given its operands in `numbers[first..]`.
    /// `least` keeps track of the smallest number that went into an operation, for [`is_tiny`].
    pub(crate) fn decode(
        &self,
        element: u32,
        numbers: &Array<u32>,
        least: &mut u32,
        #[comptime] first: usize,
        #[comptime] index: usize,
        #[comptime] exact: bool,
    ) -> u32 {
        let part = comptime!(self.formula.part(index));
        let mut number = self.widen(element, comptime!(part.format));
        if comptime!(part.table.is_some()) {
            #[comptime]
            match &self.tables {
                ComptimeOption::Some(tables) => {
                    number = tables[(element + comptime!(part.table.unwrap_or(0))) as usize];
                }
                ComptimeOption::None => {}
            }
        }
        if comptime!(part.can_be_tiny()) {
            note(least, number);
        }
        if comptime!(part.zero.is_some()) {
            let zero = numbers[comptime!(first + part.zero.unwrap_or(0))];
            number = self.sum(number, zero ^ SIGN, exact);
        }
        if comptime!(part.scale.is_some()) {
            number =
                self.product(number, numbers[comptime!(first + part.scale.unwrap_or(0))], exact);
        }
        if comptime!(part.offset.is_some()) {
            number = self.sum(number, numbers[comptime!(first + part.offset.unwrap_or(0))], exact);
        }
        if comptime!(index > 0 && part.operations() > 0) {
            note(least, number);
        }
        number
    }

    /// The value of one code, in the wanted format, and whether it is out of that format's range.
    /// `elements` has one element of each part. `exact` chooses the arithmetic in integers.
    pub(crate) fn value(
        &self,
        elements: &Array<u32>,
        least: &mut u32,
        #[comptime] exact: bool,
    ) -> (u32, bool) {
        let count = comptime!(self.formula.count());
        let mut numbers = Array::<u32>::new(count);
        #[unroll]
        for index in 0..count {
            numbers[index] = elements[index];
        }
        self.decode_operands(&mut numbers, least, 0usize, exact);
        let value = self.decode(elements[0], &numbers, least, 0usize, 0usize, exact);
        narrow(value, comptime!(self.formula.values))
    }

    /// Tells the host that a value is out of the wanted format's range.
    pub(crate) fn report_overflow(&self) {
        self.faults[0].fetch_or(FAULT_VALUE_RANGE);
    }

    /// [`widen`], in fewer instructions where the device allows.
    fn widen(&self, element: u32, #[comptime] format: Format) -> u32 {
        // The bits of a NaN matter only in a plain cast, where no operation replaces them.
        let is_quick = comptime!(self.formula.ptx && self.formula.count() > 1);
        if comptime!(is_quick && format.bits == 16 && format.exponent == 5) {
            ptx::widen_half(element)
        } else if comptime!(is_quick && format.bits <= 8 && format.exponent == 0) {
            // As the last bits of 2^23, an integer is a float already. Flipping its sign bit adds half
            // its range, and the sum takes both away again.
            let sign = comptime!(u32::from(format.signed) << (format.bits - 1));
            let base = comptime!(power_of_two(23) | sign);
            ptx::sum(element ^ base, comptime!(base | SIGN).runtime())
        } else if comptime!(is_quick && format.bits == 4 && format.exponent == 2) {
            // With its exponent in the lowest bits of an `f32`'s, the number is just 2^126 too small.
            let small = ((element & 7) << 22) | ((element & 8) << 28);
            ptx::product(small, comptime!(power_of_two(126)).runtime())
        } else {
            widen(element, format)
        }
    }

    fn sum(&self, a: u32, b: u32, #[comptime] exact: bool) -> u32 {
        if comptime!(self.formula.ptx) {
            ptx::sum(a, b)
        } else if exact {
            add(a, b)
        } else {
            u32::reinterpret(f32::reinterpret(a) + f32::reinterpret(b)) ^ self.opaque_zero.get()
        }
    }

    fn product(&self, a: u32, b: u32, #[comptime] exact: bool) -> u32 {
        if comptime!(self.formula.ptx) {
            ptx::product(a, b)
        } else if exact {
            multiply(a, b)
        } else {
            u32::reinterpret(f32::reinterpret(a) * f32::reinterpret(b)) ^ self.opaque_zero.get()
        }
    }
}

/// What `least` starts from.
pub(crate) const NOTHING_NOTED: u32 = u32::MAX;

/// A zero is safe, and subtracting 1 wraps it around to the greatest key.
#[cube]
fn note(least: &mut u32, number: u32) {
    *least = (*least).min((number & MAGNITUDE) - 1);
}

/// Whether a number was noted for which the device's own arithmetic may be wrong.
#[cube]
pub(crate) fn is_tiny(least: u32) -> bool {
    least < comptime!(LEAST_SAFE - 1)
}

/// Whether [`ordinary_product`] is right for this `f32` scale.
#[cube]
pub(crate) fn is_ordinary(scale: u32, #[comptime] formula: Formula) -> bool {
    let range = comptime!(formula.ordinary_scales().unwrap_or_default());
    let magnitude = scale & MAGNITUDE;
    magnitude == 0 || magnitude >= comptime!(range.0) && magnitude <= comptime!(range.1)
}

/// `code * scale` in the wanted format, in half the instructions of a product and [`narrow`].
#[cube]
pub(crate) fn ordinary_product(code: u32, scale: u32, #[comptime] formula: Formula) -> u32 {
    let values = comptime!(formula.values);
    // With this factor, the product's exponent field is already the narrow format's.
    let scale = f32::reinterpret(scale) * comptime!(2f32.powi(-126 - values.least_exponent()));
    let code = f32::reinterpret(widen(code, comptime!(formula.part(0).format)));
    let product = u32::reinterpret(code * scale);
    let mut value = product;
    if comptime!(values.bits < 32) {
        value = shift_to_nearest(product, comptime!(23 - values.mantissa()));
    }
    // That shift has moved the sign of a `float16` past its 16 bits.
    if comptime!(values.exponent < 8) {
        value = (value & 0x7fff) | ((product >> 16) & 0x8000);
    }
    value
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scale_of_scales_is_a_third_part() {
        let part = |bits, exponent, scale| {
            let format = Format { bits, exponent, signed: true, largest: 0, has_infinity: false };
            Part { format, table: None, zero: None, scale, offset: None }
        };
        let parts = [part(4, 2, Some(1)), part(8, 4, Some(2)), part(32, 8, None)];
        let formula = Formula::new(&parts, parts[2].format, false);
        assert!(formula.count() == 3 && formula.chains_operations() && formula.can_be_tiny());
        assert!(formula.ordinary_scales().is_some() && !formula.is_product());
    }
}
