//! From the extremes of each block to its scale and offset, and from values to codes.
//!
//! These are the steps of the library's `values/rule.rs`, in exact arithmetic, so that both devices
//! store the same scales. With signed peaks, the block `[1.0, -4.0, 2.2]` is measured as -4, gets
//! the scale `-4 / -8 = 0.5`, and so the codes `[2, -8, 4]`.

#![allow(clippy::manual_rotate, reason = "CubeCL has no rotation")]

use cubecl::prelude::*;

use crate::{
    float::{
        Format, INFINITY, LARGEST, MAGNITUDE, SIGN, TINY, add, lifted, multiply, power_of_two,
        round_to_nearest, round_up, twice_over, widen,
    },
    number::{Divisor, Number},
    output::FAULT_NOT_FINITE,
};

/// What a block's scale comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fit {
    /// The largest magnitude.
    Magnitude,
    /// The value of that magnitude, negated.
    SignedPeak,
    /// The span from the least value, which becomes the offset, to the greatest.
    Span {
        /// The bits of the `f32` that both ends are held below.
        end: u32,
    },
}

impl Fit {
    /// The words that a block is measured in.
    pub fn keys(self) -> u32 {
        if matches!(self, Self::Span { .. }) { 2 } else { 1 }
    }

    fn end(self) -> u32 {
        if let Self::Span { end } = self { end } else { LARGEST }
    }
}

/// How a scale gets its format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rounding {
    /// Away from zero.
    Up,
    /// With ties to even.
    Nearest,
    /// Toward zero, for a format of powers of two.
    Down,
}

/// A format for codes, and how they are chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Codes {
    /// How a code is stored.
    pub format: Format,
    /// The least number that a code means.
    pub low: i32,
    /// The greatest.
    pub high: i32,
    /// The bits of the `f32` that each code means, in rising order, or nothing if it means itself.
    pub table: &'static [u32],
    /// What a block's scale comes from.
    pub fit: Fit,
    /// Twice the number that this is divided by.
    pub twice_divisor: u32,
}

impl Codes {
    /// The number from which on entry `index + 1` of the table is nearer than entry `index`.
    fn midpoint(self, index: usize) -> f32 {
        (f32::from_bits(self.table[index]) + f32::from_bits(self.table[index + 1])) / 2.0
    }

    fn midpoints(self) -> usize {
        self.table.len().saturating_sub(1)
    }

    fn code_of_zero(self) -> u32 {
        (0..self.midpoints()).filter(|&index| self.midpoint(index) < 0.0).count() as u32
    }
}

/// The blocks along one axis of a launch, whose first element is `phase` into its block.
#[derive(CubeLaunch, CubeType)]
pub struct BlockAxis {
    pub(crate) block: Divisor,
    pub(crate) phase: Number,
    pub(crate) stride: Number,
}

/// The blocks of a launch.
#[derive(CubeLaunch, CubeType)]
pub struct Grid {
    /// Innermost first.
    pub(crate) axes: Sequence<BlockAxis>,
    pub(crate) first: Number,
    #[cube(comptime)]
    pub(crate) codes: Codes,
}

#[cube]
impl Grid {
    /// The block of an element.
    pub(crate) fn block_of(&self, coordinates: &Array<u32>) -> u32 {
        let mut block = self.first.get();
        #[unroll]
        for index in 0..self.axes.len() {
            let axis = &self.axes[index];
            let (along, _) = axis.block.div_mod(coordinates[index] + axis.phase.get());
            block += along * axis.stride.get();
        }
        block
    }
}

/// Key number `which` of a value. A block keeps the greatest of each, and starts from 0.
#[cube]
pub(crate) fn key(value: u32, #[comptime] fit: Fit, #[comptime] which: u32) -> u32 {
    if comptime!(fit == Fit::Magnitude) {
        value & MAGNITUDE
    } else if comptime!(fit == Fit::SignedPeak) {
        // The sign moves below the magnitude.
        (value << 1) | (value >> 31)
    } else {
        // The first key orders as the float does, and the second the other way round.
        let ordered = select(value & SIGN == 0, value | SIGN, value ^ 0xffff_ffffu32);
        ordered ^ comptime!(if which == 0 { 0 } else { u32::MAX })
    }
}

/// The value that the first key of a span stands for.
#[cube]
fn unordered(key: u32) -> u32 {
    select(key & SIGN == 0, key ^ 0xffff_ffffu32, key ^ SIGN)
}

