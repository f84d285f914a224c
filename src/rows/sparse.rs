//! Rows that stay compressed. They are counted first, so that each is written straight to its place.

use super::{Band, PIECE_ENTRIES, READ_COST, Row, fetched_ahead};
use crate::{
    Buffer, DType, Error, Result,
    cpu::SharedOutput,
    format::bits,
    storage::changed_meanwhile,
    system::{memory, parallel},
};

/// Rows that are read straight to their place come in groups of up to so many entries. Whole chunks of
/// a compressed file are then inflated there.
const RUN_ENTRIES: u64 = 1 << 19;

/// The arrays of CSR, CSC or BSR.
pub(crate) struct Fibres {
    pub pointers: Vec<u64>,
    /// As `uint32`s, each below 2^31.
    pub indices: Buffer,
    pub values: Buffer,
}

impl Fibres {
    /// Fibres of these `lengths`, whose blocks have `size` elements of `dtype`. `write` gets the
    /// pointers, the indices and the values.
    ///
    /// # Safety
    ///
    /// Unless `write` fails it must write all indices and values, and it reads none before.
    pub(super) unsafe fn build(
        lengths: impl IntoIterator<Item = u64>,
        (size, dtype): (u64, DType),
        write: impl FnOnce(&[u64], &SharedOutput, &SharedOutput) -> Result<()>,
    ) -> Result<Self> {
        let mut pointers = vec![0];
        pointers.extend(lengths.into_iter().scan(0, |end, length| {
            *end += length;
            Some(*end)
        }));
        let len = pointers[pointers.len() - 1];
        let bytes = u128::from(len) * u128::from(size) * dtype.bytes(1) as u128;
        memory::reserve(bytes + 4 * u128::from(len), "the stored values")?;
        let mut indices = None;
        let write_both = |values: &SharedOutput| {
            let write = |indices: &SharedOutput| write(&pointers, indices, values);
            // SAFETY: the caller writes all the indices.
            indices = Some(unsafe { SharedOutput::buffer((4 * len, 32), "the indices", write) }?);
            Ok(())
        };
        let size = (bytes as u64, dtype.bits());
        // SAFETY: and all the values.
        let values = unsafe { SharedOutput::buffer(size, "the stored values", write_both) }?;
        Ok(Self { pointers, indices: indices.expect("both were written"), values })
    }

    /// Each entry's fibre as a `uint32`, where the first fibre is number `first`.
    pub fn row_indices(&self, first: u64) -> Result<Buffer> {
        let mut rows = memory::zeroed::<u32>(self.indices.len() as u64 / 4, "the indices")?;
        self.for_each_row(&mut rows, |row, entries| entries.fill((first + row) as u32));
        Ok(rows.into())
    }

    /// Visits each fibre's number and its part of `entries`, on all cores.
    pub fn for_each_row(&self, entries: &mut [u32], visit: impl Fn(u64, &mut [u32]) + Sync) {
        const PIECE: usize = 1 << 19;
        parallel::for_each(entries.chunks_mut(PIECE).enumerate(), |(piece, mut rest)| {
            let mut at = (piece * PIECE) as u64;
            let first = self.pointers.partition_point(|&start| start <= at) - 1;
            for (row, &end) in (first as u64..).zip(&self.pointers[first + 1..]) {
                let len = rest.len().min((end - at) as usize);
                visit(row, rest.split_off_mut(..len).expect("no more than is left"));
                at = end;
                if rest.is_empty() {
                    break;
                }
            }
        });
    }
}

/// The entries of a row, from that with the least of these `columns` on.
fn rising_order(columns: &[u32]) -> Vec<usize> {
    let key = |(&column, entry): (&u32, u64)| u64::from(column) << 32 | entry;
    let mut keys = Vec::from_iter(columns.iter().zip(0..).map(key));
    keys.sort_unstable();
    keys.into_iter().map(|key| key as u32 as usize).collect()
}

