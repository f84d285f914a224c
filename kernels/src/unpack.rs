//! Takes one member out of records of bytes, such as the codes of GGUF's blocks, as a plain array.
//!
//! The digits of an element's place in its record say at which bit it starts. With records of 3 bytes,
//! a start of 8, and the digits `(2, 8)` and `(2, 4)`, the elements start at the bits 8, 16, 12 and 20.
//! Element 6 is then the third of the second record: the bits from `24 + 12` on. An element may have a
//! second field with its higher bits.

use cubecl::prelude::*;

use crate::{
    fields::{element, funnel, ones},
    index::{KernelDigit, sums},
    number::{Divisor, Number},
};

/// Where one field of each element lies in a record.
#[derive(CubeLaunch, CubeType)]
pub struct KernelField {
    pub(crate) start: Number,
    /// From an element's place to its bits after `start`, which are the second sum.
    pub(crate) steps: Sequence<KernelDigit>,
    #[cube(comptime)]
    pub(crate) bits: u32,
}

/// How fields become an element of the output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Assembly {
    /// What is added to the fields.
    pub bias: u32,
    /// The width at which that sum wraps around.
    pub bits: u32,
    /// Whether its top bit is a sign.
    pub signed: bool,
    /// The width in the output.
    pub lane: u32,
}

/// Writes `count` elements, from the one after the first `skipped` on. Each unit writes one word.
#[cube(launch_unchecked)]
pub fn unpack(
    records: &[u32],
    fields: Sequence<KernelField>,
    per_record: Divisor,
    record_bytes: u32,
    skipped: u32,
    count: u32,
    output: &mut [u32],
    #[comptime] assembly: Assembly,
) {
    let per_word = comptime!(32 / assembly.lane);
    let first = ABSOLUTE_POS as u32 * per_word;
    if first < count {
        let unused = comptime!(32 - assembly.bits);
        let mut word = 0u32;
        #[unroll]
        for index in 0..per_word {
            let (record, place) = per_record.div_mod(skipped + first + index);
            let byte = record * record_bytes;
            // The last field has the highest bits.
            let mut bits = 0u32;
            #[unroll]
            for higher in 0..fields.len() {
                let field = &fields[comptime!(fields.len() - 1 - higher)];
                let (_, step) = sums(&field.steps, place);
                let width = comptime!(field.bits);
                bits = (bits << comptime!(width % 32))
                    | bits_at(records, byte, field.start.get() + step, width);
            }
            bits = (bits + comptime!(assembly.bias)) << unused;
            if comptime!(assembly.signed) {
                bits = u32::reinterpret(i32::reinterpret(bits) >> comptime!(unused as i32));
            } else {
                bits >>= unused;
            }
            let lane = select(first + index < count, bits & comptime!(ones(assembly.lane)), 0u32);
            word |= lane << comptime!(index * assembly.lane);
        }
        output[ABSOLUTE_POS] = word;
    }
}

/// The `bits` from bit `start` of the record at `byte` on.
#[cube]
fn bits_at(records: &[u32], byte: u32, start: u32, #[comptime] bits: u32) -> u32 {
    // Counted in bits from the buffer's start, a place could pass 32 bits.
    let bit = byte % 4 * 8 + start;
    let word = byte / 4 + bit / 32;
    let (low, high) = (element(records, word, 32u32), element(records, word + 1, 32u32));
    funnel(low, high, bit % 32) & comptime!(ones(bits))
}
