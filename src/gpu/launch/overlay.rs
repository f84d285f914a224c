//! When the kernels of `overlay` are the quickest, and their arguments.

use binsparse_kernels::overlay::{fill, overlay};
use cubecl::server::Handle;

use super::{Launch, Placement, VECTOR_WORDS, widest_chunk};
use crate::{
    Gpu,
    gpu::{
        arguments::{self, buffer, cube, units},
        input::{BlockKeys, bind},
        upload::Inputs,
    },
    layout::count,
};

/// A smaller result stays in the cache, where a second launch costs more than it saves.
const LEAST_ELEMENTS: u64 = 1 << 24;
/// The elements of a sector of 32 bytes, the least that a GPU writes.
const SECTOR: u32 = 8;
/// The entries may touch one sector for this many elements of the output.
const ELEMENTS_PER_SECTOR: u64 = 512;
/// The keys that are read back to see how closely they lie.
const SAMPLE: u32 = 512;

impl Inputs {
    /// Whether the keys are the positions of 32-bit elements in a large output, and touch little of it.
    pub fn suit_overlay(&self, gpu: &Gpu, placement: Placement) -> bool {
        let ([input], None) = (&self.layers[..], &self.formula) else { return false };
        let shape = input.layout.shape();
        let Some(keys) = input.positions(&shape, 1) else { return false };
        let (elements, stored) = (count(&shape) as u64, u64::from(keys.count));
        let most = elements / ELEMENTS_PER_SECTOR;
        self.dtype.bits() == 32
            && elements >= LEAST_ELEMENTS
            && placement.start.is_multiple_of(VECTOR_WORDS.into())
            && stored <= most * u64::from(SECTOR)
            && (stored <= most || stored * sectors_in_sample(gpu, keys) <= most * u64::from(SAMPLE))
    }
}

/// The sectors that the keys in the middle touch. If the device fails, the wait for the result says so.
fn sectors_in_sample(gpu: &Gpu, keys: &BlockKeys) -> u64 {
    let first = u64::from(keys.count / 2 / SAMPLE * SAMPLE);
    let rest = keys.handle.clone().offset_start(4 * first);
    let after = rest.size_in_used() - u64::from(4 * SAMPLE);
    gpu.download(&rest.offset_end(after)).map_or(SAMPLE.into(), |bytes| {
        let keys: Vec<u32> = bytemuck::pod_collect_to_vec(&bytes);
        keys.chunk_by(|a, b| a / SECTOR == b / SECTOR).count() as u64
    })
}

impl Launch {
    pub(super) fn overlay(&self, gpu: &Gpu, output: &Handle) {
        let input = &self.inputs.layers[0];
        let keys = input.keys.as_ref().expect("only sparse inputs suit");
        let (output, margin) = bind(output, self.placement.start, self.bits);
        let width = widest_chunk(&output);
        let chunks = (count(input.layout.shape()) as u32).div_ceil(width);
        // SAFETY: the window lies in the output, and checked keys lie in the window.
        unsafe {
            fill::launch_unchecked(
                gpu.client(),
                units(chunks.into()),
                cube(),
                arguments::output(&output, width),
                self.inputs.fill as u32,
                margin as u32 / width,
                chunks,
            );
            overlay::launch_unchecked(
                gpu.client(),
                units(keys.count.into()),
                cube(),
                buffer(&output, 1),
                buffer(&keys.handle, 1),
                buffer(&input.data, 1),
                margin as u32,
                keys.count,
            );
        }
    }
}
