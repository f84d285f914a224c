//! Writes a safetensors file in one pass.
//!
//! The header comes first in the file, but a sparse tensor's sizes are only known once it has been
//! encoded. So the arrays are written after a gap that is guessed, and the header goes there last,
//! padded with spaces. If the guess is too small, or wastes much of a small file, the arrays move.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom, Write},
    path::Path,
};

use serde_json::{Map, Value, json};

use super::{
    Listed, METADATA, TYPES,
    described::{array_name, descriptor_key},
};
use crate::{
    DType, Error, Result,
    io::{
        Outgoing, Parcel, Shipment,
        catalog::{Key, ROOT},
        fault::{at, checkpoint},
        limits::check_header_size,
        shipment::replace_archive,
    },
};

/// The gap for each tensor, which holds the few arrays and the descriptor of most.
const GAP_PER_TENSOR: u64 = 1 << 10;
/// What is left of the gap may be one part in this many of the file.
const MOST_WASTE: u64 = 200;
/// The arrays start at a multiple of this, so that a reader can map them.
const ALIGNMENT: u64 = 64;

/// A file that is being written.
pub(crate) struct Writer<'a> {
    file: &'a mut File,
    path: &'a Path,
    header: Map<String, Value>,
    keys: Map<String, Value>,
    /// The bytes before the first array, and those of all arrays so far.
    gap: u64,
    written: u64,
}

pub(crate) fn write(path: &Path, shipment: &Shipment) -> Result<()> {
    replace_archive(path, shipment, |file| {
        let mut writer = Writer::new(file, path, &shipment.names, shipment.keys)?;
        shipment.for_each(|name, parcel| writer.add_tensor(name, parcel))?;
        writer.finish()
    })
}

impl<'a> Writer<'a> {
    /// `names` are those of the tensors to come, and `path` is for messages.
    pub fn new(file: &'a mut File, path: &'a Path, names: &[String], keys: &[Key]) -> Result<Self> {
        let keys =
            Map::from_iter(Key::texts(keys).into_iter().map(|(key, text)| (key, text.into())));
        let gaps = names.iter().map(|name| GAP_PER_TENSOR + 8 * name.len() as u64);
        let gap = gaps.sum::<u64>() + json!(keys).to_string().len() as u64;
        let gap = gap.next_multiple_of(ALIGNMENT);
        file.seek(SeekFrom::Start(gap)).map_err(at(path))?;
        let header = Map::from_iter([(METADATA.into(), Value::Null)]);
        Ok(Self { file, path, header, keys, gap, written: 0 })
    }

    /// Writes a plain tensor under its own name, and any other with its descriptor.
    pub fn add_tensor(&mut self, name: &str, parcel: Parcel) -> Result<()> {
        let Parcel { descriptor, text, arrays, dense } = parcel;
        let is_plain = dense.is_some() && arrays.len() == 1 && !descriptor.value_type.is_packed();
        let is_plain = is_plain && descriptor.quantization.is_none() && name != ROOT;
        let (shapes, keys) = dense.map(|dense| (dense.shapes, dense.keys)).unwrap_or_default();
        let has_scheme = descriptor.quantization.as_ref().is_none_or(|formula| formula.is_scaled());
        let says_all = is_plain || name == ROOT && !keys.is_empty() && has_scheme;
        if name == ROOT {
            self.keys.extend(keys.into_iter().map(|(key, text)| (key, text.into())));
        }
        if !says_all || !descriptor.user_keys.is_empty() {
            self.keys.insert(descriptor_key(name), text.into());
        }
        for (index, mut array) in arrays.into_iter().enumerate() {
            let flat = if array.dtype.is_packed() { array.bytes()? } else { array.count };
            array.name = if is_plain { name.into() } else { array_name(name, &array.name) };
            self.add(array, shapes.get(index).cloned().unwrap_or(vec![flat]))?;
        }
        Ok(())
    }

    /// Writes one array. A packed one is `U8`, and its shape counts bytes.
    pub fn add(&mut self, array: Outgoing, shape: Vec<u64>) -> Result<()> {
        let (name, path) = (array.name.clone(), self.path);
        let dtype = if array.dtype.is_packed() { DType::U8 } else { array.dtype };
        let Some((type_name, _)) = TYPES.iter().find(|&&(_, known)| known == dtype) else {
            let mend = DType::C64;
            return Err(Error::request(format!(
                "safetensors has no type {dtype}; convert to {mend}"
            )));
        };
        let data_offsets = [self.written, self.written + array.bytes()?];
        let listed = Listed { dtype: type_name.to_string(), shape, data_offsets };
        if self.header.insert(name.clone(), json!(listed)).is_some() {
            let why = format!("the name {name:?} is taken; give a tensor another one");
            return Err(Error::request(format!("cannot write {path:?}: {why}")));
        }
        self.written = data_offsets[1];
        array.stream(path, self.file)
    }

    pub fn finish(mut self) -> Result<()> {
        match self.keys.is_empty() {
            true => drop(self.header.shift_remove(METADATA)),
            false => self.header[METADATA] = self.keys.into(),
        }
        let mut header = json!(self.header).to_string().into_bytes();
        let needed = (8 + header.len() as u64).next_multiple_of(ALIGNMENT);
        let fits =
            self.gap.checked_sub(needed).is_some_and(|left| left <= self.written / MOST_WASTE);
        let start = if fits { self.gap } else { needed };
        check_header_size(self.path, start - 8)?;
        header.resize(start as usize - 8, b' ');
        let mut put_in_place = || {
            if !fits {
                move_bytes(self.file, self.gap, start, self.written)?;
            }
            self.file.set_len(start + self.written)?;
            self.file.rewind()?;
            self.file.write_all(&[&(start - 8).to_le_bytes(), &header[..]].concat())
        };
        put_in_place().map_err(at(self.path))
    }
}

/// Moves `len` bytes of a file to a place that they may overlap.
fn move_bytes(file: &mut File, from: u64, to: u64, len: u64) -> io::Result<()> {
    const STEP: u64 = 4 << 20;
    let (steps, mut buffer) = (len.div_ceil(STEP), vec![0; len.min(STEP) as usize]);
    for step in 0..steps {
        checkpoint()?;
        let done = STEP * if to > from { steps - 1 - step } else { step };
        let bytes = &mut buffer[..(len - done).min(STEP) as usize];
        file.seek(SeekFrom::Start(from + done)).and_then(|_| file.read_exact(bytes))?;
        file.seek(SeekFrom::Start(to + done)).and_then(|_| file.write_all(bytes))?;
    }
    Ok(())
}
