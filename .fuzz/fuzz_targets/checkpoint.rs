//! A safetensors file; or, without its header, the choices that build a checkpoint of one layer.
#![no_main]

use std::fs;

use binsparse::{CheckpointPacking, SaveOptions};
use binsparse_fuzz::{exercise_all, init, layers};
use libfuzzer_sys::{arbitrary::Unstructured, fuzz_target};

fuzz_target!(init: init(), |input: &[u8]| {
    let (config, weights) = match input.get(8) {
        Some(b'{') => ("{}".into(), input.into()),
        _ => layers::checkpoint(&mut Unstructured::new(input)).unwrap_or_default(),
    };
    let folder = tempfile::tempdir().expect("a temporary folder");
    fs::write(folder.path().join("config.json"), config).expect("room for the config");
    fs::write(folder.path().join("model.safetensors"), weights).expect("room for the weights");
    let options = SaveOptions::new().with_packing(CheckpointPacking::CompressedTensors);
    exercise_all(folder.path(), "packed", &options, input);
});
