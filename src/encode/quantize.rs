//! Quantizing into a sparse layout, in time and memory that follow the stored values.
//!
//! The values are first stored as floats, in blocks that cut no block of the scheme. The list of
//! those is a small dense tensor, which the one quantizer takes like any other. If these are not
//! the target's own blocks, the codes then move there: a scheme's block of 32 gives two stored
//! blocks of 16 x 16 the same scale. So the values never depend on the layout.

use super::{
    Encoded, Job, format,
    parts::{logical_block, stored_group},
};
use crate::{
    DType, Descriptor, Detail, Device, Error, Level, Meter, Result, Scheme, Tensor,
    layout::{Layout, count, grid_shape},
    tensor::Quantizer,
    values::scheme::{Block, Fit},
};

/// Encodes a view of a `pending` quantization. The job's target has a sparse level.
pub(super) fn encode(view: &Tensor, pending: &Quantizer, job: Job) -> Result<Encoded> {
    let (input, target) = (pending.input.settled(&Device::Cpu)?, &job.target);
    let (shape, values) = (input.shape(), input.values(&Device::Cpu)?);
    if values.storage.is_sparse() && !DType::F32.equals(0)(values.fill()?) {
        return Err(Error::request(
            "cannot quantize to a sparse layout: the fill is not 0, and a quantized tensor has none",
        ));
    }
    let whole = |shape: &[u64]| Vec::from_iter(shape.iter().map(|&extent| extent.max(1)));
    let mut one_block = whole(&target.storage_shape);
    one_block[..target.tail_start()].fill(1);
    // Blocks are chosen before the view operations, which hide how they will lie in stored ones.
    let together = match logical_block(target, &one_block) {
        together if view.steps.is_empty() => together,
        together if count(&together) == 1 => vec![1; shape.len()],
        _ => shape.into(),
    };
    let block = pending.block_within(&together)?;
    let viewed = view.steps.iter().fold(Layout::blocks(shape, &block), Layout::then).grain();
    let (group, is_single) = (stored_group(target, &viewed), block == whole(shape));
    if count(&group) == 1 && count(&block) > 1 && !is_single {
        return Err(Error::request(format!(
            "cannot quantize in blocks of {block:?}: this layout stores no such values together, so \
             each would need a scale of its own; choose a layout with dense blocks, such as \
             bsr:1x32, or one scale for the whole tensor"
        ))
        .with(Detail::Option { name: "block" }));
    }

    // The work below counts its blocks in stored dimensions, which the caller's meter must not show.
    let mut scheme = pending.scheme.clone().with_block(block.clone());
    scheme.meter = scheme.meter.map(|_| Meter::new());
    // The zeros around stored values would widen their span, and a zero needs the right offset.
    let takes_lists = scheme.codes.recipe().fit != Fit::Span;
    let holds_blocks =
        view.steps.is_empty() && (is_single || logical_block(target, &group) == block);
    let encoded = if takes_lists && holds_blocks {
        quantize_stored(&input, &scheme, (!is_single).then_some(group), job)?
    } else {
        let codes = if takes_lists && values.storage.is_sparse() && count(shape) > 0 {
            let (target, group) = match is_single {
                true => (Descriptor::coo(shape, DType::F32, 0), None),
                false => {
                    (tiles(shape, &block)?, Some([vec![1; shape.len()], block.clone()].concat()))
                }
            };
            let job = Job { target, index_types: &[], drops: false, keeps_form: None, ..job };
            quantize_stored(&input, &scheme, group, job)?.finish()?
        } else {
            Quantizer::new(input.clone(), scheme.clone())?.settle(&Device::Cpu)?
        };
        let pattern = view.steps.iter().cloned().fold(input.clone(), |all, step| all.then(step));
        job.store_codes(&view.over(codes), &pattern)?
    };
    if let Some((meter, inner)) = pending.scheme.meter.as_ref().zip(scheme.meter) {
        meter.take_over(&inner, &block);
    }
    Ok(encoded)
}

/// The layout that lists the blocks of a scheme in which anything is stored.
fn tiles(shape: &[u64], block: &[u64]) -> Result<Descriptor> {
    let rank = shape.len();
    let levels = vec![Level::Sparse(rank), Level::Dense(rank)];
    format::checked(Descriptor {
        storage_shape: [grid_shape(shape, block), block.into()].concat(),
        combine_dims: Some((0..rank).map(|axis| vec![axis, rank + axis]).collect()),
        slice: Some(shape.iter().map(|&extent| [0, extent]).collect()),
        ..Descriptor::new(shape.into(), levels, DType::F32, 0)
    })
}

/// Stores `input` as the job says, and quantizes the stored values with one scale for each `group`
/// of them, or one in all. Padding is zero, so it changes no scale.
fn quantize_stored(
    input: &Tensor,
    scheme: &Scheme,
    group: Option<Vec<u64>>,
    job: Job,
) -> Result<Encoded> {
    let scratch = job.scratch;
    let mut encoded = Job { keeps_form: None, ..job }.store_values(input)?;
    let Descriptor { storage_shape, stored_values, .. } = &encoded.descriptor;
    // The last dimension above the dense ones becomes the list.
    let first = encoded.descriptor.tail_start() - 1;
    let mut shape = storage_shape[first..].to_vec();
    shape[0] = stored_values.checked_div(count(&shape[1..]) as u64).unwrap_or(0);
    let block = group.as_ref().map_or(Block::All, |group| Block::Extents(group[first..].into()));
    let values = [("values".into(), encoded.arrays["values"].clone())].into();
    let list = Tensor::from_arrays(Descriptor::dense(&shape, DType::F32, false), values)?;
    let codes = list.quantize(Scheme { block, ..scheme.clone() })?;
    encoded.put_view(&codes, Some(&group.unwrap_or_default()), scratch)?;
    Ok(encoded)
}
