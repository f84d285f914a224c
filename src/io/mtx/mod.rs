//! Matrix Market files.

mod body;
mod header;
mod write;

use std::io::{BufReader, Read};

use body::Body;
use flate2::read::MultiGzDecoder;
use header::Header;

use write::{COMMENT, USER_KEYS};
pub(crate) use write::{is_named, write};

use crate::storage::import::{
    level::RawLevel,
    parts::{Part, assemble},
    repair,
};
use crate::{
    Buffer, Descriptor, Result, Structure, Symmetry,
    io::{fault::broken, source::Source},
    storage::Contents,
};

pub(super) fn open(source: &Source, gzip: bool) -> Result<Contents> {
    let file = source.reader(0)?;
    let text: Box<dyn Read + Send> =
        if gzip { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
    let mut text = BufReader::new(text);
    let header = Header::read(&mut text, &source.path)?;
    // A line takes two bytes or more, which deflate shrinks 1032 times at best. Coordinates differ
    // from line to line, so real ones shrink far less.
    let room = match (gzip, header.coordinate) {
        (false, _) => source.len / 2,
        (true, false) => source.len.saturating_mul(516),
        (true, true) => source.len.saturating_mul(16).saturating_add(1 << 20),
    };
    if gzip && header.entries > room {
        let (entries, size) = (header.entries, source.len);
        return Err(broken(
            "limit",
            format!("{entries} entries are too many for {size} bytes of gzip"),
        ));
    }
    let body = Body::read(text, &header, header.entries.min(room), &source.path)?;
    if header.coordinate { coordinate(&header, body) } else { array(&header, body.values) }
}

fn describe(header: &Header, format: &str, count: u64) -> Result<Descriptor> {
    Ok(Descriptor {
        iso: header.is_pattern(),
        structure: header.symmetry.map(|symmetry| Structure { symmetry, lower: true }),
        user_keys: header.user_keys.clone(),
        user_key_text: header.user_key_text.clone(),
        ..Descriptor::named(format, header.shape.into(), header.dtype, count)?
    })
}

/// `COOC` if the file is sorted by column only, and otherwise `COOR`.
fn coordinate(header: &Header, body: Body) -> Result<Contents> {
    let [rows, columns] = body.indices.map(|bytes| Part::shared(header.index_type(), bytes));
    let values = match header.is_pattern() {
        true => vec![true].into(),
        false => Part::shared(header.dtype, body.values),
    };
    let layout = |format, indices: [&Part; 2]| {
        let descriptor = describe(header, format, header.entries)?;
        assemble(descriptor, indices.map(Part::clone).into(), values.clone(), None)
    };
    let by_row = layout("COOR", [&rows, &columns])?;
    for contents in [&by_row, &layout("COOC", [&columns, &rows])?] {
        if RawLevel::read(contents, 0..2)?.is_sorted {
            return Ok(contents.clone());
        }
    }
    repair(&by_row)
}

/// `DMATC`. The columns of a triangle are padded with zeros above it.
fn array(header: &Header, mut values: Buffer) -> Result<Contents> {
    let ([rows, columns], size) = (header.shape, header.dtype.bytes(1));
    if let Some(symmetry) = header.symmetry.filter(|_| rows > 0) {
        let (listed, skew) = (values, usize::from(symmetry == Symmetry::Skew));
        values = Buffer::build(rows * columns * size as u64, "a dense matrix", |out| {
            let mut rest = &listed[..];
            for (k, column) in out.chunks_mut(rows as usize * size).enumerate() {
                let stored = &mut column[(k + skew) * size..];
                stored.copy_from_slice(&rest[..stored.len()]);
                rest = &rest[stored.len()..];
            }
            Ok(())
        })?;
    }
    let descriptor = describe(header, "DMATC", rows * columns)?;
    assemble(descriptor, Vec::new(), Part::shared(header.dtype, values), None)
}
