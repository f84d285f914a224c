//! The key `quantization`: from JSON to a [`Formula`] and back, and the rules on its tables.
//!
//! An operand's object lies where its array's name says: that of `scales_zeros` is
//! `quantization.scales.zeros`. The short form `{"block": B}` means `{"scales": {"block": B}}`.

use serde_json::{Map, Value, json};

use super::{
    Groups,
    draft::typed,
    report::{Path, Report},
    types::Declared,
};
use crate::{DType, Diagnostic, Formula, Operand, Quantization, Role};

/// An operand before its type is known.
#[derive(Clone, Debug)]
pub(super) struct Grid {
    pub block: Option<Vec<u64>>,
    /// Where the operand's object stands.
    pub path: Path,
}

/// The keys from `quantization` to the object of `role`, which for the codes is that key's own.
fn steps(role: Role) -> impl Iterator<Item = &'static str> {
    role.name().split('_').filter(move |_| role != Role::Codes)
}

fn path_of(role: Role) -> Path {
    steps(role).fold(Path::of("quantization"), |path, step| path.join(step))
}

/// Reads a `quantization` that meets the schema. Gives nothing if a block is not exact.
pub(super) fn read(keys: &Value) -> Option<Formula<Grid>> {
    let grid = |object: &Value, path| {
        Some(Grid { block: object.get("block").map_or(Some(None), typed)?, path })
    };
    let mut formula = Formula::new();
    for &role in Role::ALL {
        let Some(object) = steps(role).try_fold(keys, |object, step| object.get(step)) else {
            continue;
        };
        if role != Role::Codes {
            formula = formula.with(role, grid(object, path_of(role))?);
        }
        if let Some(table) = object.get("table").filter(|_| role.operands().is_some()) {
            let entries = typed::<Vec<f64>>(table)?.into_iter().map(|entry| entry as f32);
            formula = formula.with_table(role, entries.collect::<Vec<_>>());
        }
    }
    match has_no_part(&formula) {
        true => grid(keys, Path::of("quantization")).map(Formula::scaled),
        false => Some(formula),
    }
}

/// Reads the `dim` and the `count` of `quantization.groups`.
pub(super) fn read_groups(keys: &Value) -> Option<(usize, u64)> {
    typed(&keys["dim"]).zip(typed(&keys["count"]))
}

fn has_no_part<T>(formula: &Formula<T>) -> bool {
    formula.operands().count() + formula.tables().count() == 0
}

/// Checks the tables. Gives the formula with its operands' types, if all are declared.
pub(super) fn check(
    formula: &Formula<Grid>,
    declared: &Declared,
    report: &mut Report,
) -> Option<Quantization> {
    for (role, table) in formula.tables() {
        check_table(role, table, declared.get(role.name()), report);
    }
    let operand = |role: Role, grid: &Grid| {
        Ok::<_, ()>(Operand {
            dtype: declared.get(role.name()).ok_or(())?,
            block: grid.block.clone(),
        })
    };
    formula.try_map(operand).ok()
}

fn check_table(role: Role, table: &[f32], codes: Option<DType>, report: &mut Report) {
    let (path, name) = (path_of(role).join("table"), role.name());
    let fault = |message: String| Diagnostic::error("quantization-table", message);
    if let Some(entry) = table.iter().position(|entry| !entry.is_finite()) {
        report.at(path.join(entry), fault("this entry is too large for float32".into()));
    }
    let Some(codes) = codes else { return };
    if !codes.is_unsigned_integer() || codes.bits() > 8 {
        let fault = fault(format!("`{name}` cannot index a table"));
        report.at(path, fault.expected("an unsigned integer type of at most 8 bits", codes));
    } else if table.len() != 1 << codes.bits() {
        let fault = fault(format!("the table needs one entry for each code of {codes}"));
        report.at(path, fault.expected(1 << codes.bits(), table.len()));
    }
}

/// The JSON of a formula. It has the short form, which is all that the first release of this
/// library reads, if there are only plain scales of a type that that release knows.
pub(super) fn write(formula: &Quantization, groups: Option<Groups>) -> Value {
    let object = |operand: &Operand| {
        operand.block.iter().map(|block| ("block".to_string(), json!(block))).collect::<Map<_, _>>()
    };
    if let Some(scales) = formula.get(Role::Scales).filter(|_| groups.is_none())
        && DType::SCALES.contains(&scales.dtype)
        && *formula == Formula::scaled(scales.clone())
    {
        return object(scales).into();
    }
    let mut keys = json!({});
    for &role in Role::ALL {
        let mut members = formula.get(role).map(object);
        if let Some(table) = formula.table(role) {
            // A float32 is also a float64, whose shortest digits give every reader the same bits.
            let entries = table.iter().map(|&entry| f64::from(entry)).collect();
            members.get_or_insert_default().insert("table".into(), entries);
        }
        if let Some(members) = members {
            *steps(role).fold(&mut keys, |object, step| &mut object[step]) = members.into();
        }
    }
    if let Some(Groups { dim, count, .. }) = groups {
        keys[Groups::ARRAY] = json!({"dim": dim, "count": count});
    }
    keys
}

/// The fault of a formula that was built in code, if no JSON says the same.
pub(super) fn unwritten_fault(formula: &Quantization) -> Option<Diagnostic> {
    let present = |role: Role| role == Role::Codes || formula.get(role).is_some();
    let applies = |operand: &Role| {
        let applies_to = |role: Role| role.operands().is_some_and(|roles| roles.contains(operand));
        Role::ALL.iter().any(|&role| present(role) && applies_to(role))
    };
    let stray_operand = formula.operands().map(|(role, _)| role).find(|role| !applies(role));
    let stray_table =
        formula.tables().find(|&(role, _)| !present(role) || role.operands().is_none());
    let message = match (stray_operand, stray_table) {
        (Some(role), _) => {
            format!("the operand `{}` applies to no part of the formula", role.name())
        }
        (_, Some((role, _))) => format!("this formula can have no table for `{}`", role.name()),
        _ if has_no_part(formula) => "the formula has neither an operand nor a table".into(),
        _ => return None,
    };
    Some(Diagnostic::error("quantization-form", message))
}
