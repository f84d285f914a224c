//! What Burn cannot hold gets an error that says why.

use binsparse::{Codes, Result, Role, Scheme};
use binsparse_burn::{Kind, gpu, load, to_burn};
use burn_tensor::{Bool, DeviceKind, Float, Int};

use super::*;

#[track_caller]
fn refused<const D: usize, K: Kind>(tensor: &GpuTensor, cause: &str) {
    let Err(error) = to_burn::<D, K>(tensor, &device()) else { panic!("accepted: {cause}") };
    assert!(error.to_string().contains(cause), "{error}");
}

fn q4(shape: &[usize], block: &[u64]) -> Ours {
    random(shape).quantize(Scheme::new(Codes::Q4S).with_block(block.to_vec())).unwrap()
}

#[test]
fn wrong_ranks_and_kinds() {
    let floats = on_gpu(&random(&[2, 8]));
    refused::<3, Float>(&floats, "the shape [2, 8] has rank 2, not 3");
    refused::<1, Float>(&on_gpu(&random(&[])), "no tensors of rank 0");
    refused::<2, Int>(&floats, "float32 is not of Burn's kind Int");
    refused::<1, Float>(&on_gpu(&array(&[2], [1, 2])), "int32 is not of Burn's kind Float");
    refused::<2, Bool>(&on_gpu(&q4(&[2, 8], &[8])), "a quantized tensor of packed[int4] is not");
}

#[test]
fn types_that_burn_lacks() -> Result<()> {
    for dtype in [DType::C64, DType::F8E4M3, DType::I4] {
        let tensor = on_gpu(&array(&[8], 0..8).astype(dtype)?);
        refused::<1, Float>(&tensor, &format!("Burn has no {dtype} on this device"));
    }
    Ok(())
}

#[test]
fn quantized_views_without_a_layout() -> Result<()> {
    let base = on_gpu(&q4(&[8, 32], &[16]));
    for (view, cause) in [
        (base.slice([0..3, 0..12])?, "no extent is a multiple of the 8 codes in a word"),
        (base.slice([0..8, 1..25])?, "its scales change between blocks of [1, 1]"),
        (base.permute([1, 0])?.reshape([4, 64])?, "must share a scale"),
        (base.slice([0..0, 0..32])?, "it has no elements"),
    ] {
        refused::<2, Float>(&view, cause);
        let dense: Tensor<2> = to_burn(&view.dequantize(DType::F32)?, &device())?;
        assert_eq!(read(dense), values(&on_host(&view)));
    }
    let deep = on_gpu(&q4(&[16, 1, 1, 1, 1, 3], &[8, 1, 1, 1, 1, 1]));
    refused::<6, Float>(&deep, "one of the last 5 axes");
    Ok(())
}

#[test]
fn tensors_larger_than_a_buffer() -> Result<()> {
    let small = gpu(&device())?.with_buffer_limit(256);
    refused::<2, Float>(
        &random(&[16, 16]).astype(DType::F16)?.to_gpu(&small)?,
        "lies in 2 buffers",
    );
    refused::<2, Float>(&q4(&[16, 32], &[32]).to_gpu(&small)?, "codes and scales in one buffer");
    Ok(())
}

#[test]
fn tensors_of_another_device() -> Result<()> {
    // CubeCL starts a second device for an adapter that is named in another way.
    let kinds = [DeviceKind::Cpu, DeviceKind::DiscreteGpu(0), DeviceKind::IntegratedGpu(0)];
    let adapters = Device::enumerate(burn_tensor::DeviceType::Wgpu).into_vec();
    let other = kinds.map(Device::wgpu).into_iter().find(|device| adapters.contains(device));
    let (other, tensor) = (other.expect("an adapter"), random(&[2, 8]));
    assert_eq!(read::<2>(load(&tensor, &other)?), values(&tensor));
    refused::<2, Float>(&tensor.to_gpu(&gpu(&other)?)?, "on another device");
    Ok(())
}

#[test]
fn formulas_that_burn_lacks() -> Result<()> {
    let preset = |codes| random(&[4, 64]).quantize(Scheme::new(codes)).map(|codes| on_gpu(&codes));
    let zeros = Grid::new(&[4], &[4], DType::I8, vec![3_i8].into());
    let centred = Dense::new([4], DType::I8, vec![0_i8; 4])
        .with_formula(Formula::new().with(Role::Zeros, zeros));
    refused::<2, Float>(&preset(Codes::Q4_1)?, "Burn has no offsets");
    refused::<2, Float>(&preset(Codes::Nf4)?, "Burn has no tables");
    refused::<1, Float>(&on_gpu(&Ours::from_dense(centred)?), "Burn has no zero points");
    refused::<1, Float>(
        &on_gpu(&with_scales(&[4], DType::U8, &[0; 4], &[4], &[1.0])),
        "Burn has no uint8 codes",
    );
    Ok(())
}
