//! The command: what it prints, what it writes, and how it ends.

use std::path::Path;

use binsparse::ndarray;

use crate::{run, said};

const BSR: &str = "fixtures/bsr_11x37.bsp.h5";
const DEVICES: &[&str] = if cfg!(feature = "gpu") { &["cpu", "gpu"] } else { &["cpu"] };

fn values(path: impl AsRef<Path>) -> ndarray::ArrayD<f64> {
    binsparse::open(crate::root().join(path))
        .unwrap()
        .astype(binsparse::DType::F64)
        .unwrap()
        .to_ndarray()
        .unwrap()
}

#[test]
fn scipy_and_pydata_files_load_to_those_libraries_results() {
    let folder = tempfile::tempdir().unwrap();
    for (name, device) in ["bsr_11x37", "gcxs_10x20x30"]
        .iter()
        .flat_map(|name| DEVICES.iter().map(move |device| (name, device)))
    {
        let out = folder.path().join("dense.npy");
        assert_eq!(
            said(0, &format!("load fixtures/{name}.bsp.h5 --device {device} -o {out:?}")),
            ""
        );
        assert_eq!(values(&out), values(format!("fixtures/{name}.npy")));
    }
}

#[test]
fn view_operations_apply_in_the_order_typed() {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("dense.npy");
    said(
        0,
        &format!(
            "load {BSR} --flip -1 --slice -8:,:6 --reshape -1 --slice 8: --reshape 5,8 --permute 1,0 --expand 2,8,5 -o {out:?}"
        ),
    );
    let flipped = values("fixtures/bsr_11x37.npy")
        .slice(ndarray::s![3.., 31..;-1])
        .iter()
        .skip(8)
        .copied()
        .collect::<Vec<_>>();
    let expected = ndarray::Array::from_shape_vec((5, 8), flipped).unwrap().reversed_axes();
    assert_eq!(values(&out), expected.broadcast((2, 8, 5)).unwrap().into_dyn());
}

#[test]
fn steps_and_lists_pick_what_numpy_picks() {
    let folder = tempfile::tempdir().unwrap();
    let whole = values("fixtures/bsr_11x37.npy");
    let expected = whole.slice(ndarray::s![1..;-3, ..]).select(ndarray::Axis(1), &[36, 2, 2, 0]);
    for (job, name) in [("load", "-o OUT.npy"), ("convert", "OUT.h5")] {
        let name = name.replace("OUT", &format!("{:?}", folder.path().join("a")));
        said(0, &format!("{job} {BSR} --slice :0:-3 --take -1:-1,2,2,0 {name}"));
    }
    for name in ["a.npy", "a.h5"] {
        assert_eq!(values(folder.path().join(name)), expected.view().into_dyn());
    }
}

#[test]
fn a_packed_result_keeps_its_codes_in_every_container() {
    let folder = tempfile::tempdir().unwrap();
    for device in DEVICES {
        let load = |name: &str| {
            let out = folder.path().join(name);
            said(
                0,
                &format!(
                    "load {BSR} --device {device} --quantize q4s --block 8 --scale-type float16 -o {out:?}"
                ),
            );
            out
        };
        let plain = values(load("values.npy"));
        for name in ["codes.h5", "codes.npz", "codes.zarr", "codes.bspnpy", "codes.json"] {
            let tensor = binsparse::open(load(name)).unwrap();
            let scales =
                tensor.formula().unwrap().unwrap().get(binsparse::Role::Scales).unwrap().clone();
            assert_eq!(
                (tensor.element_type(), scales.dtype),
                (binsparse::DType::I4, binsparse::DType::F16)
            );
            assert_eq!(
                (scales.block, values(folder.path().join(name))),
                (Some(vec![1, 8]), plain.clone())
            );
        }
    }
}

#[test]
fn inspect_and_load_describe_the_tensor() {
    let lines = [
        format!("inspect {BSR}"),
        format!("inspect {BSR} --permute 1,0 --json"),
        "inspect fixtures/gcxs_10x20x30.bsp.h5".into(),
        "inspect fixtures/bsr_11x37.npy --slice 1:,:4".into(),
        "inspect fixtures/bsr_11x37.npy --permute 1,0 --reshape -1".into(),
        "inspect fixtures/descriptor.json".into(),
        "validate fixtures/descriptor.json fixtures/bsr_11x37.bsp.h5".into(),
        format!("load {BSR}"),
        "load fixtures/gcxs_10x20x30.bsp.h5 --quantize e2m1 --block 16".into(),
    ];
    insta::assert_snapshot!(
        lines.map(|line| format!("$ binsparse {line}\n{}", said(0, &line))).join("\n")
    );
}

