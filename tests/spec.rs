//! The specification, the source and the conformance cases name the same rules.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use binsparse::Descriptor;
use serde_json::Value;

/// The text of every file below `folder` that has this extension.
fn texts(folder: impl AsRef<Path>, extension: &str) -> Vec<(PathBuf, String)> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join(folder);
    let mut found = Vec::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            found.extend(texts(path, extension));
        } else if path.extension().is_some_and(|found| found == extension) {
            found.push((path.clone(), fs::read_to_string(path).unwrap()));
        }
    }
    found
}

/// Each rule's id, and whether a JSON case can break it.
fn rules() -> BTreeMap<String, bool> {
    let mut rules = BTreeMap::new();
    for (_, page) in texts("spec", "md") {
        for table in page.split("\n\n").filter(|part| part.starts_with("| Rule |")) {
            for row in table.lines().skip(2) {
                let [_, id, rest] = row.splitn(3, '`').collect::<Vec<_>>()[..] else {
                    panic!("no id in {row}")
                };
                let earlier = rules.insert(id.to_string(), !rest.starts_with(" †"));
                assert_eq!(earlier, None, "{id} is stated twice");
            }
        }
    }
    rules
}

#[test]
fn the_source_reports_only_stated_rules() {
    let rules = rules();
    let families: BTreeSet<_> = rules.keys().filter_map(|id| Some(id.split_once('-')?.0)).collect();
    // An id may reach `Diagnostic::error` through a helper, so anything spelt like one counts too.
    let spelt_like_an_id = |text: &str| {
        text.split_once('-').is_some_and(|(family, rest)| {
            families.contains(family) && rest.bytes().all(|c| c.is_ascii_lowercase() || c == b'-')
        })
    };
    let mut used = BTreeSet::new();
    for (path, source) in [texts("src", "rs"), texts("schema", "json")].concat() {
        let pieces: Vec<_> = source.split('"').collect();
        for (before, text) in pieces.iter().zip(&pieces[1..]) {
            if before.trim_end().ends_with("Diagnostic::error(") || spelt_like_an_id(text) {
                assert!(rules.contains_key(*text), "spec/ lacks the rule {text} of {path:?}");
                used.insert(text.to_string());
            }
        }
    }
    assert!(used.contains("level-rank") && used.contains("transpose-twice"), "found {used:?}");
}

#[test]
fn every_rule_has_a_case_on_each_side() {
    let named = |folder: &str, key: &str| -> BTreeSet<String> {
        let cases = texts(folder, "json").into_iter();
        let ids = cases.map(|(_, text)| text.parse::<Value>().unwrap()["expect"][key].take());
        let ids = ids.flat_map(|ids| ids.as_array().cloned().unwrap_or(vec![ids]));
        ids.map(|id| id.as_str().unwrap().into()).collect()
    };
    let breakable: BTreeSet<_> = rules().into_iter().filter(|rule| rule.1).map(|r| r.0).collect();
    for named in [named("fixtures/valid", "rules"), named("fixtures/invalid", "refused")] {
        let odd: Vec<_> = breakable.symmetric_difference(&named).collect();
        assert!(odd.is_empty(), "rules without a case, or cases without a rule: {odd:?}");
    }
}

#[test]
fn the_examples_are_valid() {
    let pages = texts("spec", "md");
    let blocks = pages.iter().flat_map(|(_, page)| page.split("```json\n").skip(1));
    let examples: Vec<_> = blocks.map(|block| block.split("```").next().unwrap()).collect();
    assert!(examples.len() >= 2);
    for example in examples {
        let (_, warnings) = Descriptor::from_json(example).unwrap();
        assert!(warnings.is_empty(), "{warnings}");
    }
}
