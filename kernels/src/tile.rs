//! A box of the output that one cube builds in shared memory, and then writes out in order.
//!
//! Tiles are cut along the digits of the layout, so they may hang over the output's edges. Take an axis
//! with an extent of 10 and an offset of 3, in tiles of 8. Tile 0 covers the coordinates `-3..5`, and
//! tile 1 covers `5..13`. A negative coordinate wraps around to a large one, so the single test
//! `coordinate < extent` cuts off both ends.

use cubecl::prelude::*;

use crate::{
    fields::{funnel, mask_between, shift_of},
    number::{Divisor, Number, take_digit},
    output::Output,
};

/// Neighbouring words of shared memory lie in this many banks. Each serves one unit at a time.
pub const BANKS: u32 = 32;

/// How the output is cut along one axis. Tile `t` starts at coordinate `t * side - offset`.
#[derive(CubeLaunch, CubeType)]
pub struct KernelTileAxis {
    pub(crate) tiles: Divisor,
    pub(crate) side: Divisor,
    pub(crate) offset: Number,
    pub(crate) extent: Number,
    pub(crate) stride: Number,
}

/// What is compiled into a kernel about its tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TileShape {
    /// The units of its cube.
    pub units: u32,
    /// The words of shared memory, a power of two.
    pub words: u32,
    /// The words of a chunk, which is what one unit writes to the output at once: 4 or 1.
    pub width: u32,
    /// The bits of an output element.
    pub bits: u32,
    /// Set if rows can start or end inside a word of the output, to the units that write one row.
    pub ragged: Option<u32>,
    /// Whether a row's last word is padded with zeros.
    pub padded: bool,
    /// Set if units write down a column, whose words are `2^swizzle` apart. They would all lie in one
    /// bank of shared memory, and wait for each other, so each row is then shuffled differently.
    pub swizzle: Option<u32>,
}

/// The tiles of a launch. An element's *local* index is row-major in its tile.
#[derive(CubeLaunch, CubeType)]
pub struct Tiles {
    /// Innermost first.
    pub(crate) axes: Sequence<KernelTileAxis>,
    pub(crate) count: u32,
    pub(crate) elements: Number,
    /// The elements of the output before this launch's first.
    pub(crate) margin: Number,
    #[cube(comptime)]
    pub(crate) shape: TileShape,
}

#[cube]
impl Tiles {
    /// The coordinates of a tile's first element, which wrap around if they are negative.
    pub(crate) fn corner(&self, tile: u32) -> Array<u32> {
        let rank = self.axes.len().comptime();
        let mut corner = Array::<u32>::new(rank);
        let mut rest = tile;
        #[unroll]
        for index in 0..rank {
            let axis = &self.axes[index];
            let along = take_digit(&mut rest, &axis.tiles, comptime!(index + 1 == rank));
            corner[index] = along * axis.side.get() - axis.offset.get();
        }
        corner
    }

    /// The coordinates of the element with a `local` index, and whether it lies inside the output.
    /// The axes before `first` are not tested.
    pub(crate) fn locate(
        &self,
        corner: &Array<u32>,
        local: u32,
        #[comptime] first: usize,
    ) -> (Array<u32>, bool) {
        let rank = self.axes.len().comptime();
        let mut coordinates = Array::<u32>::new(rank);
        let mut rest = local;
        let mut inside = true;
        #[unroll]
        for index in 0..rank {
            let axis = &self.axes[index];
            coordinates[index] =
                corner[index] + take_digit(&mut rest, &axis.side, comptime!(index + 1 == rank));
            if comptime!(index >= first) {
                inside = inside && coordinates[index] < axis.extent.get();
            }
        }
        (coordinates, inside)
    }

    fn position(&self, coordinates: &Array<u32>) -> u32 {
        let mut position = self.margin.get();
        #[unroll]
        for index in 0..self.axes.len() {
            let axis = &self.axes[index];
            position += coordinates[index] * axis.stride.get();
        }
        position
    }

    /// Writes an element of 32 bits to an output of words.
    pub(crate) fn store_word(
        &self,
        corner: &Array<u32>,
        local: u32,
        word: u32,
        output: &mut Output,
    ) {
        let (coordinates, inside) = self.locate(corner, local, 0usize);
        if inside && local < self.elements.get() {
            output.store_bits(self.position(&coordinates), word, 0xffff_ffffu32);
        }
    }

