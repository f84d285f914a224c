//! A box of the output that one cube builds in shared memory, and then writes out in order.

use cubecl::{prelude::*, std::FastDivmod};

use crate::{
    CUBE_UNITS,
    fields::{funnel, mask_between, shift_of},
    output::Output,
};

/// How the output is cut along one axis. Tile `t` starts at coordinate `t * take - offset`.
#[derive(CubeLaunch, CubeType)]
pub struct TileAxis {
    pub tiles: FastDivmod<u32>,
    pub divisor: FastDivmod<u32>,
    pub take: u32,
    pub offset: u32,
    pub extent: u32,
    pub stride: u32,
}

/// The structure of a tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TileShape {
    /// The words of shared memory, a power of two.
    pub words: u32,
    /// The words of a chunk of the output.
    pub width: u32,
    /// The bits of an output element.
    pub bits: u32,
    /// Whether rows can start or end inside a word.
    pub ragged: bool,
    /// Spreads words that are `2^swizzle` apart over the banks.
    pub swizzle: Option<u32>,
}

/// The tiles of a launch. An element's *local* index is row-major in its tile.
#[derive(CubeLaunch, CubeType)]
pub struct Tiles {
    /// Innermost first.
    pub axes: Sequence<TileAxis>,
    pub count: u32,
    pub elements: u32,
    /// The elements of the output before this launch's first.
    pub lead: u32,
    /// The words that one row of a ragged tile can touch.
    pub row_words: FastDivmod<u32>,
    /// Whether a row's last word is padded with zeros.
    pub padded: u32,
    #[cube(comptime)]
    pub shape: TileShape,
}

#[cube]
impl Tiles {
    /// The coordinates of a tile's first element, which wrap around if they are negative.
    pub fn corner(&self, tile: u32) -> Array<u32> {
        let rank = self.axes.len().comptime();
        let mut corner = Array::<u32>::new(rank);
        let mut rest = tile;
        #[unroll]
        for index in 0..rank {
            let axis = &self.axes[index];
            let (quotient, along) = axis.tiles.div_mod(rest);
            rest = quotient;
            corner[index] = along * axis.take - axis.offset;
        }
        corner
    }

    /// The coordinates of an element, and whether it is in the output along the axes from `first` on.
    pub fn locate(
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
            let mut digit = rest;
            if comptime!(index + 1 < rank) {
                let (quotient, remainder) = axis.divisor.div_mod(rest);
                rest = quotient;
                digit = remainder;
            }
            coordinates[index] = corner[index] + digit;
            if comptime!(index >= first) {
                inside = inside && coordinates[index] < axis.extent;
            }
        }
        (coordinates, inside)
    }

    fn position(&self, coordinates: &Array<u32>) -> u32 {
        let mut position = self.lead + coordinates[0];
        #[unroll]
        for index in 1..self.axes.len() {
            let axis = &self.axes[index];
            position += coordinates[index] * axis.stride;
        }
        position
    }

    /// Copies the tile to the output.
    pub fn write(&self, corner: &Array<u32>, tile: &[Atomic<u32>], output: &mut Output) {
        let shape = comptime!(self.shape);
        if comptime!(shape.ragged) {
            self.write_ragged(corner, tile, output);
        } else {
            let size = comptime!(shape.width * 32 / shape.bits);
            #[unroll]
            for round in 0..comptime!(shape.words / shape.width / CUBE_UNITS) {
                let chunk = UNIT_POS + comptime!(round * CUBE_UNITS);
                let (coordinates, inside) = self.locate(corner, chunk * size, 0usize);
                let mut words = Array::<u32>::new(comptime!(shape.width as usize));
                #[unroll]
                for word in 0..comptime!(shape.width) {
                    words[comptime!(word as usize)] =
                        tile[slot(chunk * comptime!(shape.width) + word, shape)].load();
                }
                if inside && chunk * size < self.elements {
                    output.store(self.position(&coordinates) / size, &words);
                }
            }
        }
    }

    fn write_ragged(&self, corner: &Array<u32>, tile: &[Atomic<u32>], output: &mut Output) {
        let shape = comptime!(self.shape);
        let bits = comptime!(shape.bits);
        let per_word = comptime!(32 / bits);
        let axis = &self.axes[0];
        let left = i32::reinterpret(corner[0]);
        let row_end = axis.extent as i32 - left;
        let (first, end) = ((0 - left).max(0), row_end.min(axis.take as i32));
        let mut task = UNIT_POS;
        loop {
            let (row, along) = self.row_words.div_mod(task);
            if row * axis.take >= self.elements {
                break;
            }
            let (coordinates, inside) = self.locate(corner, row * axis.take, 1usize);
            let origin = self.position(&coordinates);
            let index = (origin + first as u32) / per_word + along;
            let column = i32::reinterpret(index * per_word - origin);
            if inside && column < end && first < end {
                let local = row * axis.take + u32::reinterpret(column);
                let low = tile[slot((local / per_word) % comptime!(shape.words), shape)].load();
                let high =
                    tile[slot((local / per_word + 1) % comptime!(shape.words), shape)].load();
                let word = funnel(low, high, shift_of(local, bits))
                    & mask_between(first - column, end - column, bits);
                let owned = select(
                    self.padded != 0 && end == row_end,
                    comptime!(per_word as i32),
                    end - column,
                );
                output.store_bits(index, word, mask_between(first - column, owned, bits));
            }
            task += CUBE_UNITS;
        }
    }
}

/// Where word `word` of a tile lies in shared memory. The words of a chunk lie in separate planes,
/// so that neighbouring units read neighbouring banks.
#[cube]
pub fn slot(word: u32, #[comptime] shape: TileShape) -> usize {
    let mut slot = word / comptime!(shape.width)
        + word % comptime!(shape.width) * comptime!(shape.words / shape.width);
    if comptime!(shape.swizzle.is_some()) {
        slot ^= (word >> comptime!(shape.swizzle.unwrap_or(0))) % 32;
    }
    slot as usize
}
