//! Runs the published JSON Schema, and words what it finds.

use std::sync::LazyLock;

use jsonschema::{ValidationError, Validator, error::ValidationErrorKind as Kind};
use serde_json::Value;

use super::{
    names::nearest,
    report::{Path, Place, Report},
};
use crate::{DType, Diagnostic, format::diagnostic::shortened};

static SCHEMA: LazyLock<Value> = LazyLock::new(|| {
    serde_json::from_str(include_str!("../../../schema/binsparse.schema.json"))
        .expect("the schema is JSON")
});

static VALIDATOR: LazyLock<Validator> =
    LazyLock::new(|| jsonschema::draft202012::new(&SCHEMA).expect("the schema is valid"));

const DESCRIPTOR: &str = "/properties/binsparse";

/// The keys that the `binsparse` object can have.
pub(super) fn descriptor_keys() -> Vec<&'static str> {
    keys_at(DESCRIPTOR)
}

fn keys_at(subschema: &str) -> Vec<&'static str> {
    let properties = SCHEMA.pointer(subschema).and_then(|schema| schema["properties"].as_object());
    properties.into_iter().flat_map(|keys| keys.keys().map(String::as_str)).collect()
}

/// Reports where `wrapper` breaks the schema, and sets those values aside.
pub(super) fn check(wrapper: &Value, report: &mut Report) {
    let mut errors: Vec<_> = VALIDATOR.iter_errors(wrapper).collect();
    // A misspelt key explains a missing one, and a malformed value explains a clash between keys.
    errors.sort_by_key(|error| match error.kind() {
        _ if clash(error).is_some() => 3,
        Kind::AdditionalProperties { .. } => 0,
        Kind::Required { .. } => 1,
        _ => 2,
    });
    let mut clashes = Vec::new();
    for error in &errors {
        let path = Path(error.instance_path().iter().map(|step| step.to_string()).collect());
        match (clash(error), error.kind()) {
            (Some(found), _) if clashes.contains(&found) => {}
            (Some(found), _) => {
                clashes.push(found);
                keys_clash(found, path, report);
            }
            (_, Kind::AdditionalProperties { unexpected }) => {
                let (subschema, _) = error.schema_path().as_str().rsplit_once('/').unzip();
                let known = keys_at(subschema.unwrap_or_default());
                unexpected.iter().for_each(|key| unknown_key(&path, key, &known, report));
            }
            (_, Kind::Required { property }) => {
                missing_key(path.join(property.as_str().unwrap_or_default()), report);
            }
            _ if report.is_set_aside(&path) => {}
            _ => {
                report.at(path.clone(), bad_value(&path, error));
                report.set_aside(path);
            }
        }
    }
}

/// The rule and the message of an error against one of the schema's rules over several keys.
fn clash(error: &ValidationError) -> Option<(&'static str, &'static str)> {
    let path = error.schema_path().as_str().strip_prefix(DESCRIPTOR)?.strip_prefix("/allOf/")?;
    let number: usize = path.split('/').next()?.parse().ok()?;
    let rule = &SCHEMA.pointer(DESCRIPTOR)?["allOf"][number];
    rule["title"].as_str().zip(rule["description"].as_str())
}

