//! Rows made dense.

use super::{PIECE_ENTRIES, Rows};
use crate::{Result, cpu::SharedOutput, format::bits};

/// The rows of a band, whose list then takes a few tens of MiB.
const BAND_ROWS: u64 = 1 << 19;
/// Filling this many elements takes about as long as placing one entry.
const ELEMENTS_PER_ENTRY: u64 = 32;

impl Rows<'_> {
    /// Writes the rows, one after the other. With a `fill`, each gets that first, just before its
    /// entries and so within the cache. Otherwise the output must hold it already.
    pub fn write_dense(&self, output: &SharedOutput, fill: Option<u128>) -> Result<()> {
        let ([rows, columns], width) = (self.shape(), output.bits);
        for first in (0..rows).step_by(BAND_ROWS as usize) {
            let band = self.band(first..rows.min(first + BAND_ROWS))?.in_stored_order();
            let most = (PIECE_ENTRIES * ELEMENTS_PER_ENTRY / columns).max(1) as usize;
            let groups = band.pieces(1).into_iter().flat_map(|rows| rows.chunks(most));
            band.visit(groups.map(|rows| (rows, ())).collect(), true, || (), |rows, piece, (), ()| {
                for (row, entries) in rows.iter().zip(piece.rows()) {
                    let start = (first + u64::from(row.place)) * columns;
                    // SAFETY: each row of the output has one place in the bands.
                    let out = unsafe { output.part(start as usize, columns as usize) };
                    match fill {
                        Some(0) => out.fill(0),
                        Some(fill) => bits::fill(out, fill, width),
                        None => {}
                    }
                    let (columns, values) = (&piece.columns()[entries.clone()], piece.values());
                    bits::with_bytes!(width, N => {
                        let (out, values) = (out.as_chunks_mut::<N>().0, values.as_chunks::<N>().0);
                        for (&column, value) in columns.iter().zip(&values[entries]) {
                            out[column as usize] = *value;
                        }
                    });
                }
                Ok(())
            })?;
        }
        Ok(())
    }
}
