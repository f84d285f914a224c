//! The buffer that a kernel writes, and the faults that it can report.
//!
//! A kernel cannot return an error. It sets a bit in a word of faults, which the host reads when it
//! waits for the result.

use cubecl::prelude::*;

/// A value to quantize is infinite or NaN.
pub const FAULT_NOT_FINITE: u32 = 1;

/// A dequantized value is out of its type's range.
pub const FAULT_VALUE_RANGE: u32 = 2;

/// Writes its arguments to the output, from word `first` on. It is for one unit.
#[cube(launch_unchecked)]
pub fn write_words(output: &mut [u32], first: u32, words: Sequence<u32>) {
    #[unroll]
    for index in 0..words.len() {
        output[first as usize + index] = words[index];
    }
}

/// The output, as *chunks*: of four words where everything is aligned, and of one otherwise.
#[derive(CubeLaunch, CubeType)]
pub enum Output {
    /// Chunks of four words.
    Vectors(Box<[Vector<u32, Const<4>>]>),
    /// Atomic, for the words that two tiles share.
    Words(Box<[Atomic<u32>]>),
}

#[cube]
impl Output {
    /// Writes a chunk.
    pub(crate) fn store(&mut self, chunk: u32, words: &Array<u32>) {
        match self {
            Output::Vectors(vectors) => {
                let mut vector = Vector::<u32, Const<4>>::empty();
                #[unroll]
                for word in 0..4usize {
                    vector.insert(word, words[word]);
                }
                vectors[chunk as usize] = vector;
            }
            Output::Words(all) => all[chunk as usize].store(words[0]),
        }
    }

    /// Reads a chunk.
    pub(crate) fn load(&mut self, chunk: u32, words: &mut Array<u32>) {
        match self {
            Output::Vectors(vectors) => {
                let vector = vectors[chunk as usize];
                #[unroll]
                for word in 0..4usize {
                    words[word] = vector.extract(word);
                }
            }
            Output::Words(all) => {
                words[0] = all[chunk as usize].load();
            }
        }
    }

    /// Raises one word to at least `value`.
    pub(crate) fn raise(&mut self, index: u32, value: u32) {
        match self {
            Output::Vectors(_) => {}
            Output::Words(all) => {
                // Looking first keeps the units of a large block from queueing at its one word.
                if value > all[index as usize].load() {
                    all[index as usize].fetch_max(value);
                }
            }
        }
    }

    /// Writes the bits of `mask` in one word, whose other bits may belong to other units.
    pub(crate) fn store_bits(&mut self, index: u32, word: u32, mask: u32) {
        match self {
            Output::Vectors(_) => {}
            Output::Words(all) => {
                if mask == 0xffff_ffffu32 {
                    all[index as usize].store(word);
                } else {
                    all[index as usize].fetch_and(mask ^ 0xffff_ffffu32);
                    all[index as usize].fetch_or(word);
                }
            }
        }
    }
}
