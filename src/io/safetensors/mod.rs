//! Safetensors: the size of a JSON header, that header, and then the bytes of each array.

mod described;
mod write;

use std::sync::Arc;

pub(super) use described::described;
pub(crate) use write::{Writer, write};

use super::{
    Contents,
    catalog::{Key, Raw, check_arrays},
    fault::damaged,
    limits::check_header_size,
    source::Source,
};
use crate::{DType, OpenOptions, Result, format::json};

const METADATA: &str = "__metadata__";

/// The file's names for our types.
const TYPES: &[(&str, DType)] = &[
    ("BOOL", DType::Bool),
    ("I8", DType::I8),
    ("I16", DType::I16),
    ("I32", DType::I32),
    ("I64", DType::I64),
    ("U8", DType::U8),
    ("U16", DType::U16),
    ("U32", DType::U32),
    ("U64", DType::U64),
    ("F16", DType::F16),
    ("BF16", DType::BF16),
    ("F32", DType::F32),
    ("F64", DType::F64),
    ("C64", DType::C64),
    ("F8_E4M3", DType::F8E4M3),
    ("F8_E5M2", DType::F8E5M2),
    ("F8_E8M0", DType::F8E8M0),
    ("F4", DType::F4E2M1),
];

/// What the header says of one array. Its offsets count from the header's end.
#[derive(serde::Deserialize, serde::Serialize)]
struct Listed {
    dtype: String,
    shape: Vec<u64>,
    data_offsets: [u64; 2],
}

/// The arrays of a file, in the order of their bytes, and its metadata.
pub(super) fn read(source: &Arc<Source>) -> Result<(Vec<Raw>, Vec<Key>)> {
    let path = &source.path;
    let size = u64::from_le_bytes(source.bytes(0, 8)?.try_into().expect("8 bytes were read"));
    check_header_size(path, size)?;
    let in_header =
        |cause: &dyn std::fmt::Display| damaged(format_args!("the header of {path:?}"), cause);
    let text = String::from_utf8(source.bytes(8, size)?).map_err(|cause| in_header(&cause))?;
    let (mut arrays, mut keys) = (Vec::new(), Vec::new());
    for json::Member { name, value, .. } in
        json::members(&text).map_err(|cause| in_header(&cause))?
    {
        if name == METADATA {
            let all: Option<serde_json::Map<_, _>> =
                serde_json::from_str(value).map_err(|cause| in_header(&cause))?;
            keys.extend(all.into_iter().flatten().map(|(name, value)| {
                Key::text(name, value.as_str().map_or_else(|| value.to_string(), Into::into))
            }));
            continue;
        }
        let in_entry =
            |cause: &dyn std::fmt::Display| damaged(format_args!("{name:?} in {path:?}"), cause);
        let Listed { dtype: type_name, shape, data_offsets: [start, end] } =
            serde_json::from_str(value).map_err(|cause| in_entry(&cause))?;
        let size_of_array =
            end.checked_sub(start).ok_or_else(|| in_entry(&"it ends before it starts"))?;
        arrays.push(Raw {
            dtype: TYPES.iter().find(|(known, _)| *known == type_name).map(|&(_, dtype)| dtype),
            ggml: None,
            source: source.clone(),
            offset: start.saturating_add(8 + size),
            size: size_of_array,
            name,
            type_name,
            shape,
        });
    }
    check_arrays(path, &arrays)?;
    arrays.sort_by_key(|raw| raw.offset);
    Ok((arrays, keys))
}

pub(super) fn open_described(source: &Arc<Source>, options: &OpenOptions) -> Result<Contents> {
    let (arrays, _) = read(source)?;
    super::described::assemble(
        options,
        || source.len,
        |steps| {
            let name = steps.join("/");
            let raw = arrays.iter().find(|raw| raw.name == name);
            let raw = raw.ok_or_else(|| super::fault::bad_array(&name, "is missing"))?;
            Ok(raw.array(raw.known_type()?))
        },
    )
}
