//! JSON objects and lists as they are written, with their values unread.

use std::{collections::BTreeMap, fmt};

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
    serde_json::from_str(object).map(|Members(members)| members)
}

/// The members of an object, or the items of a list, named by their numbers.
pub(crate) fn children(text: &str) -> Vec<Member<'_>> {
    if let Ok(members) = members(text) {
        return members;
    }
    let items: Vec<&RawValue> = serde_json::from_str(text).unwrap_or_default();
    let items = items.into_iter().map(RawValue::get).enumerate();
    items.map(|(k, value)| Member { name: k.to_string(), key: value, value }).collect()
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
