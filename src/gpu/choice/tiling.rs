//! How a layout of one stage is cut into *tiles*, each of which one cube of the GPU builds.
//!
//! A tile is a box of the output that is also a box of the layout's digits. So its stored blocks can be
//! listed by arithmetic, with no search for each element. A block is known by its *key*, which is its
//! row-major number among all the blocks that the storage could have.
//!
//! Take an 8 x 8 CSR matrix, where entry `(i, j)` has the key `8 * i + j`, in tiles of 2 x 4:
//!
//! ```text
//!          columns 0..4       columns 4..8
//! row 0    keys  0..4         keys  4..8
//! row 1    keys  8..12        keys 12..16       tiles 0 and 1
//! row 2    keys 16..20        keys 20..24
//! row 3    keys 24..28        keys 28..32       tiles 2 and 3, and so on
//! ```
//!
//! Each tile has two *key ranges* of 4 keys, 8 apart. An element's *local* index is its row-major place
//! in its tile. Key 29 is 1 into the second range of tile 3, so its local index is `4 + 1`. The lists
//! of digits in a [`TileSource`] are these sums, written down for the kernel.

use num_integer::gcd;

use crate::layout::{Axis, Digit, Stage, count};

/// A launch's layouts have two stored dimensions. This one is the key of a block, and the other is
/// the offset in the block.
pub(crate) const KEY: usize = 0;
/// A tile's extent is rounded to a multiple of up to 32 elements, so that its rows start on words
/// and mostly on memory lines.
const ROUNDEST_EXTENT: u64 = 32;
/// A row of the output that is at most this many times the wanted width is not cut at all.
const SHORT_ROW: u64 = 3;

/// One digit of an index, and what each of its values adds to two sums.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TileDigit {
    pub extent: u64,
    pub adds: [i64; 2],
}

/// How the output is cut along one axis. Tile `t` starts at coordinate `t * side - offset`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TileAxis {
    /// The extent of a tile.
    pub side: u64,
    pub tiles: u64,
    /// How far the first tile hangs over the output's edge.
    pub offset: u64,
    /// The extent and the stride of the output.
    pub extent: u64,
    pub stride: u64,
}

/// Where the stored elements of each tile are, and where they go in it. Each list of digits starts
/// with the innermost one.
#[derive(Clone, Debug, Default)]
pub(crate) struct TileSource {
    /// The lowest key and offset of the first tile, and the local index of the element there.
    pub first: [i64; 3],
    /// From the number of a tile to a key and an offset.
    pub tiles: Vec<TileDigit>,
    /// From the number of a key range in its tile to a key and a local index.
    pub ranges: Vec<TileDigit>,
    /// The keys in each range.
    pub span: u64,
    /// From a key's place in its range to a local index, which is the second sum.
    pub places: Vec<TileDigit>,
    /// From the number of an element, in a block's part of the tile, to an offset and a local index.
    pub in_block: Vec<TileDigit>,
}

/// How many indices the digits can spell.
pub(crate) fn size(digits: &[TileDigit]) -> u64 {
    count(digits.iter().map(|digit| digit.extent)) as u64
}

/// The largest tile extent up to `wanted` that is a box of the axis's digits: some inner digits
/// whole, and a part of the next. That part must divide its digit, unless the digit is the
/// outermost one, where the last tile may hang over the edge.
fn fit(axis: &Axis, wanted: u64) -> u64 {
    for (place, (digit, weight)) in axis.weighted().enumerate() {
        let room = (wanted / weight).max(1);
        if room >= digit.extent {
            continue;
        }
        return weight
            * match place + 1 == axis.digits.len() {
                true => {
                    // Tiles that share the axis evenly hang over least.
                    let step = (1 << room.ilog2().saturating_sub(1)).min(ROUNDEST_EXTENT);
                    let tiles = digit.extent.div_ceil(room - room % step);
                    digit.extent.div_ceil(tiles).next_multiple_of(step)
                }
                false => (1..=room).rfind(|&side| digit.extent.is_multiple_of(side)).unwrap_or(1),
            };
    }
    axis.uncut() as u64
}

/// The extents of a tile of at most `capacity` elements. It first gets rows of `row` elements, so
/// that it is written in whole memory lines. Then it grows as far as it can along the stored order of
/// each stage, so that it has few and long key ranges.
pub(crate) fn choose_tile(stages: &[&Stage], row: u64, capacity: u64) -> Vec<u64> {
    let axes = &stages[0].axes;
    let mut tile = vec![1; axes.len()];
    // Grows one axis within a total size, and says whether the tile now spans it.
    let mut grow = |axis: usize, wanted: u64, total: u64| {
        let others = count(&tile) as u64 / tile[axis];
        tile[axis] = tile[axis].max(fit(&axes[axis], wanted.min(total / others)));
        u128::from(tile[axis]) == axes[axis].uncut()
    };
    let short_row = axes.last().map(Axis::uncut).filter(|&last| last <= (SHORT_ROW * row).into());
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
    tile
}

/// Each digit with its extent in a tile and its local stride, innermost first; `None` if the tile
/// is not a box of the digits.
fn digits_in_tile(stage: &Stage, tile: &[u64]) -> Option<Vec<(Digit, u64, i64)>> {
    let (mut digits, mut local) = (Vec::new(), 1);
    for (axis, &side) in stage.axes.iter().zip(tile).rev() {
        let mut left = side;
        for (place, &digit) in axis.digits.iter().enumerate().rev() {
            let side = if place == 0 { left } else { left.min(digit.extent) };
            if !left.is_multiple_of(side) || place > 0 && !digit.extent.is_multiple_of(side) {
                return None;
            }
            digits.push((digit, side, local));
            (left, local) = (left / side, local * side as i64);
        }
    }
    Some(digits)
}

