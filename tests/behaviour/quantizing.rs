//! The defaults of quantizing and of sparsifying, as users meet them.

use binsparse::{Codes, DType, Device, EncodeOptions, Format, Meter, Result, Role, Scheme, Tensor};
use ndarray::{Array2, ArrayD, arr1};

use crate::devices;

/// Weights that are about normally distributed, with a standard deviation of `size`.
fn layer(shape: [usize; 2], size: f32) -> Array2<f32> {
    let mut rng = fastrand::Rng::with_seed(7);
    Array2::from_shape_simple_fn(shape, || ((0..12).map(|_| rng.f32()).sum::<f32>() - 6.0) * size)
}

fn relative_error(input: &Array2<f32>, quantized: &Tensor) -> Result<f64> {
    let restored = quantized.to_ndarray::<f32>()?;
    let square = |x: f32| f64::from(x).powi(2);
    let errors: f64 = input.iter().zip(&restored).map(|(x, y)| square(x - y)).sum();
    Ok((errors / input.iter().map(|&x| square(x)).sum::<f64>()).sqrt())
}

fn to(tensor: &Tensor, format: &str) -> Result<Tensor> {
    tensor.encode(&format.parse::<Format>()?.into())
}

fn stored_block(tensor: &Tensor) -> Option<Vec<u64>> {
    tensor.descriptor().quantization.as_ref().unwrap().get(Role::Scales).unwrap().block.clone()
}

#[test]
fn narrow_codes_get_blocks_wherever_the_layout_holds_them() -> Result<()> {
    let (weights, meter) = (Tensor::from_ndarray(layer([64, 128], 0.02))?, Meter::new());
    let used = |scheme: Scheme, format| {
        to(&weights.quantize(scheme.with_meter(&meter)).unwrap(), format).unwrap();
        meter.block().unwrap()
    };
    let q4s = || Scheme::new(Codes::Q4S);
    assert_eq!(used(q4s(), "DMATR"), [1, 32]);
    assert_eq!(used(q4s(), "bsr:32x32"), [1, 32]);
    assert_eq!(used(q4s(), "bsr:16x16"), [2, 16]);
    assert_eq!(used(q4s(), "CSR"), [64, 128]);
    assert_eq!(used(q4s().with_one_scale(), "bsr:32x32"), [64, 128]);
    assert_eq!(used(Scheme::new(Codes::Q8S), "DMATR"), [64, 128]);
    for (codes, block) in
        [(Codes::Q4_0, 32), (Codes::Q8_0, 32), (Codes::Nvfp4, 16), (Codes::Nf4, 64)]
    {
        assert_eq!(used(Scheme::new(codes), "DMATR"), [1, block]);
    }
    Ok(())
}

#[test]
fn the_first_result_fixes_the_default_block() -> Result<()> {
    let weights = Tensor::from_ndarray(layer([64, 128], 0.02))?;
    let quantized = || weights.quantize(Scheme::new(Codes::Q4S));
    for format in ["CSR", "bsr:16x16"] {
        let saved_first = quantized()?;
        assert_eq!(
            to(&saved_first, format)?.to_ndarray::<f32>()?,
            saved_first.to_ndarray::<f32>()?
        );
    }
    let read_first = quantized()?;
    let values = read_first.to_ndarray::<f32>()?;
    assert_eq!(to(&read_first, "bsr:16x16")?.to_ndarray::<f32>()?, values);
    assert!(to(&read_first, "CSR").unwrap_err().to_string().contains("one scale for the whole"));
    Ok(())
}

#[test]
fn a_block_means_the_same_in_every_layout() -> Result<()> {
    let pruned = layer([48, 96], 1.0)
        * Array2::from_shape_fn((48, 96), |(i, j)| ((i / 16 + j / 16) % 2) as f32);
    let blocks = to(&Tensor::from_ndarray(pruned)?, "bsr:16x16")?;
    let quantized = blocks.quantize(Scheme::new(Codes::Q4S).with_block([32]))?;
    let stored = quantized.encode(&Default::default())?;
    assert_eq!(stored.to_ndarray::<f32>()?, quantized.to_ndarray::<f32>()?);
    assert_eq!(
        (stored_block(&stored), stored.descriptor().stored_values),
        (Some(vec![1, 1, 1, 16]), 9 * 256)
    );
    let refusal = to(&quantized, "CSR").unwrap_err().to_string();
    assert!(refusal.contains("a scale of its own") && refusal.contains("bsr:1x32"), "{refusal}");
    Ok(())
}

