//! Reading runs of stored elements for the gather kernel, as they are or through a formula.
//!
//! A layout turns an output element into a key and an offset. With the stored keys `[1, 4, 7]` and blocks
//! of 16, key 4 and offset 3 are position 19, in the second block. No block has key 5, so that gets the fill.

use cubecl::prelude::*;

use crate::{
    fields::{element, field, ones, reversed, word_from},
    float::narrow,
    formula::{Decoder, NOTHING_NOTED, is_ordinary, is_tiny, ordinary_product},
    index::{KernelProgram, Lists, lower_bound},
    number::Number,
    ptx,
};

/// How the position moves from one element of a run to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Motion {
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
    pub(crate) layout: KernelProgram,
    pub(crate) stride: Number,
    #[cube(comptime)]
    pub(crate) step: Motion,
    #[cube(comptime)]
    pub(crate) bits: u32,
}

/// Where an output element is stored.
#[derive(CubeType)]
pub(crate) struct Found {
    pub(crate) stored: bool,
    /// Its block among the stored ones.
    pub(crate) block: u32,
    /// Its place in the data.
    pub(crate) position: u32,
    /// The elements of its run, from it on.
    pub(crate) length: u32,
}

#[cube]
impl Source {
    /// What a dense source has for this element of the launch.
    pub(crate) fn dense_element(&self, lists: &Lists, index: u32) -> u32 {
        element(&self.data, self.find(lists, 0u32, index).position, comptime!(self.bits))
    }

    /// Looks up the output element at (`row`, `column`).
    pub(crate) fn find(&self, lists: &Lists, row: u32, column: u32) -> Found {
        let (key, offset, run) = self.layout.run(lists, row, column);
        let mut position = offset;
        let mut block = 0u32;
        let mut stored = true;
        #[comptime]
        match &self.keys {
            ComptimeOption::Some(keys) => {
                block = lower_bound(&keys.keys, keys.count, key);
                stored = block < keys.count && element(&keys.keys, block, 32u32) == key;
                position += block * keys.block_size.get();
            }
            ComptimeOption::None => {}
        }
        let length = if comptime!(self.step == Motion::Single) { 1u32.runtime() } else { run };
        Found { stored, block, position, length }
    }

    /// Reads `count` elements as if the run through `position` began `skipped` elements earlier.
    /// The caller keeps only those of the real run, which then already lie where it needs them.
    pub(crate) fn read(
        &self,
        position: u32,
        skipped: u32,
        words: &mut Array<u32>,
        #[comptime] count: u32,
    ) {
        let start = position - skipped * self.stride.get();
        let step = comptime!(self.step);
        let bits = comptime!(self.bits);
        let per_word = comptime!(32 / bits);
        #[unroll]
        for index in 0..comptime!(count.div_ceil(per_word)) {
            let first = comptime!(index * per_word);
            let mut word = 0u32;
            if comptime!(step == Motion::Forward) {
                word = word_from(&self.data, start + first, bits);
            } else if comptime!(step == Motion::Backward) {
                let lowest = start - comptime!(first + per_word - 1);
                word = reversed(word_from(&self.data, lowest, bits), bits);
            } else if comptime!(step == Motion::Strided) {
                #[unroll]
                for place in 0..comptime!(per_word.min(count)) {
                    let position = start + comptime!(first + place) * self.stride.get();
                    word |= element(&self.data, position, bits) << comptime!(place * bits);
                }
            } else {
                word = repeated(element(&self.data, start, bits), bits);
            }
            words[comptime!(index as usize)] = word;
        }
    }
}

/// A word with this element in every place.
#[cube]
fn repeated(element: u32, #[comptime] bits: u32) -> u32 {
    element * comptime!(u32::MAX / ones(bits))
}

/// One operand of a formula. It has no keys of its own, since its blocks are those of the codes.
#[derive(CubeLaunch, CubeType)]
pub struct Operand {
    pub(crate) source: Source,
    pub(crate) per_block: Number,
}

/// The parts of a formula after the codes.
#[derive(CubeLaunch, CubeType)]
pub struct Operands {
    pub(crate) operands: Sequence<Operand>,
    pub(crate) decoder: Decoder,
    /// Whether no operand changes within a run, so that each is decoded once for all its codes.
    #[cube(comptime)]
    pub(crate) shared: bool,
}

