//! Layouts applied to many coordinates at once, in either direction.

use std::{mem::take, ops::Range};

use strength_reduce::StrengthReducedU64 as Divisor;

use super::{Axis, Cut, Layout, Stage, count};

/// Coordinates, as one column for each dimension.
pub(crate) type Columns = Vec<Vec<u64>>;

/// The elements of a view that some stored coordinates give.
#[derive(Clone)]
pub(crate) struct Preimages {
    pub columns: Columns,
    /// Which of the stored coordinates each one came from.
    pub sources: Vec<usize>,
}

impl Preimages {
    pub fn retain(&mut self, keep: &[bool]) {
        if keep.iter().fold(false, |any, &keep| any | !keep) {
            self.columns.iter_mut().for_each(|column| retain(column, keep));
            retain(&mut self.sources, keep);
        }
    }

    /// Each element's coordinates times `strides`, summed.
    pub fn positions(&self, strides: &[u64]) -> Vec<u64> {
        let mut positions = vec![0; self.sources.len()];
        for (column, &stride) in self.columns.iter().zip(strides) {
            add_multiple(&mut positions, column.iter().copied(), stride);
        }
        positions
    }

    /// The coordinates of `elements` in a list of blocks that each span `tail`, in row-major order.
    pub fn of_blocks(blocks: &[Vec<u64>], tail: &[Range<u64>], elements: Vec<usize>) -> Self {
        // The common case: a run of blocks of one element.
        if let ([], Some(&first)) = (tail, elements.first())
            && elements.iter().zip(first..).fold(0, |differ, (element, k)| differ | (element ^ k))
                == 0
        {
            let run = |column: &Vec<u64>| column[first..][..elements.len()].to_vec();
            return Self { columns: blocks.iter().map(run).collect(), sources: elements };
        }
        let mut rest: Vec<u64> = elements.iter().map(|&element| element as u64).collect();
        let mut columns = Vec::new();
        for range in tail.iter().rev() {
            let digits = take_digit(&mut rest, range.end - range.start);
            columns.push(digits.map(|digit| range.start + digit).collect());
        }
        for column in blocks.iter().rev() {
            columns.push(rest.iter().map(|&block| column[block as usize]).collect());
        }
        columns.reverse();
        Self { columns, sources: elements }
    }
}

fn retain<T: Copy>(column: &mut Vec<T>, keep: &[bool]) {
    let mut kept = 0;
    for (index, &keep) in keep.iter().enumerate() {
        column[kept] = column[index];
        kept += usize::from(keep);
    }
    column.truncate(kept);
}

fn add_multiple(sums: &mut [u64], terms: impl Iterator<Item = u64>, factor: u64) {
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum = sum.wrapping_add(term.wrapping_mul(factor));
    }
}

/// Divides each value in place and yields the remainders.
fn take_digit(values: &mut [u64], radix: u64) -> impl Iterator<Item = u64> {
    let radix = Divisor::new(radix);
    values.iter_mut().map(move |value| {
        let remainder;
        (*value, remainder) = Divisor::div_rem(*value, radix);
        remainder
    })
}

impl Layout {
    /// The stored coordinates of `len` elements.
    pub fn images(&self, mut columns: Columns, len: usize) -> Columns {
        for stage in self.stages.iter().rev() {
            let mut below: Vec<Option<Vec<u64>>> = vec![None; stage.base.len()];
            let mut add = |dim: usize, mut digits: Vec<u64>, stride: i64| match &mut below[dim] {
                Some(sums) => add_multiple(sums, digits.into_iter(), stride as u64),
                empty => {
                    transform(&mut digits, stride as u64, stage.base[dim] as u64);
                    *empty = Some(digits);
                }
            };
            for (axis, mut column) in stage.axes.iter().zip(columns) {
                transform(&mut column, 1, axis.offset);
                for (place, digit) in axis.digits.iter().enumerate().rev() {
                    let digits = match place {
                        0 => take(&mut column),
                        _ => take_digit(&mut column, digit.extent).collect(),
                    };
                    if digit.stride != 0 {
                        add(digit.dim, digits, digit.stride);
                    }
                }
            }
            let constant =
                |(column, &base): (Option<_>, _)| column.unwrap_or_else(|| vec![base as u64; len]);
            columns = below.into_iter().zip(&stage.base).map(constant).collect();
        }
        columns
    }

    /// Calls `visit` with the elements that `stored` gives, in batches if a broadcast repeats
    /// them, for as long as it returns true. Returns whether it always did.
    pub fn preimages(&self, stored: Preimages, visit: &mut dyn FnMut(Preimages) -> bool) -> bool {
        self.is_empty() || climb(&self.stages, stored, visit)
    }

    /// How often `preimages` tries each stored coordinate. A cut can make that far more than it finds.
    pub fn repeats(&self) -> u128 {
        let digits = self.stages.iter().flat_map(Stage::digits);
        count(digits.filter(|digit| digit.stride == 0).map(|digit| digit.extent))
    }

    /// Where to cut the view so that the parts have fewer `repeats` in vain: between two values of
    /// the outer digit of the axis that hides most.
    pub fn seam(&self) -> Cut {
        let hidden = |axis: &Axis| axis.uncut() / u128::from(axis.extent);
        let cut = self.top().axes.iter().enumerate().filter(|(_, axis)| !axis.is_uncut());
        let Some((index, axis)) = cut.max_by_key(|(_, axis)| hidden(axis)) else {
            return Cut::middle(&self.shape());
        };
        let (_, weight) = axis.weighted().last().expect("a cut axis has digits");
        let before = match axis.offset {
            0 => axis.extent - axis.extent % weight,
            offset => weight - offset,
        };
        Cut { axis: index, before }
    }
}

