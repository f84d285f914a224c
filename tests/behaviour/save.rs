//! The options of `save`: each is followed or refused, and none is ignored.

use std::path::Path;

use binsparse::{
    Descriptor, Detail, Error, Format, Level, Library, Result, SaveOptions, Stamp, Tensor,
    ndarray::{Array, array},
};
use serde_json::json;

fn sparse() -> Tensor {
    Tensor::from_csr([2, 2], vec![0, 1, 2], vec![1, 0], vec![5.0_f32, 0.0]).unwrap()
}

fn option_at_fault(outcome: Result<()>) -> &'static str {
    match outcome.as_ref().map_err(Error::detail) {
        Err(Some(Detail::Option { name })) => name,
        _ => panic!("no option was refused: {outcome:?}"),
    }
}

fn saved(tensor: &Tensor, path: &Path, options: &SaveOptions) -> Tensor {
    tensor.save(path, options).unwrap();
    binsparse::open(path).unwrap()
}

#[test]
fn an_option_that_the_file_cannot_follow_is_named() {
    let (folder, new) = (tempfile::tempdir().unwrap(), SaveOptions::new);
    let arrays = ["a.npy", "a.gguf"];
    let no_containers = ["a.npy", "a.gguf", "a.mtx", "a.mtx.gz"];
    let packed = || new().with_packing(binsparse::CheckpointPacking::CompressedTensors);
    for (name, options, files) in [
        ("format", new().with_format(Format::Bsr([2, 2])), &no_containers[..]),
        ("format", new().with_format(Format::Named("CSR")), &arrays),
        ("drop_zeros", new().with_drop_zeros(true), &arrays),
        ("drop_zeros", new().with_drop_zeros(true).with_format(Format::Named("DMATR")), &["a.h5"]),
        ("group", new().with_group("g"), &["a.npy", "a.mtx", "a.npz"]),
        ("group", packed(), &["model"]),
        ("packing", packed(), &["a.safetensors", "a.h5", "a.npy"]),
        ("format", packed().with_format(Format::Named("CSR")), &["model"]),
        ("matching", new().with_match("*"), &["a.safetensors", "a.h5", "a.npy"]),
        ("compress", new().with_compress(1), &["a.safetensors", "model/"]),
        ("compress", new().with_compress(1), &no_containers),
        ("stamp", new().with_stamp(Stamp::Short), &no_containers),
        ("library", new().with_library(Library::Scipy), &["a.npy", "a.mtx", "a.h5"]),
        ("stamp", new().with_library(Library::Scipy).with_stamp(Stamp::Short), &["a.npz"]),
        ("user_keys", new().with_library(Library::Pydata).with_user_key("a", 3), &["a.npz"]),
        ("user_keys", new().with_user_key("epoch", 3), &arrays),
        ("user_keys", new().with_user_key("binsparse", 3), &["a.h5", "a.mtx"]),
        ("user_keys", new().with_user_key("note", "no quotes"), &["a.h5"]),
        ("user_keys", new().with_user_key("deep", "[".repeat(110) + &"]".repeat(110)), &["a.h5"]),
    ] {
        for file in files {
            assert_eq!(option_at_fault(sparse().save(folder.path().join(file), &options)), name);
        }
    }
    let (path, options) = (folder.path().join("a.h5"), new().with_format(Format::Named("CSR")));
    assert_eq!(option_at_fault(sparse().save_dense(path, &options)), "format");
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn save_follows_the_format_and_the_extension() {
    let (folder, new) = (tempfile::tempdir().unwrap(), SaveOptions::new);
    for (file, options, format, values) in [
        ("a.h5", new(), "CSR", 2),
        ("a.h5", new().with_format("csc".parse().unwrap()).with_drop_zeros(true), "CSC", 1),
        ("a.npy", new(), "DMATR", 4),
        ("a.gguf", new(), "DMATR", 4),
        ("a.safetensors", new(), "CSR", 2),
        ("a.safetensors", new().with_format(Format::Named("DMATR")), "DMATR", 4),
        ("a.mtx", new().with_drop_zeros(true), "COOR", 1),
        ("a.mtx", new().with_format(Format::Named("DMATR")), "DMATC", 4),
    ] {
        let back = saved(&sparse(), &folder.path().join(file), &options);
        assert_eq!(
            (back.descriptor().format, back.descriptor().stored_values),
            (Some(format), values)
        );
        let back = back.astype(binsparse::DType::F32).unwrap().to_ndarray::<f32>().unwrap();
        assert_eq!(back, array![[0.0, 5.0], [0.0, 0.0]].into_dyn());
    }
    let (cube, options) =
        (sparse().reshape([2, 1, 2]).unwrap(), new().with_format("coo".parse().unwrap()));
    assert_eq!(
        saved(&cube, &folder.path().join("a.h5"), &options).descriptor().levels,
        [Level::Sparse(3)]
    );
}

#[test]
fn the_users_keys_are_added_with_every_digit() {
    let folder = tempfile::tempdir().unwrap();
    let first = SaveOptions::new().with_user_key("kept", json!("é")).with_user_key("count", 1);
    let tensor = saved(&sparse(), &folder.path().join("first.h5"), &first);
    let options = SaveOptions::new().with_user_key("count", u128::MAX);
    let [stored, dense, text] =
        ["a.npz", "dense.zarr", "a.mtx"].map(|name| folder.path().join(name));
    tensor.save(&stored, &options).unwrap();
    tensor.save_dense(&dense, &options).unwrap();
    tensor.save(&text, &options).unwrap();
    for path in [stored, dense, text] {
        let written = binsparse::open(path).unwrap().descriptor().to_text();
        assert!(written.ends_with(&format!(r#""kept":"é","count":{}}}"#, u128::MAX)), "{written}");
    }
}

#[test]
fn both_triangles_are_stored_on_request() {
    let folder = tempfile::tempdir().unwrap();
    let source = folder.path().join("source.mtx");
    let text = "%%MatrixMarket matrix coordinate real skew-symmetric\n3 3 2\n2 1 5\n3 2 7\n";
    std::fs::write(&source, text).unwrap();
    let matrix = binsparse::open(source).unwrap();
    for file in ["a.h5", "a.mtx"] {
        let options = SaveOptions::new().with_both_triangles(true);
        let full = saved(&matrix, &folder.path().join(file), &options);
        assert_eq!((full.descriptor().structure, full.descriptor().stored_values), (None, 4));
        assert_eq!(full.to_ndarray::<f64>().unwrap(), matrix.to_ndarray::<f64>().unwrap());
    }
}

#[test]
fn the_short_stamp_is_refused_where_finch_would_read_another_transpose() {
    let folder = tempfile::tempdir().unwrap();
    let (path, shape) = (folder.path().join("a.json"), [2_u64, 3, 4]);
    let values = Array::from_iter(0..24).into_shape_with_order((2, 3, 4)).unwrap();
    let cube = Tensor::from_ndarray(values).unwrap();
    let save = |order: [usize; 3]| {
        let mut layout = Descriptor::dense(&shape, cube.dtype(), false);
        layout.storage_shape = order.map(|dim| shape[dim]).into();
        layout.transpose = Some(order.into());
        let options = SaveOptions::new().with_format(Format::Like(layout.into()));
        cube.save(&path, &options.with_stamp(Stamp::Short))
    };
    for order in [[0, 2, 1], [1, 0, 2]] {
        assert_eq!(option_at_fault(save(order)), "stamp");
    }
    for order in [[0, 1, 2], [2, 1, 0], [1, 2, 0], [2, 0, 1]] {
        save(order).unwrap();
    }
}
