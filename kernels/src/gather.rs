//! The general kernel: each unit finds the elements of one *chunk* of the output, a run at a time.
//!
//! A chunk is the 16 bytes, or the one word, that a unit stores at once. A *run* is as many of its
//! elements as lie evenly spaced in the stored data. Say that the output is the first 6 columns of
//! a matrix with 10, and a chunk has 4 elements. Chunk 1 is then two runs:
//!
//! ```text
//! output element   4  5 |  6  7
//! stored position  4  5 | 10 11
//! ```
//!
//! For each run the unit reads a whole chunk's worth of elements, `4 5 6 7` and then `8 9 10 11`,
//! and keeps the part that belongs to the run. So no element is ever shifted into place.

use cubecl::prelude::*;

use crate::{
    CUBE_UNITS,
    across::Boxes,
    aligned::dequantize_aligned,
    fields::{mask_between, pick},
    index::{KernelProgram, Lists},
    number::{Divisor, Number},
    output::Output,
    source::{Operands, Source},
};

/// What the stored elements are combined with.
#[derive(CubeLaunch, CubeType)]
#[allow(clippy::large_enum_variant, reason = "it exists only while a kernel is traced")]
pub enum Second {
    /// They are copied as they are.
    Nothing,
    /// The other triangle, and a program whose offset is negative in it.
    Mirror(Source, KernelProgram),
    /// The operands with which they are codes.
    Formula(Operands),
}

/// The part of the output that one launch writes: `count` elements after the first `margin`.
#[derive(CubeLaunch, CubeType)]
pub struct Rows {
    pub(crate) margin: Number,
    pub(crate) count: u32,
    pub(crate) columns: u32,
    /// The elements from row to row, if that is more than `columns`. The padding is zero.
    pub(crate) pitch: ComptimeOption<Divisor>,
    /// The chunks of each unit.
    #[cube(comptime)]
    pub(crate) chunks: u32,
    /// Whether each chunk is one run of dense codes that share their operands, and starts where a
    /// chunk's worth of codes does.
    #[cube(comptime)]
    pub(crate) aligned: bool,
    /// For the codes of a transposed matrix. A unit's chunks then lie below each other.
    pub(crate) boxes: ComptimeOption<Boxes>,
}

/// Writes chunks of `width` words, with elements of `bits`. Word `k` of what is not stored is `fill[k % 4]`.
#[cube(launch_unchecked)]
pub fn gather(
    values: Source,
    second: Second,
    lists: Lists,
    rows: Rows,
    fill: Sequence<Number>,
    output: &mut Output,
    #[comptime] bits: u32,
    #[comptime] width: usize,
) {
    let size = comptime!(width as u32 * 32 / bits);
    let margin = rows.margin.get();
    #[comptime]
    match &rows.boxes {
        ComptimeOption::Some(boxes) => {
            let (first, mut left) = boxes.share();
            if left == boxes.shape.height {
                let done = write_box(&values, &second, &lists, boxes, margin, first, output);
                left = select(done, 0u32, left);
            }
            for row in 0..left {
                let chunk = (margin + first + row * boxes.columns).div_ceil(size);
                write_chunk(&values, &second, &lists, &rows, &fill, output, chunk, bits, width);
            }
        }
        ComptimeOption::None => {
            let cube_chunks = comptime!(rows.chunks * CUBE_UNITS);
            let mut chunk = margin / size + CUBE_POS as u32 * cube_chunks + UNIT_POS_X;
            let end = (chunk + cube_chunks).min((margin + rows.count).div_ceil(size));
            let done = write_aligned(&values, &second, &lists, &rows, chunk, end, output);
            chunk = select(done, end, chunk);
            while chunk < end {
                write_chunk(&values, &second, &lists, &rows, &fill, output, chunk, bits, width);
                chunk += CUBE_UNITS;
            }
        }
    }
}

/// Whether the unit's box, from element `first` on, could be written the short way.
#[cube]
fn write_box(
    values: &Source,
    second: &Second,
    lists: &Lists,
    boxes: &Boxes,
    margin: u32,
    first: u32,
    output: &mut Output,
) -> bool {
    match second {
        Second::Formula(operands) => {
            boxes.dequantize(values, operands, lists, margin, first, output)
        }
        Second::Nothing => false.runtime(),
        Second::Mirror(_mirror, _triangle) => false.runtime(),
    }
}

