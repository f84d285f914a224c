//! The conformance cases, as far as a descriptor and the arrays' lengths decide them.

use std::{fs, path::Path, sync::LazyLock};

use proptest::{prelude::*, sample::Index, test_runner::RngSeed};

use super::*;

/// The rules that only the arrays' contents can break.
const DATA_RULES: [&str; 13] = [
    "pointers-start",
    "pointers-order",
    "pointers-end",
    "index-range",
    "index-order",
    "index-unique",
    "empty-fibre",
    "structure-triangle",
    "structure-negation",
    "structure-fill",
    "fill-exact",
    "quantization-groups",
    "json-arrays",
];

/// Each case's name, its content, and the text to read.
fn cases(folder: &str) -> Vec<(String, Value, String)> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures").join(folder);
    let mut paths: Vec<_> = fs::read_dir(folder).unwrap().map(|e| e.unwrap().path()).collect();
    paths.sort();
    assert!(!paths.is_empty());
    let case = |path: &Path| {
        let file = fs::read_to_string(path).unwrap();
        let case: Value = file.parse().unwrap();
        let text = case["text"].as_str().map_or(file, String::from);
        (path.display().to_string(), case, text)
    };
    paths.iter().map(|path| case(path)).collect()
}

/// Zeros of the types and lengths that a case's arrays have.
fn arrays_of(case: &Value) -> Arrays {
    let lists = case["arrays"].as_object().into_iter().flatten().filter_map(|(name, list)| {
        let declared = case["binsparse"]["data_types"][name].as_str()?;
        let element = declared.strip_prefix("iso[").and_then(|rest| rest.strip_suffix(']'));
        let dtype: DType = element.unwrap_or(declared).parse().ok()?;
        Some((name.as_str(), dtype.carrier(), list.as_array().map_or(3, Vec::len)))
    });
    arrays(&lists.collect::<Vec<_>>())
}

#[test]
fn valid_cases_pass_and_survive_writing() {
    for (name, case, text) in cases("valid") {
        let arrays = arrays_of(&case);
        let (descriptor, _) = Descriptor::parse(&text, Provenance::Typed, Some(&arrays))
            .unwrap_or_else(|faults| panic!("{name}: {faults}"));
        assert_eq!(json!(descriptor.shape), case["expect"]["shape"], "{name}");
        assert_eq!(read(&text), descriptor, "{name}");
        assert_eq!(descriptor.check(&arrays), Ok(()), "{name}");
        let again = read(&descriptor.to_text());
        assert_eq!(Descriptor { format: descriptor.format, ..again }, descriptor, "{name}");
    }
}

#[test]
fn invalid_cases_break_their_rule_and_no_other() {
    for (name, case, text) in cases("invalid") {
        let rule = case["expect"]["refused"].as_str().unwrap();
        // A JSON file's descriptor is read alone first, to learn the types of its arrays.
        let outcome = Descriptor::parse(&text, Provenance::Typed, None)
            .and_then(|_| Descriptor::parse(&text, Provenance::Typed, Some(&arrays_of(&case))));
        match outcome {
            Ok(_) => assert!(DATA_RULES.contains(&rule), "{name} passes"),
            Err(faults) => assert!(faults.iter().all(|f| f.rule == rule), "{name}: {faults}"),
        }
    }
}

/// The JSON pointer of every value in `value`.
fn pointers(value: &Value, at: String, all: &mut Vec<String>) {
    for (key, member) in value.as_object().into_iter().flatten() {
        pointers(member, format!("{at}/{key}"), all);
    }
    for (k, item) in value.as_array().into_iter().flatten().enumerate() {
        pointers(item, format!("{at}/{k}"), all);
    }
    all.push(at);
}

/// Reading ends in a reason, or in a descriptor that can be written and read again.
fn ends_well(text: &str, arrays: &Arrays) {
    for provenance in [Provenance::Typed, Provenance::Written] {
        for arrays in [None, Some(arrays)] {
            match Descriptor::parse(text, provenance, arrays) {
                Ok((descriptor, warnings)) => {
                    assert!(!warnings.has_errors());
                    assert_eq!(descriptor.shape_steps().pop().unwrap().1, descriptor.shape);
                    let mut arrays = arrays.cloned();
                    arrays.iter_mut().for_each(|arrays| descriptor.adapt(arrays));
                    Descriptor::parse(&descriptor.to_text(), Provenance::Typed, arrays.as_ref())
                        .unwrap();
                }
                Err(faults) => assert!(faults.has_errors() && !faults.to_string().is_empty()),
            }
        }
    }
}

static ALL: LazyLock<Vec<(String, Value, String)>> =
    LazyLock::new(|| [cases("valid"), cases("invalid")].concat());

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 4000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_value_anywhere_ends_well(case: Index, edits in prop::collection::vec(any::<[Index; 2]>(), 1..4)) {
        let odd = json!([null, true, -1, 0, 1, 2, 0.1, 1e19, i64::MAX, u64::MAX, 1u64 << 32, "", "0.1",
            "custom", "CSC", "dense", "sparse", "element", "iso[int8]", [], [[]], [1, 0], {}]);
        let case = &case.get(&ALL).1;
        let mut keys = case["binsparse"].clone();
        for [place, value] in edits {
            let mut all = Vec::new();
            pointers(&keys, String::new(), &mut all);
            *keys.pointer_mut(place.get::<String>(&all)).unwrap() = value.get(odd.as_array().unwrap()).clone();
        }
        ends_well(&json!({"binsparse": keys}).to_string(), &arrays_of(case));
    }

    #[test]
    fn any_slip_in_the_text_ends_well(case: Index, at: Index, cut in 0..12usize, typed in r#"[\]\[{}",:\\\n0-9é😀\x00]{0,3}"#) {
        let (_, case, text) = case.get(&ALL);
        let start = text.floor_char_boundary(at.index(text.len()));
        let rest = &text[text.ceil_char_boundary(start + cut)..];
        ends_well(&format!("{}{typed}{rest}", &text[..start]), &arrays_of(case));
    }
}
