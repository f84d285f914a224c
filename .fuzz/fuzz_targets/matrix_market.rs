//! A Matrix Market file.
#![no_main]

use binsparse_fuzz::{exercise, file, init};

libfuzzer_sys::fuzz_target!(init: init(), |input: &[u8]| {
    exercise(binsparse::open(file(input)), input);
});
