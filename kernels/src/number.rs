//! Arguments that the host may fix at compile time.
//!
//! A given number costs every unit a load and a register, and a fixed one costs a compilation for each
//! value. So the host fixes those that take few values, such as a stride of 1 or the side of a tile,
//! and gives those that differ from tensor to tensor.

use cubecl::{
    prelude::*,
    std::{FastDivmod, FastDivmodExpand},
};

/// A `u32` that is given or fixed.
#[derive(CubeLaunch, CubeType)]
pub struct Number {
    given: ComptimeOption<u32>,
    #[cube(comptime)]
    fixed: u32,
}

impl Number {
    /// `value` for a launch; compiled in if `fixed`.
    pub fn argument(value: u32, fixed: bool) -> NumberLaunch {
        NumberLaunch::new((!fixed).then_some(value).into(), if fixed { value } else { 0 })
    }
}

#[cube]
impl Number {
    pub(crate) fn get(&self) -> u32 {
        #[comptime]
        match &self.given {
            ComptimeOption::Some(given) => *given,
            ComptimeOption::None => comptime!(self.fixed).runtime(),
        }
    }
}

/// Divides numbers below 2^31.
#[derive(CubeLaunch, CubeType)]
pub struct Divisor {
    given: ComptimeOption<FastDivmod<u32>>,
    #[cube(comptime)]
    fixed: u32,
}

impl Divisor {
    /// `value` for a launch; compiled in if `fixed`.
    pub fn argument(value: u32, fixed: bool) -> DivisorLaunch {
        DivisorLaunch::new((!fixed).then_some(value).into(), if fixed { value } else { 0 })
    }
}

#[cube]
impl Divisor {
    pub(crate) fn get(&self) -> u32 {
        #[comptime]
        match &self.given {
            ComptimeOption::Some(given) => match given {
                FastDivmod::Fast { divisor, .. } | FastDivmod::Fallback { divisor } => *divisor,
            },
            ComptimeOption::None => comptime!(self.fixed).runtime(),
        }
    }

    pub(crate) fn div_mod(&self, dividend: u32) -> (u32, u32) {
        #[comptime]
        match &self.given {
            ComptimeOption::Some(given) => given.div_mod(dividend),
            ComptimeOption::None => {
                (dividend / comptime!(self.fixed), dividend % comptime!(self.fixed))
            }
        }
    }
}

/// Takes the lowest digit off `rest`; the last digit is all of it.
#[cube]
pub(crate) fn take_digit(rest: &mut u32, radix: &Divisor, #[comptime] last: bool) -> u32 {
    let mut digit = *rest;
    if !last {
        let (quotient, remainder) = radix.div_mod(digit);
        *rest = quotient;
        digit = remainder;
    }
    digit
}
