//! Quantizes a view, a band of floats at a time.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use rayon::prelude::*;

use super::{BAND_BYTES, SharedOutput, to_buffer};
use crate::{
    Buffer, DType, Dense, Error, Grid, Result,
    format::bits,
    layout::{Layout, Region, bands, bytes, corner, count, grid_shape, position},
    plan::Gather,
    system::{memory, parallel, simd::vectorized},
    values::rule::{Fitted, Rule},
};

/// The values that are turned into codes at once, in a buffer on the stack.
const LONGEST_RUN: usize = 128;

/// The values that go through all the steps together, within the nearest cache.
const STRIP: usize = 2048;

/// The values that one thread takes at a time.
const PART: usize = 1 << 16;

/// The codes and the operands of a view of `float32` values.
pub(crate) fn quantize(gather: &Gather, rule: &Rule, block: &[u64]) -> Result<Dense> {
    let (shape, dtype) = (gather.shape(), rule.recipe.dtype);
    let (grid, width) = (grid_shape(&shape, block), rule.scales.dtype.bits());
    let (code_bytes, operand_bytes) =
        (bytes(&shape, dtype.lane()), bytes(&grid, rule.scales.dtype));
    let all_bytes = code_bytes.saturating_add(operand_bytes.saturating_mul(2));
    memory::reserve(all_bytes, "the quantized tensor")?;

    let band = gather.band(BAND_BYTES);
    let operand = |_| memory::zeroed::<u32>(operand_bytes.div_ceil(4) as u64, "the scales");
    let mut operands = rule.narrowings().map(operand).collect::<Result<Vec<_>>>()?;
    let codes = Buffer::build(code_bytes as u64, "the codes", |out| {
        let output = SharedOutput::new(out, dtype.lane().bits());
        for region in bands(&shape, band, block).filter(|_| gather.count() > 0) {
            let job = WholeBlocks { gather: gather.window(&region), rule, block, band };
            let fitted = job.quantize(&output, position(corner(&region), &shape) as usize)?;
            let first = position(grid_shape(&corner(&region), block), &grid) as usize;
            for (index, operand) in operands.iter_mut().enumerate() {
                let bytes = &mut bytemuck::cast_slice_mut(operand)[first * width / 8..];
                match width {
                    8 => write_elements::<1>(bytes, &fitted, index),
                    16 => write_elements::<2>(bytes, &fitted, index),
                    _ => write_elements::<4>(bytes, &fitted, index),
                }
            }
        }
        Ok(())
    })?;

    let all: Vec<u64> = shape.iter().map(|&extent| extent.max(1)).collect();
    let formula = rule.formula(
        |index, dtype| {
            let data = Buffer::from(std::mem::take(&mut operands[index]));
            Grid::new(&shape, block, dtype, data.slice(0..operand_bytes as usize))
        },
        |outer| {
            Grid::new(&shape, &all, DType::F32, vec![outer; count(&shape).min(1) as usize].into())
        },
    );
    Ok(Dense::from_lanes(shape, dtype, codes)?.with_formula(formula))
}

/// Writes each block's element of the operand with this `index`, in `N` bytes.
fn write_elements<const N: usize>(bytes: &mut [u8], fitted: &[Fitted], index: usize) {
    let parts = bytes.as_chunks_mut::<N>().0.chunks_mut(PART / 32).zip(fitted.chunks(PART / 32));
    parallel::for_each(parts, |(places, fitted)| {
        for (place, fitted) in places.iter_mut().zip(fitted) {
            place.copy_from_slice(&fitted.elements[index].to_le_bytes()[..N]);
        }
    });
}

/// A part of the view that cuts no block. It is one band, unless a row of blocks is larger.
struct WholeBlocks<'a> {
    gather: Gather,
    rule: &'a Rule,
    block: &'a [u64],
    band: u64,
}

