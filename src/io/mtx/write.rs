//! Writes Matrix Market files.

use std::{io::Write, ops::Range, path::Path};

use serde_json::Value;

use super::graphblas;
use crate::{
    Buffer, DType, Descriptor, Error, Level, Number, Result, Symmetry,
    format::bits,
    io::{Contents, codec, fault::at, replace_file, reserve_disk},
    storage::indices::IndexArray,
    system::{parallel, watch},
};

/// The user's key that holds a file's comment lines, each with its `%`, as in the C reference.
pub(crate) const COMMENT: &str = "comment";

/// Starts the comment line that holds the user's other keys as JSON.
pub(crate) const USER_KEYS: &str = "%binsparse-keys ";

/// The entries that one task prints.
const BATCH: u64 = 1 << 13;
/// Room for two indices and a `float64`, so that a task's text seldom has to move.
const USUAL_LINE: usize = 40;

/// Whether `path` ends in `.mtx` or `.mtx.gz`.
pub(crate) fn is_named(path: &Path) -> bool {
    ends_with(path, ".mtx") || ends_with(path, ".mtx.gz")
}

fn ends_with(path: &Path, end: &str) -> bool {
    path.as_os_str().to_ascii_lowercase().as_encoded_bytes().ends_with(end.as_bytes())
}

/// Writes a checked `COOR` or `DMATC` matrix, with gzip if `path` ends in `.gz`.
pub(crate) fn write(path: &Path, contents: &Contents) -> Result<()> {
    let matrix = Matrix::new(contents)?;
    // One `iso` value can stand for any number of lines. Each takes two bytes or more, a triangle
    // halves them, and deflate shrinks them about a thousand times at best.
    let (gzip, count) = (ends_with(path, ".gz"), contents.descriptor.stored_values);
    reserve_disk((if gzip { count >> 10 } else { count }).into(), path)?;
    let encode = |text: String| match gzip {
        // Gzip members can follow one another, so each core makes its own.
        true => codec::deflate(text.as_bytes(), 0, 6, true).map_err(at(path)),
        false => Ok(text.into_bytes()),
    };
    replace_file(path, |file| {
        let mut write = |pieces: &[Vec<u8>]| {
            pieces.iter().try_for_each(|piece| file.write_all(piece)).map_err(at(path))
        };
        let print = |&start: &u64| encode(matrix.lines(start..count.min(start + BATCH))?);
        let (tasks, mut ready) = (8 * rayon::current_num_threads(), vec![encode(matrix.header())?]);
        // One round of lines is written while the next is printed.
        for start in (0..count).step_by(BATCH as usize * tasks) {
            watch::checkpoint()?;
            watch::report(start, count);
            let starts: Vec<_> = (start..count).step_by(BATCH as usize).take(tasks).collect();
            let print_all = || parallel::try_map(&starts, print);
            let (written, printed) = parallel::join(|| write(&ready), print_all);
            ready = written.and(printed)?;
        }
        write(&ready)
    })
}

/// A run of one array's elements.
struct Run {
    bytes: Buffer,
    dtype: DType,
    first: u64,
}

impl Run {
    fn read(contents: &Contents, name: &str, dtype: DType, range: Range<u64>) -> Result<Self> {
        let array = &contents.arrays[name];
        let (bits, carried) = (dtype.bits() as u64, array.dtype().bits() as u64);
        let start = range.start * bits / carried;
        let bytes = array.read(start..(range.end * bits).div_ceil(carried))?;
        Ok(Self { bytes, dtype, first: start * carried / bits })
    }

    fn get(&self, position: u64) -> Number {
        let bits = bits::get(&self.bytes, self.dtype.bits(), (position - self.first) as usize);
        Number::decode(self.dtype, bits)
    }
}

struct Matrix<'a> {
    contents: &'a Contents,
    coordinate: bool,
    field: &'static str,
    /// The symmetry that the file declares.
    symmetry: Option<Symmetry>,
    /// All the values, if they are one, or if a dense matrix needs its mirror.
    whole: Option<Run>,
    comments: String,
}

