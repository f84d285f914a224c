//! Tensors without scales.

use binsparse::{DType, Gpu, GpuTensor, Result, Strided};
use burn_backend::{
    Backend, BoolStore, DType as BurnType, get_or_init_device_settings, ops::FloatTensorOps,
};
use burn_cubecl::{CubeBackend, CubeDevice, tensor::CubeTensor};

use crate::{buffer, refuse};

const TYPES: [(DType, BurnType); 13] = [
    (DType::Bool, BurnType::Bool(BoolStore::U8)),
    (DType::I8, BurnType::I8),
    (DType::I16, BurnType::I16),
    (DType::I32, BurnType::I32),
    (DType::I64, BurnType::I64),
    (DType::U8, BurnType::U8),
    (DType::U16, BurnType::U16),
    (DType::U32, BurnType::U32),
    (DType::U64, BurnType::U64),
    (DType::F16, BurnType::F16),
    (DType::BF16, BurnType::BF16),
    (DType::F32, BurnType::F32),
    (DType::F64, BurnType::F64),
];

pub fn export(tensor: &GpuTensor, device: &CubeDevice) -> Result<CubeTensor> {
    let bool_type = get_or_init_device_settings::<CubeBackend>(device).bool_dtype;
    if tensor.dtype() == DType::Bool && bool_type != BoolStore::U8 {
        let floats = export(&bools_as_floats(tensor)?, device)?;
        return Ok(CubeBackend::float_not_equal_elem(floats, 0.0.into(), bool_type));
    }
    let usable = || TYPES.iter().filter(|(_, burn)| CubeBackend::supports_dtype(device, *burn));
    let Some(&(_, dtype)) = usable().find(|(ours, _)| *ours == tensor.dtype()) else {
        let names: Vec<_> = usable().map(|(ours, _)| ours.name()).collect();
        return Err(refuse(format!(
            "Burn has no {} on this device; convert it with `astype` to one of {}",
            tensor.dtype(),
            names.join(", ")
        )));
    };
    let shard = tensor.only_shard()?;
    let shape = buffer::burn_shape(tensor.shape());
    let handle = shard.handle().clone();
    let mut burn =
        CubeTensor::new_contiguous(device.client(), device.clone(), shape, handle, dtype);
    if !tensor.is_contiguous() {
        // Burn has no offset, and no negative stride.
        let forward = |at: &Strided| at.offset == 0 && at.strides.iter().all(|&step| step >= 0);
        let Some(at) = shard.strided().filter(forward) else {
            return export(&tensor.contiguous()?, device);
        };
        for axis in (0..at.shape.len()).filter(|&axis| at.shape[axis] > 1) {
            burn.meta.strides[axis] = at.strides[axis] as usize;
        }
    }
    Ok(burn)
}

/// For a backend whose kernels cannot read bytes.
fn bools_as_floats(tensor: &GpuTensor) -> Result<GpuTensor> {
    let bytes = tensor.contiguous()?.only_shard()?.handle().clone();
    GpuTensor::from_handle(tensor.gpu(), bytes, DType::U8, tensor.shape())?.dequantize(DType::F32)
}

pub fn import(gpu: &Gpu, tensor: &CubeTensor) -> Result<GpuTensor> {
    match (tensor.dtype, TYPES.iter().find(|(_, burn)| *burn == tensor.dtype)) {
        (_, Some(&(dtype, _))) => buffer::view(gpu, tensor, dtype),
        (BurnType::Flex32, _) => buffer::view(gpu, tensor, DType::F32),
        (BurnType::Bool(BoolStore::U32), _) => {
            let mut low_bytes = buffer::strided(tensor);
            low_bytes.strides.iter_mut().for_each(|stride| *stride *= 4);
            GpuTensor::from_strided(gpu, buffer::words(tensor), DType::Bool, &low_bytes)
        }
        (dtype, None) => Err(refuse(format!("Burn's {dtype:?} has no counterpart"))),
    }
}
