//! How a one-stage layout is cut into tiles that are boxes both in the output and in the storage.

use crate::layout::{Axis, Digit, Stage, count};

/// The stored dimension that tells blocks apart; the other one is the offset in a block.
pub(crate) const KEY: usize = 0;

/// One digit of an index, and what each of its values adds to two sums.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Term {
    pub extent: u64,
    pub adds: [i64; 2],
}

/// How the output is cut along one axis. Tile `t` starts at coordinate `t * take - offset`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TileAxis {
    pub take: u64,
    pub tiles: u64,
    pub offset: u64,
    pub extent: u64,
    pub stride: u64,
}

/// Where a layer's elements lie for each tile. Lists of terms start with the innermost digit, and
/// an element's *local* index is row-major in its tile.
#[derive(Clone, Debug)]
pub(crate) struct TileSource {
    /// The key and offset of the first tile, and its first element's local index.
    pub first: [i64; 3],
    /// From a tile to a key and an offset.
    pub tiles: Vec<Term>,
    /// From a segment, which is a range of `span` keys, to a key and a local index.
    pub segments: Vec<Term>,
    pub span: u64,
    /// From a key in its segment to a local index, in the second sum.
    pub places: Vec<Term>,
    /// From an element of a block to an offset and a local index.
    pub tail: Vec<Term>,
}

pub(crate) fn size(terms: &[Term]) -> u64 {
    count(terms.iter().map(|term| term.extent)) as u64
}

/// The largest tile extent up to `wanted` that is a box of the axis's digits.
fn fit(axis: &Axis, wanted: u64) -> u64 {
    for (place, (digit, weight)) in axis.weighted().enumerate() {
        let room = (wanted / weight).max(1);
        if room >= digit.extent {
            continue;
        }
        return weight
            * match place + 1 == axis.digits.len() {
                true => {
                    // Even tiles overhang least, and a round extent keeps their rows aligned.
                    let step = 1 << room.ilog2().saturating_sub(1).min(5);
                    let tiles = digit.extent.div_ceil(room - room % step);
                    digit.extent.div_ceil(tiles).next_multiple_of(step)
                }
                false => (1..=room).rfind(|&take| digit.extent.is_multiple_of(take)).unwrap_or(1),
            };
    }
    axis.uncut() as u64
}

/// Tile extents of at most `capacity` elements in all: first rows of `row` elements, so that stores
/// are whole memory lines, and then as far as possible along the stored order of each stage.
pub(crate) fn choose_takes(stages: &[&Stage], row: u64, capacity: u64) -> Vec<u64> {
    let axes = &stages[0].axes;
    let mut takes = vec![1; axes.len()];
    let mut grow = |axis: usize, wanted: u64, total: u64| {
        let others = count(&takes) as u64 / takes[axis];
        takes[axis] = takes[axis].max(fit(&axes[axis], wanted.min(total / others)));
        u128::from(takes[axis]) == axes[axis].uncut()
    };
    let short_row = axes.last().map(Axis::uncut).filter(|&last| last <= (3 * row).into());
    let row = row.max(short_row.unwrap_or(0) as u64);
    (0..axes.len()).rev().all(|axis| grow(axis, row, row.min(capacity)));
    let stored_order = |stage: &&Stage| {
        let mut digits: Vec<_> = stage.placed_digits().collect();
        digits.sort_by_key(|(_, digit, _)| {
            (digit.stride == 0, digit.dim == KEY, digit.stride.unsigned_abs())
        });
        digits
    };
    let mut orders: Vec<_> = stages.iter().map(stored_order).collect();
    // Of a matrix and its mirror, the one that runs down the columns has more to gain.
    orders.sort_by_key(|digits| digits.first().map(|&(axis, ..)| axis));
    for (axis, digit, weight) in orders.concat() {
        grow(axis, weight * digit.extent, capacity);
    }
    takes
}

/// Each digit with its extent in a tile and its local stride, innermost first; `None` if the tile
/// is not a box of the digits.
fn digit_takes(stage: &Stage, takes: &[u64]) -> Option<Vec<(Digit, u64, i64)>> {
    let (mut digits, mut local) = (Vec::new(), 1);
    for (axis, &take) in stage.axes.iter().zip(takes).rev() {
        let mut left = take;
        for (place, &digit) in axis.digits.iter().enumerate().rev() {
            let take = if place == 0 { left } else { left.min(digit.extent) };
            if !left.is_multiple_of(take) || place > 0 && !digit.extent.is_multiple_of(take) {
                return None;
            }
            digits.push((digit, take, local));
            (left, local) = (left / take, local * take as i64);
        }
    }
    Some(digits)
}