impl<'a> Matrix<'a> {
    fn new(contents: &'a Contents) -> Result<Self> {
        let descriptor = &contents.descriptor;
        let (dtype, count) = (descriptor.value_type, descriptor.stored_values);
        let coordinate = is_coordinate(descriptor)?;
        if let Some(dtype) = descriptor.fill {
            let fill = Run::read(contents, "fill_value", dtype, 0..1)?.get(0);
            if fill.encode(DType::C128) != Some(0) {
                return Err(cannot_hold(format_args!("the fill value {fill}, only 0")));
            }
        }
        let mut symmetry = descriptor.structure.map(|structure| structure.symmetry);
        let stored = if descriptor.iso { 1 } else { count };
        let values = |range| Run::read(contents, "values", dtype, range);
        let whole =
            (descriptor.iso || !coordinate && symmetry.is_some()).then(|| values(0..stored));
        let any = |test: &dyn Fn(Number) -> bool| -> Result<bool> {
            for start in (0..stored).step_by(BATCH as usize) {
                let mut range = start..stored.min(start + BATCH);
                let run = values(range.clone())?;
                if range.any(|position| test(run.get(position))) {
                    return Ok(true);
                }
            }
            Ok(false)
        };
        let field = match Number::decode(dtype, 0) {
            _ if dtype == DType::Bool && coordinate && !any(&|n| n.real() == 0.0)? => "pattern",
            // SciPy's word for values that no `int64` holds.
            _ if dtype == DType::U64 && any(&|n| n.encode(DType::I64).is_none())? => {
                "unsigned-integer"
            }
            Number::Integer(_) => "integer",
            Number::Real(_) => "real",
            Number::Complex(..) => "complex",
        };
        let whole = whole.transpose()?;
        // A skew array has no place for its diagonal.
        if let (Some(values), false, Some(Symmetry::Skew)) = (&whole, coordinate, symmetry) {
            let side = descriptor.shape[0];
            let diagonal =
                |k: u64| values.get((k * (side + 1)).min(stored - 1)).encode(DType::C128);
            symmetry = symmetry.filter(|_| (0..side).all(|k| diagonal(k) == Some(0)));
        }
        // GraphBLAS casts the values to the type that a comment names. After a cast of ours, or a
        // sum, that would be the wrong one.
        let lines = descriptor.user_keys.get(COMMENT).and_then(Value::as_str).unwrap_or_default();
        let is_stale = match lines.lines().find_map(graphblas::named_type) {
            Some(named) if dtype == graphblas::read_as(named) && dtype != named => {
                any(&|n| match n {
                    Number::Integer(_) => n.encode_exactly(named).is_none(),
                    _ => n.encode(named).is_none(),
                })?
            }
            named => named.is_some_and(|named| named != dtype),
        };
        let comments = comments(descriptor, is_stale);
        Ok(Self { contents, coordinate, field, symmetry, whole, comments })
    }

    fn header(&self) -> String {
        let Descriptor { shape, stored_values, .. } = &self.contents.descriptor;
        let symmetry = match self.symmetry {
            None => "general",
            Some(Symmetry::Symmetric) => "symmetric",
            Some(Symmetry::Hermitian) => "hermitian",
            Some(Symmetry::Skew) => "skew-symmetric",
        };
        let (format, count) = match self.coordinate {
            true => ("coordinate", format!(" {stored_values}")),
            false => ("array", String::new()),
        };
        let Self { field, comments, .. } = self;
        let size = format!("{} {}{count}", shape[0], shape[1]);
        format!("%%MatrixMarket matrix {format} {field} {symmetry}\n{comments}{size}\n")
    }

