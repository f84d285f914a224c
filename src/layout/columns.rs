//! Layouts applied to many coordinates at once, in either direction.
//!
//! Coordinates are held as one column for each dimension, so that each step of the arithmetic is one
//! tight loop. From a view to the storage is simple: each element has one stored coordinate. Sparse
//! storage needs the way back, where a stored entry may show once, many times or not at all.
//!
//! Take rows `[2, 0, 2]` of a 3 x 4 matrix that stores the entries `(0, 1)`, `(1, 1)` and `(2, 3)`:
//!
//! ```text
//! entry 0, stored at (0, 1), shows at (1, 1)
//! entry 1, stored at (1, 1), does not show
//! entry 2, stored at (2, 3), shows at (0, 3) and (2, 3)
//! ```
//!
//! The result has the columns `[1, 0, 2]` and `[1, 3, 3]`, and the sources `[0, 2, 2]`.

use std::{mem::take, ops::Range};

use strength_reduce::StrengthReducedU64 as Divisor;

use super::{Axis, Cut, IndexList, Layout, Stage, count};

/// Repeats are handed on in groups of about this many elements, whose columns stay in the cache.
const REPEATS_AT_ONCE: usize = 1 << 13;

/// Coordinates, as one column for each dimension.
pub(crate) type Columns = Vec<Vec<u64>>;

/// Coordinates on their way from the storage up to a view.
#[derive(Clone)]
pub(crate) struct Points {
    pub columns: Columns,
    /// For each coordinate, the number of the stored element that it came from.
    pub sources: Vec<usize>,
}

impl Points {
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

