//! GGUF's typed keys: passing over them, and their trip through a file that holds only text.
//!
//! There a value is JSON, and the key `gguf.types` keeps the types. The `u32` 30 is the text `30`,
//! with the type `[4]`, and a list of strings has the type `[9, 8]`.

use serde_json::{Map, Value, json};

use crate::{
    DType, Number,
    format::json::members,
    io::{
        catalog::{Key, KeyValue},
        json::element,
    },
};

pub(super) const U32: u32 = 4;
pub(super) const STRING: u32 = 8;
const ARRAY: u32 = 9;
const TYPES_KEY: &str = "gguf.types";
/// No model has lists of lists, so this bound only keeps a hostile file off the stack.
const DEEPEST: usize = 8;

fn number_type(number: u32) -> Option<DType> {
    use DType::*;
    let types = [U8, I8, U16, I16, U32, I32, F32, Bool].map(Some);
    *[&types[..], &[None, None], &[U64, I64, F64].map(Some)].concat().get(number as usize)?
}

/// Why bytes could not be parsed.
pub(super) enum Fault {
    /// They end too soon.
    Short,
    Wrong(&'static str),
}

/// What is left of some bytes.
pub(super) struct Cursor<'a>(pub &'a [u8]);

impl<'a> Cursor<'a> {
    pub fn take(&mut self, len: u64) -> Result<&'a [u8], Fault> {
        self.0.split_off(..usize::try_from(len).unwrap_or(usize::MAX)).ok_or(Fault::Short)
    }

    pub fn u32(&mut self) -> Result<u32, Fault> {
        self.take(4).map(bytemuck::pod_read_unaligned)
    }

    pub fn u64(&mut self) -> Result<u64, Fault> {
        self.take(8).map(bytemuck::pod_read_unaligned)
    }

    pub fn string(&mut self) -> Result<&'a [u8], Fault> {
        self.u64().and_then(|len| self.take(len))
    }

    pub fn name(&mut self) -> Result<String, Fault> {
        str::from_utf8(self.string()?).map(Into::into).or(Err(Fault::Wrong("a name is not UTF-8")))
    }

    /// A value with its type before it.
    pub fn value(&mut self) -> Result<KeyValue, Fault> {
        let start = self.0;
        let kind = self.u32()?;
        self.skip(kind, 1, 0)?;
        let bytes = &start[..start.len() - self.0.len()];
        Ok(match (kind == STRING).then(|| str::from_utf8(&bytes[12..])) {
            Some(Ok(text)) => KeyValue::Text(text.into()),
            _ => KeyValue::Gguf(bytes.to_vec().into()),
        })
    }

    fn skip(&mut self, kind: u32, count: u64, depth: usize) -> Result<(), Fault> {
        match (kind, number_type(kind)) {
            (_, Some(dtype)) => self.take(count.saturating_mul(dtype.bytes(1) as u64)).map(drop),
            (STRING, _) => (0..count).try_for_each(|_| self.string().map(drop)),
            (ARRAY, _) if depth < DEEPEST => (0..count).try_for_each(|_| {
                let (inner, len) = (self.u32()?, self.u64()?);
                self.skip(inner, len, depth + 1)
            }),
            _ => Err(Fault::Wrong("a key has no known type")),
        }
    }

    /// Appends the JSON of a value that has been checked.
    fn print(&mut self, kind: u32, dtype: Option<DType>, out: &mut String) -> Result<(), Fault> {
        match dtype {
            Some(DType::Bool) => *out += if self.take(1)? == [0] { "false" } else { "true" },
            Some(dtype) => {
                let bits =
                    crate::format::bits::get(self.take(dtype.bytes(1) as u64)?, dtype.bits(), 0);
                *out += &match Number::decode(dtype, bits) {
                    Number::Real(x) if x.is_nan() => "\"NaN\"".into(),
                    Number::Real(x) if x.is_infinite() => {
                        format!("\"{}Infinity\"", if x < 0.0 { "-" } else { "" })
                    }
                    Number::Real(x) if dtype == DType::F64 => json!(x).to_string(),
                    number => number.to_string(),
                };
            }
            None if kind == STRING => {
                *out += &json!(String::from_utf8_lossy(self.string()?)).to_string()
            }
            None => {
                let (inner, len) = (self.u32()?, self.u64()?);
                let dtype = number_type(inner);
                out.push('[');
                for index in 0..len {
                    out.extend((index > 0).then_some(','));
                    self.print(inner, dtype, out)?;
                }
                out.push(']');
            }
        }
        Ok(())
    }
}