#[cube]
impl Operands {
    /// Fills `words` with the `size` values of a chunk, of which those from `skipped` on start at
    /// (`row`, `column`). Gives whether they are stored, and how many of them are right. A run may
    /// go on past the `wanted` values of the output, where nothing is at fault.
    #[expect(clippy::too_many_arguments, reason = "kernels pass their context by hand")]
    pub(crate) fn dequantize(
        &self,
        source: &Source,
        lists: &Lists,
        row: u32,
        column: u32,
        skipped: u32,
        wanted: u32,
        words: &mut Array<u32>,
        #[comptime] size: u32,
    ) -> (bool, u32) {
        let formula = comptime!(self.decoder.formula);
        let count = comptime!(formula.count());
        let distinct = comptime!(if self.shared { 1 } else { size });
        let found = source.find(lists, row, column);
        let code_words = comptime!((size * source.bits).div_ceil(32) as usize);
        let mut codes = Array::<u32>::new(code_words);
        source.read(found.position, skipped, &mut codes, size);

        // `numbers` has the parts of each distinct element, one element after the other.
        let mut numbers = Array::<u32>::new(comptime!(distinct as usize * count));
        let mut positions = Array::<u32>::new(count);
        let mut length = found.length;
        #[unroll]
        for part in 1..count {
            let operand = &self.operands[comptime!(part - 1)];
            let bits = comptime!(operand.source.bits);
            let own = operand.source.find(lists, row, column);
            positions[part] = own.position + found.block * operand.per_block.get();
            length = length.min(own.length);
            let mut elements =
                Array::<u32>::new(comptime!((distinct * bits).div_ceil(32) as usize));
            operand.source.read(positions[part], skipped, &mut elements, distinct);
            #[unroll]
            for index in 0..distinct {
                numbers[comptime!(index as usize * count + part)] = field(&elements, index, bits);
            }
        }

        let mut least = NOTHING_NOTED.runtime();
        #[unroll]
        for index in 0..distinct {
            let first = comptime!(index as usize * count);
            self.decoder.decode_operands(&mut numbers, &mut least, first, false);
        }
        let mut right = false;
        if comptime!(formula.ptx || formula.ordinary_scales().is_some()) {
            right = self.quickly(&codes, &numbers, &mut least, words, size, source.bits);
        }
        let mut overflows = 0u32;
        if !right {
            overflows =
                self.carefully(&codes, &numbers, &mut least, words, size, source.bits) >> skipped;
        }
        if comptime!(formula.can_be_tiny()) {
            let needs_integers = self.needs_integers(&codes, least, comptime!(code_words as u32));
            if needs_integers {
                positions[0] = found.position;
                overflows = self.evaluate_exactly(source, &positions, words, size);
                length = 1;
            }
        }
        if found.stored && overflows != 0 && overflows.trailing_zeros() < length.min(wanted) {
            self.decoder.report_overflow();
        }
        (found.stored, length)
    }

    /// Whether the device's own arithmetic may be wrong for a chunk, whose `least` number was noted.
    pub(crate) fn needs_integers(
        &self,
        codes: &Array<u32>,
        least: u32,
        #[comptime] code_words: u32,
    ) -> bool {
        let formula = comptime!(self.decoder.formula);
        // Blocks of zeros often have a tiny scale, and their products need no care.
        let mut has_codes = comptime!(u32::from(!formula.is_product())).runtime();
        #[unroll]
        for word in 0..comptime!(code_words as usize) {
            has_codes |= codes[word];
        }
        comptime!(formula.can_be_tiny()).runtime() && is_tiny(least) && has_codes != 0
    }

    /// The `f32` of code `index` of a chunk, whose operands are decoded in `numbers`.
    fn wide(
        &self,
        codes: &Array<u32>,
        numbers: &Array<u32>,
        least: &mut u32,
        #[comptime] index: u32,
        #[comptime] pitch: u32,
    ) -> u32 {
        let formula = comptime!(self.decoder.formula);
        let first = comptime!(if self.shared { 0 } else { index as usize * formula.count() });
        let code = field(codes, index, pitch);
        self.decoder.decode(code, numbers, least, first, 0usize, false)
    }

