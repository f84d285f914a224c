//! A few rows of the view as a small CSR, checked and in the view's type.

use std::ops::Range;

use super::{Row, Rows};
use crate::{
    DType, Number, Result, format::bits, plan::out_of_range, storage::Span, values::cast::cast,
};

/// Its memory serves again for the next rows that are read.
#[derive(Default)]
pub(super) struct Piece {
    /// Where each row ends among the entries.
    ends: Vec<usize>,
    columns: Vec<u32>,
    /// Words, so that they are aligned for any type.
    values: Vec<u64>,
    /// The bytes of one value, or 0 if they were not read.
    size: usize,
    /// For the indices of one fibre, and for the values on their way through a cast.
    spare: (Vec<u32>, Vec<u64>),
}

impl Rows<'_> {
    /// The stored elements of a row.
    pub(super) fn length(&self, row: &Row) -> u64 {
        (row.positions.end - row.positions.start) * self.source.block[1]
    }

    /// Whether the view has every stored column.
    pub(super) fn has_all_columns(&self) -> bool {
        self.shown.is_whole()
            && self.shape()[1] == self.gather.storage.shape[1] * self.source.block[1]
    }

    /// Groups `rows` that are near enough for one read, each group with the positions that it spans.
    pub(super) fn spans<'r>(
        &self,
        mut rows: &'r [Row],
    ) -> impl Iterator<Item = (Range<u64>, &'r [Row])> {
        let source = self.source;
        std::iter::from_fn(move || {
            let (mut span, mut len) = (rows.first()?.positions.clone(), 1);
            if source.is_in_memory() {
                (span, len) = (0..source.len(), rows.len());
            }
            while let Some(next) = rows.get(len).filter(|next| source.joins(&span, &next.positions))
            {
                (span.end, len) = (span.end.max(next.positions.end), len + 1);
            }
            Some((span, rows.split_off(..len)?))
        })
    }
}

impl Piece {
    pub fn columns(&self) -> &[u32] {
        &self.columns[..self.ends.last().copied().unwrap_or(0)]
    }

    pub fn values(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.values)[..self.columns().len() * self.size]
    }

    /// The entries of each row.
    pub fn rows(&self) -> impl Iterator<Item = Range<usize>> {
        self.ends.iter().scan(0, |start, &end| Some(std::mem::replace(start, end)..end))
    }

    pub fn read(&mut self, of: &Rows, rows: &[Row], with_values: bool) -> Result<()> {
        let dtype = of.gather.storage.dtype;
        let most = rows.iter().map(|row| of.length(row)).sum::<u64>() as usize;
        self.size = dtype.bytes(with_values.into());
        self.ends.clear();
        grow(&mut self.columns, most)?;
        grow(&mut self.values, (most * self.size).div_ceil(8))?;

        for (positions, near) in of.spans(rows) {
            let span = &of.source.read(positions, with_values)?;
            match with_values {
                true => bits::with_bytes!(dtype.bits(), N => self.append::<N>(of, span, near)),
                false => self.append::<0>(of, span, near),
            }?;
        }
        if with_values && dtype == DType::Bool {
            // In a file, any byte but 0 is true.
            let len = self.columns().len();
            let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut self.values);
            bytes[..len].iter_mut().for_each(|byte| *byte = (*byte).min(1));
        }
        let casts = of.gather.casts.iter().filter(|_| with_values);
        casts.into_iter().try_fold(dtype, |from, &to| self.cast([from, to]).map(|()| to)).map(drop)
    }

    /// Adds `rows`, which lie in `span` and have values of `N` bytes.
    fn append<const N: usize>(&mut self, of: &Rows, span: &Span, rows: &[Row]) -> Result<()> {
        let ([height, width], has_all) =
            (of.source.block.map(|n| n as usize), of.has_all_columns());
        let (first, last) = (of.shown.first, of.shown.first + of.shown.span - 1);
        let is_cut = !of.shown.is_whole() || width > 1 && !has_all;
        let (stored, all_values) =
            (&span.values[..], bytemuck::cast_slice_mut::<_, u8>(&mut self.values));
        let mut end = self.ends.last().copied().unwrap_or(0);
        for row in rows {
            let mut indices = span.fibre(&row.positions, &mut self.spare.0)?;
            let mut block = span.place(row.positions.start);
            if !has_all {
                let skipped = indices.partition_point(|&index| index < first / width as u32);
                let shown = indices.partition_point(|&index| index <= last / width as u32);
                (indices, block) = (&indices[skipped..shown], block + skipped);
            }
            let len = indices.len() * width;
            let (columns, values) =
                (&mut self.columns[end..][..len], &mut all_values[end * N..][..len * N]);
            if height * width == 1 {
                columns.iter_mut().zip(indices).for_each(|(column, index)| *column = index - first);
                values.copy_from_slice(&stored[block * N..][..len * N]);
            } else if len > 0 {
                let from = &stored[(block * height + row.line as usize) * width * N..];
                unfold::<N>(indices, from, [height, width], first, columns, values);
            }
            end += if is_cut { of.shown.keep::<N>(columns, values) } else { len };
            self.ends.push(end);
        }
        Ok(())
    }

    fn cast(&mut self, [from, to]: [DType; 2]) -> Result<()> {
        let (len, mut converted) = (self.columns().len(), std::mem::take(&mut self.spare.1));
        grow(&mut converted, to.bytes(len).div_ceil(8))?;
        let out = &mut bytemuck::cast_slice_mut(&mut converted)[..to.bytes(len)];
        let values: &[u8] = bytemuck::cast_slice(&self.values);
        if let Some(&index) = cast(values, len, [from, to], out).first() {
            let number = Number::decode(from, bits::get(values, from.bits(), index));
            return Err(out_of_range("the value", number, to));
        }
        (self.spare.1, self.size) = (std::mem::replace(&mut self.values, converted), to.bytes(1));
        Ok(())
    }
}

/// Makes room for `len` elements, and keeps none.
fn grow<T: bytemuck::Zeroable>(all: &mut Vec<T>, len: usize) -> Result<()> {
    if all.len() < len {
        *all = crate::system::memory::zeroed((len + len / 4) as u64, "a few rows")?;
    }
    Ok(())
}

/// One row of each block, as single entries. `stored` starts with that of the first block. Columns
/// are counted from `first`, and wrap around before it.
#[inline(always)]
fn unfold<const N: usize>(
    blocks: &[u32],
    stored: &[u8],
    [height, width]: [usize; 2],
    first: u32,
    columns: &mut [u32],
    values: &mut [u8],
) {
    #[inline(always)]
    fn of_width<const N: usize>(
        (blocks, stored, columns, values): (&[u32], &[u8], &mut [u32], &mut [u8]),
        [height, width]: [usize; 2],
        first: u32,
    ) {
        for (k, (columns, block)) in columns.chunks_exact_mut(width).zip(blocks).enumerate() {
            let left = (block * width as u32).wrapping_sub(first);
            columns.iter_mut().zip(0..).for_each(|(column, k)| *column = left.wrapping_add(k));
            values[k * width * N..][..width * N]
                .copy_from_slice(&stored[k * height * width * N..][..width * N]);
        }
    }
    // A short copy is several times as fast if its length is compiled in.
    let arrays = (blocks, stored, columns, values);
    match width {
        2 => of_width::<N>(arrays, [height, 2], first),
        3 => of_width::<N>(arrays, [height, 3], first),
        4 => of_width::<N>(arrays, [height, 4], first),
        _ => of_width::<N>(arrays, [height, width], first),
    }
}
