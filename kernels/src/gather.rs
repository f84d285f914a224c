//! The general kernel: each unit finds the elements of one chunk of the output, a run at a time.

use cubecl::prelude::*;

use crate::{
    CUBE_UNITS,
    fields::{element, mask_between, ones, reversed, word_from},
    float::{Dequantization, dequantize, dequantize_ordinary, is_ordinary},
    index::{Program, lower_bound},
    number::{Divisor, Number},
    output::{FAULT_VALUE_RANGE, Output},
};

/// The chunks of one cube. Two for each unit halve the cost of loading the arguments.
pub const CUBE_CHUNKS: u32 = 2 * CUBE_UNITS;

/// How the position moves from one element of a run to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Step {
    /// By 1.
    Forward,
    /// By -1.
    Backward,
    /// Not at all.
    Constant,
    /// By any other stride.
    Strided,
    /// Every run is one element.
    Single,
}

/// The keys of a sparse tensor's blocks.
#[derive(CubeLaunch, CubeType)]
pub struct Keys {
    pub(crate) keys: Box<[u32]>,
    pub(crate) count: u32,
    pub(crate) block_size: Number,
}

/// Stored elements, and where each output element is among them.
#[derive(CubeLaunch, CubeType)]
pub struct Source {
    pub(crate) data: Box<[u32]>,
    pub(crate) keys: ComptimeOption<Keys>,
    pub(crate) layout: Program,
    pub(crate) stride: Number,
    #[cube(comptime)]
    pub(crate) step: Step,
    #[cube(comptime)]
    pub(crate) bits: u32,
}

#[cube]
impl Source {
    /// Reads `count` elements as if the run through (`row`, `column`) began `skipped` earlier.
    /// Gives whether the run is stored, and its length from (`row`, `column`) on.
    fn read(
        &self,
        row: u32,
        column: u32,
        skipped: u32,
        words: &mut Array<u32>,
        #[comptime] count: u32,
    ) -> (bool, u32) {
        let (key, offset, length) = self.layout.run(row, column);
        let mut start = offset - skipped * self.stride.get();
        let mut stored = true;
        #[comptime]
        match &self.keys {
            ComptimeOption::Some(keys) => {
                let block = lower_bound(&keys.keys, keys.count, key);
                stored = block < keys.count && element(&keys.keys, block, 32u32) == key;
                start += block * keys.block_size.get();
            }
            ComptimeOption::None => {}
        }
        let step = comptime!(self.step);
        let bits = comptime!(self.bits);
        let per_word = comptime!(32 / bits);
        #[unroll]
        for index in 0..comptime!(count.div_ceil(per_word)) {
            let first = comptime!(index * per_word);
            let mut word = 0u32;
            if comptime!(step == Step::Forward) {
                word = word_from(&self.data, start + first, bits);
            } else if comptime!(step == Step::Backward) {
                word = reversed(
                    word_from(&self.data, start - comptime!(first + per_word - 1), bits),
                    bits,
                );
            } else if comptime!(step == Step::Strided) {
                #[unroll]
                for place in 0..comptime!(per_word.min(count)) {
                    let position = start + comptime!(first + place) * self.stride.get();
                    word |= element(&self.data, position, bits) << comptime!(place * bits);
                }
            } else {
                word = element(&self.data, start, bits) * comptime!(u32::MAX / ones(bits));
            }
            words[comptime!(index as usize)] = word;
        }
        (stored, if comptime!(step == Step::Single) { 1u32.runtime() } else { length })
    }
}

/// What the stored elements are combined with.
#[derive(CubeLaunch, CubeType)]
pub enum Second {
    /// They are copied as they are.
    Nothing,
    /// The other triangle, and a program whose offset is negative in it.
    Mirror(Source, Program),
    /// The scales, and a word for faults.
    Scales(Source, Box<[Atomic<u32>]>),
}

/// The part of the output that one launch writes: `count` elements after the first `lead`.
#[derive(CubeLaunch, CubeType)]
pub struct Rows {
    pub(crate) lead: Number,
    pub(crate) count: u32,
    pub(crate) columns: u32,
    /// The elements from row to row, if that is more than `columns`. The padding is zero.
    pub(crate) pitch: ComptimeOption<Divisor>,
}

/// Writes chunks of `width` words. Word `k` of what is not stored is `fill[k % 4]`.
#[cube(launch_unchecked)]
pub fn gather(
    values: Source,
    second: Second,
    rows: Rows,
    fill: Sequence<Number>,
    output: &mut Output,
    #[comptime] formats: Option<Dequantization>,
    #[comptime] width: usize,
) {
    let bits = comptime!(formats.map_or(values.bits, |formats| formats.values.bits));
    let size = comptime!(width as u32 * 32 / bits);
    let mut chunk = rows.lead.get() / size + CUBE_POS as u32 * CUBE_CHUNKS + UNIT_POS_X;
    let end = (chunk + CUBE_CHUNKS).min((rows.lead.get() + rows.count).div_ceil(size));
    while chunk < end {
        write_chunk(&values, &second, &rows, &fill, output, chunk, formats, width);
        chunk += CUBE_UNITS;
    }
}