    /// The values of a chunk in the fewest instructions. Gives whether they are right and in range.
    /// Each of the `codes` takes `pitch` bits.
    pub(crate) fn quickly(
        &self,
        codes: &Array<u32>,
        numbers: &Array<u32>,
        least: &mut u32,
        words: &mut Array<u32>,
        #[comptime] size: u32,
        #[comptime] pitch: u32,
    ) -> bool {
        let formula = comptime!(self.decoder.formula);
        let values = comptime!(formula.values);
        let mut right = true;
        if comptime!(formula.ptx && values.bits == 16) {
            // Only an infinity or a NaN has an exponent that carries into the sign's bit when 1 is
            // added to it.
            let one = comptime!(0x0001_0001u32 << values.mantissa());
            let mut carries = 0u32;
            #[unroll]
            for pair in 0..comptime!(size / 2) {
                let low = self.wide(codes, numbers, least, comptime!(2 * pair), pitch);
                let high = self.wide(codes, numbers, least, comptime!(2 * pair + 1), pitch);
                let word = ptx::narrow_pair(low, high, comptime!(values.exponent));
                carries |= (word & comptime!(one * ones(values.exponent))) + one;
                words[comptime!(pair as usize)] = word;
            }
            right = carries & 0x8000_8000u32 == 0;
        } else if comptime!(formula.ordinary_scales().is_some()) {
            let scale = comptime!(formula.part(0).scale.unwrap_or(0));
            let distinct = comptime!(if self.shared { 1 } else { size });
            #[unroll]
            for index in 0..distinct {
                let own = numbers[comptime!(index as usize * formula.count() + scale)];
                right = right && is_ordinary(own, formula);
            }
            if right {
                #[unroll]
                for index in 0..size {
                    let own =
                        numbers[comptime!((index % distinct) as usize * formula.count() + scale)];
                    let code = field(codes, index, pitch);
                    set_field(words, ordinary_product(code, own, formula), index, values.bits);
                }
            }
        } else {
            right = self.carefully(codes, numbers, least, words, size, pitch) == 0;
        }
        right
    }

    /// The values of a chunk, whatever their size. Gives a bit for each that is out of range.
    fn carefully(
        &self,
        codes: &Array<u32>,
        numbers: &Array<u32>,
        least: &mut u32,
        words: &mut Array<u32>,
        #[comptime] size: u32,
        #[comptime] pitch: u32,
    ) -> u32 {
        let values = comptime!(self.decoder.formula.values);
        let mut overflows = 0u32;
        #[unroll]
        for index in 0..size {
            let (value, overflow) = narrow(self.wide(codes, numbers, least, index, pitch), values);
            overflows |= select(overflow, comptime!(1u32 << index), 0u32);
            set_field(words, value, index, values.bits);
        }
        overflows
    }

    /// Fills the chunk with the one value whose parts are at `positions`, computed in integers.
    /// Gives 1 if it is out of range.
    fn evaluate_exactly(
        &self,
        codes: &Source,
        positions: &Array<u32>,
        words: &mut Array<u32>,
        #[comptime] size: u32,
    ) -> u32 {
        let formula = comptime!(self.decoder.formula);
        let mut elements = Array::<u32>::new(comptime!(formula.count()));
        elements[0] = element(&codes.data, positions[0], comptime!(codes.bits));
        #[unroll]
        for part in 1..comptime!(formula.count()) {
            let operand = &self.operands[comptime!(part - 1)];
            elements[part] =
                element(&operand.source.data, positions[part], comptime!(operand.source.bits));
        }
        let mut least = NOTHING_NOTED.runtime();
        let (value, overflows) = self.decoder.value(&elements, &mut least, true);
        #[unroll]
        for word in 0..comptime!((size * formula.values.bits / 32) as usize) {
            words[word] = repeated(value, comptime!(formula.values.bits));
        }
        select(overflows, 1u32, 0u32)
    }
}

/// Writes element `index`. The elements of a word are written in order, and the first clears it.
#[cube]
fn set_field(words: &mut Array<u32>, value: u32, #[comptime] index: u32, #[comptime] bits: u32) {
    let word = comptime!((index * bits / 32) as usize);
    let shift = comptime!(index * bits % 32);
    words[word] = if comptime!(shift == 0) { value } else { words[word] | (value << shift) };
}
