//! Tensors whose descriptor is in a safetensors file's metadata.
//!
//! | Tensor | Its descriptor's key | Its arrays |
//! | --- | --- | --- |
//! | `w` | `binsparse:w` | `w.values`, `w.indices_1` and so on; or just `w`, if it is plain |
//! | The one without a name | `binsparse` | `values`, `indices_1` and so on |
//!
//! A dense tensor without a name may have no descriptor. The keys `shape`, `dtype`, `block` and
//! `scale_type` then say the same.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    Formula, Operand, Result,
    io::{
        catalog::{Entry, Key, KeyValue, ROOT, Raw},
        members::{self, DESCRIPTOR},
    },
    values::dense::dense_descriptor,
};

/// The keys that describe a dense tensor without a name.
const DENSE_KEYS: [&str; 5] = ["shape", "dtype", "scheme", "block", "scale_type"];

pub(super) fn descriptor_key(tensor: &str) -> String {
    if tensor == ROOT { DESCRIPTOR.into() } else { format!("{DESCRIPTOR}:{tensor}") }
}

pub(super) fn array_name(tensor: &str, array: &str) -> String {
    if tensor == ROOT { array.into() } else { format!("{tensor}.{array}") }
}

/// Takes the described tensors out of a file's `arrays` and `keys`.
pub(in crate::io) fn described(
    arrays: &mut BTreeMap<String, Raw>,
    keys: &mut Vec<Key>,
) -> Vec<Entry> {
    let mut texts = BTreeMap::new();
    if let Some(text) = implied_descriptor(keys).filter(|_| arrays.contains_key("values")) {
        texts.insert(ROOT.to_string(), text);
        keys.retain(|key| !DENSE_KEYS.contains(&&*key.name));
    }
    keys.retain(|Key { name, value }| {
        let rest = name.strip_prefix(DESCRIPTOR);
        let tensor =
            rest.and_then(|rest| rest.strip_prefix(':').or(rest.is_empty().then_some(ROOT)));
        let (Some(tensor), KeyValue::Text(text)) = (tensor, value) else { return true };
        texts.insert(tensor.into(), text.clone());
        false
    });
    let entry = |(name, text): (String, String)| {
        let listed = members::listed(&text);
        let is_plain = listed.len() == 1 && arrays.contains_key(&name);
        let take = |array: String| {
            let raw =
                arrays.remove(&if is_plain { name.clone() } else { array_name(&name, &array) })?;
            Some((array, raw))
        };
        let own: BTreeMap<_, _> = listed.into_iter().filter_map(take).collect();
        let parts = own.values().cloned().collect();
        let open = move || {
            let array = |name: &str| Ok(own[name].array(own[name].known_type()?));
            members::assemble(&text, &Vec::from_iter(own.keys().cloned()), || u64::MAX, array)
        };
        Entry { name, packing: None, parts, open: Arc::new(open) }
    };
    texts.into_iter().map(entry).collect()
}

/// The descriptor that the [`DENSE_KEYS`] stand for, if the file has them.
fn implied_descriptor(keys: &[Key]) -> Option<String> {
    let text = |wanted: &str| {
        keys.iter().find_map(|Key { name, value }| match value {
            KeyValue::Text(text) if name == wanted => Some(text),
            _ => None,
        })
    };
    let extents = |key| serde_json::from_str::<Vec<u64>>(text(key)?).ok();
    let (shape, dtype) = (extents("shape")?, text("dtype")?.parse().ok()?);
    let scales = || {
        let block = extents("block").filter(|block| !block.contains(&0));
        Some(Operand { dtype: text("scale_type")?.parse().ok()?, block: Some(block?) })
    };
    let formula = if text("block").is_some() { Some(Formula::scaled(scales()?)) } else { None };
    let descriptor: Result<_> = dense_descriptor(&shape, dtype, formula);
    descriptor.ok().map(|descriptor| descriptor.to_text())
}
