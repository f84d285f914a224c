//! Codes and scales, in both directions.

use binsparse::{Codes, Result, Scheme};
use binsparse_burn::{from_burn, load, to_burn};
use burn_tensor::quantization::{QuantScheme, QuantStore, QuantValue, ScaleDtype};

use super::*;

const VALUES: [(Codes, QuantValue); 9] = [
    (Codes::Q8S, QuantValue::Q8S),
    (Codes::Q8F, QuantValue::Q8F),
    (Codes::Q4S, QuantValue::Q4S),
    (Codes::Q4F, QuantValue::Q4F),
    (Codes::Q2S, QuantValue::Q2S),
    (Codes::Q2F, QuantValue::Q2F),
    (Codes::E2M1, QuantValue::E2M1),
    (Codes::E4M3, QuantValue::E4M3),
    (Codes::E5M2, QuantValue::E5M2),
];

fn scheme_of<const D: usize>(tensor: &Tensor<D>) -> QuantScheme {
    match tensor.dtype() {
        burn_tensor::DType::QFloat(scheme) => scheme,
        other => panic!("{other:?} is not quantized"),
    }
}

fn blocks_of(value: QuantValue, block: &[u8]) -> QuantScheme {
    QuantScheme::default().with_value(value).per_block(block, ScaleDtype::F32)
}

fn quantized(shape: &[usize], codes: Codes, block: &[u64]) -> GpuTensor {
    on_gpu(&random(shape).quantize(Scheme::new(codes).with_block(block.to_vec())).unwrap())
}

/// Hands `ours` over, and checks Burn's values, alone and within a fused kernel, and the way back.
fn hand_over<const D: usize>(ours: &GpuTensor, case: &str) -> Tensor<D> {
    let burn: Tensor<D> = to_burn(ours, &device()).unwrap();
    let expected = values(&on_host(ours));
    assert_eq!(read(burn.clone()), expected, "{case}");
    assert_eq!(read(burn.clone().dequantize().neg().neg()), expected, "{case}, fused");
    let back = from_burn(burn.clone()).unwrap();
    assert_eq!(values(&on_host(&back)), expected, "{case}, back");
    assert_eq!(*back.to_dense().unwrap().values, *ours.to_dense().unwrap().values, "{case}, codes");
    burn
}

#[test]
fn burn_reads_all_codes() {
    for &codes in Codes::ALL.iter().filter(|codes| ![Codes::Q4_1, Codes::Nf4].contains(codes)) {
        hand_over::<2>(&quantized(&[6, 32], codes, &[16]), codes.name());
    }
}

#[test]
fn codes_of_a_width_that_burn_lacks_arrive_in_the_next_one() {
    let codes =
        with_scales(&[16], DType::I3, &[0x88, 0xC6, 0xFA, 0x77, 0x39, 0x05], &[8], &[0.5, -3.0]);
    assert_eq!(read::<1>(load(&codes, &device()).unwrap()), values(&codes));
}

/// Few cases, as a software adapter takes long to compile each one's kernels.
#[test]
fn burn_multiplies_by_codes() -> Result<()> {
    let check = |case, ours: GpuTensor| {
        to_burn(&ours, &device()).map(|burn| check_matmul(&burn, &on_host(&ours), case))
    };
    check("8-bit squares", quantized(&[8, 32], Codes::Q8S, &[4, 4]))?;
    // Burn's one untuned kernel asks for more shared memory for these than an H100 has.
    #[cfg(feature = "autotune")]
    check("4-bit, transposed", quantized(&[6, 32], Codes::Q4S, &[16]).permute([1, 0])?)?;
    Ok(())
}

#[test]
fn scales_that_burn_cannot_read_are_widened() -> Result<()> {
    for &scale_type in DType::SCALES {
        let scheme = Scheme::new(Codes::Q4S).with_block([8]).with_scale_type(scale_type);
        let burn = scheme_of(&hand_over::<2>(
            &on_gpu(&random(&[3, 24]).quantize(scheme)?),
            scale_type.name(),
        ));
        let reads =
            |dtype| device().supports_dtype(burn_tensor::DType::QFloat(burn.per_block([8], dtype)));
        let expected = match scale_type {
            DType::F16 if reads(ScaleDtype::F16) => ScaleDtype::F16,
            DType::BF16 if reads(ScaleDtype::BF16) => ScaleDtype::BF16,
            _ => ScaleDtype::F32,
        };
        assert_eq!(burn.scale_dtype(), expected);
    }
    Ok(())
}