fn keys_clash((rule, message): (&'static str, &str), path: Path, report: &mut Report) {
    let explained_by = match rule {
        "format-custom" => &["format", "custom"][..],
        "storage-shape" => &["storage_shape"],
        _ => &[],
    };
    if !explained_by.iter().any(|key| report.is_set_aside(&Path::of(key))) {
        report.add(Place::Key(path), Diagnostic::error(rule, message));
    }
}

fn unknown_key(object: &Path, key: &str, known: &[&str], report: &mut Report) {
    let message = format!("`{}` is not a key of `{}`", shortened(key), object.name());
    let fault = Diagnostic::error("key-unknown", message);
    let fault = if let Some(meant) = nearest(key, known.iter().copied()) {
        report.set_aside(object.join(meant));
        fault.help(format!("did you mean \"{meant}\"?"))
    } else if descriptor_keys().contains(&key) {
        report.set_aside(Path::of(key));
        fault.help("it goes directly inside `binsparse`")
    } else if *object == Path::descriptor() {
        fault.help("your own keys go beside `binsparse`")
    } else {
        fault.help(format!("the keys here are {}", known.join(", ")))
    };
    report.add(Place::Key(object.join(key)), fault);
}

fn missing_key(path: Path, report: &mut Report) {
    if report.is_set_aside(&path) {
        return;
    }
    let rule = if path == Path::descriptor() { "wrapper" } else { "key-missing" };
    let mut fault = Diagnostic::error(rule, format!("the key `{}` is missing", path.name()));
    if path == Path::of("version") {
        fault = fault.help(r#"add "version": "0.1.0""#);
    }
    report.add(Place::Key(path.clone()), fault);
    report.set_aside(path);
}

/// The rule that gives the form of the value at `path`.
pub(super) fn rule_of(path: &Path) -> &'static str {
    let steps: Vec<_> = path.0.iter().skip(1).map(String::as_str).collect();
    match steps[..] {
        ["version"] => "version",
        ["format"] => "format-name",
        ["custom", "transpose", ..] | ["transpose", ..] => "transpose",
        ["custom"] => "format-custom",
        ["custom", ..] => "level-form",
        ["shape", ..] => "shape",
        ["storage_shape", ..] => "storage-shape",
        ["split_dims", ..] => "split-dims",
        ["combine_dims", ..] => "combine-dims",
        ["slice", ..] => "slice",
        ["number_of_stored_values"] => "stored-count",
        ["fill"] => "fill",
        ["structure"] => "structure-name",
        ["quantization", ..] => "quantization-block",
        ["data_types"] => "data-types",
        ["data_types", "scales"] => "quantization-types",
        ["data_types", "values" | "fill_value"] => "value-type",
        ["data_types", _] => "index-type",
        _ => "wrapper",
    }
}

fn bad_value(path: &Path, error: &ValidationError) -> Diagnostic {
    let (name, found) = (path.name(), error.instance());
    let mut mend = None;
    let expected = match error.kind() {
        Kind::Enum { options } => {
            let options = options.as_array().into_iter().flatten().filter_map(Value::as_str);
            let options: Vec<_> = options.collect();
            mend = found.as_str().and_then(|typed| name_mend(typed, &options));
            let (iso, plain): (Vec<_>, Vec<&str>) =
                options.iter().partition(|option| option.starts_with("iso["));
            let iso = if iso.is_empty() { "" } else { ", or iso[...] of one that is not packed" };
            format!("one of {}{iso}", plain.join(", "))
        }
        _ if *path == Path::of("version") => {
            r#""0.1.0", another "0.1.x", or "0.2.0-reshape""#.into()
        }
        Kind::Minimum { limit } => format!("at least {limit}"),
        Kind::Maximum { .. } => "less than 2^63".into(),
        Kind::MinItems { limit: 1 } => "a list that is not empty".into(),
        Kind::MinItems { .. } | Kind::MaxItems { .. } => "[start, end]".into(),
        Kind::FalseSchema => "no such key in the element level".into(),
        _ => {
            let unquoted = found.as_str().and_then(|text| text.parse::<Value>().ok());
            mend = unquoted.map(|_| "remove the quotes".into());
            let kind = SCHEMA.pointer(error.schema_path().as_str()).and_then(Value::as_str);
            match kind.unwrap_or_default() {
                "array" => "a list".into(),
                "boolean" => "true or false".into(),
                kind => format!("an {kind}"),
            }
        }
    };
    let fault = Diagnostic::error(rule_of(path), format!("`{name}` cannot have this value"))
        .expected(expected, shortened(&found.to_string()));
    match mend {
        Some(mend) => fault.help(mend),
        None => fault,
    }
}

/// The mend for a name that is not among `options`.
fn name_mend(typed: &str, options: &[&str]) -> Option<String> {
    let lower = typed.to_lowercase();
    let offers = |name: &str| options.contains(&name);
    if offers("CSR") && ["bsr", "bsc", "gcxs", "csf"].contains(&&*lower) {
        return Some(format!("{typed} has no name: write \"custom\" and give its levels"));
    }
    if offers(&format!("{lower}_lower")) {
        return Some(format!("name the stored triangle: \"{lower}_lower\" or \"{lower}_upper\""));
    }
    if offers("symmetric_lower") && lower == "general" {
        return Some("remove the key".into());
    }
    // A real type in the wrong place is no misspelling of another.
    let meant = match lower.parse::<DType>() {
        Ok(dtype) => offers(dtype.name()).then_some(dtype.name()),
        Err(_) => nearest(typed, options.iter().copied()),
    };
    meant.map(|meant| format!("did you mean \"{meant}\"?"))
}
