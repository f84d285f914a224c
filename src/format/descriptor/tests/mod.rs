//! Tests of reading, checking and writing descriptors.

mod cases;
mod dialects;
mod messages;
mod quantization;

use serde_json::{Value, json};

use super::{Descriptor, Level, Provenance};
use crate::{
    DType, Diagnostics,
    format::array::{Arrays, MemoryArray},
};

const CSR: &str = r#"{"binsparse": {
  "version": "0.1.0",
  "format": "CSR",
  "shape": [2, 3],
  "number_of_stored_values": 3,
  "data_types": {"pointers_to_1": "uint8", "indices_1": "uint8", "values": "float32"}
}}"#;

const BSR: &str = r#"{"binsparse": {
  "version": "0.2.0-reshape", "format": "custom", "shape": [11, 37],
  "storage_shape": [3, 10, 4, 4],
  "combine_dims": [[0, 2], [1, 3]], "slice": [[0, 11], [0, 37]],
  "number_of_stored_values": 96,
  "custom": {"level": {"level_desc": "dense", "rank": 1,
    "level": {"level_desc": "sparse", "rank": 1,
      "level": {"level_desc": "dense", "rank": 2, "level": {"level_desc": "element"}}}}},
  "data_types": {"pointers_to_1": "uint32", "indices_1": "uint32", "values": "float32"}
}}"#;

/// `text` with the first occurrence of each pair's first part replaced by its second.
fn edited(text: &str, edits: &[(&str, &str)]) -> String {
    edits.iter().fold(text.into(), |text: String, (old, new)| {
        assert!(text.contains(old), "no {old} in {text}");
        text.replacen(old, new, 1)
    })
}

fn with_user_keys(keys: &str) -> String {
    edited(CSR, &[("\n}}", &format!("\n}}, {keys}}}"))])
}

/// Arrays of zeros, each given by its name, type and length.
fn arrays(list: &[(&str, DType, usize)]) -> Arrays {
    let zeros = |dtype: DType, len| MemoryArray::shared(dtype, vec![0u8; dtype.bytes(len)]);
    list.iter().map(|&(name, dtype, len)| (name.into(), zeros(dtype, len))).collect()
}

fn csr_arrays() -> Arrays {
    arrays(&[
        ("pointers_to_1", DType::U8, 3),
        ("indices_1", DType::U8, 3),
        ("values", DType::F32, 3),
    ])
}

fn read(text: &str) -> Descriptor {
    Descriptor::from_json(text).unwrap_or_else(|error| panic!("{error}")).0
}

fn faults(text: &str) -> Diagnostics {
    Descriptor::parse(text, Provenance::Typed, None).unwrap_err()
}

fn rules(diagnostics: &Diagnostics) -> Vec<&'static str> {
    diagnostics.iter().map(|diagnostic| diagnostic.rule).collect()
}

#[test]
fn a_byte_order_mark_and_crlf_change_nothing() {
    let saved = |text: &str| format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"));
    assert_eq!(read(&saved(BSR)), read(BSR));
    for edit in [("CSR", "csr"), ("[2, 3]", "(2, 3)"), ("binsparse", "binspars")] {
        let broken = edited(CSR, &[edit]);
        assert_eq!(faults(&saved(&broken)), faults(&broken));
    }
}

#[test]
fn the_steps_show_each_shape() {
    let bsr = read(BSR);
    let steps = [
        ("storage_shape", vec![3, 10, 4, 4]),
        ("combine_dims", vec![12, 40]),
        ("slice", vec![11, 37]),
    ];
    assert_eq!(bsr.shape_steps(), steps);
    assert_eq!(bsr.tail_start(), 2);
    assert_eq!(Descriptor::new(vec![4], vec![Level::Dense(1)], DType::I8, 4).tail_start(), 0);
}

#[test]
fn writers_add_nothing_and_rename_only_aliases() {
    for text in [CSR, BSR] {
        assert_eq!(read(text).to_json(), text.parse::<Value>().unwrap());
    }
    let two = json!({"level_desc": "dense", "rank": 1,
        "level": {"level_desc": "dense", "rank": 1, "level": {"level_desc": "element"}}});
    let custom = json!({"binsparse": {"version": "0.1.0", "format": "custom", "shape": [2, 3],
        "custom": {"transpose": [0, 1], "level": two},
        "number_of_stored_values": 6, "data_types": {"values": "iso[bint8]"}}});
    assert_eq!(read(&custom.to_string()).to_json(), custom);
    let coo = edited(CSR, &[("CSR", "COO"), ("pointers_to_1", "indices_0")]);
    assert_eq!(read(&coo).to_json()["binsparse"]["format"], "COOR");
}