#[test]
fn the_packed_axis_and_the_grid_suit_burn() -> Result<()> {
    let q4 = |shape: &[usize], block: &[u64]| quantized(shape, Codes::Q4S, block);
    for (case, ours, from_last, block) in [
        ("one scale", q4(&[3, 16], &[3, 16]), 0, None),
        ("one scale, odd rows", q4(&[16, 3], &[16, 3]), 1, None),
        ("square blocks", q4(&[16, 32], &[8, 8]), 0, Some([8, 8])),
        ("blocks down columns", q4(&[32, 16], &[16, 1]), 1, Some([16, 1])),
        ("transposed", q4(&[5, 32], &[16]).permute([1, 0])?, 1, Some([16, 1])),
        ("a block over 255", q4(&[2, 1024], &[512]), 0, Some([1, 128])),
        ("a scale for each row", q4(&[3, 600], &[600]), 0, Some([1, 200])),
        ("a last block that is cut", q4(&[3, 40], &[2, 16]), 0, Some([1, 8])),
        ("sliced", q4(&[4, 64], &[32]).slice([1..4, 8..56])?, 0, Some([1, 8])),
        ("flipped", q4(&[4, 32], &[16]).flip([0, 1])?, 0, Some([1, 16])),
        ("expanded", q4(&[1, 32], &[16]).expand([3, 32])?, 0, Some([3, 16])),
    ] {
        let scheme = scheme_of(&hand_over::<2>(&ours, case));
        assert_eq!(scheme.store, QuantStore::PackedU32(from_last), "{case}");
        assert_eq!(scheme.block_size().map(|block| block.as_dim()), block, "{case}");
    }
    Ok(())
}

#[test]
fn higher_ranks_pack_along_any_axis() {
    for block in [[8, 1, 1], [2, 8, 1], [1, 2, 8]] {
        hand_over::<3>(&quantized(&[16, 8, 24], Codes::Q4F, &block), &format!("{block:?}"));
    }
    let six = quantized(&[4, 2, 1, 2, 3, 8], Codes::Q8S, &[2, 2, 1, 1, 3, 4]);
    assert_eq!(*scheme_of(&hand_over::<6>(&six, "rank 6")).block_size().unwrap(), [2, 1, 1, 3, 4]);
}

#[test]
fn our_codes_are_burns_except_at_ties() -> Result<()> {
    let input = random(&[16, 64]);
    for (codes, value) in VALUES {
        let ours = quantized(&[16, 64], codes, &[32]).to_dense()?;
        let burns = uploaded::<2>(&input).quantize_dynamic(&blocks_of(value, &[32]));
        let burns = from_burn(burns)?.to_dense()?;
        let scales = |dense: &Dense| -> Vec<f32> {
            let bytes = &dense.operand(binsparse::Role::Scales).unwrap().data;
            bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
        };
        let (our_scales, burns_scales) = (scales(&ours), scales(&burns));
        for (place, x) in values(&input).into_iter().enumerate() {
            let (scale, other) = (our_scales[place / 32], burns_scales[place / 32]);
            assert!(scale.to_bits().abs_diff(other.to_bits()) <= 2, "{codes}: {scale}, {other}");
            let [a, b] = [&ours, &burns].map(|dense| dense.get(place).unwrap().real() as f32);
            let tie = (x / scale - (a + b) / 2.0).abs() <= 1e-6 * (x / scale).abs();
            assert!(a == b || tie, "{codes}: {x} / {scale} gave {a}, and {b} in Burn");
        }
    }
    Ok(())
}

#[test]
fn burns_own_tensors_come_back() -> Result<()> {
    let q4 = QuantScheme::default().with_value(QuantValue::Q4S);
    for scheme in [
        q4,
        blocks_of(QuantValue::Q8S, &[8, 4]),
        q4.per_block([16], ScaleDtype::F16),
        q4.per_block([16], ScaleDtype::F16).per_tensor(ScaleDtype::F32),
    ] {
        let burn = uploaded::<2>(&random(&[24, 48])).quantize_dynamic(&scheme);
        for burn in [burn.clone(), burn.transpose()] {
            let ours = from_burn(burn.clone())?;
            assert_eq!(values(&on_host(&ours)), read(burn.clone()), "{scheme:?}");
            assert_eq!(read::<2>(to_burn(&ours, &device())?), read(burn), "{scheme:?}");
        }
    }
    Ok(())
}

/// WGSL has no kernels for these, so Burn only holds their bytes.
#[test]
fn bytes_as_codes_and_as_scales_come_back() -> Result<()> {
    let scheme = QuantScheme::default()
        .with_store(QuantStore::Native)
        .per_block([3], ScaleDtype::UE4M3)
        .per_tensor(ScaleDtype::F32);
    let (codes, one_and_three) = ([1, 2, 3, 4, 5, -6i8 as u8], [0x38, 0x44]);
    let bytes = [&codes[..], &one_and_three, &0.5f32.to_le_bytes()].concat();
    let data = TensorData::from_bytes_vec(bytes, [2, 3], burn_tensor::DType::QFloat(scheme));
    let ours = from_burn(Tensor::<2>::from_data(data, &device()))?;
    assert_eq!(values(&on_host(&ours)), [0.5, 1.0, 1.5, 6.0, 7.5, -9.0]);
    Ok(())
}

