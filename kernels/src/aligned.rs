//! A short way through the gather kernel, for dequantizing whole rows.
//!
//! In most quantized tensors each chunk of the output is one run, whose codes start on a word or on a
//! like part of one, and share their operands. Nothing then needs shifting or masking, and a unit can
//! have the loads of all its chunks under way before it computes any. With 4-bit codes in groups of
//! 32 and a 16-bit output, chunk 5 takes word 5 of the codes and scale 1.

use cubecl::prelude::*;

use crate::{
    CUBE_UNITS,
    fields::element,
    formula::NOTHING_NOTED,
    index::Lists,
    output::Output,
    source::{Operands, Source},
};

/// Writes the unit's `chunks` of four words, from `first` on, as far as they are before `end`. The
/// launch starts at element `margin`. Gives false if a value needs the general way, as one does that
/// is out of range.
#[cube]
#[expect(clippy::too_many_arguments, reason = "kernels pass their context by hand")]
pub(crate) fn dequantize_aligned(
    source: &Source,
    operands: &Operands,
    lists: &Lists,
    margin: u32,
    first: u32,
    end: u32,
    output: &mut Output,
    #[comptime] chunks: u32,
) -> bool {
    let formula = comptime!(operands.decoder.formula);
    let size = comptime!(128 / formula.values.bits);
    let unit_bits = comptime!((size * source.bits).min(32));
    let code_words = comptime!((size * source.bits).div_ceil(32) as usize);
    let parts = comptime!(formula.count());

    // Each chunk has its words of codes here, and then an element of each operand.
    let each = comptime!(code_words + parts - 1);
    let mut loaded = Array::<u32>::new(comptime!(chunks as usize * each));
    #[unroll]
    for ahead in 0..chunks {
        let column = (first + comptime!(ahead * CUBE_UNITS)).min(end - 1) * size - margin;
        let start = comptime!(ahead as usize * each);
        let position = source.find(lists, 0u32, column).position;
        #[unroll]
        for word in 0..code_words {
            let place = position / comptime!(unit_bits / source.bits) + comptime!(word as u32);
            loaded[comptime!(start + word)] = element(&source.data, place, unit_bits);
        }
        #[unroll]
        for index in 0..comptime!(parts - 1) {
            let operand = &operands.operands[index];
            loaded[comptime!(start + code_words + index)] =
                operand.source.dense_element(lists, column);
        }
    }

    let mut all_right = true;
    #[unroll]
    for ahead in 0..chunks {
        let start = comptime!(ahead as usize * each);
        let mut codes = Array::<u32>::new(code_words);
        #[unroll]
        for word in 0..code_words {
            codes[word] = loaded[comptime!(start + word)];
        }
        let mut numbers = Array::<u32>::new(parts);
        #[unroll]
        for part in 1..parts {
            numbers[part] = loaded[comptime!(start + code_words + part - 1)];
        }
        let mut least = NOTHING_NOTED.runtime();
        let mut words = Array::<u32>::new(4usize);
        operands.decoder.decode_operands(&mut numbers, &mut least, 0usize, false);
        let right = operands.quickly(&codes, &numbers, &mut least, &mut words, size, source.bits);
        all_right = all_right
            && right
            && !operands.needs_integers(&codes, least, comptime!(code_words as u32));
        let chunk = first + comptime!(ahead * CUBE_UNITS);
        if chunk < end {
            output.store(chunk, &words);
        }
    }
    all_right
}
