//! Puts the entries of a file in order, with their values carried along.
//!
//! The general repair sorts positions, and then fetches each array's elements from all over memory.
//! That takes longer than parsing the text did.

use bytemuck::cast_slice;
use rayon::prelude::*;

use super::{body::Body, header::Header};
use crate::{
    Buffer, DType, Result,
    format::bits,
    storage::sort::{PIECE, sorted_from},
    system::memory,
};

/// The rows, the columns and the values, by rows. `None` if an entry is listed twice, or if the file
/// has wider numbers than most.
pub(super) fn without_duplicates(header: &Header, body: &Body) -> Result<Option<[Buffer; 3]>> {
    const WHAT: &str = "the matrix's entries";
    if header.index_type().bits() != 32 || header.dtype == DType::C128 {
        return Ok(None);
    }
    let [rows, columns]: [&[u32]; 2] = body.indices.each_ref().map(|bytes| cast_slice(bytes));
    let values: &[u64] = if body.values.is_empty() { &[] } else { cast_slice(&body.values) };
    let [row_bits, shift] = header.shape.map(bits::to_count);
    let entry = |k: usize| {
        [u64::from(rows[k]) << shift | u64::from(columns[k]), values.get(k).copied().unwrap_or(0)]
    };
    // A small piece stays in the cache between being made and being dealt.
    let (len, piece) = (rows.len(), PIECE / 16);
    let show = |k: usize, visit: &mut dyn FnMut(&[[u64; 2]])| {
        visit(&Vec::from_iter((k * piece..len.min((k + 1) * piece)).map(entry)));
    };
    let sorted = sorted_from(len, (len.div_ceil(piece), &show), 0..row_bits + shift)?;
    if sorted.par_windows(2).with_min_len(PIECE).any(|pair| pair[0][0] == pair[1][0]) {
        return Ok(None);
    }
    let (mut rows, mut columns) =
        (memory::with_capacity(len as u64, WHAT)?, memory::with_capacity(len as u64, WHAT)?);
    let indices = |[key, _]: &[u64; 2]| ((key >> shift) as u32, (key & ((1 << shift) - 1)) as u32);
    sorted.par_iter().map(indices).unzip_into_vecs(&mut rows, &mut columns);
    let mut moved = memory::with_capacity(values.len() as u64, WHAT)?;
    sorted[..values.len()].par_iter().map(|&[_, value]| value).collect_into_vec(&mut moved);
    Ok(Some([rows.into(), columns.into(), moved.into()]))
}