#[test]
fn only_what_older_readers_would_misread_gets_the_new_version() {
    let stamp = |edit| {
        let keys = read(&edited(CSR, &[edit])).to_json()["binsparse"].take();
        json!([keys["version"], keys["format"], keys["storage_shape"]])
    };
    let cut = r#""storage_shape": [2, 4], "slice": [[0, 2], [0, 3]], "shape""#;
    assert_eq!(stamp((r#""shape""#, cut)), json!(["0.2.0-reshape", "custom", [2, 4]]));
    assert_eq!(stamp(("float32", "float16")), json!(["0.2.0-reshape", "custom", null]));
    assert_eq!(stamp(("0.1.0", "0.2.0-reshape")), json!(["0.1.0", "CSR", null]));
    let turned = r#""storage_shape": [3, 2], "transpose": [1, 0], "shape""#;
    assert_eq!(stamp((r#""shape""#, turned)), json!(["0.1.0", "custom", null]));
}

#[test]
fn user_keys_keep_their_order_and_every_digit() {
    let keys = r#""z":[123456789012345678901234567890,0.10000000000000000001],"a":{"é":null}"#;
    let mut descriptor = read(&with_user_keys(keys));
    assert!(descriptor.to_text().ends_with(&format!(",{keys}}}")));
    descriptor.user_keys["z"] = 1.into();
    assert!(descriptor.to_text().contains(r#""z":1,"#));
}

#[test]
fn user_keys_may_hold_the_floats_that_python_leaves_unquoted() {
    let keys = r#""a":NaN,"b":{"c":[-Infinity, Infinity],"\"NaN":"\\","é":NaN},"d":"NaN""#;
    let descriptor = read(&with_user_keys(keys));
    assert_eq!(descriptor.user_keys["b"]["c"], json!(["-Infinity", "Infinity"]));
    assert!(descriptor.to_text().ends_with(&format!(",{keys}}}")));
    assert_eq!(read(&descriptor.to_text()), descriptor);

    for slip in [r#""a": -NaN"#, r#""a": 1NaN"#, r#""a": NaNs"#, r#""a": nan"#, "NaN: 1"] {
        assert_eq!(rules(&faults(&with_user_keys(slip))), ["json-syntax"], "{slip}");
    }
    let later = faults(&with_user_keys(r#""a": [NaN, Infinity, 'b']"#));
    assert_eq!(later[0].line_and_column(), Some((7, 25)));
    assert_eq!(rules(&faults(&edited(CSR, &[("[2, 3]", "[2, NaN]")]))), ["shape"]);
}

#[test]
fn arrays_are_a_users_key_only_outside_json_files() {
    let text = with_user_keys(r#""arrays": [1]"#);
    assert!(read(&text).user_keys.is_empty());
    let (written, _) = Descriptor::parse(&text, Provenance::Written, None).unwrap();
    assert_eq!(written.user_keys["arrays"], json!([1]));
}

#[test]
fn a_count_past_the_places_is_left_to_the_arrays_if_they_follow() {
    let edit = [(r#"values": 3"#, r#"values": 7"#)];
    assert_eq!(rules(&faults(&edited(CSR, &edit))), ["stored-count"]);
    assert_eq!(read(&edited(&with_user_keys(r#""arrays": {}"#), &edit)).stored_values, 7);
}

#[test]
fn limits_lie_above_real_use() {
    let long = "x".repeat(Descriptor::MAX_BYTES);
    assert_eq!(rules(&faults(&with_user_keys(&format!(r#""a": "{long}""#)))), ["limit"]);
    read(&with_user_keys(&format!(r#""a": "{}", "arrays": "{long}""#, &long[1000..])));

    let nested = |n| with_user_keys(&format!(r#""a": {}{}"#, "[".repeat(n), "]".repeat(n)));
    read(&nested(Descriptor::MAX_NESTING - 1));
    assert_eq!(rules(&faults(&nested(Descriptor::MAX_NESTING))), ["limit"]);
    assert_eq!(rules(&faults(&nested(1_000_000))), ["limit"]);

    let shape = |entry: &str, n| edited(CSR, &[("2, 3", &vec![entry; n].join(","))]);
    assert_eq!(rules(&faults(&shape("1", 100_000))), ["limit"]);
    assert_eq!(faults(&shape("-1", 1000)).last().unwrap().message, "950 more faults are not shown");
}

#[test]
fn many_faults_deep_in_a_long_text_are_counted() {
    let (key, repeats) = ("k".repeat(4 << 20), r#""a":0,"#.repeat(200_000));
    let (open, close) = ("[".repeat(90), "]".repeat(90));
    let faults = faults(&with_user_keys(&format!(r#""{key}": {open}{{{repeats}"b":0}}{close}"#)));
    assert_eq!((faults[0].rule, faults[0].line_and_column()), ("key-repeated", Some((7, 4))));
    assert_eq!(faults.last().unwrap().message, "199949 more faults are not shown");
}

#[test]
fn a_count_may_be_spelt_as_a_float_while_that_is_exact() {
    assert_eq!(read(&edited(CSR, &[("2, 3", "2.0, 1e+15")])).shape, [2, 10u64.pow(15)]);
    assert_eq!(rules(&faults(&edited(CSR, &[("2, 3", "2, 1e18")]))), ["shape"]);
}

#[test]
fn a_descriptor_built_in_code_gets_the_same_checks() {
    let mut csc = Descriptor::named("CSC", vec![3, 2], DType::F32, 3).unwrap();
    assert_eq!(csc.storage_shape, [2, 3]);
    assert_eq!(rules(&csc.check(&csr_arrays()).unwrap_err()), ["array-type"; 2]);
    csc.index_types.iter_mut().for_each(|(_, dtype)| *dtype = DType::U8);
    csc.check(&csr_arrays()).unwrap();
    csc.shape = vec![2, 3];
    assert_eq!(rules(&csc.check(&csr_arrays()).unwrap_err()), ["result-shape"]);

    let refusal = |name, shape| Descriptor::named(name, shape, DType::F32, 0).unwrap_err();
    assert!(refusal("csc", vec![2, 2]).to_string().ends_with("did you mean CSC?"));
    assert!(refusal("CSC", vec![2]).to_string().contains("rank 2"));
}

#[test]
fn an_array_must_have_the_bytes_of_its_declared_type() {
    use DType::*;
    let outcome = |declared: DType, real| {
        let mut arrays = csr_arrays();
        arrays.extend(self::arrays(&[("values", real, 3)]));
        let text = edited(CSR, &[("float32", declared.name())]);
        Descriptor::parse(&text, Provenance::Written, Some(&arrays)).map(|(_, warnings)| warnings)
    };
    for (declared, real) in [(Bool, I8), (Bool, U8), (F16, F16), (F16, U16), (BF16, U16)] {
        assert_eq!(outcome(declared, real), Ok(Diagnostics::default()));
    }
    for (declared, real) in [(I8, F64), (U8, I8), (BF16, F16), (C64, F64), (F8E4M3, I8)] {
        assert_eq!(rules(&outcome(declared, real).unwrap_err()), ["array-type"]);
    }
}

#[test]
fn the_schema_has_every_type_where_it_belongs() {
    for &dtype in DType::ALL {
        let passes = |edits: &[(&str, &str)]| Descriptor::from_json(&edited(CSR, edits)).is_ok();
        let (name, is_value) = (dtype.name(), dtype.is_value());
        assert_eq!(passes(&[("uint8", name)]), dtype.is_index());
        assert_eq!(passes(&[("float32", name)]), is_value);
        let iso = format!("iso[{name}]");
        assert_eq!(passes(&[("float32", &iso)]), is_value && !dtype.is_packed());
        let fill = format!(r#""int8", "fill_value": "{name}"}}, "fill": true"#);
        assert_eq!(passes(&[(r#""float32"}"#, &fill)]), is_value);
        let quantized = |types: &str| {
            let keys = r#""quantization": {"zeros": {}, "offsets": {"scales": {}}}"#;
            passes(&[(r#""float32"}"#, &format!("{types}}}, {keys}"))])
        };
        let types =
            r#""int8", "zeros": "float32", "offsets": "float16", "offsets_scales": "bfloat16""#;
        assert_eq!(quantized(&edited(types, &[("int8", name)])), dtype.is_code());
        for operand in ["float32", "float16", "bfloat16"] {
            assert_eq!(quantized(&edited(types, &[(operand, name)])), dtype.is_operand());
        }
    }
}
