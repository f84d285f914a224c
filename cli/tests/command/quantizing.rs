//! `--quantize`: its defaults, its one rule for blocks, and what it prints.

use std::path::{Path, PathBuf};

use binsparse::{
    DType, Tensor,
    ndarray::{Array2, ArrayD},
};

use crate::said;

/// A layer whose rows differ a hundredfold in size, pruned as `weight * mask` to two of its blocks.
fn layer(folder: &Path) -> PathBuf {
    let weight = |(i, j): (usize, usize)| ((i * 64 + j) as f32).sin() * (1 + i % 2 * 99) as f32;
    let pruned = |(i, j): (usize, usize)| weight((i, j)) * f32::from(i / 32 == j / 32);
    let (path, values) = (folder.join("layer.npy"), Array2::from_shape_fn((64, 64), pruned));
    Tensor::from_ndarray(values).unwrap().save(&path, &Default::default()).unwrap();
    path
}

fn values(path: &Path) -> ArrayD<f32> {
    binsparse::open(path).unwrap().to_ndarray().unwrap()
}

#[test]
fn the_block_that_was_used_and_the_true_error_are_printed() {
    let folder = tempfile::tempdir().unwrap();
    let (input, out) = (layer(folder.path()), folder.path().join("out.h5"));
    for (job, options, blocks) in [
        ("load", "q4s -o", "in blocks of [1, 32]"),
        ("load", "q4s --block all -o", "with one scale"),
        ("load", "q8s -o", "with one scale"),
        ("load", "nf4 -o", "in blocks of [1, 64]"),
        ("convert", "nvfp4", "in blocks of [1, 16]"),
        ("convert", "q4s --format bsr:16x16", "in blocks of [2, 16]"),
        ("convert", "q4s --format bsr:16x16 --block 32", "in blocks of [1, 32]"),
        ("convert", "q4s --format csr", "with one scale"),
    ] {
        let text = said(0, &format!("{job} {input:?} --quantize {options} {out:?}"));
        let norm =
            |values: ArrayD<f32>| values.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt();
        let percent = 100.0 * norm(values(&out) - values(&input)) / norm(values(&input));
        assert!(
            text.ends_with(&format!("{blocks}; relative error {percent:.2}%\n")),
            "{options}: {text}"
        );
    }
}

#[test]
fn a_presets_block_spans_the_short_axes_of_a_convolution() {
    let folder = tempfile::tempdir().unwrap();
    let (input, out) = (layer(folder.path()), folder.path().join("out.h5"));
    for (shape, block) in [("64,64,1,1", "[1, 64, 1, 1]"), ("16,64,2,2", "[1, 16, 2, 2]")] {
        let text = said(0, &format!("convert {input:?} {out:?} --reshape {shape} --quantize nf4"));
        assert!(text.contains(block), "{text}");
    }
}

#[test]
fn a_block_gives_the_same_values_in_every_layout_or_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let [dense, blocks] = ["dense.npy", "blocks.h5"].map(|name| folder.path().join(name));
    let quantize = format!("{:?} --quantize q4s --block 32", layer(folder.path()));
    said(0, &format!("load {quantize} -o {dense:?}"));
    said(0, &format!("convert {quantize} {blocks:?} --format bsr:16x16"));
    assert!(said(1, &format!("convert {quantize} {blocks:?} --format csr")).contains("(--block)"));
    assert_eq!(values(&blocks), values(&dense));
}

#[test]
fn a_pruned_layer_is_sparse_under_the_names_that_people_type() {
    let folder = tempfile::tempdir().unwrap();
    let (input, out) = (layer(folder.path()), folder.path().join("out.h5"));
    for (name, dtype) in [("bf16", DType::BF16), ("float8_e4m3fn", DType::F8E4M3)] {
        said(0, &format!("convert {input:?} {out:?} --format bsr:32x32 --dtype {name}"));
        let stored = binsparse::open(&out).unwrap().descriptor().clone();
        assert_eq!((stored.stored_values, stored.value_type), (2 * 32 * 32, dtype));
    }
}

#[test]
fn every_operand_is_shown() {
    let folder = tempfile::tempdir().unwrap();
    let (input, out) = (layer(folder.path()), folder.path().join("out.h5"));
    let shown = ["q4_1", "nvfp4", "nf4"].map(|scheme| {
        let stored =
            said(0, &format!("convert {input:?} {out:?} --format bsr:32x32 --quantize {scheme}"));
        let summary = said(0, &format!("load {out:?}"));
        let inspection = said(0, &format!("inspect {out:?} --permute 1,0"));
        format!("{stored}{}\n{inspection}", summary.lines().next().unwrap())
    });
    insta::assert_snapshot!(shown.join("\n"));
}
