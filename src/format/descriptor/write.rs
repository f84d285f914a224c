//! From a descriptor to the JSON that writers store.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::{Descriptor, Level, names::NamedFormat, quantization, reshape::stored_order};
use crate::{DType, format::json};

impl Descriptor {
    /// The wrapper object with the user's keys, and no key that is not needed.
    ///
    /// A descriptor that goes beyond Binsparse 0.1 gets the format `custom` and the version
    /// `0.2.0-reshape`, so that older readers refuse it and do not misread it.
    pub fn to_json(&self) -> Value {
        let user_keys = self.user_keys.clone().into_iter().filter(|(key, _)| key != "binsparse");
        [("binsparse".into(), self.binsparse_object())].into_iter().chain(user_keys).collect()
    }

    /// [`to_json`](Self::to_json) as text, with the numbers in the user's keys as they were read:
    /// with every digit, and with `NaN` and `Infinity` unquoted if they were.
    pub fn to_text(&self) -> String {
        exact_text(&self.to_json(), &self.user_key_text)
    }

    /// The same text with `object` under the key `binsparse`.
    pub(crate) fn to_text_with(&self, object: Value) -> String {
        let mut wrapper = self.to_json();
        wrapper["binsparse"] = object;
        exact_text(&wrapper, &self.user_key_text)
    }

    /// Some of the user's keys as one line of JSON, with every digit of their numbers.
    pub(crate) fn user_keys_line(&self, keys: Map<String, Value>) -> String {
        // In JSON, a line can only end between tokens.
        exact_text(&keys.into(), &self.user_key_text).replace(['\r', '\n'], " ")
    }

    /// Whether more than `transpose` lies between the stored dimensions and the logical ones.
    pub fn reshapes(&self) -> bool {
        self.split_dims.is_some()
            || self.combine_dims.is_some()
            || self.slice.is_some()
            || self.storage_shape != stored_order(&self.shape, self.transpose.as_deref())
    }

    pub(super) fn binsparse_object(&self) -> Value {
        let reshapes = self.reshapes();
        let extended = reshapes
            || self.quantization.is_some()
            || [self.value_type].into_iter().chain(self.fill).any(is_narrow);
        let format = self.format.and_then(NamedFormat::find).filter(|format| {
            !extended && format.levels == self.levels && format.transpose() == self.transpose
        });
        let custom = || without_nulls(json!({"transpose": self.transpose, "level": self.chain()}));
        let data_types = self.array_types().into_iter().map(|(name, dtype)| {
            let iso = self.iso && name == "values";
            (name, if iso { format!("iso[{dtype}]") } else { dtype.to_string() }.into())
        });
        without_nulls(json!({
            "version": if extended { "0.2.0-reshape" } else { "0.1.0" },
            "format": format.map_or("custom", |format| format.name),
            "shape": self.shape,
            "storage_shape": reshapes.then_some(&self.storage_shape),
            "split_dims": self.split_dims,
            "combine_dims": self.combine_dims,
            "slice": self.slice,
            "number_of_stored_values": self.stored_values,
            "custom": format.is_none().then(custom),
            "fill": self.fill.map(|_| true),
            "structure": self.structure.map(|structure| structure.to_string()),
            "quantization": self.quantization.as_ref().map(|formula| quantization::write(formula, self.groups)),
            "data_types": data_types.collect::<Map<_, _>>(),
        }))
    }

    fn chain(&self) -> Value {
        self.levels.iter().rfold(json!({"level_desc": "element"}), |inner, level| {
            let kind = if matches!(level, Level::Dense(_)) { "dense" } else { "sparse" };
            json!({"level_desc": kind, "rank": level.rank(), "level": inner})
        })
    }
}

/// Whether Binsparse 0.1 lacks the type.
fn is_narrow(dtype: DType) -> bool {
    dtype == DType::F16 || dtype.numpy() != dtype
}

fn without_nulls(mut object: Value) -> Value {
    if let Value::Object(members) = &mut object {
        members.retain(|_, value| !value.is_null());
    }
    object
}

/// Prints an object, taking a member's text from `texts` if that still means the member's value.
fn exact_text(object: &Value, texts: &BTreeMap<String, String>) -> String {
    let members = object.as_object().into_iter().flatten().map(|(key, value)| {
        let same = |text: &&String| json::value(text).is_ok_and(|parsed| parsed == *value);
        let text = texts.get(key).filter(same).cloned().unwrap_or_else(|| value.to_string());
        format!("{}:{text}", Value::from(key.as_str()))
    });
    format!("{{{}}}", members.collect::<Vec<_>>().join(","))
}