impl WholeBlocks<'_> {
    /// Writes the codes from element `start` of the output on, and gives each block's operands.
    fn quantize(&self, output: &SharedOutput, start: usize) -> Result<Vec<Fitted>> {
        let Self { gather, rule, block, band } = self;
        let (shape, fit) = (gather.shape(), rule.recipe.fit);
        let grid = grid_shape(&shape, block);
        let places = Layout::blocks(&shape, block).positions_in(&grid);
        let regions: Vec<Region> = bands(&shape, *band, &[]).collect();
        memory::reserve(count(&grid).saturating_mul(24), "the scales")?;
        // After a long row of an odd length, even whole blocks can start inside a byte.
        let starts_byte = (start * output.bits).is_multiple_of(8);
        if let (Some(len), [_], true) = (self.run_length(), &regions[..], starts_byte) {
            return self.quantize_runs(len, output, start);
        }

        let extremes: Vec<_> = (0..count(&grid)).map(|_| rule.floor.map(AtomicU32::new)).collect();
        let mut kept = None;
        for region in &regions {
            let values = to_buffer(&gather.window(region))?;
            for_each_run(&values, &places.window(region), |_, run, place| {
                for (most, key) in extremes[place].iter().zip(fit.measure(run)).take(fit.keys()) {
                    // Looking first is much cheaper than the locked instruction.
                    if key > most.load(Relaxed) {
                        most.fetch_max(key, Relaxed);
                    }
                }
            });
            kept = (regions.len() == 1).then_some(values);
        }
        // Collecting results in parallel would copy them all once more.
        let mut fitted = vec![Fitted::default(); extremes.len()];
        fitted.par_iter_mut().zip(extremes).with_min_len(PART / 32).try_for_each(
            |(own, keys)| rule.fit(keys.map(AtomicU32::into_inner)).map(|fitted| *own = fitted),
        )?;

        // The output holds zeros, so blocks that would get nothing else are skipped.
        let skips_zeros = rule.code_of_zero() == 0;
        for region in &regions {
            let start = start + position(corner(region), &shape) as usize;
            let values = kept.take().map_or_else(|| to_buffer(&gather.window(region)), Ok)?;

            for_each_run(&values, &places.window(region), |first, run, place| {
                if fitted[place].scale != 0.0 || !skips_zeros {
                    let (mut ratios, mut codes) = ([0.0; LONGEST_RUN], [0; LONGEST_RUN]);
                    rule.measure_in(fitted[place], run, &mut ratios);
                    rule.encode(&ratios[..run.len()], &mut codes[..run.len()]);
                    let mut packed = [0; LONGEST_RUN];
                    bits::pack(&codes, output.bits, &mut packed[..LONGEST_RUN * output.bits / 8]);
                    output.copy_runs(&packed, run.len(), std::iter::once((0, start + first)));
                }
            });
        }
        Ok(fitted)
    }

    /// The values of a block, if each is a short run of a row, and its codes are whole bytes.
    fn run_length(&self) -> Option<usize> {
        let (&len, outer) = self.block.split_last()?;
        let divides = self.gather.shape().last()?.is_multiple_of(len) && len.is_multiple_of(4);
        let is_run = outer.iter().all(|&extent| extent == 1) && len <= STRIP as u64;
        (divides && is_run && self.rule.floor == [0; 2]).then_some(len as usize)
    }

    /// [`quantize`](Self::quantize) for such blocks, in one pass.
    fn quantize_runs(
        &self,
        len: usize,
        output: &SharedOutput,
        start: usize,
    ) -> Result<Vec<Fitted>> {
        let Self { gather, rule, .. } = self;
        let (layer, blocks) = (gather.layers()[0], STRIP / len);
        // Values that lie in memory just so need no copy.
        let is_as_stored = !gather.storage.is_sparse() && gather.is_whole_box();
        let values = match is_as_stored && !layer.converts() {
            true => layer.slices()?.read()?.aligned_for(DType::F32)?,
            false => to_buffer(gather)?,
        };
        let values: &[f32] = bytemuck::cast_slice(&values);
        let mut fitted = vec![Fitted::default(); values.len() / len];
        let strips = fitted.par_chunks_mut(blocks).zip(values.par_chunks(blocks * len));
        let spare = || ([0.0; STRIP], [0; STRIP]);
        strips.enumerate().with_min_len(PART / STRIP).try_for_each_init(
            spare,
            |(ratios, codes), (number, (fitted, values))| {
                let (ratios, codes) = (&mut ratios[..values.len()], &mut codes[..values.len()]);
                // SAFETY: each strip has its own whole bytes of the output.
                let out = unsafe { output.part(start + number * blocks * len, values.len()) };
                vectorized(
                    #[inline(always)]
                    || {
                        for (own, run) in fitted.iter_mut().zip(values.chunks_exact(len)) {
                            *own = rule.fit(rule.recipe.fit.measure(run))?;
                        }
                        for ((own, run), ratios) in fitted
                            .iter()
                            .zip(values.chunks_exact(len))
                            .zip(ratios.chunks_exact_mut(len))
                        {
                            rule.measure_in(*own, run, ratios);
                        }
                        rule.encode(ratios, codes);
                        bits::pack(codes, output.bits, out);
                        Ok::<_, Error>(())
                    },
                )
            },
        )?;
        Ok(fitted)
    }
}

/// Visits runs of values that lie in one block, in parallel. `visit` gets the index of the run's
/// first value, the values, and the block's place in the grid.
fn for_each_run(values: &[u8], places: &Layout, visit: impl Fn(usize, &[f32], usize) + Sync) {
    let program = places.flattened(1).program();
    let is_constant = program.step.is_some_and(|(_, stride)| stride == 0);
    let longest = if is_constant { LONGEST_RUN } else { 1 };
    let visit_part = |(part, values): (usize, &[f32])| {
        let (mut registers, mut done) = (Vec::new(), 0);
        while done < values.len() {
            let (place, run) = program.run(&[0, (part * PART + done) as u64], &mut registers);
            let len = run.min(longest.min(values.len() - done) as u64) as usize;
            visit(part * PART + done, &values[done..][..len], place as usize);
            done += len;
        }
    };
    let values: &[f32] = bytemuck::cast_slice(values);
    parallel::for_each(values.chunks(PART).enumerate(), visit_part);
}
