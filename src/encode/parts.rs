//! Codes and operands on their way to a new layout, with nothing rounded again.
//!
//! The stored blocks of the target are known by then. Each part is written into them by the same
//! loop, and what no element reaches keeps the part's blank.

use std::ops::Range;

use num_integer::gcd;

use super::{Encoded, format, single};
use crate::{
    Buffer, Dense, Descriptor, Formula, Result, Role,
    cpu::SharedOutput,
    format::{array::MemoryArray, bits},
    io::{Scratch, Spool},
    layout::{Columns, Layout, Points, Region, count, grid_shape, whole},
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
    /// A box of the tensor that holds all the blocks.
    fn logical_bounds(&self, target: &Descriptor) -> Region {
        let layout = Layout::identity(&target.storage_shape).described_by(target);
        let Some(stage) = layout.single_stage().filter(|_| !layout.is_empty()) else {
            return whole(&target.shape);
        };
        let [firsts, lasts] = [false, true].map(|last| {
            let all = Points { columns: self.columns.clone(), sources: (0..self.len).collect() };
            stage.locate_corners(all, &vec![last; target.shape.len()]).columns
        });
        let range = |(firsts, lasts): (&Vec<u64>, &Vec<u64>)| {
            let ends = firsts.iter().min().zip(lasts.iter().max());
            ends.map_or(0..0, |(&first, &last)| first..last + 1)
        };
        firsts.iter().zip(&lasts).map(range).collect()
    }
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

/// The codes and the operands of a quantized tensor, while their blocks come a band at a time.
pub(super) struct PartSpools<'a> {
    target: &'a Descriptor,
    formula: Option<&'a Formula<Gather>>,
    /// The codes, and then each operand that is more than one element, with its stored group.
    parts: Vec<(Role, &'a Gather, Vec<u64>, Spool)>,
}

impl<'a> PartSpools<'a> {
    pub fn new(parts: &'a Parts, target: &'a Descriptor, scratch: &Scratch) -> Self {
        let codes = (Role::Codes, &parts.elements, vec![1; target.storage_shape.len()]);
        let operands = parts.formula.iter().flat_map(Formula::operands);
        let operands = operands
            .filter(|(_, part)| part.storage.is_sparse() || count(&part.storage.shape) != 1)
            .map(|(role, part)| (role, part, stored_group(target, &part.layout.grain())));
        let spooled = |(role, part, group)| (role, part, group, Spool::new(scratch));
        let all = [codes].into_iter().chain(operands).map(spooled).collect();
        Self { target, formula: parts.formula.as_ref(), parts: all }
    }

    pub fn push(&mut self, blocks: &StoredBlocks) -> Result<()> {
        let around = blocks.logical_bounds(self.target);
        self.parts.iter_mut().try_for_each(|(_, part, group, spool)| {
            let placed = place(part, self.target, (blocks, &around), group)?;
            spool.push(placed.values, placed.shape[0] as usize * placed.element_type.bits())
        })
    }

    pub fn finish(self, encoded: &mut Encoded) -> Result<()> {
        let (tail, shape) = (self.target.tail_start(), &self.target.storage_shape);
        let blocks = u128::from(encoded.descriptor.stored_values) / count(&shape[tail..]).max(1);
        let mut parts = self.parts.into_iter().peekable();
        let (_, codes, _, spool) = parts.next().expect("the codes come first");
        encoded.descriptor.value_type = codes.declared();
        encoded.arrays.insert("values".into(), spool.finish(codes.declared())?);
        let put = |role, part: &Gather| {
            let (storage, dtype) = (&part.storage, part.declared());
            let Some((_, _, group, spool)) = parts.next_if(|(next, ..)| *next == role) else {
                let lane = single(storage.dtype, storage.first_value()?)?;
                let only = Dense::from_lanes(Vec::new(), dtype, lane)?.values;
                return encoded.put_operand(
                    role,
                    (dtype, 1),
                    &[],
                    MemoryArray::shared(dtype, only),
                );
            };
            let len = blocks * count(grid_shape(&shape[tail..], &group[tail..]));
            encoded.put_operand(role, (dtype, len), &group, spool.finish(dtype)?)
        };
        encoded.descriptor.quantization = self.formula.map(|all| all.try_map(put)).transpose()?;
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

/// One element of `part` for each `group` of each stored block, as a list of the blocks' grids. The
/// blocks lie within the box `around`.
fn place(
    part: &Gather,
    target: &Descriptor,
    (blocks, around): (&StoredBlocks, &Region),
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
    let sampled =
        |(range, &block): (&Range<u64>, &u64)| range.start / block..range.end.div_ceil(block);
    let window = Vec::from_iter(around.iter().zip(&visited).map(sampled));
    let (part, to_group) = (part.sampled(&visited).window(&window), to_group.window(&window));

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
        part.entries(&write).map(drop)
    })?;
    Dense::from_lanes(vec![len as u64], part.declared(), lanes)
}
