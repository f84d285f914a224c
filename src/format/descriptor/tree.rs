//! Builds JSON values as `serde_json` does, but notices repeated keys and deep nesting.

use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use super::{
    Descriptor,
    report::{Path, Place, Report},
};
use crate::{Diagnostic, format::diagnostic::shortened};

/// Reads the value that `path` leads to.
pub(super) struct Tree<'r> {
    pub path: Path,
    pub report: &'r mut Report,
}

impl Tree<'_> {
    /// Adds the member that `self.path` leads to.
    pub fn insert(&mut self, object: &mut Map<String, Value>, name: String, value: Value) {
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