/// The same for the unit's chunks of whole rows, from chunk `first` on.
#[cube]
fn write_aligned(
    values: &Source,
    second: &Second,
    lists: &Lists,
    rows: &Rows,
    first: u32,
    end: u32,
    output: &mut Output,
) -> bool {
    let (margin, chunks) = (rows.margin.get(), comptime!(rows.chunks));
    match second {
        Second::Formula(operands) => {
            let mut done = false;
            if comptime!(rows.aligned) {
                done =
                    dequantize_aligned(values, operands, lists, margin, first, end, output, chunks);
            }
            done
        }
        Second::Nothing => false.runtime(),
        Second::Mirror(_mirror, _triangle) => false.runtime(),
    }
}

#[cube]
#[expect(clippy::too_many_arguments, reason = "kernels pass their context by hand")]
fn write_chunk(
    values: &Source,
    second: &Second,
    lists: &Lists,
    rows: &Rows,
    fill: &Sequence<Number>,
    output: &mut Output,
    chunk: u32,
    #[comptime] bits: u32,
    #[comptime] width: usize,
) {
    let per_word = comptime!(32 / bits);
    let size = comptime!(width as u32 * per_word);
    let (first, margin) = (chunk * size, rows.margin.get());
    // The launch has the chunk's elements from `done` up to `stop`.
    let mut done = margin.max(first) - first;
    let stop = (margin + rows.count - first).min(size);
    let mut words = Array::<u32>::new(width);
    #[unroll]
    for word in 0..width {
        words[word] = 0;
    }
    // Launches run in turn, so a chunk that two of them share needs no atomics.
    if done > 0 {
        output.load(chunk, &mut words);
    }
    while done < stop {
        let mut row = 0u32;
        let mut column = first + done - margin;
        #[comptime]
        match &rows.pitch {
            ComptimeOption::Some(pitch) => {
                let (quotient, remainder) = pitch.div_mod(column);
                row = quotient;
                column = remainder;
            }
            ComptimeOption::None => {}
        }
        let mut run = Array::<u32>::new(width);
        let row_end = done + rows.columns - column;
        let wanted = row_end.min(stop) - done;
        let (stored, length) =
            read_run(values, second, lists, row, column, done, wanted, &mut run, size);
        let next = done + length.min(wanted);
        #[unroll]
        for word in 0..width {
            let absent = fill_word(fill, chunk * comptime!(width as u32) + comptime!(word as u32));
            run[word] = select(stored, run[word], absent);
        }
        if next - done == size {
            #[unroll]
            for word in 0..width {
                words[word] = run[word];
            }
        } else {
            #[unroll]
            for word in 0..width {
                let before = comptime!((word as u32 * per_word) as i32);
                let mask = mask_between(done as i32 - before, next as i32 - before, bits);
                words[word] = (words[word] & mask_between(0i32, done as i32 - before, bits))
                    | (run[word] & mask);
            }
        }
        // The next row starts in a new word, if rows are padded.
        done =
            select(next == row_end, (next + comptime!(per_word - 1)) / per_word * per_word, next);
    }
    output.store(chunk, &words);
}

/// Word `index` of a buffer that holds only the fill.
#[cube]
pub(crate) fn fill_word(fill: &Sequence<Number>, index: u32) -> u32 {
    let mut words = Vector::<u32, Const<4>>::empty();
    #[unroll]
    for word in 0..4usize {
        let number = &fill[word];
        words.insert(word, number.get());
    }
    pick(words, index % 4)
}

/// Reads `size` elements, of which those from `skipped` on start at (`row`, `column`), and at most
/// `wanted` lie in the output. Gives whether they are stored, and the length of their run.
#[cube]
#[expect(clippy::too_many_arguments, reason = "kernels pass their context by hand")]
fn read_run(
    values: &Source,
    second: &Second,
    lists: &Lists,
    row: u32,
    column: u32,
    skipped: u32,
    wanted: u32,
    words: &mut Array<u32>,
    #[comptime] size: u32,
) -> (bool, u32) {
    match second {
        Second::Nothing => {
            let found = values.find(lists, row, column);
            values.read(found.position, skipped, words, size);
            (found.stored, found.length)
        }
        Second::Mirror(mirror, triangle) => {
            let (_, side, _) = triangle.run(lists, row, column);
            let stored = if i32::reinterpret(side) >= 0 {
                let found = values.find(lists, row, column);
                values.read(found.position, skipped, words, size);
                found.stored
            } else {
                let found = mirror.find(lists, row, column);
                mirror.read(found.position, skipped, words, size);
                found.stored
            };
            // The next element may lie across the diagonal.
            (stored, 1u32.runtime())
        }
        Second::Formula(operands) => {
            operands.dequantize(values, lists, row, column, skipped, wanted, words, size)
        }
    }
}