/// How an `f32` scale or offset becomes an element of its operand.
#[derive(CubeLaunch, CubeType)]
pub struct Narrowing {
    /// The one `f32` scale of all elements, and its reciprocal, if `has_outer`.
    pub(crate) outer: Number,
    pub(crate) inverse: Number,
    /// The greatest element.
    pub(crate) largest: Number,
    #[cube(comptime)]
    pub(crate) has_outer: bool,
    #[cube(comptime)]
    pub(crate) format: Format,
    #[cube(comptime)]
    pub(crate) rounding: Rounding,
}

#[cube]
impl Narrowing {
    /// The element for `number`, whose magnitude's bits are `smallest` or more, and its `f32` value.
    fn store(&self, number: u32, #[comptime] smallest: u32) -> (u32, u32) {
        let format = comptime!(self.format);
        let mut element = number & MAGNITUDE;
        if comptime!(self.has_outer) {
            element = multiply(element, self.inverse.get());
        }
        element = element.min(LARGEST);
        if comptime!(format.bits < 32 && self.rounding == Rounding::Up) {
            element = round_up(element, format);
        } else if comptime!(format.bits < 32 && self.rounding == Rounding::Nearest) {
            element = round_to_nearest(element, format);
        } else if comptime!(format.bits < 32) {
            element >>= 23;
        }
        element = element.max(smallest).min(self.largest.get());
        element |= (number & SIGN) >> comptime!(32 - format.bits);
        let mut value = widen(element, format);
        if comptime!(self.has_outer) {
            value = multiply(value, self.outer.get());
        }
        (element, value)
    }
}

/// Gives blocks their scales.
#[derive(CubeLaunch, CubeType)]
pub struct Fitter {
    pub(crate) scales: Narrowing,
    pub(crate) faults: Box<[Atomic<u32>]>,
    #[cube(comptime)]
    pub(crate) codes: Codes,
}

#[cube]
impl Fitter {
    /// The element and the `f32` value of the scale of a block that was measured in one key.
    pub(crate) fn scale_of_peak(&self, key: u32) -> (u32, u32) {
        let mut peak = key;
        if comptime!(self.codes.fit == Fit::SignedPeak) {
            peak = ((key >> 1) | (key << 31)) ^ SIGN;
        }
        self.scale(self.finite(peak))
    }

    /// The same for a peak or a span. Both results are 0 if that is.
    fn scale(&self, measured: u32) -> (u32, u32) {
        let mut element = 0u32;
        let mut value = 0u32;
        if measured & MAGNITUDE != 0 {
            let format = comptime!(self.scales.format);
            let scale = twice_over(measured & MAGNITUDE, comptime!(self.codes.twice_divisor));
            let smallest = comptime!(u32::from(format.exponent < format.bits));
            let (stored, number) = self.scales.store(scale | (measured & SIGN), smallest);
            element = stored;
            value = number;
        }
        (element, value)
    }

    /// One end of a span, from its key.
    fn end(&self, key: u32) -> u32 {
        let (value, end) = (self.finite(unordered(key)), comptime!(self.codes.fit.end()));
        select(value & SIGN == 0, value.min(end), value)
    }

    /// Reports a value that is not finite.
    fn finite(&self, value: u32) -> u32 {
        if value & MAGNITUDE >= INFINITY {
            self.faults[0].fetch_or(FAULT_NOT_FINITE);
        }
        value
    }
}

/// The codes of `len` values that share an `f32` scale and offset.
#[cube]
pub(crate) fn encode(
    values: &Array<u32>,
    scale: u32,
    offset: u32,
    out: &mut Array<u32>,
    #[comptime] len: usize,
    #[comptime] codes: Codes,
) {
    let size = if comptime!(codes.fit == Fit::SignedPeak) { scale & MAGNITUDE } else { scale };
    if size - TINY < comptime!(power_of_two(64) - TINY) {
        let reciprocal = 1.0f32 / f32::reinterpret(scale);
        #[unroll]
        for index in 0..len {
            let mut value = f32::reinterpret(values[index]);
            if comptime!(codes.fit.keys() == 2) {
                value -= f32::reinterpret(offset);
            }
            out[index] = nearest_code(u32::reinterpret(value * reciprocal), codes);
        }
    } else {
        // Both are brought to where neither they nor a reciprocal can be subnormal: tiny ones are
        // lifted, and huge ones are divided by 16.
        let tiny = size < TINY;
        let divisor = select(tiny, lifted(size), f32::reinterpret(size) * 0.0625f32);
        #[unroll]
        for index in 0..len {
            let mut value = values[index];
            if comptime!(codes.fit.keys() == 2) {
                value = add(value, offset ^ SIGN);
            }
            // Over a tiny scale, a magnitude of 1 gives the last code, as any greater one would.
            let raised = lifted((value & MAGNITUDE).min(comptime!(power_of_two(0))));
            let ratio =
                select(tiny, raised, f32::reinterpret(value & MAGNITUDE) * 0.0625f32) / divisor;
            let code = nearest_code(u32::reinterpret(ratio) | ((value ^ scale) & SIGN), codes);
            out[index] = select(size == 0, comptime!(codes.code_of_zero()), code);
        }
    }
}

