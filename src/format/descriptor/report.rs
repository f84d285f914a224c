//! Collects the faults in one descriptor.

use crate::{Diagnostic, Diagnostics, Severity, format::diagnostic::shortened};

/// More faults than anyone reads. Each costs a search of the text.
const MAX_SHOWN: usize = 50;

/// The way from the `binsparse` object, or from the wrapper, to a value.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Path(pub Vec<String>);

impl Path {
    /// The `binsparse` object.
    pub fn descriptor() -> Self {
        Self::default().join("binsparse")
    }

    /// A key of the `binsparse` object.
    pub fn of(key: &str) -> Self {
        Self::descriptor().join(key)
    }

    pub fn join(&self, step: impl ToString) -> Self {
        Self([&self.0[..], &[step.to_string()]].concat())
    }

    /// As people write it: `slice[1]`, `custom.level.rank`.
    pub fn name(&self) -> String {
        let inner = self.0.len() > 1 && self.0[0] == "binsparse";
        let steps = self.0[usize::from(inner)..].iter().enumerate();
        steps.fold(String::new(), |name, (k, step)| match step.parse::<usize>() {
            _ if k == 0 => shortened(step),
            Ok(index) => format!("{name}[{index}]"),
            Err(_) => format!("{name}.{}", shortened(step)),
        })
    }
}

/// What a fault points at.
pub(super) enum Place {
    Key(Path),
    Value(Path),
    /// An array, which the diagnostic names itself.
    Array,
}

#[derive(Default)]
pub(super) struct Report {
    faults: Vec<(Place, Diagnostic)>,
    unusable: Vec<Path>,
    failed: bool,
    left_out: usize,
}

impl Report {
    pub fn add(&mut self, place: Place, diagnostic: Diagnostic) {
        self.failed |= diagnostic.severity() == Severity::Error;
        if self.is_full() {
            self.left_out += 1;
        } else {
            self.faults.push((place, diagnostic));
        }
    }

    /// Whether further faults are only counted.
    pub fn is_full(&self) -> bool {
        self.faults.len() >= MAX_SHOWN
    }

    /// Adds a fault in the value at `path`.
    pub fn at(&mut self, path: Path, diagnostic: Diagnostic) {
        self.add(Place::Value(path), diagnostic);
    }

    /// Keeps later checks away from a value at fault, since their findings would only follow from it.
    pub fn set_aside(&mut self, path: Path) {
        self.unusable.push(path);
    }

    /// Whether the value at `path`, or a part of it, was set aside.
    pub fn is_set_aside(&self, path: &Path) -> bool {
        self.unusable.iter().any(|unusable| unusable.0.starts_with(&path.0))
    }

    /// Gives a mend to the first fault against `rule`.
    pub fn suggest(&mut self, rule: &str, mend: String) {
        if let Some((_, fault)) = self.faults.iter_mut().find(|(_, fault)| fault.rule == rule) {
            *fault = fault.clone().help(mend);
        }
    }

    pub fn failed(&self) -> bool {
        self.failed
    }

    /// Errors in the order found, then warnings. `point` finds a fault's key or value in the text.
    pub fn finish(mut self, point: impl Fn(Diagnostic, &Path, bool) -> Diagnostic) -> Diagnostics {
        self.faults.sort_by_key(|(_, fault)| fault.severity() == Severity::Warning);
        let placed = self.faults.into_iter().map(|(place, mut fault)| {
            let (Place::Key(path) | Place::Value(path)) = &place else { return fault };
            if !path.0.is_empty() {
                fault = fault.at_key(path.name());
            }
            point(fault, path, matches!(place, Place::Key(_)))
        });
        let mut list: Vec<_> = placed.collect();
        if self.left_out > 0 {
            let message = format!("{} more faults are not shown", self.left_out);
            let severity = if self.failed { Severity::Error } else { Severity::Warning };
            list.push(Diagnostic::error("limit", message).with_severity(severity));
        }
        list.into()
    }
}
