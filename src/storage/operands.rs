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
//! codes.

use std::{ops::Range, sync::Arc};

use super::{Batch, Storage, fields};
use crate::{
    Buffer, Operand, Result,
    format::array::Array,
    layout::{Layout, Step, grid_shape},
};

/// An operand of a quantized storage.
#[derive(Clone)]
pub(crate) struct StoredOperand {
    pub storage: Arc<Storage>,
    /// The codes along each stored dimension that share an element. None is above its extent.
    pub group: Vec<u64>,
    /// The stored shape of the codes.
    codes: Vec<u64>,
}

impl StoredOperand {
    /// The operand of `codes` that a descriptor declares, whose elements are in `array`.
    pub(super) fn new(codes: &Storage, declared: &Operand, array: Arc<dyn Array>) -> Self {
        let along = |(dim, &extent): (usize, &u64)| match &declared.block {
            _ if dim < codes.tail => 1,
            Some(block) => block[dim].min(extent.max(1)),
            None => extent.max(1),
        };
        let group: Vec<u64> = codes.shape.iter().enumerate().map(along).collect();
        let storage = Storage {
            shape: grid_shape(&codes.shape, &group),
            values: fields::in_lanes(array, declared.dtype),
            dtype: declared.dtype.lane(),
            declared: declared.dtype,
            iso: declared.block.is_none(),
            ..codes.clone()
        };
        Self { storage: Arc::new(storage), group, codes: codes.shape.clone() }
    }

    /// From the stored coordinates of a code to those of its element of this operand.
    pub fn layout(&self) -> Layout {
        Layout::blocks(&self.codes, &self.group)
    }

    /// The same map inside one stored block, for the codes in `part` of it.
    pub fn layout_in_block(&self, part: &[Range<u64>]) -> Layout {
        let inner = self.storage.tail..;
        Layout::blocks(&self.codes[inner.clone()], &self.group[inner]).window(part)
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
        let layout = StoredOperand::new(&codes, &declared, scales).layout();
        assert_eq!(layout.to_stored(vec![vec![0; 6], (0..6).collect()], 6)[1], [0, 0, 0, 0, 1, 1]);
    }
}
