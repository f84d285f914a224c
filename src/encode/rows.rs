//! The quick way from compressed rows to CSR, DCSR, CSC, BSR and COO. It sorts nothing.

use super::{Encoded, Job, columns::Passes, indices::Indices, levels};
use crate::{
    Descriptor, Level, Result,
    format::descriptor::{indices_name, pointers_name},
    io::{Scratch, Spool},
    layout::count,
    plan::Gather,
    rows::{Fibres, Rows},
};

/// What the rows become.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    /// Compressed rows, in blocks of this height and width.
    Rows([u64; 2]),
    /// Those rows that have entries, with a list of them.
    ListedRows,
    /// A list of coordinates in the order of the rows.
    Coordinates,
}

impl Form {
    /// Also gives whether the target's rows are those of the source, and not its columns.
    fn of(target: &Descriptor, rows: &Rows) -> Option<(Self, bool)> {
        let is_turned = target.transpose.as_deref() == Some(&[1, 0]);
        let keeps_order = is_turned == rows.is_turned;
        let mut shape = target.shape.clone();
        shape.rotate_left(is_turned.into());
        let is_plain = !target.reshapes();
        let form = match (&target.levels[..], &target.storage_shape[..]) {
            ([Level::Dense(1), Level::Sparse(1)], _) if is_plain => Some(Self::Rows([1, 1])),
            ([Level::Sparse(1), Level::Sparse(1)], _) if is_plain => Some(Self::ListedRows),
            ([Level::Sparse(2)], _) if is_plain => Some(Self::Coordinates),
            ([Level::Dense(1), Level::Sparse(1), ..], &[down, across, height, width]) => {
                let is_tiled = target.combine_dims.as_deref()? == [[0, 2], [1, 3]]
                    && target.split_dims.is_none();
                let starts_at_0 = target.slice.iter().flatten().all(|&[start, _]| start == 0);
                let is_tight =
                    [shape[0].div_ceil(height), shape[1].div_ceil(width)] == [down, across];
                let is_small = height.max(width) < 1 << 31 && target.tail_start() == 2;
                (keeps_order && is_tiled && starts_at_0 && is_tight && is_small)
                    .then_some(Self::Rows([height, width]))
            }
            _ => None,
        };
        Some((form?, keeps_order))
    }
}

impl Job<'_> {
    /// Stores the view's entries, unless they must go the general way. Says which.
    pub(super) fn store_rows(
        &self,
        gather: &Gather,
        fill: u128,
        encoded: &mut Encoded,
    ) -> Result<bool> {
        /// Counts or marks for so many columns cost nothing, however few entries there are.
        const FEW_COLUMNS: u64 = 1 << 16;
        let (target, dtype) = (&self.target, gather.dtype());
        let rows = gather.as_rows().filter(|_| !self.drops && !dtype.is_packed());
        let Some(((form, keeps_order), rows)) =
            rows.and_then(|rows| Some((Form::of(target, &rows)?, rows)))
        else {
            return Ok(false);
        };
        let (columns, stored) = (rows.shape()[1], gather.storage.stored_elements());
        let size = count(&target.storage_shape[2..]) as u64;
        let keeps_entries = size == 1 && keeps_order;
        let is_cheap = columns <= FEW_COLUMNS.max(stored) && !rows.jumps();
        if !(keeps_entries || is_cheap) || size > 1 && fill != 0 {
            return Ok(false);
        }
        levels::reserve(target)?;

        let passes = if keeps_order { None } else { Passes::choose(&rows, dtype, self.scratch)? };
        if !keeps_order && passes.is_none() {
            return Ok(false);
        }
        // For columns that are made all at once, a file would only be one more copy.
        let is_at_once = matches!(passes, Some(Passes::One(_)));
        let scratch = if is_at_once { &Scratch::default() } else { self.scratch };
        let array = |name, bound| Indices::new(name, self.index_types, bound, scratch);
        let bounds = [0, 1].map(|dim| target.storage_shape[dim] - 1);
        let mut outer = array(indices_name(0), bounds[0]);
        let mut pointers = array(pointers_name(1).unwrap_or_default(), gather.count() as u64);
        pointers.extend(&[0], |&start| start)?;
        let (mut inner, mut values) = (array(indices_name(1), bounds[1]), Spool::new(scratch));
        let (mut blocks, mut first_row) = (0, 0);
        let mut push = |fibres: Fibres| {
            let (starts, len) = (&fibres.pointers, fibres.indices.len() as u64 / 4);
            match form {
                Form::Coordinates => outer.extend_narrow(fibres.row_indices(first_row)?),
                Form::ListedRows => {
                    let listed = (0..starts.len() - 1).filter(|&row| starts[row] < starts[row + 1]);
                    let listed = Vec::from_iter(listed);
                    outer.extend(&listed, |&row| first_row + row as u64)?;
                    pointers.extend(&listed, |&row| blocks + starts[row + 1])
                }
                _ => pointers.extend(&starts[1..], |start| blocks + start),
            }?;
            (blocks, first_row) = (blocks + len, first_row + starts.len() as u64 - 1);
            inner.extend_narrow(fibres.indices)?;
            values.push(fibres.values, (len * size) as usize * dtype.bits())
        };

        if let Some(passes) = passes {
            passes.make_columns(&rows, dtype, scratch, &mut push)?;
        } else {
            let block_bytes = 4 + size.saturating_mul(dtype.bytes(1) as u64);
            let entries = scratch.band_bytes() / block_bytes;
            let block = if let Form::Rows(block) = form { block } else { [1, 1] };
            rows.for_each_band(entries, block[0], |_, band| {
                let fibres = if size > 1 { band.into_blocks(block) } else { band.into_fibres() };
                push(fibres?)
            })?;
        }
        if matches!(form, Form::ListedRows | Form::Coordinates) {
            outer.finish(bounds[0], encoded)?;
        }
        if form != Form::Coordinates {
            pointers.finish(blocks, encoded)?;
        }
        inner.finish(bounds[1], encoded)?;
        encoded.arrays.insert("values".into(), values.finish(dtype)?);
        encoded.descriptor.stored_values = blocks * size;
        Ok(true)
    }
}
