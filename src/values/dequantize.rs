//! The formula on the CPU, for a batch of codes at a time.
//!
//! Each step of the formula is one pass over a strip of it, in the nearest cache. An operand is
//! never spread to one number for each code: a run of codes that share a number reads it once.
//!
//! ```text
//! codes             1    2    3    4
//! - zeros, by 4     1                  gives  0  1   2   3
//! * scales, by 2    2         10       gives  0  2  20  30
//! ```

use num_integer::{gcd, lcm};

use super::singles::Singles;
use crate::{
    Formula, Result, Role,
    format::formula::Operation,
    layout::{IndexList, Layout, Program, Region, count, extents, grid_shape},
    storage::{Batch, Storage, StoredOperand},
    system::simd::{prefetch, vectorized},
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
    let singles = Singles::new(storage.dtype, formula.table(Role::Codes));
    let operands = decoder.operands(Role::Codes, &vec![1; decoder.shape.len()], out.len())?;
    // A strip starts at a byte of the codes, and at the start of each operand's run.
    let whole = |unit: usize, operand: &Applied| match operand.places {
        Places::Even { run } if unit.max(run) <= 4 * STRIP => lcm(unit, run),
        _ => out.len(),
    };
    let strip = STRIP.next_multiple_of(operands.iter().fold(8, whole).max(1));
    vectorized(
        #[inline(always)]
        || {
            for (number, values) in out.chunks_mut(strip).enumerate() {
                singles.fill(&codes[number * strip * storage.dtype.bits() / 8..], values);
                // The next strip's memory arrives while this one is worked on.
                prefetch(values.as_ptr_range().end.cast(), 0..STRIP * size_of::<f32>());
                for operand in &operands {
                    operand.apply(values, number * strip);
                }
            }
        },
    );
    Ok(())
}

/// About so many values go through the whole formula before the next ones are begun.
const STRIP: usize = 2048;

/// Which of an operand's numbers goes with each number that it is applied to.
enum Places {
    /// Most often, equal runs of neighbours share one, and those follow each other.
    Even { run: usize },
    /// Otherwise a program finds each run of the `targets` in a stored block among its `sources`.
    Found { program: Program, targets: usize, sources: usize },
}

/// One step of the formula.
struct Applied {
    operation: Operation,
    numbers: Vec<f32>,
    places: Places,
}

impl Applied {
    /// Applies the step to the numbers from the `first` on, which is 0 unless the places are even.
    #[inline(always)]
    fn apply(&self, target: &mut [f32], first: usize) {
        // With the operation known at compile time, each loop becomes vector instructions.
        macro_rules! by_each {
            ($($known:ident)*) => {
                match self.operation {$(Operation::$known => {
                    self.places.update(target, first, &self.numbers, |a, b| Operation::$known.apply(a, b))
                })*}
            };
        }
        by_each!(Subtract Multiply Add)
    }
}

impl Places {
    /// Updates each number of `target` with its own among the `operands`.
    #[inline(always)]
    fn update(
        &self,
        target: &mut [f32],
        first: usize,
        operands: &[f32],
        update: impl Fn(f32, f32) -> f32 + Copy,
    ) {
        let (program, targets, sources) = match *self {
            Self::Even { run } => {
                return update_runs(target, run, &operands[first / run..], update);
            }
            Self::Found { ref program, targets, sources } => (program, targets, sources),
        };
        let stride = program.step.map_or(0, |(_, stride)| stride as usize);
        let mut registers = Vec::new();
        for (numbers, operands) in target.chunks_mut(targets).zip(operands.chunks(sources)) {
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
    /// The steps for `len` numbers in this `role`, which are one for each `group`.
    fn operands(&self, role: Role, group: &[u64], len: usize) -> Result<Vec<Applied>> {
        let step = |(operation, role, operand)| {
            let source = self.decode(role, operand)?;
            Ok(Applied {
                operation,
                places: self.places(group, len, &source),
                numbers: source.numbers,
            })
        };
        self.formula.operations(role).map(step).collect()
    }

    /// What an operand's elements mean, after its own table and operands.
    fn decode(&self, role: Role, operand: &StoredOperand) -> Result<Numbers> {
        let inner = operand.storage.tail..;
        let (elements, len) = operand.read(self.batch)?;
        let mut numbers = vec![0.0; len];
        let singles = Singles::new(operand.storage.dtype, self.formula.table(role));
        vectorized(
            #[inline(always)]
            || singles.fill(&elements, &mut numbers),
        );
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
            let places = self.places(&finer.group, finer.numbers.len(), &decoded);
            places.update(&mut finer.numbers, 0, &decoded.numbers, |_, number| number);
            decoded = finer;
        }
        for step in self.operands(role, &decoded.group, decoded.numbers.len())? {
            vectorized(
                #[inline(always)]
                || step.apply(&mut decoded.numbers, 0),
            );
        }
        Ok(decoded)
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

    /// Where each of `len` numbers, one for each `group`, finds the group of `source` that it lies in.
    fn places(&self, group: &[u64], len: usize, source: &Numbers) -> Places {
        let blocks = self.batch.blocks();
        let (targets, sources) = (len / blocks, source.numbers.len() / blocks);
        let even = Places::Even { run: targets / sources };
        if sources == 1 {
            return even;
        }
        let places =
            Layout::blocks(&grid_shape(self.shape, group), &grid_shape(&source.group, group));
        let places = places.window(&self.groups(group)).positions_in_bounds().coalesced(false);
        if places
            == Layout::blocks(&[targets as u64], &[(targets / sources) as u64]).coalesced(false)
        {
            return even;
        }
        Places::Found { program: places.flattened(1).program(), targets, sources }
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