impl Band<'_> {
    /// The rows as CSR.
    pub fn into_fibres(self) -> Result<Fibres> {
        let (band, mut lengths) = (self.in_stored_order(), Vec::new());
        let (groups, dtype) = (band.pieces(1), band.of.gather.dtype());
        lengths.extend(band.rows.iter().map(|row| band.of.length(row)));
        if !band.of.has_all_columns() {
            let parts =
                crate::storage::sort::cut(&mut lengths, groups.iter().map(|rows| rows.len()));
            band.visit(
                groups.iter().copied().zip(parts).collect(),
                false,
                || (),
                |_, piece, lengths, ()| {
                    lengths
                        .iter_mut()
                        .zip(piece.rows())
                        .for_each(|(length, row)| *length = row.len() as u64);
                    Ok(())
                },
            )?;
        }
        let mut by_place = vec![0; lengths.len()];
        band.rows
            .iter()
            .zip(lengths)
            .for_each(|(row, length)| by_place[row.place as usize] = length);

        let write = |pointers: &[u64], indices: &SharedOutput, values: &SharedOutput| {
            if band.of.are_as_stored() {
                return band.copy_as_stored(groups, pointers, indices, values);
            }
            band.for_each_row(groups, |place, columns, bytes| {
                let [start, end] = [place, place + 1].map(|k| pointers[k as usize] as usize);
                if end - start != columns.len() {
                    return Err(changed_meanwhile());
                }
                if band.of.shown.is_shuffled() {
                    let order = rising_order(columns);
                    let moves = || order.iter().copied().zip(start..);
                    indices.copy_runs(bytemuck::cast_slice(columns), 1, moves());
                    values.copy_runs(bytes, 1, moves());
                    return Ok(());
                }
                // SAFETY: the pointers give each row a part of its own.
                unsafe {
                    indices.put(start, bytemuck::cast_slice(columns));
                    values.put(start, bytes);
                }
                Ok(())
            })
        };
        // SAFETY: each row is written, with the length that was counted.
        unsafe { Fibres::build(by_place, (1, dtype), write) }
    }

    /// Writes rows that are as they are stored, each where the `pointers` say.
    fn copy_as_stored<'r>(
        &'r self,
        mut groups: Vec<&'r [Row]>,
        pointers: &[u64],
        indices: &SharedOutput,
        values: &SharedOutput,
    ) -> Result<()> {
        let (source, start) = (self.of.source, |row: &Row| pointers[row.place as usize] as usize);
        let goes_on = |[row, next]: &[Row; 2]| {
            (row.positions.end, row.place + 1) == (next.positions.start, next.place)
        };
        // Only long runs are worth it, and every thread should still have several groups.
        let jumps = self.rows.array_windows().filter(|pair| !goes_on(pair)).count() as u64;
        let share =
            self.stored_entries() / (1 + jumps).max(8 * rayon::current_num_threads() as u64);
        if !source.is_in_memory() && share > PIECE_ENTRIES {
            groups = self.groups(RUN_ENTRIES.min(4 * share), 1, READ_COST);
        }
        self.for_each_span(groups, |positions, rows, spare| {
            let is_run = !source.is_in_memory() && rows.array_windows().all(goes_on);
            let span = source.read(positions.clone(), !is_run)?;
            // SAFETY: the pointers give each row a part of its own, here and below.
            let mut put_indices = |row: &Row| unsafe {
                let columns = span.fibre(&row.positions, spare)?;
                indices.put(start(row), bytemuck::cast_slice(columns));
                Ok::<_, Error>(())
            };
            if is_run {
                rows.iter().try_for_each(put_indices)?;
                // SAFETY: as above.
                let out = unsafe { values.any_part(start(&rows[0]), span.place(positions.end)) };
                return source.read_values_into(positions.start, out);
            }
            fetched_ahead(&span, rows).try_for_each(|row| {
                let (start, len) = (start(row), self.of.length(row) as usize);
                if source.index_type().bits() != 32 {
                    let own = &span.values[span.place(row.positions.start) * values.bits / 8..];
                    // SAFETY: as above.
                    unsafe { values.put(start, &own[..len * values.bits / 8]) };
                    return put_indices(row);
                }
                bits::with_bytes!(values.bits, N => {
                    // SAFETY: as above.
                    let rooms = unsafe { (indices.room(start, len), values.room(start, len)) };
                    span.copy_fibre::<N>(&row.positions, rooms.0, rooms.1)
                })
            })
        })
    }
}
