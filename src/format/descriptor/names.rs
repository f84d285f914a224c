//! The names of formats and structures, and guesses at misspelt names.

use std::fmt;

use super::{
    Level::{self, Dense, Sparse},
    Structure, Symmetry,
};
use crate::{Diagnostic, Diagnostics, Error};

/// A named format.
pub(super) struct NamedFormat {
    pub name: &'static str,
    pub levels: &'static [Level],
    by_column: bool,
}

const fn by_row(name: &'static str, levels: &'static [Level]) -> NamedFormat {
    NamedFormat { name, levels, by_column: false }
}

const fn by_column(name: &'static str, levels: &'static [Level]) -> NamedFormat {
    NamedFormat { name, levels, by_column: true }
}

pub(super) const DVEC: NamedFormat = by_row("DVEC", &[Dense(1)]);
pub(super) const CVEC: NamedFormat = by_row("CVEC", &[Sparse(1)]);
pub(super) const DMATR: NamedFormat = by_row("DMATR", &[Dense(1), Dense(1)]);
pub(super) const DMATC: NamedFormat = by_column("DMATC", DMATR.levels);
pub(super) const CSR: NamedFormat = by_row("CSR", &[Dense(1), Sparse(1)]);
pub(super) const CSC: NamedFormat = by_column("CSC", CSR.levels);
const DCSR: NamedFormat = by_row("DCSR", &[Sparse(1), Sparse(1)]);
const DCSC: NamedFormat = by_column("DCSC", DCSR.levels);
pub(super) const COOR: NamedFormat = by_row("COOR", &[Sparse(2)]);
const COOC: NamedFormat = by_column("COOC", COOR.levels);

const FORMATS: &[NamedFormat] = &[DVEC, CVEC, DMATR, DMATC, CSR, CSC, DCSR, DCSC, COOR, COOC];

impl NamedFormat {
    pub fn find(name: &str) -> Option<&'static Self> {
        let name = match name {
            "DMAT" => "DMATR",
            "COO" => "COOR",
            name => name,
        };
        FORMATS.iter().find(|format| format.name == name)
    }

    pub fn transpose(&self) -> Option<Vec<usize>> {
        self.by_column.then(|| vec![1, 0])
    }
}

pub(super) fn unknown_format(name: &str) -> Error {
    let names: Vec<_> = FORMATS.iter().map(|format| format.name).collect();
    let hint = match nearest(name, names.iter().copied()) {
        Some(meant) => format!("did you mean {meant}?"),
        None => format!("the names are {}", names.join(", ")),
    };
    Error::request(format!("{name:?} is not a format; {hint}"))
}

impl Structure {
    pub(super) fn find(name: &str) -> Option<Self> {
        [Symmetry::Symmetric, Symmetry::Hermitian, Symmetry::Skew]
            .into_iter()
            .flat_map(|symmetry| [true, false].map(|lower| Self { symmetry, lower }))
            .find(|structure| structure.to_string() == name)
    }
}

impl fmt::Display for Structure {
    /// The name in a descriptor, such as `symmetric_lower`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let symmetry = match self.symmetry {
            Symmetry::Symmetric => "symmetric",
            Symmetry::Hermitian => "hermitian",
            Symmetry::Skew => "skew_symmetric",
        };
        write!(f, "{symmetry}_{}", if self.lower { "lower" } else { "upper" })
    }
}

/// Whether `theirs` is what SciPy or PyTorch calls the array that is `ours` here.
pub(super) fn is_foreign_name(theirs: &str, ours: &str) -> bool {
    match theirs {
        "indptr" | "crow_indices" | "ccol_indices" => ours.starts_with("pointers_to_"),
        "indices" | "col_indices" | "row_indices" | "col" => ours == "indices_1",
        "row" => ours == "indices_0",
        "data" => ours == "values",
        _ => false,
    }
}

/// Adds the likely cause to the fault of each missing array that is among a container's `members`
/// under another library's name.
pub(crate) fn explain_missing(faults: Diagnostics, members: &[String]) -> Diagnostics {
    let explain = |fault: &Diagnostic| {
        let ours = fault.array().filter(|_| fault.rule == "array-missing")?;
        let theirs = members.iter().find(|member| is_foreign_name(member, ours))?;
        Some(fault.clone().help(format!("there is an array `{theirs}`: rename it to `{ours}`")))
    };
    faults
        .iter()
        .map(|fault| explain(fault).unwrap_or_else(|| fault.clone()))
        .collect::<Vec<_>>()
        .into()
}

/// The one name that `typed` is closest to, letter case aside, if it is close enough for a slip.
pub(super) fn nearest<'a>(typed: &str, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let typed = typed.to_lowercase();
    let mut close: Vec<_> = names
        .filter(|name| name.len().abs_diff(typed.len()) <= name.len() / 4)
        .map(|name| (strsim::osa_distance(&typed, &name.to_lowercase()), name))
        .filter(|(distance, name)| *distance <= name.len() / 4)
        .collect();
    close.sort();
    match close[..] {
        [(best, _), (second, _), ..] if best == second => None,
        _ => close.first().map(|&(_, name)| name),
    }
}
