//! Dense storage across its order, as in a transpose.
//!
//! Copied element by element, either each read or each write would touch another memory line. So the
//! view is cut into squares. A square's columns, which lie together in the source, are copied to a small
//! buffer that stays in the cache, and its rows are then written from there.

use rayon::prelude::*;

use super::SharedOutput;
use crate::{
    Strided,
    format::bits,
    layout::{count, grid_shape},
};

/// Narrower squares cost more to set up than they save.
const LEAST_SIDE: u64 = 8;
/// The elements that are worth a thread.
const PART: u64 = 1 << 17;
/// A side of a square spans eight memory lines, so that the processor fetches the next ones early.
const SIDE_BITS: u64 = 4096;
/// The processor does not foresee writes that are a whole row apart, so they are announced.
const ROWS_AHEAD: usize = 4;
/// The buffer's columns have a memory line between them. A power of two apart, they would compete for
/// the same few places in the cache.
const GAP_BITS: usize = 512;
/// Wide elements get a longer side, to spread the cost of a square, and narrow ones a shorter side, so
/// that the square stays in the cache.
const SIDES: std::ops::RangeInclusive<u64> = 64..=256;

/// A view whose columns, not its rows, lie together in the source.
pub(super) struct Squares {
    view: Strided,
    /// The axis along which the source is contiguous.
    down: usize,
}

impl Squares {
    pub fn of(view: Strided) -> Option<Self> {
        let last = view.shape.len() - 1;
        let down = (0..last).find(|&axis| view.strides[axis].abs() == 1)?;
        let is_wide = view.shape[down].min(view.shape[last]) >= LEAST_SIDE;
        (is_wide && view.strides[last].abs() > 1).then_some(Self { view, down })
    }

    /// For a window of the same view, however narrow.
    pub fn part(&self, view: Strided) -> Self {
        Self { view, down: self.down }
    }

    /// Writes the view from element `start` of the output on, where its axes have these `pitches`.
    pub fn copy(&self, values: &[u8], (start, pitches): (usize, &[u64]), output: &SharedOutput) {
        let (Strided { shape, strides, offset }, down) = (&self.view, self.down);
        let (last, bits) = (shape.len() - 1, output.bits);
        let side = (SIDE_BITS / bits as u64).clamp(*SIDES.start(), *SIDES.end());
        let mut block = vec![1; shape.len()];
        (block[down], block[last]) = (side.min(shape[down]), side.min(shape[last]));
        let (grid, pitch) = (grid_shape(shape, &block), block[down] as usize + GAP_BITS / bits);
        let copy_square = |columns: &mut Vec<u8>, square: usize| {
            let (mut rest, mut from, mut to) = (square as u64, *offset as i64, start);
            let (mut height, mut width) = (0, 0);
            for axis in (0..=last).rev() {
                let corner = rest % grid[axis] * block[axis];
                rest /= grid[axis];
                from += corner as i64 * strides[axis];
                to += (corner * pitches[axis]) as usize;
                let taken = block[axis].min(shape[axis] - corner) as usize;
                height = if axis == down { taken } else { height };
                width = if axis == last { taken } else { width };
            }
            let is_flipped = strides[down] < 0;
            let lowest = if is_flipped { from - (height as i64 - 1) } else { from };
            for column in 0..width {
                let from = (lowest + column as i64 * strides[last]) as usize;
                bits::copy(values, from, columns, column * pitch, height, bits);
            }
            for row in 0..height {
                let from = if is_flipped { height - 1 - row } else { row };
                let to = to + row * pitches[down] as usize;
                if row + ROWS_AHEAD < height {
                    output.prefetch(to + ROWS_AHEAD * pitches[down] as usize, width);
                }
                // SAFETY: squares do not overlap, and the caller has the view's place to itself.
                unsafe { output.copy_strided(columns, from, pitch as isize, to, width) };
            }
        };
        let (squares, area) = (0..count(&grid) as usize, block[down] * block[last]);
        let buffer = || vec![0; (pitch * block[last] as usize * bits).div_ceil(8)];
        if count(shape) <= PART.into() {
            let mut columns = buffer();
            return squares.for_each(|square| copy_square(&mut columns, square));
        }
        let squares = squares.into_par_iter().with_min_len((PART / area) as usize);
        squares.for_each_init(buffer, copy_square);
    }
}
