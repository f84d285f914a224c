//! NumPy's `.npy` arrays, alone or as members of another container.

use std::{
    io::{self, Read, Write},
    path::Path,
    sync::Arc,
};

use super::{
    Outgoing,
    fault::{at, bad_array, damaged, reading},
    limits::check_metadata_size,
    replace_file,
    source::{Bytes, FileArray, Source},
};
use crate::{
    DType, Error, Result,
    format::{array::Array, diagnostic::shortened},
    system::memory,
};

pub(super) const MAGIC: &[u8] = b"\x93NUMPY";

/// The most that comes before the elements. NumPy refuses a longer header too.
pub(super) const MAX_HEAD: u64 = 10_012;

const TYPES: [(&str, DType); 14] = [
    ("b1", DType::Bool),
    ("i1", DType::I8),
    ("i2", DType::I16),
    ("i4", DType::I32),
    ("i8", DType::I64),
    ("u1", DType::U8),
    ("u2", DType::U16),
    ("u4", DType::U32),
    ("u8", DType::U64),
    ("f2", DType::F16),
    ("f4", DType::F32),
    ("f8", DType::F64),
    ("c8", DType::C64),
    ("c16", DType::C128),
];

/// The type that NumPy spells as `<f4`, say.
pub(super) fn parse_type(descr: &str) -> Option<DType> {
    let code = descr.strip_prefix(['<', '>', '|', '='])?;
    TYPES.iter().find(|(known, _)| *known == code).map(|(_, dtype)| *dtype)
}

/// What a header says.
#[derive(serde::Deserialize)]
struct Header {
    descr: String,
    fortran_order: bool,
    shape: Vec<u64>,
}

impl Header {
    /// Reads a Python literal without spaces, such as `{'descr':'<f4','fortran_order':False,
    /// 'shape':(3,),}`, by respelling it as JSON. Python 2 wrote an extent as `3L`.
    fn parse(literal: &str) -> Option<Self> {
        const SPELLINGS: [(&str, &str); 9] = [
            ("'", "\""),
            (":True", ":true"),
            (":False", ":false"),
            ("(", "["),
            (")", "]"),
            ("L,", ","),
            ("L]", "]"),
            (",]", "]"),
            (",}", "}"),
        ];
        let respell = |text: String, (python, json)| text.replace(python, json);
        serde_json::from_str(&SPELLINGS.into_iter().fold(literal.into(), respell)).ok()
    }
}

/// An array of any rank and type, of which only the header has been read.
pub(crate) struct Npy {
    name: String,
    descr: String,
    pub shape: Vec<u64>,
    pub fortran: bool,
    bytes: Arc<dyn Bytes>,
    /// Where the elements start in `bytes`, and how many bytes follow.
    offset: u64,
    available: u64,
}

impl Npy {
    /// The array in a file of its own, whose elements are read through `bytes`.
    pub(super) fn open(source: &Source, bytes: Arc<dyn Bytes>) -> Result<Self> {
        let name = source.path.file_name().unwrap_or_default().to_string_lossy();
        let head = source.bytes(0, source.len.min(MAX_HEAD))?;
        Self::parse(&source.path, &name, &head[..], bytes, source.len)
    }

    /// `bytes` are the `len` bytes of the array, and `head` reads them from their start.
    pub(super) fn parse(
        path: &Path,
        name: &str,
        head: impl Read,
        bytes: Arc<dyn Bytes>,
        len: u64,
    ) -> Result<Self> {
        let bad_header = |cause: &str| damaged(format_args!("the header of {name:?}"), cause);
        let mut start = Vec::new();
        head.take(len.min(MAX_HEAD)).read_to_end(&mut start).map_err(reading(path))?;
        let (text, size) = match start.strip_prefix(MAGIC) {
            Some(&[1, 0, a, b, ..]) => (10, u32::from_le_bytes([a, b, 0, 0])),
            Some(&[2 | 3, 0, a, b, c, d, ..]) => (12, u32::from_le_bytes([a, b, c, d])),
            _ => return Err(bad_header("it does not start as a .npy file does")),
        };
        let header = start.get(..text + size as usize);
        let header = header.ok_or_else(|| bad_header("it is cut short, or too long"))?;
        let literal: String = String::from_utf8_lossy(&header[text..]).split_whitespace().collect();
        if literal.contains("'descr':[") {
            return Err(bad_array(name, "holds records, not numbers"));
        }
        let Header { descr, fortran_order, shape } = Header::parse(&literal)
            .ok_or_else(|| bad_header("it gives no type, order and shape"))?;
        Ok(Self {
            name: name.into(),
            descr,
            shape,
            fortran: fortran_order,
            bytes,
            offset: header.len() as u64,
            available: len - header.len() as u64,
        })
    }