/// From a tile to the key and offset of its first element.
pub(crate) fn tile_terms(stage: &Stage, takes: &[u64]) -> Option<Vec<Term>> {
    let term = |(digit, take, _): (Digit, u64, i64)| {
        let mut adds = [0; 2];
        adds[digit.dim] = digit.stride * take as i64;
        Term { extent: digit.extent.div_ceil(take), adds }
    };
    Some(digit_takes(stage, takes)?.into_iter().map(term).filter(|term| term.extent > 1).collect())
}

impl TileSource {
    pub fn new(stage: &Stage, takes: &[u64]) -> Option<Self> {
        let mut first = [stage.base[0], stage.base[1], 0];
        let (mut keys, mut tail) = (Vec::new(), Vec::new());
        for (digit, extent, local) in
            digit_takes(stage, takes)?.into_iter().filter(|&(_, take, _)| take > 1)
        {
            // The storage is read forward, so a flipped digit runs backward in the tile.
            let backward = digit.stride < 0;
            if backward {
                first[digit.dim] += digit.stride * (extent - 1) as i64;
                first[2] += local * (extent - 1) as i64;
            }
            let term =
                Term { extent, adds: [digit.stride.abs(), if backward { -local } else { local }] };
            if digit.dim == KEY && digit.stride != 0 { &mut keys } else { &mut tail }.push(term);
        }
        keys.sort_by_key(|term| term.adds[0]);
        tail.sort_by_key(|term| (term.adds[0] == 0, term.adds[0]));
        let (mut places, mut span) = (Vec::new(), 1);
        while keys.first().is_some_and(|term| term.adds[0] == span as i64) {
            span *= keys[0].extent;
            places.push(keys.remove(0));
        }
        Some(Self { first, tiles: tile_terms(stage, takes)?, segments: keys, span, places, tail })
    }

    /// Takes the longest runs, up to `most`, that lie side by side in the block and in the tile out
    /// of `tail`. Their length also divides `within`.
    pub fn take_runs(&mut self, most: u64, within: u64) -> u64 {
        let Some(inner) = self.tail.first_mut().filter(|term| term.adds == [1, 1]) else {
            return 1;
        };
        let run = most.min(1 << (inner.extent | within).trailing_zeros());
        *inner = Term { extent: inner.extent / run, adds: [run as i64; 2] };
        self.tail.retain(|term| term.extent > 1);
        run
    }
}

/// The output side of the tiles, innermost axis first.
pub(crate) fn tile_axes(stage: &Stage, takes: &[u64], strides: &[u64]) -> Vec<TileAxis> {
    let axis = |((axis, &take), &stride): ((&Axis, &u64), &u64)| {
        let tiles = (axis.uncut() as u64).div_ceil(take);
        TileAxis { take, tiles, offset: axis.offset, extent: axis.extent, stride }
    };
    stage.axes.iter().zip(takes).zip(strides).map(axis).rev().collect()
}

/// Joins each axis that a tile spans to the one around it, which makes rows longer.
pub(crate) fn join_rows(axes: &mut Vec<TileAxis>) {
    axes.dedup_by(|outer, inner| {
        let spans = inner.take == inner.extent && inner.tiles == 1 && inner.offset == 0;
        let joins = spans && outer.stride == inner.stride * inner.extent;
        if joins {
            let times = inner.extent;
            let (take, offset, extent) =
                (outer.take * times, outer.offset * times, outer.extent * times);
            *inner = TileAxis { take, tiles: outer.tiles, offset, extent, stride: inner.stride };
        }
        joins
    });
}

/// The greatest power of two that divides the first and the end bit of every row of every tile.
pub(crate) fn alignment(axes: &[TileAxis], lead: u64, bits: u64) -> u64 {
    let strides = axes[1..].iter().filter(|axis| axis.extent > 1).map(|axis| axis.stride);
    let edges =
        strides.fold(lead | axes[0].take | axes[0].offset | axes[0].extent, |all, edge| all | edge);
    bits << edges.trailing_zeros()
}
