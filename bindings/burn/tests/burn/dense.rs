//! Tensors without scales, in both directions.

use binsparse::{DType, GpuTensor};
use binsparse_burn::{from_burn, load, to_burn};
use burn_tensor::{Bool, DeviceKind, Int, Tensor};

use super::*;

fn shares_buffer(left: &GpuTensor, right: &GpuTensor) -> bool {
    let memory =
        |tensor: &GpuTensor| tensor.only_shard().unwrap().handle().clone().binding().claim_key().0;
    memory(left) == memory(right)
}

#[test]
fn a_sparse_file_loads() {
    let fixture = |name| format!("{}/../../fixtures/{name}", env!("CARGO_MANIFEST_DIR"));
    let open = |name| binsparse::open(fixture(name)).unwrap().astype(DType::F32).unwrap();
    let bsr: Tensor<2> = load(&open("bsr_11x37.bsp.h5"), &device()).unwrap();
    assert_eq!(read(bsr.clone()), values(&open("bsr_11x37.npy")));
    check_matmul(&bsr, &open("bsr_11x37.npy"), "BSR");
    let gcxs: Tensor<3> = load(&open("gcxs_10x20x30.bsp.h5"), &device()).unwrap();
    assert_eq!(read(gcxs), values(&open("gcxs_10x20x30.npy")));
}

#[test]
fn the_device_is_the_first_of_cuda_or_else_burns_default() {
    #[cfg(feature = "cuda")]
    if binsparse::Gpu::cuda(0).is_ok() {
        return assert_eq!(device(), Device::cuda(0));
    }
    assert_eq!(device(), Device::wgpu(DeviceKind::DefaultDevice));
}

#[test]
fn views_share_the_buffer_where_burn_has_their_strides() -> binsparse::Result<()> {
    let base = on_gpu(&random(&[8, 12]));
    for (case, view, shared) in [
        ("whole", base.clone(), true),
        ("transposed", base.permute([1, 0])?, true),
        ("first rows", base.slice([0..3, 0..12])?, true),
        ("corner", base.slice([0..5, 0..7])?, true),
        ("column", base.slice([0..8, 0..1])?, true),
        ("repeated row", base.slice([0..1, 0..12])?.expand([6, 12])?, true),
        ("repeated column", base.slice([0..8, 0..1])?.expand([8, 4])?, true),
        ("offset", base.slice([1..8, 2..12])?, false),
        ("flipped", base.flip([1])?, false),
        ("no strides", base.permute([1, 0])?.reshape([16, 6])?, false),
    ] {
        let (burn, expected): (Tensor<2>, _) = (to_burn(&view, &device())?, on_host(&view));
        assert_eq!(read(burn.clone()), values(&expected), "{case}");
        check_matmul(&burn, &expected, case);
        assert_eq!(shares_buffer(&from_burn(burn.clone())?, &base), shared, "{case}");
        let doubled: Vec<f32> = values(&expected).iter().map(|x| x * 2.0).collect();
        assert_eq!(read(burn * 2.0), doubled, "{case}");
    }
    assert_eq!(values(&on_host(&base)), values(&random(&[8, 12])), "Burn wrote to our tensor");
    Ok(())
}

#[test]
fn burns_views_come_back() -> binsparse::Result<()> {
    let burn = uploaded::<2>(&random(&[16, 64])) + 1.0;
    for view in [
        burn.clone(),
        burn.clone().transpose(),
        burn.clone().slice([4..9, 0..33]),
        burn.clone().slice([0..1, 0..64]).expand([3, 64]),
    ] {
        assert_eq!(values(&on_host(&from_burn(view.clone())?)), read(view));
    }
    let (ours, before) = (from_burn(burn.clone())?, read(burn.clone()));
    assert_ne!(read(burn + 1.0), before);
    assert_eq!(values(&on_host(&ours)), before, "Burn wrote to a shared buffer");
    Ok(())
}

#[test]
fn each_type_crosses_or_is_named_as_missing() -> binsparse::Result<()> {
    use burn_tensor::DType as B;
    let numbers = array(&[3, 5], 0..15i32);
    for (dtype, burn_type) in [
        (DType::I8, B::I8),
        (DType::I16, B::I16),
        (DType::I32, B::I32),
        (DType::I64, B::I64),
        (DType::U8, B::U8),
        (DType::U16, B::U16),
        (DType::U32, B::U32),
        (DType::U64, B::U64),
        (DType::F16, B::F16),
        (DType::BF16, B::BF16),
        (DType::F32, B::F32),
        (DType::F64, B::F64),
    ] {
        let tensor = numbers.astype(dtype)?;
        let doubled = match burn_type.is_float() {
            true => load(&tensor, &device()).and_then(|x: Tensor<2>| from_burn(x.clone() + x)),
            false => {
                load(&tensor, &device()).and_then(|x: Tensor<2, Int>| from_burn(x.clone() + x))
            }
        };
        if device().supports_dtype(burn_type) {
            let doubled = doubled?;
            assert_eq!(doubled.dtype(), dtype);
            assert_eq!(values(&on_host(&doubled)), values(&array(&[3, 5], (0..30).step_by(2))));
        } else {
            assert!(doubled.unwrap_err().to_string().contains(&format!("Burn has no {dtype}")));
        }
    }
    Ok(())
}

#[test]
fn booleans_cross() -> binsparse::Result<()> {
    let mask = array(&[3, 7], (0..).map(|i| i % 3 == 0 || i == 10));
    let burn: Tensor<2, Bool> = to_burn(&on_gpu(&mask).permute([1, 0])?, &device())?;
    assert_eq!(read(burn.clone().float()), values(&mask.permute([1, 0])?));
    let back = from_burn(burn.bool_not().transpose())?;
    assert_eq!(on_host(&back).to_ndarray::<bool>()?, !mask.to_ndarray::<bool>()?);
    Ok(())
}

#[test]
fn empty_tensors_cross() -> binsparse::Result<()> {
    let burn: Tensor<2> = load(&random(&[0, 3]), &device())?;
    assert_eq!(burn.dims(), [0, 3]);
    assert_eq!(from_burn(burn)?.to_dense()?.shape, [0, 3]);
    let own = Tensor::<2>::empty([2, 0], &device());
    assert_eq!(from_burn(own)?.to_dense()?.shape, [2, 0]);
    let mask: Tensor<2, Bool> = load(&array(&[0, 3], [true]), &device())?;
    assert_eq!(mask.dims(), [0, 3]);
    Ok(())
}
