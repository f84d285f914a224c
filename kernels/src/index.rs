//! Index arithmetic. Dividends stay below 2^31, and a negative stride wraps around.

use cubecl::prelude::*;

use crate::number::{Divisor, Number, take_digit};

/// One digit of an index, which adds to two sums.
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

/// A layout: from a row and a column to a key and an offset, which end up in the last two registers.
#[derive(CubeLaunch, CubeType)]
pub struct Program {
    pub(crate) initial: Sequence<Number>,
    pub(crate) instructions: Sequence<Instruction>,
}

#[cube]
impl Program {
    /// The key, the offset, and the number of columns for which the offset moves evenly.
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
