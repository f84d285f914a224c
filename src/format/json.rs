//! JSON objects and lists as they are written, with their values unread.
//!
//! Python's `json` writes the floats that JSON lacks as bare words, and Zarr's attributes and users'
//! keys come from there. So everything here takes `NaN`, `Infinity` and `-Infinity` as values.

use std::{borrow::Cow, collections::BTreeMap, fmt};

use serde::de::{self, Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::{Map, Value, value::RawValue};

/// A key and its value, as slices of the text.
#[derive(Clone)]
pub(crate) struct Member<'a> {
    pub name: String,
    pub key: &'a str,
    pub value: &'a str,
}

/// An object's members in order, repeated ones too.
pub(crate) fn members(object: &str) -> serde_json::Result<Vec<Member<'_>>> {
    let masked = Masked::new(object);
    let Members(members) = serde_json::from_str(&masked.text)?;
    let unmask = |Member { name, key, value }| Member {
        name,
        key: masked.original(key),
        value: masked.original(value),
    };
    Ok(members.into_iter().map(unmask).collect())
}

/// The members of an object, or the items of a list, named by their numbers.
pub(crate) fn children(text: &str) -> Vec<Member<'_>> {
    if let Ok(members) = members(text) {
        return members;
    }
    let masked = Masked::new(text);
    let items: Vec<&RawValue> = serde_json::from_str(&masked.text).unwrap_or_default();
    let items = items.into_iter().map(|item| masked.original(item.get())).enumerate();
    items.map(|(k, value)| Member { name: k.to_string(), key: value, value }).collect()
}

/// The one value that `text` is, without the white space around it.
pub(crate) fn whole(text: &str) -> serde_json::Result<&str> {
    let masked = Masked::new(text);
    serde_json::from_str(&masked.text).map(|value: &RawValue| masked.original(value.get()))
}

/// The value that `text` is, in which a bare word becomes a string.
pub(crate) fn value(text: &str) -> serde_json::Result<Value> {
    serde_json::from_str(&quote_non_finite(text))
}

/// `text` with its bare words in quotes, which is how this format spells such floats.
pub(crate) fn quote_non_finite(text: &str) -> Cow<'_, str> {
    replace_non_finite(text, |word| format!("\"{word}\""))
}

fn replace_non_finite(text: &str, replacement: fn(&str) -> String) -> Cow<'_, str> {
    const WORDS: [&str; 3] = ["NaN", "Infinity", "-Infinity"];
    // These searches are far quicker than the scan, and most texts have neither word.
    if !text.contains("NaN") && !text.contains("Infinity") {
        return text.into();
    }
    let (mut replaced, mut copied, mut at, mut in_string) = (String::new(), 0, 0, false);
    while let Some(byte) = text.as_bytes().get(at) {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' if in_string => at += 1,
            b'N' | b'I' | b'-' if !in_string => {
                if let Some(word) = WORDS.iter().find(|&word| text[at..].starts_with(word)) {
                    replaced.extend([&text[copied..at], &replacement(word)]);
                    copied = at + word.len();
                    at = copied - 1;
                }
            }
            _ => {}
        }
        at += 1;
    }
    (replaced + &text[copied..]).into()
}

/// A text in which an empty list of the same length stands for each bare word. Every value and every
/// fault then lies where it does in the original.
struct Masked<'a> {
    original: &'a str,
    text: Cow<'a, str>,
}

impl<'a> Masked<'a> {
    fn new(original: &'a str) -> Self {
        let empty_list = |word: &str| format!("[{}]", " ".repeat(word.len() - 2));
        Self { original, text: replace_non_finite(original, empty_list) }
    }

    /// What stands in the original where `part` stands in the masked text.
    fn original(&self, part: &str) -> &'a str {
        &self.original[part.as_ptr().addr() - self.text.as_ptr().addr()..][..part.len()]
    }
}

/// The text of those members whose `values` do not print as they were written.
pub(crate) fn respelled<'a>(
    members: impl IntoIterator<Item = &'a Member<'a>>,
    values: &Map<String, Value>,
) -> BTreeMap<String, String> {
    let solid = |text: &str| text.split_ascii_whitespace().collect::<String>();
    let differs = |member: &&Member| {
        values
            .get(&member.name)
            .is_some_and(|value| solid(&value.to_string()) != solid(member.value))
    };
    members
        .into_iter()
        .filter(differs)
        .map(|member| (member.name.clone(), member.value.into()))
        .collect()
}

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
