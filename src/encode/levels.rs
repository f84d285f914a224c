//! From the sorted blocks to pointers and indices.

use std::{borrow::Cow, ops::Range};

use rayon::prelude::*;

use super::Encoded;
use crate::{
    Buffer, DType, Descriptor, Error, Result,
    format::{
        bits,
        descriptor::{indices_name, pointers_name, sparse_dims},
    },
    layout::{bytes, count},
    storage::{
        keys::Keys,
        sort::{Entry, digit},
    },
    system::memory,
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

/// Stores the sparse levels, from the last one up. `nodes` has an entry under each of its positions.
pub(super) fn store<E: Entry>(
    encoded: &mut Encoded,
    keys: &Keys,
    mut nodes: Cow<[E]>,
    wanted: &[(String, DType)],
) -> Result<()> {
    let shape = encoded.descriptor.storage_shape.clone();
    let mut levels: Vec<_> = sparse_dims(&encoded.descriptor.levels).collect();
    let mut put = |name: String, dtype, data| {
        encoded.put(&name, dtype, data);
        let types = encoded.descriptor.index_types.iter_mut();
        types.filter(|(known, _)| *known == name).for_each(|(_, known)| *known = dtype);
    };
    while let Some(dims) = levels.pop() {
        for dim in dims.clone() {
            let (name, index) = (indices_name(dim), |node: &E| keys.coordinate(node.key(), dim));
            let largest = || nodes.par_iter().map(index).max().unwrap_or(0);
            let dtype = index_type(&name, wanted, shape[dim].saturating_sub(1), largest);
            let indices = match keys.field(dim).map(digit) {
                Some(field) => narrowed(&nodes, dtype, move |node| field(node) as u64),
                None => narrowed(&nodes, dtype, index),
            };
            put(name, dtype, indices?);
        }
        if let Some(name) = pointers_name(dims.start) {
            let len = nodes.len() as u64;
            let dtype = index_type(&name, wanted, len, || len);
            let dense = levels.last().map_or(0, |above| above.end)..dims.start;
            put(name, dtype, pointers(keys, &mut nodes, &shape, dense, dtype)?);
        }
    }
    Ok(())
}

/// The type of the wanted array that is most like `name` if it fits, or else 32 or 64 bits.
/// No number is above `bound`.
fn index_type(
    name: &str,
    wanted: &[(String, DType)],
    bound: u64,
    largest: impl Fn() -> u64,
) -> DType {
    let holds = |dtype: DType, number: u64| {
        u128::from(number) >> (dtype.bits() - usize::from(dtype.is_signed_integer())) == 0
    };
    let kind = name.trim_end_matches(|c: char| c.is_ascii_digit());
    let nearest = wanted.iter().max_by_key(|(other, _)| (other == name, other.starts_with(kind)));
    let fits =
        |&dtype: &DType| dtype.is_index() && (holds(dtype, bound) || holds(dtype, largest()));
    let fallback = if holds(DType::I32, bound) { DType::I32 } else { DType::I64 };
    nearest.map(|&(_, dtype)| dtype).filter(fits).unwrap_or(fallback)
}

fn narrowed<E: Entry>(
    nodes: &[E],
    dtype: DType,
    index: impl Fn(&E) -> u64 + Copy + Sync,
) -> Result<Buffer> {
    fn write<E, const N: usize>(out: &mut [u8], nodes: &[E], index: impl Fn(&E) -> u64) {
        for (bytes, node) in out.as_chunks_mut::<N>().0.iter_mut().zip(nodes) {
            bytes.copy_from_slice(&u128::from(index(node)).to_le_bytes()[..N]);
        }
    }
    Buffer::build(dtype.bytes(nodes.len()) as u64, "the indices", |out| {
        let pieces = out.par_chunks_mut(dtype.bytes(PIECE)).zip(nodes.par_chunks(PIECE));
        pieces.for_each(
            |(out, nodes)| bits::with_bytes!(dtype.bits(), N => write::<E, N>(out, nodes, index)),
        );
        Ok(())
    })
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
    (0..nodes.len().div_ceil(PIECE)).into_par_iter().flat_map_iter(starts_in).collect()
}

/// The pointers into `nodes`, a level that follows the `dense` dimensions. Leaves the nodes of the
/// sparse level above those.
fn pointers<E: Entry>(
    keys: &Keys,
    nodes: &mut Cow<[E]>,
    shape: &[u64],
    dense: Range<usize>,
    dtype: DType,
) -> Result<Buffer> {
    let fibres = fibre_starts(keys, nodes, dense.end);
    let mut above: Vec<E> = fibres.iter().map(|&start| nodes[start]).collect();
    above.dedup_by(|a, b| keys.agree(a.key(), b.key(), dense.start));
    let roots = if dense.start == 0 { 1 } else { above.len() as u128 };
    let parents = count(&shape[dense.clone()]).saturating_mul(roots);
    reserve_pointers(parents, dense.end)?;
    let pointers =
        Buffer::build(dtype.bytes(parents as usize + 1) as u64, "the pointers", |out| {
            let (mut owner, mut written) = (0, 0);
            let mut point = |last: usize, start: usize| {
                (written..=last).for_each(|k| bits::set(out, dtype.bits(), k, start as u128));
                written = last + 1;
            };
            for &start in &fibres {
                owner += u64::from(!keys.agree(
                    above[owner as usize].key(),
                    nodes[start].key(),
                    dense.start,
                ));
                let step =
                    |outer, dim| outer * shape[dim] + keys.coordinate(nodes[start].key(), dim);
                point(dense.clone().fold(owner, step) as usize, start);
            }
            point(parents as usize, nodes.len());
            Ok(())
        })?;
    *nodes = above.into();
    Ok(pointers)
}
