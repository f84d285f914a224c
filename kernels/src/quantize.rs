//! From the largest magnitude of each block to its scale, and from values to codes.

use cubecl::prelude::*;

use crate::{
    float::{
        Format, INFINITY, MAGNITUDE, SIGN, TINY, lifted, power_of_two, round_to_nearest, round_up,
        twice_over, widen,
    },
    number::{Divisor, Number},
    output::{FAULT_NOT_FINITE, FAULT_SCALE_RANGE},
};

/// A format for codes, and their range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Codes {
    /// How a code is stored.
    pub format: Format,
    /// The least value of a code.
    pub low: i32,
    /// The greatest.
    pub high: i32,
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

/// The codes of `len` values that share a scale from [`scale_of`], or 0 for a block of zeros.
#[cube]
pub(crate) fn encode(
    values: &Array<u32>,
    scale: u32,
    out: &mut Array<u32>,
    #[comptime] len: usize,
    #[comptime] codes: Codes,
) {
    if scale - TINY < comptime!(power_of_two(64) - TINY) {
        let reciprocal = 1.0f32 / f32::reinterpret(scale);
        #[unroll]
        for index in 0..len {
            out[index] =
                nearest_code(u32::reinterpret(f32::reinterpret(values[index]) * reciprocal), codes);
        }
    } else {
        // Both are brought to where neither they nor a reciprocal can be subnormal.
        let tiny = scale < TINY;
        let divisor = select(tiny, lifted(scale), f32::reinterpret(scale) * 0.0625f32);
        #[unroll]
        for index in 0..len {
            let magnitude = values[index] & MAGNITUDE;
            let ratio =
                select(tiny, lifted(magnitude), f32::reinterpret(magnitude) * 0.0625f32) / divisor;
            out[index] = select(
                scale == 0,
                0u32,
                nearest_code(u32::reinterpret(ratio) | (values[index] & SIGN), codes),
            );
        }
    }
}

#[cube]
fn nearest_code(ratio: u32, #[comptime] codes: Codes) -> u32 {
    let format = comptime!(codes.format);
    if comptime!(format.exponent == 0) {
        let clamped = f32::reinterpret(ratio)
            .max(comptime!(codes.low as f32))
            .min(comptime!(codes.high as f32));
        // The last bits of this sum are the nearest integer.
        u32::reinterpret(clamped + 12_582_912.0f32) & comptime!((1u32 << format.bits) - 1)
    } else {
        let clamped = (ratio & MAGNITUDE).min(comptime!((codes.high as f32).to_bits()));
        round_to_nearest(clamped, format) | ((ratio & SIGN) >> comptime!(32 - format.bits))
    }
}

/// The scale, in its own format, of a block whose largest magnitude is not 0.
#[cube]
pub(crate) fn scale_of(
    largest: u32,
    faults: &[Atomic<u32>],
    #[comptime] codes: Codes,
    #[comptime] format: Format,
) -> u32 {
    let scale = round_up(twice_over(largest, comptime!((codes.high - codes.low) as u32)), format);
    if largest >= INFINITY {
        faults[0].fetch_or(FAULT_NOT_FINITE);
    } else if scale > comptime!(format.largest) {
        faults[0].fetch_or(FAULT_SCALE_RANGE);
    }
    scale
}

/// Turns each block's largest magnitude in `grid` into its scale as an `f32`, or 0 for a block of
/// zeros. Scales of a narrower `format` are also written to `packed`, a word by each unit.
#[cube(launch_unchecked)]
pub fn finish_scales(
    grid: &mut [u32],
    packed: &mut [u32],
    faults: &[Atomic<u32>],
    count: u32,
    #[comptime] codes: Codes,
    #[comptime] format: Format,
) {
    let per_word = comptime!(32 / format.bits);
    let first = ABSOLUTE_POS as u32 * per_word;
    let mut word = 0u32;
    #[unroll]
    for place in 0..per_word {
        if first + place < count {
            let largest = grid[(first + place) as usize];
            if largest != 0 {
                let scale = scale_of(largest, faults, codes, format);
                grid[(first + place) as usize] = widen(scale, format);
                word |= scale << comptime!(place * format.bits);
            }
        }
    }
    if comptime!(format.bits < 32).runtime() && first < count {
        packed[ABSOLUTE_POS] = word;
    }
}

/// Sets every word to `value`.
#[cube(launch_unchecked)]
pub fn clear(vectors: &mut [Vector<u32, Const<4>>], value: u32) {
    if ABSOLUTE_POS < vectors.len() {
        vectors[ABSOLUTE_POS] = Vector::new(value);
    }
}
