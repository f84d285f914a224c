//! What other writers put in a descriptor, from their file to the values and through a conversion.

use std::{fs, path::Path};

use binsparse::{DType, Element, Result, SaveOptions, Tensor};
use ndarray::{Array1, array};

/// A `.bspnpy` of a 2 x 2 skew-symmetric matrix with one `value`, declared as `declared`.
fn skew<T: Element>(folder: &Path, declared: &str, value: T) -> Result<Tensor> {
    fn put<T: Element>(path: &Path, element: T) {
        let array = Tensor::from_ndarray(Array1::from(vec![element])).unwrap();
        array.save(path, &SaveOptions::new()).unwrap();
    }
    put(&folder.join("indices_0.npy"), 1_u8);
    put(&folder.join("indices_1.npy"), 0_u8);
    put(&folder.join("values.npy"), value);
    let descriptor = format!(
        r#"{{"binsparse": {{"version": "0.1.0", "format": "COO", "shape": [2, 2],
        "structure": "skew_symmetric_lower", "number_of_stored_values": 1,
        "data_types": {{"indices_0": "uint8", "indices_1": "uint8", "values": "{declared}"}}}}}}"#
    );
    fs::write(folder.join("binsparse.json"), descriptor).unwrap();
    binsparse::open(folder)
}

#[test]
fn unsigned_skew_values_are_read_as_the_next_wider_signed_type() {
    let (folder, output) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let (folder, output) = (folder.path(), output.path().join("a.h5"));
    let check = |tensor: Result<Tensor>, dtype, value: i64| {
        let tensor = tensor.unwrap();
        tensor.save(&output, &SaveOptions::new()).unwrap();
        for (path, rules) in [(folder, &["structure-type"][..]), (&output, &[])] {
            let warnings = binsparse::validate(path, None).unwrap().warnings;
            assert_eq!(Vec::from_iter(warnings.iter().map(|warning| warning.rule)), rules);
            let read = binsparse::open(path).unwrap();
            assert_eq!(read.dtype(), dtype);
            let matrix = read.astype(DType::I64).unwrap().to_ndarray::<i64>().unwrap();
            assert_eq!(matrix, array![[0, -value], [value, 0]].into_dyn());
        }
    };
    check(skew(folder, "uint8", u8::MAX), DType::I16, 255);
    check(skew(folder, "iso[uint16]", u16::MAX), DType::I32, 65_535);
    check(skew(folder, "uint32", u32::MAX), DType::I64, u32::MAX.into());
    check(skew(folder, "uint64", i64::MAX as u64), DType::I64, i64::MAX);

    let refusal = skew(folder, "uint64", 1_u64 << 63).and_then(|tensor| tensor.validate());
    assert!(refusal.unwrap_err().to_string().contains("structure-type"));
    assert!(skew(folder, "int16", 1_u8).unwrap_err().to_string().contains("array-type"));
}

#[test]
fn floats_that_python_leaves_unquoted_survive_every_container() {
    let keys = r#""loss":{"best":NaN,"range":[-Infinity,Infinity],"name":"NaN"}"#;
    let text = format!(
        r#"{{"binsparse": {{"version": "0.1.0", "format": "DMATR", "shape": [1, 2],
        "number_of_stored_values": 2, "data_types": {{"values": "float32"}}}}, {keys},
        "arrays": {{"values": [-Infinity, 2]}}}}"#
    );
    let (folder, mut tensor) = (tempfile::tempdir().unwrap(), Tensor::from_json(&text).unwrap());
    for extension in ["h5", "zarr", "npz", "bspnpy", "json", "mtx"] {
        let path = folder.path().join(format!("a.{extension}"));
        tensor.save(&path, &SaveOptions::new()).unwrap();
        tensor = binsparse::open(&path).unwrap();
        let solid: String = tensor.descriptor().to_text().split_whitespace().collect();
        assert!(solid.contains(keys), "{extension}: {solid}");
    }
    assert_eq!(tensor.to_ndarray::<f64>().unwrap(), array![[f64::NEG_INFINITY, 2.0]].into_dyn());
}

#[test]
fn arrays_under_scipys_names_are_pointed_out() {
    let text = r#"{"binsparse": {"version": "0.1.0", "format": "CSR", "shape": [1, 1],
        "number_of_stored_values": 1,
        "data_types": {"pointers_to_1": "uint8", "indices_1": "uint8", "values": "int8"}},
        "arrays": {"indptr": [0, 1], "indices": [0], "data": [5]}}"#;
    let refusal = Tensor::from_json(text).unwrap_err().to_string();
    for (theirs, ours) in
        [("indptr", "pointers_to_1"), ("indices", "indices_1"), ("data", "values")]
    {
        assert!(refusal.contains(&format!("`{theirs}`: rename it to `{ours}`")), "{refusal}");
    }
}
