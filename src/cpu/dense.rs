//! From the output to dense storage: each thread looks up and copies the runs of its part of the output.

use super::{SharedOutput, transpose::Squares};
use crate::{
    Buffer, Result, Strided,
    layout::{Layout, Program, Region, bands, corner, count, extents, position, row_major, whole},
    plan::Gather,
    storage::Batch,
    system::{parallel, watch},
};

/// The part of the output that one thread reads and writes at a time, within its cache.
const PART_BYTES: u64 = 1 << 20;
/// The box around a view is loose if it has over this many times the view's elements.
const LOOSE: u128 = 4;
/// With a longer stride, each element of a row lies in another memory line of the source.
const NEAR_STRIDE: isize = 16;
/// Rows are then copied in strips of this many columns, whose lines are still cached for the next row.
const STRIP: u64 = 32;

/// Rows of fewer elements are copied by columns.
const SHORT_ROW: u64 = 8;

/// Whether the stored values can be looked up where they are, with nothing to read or convert.
fn is_at_hand(gather: &Gather) -> bool {
    gather.storage.values().in_memory().is_some()
        && !gather.layers().iter().any(|layer| layer.converts())
}

/// Whether a view of dense storage is neighbouring values in their order.
pub(super) fn is_one_run(gather: &Gather) -> bool {
    gather.is_whole_box() && gather.layout.positions_in(&gather.storage.shape).is_contiguous()
}

/// The view's bytes, if they lie in memory just so.
pub(super) fn as_stored(gather: &Gather) -> Result<Option<Buffer>> {
    let has_bytes =
        !gather.storage.is_sparse() && !gather.dtype().is_packed() && gather.count() > 0;
    let is_so = has_bytes && is_at_hand(gather) && is_one_run(gather);
    is_so.then(|| gather.layers()[0].slices()?.read()).transpose()
}

/// The elements of the box around the view.
fn box_size(gather: &Gather) -> u128 {
    count(extents(&gather.layout.bounds()))
}

/// Whether [`gather`], which reads the box around each band, would read or hold far too much. That
/// is so if the view skips long gaps, or if its bands are each spread over a large box.
pub(super) fn reads_in_vain(gather: &Gather) -> bool {
    let is_spread = || {
        let shuffled = gather.layout.lists().next().is_some();
        box_size(gather) > gather.across_band().into()
            && (shuffled || box_size(gather) / LOOSE > gather.count())
            && !gather.follows_stored_order(gather.elements_in(PART_BYTES))
    };
    !is_at_hand(gather)
        && (gather.layers().iter().any(|layer| layer.select().skips()) || is_spread())
}

pub(super) fn gather(gather: &Gather, output: &SharedOutput) -> Result<()> {
    let (shape, part) = (gather.shape(), gather.elements_in(PART_BYTES));
    let band = |band: &Region| {
        copy_window(&gather.window(band), position(corner(band), &shape) as usize, output)
    };
    if !gather.follows_stored_order(part) {
        if in_stripes(gather, output)? {
            return Ok(());
        }
        return bands(&shape, gather.across_band(), &[]).try_for_each(|region| band(&region));
    }
    // A step makes the box around a part larger, so the part shrinks until its box fits the cache.
    let spread = if is_at_hand(gather) { 1 } else { box_size(gather) / LOOSE / gather.count() };
    let smaller = (u128::from(part) / spread.max(1)).max(1) as u64;
    let part = if smaller < part && gather.follows_stored_order(smaller) { smaller } else { part };
    parallel::try_for_each(bands(&shape, part, &[]), |region| band(&region))
}

