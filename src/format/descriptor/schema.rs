//! Runs the published JSON Schema, and words what it finds.

use std::sync::LazyLock;

use serde_json::Value;

use super::{
    keywords::{Breach, breaches},
    names::nearest,
    report::{Path, Place, Report},
};
use crate::{DType, Diagnostic, Role, format::diagnostic::shortened};

pub(super) static SCHEMA: LazyLock<Value> = LazyLock::new(|| {
    serde_json::from_str(include_str!("../../../schema/binsparse.schema.json"))
        .expect("the schema is JSON")
});

/// The keys that the `binsparse` object can have.
pub(super) fn descriptor_keys() -> Vec<&'static str> {
    keys_of(&SCHEMA["properties"]["binsparse"])
}

fn keys_of(schema: &Value) -> Vec<&str> {
    schema["properties"].as_object().into_iter().flatten().map(|(key, _)| key.as_str()).collect()
}

/// Reports where `wrapper` breaks the schema, and sets those values aside.
pub(super) fn check(wrapper: &Value, report: &mut Report) {
    let mut breaches = breaches(&SCHEMA, wrapper);
    // A misspelt key explains a missing one, and a malformed value explains a clash between keys.
    breaches.sort_by_key(|breach| match breach.keyword {
        _ if clash(breach).is_some() => 3,
        "additionalProperties" => 0,
        "required" => 1,
        _ => 2,
    });
    let mut clashes = Vec::new();
    for breach in &breaches {
        let path = breach.path.clone();
        match (clash(breach), breach.keyword) {
            // The schema knows these rules for the named formats only, and has no room for a mend.
            (Some(("level-rank" | "data-types", _)), _) => {}
            (Some(found), _) if clashes.contains(&found) => {}
            (Some(found), _) => {
                clashes.push(found);
                keys_clash(found, path, report);
            }
            (_, "additionalProperties") => {
                unknown_key(&path, &breach.key, &keys_of(breach.schema), report);
            }
            (_, "required") => missing_key(path.join(&breach.key), report),
            _ if report.is_set_aside(&path) => {}
            _ => {
                report.at(path.clone(), bad_value(breach));
                report.set_aside(path);
            }
        }
    }
}

/// The id and the message of the rule over several keys that is broken, if it is such a one.
fn clash(breach: &Breach<'static, '_>) -> Option<(&'static str, &'static str)> {
    let rule = breach.rule?;
    rule["title"].as_str().zip(rule["description"].as_str())
}

fn keys_clash((rule, message): (&'static str, &str), path: Path, report: &mut Report) {
    let explained_by = match rule {
        "format-custom" => &["format", "custom"][..],
        "storage-shape" => &["storage_shape"],
        "value-type" | "quantization-form" => &["quantization"],
        _ => &[],
    };
    if !explained_by.iter().any(|key| report.is_set_aside(&Path::of(key))) {
        report.add(Place::Key(path.clone()), Diagnostic::error(rule, message));
    }
    if rule == "quantization-form" {
        report.set_aside(path);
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
        ["quantization", "groups", _] => "quantization-groups",
        ["quantization", ..] if steps.contains(&"table") => "quantization-table",
        ["quantization", ..] if steps.contains(&"block") => "quantization-block",
        ["quantization", ..] => "quantization-form",
        ["data_types"] => "data-types",
        ["data_types", "values" | "fill_value"] => "value-type",
        ["data_types", name] if Role::ALL.iter().any(|role| role.name() == name) => {
            "quantization-types"
        }
        ["data_types", _] => "index-type",
        _ => "wrapper",
    }
}

fn bad_value(breach: &Breach) -> Diagnostic {
    let (path, found) = (&breach.path, breach.found);
    let (name, argument) = (path.name(), &breach.schema[breach.keyword]);
    let mut mend = None;
    let expected = match breach.keyword {
        "enum" => {
            let options = argument.as_array().into_iter().flatten().filter_map(Value::as_str);
            let options: Vec<_> = options.collect();
            mend = found.as_str().and_then(|typed| name_mend(typed.trim(), &options));
            let (iso, plain): (Vec<_>, Vec<&str>) =
                options.iter().partition(|option| option.starts_with("iso["));
            let iso = if iso.is_empty() { "" } else { ", or iso[...] of one that is not packed" };
            format!("one of {}{iso}", plain.join(", "))
        }
        _ if *path == Path::of("version") => {
            r#""0.1.0", another "0.1.x", or "0.2.0-reshape""#.into()
        }
        "minimum" => format!("at least {argument}"),
        "maximum" => "less than 2^63".into(),
        "minItems" if *argument == 1 => "a list that is not empty".into(),
        "minItems" | "maxItems" => "[start, end]".into(),
        "false" => "no such key in the element level".into(),
        _ => {
            let unquoted = found.as_str().and_then(|text| text.parse::<Value>().ok());
            mend = unquoted.map(|_| "remove the quotes".into());
            match argument.as_str().unwrap_or_default() {
                "array" => "a list".into(),
                "number" => "a number".into(),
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
    if offers("float32") && lower == "float" {
        return Some(r#"give its width: "float32" or "float64""#.into());
    }
    if offers("int32") && ["int", "long"].contains(&&*lower) {
        return Some(r#"give its width: "int32" or "int64""#.into());
    }
    let as_in_c = match &*lower {
        "double" => "float64",
        "single" => "float32",
        "half" => "float16",
        name => name.strip_suffix("_t").unwrap_or(name),
    };
    // A real type in the wrong place is no misspelling of another.
    let meant = match as_in_c.parse::<DType>() {
        Ok(dtype) => offers(dtype.name()).then_some(dtype.name()),
        Err(_) => nearest(typed, options.iter().copied()),
    };
    meant.map(|meant| format!("did you mean \"{meant}\"?"))
}
