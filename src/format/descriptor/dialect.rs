//! Rewrites what other implementations write into the standard form, before anything is checked.

use serde_json::{Map, Value, json};

use super::{
    Level, Provenance,
    draft::{levels_of, typed},
    names::NamedFormat,
    report::{Path, Place, Report},
    reshape::is_permutation,
    schema, unsigned_skew,
};
use crate::{DType, Diagnostic, Severity};

type Object = Map<String, Value>;

const COUNT: &str = "number_of_stored_values";

/// A dialect's key, the standard one, and who writes the former.
pub(super) const RENAMED: [(&str, &str, &str); 3] = [
    ("nnz", COUNT, "the C reference's"),
    ("tensor", "custom", "Finch.jl's"),
    ("level_kind", "level_desc", "Finch.jl's"),
];

/// Keys under which dialects keep the user's data inside `binsparse`.
pub(super) const ANNOTATIONS: [&str; 2] = ["attrs", "attributes"];

/// Reports each change against the rule that it mends. Returns `false` if the count of stored
/// values is a stand-in for one that the arrays must give.
pub(super) fn normalize(
    wrapper: &mut Value,
    provenance: Provenance,
    has_arrays: bool,
    report: &mut Report,
) -> bool {
    let severity =
        if provenance == Provenance::Typed { Severity::Error } else { Severity::Warning };
    let mut dialect = Dialect { severity, report };
    let Some(wrapper) = wrapper.as_object_mut() else { return true };
    dialect.wrap(wrapper);
    let Some(Value::Object(keys)) = wrapper.get_mut("binsparse") else { return true };
    let mut keys = std::mem::take(keys);

    let by_finch = keys.contains_key("attrs") || keys.contains_key("tensor");
    dialect.move_annotations(&mut keys, wrapper);
    dialect.rename(&mut keys, &Path::descriptor());
    keys.values_mut().for_each(whole_numbers);
    if by_finch {
        dialect.finch_transpose(&mut keys);
    }
    dialect.version(&mut keys);
    dialect.format(&mut keys);
    let infer_count = provenance == Provenance::Written && has_arrays && !keys.contains_key(COUNT);
    if infer_count {
        dialect.supply(&mut keys, COUNT, 0.into(), format!("add \"{COUNT}\""));
    }
    wrapper["binsparse"] = keys.into();
    !infer_count
}

/// Gives the unsigned values of a skew-symmetric matrix a signed type. Returns whether it did.
pub(super) fn sign_skew_values(wrapper: &mut Value, report: &mut Report) -> bool {
    let structure = wrapper["binsparse"]["structure"].as_str().unwrap_or_default();
    let is_skew = structure.starts_with("skew_symmetric_");
    let Some(declared) = wrapper.pointer_mut("/binsparse/data_types/values").filter(|_| is_skew)
    else {
        return false;
    };
    let name = declared.as_str().unwrap_or_default();
    let is_named = |dtype: &&DType| name == dtype.name() || name == format!("iso[{dtype}]");
    let Some(&unsigned) = DType::ALL.iter().find(is_named) else { return false };
    let Some(signed) = unsigned_skew::signed(unsigned) else { return false };
    *declared = name.replace(unsigned.name(), signed.name()).into();
    let message = format!("the values are {unsigned}, which cannot hold their negative mirrors");
    let fault = Diagnostic::error("structure-type", message)
        .help(format!("store them as {signed}, as they are read"));
    report.at(Path::of("data_types").join("values"), fault.with_severity(Severity::Warning));
    true
}

struct Dialect<'r> {
    severity: Severity,
    report: &'r mut Report,
}

