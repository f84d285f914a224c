//! From the extremes of a block to its scale and offset, and from its values to codes.
//!
//! `q4_0` gives the block `[1.0, -4.0, 2.2]` the scale `-4 / -8 = 0.5`, and so the codes
//! `[2, -8, 4]`. The kernels in `quantize.rs` of the kernel crate follow this file step by step.

use super::scheme::{Fit, Recipe, Rounding, Scheme, not_finite};
use crate::{
    DType, Formula, Number, Result, Role,
    format::number::{Minifloat, nearest},
};

const SIGN: u32 = 1 << 31;

/// What a [`Fit`] needs to know of some values, as keys of which the greatest wins. Integers can be
/// raised atomically on any device, and an infinity or a NaN beats every finite value.
pub(crate) type Extremes = [u32; 2];

impl Fit {
    /// How many of the two keys are used.
    pub fn keys(self) -> usize {
        if self == Self::Span { 2 } else { 1 }
    }

    #[inline(always)]
    pub fn measure(self, values: &[f32]) -> Extremes {
        #[inline(always)]
        fn greatest(values: &[f32], key: impl Fn(u32) -> u32) -> u32 {
            values.iter().fold(0, |most, value| key(value.to_bits()).max(most))
        }
        match self {
            Self::Magnitude => [greatest(values, |bits| bits & !SIGN), 0],
            // The sign goes below the magnitude, where it only settles ties.
            Self::SignedPeak => [greatest(values, |bits| bits.rotate_left(1)), 0],
            Self::Span => [greatest(values, ordered), greatest(values, |bits| !ordered(bits))],
        }
    }
}

/// A key that orders as the float does.
#[inline(always)]
fn ordered(bits: u32) -> u32 {
    if bits & SIGN == 0 { bits | SIGN } else { !bits }
}

/// The greatest and the least value that the keys of [`Fit::Span`] stand for.
pub(crate) fn span([greatest, least]: Extremes) -> [f32; 2] {
    [greatest, !least].map(|key| f32::from_bits(if key & SIGN == 0 { !key } else { key ^ SIGN }))
}

/// A span ends an eighth below the largest `float32`, so that no rounding of its scale and offset
/// can make the greatest code infinite.
pub(crate) const SPAN_END: f32 = f32::MAX * 0.875;

/// A scheme, made definite for one tensor.
#[derive(Clone, Debug)]
pub(crate) struct Rule {
    pub recipe: &'static Recipe,
    pub scales: Narrowing,
    pub offsets: Option<Narrowing>,
    /// What every block is measured from. Only a part of a block starts from more than nothing.
    pub floor: Extremes,
}

/// How a `float32` scale or offset becomes an element of its operand.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Narrowing {
    pub dtype: DType,
    pub rounding: Rounding,
    /// The one scale of all elements, if their type's range needs it.
    pub outer: Option<f32>,
    /// The bits of the greatest element with which every code has a finite value.
    pub largest: u32,
}

/// The scale and the offset of a block, as they are stored and as the formula will see them.
#[derive(Clone, Copy, Debug, Default, PartialEq, bytemuck::Zeroable)]
pub(crate) struct Fitted {
    pub elements: [u32; 2],
    /// 0 if all the block's values get one code.
    pub scale: f32,
    pub offset: f32,
}

impl Rule {
    /// `survey` gives the greatest and the least value of the tensor. It takes a pass over it, so
    /// it is only called for the types of scale that have less range than `float32`.
    pub fn new(scheme: &Scheme, survey: impl FnOnce() -> Result<[f32; 2]>) -> Result<Self> {
        let (recipe, dtype) = (scheme.codes.recipe(), scheme.scale_type);
        let is_narrow = matches!(dtype, DType::F16 | DType::F8E4M3);
        let [greatest, least] = if is_narrow { survey()?.map(f64::from) } else { [0.0; 2] };
        let peak = greatest.abs().max(least.abs());
        let measured = if recipe.fit == Fit::Span { greatest - least } else { peak };
        let top_scale = 2.0 * measured / f64::from(recipe.twice_divisor);
        let reach = recipe.range.0.abs().max(recipe.range.1) as f32;
        let scales = Narrowing::new(dtype, recipe.rounding, top_scale, reach);
        let offsets =
            (recipe.fit == Fit::Span).then(|| Narrowing::new(dtype, Rounding::Nearest, peak, 1.0));
        Ok(Self { recipe, scales, offsets, floor: [0; 2] })
    }

