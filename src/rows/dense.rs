//! Rows made dense.

use std::mem::MaybeUninit;

use super::{PIECE_ENTRIES, Rows};
use crate::{
    Result, cpu::SharedOutput, format::bits, plan::Gather, system::simd::write_past_cache,
};

/// The rows of a band, whose list then takes a few tens of MiB.
const BAND_ROWS: u64 = 1 << 19;
/// Filling this many elements takes about as long as placing one entry.
const ELEMENTS_PER_ENTRY: u64 = 32;

/// An output this large does not stay in the cache, and rows this long are worth writing past it.
const UNCACHED_BYTES: u64 = 32 << 20;
const LONG_ROW_BYTES: u64 = 4 << 10;

impl Gather {
    /// The view as rows, if [`Rows::write_dense`] is the quickest way to make it dense.
    pub fn as_dense_rows(&self) -> Option<Rows<'_>> {
        let suits = |rows: &Rows| !rows.is_turned && rows.has_entries();
        self.as_rows().filter(suits).filter(|_| !self.dtype().is_packed())
    }
}

impl Rows<'_> {
    /// Writes the rows, one after the other. With a `fill`, each gets that first, just before its
    /// entries and so within the cache. Otherwise the output must hold it already.
    pub fn write_dense(&self, output: &SharedOutput, fill: Option<u128>) -> Result<()> {
        let ([rows, columns], width) = (self.shape(), output.bits);
        let row_bytes = columns * width as u64 / 8;
        let is_uncached = rows * row_bytes >= UNCACHED_BYTES && row_bytes >= LONG_ROW_BYTES;
        let uncached_fill = fill.filter(|_| is_uncached && !self.shown.is_shuffled());
        for first in (0..rows).step_by(BAND_ROWS as usize) {
            let band = self.band(first..rows.min(first + BAND_ROWS))?.in_stored_order();
            let most = (PIECE_ENTRIES * ELEMENTS_PER_ENTRY / columns).max(1) as usize;
            let groups = band.pieces(1).into_iter().flat_map(|rows| rows.chunks(most));
            band.for_each_row(groups.collect(), |place, indices, values| {
                let (start, len) = (((first + place) * columns) as usize, columns as usize);
                if let Some(fill) = uncached_fill {
                    bits::with_bytes!(width, N => {
                        // SAFETY: each row of the output has one place in the bands.
                        write_in_tiles::<N>(unsafe { output.room(start, len) }, fill, indices, values);
                    });
                    return Ok(());
                }
                // SAFETY: each row of the output has one place in the bands.
                let out = unsafe {
                    if fill.is_some() {
                        output.zeroed_part(start, len)
                    } else {
                        output.part(start, len)
                    }
                };
                if let Some(fill @ 1..) = fill {
                    bits::fill(out, fill, width);
                }
                bits::with_bytes!(width, N => {
                    let out = out.as_chunks_mut::<N>().0;
                    for (&column, value) in indices.iter().zip(values.as_chunks::<N>().0) {
                        out[column as usize] = *value;
                    }
                });
                Ok(())
            })?;
        }
        Ok(())
    }
}

/// Writes a row with these rising `indices`, and the `fill` between them.
fn write_in_tiles<const N: usize>(
    out: &mut [MaybeUninit<[u8; N]>],
    fill: u128,
    mut indices: &[u32],
    values: &[u8],
) {
    let mut values = values.as_chunks::<N>().0;
    write_past_cache(out, |first, tile| {
        match fill {
            0 => tile.as_flattened_mut().fill(0),
            _ => bits::fill(tile.as_flattened_mut(), fill, 8 * N),
        }
        let mut placed = 0;
        for (&column, value) in indices.iter().zip(values) {
            let Some(element) = tile.get_mut(column as usize - first) else { break };
            (*element, placed) = (*value, placed + 1);
        }
        (indices, values) = (&indices[placed..], &values[placed..]);
    });
}