impl Dialect<'_> {
    fn note(&mut self, place: Place, fault: Diagnostic) {
        self.report.add(place, fault.with_severity(self.severity));
    }

    fn wrap(&mut self, wrapper: &mut Object) {
        if wrapper.contains_key("binsparse") || !wrapper.contains_key("shape") {
            return;
        }
        let known = schema::descriptor_keys();
        let (keys, user_keys): (Object, Object) =
            std::mem::take(wrapper).into_iter().partition(|(key, _)| {
                known.contains(&&**key) || RENAMED.iter().any(|renamed| renamed.0 == key)
            });
        *wrapper = user_keys;
        wrapper.insert("binsparse".into(), keys.into());
        let fault = Diagnostic::error("wrapper", "the descriptor has no `binsparse` wrapper");
        self.note(Place::Key(Path::default()), fault.help(r#"write {"binsparse": {...}}"#));
    }

    fn move_annotations(&mut self, keys: &mut Object, wrapper: &mut Object) {
        for name in ANNOTATIONS {
            let Some(value) = keys.shift_remove(name) else { continue };
            let message = format!("`{name}` stands inside `binsparse`");
            let fault = Diagnostic::error("key-unknown", message);
            let place = Place::Key(Path::of(name));
            if value == json!({}) {
                self.note(place, fault.help("remove it"));
            } else if wrapper.contains_key(name) {
                self.report.add(place, fault.help("merge it into the one beside `binsparse`"));
            } else {
                self.note(place, fault.help("your own keys go beside `binsparse`"));
                wrapper.insert(name.into(), value);
            }
        }
    }

    /// Renames the keys of the descriptor and of its levels, with one note for each name.
    fn rename(&mut self, keys: &mut Object, path: &Path) {
        let [count, custom, level_desc] = RENAMED;
        let mut note = |(old, new, writer): (&str, &str, &str), path: &Path| {
            let message = format!("`{old}` is {writer} name for `{new}`");
            let fault = Diagnostic::error("key-unknown", message).help(format!("write \"{new}\""));
            self.note(Place::Key(path.join(old)), fault);
        };
        for renamed in [count, custom] {
            if rename_key(keys, renamed) {
                note(renamed, path);
            }
        }
        let mut path = path.join("custom").join("level");
        let mut level = keys.get_mut("custom").and_then(|custom| custom.get_mut("level"));
        let mut outermost = None;
        while let Some(Value::Object(keys)) = level {
            if rename_key(keys, level_desc) {
                outermost.get_or_insert(path.clone());
            }
            (level, path) = (keys.get_mut("level"), path.join("level"));
        }
        if let Some(path) = outermost {
            note(level_desc, &path);
        }
    }

    /// Finch.jl's releases that stamp "0.1" list the inverse permutation, counted from the innermost
    /// level, and give such a tensor no `format`. Later ones stamp "0.1.0" and write the standard.
    fn finch_transpose(&mut self, keys: &mut Object) {
        let (has_format, old_stamp) =
            (keys.contains_key("format"), keys.get("version").is_some_and(|v| v == "0.1"));
        let Some(value) = keys.get_mut("custom").and_then(|c| c.get_mut("transpose")) else {
            return;
        };
        let Some(written) = typed::<Vec<usize>>(value).filter(|t| is_permutation(t)) else {
            return;
        };
        let last = written.len().saturating_sub(1);
        let mut meant = written.clone();
        written.iter().enumerate().for_each(|(k, &dim)| meant[last - dim] = last - k);
        if meant == written || (has_format && !old_stamp) {
            return;
        }
        let place = Place::Value(Path::of("custom").join("transpose"));
        if has_format || !old_stamp {
            let message = "Finch.jl's releases differ on what this `transpose` means";
            let mend = format!(
                "set \"version\": \"0.1.0\" and \"format\": \"custom\", with {meant:?} if the \
                 file is from a release that stamps \"0.1\", and with {written:?} otherwise"
            );
            self.report.add(place, Diagnostic::error("transpose", message).help(mend));
        } else {
            let message = format!("Finch.jl's `transpose` {written:?} means {meant:?}");
            let mend = format!("write {meant:?}, with \"format\": \"custom\"");
            self.note(place, Diagnostic::error("transpose", message).help(mend));
            *value = meant.into();
        }
    }

    fn version(&mut self, keys: &mut Object) {
        let Some(version) = keys.get_mut("version") else {
            if self.severity == Severity::Warning {
                self.supply(keys, "version", "0.1.0".into(), r#"add "version": "0.1.0""#.into());
            }
            return;
        };
        let (message, severity) = match &*version {
            short if short == "0.1" => ("the version lacks its third number", Severity::Warning),
            number if number == 0.1 => ("the version is a number", self.severity),
            _ => return,
        };
        let fault = Diagnostic::error("version", message).help(r#"write "0.1.0""#);
        self.report.at(Path::of("version"), fault.with_severity(severity));
        *version = "0.1.0".into();
    }

    fn format(&mut self, keys: &mut Object) {
        let Some(custom) = keys.get("custom") else { return };
        let Some(name) = keys.get("format") else {
            return self.supply(
                keys,
                "format",
                "custom".into(),
                r#"add "format": "custom""#.into(),
            );
        };
        let Some(format) = name.as_str().and_then(NamedFormat::find) else { return };
        let place = Place::Key(Path::of("custom"));
        if agree(format, custom) {
            let message = format!("`custom` repeats what the format {name} says");
            self.note(place, Diagnostic::error("format-custom", message).help("remove one"));
        } else {
            let message = format!("`custom` does not describe the format {name}");
            let mend = r#"remove `custom`, or write "format": "custom""#;
            self.report.add(place, Diagnostic::error("format-custom", message).help(mend));
            self.report.set_aside(Path::of("format"));
        }
        keys.shift_remove("custom");
    }

    fn supply(&mut self, keys: &mut Object, key: &str, value: Value, mend: String) {
        let fault = Diagnostic::error("key-missing", format!("the key `{key}` is missing"));
        self.note(Place::Key(Path::of(key)), fault.help(mend));
        keys.insert(key.into(), value);
    }
}

/// With both names present nothing changes, and the dialect's is then refused as unknown.
fn rename_key(keys: &mut Object, (old, new, _): (&str, &str, &str)) -> bool {
    let value = if keys.contains_key(new) { None } else { keys.shift_remove(old) };
    value.map(|value| keys.insert(new.into(), value)).is_some()
}

/// Whether `custom` says what the name does, and nothing more.
fn agree(format: &NamedFormat, custom: &Value) -> bool {
    let levels = match levels_of(&custom["level"]) {
        Some(levels) if levels == [Level::Dense(2)] => vec![Level::Dense(1); 2],
        Some(levels) => levels,
        None => return false,
    };
    let identity = || (0..super::total_rank(format.levels)).collect();
    let transpose = custom.get("transpose").map_or_else(|| Some(identity()), typed::<Vec<usize>>);
    let only_known = |keys: &Object| keys.keys().all(|key| key == "level" || key == "transpose");
    levels == format.levels
        && transpose == Some(format.transpose().unwrap_or_else(identity))
        && custom.as_object().is_some_and(only_known)
}

/// Turns `4.0` and `1e+15`, which C writers print for counts, into integers where that is exact.
fn whole_numbers(value: &mut Value) {
    const EXACT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
    match value {
        Value::Array(items) => items.iter_mut().for_each(whole_numbers),
        Value::Object(members) => {
            // A table holds floats, and an integer would lose the sign of -0.0.
            let counts = members.iter_mut().filter(|(key, _)| *key != "table");
            counts.for_each(|(_, member)| whole_numbers(member));
        }
        _ => {
            if let Some(number) = value.as_f64().filter(|n| n.fract() == 0.0 && n.abs() < EXACT) {
                *value = (number as i64).into();
            }
        }
    }
}
