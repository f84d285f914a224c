//! Faults in the input, each tied to a rule of the specification.

use std::fmt;

/// One broken rule.
#[derive(Clone, Debug, PartialEq)]
pub struct Diagnostic {
    /// The id of the rule in `spec/`.
    pub rule: &'static str,
    /// What is wrong.
    pub message: String,
    array: Option<(String, Option<u64>)>,
    expected_found: Option<(String, String)>,
    help: Option<String>,
}

impl Diagnostic {
    pub(crate) fn error(rule: &'static str, message: impl Into<String>) -> Self {
        Self { rule, message: message.into(), array: None, expected_found: None, help: None }
    }

    pub(crate) fn in_array(mut self, name: &str, position: Option<u64>) -> Self {
        self.array = Some((name.into(), position));
        self
    }

    pub(crate) fn expected(mut self, expected: impl ToString, found: impl ToString) -> Self {
        self.expected_found = Some((expected.to_string(), found.to_string()));
        self
    }

    pub(crate) fn help(mut self, mend: impl Into<String>) -> Self {
        self.help = Some(mend.into());
        self
    }
}

/// All the faults found in one input.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Diagnostics(Vec<Diagnostic>);

impl From<Vec<Diagnostic>> for Diagnostics {
    fn from(list: Vec<Diagnostic>) -> Self {
        Self(list)
    }
}

impl std::ops::Deref for Diagnostics {
    type Target = [Diagnostic];

    fn deref(&self) -> &[Diagnostic] {
        &self.0
    }
}

impl fmt::Display for Diagnostics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.iter().try_for_each(|one| writeln!(f, "{one:?}"))
    }
}
