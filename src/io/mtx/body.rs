//! The lines of numbers: all cores parse one round of text while the next is read.

use std::{io::Read, path::Path};

use super::{
    header::{Header, line_fault},
    text::{Cursor, Lines, PIECE, too_long},
};
use crate::{
    Buffer, DType, Number, Result,
    storage::import::invalid,
    system::{memory, parallel},
};

/// The entries in the file's order, in the lower triangle if there is a symmetry.
pub(super) struct Body {
    pub indices: [Buffer; 2],
    pub values: Buffer,
    /// In order, the entries that the file lists above the diagonal of such a matrix.
    pub mirrored: Vec<u64>,
}

impl Body {
    /// The text has `room` for no more entries than that.
    pub(super) fn read(
        text: impl Read + Send,
        header: &Header,
        room: u64,
        path: &Path,
    ) -> Result<Self> {
        let index = if header.coordinate { header.index_type().bytes(1) } else { 0 };
        let sizes = [index, index, if header.is_pattern() { 0 } else { header.dtype.bytes(1) }];
        let what = "the matrix's entries";
        memory::reserve(u128::from(room) * sizes.iter().sum::<usize>() as u128, what)?;
        let column =
            |size| memory::zeroed::<u64>(room.saturating_mul(size as u64).div_ceil(8), what);
        let mut columns = [column(sizes[0])?, column(sizes[1])?, column(sizes[2])?];
        let mut free = columns.each_mut().map(|words| bytemuck::cast_slice_mut::<_, u8>(words));

        let round = || (0..4 * rayon::current_num_threads()).map(|_| Piece::default()).collect();
        let (mut current, mut next): (Vec<_>, Vec<_>) = (round(), round());
        let mut lines = Lines::new(text, path);
        let (mut count, mut line, mut mirrored) = (0, header.lines, Vec::new());
        lines.fill(current.iter_mut().map(Piece::text))?;
        while !current[0].text.is_empty() {
            let parse = || parallel::for_each(&mut current, |piece| piece.parse(header));
            let (filled, ()) =
                parallel::join(|| lines.fill(next.iter_mut().map(Piece::text)), parse);
            let mut copies = Vec::new();
            for piece in &current {
                mirrored.extend(piece.mirrored.iter().map(|entry| count + entry));
                (count, line) = (count + piece.count, line + piece.lines);
                piece.check(line, count > room, header)?;
                for (free, bytes) in free.iter_mut().zip(&piece.columns) {
                    copies.push((free.split_off_mut(..bytes.len()).expect("counted"), bytes));
                }
            }
            parallel::for_each(copies, |(place, bytes)| place.copy_from_slice(bytes));
            filled?;
            std::mem::swap(&mut current, &mut next);
        }
        if count < header.entries {
            return Err(invalid(format!(
                "the file ends after {count} of {} entries",
                header.entries
            )));
        }
        let mut lengths = sizes.into_iter().map(|size| size * count as usize);
        let [rows, columns, values] =
            columns.map(|words| Buffer::from(words).slice(0..lengths.next().unwrap_or(0)));
        Ok(Self { indices: [rows, columns], values, mirrored })
    }
}

#[derive(Default)]
struct Piece {
    text: Vec<u8>,
    /// The bytes of the rows, the columns and the values.
    columns: [Vec<u8>; 3],
    mirrored: Vec<u64>,
    count: u64,
    lines: u64,
    /// Where the line starts at which parsing stopped, and what was expected there.
    fault: Option<(usize, Expected)>,
}

#[derive(Clone, Copy)]
enum Expected {
    Index(usize),
    IndexFromOne(usize),
    Value,
    Negatable,
    End,
}

impl Piece {
    fn text(&mut self) -> &mut Vec<u8> {
        &mut self.text
    }

    fn parse(&mut self, header: &Header) {
        self.columns.iter_mut().for_each(Vec::clear);
        self.mirrored.clear();
        let (mut cursor, mut count, mut lines) = (Cursor(&self.text), 0, 0);
        let wide = header.index_type() == DType::I64;
        while !cursor.0.is_empty() {
            let start = self.text.len() - cursor.0.len();
            lines += 1;
            cursor.skip_blanks();
            if let [b'\n' | b'%', ..] = cursor.0 {
                cursor.skip_line();
                continue;
            }
            match cursor.entry(header, wide, &mut self.columns) {
                Ok(false) => {}
                Ok(true) => self.mirrored.push(count),
                Err(expected) => {
                    self.fault = Some((start, expected));
                    break;
                }
            }
            count += 1;
        }
        (self.count, self.lines) = (count, lines);
    }