    /// The formula of the result. `grid` makes the operand for the scales (0) or the offsets (1),
    /// and `single` makes one of a `float32` for the whole tensor.
    pub fn formula<T>(
        &self,
        mut grid: impl FnMut(usize, DType) -> T,
        mut single: impl FnMut(f32) -> T,
    ) -> Formula<T> {
        let roles = [(Role::Scales, Role::ScaleScales), (Role::Offsets, Role::OffsetScales)];
        let mut formula = Formula::new();
        for (index, (narrowing, (role, outer_role))) in self.narrowings().zip(roles).enumerate() {
            formula = formula.with(role, grid(index, narrowing.dtype));
            if let Some(outer) = narrowing.outer {
                formula = formula.with(outer_role, single(outer));
            }
        }
        match self.recipe.table {
            [] => formula,
            table => formula.with_table(Role::Codes, table),
        }
    }

    /// That of the scales, and that of the offsets if there are any.
    pub fn narrowings(&self) -> impl Iterator<Item = &Narrowing> {
        [&self.scales].into_iter().chain(&self.offsets)
    }

    /// The scale and the offset of a block.
    #[inline(always)]
    pub fn fit(&self, extremes: Extremes) -> Result<Fitted> {
        let finite = |x: f32| if x.is_finite() { Ok(x) } else { Err(not_finite()) };
        let (measured, least) = match self.recipe.fit {
            Fit::Magnitude => (finite(f32::from_bits(extremes[0]))?, 0.0),
            Fit::SignedPeak => (-finite(f32::from_bits(extremes[0].rotate_right(1)))?, 0.0),
            Fit::Span => {
                let capped = |x| finite(x).map(|x| if x > SPAN_END { SPAN_END } else { x });
                let [greatest, least] = span(extremes).map(capped);
                let (greatest, least) = (greatest?, least?);
                ((greatest - least).min(f32::MAX), least)
            }
        };
        let mut fitted = Fitted::default();
        if measured != 0.0 {
            let scale = measured / (self.recipe.twice_divisor as f32 / 2.0);
            // A scale that rounded to nothing would lose the whole block.
            let smallest = u32::from(self.scales.dtype != DType::F8E8M0);
            (fitted.elements[0], fitted.scale) = self.scales.store(scale, smallest);
        }
        if let Some(offsets) = &self.offsets {
            (fitted.elements[1], fitted.offset) = offsets.store(least, 0);
        }
        Ok(fitted)
    }

    /// Each value of a block in units of its scale, within the range of the codes.
    #[inline(always)]
    pub fn measure_in(
        &self,
        Fitted { scale, offset, .. }: Fitted,
        values: &[f32],
        ratios: &mut [f32],
    ) {
        let (low, high) = (self.recipe.range.0 as f32, self.recipe.range.1 as f32);
        for (ratio, value) in ratios.iter_mut().zip(values) {
            let exact = if scale == 0.0 { 0.0 } else { (value - offset) / scale };
            let above_low = if exact < low { low } else { exact };
            *ratio = if above_low > high { high } else { above_low };
        }
    }

    /// The nearest code for each of those, in the low bits of a byte.
    #[inline(always)]
    pub fn encode(&self, ratios: &[f32], codes: &mut [u8]) {
        /// The last bits of a sum with this are the nearest integer, with ties to even.
        const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
        let Recipe { dtype, table, .. } = *self.recipe;
        if !table.is_empty() {
            // The table rises, so a code is the number of midpoints below the ratio.
            codes.fill(0);
            for middle in table.windows(2).map(|pair| (pair[0] + pair[1]) / 2.0) {
                codes.iter_mut().zip(ratios).for_each(|(code, &x)| *code += u8::from(middle < x));
            }
            return;
        }
        let pairs = codes.iter_mut().zip(ratios);
        match Minifloat::of(dtype) {
            Some(format) => pairs.for_each(|(code, &ratio)| *code = format.nearest(ratio) as u8),
            None => pairs.for_each(|(code, ratio)| *code = (ratio + ROUNDER).to_bits() as u8),
        }
    }

