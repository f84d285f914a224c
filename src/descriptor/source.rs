//! The descriptor's text: from it to JSON values, and from a value back to its place.

use std::{collections::BTreeMap, fmt, ops::Range};

use serde::{
    Deserialize, Deserializer,
    de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor},
};
use serde_json::{Map, Value, error::Category, value::RawValue};

use super::{
    Descriptor, Origin,
    dialect::{ANNOTATIONS, RENAMED},
    report::{Path, Place, Report},
};
use crate::{Diagnostic, Diagnostics, diagnostic::shortened, human_size};

/// Each step towards a fault reads a value again, so a fault in a longer one is shown at its key.
const MAX_SEARCHED_BYTES: usize = 64 << 10;

/// A text that is known to be a JSON object.
pub(super) struct Source<'a> {
    text: &'a str,
    members: Vec<Member<'a>>,
}

/// A key and its value, as slices of the text.
#[derive(Clone)]
struct Member<'a> {
    name: String,
    key: &'a str,
    value: &'a str,
}

impl<'a> Source<'a> {
    /// Gives the wrapper object too. Repeated keys go to `report`; other faults end the reading.
    pub fn read(
        text: &'a str,
        origin: Origin,
        report: &mut Report,
    ) -> Result<(Self, Value), Diagnostics> {
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        let mut source = Self { text, members: Vec::new() };
        match source.wrapper(origin, report) {
            Ok(wrapper) => Ok((source, wrapper.into())),
            Err(fault) => Err(vec![fault].into()),
        }
    }

    fn wrapper(
        &mut self,
        origin: Origin,
        report: &mut Report,
    ) -> Result<Map<String, Value>, Diagnostic> {
        let is_data = |member: &Member| origin == Origin::Typed && member.name == "arrays";
        if origin == Origin::Written {
            check_size(self.text.len())?;
        }
        let Members(members) = serde_json::from_str(self.text).map_err(|error| {
            match serde_json::from_str::<&RawValue>(self.text).map(RawValue::get) {
                Ok(whole) if whole.starts_with('{') => {
                    Diagnostic::error("json-syntax", format!("a key is not valid text: {error}"))
                }
                Ok(whole) => Diagnostic::error("wrapper", "the descriptor is not a JSON object")
                    .in_text(self.text, self.span(whole))
                    .expected(r#"{"binsparse": {...}}"#, shortened(whole)),
                Err(error) => self.syntax_fault(self.text, &error),
            }
        })?;
        let data = members.iter().filter(|member| is_data(member));
        check_size(self.text.len() - data.map(|member| member.value.len()).sum::<usize>())?;

        let mut wrapper = Map::new();
        for member in &members {
            let mut tree = Tree { path: Path::default().join(&member.name), report };
            let text = if is_data(member) { "null" } else { member.value };
            let value = (&mut tree)
                .deserialize(&mut serde_json::Deserializer::from_str(text))
                .map_err(|error| self.syntax_fault(text, &error))?;
            tree.insert(&mut wrapper, member.name.clone(), value);
        }
        if origin == Origin::Typed {
            wrapper.shift_remove("arrays");
        }
        self.members = members;
        Ok(wrapper)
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
        let differs = |member: &&Member| {
            let solid = |text: &str| text.split_ascii_whitespace().collect::<String>();
            let value = user_keys.get(&member.name);
            value.is_some_and(|value| solid(&value.to_string()) != solid(member.value))
        };
        let members = moved.iter().chain(&self.members).filter(differs);
        members.map(|member| (member.name.clone(), member.value.into())).collect()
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
        _ if starts(&["NaN", "Infinity"]) => "JSON has no such number: put it in double quotes",
        _ => return None,
    })
}

/// The last member with this name, which is the one that counts, or with a dialect's name for it.
fn last_named<'a>(members: &[Member<'a>], name: &str) -> Option<Member<'a>> {
    let named = |name: &str| members.iter().rfind(|member| member.name == name);
    let dialect = || RENAMED.iter().find(|renamed| renamed.1 == name).and_then(|r| named(r.0));
    named(name).or_else(dialect).cloned()
}

/// The members of an object, or the items of a list, named by their numbers.
fn children(text: &str) -> Vec<Member<'_>> {
    if let Ok(Members(members)) = serde_json::from_str(text) {
        return members;
    }
    let items: Vec<&RawValue> = serde_json::from_str(text).unwrap_or_default();
    let items = items.into_iter().map(RawValue::get).enumerate();
    items.map(|(k, value)| Member { name: k.to_string(), key: value, value }).collect()
}

/// An object's members in order, repeated ones too, with their values unread.
struct Members<'a>(Vec<Member<'a>>);

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Members<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((key, value)) = map.next_entry::<&RawValue, &RawValue>()? {
            let name = serde_json::from_str(key.get()).map_err(de::Error::custom)?;
            self.0.push(Member { name, key: key.get(), value: value.get() });
        }
        Ok(self)
    }
}

/// Builds a value as `serde_json` does, but notices repeated keys and deep nesting.
struct Tree<'r> {
    path: Path,
    report: &'r mut Report,
}

impl Tree<'_> {
    /// Adds the member that `self.path` leads to.
    fn insert(&mut self, object: &mut Map<String, Value>, name: String, value: Value) {
        if object.contains_key(&name) {
            let message = format!("the key `{}` is repeated", shortened(&name));
            let fault = Diagnostic::error("key-repeated", message).help("keep only one of them");
            // A path can be megabytes long, and repeats can be millions.
            let path = if self.report.is_full() { Path::default() } else { self.path.clone() };
            self.report.add(Place::Key(path), fault);
        }
        object.insert(name, value);
    }

    fn check_depth<E: de::Error>(&self) -> Result<(), E> {
        let most = Descriptor::MAX_NESTING;
        if self.path.0.len() < most {
            return Ok(());
        }
        Err(E::custom(format!("lists and objects are nested more than {most} deep")))
    }
}

impl<'de> DeserializeSeed<'de> for &mut Tree<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Tree<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut seq: A) -> Result<Value, A::Error> {
        self.check_depth()?;
        let mut items = Vec::new();
        loop {
            self.path.0.push(items.len().to_string());
            let item = seq.next_element_seed(&mut *self)?;
            self.path.0.pop();
            let Some(item) = item else { return Ok(items.into()) };
            items.push(item);
        }
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Value, A::Error> {
        self.check_depth()?;
        let mut object = Map::new();
        while let Some(name) = map.next_key::<String>()? {
            self.path.0.push(name.clone());
            let value = map.next_value_seed(&mut *self)?;
            self.insert(&mut object, name, value);
            self.path.0.pop();
        }
        Ok(object.into())
    }
}
