//! Random tensors and operations: every road gives the oracle's result, bit for bit.

use binsparse::{DType, Dense, Device, Result, Scheme, Tensor, ViewOp};
use fastrand::Rng;
use half::{bf16, f16};
use ndarray::ArrayD;

use crate::{
    for_seeds, formulas,
    oracle::{self, canonical},
    random::{self, Kind, any_bits, pick},
    rules,
};

fn viewed(tensor: &Tensor, ops: &[ViewOp]) -> Tensor {
    ops.iter().fold(tensor.clone(), |view, op| view.view(op).unwrap())
}

/// Makes `tensor` dense after `ops`, with its values as `dequantized` if that is given.
type Road = fn(&mut Rng, &Tensor, &[ViewOp], Option<DType>) -> Result<Dense>;

fn on_host(tensor: &Tensor, ops: &[ViewOp], dequantized: Option<DType>) -> Tensor {
    let view = viewed(tensor, ops);
    dequantized.map_or(view.clone(), |dtype| view.astype(dtype).unwrap())
}

fn cpu(_: &mut Rng, tensor: &Tensor, ops: &[ViewOp], dequantized: Option<DType>) -> Result<Dense> {
    on_host(tensor, ops, dequantized).to_dense(&Device::Cpu)
}

/// Through shards, as a stream, by a list of rows, or with the last operations done on the device.
#[cfg(feature = "cubecl")]
fn gpu(
    rng: &mut Rng,
    tensor: &Tensor,
    ops: &[ViewOp],
    dequantized: Option<DType>,
) -> Result<Dense> {
    let small =
        crate::gpu().with_buffer_limit(pick(rng, &[1 << 11, 1 << 13, 1 << 15, 1 << 20, 1 << 20]));
    let rows = on_host(tensor, ops, None).shape().first().copied();
    match rng.u32(..6) {
        5 if let Some(rows) = rows => {
            let order = random::permutation(rng, rows as usize);
            let mut back = Vec::from_iter(0..order.len());
            back.sort_by_key(|&place| order[place]);
            let resident = on_host(tensor, ops, dequantized).upload(&small)?;
            match resident.take(order) {
                Ok(shuffled) if shuffled.shards().len() == 1 => shuffled.take(0, back)?.to_dense(),
                // Only a call that still has the host's values can say which one it was.
                Err(error) if error.to_string().contains("out of range") => {
                    Err(on_host(tensor, ops, dequantized).to_gpu(&small).unwrap_err())
                }
                Err(error) if !error.to_string().contains("buffer") => Err(error),
                _ => resident.materialize()?.to_dense(),
            }
        }
        0 => on_host(tensor, ops, dequantized).to_dense(&Device::Gpu(small)),
        1 | 2 => on_host(tensor, ops, dequantized).to_gpu(&small)?.to_dense(),
        _ => {
            let (before, after) = ops.split_at(rng.usize(..=ops.len()));
            let view = after
                .iter()
                .try_fold(viewed(tensor, before).to_gpu(&crate::gpu())?, |view, op| {
                    view.view(op)
                })?;
            dequantized.map_or(Ok(view.clone()), |dtype| view.dequantize(dtype))?.to_dense()
        }
    }
}

fn assert_same<T: PartialEq + std::fmt::Debug>(
    found: &ArrayD<T>,
    expected: &ArrayD<T>,
    tensor: &Tensor,
    ops: &[ViewOp],
) {
    let wrong = found.indexed_iter().zip(expected).find(|((_, found), expected)| found != expected);
    assert!(
        found.shape() == expected.shape() && wrong.is_none(),
        "{wrong:?} in {:?} of {} after {ops:?}",
        found.shape(),
        tensor.descriptor().to_json()
    );
}

fn plain_values_move(cases: u64, road: Road) {
    for_seeds(cases, |rng| {
        let dtype =
            Some(pick(rng, DType::ALL)).filter(|dtype| dtype.is_value()).unwrap_or(DType::F32);
        let (tensor, mut expected) = random::tensor(
            rng,
            Kind { dtype, quantized: false, value: &|rng| any_bits(rng, dtype) },
        );
        tensor.validate().unwrap();
        let ops = random::ops(rng, &mut expected, 4);
        let found = oracle::cells(&road(rng, &tensor, &ops, None).unwrap());
        assert_same(&found.mapv(|(bits, _)| bits), &expected.mapv(|cell| cell.bits), &tensor, &ops);
    });
}

