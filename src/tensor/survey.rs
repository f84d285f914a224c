//! The range of a tensor's values, which a quantization may need before its first block.

use super::{Device, Tensor, summary::check_countable};
use crate::{
    Result, cpu,
    format::bits,
    layout::Step,
    plan::Gather,
    system::simd::vectorized,
    values::{
        rule::{Extremes, span},
        scheme::{Fit, not_finite},
    },
};

/// With more elements than this for each stored value, following the entries beats making them dense.
const THIN: u128 = 16;

impl Tensor {
    /// The greatest and the least of its `float32` values, in a pass on the CPU.
    pub(super) fn survey(&self) -> Result<[f32; 2]> {
        let tensor = self.settled(&Device::Cpu)?;
        let (gather, stored) = (tensor.values(&Device::Cpu)?, tensor.descriptor().stored_values);
        // A small file can repeat its one value in blocks of any size.
        if gather.storage.iso {
            check_countable(gather.count().min(stored.into()))?;
        }
        let only_moves =
            |step: &Step| matches!(step, Step::Reshape(_) | Step::Permute(_) | Step::Flip(_));
        let shows_all_stored = tensor.steps.iter().all(only_moves)
            && tensor.descriptor().slice.is_none()
            && gather.mirror.is_none();
        let found = if shows_all_stored {
            let layer = gather.layers()[0];
            let found = layer.walk(|batch| Ok(measure(&layer.values(&batch)?)))?;
            with_fill(&gather, found, stored.into())
        } else {
            of_view(&without_broadcasts(gather), stored.into())
        }?;
        let all = found.into_iter().reduce(|a, b| [a[0].max(b[0]), a[1].max(b[1])]);
        Some(all.map_or([0.0; 2], span))
            .filter(|ends| ends.iter().all(|end| end.is_finite()))
            .ok_or_else(not_finite)
    }
}

fn measure(values: &[u8]) -> Extremes {
    vectorized(
        #[inline(always)]
        || Fit::Span.measure(bytemuck::cast_slice(values)),
    )
}

/// Adds the fill to what was `found` among so many `entries`, unless those are the whole view.
fn with_fill(gather: &Gather, mut found: Vec<Extremes>, entries: u128) -> Result<Vec<Extremes>> {
    if entries < gather.count() {
        found.push(Fit::Span.measure(&[f32::from_bits(gather.fill()? as u32)]));
    }
    Ok(found)
}

/// A view that has the same values, with fewer repeats.
fn without_broadcasts(gather: Gather) -> Gather {
    let grain = gather.layout.grain();
    let repeats = gather.mirror.is_none() && grain.iter().any(|&extent| extent > 1);
    if repeats { gather.sampled(&grain) } else { gather }
}

/// The extremes of the parts of any view of so many `stored` values.
fn of_view(gather: &Gather, stored: u128) -> Result<Vec<Extremes>> {
    let is_thin = gather.count() > THIN * stored;
    // A view whose entries cannot be followed can still be made dense.
    let repeated =
        (is_thin && gather.storage.is_sparse()).then(|| gather.repeated().ok()).flatten();
    if is_thin {
        check_countable(repeated.unwrap_or(gather.count()))?;
    }
    if repeated.is_some() {
        let parts = gather.entries(&|found, values| {
            let value = |&source: &usize| f32::from_bits(bits::get(values, 32, source) as u32);
            let shown = Vec::from_iter(found.sources.iter().map(value));
            Ok((!shown.is_empty()).then(|| (Fit::Span.measure(&shown), shown.len() as u128)))
        })?;
        let (found, counts): (_, Vec<u128>) = parts.into_iter().flatten().unzip();
        return with_fill(gather, found, counts.iter().sum());
    }
    let mut found = Vec::new();
    cpu::stream(gather, &mut |bytes, len| {
        let floats: Vec<f32> = bytemuck::pod_collect_to_vec(&bytes[..4 * len]);
        found.extend((len > 0).then(|| Fit::Span.measure(&floats)));
        Ok(())
    })?;
    Ok(found)
}
