//! The specification's rules for quantizing, by trying every scale and every code.

use binsparse::{Codes, DType, Dense, Role};
use fastrand::Rng;
use ndarray::ArrayD;

use crate::{
    oracle::{self, block_of, value},
    random::pick,
};

/// An element of the input, with the operands that its block must get.
#[derive(Clone, Copy, Debug)]
pub struct Fitted {
    input: f32,
    /// The stored number and its outer scale.
    scale: (f32, Option<f32>),
    offset: Option<(f32, Option<f32>)>,
    is_flat: bool,
}

const PRESETS: [Codes; 6] =
    [Codes::Q4_0, Codes::Q4_1, Codes::Q8_0, Codes::Mxfp4, Codes::Nvfp4, Codes::Nf4];

/// A scheme, and a type that its scales can have.
pub fn choose(rng: &mut Rng) -> (Codes, DType) {
    match if rng.bool() { pick(rng, &PRESETS) } else { pick(rng, Codes::ALL) } {
        Codes::Mxfp4 => (Codes::Mxfp4, DType::F8E8M0),
        codes if PRESETS.contains(&codes) => {
            (codes, pick(rng, &[DType::F32, DType::F16, DType::BF16, DType::F8E4M3]))
        }
        codes => (codes, pick(rng, DType::SCALES)),
    }
}

/// Stores scales or offsets of at most `top` in a type, for codes of at most `reach`.
struct Narrow {
    /// Its values that are not negative, and that leave every code finite, in order.
    all: Vec<f32>,
    outer: Option<f32>,
    reach: f32,
}

impl Narrow {
    fn new(dtype: DType, top: f64, reach: f32) -> Self {
        let patterns = 0..if dtype == DType::F32 { 0 } else { 1 << dtype.bits() };
        let mut all =
            Vec::from_iter(patterns.map(|bits| value(dtype, bits)).take_while(|x| x.is_finite()));
        let misfits = top > 65504.0 || top > 0.0 && top < 2f64.powi(-14);
        let outer = (dtype == DType::F8E4M3 || dtype == DType::F16 && misfits).then(|| match top {
            0.0 => 1.0,
            _ => ((top / f64::from(all[all.len() - 1])) as f32).max(f32::MIN_POSITIVE),
        });
        all.retain(|x| (x * outer.unwrap_or(1.0) * reach).is_finite());
        Self { all, outer, reach }
    }

    /// `round` gets the two values around the number, and says whether to take the upper one.
    fn store(
        &self,
        number: f32,
        is_scale: bool,
        round: impl Fn(f64, f64, f64, bool) -> bool,
    ) -> (f32, Option<f32>) {
        let mut x = number.abs() * self.outer.map_or(1.0, |outer| 1.0 / outer);
        if self.all.is_empty() {
            x = if is_scale { x.max(f32::from_bits(1)) } else { x };
            while !(x * self.reach).is_finite() {
                x = (f32::MAX / self.reach).next_up().min(x.next_down());
            }
        } else {
            let above = self.all.partition_point(|&own| own < x).min(self.all.len() - 1);
            let (low, high) = (self.all[above.saturating_sub(1)], self.all[above]);
            x = if high <= x || round(low.into(), x.into(), high.into(), above % 2 == 0) {
                high
            } else {
                low
            };
            x = if is_scale && x == 0.0 { self.all[1] } else { x };
        }
        (x.copysign(number), self.outer)
    }
}

