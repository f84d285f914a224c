//! The banner, the comments and the size line.

use std::{
    collections::BTreeMap,
    io::{BufRead, Read},
    path::Path,
};

use serde_json::{Map, Value};

use crate::{
    DType, Diagnostic, Result, Symmetry,
    format::{diagnostic::shortened, json},
    human_size,
    io::{
        fault::{broken, reading},
        mtx::{COMMENT, USER_KEYS},
    },
};

/// The most text before the first entry. Escaped as JSON, it still fits a descriptor.
const MAX_HEADER: u64 = 2 << 20;

pub(super) struct Header {
    pub coordinate: bool,
    /// `Bool` for a pattern.
    pub dtype: DType,
    pub symmetry: Option<Symmetry>,
    pub shape: [u64; 2],
    /// The lines of numbers that follow.
    pub entries: u64,
    /// The lines that the header takes.
    pub lines: u64,
    pub user_keys: Map<String, Value>,
    pub user_key_text: BTreeMap<String, String>,
}

/// A line of the file is not as expected.
pub(super) fn line_fault(number: u64, expected: &str, line: &[u8]) -> Diagnostic {
    let line = String::from_utf8_lossy(line);
    let fault =
        Diagnostic::error("import-invalid", format!("line {number} is not valid Matrix Market"))
            .expected(expected, format!("{:?}", shortened(line.trim())));
    match line.trim().contains('\r') {
        true => fault.help("a carriage return alone ends no line; save the file with LF or CRLF"),
        false => fault,
    }
}

impl Header {
    pub(super) fn read(text: &mut impl BufRead, path: &Path) -> Result<Self> {
        let (mut text, mut number) = (text.take(MAX_HEADER), 0);
        // The next line that is not blank, or an empty one at the end.
        let mut next = || loop {
            let mut bytes = Vec::new();
            text.read_until(b'\n', &mut bytes).map_err(reading(path))?;
            if text.limit() == 0 {
                let limit = human_size(MAX_HEADER.into());
                return Err(broken("limit", format!("the header takes more than {limit}")));
            }
            number += 1;
            let line = String::from_utf8_lossy(&bytes);
            let line =
                line.trim_start_matches('\u{feff}').trim_start().trim_end_matches(['\r', '\n']);
            if !line.is_empty() || bytes.is_empty() {
                return Ok((number, line.to_owned()));
            }
        };
        let (first, banner) = next()?;
        let mut header = Self::from_banner(&banner.to_ascii_lowercase()).map_err(|expected| {
            // The whole line is too long to show, and its first two words are seldom at fault.
            let rest = banner.strip_prefix("%%MatrixMarket matrix ").unwrap_or(&banner);
            line_fault(first, expected, rest.as_bytes())
        })?;
        let mut comments = Vec::new();
        let size = loop {
            let line;
            (header.lines, line) = next()?;
            match line.strip_prefix(USER_KEYS).map(json::value) {
                Some(Ok(Value::Object(keys))) => {
                    let written = json::members(&line[USER_KEYS.len()..]).unwrap_or_default();
                    header.user_key_text.extend(json::respelled(&written, &keys));
                    header.user_keys.extend(keys);
                }
                _ if line.starts_with('%') => comments.push(line),
                _ => break line,
            }
        };
        // SciPy writes a bare `%` where there is no comment.
        if !comments.is_empty() && comments != ["%"] {
            header.user_keys.entry(COMMENT).or_insert(comments.join("\n").into());
        }
        header
            .set_size(&size)
            .map_err(|expected| line_fault(header.lines, expected, size.as_bytes()))?;
        Ok(header)
    }

    /// The error says what was expected.
    fn from_banner(banner: &str) -> Result<Self, &'static str> {
        let words: Vec<_> = banner.split_ascii_whitespace().collect();
        let ["%%matrixmarket" | "%matrixmarket", "matrix", ref kind @ ..] = words[..] else {
            return Err("\"%%MatrixMarket matrix\", then a format, a field and a symmetry");
        };
        let [format, field, symmetry] = *kind else {
            return Err("three words: a format, a field and a symmetry");
        };
        let coordinate = match format {
            "coordinate" => true,
            "array" => false,
            _ => return Err("the format coordinate or array"),
        };
        let dtype = match field {
            "real" | "double" => DType::F64,
            "integer" => DType::I64,
            "unsigned-integer" => DType::U64,
            "complex" => DType::C128,
            "pattern" if coordinate => DType::Bool,
            _ => return Err("the field real, integer or complex, or pattern with coordinates"),
        };
        let symmetry = match (symmetry, dtype) {
            ("general", _) => None,
            ("hermitian", DType::C128) => Some(Symmetry::Hermitian),
            ("symmetric" | "hermitian", _) => Some(Symmetry::Symmetric),
            ("skew-symmetric", DType::Bool | DType::U64) => {
                return Err("values that can be negated");
            }
            ("skew-symmetric", _) => Some(Symmetry::Skew),
            _ => return Err("the symmetry general, symmetric, skew-symmetric or hermitian"),
        };
        let (user_keys, user_key_text) = Default::default();
        Ok(Self {
            coordinate,
            dtype,
            symmetry,
            shape: [0; 2],
            entries: 0,
            lines: 0,
            user_keys,
            user_key_text,
        })
    }

    fn set_size(&mut self, line: &str) -> Result<(), &'static str> {
        let parse = |word: &str| word.parse::<u64>().ok().filter(|&number| number < 1 << 63);
        let numbers: Option<Vec<_>> = line.split_ascii_whitespace().map(parse).collect();
        (self.shape, self.entries) = match (self.coordinate, numbers.as_deref()) {
            (true, Some(&[rows, columns, entries])) => ([rows, columns], entries),
            (true, _) => return Err("the numbers of rows, columns and entries"),
            (false, Some(&[rows, columns])) => {
                let all = rows.checked_mul(columns).ok_or("fewer than 2^64 elements")?;
                let below = all.saturating_sub(rows) / 2;
                let entries = match self.symmetry {
                    None => all,
                    Some(Symmetry::Skew) => below,
                    Some(_) => below + rows,
                };
                ([rows, columns], entries)
            }
            (false, _) => return Err("the numbers of rows and columns"),
        };
        match self.symmetry {
            Some(_) if self.shape[0] != self.shape[1] => Err("a square matrix for this symmetry"),
            _ => Ok(()),
        }
    }

    pub(super) fn is_pattern(&self) -> bool {
        self.dtype == DType::Bool
    }

    pub(super) fn index_type(&self) -> DType {
        if self.shape.iter().all(|&extent| extent <= 1 << 31) { DType::I32 } else { DType::I64 }
    }
}
