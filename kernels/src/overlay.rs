//! Two plain kernels for a matrix with next to nothing stored, whose keys are positions in the output.
//!
//! One writes the fill everywhere, and the other each entry over it: the keys `[3, 20]` put the two values
//! at elements 3 and 20. Memory is quickest when it only writes, so this beats tiles, which read as they
//! go. But each entry lands after its line has left the cache, which pays only if they touch few lines.

use cubecl::prelude::*;

use crate::output::Output;

/// Writes `word` to so many `chunks` of the output, from chunk `first` on.
#[cube(launch_unchecked)]
pub fn fill(output: &mut Output, word: u32, first: u32, chunks: u32) {
    if (ABSOLUTE_POS as u32) < chunks {
        let mut words = Array::<u32>::new(4usize);
        #[unroll]
        for index in 0..4usize {
            words[index] = word;
        }
        output.store(first + ABSOLUTE_POS as u32, &words);
    }
}

/// Writes `count` values, each as far after element `margin` as its key says.
#[cube(launch_unchecked)]
pub fn overlay(output: &mut [u32], keys: &[u32], values: &[u32], margin: u32, count: u32) {
    if (ABSOLUTE_POS as u32) < count {
        output[(margin + keys[ABSOLUTE_POS]) as usize] = values[ABSOLUTE_POS];
    }
}
