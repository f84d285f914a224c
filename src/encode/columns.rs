//! From rows to compressed columns, in two passes if memory does not hold them all.
//!
//! The first pass turns each band of rows into columns of its own, and writes those to a file. The
//! second takes a few columns at a time, and joins their parts. If column 0 has the rows `[1]` in a band
//! that starts at row 0, and `[0, 2]` in one that starts at row 4, it gets `[1, 4, 6]`.

use std::{ops::Range, sync::Arc};

use rayon::prelude::*;

use crate::{
    Buffer, DType, Result,
    format::array::Array,
    io::{Scratch, Spool},
    rows::{Band, Fibres, Rows},
    storage::sort::cut,
    system::parallel,
};

/// Every band has a pointer for each column, so those of the first pass are this many times as large
/// as others.
const LARGER: u64 = 2;

/// How often the entries are moved on their way to columns.
pub(super) enum Passes<'a> {
    /// Once, from this band of all the rows.
    One(Band<'a>),
    Two,
}

impl<'a> Passes<'a> {
    /// The fewest passes that `scratch` has the memory for. With none, the entries must be sorted.
    pub fn choose(rows: &'a Rows, dtype: DType, scratch: &Scratch) -> Result<Option<Self>> {
        /// What a row takes in the list of rows, or a column in the threads' counts.
        const LISTED_BYTES: u128 = 64;
        let [row_count, columns] = rows.shape();
        // If the list of rows fits, so does any one column.
        if !scratch.holds(u128::from(row_count + columns) * LISTED_BYTES) {
            return Ok(None);
        }
        let all = rows.band(0..row_count)?;
        let bytes = |entries: u64| u128::from(entries) * u128::from(entry_bytes(dtype));
        if scratch.holds(bytes(all.stored_entries())) {
            return Ok(Some(Self::One(all)));
        }
        let bands =
            bytes(all.cost()).div_ceil(u128::from(scratch.band_bytes()) * u128::from(LARGER));
        let pointers = bands.saturating_mul(u128::from(columns) * size_of::<u64>() as u128);
        Ok(scratch.holds(pointers).then_some(Self::Two))
    }

    /// Gives `visit` all the columns in order, some at a time.
    pub fn make_columns(
        self,
        rows: &Rows,
        dtype: DType,
        scratch: &Scratch,
        mut visit: impl FnMut(Fibres) -> Result<()>,
    ) -> Result<()> {
        match self {
            Self::One(all) => visit(all.into_columns()?),
            Self::Two => ColumnBands::new(rows, dtype, scratch)?
                .join(scratch.band_bytes() / entry_bytes(dtype), visit),
        }
    }
}

/// An index and a value.
fn entry_bytes(dtype: DType) -> u64 {
    4 + dtype.bytes(1) as u64
}

/// The columns of each band of rows, in a file.
struct ColumnBands {
    /// Each band's first row, and where its columns start in the arrays.
    bands: Vec<(u32, Vec<u64>)>,
    indices: Arc<dyn Array>,
    /// As bytes, of which a value has `size`.
    values: Arc<dyn Array>,
    size: usize,
}

impl ColumnBands {
    fn new(rows: &Rows, dtype: DType, scratch: &Scratch) -> Result<Self> {
        let (size, mut bands) = (dtype.bytes(1), Vec::new());
        let (mut indices, mut values) = (Spool::new(scratch), Spool::new(scratch));
        rows.for_each_band(
            LARGER * scratch.band_bytes() / entry_bytes(dtype),
            1,
            |range, band| {
                let (mut own, before) = (band.into_columns()?, indices.len() / 4);
                own.pointers.iter_mut().for_each(|pointer| *pointer += before);
                bands.push((range.start as u32, own.pointers));
                let len = own.indices.len() / 4;
                indices.push(own.indices, 32 * len)?;
                values.push(own.values, 8 * size * len)
            },
        )?;
        let (indices, values) = (indices.finish(DType::U32)?, values.finish(DType::U8)?);
        Ok(Self { bands, indices, values, size })
    }