fn transform(column: &mut [u64], factor: u64, addend: u64) {
    if (factor, addend) != (1, 0) {
        column.iter_mut().for_each(|x| *x = x.wrapping_mul(factor).wrapping_add(addend));
    }
}

fn climb(stages: &[Stage], stored: Preimages, visit: &mut dyn FnMut(Preimages) -> bool) -> bool {
    let Some((stage, above)) = stages.split_first() else {
        return visit(stored);
    };
    let broadcasts: Vec<_> =
        stage.placed_digits().filter(|(_, digit, _)| digit.stride == 0).collect();
    let mut found = stage.uncut_preimages(stored);
    let len = found.sources.len();
    let repeats = count(broadcasts.iter().map(|(_, digit, _)| digit.extent));
    let (repeats, together) =
        (u64::try_from(repeats).unwrap_or(u64::MAX), (1 << 13) / len.max(1) + 1);
    (0..repeats).step_by(together).take_while(|_| len > 0).all(|first| {
        let times = (repeats - first).min(together as u64) as usize;
        let mut batch = match repeats {
            1 => Preimages { columns: take(&mut found.columns), sources: take(&mut found.sources) },
            _ => {
                let columns = found.columns.iter().map(|column| column.repeat(times)).collect();
                Preimages { columns, sources: found.sources.repeat(times) }
            }
        };
        let mut rest: Vec<u64> = (first..).take(times).collect();
        for &(axis, digit, weight) in &broadcasts {
            for (copy, value) in
                batch.columns[axis].chunks_mut(len).zip(take_digit(&mut rest, digit.extent))
            {
                transform(copy, 1, value * weight);
            }
        }
        for (index, axis) in stage.axes.iter().enumerate().filter(|(_, axis)| !axis.is_uncut()) {
            transform(&mut batch.columns[index], 1, axis.offset.wrapping_neg());
            batch
                .retain(&batch.columns[index].iter().map(|&x| x < axis.extent).collect::<Vec<_>>());
        }
        batch.sources.is_empty() || climb(above, batch, visit)
    })
}

impl Stage {
    /// For each of `stored` that gives any element, the one that is last along the axes in `last`
    /// and first along the others. Dimensions that `stored` lacks take all their values. The stage
    /// has no flip. Unlike a visit to each element, this is quick for a vast block or broadcast.
    pub fn corner_preimages(&self, stored: Preimages, last: &[bool]) -> Preimages {
        let given = stored.columns.len();
        let mut found = self.uncut_preimages(stored);
        let mut keep = vec![true; found.sources.len()];
        for ((axis, column), &last) in self.axes.iter().zip(&mut found.columns).zip(last) {
            let free = axis.weighted().filter(|(digit, _)| digit.stride == 0 || digit.dim >= given);
            let free: Vec<_> = free.map(|(digit, weight)| (digit.extent - 1, weight)).collect();
            let reach: u64 = free.iter().map(|(most, weight)| most * weight).sum();
            // As far as the free digits can move a coordinate within `room`.
            let travel = |room: u64| {
                free.iter().rfold(0, |gone, &(most, weight)| {
                    gone + most.min((room - gone) / weight) * weight
                })
            };
            let end = axis.offset + axis.extent;
            for (x, keep) in column.iter_mut().zip(&mut keep) {
                let corner = match last {
                    true => *x + travel((end - 1).saturating_sub(*x)),
                    false => *x + reach - travel((*x + reach).saturating_sub(axis.offset)),
                };
                *x = corner.wrapping_sub(axis.offset);
                *keep &= *x < axis.extent;
            }
        }
        found.retain(&keep);
        found
    }

    /// Solves for the digits that step along the dimensions in `stored`, and spells each axis from
    /// them: before its offset and its cut, and with all other digits at 0.
    pub fn uncut_preimages(&self, stored: Preimages) -> Preimages {
        let Preimages { columns, sources } = stored;
        let mut keep = vec![true; sources.len()];
        let mut axes: Vec<Option<Vec<u64>>> = vec![None; self.axes.len()];
        for (dim, (mut rest, bounds)) in columns.into_iter().zip(self.bounds()).enumerate() {
            let mut digits: Vec<_> = self
                .placed_digits()
                .filter(|(_, digit, _)| digit.stride != 0 && digit.dim == dim)
                .collect();
            digits.sort_by_key(|(_, digit, _)| std::cmp::Reverse(digit.stride.unsigned_abs()));
            transform(&mut rest, 1, bounds.start.wrapping_neg());
            for (axis, digit, weight) in digits {
                let mut values = take(&mut rest);
                if digit.stride.abs() > 1 {
                    rest = take_digit(&mut values, digit.stride.unsigned_abs()).collect();
                }
                // Unlike comparisons of 64 bits, this test of signs is vectorised.
                let signs =
                    |all, &value: &u64| all | value | (digit.extent - 1).wrapping_sub(value);
                if values.iter().fold(0, signs) >> 63 != 0 {
                    let pairs = keep.iter_mut().zip(&values);
                    pairs.for_each(|(keep, &value)| *keep &= value < digit.extent);
                }
                match digit.stride < 0 {
                    true => {
                        transform(&mut values, weight.wrapping_neg(), (digit.extent - 1) * weight)
                    }
                    false => transform(&mut values, weight, 0),
                }
                match &mut axes[axis] {
                    Some(sums) => add_multiple(sums, values.into_iter(), 1),
                    empty => *empty = Some(values),
                }
            }
            keep.iter_mut().zip(rest).for_each(|(keep, left)| *keep &= left == 0);
        }
        let columns =
            axes.into_iter().map(|axis| axis.unwrap_or_else(|| vec![0; sources.len()])).collect();
        let mut found = Preimages { columns, sources };
        found.retain(&keep);
        found
    }
}
