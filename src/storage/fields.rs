//! Elements that lie in bit fields of a buffer, seen as a plain array.
//!
//! The buffer is a list of equal *records*. A [`Field`] says at which bit of a record each element
//! starts. Here, a record of 3 bytes has a scale and then four codes, of which the first two are
//! the low halves of their bytes:
//!
//! ```text
//! byte     0        1            2
//!          scale    code0 code2  code1 code3
//! codes:   Field::new(4, 8, &[(2, 4), (2, 8)])    start at the bits 8, 16, 12 and 20
//! ```

use std::{
    cell::RefCell,
    ops::Range,
    sync::{Arc, Weak},
};

use super::placed::Placed;
use crate::{
    Buffer, DType, Result,
    format::{array::Array, bits},
    layout::{Layout, count},
    system::simd::vectorized,
};

/// The same run of bits in each element of a record, counted from the lowest bit of its first byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field<'a> {
    /// The width, from 1 to 32.
    pub bits: u32,
    /// The bit at which the first element's field starts.
    pub start: u64,
    /// Nested loops over the elements, outermost first: how many steps, and the bits of each step.
    pub steps: &'a [(u64, i64)],
}

impl<'a> Field<'a> {
    /// A field of this width, first bit and steps.
    pub const fn new(bits: u32, start: u64, steps: &'a [(u64, i64)]) -> Self {
        Self { bits, start, steps }
    }

    /// The elements in a record.
    pub(crate) fn len(&self) -> u128 {
        count(self.steps.iter().map(|&(extent, _)| extent))
    }

    /// The first bit of each element's field. This is a layout whose unit is the bit.
    pub(crate) fn starts(&self) -> Vec<u64> {
        let (shape, strides): (Vec<u64>, Vec<i64>) = self.steps.iter().copied().unzip();
        let layout = Layout::strided(&shape, &strides, self.start as i64).flattened(1);
        let len = self.len() as usize;
        layout.to_stored(vec![vec![0; len], (0..len as u64).collect()], len).remove(0)
    }
}

/// The elements that get all their fields before the next ones are begun, within the nearest cache.
const STRIP: usize = 8 << 10;

/// An array whose elements are put together from the fields of another's bytes, as it is read.
#[derive(Clone)]
pub(crate) struct FieldArray {
    pub records: Arc<dyn Array>,
    pub record_bytes: u64,
    /// A later field gives higher bits.
    pub fields: Arc<[Placed]>,
    /// The type that the fields make.
    pub declared: DType,
    /// What is added to an element's bits. The sum wraps around.
    pub bias: i32,
    /// The type that is read: the declared one, as a file has it, or its lane.
    pub dtype: DType,
    pub len: u64,
}

impl FieldArray {
    /// `len` elements of `dtype`. The fields lie inside a record, have one length, and together are
    /// no wider than the type. The last record may be cut short after the last element.
    pub fn new(
        records: Arc<dyn Array>,
        record_bytes: u64,
        fields: &[Field],
        (dtype, bias): (DType, i32),
        len: u64,
    ) -> Self {
        let fields = fields.iter().map(Placed::new).collect();
        Self { records, record_bytes, fields, declared: dtype, bias, dtype, len }
    }

    pub fn per_record(&self) -> u64 {
        self.fields[0].starts.len() as u64
    }

    /// The bytes of the records that hold these elements.
    pub fn bytes_of(&self, elements: Range<u64>) -> Range<u64> {
        let end = elements.end.div_ceil(self.per_record()) * self.record_bytes;
        elements.start / self.per_record() * self.record_bytes..end.min(self.records.len())
    }

    /// Those records, whole. A batch's codes and operands ask for the same ones in turn, so each
    /// thread keeps what it last read from a file.
    fn read_records(&self, elements: Range<u64>) -> Result<Buffer> {
        const MOST_KEPT: usize = 2 << 20;
        type Kept = (Weak<dyn Array>, Range<u64>, Buffer);
        thread_local!(static KEPT: RefCell<Option<Kept>> = const { RefCell::new(None) });
        let (range, array) = (self.bytes_of(elements), Arc::downgrade(&self.records));
        let records = match KEPT.take() {
            Some((kept, bytes, records)) if kept.ptr_eq(&array) && bytes == range => records,
            _ => self.records.read(range.clone())?,
        };
        if self.records.in_memory().is_none() && records.len() <= MOST_KEPT {
            KEPT.set(Some((array, range, records.clone())));
        }
        let missing = records.len().next_multiple_of(self.record_bytes as usize) - records.len();
        Ok(if missing == 0 { records } else { [&records[..], &vec![0; missing]].concat().into() })
    }

