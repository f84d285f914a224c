//! A JSON container with its arrays.
#![no_main]

use binsparse::Tensor;
use binsparse_fuzz::{exercise, init};

libfuzzer_sys::fuzz_target!(init: init(), |input: &[u8]| {
    exercise(Tensor::from_json(&String::from_utf8_lossy(input)), input);
});
