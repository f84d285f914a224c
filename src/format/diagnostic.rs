//! Faults in the input, each tied to a rule of the specification.

use std::{
    fmt::{self, Write},
    ops::{Deref, Range},
};

use serde::Serialize;

/// How many characters of a long line are shown on each side of a fault.
const EXCERPT_REACH: usize = 48;

/// Whether a fault stops the input from loading.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// The input is refused.
    #[default]
    Error,
    /// The input is in a known dialect, and loads.
    Warning,
}

/// One broken rule.
///
/// It serializes as one flat object: `rule`, `message`, `severity`, and those of `key`, `line`,
/// `column`, `array`, `position`, `expected`, `found`, `help` and `option` that it has.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Diagnostic {
    /// The id of the rule in `spec/`.
    pub rule: &'static str,
    /// What is wrong.
    pub message: String,
    #[serde(flatten)]
    details: Box<Details>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
struct Details {
    severity: Severity,
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<String>,
    #[serde(flatten)]
    excerpt: Option<Excerpt>,
    #[serde(skip_serializing_if = "Option::is_none")]
    array: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    position: Option<u64>,
    #[serde(flatten)]
    mismatch: Option<Mismatch>,
    #[serde(skip_serializing_if = "Option::is_none")]
    help: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    option: Option<&'static str>,
    #[serde(skip)]
    groups: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
struct Mismatch {
    expected: String,
    found: String,
}

/// A place in a text, with the part of its line before, at and after the fault.
#[derive(Clone, Debug, PartialEq, Serialize)]
struct Excerpt {
    line: usize,
    column: usize,
    #[serde(skip)]
    parts: [String; 3],
}

impl Diagnostic {
    pub(crate) fn error(rule: &'static str, message: impl Into<String>) -> Self {
        Self { rule, message: message.into(), details: Box::default() }
    }

    pub(crate) fn with_severity(mut self, severity: Severity) -> Self {
        self.details.severity = severity;
        self
    }

    pub(crate) fn at_key(mut self, key: impl Into<String>) -> Self {
        self.details.key = Some(key.into());
        self
    }

    /// Points at the bytes `span` of `text`.
    pub(crate) fn in_text(mut self, text: &str, span: Range<usize>) -> Self {
        let (head, rest) = text.split_at(text.floor_char_boundary(span.start));
        let before = head.rsplit('\n').next().unwrap_or_default();
        let rest = rest.lines().next().unwrap_or_default();
        let (at, after) = rest.split_at(rest.ceil_char_boundary(span.len()));
        let column = before.chars().count() + 1;
        let before = match before.char_indices().nth_back(EXCERPT_REACH) {
            Some((cut, _)) => format!("...{}", &before[cut..]),
            None => before.into(),
        };
        let after = if at.chars().nth(EXCERPT_REACH).is_some() { "" } else { after };
        let parts = [before, shortened(at), shortened(after)].map(|part| part.replace('\t', "  "));
        let line = head.matches('\n').count() + 1;
        self.details.excerpt = Some(Excerpt { line, column, parts });
        self
    }

    pub(crate) fn in_array(mut self, name: &str, position: Option<u64>) -> Self {
        self.details.array = Some(name.into());
        self.details.position = position;
        self
    }

    pub(crate) fn expected(mut self, expected: impl ToString, found: impl ToString) -> Self {
        let (expected, found) = (expected.to_string(), found.to_string());
        self.details.mismatch = Some(Mismatch { expected, found });
        self
    }

    pub(crate) fn help(mut self, mend: impl Into<String>) -> Self {
        self.details.help = Some(mend.into());
        self
    }

    /// Names the field of the option that the mend speaks of.
    pub(crate) fn with_option(mut self, name: &'static str) -> Self {
        self.details.option = Some(name);
        self
    }

    pub(crate) fn with_groups(mut self, groups: &[String]) -> Self {
        self.details.groups = groups.into();
        self
    }

    /// Whether the input is refused for this.
    pub fn severity(&self) -> Severity {
        self.details.severity
    }

    /// The descriptor's key at fault, such as `slice[1]` or `data_types.values`.
    pub fn key(&self) -> Option<&str> {
        self.details.key.as_deref()
    }