#[test]
fn a_vast_sparse_tensor_is_quantized_without_being_made_dense() -> Result<()> {
    let side = 1_u64 << 40;
    let vast = Tensor::from_coo(
        [1 << 10, side],
        [vec![3, 3], vec![side - 20, side - 1]],
        vec![7.0_f32, -3.0],
        None,
    )?;
    for (scheme, format) in
        [(Scheme::new(Codes::Q4S), "CSR"), (Scheme::new(Codes::Q4S).with_block([32]), "bsr:2x8")]
    {
        let end = to(&vast.quantize(scheme)?, format)?
            .slice([(3, 4), (-20, i64::MAX)])?
            .to_ndarray::<f32>()?;
        assert_eq!((end[[0, 0]], end[[0, 19]], end.sum()), (7.0, -3.0, 4.0));
    }
    Ok(())
}

#[test]
fn the_largest_floats_stay_finite() -> Result<()> {
    for (&codes, device) in
        Codes::ALL.iter().flat_map(|codes| devices().into_iter().map(move |device| (codes, device)))
    {
        let quantized =
            Tensor::from_ndarray(arr1(&[f32::MIN, 1.0, 2.0, 3.0]))?.quantize(Scheme::new(codes))?;
        let values = Tensor::from_dense(quantized.to_dense(&device)?)?.to_ndarray::<f32>()?;
        assert!(
            values.iter().all(|x| x.is_finite()) && values[0] < f32::MIN / 2.0,
            "{codes}: {values}"
        );
    }
    Ok(())
}

#[test]
fn a_type_of_scale_that_is_too_narrow_gets_a_scale() -> Result<()> {
    for (dtype, size, needs_one) in [
        (DType::F8E4M3, 1e-4, true),
        (DType::F8E4M3, 1e6, true),
        (DType::F16, 1e-9, true),
        (DType::F16, 1e9, true),
        (DType::F16, 0.02, false),
        (DType::BF16, 1e-9, false),
    ] {
        let weights = layer([16, 128], size);
        let quantize = |dtype| {
            Tensor::from_ndarray(weights.clone())?
                .quantize(Scheme::new(Codes::Q4S).with_scale_type(dtype))
        };
        let quantized = quantize(dtype)?;
        assert_eq!(quantized.formula()?.unwrap().get(Role::ScaleScales).is_some(), needs_one);
        assert!(
            relative_error(&weights, &quantized)?
                < 1.1 * relative_error(&weights, &quantize(DType::F32)?)?
        );
    }
    Ok(())
}

#[test]
fn the_meter_reads_the_error_on_every_road() -> Result<()> {
    let (weights, folder) = (layer([40, 96], 0.02), tempfile::tempdir().unwrap());
    let quantize = |meter: &Meter| {
        Tensor::from_ndarray(weights.clone())?.quantize(Scheme::new(Codes::Nf4).with_meter(meter))
    };
    let expected = relative_error(&weights, &quantize(&Meter::new())?)?;
    let assert_reads = |road: &dyn Fn(Tensor) -> Result<()>| {
        let meter = Meter::new();
        road(quantize(&meter).unwrap()).unwrap();
        assert!(
            (meter.relative_error() / expected - 1.0).abs() < 1e-4,
            "{meter:?}, not {expected}"
        );
    };
    assert_reads(&|tensor| to(&tensor, "bsr:8x32").map(drop));
    assert_reads(&|tensor| {
        tensor.save_dense(folder.path().join("a.safetensors"), &Default::default())
    });
    for device in devices() {
        assert_reads(&|tensor| tensor.to_dense(&device).map(drop));
    }
    #[cfg(feature = "cubecl")]
    assert_reads(&|tensor| tensor.to_gpu(&crate::gpu()).map(drop));
    Ok(())
}