pub(super) fn put_string(out: &mut Vec<u8>, text: &str) {
    out.extend((text.len() as u64).to_le_bytes());
    out.extend(text.as_bytes());
}

/// The value of the key `name`, if it is an integer.
pub(super) fn integer(keys: &[Key], name: &str) -> Option<u64> {
    let KeyValue::Gguf(bytes) = &keys.iter().find(|key| key.name == name)?.value else {
        return None;
    };
    let dtype = number_type(Cursor(bytes).u32().ok()?)?;
    match Number::decode(dtype, crate::format::bits::get(&bytes[4..], dtype.bits(), 0)) {
        Number::Integer(number) => number.try_into().ok(),
        _ => None,
    }
}

/// The same keys as text, with one more for their types.
pub(in crate::io) fn untyped(keys: &[Key]) -> Vec<Key> {
    let (mut texts, mut types) = (Vec::new(), Map::new());
    for key in keys {
        let KeyValue::Gguf(bytes) = &key.value else {
            texts.push(key.clone());
            continue;
        };
        let (mut cursor, mut text) = (Cursor(bytes), String::new());
        let kind = cursor.u32().unwrap_or(STRING);
        let inner = Cursor(cursor.0).u32().ok().filter(|_| kind == ARRAY);
        _ = cursor.print(kind, number_type(kind), &mut text);
        types.insert(key.name.clone(), [kind].into_iter().chain(inner).collect());
        texts.push(Key::text(&key.name, text));
    }
    texts.extend((!types.is_empty()).then(|| Key::text(TYPES_KEY, json!(types).to_string())));
    texts
}

/// The way back. A text that is no value of its type stays a text.
pub(super) fn typed(keys: &[Key]) -> Vec<Key> {
    let listed = keys.iter().find_map(|key| match &key.value {
        KeyValue::Text(text) if key.name == TYPES_KEY => members(text).ok(),
        _ => None,
    });
    let types = listed.into_iter().flatten().map(|member| (member.name, member.value));
    let types = std::collections::BTreeMap::from_iter(types);
    let parsed = |Key { name, value }: &Key| {
        let KeyValue::Text(text) = value else { return None };
        let kinds: Vec<u32> = serde_json::from_str(types.get(name)?).ok()?;
        let mut out = bytemuck::cast_slice(&kinds).to_vec();
        let (kind, items) = match kinds[..] {
            [ARRAY, inner] => {
                let items: Vec<&serde_json::value::RawValue> = serde_json::from_str(text).ok()?;
                out.extend((items.len() as u64).to_le_bytes());
                (inner, items.into_iter().map(|item| item.get()).collect())
            }
            [kind] => (kind, vec![text.as_str()]),
            _ => return None,
        };
        let dtype = number_type(kind);
        for item in items {
            match dtype {
                Some(dtype) => out.extend(&element(item, dtype)?.to_le_bytes()[..dtype.bytes(1)]),
                None if kind == STRING => {
                    put_string(&mut out, item.parse::<Value>().ok()?.as_str()?)
                }
                None => return None,
            }
        }
        Some(Key { name: name.clone(), value: KeyValue::Gguf(out.into()) })
    };
    let others = keys.iter().filter(|key| key.name != TYPES_KEY);
    others.map(|key| parsed(key).unwrap_or_else(|| key.clone())).collect()
}
