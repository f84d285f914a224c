//! Packings in which each block's codes and operands lie together in one record of bytes.
//!
//! Such a packing is data: an entry of the table in `packings.rs`.

use std::sync::Arc;

use crate::{
    DType, Descriptor, Detail, Error, Field, Operand, Quantization, Result, Role,
    format::array::{Array, Arrays},
    layout::count,
    storage::fields::FieldArray,
    values::dense::dense_descriptor,
};

/// How a record of `bytes` holds `elements` neighbouring values of a row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Record<'a> {
    /// The values that a record holds.
    pub elements: u64,
    /// Its size.
    pub bytes: u64,
    /// Its codes, and the operands of their [`Formula`](crate::Formula).
    pub members: &'a [Member<'a>],
}

/// The codes or one operand of a [`Record`]. A member with fewer elements than the record is
/// shared by equal runs of them.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Member<'a> {
    /// Its part in the formula.
    pub role: Role,
    /// The type of an element, which is as wide as the fields together.
    pub dtype: DType,
    /// Where the bits of an element lie, the lowest first.
    pub fields: &'a [Field<'a>],
    /// What is added to the bits, wrapping around, such as -8 for signed codes that are stored as 0 to 15.
    pub bias: i32,
    /// What each element means, or nothing if it means itself.
    pub table: &'a [f32],
}

impl<'a> Member<'a> {
    /// A member with no bias and no table.
    pub const fn new(role: Role, dtype: DType, fields: &'a [Field<'a>]) -> Self {
        Self { role, dtype, fields, bias: 0, table: &[] }
    }

    /// The same with a bias.
    pub const fn with_bias(self, bias: i32) -> Self {
        Self { bias, ..self }
    }

    /// The same with a table.
    pub const fn with_table(self, table: &'a [f32]) -> Self {
        Self { table, ..self }
    }

    /// Its elements in one record.
    fn len(&self) -> u128 {
        self.fields.first().map_or(0, Field::len)
    }
}

/// Records are a few hundred elements and bytes. The bound keeps their tables of places small.
const LARGEST_RECORD: u64 = 1 << 20;

