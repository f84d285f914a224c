//! From a tensor to what the executors run: a gather of its values, or of each of its parts.

use std::sync::Arc;

use super::{Device, Origin, Stored, Tensor};
use crate::{
    Formula, Quantization, Result,
    layout::{Layout, Step, whole},
    plan::Gather,
    storage::{Storage, StoredOperand},
    values::blank::{Blank, blank},
};

/// A tensor as it is kept: its elements, and the operands if those are codes. All the gathers have
/// the tensor's shape, so each gives what belongs to one element.
pub(crate) struct Parts {
    pub elements: Gather,
    pub formula: Option<Formula<Gather>>,
}

impl Tensor {
    /// The same tensor, with any pending quantization done on `device`.
    pub(crate) fn settled(&self, device: &Device) -> Result<Self> {
        match &*self.origin {
            Origin::Quantized(pending) => Ok(self.over(pending.settle(device)?)),
            Origin::Stored(_) => Ok(self.clone()),
        }
    }

    /// The same view operations and casts of `base`, which has none.
    pub(crate) fn over(&self, base: Self) -> Self {
        Self { origin: base.origin, ..self.clone() }
    }

    /// The gather of the logical values.
    pub(crate) fn values(&self, device: &Device) -> Result<Gather> {
        self.settled(device)?.checked(true)
    }

    /// The gather of the codes if the tensor is quantized, and of its values otherwise.
    pub(crate) fn elements(&self, device: &Device) -> Result<Gather> {
        Ok(self.parts(device, false)?.elements)
    }

    /// The gathers of all parts. What is not stored gets a code and operands that give 0. A formula
    /// can have none, which is an error if the caller `needs_blank`.
    pub(crate) fn parts(&self, device: &Device, needs_blank: bool) -> Result<Parts> {
        let settled = self.settled(device)?;
        let mut elements = settled.checked(!self.is_quantized())?;
        let blank =
            settled.blank().or_else(|error| if needs_blank { Err(error) } else { Ok(None) })?;
        if let Some(blank) = &blank {
            Arc::make_mut(&mut elements.storage).fill = blank.code;
        }
        Ok(Parts { elements, formula: settled.operands(blank.as_ref())? })
    }

    /// The formula of a quantized tensor. Each operand has the block of the grid that
    /// [`to_dense`](Self::to_dense) would give it.
    ///
    /// After [`quantize`](Self::quantize) with scales of a narrow range, this reads the values once,
    /// to learn whether those need a scale of their own.
    pub fn formula(&self) -> Result<Option<Quantization>> {
        if let Origin::Quantized(pending) = &*self.origin {
            return self.is_quantized().then(|| pending.formula(&self.steps)).transpose();
        }

        let operands = self.operands(self.blank().unwrap_or(None).as_ref())?;
        Ok(operands.map(|formula| formula.map(|_, operand| operand.as_operand())))
    }

    pub(super) fn viewed(&self, stored: &Stored, dequantizes: bool) -> Gather {
        let mut gather = Gather::new(stored.storage.clone(), stored.layout.clone());
        gather.dequantizes &= dequantizes;
        let gather = self.steps.iter().fold(gather, Gather::then);
        self.casts.iter().fold(gather, |gather, &dtype| gather.cast(dtype))
    }

    /// The gather of a settled tensor, after any check that running it would leave out.
    fn checked(&self, dequantizes: bool) -> Result<Gather> {
        let stored = self.stored();
        // Whoever asks for no window expects all indices checked, those of the padding too.
        let is_window = self.steps.iter().any(Step::selects);
        if !is_window
            && (stored.layout.is_empty() || stored.layout.bounds() != whole(&stored.storage.shape))
        {
            stored.storage.check_levels()?;
        }
        Ok(self.viewed(stored, dequantizes).tightened())
    }

    /// What a settled tensor's codes and operands are where nothing is stored, if that can be so.
    fn blank(&self) -> Result<Option<Blank>> {
        let storage = &self.stored().storage;
        let formula =
            storage.formula.as_ref().filter(|_| self.is_quantized() && storage.is_sparse());
        formula.map(|formula| blank(storage, formula)).transpose()
    }

    /// The gather of each operand of a settled tensor.
    fn operands(&self, blank: Option<&Blank>) -> Result<Option<Formula<Gather>>> {
        let Stored { contents, storage, .. } = self.stored();
        let gather = |role, operand: &StoredOperand| {
            let unstored = blank.and_then(|blank| blank.operands.get(role)).copied();
            let serves_all = operand.is_single()
                && unstored.map_or(Ok(true), |bits| {
                    operand.storage.first_value().map(|own| own == bits)
                })?;
            let (mut storage, layout): (Storage, Layout) = match serves_all {
                true => operand.everywhere(),
                false => (Storage::clone(&operand.storage), operand.layout()),
            };
            storage.fill = unstored.unwrap_or(0);
            let gather = Gather::new(Arc::new(storage), layout.described_by(&contents.descriptor));
            Ok(self.steps.iter().fold(gather, Gather::then))
        };
        let formula = storage.formula.as_ref().filter(|_| self.is_quantized());
        formula.map(|formula| formula.try_map(gather)).transpose()
    }
}