    /// The number of elements, if the file has `size` bytes for each and no more.
    fn count(&self, size: u64) -> Result<u64> {
        let count = match self.shape.contains(&0) {
            true => Some(0),
            false => {
                self.shape.iter().try_fold(1, |count, &extent| u64::checked_mul(count, extent))
            }
        };
        let fits = |count: &u64| count.checked_mul(size) == Some(self.available);
        count.filter(fits).ok_or_else(|| {
            let Self { name, shape, available, .. } = self;
            damaged(
                format_args!("{name:?}, of shape {shape:?},"),
                format_args!("its {available} bytes do not fit the shape"),
            )
        })
    }

    fn stored(&self) -> Result<FileArray> {
        let dtype = parse_type(&self.descr).ok_or_else(|| {
            bad_array(
                &self.name,
                format_args!("has the type {}, which no tensor has", shortened(&self.descr)),
            )
        })?;
        let (len, big_endian) = (self.count(dtype.bytes(1) as u64)?, self.descr.starts_with('>'));
        Ok(FileArray { bytes: self.bytes.clone(), offset: self.offset, dtype, len, big_endian })
    }

    /// The elements' type, and the elements as they lie, in an array of its carrier type.
    pub(crate) fn flat(&self) -> Result<(DType, Arc<dyn Array>)> {
        let stored = self.stored()?;
        let (dtype, parts) = (stored.dtype, 1 + u64::from(stored.dtype.is_complex()));
        Ok((
            dtype,
            Arc::new(FileArray { dtype: dtype.carrier(), len: stored.len * parts, ..stored }),
        ))
    }

    /// One of a binsparse tensor's arrays.
    pub(super) fn vector(&self) -> Result<Arc<dyn Array>> {
        match self.shape.len() {
            1 => Ok(Arc::new(self.stored()?)),
            _ => Err(bad_array(&self.name, format_args!("is not 1-D: {:?}", self.shape))),
        }
    }

    /// An array of any rank, row by row.
    pub(super) fn rows(&self) -> Result<Arc<dyn Array>> {
        match self.fortran && self.shape.len() > 1 {
            true => Err(bad_array(&self.name, "is in Fortran's order; save it in C's")),
            false => Ok(Arc::new(self.stored()?)),
        }
    }

    /// The one string in an array of type `U` or `S`.
    pub(crate) fn text(&self) -> Result<String> {
        let not_text = || bad_array(&self.name, "is not one Unicode string");
        let width = match self.descr.get(1..2) {
            Some("U") => 4,
            Some("S") => 1,
            _ => return Err(not_text()),
        };
        let length: u64 =
            self.descr.get(2..).unwrap_or_default().parse().map_err(|_| not_text())?;
        check_metadata_size(&self.name, length)?;
        if self.count(length * width)? != 1 {
            return Err(not_text());
        }
        let mut bytes = memory::zeroed(length * width, "a string")?;
        self.bytes.read_at(self.offset, &mut bytes)?;
        let decode =
            if self.descr.starts_with('>') { u32::from_be_bytes } else { u32::from_le_bytes };
        let text = match width {
            1 => String::from_utf8(bytes).ok(),
            _ => bytes.as_chunks().0.iter().map(|&unit| char::from_u32(decode(unit))).collect(),
        };
        Ok(text.ok_or_else(not_text)?.trim_end_matches('\0').into())
    }
}

/// The header of a C-ordered array, padded so that the elements are aligned.
pub(super) fn header(descr: &str, shape: &[u64]) -> Vec<u8> {
    let extents: String = shape.iter().map(|extent| format!("{extent},")).collect();
    let text = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({extents})}}");
    let size = (text.len() + 11).next_multiple_of(64) - 10;
    let padded = format!("{text:width$}\n", width = size - 1);
    [MAGIC, &[1, 0], &(size as u16).to_le_bytes(), padded.as_bytes()].concat()
}

pub(super) fn descr(dtype: DType) -> Result<String> {
    let known = TYPES.iter().find(|(_, known)| *known == dtype);
    let (code, _) = known.ok_or_else(|| Error::request(format!("NumPy has no type {dtype}")))?;
    Ok(format!("{}{code}", if dtype.bits() == 8 { '|' } else { '<' }))
}

/// The header of one of a binsparse tensor's arrays, which is written in its carrier type.
pub(super) fn vector_header(array: &Outgoing) -> Result<Vec<u8>> {
    Ok(header(&descr(array.dtype.carrier())?, &[array.carried()?]))
}

/// Writes a `.npy` file of C-ordered values of a type that NumPy has.
pub(crate) fn write(path: &Path, shape: &[u64], values: Outgoing) -> Result<()> {
    let header = header(&descr(values.dtype)?, shape);
    replace_file(path, |file| {
        super::replace::preallocate(file, values.bytes()?.into());
        let mut sink = io::BufWriter::new(file);
        sink.write_all(&header).map_err(at(path))?;
        values.stream(path, &mut sink)?;
        sink.flush().map_err(at(path))
    })
}