impl Record<'_> {
    /// The descriptor of a dense tensor of `shape` whose rows are records, and its arrays.
    pub(crate) fn unpack(
        &self,
        bytes: Arc<dyn Array>,
        shape: &[u64],
    ) -> Result<(Descriptor, Arrays)> {
        let code_type = self.check()?;
        let records = count(shape) / u128::from(self.elements);
        let whole_rows = shape.last().is_some_and(|row| row.is_multiple_of(self.elements));
        if !whole_rows || records.saturating_mul(self.bytes.into()) != bytes.len().into() {
            let why = format!(
                "{} bytes are not the shape {shape:?} in rows of whole records, each {} values in {} bytes",
                bytes.len(),
                self.elements,
                self.bytes
            );
            return Err(Error::request(why).with(Detail::Shape { shape: shape.into() }));
        }

        let (mut formula, mut arrays) = (Quantization::new(), Arrays::new());
        for member @ &Member { role, dtype, fields, bias, table } in self.members {
            let len = (records * member.len()) as u64;
            let array = FieldArray::new(bytes.clone(), self.bytes, fields, (dtype, bias), len);
            arrays.insert(role.name().into(), Arc::new(array));
            if role != Role::Codes {
                let block = Some(self.block_of(member, shape.len()));
                formula = formula.with(role, Operand { dtype, block });
            }
            if !table.is_empty() {
                formula = formula.with_table(role, table);
            }
        }
        Ok((dense_descriptor(shape, code_type, Some(formula))?, arrays))
    }

    /// The values of a tensor of this `rank` that share an element of `member`.
    pub(crate) fn block_of(&self, member: &Member, rank: usize) -> Vec<u64> {
        let mut block = vec![1; rank];
        block[rank - 1] = self.elements / member.len() as u64;
        block
    }

    /// Adds the elements of a `member`, which are in the lane of its type, to the records in `out`.
    #[cfg(feature = "gguf")]
    pub(crate) fn pack(&self, member: &Member, lanes: &[u8], out: &mut [u8]) {
        use rayon::prelude::*;

        use crate::{format::bits, storage::placed::Placed};
        /// The records whose elements stay in the nearest cache.
        const STRIP: usize = 64;
        let fields = Vec::from_iter(member.fields.iter().map(Placed::new));
        let (each, lane) = (member.len() as usize, member.dtype.lane().bits());
        let size = self.bytes as usize;
        if lane <= 8 && fields.iter().all(Placed::has_long_runs) {
            let strips =
                out.par_chunks_mut(STRIP * size).zip(lanes.par_chunks(STRIP * each * lane / 8));
            let spare = || vec![0; STRIP * each];
            return strips.with_min_len(64).for_each_init(spare, |elements, (records, lanes)| {
                match lane {
                    8 => elements[..lanes.len()].copy_from_slice(lanes),
                    _ => bits::spread(lanes, lane, elements),
                }
                elements.iter_mut().for_each(|x| *x = x.wrapping_sub(member.bias as u8));
                let mut lowest = 0;
                for field in &fields {
                    field.put(records, size, lowest, elements);
                    lowest += field.bits;
                }
            });
        }
        // Most often, a record has one wide element, and it is whole bytes.
        if let ([field], 1, 16, 0) = (&fields[..], each, lane, member.bias)
            && field.starts[0].is_multiple_of(8)
        {
            let first = field.starts[0] as usize / 8;
            let pairs = out.chunks_exact_mut(size).zip(lanes.as_chunks::<2>().0);
            return pairs
                .for_each(|(record, element)| record[first..][..2].copy_from_slice(element));
        }
        let records = out.par_chunks_mut(size).with_min_len(1 << 12);
        records.enumerate().for_each(|(number, record)| {
            for place in 0..each {
                let element = bits::get(lanes, lane, number * each + place) as u64;
                let mut rest = element.wrapping_sub(member.bias as u64);
                for Placed { bits, starts, .. } in &fields {
                    let mut word = (rest & ((1 << bits) - 1)) << (starts[place] % 8);
                    for byte in &mut record[starts[place] as usize / 8..] {
                        (*byte, word) = (*byte | word as u8, word >> 8);
                        if word == 0 {
                            break;
                        }
                    }
                    rest >>= bits;
                }
            }
        });
    }

    /// Checks that every field lies inside the record. Gives the type of the codes.
    fn check(&self) -> Result<DType> {
        let refuse = |why: String| Err(Error::request(format!("the record is not valid: {why}")));
        if ![self.elements, self.bytes].iter().all(|size| (1..=LARGEST_RECORD).contains(size)) {
            return refuse(format!(
                "its elements and its bytes must be from 1 to {LARGEST_RECORD}"
            ));
        }
        for (index, member @ Member { role, dtype, fields, bias, .. }) in
            self.members.iter().enumerate()
        {
            let (name, len) = (role.name(), member.len());
            let width: u64 = fields.iter().map(|field| u64::from(field.bits)).sum();

            let is_inside = |field: &Field| {
                let spans = field
                    .steps
                    .iter()
                    .map(|&(steps, bits)| i128::from(steps - 1) * i128::from(bits));
                let reach = |part: fn(i128, i128) -> i128| {
                    spans.clone().map(|span| part(span, 0)).sum::<i128>() + i128::from(field.start)
                };
                reach(i128::min) >= 0
                    && reach(i128::max) + i128::from(field.bits) <= (8 * self.bytes).into()
            };
            return refuse(match () {
                () if self.members[..index].iter().any(|earlier| earlier.role == *role) => {
                    format!("it has two members for `{name}`")
                }
                () if !dtype.is_operand() => format!("`{name}` cannot be {dtype}"),
                () if width != dtype.bits() as u64 => {
                    format!(
                        "the fields of `{name}` have {width} bits, and {dtype} has {}",
                        dtype.bits()
                    )
                }
                () if fields.iter().any(|field| field.len() != len) => {
                    format!("the fields of `{name}` have different numbers of elements")
                }
                () if len == 0
                    || !u128::from(self.elements).is_multiple_of(len)
                    || *role == Role::Codes && len != self.elements.into() =>
                {
                    format!("`{name}` has {len} elements for {} values", self.elements)
                }
                () if !fields.iter().all(is_inside) => {
                    format!("a field of `{name}` reaches outside its {} bytes", self.bytes)
                }
                () if u64::from(bias.unsigned_abs()) >= 1 << dtype.bits() => {
                    format!("`{name}` of {dtype} cannot have the bias {bias}")
                }
                () => continue,
            });
        }
        match self.members.iter().find(|member| member.role == Role::Codes) {
            Some(codes) => Ok(codes.dtype),
            None => refuse("it has no codes".into()),
        }
    }
}