#[test]
fn every_built_in_case_passes_on_each_device() {
    let files = ["valid", "invalid"]
        .map(|folder| crate::root().join("fixtures").join(folder).read_dir().unwrap().count());
    for device in DEVICES {
        assert!(
            said(0, &format!("conformance --device {device}"))
                .contains(&format!("{} passed, 0 failed", files[0] + files[1]))
        );
    }
}

#[cfg(unix)]
#[test]
fn another_implementation_is_judged_by_rule() {
    let reader = format!("sh -c '{} load $0 -o $1'", env!("CARGO_BIN_EXE_binsparse"));
    assert!(said(0, &format!("conformance fixtures --exec {reader:?}")).contains(" 0 failed"));
    let careless = format!("sh -c '{} load $0 -o $1 --flip 0'", env!("CARGO_BIN_EXE_binsparse"));
    assert!(said(1, &format!("conformance fixtures/valid --exec {careless:?}")).contains(", not "));
    let report = said(1, "conformance fixtures/invalid --exec \"sh -c 'exit 3'\"");
    assert!(
        report.lines().any(|line| line.split_whitespace().take(2).eq(["index-range", "0"])),
        "{report}"
    );
}

#[test]
fn bad_input_ends_with_its_cause_and_leaves_no_file() {
    let folder = tempfile::tempdir().unwrap();
    let (broken, out) = (folder.path().join("broken.json"), folder.path().join("out.npy"));
    let descriptor = r#"{"version": "0.1.0", "format": "CSR", "shape": [2, 1000], "number_of_stored_values": 2,
        "data_types": {"pointers_to_1": "int32", "indices_1": "int32", "values": "float32"}}"#;
    let arrays = r#"{"pointers_to_1": [0, 1, 2], "indices_1": [1001, 555], "values": [1, 2]}"#;
    std::fs::write(&broken, format!(r#"{{"binsparse": {descriptor}, "arrays": {arrays}}}"#))
        .unwrap();
    for device in DEVICES {
        assert!(
            said(1, &format!("load {broken:?} --device {device} -o {out:?}"))
                .contains("indices_1[0]")
        );
        assert!(
            said(1, &format!("load {BSR} --dtype uint2 --device {device} -o {out:?}"))
                .contains("out of range")
        );
    }
    let report: serde_json::Value =
        serde_json::from_slice(&run(&format!("validate --json {broken:?}")).stdout).unwrap();
    assert_eq!(
        (&report[0]["valid"], &report[0]["diagnostics"][0]["rule"]),
        (&false.into(), &"index-range".into())
    );
    assert!(said(1, &format!("load {BSR} --reshape 5 -o {out:?}")).contains("407 elements"));
    assert!(said(1, "load fixtures/descriptor.json").contains("no \"arrays\""));
    assert!(said(1, &format!("load {BSR} --slice 0:4:0")).contains("the step along axis 0 is 0"));
    assert!(said(1, &format!("load {BSR} --take 0:11")).contains("11"));
    assert!(said(2, &format!("load {BSR} --take 1,2")).contains("needs an axis"));
    assert!(said(2, &format!("load {BSR} --block 32")).contains("--quantize"));
    assert!(said(2, &format!("validate missing.h5 {BSR}")).contains("missing.h5"));
    assert!(said(2, &format!("load {BSR} -o {:?}", out.join("x.npy"))).contains("x.npy"));
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}

#[cfg(all(feature = "gpu", target_os = "linux"))]
#[test]
fn without_an_adapter_only_the_gpu_is_refused() {
    let load = |device| {
        let mut command = crate::command(&format!("load {BSR} --device {device}"));
        let no_drivers = ["VK_DRIVER_FILES", "VK_ICD_FILENAMES", "__EGL_VENDOR_LIBRARY_FILENAMES"]
            .map(|name| (name, "/missing.json"));
        command.envs(no_drivers).output().unwrap()
    };
    assert!(load("auto").status.success());
    let refused = load("gpu");
    assert!(
        refused.status.code() == Some(1)
            && String::from_utf8_lossy(&refused.stderr).contains("no GPU can be used"),
        "{refused:?}"
    );
}

#[test]
fn completions_name_the_commands() {
    assert!(said(0, "completions bash").contains("conformance"));
}

#[test]
fn a_mistyped_group_never_picks_another_tensor() {
    let folder = tempfile::tempdir().unwrap();
    let (both, out) = (folder.path().join("both.h5"), folder.path().join("out.h5"));
    said(0, &format!("convert {BSR} {both:?}"));
    said(0, &format!("convert {BSR} {both:?} --group weights"));
    assert!(said(1, &format!("convert {both:?} {out:?} --group wieghts")).contains("\"weights\""));
    said(0, &format!("load {BSR} -o {both:?} --out-group dense"));
    said(0, &format!("validate {both:?} --group weights"));
}