    /// Fills `out` with the `wanted` elements of `records`, in a `lane` of at most 8 bits.
    #[inline(always)]
    fn narrow_elements(&self, records: &[u8], wanted: Range<usize>, lane: usize, out: &mut [u8]) {
        let (size, each) = (self.record_bytes as usize, self.per_record() as usize);
        // The codes of `Q8_0` and its like need only be copied.
        if let [field] = &self.fields[..]
            && let Some(first) = field.whole_bytes()
            && (each, self.bias, wanted.start, wanted.len() % each) == (32, 0, 0, 0)
        {
            for (own, record) in out.as_chunks_mut::<32>().0.iter_mut().zip(records.chunks(size)) {
                own.copy_from_slice(&record[first..][..32]);
            }
            return;
        }
        // A strip must end where a byte of the output does.
        let all = records.len() / size;
        let together = if (each * lane).is_multiple_of(8) { STRIP.div_ceil(each) } else { all };
        let (mut strip, unused) = (vec![0; together.min(all) * each], 8 - self.declared.bits());
        for (number, records) in records.chunks(together * size).enumerate() {
            let (elements, mut lowest) = (&mut strip[..records.len() / size * each], 0);
            elements.fill(0);
            for field in self.fields.iter() {
                field.add(records, size, lowest, elements);
                lowest += field.bits;
            }
            let bias = self.bias as u8;
            match self.declared.is_signed_integer() && lane + unused > 8 {
                // The sign fills the rest of the lane.
                true => elements.iter_mut().for_each(|element| {
                    *element = ((element.wrapping_add(bias) << unused) as i8 >> unused) as u8;
                }),
                false if bias == 0 => {}
                false => elements.iter_mut().for_each(|element| {
                    *element = element.wrapping_add(bias) & u8::MAX >> unused;
                }),
            }
            let first = number * together * each;
            let (start, end) = (wanted.start.max(first), wanted.end.min(first + elements.len()));
            let bytes =
                (start - wanted.start) * lane / 8..((end - wanted.start) * lane).div_ceil(8);
            bits::pack(&elements[start - first..end - first], lane, &mut out[bytes]);
        }
    }

    /// Fills `out` with elements of `N` bytes, after the first `skipped` of `records`.
    fn wide_elements<const N: usize>(&self, records: &[u8], skipped: usize, out: &mut [u8]) {
        let mut records = records.chunks_exact(self.record_bytes as usize);
        // Most often, a record has one such element, and it is whole bytes.
        if let [Placed { starts, .. }] = &self.fields[..]
            && let [start] = starts[..]
            && start % 8 == 0
        {
            for (element, record) in out.as_chunks_mut::<N>().0.iter_mut().zip(records) {
                let bits = bits::get(&record[start as usize / 8..], 8 * N, 0) as u64;
                element.copy_from_slice(&bits.wrapping_add(self.bias as u64).to_le_bytes()[..N]);
            }
            return;
        }
        let (mut record, mut place) = (records.next().unwrap_or_default(), skipped);
        for element in out.as_chunks_mut::<N>().0 {
            let bits = self.fields.iter().rfold(0, |higher, field| {
                higher << field.bits | bits_at(record, field.starts[place], field.bits)
            });
            element.copy_from_slice(&bits.wrapping_add(self.bias as u64).to_le_bytes()[..N]);
            place += 1;
            if place == self.per_record() as usize {
                (record, place) = (records.next().unwrap_or_default(), 0);
            }
        }
    }
}

/// The `bits` from bit `start` of a record on.
#[inline(always)]
fn bits_at(record: &[u8], start: u64, bits: u32) -> u64 {
    let (first, shift) = (start as usize / 8, start as u32 % 8);
    let word = match record[first..].first_chunk() {
        Some(&word) => u64::from_le_bytes(word),
        None => record[first..].iter().rfold(0, |higher, &byte| higher << 8 | u64::from(byte)),
    };
    word >> shift & ((1 << bits) - 1)
}

