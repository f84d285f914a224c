//! Matrix Market files, and FROSTT's, which are the same lines for any rank.

mod body;
pub(super) mod frostt;
mod graphblas;
mod header;
mod sort;
#[cfg(test)]
mod tests;
mod text;
mod write;

use std::io::{BufReader, Read};

use body::Body;
use bzip2::read::MultiBzDecoder;
use flate2::read::MultiGzDecoder;
use header::Header;

use write::{COMMENT, USER_KEYS};
pub(crate) use write::{is_named, write};

use crate::storage::import::{
    integer,
    level::RawLevel,
    moves::Moves,
    parts::{Part, assemble},
    repair,
};
use crate::{
    Buffer, Descriptor, Diagnostic, Result, Structure, Symmetry,
    io::{fault::broken, identify, source::Source},
    storage::Contents,
    system::watch::checkpoint,
};

#[derive(Clone, Copy, PartialEq)]
enum Packing {
    Plain,
    Gzip,
    Bzip2,
}

impl Packing {
    fn of(source: &Source) -> Result<Self> {
        Ok(match source.bytes(0, source.len.min(2))?[..] {
            [0x1f, 0x8b] => Self::Gzip,
            [b'B', b'Z'] => Self::Bzip2,
            _ => Self::Plain,
        })
    }

    fn text(self, source: &Source) -> Result<Box<dyn Read + Send + '_>> {
        let file = source.reader(0)?;
        Ok(match self {
            Self::Plain => Box::new(file),
            Self::Gzip => Box::new(MultiGzDecoder::new(file)),
            Self::Bzip2 => Box::new(MultiBzDecoder::new(file)),
        })
    }

    /// Coordinates differ from line to line, so real ones shrink far less than other text can.
    fn most_coordinates(bytes: u64) -> u64 {
        bytes.saturating_mul(16).saturating_add(1 << 20)
    }

    /// The most entries that a file of so many `bytes` is taken to hold.
    fn room(self, bytes: u64, header: &Header) -> u64 {
        // A line takes two bytes or more, which deflate shrinks 1032 times at best, and bzip2 without
        // such a bound.
        match self {
            Self::Plain => bytes / 2,
            _ if header.coordinate => Self::most_coordinates(bytes),
            Self::Gzip => bytes.saturating_mul(516),
            Self::Bzip2 => u64::MAX,
        }
    }
}

pub(super) fn open(source: &Source) -> Result<Contents> {
    let packing = Packing::of(source)?;
    let mut text = BufReader::new(packing.text(source)?);
    let header = Header::read(&mut text, &source.path).map_err(|error| {
        // Any compressed file comes here, and may be of another known kind.
        let unpacked = packing.text(source).ok().filter(|_| packing != Packing::Plain);
        unpacked.and_then(|text| identify::compressed(&source.path, text)).unwrap_or(error)
    })?;
    let room = packing.room(source.len, &header);
    if packing != Packing::Plain && header.entries > room {
        let (entries, size) = (header.entries, source.len);
        return Err(broken(
            "limit",
            format!("{entries} entries are too many for {size} compressed bytes"),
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
    let layout = |format, indices: [&Buffer; 2], values: &Buffer| {
        let indices = indices.map(|bytes| Part::shared(header.index_type(), bytes.clone()));
        let values = match header.is_pattern() {
            true => vec![true].into(),
            false => Part::shared(header.dtype, values.clone()),
        };
        assemble(describe(header, format, header.entries)?, indices.into(), values, None)
    };
    let [rows, columns] = &body.indices;
    let by_row = layout("COOR", [rows, columns], &body.values)?;
    for contents in [&by_row, &layout("COOC", [columns, rows], &body.values)?] {
        if RawLevel::read(contents, 0..2)?.is_sorted {
            return Ok(contents.clone());
        }
    }
    if let Some([rows, columns, values]) = sort::without_duplicates(header, &body)? {
        return layout("COOR", [&rows, &columns], &values);
    }
    let repaired = repair(&by_row)?;
    // A pattern that is listed twice is still the same pattern.
    if repaired.descriptor.stored_values < header.entries && !header.is_pattern() {
        refuse_both_triangles(&by_row, &body.mirrored)?;
    }
    Ok(repaired)
}

/// Refuses a matrix with a symmetry that lists an entry and its mirror, which a sum would double.
fn refuse_both_triangles(listed: &Contents, mirrored: &[u64]) -> Result<()> {
    if mirrored.is_empty() {
        return Ok(());
    }
    let level = RawLevel::read(listed, 0..2)?;
    let (moves, _) = Moves::sort(&level, None, 1)?;
    let is_mirrored = |entry: usize| mirrored.binary_search(&(entry as u64)).is_ok();
    for duplicates in (0..moves.len()).filter(|&new| moves.sources(new).len() > 1) {
        checkpoint()?;
        let below = moves.sources(duplicates).find(|&entry| !is_mirrored(entry));
        if let Some(entry) = below.filter(|_| moves.sources(duplicates).any(is_mirrored)) {
            let index = |axis: usize| {
                let array = &level.indices[axis].array;
                array.read_all().map(|bytes| integer(&bytes, array.dtype(), entry) + 1)
            };
            let (row, column) = (index(0)?, index(1)?);
            let message = format!(
                "the file lists both ({column}, {row}) and ({row}, {column}), but its symmetry makes one of the other"
            );
            let mend = "if it lists the whole matrix, write `general` in its first line";
            return Err(Diagnostic::error("import-invalid", message).help(mend).into());
        }
    }
    Ok(())
}

/// `DMATC`. The columns of a triangle are padded with zeros above it.
fn array(header: &Header, mut values: Buffer) -> Result<Contents> {
    let ([rows, columns], size) = (header.shape, header.dtype.bytes(1));
    if let Some(symmetry) = header.symmetry.filter(|_| rows > 0) {
        let (listed, skew) = (values, usize::from(symmetry == Symmetry::Skew));
        values = Buffer::build(rows * columns * size as u64, "a dense matrix", |out| {
            let mut rest = &listed[..];
            for (k, column) in out.chunks_mut(rows as usize * size).enumerate() {
                checkpoint()?;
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
