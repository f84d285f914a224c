//! The facts that array libraries ask of a sparse array: its entries, its fill and its chunks.

use super::{Origin, Tensor};
use crate::{
    Detail, Device, Error, Number, Result,
    format::bits,
    layout::{Layout, count},
};

impl Tensor {
    /// The entries that the view has as a list of coordinates with both triangles.
    ///
    /// Those of a sparse tensor are its stored elements, explicit zeros too, with their mirrors and
    /// without padding. Those of a dense one are the elements that differ from the fill. Unless the
    /// descriptor has the number, they are read and counted.
    pub fn nnz(&self) -> Result<u128> {
        let descriptor = self.descriptor();
        let shows_all_once =
            self.steps.is_empty() && descriptor.slice.is_none() && descriptor.structure.is_none();
        if shows_all_once
            && descriptor.tail_start() > 0
            && matches!(*self.origin, Origin::Stored(_))
        {
            return Ok(descriptor.stored_values.into());
        }
        let gather = self.values(&Device::Cpu)?;
        check_countable(gather.repeated()?)?;
        let (dtype, fill) = (gather.dtype(), gather.fill()?);
        let counts = gather.entries(&|found, values| {
            let differs = |&&source: &&usize| {
                let value = bits::get(values, dtype.bits(), source);
                value != fill && Number::decode(dtype, value) != Number::decode(dtype, fill)
            };
            Ok(match gather.storage.is_sparse() {
                true => found.sources.len(),
                false => found.sources.iter().filter(differs).count(),
            })
        })?;
        Ok(counts.into_iter().map(|entries| entries as u128).sum())
    }

    /// The value of what is not stored, in the tensor's [`dtype`](Self::dtype).
    pub fn fill_value(&self) -> Result<Number> {
        let bits = match &*self.origin {
            Origin::Stored(stored) => self.viewed(stored, true).fill()?,
            Origin::Quantized(_) => 0,
        };
        Ok(Number::decode(self.dtype(), bits))
    }

    /// The shape of the windows that each read only their own part of the stored arrays: one row
    /// for CSR, one column for CSC, and one row of blocks for BSR. Reads nothing.
    pub fn chunks(&self) -> Vec<u64> {
        match count(self.shape()) {
            0 => self.shape().iter().map(|&extent| extent.max(1)).collect(),
            _ => self.outer_position().grain(),
        }
    }

    /// The layout that gives each element's place along the outermost stored dimension.
    fn outer_position(&self) -> Layout {
        let before_steps = match &*self.origin {
            Origin::Quantized(pending) => pending.input.outer_position(),
            Origin::Stored(_) => {
                let shape = &self.descriptor().storage_shape;
                let mut slab = shape.clone();
                slab.iter_mut()
                    .find(|extent| **extent > 1)
                    .into_iter()
                    .for_each(|outer| *outer = 1);
                Layout::blocks(shape, &slab).described_by(self.descriptor())
            }
        };
        self.steps.iter().fold(before_steps, Layout::then)
    }
}

/// Refuses a view whose entries would take hours to visit. Only repeats make so many.
pub(super) fn check_countable(repeated: u128) -> Result<()> {
    const MOST_REPEATED: u128 = 1 << 36;
    if repeated > MOST_REPEATED {
        let refusal = Error::too_large("the view has too many entries to go through; slice it");
        return Err(refusal.with(Detail::Limit { found: repeated, limit: MOST_REPEATED }));
    }
    Ok(())
}
