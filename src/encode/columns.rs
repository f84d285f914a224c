//! From rows to compressed columns, when memory does not hold them all.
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
    rows::{Fibres, Rows},
    storage::sort::cut,
};

/// Every band has a pointer for each column, so those of the first pass are this many times as large
/// as others.
const LARGER: u64 = 2;

/// The columns of each band of rows, in a file.
pub(super) struct ColumnBands {
    /// Each band's first row, and where its columns start in the arrays.
    bands: Vec<(u32, Vec<u64>)>,
    indices: Arc<dyn Array>,
    /// As bytes, of which a value has `size`.
    values: Arc<dyn Array>,
    size: usize,
}

impl ColumnBands {
    /// Whether `scratch` holds the pointers for a matrix whose entries take so many `bytes`.
    pub fn fit(scratch: &Scratch, columns: u64, bytes: u128) -> bool {
        let bands = bytes.div_ceil(u128::from(scratch.band_bytes()) * u128::from(LARGER));
        scratch.holds(bands.saturating_mul(u128::from(columns) * size_of::<u64>() as u128))
    }

    pub fn new(rows: &Rows, dtype: DType, scratch: &Scratch) -> Result<Self> {
        let (size, mut bands) = (dtype.bytes(1), Vec::new());
        let (mut indices, mut values) = (Spool::new(scratch), Spool::new(scratch));
        rows.for_each_band(LARGER * scratch.band_bytes() / (4 + size as u64), 1, |range, band| {
            let (mut own, before) = (band.into_columns()?, indices.len() / 4);
            own.pointers.iter_mut().for_each(|pointer| *pointer += before);
            bands.push((range.start as u32, own.pointers));
            let len = own.indices.len() / 4;
            indices.push(own.indices, 32 * len)?;
            values.push(own.values, 8 * size * len)
        })?;
        let (indices, values) = (indices.finish(DType::U32)?, values.finish(DType::U8)?);
        Ok(Self { bands, indices, values, size })
    }

    /// Gives `visit` all the columns in order, with about so many `entries` at a time.
    pub fn join(&self, entries: u64, mut visit: impl FnMut(Fibres) -> Result<()>) -> Result<()> {
        let mut starts = vec![0; self.bands[0].1.len()];
        for (_, own) in &self.bands {
            starts.iter_mut().zip(own).for_each(|(start, pointer)| *start += pointer - own[0]);
        }
        let mut first = 0;
        while first + 1 < starts.len() {
            let fitting = starts.partition_point(|&start| start <= starts[first] + entries) - 1;
            let end = fitting.max(first + 1);
            let pointers = Vec::from_iter(starts[first..=end].iter().map(|at| at - starts[first]));
            let indices = self.joined(first..end, &pointers, true)?;
            let values = self.joined(first..end, &pointers, false)?;
            visit(Fibres { pointers, indices, values })?;
            first = end;
        }
        Ok(())
    }

    /// The indices or the values of some `columns`, which start at these `pointers` in the result.
    fn joined(&self, columns: Range<usize>, pointers: &[u64], of_indices: bool) -> Result<Buffer> {
        let (array, size) = if of_indices { (&self.indices, 4) } else { (&self.values, self.size) };
        let each = (size / array.dtype().bytes(1)) as u64;
        let read = |(_, own): &(u32, Vec<u64>)| {
            array.read(own[columns.start] * each..own[columns.end] * each)
        };
        let parts = self.bands.par_iter().map(read).collect::<Result<Vec<_>>>()?;
        let bytes = |from: u64, to: u64| (to - from) as usize * size;
        let write = |(mut out, column): (&mut [u8], usize)| {
            for ((first_row, own), part) in self.bands.iter().zip(&parts) {
                let [start, end] = [column, column + 1].map(|k| bytes(own[columns.start], own[k]));
                let out = out.split_off_mut(..end - start).expect("the parts add up to the column");
                out.copy_from_slice(&part[start..end]);
                for row in out.as_chunks_mut().0.iter_mut().filter(|_| of_indices) {
                    *row = (u32::from_ne_bytes(*row) + first_row).to_ne_bytes();
                }
            }
        };
        Buffer::build(bytes(0, pointers[columns.len()]) as u64, "some columns", |out| {
            let outs = cut(out, pointers.windows(2).map(|pair| bytes(pair[0], pair[1])));
            outs.into_par_iter().zip(columns.clone()).for_each(write);
            Ok(())
        })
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
