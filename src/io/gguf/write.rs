//! Writes one GGUF file of version 3.

use std::{
    io::{Seek, SeekFrom, Write},
    path::Path,
};

use super::{
    alignment,
    keys::{self, STRING, U32, put_string},
};
use crate::{
    Error, Result,
    io::{
        Outgoing, Shipment,
        catalog::{Key, KeyValue},
        fault::at,
        identify::GGUF_MAGIC,
        shipment::replace_archive,
        source::Source,
    },
};

const VERSION: u32 = 3;
/// The version of the blocks' layouts, which a file with blocks must state.
const LAYOUTS: (&str, u32) = ("general.quantization_version", 2);

/// The name and the shape of one of the file's tensors.
type Piece = (String, Vec<u64>);

/// Writes the `pieces`, with the keys of `shipment`. `produce` gives the number of each one's type
/// and its bytes, in order.
pub(crate) fn write(
    path: &Path,
    shipment: &Shipment,
    (pieces, has_blocks): (&[Piece], bool),
    produce: impl FnOnce(&mut dyn FnMut(u32, Outgoing) -> Result<()>) -> Result<()>,
) -> Result<()> {
    let old = path.is_file().then(|| super::read(&Source::open(path)?.into()));
    if old
        .and_then(Result::ok)
        .is_some_and(|(_, keys)| keys::integer(&keys, "split.count") > Some(1))
    {
        let why = "it is one of the files of a split model; write to a new file";
        return Err(Error::request(format!("cannot replace {path:?}: {why}")));
    }
    let mut keys = keys::typed(shipment.keys);
    if has_blocks && keys.iter().all(|key| key.name != LAYOUTS.0) {
        let value = KeyValue::Gguf(vec![U32, LAYOUTS.1].into());
        keys.push(Key { name: LAYOUTS.0.into(), value });
    }
    let refusal = || Error::request("the key general.alignment is no small power of two");
    let alignment = alignment(&keys).ok_or_else(refusal)?;
    // The header's size does not depend on the types and the offsets, which are known last.
    let start = header(&keys, pieces, &vec![(0, 0); pieces.len()]).len() as u64;
    let start = start.next_multiple_of(alignment);
    replace_archive(path, shipment, |file| {
        let (mut places, mut end) = (Vec::new(), 0);
        produce(&mut |number, array| {
            file.seek(SeekFrom::Start(start + end)).map_err(at(path))?;
            places.push((number, end));
            end = (end + array.bytes()?).next_multiple_of(alignment);
            array.stream(path, file)
        })?;
        file.set_len(start + end).and_then(|()| file.rewind()).map_err(at(path))?;
        file.write_all(&header(&keys, pieces, &places)).map_err(at(path))
    })
}

/// `places` has each piece's type and offset.
fn header(keys: &[Key], pieces: &[Piece], places: &[(u32, u64)]) -> Vec<u8> {
    let mut out = [GGUF_MAGIC, &VERSION.to_le_bytes()].concat();
    out.extend([pieces.len(), keys.len()].iter().flat_map(|&len| (len as u64).to_le_bytes()));
    for Key { name, value } in keys {
        put_string(&mut out, name);
        match value {
            KeyValue::Gguf(bytes) => out.extend(&bytes[..]),
            KeyValue::Text(text) => {
                out.extend(STRING.to_le_bytes());
                put_string(&mut out, text);
            }
        }
    }
    for ((name, shape), (number, offset)) in pieces.iter().zip(places) {
        put_string(&mut out, name);
        out.extend((shape.len() as u32).to_le_bytes());
        out.extend(shape.iter().rev().flat_map(|extent| extent.to_le_bytes()));
        out.extend(number.to_le_bytes().into_iter().chain(offset.to_le_bytes()));
    }
    out
}
