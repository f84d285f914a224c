//! Dense storage: each thread copies the runs of its part of the output.

use rayon::prelude::*;

use super::{ACROSS_BAND_BITS, Output, transpose::Transpose};
use crate::{
    Result,
    layout::{Layout, Region, bands, corner, count, position},
    plan::Gather,
};

const PART_BITS: u64 = 8 << 20;

pub(super) fn gather(gather: &Gather, output: &Output) -> Result<()> {
    let (shape, bits) = (gather.shape(), gather.dtype().bits() as u64);
    let band = |band: &Region| {
        copy_window(&gather.window(band), position(corner(band), &shape) as usize, output)
    };
    match gather.follows_stored_order(PART_BITS / bits) {
        true => for_each(bands(&shape, PART_BITS / bits, &[]).collect(), band),
        false => bands(&shape, ACROSS_BAND_BITS / bits, &[]).try_for_each(|region| band(&region)),
    }
}

/// A small job starts no threads.
fn for_each(
    regions: Vec<Region>,
    work: impl Fn(&Region) -> Result<()> + Sync + Send,
) -> Result<()> {
    match &regions[..] {
        [only] => work(only),
        _ => regions.par_iter().try_for_each(work),
    }
}

fn copy_window(window: &Gather, start: usize, output: &Output) -> Result<()> {
    let (shape, bits) = (window.shape(), window.dtype().bits() as u64);
    for layer in window.layers() {
        let (values, positions) = layer.dense_values()?;
        let triangle = window.triangle().filter(|_| !layer.mirrored);
        let view = positions.clone().coalesced(false).strided_view();
        if let (Some(transpose), None) = (view.and_then(Transpose::of), &triangle) {
            transpose.copy(&values, start, output);
            continue;
        }
        for_each(bands(&shape, PART_BITS / bits, &[]).collect(), |part| {
            let start = start + position(corner(part), &shape) as usize;
            match &triangle {
                Some(triangle) => copy_triangle(
                    &values,
                    &positions.window(part),
                    &triangle.window(part),
                    start,
                    output,
                ),
                None => copy_runs(&values, positions.window(part), start, output),
            }
            Ok(())
        })?;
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

fn copy_runs(values: &[u8], positions: Layout, start: usize, output: &Output) {
    let positions = positions.coalesced(false);
    let (shape, program) = (positions.shape(), positions.program());
    let (last, stride) = (shape.len() - 1, program.step.map_or(0, |(_, stride)| stride as isize));
    // Narrow strips of a transposed source stay in the cache from row to row.
    let strip = if stride.abs() > 16 && last > 0 { 32 } else { shape[last] };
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

/// Copies only the elements for which `triangle` is not negative.
fn copy_triangle(
    values: &[u8],
    positions: &Layout,
    triangle: &Layout,
    start: usize,
    output: &Output,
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
