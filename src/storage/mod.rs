//! The stored side of a tensor: its levels and arrays, checked as they are read.

mod blocks;
mod compressed;
pub(crate) mod fields;
pub(crate) mod import;
pub(crate) mod indices;
pub(crate) mod keys;
mod operands;
pub(crate) mod placed;
mod select;
mod slices;
pub(crate) mod sort;
#[cfg(feature = "cubecl")]
mod stretch;
mod triangle;
mod walk;

use std::{ops::Range, sync::Arc};

pub(crate) use compressed::{Compressed, Span, changed_meanwhile};
pub(crate) use operands::StoredOperand;
pub(crate) use select::Selection;
pub(crate) use slices::{ArraySlice, JoinedSlices};
pub(crate) use walk::{Batch, gather_faults};

use indices::{Column, IndexArray, check_order, check_range};

use crate::{
    DType, Descriptor, Diagnostic, Diagnostics, Formula, Level, Number, Result, Structure,
    Symmetry,
    format::{
        array::{Array, Arrays},
        bits,
        descriptor::{indices_name, pointers_name},
    },
    layout::{Layout, grid_shape},
};

/// A checked descriptor and arrays of the right types and lengths, whose data is not checked yet.
#[derive(Clone)]
pub(crate) struct Contents {
    pub descriptor: Descriptor,
    pub arrays: Arrays,
    /// The dialects that the file uses.
    pub warnings: Diagnostics,
}

/// Blocks of values at the positions that the levels list.
///
/// The dimensions from `tail` on are dense, and span a block. A dense tensor is one block.
#[derive(Clone)]
pub(crate) struct Storage {
    pub shape: Vec<u64>,
    pub tail: usize,
    /// The levels above the tail.
    levels: Vec<StoredLevel>,
    values: Arc<dyn Array>,
    /// The position in `values` of the first block.
    pub first: u64,
    /// The type of the elements as they are read: the [lane](DType::lane) of the declared one.
    pub dtype: DType,
    pub declared: DType,
    /// Whether `values` is one element for all blocks.
    pub iso: bool,
    /// The bits of what is not stored.
    pub fill: u128,
    /// What gives the values, if the elements are codes.
    pub formula: Option<Formula<StoredOperand>>,
    /// The structure, with the layout of the matrix that it is about.
    pub structure: Option<(Structure, Layout)>,
}

#[derive(Clone)]
enum StoredLevel {
    Dense { dim: usize },
    Sparse(SparseLevel),
}

#[derive(Clone)]
struct SparseLevel {
    dim: usize,
    pointers: Option<IndexArray>,
    indices: Vec<IndexArray>,
    allows_empty: bool,
}

impl SparseLevel {
    /// Where the fibres under `parents` start, and where the last one ends.
    fn starts(&self, parents: Range<u64>) -> Result<Vec<u64>> {
        let len = self.indices[0].len();
        let Some(pointers) = &self.pointers else { return Ok(vec![0, len]) };
        pointers.read_pointers(parents.start..parents.end + 1, len, self.allows_empty)
    }

    /// The checked indices at `positions`, of fibres with these `starts`, in dimensions of `extents`.
    /// Also gives how many entries the columns have before the first position: the one there shows
    /// whether the order holds across the cut.
    fn read_checked(
        &self,
        positions: Range<u64>,
        starts: &[u64],
        extents: &[u64],
    ) -> Result<(Vec<Column<'_>>, usize)> {
        let from = positions.start.saturating_sub(1).max(starts[0]);
        let columns = self.indices.iter().map(|array| array.read(from..positions.end));
        let columns = columns.collect::<Result<Vec<_>>>()?;
        check_range(&columns, extents)?;
        check_order(&columns, starts)?;
        Ok((columns, (positions.start - from) as usize))
    }
}

impl Storage {
    /// The storage, and the layout that the descriptor gives it.
    pub fn new(contents: &Contents) -> Result<(Self, Layout)> {
        let Contents { descriptor, arrays, .. } = contents;
        let (stored_shape, tail) = (&descriptor.storage_shape, descriptor.tail_start());
        let one_per_block: Vec<u64> = (stored_shape.iter().enumerate())
            .map(|(dim, &extent)| if dim < tail { 1 } else { extent.max(1) })
            .collect();
        let declared = descriptor.value_type;
        let values = fields::in_lanes(arrays["values"].clone(), declared);
        let mut storage = Self::dense(stored_shape.clone(), declared.lane(), values);
        storage.declared = declared;
        (storage.tail, storage.levels) = (tail, levels(contents)?);
        storage.fill = fill(contents)?;
        let mut layout = Layout::identity(stored_shape);
        if descriptor.iso {
            (storage.iso, storage.shape) = (true, grid_shape(stored_shape, &one_per_block));
            layout = Layout::blocks(stored_shape, &one_per_block);
        }
        let layout = layout.described_by(descriptor);
        let listed = operands::listed_groups(contents)?;
        storage.formula = descriptor.quantization.as_ref().map(|formula| {
            formula.map(|role, operand| {
                StoredOperand::new(&storage, operand, arrays[role.name()].clone(), listed.as_ref())
            })
        });
        storage.structure = descriptor.structure.map(|structure| (structure, layout.clone()));
        Ok((storage, layout))
    }

