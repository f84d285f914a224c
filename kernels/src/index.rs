//! Index arithmetic: the host's layouts and tiles, as the kernels run them.
//!
//! Nearly all of it is one operation: split an index into digits, and add up each digit times a stride.
//! With radices of 4 and 3, index 9 has the digits 1 and 2, since `9 = 1 + 4 * 2`. With strides of 1 and
//! 100 the sum is 201.
//!
//! Everything is `u32`. Numbers that are divided stay below 2^31, where the fast division is exact. A
//! negative stride wraps around, and so do the sums, which gives the right result.

use cubecl::prelude::*;

use crate::{
    fields::element,
    number::{Divisor, Number, take_digit},
};

/// One digit of an index, with its strides in two sums. Kernels mostly need two results from the
/// same digits, such as a place in the storage and a place in a tile.
#[derive(CubeLaunch, CubeType)]
pub struct KernelDigit {
    pub(crate) radix: Divisor,
    pub(crate) first: Number,
    pub(crate) second: Number,
}

/// Takes `index` apart into digits, lowest first, and gives the two sums.
#[cube]
pub(crate) fn sums(digits: &Sequence<KernelDigit>, index: u32) -> (u32, u32) {
    let count = digits.len().comptime();
    let mut rest = index;
    let mut first = 0u32;
    let mut second = 0u32;
    #[unroll]
    for place in 0..count {
        let entry = &digits[place];
        let digit = take_digit(&mut rest, &entry.radix, comptime!(place + 1 == count));
        first += digit * entry.first.get();
        second += digit * entry.second.get();
    }
    (first, second)
}

/// What an [`KernelInstruction`] does with its register.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Read {
    /// Takes all of it.
    Rest,
    /// Takes its lowest digit.
    Digit,
    /// Takes its lowest digit, which ends the run by rising past its last value.
    RisingDigit,
    /// Takes its lowest digit, which ends the run by falling below 0.
    FallingDigit,
    /// Takes the index at that place of the launch's [`Lists`].
    Listed,
}

/// The index lists of all the programs of a launch, one after the other. They share a buffer because
/// a kernel can bind only a few, and are never compiled in, so that a new list needs no new kernel.
#[derive(CubeLaunch, CubeType)]
pub struct Lists {
    pub(crate) indices: ComptimeOption<Box<[u32]>>,
}

/// Adds a digit of register `source`, times `stride`, to register `target`.
#[derive(CubeLaunch, CubeType)]
pub struct KernelInstruction {
    pub(crate) radix: Divisor,
    pub(crate) stride: Number,
    #[cube(comptime)]
    pub(crate) source: usize,
    #[cube(comptime)]
    pub(crate) target: usize,
    #[cube(comptime)]
    pub(crate) read: Read,
}

/// A layout, from a row and a column of the output to the key of a block and an offset in it. Those
/// end up in the last two registers. The loops are unrolled, so the registers are real ones.
#[derive(CubeLaunch, CubeType)]
pub struct KernelProgram {
    pub(crate) initial: Sequence<Number>,
    pub(crate) instructions: Sequence<KernelInstruction>,
}

#[cube]
impl KernelProgram {
    /// The key, the offset, and the length of the run: the columns from here on in which the offset
    /// moves by the same stride.
    pub(crate) fn run(&self, lists: &Lists, row: u32, column: u32) -> (u32, u32, u32) {
        let count = self.initial.len().comptime();
        let mut registers = self.registers(row, column);
        let mut length = 0xffff_ffffu32.runtime();
        #[unroll]
        for step in 0..self.instructions.len() {
            let instruction = &self.instructions[step];
            let mut digit = instruction.digit(&mut registers, &mut length);
            if comptime!(instruction.read == Read::Listed) {
                #[comptime]
                match &lists.indices {
                    ComptimeOption::Some(indices) => digit = element(indices, digit, 32u32),
                    ComptimeOption::None => {}
                }
            }
            registers[instruction.target] += digit * instruction.stride.get();
        }
        (registers[comptime!(count - 2)], registers[comptime!(count - 1)], length)
    }

    /// The offset of one element of a single row, by a program that has no lists.
    pub(crate) fn offset(&self, column: u32) -> u32 {
        let count = self.initial.len().comptime();
        let mut registers = self.registers(0u32, column);
        let mut length = 0u32.runtime();
        #[unroll]
        for step in 0..self.instructions.len() {
            let instruction = &self.instructions[step];
            let digit = instruction.digit(&mut registers, &mut length);
            registers[instruction.target] += digit * instruction.stride.get();
        }
        registers[comptime!(count - 1)]
    }

    fn registers(&self, row: u32, column: u32) -> Array<u32> {
        let count = self.initial.len().comptime();
        let mut registers = Array::<u32>::new(count);
        #[unroll]
        for register in 0..count {
            let initial = &self.initial[register];
            registers[register] = initial.get();
        }
        registers[0] += row;
        registers[1] += column;
        registers
    }
}

#[cube]
impl KernelInstruction {
    /// Takes the digit off its register, and shortens the run's `length` to where the digit wraps.
    fn digit(&self, registers: &mut Array<u32>, length: &mut u32) -> u32 {
        let read = comptime!(self.read);
        let mut digit = registers[self.source];
        if comptime!(!matches!(read, Read::Rest | Read::Listed)) {
            let (quotient, remainder) = self.radix.div_mod(digit);
            registers[self.source] = quotient;
            digit = remainder;
        }
        if comptime!(read == Read::RisingDigit) {
            *length = (*length).min(self.radix.get() - digit);
        }
        if comptime!(read == Read::FallingDigit) {
            *length = (*length).min(digit + 1);
        }
        digit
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
