//! Index arithmetic: the host's layouts and tiles, as the kernels run them.
//!
//! Nearly all of it is one operation: split an index into digits, and add up each digit times a stride.
//! With radices of 4 and 3, index 9 has the digits 1 and 2, since `9 = 1 + 4 * 2`. With strides of 1 and
//! 100 the sum is 201.
//!
//! Everything is `u32`. Numbers that are divided stay below 2^31, where the fast division is exact. A
//! negative stride wraps around, and so do the sums, which gives the right result.

use cubecl::prelude::*;

use crate::number::{Divisor, Number, take_digit};

/// One digit of an index, with its strides in two sums. Kernels mostly need two results from the
/// same digits, such as a place in the storage and a place in a tile.
#[derive(CubeLaunch, CubeType)]
pub struct Term {
    pub(crate) radix: Divisor,
    pub(crate) first: Number,
    pub(crate) second: Number,
}

/// Takes `index` apart into digits, lowest first, and gives the two sums.
#[cube]
pub(crate) fn sums(terms: &Sequence<Term>, index: u32) -> (u32, u32) {
    let count = terms.len().comptime();
    let mut rest = index;
    let mut first = 0u32;
    let mut second = 0u32;
    #[unroll]
    for place in 0..count {
        let term = &terms[place];
        let digit = take_digit(&mut rest, &term.radix, comptime!(place + 1 == count));
        first += digit * term.first.get();
        second += digit * term.second.get();
    }
    (first, second)
}

/// What an [`Instruction`] does with its register.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Take {
    /// Takes all of it.
    Rest,
    /// Takes its lowest digit.
    Digit,
    /// Takes its lowest digit, which ends the run by rising past its last value.
    RisingDigit,
    /// Takes its lowest digit, which ends the run by falling below 0.
    FallingDigit,
}

/// Adds a digit of register `source`, times `stride`, to register `target`.
#[derive(CubeLaunch, CubeType)]
pub struct Instruction {
    pub(crate) radix: Divisor,
    pub(crate) stride: Number,
    #[cube(comptime)]
    pub(crate) source: usize,
    #[cube(comptime)]
    pub(crate) target: usize,
    #[cube(comptime)]
    pub(crate) take: Take,
}

/// A layout, from a row and a column of the output to the key of a block and an offset in it. Those
/// end up in the last two registers. The loops are unrolled, so the registers are real ones.
#[derive(CubeLaunch, CubeType)]
pub struct Program {
    pub(crate) initial: Sequence<Number>,
    pub(crate) instructions: Sequence<Instruction>,
}

#[cube]
impl Program {
    /// The key, the offset, and the length of the run: the columns from here on in which the offset
    /// moves by the same stride.
    pub(crate) fn run(&self, row: u32, column: u32) -> (u32, u32, u32) {
        let count = self.initial.len().comptime();
        let mut registers = Array::<u32>::new(count);
        #[unroll]
        for register in 0..count {
            let initial = &self.initial[register];
            registers[register] = initial.get();
        }
        registers[0] += row;
        registers[1] += column;
        let mut length = 0xffff_ffffu32;
        #[unroll]
        for step in 0..self.instructions.len() {
            let instruction = &self.instructions[step];
            let take = comptime!(instruction.take);
            let mut digit = registers[instruction.source];
            if comptime!(take != Take::Rest) {
                let (quotient, remainder) = instruction.radix.div_mod(digit);
                registers[instruction.source] = quotient;
                digit = remainder;
            }
            if comptime!(take == Take::RisingDigit) {
                length = length.min(instruction.radix.get() - digit);
            }
            if comptime!(take == Take::FallingDigit) {
                length = length.min(digit + 1);
            }
            registers[instruction.target] += digit * instruction.stride.get();
        }
        (registers[comptime!(count - 2)], registers[comptime!(count - 1)], length)
    }
}

/// The first of `count` sorted keys that is `key` or more.
#[cube]
pub(crate) fn lower_bound(keys: &[u32], count: u32, key: u32) -> u32 {
    let mut low = 0u32;
    let mut high = count;
    while low < high {
        let middle = (low + high) / 2;
        let below = keys[middle as usize] < key;
        low = select(below, middle + 1, low);
        high = select(below, high, middle);
    }
    low
}
