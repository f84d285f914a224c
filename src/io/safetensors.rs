//! Writes `.safetensors` files.

use std::{collections::BTreeMap, io::Write, path::Path};

use ::safetensors::{Dtype, tensor::TensorInfo};
use serde::de::IgnoredAny;
use serde_json::{Map, json, value::RawValue};

use super::{Outgoing, fault::at, members, replace_file, source::Source};
use crate::{DType, Error, Result, Role};

const METADATA: &str = "__metadata__";

fn file_type(dtype: DType) -> Result<Dtype> {
    Ok(match dtype {
        DType::Bool => Dtype::BOOL,
        DType::I8 => Dtype::I8,
        DType::I16 => Dtype::I16,
        DType::I32 => Dtype::I32,
        DType::I64 => Dtype::I64,
        DType::U16 => Dtype::U16,
        DType::U32 => Dtype::U32,
        DType::U64 => Dtype::U64,
        DType::F16 => Dtype::F16,
        DType::BF16 => Dtype::BF16,
        DType::F32 => Dtype::F32,
        DType::F64 => Dtype::F64,
        DType::C64 => Dtype::C64,
        DType::F8E4M3 => Dtype::F8_E4M3,
        DType::F8E5M2 => Dtype::F8_E5M2,
        DType::F8E8M0 => Dtype::F8_E8M0,
        DType::C128 => {
            let message = format!("safetensors has no type {dtype}; convert to {}", DType::C64);
            return Err(Error::request(message));
        }
        // Packed types are stored as their bytes.
        _ => Dtype::U8,
    })
}

/// The tensors that we do not write, if `old` is a `.safetensors` file.
fn others(old: Source) -> Option<Vec<String>> {
    let size = u64::from_le_bytes(old.bytes(0, 8).ok()?.try_into().ok()?);
    let text = old.bytes(8, size).ok()?;
    let header: BTreeMap<String, &RawValue> = serde_json::from_slice(&text).ok()?;
    // Another program may call a tensor `zeros` too, but it does not write our keys beside it.
    let keys = header.get(METADATA).and_then(|keys| serde_json::from_str(keys.get()).ok());
    let keys: BTreeMap<String, IgnoredAny> = keys.unwrap_or_default();
    let has_our_keys = keys.contains_key("shape") && keys.contains_key("dtype");
    let is_ours = |name: &str| has_our_keys && Role::ALL.iter().any(|role| role.name() == name);
    Some(header.into_keys().filter(|name| name != METADATA && !is_ours(name)).collect())
}

/// Writes tensors with the given shapes, in order. A packed one is `U8`, and its shape counts bytes.
pub(crate) fn write(
    path: &Path,
    tensors: Vec<(Outgoing, Vec<u64>)>,
    metadata: BTreeMap<String, String>,
) -> Result<()> {
    let others = Source::existing(path)?.and_then(others).unwrap_or_default();
    members::keep_others(path, &others, "write to a new file")?;
    let mut header = Map::from_iter([(METADATA.into(), json!(metadata))]);
    let mut end = 0;
    for (tensor, shape) in &tensors {
        let (dtype, bytes) = (file_type(tensor.dtype)?, tensor.bytes()?);
        let size = dtype.bitsize() as u64 / 8;
        if shape.iter().fold(size, |all, &extent| all.saturating_mul(extent)) != bytes {
            let message = format!("the {bytes} bytes of {:?} do not fit {shape:?}", tensor.name);
            return Err(Error::request(message));
        }
        let shape = shape.iter().map(|&extent| extent as usize).collect();
        let data_offsets = (end, end + bytes as usize);
        header.insert(tensor.name.clone(), json!(TensorInfo { dtype, shape, data_offsets }));
        end = data_offsets.1;
    }
    let mut header = json!(header).to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    replace_file(path, |file| {
        file.write_all(&[&(header.len() as u64).to_le_bytes(), &header[..]].concat())
            .map_err(at(path))?;
        tensors.into_iter().try_for_each(|(tensor, _)| tensor.stream(path, file))
    })
}
