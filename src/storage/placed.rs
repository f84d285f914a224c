//! One field of many records at once, in vector instructions wherever its elements lie evenly.
//!
//! GGUF keeps the first 16 codes of a block in the low halves of 16 bytes. Those are one *run*: a
//! vector of bytes, one shift and one mask give them all. The high halves are a second run.

use super::fields::Field;

/// Where the elements of one field lie in a record.
pub(crate) struct Placed {
    pub bits: u32,
    /// The first bit of each element.
    pub starts: Vec<u64>,
    /// The loops that give those, as in a [`Field`].
    #[cfg_attr(not(feature = "cubecl"), expect(dead_code))]
    pub steps: Vec<(u64, i64)>,
    runs: Runs,
}

/// How all the runs of a field lie.
#[derive(Clone, Copy)]
enum Runs {
    /// So many elements, each at the same place in the next byte.
    Bytes(usize),
    /// 16 elements, each at the same place in the next word of 4 bytes.
    Words,
    /// The 16 bits of two bytes.
    Bits,
    /// Each element is by itself.
    None,
}

impl Placed {
    pub fn new(field: &Field) -> Self {
        let (bits, starts) = (field.bits, field.starts());
        let all_runs = |len: usize, step: u64, spare: u64| {
            let is_run =
                |run: &[u64]| run[0] % 8 <= spare && run.is_sorted_by(|a, b| *b == a + step);
            starts.len().is_multiple_of(len) && starts.chunks(len).all(is_run)
        };
        let runs = match 8_u64.checked_sub(bits.into()) {
            Some(spare) => match [16, 8, 4].into_iter().find(|&len| all_runs(len, 8, spare)) {
                Some(len) => Runs::Bytes(len),
                None if all_runs(16, 32, spare) => Runs::Words,
                None if bits == 1 && all_runs(16, 1, 0) => Runs::Bits,
                None => Runs::None,
            },
            None => Runs::None,
        };
        Self { bits, starts, steps: field.steps.into(), runs }
    }

    /// Puts the field of `records`, each of this `size`, into their `elements` from bit `lowest` on.
    /// An element is a byte.
    #[inline(always)]
    pub fn add(&self, records: &[u8], size: usize, lowest: u32, elements: &mut [u8]) {
        let (work, bits) = ((records, size, lowest), self.bits as usize);
        match self.runs {
            Runs::Bytes(16) => self.add_runs(work, elements, spaced::<16, 1>),
            Runs::Bytes(8) => self.add_runs(work, elements, spaced::<8, 1>),
            Runs::Bytes(_) => self.add_runs(work, elements, spaced::<4, 1>),
            Runs::Words => self.add_runs(work, elements, spaced::<16, 4>),
            Runs::Bits => self.add_runs::<16>(work, elements, |bytes, _| {
                let both = u16::from_le_bytes([bytes[0], bytes[1]]);
                std::array::from_fn(|k| u8::from(both & 1 << k != 0))
            }),
            Runs::None => self.add_runs(work, elements, |bytes, shift| {
                [(u16::from_le_bytes([bytes[0], bytes[(shift + bits - 1) / 8]]) >> shift) as u8]
            }),
        }
    }

    /// The first byte of the elements, if they are whole bytes that follow each other.
    pub fn whole_bytes(&self) -> Option<usize> {
        let (first, follow) = (self.starts[0], self.starts.is_sorted_by(|a, b| *b == a + 8));
        (self.bits == 8 && first.is_multiple_of(8) && follow).then_some(first as usize / 8)
    }

    /// Whether [`put`](Self::put) can write the field.
    pub fn has_long_runs(&self) -> bool {
        matches!(self.runs, Runs::Bytes(16))
    }

    /// The way back: adds the field to `records`, from bit `lowest` of their `elements`.
    #[inline(always)]
    pub fn put(&self, records: &mut [u8], size: usize, lowest: u32, elements: &[u8]) {
        let (mask, each) = (u8::MAX >> (8 - self.bits), self.starts.len());
        for (run, &start) in self.starts.iter().step_by(16).enumerate() {
            let (byte, shift) = (start as usize / 8, start % 8);
            for (record, own) in records.chunks_exact_mut(size).zip(elements.chunks_exact(each)) {
                let own: &[u8; 16] = own[run * 16..].first_chunk().expect("a whole run");
                let bytes: &mut [u8; 16] = record[byte..].first_chunk_mut().expect("a whole run");
                *bytes = std::array::from_fn(|k| bytes[k] | (own[k] >> lowest & mask) << shift);
            }
        }
    }

    /// `read` gives a run of elements, with any bits above them, from a byte and a bit in it.
    #[inline(always)]
    fn add_runs<const LEN: usize>(
        &self,
        (records, size, lowest): (&[u8], usize, u32),
        elements: &mut [u8],
        read: impl Fn(&[u8], usize) -> [u8; LEN],
    ) {
        let (mask, each) = (u8::MAX >> (8 - self.bits), self.starts.len());
        // The loop over records is the inner one, so that a run's place and shift stay in registers.
        for (run, &start) in self.starts.iter().step_by(LEN).enumerate() {
            let (byte, shift) = (start as usize / 8, start as usize % 8);
            let (mut from, mut to) = (byte, run * LEN);
            while from < records.len() {
                let field = read(&records[from..], shift);
                let own: &mut [u8; LEN] = elements[to..].first_chunk_mut().expect("a whole record");
                *own = std::array::from_fn(|k| own[k] | (field[k] & mask) << lowest);
                (from, to) = (from + size, to + each);
            }
        }
    }
}

/// Every `STEP`th of the `bytes`, shifted down.
#[inline(always)]
fn spaced<const LEN: usize, const STEP: usize>(bytes: &[u8], shift: usize) -> [u8; LEN] {
    let bytes = &bytes[..(LEN - 1) * STEP + 1];
    std::array::from_fn(|k| bytes[k * STEP] >> shift)
}
