//! The diagnostics, word for word.

use insta::assert_snapshot;

use super::*;
use crate::Diagnostic;

/// What each edit of `text` gets, one after the other.
fn each(text: &str, edits: &[(&str, &str)]) -> String {
    let shown = edits.iter().map(|&edit| faults(&edited(text, &[edit])).to_string());
    shown.collect::<Vec<_>>().join("\n\n")
}

#[test]
fn slips_in_json() {
    assert_snapshot!(each(
        CSR,
        &[
            ("[2, 3]", "(2, 3)"),
            ("[2, 3]", "[2, 3,]"),
            ("[2, 3],", "[2, 3]"),
            (r#""CSR""#, "'CSR'"),
            (r#""CSR","#, r#""CSR", "fill": True,"#),
            (r#""CSR","#, r#""CSR", // by rows"#),
            (r#""CSR","#, r#""CSR", "format": "CSR","#),
            ("\n}}", ""),
            (CSR, "[]"),
            (CSR, ""),
        ]
    ));
}

#[test]
fn wrong_names() {
    assert_snapshot!(each(
        CSR,
        &[
            ("CSR", "csr"),
            ("CSR", "BSR"),
            ("float32", "complex64"),
            ("indices_1", "indices_0"),
            (r#""shape""#, r#""shpae""#),
            (r#""CSR","#, r#""CSR", "author": "A","#),
            (r#""CSR","#, r#""CSR", "structure": "symmetric","#),
            (r#""float32""#, r#""float32", "fill_value": "float32""#),
        ]
    ));
}

#[test]
fn habits_from_other_libraries_get_their_likely_cause() {
    let mends = |faults: Diagnostics| {
        faults.iter().map(|fault| fault.mend().unwrap_or_default().to_string()).collect::<Vec<_>>()
    };
    let mend = |text, edits: &[(&str, &str)]| mends(faults(&edited(text, edits)));
    assert_eq!(mend(CSR, &[("float32", "double")]), [r#"did you mean "float64"?"#]);
    assert_eq!(mend(CSR, &[("uint8", "int32_t")]), [r#"did you mean "int32"?"#]);
    assert_eq!(mend(CSR, &[("uint8", "long")]), [r#"give its width: "int32" or "int64""#]);
    let scipy =
        [("pointers_to_1", "indptr"), ("indices_1", "indices"), (r#""values""#, r#""data""#)];
    assert_eq!(
        mend(CSR, &scipy),
        scipy.map(|(ours, _)| format!("did you mean {:?}?", ours.trim_matches('"')))
    );

    let uncut = (r#""slice": [[0, 11], [0, 37]],"#, "");
    let cut = r#"to cut the padding off, add "slice": [[0, 11], [0, 37]]"#;
    assert_eq!(mend(BSR, &[uncut]), [cut]);
    assert_eq!(mend(BSR, &[(uncut.0, r#""transpose": [1, 0],"#), ("[11, 37]", "[37, 11]")]), [cut]);
    assert_eq!(mend(BSR, &[uncut, ("[11, 37]", "[13, 37]")]), [""]);
    let as_numpy = |order: &str| {
        let keys = format!(r#""transpose": {order},"#);
        edited(
            BSR,
            &[(uncut.0, &keys), ("[0, 2], [1, 3]", "[0], [1], [2, 3]"), ("11, 37", "16, 3, 10")],
        )
    };
    assert!(mends(faults(&as_numpy("[2, 0, 1]")))[0].ends_with(r#"write "transpose": [1, 2, 0]"#));
    read(&as_numpy("[1, 2, 0]"));

    let with_arrays = |text: &str, arrays| Descriptor::parse(text, Provenance::Typed, Some(arrays));
    let (csr, by_columns) = (csr_arrays(), edited(CSR, &[("[2, 3]", "[3, 2]")]));
    let is_csc = r#"there is a pointer for each column: is the format "CSC"?"#;
    assert_eq!(mends(with_arrays(&by_columns, &csr).unwrap_err()), [is_csc]);
    let is_csr = r#"there is a pointer for each row: is the format "CSR"?"#;
    assert_eq!(mends(with_arrays(&edited(CSR, &[("CSR", "CSC")]), &csr).unwrap_err()), [is_csr]);
}

#[test]
fn the_first_draft() {
    let edits = [(r#""shape": [11, 37],"#, ""), ("storage_shape", "shape")];
    assert_snapshot!(faults(&edited(BSR, &edits)));
}

#[test]
fn wrong_shapes() {
    assert_snapshot!(each(
        BSR,
        &[
            ("[11, 37]", "[12, 40]"),
            (r#""rank": 2"#, r#""rank": 1"#),
            ("[1, 3]", "[1]"),
            ("[0, 37]", "[0, 41]"),
            ("96", "6"),
            (r#""combine"#, r#""split_dims": [[3], [3, 3], [4], [4]], "combine"#),
        ]
    ));
}

#[test]
fn all_independent_faults_in_one_run() {
    let edits = [
        ("0.2.0-reshape", "1.0"),
        ("96", r#""96""#),
        ("uint32", "float32"),
        ("[1, 3]", "[1, 2]"),
        ("[0, 37]", "[37, 0]"),
        (r#""shape""#, r#""structure": "hermitian_lower", "shape""#),
    ];
    assert_snapshot!(faults(&edited(BSR, &edits)));
}

#[test]
fn wrong_arrays() {
    let arrays = arrays(&[("pointers_to_1", DType::U32, 12), ("indices_1", DType::I64, 5)]);
    assert_snapshot!(Descriptor::parse(BSR, Provenance::Written, Some(&arrays)).unwrap_err());
}

#[test]
fn a_fault_in_an_array_names_its_position() {
    let fault = Diagnostic::error("index-range", "out of range").in_array("indices_1", Some(0));
    let fault = fault.expected("less than 1000", 1001);
    assert_snapshot!(fault, @r"
    error[index-range]: out of range
     --> indices_1[0]
      = expected less than 1000, found 1001
    ");
    assert_eq!(json!(fault)["position"], 0);
}

#[test]
fn programs_get_the_same() {
    let faults = faults(&edited(CSR, &[("0.1.0", "0.1"), ("[2, 3]", r#"[2, "3"]"#)]));
    assert_snapshot!(serde_json::to_string_pretty(&faults).unwrap());
}

#[test]
fn text_from_the_file_is_escaped_and_cut() {
    let key = format!("\"\\u001b[2J\u{9b}\u{202e}{}\": 1, \"shape\"", "x".repeat(10_000));
    let shown = faults(&edited(CSR, &[(r#""shape""#, &key)])).to_string();
    assert!(shown.len() < 500 && shown.contains(r"\u{1b}[2J\u{9b}\u{202e}"), "{shown}");
    assert!(shown.chars().all(|c| c == '\n' || c == ' ' || c.is_ascii_graphic()), "{shown}");
}
