//! Some rows of a sparse matrix, by a list that the host has checked.
//!
//! For a dense result the scatter kernel does the work, in tiles that are one row high. With 3 tiles
//! to a row and the one pair `(7, 2)`, its cube 1 builds tile 22 of the matrix, and writes that as tile
//! 7 of the result. For a sparse result, [`copy_rows`] moves the entries.

use cubecl::prelude::*;

use crate::{
    CUBE_UNITS,
    fields::{element, ones, shift_of},
    number::Divisor,
    output::Output,
};

/// The rows that a scatter builds, if it does not build all.
#[derive(CubeLaunch, CubeType)]
pub struct Picks {
    /// A row of the matrix, and the row of the result that it becomes.
    pub(crate) pairs: ComptimeOption<Box<[Vector<u32, Const<2>>]>>,
    pub(crate) tiles_per_row: Divisor,
}

#[cube]
impl Picks {
    /// The number of a cube's tile in the stored tensor, and in the output.
    pub(crate) fn tiles(&self, cube: u32) -> (u32, u32) {
        let mut stored = cube;
        let mut written = cube;
        #[comptime]
        match &self.pairs {
            ComptimeOption::Some(pairs) => {
                let (pick, along) = self.tiles_per_row.div_mod(cube);
                let pair = pairs[pick as usize];
                stored = pair.extract(0usize) * self.tiles_per_row.get() + along;
                written = pair.extract(1usize) * self.tiles_per_row.get() + along;
            }
            ComptimeOption::None => {}
        }
        (stored, written)
    }
}

/// Each cube copies one of `count` rows. Its entry in `moves` has the row's first position among the
/// `keys`, its first in the result, its length, and the key of its column 0. A value is `parts`
/// elements of `bits`.
#[cube(launch_unchecked)]
pub fn copy_rows(
    keys: &[u32],
    data: &[u32],
    moves: &[Vector<u32, Const<4>>],
    count: u32,
    indices: &mut [u32],
    values: &mut Output,
    #[comptime] bits: u32,
    #[comptime] parts: u32,
) {
    if CUBE_POS as u32 >= count {
        terminate!();
    }
    let row = moves[CUBE_POS];
    let mut entry = UNIT_POS_X;
    while entry < row.extract(2usize) {
        let (from, to) = (row.extract(0usize) + entry, row.extract(1usize) + entry);
        indices[to as usize] = keys[from as usize] - row.extract(3usize);
        #[unroll]
        for part in 0..parts {
            let (value, place) = (element(data, from * parts + part, bits), to * parts + part);
            let shift = shift_of(place, bits);
            let mask = comptime!(ones(bits)).runtime() << shift;
            values.store_bits(place / comptime!(32 / bits), value << shift, mask);
        }
        entry += CUBE_UNITS;
    }
}
