//! From the largest magnitude of each block to its scale, and from values to codes.

use cubecl::{prelude::*, std::FastDivmod};

use crate::{
    float::{
        Format, INFINITY, MAGNITUDE, SIGN, TINY, lifted, power_of_two, round_to_nearest, round_up,
        twice_over, widen,
    },
    output::{FAULT_NOT_FINITE, FAULT_SCALE_RANGE},
};

/// A format for codes, and their range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Codes {
    pub format: Format,
    pub low: i32,
    pub high: i32,
}

/// The blocks along one axis of a launch, whose first element is `phase` into its block.
#[derive(CubeLaunch, CubeType)]
pub struct BlockAxis {
    pub block: FastDivmod<u32>,
    pub phase: u32,
    pub stride: u32,
}

/// The blocks of a launch.
#[derive(CubeLaunch, CubeType)]
pub struct Grid {
    /// Innermost first.
    pub axes: Sequence<BlockAxis>,
    pub first: u32,
}

#[cube]
impl Grid {
    /// The block of an element.
    pub fn block_of(&self, coordinates: &Array<u32>) -> u32 {
        let mut block = self.first;
        #[unroll]
        for index in 0..self.axes.len() {
            let axis = &self.axes[index];
            block += axis.block.div(coordinates[index] + axis.phase) * axis.stride;
        }
        block
    }
}

/// The code of `value`, for a `scale` from [`finish_scales`].
#[cube]
pub fn encode(value: u32, scale: u32, #[comptime] codes: Codes) -> u32 {
    let format = comptime!(codes.format);
    // The reciprocal of a very large scale would be subnormal.
    let gain = select(scale > comptime!(power_of_two(64)), 0.0625f32, 1.0f32);
    let mut ratio =
        f32::reinterpret(value & MAGNITUDE) * gain * (1.0f32 / (f32::reinterpret(scale) * gain));
    let mut sign = value & SIGN;
    if scale < TINY {
        ratio = select(scale == 0, 0.0f32, lifted(value & MAGNITUDE) / lifted(scale));
        sign = select(scale == 0, 0u32, sign);
    }
    if comptime!(format.exponent == 0) {
        let signed = f32::reinterpret(u32::reinterpret(ratio) | sign);
        let clamped = signed.max(comptime!(codes.low as f32)).min(comptime!(codes.high as f32));
        // The last bits of this sum are the nearest integer.
        u32::reinterpret(clamped + 12_582_912.0f32) & comptime!((1u32 << format.bits) - 1)
    } else {
        let clamped = u32::reinterpret(ratio.min(comptime!(codes.high as f32)));
        round_to_nearest(clamped, format) | (sign >> comptime!(32 - format.bits))
    }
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
                let scale = round_up(
                    twice_over(largest, comptime!((codes.high - codes.low) as u32)),
                    format,
                );
                if largest >= INFINITY {
                    faults[0].fetch_or(FAULT_NOT_FINITE);
                } else if scale > comptime!(format.largest) {
                    faults[0].fetch_or(FAULT_SCALE_RANGE);
                }
                grid[(first + place) as usize] = widen(scale, format);
                word |= scale << comptime!(place * format.bits);
            }
        }
    }
    if comptime!(format.bits < 32) {
        if first < count {
            packed[ABSOLUTE_POS] = word;
        }
    }
}

/// Sets every vector to zero.
#[cube(launch_unchecked)]
pub fn clear(vectors: &mut [Vector<u32, Const<4>>]) {
    if ABSOLUTE_POS < vectors.len() {
        vectors[ABSOLUTE_POS] = Vector::new(0u32);
    }
}
