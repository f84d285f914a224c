//! From the keys of the blocks to pointers and indices.

use std::ops::Range;

use rayon::prelude::*;

use super::{Encoded, keys::Keys};
use crate::{
    Buffer, DType, Descriptor, Error, Result, bits, descriptor::sparse_dims, layout::count, memory,
};

const PIECE: usize = 1 << 15;

/// Refuses a layout whose outer dense levels alone are too large, before any work.
pub(super) fn reserve(target: &Descriptor) -> Result<()> {
    let shape = &target.storage_shape;
    match sparse_dims(&target.levels).next() {
        Some(dims) => reserve_pointers(count(&shape[..dims.start]), dims.start),
        None => {
            let bytes = count(shape).saturating_mul(target.value_type.bytes(1) as u128);
            memory::reserve(bytes, "the dense tensor")
        }
    }
}

fn reserve_pointers(parents: u128, dim: usize) -> Result<()> {
    memory::reserve(parents.saturating_mul(4), &format!("`pointers_to_{dim}`")).map_err(|error| {
        Error::TooLarge(format!("{error}; a layout with no dense level, such as COO, needs none"))
    })
}

/// Stores the sparse levels, from the last one up. `nodes` has a key under each of its positions.
pub(super) fn store(
    encoded: &mut Encoded,
    keys: &Keys,
    mut nodes: Vec<u64>,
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
            let (name, index) = (format!("indices_{dim}"), |&key: &u64| keys.coordinate(key, dim));
            let largest = || nodes.par_iter().map(index).max().unwrap_or(0);
            let dtype = index_type(&name, wanted, shape[dim].saturating_sub(1), largest);
            put(name, dtype, narrowed(&nodes, dtype, index)?);
        }
        if dims.start > 0 {
            let (name, len) = (format!("pointers_to_{}", dims.start), nodes.len() as u64);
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

fn narrowed(nodes: &[u64], dtype: DType, index: impl Fn(&u64) -> u64 + Sync) -> Result<Buffer> {
    fn write<const N: usize>(out: &mut [u8], nodes: &[u64], index: impl Fn(&u64) -> u64) {
        for (bytes, node) in out.as_chunks_mut::<N>().0.iter_mut().zip(nodes) {
            bytes.copy_from_slice(&index(node).to_le_bytes()[..N]);
        }
    }
    Buffer::build(dtype.bytes(nodes.len()) as u64, "the indices", |out| {
        let pieces = out.par_chunks_mut(dtype.bytes(PIECE)).zip(nodes.par_chunks(PIECE));
        pieces.for_each(|(out, nodes)| match dtype.bits() {
            8 => write::<1>(out, nodes, &index),
            16 => write::<2>(out, nodes, &index),
            32 => write::<4>(out, nodes, &index),
            _ => write::<8>(out, nodes, &index),
        });
        Ok(())
    })
}

/// The pointers into `nodes`, a level that follows the `dense` dimensions. Leaves the nodes of the
/// sparse level above those.
fn pointers(
    keys: &Keys,
    nodes: &mut Vec<u64>,
    shape: &[u64],
    dense: Range<usize>,
    dtype: DType,
) -> Result<Buffer> {
    let starts_in = |piece: usize| {
        let starts = |&k: &usize| k == 0 || !keys.agree(nodes[k - 1], nodes[k], dense.end);
        (piece * PIECE..nodes.len().min((piece + 1) * PIECE)).filter(starts)
    };
    let fibres: Vec<usize> =
        (0..nodes.len().div_ceil(PIECE)).into_par_iter().flat_map_iter(starts_in).collect();
    let mut above: Vec<u64> = fibres.iter().map(|&start| nodes[start]).collect();
    above.dedup_by(|a, b| keys.agree(*a, *b, dense.start));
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
                owner += u64::from(!keys.agree(above[owner as usize], nodes[start], dense.start));
                let step = |outer, dim| outer * shape[dim] + keys.coordinate(nodes[start], dim);
                point(dense.clone().fold(owner, step) as usize, start);
            }
            point(parents as usize, nodes.len());
            Ok(())
        })?;
    *nodes = above;
    Ok(pointers)
}
