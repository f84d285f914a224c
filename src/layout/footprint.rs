//! The stored coordinates that a view reaches along each dimension, without the gaps between them.
//!
//! Take rows 9, 2 and 3 of a 10 x 12 matrix, and every fifth column. The box around that view is
//! rows 2..10 and columns 0..11, which is 88 elements. Its *footprint* is rows 2..4 and 9..10, and
//! columns 0..1, 5..6 and 10..11, which is the 9 that it shows.
//!
//! Each dimension is followed by itself, so a footprint may hold more than the view shows. It never
//! holds less.

use std::ops::Range;

use super::{Axis, Digit, IndexList, Layout, Stage};

/// Coordinates along one dimension: rising ranges with gaps between them, one at least.
pub(crate) type Ranges = Vec<Range<u64>>;

impl Layout {
    /// The ranges that a view with elements reaches in each stored dimension. Where strides would
    /// give more than `most` ranges, one range around them all stands in.
    pub fn footprint(&self, most: u64) -> Vec<Ranges> {
        let whole = self.shape().into_iter().map(|extent| one(0..extent)).collect();
        self.stages.iter().rev().fold(whole, |above, stage| {
            let along = |(dim, bounds): (usize, Range<u64>)| {
                let reached = stage.reach(dim, bounds.start, &above, most);
                stage.list(dim).map_or_else(|| reached.clone(), |list| look_up(list, &reached))
            };
            stage.bounds().into_iter().enumerate().map(along).collect()
        })
    }
}

impl Stage {
    /// What the digits give along `dim`, where the axes take the coordinates in `above`.
    fn reach(&self, dim: usize, least: u64, above: &[Ranges], most: u64) -> Ranges {
        let mut digits: Vec<_> =
            self.placed_digits().filter(|(_, digit, _)| digit.moves_along(dim)).collect();
        // With the finest digit first, neighbouring ranges join as they are made.
        digits.sort_by_key(|(_, digit, _)| digit.stride.unsigned_abs());
        let (mut reached, mut added) = (one(least..least + 1), Vec::new());
        for (index, digit, _) in digits {
            let (axis, ranges) = (&self.axes[index], &above[index]);
            if *ranges == one(0..axis.extent) {
                reached = repeated(&reached, digit, most);
            } else if !added.contains(&index) {
                added.push(index);
                // Under a step, even neighbouring coordinates land apart.
                let apart = digit.stride.abs() > 1 && coordinates(ranges) <= most;
                let reach = |range| reach_of_range(axis, range, dim);
                let moves = match apart {
                    true => joined(ranges.iter().cloned().flatten().map(|x| reach(x..x + 1))),
                    false => joined(ranges.iter().cloned().map(reach)),
                };
                reached = sums(&reached, &moves, most);
            }
        }
        reached
    }
}

/// The least and the most that `range` of `axis` adds along `dim`, counted from the least that its
/// digits can add.
fn reach_of_range(axis: &Axis, range: Range<u64>, dim: usize) -> Range<u64> {
    let mut reach = 0..1;
    for (digit, weight) in axis.weighted().filter(|(digit, _)| digit.moves_along(dim)) {
        let [first, last] = [range.start, range.end - 1].map(|x| (axis.offset + x) / weight);
        let (wraps, top) = (first / digit.extent != last / digit.extent, digit.extent - 1);
        let (low, high) =
            if wraps { (0, top) } else { (first % digit.extent, last % digit.extent) };
        let (low, high) = if digit.stride < 0 { (top - high, top - low) } else { (low, high) };
        reach.start += low * digit.stride.unsigned_abs();
        reach.end += high * digit.stride.unsigned_abs();
    }
    reach
}

/// A copy of `ranges` for each value of `digit`.
fn repeated(ranges: &Ranges, digit: Digit, most: u64) -> Ranges {
    let (stride, all) = (digit.stride.unsigned_abs(), hull(ranges));
    if digit.extent > most || ranges.len() == 1 && all.end - all.start >= stride {
        return one(all.start..all.end + digit.span().unsigned_abs());
    }
    sums(ranges, &(0..digit.extent).map(|k| k * stride..k * stride + 1).collect(), most)
}

/// Every sum of a coordinate in `left` and one in `right`.
fn sums(left: &Ranges, right: &Ranges, most: u64) -> Ranges {
    let sum = |a: &Range<u64>, b: &Range<u64>| a.start + b.start..a.end - 1 + b.end;
    let multiplies = left.len() > 1 && right.len() > 1;
    if multiplies && left.len().saturating_mul(right.len()) as u64 > most {
        return one(sum(&hull(left), &hull(right)));
    }
    joined(right.iter().flat_map(|b| left.iter().map(move |a| sum(a, b))))
}

/// The indices at these places of `list`.
fn look_up(list: &IndexList, places: &Ranges) -> Ranges {
    let single = |index: u64| index..index + 1;
    match *places == one(0..list.len()) {
        true => joined(list.inverse().indices().map(single)),
        false => {
            joined(places.iter().cloned().flatten().map(|k| single(list.indices()[k as usize])))
        }
    }
}

/// Sorts ranges, and joins those that touch or overlap.
fn joined(ranges: impl Iterator<Item = Range<u64>>) -> Ranges {
    let mut ranges: Ranges = ranges.collect();
    ranges.sort_unstable_by_key(|range| range.start);
    close_gaps(&mut ranges, 0);
    ranges
}

/// Joins the ranges that have no more than `widest` coordinates between them.
pub(crate) fn close_gaps(ranges: &mut Ranges, widest: u64) {
    ranges.dedup_by(|next, last| {
        let joins = next.start.saturating_sub(last.end) <= widest;
        if joins {
            last.end = last.end.max(next.end);
        }
        joins
    });
}

fn coordinates(ranges: &Ranges) -> u64 {
    ranges.iter().map(|range| range.end - range.start).sum()
}

fn hull(ranges: &Ranges) -> Range<u64> {
    ranges[0].start..ranges[ranges.len() - 1].end
}

fn one(range: Range<u64>) -> Ranges {
    vec![range]
}

#[cfg(test)]
mod tests {
    use crate::layout::tests::{slice, take, viewed};

    #[test]
    fn the_example() {
        let layout = viewed(&[10, 12], &[take(0, &[9, 2, 3]), slice(":,::5")]);
        assert_eq!(layout.bounds(), [2..10, 0..11]);
        assert_eq!(layout.footprint(100), [vec![2..4, 9..10], vec![0..1, 5..6, 10..11]]);
    }

    #[test]
    fn a_list_under_a_step_reaches_single_rows() {
        let layout = viewed(&[100], &[slice("::10"), take(0, &[1, 2, 7])]);
        assert_eq!(layout.footprint(100), [[10..11, 20..21, 70..71]]);
    }
}