    /// The lines of the stored positions in `range`.
    fn lines(&self, range: Range<u64>) -> Result<String> {
        let descriptor = &self.contents.descriptor;
        let indices = |name: &str| {
            let array = IndexArray::new(self.contents.arrays[name].clone(), name.into());
            array.read(range.clone()).map(|column| column.widen(0))
        };
        let indices = match self.coordinate {
            true => Some((indices("indices_0")?, indices("indices_1")?)),
            false => None,
        };
        let values = match &self.whole {
            Some(whole) => whole,
            None => &Run::read(self.contents, "values", descriptor.value_type, range.clone())?,
        };
        let value = |position| values.get(if descriptor.iso { 0 } else { position });
        let (rows, mut text) =
            (descriptor.shape[0], String::with_capacity(USUAL_LINE * range.clone().count()));
        let (mut integer, mut real) = (itoa::Buffer::new(), zmij::Buffer::new());
        for (entry, position) in range.clone().enumerate() {
            let (mut row, mut column) = match &indices {
                Some((row, column)) => (row[entry], column[entry]),
                None => (position % rows, position / rows),
            };
            let number = match descriptor.structure {
                Some(structure) if self.coordinate && row < column => {
                    (row, column) = (column, row);
                    structure.symmetry.mirror(value(position))
                }
                Some(_) if !self.coordinate && !self.lists(row, column) => continue,
                Some(structure) if row != column && structure.lower != (row > column) => {
                    structure.symmetry.mirror(value(row * rows + column))
                }
                _ => value(position),
            };
            if self.coordinate {
                for index in [row, column] {
                    text.push_str(integer.format(index + 1));
                    text.push(' ');
                }
            }
            match number {
                _ if self.field == "pattern" => drop(text.pop()),
                Number::Integer(n) => text.push_str(integer.format(n)),
                Number::Real(x) => text.push_str(real.format(x)),
                Number::Complex(x, y) => {
                    text.extend([real.format(x), " "]);
                    text.push_str(real.format(y));
                }
            }
            text.push('\n');
        }
        Ok(text)
    }

    /// Whether an array file has a line for this element.
    fn lists(&self, row: u64, column: u64) -> bool {
        self.symmetry.is_none_or(|kind| row > column || row == column && kind != Symmetry::Skew)
    }
}

fn cannot_hold(what: impl std::fmt::Display) -> Error {
    Error::request(format!("Matrix Market cannot hold {what}"))
}

fn is_coordinate(descriptor: &Descriptor) -> Result<bool> {
    let Descriptor { shape, levels, split_dims, combine_dims, slice, .. } = descriptor;
    if shape.len() != 2 {
        return Err(cannot_hold(format_args!("a tensor of rank {}, only a matrix", shape.len())));
    }
    if descriptor.quantization.is_some() {
        return Err(cannot_hold("a quantized matrix"));
    }
    let plain = split_dims.is_none() && combine_dims.is_none() && slice.is_none();
    match (&levels[..], descriptor.transpose.as_deref()) {
        ([Level::Sparse(2)], None | Some([0, 1])) if plain => Ok(true),
        ([Level::Dense(1), Level::Dense(1)] | [Level::Dense(2)], Some([1, 0])) if plain => {
            Ok(false)
        }
        _ => Err(cannot_hold("this layout, only COOR and DMATC")),
    }
}

/// The comment lines that read back as the user's keys.
fn comments(descriptor: &Descriptor, drops_type: bool) -> String {
    let mut keys = descriptor.user_keys.clone();
    let is_comment =
        |line: &str| line.starts_with('%') && !line.starts_with(USER_KEYS) && !line.ends_with('\r');
    let mut lines = String::new();
    if let Some(Value::String(text)) = keys.get(COMMENT)
        && text != "%"
        && text.split('\n').all(is_comment)
    {
        let kept =
            text.split('\n').filter(|line| !drops_type || graphblas::named_type(line).is_none());
        lines = kept.flat_map(|line| [line, "\n"]).collect();
        keys.shift_remove(COMMENT);
    }
    if keys.is_empty() {
        lines
    } else {
        format!("{lines}{USER_KEYS}{}\n", descriptor.user_keys_line(keys))
    }
}
