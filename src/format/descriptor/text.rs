//! The descriptor's text: from it to JSON values, and from a value back to its place.

use std::{collections::BTreeMap, ops::Range};

use serde::de::DeserializeSeed;
use serde_json::{Map, Value, error::Category};

use super::{
    Descriptor, Provenance,
    dialect::{ANNOTATIONS, RENAMED},
    report::{Path, Report},
    tree::Tree,
};
use crate::{
    Diagnostic, Diagnostics,
    format::{
        diagnostic::shortened,
        json::{self, Member, children},
    },
    human_size,
};

/// Each step towards a fault reads a value again, so a fault in a longer one is shown at its key.
const MAX_SEARCHED_BYTES: usize = 64 << 10;

/// A text that is known to be a JSON object.
pub(super) struct Text<'a> {
    text: &'a str,
    members: Vec<Member<'a>>,
}

impl<'a> Text<'a> {
    /// Gives the wrapper object too. Repeated keys go to `report`; other faults end the reading.
    pub fn read(
        text: &'a str,
        provenance: Provenance,
        report: &mut Report,
    ) -> Result<(Self, Value), Diagnostics> {
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        let mut source = Self { text, members: Vec::new() };
        match source.wrapper(provenance, report) {
            Ok(wrapper) => Ok((source, wrapper.into())),
            Err(fault) => Err(vec![fault].into()),
        }
    }

    fn wrapper(
        &mut self,
        provenance: Provenance,
        report: &mut Report,
    ) -> Result<Map<String, Value>, Diagnostic> {
        let is_data = |member: &Member| provenance == Provenance::Typed && member.name == "arrays";
        if provenance == Provenance::Written {
            check_size(self.text.len())?;
        }
        let members = json::members(self.text).map_err(|error| match json::whole(self.text) {
            Ok(whole) if whole.starts_with('{') => {
                Diagnostic::error("json-syntax", format!("a key is not valid text: {error}"))
            }
            Ok(whole) => Diagnostic::error("wrapper", "the descriptor is not a JSON object")
                .in_text(self.text, self.span(whole))
                .expected(r#"{"binsparse": {...}}"#, shortened(whole)),
            Err(error) => self.syntax_fault(self.text, &error),
        })?;
        let data = members.iter().filter(|member| is_data(member));
        check_size(self.text.len() - data.map(|member| member.value.len()).sum::<usize>())?;

        let mut wrapper = Map::new();
        for member in &members {
            let mut tree = Tree { path: Path::default().join(&member.name), report };
            let text = if is_data(member) { "null" } else { member.value };
            let value = (&mut tree)
                .deserialize(&mut serde_json::Deserializer::from_str(&json::quote_non_finite(text)))
                .map_err(|error| self.syntax_fault(text, &error))?;
            tree.insert(&mut wrapper, member.name.clone(), value);
        }
        if provenance == Provenance::Typed {
            wrapper.shift_remove("arrays");
        }
        self.members = members;
        Ok(wrapper)
    }

    /// Whether a typed text holds the arrays too.
    pub fn has_arrays(&self) -> bool {
        self.members.iter().any(|member| member.name == "arrays")
    }

    /// Where a slice of the text lies in it.
    fn span(&self, part: &str) -> Range<usize> {
        let start = part.as_ptr().addr() - self.text.as_ptr().addr();
        start..start + part.len()
    }

    /// Words an error that `serde_json` met in `part`.
    fn syntax_fault(&self, part: &str, error: &serde_json::Error) -> Diagnostic {
        let lines = part.split_inclusive('\n').take(error.line().saturating_sub(1));
        let offset = lines.map(str::len).sum::<usize>() + error.column().saturating_sub(1);
        let offset = self.text.floor_char_boundary(self.span(part).start + offset);
        let message = error.to_string();
        let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
        // `Tree` raises the only data errors, and only for nesting.
        let fault = match error.classify() {
            Category::Data => Diagnostic::error("limit", cause),
            _ => Diagnostic::error("json-syntax", format!("this is not valid JSON: {cause}")),
        };
        let fault = fault.in_text(self.text, offset..offset + 1);
        match syntax_mend(self.text.split_at(offset)) {
            Some(mend) if error.is_syntax() => fault.help(mend),
            _ => fault,
        }
    }

    /// The member at `path`, or the last one on the way there and `false`.
    fn find(&self, path: &Path) -> Option<(Member<'a>, bool)> {
        let wrapped = self.members.iter().any(|member| member.name == "binsparse");
        let unwrapped = !wrapped && path.0.first().is_some_and(|step| step == "binsparse");
        let (first, steps) = path.0[usize::from(unwrapped)..].split_first()?;
        let mut found = last_named(&self.members, first)?;
        for step in steps {
            let searched = (found.value.len() <= MAX_SEARCHED_BYTES).then_some(found.value);
            match searched.and_then(|value| last_named(&children(value), step)) {
                Some(child) => found = child,
                None => return Some((found, false)),
            }
        }
        Some((found, true))
    }

    /// Points a fault at the key or the value at `path`; if there is none, at the enclosing key.
    pub fn point(&self, fault: Diagnostic, path: &Path, at_key: bool) -> Diagnostic {
        let part = match self.find(path) {
            Some((member, true)) if !at_key => member.value,
            Some((member, _)) => member.key,
            None => &self.text.trim_start()[..1],
        };
        fault.in_text(self.text, self.span(part))
    }

    /// The text of those user's keys whose values do not print as they were written.
    pub fn respelled(&self, user_keys: &Map<String, Value>) -> BTreeMap<String, String> {
        let descriptor = last_named(&self.members, "binsparse");
        let mut moved = descriptor.map_or_else(Vec::new, |member| children(member.value));
        moved.retain(|member| ANNOTATIONS.contains(&&*member.name));
        json::respelled(moved.iter().chain(&self.members), user_keys)
    }
}

fn check_size(bytes: usize) -> Result<(), Diagnostic> {
    if bytes <= Descriptor::MAX_BYTES {
        return Ok(());
    }
    let most = format!("at most {}", human_size(Descriptor::MAX_BYTES as u128));
    Err(Diagnostic::error("limit", "the descriptor is too long")
        .expected(most, format!("{bytes} bytes")))
}

/// The mend for habits from Python and JavaScript, given the text on each side of the fault.
fn syntax_mend((before, rest): (&str, &str)) -> Option<&'static str> {
    let starts = |words: &[&str]| words.iter().any(|word| rest.starts_with(word));
    Some(match rest.chars().next()? {
        '(' => "JSON has no tuples: write a list in square brackets, as in [2, 3]",
        '\'' | '‘' | '“' | '”' => "JSON strings go in straight double quotes",
        '/' | '#' => "JSON has no comments",
        ']' | '}' if before.trim_end().ends_with(',') => "remove the comma before this bracket",
        '"' if before.trim_end().ends_with([']', '}', '"']) => "is a comma missing before this?",
        _ if starts(&["True", "False", "None"]) => "JSON spells these true, false and null",

        _ => return None,
    })
}

/// The last member with this name, which is the one that counts, or with a dialect's name for it.
fn last_named<'a>(members: &[Member<'a>], name: &str) -> Option<Member<'a>> {
    let named = |name: &str| members.iter().rfind(|member| member.name == name);
    let dialect = || RENAMED.iter().find(|renamed| renamed.1 == name).and_then(|r| named(r.0));
    named(name).or_else(dialect).cloned()
}
