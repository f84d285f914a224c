//! Takes one member out of records of bytes, such as the codes of GGUF's blocks, as a plain array.
//!
//! A table says at which bit of a record each element starts. With records of 3 bytes and the starts
//! `[8, 16, 12, 20]`, element 6 is the third of the second record: the bits from `24 + 12` on. An
//! element may have a second field with its higher bits, whose starts follow those of the first.

use cubecl::prelude::*;

use crate::{
    fields::{element, funnel, ones},
    number::Divisor,
};

/// How fields become an element of the output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Assembly {
    /// The widths of the low field and of the high one, which may be 0.
    pub fields: (u32, u32),
    /// What is added to them.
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
    starts: &[u32],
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
            let mut bits =
                bits_at(records, byte, starts[place as usize], comptime!(assembly.fields.0));
            if comptime!(assembly.fields.1 > 0) {
                let start = starts[(per_record.get() + place) as usize];
                bits |= bits_at(records, byte, start, comptime!(assembly.fields.1))
                    << comptime!(assembly.fields.0);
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
