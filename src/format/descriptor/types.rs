//! The rules on `data_types`, and on the keys that need certain types.

use serde_json::Value;

use super::{
    Groups, Level, Structure, Symmetry,
    draft::{Draft, Key},
    index_names,
    names::{is_foreign_name, nearest},
    report::{Path, Place, Report},
};
use crate::{DType, Diagnostic, Formula, Role, format::diagnostic::shortened};

/// The implied arrays that have a sound entry in `data_types`, in their order.
#[derive(Default)]
pub(super) struct Declared {
    pub types: Vec<(String, DType)>,
    pub iso: bool,
}

impl Declared {
    pub fn get(&self, array: &str) -> Option<DType> {
        self.types.iter().find(|(name, _)| name == array).map(|&(_, dtype)| dtype)
    }

    pub fn indices(&self, levels: &[Level]) -> Vec<(String, DType)> {
        let names = index_names(levels);
        self.types.iter().filter(|(name, _)| names.contains(name)).cloned().collect()
    }
}

pub(super) fn check(draft: &Draft, data_types: &Value, report: &mut Report) -> Declared {
    let declared = entries(draft, data_types, report);
    if let Some(structure) = draft.structure {
        check_structure(structure, draft.shape.as_deref(), declared.get("values"), report);
    }
    if let (Key::Given(_), Some(codes)) = (&draft.quantization, declared.get("values")) {
        let path = Path::of("data_types").join("values");
        if declared.iso {
            let message = "the values of a quantized tensor cannot be `iso`";
            report.at(path.clone(), Diagnostic::error("quantization-alone", message));
        }
        if !codes.is_code() {
            let names: Vec<_> = DType::ALL
                .iter()
                .filter(|dtype| dtype.is_code())
                .map(|dtype| dtype.name())
                .collect();
            let fault = Diagnostic::error("quantization-types", "this is not a type for codes")
                .expected(format!("one of {}", names.join(", ")), codes);
            report.at(path, fault);
        }
    }
    declared
}

/// Checks that `data_types` names the implied arrays and no others.
fn entries(draft: &Draft, data_types: &Value, report: &mut Report) -> Declared {
    let mut declared = Declared::default();
    let Some(entries) = data_types.as_object() else { return declared };
    let mut implied = draft.levels.as_deref().map(index_names).unwrap_or_default();
    implied.push("values".into());
    implied.extend(matches!(draft.fill, Key::Given(true)).then(|| "fill_value".into()));
    let operands = draft.quantization.given().into_iter().flat_map(Formula::operands);
    implied.extend(operands.map(|(role, _)| role.name().into()));
    implied.extend(draft.groups.given().map(|_| Groups::ARRAY.into()));

    let mut missing: Vec<_> = implied.iter().filter(|name| !entries.contains_key(*name)).collect();
    for name in entries.keys().filter(|name| !implied.contains(name)) {
        let candidates = || missing.iter().copied().map(String::as_str);
        let meant = candidates().find(|ours| is_foreign_name(name, ours));
        let meant = meant.or_else(|| nearest(name, candidates()));
        let is_operand = Role::ALL.iter().any(|role| role.name() == name);
        let mend = match (name.as_str(), meant) {
            // With "fill": false, the specification's own schema lets the type stay.
            ("fill_value", _) if !draft.fill.is_absent() => continue,
            ("fill_value", _) => r#"remove it, or add "fill": true"#.into(),
            (Groups::ARRAY, _) if !draft.groups.is_absent() => continue,
            _ if is_operand && matches!(draft.quantization, Key::Faulty) => continue,
            (_, None) if is_operand => r#"remove it, or declare it in "quantization""#.into(),
            _ if draft.levels.is_none() => continue,
            (_, Some(meant)) => format!("did you mean \"{meant}\"?"),
            (_, None) => format!("the arrays are {}", implied.join(", ")),
        };
        missing.retain(|name| Some(name.as_str()) != meant);
        let message = format!("this descriptor implies no array `{}`", shortened(name));
        let place = Place::Key(Path::of("data_types").join(name));
        report.add(place, Diagnostic::error("data-types", message).help(mend));
    }
    for name in missing {
        let message = format!("`data_types` gives no type for the array `{name}`");
        report.add(Place::Key(Path::of("data_types")), Diagnostic::error("data-types", message));
    }

    for name in implied {
        let sound = !report.is_set_aside(&Path::of("data_types").join(&name));
        let Some(text) = data_types[&name].as_str().filter(|_| sound) else { continue };
        let element = text.strip_prefix("iso[").and_then(|rest| rest.strip_suffix(']'));
        declared.iso |= element.is_some();
        declared.types.extend(element.unwrap_or(text).parse().ok().map(|dtype| (name, dtype)));
    }
    declared
}

fn check_structure(
    structure: Structure,
    shape: Option<&[u64]>,
    values: Option<DType>,
    report: &mut Report,
) {
    if let Some(shape) = shape.filter(|shape| !matches!(shape, [rows, columns] if rows == columns))
    {
        let fault = Diagnostic::error("structure-square", "`structure` needs a square matrix")
            .expected("a shape [n, n]", format!("{shape:?}"));
        report.at(Path::of("structure"), fault);
    }
    let Some(values) = values else { return };
    let needed = match structure.symmetry {
        Symmetry::Hermitian if !values.is_complex() => "complex values",
        Symmetry::Skew if values.is_unsigned_integer() || values == DType::Bool => "signed values",
        _ => return,
    };
    let fault = Diagnostic::error("structure-type", format!("{structure} needs {needed}"));
    report.at(Path::of("structure"), fault.expected(needed, values));
}