/// Writes a transpose whose values must be read or computed, unless the view is something else. A stripe
/// of its columns is a few stored rows, so each is read once, and is still cached when it is turned.
fn in_stripes(gather: &Gather, output: &SharedOutput) -> Result<bool> {
    const LEAST_WIDTH: u64 = 64;
    /// A stripe of short columns is wider, or else planning it would take longer than copying it.
    const LEAST_ELEMENTS: u64 = 1 << 16;
    let shape = gather.shape();
    let last = shape.len() - 1;
    let width = LEAST_ELEMENTS.div_ceil(count(&shape[..last]) as u64).next_multiple_of(LEAST_WIDTH);
    let stripe = |left: u64| {
        let mut region = whole(&shape);
        region[last] = left..shape[last].min(left + width);
        gather.window(&region)
    };
    if is_at_hand(gather) || gather.mirror.is_some() {
        return Ok(false);
    }
    let (first, threads) = (stripe(0), rayon::current_num_threads() as u128);
    let most = (u128::from(gather.across_band()) / threads).min(2 * first.count());
    let all = gather.layout.positions_in_bounds().strided_view().and_then(Squares::of);
    let Some(all) = all.filter(|_| box_size(&first) <= most) else { return Ok(false) };
    let copy = |number: u64| {
        watch::checkpoint()?;
        let (window, start) = (stripe(number * width), (number * width) as usize);
        let (values, positions) = window.layers()[0].dense_values()?;
        let Some(view) = positions.strided_view() else { return Ok(false) };
        all.part(view).copy(&values, (start, &row_major(&shape)), output);
        Ok(true)
    };
    parallel::try_map(0..shape[last].div_ceil(width), copy).map(|copied| !copied.contains(&false))
}

/// Writes a band from element `start` of the output on. The stored triangle covers its mirror.
fn copy_window(window: &Gather, start: usize, output: &SharedOutput) -> Result<()> {
    let shape = window.shape();
    // Values that are computed in the output's own order need no copy on their way there.
    let is_computed = window.dequantizes || !window.casts.is_empty();
    if is_computed && output.is_aligned() && window.is_whole_box() {
        let (layer, bounds) = (window.layers()[0], window.layout.bounds());
        let convert = |batch: Batch| {
            let corner = batch.tail.iter().zip(&bounds).map(|(part, all)| part.start - all.start);
            let first = start + position(corner, &extents(&bounds)) as usize;
            // SAFETY: each thread has its own band of the output, and each batch its own part of that.
            layer.convert_into(&batch, unsafe { output.part(first, batch.elements()) })
        };
        return layer.walk(convert).map(drop);
    }
    for layer in window.layers() {
        let (values, positions) = layer.dense_values()?;
        let triangle = window.triangle().filter(|_| !layer.mirrored);
        let view = positions.clone().coalesced(false).strided_view();
        let pitches = view.as_ref().map(|view| row_major(&view.shape)).unwrap_or_default();
        if let (Some(transpose), None) = (view.and_then(Squares::of), &triangle) {
            transpose.copy(&values, (start, &pitches), output);
            continue;
        }
        let copy = |part: Region| -> Result<()> {
            watch::checkpoint()?;
            let (start, own) =
                (start + position(corner(&part), &shape) as usize, positions.window(&part));
            match &triangle {
                Some(triangle) => {
                    copy_triangle(&values, &own, &triangle.window(&part), start, output)
                }
                None => copy_runs(&values, own, start, output),
            }
            Ok(())
        };
        parallel::try_for_each(bands(&shape, window.elements_in(PART_BYTES), &[]), copy)?;
    }
    Ok(())
}

/// Calls `visit` with the coordinates of each row of `shape`, and the position of its first element.
fn for_each_row(shape: &[u64], mut visit: impl FnMut(&mut [u64], usize)) {
    let last = shape.len() - 1;
    let mut coordinates = vec![0; shape.len()];
    for row in 0..count(&shape[..last]) as usize {
        visit(&mut coordinates, row * shape[last] as usize);
        if let Some(axis) = (0..last).rfind(|&axis| coordinates[axis] + 1 < shape[axis]) {
            coordinates[axis] += 1;
            coordinates[axis + 1..].fill(0);
        }
    }
}

fn copy_runs(values: &[u8], positions: Layout, start: usize, output: &SharedOutput) {
    let positions = positions.coalesced(false);
    let (shape, program) = (positions.shape(), positions.program());
    if program.step.is_none() && shape.len() > 1 && positions.rows_are_alike() {
        return copy_listed_columns(values, &shape, &program, start, output);
    }
    if let Some(view) = positions.strided_view().filter(has_short_rows) {
        return copy_short_rows(values, &view, start, output);
    }
    let (last, stride) = (shape.len() - 1, program.step.map_or(0, |(_, stride)| stride as isize));
    let strip = if stride.abs() > NEAR_STRIDE && last > 0 { STRIP } else { shape[last] };
    let mut registers = Vec::new();
    for left in (0..shape[last]).step_by(strip as usize) {
        let right = (left + strip).min(shape[last]);
        for_each_row(&shape, |coordinates, row| {
            coordinates[last] = left;
            while coordinates[last] < right {
                let (from, run) = program.run(coordinates, &mut registers);
                let (from, to) = (from as usize, start + row + coordinates[last] as usize);
                let run = run.min(right - coordinates[last]) as usize;
                // SAFETY: each thread has its own band of the output.
                unsafe { output.copy_strided(values, from, stride, to, run) };
                coordinates[last] += run as u64;
            }
        });
    }
}

