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

use std::sync::Arc;

use crate::{
    Buffer, DType, Number, Result,
    format::{array::Array, bits},
    layout::{Layout, count},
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

/// An array whose elements are put together from the fields of another's bytes, as it is read.
pub(crate) struct FieldArray {
    records: Arc<dyn Array>,
    record_bytes: u64,
    /// Each field's width and starts. A later field gives higher bits.
    fields: Vec<(u32, Vec<u64>)>,
    dtype: DType,
    /// For a type of at most 8 bits: what each sum of fields becomes in the type's lane.
    in_lane: Vec<u8>,
    len: u64,
}

impl FieldArray {
    /// `len` elements of `dtype`, in its lane. The fields lie inside a record, have one length, and
    /// together are as wide as the type. `bias` is added to an integer, and wraps around.
    pub fn shared(
        records: Arc<dyn Array>,
        record_bytes: u64,
        fields: &[Field],
        (dtype, bias): (DType, i32),
        len: u64,
    ) -> Arc<dyn Array> {
        let (patterns, lane) =
            (if dtype.bits() <= 8 { 1 << dtype.bits() } else { 0 }, dtype.lane());
        let in_lane = |pattern: i32| {
            let bits = (pattern + bias).rem_euclid(patterns) as u128;
            let widened = (lane != dtype).then(|| Number::decode(dtype, bits).encode(lane));
            widened.flatten().unwrap_or(bits) as u8
        };
        let fields = fields.iter().map(|field| (field.bits, field.starts())).collect();
        let in_lane = (0..patterns).map(in_lane).collect();
        Arc::new(Self { records, record_bytes, fields, dtype: lane, in_lane, len })
    }
}

impl Array for FieldArray {
    fn dtype(&self) -> DType {
        self.dtype.carrier()
    }

    fn len(&self) -> u64 {
        (self.len * self.dtype.bits() as u64).div_ceil(self.dtype().bits() as u64)
    }

    fn read_into(&self, start: u64, out: &mut [u8]) -> Result<()> {
        let (width, per_record) = (self.dtype.bits(), self.fields[0].1.len());
        let first = start * (self.dtype().bits() / width) as u64;
        let len = (out.len() * 8 / width).min((self.len - first) as usize);
        let (record, skipped) = (first / per_record as u64, (first % per_record as u64) as usize);
        let end = (record + (skipped + len).div_ceil(per_record) as u64) * self.record_bytes;
        let records = self.records.read(record * self.record_bytes..end.min(self.records.len()))?;
        // Spare zeros let every field be read as a whole word.
        let records = [&records[..], &[0; 8]].concat();
        out.fill(0);
        let (mut record_start, mut place) = (0, skipped);
        for index in 0..len {
            let element = self.fields.iter().rfold(0, |higher, (width, starts)| {
                let bit = record_start + starts[place] as usize;
                let word = bits::get(&records[bit / 8..], 64, 0) as u64;
                higher << width | word >> (bit % 8) & ((1 << width) - 1)
            });
            let element = self.in_lane.get(element as usize).map_or(element, |&lane| lane.into());
            bits::set(out, width, index, element.into());
            place += 1;
            if place == per_record {
                (record_start, place) = (record_start + 8 * self.record_bytes as usize, 0);
            }
        }
        Ok(())
    }
}

/// A file's flat array of `dtype` as an array of its [lane](DType::lane).
pub(super) fn in_lanes(array: Arc<dyn Array>, dtype: DType) -> Arc<dyn Array> {
    if dtype.lane() == dtype {
        return array;
    }
    // Eight elements of 3 bits fill 3 bytes, and so for every width.
    let (width, len) = (dtype.bits() as u64, array.len() * 8 / dtype.bits() as u64);
    let steps = [(8, width as i64)];
    FieldArray::shared(array, width, &[Field::new(width as u32, 0, &steps)], (dtype, 0), len)
}

/// The way back: `len` elements in the lane of `dtype`, as a flat array of `dtype`.
pub(crate) fn from_lanes(lanes: &[u8], dtype: DType, len: usize) -> Result<Buffer> {
    let (width, lane) = (dtype.bits(), dtype.lane().bits());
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
        let codes = FieldArray::shared(record, 3, &[field], (DType::U4, 0), 4);
        assert_eq!(*codes.read_all().unwrap(), [0x10, 0x32]);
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
