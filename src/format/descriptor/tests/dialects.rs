//! What other implementations write.

use super::*;
use crate::Severity;

const CSR_LEVELS: &str = r#"{"level": {"level_desc": "dense", "rank": 1,
    "level": {"level_desc": "sparse", "rank": 1, "level": {"level_desc": "element"}}}}"#;

fn written(text: &str) -> Result<(Descriptor, Diagnostics), Diagnostics> {
    Descriptor::parse(text, Provenance::Written, Some(&csr_arrays()))
}

#[test]
fn a_dialect_loads_with_a_warning_but_may_not_be_typed() {
    let both = format!(r#""custom": {CSR_LEVELS}, "shape""#);
    let dialects: [(&str, &[(&str, &str)]); 7] = [
        ("version", &[(r#""0.1.0""#, "0.1")]),
        ("key-missing", &[(r#""version": "0.1.0","#, "")]),
        ("key-missing", &[(r#""number_of_stored_values": 3,"#, "")]),
        ("key-unknown", &[("number_of_stored_values", "nnz")]),
        ("key-unknown", &[(r#""shape""#, r#""attrs": {}, "shape""#)]),
        ("format-custom", &[(r#""shape""#, &both)]),
        ("wrapper", &[(r#"{"binsparse": "#, ""), ("\n}}", "}")]),
    ];
    for (rule, edits) in dialects {
        let text = edited(CSR, edits);
        let (descriptor, warnings) = written(&text).unwrap();
        assert_eq!((descriptor, rules(&warnings)), (read(CSR), vec![rule]), "{text}");
        assert_eq!(rules(&faults(&text)), [rule], "{text}");
    }
}

#[test]
fn a_short_version_is_a_warning_even_when_typed() {
    let (_, warnings) = Descriptor::from_json(&edited(CSR, &[("0.1.0", "0.1")])).unwrap();
    assert_eq!((warnings[0].rule, warnings[0].severity()), ("version", Severity::Warning));
}

#[test]
fn annotations_become_user_keys() {
    let inside = (r#""shape""#, r#""attributes": {"id":36893488147419103232}, "shape""#);
    let (descriptor, _) = written(&edited(CSR, &[inside])).unwrap();
    assert!(descriptor.to_text().ends_with(r#"},"attributes":{"id":36893488147419103232}}"#));
    let clash = edited(&with_user_keys(r#""attributes": 1"#), &[inside]);
    assert_eq!(rules(&written(&clash).unwrap_err()), ["key-unknown"]);
}

#[test]
fn a_name_and_custom_must_agree() {
    let outcome = |name: &str, transpose: Value| {
        let level = json!({"level_kind": "dense", "rank": 2, "level": {"level_kind": "element"}});
        let keys = json!({"version": "0.1", "format": name, "shape": [2, 3],
            "tensor": {"level": level, "transpose": transpose},
            "number_of_stored_values": 6, "data_types": {"values": "int8"}});
        let text = json!({"binsparse": keys}).to_string();
        let outcome = Descriptor::parse(&text, Provenance::Written, None);
        outcome.map(|(descriptor, _)| descriptor.format).map_err(|faults| faults[0].rule)
    };
    assert_eq!(outcome("DMAT", json!([0, 1])), Ok(Some("DMATR")));
    assert_eq!(outcome("DMATC", json!([1, 0])), Ok(Some("DMATC")));
    assert_eq!(outcome("DMATR", json!([1, 0])), Err("format-custom"));
    assert_eq!(outcome("CSC", json!([1, 0])), Err("format-custom"));
}

#[test]
fn the_transpose_of_finch_is_translated_or_refused() {
    let outcome = |marks: &str| {
        let text = format!(
            r#"{{"binsparse": {{{marks}, "shape": [2, 3, 4], "number_of_stored_values": 24,
            "data_types": {{"values": "int8"}}, "custom": {{"transpose": [0, 2, 1],
            "level": {{"level_desc": "dense", "rank": 3, "level": {{"level_desc": "element"}}}}}}}}}}"#
        );
        match Descriptor::parse(&text, Provenance::Written, None) {
            Ok((read, warnings)) => {
                Ok((read.storage_shape, rules(&warnings).contains(&"transpose")))
            }
            Err(faults) => Err(faults[0].rule),
        }
    };
    let (standard, translated) = (Ok((vec![2, 4, 3], false)), Ok((vec![3, 2, 4], true)));
    assert_eq!(outcome(r#""version": "0.1", "attrs": {}"#), translated);
    assert_eq!(outcome(r#""version": "0.1""#), standard);
    assert_eq!(outcome(r#""version": "0.1.0", "format": "custom", "attrs": {"a": 1}"#), standard);
    assert_eq!(outcome(r#""version": "0.1", "format": "custom", "attrs": {}"#), Err("transpose"));
    assert_eq!(outcome(r#""version": "0.1.0", "attrs": {}"#), Err("transpose"));
}