#[test]
fn every_preset_comes_back_from_every_container() -> Result<()> {
    let (weights, folder) =
        (Tensor::from_ndarray(layer([9, 70], 0.02))?, tempfile::tempdir().unwrap());
    for (&codes, name) in
        Codes::ALL.iter().zip(["a.h5", "a.npz", "a.zarr", "a.bspnpy", "a.json"].iter().cycle())
    {
        let (quantized, path) = (weights.quantize(Scheme::new(codes))?, folder.path().join(name));
        quantized.save_dense(&path, &Default::default())?;
        assert_eq!(
            binsparse::open(&path)?.to_ndarray::<f32>()?,
            quantized.to_ndarray::<f32>()?,
            "{codes}"
        );
    }
    Ok(())
}

#[test]
fn a_scale_type_that_a_preset_cannot_have_is_refused() -> Result<()> {
    let weights = Tensor::from_ndarray(layer([2, 32], 1.0))?;
    for (codes, dtype) in
        [(Codes::Q4_0, DType::F8E8M0), (Codes::Mxfp4, DType::F16), (Codes::Q4S, DType::I8)]
    {
        let refusal = weights.quantize(Scheme::new(codes).with_scale_type(dtype)).unwrap_err();
        assert_eq!(
            refusal.detail(),
            Some(&binsparse::Detail::Option { name: "scale_type" }),
            "{refusal}"
        );
    }
    Ok(())
}

#[test]
fn a_layer_that_was_pruned_by_a_mask_is_stored_sparse() -> Result<()> {
    let mask = Array2::from_shape_fn((64, 64), |(i, j)| if i < 32 && j >= 32 { 1.0 } else { 0.0 });
    let pruned = Tensor::from_ndarray(layer([64, 64], 1.0) * mask)?;
    for dtype in [DType::F32, DType::F64, DType::BF16, DType::C64] {
        let blocks = to(&pruned.astype(dtype)?, "bsr:32x32")?;
        assert_eq!(blocks.descriptor().stored_values, 32 * 32, "{dtype}");
    }
    let dropped = |values: Vec<f32>, fill: f32| {
        let listed = Tensor::from_coo([3], [vec![0_u8, 1, 2]], values, Some(vec![fill].into()))?;
        let kept = listed.encode(&EncodeOptions::default().with_drop_zeros(true))?;
        Ok::<_, binsparse::Error>(kept.descriptor().stored_values)
    };
    assert_eq!(dropped(vec![-0.0, 0.0, 1.0], 0.0)?, 1);
    assert_eq!(dropped(vec![-f32::NAN, f32::from_bits(0x7fc0_0001), 0.0], f32::NAN)?, 1);
    Ok(())
}

#[test]
fn formats_and_types_have_the_names_that_people_use() -> Result<()> {
    assert_eq!("csr".parse::<Format>()?, Format::Named("CSR"));
    let names = ["bf16", "float8_e4m3fn", "float8_e8m0fnu", "float4_e2m1fn"];
    assert_eq!(
        names.map(|name| name.parse().ok()),
        [DType::BF16, DType::F8E4M3, DType::F8E8M0, DType::F4E2M1].map(Some)
    );
    Ok(())
}

#[test]
fn dtype_means_the_same_everywhere() -> Result<()> {
    let quantized = Tensor::from_ndarray(ArrayD::from_elem(vec![2, 32], 1.0_f32))?
        .quantize(Scheme::new(Codes::Q4_0))?;
    let dense = quantized.to_dense(&Device::Cpu)?;
    assert_eq!((quantized.dtype(), quantized.element_type()), (DType::F32, DType::I4));
    assert_eq!((dense.dtype(), dense.element_type), (DType::F32, DType::I4));
    #[cfg(feature = "cubecl")]
    assert_eq!(
        quantized.to_gpu(&crate::gpu()).map(|own| (own.dtype(), own.element_type()))?,
        (DType::F32, DType::I4)
    );
    Ok(())
}

/// A low buffer limit also holds a kernel to the 8 buffers that WebGPU promises.
#[cfg(feature = "cubecl")]
#[test]
fn a_modest_device_quantizes_a_symmetric_matrix() -> Result<()> {
    let text = r#"{"binsparse": {"version": "0.1.0", "format": "COO", "shape": [32, 32], "number_of_stored_values": 2,
        "structure": "symmetric_lower", "data_types": {"indices_0": "uint8", "indices_1": "uint8", "values": "float32"}},
        "arrays": {"indices_0": [9, 31], "indices_1": [2, 2], "values": [7, -14]}}"#;
    let quantized = Tensor::from_json(text)?.quantize(Scheme::new(Codes::Q4S).with_block([8]))?;
    let on_gpu = quantized.to_gpu(&crate::gpu().with_buffer_limit(1 << 13))?.to_dense()?;
    assert_eq!(Tensor::from_dense(on_gpu)?.to_ndarray::<f32>()?, quantized.to_ndarray::<f32>()?);
    Ok(())
}