    pub fn dense(shape: Vec<u64>, dtype: DType, values: Arc<dyn Array>) -> Self {
        let levels = Vec::new();
        Self {
            shape,
            tail: 0,
            levels,
            values,
            first: 0,
            dtype,
            declared: dtype,
            iso: false,
            fill: 0,
            formula: None,
            structure: None,
        }
    }

    pub fn is_sparse(&self) -> bool {
        self.tail > 0
    }

    /// Whether it is sparse, with pointers that lead straight to any part of its first dimension.
    #[cfg(feature = "cubecl")]
    pub fn has_pointers_to_rows(&self) -> bool {
        self.is_sparse() && matches!(self.levels.first(), Some(StoredLevel::Dense { .. }))
    }

    /// The operands of the formula, if there is one.
    pub fn operands(&self) -> impl Iterator<Item = &StoredOperand> {
        self.formula.iter().flat_map(Formula::operands).map(|(_, operand)| operand)
    }

    /// About how many elements are stored, as a first size for a list of them.
    pub fn stored_elements(&self) -> u64 {
        match self.levels.last() {
            Some(StoredLevel::Sparse(level)) if self.iso => level.indices[0].len(),
            _ => self.values.len().saturating_mul((8 / self.dtype.bits() as u64).max(1)),
        }
    }

    pub fn values(&self) -> &Arc<dyn Array> {
        &self.values
    }

    /// The bits of the first value.
    pub fn first_value(&self) -> Result<u128> {
        first_element(&*self.values, self.dtype)
    }
}

pub(crate) fn first_element(array: &dyn Array, dtype: DType) -> Result<u128> {
    let count = dtype.bytes(1) / array.dtype().bytes(1);
    Ok(bits::get(&array.read(0..count as u64)?, dtype.bits(), 0))
}

fn levels(Contents { descriptor, arrays, .. }: &Contents) -> Result<Vec<StoredLevel>> {
    let array = |name: String| IndexArray::new(arrays[&name].clone(), name);
    let (mut levels, mut dim) = (Vec::new(), 0);
    for &level in &descriptor.levels {
        let rank = level.rank();
        if let Level::Sparse(_) = level {
            let pointers = pointers_name(dim).map(array);
            let indices: Vec<_> = (dim..dim + rank).map(indices_name).map(array).collect();
            // No walk reaches the pointers under a level without positions.
            if let Some(pointers) = pointers.as_ref().filter(|pointers| pointers.len() == 1) {
                pointers.read_pointers(0..1, indices[0].len(), true)?;
            }
            let allows_empty = descriptor.allows_empty_fibres();
            levels.push(StoredLevel::Sparse(SparseLevel { dim, pointers, indices, allows_empty }));
        } else if dim < descriptor.tail_start() {
            levels.extend((dim..dim + rank).map(|dim| StoredLevel::Dense { dim }));
        }
        dim += rank;
    }
    Ok(levels)
}

fn fill(Contents { descriptor, arrays, .. }: &Contents) -> Result<u128> {
    let Some(declared) = descriptor.fill else { return Ok(0) };
    let bits = first_element(&*arrays["fill_value"], declared)?;
    let (number, dtype) = (Number::decode(declared, bits), descriptor.value_type);
    let fault = |rule, message, expected: &str| {
        Diagnostic::error(rule, message).in_array("fill_value", Some(0)).expected(expected, number)
    };
    let demand = match (descriptor.structure.map(|structure| structure.symmetry), number) {
        (Some(Symmetry::Skew), _) if number.encode(DType::Bool) != Some(0) => Some("zero"),
        (Some(Symmetry::Hermitian), Number::Complex(_, part)) if part != 0.0 => {
            Some("a real number")
        }
        _ => None,
    };
    if let Some(expected) = demand {
        return Err(fault("structure-fill", "the fill is not its own mirror", expected).into());
    }
    if declared == dtype && dtype != DType::Bool {
        return Ok(bits);
    }
    number.encode_exactly(dtype).ok_or_else(|| {
        let expected = format!("a value of {dtype}");
        fault("fill-exact", "the fill does not convert exactly to the values' type", &expected)
            .into()
    })
}
