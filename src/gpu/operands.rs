//! The operands of a quantized tensor on the device, as tensors of their own.

use super::{GpuTensor, Shard, array::DeviceArray};
use crate::{
    Detail, Error, Formula, Operand, Quantization, Result, Role,
    layout::{Step, grid_shape},
    values::dequantize::common_group,
};

impl GpuTensor {
    /// The formula of a quantized tensor. Each operand has the coarsest block that the rules give
    /// within which all codes share one of its elements.
    pub fn formula(&self) -> Option<Quantization> {
        match &self.shards[..] {
            [only] => only.formula.as_ref().map(|formula| formula.map(|_, array| array.declared())),
            _ => self.formula_across_shards.clone(),
        }
    }

    /// A view of one operand's elements, on the grid of its block in the [`formula`](Self::formula).
    /// [`Role::Codes`] gives the tensor's own, without their formula.
    pub fn operand(&self, role: Role) -> Result<Self> {
        if role == Role::Codes {
            let plain = |shard: &Shard| Shard { formula: None, ..shard.clone() };
            let shards = self.shards.iter().map(plain).collect();
            return Ok(Self { shards, formula_across_shards: None, ..self.clone() });
        }
        let block = self.formula().and_then(|formula| formula.get(role)?.block.clone());
        let missing = || Error::request(format!("the tensor has no {}", role.name()));
        Ok(self.sampled(role, &block.ok_or_else(missing)?, false))
    }

    /// The coarsest block that the rules give within which all codes share a scale, if they have one.
    pub fn scale_block(&self) -> Option<Vec<u64>> {
        let formula = self.formula()?;
        let parts = formula.operations(Role::Scales).filter_map(|(_, _, part)| part.block.as_ref());
        let own = formula.get(Role::Scales)?.block.clone()?;
        Some(parts.fold(own, |block, other| common_group(&block, other, &self.shape)))
    }

    /// A view of the scales on the grid of `block`, which is [`scale_block`](Self::scale_block) or
    /// divides it. Scales that are quantized themselves come with their formula.
    pub fn scales(&self, block: &[u64]) -> Result<Self> {
        let coarsest =
            self.scale_block().ok_or_else(|| Error::request("the tensor has no scales"))?;
        let refines = |axis: usize| {
            block[axis] > 0
                && (coarsest[axis] >= self.shape[axis]
                    || coarsest[axis].is_multiple_of(block[axis]))
        };
        if block.len() != coarsest.len() || !(0..block.len()).all(refines) {
            let why = format!(
                "the scales change within blocks of {block:?}; their block is {coarsest:?}"
            );
            return Err(Error::request(why).with(Detail::Shape { shape: coarsest }));
        }
        let within =
            block.iter().zip(&self.shape).map(|(&block, &extent)| block.min(extent.max(1)));
        Ok(self.sampled(Role::Scales, &Vec::from_iter(within), true))
    }

    /// The element in this `role` for each `block` of codes, and its own formula if `with_formula`.
    fn sampled(&self, role: Role, block: &[u64], with_formula: bool) -> Self {
        // Each element comes from the shard that has the first code of its block.
        let sample = |shard: &Shard| {
            let corner = grid_shape(&shard.corner, block);
            let starts = |(axis, extent): (usize, u64)| {
                let skipped = corner[axis] * block[axis] - shard.corner[axis];
                (skipped < extent.max(1)).then_some(skipped..extent)
            };
            let region =
                shard.shape().into_iter().enumerate().map(starts).collect::<Option<_>>()?;
            let (formula, cut) = (shard.formula.as_ref()?, Step::Slice(region));
            let sample = |array: &DeviceArray| {
                let part = array.then(&cut);
                DeviceArray { layout: part.layout.sampled(block), ..part }
            };
            let nested = formula.nested(role).filter(|_| with_formula);
            let nested: Option<Formula<DeviceArray>> =
                nested.map(|nested| nested.map(|_, array| sample(array)));
            Some(Shard { corner, values: sample(formula.get(role)?), formula: nested })
        };
        let in_grid = |_, operand: &&Operand| Operand {
            dtype: operand.dtype,
            block: operand.block.as_ref().map(|own| grid_shape(own, block)),
        };
        let across = self.formula_across_shards.as_ref().and_then(|formula| formula.nested(role));
        Self {
            formula_across_shards: across
                .filter(|_| with_formula)
                .map(|nested| nested.map(in_grid)),
            shape: grid_shape(&self.shape, block),
            shards: self.shards.iter().filter_map(sample).collect(),
            ..self.clone()
        }
    }
}
