//! The forms of `quantization`.

use insta::assert_snapshot;

use super::*;
use crate::{Formula, Operand, Quantization, Role};

fn quantized(codes: DType, formula: Quantization) -> Descriptor {
    let plain = Descriptor::new(vec![2, 4], vec![Level::Dense(2)], codes, 8);
    Descriptor { quantization: Some(formula), ..plain }
}

fn operand(dtype: DType, block: &[u64]) -> Operand {
    Operand { dtype, block: (!block.is_empty()).then(|| block.into()) }
}

fn text(quantization: &str, data_types: &str) -> String {
    format!(
        r#"{{"binsparse": {{"version": "0.2.0-reshape", "format": "DMATR", "shape": [2, 4],
"number_of_stored_values": 8,
"quantization": {quantization},
"data_types": {{{data_types}}}}}}}"#
    )
}

#[test]
fn the_short_form_is_written_wherever_the_first_release_reads_it() {
    let written = |formula| {
        let descriptor = quantized(DType::I8, formula);
        assert_eq!(read(&descriptor.to_text()), descriptor);
        descriptor.to_json()["binsparse"]["quantization"].take()
    };
    let scaled = |dtype, block| Formula::scaled(operand(dtype, block));
    assert_eq!(written(scaled(DType::F32, &[])), json!({}));
    assert_eq!(written(scaled(DType::F8E8M0, &[1, 2])), json!({"block": [1, 2]}));
    assert_eq!(written(scaled(DType::I8, &[1, 2])), json!({"scales": {"block": [1, 2]}}));
    let nested = scaled(DType::F8E4M3, &[1, 2]).with(Role::ScaleScales, operand(DType::F32, &[]));
    assert_eq!(written(nested), json!({"scales": {"block": [1, 2], "scales": {}}}));

    let types = r#""values": "int8", "scales": "float16""#;
    let long = text(r#"{"scales": {"block": [1, 2]}}"#, types);
    assert_eq!(read(&long), read(&text(r#"{"block": [1, 2]}"#, types)));
}

#[test]
fn every_role_has_its_place_and_its_array() {
    let roles = Role::ALL[1..].iter().zip(1..);
    let formula = roles.fold(Formula::new(), |formula, (&role, width)| {
        formula.with(role, operand(DType::U3, &[1, width]))
    });
    let descriptor = quantized(DType::U5, formula.with_table(Role::Offsets, [0.5; 8]));
    assert_eq!(read(&descriptor.to_text()), descriptor);
    let keys = descriptor.to_json()["binsparse"].take();
    assert_eq!(keys["quantization"]["offsets"]["zeros"], json!({"block": [1, 7]}));
    assert_eq!(keys["data_types"]["offsets_zeros"], "packed[uint3]");

    // Eight zeros of three bits take three bytes, and four scales two.
    let lengths = Role::ALL.iter().zip([5, 3, 2, 2, 1, 1, 1, 1, 1, 1]);
    let list: Vec<_> = lengths.map(|(role, bytes)| (role.name(), DType::U8, bytes)).collect();
    assert_eq!(descriptor.check(&arrays(&list)), Ok(()));
    for k in 0..list.len() {
        let mut list = list.clone();
        list[k].2 += 1;
        let faults = descriptor.check(&arrays(&list)).unwrap_err();
        assert_eq!((rules(&faults), faults[0].array()), (vec!["array-length"], Some(list[k].0)));
    }
}

#[test]
fn a_table_keeps_every_bit() {
    // The shortest digits of 7.038531e-26 give its neighbour when they are read as a float64 first.
    let awkward = [-0.0, 0.0, 1.0, 0.1, f32::MAX, -f32::MIN_POSITIVE, 1e-45, 7.038531e-26];
    let table: Vec<f32> = awkward.into_iter().cycle().take(256).collect();
    let bits = |table: &[f32]| table.iter().map(|entry| entry.to_bits()).collect::<Vec<_>>();
    let descriptor = quantized(DType::U8, Formula::new().with_table(Role::Codes, table.clone()));
    for provenance in [Provenance::Typed, Provenance::Written] {
        let (again, _) = Descriptor::parse(&descriptor.to_text(), provenance, None).unwrap();
        assert_eq!(bits(again.quantization.unwrap().table(Role::Codes).unwrap()), bits(&table));
    }
}

#[test]
fn a_formula_that_no_descriptor_can_hold_is_refused() {
    let one = || operand(DType::U8, &[]);
    let scaled = || Formula::scaled(one());
    let arrays = arrays(&[("values", DType::U8, 1), ("scales", DType::U8, 1)]);
    for (formula, rule) in [
        (Formula::new(), "quantization-form"),
        (scaled().with(Role::Codes, one()), "quantization-form"),
        (scaled().with(Role::OffsetScales, one()), "quantization-form"),
        (scaled().with_table(Role::Offsets, [0.0; 256]), "quantization-form"),
        (
            scaled().with(Role::Zeros, one()).with_table(Role::Zeros, [0.0; 256]),
            "quantization-form",
        ),
        (scaled().with_table(Role::Codes, [0.0, f32::NAN]), "quantization-table"),
    ] {
        assert_eq!(rules(&quantized(DType::U1, formula).check(&arrays).unwrap_err()), [rule]);
    }
}

#[test]
fn slips() {
    let both = r#""values": "packed[uint1]", "scales": "float32""#;
    let shown = [
        (r#"{"block": [1, 2], "table": [0, 1]}"#, both),
        (r#"{"scale": {}}"#, both),
        (r#"{"scales": [1, 2]}"#, both),
        (r#"{"scales": {"block": [2]}}"#, both),
        (r#"{"scales": {"scales": {}}}"#, both),
        (r#"{"table": [0, 1]}"#, both),
        (r#"{"table": [0, 1e39, 2], "scales": {"table": [1, 2]}}"#, both),
        (r#"{"table": [0, NaN], "scales": {}}"#, both),
    ];
    assert_snapshot!(
        shown.map(|(keys, types)| faults(&text(keys, types)).to_string()).join("\n\n")
    );
}