/// Whether rows are so short, as the colours of a pixel are, that finding each would be all the work.
fn has_short_rows(view: &Strided) -> bool {
    matches!(view.shape[..], [.., rows, ..SHORT_ROW] if rows >= SHORT_ROW)
}

/// Copies each matrix of the last two axes a column at a time.
fn copy_short_rows(values: &[u8], view: &Strided, start: usize, output: &SharedOutput) {
    let (Strided { shape, strides, offset }, last) = (view, view.shape.len() - 1);
    let (rows, width) = (shape[last - 1] as usize, shape[last] as usize);
    for_each_row(&shape[..last], |coordinates, first_row| {
        let distances = coordinates.iter().zip(strides).map(|(&x, stride)| x as i64 * stride);
        let corner = *offset as i64 + distances.sum::<i64>();
        for column in 0..width {
            let (from, to) =
                (corner + column as i64 * strides[last], start + first_row * width + column);
            let pair =
                |row: usize| ((from + row as i64 * strides[last - 1]) as usize, to + row * width);
            output.copy_runs(values, 1, (0..rows).map(pair));
        }
    });
}

/// Copies rows that have no runs, but all the same distances between their elements, as after a take
/// of columns. The program then runs once for each column and once for each row.
fn copy_listed_columns(
    values: &[u8],
    shape: &[u64],
    program: &Program,
    start: usize,
    output: &SharedOutput,
) {
    let (last, mut registers) = (shape.len() - 1, Vec::new());
    let mut position = |coordinates: &[u64]| program.run(coordinates, &mut registers).0 as usize;
    let mut coordinates = vec![0; shape.len()];
    let first = position(&coordinates);
    let distance = |column| {
        coordinates[last] = column;
        position(&coordinates).wrapping_sub(first)
    };
    let distances: Vec<usize> = (0..shape[last]).map(distance).collect();
    for_each_row(shape, |coordinates, row| {
        let from = position(coordinates);
        let sources = distances.iter().map(|&distance| from.wrapping_add(distance));
        output.copy_runs(values, 1, sources.zip(start + row..));
    });
}

/// Copies only the elements for which `triangle` is not negative.
fn copy_triangle(
    values: &[u8],
    positions: &Layout,
    triangle: &Layout,
    start: usize,
    output: &SharedOutput,
) {
    let flat = |layout: &Layout| layout.flattened(1).program();
    let (len, positions, triangle) =
        (count(positions.shape()) as u64, flat(positions), flat(triangle));
    let [stride, slope] =
        [&positions, &triangle].map(|program| program.step.map_or(0, |(_, stride)| stride));
    let (mut registers, mut done) = (Vec::new(), 0);
    while done < len {
        let (from, run) = positions.run(&[0, done], &mut registers);
        let (side, same) = triangle.run(&[0, done], &mut registers);
        let run = run.min(same).min(len - done) as i64;
        let stored = (0..run).filter(|k| side as i64 + k * slope >= 0);
        output.copy_runs(
            values,
            1,
            stored
                .map(|k| ((from as i64 + k * stride) as usize, start + done as usize + k as usize)),
        );
        done += run as u64;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Device, Tensor, layout::tests::slice};

    #[test]
    fn only_neighbouring_rows_are_as_stored() -> Result<()> {
        let counting =
            Tensor::from_ndarray(ndarray::Array1::from_iter(0..6_u8))?.reshape([3, 2])?;
        let bytes = |text| -> Result<_> {
            let gather = counting.view(&slice(text))?.values(&Device::Cpu)?;
            Ok(as_stored(&gather)?.map(|bytes| bytes.to_vec()))
        };
        assert_eq!(bytes("1:")?, Some(vec![2, 3, 4, 5]));
        assert_eq!([bytes("::2")?, bytes("::-1")?, bytes(":,1:")?], [None, None, None]);
        Ok(())
    }
}
