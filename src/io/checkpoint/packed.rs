//! A quantized tensor, put together from the arrays of a file as they lie.

use std::sync::Arc;

use crate::{
    DType, Descriptor, Field, Groups, Operand, Result, Role,
    format::array::{Array, Arrays, MemoryArray},
    io::catalog::Raw,
    storage::{Contents, fields::FieldArray},
};

pub(super) struct Packed {
    pub descriptor: Descriptor,
    arrays: Arrays,
}

impl Packed {
    /// Codes that are stored as `descriptor` says.
    pub fn new(mut descriptor: Descriptor, codes: Arc<dyn Array>) -> Self {
        descriptor.quantization = Some(Default::default());
        Self { descriptor, arrays: Arrays::from([(Role::Codes.name().into(), codes)]) }
    }

    /// Row-major codes.
    pub fn rows(shape: &[u64], dtype: DType, codes: &Raw) -> Self {
        Self::new(Descriptor::dense(shape, dtype, false), codes.array(dtype))
    }

    /// With an element for each `block` of the stored codes, or one for all if that is empty.
    pub fn with(mut self, role: Role, dtype: DType, block: &[u64], array: Arc<dyn Array>) -> Self {
        let operand = Operand { dtype, block: (!block.is_empty()).then(|| block.into()) };
        self.descriptor.quantization =
            self.descriptor.quantization.map(|all| all.with(role, operand));
        self.arrays.insert(role.name().into(), array);
        self
    }

    /// With an operand of the type that the file gives it.
    pub fn with_raw(self, role: Role, block: &[u64], raw: &Raw) -> Result<Self> {
        let dtype = raw.known_type()?;
        Ok(self.with(role, dtype, block, raw.array(dtype)))
    }

    pub fn with_number(self, role: Role, number: f32) -> Self {
        self.with(role, DType::F32, &[], MemoryArray::shared(DType::F32, vec![number]))
    }

    pub fn with_table(mut self, role: Role, table: Vec<f32>) -> Self {
        self.descriptor.quantization =
            self.descriptor.quantization.map(|all| all.with_table(role, table));
        self
    }

    /// With a list of the `count` groups along `dim`.
    pub fn with_groups(mut self, dim: usize, count: u64, list: Vec<i32>) -> Self {
        self.descriptor.groups = Some(Groups { dim, count, dtype: DType::I32 });
        self.arrays.insert(Groups::ARRAY.into(), MemoryArray::shared(DType::I32, list));
        self
    }

    pub fn finish(self) -> Result<Contents> {
        let Self { descriptor, arrays } = self;
        descriptor.check(&arrays)?;
        Ok(Contents { descriptor, arrays, warnings: Default::default() })
    }
}

/// The unsigned type of this width.
pub(super) fn unsigned(bits: u64) -> Option<DType> {
    let is_it = |dtype: &DType| dtype.is_unsigned_integer() && dtype.bits() as u64 == bits;
    DType::ALL.iter().copied().filter(|dtype| dtype.is_code()).find(is_it)
}

/// The first `len` elements of records of so many `bytes`, each of which is one `field`.
pub(super) fn fields(
    raw: &Raw,
    bytes: u64,
    field: Field,
    dtype: (DType, i32),
    len: u64,
) -> Arc<dyn Array> {
    Arc::new(FieldArray::new(raw.array(DType::U8), bytes, &[field], dtype, len))
}

/// The first `rows` of a matrix, row-major, whose words each hold neighbours of a column.
pub(super) fn down_columns(words: &Raw, dtype: DType, rows: u64) -> Arc<dyn Array> {
    let (bits, columns) = (dtype.bits() as u64, words.shape[1]);
    let steps = [(32 / bits, bits as i64), (columns, 32)];
    fields(words, 4 * columns, Field::new(bits as u32, 0, &steps), (dtype, 0), rows * columns)
}

/// All the elements of a small array.
pub(super) fn elements<T: bytemuck::Pod>(raw: &Raw) -> Result<Vec<T>> {
    Ok(bytemuck::pod_collect_to_vec(&raw.array(DType::U8).read_all()?))
}
