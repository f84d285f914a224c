//! The arrays of a tensor as it is stored, and their repair.

use super::{Origin, Tensor};
use crate::{
    Buffer, DType, Result,
    format::array::{Chunking, MemoryArray},
    storage::import,
};

/// One of the arrays that a descriptor implies.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StoredArray {
    /// Its name, such as `indices_1`.
    pub name: String,
    /// The declared type of its elements.
    pub dtype: DType,
    /// The elements, aligned, in the machine's byte order.
    pub data: Buffer,
}

impl Tensor {
    /// Whether even a small window takes a whole stored array into memory, as with a text file or a
    /// deflated `.npz`. Such a tensor is worth keeping, as to open it again would repeat that.
    pub fn holds_whole_arrays(&self) -> bool {
        self.stored().contents.arrays.values().any(|array| {
            let Chunking { elements, codecs } = array.chunking();
            array.len() > 1
                && (array.in_memory().is_some() || elements.is_none() && !codecs.is_empty())
        })
    }

    /// The checked arrays that [`descriptor`](Self::descriptor) implies, in the order of
    /// [`array_types`](crate::Descriptor::array_types). Those in memory are shared. For a view's arrays,
    /// [`encode`](Self::encode) it first.
    pub fn arrays(&self) -> Result<Vec<StoredArray>> {
        let (mut contents, mut arrays) = (self.stored().contents.clone(), Vec::new());
        for (name, dtype) in contents.descriptor.array_types() {
            let data = contents.arrays[&name].read_all()?;
            contents.arrays.insert(name.clone(), MemoryArray::shared(dtype, data.clone()));
            arrays.push(StoredArray { name, dtype, data });
        }
        Self::of_arrays(contents, self.stored().is_encoded)?.validate()?;
        Ok(arrays)
    }

    /// The same view, with unsorted indices sorted and duplicates summed. Other faults stay errors.
    pub fn repaired(&self) -> Result<Self> {
        let mut repaired = self.clone();
        repaired.origin = match &*self.origin {
            Origin::Stored(stored) => Self::from_contents(import::repair(&stored.contents)?)?,
            Origin::Quantized(pending) => {
                pending.input.repaired()?.quantize(pending.scheme.clone())?
            }
        }
        .origin;
        if self.casts.is_empty() { Ok(repaired) } else { repaired.with_wide_sums() }
    }

    /// The same view, in a wider type if its own cannot hold the sums of its duplicates.
    pub(super) fn with_wide_sums(&self) -> Result<Self> {
        let mut wide = self.clone();
        if let Origin::Stored(stored) = &*self.origin
            && let Some(contents) = import::widened(&stored.contents)
        {
            wide.origin = Self::from_contents(contents)?.origin;
        }
        Ok(wide)
    }
}