/// What each element's block must get.
pub fn fit(values: &ArrayD<f32>, codes: Codes, block: &[u64], dtype: DType) -> ArrayD<Fitted> {
    let grid =
        Vec::from_iter(values.shape().iter().zip(block).map(|(n, &b)| n.div_ceil(b as usize)));
    let widen = |[least, greatest]: [f32; 2], x: f32| {
        [std::cmp::min_by(least, x, f32::total_cmp), std::cmp::max_by(greatest, x, f32::total_cmp)]
    };
    let mut ends = ArrayD::from_elem(grid, [f32::MAX, f32::MIN]);
    for (index, &x) in values.indexed_iter() {
        ends[block_of(&index, block)] = widen(ends[block_of(&index, block)], x);
    }
    let (low, high) = codes.range();
    let divisor = match codes {
        Codes::Q4_0 => 8.0,
        Codes::Q4_1 => 15.0,
        Codes::Mxfp4 => 4.0,
        _ => (high - low) as f32 / 2.0,
    };
    let [least, greatest] = values.iter().copied().fold([f32::MAX, f32::MIN], widen).map(f64::from);
    let peak = least.abs().max(greatest.abs());
    let top = if codes == Codes::Q4_1 { greatest - least } else { peak } / f64::from(divisor);
    let (scales, offsets) =
        (Narrow::new(dtype, top, low.abs().max(high) as f32), Narrow::new(dtype, peak, 1.0));
    let nearest =
        |low: f64, x: f64, high: f64, even| high - x < x - low || high - x == x - low && even;

    let fitted = ends.mapv(|[least, greatest]| {
        let (mut measured, mut offset) = (least.abs().max(greatest.abs()), None);
        if codes == Codes::Q4_0 && (greatest.abs() > least.abs() || least > 0.0) {
            measured = -measured;
        }
        if codes == Codes::Q4_1 {
            let [least, greatest] =
                [least, greatest].map(|x| if x > f32::MAX * 0.875 { f32::MAX * 0.875 } else { x });
            (measured, offset) =
                ((greatest - least).min(f32::MAX), Some(offsets.store(least, false, nearest)));
        }
        let scale = match codes {
            _ if measured == 0.0 => (value(dtype, 0), scales.outer),
            Codes::Mxfp4 => scales.store(measured / divisor, true, |_, _, _, _| false),
            _ if PRESETS.contains(&codes) => scales.store(measured / divisor, true, nearest),
            _ => scales.store(measured / divisor, true, |_, _, _, _| true),
        };
        Fitted { input: 0.0, scale, offset, is_flat: measured == 0.0 }
    });
    ArrayD::from_shape_fn(values.shape(), |index| Fitted {
        input: values[&index],
        ..fitted[block_of(&index, block)]
    })
}

/// Checks every operand bit for bit, and a sample of the codes. A code may be the nearest one to a
/// ratio that is `slack` off.
pub fn assert_follows(dense: &Dense, expected: &ArrayD<Fitted>, codes: Codes, slack: f32) {
    let assert_operand = |role, wanted: &dyn Fn(&Fitted) -> Option<f32>| {
        let found = oracle::operand(dense, role);
        for (index, fitted) in expected.indexed_iter() {
            let found = found.as_ref().map(|found| found[&index]);
            assert!(
                found.map(f32::to_bits) == wanted(fitted).map(f32::to_bits),
                "{role:?} is {found:?} in {codes} for {fitted:?}"
            );
        }
    };
    assert_operand(Role::Scales, &|fitted| Some(fitted.scale.0));
    assert_operand(Role::ScaleScales, &|fitted| fitted.scale.1);
    assert_operand(Role::Offsets, &|fitted| Some(fitted.offset?.0));
    assert_operand(Role::OffsetScales, &|fitted| fitted.offset?.1);

    let (found, table) = (oracle::cells(dense), dense.formula.as_ref().unwrap().table(Role::Codes));
    assert!(found.shape() == expected.shape() && found.iter().all(|(_, value)| value.is_finite()));
    let (low, high) = (codes.range().0 as f32, codes.range().1 as f32);
    let meaning =
        |bits: u128| table.map_or(value(codes.dtype(), bits), |table| table[bits as usize]);
    let all = Vec::from_iter(
        (0..1 << codes.dtype().bits())
            .map(|bits| (meaning(bits), bits % 2))
            .filter(|(x, _)| (low..=high).contains(x)),
    );
    let nearest = |ratio: f32| {
        let distance = |&(x, odd): &(f32, u128)| {
            ((f64::from(x) - f64::from(ratio.clamp(low, high))).abs(), odd)
        };
        all.iter().min_by(|a, b| distance(a).partial_cmp(&distance(b)).unwrap()).unwrap().0
    };
    // The midpoints of a table are rounded.
    let slack = if table.is_some() { slack.max(2e-7) } else { slack };
    for (&(bits, _), fitted) in found.iter().zip(expected).step_by(1 + found.len() / 2000) {
        let number = |(stored, outer): (f32, Option<f32>)| stored * outer.unwrap_or(1.0);
        let (scale, offset) = (number(fitted.scale), fitted.offset.map_or(0.0, number));
        let ratio =
            if fitted.is_flat || scale == 0.0 { 0.0 } else { (fitted.input - offset) / scale };
        let near = [1.0, 1.0 - slack, 1.0 + slack].map(|error| nearest(ratio * error));
        assert!(
            near.contains(&meaning(bits)),
            "{fitted:?} is {} in {codes}, not {near:?}",
            meaning(bits)
        );
    }
}
