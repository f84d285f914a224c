//! A `.npy` file; or, without its signature, the choices that build a SciPy or PyData/Sparse `.npz`.
#![no_main]

use binsparse_fuzz::{exercise, file, init, saved};
use libfuzzer_sys::{arbitrary::Unstructured, fuzz_target};

fuzz_target!(init: init(), |input: &[u8]| {
    if input.starts_with(b"\x93NUMPY") {
        exercise(binsparse::open(file(input)), input);
    } else if let Ok(archive) = saved::archive(&mut Unstructured::new(input)) {
        exercise(binsparse::open(file(&archive)), input);
    }
});
