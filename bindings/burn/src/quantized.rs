//! Codes and scales, which Burn keeps in one allocation.

use binsparse::{
    DType, Error, Gpu, GpuTensor, Packing, Result, ScaleGrid, Strided, Unit,
    cubecl::server::MemoryLayoutStrategy, human_size,
};
use burn_backend::{
    Backend, DType as BurnType,
    ops::{FloatTensorOps, QTensorOps},
    quantization::{QuantMode, QuantScheme, QuantStore, QuantValue, ScaleDtype},
};
use burn_cubecl::{CubeBackend, CubeDevice, ops::empty_qtensor, tensor::CubeTensor};

use crate::{buffer, dense, layout::Layout, refuse};

/// Codes do not say whether they were clamped to a symmetric range, so the full range comes first.
const CODES: [(DType, QuantValue); 9] = [
    (DType::I8, QuantValue::Q8F),
    (DType::I8, QuantValue::Q8S),
    (DType::I4, QuantValue::Q4F),
    (DType::I4, QuantValue::Q4S),
    (DType::I2, QuantValue::Q2F),
    (DType::I2, QuantValue::Q2S),
    (DType::F4E2M1, QuantValue::E2M1),
    (DType::F8E4M3, QuantValue::E4M3),
    (DType::F8E5M2, QuantValue::E5M2),
];

fn scale_type(burn: ScaleDtype) -> DType {
    match burn {
        ScaleDtype::F32 => DType::F32,
        ScaleDtype::F16 => DType::F16,
        ScaleDtype::BF16 => DType::BF16,
        ScaleDtype::UE8M0 => DType::F8E8M0,
        ScaleDtype::UE4M3 => DType::F8E4M3,
    }
}

pub fn export(tensor: &GpuTensor, coarsest: &[u64], device: &CubeDevice) -> Result<CubeTensor> {
    let (gpu, last) = (tensor.gpu(), tensor.shape().len() - 1);
    let Layout { packed_axis, mut block } =
        Layout::choose(tensor.shape(), coarsest, tensor.dtype())?;
    let grid_block = match &block {
        Some(block) => block.iter().map(|&extent| extent.into()).collect(),
        None => coarsest.to_vec(),
    };

    // Burn stores the packed axis innermost, and swaps it back in its metadata.
    let mut order: Vec<i64> = (0..=last as i64).collect();
    order.swap(packed_axis, last);
    block.iter_mut().for_each(|block| block.swap(packed_axis, last));
    let codes = tensor.permute(order.clone())?;
    let scales = tensor.scales(&grid_block)?.permute(order)?;

    let scheme = scheme(&codes, scales.dtype(), block.as_deref(), device)?;
    let widened = scale_type(scheme.scale_dtype());
    let bits = |tensor: &GpuTensor, dtype: DType| {
        tensor
            .shape()
            .iter()
            .fold(dtype.bits() as u128, |bits, &extent| bits.saturating_mul(extent.into()))
    };
    let size = bits(&codes, codes.dtype()).saturating_add(bits(&scales, widened)) / 8;
    if size > gpu.buffer_limit().into() {
        return Err(Error::too_large(format!(
            "Burn needs codes and scales in one buffer: they take {}, and a buffer holds {}",
            human_size(size),
            human_size(gpu.buffer_limit().into())
        )));
    }

    let shape = buffer::burn_shape(codes.shape());
    let stored = empty_qtensor(shape, scheme, device, MemoryLayoutStrategy::Contiguous);
    let (codes_part, scales_part) = parts(&stored)?;
    let copy = |source: &GpuTensor, part, dtype| {
        let mut target = GpuTensor::from_handle(gpu, buffer::words(part), dtype, source.shape())?;
        source.enqueue_into(&mut target).map(|()| target)
    };
    let copies = [copy(&codes, &codes_part, codes.dtype())?, copy(&scales, &scales_part, widened)?];
    copies.iter().try_for_each(GpuTensor::wait)?;
    Ok(CubeBackend::q_swap_dims(stored, packed_axis, last))
}

/// Keeps 16-bit scales where the device reads them. All others become `float32`, which is exact:
/// Burn's 8-bit scales have no sign, and few devices read them.
fn scheme(
    codes: &GpuTensor,
    scales: DType,
    block: Option<&[u8]>,
    device: &CubeDevice,
) -> Result<QuantScheme> {
    let known = CODES.iter().find(|(ours, _)| *ours == codes.dtype());
    let &(_, value) =
        known.ok_or_else(|| refuse(format!("Burn has no {} codes", codes.dtype())))?;
    let base = QuantScheme::default().with_value(value).with_store(QuantStore::PackedU32(0));
    let with = |dtype| block.map_or(base.per_tensor(dtype), |block| base.per_block(block, dtype));
    let kept = [ScaleDtype::F16, ScaleDtype::BF16].into_iter().find(|&dtype| {
        scale_type(dtype) == scales
            && CubeBackend::supports_dtype(device, BurnType::QFloat(with(dtype)))
    });
    Ok(with(kept.unwrap_or(ScaleDtype::F32)))
}

pub fn import(gpu: &Gpu, tensor: &CubeTensor, scheme: &QuantScheme) -> Result<GpuTensor> {
    let known = CODES.iter().find(|(_, burn)| *burn == scheme.value);
    let Some(&(dtype, _)) = known.filter(|_| scheme.mode == QuantMode::Symmetric) else {
        return Err(refuse(format!("the values of {scheme:?} are not codes times scales")));
    };
    let (unit, from_last) = match scheme.store {
        QuantStore::Native => (Unit::U8, 0),
        QuantStore::PackedNative(from_last) => (Unit::U8, from_last),
        QuantStore::PackedU32(from_last) => (Unit::U32, from_last),
    };
    let (codes, scales) = parts(tensor)?;
    let (shape, Strided { shape: physical, strides, .. }) =
        (buffer::strided(tensor).shape, buffer::strided(&codes));
    let axis = shape.len() - 1 - from_last;
    let padding = physical[axis] * scheme.num_quants() as u64 - shape[axis];
    let packing =
        Packing { axis, padding, ..Packing::new(dtype, unit, physical).with_strides(strides) };

    let mut scales = buffer::view(gpu, &scales, scale_type(scheme.scale_dtype()))?;
    if let Some(global) = tensor.global() {
        scales = times_global(&scales, global)?;
    }
    let (block, grid) = match scheme.block_size() {
        Some(block) => (
            block.to_dim_vec(shape.len()).into_iter().map(u64::from).collect(),
            scales.shape().to_vec(),
        ),
        None => shape.iter().map(|&extent| (extent.max(1), extent.min(1))).unzip(),
    };
    let data = scales.contiguous()?.only_shard()?.handle().clone();
    let scales = ScaleGrid { block, shape: grid, dtype: scales.dtype(), data };
    GpuTensor::from_packed(gpu, buffer::words(&codes), &packing, Some(scales))
}

/// Two levels of scales as one. Burn multiplies a code by this same `float32` product.
fn times_global(scales: &GpuTensor, global: CubeTensor) -> Result<GpuTensor> {
    let blocks = dense::export(&scales.dequantize(DType::F32)?, &global.device)?;
    let global = CubeBackend::float_expand(global, blocks.meta.shape().clone());
    dense::import(scales.gpu(), &CubeBackend::float_mul(blocks, global))
}

fn parts(tensor: &CubeTensor) -> Result<(CubeTensor, CubeTensor)> {
    tensor.quantized_handles().ok_or_else(|| refuse("Burn's quantized tensor has no scales"))
}