#[cube]
#[expect(clippy::too_many_arguments, reason = "kernels pass their context by hand")]
fn write_chunk(
    values: &Source,
    second: &Second,
    rows: &Rows,
    fill: &Sequence<Number>,
    output: &mut Output,
    chunk: u32,
    #[comptime] formats: Option<Dequantization>,
    #[comptime] width: usize,
) {
    let bits = comptime!(formats.map_or(values.bits, |formats| formats.values.bits));
    let per_word = comptime!(32 / bits);
    let size = comptime!(width as u32 * per_word);
    let (first, lead) = (chunk * size, rows.lead.get());
    let mut done = lead.max(first) - first;
    let stop = (lead + rows.count - first).min(size);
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
        let mut column = first + done - lead;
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
        let (stored, length) = read_run(values, second, row, column, done, &mut run, formats, size);
        let row_end = done + rows.columns - column;
        let next = (done + length.min(size)).min(row_end).min(stop);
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
        done =
            select(next == row_end, (next + comptime!(per_word - 1)) / per_word * per_word, next);
    }
    output.store(chunk, &words);
}

/// Word `index` of a buffer that holds only the fill.
#[cube]
pub(crate) fn fill_word(fill: &Sequence<Number>, index: u32) -> u32 {
    let odd = index % 2 == 1;
    let mut words = Array::<u32>::new(4usize);
    #[unroll]
    for word in 0..4usize {
        let number = &fill[word];
        words[word] = number.get();
    }
    select(index % 4 < 2, select(odd, words[1], words[0]), select(odd, words[3], words[2]))
}

#[cube]
#[expect(clippy::too_many_arguments, reason = "kernels pass their context by hand")]
fn read_run(
    values: &Source,
    second: &Second,
    row: u32,
    column: u32,
    skipped: u32,
    words: &mut Array<u32>,
    #[comptime] formats: Option<Dequantization>,
    #[comptime] size: u32,
) -> (bool, u32) {
    match second {
        Second::Nothing => values.read(row, column, skipped, words, size),
        Second::Mirror(mirror, triangle) => {
            let (_, side, _) = triangle.run(row, column);
            let stored = if i32::reinterpret(side) >= 0 {
                let (found, _) = values.read(row, column, skipped, words, size);
                found
            } else {
                let (found, _) = mirror.read(row, column, skipped, words, size);
                found
            };
            (stored, 1u32.runtime())
        }
        Second::Scales(source, faults) => {
            let formats = comptime!(formats.expect("scales come with formats"));
            let mut codes =
                Array::<u32>::new(comptime!((size * formats.codes.bits).div_ceil(32) as usize));
            let mut scales =
                Array::<u32>::new(comptime!((size * formats.scales.bits).div_ceil(32) as usize));
            let shared = comptime!(matches!(source.step, Step::Constant | Step::Single));
            let (stored, run) = values.read(row, column, skipped, &mut codes, size);
            let (_, same) = source.read(row, column, skipped, &mut scales, size);
            let length = run.min(same);
            let overflows = dequantize_chunk(&codes, &scales, words, formats, size, shared);
            if stored
                && overflows != 0
                && (overflows >> skipped).trailing_zeros() < length.min(size)
            {
                faults[0].fetch_or(FAULT_VALUE_RANGE);
            }
            (stored, length)
        }
    }
}

/// Fills `words` with `size` values, and gives a bit for each that is out of range.
#[cube]
fn dequantize_chunk(
    codes: &Array<u32>,
    scales: &Array<u32>,
    words: &mut Array<u32>,
    #[comptime] formats: Dequantization,
    #[comptime] size: u32,
    #[comptime] one_scale: bool,
) -> u32 {
    let distinct = comptime!(if one_scale { 1 } else { size });
    let mut ordinary = true;
    #[unroll]
    for index in 0..distinct {
        ordinary =
            ordinary && is_ordinary(field(scales, index, comptime!(formats.scales.bits)), formats);
    }
    let mut overflows = 0u32;
    // The second pass is compiled without the rare cases of the first.
    #[unroll]
    for pass in 0..2u32 {
        if ordinary == comptime!(pass == 1).runtime() {
            #[unroll]
            for index in 0..size {
                let code = field(codes, index, comptime!(formats.codes.bits));
                let scale =
                    field(scales, comptime!(index % distinct), comptime!(formats.scales.bits));
                let value = if comptime!(pass == 1) {
                    dequantize_ordinary(code, scale, formats)
                } else {
                    let (value, overflow) = dequantize(code, scale, formats);
                    overflows |= select(overflow, comptime!(1u32 << index), 0u32);
                    value
                };
                let bit = comptime!(index * formats.values.bits);
                let word = comptime!(bit as usize / 32);
                words[word] = if comptime!(bit % 32 == 0) {
                    value
                } else {
                    words[word] | (value << comptime!(bit % 32))
                };
            }
        }
    }
    overflows
}

#[cube]
fn field(words: &Array<u32>, #[comptime] index: u32, #[comptime] bits: u32) -> u32 {
    (words[comptime!((index * bits / 32) as usize)] >> comptime!(index * bits % 32))
        & comptime!(ones(bits))
}
