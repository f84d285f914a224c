//! Reads, checks and uploads what one launch needs.
//!
//! Kernels know no levels. Whatever the format, they get the stored blocks and one *key* for each: its
//! row-major number in the box of blocks around the window. Say that the window is rows `10..12` and
//! columns `4..8` of a CSR matrix, where `(10, 5)` and `(11, 4)` are stored. The box is 2 x 4, so the
//! keys are 1 and 4. Counted within the box, keys fit in 32 bits even if the tensor's size does not.

use std::ops::Range;

use rayon::prelude::*;

use super::{
    Gpu,
    formula::{FormulaInput, bindings},
    input::{BlockKeys, Input, fits},
};
use crate::{
    Buffer, DType, Error, Formula, Result, cpu,
    format::bits,
    gpu::choice::Route,
    layout::{Layout, Step, count, extents, row_major},
    plan::{Gather, Layer},
    rows::Rows,
    storage::{ArraySlice, Batch, JoinedSlices},
};

/// All that one launch reads.
#[derive(Clone)]
pub(super) struct Inputs {
    /// The stored elements, after their mirror if they have one.
    pub layers: Vec<Input>,
    /// A layout whose offset is negative where the mirror applies.
    pub triangle: Option<Layout>,
    pub tests_triangle: bool,
    /// What gives the output, if the elements are codes.
    pub formula: Option<FormulaInput>,
    /// The type of the output.
    pub dtype: DType,
    pub fill: u128,
}

impl Inputs {
    pub fn dense(input: Input, dtype: DType) -> Self {
        Self {
            layers: vec![input],
            triangle: None,
            tests_triangle: false,
            formula: None,
            dtype,
            fill: 0,
        }
    }

    /// The same buffers, seen through one more view operation.
    pub fn then(&self, step: &Step) -> Self {
        let mut view = self.clone();
        let operands = view.formula.iter_mut().flat_map(|formula| formula.operands.operands_mut());
        let inputs = view.layers.iter_mut().chain(operands.map(|operand| &mut operand.input));
        for layout in inputs.map(|input| &mut input.layout).chain(&mut view.triangle) {
            *layout = layout.clone().then(step);
        }
        view
    }

    /// Reads, checks and uploads what a window needs. `None` if that is too much for one launch.
    pub fn upload(gpu: &Gpu, gather: &Gather) -> Result<Option<Self>> {
        let storage = &gather.storage;
        match gather.route() {
            Some(Route::Stored) => {}
            Some(Route::Entries) => return Self::rekeyed(gpu, gather),
            Some(Route::Picked) => return Self::picked(gpu, gather),
            None => return Ok(None),
        }
        // A formula with more operands than the device can bind is applied on the host.
        let only_casts = Formula::new();
        let fused = Some(storage.formula.as_ref().unwrap_or(&only_casts)).filter(|formula| {
            gather.kernels_convert() && bindings(formula, storage.is_sparse()) <= gpu.bindings()
        });
        let moved = if fused.is_some() {
            &Gather { dequantizes: false, casts: Vec::new(), ..gather.clone() }
        } else {
            gather
        };
        let mut layers: Vec<Input> = Vec::new();
        for layer in moved.layers() {
            let region = layer.layout.bounds();
            let first = moved.layers()[0];
            // A mirror that has the same blocks, with the same values, shares their upload.
            let input = match layers
                .first()
                .filter(|_| !first.converts() && first.select() == layer.select())
            {
                Some(mirror) => Some(Input {
                    layout: layer.layout.addressed(&region, storage.tail, moved.words()),
                    ..mirror.clone()
                }),
                None => upload_layer(gpu, layer, &region)?,
            };
            let Some(input) = input else { return Ok(None) };
            layers.push(input);
        }
        let blocks = layers[0].keys.as_ref().map_or(1, |keys| keys.count.into());
        let upload = |formula| FormulaInput::upload(gpu, moved.layers()[0], formula, blocks);
        let formula = match fused.map(upload).transpose()? {
            Some(None) => return Ok(None),
            formula => formula.flatten(),
        };
        let (triangle, tests_triangle) =
            (gather.triangle().map(|side| side.as_sign(gather.words())), gather.tests_triangle());
        Ok(Some(Self {
            layers,
            triangle,
            tests_triangle,
            formula,
            dtype: gather.dtype(),
            fill: gather.fill()?,
        }))
    }

    /// The upload by [`Route::Picked`].
    fn picked(gpu: &Gpu, gather: &Gather) -> Result<Option<Self>> {
        let (dtype, layout) = (gather.dtype(), gather.own_order(Route::Picked));
        if !fits(gpu, gather.count(), dtype) {
            return Ok(None);
        }
        let values =
            ArraySlice::of(cpu::to_buffer(gather)?, gather.count() as usize * dtype.bits());
        let (data, bits) =
            (gpu.upload(&JoinedSlices::new(vec![values])?)?, dtype.bits().min(32) as u32);
        Ok(Some(Self::dense(Input { data, bits, layout, keys: None }, dtype)))
    }