    /// The code that means 0, before any offset.
    pub fn code_of_zero(&self) -> u8 {
        let mut code = [0];
        self.encode(&[0.0], &mut code);
        code[0]
    }
}

impl Narrowing {
    /// For numbers up to `top`, which are multiplied by codes up to `reach`.
    fn new(dtype: DType, rounding: Rounding, top: f64, reach: f32) -> Self {
        let largest = match dtype {
            DType::F32 => f32::MAX.to_bits(),
            _ => Minifloat::of(dtype).map_or(254, |format| format.largest),
        };
        let greatest = Number::decode(dtype, largest.into()).real();
        let is_too_narrow = match dtype {
            // Its normal numbers span only 2^15, which the scales of one layer can exceed.
            DType::F8E4M3 => true,
            DType::F16 => top > greatest || top > 0.0 && top < half::f16::MIN_POSITIVE.to_f64(),
            _ => false,
        };
        // The top number becomes the type's greatest, which leaves all its range for the others.
        let outer = if top > 0.0 { ((top / greatest) as f32).max(f32::MIN_POSITIVE) } else { 1.0 };
        let mut narrowing =
            Self { dtype, rounding, outer: is_too_narrow.then_some(outer), largest };
        // Elements rise with their bits, so those that overflow can be found by halving.
        let (mut finite, mut infinite) = (0, largest + 1);
        while infinite - finite > 1 {
            let middle = finite.midpoint(infinite);
            *(if (narrowing.value(middle) * reach).is_finite() {
                &mut finite
            } else {
                &mut infinite
            }) = middle;
        }
        narrowing.largest = finite;
        narrowing
    }

    /// What a number is multiplied by before it is rounded.
    pub fn inverse(&self) -> f32 {
        self.outer.map_or(1.0, f32::recip)
    }

    #[inline(always)]
    fn value(&self, element: u32) -> f32 {
        // The commonest types are compiled in.
        let number = match self.dtype {
            DType::F16 => half::f16::from_bits(element as u16).to_f32_const(),
            DType::F32 => f32::from_bits(element),
            other => other.single(element.into()),
        };
        number * self.outer.unwrap_or(1.0)
    }

    /// The element for `number`, whose magnitude's bits are `smallest` or more, and its value.
    #[inline(always)]
    fn store(&self, number: f32, smallest: u32) -> (u32, f32) {
        /// The bits of 2^-127, the least power of two of `float8_e8m0`.
        const LEAST_POWER: u32 = 1 << 22;
        let magnitude = (number.abs() * self.inverse()).min(f32::MAX);
        let bits = match (Minifloat::of(self.dtype), self.rounding) {
            (Some(format), Rounding::Up) => format.encode(magnitude.into(), f64::ceil),
            (Some(format), _) if self.dtype != DType::BF16 => {
                Some(format.nearest(magnitude.min(1e9)))
            }
            (Some(format), _) => format.encode(magnitude.into(), nearest),
            _ if self.dtype == DType::F32 => Some(magnitude.to_bits()),
            (None, Rounding::Down) => Some(magnitude.to_bits() >> 23),
            _ if magnitude.to_bits() <= LEAST_POWER => Some(0),
            _ => Some(magnitude.to_bits().div_ceil(1 << 23)),
        };
        let bits = bits.unwrap_or(self.largest).clamp(smallest, self.largest);
        let element = bits | (number.to_bits() & SIGN) >> (32 - self.dtype.bits());
        (element, self.value(element))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Codes;

    #[test]
    fn the_peak_of_a_q4_0_block_gets_the_least_code() {
        let (values, mut codes) = ([1.0, -4.0, 2.2], [0; 3]);
        let rule = Rule::new(&Scheme::new(Codes::Q4_0), || Ok([2.2, -4.0])).unwrap();
        let fitted = rule.fit(rule.recipe.fit.measure(&values)).unwrap();
        let mut ratios = [0.0; 3];
        rule.measure_in(fitted, &values, &mut ratios);
        rule.encode(&ratios, &mut codes);
        assert_eq!((fitted.scale, codes.map(|code| code as i8)), (0.5, [2, -8, 4]));
    }
}
