//! Codes and operands on their way to a new layout, with nothing rounded again.
//!
//! The stored blocks of the target are known by then. Each part is written into them by the same
//! loop, and what no element reaches keeps the part's blank.

use num_integer::gcd;

use super::{Encoded, format, is_uniform, single};
use crate::{
    Buffer, Dense, Descriptor, Error, Formula, Grid, Operand, Result, Role,
    cpu::SharedOutput,
    format::bits,
    layout::{Columns, Layout, Points, count, grid_shape},
    plan::Gather,
    tensor::Parts,
};

/// The stored blocks of the target, in order.
pub(super) struct StoredBlocks {
    /// Their coordinates along the dimensions of the sparse levels and above.
    pub columns: Columns,
    pub len: usize,
}

impl StoredBlocks {
    /// The place of the block with the coordinates `wanted[..][entry]`. Neighbouring entries are
    /// mostly in one block or the next, so `hint` is tried first.
    fn find(&self, wanted: &[Vec<u64>], entry: usize, hint: usize) -> Option<usize> {
        let compare = |place: usize| {
            let own = self.columns.iter().map(|column| column[place]);
            own.cmp(wanted.iter().map(|column| column[entry]))
        };
        let (mut low, mut high) = (0, self.len);
        let mut guesses = [hint, hint + 1].into_iter();
        while low < high {
            let middle =
                guesses.find(|guess| (low..high).contains(guess)).unwrap_or(low.midpoint(high));
            match compare(middle) {
                std::cmp::Ordering::Less => low = middle + 1,
                std::cmp::Ordering::Equal => return Some(middle),
                std::cmp::Ordering::Greater => high = middle,
            }
        }
        None
    }
}

impl Encoded {
    /// Stores the codes and the operands of a quantized tensor in these `blocks`.
    pub(super) fn store_parts(&mut self, parts: &Parts, blocks: &StoredBlocks) -> Result<()> {
        let target = &self.descriptor;
        let operand = |_, operand: &Gather| {
            let storage = &operand.storage;
            if !storage.is_sparse() && count(&storage.shape) == 1 {
                let lane = single(storage.dtype, storage.first_value()?)?;
                return Ok(
                    Dense::from_lanes(Vec::new(), storage.declared, lane)?.into_grid(Vec::new())
                );
            }
            let group = stored_group(target, &operand.layout.grain());
            place(operand, target, blocks, &group).map(|placed| placed.into_grid(group))
        };
        let formula = parts.formula.as_ref().map(|formula| formula.try_map(operand)).transpose()?;
        let codes = place(&parts.elements, target, blocks, &vec![1; target.storage_shape.len()])?;
        self.put_dense(Dense { formula, ..codes })
    }

    /// Stores elements and operands that are already in stored order. Each block is one of the
    /// stored dimensions, unless one element serves the whole tensor.
    pub(super) fn put_dense(
        &mut self,
        Dense { element_type, values, formula, .. }: Dense,
    ) -> Result<()> {
        self.descriptor.value_type = element_type;
        self.put("values", element_type, values);
        let mut put = |role: Role, Grid { block, shape, dtype, data }: &Grid<Buffer>| {
            let is_single = count(shape) <= 1 || !dtype.is_packed() && is_uniform(data, *dtype);
            let data = match is_single {
                true if data.is_empty() => single(*dtype, 0)?,
                true => data.slice(0..dtype.bytes(1)),
                false => data.clone(),
            };
            self.put(role.name(), *dtype, data);
            Ok::<_, Error>(Operand { dtype: *dtype, block: (!is_single).then(|| block.clone()) })
        };
        let formula: Option<Formula<Operand>> =
            formula.map(|formula| formula.try_map(&mut put)).transpose()?;
        self.descriptor.quantization = formula;
        Ok(())
    }
}

/// A group of stored elements that lies within one stored block and one logical `block`.
pub(super) fn stored_group(target: &Descriptor, block: &[u64]) -> Vec<u64> {
    // Padding before an axis moves the edges of its logical blocks.
    let pad = |((extent, shown), &block): ((u64, std::ops::Range<u64>), &u64)| {
        let spans_axis = block >= shown.end - shown.start;
        (extent, if spans_axis { extent.max(1) } else { gcd(block, shown.start) })
    };
    let (shape, block): (Vec<u64>, Vec<u64>) =
        target.padded_axes().into_iter().zip(block).map(pad).unzip();
    let steps = format::to_stored_order(target);
    let mut group = steps.iter().fold(Layout::blocks(&shape, &block), Layout::then).grain();
    group[..target.tail_start()].fill(1);
    group
}

/// The way back: a logical block that lies within one stored `group`.
pub(super) fn logical_block(target: &Descriptor, group: &[u64]) -> Vec<u64> {
    Layout::blocks(&target.storage_shape, group).described_by(target).grain()
}

/// One element of `part` for each `group` of each stored block, as a list of the blocks' grids.
fn place(
    part: &Gather,
    target: &Descriptor,
    blocks: &StoredBlocks,
    group: &[u64],
) -> Result<Dense> {
    let (tail, dtype) = (target.tail_start(), part.dtype());
    let grid = grid_shape(&target.storage_shape[tail..], &group[tail..]);
    let (each, len) = (count(&grid) as usize, blocks.len * count(&grid) as usize);
    // All elements of a group are the same, so it is enough to visit one of each logical block.
    let visited = logical_block(target, group);
    let to_group =
        Layout::blocks(&target.storage_shape, group).described_by(target).sampled(&visited);
    let in_grid = Layout::identity(&grid).positions_in(&grid);
    let part = Gather { layout: part.layout.sampled(&visited), ..part.clone() };

    let lanes = Buffer::build(dtype.bytes(len) as u64, "the stored codes", |out| {
        bits::fill(out, part.storage.fill, dtype.bits());
        (len..out.len() * 8 / dtype.bits())
            .for_each(|spare| bits::set(out, dtype.bits(), spare, 0));
        let output = SharedOutput::new(out, dtype.bits());
        let write = |found: Points, elements: &Buffer| {
            let mut columns = to_group.to_stored(found.columns, found.sources.len());
            let places = in_grid.to_stored(columns.split_off(tail), found.sources.len()).remove(0);
            let mut hint = 0;
            let moves = found.sources.iter().enumerate().filter_map(|(entry, &source)| {
                hint = blocks.find(&columns, entry, hint)?;
                Some((source, hint * each + places[entry] as usize))
            });
            output.copy_runs(elements, 1, moves);
            Ok(())
        };
        part.entries(write).map(drop)
    })?;
    Dense::from_lanes(vec![len as u64], part.declared(), lanes)
}
