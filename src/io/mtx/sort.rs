//! Puts the entries of a file in order, with their values carried along.
//!
//! The general repair sorts positions, and then fetches each array's elements from all over memory.
//! That takes longer than parsing the text did.

use bytemuck::cast_slice;

use super::{body::Body, header::Header};
use crate::{
    Buffer, DType, Result,
    format::bits,
    storage::sort::{PIECE, sorted_from},
    system::{memory, parallel},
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
    let (mut rows, mut columns) =
        (memory::zeroed::<u32>(len as u64, WHAT)?, memory::zeroed::<u32>(len as u64, WHAT)?);
    let mut moved = memory::zeroed::<u64>(len as u64, WHAT)?;
    let parts = rows.chunks_mut(piece).zip(columns.chunks_mut(piece)).zip(moved.chunks_mut(piece));
    let differ = parallel::all(parts.enumerate(), |(k, ((rows, columns), moved))| {
        let own = &sorted[k * piece..];
        for ((row, column), [key, _]) in rows.iter_mut().zip(columns).zip(own) {
            (*row, *column) = ((key >> shift) as u32, (key & ((1 << shift) - 1)) as u32);
        }
        // A pattern has no values, and so never touches their pages.
        moved.iter_mut().zip(own).take(values.len()).for_each(|(place, entry)| *place = entry[1]);
        own.windows(2).take(piece).all(|pair| pair[0][0] != pair[1][0])
    });
    Ok(differ.then(|| [rows.into(), columns.into(), moved.into()]))
}
