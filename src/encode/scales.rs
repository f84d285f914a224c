//! Quantized targets: scales that follow their codes to a new layout, and new ones.

use num_integer::gcd;

use super::{Encoded, blocks::Blocks, format, is_uniform};
use crate::{
    Buffer, DType, Dense, Descriptor, Device, Error, Number, Result, Scheme, Tensor,
    format::bits,
    layout::{Layout, Preimages, count, extents, grid_shape, row_major, whole},
    plan::Layer,
    storage::{Batch, sort::Entry},
};

/// An entry's value has its code in the low byte, and its scale above.
const CODE_BITS: u32 = 8;

/// Whether a code and its scale are what is not stored: code 0, whose value is not -0 or NaN.
pub(super) fn gives_zero(value: u128, scale_type: DType) -> bool {
    value as u8 == 0 && Number::decode(scale_type, value >> CODE_BITS).keeps_zero()
}

/// Each code of a quantized batch with its scale, in 64 bits.
pub(super) fn codes_with_scales(layer: &Layer, batch: &Batch) -> Result<Buffer> {
    let storage = &layer.gather.storage;
    let scales = storage.scales.as_ref().expect("the tensor is quantized");
    let (grid, size) = (scales.batch(storage, batch), batch.block_size());
    let (codes, factors) = (layer.values(batch)?, scales.storage.read(&grid)?);
    let block = Preimages::of_blocks(&[], &whole(&extents(&batch.tail)), (0..size).collect());
    let cells = scales.of_tail(storage, &batch.tail).relative_to(&grid.tail);
    let cells = &cells.positions_in(&extents(&grid.tail)).images(block.columns, size)[0];
    let (each, mut pairs) = (grid.block_size(), Vec::with_capacity(batch.elements()));
    for block in 0..batch.blocks() {
        pairs.extend(cells.iter().enumerate().map(|(offset, &cell)| {
            let code = bits::get(&codes, storage.dtype.bits(), block * size + offset);
            let place = block * each + cell as usize;
            (bits::get(&factors, scales.storage.dtype.bits(), place) << CODE_BITS | code) as u64
        }));
    }
    Ok(pairs.into())
}

/// Stores the scales that the entries of a quantized tensor carry.
pub(super) fn carry<E: Entry>(
    encoded: &mut Encoded,
    tensor: &Tensor,
    blocks: &Blocks<E>,
) -> Result<()> {
    let Some(((_, dtype), grain)) = tensor.quantization().zip(tensor.scale_block()?) else {
        return Ok(());
    };
    let (target, tail) = (&encoded.descriptor, encoded.descriptor.tail_start());
    let block = stored_grain(target, &grain);
    let (shape, cell) = (&target.storage_shape[tail..], &block[tail..]);
    let grid = grid_shape(shape, cell);
    let (steps, strides, each) = (row_major(shape), row_major(&grid), count(&grid) as usize);
    let place = |offset: usize| -> u64 {
        (0..shape.len()).map(|d| offset as u64 / steps[d] % shape[d] / cell[d] * strides[d]).sum()
    };
    // A cell without entries takes its neighbours' scale if it can, so that one may serve all.
    let first = blocks.first_value().map(|value| value >> CODE_BITS);
    let spare = first.filter(|scale| gives_zero(scale << CODE_BITS, dtype)).unwrap_or(dtype.one());
    let data = Buffer::build(dtype.bytes(blocks.heads.len() * each) as u64, "the scales", |out| {
        bits::fill(out, spare, dtype.bits());
        blocks.scatter(out, each, dtype.bits(), |offset, value| {
            (place(offset) as usize, value >> CODE_BITS)
        });
        Ok(())
    })?;
    encoded.put_scales((!is_uniform(&data, dtype)).then_some(block), dtype, data)
}

/// A block of stored dimensions that lies within one logical block of `grain`.
fn stored_grain(target: &Descriptor, grain: &[u64]) -> Vec<u64> {
    let pad = |((extent, shown), &grain): ((u64, std::ops::Range<u64>), &u64)| {
        let spans_axis = grain >= shown.end - shown.start;
        (extent, if spans_axis { extent.max(1) } else { gcd(grain, shown.start) })
    };
    let (shape, grain): (Vec<u64>, Vec<u64>) =
        target.padded_axes().into_iter().zip(grain).map(pad).unzip();
    let steps = format::to_stored_order(target);
    let mut block = steps.iter().fold(Layout::blocks(&shape, &grain), Layout::then).grain();
    block[..target.tail_start()].fill(1);
    block
}

/// Checks that the scheme's block lies within the dense tail.
pub(super) fn check(scheme: &Scheme, target: &Descriptor) -> Result<()> {
    let (shape, tail) = (&target.storage_shape, target.tail_start());
    let block = scheme.block_for(shape)?;
    match scheme.block.as_ref().zip(block[..tail].iter().position(|&extent| extent > 1)) {
        Some((given, dim)) => Err(Error::request(format!(
            "cannot quantize in blocks of {given:?}: they would span dimension {dim} of the stored \
             shape {shape:?}, and only those after the last sparse level can share a scale; choose \
             a layout with dense blocks, such as bsr:1x32, or one scale for the whole tensor"
        ))),
        None => Ok(()),
    }
}

/// Quantizes the stored values, as a dense list of blocks. Padding is zero, so it changes no scale.
pub(super) fn quantize(encoded: &mut Encoded, scheme: &Scheme) -> Result<()> {
    let Descriptor { storage_shape, stored_values, .. } = &encoded.descriptor;
    let (block, tail) = (scheme.block_for(storage_shape)?, encoded.descriptor.tail_start());
    // The last dimension above the tail becomes the list.
    let first = tail.saturating_sub(1);
    let mut shape = storage_shape[first..].to_vec();
    if tail > 0 {
        shape[0] = stored_values.checked_div(count(&shape[1..]) as u64).unwrap_or(0);
    }
    let listed = Scheme { block: scheme.block.as_ref().map(|_| block[first..].into()), ..*scheme };
    let values = Dense { shape, dtype: DType::F32, values: encoded.values()?, scales: None };
    let dense = Tensor::from_dense(values)?.quantize(listed)?.to_dense(&Device::Cpu)?;
    let grid = dense.scales.expect("a quantized tensor has scales");
    encoded.descriptor.value_type = dense.dtype;
    encoded.put("values", dense.dtype, dense.values);
    encoded.put_scales(scheme.block.as_ref().map(|_| block), grid.dtype, grid.data)
}