/// The views on which Burn panics, is silently wrong, or rounds again.
#[test]
fn views_of_burns_tensors_lose_nothing() -> Result<()> {
    fn check<const D: usize>(
        shape: [usize; 2],
        scheme: QuantScheme,
        ours: impl Fn(GpuTensor) -> Result<GpuTensor>,
        on_floats: impl Fn(Tensor<2>) -> Tensor<D>,
    ) -> Result<()> {
        let burn = uploaded::<2>(&random(&shape)).quantize_dynamic(&scheme);
        let moved = hand_over::<D>(&ours(from_burn(burn.clone())?)?, &format!("{shape:?}"));
        let expected = on_floats(uploaded(&array(&shape, read(burn))));
        assert_eq!((moved.dims(), read(moved)), (expected.dims(), read(expected)), "{shape:?}");
        Ok(())
    }
    let [q8, q4] = [QuantValue::Q8S, QuantValue::Q4S].map(|q| QuantScheme::default().with_value(q));
    let by_16 = |scheme: QuantScheme| scheme.per_block([16], ScaleDtype::F32);
    for scheme in [q8, q4] {
        let ours = |x: GpuTensor| x.permute([1, 0])?.reshape([4, 32]);
        check([8, 16], scheme, ours, |x| x.transpose().reshape([4, 32]))?;
        let scheme = by_16(scheme);
        check([3, 16], scheme, |x| x.reshape([2, 24]), |x| x.reshape([2, 24]))?;
        check([2, 32], scheme, |x| x.reshape([8, 8]), |x| x.reshape([8, 8]))?;
        check([4, 32], scheme, |x| x.slice([1..3, 8..32]), |x| x.slice([1..3, 8..32]))?;
        check([5, 32], scheme, |x| x.flip([0, 1]), |x| x.flip([0, 1]))?;
        check([1, 32], scheme, |x| x.expand([2, 3, 32]), |x| x.expand([2, 3, 32]))?;
    }
    let squares = blocks_of(QuantValue::Q4S, &[2, 8]);
    check([4, 16], squares, |x| x.reshape([2, 2, 16]), |x| x.reshape([2, 2, 16]))
}

#[test]
fn reported_cases_are_right() -> Result<()> {
    let from = |tensor: Ours| match tensor.shape().len() {
        1 => from_burn::<1, burn_tensor::Float>(load(&tensor, &device())?),
        _ => from_burn::<2, burn_tensor::Float>(load(&tensor, &device())?),
    };

    // A reshape that needs a new buffer.
    let nibbles = [0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE];
    let flat = from(with_scales(&[2, 8], DType::I4, &nibbles, &[2, 8], &[1.0]))?;
    let flat = hand_over::<1>(&flat.permute([1, 0])?.reshape([16])?, "flattened");
    let words = [0xB3A2_9180, 0xF7E6_D5C4].map(u32::to_le_bytes);
    assert_eq!(flat.into_data().as_bytes()[..8], *words.as_flattened());

    // A block longer than a row.
    let bytes: Vec<u8> = (0..32).collect();
    let rows = from(with_scales(&[32], DType::I8, &bytes, &[32], &[0.5]))?.reshape([2, 16])?;
    let stored = hand_over::<2>(&rows, "two rows").into_data();
    assert_eq!(stored.as_bytes(), [&bytes[..], &0.5f32.to_le_bytes()].concat());

    // Scales follow a transpose.
    let ones = from(with_scales(&[2, 32], DType::I8, &[1; 64], &[1, 32], &[1.0, 2.0]))?;
    assert_eq!(read(hand_over::<2>(&ones.permute([1, 0])?, "transposed")), [1.0, 2.0].repeat(32));

    // A slice does not round again.
    let row = from(with_scales(&[16], DType::I4, &[7, 0, 0, 0, 0x21, 3, 0, 0], &[16], &[1.0]))?;
    let tail = hand_over::<1>(&row.slice([8..])?, "tail");
    assert_eq!(read(tail), [1.0, 2.0, 3.0, 0.0, 0.0, 0.0, 0.0, 0.0]);

    // A slice through a block.
    let ones = from(with_scales(&[48], DType::I4, &[0x11; 24], &[16], &[1.0, 2.0, 4.0]))?;
    let tail = hand_over::<1>(&ones.slice([24..])?, "cut block");
    assert_eq!(*scheme_of(&tail).block_size().unwrap(), [8]);
    assert_eq!(read(tail), [[2.0; 8], [4.0; 8], [4.0; 8]].concat());
    Ok(())
}
