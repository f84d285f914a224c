//! Codes and scales, which Burn keeps in one allocation.

use binsparse::{
    DType, Error, Formula, Gpu, GpuTensor, Grid, Packing, Quantization, Result, Role, Strided,
    Unit, cubecl::server::MemoryLayoutStrategy, human_size,
};
use burn_backend::{
    Backend, DType as BurnType,
    ops::QTensorOps,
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

/// Burn's kind of code for a formula, which must be a signed code times a scale. Codes of a width
/// that Burn lacks already lie in one that it has.
fn code_kind(codes: DType, formula: &Quantization) -> Result<QuantValue> {
    let known = CODES.iter().find(|(ours, _)| *ours == codes.lane());
    let lacking = match known {
        _ if formula.table(Role::Codes).is_some() => "tables of codes".into(),
        _ if formula.get(Role::Zeros).is_some() => "zero points".into(),
        _ if formula.get(Role::Offsets).is_some() => "offsets".into(),
        None => format!("{codes} codes"),
        Some(&(_, kind)) => return Ok(kind),
    };
    Err(refuse(format!(
        "Burn has no {lacking}: its quantized values are signed codes times scales; \
         `dequantize` the tensor to give Burn its values"
    )))
}

pub fn export(
    tensor: &GpuTensor,
    formula: &Quantization,
    device: &CubeDevice,
) -> Result<CubeTensor> {
    let (gpu, last) = (tensor.gpu(), tensor.shape().len() - 1);
    let (kind, code_type) =
        (code_kind(tensor.element_type(), formula)?, tensor.element_type().lane());
    let coarsest = tensor.scale_block().expect("a formula without other parts has scales");
    let Layout { packed_axis, mut block } = Layout::choose(tensor.shape(), &coarsest, code_type)?;
    let grid_block = match &block {
        Some(block) => block.iter().map(|&extent| extent.into()).collect(),
        None => coarsest,
    };

    // Burn stores the packed axis innermost, and swaps it back in its metadata.
    let mut order: Vec<i64> = (0..=last as i64).collect();
    order.swap(packed_axis, last);
    block.iter_mut().for_each(|block| block.swap(packed_axis, last));
    let codes = tensor.permute(order.clone())?;
    let mut scales = tensor.scales(&grid_block)?.permute(order)?;
    if scales.is_quantized() {
        scales = scales.dequantize(DType::F32)?;
    }

    let scheme = scheme(kind, scales.dtype(), block.as_deref(), device);
    let widened = scale_type(scheme.scale_dtype());
    let bits = |tensor: &GpuTensor, dtype: DType| {
        tensor
            .shape()
            .iter()
            .fold(dtype.bits() as u128, |bits, &extent| bits.saturating_mul(extent.into()))
    };
    let size = bits(&codes, code_type).saturating_add(bits(&scales, widened)) / 8;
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
    let copies = [copy(&codes, &codes_part, code_type)?, copy(&scales, &scales_part, widened)?];
    copies.iter().try_for_each(GpuTensor::wait)?;
    Ok(CubeBackend::q_swap_dims(stored, packed_axis, last))
}

/// Keeps 16-bit scales where the device reads them. All others become `float32`, which is exact:
/// Burn's 8-bit scales have no sign, and few devices read them.
fn scheme(
    value: QuantValue,
    scales: DType,
    block: Option<&[u8]>,
    device: &CubeDevice,
) -> QuantScheme {
    let base = QuantScheme::default().with_value(value).with_store(QuantStore::PackedU32(0));
    let with = |dtype| block.map_or(base.per_tensor(dtype), |block| base.per_block(block, dtype));
    let kept = [ScaleDtype::F16, ScaleDtype::BF16].into_iter().find(|&dtype| {
        scale_type(dtype) == scales
            && CubeBackend::supports_dtype(device, BurnType::QFloat(with(dtype)))
    });
    with(kept.unwrap_or(ScaleDtype::F32))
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

    let scales = buffer::view(gpu, &scales, scale_type(scheme.scale_dtype()))?;
    let all: Vec<u64> = shape.iter().map(|&extent| extent.max(1)).collect();
    let block = scheme.block_size().map_or(all.clone(), |block| {
        block.to_dim_vec(shape.len()).into_iter().map(u64::from).collect()
    });
    let data = scales.contiguous()?.only_shard()?.handle().clone();
    let mut formula = Formula::scaled(Grid::new(&shape, &block, scales.dtype(), data));
    if let Some(global) = tensor.global() {
        let dtype = dense::import(gpu, &global)?.dtype();
        formula =
            formula.with(Role::ScaleScales, Grid::new(&shape, &all, dtype, buffer::words(&global)));
    }
    GpuTensor::from_packed(gpu, buffer::words(&codes), &packing, Some(formula))
}

fn parts(tensor: &CubeTensor) -> Result<(CubeTensor, CubeTensor)> {
    tensor.quantized_handles().ok_or_else(|| refuse("Burn's quantized tensor has no scales"))
}