    /// `line` is the number of the last line that was parsed.
    fn check(&self, line: u64, too_many: bool, header: &Header) -> Result<()> {
        if too_many {
            return Err(invalid(format!("the file has more than its {} entries", header.entries)));
        }
        let Some((start, expected)) = self.fault else {
            let idle = self.count == 0 && self.text.len() > PIECE / 2;
            return if idle { Err(too_long()) } else { Ok(()) };
        };
        let wanted = match (expected, header.dtype) {
            (Expected::Index(axis) | Expected::IndexFromOne(axis), _) => {
                format!("a {} from 1 to {}", ["row", "column"][axis], header.shape[axis])
            }
            (Expected::Value, DType::C128) => "a real and an imaginary part".into(),
            (Expected::Value, dtype) => format!("a value that fits {dtype}"),
            (Expected::Negatable, _) => "a value that can be negated".into(),
            (Expected::End, _) => "fewer numbers on the line".into(),
        };
        let text = self.text[start..].split(|&byte| byte == b'\n').next().unwrap_or_default();
        let fault = line_fault(line, &wanted, text);
        Err(match expected {
            Expected::IndexFromOne(_) => fault.help("Matrix Market counts from 1; if these rows and columns count from 0, add 1 to each"),
            _ => fault,
        }.into())
    }
}

impl Cursor<'_> {
    #[inline(always)]
    fn index(&mut self, header: &Header, axis: usize) -> Result<u64, Expected> {
        match self.integer() {
            Some(index) if index > 0 && index <= header.shape[axis].into() => Ok(index as u64 - 1),
            Some(0) => Err(Expected::IndexFromOne(axis)),
            _ => Err(Expected::Index(axis)),
        }
    }

    /// Parses one line, and adds it to `columns`. Returns whether the entry was mirrored.
    #[inline(always)]
    fn entry(
        &mut self,
        header: &Header,
        wide: bool,
        columns: &mut [Vec<u8>; 3],
    ) -> Result<bool, Expected> {
        let mut mirrored = None;
        if header.coordinate {
            let mut place = [self.index(header, 0)?, self.index(header, 1)?];
            if header.symmetry.is_some() && place[0] < place[1] {
                (place, mirrored) = ([place[1], place[0]], header.symmetry);
            }
            for (column, index) in columns.iter_mut().zip(place) {
                match wide {
                    true => column.extend_from_slice(&index.to_le_bytes()),
                    false => column.extend_from_slice(&(index as u32).to_le_bytes()),
                }
            }
        }
        if !header.is_pattern() {
            let number = match header.dtype {
                DType::F64 => self.real().map(Number::Real),
                DType::C128 => self.real().zip(self.real()).map(|(x, y)| Number::Complex(x, y)),
                _ => self.integer().filter(|&n| fits(n, header.dtype)).map(Number::Integer),
            };
            let number = number.ok_or(Expected::Value)?;
            match mirrored.map_or(number, |symmetry| symmetry.mirror(number)) {
                Number::Real(x) => columns[2].extend_from_slice(&x.to_le_bytes()),
                Number::Complex(x, y) => columns[2].extend_from_slice(bytemuck::bytes_of(&[x, y])),
                Number::Integer(n) if !fits(n, header.dtype) => return Err(Expected::Negatable),
                Number::Integer(n) => columns[2].extend_from_slice(&(n as u64).to_le_bytes()),
            }
        } else if !self.0.starts_with(b"\n") {
            // Some collections give a pattern a column of weights, which other readers skip too.
            self.real().ok_or(Expected::End)?;
        }
        self.0 = self.0.strip_prefix(b"\n").ok_or(Expected::End)?;
        Ok(mirrored.is_some())
    }
}

#[inline(always)]
fn fits(n: i128, dtype: DType) -> bool {
    if dtype == DType::U64 { u64::try_from(n).is_ok() } else { i64::try_from(n).is_ok() }
}
