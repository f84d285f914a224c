//! Packings in which each block's codes and operands lie together in one record of bytes.
//!
//! Such a packing is data: an entry of the table at the end of this file.

use std::sync::Arc;

use crate::{
    Buffer, DType, Descriptor, Detail, Error, Field, Operand, Quantization, Result, Role,
    format::array::{Array, Arrays, MemoryArray},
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
    /// What is added to an integer, such as -8 for signed codes that are stored as 0 to 15.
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
    pub(crate) fn unpack(&self, bytes: Buffer, shape: &[u64]) -> Result<(Descriptor, Arrays)> {
        let code_type = self.check()?;
        let records = count(shape) / u128::from(self.elements);
        let whole_rows = shape.last().is_some_and(|row| row.is_multiple_of(self.elements));
        if !whole_rows || records.saturating_mul(self.bytes.into()) != bytes.len() as u128 {
            let why = format!(
                "{} bytes are not the shape {shape:?} in rows of whole records, each {} values in {} bytes",
                bytes.len(),
                self.elements,
                self.bytes
            );
            return Err(Error::request(why).with(Detail::Shape { shape: shape.into() }));
        }
        let bytes: Arc<dyn Array> = MemoryArray::shared(DType::U8, bytes);
        let (mut formula, mut arrays) = (Quantization::new(), Arrays::new());
        for member @ &Member { role, dtype, fields, bias, table } in self.members {
            let len = (records * member.len()) as u64;
            let array = FieldArray::shared(bytes.clone(), self.bytes, fields, (dtype, bias), len);
            arrays.insert(role.name().into(), array);
            if role != Role::Codes {
                let mut block = vec![1; shape.len()];
                block[shape.len() - 1] = self.elements / member.len() as u64;
                formula = formula.with(role, Operand { dtype: dtype.lane(), block: Some(block) });
            }
            if !table.is_empty() {
                // An element is read in its lane, whose table has room for more codes.
                let mut table = table.to_vec();
                table.resize(table.len() << (dtype.lane().bits() - dtype.bits()), 0.0);
                formula = formula.with_table(role, table);
            }
        }
        Ok((dense_descriptor(shape, code_type.lane(), Some(formula))?, arrays))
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
            let is_integer = dtype.is_signed_integer() || dtype.is_unsigned_integer();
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
                () if *bias != 0 && !(is_integer && bias.unsigned_abs() < 1 << dtype.bits()) => {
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

/// The steps through 16 bytes whose low halves are the first 16 codes, and high halves the rest.
const HALVES: &[(u64, i64)] = &[(2, 4), (16, 8)];

/// A `float16` scale at the start of the record.
const LEADING_SCALE: Member = Member::new(Role::Scales, DType::F16, &[Field::new(16, 0, &[])]);

/// The packings that have a name. A field's start and steps are in bits.
impl Record<'static> {
    /// GGUF's `Q4_0`: `(code - 8) * scale`.
    pub const Q4_0: Self = Self {
        elements: 32,
        bytes: 18,
        members: &[
            LEADING_SCALE,
            Member::new(Role::Codes, DType::I4, &[Field::new(4, 16, HALVES)]).with_bias(-8),
        ],
    };

    /// GGUF's `Q4_1`: `code * scale + offset`.
    pub const Q4_1: Self = Self {
        elements: 32,
        bytes: 20,
        members: &[
            LEADING_SCALE,
            Member::new(Role::Offsets, DType::F16, &[Field::new(16, 16, &[])]),
            Member::new(Role::Codes, DType::U4, &[Field::new(4, 32, HALVES)]),
        ],
    };

    /// GGUF's `Q5_0`: `(code - 16) * scale`, with the top bits of the codes apart.
    pub const Q5_0: Self = Self {
        elements: 32,
        bytes: 22,
        members: &[
            LEADING_SCALE,
            Member::new(
                Role::Codes,
                DType::I5,
                &[Field::new(4, 48, HALVES), Field::new(1, 16, &[(32, 1)])],
            )
            .with_bias(-16),
        ],
    };

    /// GGUF's `Q8_0`: `code * scale`.
    pub const Q8_0: Self = Self {
        elements: 32,
        bytes: 34,
        members: &[
            LEADING_SCALE,
            Member::new(Role::Codes, DType::I8, &[Field::new(8, 16, &[(32, 8)])]),
        ],
    };
}
