//! The formula on the CPU, for a batch of codes at a time.
//!
//! Each step of the formula is one pass over the batch, while that is in the cache. An operand is
//! never spread to one number for each code: a run of codes that share a number reads it once.
//!
//! ```text
//! codes             1    2    3    4
//! - zeros, by 4     1                  gives  0  1   2   3
//! * scales, by 2    2         10       gives  0  2  20  30
//! ```

use num_integer::gcd;

use super::cast::singles;
use crate::{
    Buffer, Formula, Result, Role,
    format::formula::Operation,
    layout::{Layout, Region, count, extents, grid_shape},
    storage::{Batch, Storage, StoredOperand},
};

/// The `float32` values of a batch's `codes`.
pub(crate) fn dequantize(
    codes: &[u8],
    storage: &Storage,
    formula: &Formula<StoredOperand>,
    batch: &Batch,
) -> Result<Buffer> {
    let decoder = BatchDecoder { formula, batch, shape: &storage.shape[storage.tail..] };
    let look_up = |code| formula.look_up(Role::Codes, code);
    let numbers = singles(codes, batch.elements(), storage.dtype, look_up);
    let mut values = Numbers { numbers, group: vec![1; decoder.shape.len()] };
    decoder.apply_operands(Role::Codes, &mut values)?;
    Ok(values.numbers.into())
}

/// One number for each group of a batch's codes, in the order of the stored blocks.
struct Numbers {
    numbers: Vec<f32>,
    /// The extents of a group inside a stored block.
    group: Vec<u64>,
}

struct BatchDecoder<'a> {
    formula: &'a Formula<StoredOperand>,
    batch: &'a Batch,
    /// The shape of a stored block.
    shape: &'a [u64],
}

impl BatchDecoder<'_> {
    fn apply_operands(&self, role: Role, target: &mut Numbers) -> Result<()> {
        for (operation, role, operand) in self.formula.operations(role) {
            let source = self.decode(role, operand)?;
            // With the operation known at compile time, each loop becomes vector instructions.
            macro_rules! combine_by {
                ($($known:ident)*) => {
                    match operation {$(Operation::$known => {
                        self.combine(target, &source, |a, b| Operation::$known.apply(a, b))
                    })*}
                };
            }
            combine_by!(Subtract Multiply Add);
        }
        Ok(())
    }

    /// What an operand's elements mean, after its own table and operands.
    fn decode(&self, role: Role, operand: &StoredOperand) -> Result<Numbers> {
        let inner = operand.storage.tail..;
        let (elements, len) = operand.read(self.batch)?;
        let look_up = |element| self.formula.look_up(role, element);
        let numbers = singles(&elements, len, operand.storage.dtype, look_up);
        let mut decoded = Numbers { numbers, group: operand.group[inner.clone()].to_vec() };
        // The result changes wherever one of its parts does. A scale by 16 with a scale by 256
        // changes every 16 codes, but with a scale by 24 it can change every 8.
        let mut group = decoded.group.clone();
        for (_, _, nested) in self.formula.operations(role) {
            group = common_group(&group, &nested.group[inner.clone()], self.shape);
        }
        if group != decoded.group {
            let each = count(extents(&self.groups(&group)));
            let mut finer =
                Numbers { numbers: vec![0.0; each as usize * self.batch.blocks()], group };
            self.combine(&mut finer, &decoded, |_, number| number);
            decoded = finer;
        }
        self.apply_operands(role, &mut decoded).map(|()| decoded)
    }

    /// The groups of a stored block that the batch reaches.
    fn groups(&self, group: &[u64]) -> Region {
        Layout::blocks(self.shape, group).window(&self.batch.tail).bounds()
    }

    /// Updates each number of `target` with that of the group of `source` in which it lies.
    #[inline(always)]
    fn combine(&self, target: &mut Numbers, source: &Numbers, update: impl Fn(f32, f32) -> f32) {
        let blocks = self.batch.blocks();
        let (targets, sources) = (target.numbers.len() / blocks, source.numbers.len() / blocks);
        let update_all = |numbers: &mut [f32], operand: f32| {
            numbers.iter_mut().for_each(|number| *number = update(*number, operand));
        };
        if sources == 1 {
            let pairs = target.numbers.chunks_mut(targets).zip(&source.numbers);
            return pairs.for_each(|(numbers, &operand)| update_all(numbers, operand));
        }
        let places = Layout::blocks(
            &grid_shape(self.shape, &target.group),
            &grid_shape(&source.group, &target.group),
        );
        let places = places.window(&self.groups(&target.group)).positions_in_bounds();
        let program = places.flattened(1).program();
        let stride = program.step.map_or(0, |(_, stride)| stride as usize);
        let mut registers = Vec::new();
        let pairs = target.numbers.chunks_mut(targets).zip(source.numbers.chunks(sources));
        for (numbers, operands) in pairs {
            let mut done = 0;
            while done < targets {
                let (place, run) = program.run(&[0, done as u64], &mut registers);
                let end = done + run.min((targets - done) as u64) as usize;
                let (run, operands) = (&mut numbers[done..end], &operands[place as usize..]);
                match stride {
                    0 => update_all(run, operands[0]),
                    _ => (run.iter_mut().zip(operands.iter().step_by(stride)))
                        .for_each(|(number, &operand)| *number = update(*number, operand)),
                }
                done = end;
            }
        }
    }
}

/// The largest group of `shape` that lies within one group of `a` and one of `b`.
pub(crate) fn common_group(a: &[u64], b: &[u64], shape: &[u64]) -> Vec<u64> {
    let common = |((&a, &b), &extent): ((&u64, &u64), &u64)| match a.max(b) >= extent {
        true => a.min(b),
        false => gcd(a, b),
    };
    a.iter().zip(b).zip(shape).map(common).collect()
}

#[cfg(test)]
mod tests {
    use crate::{DType, Dense, Formula, Grid, Role, Tensor};

    #[test]
    fn operands_have_groups_of_their_own() {
        let zeros = Grid::new(&[4], &[4], DType::U8, vec![1_u8].into());
        let scales = Grid::new(&[4], &[2], DType::F32, vec![2_f32, 10.0].into());
        let codes = Dense::new([4], DType::U8, vec![1_u8, 2, 3, 4]);
        let formula = Formula::scaled(scales).with(Role::Zeros, zeros);
        let values = Tensor::from_dense(codes.with_formula(formula)).unwrap().to_ndarray::<f32>();
        assert_eq!(values.unwrap().as_slice().unwrap(), [0.0, 2.0, 20.0, 30.0]);
    }
}