    /// The stored coordinates of some `elements` of a batch. They are numbered block after block,
    /// and row-major within the part `tail` of each block.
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
    pub fn to_stored(&self, mut columns: Columns, len: usize) -> Columns {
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
            for (dim, list) in &stage.lists {
                columns[*dim].iter_mut().for_each(|x| *x = list.indices()[*x as usize]);
            }
        }
        columns
    }

    /// Calls `visit` with the places in the view at which `stored` shows, for as long as it returns
    /// true, and returns whether it always did. It takes several calls if elements are repeated.
    pub fn locate(&self, stored: Points, visit: &mut dyn FnMut(Points) -> bool) -> bool {
        self.is_empty() || climb(&self.stages, stored, visit)
    }

    /// How many places [`Self::locate`] tries for each stored coordinate, on average. It tries
    /// every value of a broadcast digit, so a cut axis can make this far more than it finds.
    pub fn repeats(&self) -> u128 {
        let digits = self.stages.iter().flat_map(Stage::digits);
        let broadcasts = digits.filter(|digit| digit.stride == 0).map(|digit| digit.extent);
        count(broadcasts.chain(self.lists().map(IndexList::repeats)))
    }

    /// Where to cut the view so that its halves try fewer [`repeats`](Self::repeats) in vain. That is
    /// on the axis that hides most, between two values of its outer digit, which a half can then drop.
    pub fn cut_for_repeats(&self) -> Cut {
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

/// Takes coordinates up through `stages`, the lowest first.
fn climb(stages: &[Stage], stored: Points, visit: &mut dyn FnMut(Points) -> bool) -> bool {
    let Some((stage, above)) = stages.split_first() else {
        return visit(stored);
    };
    undo_lists(&stage.lists, stored, &mut |places| {
        undo_digits(stage, places, &mut |found| climb(above, found, visit))
    })
}

/// Replaces each index by every place that it has in its list.
fn undo_lists(
    lists: &[(usize, IndexList)],
    stored: Points,
    visit: &mut dyn FnMut(Points) -> bool,
) -> bool {
    let Some(((dim, list), others)) = lists.split_first() else {
        return visit(stored);
    };
    let (inverse, indices) = (list.inverse(), &stored.columns[*dim]);
    let mut done = 0;
    while done < indices.len() {
        let room = indices.len().min(REPEATS_AT_ONCE);
        let (mut kept, mut places) = (Vec::with_capacity(room), Vec::with_capacity(room));
        // The entries of one stored row follow each other, and share a search.
        let (mut index, mut entries) = (indices[done], inverse.find(indices[done]));
        while done < indices.len() && kept.len() < REPEATS_AT_ONCE {
            if indices[done] != index {
                (index, entries) = (indices[done], inverse.find(indices[done]));
            }
            for &(_, place) in entries {
                kept.push(done);
                places.push(place);
            }
            done += 1;
        }
        let column = |(other, column): (usize, &Vec<u64>)| match other == *dim {
            true => take(&mut places),
            false => kept.iter().map(|&k| column[k]).collect(),
        };
        let columns = stored.columns.iter().enumerate().map(column).collect();
        let sources = kept.iter().map(|&k| stored.sources[k]).collect();
        if !kept.is_empty() && !undo_lists(others, Points { columns, sources }, visit) {
            return false;
        }
    }
    true
}

/// Finds the coordinates whose digits sum to `stored`: one for each value of the broadcast digits,
/// less those that a cut hides.
fn undo_digits(stage: &Stage, stored: Points, visit: &mut dyn FnMut(Points) -> bool) -> bool {
    let broadcasts: Vec<_> =
        stage.placed_digits().filter(|(_, digit, _)| digit.stride == 0).collect();
    let mut found = stage.locate_uncut(stored);
    let len = found.sources.len();
    let repeats = count(broadcasts.iter().map(|(_, digit, _)| digit.extent));
    let (repeats, together) =
        (u64::try_from(repeats).unwrap_or(u64::MAX), REPEATS_AT_ONCE / len.max(1) + 1);
    (0..repeats).step_by(together).take_while(|_| len > 0).all(|first| {
        let times = (repeats - first).min(together as u64) as usize;
        let mut batch = match repeats {
            1 => Points { columns: take(&mut found.columns), sources: take(&mut found.sources) },
            _ => {
                let columns = found.columns.iter().map(|column| column.repeat(times)).collect();
                Points { columns, sources: found.sources.repeat(times) }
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
        batch.sources.is_empty() || visit(batch)
    })
}

impl Stage {
    /// Finds one corner of the part of the view that each of `stored` covers, if it covers any. The
    /// corner is the last element along the axes that are set in `last`, and the first along the
    /// others. `stored` may name whole blocks, by leaving out their dimensions.
    ///
    /// Unlike a visit to each element, this is quick for a vast block or broadcast. The stage must
    /// have no flip and no list.
    pub fn locate_corners(&self, stored: Points, last: &[bool]) -> Points {
        let given = stored.columns.len();
        let mut found = self.locate_uncut(stored);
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

    /// Splits each of `stored` into the digits that sum to it, and puts each axis together from
    /// them. Coordinates that no digits give are dropped. All other digits count as 0, and the axes'
    /// offsets and cuts are left to the caller.
    ///
    /// The digits along one dimension never overlap, so dividing by their strides, the largest
    /// first, finds the only solution.
    pub fn locate_uncut(&self, stored: Points) -> Points {
        let Points { columns, sources } = stored;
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
                // Nearly always, every value is in range. The top bits tell that in a loop that the
                // compiler vectorises, which it does not do for comparisons of 64 bits.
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
        let mut found = Points { columns, sources };
        found.retain(&keep);
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layout::tests::{take, viewed};

    #[test]
    fn the_example() {
        let layout = viewed(&[3, 4], &[take(0, &[2, 0, 2])]);
        let stored = Points { columns: vec![vec![0, 1, 2], vec![1, 1, 3]], sources: vec![0, 1, 2] };
        let mut shown = Vec::new();
        layout.locate(stored, &mut |found| {
            shown.push((found.columns, found.sources));
            true
        });
        assert_eq!(shown, [(vec![vec![1, 0, 2], vec![1, 3, 3]], vec![0, 2, 2])]);
        assert_eq!(layout.to_stored(shown.remove(0).0, 3), [[0, 2, 2], [1, 3, 3]]);
    }
}