/// From a tile to the key and offset of its first element.
pub(crate) fn tile_digits(stage: &Stage, tile: &[u64]) -> Option<Vec<TileDigit>> {
    let digit = |(digit, side, _): (Digit, u64, i64)| {
        let mut adds = [0; 2];
        adds[digit.dim] = digit.stride * side as i64;
        TileDigit { extent: digit.extent.div_ceil(side), adds }
    };
    Some(
        digits_in_tile(stage, tile)?
            .into_iter()
            .map(digit)
            .filter(|digit| digit.extent > 1)
            .collect(),
    )
}

impl TileSource {
    pub fn new(stage: &Stage, tile: &[u64]) -> Option<Self> {
        let mut first = [stage.base[0], stage.base[1], 0];
        let (mut keys, mut in_block) = (Vec::new(), Vec::new());
        for (digit, extent, local) in
            digits_in_tile(stage, tile)?.into_iter().filter(|&(_, side, _)| side > 1)
        {
            // The storage is read forward, so a flipped digit runs backward in the tile.
            let backward = digit.stride < 0;
            if backward {
                first[digit.dim] += digit.stride * (extent - 1) as i64;
                first[2] += local * (extent - 1) as i64;
            }
            let adds = [digit.stride.abs(), if backward { -local } else { local }];
            let is_key = digit.dim == KEY && digit.stride != 0;
            if is_key { &mut keys } else { &mut in_block }.push(TileDigit { extent, adds });
        }
        keys.sort_by_key(|digit| digit.adds[0]);
        in_block.sort_by_key(|digit| (digit.adds[0] == 0, digit.adds[0]));
        // The finest digits of the key make one range, as long as each goes on where the last ends.
        // The other digits tell the ranges apart.
        let (mut places, mut span) = (Vec::new(), 1);
        while keys.first().is_some_and(|digit| digit.adds[0] == span as i64) {
            span *= keys[0].extent;
            places.push(keys.remove(0));
        }
        Some(Self { first, tiles: tile_digits(stage, tile)?, ranges: keys, span, places, in_block })
    }

    /// Groups the elements of a block into runs that lie side by side both in the block and in the
    /// tile, and gives their length. That is the greatest divisor of `most`, a power of two, that
    /// fits the block and divides `within`.
    pub fn group_runs(&mut self, most: u64, within: u64) -> u64 {
        let Some(inner) = self.in_block.first_mut().filter(|digit| digit.adds == [1, 1]) else {
            return 1;
        };
        let run = gcd(most, gcd(inner.extent, within));
        *inner = TileDigit { extent: inner.extent / run, adds: [run as i64; 2] };
        self.in_block.retain(|digit| digit.extent > 1);
        run
    }
}

/// The output side of the tiles, innermost axis first.
pub(crate) fn tile_axes(stage: &Stage, tile: &[u64], strides: &[u64]) -> Vec<TileAxis> {
    let axis = |((axis, &side), &stride): ((&Axis, &u64), &u64)| {
        let tiles = (axis.uncut() as u64).div_ceil(side);
        TileAxis { side, tiles, offset: axis.offset, extent: axis.extent, stride }
    };
    stage.axes.iter().zip(tile).zip(strides).map(axis).rev().collect()
}

/// Joins each axis that a tile spans to the one around it, which makes rows longer.
pub(crate) fn join_rows(axes: &mut Vec<TileAxis>) {
    axes.dedup_by(|outer, inner| {
        let spans = inner.side == inner.extent && inner.tiles == 1 && inner.offset == 0;
        let joins = spans && outer.stride == inner.stride * inner.extent;
        if joins {
            let times = inner.extent;
            let (side, offset, extent) =
                (outer.side * times, outer.offset * times, outer.extent * times);
            *inner = TileAxis { side, tiles: outer.tiles, offset, extent, stride: inner.stride };
        }
        joins
    });
}

/// The greatest power of two that divides the first and the end bit of every row of every tile.
pub(crate) fn alignment(axes: &[TileAxis], margin: u64, bits: u64) -> u64 {
    let strides = axes[1..].iter().filter(|axis| axis.extent > 1).map(|axis| axis.stride);
    let edges = strides.chain([margin, axes[0].side, axes[0].offset, axes[0].extent]);
    bits << edges.fold(0, gcd).trailing_zeros()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layout::Layout;

    fn csr() -> Layout {
        Layout::identity(&[8, 8]).addressed(&[0..8, 0..8], 2, 1)
    }

    /// What the kernels compute from a list of digits.
    fn sums(digits: &[TileDigit], mut index: u64) -> [i64; 2] {
        digits.iter().fold([0, 0], |[first, second], digit| {
            let value = (index % digit.extent) as i64;
            index /= digit.extent;
            [first + value * digit.adds[0], second + value * digit.adds[1]]
        })
    }

    #[test]
    fn the_example() {
        let source = TileSource::new(&csr().stages()[0], &[2, 4]).unwrap();
        assert_eq!((size(&source.ranges), source.span), (2, 4));
        let ([tile_key, _], [range_key, range_local]) =
            (sums(&source.tiles, 3), sums(&source.ranges, 1));
        assert_eq!((tile_key, range_key), (20, 8));
        assert_eq!(range_local + sums(&source.places, 29 - 28)[1], 5);
    }

    #[test]
    fn a_tile_grows_along_the_stored_order() {
        let csc = csr().then(&crate::layout::Step::Permute(vec![1, 0]));
        assert_eq!(choose_tile(&[&csr().stages()[0]], 2, 8), [1, 8]);
        assert_eq!(choose_tile(&[&csc.stages()[0]], 2, 8), [4, 2]);
    }
}
