//! FROSTT's `.tns`: a line for each entry, with its coordinates from 1 and then its value.
//!
//! The shape is that of the greatest coordinates, unless the file starts with two lines of its own,
//! as MLIR writes them: the rank and the number of entries, and then the extents.

use super::{
    Packing,
    text::{Cursor, Lines, PIECE, too_long},
};
use crate::{
    Descriptor, Diagnostic, Error, Part, Result,
    format::diagnostic::shortened,
    io::{fault::broken, source::Source},
    storage::{
        Contents,
        import::{invalid, parts},
    },
    system::{memory, parallel},
};

pub(in crate::io) fn open(source: &Source) -> Result<Contents> {
    let packing = Packing::of(source)?;
    let mut lines = Lines::new(packing.text(source)?, &source.path);
    let mut round = vec![Vec::new(); 4 * rayon::current_num_threads()];
    lines.fill(&mut round)?;
    if round[0].starts_with("\u{feff}".as_bytes()) {
        round[0].drain(.."\u{feff}".len());
    }
    let (rank, stated) = take_head(&mut round[0])?;
    let (mut all, mut line) = (Entries::new(rank), 0);
    while !round[0].is_empty() {
        let parsed = parallel::map(&round, |text| Entries::parse(text, rank));
        for (text, piece) in round.iter().zip(parsed) {
            let piece = piece.map_err(|number| line_fault(text, number, line, rank))?;
            if piece.values.is_empty() && text.len() > PIECE / 2 {
                return Err(too_long());
            }
            line += text.iter().filter(|&&byte| byte == b'\n').count();
            all.append(piece)?;
        }
        if all.values.len() as u64 > Packing::most_coordinates(source.len) {
            let why = format!("its entries are too many for {} compressed bytes", source.len);
            return Err(broken("limit", why));
        }
        lines.fill(&mut round)?;
    }
    let count = all.values.len() as u64;
    let shape = match stated {
        Some((entries, _)) if entries != count => {
            return Err(invalid(format!("the file states {entries} entries, and has {count}")));
        }
        Some((_, shape)) => shape,
        None => {
            all.axes.iter().map(|axis| axis.iter().max().map_or(0, |&k| k as u64 + 1)).collect()
        }
    };
    let narrowed = |(axis, &extent): (Vec<i64>, &u64)| match extent <= 1 << 31
        && axis.iter().all(|&k| k < 1 << 31)
    {
        true => Part::from(Vec::from_iter(axis.into_iter().map(|k| k as i32))),
        false => Part::from(axis),
    };
    let axes = all.axes.into_iter().zip(&shape).map(narrowed).collect();
    parts::coo(&shape, axes, all.values.into(), None)
}

/// The number of entries, and the shape.
type Stated = (u64, Vec<u64>);

/// The rank, and what the first lines of `text` state. Such lines become comments.
fn take_head(text: &mut [u8]) -> Result<(usize, Option<Stated>)> {
    let lines = text.split_inclusive_mut(|&byte| byte == b'\n');
    let is_numbers = |line: &&mut [u8]| !matches!(line.trim_ascii_start(), [] | [b'#', ..]);
    let mut head = Vec::from_iter(lines.filter(is_numbers).take(3));
    if head.iter().any(|line| line.trim_ascii().contains(&b'\r')) {
        return Err(invalid("a carriage return alone ends no line; save the file with LF or CRLF"));
    }
    let words = |line: &&mut [u8]| {
        let words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
        let words = words.take_while(|word| !word.starts_with(b"#"));
        Vec::from_iter(words.map(|word| str::from_utf8(word).ok()?.parse::<u64>().ok()))
    };
    let words = Vec::from_iter(head.iter().map(words));
    // In a vector's file, every line has two words.
    if let [first, extents, ..] = &words[..]
        && let [Some(rank), Some(entries)] = first[..]
        && rank == extents.len() as u64
        && words.get(2).map_or(entries == 0, |entry| entry.len() == extents.len() + 1)
        && let Some(shape) = extents.iter().copied().collect()
    {
        head[..2].iter_mut().for_each(|line| line[0] = b'#');
        return Ok((checked(extents.len())?, Some((entries, shape))));
    }
    let first = words.first().ok_or_else(|| invalid("the file has no entry to tell its rank"))?;
    Ok((checked(first.len().saturating_sub(1))?, None))
}

fn checked(rank: usize) -> Result<usize> {
    let most = Descriptor::MAX_RANK;
    let wrong = || invalid(format!("an entry has {rank} coordinates, and needs 1 to {most}"));
    (1..=most).contains(&rank).then_some(rank).ok_or_else(wrong)
}

/// The fault is in the line of `text` with this `number`, and so many lines came `before` the text.
fn line_fault(text: &[u8], number: usize, before: usize, rank: usize) -> Error {
    let line =
        String::from_utf8_lossy(text.split(|&byte| byte == b'\n').nth(number).unwrap_or_default());
    let message = format!("line {} is no entry of a .tns file", before + number + 1);
    let expected = format!("{rank} coordinates that count from 1, and a value");
    let found = format!("{:?}", shortened(line.trim()));
    Diagnostic::error("import-invalid", message).expected(expected, found).into()
}

/// Coordinates from 0, and values.
struct Entries {
    axes: Vec<Vec<i64>>,
    values: Vec<f64>,
}

impl Entries {
    fn new(rank: usize) -> Self {
        Self { axes: vec![Vec::new(); rank], values: Vec::new() }
    }

    /// Fails with the number of the line that is no entry.
    fn parse(text: &[u8], rank: usize) -> Result<Self, usize> {
        let (mut cursor, mut entries) = (Cursor(text), Self::new(rank));
        for line in 0.. {
            cursor.skip_blanks();
            match cursor.0 {
                [] => break,
                [b'\n' | b'#', ..] => cursor.skip_line(),
                _ => entries.push(&mut cursor).ok_or(line as usize)?,
            }
        }
        Ok(entries)
    }

    fn push(&mut self, cursor: &mut Cursor) -> Option<()> {
        for axis in &mut self.axes {
            axis.push(i64::try_from(cursor.integer()?).ok().filter(|&index| index > 0)? - 1);
        }
        self.values.push(cursor.real()?);
        cursor.0 = cursor.0.strip_prefix(b"\n")?;
        Some(())
    }

    fn append(&mut self, more: Self) -> Result<()> {
        let words = (self.values.len() + more.values.len()) * (self.axes.len() + 1);
        // A list that grows may have room for twice its elements.
        memory::reserve(2 * 8 * words as u128, "the tensor's entries")?;
        self.axes.iter_mut().zip(more.axes).for_each(|(axis, more)| axis.extend(more));
        self.values.extend(more.values);
        Ok(())
    }
}