#[cube]
fn nearest_code(ratio: u32, #[comptime] codes: Codes) -> u32 {
    let format = comptime!(codes.format);
    if comptime!(!codes.table.is_empty()) {
        let mut code = 0u32;
        #[unroll]
        for index in 0..comptime!(codes.midpoints()) {
            code += select(f32::reinterpret(ratio) > comptime!(codes.midpoint(index)), 1u32, 0u32);
        }
        code
    } else if comptime!(format.exponent == 0) {
        let clamped = f32::reinterpret(ratio)
            .max(comptime!(codes.low as f32))
            .min(comptime!(codes.high as f32));
        // The last bits of a sum with 1.5 * 2^23 are the nearest integer.
        u32::reinterpret(clamped + 12_582_912.0f32) & comptime!((1u32 << format.bits) - 1)
    } else {
        let clamped = (ratio & MAGNITUDE).min(comptime!((codes.high as f32).to_bits()));
        round_to_nearest(clamped, format) | ((ratio & SIGN) >> comptime!(32 - format.bits))
    }
}

/// The offsets of blocks that are measured by their span.
#[derive(CubeLaunch, CubeType)]
pub struct Offsets {
    pub(crate) narrowing: Narrowing,
    pub(crate) elements: Box<[Atomic<u32>]>,
}

/// Turns the keys of each block in `grid` into its `f32` scale and offset. Their elements go to
/// `scales` and `offsets`, a word by each unit, unless the grid then holds just those.
#[cube(launch_unchecked)]
pub fn fit_blocks(
    grid: &mut [u32],
    scales: &mut [u32],
    offsets: ComptimeOption<Offsets>,
    fitter: Fitter,
    count: u32,
) {
    let bits = comptime!(fitter.scales.format.bits);
    let per_word = comptime!(32 / bits);
    let first = ABSOLUTE_POS as u32 * per_word;
    let mut scale_word = 0u32;
    let mut offset_word = 0u32;
    #[unroll]
    for place in 0..per_word {
        if first + place < count {
            let block = (first + place) as usize;
            #[comptime]
            match &offsets {
                ComptimeOption::Some(offsets) => {
                    let greatest = fitter.end(grid[2 * block]);
                    let least = fitter.end(grid[2 * block + 1] ^ 0xffff_ffffu32);
                    let span = (add(greatest, least ^ SIGN) & MAGNITUDE).min(LARGEST);
                    let (scale_element, scale) = fitter.scale(span);
                    let (offset_element, offset) = offsets.narrowing.store(least, 0u32);
                    grid[2 * block] = scale;
                    grid[2 * block + 1] = offset;
                    scale_word |= scale_element << comptime!(place * bits);
                    offset_word |= offset_element << comptime!(place * bits);
                }
                ComptimeOption::None => {
                    let (element, scale) = fitter.scale_of_peak(grid[block]);
                    grid[block] = scale;
                    scale_word |= element << comptime!(place * bits);
                }
            }
        }
    }
    if first < count {
        if comptime!(bits < 32 || fitter.codes.fit.keys() == 2) {
            scales[ABSOLUTE_POS] = scale_word;
        }
        #[comptime]
        match &offsets {
            ComptimeOption::Some(offsets) => offsets.elements[ABSOLUTE_POS].store(offset_word),
            ComptimeOption::None => {}
        }
    }
}

/// Sets the even words to `even`, and the odd ones to `odd`.
#[cube(launch_unchecked)]
pub fn clear(vectors: &mut [Vector<u32, Const<4>>], even: u32, odd: u32) {
    if ABSOLUTE_POS < vectors.len() {
        let mut vector = Vector::<u32, Const<4>>::new(even);
        vector.insert(1usize, odd);
        vector.insert(3usize, odd);
        vectors[ABSOLUTE_POS] = vector;
    }
}