fn quantized_values_move(cases: u64, road: Road) {
    let without_blank = std::cell::Cell::new(0);
    for_seeds(cases, |rng| {
        let dtype = formulas::code_type(rng);
        let (tensor, mut expected) = random::tensor(
            rng,
            Kind { dtype, quantized: true, value: &|rng| any_bits(rng, dtype) },
        );
        let ops = random::ops(rng, &mut expected, 4);
        match road(rng, &tensor, &ops, None) {
            Err(error) if formulas::lacks_blank(&tensor, &error) => {
                without_blank.set(without_blank.get() + 1)
            }
            dense => formulas::assert_codes(
                &dense.unwrap(),
                &expected,
                &format!("{} after {ops:?}", tensor.descriptor().to_json()),
            ),
        }

        let wanted = pick(rng, &[DType::F32, DType::F32, DType::F16, DType::BF16]);
        let exact = expected.mapv(|cell| cell.value);
        let rounded = exact.mapv(|x| match wanted {
            DType::F16 => f16::from_f32(x).to_f32(),
            DType::BF16 => bf16::from_f32(x).to_f32(),
            _ => x,
        });
        let overflows = exact
            .iter()
            .zip(&rounded)
            .any(|(exact, rounded)| exact.is_finite() && !rounded.is_finite());
        match road(rng, &tensor, &ops, Some(wanted)) {
            Ok(dense) if !overflows => {
                let found =
                    oracle::cells(&dense).mapv(|(bits, _)| canonical(oracle::value(wanted, bits)));
                assert_same(&found, &rounded.mapv(canonical), &tensor, &ops);
            }
            // The last operations and the formula can also be done on codes that are already dense.
            Err(error) if formulas::lacks_blank(&tensor, &error) => {}
            result => assert!(
                overflows
                    && result
                        .as_ref()
                        .is_err_and(|error| error.to_string().contains("out of range")),
                "{result:?}"
            ),
        }
    });
    assert!(without_blank.get() <= cases / 8, "{} cases tested too little", without_blank.get());
}

/// `slack` is the relative error that the device's division may have.
fn quantizing_follows_the_rule(cases: u64, road: Road, slack: f32) {
    for_seeds(cases, |rng| {
        let size =
            pick(rng, &[1.0, 1.0, 1.0, 100.0, 1e-3, 1e-7, 1e-30, 1e-41, 1e37, f32::MAX / 8.0]);
        let shift = pick(rng, &[0, 0, 4096]);
        let value = |rng: &mut Rng| {
            let number = if rng.u32(..8) == 0 { 0 } else { rng.i32(shift - 4096..=4096) };
            (number as f32 / 512.0 * size).to_bits().into()
        };
        let (tensor, cells) =
            random::tensor(rng, Kind { dtype: DType::F32, quantized: false, value: &value });
        let mut values = cells.mapv(|cell| f32::from_bits(cell.bits as u32));
        let before = random::ops(rng, &mut values, 2);
        let block: Vec<u64> =
            values.shape().iter().map(|_| pick(rng, &[1, 1, 2, 3, 8, 16, 32, 1 << 40])).collect();
        let (codes, scale_type) = rules::choose(rng);
        let mut expected = rules::fit(&values, codes, &block, scale_type);
        let after = random::ops(rng, &mut expected, 1);

        let scheme = Scheme::new(codes).with_block(block).with_scale_type(scale_type);
        let quantized = viewed(&tensor, &before).quantize(scheme).unwrap();
        rules::assert_follows(
            &road(rng, &quantized, &after, None).unwrap(),
            &expected,
            codes,
            slack,
        );
    });
}

#[test]
fn plain_values_on_the_cpu() {
    plain_values_move(3000, cpu);
}

#[test]
fn quantized_values_on_the_cpu() {
    quantized_values_move(1000, cpu);
}

#[test]
fn quantizing_on_the_cpu() {
    quantizing_follows_the_rule(500, cpu, 0.0);
}

#[cfg(feature = "cubecl")]
mod on_the_gpu {
    use super::*;

    /// Any bits, so NaNs and values that are out of range too.
    #[test]
    fn casts_give_the_bits_or_the_refusal_of_the_cpu() {
        for_seeds(150, |rng| {
            let any = Some(pick(rng, DType::ALL)).filter(|dtype| dtype.is_value());
            let dtype = any.filter(|dtype| dtype.is_operand()).unwrap_or(DType::F32);
            let kind = Kind { dtype, quantized: false, value: &|rng| any_bits(rng, dtype) };
            let (tensor, mut cells) = random::tensor(rng, kind);
            let ops = random::ops(rng, &mut cells, 3);
            let wanted = pick(rng, &[DType::F32, DType::F16, DType::BF16]);
            let cast = viewed(&tensor, &ops).astype(wanted).unwrap();
            match (gpu(rng, &cast, &[], None), cast.to_dense(&Device::Cpu)) {
                (Ok(found), Ok(expected)) => {
                    let bits = |dense| oracle::cells(dense).mapv(|(bits, _)| bits);
                    assert_same(&bits(&found), &bits(&expected), &tensor, &ops);
                }
                (Err(found), Err(_)) => {
                    assert!(matches!(found.detail(), Some(binsparse::Detail::Value { .. })))
                }
                (found, expected) => panic!("{:?}, not {:?}", found.err(), expected.err()),
            }
        });
    }
    #[test]
    fn plain_values() {
        super::plain_values_move(400, super::gpu);
    }

    #[test]
    fn quantized_values() {
        super::quantized_values_move(150, super::gpu);
    }

    #[test]
    fn quantizing() {
        super::quantizing_follows_the_rule(150, super::gpu, 1e-6);
    }
}
