//! Quantizes a view, a band of floats at a time.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use rayon::prelude::*;

use super::{BAND_BYTES, Output, to_buffer};
use crate::{
    Buffer, Number, Result, Scheme,
    format::{bits, number::Minifloat},
    layout::{Layout, Region, bands, bytes, corner, count, grid_shape, position},
    plan::Gather,
    system::memory,
    values::scheme::{not_finite, scale_out_of_range},
};

/// The codes and the scales of a view of `float32` values. Each block's largest magnitude counts as
/// `least` or more.
pub(crate) fn quantize(
    gather: &Gather,
    scheme: &Scheme,
    block: &[u64],
    least: f32,
) -> Result<(Buffer, Buffer)> {
    let (shape, dtype) = (gather.shape(), scheme.codes.dtype());
    let grid = grid_shape(&shape, block);
    let code_bytes = bytes(&shape, dtype);
    let scale_bytes = count(&grid).saturating_mul(8);
    memory::reserve(code_bytes.saturating_add(scale_bytes), "the quantized tensor")?;
    let places = Layout::blocks(&shape, block).positions_in(&grid);
    let regions: Vec<Region> = bands(&shape, gather.band(BAND_BYTES), &[]).collect();
    let largest: Vec<AtomicU32> =
        (0..count(&grid)).map(|_| AtomicU32::new(least.to_bits())).collect();
    let mut only = None;
    for region in &regions {
        let values = to_buffer(&gather.window(region))?;
        for_each_run(&values, &places.window(region), |_, run, place| {
            let most = run.iter().fold(0, |most, value| value.abs().to_bits().max(most));
            if most > largest[place].load(Relaxed) {
                largest[place].fetch_max(most, Relaxed);
            }
        });
        only = (regions.len() == 1).then_some(values);
    }
    let mut divisors: Vec<f32> =
        largest.into_iter().map(|bits| f32::from_bits(bits.into_inner())).collect();
    let scales =
        Buffer::build(scheme.scale_type.bytes(divisors.len()) as u64, "the scales", |out| {
            for (index, divisor) in
                divisors.iter_mut().enumerate().filter(|(_, largest)| **largest != 0.0)
            {
                let bits = scale_bits(*divisor, scheme)?;
                bits::set(out, scheme.scale_type.bits(), index, bits);
                *divisor = Number::decode(scheme.scale_type, bits).real() as f32;
            }
            Ok(())
        })?;
    let codes = Buffer::build(dtype.bytes(count(&shape) as usize) as u64, "the codes", |out| {
        let output = Output::new(out, dtype.bits());
        for region in &regions {
            let start = position(corner(region), &shape);
            let values = only.take().map_or_else(|| to_buffer(&gather.window(region)), Ok)?;
            for_each_run(&values, &places.window(region), |first, run, place| {
                if divisors[place] != 0.0 {
                    let packed = encode(run, divisors[place], scheme);
                    output.copy_runs(
                        &packed,
                        run.len(),
                        std::iter::once((0, start as usize + first)),
                    );
                }
            });
        }
        Ok(())
    })?;
    Ok((codes, scales))
}

const LONGEST_RUN: usize = 128;

/// Visits runs of values that share a scale, in parallel: their first index, the values, and the scale's place.
fn for_each_run(values: &[u8], places: &Layout, visit: impl Fn(usize, &[f32], usize) + Sync) {
    const PART: usize = 1 << 16;
    if places.is_empty() {
        return;
    }
    let program = places.flattened(1).program();
    let constant = program.step.is_some_and(|(_, stride)| stride == 0);
    bytemuck::cast_slice::<u8, f32>(values).par_chunks(PART).enumerate().for_each(
        |(part, values)| {
            let (mut registers, mut done) = (Vec::new(), 0);
            while done < values.len() {
                let (place, run) = program.run(&[0, (part * PART + done) as u64], &mut registers);
                let len = if constant {
                    run.min(LONGEST_RUN.min(values.len() - done) as u64) as usize
                } else {
                    1
                };
                visit(part * PART + done, &values[done..][..len], place as usize);
                done += len;
            }
        },
    );
}

fn scale_bits(largest: f32, scheme: &Scheme) -> Result<u128> {
    if !largest.is_finite() {
        return Err(not_finite());
    }
    let (low, high) = scheme.codes.range();
    // Halving the range, not doubling the magnitude, gives the same quotient without overflow.
    let scale = largest / ((high - low) as f32 / 2.0);
    let bits = match Minifloat::of(scheme.scale_type) {
        Some(format) => format.encode(scale.into(), f64::ceil),
        None if scheme.scale_type.bits() == 32 => Some(scale.to_bits()),
        None if scale.to_bits() <= 1 << 22 => Some(0),
        None => Some(scale.to_bits().div_ceil(1 << 23)).filter(|&exponent| exponent < 255),
    };
    bits.map(u128::from).ok_or_else(|| scale_out_of_range(scheme.scale_type))
}

fn encode(run: &[f32], scale: f32, scheme: &Scheme) -> [u8; LONGEST_RUN] {
    let (dtype, (low, high)) = (scheme.codes.dtype(), scheme.codes.range());
    let mut codes = [0; LONGEST_RUN];
    let ratios = codes
        .iter_mut()
        .zip(run.iter().map(|value| (value / scale).clamp(low as f32, high as f32)));
    match Minifloat::of(dtype) {
        Some(_) => ratios.for_each(|(code, ratio)| {
            *code = Number::Real(ratio.into()).encode(dtype).unwrap_or(0) as u8
        }),
        // The last bits of this sum are the nearest integer.
        None => ratios.for_each(|(code, ratio)| *code = (ratio + 12_582_912.0).to_bits() as u8),
    }
    fn pack<const PER_BYTE: usize>(codes: &[u8; LONGEST_RUN]) -> [u8; LONGEST_RUN] {
        let (width, mut packed) = (8 / PER_BYTE, [0; LONGEST_RUN]);
        for (byte, codes) in packed.iter_mut().zip(codes.as_chunks::<PER_BYTE>().0) {
            *byte = codes.iter().rfold(0, |byte, code| byte << width | code & ((1 << width) - 1));
        }
        packed
    }
    match dtype.bits() {
        2 => pack::<4>(&codes),
        4 => pack::<2>(&codes),
        _ => codes,
    }
}
