//! A code and operands whose value is 0, for what a sparse tensor does not store.
//!
//! They are needed when codes are made dense, or get new stored blocks. With one zero point of 8
//! for the whole tensor and scales by groups, the answer is the code 8 and the scale 1.

use crate::{
    DType, Error, Formula, Number, Result, Role,
    storage::{Storage, StoredOperand},
};

/// The bits of a code and of its operands that give +0.
pub(crate) struct Blank {
    pub code: u128,
    pub operands: Formula<u128>,
}

/// Searches for a blank that keeps the operands that are one element for the whole tensor, since
/// each that changes needs a grid from then on.
pub(crate) fn blank(codes: &Storage, formula: &Formula<StoredOperand>) -> Result<Blank> {
    let choices = formula.try_map(|role, operand| {
        let declared = operand.storage.declared;
        let nearest = |wanted: f32| {
            let distance = |&bits: &u128| {
                (formula.look_up(role, declared.lane().single(bits)) - wanted).abs().to_bits()
            };
            let exact = || Number::Real(wanted.into()).encode(declared);
            patterns(declared).min_by_key(distance).or_else(exact).unwrap_or(0)
        };
        let is_factor = matches!(role, Role::Scales | Role::ScaleScales | Role::OffsetScales);
        let own = operand.is_single().then(|| operand.storage.first_value()).transpose()?;
        let usual = if is_factor { [1.0, 0.0] } else { [0.0, 1.0] }.map(nearest);
        Ok::<_, Error>((declared.lane(), own.into_iter().chain(usual).collect::<Vec<_>>()))
    })?;
    // The combinations are counted with one digit for each operand. The single ones, which have a
    // third choice, get the slowest digits.
    let mut digits: Vec<_> = choices.operands().map(|(role, (_, all))| (all.len(), role)).collect();
    digits.sort();
    let all_codes: Vec<(u128, f32)> = patterns(codes.declared)
        .map(|bits| (bits, formula.look_up(Role::Codes, codes.dtype.single(bits))))
        .collect();
    for combination in 0..digits.iter().map(|(len, _)| len).product() {
        let chosen = choices.map(|role, (dtype, all)| {
            let faster = digits.iter().take_while(|(_, other)| *other != role);
            (*dtype, all[faster.fold(combination, |rest: usize, (len, _)| rest / len) % all.len()])
        });
        let number = |&(dtype, bits): &(DType, u128)| dtype.single(bits);
        let operations = chosen.operations(Role::Codes).map(|(operation, role, operand)| {
            (operation, chosen.decode(role, number(operand), &number))
        });
        let operations: Vec<_> = operations.collect();
        let value = |code| operations.iter().fold(code, |x, (operation, y)| operation.apply(x, *y));
        if let Some(&(code, _)) = all_codes.iter().find(|(_, code)| value(*code).to_bits() == 0) {
            return Ok(Blank { code, operands: chosen.map(|_, &(_, bits)| bits) });
        }
    }
    Err(Error::request(
        "no code of this formula means 0, so what is not stored cannot be given one; \
         convert the values to float32 first",
    ))
}

/// Every element of a type of at most 8 bits, as the bits of its lane. Wider types give none.
fn patterns(dtype: DType) -> impl Iterator<Item = u128> {
    let in_lane = move |bits| match dtype.lane() {
        lane if lane == dtype => Some(bits),
        lane => Number::decode(dtype, bits).encode(lane),
    };
    (0..if dtype.bits() <= 8 { 1 << dtype.bits() } else { 0 }).filter_map(in_lane)
}
