//! The flags reach the library, and its refusals come back with the flag's name.

use binsparse::Tensor;
use serde_json::{Value, json};

use crate::{run, said};

const BSR: &str = "fixtures/bsr_11x37.bsp.h5";

fn inspected(arguments: &str) -> Value {
    serde_json::from_slice(&run(&format!("inspect --json {arguments}")).stdout).unwrap()
}

#[test]
fn a_refused_option_is_named_by_its_flag() {
    let folder = tempfile::tempdir().unwrap();
    for (job, name, flag) in [
        ("convert --format bsr:32x32", "a.gguf", "--format"),
        ("convert --drop-zeros", "a.npy", "--drop-zeros"),
        ("convert --compress 1", "a.json", "--compress"),
        ("convert --out-group g", "a.npz", "--out-group"),
        ("convert --stamp 0.1", "a.h5", "--stamp"),
        ("convert --key note=unquoted", "a.h5", "--key"),
        ("convert --as scipy", "a.h5", "--as"),
        ("convert --group absent", "a.npz", "--group"),
    ] {
        let text = said(1, &format!("{job} {BSR} {:?}", folder.path().join(name)));
        assert!(text.trim_end().ends_with(&format!("({flag})")), "{text}");
    }
    let text = said(1, &format!("load {BSR} --out-group g -o {:?}", folder.path().join("a.npy")));
    assert!(text.contains("(--out-group)"), "{text}");
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn unsorted_indices_are_refused_with_the_flag_that_repairs_them() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a.json");
    let file = json!({
        "binsparse": {"version": "0.1.0", "format": "CVEC", "shape": [3], "number_of_stored_values": 2,
            "data_types": {"indices_0": "int32", "values": "int8"}},
        "arrays": {"indices_0": [2, 0], "values": [7, 5]},
    });
    std::fs::write(&path, file.to_string()).unwrap();
    assert!(said(1, &format!("validate {path:?}")).contains("(convert --repair)"));
    assert!(said(1, &format!("load {path:?}")).contains("(--repair)"));
    let values = said(0, &format!("load {path:?} --repair")).replace(' ', "");
    assert!(values.ends_with("[507]\n"), "{values}");
    said(0, &format!("convert {path:?} {path:?} --repair"));
    said(0, &format!("validate {path:?}"));
}

#[test]
fn convert_stores_both_triangles_and_the_users_keys() {
    let folder = tempfile::tempdir().unwrap();
    let [source, out] = ["a.mtx", "a.h5"].map(|name| folder.path().join(name));
    let text = "%%MatrixMarket matrix coordinate real symmetric\n2 2 1\n2 1 5\n";
    std::fs::write(&source, text).unwrap();
    said(0, &format!("convert {source:?} {out:?} --both-triangles --key 'unit=\"a=b\"'"));
    let written = binsparse::open(out).unwrap().descriptor().clone();
    assert_eq!((written.structure, written.stored_values), (None, 2));
    assert_eq!(written.user_keys["unit"], "a=b");
}

#[test]
fn another_librarys_file_is_replaced_only_in_its_own_layout() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("m.npz");
    said(0, &format!("convert {BSR} {path:?} --as scipy --format CSR"));
    assert!(said(1, &format!("convert {path:?} {path:?}")).contains("(--as)"));
    said(0, &format!("convert {path:?} {path:?} --as scipy --format CSC"));
    assert_eq!(inspected(&format!("{path:?}"))["format"], "CSC");
}

#[cfg(unix)]
#[test]
fn links_in_a_directory_are_followed_on_request() {
    let folder = tempfile::tempdir().unwrap();
    let [path, cache, out] = ["a.bspnpy", "cache", "a.h5"].map(|name| folder.path().join(name));
    said(0, &format!("convert {BSR} {path:?}"));
    std::fs::rename(path.join("values.npy"), &cache).unwrap();
    std::os::unix::fs::symlink(cache, path.join("values.npy")).unwrap();
    for job in ["validate IN", "inspect IN", "load IN", &format!("convert IN {out:?}")] {
        let job = job.replacen("IN", &format!("{path:?}"), 1);
        assert!(said(1, &job).contains("(--follow-links)"));
        said(0, &format!("{job} --follow-links"));
    }
}

#[test]
fn inspect_shows_the_fill_iso_and_how_each_array_is_stored() {
    let folder = tempfile::tempdir().unwrap();
    let [plain, packed] = ["plain.h5", "a.zarr"].map(|name| folder.path().join(name));
    let file = json!({
        "binsparse": {"version": "0.1.0", "format": "CVEC", "shape": [3], "number_of_stored_values": 2, "fill": true,
            "data_types": {"indices_0": "int16", "values": "iso[int8]", "fill_value": "int8"}},
        "arrays": {"indices_0": [0, 2], "values": [7], "fill_value": [-3]},
    });
    Tensor::from_json(&file.to_string()).unwrap().save(&plain, &Default::default()).unwrap();
    let shown = inspected(&format!("{plain:?}"));
    assert_eq!((&shown["fill"], &shown["iso"]), (&json!("-3"), &json!(true)));
    assert_eq!(
        shown["arrays"][0],
        json!({"name": "indices_0", "dtype": "int16", "bytes": 4, "chunk_bytes": null, "codecs": []})
    );
    said(
        0,
        &format!(
            "convert {BSR} {packed:?} --expand 1000,11,37 --reshape -1 --format DVEC --compress 3"
        ),
    );
    let text = said(0, &format!("inspect {packed:?}"));
    assert!(text.contains("float32  1.6 MiB, chunks of 1.0 MiB, gzip"), "{text}");
}