    /// The upload by [`Route::Entries`].
    fn rekeyed(gpu: &Gpu, gather: &Gather) -> Result<Option<Self>> {
        let dtype = gather.dtype();
        let (keys, values) = match gather.picked_rows() {
            Some(rows) => keyed_rows(&rows)?,
            None => keyed_entries(gather)?,
        };
        if (keys.len() * dtype.bits().max(32) / 8) as u64 > gpu.limit {
            return Ok(None);
        }
        let upload = |bytes: Buffer| {
            gpu.upload(&JoinedSlices::new(vec![ArraySlice::of(bytes.clone(), bytes.len() * 8)])?)
        };
        let keys = BlockKeys {
            count: keys.len() as u32,
            handle: upload(keys.into())?,
            block_size: gather.words() as u32,
        };
        let layout = gather.own_order(Route::Entries);
        let input = Input {
            data: upload(values)?,
            bits: dtype.bits().min(32) as u32,
            layout,
            keys: Some(keys),
        };
        Ok(Some(Self { fill: gather.fill()?, ..Self::dense(input, dtype) }))
    }
}

/// The rising row-major positions of a window's entries, and their values.
fn keyed_entries(gather: &Gather) -> Result<(Vec<u32>, Buffer)> {
    let (strides, dtype) = (row_major(&gather.shape()), gather.dtype());
    let entries = gather.entries(&|found, values| {
        let keys = found.positions(&strides).into_iter().map(|key| key as u32);
        let values = found.sources.iter().map(|&source| bits::get(values, dtype.bits(), source));
        Ok(Vec::from_iter(keys.zip(values)))
    })?;
    let mut entries = entries.concat();
    entries.par_sort_unstable_by_key(|&(key, _)| key);
    let values = Buffer::build(dtype.bytes(entries.len()) as u64, "the window's values", |out| {
        for (index, &(_, value)) in entries.iter().enumerate() {
            bits::set(out, dtype.bits(), index, value);
        }
        Ok(())
    })?;
    Ok((entries.iter().map(|&(key, _)| key).collect(), values))
}

/// The same for rows, which need no sort.
fn keyed_rows(rows: &Rows) -> Result<(Vec<u32>, Buffer)> {
    let [count, columns] = rows.shape();
    let fibres = rows.band(0..count)?.into_fibres()?;
    let mut keys = bytemuck::pod_collect_to_vec(&fibres.indices);
    fibres.for_each_row(&mut keys, |row, keys| {
        keys.iter_mut().for_each(|key| *key += (row * columns) as u32);
    });
    Ok((keys, fibres.values))
}

/// The row-major numbers of a batch's blocks in `region`.
fn keys_of(batch: &Batch, region: &[Range<u64>]) -> ArraySlice {
    let mut keys = vec![0_u32; if region.is_empty() { 0 } else { batch.blocks() }];
    for ((column, range), stride) in
        batch.columns.iter().zip(region).zip(row_major(&extents(region)))
    {
        keys.iter_mut()
            .zip(column)
            .for_each(|(key, x)| *key += (x - range.start) as u32 * stride as u32);
    }
    let bits = keys.len() * 32;
    ArraySlice::of(keys, bits)
}

fn upload_layer(gpu: &Gpu, layer: Layer, region: &[Range<u64>]) -> Result<Option<Input>> {
    let (gather, tail) = (layer.gather, layer.gather.storage.tail);
    let block = count(extents(&region[tail..]));
    if !fits(gpu, block, gather.dtype()) {
        return Ok(None);
    }
    // The layout counts within `region`, so no less of a block may be read, though less may show.
    let selection = layer.select().with_block(&region[tail..]);
    // Operands are read by the selection, and must get the same blocks as their codes.
    let is_as_stored = !layer.converts() && selection.is_box(region);
    let parts = match is_as_stored.then(|| gather.storage.stretch(region)).transpose()?.flatten() {
        Some(stretch) => vec![(stretch.keys, stretch.values)],
        None => gather.storage.walk_selection(&selection, |batch| {
            Ok((keys_of(&batch, &region[..tail]), layer.array_slice(&batch)?))
        })?,
    };
    let (keys, values): (Vec<_>, Vec<_>) = parts.into_iter().unzip();
    let keys = JoinedSlices::new(keys)?;
    let blocks = keys.len() as u128 / 4;
    if !fits(gpu, blocks * block, gather.dtype()) || !fits(gpu, blocks, DType::U32) {
        return Ok(None);
    }
    let values = JoinedSlices::new(values)?;
    // An upload stops at whichever fault a thread meets first. The walk always gives the same report.
    let in_full = |error| match error {
        Error::Invalid(_) => gather.storage.walk(region, |_| Ok(())).err().unwrap_or(error),
        _ => error,
    };
    let (keys, data) = if tail > 0 {
        let [handle, data] = gpu.upload_all([&keys, &values]).map_err(in_full)?;
        let block_size = block as u32 * gather.words() as u32;
        (Some(BlockKeys { handle, count: blocks as u32, block_size }), data)
    } else {
        (None, gpu.upload(&values)?)
    };
    Ok(Some(Input {
        data,
        bits: gather.dtype().bits().min(32) as u32,
        layout: layer.layout.addressed(region, tail, gather.words()),
        keys,
    }))
}