#[test]
fn a_sparse_input_gets_the_codes_of_its_dense_form() -> Result<()> {
    let entries = [vec![0, 1, 1, 2], vec![5, 0, 70, 127]];
    let sparse = Tensor::from_coo([3, 128], entries, vec![1.5_f32, -2.0, 0.25, 7.0], None)?;
    let dense = Tensor::from_ndarray(sparse.to_ndarray::<f32>()?)?;
    for &codes in Codes::ALL {
        let values = |input: &Tensor| input.quantize(Scheme::new(codes))?.to_ndarray::<f32>();
        assert_eq!(values(&sparse)?, values(&dense)?, "{codes}");
    }
    Ok(())
}

#[test]
fn a_row_that_is_longer_than_a_band_may_start_inside_a_byte() -> Result<()> {
    let rows = ndarray::Array2::from_shape_fn((2, (1 << 20) + 1), |(_, k)| (k % 13) as f32);
    let values =
        Tensor::from_ndarray(rows)?.quantize(Scheme::new(Codes::Q4S))?.to_ndarray::<f32>()?;
    assert!(values.index_axis(ndarray::Axis(0), 0) == values.index_axis(ndarray::Axis(0), 1));
    Ok(())
}

#[test]
fn the_range_of_a_view_costs_what_is_stored() -> Result<()> {
    let matrix = |side: u32| {
        let coordinates = [vec![0, 5, 9], vec![0, 7, 3]];
        Tensor::from_coo([side; 2], coordinates, vec![1e9_f32, 3.0, -5.0], None)
    };
    let has_outer_scale = |view: Tensor| {
        let formula = view.quantize(Scheme::new(Codes::Q4_0))?.formula()?;
        Ok::<_, binsparse::Error>(formula.unwrap().get(Role::ScaleScales).is_some())
    };
    let vast = matrix(1 << 30)?;
    assert!(has_outer_scale(vast.slice([..1 << 29])?)?);
    assert!(!has_outer_scale(vast.slice([1..])?)?);
    let row = Tensor::from_ndarray(layer([1, 32], 1e9))?;
    assert!(has_outer_scale(row.expand([1_u64 << 50, 32])?)?);

    let view = matrix(64)?.slice([1..9, 0..64])?;
    let values = |view: Tensor| {
        view.quantize(Scheme::new(Codes::Q4_1).with_scale_type(DType::F8E4M3))?.to_ndarray::<f32>()
    };
    assert_eq!(values(Tensor::from_ndarray(view.to_ndarray::<f32>()?)?)?, values(view)?);
    Ok(())
}

#[test]
fn one_value_that_stands_for_too_many_is_refused_at_once() -> Result<()> {
    let (folder, len) = (tempfile::tempdir().unwrap(), 1_u64 << 50);
    let keys = serde_json::json!({
        "version": "0.1.0", "format": "DVEC", "shape": [len], "number_of_stored_values": len,
        "data_types": {"values": "iso[float32]"},
    });
    let path = folder.path().join("iso.json");
    let text = serde_json::json!({"binsparse": keys, "arrays": {"values": [1]}}).to_string();
    std::fs::write(&path, text).unwrap();
    let refusal =
        binsparse::open(&path)?.quantize(Scheme::new(Codes::Q4_0))?.formula().unwrap_err();
    assert!(refusal.to_string().contains("too many entries"), "{refusal}");
    Ok(())
}

#[test]
fn a_preset_takes_a_scalar_with_any_block() -> binsparse::Result<()> {
    let scalar = Tensor::from_ndarray(ndarray::arr0(-4_f32))?;
    for scheme in [Scheme::new(Codes::Q4_0), Scheme::new(Codes::Q4_0).with_block([32])] {
        assert_eq!(scalar.quantize(scheme)?.to_ndarray::<f32>()?.sum(), -4.0);
    }
    Ok(())
}