    /// Copies the tile to the output.
    pub(crate) fn write(&self, corner: &Array<u32>, tile: &[Atomic<u32>], output: &mut Output) {
        let shape = comptime!(self.shape);
        if comptime!(shape.ragged.is_some()) {
            self.write_ragged(corner, tile, output);
        } else {
            let size = comptime!(shape.width * 32 / shape.bits);
            #[unroll]
            for round in 0..comptime!(shape.words / shape.width / shape.units) {
                let chunk = unit(shape) + comptime!(round * shape.units);
                let (coordinates, inside) = self.locate(corner, chunk * size, 0usize);
                let mut words = Array::<u32>::new(comptime!(shape.width as usize));
                #[unroll]
                for word in 0..comptime!(shape.width) {
                    words[comptime!(word as usize)] = tile[slot(chunk, word, shape)].load();
                }
                if inside && chunk * size < self.elements.get() {
                    output.store(self.position(&coordinates) / size, &words);
                }
            }
        }
    }

    /// Copies rows that need not start on a word of the output. Each output word is then made of two
    /// words of the tile. Where a word is shared with another tile, only the row's own bits are written.
    fn write_ragged(&self, corner: &Array<u32>, tile: &[Atomic<u32>], output: &mut Output) {
        let shape = comptime!(self.shape);
        let lanes = comptime!(shape.ragged.unwrap_or(1));
        let bits = comptime!(shape.bits);
        let per_word = comptime!((32 / bits) as i32);
        let axis = &self.axes[0];
        // Columns are counted from the tile's edge. Those from `first` to `end` lie in the output.
        let (side, left) = (axis.side.get(), i32::reinterpret(corner[0]));
        let row_end = axis.extent.get() as i32 - left;
        let (first, end) = ((0 - left).max(0), row_end.min(side as i32));
        let pads = comptime!(shape.padded).runtime() && end == row_end;
        let mut start = unit(shape) / lanes * side;
        while start < self.elements.get() && first < end {
            let (coordinates, inside) = self.locate(corner, start, 1usize);
            let origin = self.position(&coordinates);
            let mut index = (origin + first as u32) / comptime!(32 / bits) + unit(shape) % lanes;
            let mut column = i32::reinterpret(index * comptime!(32 / bits) - origin);
            let local = start + u32::reinterpret(column);
            let (mut source, shift) = (local / comptime!(32 / bits), shift_of(local, bits));
            while inside && column < end {
                let low = tile[word_slot(source % comptime!(shape.words), shape)].load();
                let high = tile[word_slot((source + 1) % comptime!(shape.words), shape)].load();
                let mut word = funnel(low, high, shift);
                let mut owned = 0xffff_ffffu32;
                if column < first || column + per_word > end {
                    word &= mask_between(first - column, end - column, bits);
                    owned =
                        mask_between(first - column, select(pads, per_word, end - column), bits);
                }
                output.store_bits(index, word, owned);
                index += lanes;
                source += lanes;
                column += comptime!(lanes as i32 * per_word);
            }
            start += comptime!(shape.units / lanes) * side;
        }
    }
}

/// The unit's place in its cube, with a bound that the compiler can see.
#[cube]
pub(crate) fn unit(#[comptime] shape: TileShape) -> u32 {
    UNIT_POS_X % comptime!(shape.units)
}

/// Where a word of a chunk lies in shared memory. The first words of all chunks come first, then
/// all second words, and so on. Neighbouring units, which read neighbouring chunks, thus read
/// neighbouring banks.
#[cube]
pub(crate) fn slot(chunk: u32, word: u32, #[comptime] shape: TileShape) -> usize {
    let mut place = chunk;
    if comptime!(shape.swizzle.is_some()) {
        place ^= (chunk >> comptime!(shape.swizzle.map_or(0, |words| words - shape.width.ilog2())))
            % BANKS;
    }
    (place + word * comptime!(shape.words / shape.width)) as usize
}

/// Where a word of the tile lies in shared memory.
#[cube]
pub(crate) fn word_slot(word: u32, #[comptime] shape: TileShape) -> usize {
    slot(word / comptime!(shape.width), word % comptime!(shape.width), shape)
}