impl Array for FieldArray {
    fn dtype(&self) -> DType {
        self.dtype.carrier()
    }

    fn len(&self) -> u64 {
        (self.len * self.dtype.bits() as u64).div_ceil(self.dtype().bits() as u64)
    }

    fn read_into(&self, start: u64, out: &mut [u8]) -> Result<()> {
        let width = self.dtype.bits() as u64;
        let first_bit = start * self.dtype().bits() as u64;
        let end = (first_bit + 8 * out.len() as u64).div_ceil(width).min(self.len);
        let is_lane = self.dtype == self.dtype.lane();
        // Of any width, every eighth element starts a byte.
        let first = if is_lane { first_bit / width } else { first_bit / width / 8 * 8 };
        if out.is_empty() {
            return Ok(());
        }
        let records = self.read_records(first..end)?;
        let (skipped, len) = ((first % self.per_record()) as usize, (end - first) as usize);
        match width {
            16 => self.wide_elements::<2>(&records, skipped, out),
            32 => self.wide_elements::<4>(&records, skipped, out),
            _ if is_lane => vectorized(
                #[inline(always)]
                || self.narrow_elements(&records, skipped..skipped + len, width as usize, out),
            ),
            _ => {
                let mut elements = vec![0; len];
                self.narrow_elements(&records, skipped..skipped + len, 8, &mut elements);
                let flat = flattened(&elements, 8, self.dtype, len)?;
                out.copy_from_slice(&flat[(start - first * width / 8) as usize..][..out.len()]);
            }
        }
        Ok(())
    }

    fn fields(&self) -> Option<&FieldArray> {
        Some(self)
    }
}

/// A file's flat array of `dtype` as an array of its [lane](DType::lane).
pub(super) fn in_lanes(array: Arc<dyn Array>, dtype: DType) -> Arc<dyn Array> {
    if dtype.lane() == dtype {
        return array;
    }
    // Eight elements of 3 bits fill 3 bytes, and so for every width.
    let (width, len) = (dtype.bits() as u64, array.len() * 8 / dtype.bits() as u64);
    let fields = array.fields().cloned().unwrap_or_else(|| {
        let steps = [(8, width as i64)];
        FieldArray::new(
            array.clone(),
            width,
            &[Field::new(width as u32, 0, &steps)],
            (dtype, 0),
            len,
        )
    });
    Arc::new(FieldArray { dtype: dtype.lane(), ..fields })
}

/// The way back: `len` elements in the lane of `dtype`, as a flat array of `dtype`.
pub(crate) fn from_lanes(lanes: &[u8], dtype: DType, len: usize) -> Result<Buffer> {
    flattened(lanes, dtype.lane().bits(), dtype, len)
}

fn flattened(lanes: &[u8], lane: usize, dtype: DType, len: usize) -> Result<Buffer> {
    let width = dtype.bits();
    Buffer::build(dtype.bytes(len) as u64, "the packed elements", |out| {
        for (record, eight) in out.chunks_mut(width).enumerate() {
            let indices = 8 * record..len.min(8 * record + 8);
            let word = indices.rfold(0, |higher, index| {
                higher << width | bits::get(lanes, lane, index) as u64 & ((1 << width) - 1)
            });
            eight.copy_from_slice(&word.to_le_bytes()[..eight.len()]);
        }
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::array::MemoryArray;

    #[test]
    fn interleaved_nibbles_come_out_in_order() {
        let field = Field::new(4, 8, &[(2, 4), (2, 8)]);
        assert_eq!(field.starts(), [8, 16, 12, 20]);
        let record = MemoryArray::shared(DType::U8, vec![0xff_u8, 0x20, 0x31]);
        let codes = FieldArray::new(record, 3, &[field], (DType::U4, 0), 4);
        assert_eq!(*codes.read(0..2).unwrap(), [0x10, 0x32]);
    }

    #[test]
    fn three_bits_keep_their_sign_in_a_lane_of_four() {
        let flat = vec![0b11_111_001_u8, 0b0];
        let lanes = in_lanes(MemoryArray::shared(DType::I3, flat.clone()), DType::I3);
        let lanes = lanes.read(0..2).unwrap();
        assert_eq!(*lanes, [0xf1, 0x03]);
        assert_eq!(*from_lanes(&lanes, DType::I3, 3).unwrap(), flat);
    }
}
