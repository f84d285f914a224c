//! A GGUF file.
#![no_main]

use binsparse_fuzz::{exercise_all, file, init};

libfuzzer_sys::fuzz_target!(init: init(), |input: &[u8]| {
    exercise_all(file(input).path(), "a.gguf", &Default::default(), input);
});
