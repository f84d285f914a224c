//! Rows that stay compressed. They are counted first, so that each is written straight to its place.

use super::{Band, PIECE_ENTRIES, READ_COST, Row};
use crate::{
    Buffer, DType, Result,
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

/// Where each row starts in a result, and that result's indices and values.
type Output<'a> = (&'a [u64], &'a SharedOutput<'a>, &'a SharedOutput<'a>);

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
            let (source, output) = (band.of.source, (pointers, indices, values));
            if band.of.are_as_stored() && !source.is_in_memory() {
                return band.read_as_stored(groups, output);
            } else if band.of.are_as_stored() && source.index_type().bits() == 32 {
                return band.copy_as_stored(groups, output);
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

    /// Copies rows that are in memory just as the result has them.
    fn copy_as_stored(
        &self,
        groups: Vec<&[Row]>,
        (pointers, indices, values): Output,
    ) -> Result<()> {
        self.for_each_span(groups, |positions, rows, _| {
            let span = self.of.source.read(positions, true)?;
            rows.iter().enumerate().try_for_each(|(k, row)| {
                let (start, len) =
                    (pointers[row.place as usize] as usize, self.of.length(row) as usize);
                let next = rows.get(k + 1).unwrap_or(row).positions.start;
                bits::with_bytes!(values.bits, N => {
                    // SAFETY: the pointers give each row a part of its own.
                    let rooms = unsafe { (indices.room(start, len), values.room(start, len)) };
                    span.copy_fibre::<N>((&row.positions, next), rooms.0, rooms.1)
                })
            })
        })
    }

    /// The same from a file. A *run* is rows that follow each other both there and in the result, and
    /// is read straight to its place.
    fn read_as_stored(
        &self,
        pieces: Vec<&[Row]>,
        (pointers, indices, values): Output,
    ) -> Result<()> {
        let (source, start) = (self.of.source, |row: &Row| pointers[row.place as usize] as usize);
        let goes_on = |[row, next]: &[Row; 2]| {
            (row.positions.end, row.place + 1) == (next.positions.start, next.place)
        };
        // Long runs get larger groups, of which every thread should still have several.
        let jumps = self.rows.array_windows().filter(|pair| !goes_on(pair)).count() as u64;
        let share =
            self.stored_entries() / (1 + jumps).max(8 * rayon::current_num_threads() as u64);
        let larger = || self.groups(RUN_ENTRIES.min(4 * share), 1, READ_COST);
        let groups = if share > PIECE_ENTRIES { larger() } else { pieces };
        self.for_each_span(groups, |positions, rows, spare| {
            if rows.array_windows().all(goes_on) {
                let (start, len) = (start(&rows[0]), (positions.end - positions.start) as usize);
                // SAFETY: the pointers give each row a part of its own.
                let out = unsafe { (indices.any_part(start, len), values.any_part(start, len)) };
                let fibres = rows.iter().map(|row| &row.positions);
                return source.read_run(
                    positions.start,
                    fibres,
                    bytemuck::cast_slice_mut(out.0),
                    out.1,
                );
            }
            let span = source.read(positions, true)?;
            rows.iter().try_for_each(|row| {
                let (columns, bytes) = span.entries(&row.positions, spare)?;
                // SAFETY: as above.
                unsafe {
                    indices.put(start(row), bytemuck::cast_slice(columns));
                    values.put(start(row), bytes);
                }
                Ok(())
            })
        })
    }
}
