//! Which scale, zero or offset goes with a code. Everything that needs to know asks here.
//!
//! An operand is a second storage with the same levels as the codes, and one element for each
//! *group* of codes. With rows of 6 codes in groups of `[1, 4]`, a row has 2 scales:
//!
//! ```text
//! column of a code    0  1  2  3  4  5
//! column of its scale 0  0  0  0  1  1
//! ```
//!
//! That map is a [`Layout`], so the descriptor's keys and every view apply to it as they do to the
//! codes. Along one dimension, a descriptor may list each code's group in place of a block.

use std::{ops::Range, sync::Arc};

use super::{Batch, Contents, Storage, fields};
use crate::{
    Buffer, Diagnostic, Groups, Number, Operand, Result,
    format::{array::Array, bits},
    layout::{IndexList, Layout, Step, grid_shape},
};

/// An operand of a quantized storage.
#[derive(Clone)]
pub(crate) struct StoredOperand {
    pub storage: Arc<Storage>,
    /// The codes along each stored dimension that share an element. None is above its extent.
    pub group: Vec<u64>,
    /// The stored shape of the codes.
    codes: Vec<u64>,
    /// The dimension along which a list gives each code's element, and that list.
    pub listed: Option<(usize, IndexList)>,
}

/// The descriptor's `groups` with their array, read and checked.
pub(super) fn listed_groups(contents: &Contents) -> Result<Option<(Groups, IndexList)>> {
    let Some(groups @ Groups { count, dtype, .. }) = contents.descriptor.groups else {
        return Ok(None);
    };
    let array = &contents.arrays[Groups::ARRAY];
    crate::system::memory::reserve(8 * u128::from(array.len()), "the list of groups")?;
    let bytes = array.read_all()?;
    let group = |place| match Number::decode(dtype, bits::get(&bytes, dtype.bits(), place as usize))
    {
        Number::Integer(group) if (0..count.into()).contains(&group) => Ok(group as u64),
        other => Err(Diagnostic::error("quantization-groups", "there is no such group")
            .in_array(Groups::ARRAY, Some(place))
            .expected(format!("at least 0 and below {count}"), other)),
    };
    Ok(Some((groups, IndexList::new((0..array.len()).map(group).collect::<Result<_, _>>()?))))
}

impl StoredOperand {
    /// The operand of `codes` that a descriptor declares, whose elements are in `array`.
    pub(super) fn new(
        codes: &Storage,
        declared: &Operand,
        array: Arc<dyn Array>,
        listed: Option<&(Groups, IndexList)>,
    ) -> Self {
        let along = |(dim, &extent): (usize, &u64)| match &declared.block {
            _ if dim < codes.tail => 1,
            Some(block) => block[dim].min(extent.max(1)),
            None => extent.max(1),
        };
        let group: Vec<u64> = codes.shape.iter().enumerate().map(along).collect();
        let listed = listed.filter(|_| declared.block.is_some());
        let mut shape = grid_shape(&codes.shape, &group);
        listed.iter().for_each(|(groups, _)| shape[groups.dim] = groups.count);
        let listed = listed.map(|(groups, list)| (groups.dim, list.clone()));
        let storage = Storage {
            shape,
            values: fields::in_lanes(array, declared.dtype),
            dtype: declared.dtype.lane(),
            declared: declared.dtype,
            iso: declared.block.is_none(),
            ..codes.clone()
        };
        Self { storage: Arc::new(storage), group, codes: codes.shape.clone(), listed }
    }

    /// From the stored coordinates of a code to those of its element of this operand.
    pub fn layout(&self) -> Layout {
        self.layout_from(0)
    }

    /// The map within the dimensions from `first` on. Only dense codes have a list, so it is in them.
    fn layout_from(&self, first: usize) -> Layout {
        let (mut shape, group) = (self.codes[first..].to_vec(), &self.group[first..]);
        let Some((dim, list)) = &self.listed else { return Layout::blocks(&shape, group) };
        shape[*dim] = self.storage.shape[*dim];
        Layout::blocks(&shape, group).then(&Step::Take(*dim, list.clone()))
    }

    /// The same map inside one stored block, for the codes in `part` of it.
    pub fn layout_in_block(&self, part: &[Range<u64>]) -> Layout {
        self.layout_from(self.storage.tail).window(part)
    }

    /// Whether one element serves all the codes.
    pub fn is_single(&self) -> bool {
        self.storage.iso
    }

    /// A single operand as a scalar, with a layout that also gives it to what is not stored.
    pub fn everywhere(&self) -> (Storage, Layout) {
        let Storage { declared, values, .. } = &*self.storage;
        let scalar = Storage::dense(Vec::new(), declared.lane(), values.clone());
        let layout = Layout::identity(&[]).then(&Step::Expand(self.codes.clone()));
        (Storage { declared: *declared, ..scalar }, layout)
    }

    /// The elements for a batch of codes, and their number. They are row-major in the bounds of
    /// [`layout_in_block`](Self::layout_in_block), one stored block after the other.
    pub fn read(&self, codes: &Batch) -> Result<(Buffer, usize)> {
        let tail = self.layout_in_block(&codes.tail).bounds();
        let batch = Batch { columns: Vec::new(), positions: codes.positions.clone(), tail };
        Ok((self.storage.read(&batch)?, batch.elements()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DType, format::array::MemoryArray};

    #[test]
    fn six_codes_in_groups_of_four_have_two_scales() {
        let codes =
            Storage::dense(vec![1, 6], DType::I8, MemoryArray::shared(DType::I8, vec![0_i8; 6]));
        let declared = Operand { dtype: DType::F32, block: Some(vec![1, 4]) };
        let scales = MemoryArray::shared(DType::F32, vec![1_f32; 2]);
        let layout = StoredOperand::new(&codes, &declared, scales, None).layout();
        assert_eq!(layout.to_stored(vec![vec![0; 6], (0..6).collect()], 6)[1], [0, 0, 0, 0, 1, 1]);
    }
}