    /// Where the fault is in the text. Both count from 1, and columns count characters.
    pub fn line_and_column(&self) -> Option<(usize, usize)> {
        self.details.excerpt.as_ref().map(|excerpt| (excerpt.line, excerpt.column))
    }

    /// The array at fault.
    pub fn array(&self) -> Option<&str> {
        self.details.array.as_deref()
    }

    /// The position in that array.
    pub fn position(&self) -> Option<u64> {
        self.details.position
    }

    /// What the rule asks for, and what the input has.
    pub fn expected_and_found(&self) -> Option<(&str, &str)> {
        self.details.mismatch.as_ref().map(|pair| (&*pair.expected, &*pair.found))
    }

    /// How to mend the input.
    pub fn mend(&self) -> Option<&str> {
        self.details.help.as_deref()
    }

    /// The option that would get past the fault, by its field's name, such as `repair`.
    pub fn option(&self) -> Option<&'static str> {
        self.details.option
    }

    /// If the chosen group holds no tensor, those that do. The root is `/`.
    pub fn groups(&self) -> &[String] {
        &self.details.groups
    }

    fn place(&self) -> Vec<String> {
        let position = self.position().map(|position| format!("[{position}]")).unwrap_or_default();
        let array = self.array().map(|name| format!("{name}{position}"));
        let line = self.line_and_column().map(|(l, c)| format!("line {l}, column {c}"));
        [array, self.key().map(String::from), line].into_iter().flatten().collect()
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let severity = match self.severity() {
            Severity::Error => "error",
            Severity::Warning => "warning",
        };
        write!(f, "{severity}[{}]: {}", self.rule, Escaped(&self.message))?;
        let gutter = " ".repeat(self.line_and_column().map_or(1, |(l, _)| l.to_string().len()));
        let place = self.place();
        if !place.is_empty() {
            write!(f, "\n{gutter}--> {}", Escaped(&place.join(", ")))?;
        }
        if let Some(Excerpt { line, parts, .. }) = &self.details.excerpt {
            let [before, at, after] = parts.each_ref().map(|part| Escaped(part).to_string());
            let indent = " ".repeat(before.chars().count());
            let carets = "^".repeat(at.chars().count().max(1));
            write!(f, "\n{line} | {before}{at}{after}\n{gutter} | {indent}{carets}")?;
        }
        if let Some((expected, found)) = self.expected_and_found() {
            write!(f, "\n{gutter} = expected {}, found {}", Escaped(expected), Escaped(found))?;
        }
        if let Some(mend) = self.mend() {
            write!(f, "\n{gutter} = help: {}", Escaped(mend))?;
        }
        Ok(())
    }
}

/// The start of a text from a file, which can be of any length.
pub(crate) fn shortened(text: &str) -> String {
    match text.char_indices().nth(EXCERPT_REACH) {
        Some((cut, _)) => format!("{}...", &text[..cut]),
        None => text.into(),
    }
}

/// Text that cannot steer a terminal: what is not printable shows as an escape.
struct Escaped<'a>(&'a str);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| match c {
            '"' | '\'' | '\\' => f.write_char(c),
            _ => write!(f, "{}", c.escape_debug()),
        })
    }
}

/// All the faults found in one input.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Diagnostics(Vec<Diagnostic>);

impl Diagnostics {
    /// Whether any of them is more than a warning.
    pub fn has_errors(&self) -> bool {
        self.iter().any(|one| one.severity() == Severity::Error)
    }
}

impl From<Vec<Diagnostic>> for Diagnostics {
    fn from(list: Vec<Diagnostic>) -> Self {
        Self(list)
    }
}

impl Deref for Diagnostics {
    type Target = [Diagnostic];

    fn deref(&self) -> &[Diagnostic] {
        &self.0
    }
}

impl fmt::Display for Diagnostics {
    /// One paragraph for each, with no line end after the last.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let paragraphs: Vec<_> = self.iter().map(Diagnostic::to_string).collect();
        f.write_str(&paragraphs.join("\n\n"))
    }
}