    /// Gives `visit` all the columns in order, with about so many `entries` at a time.
    fn join(&self, entries: u64, mut visit: impl FnMut(Fibres) -> Result<()>) -> Result<()> {
        let mut starts = vec![0; self.bands[0].1.len()];
        for (_, own) in &self.bands {
            starts.iter_mut().zip(own).for_each(|(start, pointer)| *start += pointer - own[0]);
        }
        let mut first = 0;
        while first + 1 < starts.len() {
            let fitting = starts.partition_point(|&start| start <= starts[first] + entries) - 1;
            let end = fitting.max(first + 1);
            let pointers = Vec::from_iter(starts[first..=end].iter().map(|at| at - starts[first]));
            let indices = self.joined((&*self.indices, 4), first..end, &pointers, count_from)?;
            let values =
                self.joined((&*self.values, self.size), first..end, &pointers, |_, _| ())?;
            visit(Fibres { pointers, indices, values })?;
            first = end;
        }
        Ok(())
    }

    /// The part of an array, whose entries have `size` bytes, for some `columns`. These start at
    /// `pointers` in the result. `adjust` gets each band's part of a column, with the band's first row.
    fn joined(
        &self,
        (array, size): (&dyn Array, usize),
        columns: Range<usize>,
        pointers: &[u64],
        adjust: impl Fn(&mut [u8], u32) + Sync,
    ) -> Result<Buffer> {
        let each = (size / array.dtype().bytes(1)) as u64;
        let read = |(_, own): &(u32, Vec<u64>)| {
            array.read(own[columns.start] * each..own[columns.end] * each)
        };
        let parts = parallel::try_map(&self.bands, read)?;
        let bytes = |from: u64, to: u64| (to - from) as usize * size;
        let write = |(mut out, column): (&mut [u8], usize)| {
            for ((first_row, own), part) in self.bands.iter().zip(&parts) {
                let [start, end] = [column, column + 1].map(|k| bytes(own[columns.start], own[k]));
                let out = out.split_off_mut(..end - start).expect("the parts add up to the column");
                out.copy_from_slice(&part[start..end]);
                adjust(out, *first_row);
            }
        };
        Buffer::build(bytes(0, pointers[columns.len()]) as u64, "some columns", |out| {
            let outs = cut(out, pointers.windows(2).map(|pair| bytes(pair[0], pair[1])));
            outs.into_par_iter().zip(columns.clone()).for_each(write);
            Ok(())
        })
    }
}

/// Turns a band's own row numbers into those of the matrix.
fn count_from(rows: &mut [u8], first_row: u32) {
    for row in rows.as_chunks_mut().0 {
        *row = (u32::from_ne_bytes(*row) + first_row).to_ne_bytes();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Device, Tensor};

    #[test]
    fn the_example() -> Result<()> {
        let (pointers, indices) = (vec![0, 0, 1, 1, 1, 2, 3, 4], vec![0, 0, 1, 0]);
        let matrix = Tensor::from_csr([7, 2], pointers, indices, vec![1_u8, 2, 3, 4])?;
        let (gather, folder) = (matrix.values(&Device::Cpu)?, tempfile::tempdir().unwrap());
        let scratch = Scratch::beside(&folder.path().join("out"), Some(8 * 120));
        let all = ColumnBands::new(&gather.as_rows().expect("CSR has rows"), DType::U8, &scratch)?;
        assert_eq!(Vec::from_iter(all.bands.iter().map(|(first_row, _)| *first_row)), [0, 4]);
        let mut columns = Vec::new();
        all.join(1, |one| {
            columns.push((bytemuck::pod_collect_to_vec(&one.indices), one.values.to_vec()));
            Ok(())
        })?;
        assert_eq!(columns, [(vec![1_u32, 4, 6], vec![1, 2, 4]), (vec![5], vec![3])]);
        Ok(())
    }
}
