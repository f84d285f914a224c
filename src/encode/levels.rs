//! From the sorted blocks, a band at a time, to pointers and indices.

use std::{borrow::Cow, ops::Range};

use super::{Encoded, Job, indices::Indices};
use crate::{
    Descriptor, Error, Result,
    format::descriptor::{indices_name, pointers_name, sparse_dims},
    layout::{bytes, count},
    storage::{
        keys::Keys,
        sort::{Entry, digit},
    },
    system::{memory, parallel},
};

const PIECE: usize = 1 << 15;

/// Refuses a layout whose outer dense levels alone are too large, before any work.
pub(super) fn reserve(target: &Descriptor) -> Result<()> {
    let shape = &target.storage_shape;
    match sparse_dims(&target.levels).next() {
        Some(dims) => reserve_pointers(count(&shape[..dims.start]), dims.start),
        // Packed values take a byte each at first.
        None => {
            memory::reserve(bytes(shape, target.value_type).max(count(shape)), "the dense tensor")
        }
    }
}

fn reserve_pointers(parents: u128, dim: usize) -> Result<()> {
    memory::reserve(parents.saturating_mul(4), &format!("`pointers_to_{dim}`")).map_err(|error| {
        Error::too_large(format!("{error}; a layout with no dense level, such as COO, needs none"))
    })
}

/// The sparse levels of the target, while they are built.
pub(super) struct Levels<'a> {
    keys: &'a Keys,
    shape: &'a [u64],
    /// From the last one up.
    levels: Vec<Level>,
    /// The key of the last block so far. A band may end within a fibre.
    last: Option<u64>,
}

struct Level {
    dims: Range<usize>,
    /// The dense dimensions between it and the sparse level above.
    dense: Range<usize>,
    indices: Vec<Indices>,
    pointers: Option<Indices>,
    /// So far: its positions, those of the sparse level above, and the pointers that are written.
    positions: u64,
    owners: u64,
    written: u64,
}

impl<'a> Levels<'a> {
    /// For at most so many `blocks`.
    pub fn new(job: &'a Job, keys: &'a Keys, blocks: u64) -> Self {
        let (shape, mut above) = (&job.target.storage_shape, 0);
        let array = |name, bound| Indices::new(name, job.index_types, bound, job.scratch);
        let level = |dims: Range<usize>| Level {
            dense: std::mem::replace(&mut above, dims.end)..dims.start,
            indices: dims
                .clone()
                .map(|dim| array(indices_name(dim), shape[dim].saturating_sub(1)))
                .collect(),
            pointers: pointers_name(dims.start).map(|name| array(name, blocks)),
            dims,
            positions: 0,
            owners: 0,
            written: 0,
        };
        let mut levels = Vec::from_iter(sparse_dims(&job.target.levels).map(level));
        levels.reverse();
        Self { keys, shape, levels, last: None }
    }

    /// Adds blocks. `nodes` has an entry of each.
    pub fn push<E: Entry>(&mut self, mut nodes: Cow<[E]>) -> Result<()> {
        let (keys, shape) = (self.keys, self.shape);
        let before = self.last;
        self.last = nodes.last().map(|node| node.key()).or(before);
        for level in &mut self.levels {
            for (dim, array) in level.dims.clone().zip(&mut level.indices) {
                match keys.field(dim).map(digit::<E>) {
                    Some(field) => array.extend(&nodes, move |node| field(node) as u64),
                    None => array.extend(&nodes, |node| keys.coordinate(node.key(), dim)),
                }?;
            }
            let mut above = Vec::new();
            if level.pointers.is_some() {
                let (dense, mut last) = (level.dense.clone(), before);
                for start in fibre_starts(keys, &nodes, dense.end) {
                    let key = nodes[start].key();
                    if last.replace(key).is_none_or(|last| !keys.agree(last, key, dense.start)) {
                        above.push(nodes[start]);
                        level.owners += 1;
                        reserve_pointers(level.parents(shape), dense.end)?;
                    }
                    let step = |outer, dim| outer * shape[dim] + keys.coordinate(key, dim);
                    let parent = dense.clone().fold(level.owners - 1, step);
                    level.point(parent, level.positions + start as u64)?;
                }
            }
            level.positions += nodes.len() as u64;
            nodes = above.into();
        }
        Ok(())
    }

    pub fn finish(self, encoded: &mut Encoded) -> Result<()> {
        for mut level in self.levels {
            level.point(level.parents(self.shape) as u64, level.positions)?;
            for (dim, array) in level.dims.zip(level.indices) {
                array.finish(self.shape[dim].saturating_sub(1), encoded)?;
            }
            level.pointers.map_or(Ok(()), |array| array.finish(level.positions, encoded))?;
        }
        Ok(())
    }
}

impl Level {
    /// The fibres, as far as the level above is known.
    fn parents(&self, shape: &[u64]) -> u128 {
        let roots = if self.dense.start == 0 { 1 } else { self.owners };
        count(&shape[self.dense.clone()]).saturating_mul(roots.into())
    }

    /// Lets the fibre of `parent` begin at `start`, and the empty ones before it too. One that began
    /// in an earlier band stays as it is.
    fn point(&mut self, parent: u64, start: u64) -> Result<()> {
        let Some(pointers) = &mut self.pointers else { return Ok(()) };
        let new = parent + 1 - std::mem::replace(&mut self.written, parent + 1);
        pointers.repeat(start, new)
    }
}

/// The first of each run of nodes that agree before `dim`.
fn fibre_starts<E: Entry>(keys: &Keys, nodes: &[E], dim: usize) -> Vec<usize> {
    const STRIDE: usize = 16;
    let differ = |a: usize, b: usize| !keys.agree(nodes[a].key(), nodes[b].key(), dim);
    let starts_in = |piece: usize| {
        let (mut starts, end) = (Vec::new(), nodes.len().min((piece + 1) * PIECE));
        for first in (piece * PIECE..end).step_by(STRIDE) {
            // The nodes are sorted, so between two that agree no run starts.
            let last = end.min(first + STRIDE) - 1;
            if first == 0 || differ(first - 1, last) {
                starts.extend((first..=last).filter(|&k| k == 0 || differ(k - 1, k)));
            }
        }
        starts
    };
    parallel::map(0..nodes.len().div_ceil(PIECE), starts_in).concat()
}
