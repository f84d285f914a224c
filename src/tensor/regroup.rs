//! The groups of a view of a tensor whose codes find their operands through a list.
//!
//! GPTQ's act-order gives columns to groups in any order, such as `[1, 0, 2, 0, 1, 2]`. No block
//! describes that, so on a grid each code would need operands of its own. The view keeps a list
//! instead. Columns `1..5` have the groups `[0, 2, 0, 1]`, which are renumbered in the order in which
//! they first occur: `[0, 1, 0, 2]`, with the operands of the view's columns 0, 1 and 3.
//!
//! A view that cuts blocks into small parts has the same trouble. From column 1 on, groups of 128 leave
//! blocks of 1, so a large tensor gets a list then too.

use std::collections::HashMap;

use num_integer::gcd;

use super::{Origin, Tensor};
use crate::{
    Dense, Device, Operand, Result,
    layout::{IndexList, Layout, Step, bytes, count, grid_shape},
    plan::Gather,
};

/// Other readers are likelier to know blocks than lists, so a list must save this much at least.
const LEAST_SAVED_BYTES: u128 = 64 << 10;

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

    /// Whether it is stored with a list whose groups are mixed, and not only of unequal lengths.
    #[cfg(feature = "safetensors")]
    pub(crate) fn is_in_act_order(&self) -> bool {
        self.has_listed_groups() && !self.regrouped().is_some_and(|found| found.groups.is_sorted())
    }

    /// The view's list of groups, if it is stored with one, or is much smaller with one.
    pub(crate) fn regrouped(&self) -> Option<Regrouped> {
        let (Origin::Stored(stored), true) = (&*self.origin, self.is_quantized()) else {
            return None;
        };
        let (storage, shape) = (&stored.storage, self.shape());
        if let Some((dim, list)) = storage.operands().find_map(|operand| operand.listed.clone()) {
            return self.groups_along(dim, |place| list.indices()[place as usize]);
        }
        if storage.is_sparse() {
            return None;
        }
        let formula = self.formula().ok().flatten()?;
        // The bytes of all operands, on their grids or with so many elements along one axis.
        let size = |listed: Option<&Regrouped>| -> u128 {
            let one = |(_, operand): (_, &Operand)| {
                let mut grid = grid_shape(shape, operand.block.as_deref()?);
                listed.into_iter().for_each(|found| grid[found.axis] = found.firsts.len() as u64);
                Some(bytes(&grid, operand.dtype))
            };
            formula.operands().filter_map(one).fold(0, u128::saturating_add)
        };
        let enough = LEAST_SAVED_BYTES.max(bytes(shape, self.element_type()) / 4);
        let most = size(None).checked_sub(enough)?;
        let by_blocks = |dim: usize| {
            let groups = storage.operands().map(|operand| operand.group[dim]);
            let side = groups.filter(|&side| side < storage.shape[dim]).reduce(gcd)?;
            let found = self.groups_along(dim, |place| place / side)?;
            Some((size(Some(&found)).saturating_add(size_of_val(&found.groups[..]) as u128), found))
        };
        let (size, best) = (0..storage.shape.len()).filter_map(by_blocks).min_by_key(|it| it.0)?;
        (size <= most).then_some(best)
    }

    /// The groups of the axis that runs along stored dimension `dim` and nothing else, if one does.
    /// `group_of` gives that of each stored coordinate.
    fn groups_along(&self, dim: usize, group_of: impl Fn(u64) -> u64) -> Option<Regrouped> {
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
        if moving(&across).contains(&axis) || shape[axis] > descriptor.storage_shape[dim] {
            return None;
        }
        let len = shape[axis] as usize;
        let mut coordinates = vec![vec![0; len]; shape.len()];
        coordinates[axis] = (0..len as u64).collect();
        let (mut numbers, mut firsts) = (HashMap::new(), Vec::new());
        let places = along.to_stored(coordinates, len).swap_remove(dim);
        let groups = places.into_iter().zip(0..).map(|(place, coordinate)| {
            *numbers.entry(group_of(place)).or_insert_with(|| {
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
