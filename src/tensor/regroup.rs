//! The groups of a view of a tensor whose codes find their operands through a list.
//!
//! GPTQ's act-order gives columns to groups in any order, such as `[1, 0, 2, 0, 1, 2]`. No block
//! describes that, so on a grid each code would need operands of its own. The view keeps a list
//! instead. Columns `1..5` have the groups `[0, 2, 0, 1]`, which are renumbered in the order in which
//! they first occur: `[0, 1, 0, 2]`, with the operands of the view's columns 0, 1 and 3.

use std::collections::HashMap;

use super::{Origin, Tensor};
use crate::{
    Dense, Device, Result,
    layout::{IndexList, Layout, Step, count},
    plan::Gather,
};

/// The groups along one axis of a view.
pub(crate) struct Regrouped {
    pub axis: usize,
    /// The group of each coordinate.
    pub groups: Vec<u32>,
    /// The first coordinate of each group.
    pub firsts: Vec<u64>,
}

impl Tensor {
    /// Whether the view shows codes that are stored with a list of groups.
    pub(crate) fn has_listed_groups(&self) -> bool {
        let is_stored = matches!(*self.origin, Origin::Stored(_));
        is_stored && self.is_quantized() && self.descriptor().groups.is_some()
    }

    /// The view's list of groups, if one of its axes runs along the stored list and nothing else.
    pub(crate) fn regrouped(&self) -> Option<Regrouped> {
        let stored = Some(self.stored()).filter(|_| self.has_listed_groups())?;
        let (dim, list) = stored.storage.operands().find_map(|operand| operand.listed.clone())?;
        let (descriptor, shape) = (self.descriptor(), self.shape());
        let viewed = |is_kept: &dyn Fn(usize) -> bool| {
            let extents = descriptor.storage_shape.iter().enumerate();
            let block = Vec::from_iter(extents.map(|(k, &all)| if is_kept(k) { 1 } else { all }));
            let layout = Layout::blocks(&descriptor.storage_shape, &block).described_by(descriptor);
            self.steps.iter().fold(layout, Layout::then)
        };
        let moving = |layout: &Layout| {
            let grain = layout.grain();
            Vec::from_iter((0..shape.len()).filter(|&axis| grain[axis] < shape[axis]))
        };
        if count(shape) == 0 {
            return None;
        }
        let (along, across) = (viewed(&|k| k == dim), viewed(&|k| k != dim));
        let [axis] = moving(&along)[..] else { return None };
        if moving(&across).contains(&axis) || shape[axis] > list.len() {
            return None;
        }
        let len = shape[axis] as usize;
        let mut coordinates = vec![vec![0; len]; shape.len()];
        coordinates[axis] = (0..len as u64).collect();
        let (mut numbers, mut firsts) = (HashMap::new(), Vec::new());
        let places = along.to_stored(coordinates, len).swap_remove(dim);
        let groups = places.into_iter().zip(0..).map(|(place, coordinate)| {
            *numbers.entry(list.indices()[place as usize]).or_insert_with(|| {
                firsts.push(coordinate);
                firsts.len() as u32 - 1
            })
        });
        Some(Regrouped { axis, groups: groups.collect(), firsts })
    }

    /// The codes, with each operand on a grid that has one element for each group along their axis.
    pub(crate) fn to_dense_in(&self, Regrouped { axis, firsts, .. }: &Regrouped) -> Result<Dense> {
        let parts = self.parts(&Device::Cpu, true)?;
        let of_groups = Step::Take(*axis, IndexList::new(firsts.clone()));
        let grid = |_, operand: &Gather| {
            let operand = operand.clone().then(&of_groups);
            let mut block = operand.layout.grain();
            if count(&operand.storage.shape) > 1 {
                block[*axis] = 1;
            }
            let grid = operand.sampled(&block);
            Ok::<_, crate::Error>(Device::Cpu.to_dense(&grid)?.into_grid(block))
        };
        let formula = parts.formula.map(|formula| formula.try_map(grid)).transpose()?;
        Ok(Dense { formula, ..Device::Cpu.to_dense(&parts.elements)? })
    }
}
