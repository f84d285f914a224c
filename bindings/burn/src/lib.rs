// Packaging moves the page, and this variable with it.
#![doc = include_str!(concat!("../", env!("CARGO_PKG_README")))]
#![deny(missing_docs)]

mod backend;
mod buffer;
mod dense;
mod layout;
mod quantized;

use binsparse::{Error, Gpu, GpuTensor, Result, cubecl::Device as CubeDevice};
use burn_dispatch::DispatchDevice;
use burn_tensor::{Bool, DType, Device, Float, Int, Tensor, kind::Basic};

/// Burn's first CUDA device, if the feature `cuda` is on and there is one, or else its default wgpu
/// device. Call this before Burn first uses wgpu, which otherwise uploads more slowly.
pub fn device() -> Result<Device> {
    #[cfg(feature = "cuda")]
    if Gpu::cuda(0).is_ok() {
        return Ok(Device::new(DispatchDevice::Cube(CubeDevice::Cuda(Default::default()))));
    }
    Gpu::wgpu().map(|_| Device::new(DispatchDevice::Cube(default_wgpu())))
}

/// The GPU behind a device of Burn's.
pub fn gpu(device: &Device) -> Result<Gpu> {
    gpu_of(&cube_device(device)?)
}

/// Makes a tensor dense on Burn's device. A quantized one stays quantized.
pub fn load<const D: usize, K: Kind>(
    tensor: &binsparse::Tensor,
    device: &Device,
) -> Result<Tensor<D, K>> {
    check_rank::<D>(tensor.shape())?;
    to_burn(&tensor.to_gpu(&gpu(device)?)?, device)
}

/// Hands a tensor on [`gpu(device)`](gpu) to Burn, with the same values.
///
/// Burn may share its buffer, and then sees what is later materialized into `tensor`.
pub fn to_burn<const D: usize, K: Kind>(
    tensor: &GpuTensor,
    device: &Device,
) -> Result<Tensor<D, K>> {
    check_rank::<D>(tensor.shape())?;
    let device = cube_device(device)?;
    tensor.wait()?;
    if device.client().check([tensor.only_shard()?.handle()]).is_err() {
        return Err(refuse(format!("the tensor is on another device than Burn's {device:?}")));
    }
    let primitive = match tensor.formula() {
        Some(formula) => quantized::export(tensor, &formula, &device)?,
        None => dense::export(tensor, &device)?,
    };
    if !K::holds(primitive.dtype) {
        let (dtype, kind) = (tensor.element_type(), K::NAME);
        let quantized = if tensor.is_quantized() { "quantized " } else { "" };
        return Err(refuse(format!("a {quantized}tensor of {dtype} is not of Burn's kind {kind}")));
    }
    Ok(Tensor::from_dispatch(backend::wrap(primitive)))
}

/// A tensor of Burn's as a [`GpuTensor`] that shares its values, or its codes.
pub fn from_burn<const D: usize, K: Kind>(tensor: Tensor<D, K>) -> Result<GpuTensor> {
    let primitive = backend::unwrap(tensor.into_dispatch())?;
    if primitive.meta.is_tiled() {
        return Err(refuse("Burn stores this tensor in tiles, which only its matmul reads"));
    }
    let gpu = gpu_of(&primitive.device)?;
    match primitive.dtype {
        DType::QFloat(scheme) => quantized::import(&gpu, &primitive, &scheme),
        _ => dense::import(&gpu, &primitive),
    }
}

/// Burn's three kinds of tensor. A quantized tensor is of the kind [`Float`].
pub trait Kind: Basic {
    /// Its name in messages.
    const NAME: &str;

    /// Whether a tensor of this kind can have elements of `dtype`.
    fn holds(dtype: DType) -> bool;
}

impl Kind for Float {
    const NAME: &str = "Float";

    fn holds(dtype: DType) -> bool {
        dtype.is_float() || matches!(dtype, DType::QFloat(_))
    }
}

impl Kind for Int {
    const NAME: &str = "Int";

    fn holds(dtype: DType) -> bool {
        dtype.is_int() || dtype.is_uint()
    }
}

impl Kind for Bool {
    const NAME: &str = "Bool";

    fn holds(dtype: DType) -> bool {
        dtype.is_bool()
    }
}

fn check_rank<const D: usize>(shape: &[u64]) -> Result<()> {
    match shape.len() {
        0 => Err(refuse("Burn has no tensors of rank 0; reshape it to [1]")),
        rank if rank == D => Ok(()),
        rank => Err(refuse(format!("the shape {shape:?} has rank {rank}, not {D}"))),
    }
}

fn default_wgpu() -> CubeDevice {
    CubeDevice::Wgpu(Default::default())
}

fn cube_device(device: &Device) -> Result<CubeDevice> {
    // Burn's features decide whether there are other variants.
    #[allow(unreachable_patterns)]
    match device.clone().without_autodiff().as_dispatch() {
        DispatchDevice::Cube(device) => Ok(device.clone()),
        _ => Err(refuse(format!("{device:?} is not one of Burn's CubeCL devices"))),
    }
}

fn gpu_of(device: &CubeDevice) -> Result<Gpu> {
    if *device == default_wgpu() { Gpu::wgpu() } else { Ok(Gpu::from_client(device.client())) }
}

fn refuse(why: impl Into<String>) -> Error {
    Error::request(why)
}
