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
    Formula, Result, Role,
    format::formula::Operation,
    layout::{IndexList, Layout, Region, count, extents, grid_shape},
    storage::{Batch, Storage, StoredOperand},
    system::simd::vectorized,
};

/// Fills `out` with the values of a batch's `codes`.
pub(crate) fn dequantize(
    codes: &[u8],
    storage: &Storage,
    formula: &Formula<StoredOperand>,
    batch: &Batch,
    out: &mut [f32],
) -> Result<()> {
    let decoder = BatchDecoder { formula, batch, shape: &storage.shape[storage.tail..] };
    singles(codes, storage.dtype, formula.table(Role::Codes), out);
    decoder.apply_operands(Role::Codes, out, &vec![1; decoder.shape.len()])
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
    /// Applies the operands of `role` to its `numbers`, which are one for each `group`.
    fn apply_operands(&self, role: Role, numbers: &mut [f32], group: &[u64]) -> Result<()> {
        for (operation, role, operand) in self.formula.operations(role) {
            let source = self.decode(role, operand)?;
            // With the operation known at compile time, each loop becomes vector instructions.
            macro_rules! combine_by {
                ($($known:ident)*) => {
                    match operation {$(Operation::$known => {
                        vectorized(#[inline(always)] || {
                            self.combine(numbers, group, &source, |a, b| Operation::$known.apply(a, b))
                        })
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
        let mut numbers = vec![0.0; len];
        singles(&elements, operand.storage.dtype, self.formula.table(role), &mut numbers);
        if let Some((dim, list)) = &operand.listed {
            numbers = self.spread(&numbers, &operand.group, *dim, list);
        }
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
            self.combine(&mut finer.numbers, &finer.group, &decoded, |_, number| number);
            decoded = finer;
        }
        self.apply_operands(role, &mut decoded.numbers, &decoded.group).map(|()| decoded)
    }

    /// The `numbers` of the groups that the batch reaches, repeated for each coordinate along `dim`.
    fn spread(&self, numbers: &[f32], group: &[u64], dim: usize, list: &IndexList) -> Vec<f32> {
        let (range, grid) = (&self.batch.tail[dim], extents(&self.groups(group)));
        let listed = &list.indices()[range.start as usize..range.end as usize];
        let least = listed.iter().min().copied().unwrap_or(0);
        let [outer, inner] = [&grid[..dim], &grid[dim + 1..]].map(|part| count(part) as usize);
        let mut spread = Vec::with_capacity(outer * listed.len() * inner);
        for all in numbers.chunks(numbers.len() / outer) {
            for &group in listed {
                spread.extend_from_slice(&all[(group - least) as usize * inner..][..inner]);
            }
        }
        spread
    }

    /// The groups of a stored block that the batch reaches.
    fn groups(&self, group: &[u64]) -> Region {
        Layout::blocks(self.shape, group).window(&self.batch.tail).bounds()
    }

    /// Updates each number of `target`, which has one for each `group`, with that of the group of
    /// `source` in which it lies.
    #[inline(always)]
    fn combine(
        &self,
        target: &mut [f32],
        group: &[u64],
        source: &Numbers,
        update: impl Fn(f32, f32) -> f32 + Copy,
    ) {
        let blocks = self.batch.blocks();
        let (targets, sources) = (target.len() / blocks, source.numbers.len() / blocks);
        if sources == 1 {
            return update_runs(target, targets, &source.numbers, update);
        }
        let places =
            Layout::blocks(&grid_shape(self.shape, group), &grid_shape(&source.group, group));
        let places = places.window(&self.groups(group)).positions_in_bounds();
        // Most often, equal runs of neighbours share a number, and those numbers follow each other.
        let even = Layout::blocks(&[targets as u64], &[(targets / sources) as u64]);
        if places.clone().coalesced(false) == even.coalesced(false) {
            return update_runs(target, targets / sources, &source.numbers, update);
        }
        let program = places.flattened(1).program();
        let stride = program.step.map_or(0, |(_, stride)| stride as usize);
        let mut registers = Vec::new();
        let pairs = target.chunks_mut(targets).zip(source.numbers.chunks(sources));
        for (numbers, operands) in pairs {
            let mut done = 0;
            while done < targets {
                let (place, run) = program.run(&[0, done as u64], &mut registers);
                let end = done + run.min((targets - done) as u64) as usize;
                let (run, operands) = (&mut numbers[done..end], &operands[place as usize..]);
                match stride {
                    0 => update_runs(run, run.len(), operands, update),
                    1 => update_runs(run, 1, operands, update),
                    _ => (run.iter_mut().zip(operands.iter().step_by(stride)))
                        .for_each(|(number, &operand)| *number = update(*number, operand)),
                }
                done = end;
            }
        }
    }
}

/// Updates each `run` of `numbers` with the next one of the `operands`.
#[inline(always)]
fn update_runs(
    numbers: &mut [f32],
    run: usize,
    operands: &[f32],
    update: impl Fn(f32, f32) -> f32,
) {
    // A short run of a known length is a few vector instructions, with no loop around them.
    macro_rules! in_runs_of {
        ($($known:literal)*) => {
            match run {
                $($known => in_runs_of!(@ numbers.as_chunks_mut::<$known>().0.iter_mut()),)*
                _ => in_runs_of!(@ numbers.chunks_mut(run)),
            }
        };
        (@ $runs:expr) => {
            for (run, &operand) in $runs.zip(operands) {
                run.iter_mut().for_each(|number| *number = update(*number, operand));
            }
        };
    }
    in_runs_of!(1 8 16 32)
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
