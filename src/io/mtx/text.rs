//! Text in pieces of whole lines, and the numbers in it.

use std::{io::Read, path::Path};

use crate::{
    Result,
    format::decimal::whole_number,
    io::fault::{broken, reading},
    system::watch::checkpoint,
};

/// The text that one task parses. It is also the limit on a line, and on text without entries.
pub(super) const PIECE: usize = 256 << 10;

/// Cuts text into pieces of whole lines.
pub(super) struct Lines<'a, R> {
    text: R,
    /// The start of a line that the last piece did not take.
    rest: Vec<u8>,
    path: &'a Path,
}

impl<'a, R: Read> Lines<'a, R> {
    pub fn new(text: R, path: &'a Path) -> Self {
        Self { text, rest: Vec::new(), path }
    }

    /// Past the end of the text, pieces are empty. Any other ends in a line feed.
    pub fn fill<'b>(&mut self, pieces: impl IntoIterator<Item = &'b mut Vec<u8>>) -> Result<()> {
        for text in pieces {
            checkpoint()?;
            text.truncate(PIECE);
            let mut end = self.rest.len();
            text.resize(text.len().max(end), 0);
            text[..end].copy_from_slice(&self.rest);
            self.rest.clear();
            while end < PIECE {
                // A small file does not pay for whole pieces.
                text.resize(text.len().max(4 * end + 256).min(PIECE), 0);
                match self.text.read(&mut text[end..]) {
                    Ok(0) => break,
                    Ok(count) => end += count,
                    Err(error) if error.kind() == std::io::ErrorKind::Interrupted => {}
                    Err(error) => return Err(reading(self.path)(error)),
                }
            }
            text.truncate(end);
            if end == PIECE {
                let last = text.iter().rposition(|&byte| byte == b'\n').ok_or_else(too_long)?;
                self.rest.extend(text.drain(last + 1..));
            } else if text.last().is_some_and(|&byte| byte != b'\n') {
                text.push(b'\n');
            }
        }
        Ok(())
    }
}

pub(super) fn too_long() -> crate::Error {
    broken("limit", format!("{} KiB of the file go by without an entry", PIECE >> 10))
}

/// What is left of a piece. Until it is empty it ends in a line feed.
pub(super) struct Cursor<'a>(pub &'a [u8]);

impl Cursor<'_> {
    #[inline(always)]
    pub fn skip_blanks(&mut self) {
        while let [b' ' | b'\t' | b'\r', rest @ ..] = self.0 {
            self.0 = rest;
        }
    }

    pub fn skip_line(&mut self) {
        self.0 = self.0.splitn(2, |&byte| byte == b'\n').nth(1).unwrap_or_default();
    }

    /// Moves past a word of `length` bytes and the blanks after it, if the word ends there.
    #[inline(always)]
    fn finish_word(&mut self, length: usize) -> bool {
        let ends = length > 0 && self.0.get(length).is_some_and(u8::is_ascii_whitespace);
        if ends {
            self.0 = &self.0[length..];
            self.skip_blanks();
        }
        ends
    }

    /// The next word, for the spellings that the fast paths leave.
    #[cold]
    fn word(&mut self) -> Option<&str> {
        let word = self.0.split(u8::is_ascii_whitespace).next()?;
        self.finish_word(word.len());
        str::from_utf8(word).ok()
    }

    #[inline(always)]
    pub fn integer(&mut self) -> Option<i128> {
        let short = self.0.first_chunk().and_then(short_integer);
        if let Some((number, _)) = short.filter(|&(_, length)| self.finish_word(length)) {
            return Some(number.into());
        }
        let negative = self.0.first() == Some(&b'-');
        let (mut length, mut number) = (usize::from(negative), 0u64);
        while let Some(digit @ 0..=9) = self.0.get(length).map(|byte| byte.wrapping_sub(b'0')) {
            number = number.wrapping_mul(10).wrapping_add(digit.into());
            length += 1;
        }
        // Up to 19 digits cannot have wrapped.
        if length < 20 && length > usize::from(negative) && self.finish_word(length) {
            return Some(if negative { -i128::from(number) } else { number.into() });
        }
        whole_number(self.word()?)
    }

    #[inline(always)]
    pub fn real(&mut self) -> Option<f64> {
        match fast_float2::parse_partial(self.0) {
            Ok((number, length)) if self.finish_word(length) => Some(number),
            // Fortran writes its exponents with a `D`.
            _ => self.word()?.replace(['D', 'd'], "e").parse().ok(),
        }
    }
}

/// The number of one to seven digits that `text` starts with, and its length. A loop over the digits
/// would guess wrongly where each number ends, which costs more than all of this.
///
/// For `"123 4567"`, the digits are shifted to the end, as `00000123`. Neighbours then join three
/// times: `00 00 01 23`, `0000 0123` and `123`.
#[inline(always)]
fn short_integer(text: &[u8; 8]) -> Option<(u64, usize)> {
    const EACH_BYTE: u64 = u64::MAX / 0xff;
    let digits = u64::from_le_bytes(*text) ^ (u64::from(b'0') * EACH_BYTE);
    // Adding 118 sets the top bit of a byte that is over 9.
    let others = (digits | digits.wrapping_add(118 * EACH_BYTE)) & (0x80 * EACH_BYTE);
    let length = Some(others.trailing_zeros() / 8).filter(|length| (1..8).contains(length))?;
    let join = |parts: u64, bits: u32, base: u64| parts.wrapping_mul(base << bits | 1) >> bits;
    let pairs = join(digits << (64 - 8 * length), 8, 10) & 0x00ff_00ff_00ff_00ff;
    let fours = join(pairs, 16, 100) & 0x0000_ffff_0000_ffff;
    Some((join(fours, 32, 10_000), length as usize))
}

#[cfg(test)]
mod tests {
    use super::short_integer;

    #[test]
    fn a_short_integer_ends_at_the_first_byte_that_is_no_digit() {
        assert_eq!(short_integer(b"123 4567"), Some((123, 3)));
        assert_eq!(short_integer(b"12345678"), None);
        for length in 0..8 {
            for other in (0..=255_u8).filter(|byte| !byte.is_ascii_digit()) {
                let mut text = *b"90817269";
                text[length] = other;
                let expected = "90817269"[..length].parse().ok();
                assert_eq!(short_integer(&text), expected.map(|number| (number, length)));
            }
        }
    }
}
