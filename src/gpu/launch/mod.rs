//! One kernel with its inputs, ready to run any number of times.
//!
//! Making a launch does all that needs doing only once: it chooses the kernel, and compiles the layouts to
//! programs. Running it only queues the kernel, after a search for each tile's keys the first time.
//!
//! A launch writes one window of a buffer, which is always a stretch of it. In a 5 x 10 result of 4-bit
//! codes, whose rows are padded to 16, the window of rows `2..4` starts at element 32 and has a pitch
//! of 16.

mod gather;
mod overlay;
mod tiled;

use std::sync::OnceLock;

use cubecl::server::Handle;
pub(super) use tiled::{range_table, table_bytes};

use super::{Gpu, arguments::Fixed, upload::Inputs};
use crate::{
    DType, Result,
    gpu::choice::{Job, Kernel, LAUNCH_LIMIT, Scatter, TILE_WORDS, Transpose},
    layout::{Region, corner, count, extents, position, split},
};
use gather::Programs;

/// The words of a vector, which a unit stores at once where the output is aligned for it.
const VECTOR_WORDS: u32 = 4;

/// Where a window lies in its buffer, in elements of at most 32 bits.
#[derive(Clone, Copy)]
pub(super) struct Placement {
    start: u64,
    /// The elements from row to row, if each row's last word is padded.
    pitch: Option<u64>,
}

impl Placement {
    pub const START: Self = Self { start: 0, pitch: None };

    /// For the window at `corner` of `shape`, in a row-major buffer of shape `padded`.
    pub fn new(corner: &[u64], shape: &[u64], padded: &[u64], words: u64) -> Self {
        let start = position(corner.iter().copied(), padded);
        Self { start: start * words, pitch: padded.last().copied().filter(|_| padded != shape) }
    }
}

pub(super) struct Launch {
    pub inputs: Inputs,
    /// Launches that first write some of the inputs, each with its output.
    preparations: Vec<(Launch, Handle)>,
    pub placement: Placement,
    bits: u64,
    pub fixed: Fixed,
    work: Work,
}

enum Work {
    Gather(Programs),
    /// With each sparse layer's table of the blocks in every key range, which the first run finds.
    Scatter(Scatter, OnceLock<Vec<Option<Handle>>>),
    Transpose(Transpose),
    /// A plain fill, and the entries over it.
    Overlay,
}

impl Inputs {
    pub fn job(&self, gpu: &Gpu, placement: Placement) -> Job {
        Job {
            layers: self.layers.iter().map(|input| input.layout.clone()).collect(),
            sparse: self.layers[0].keys.is_some(),
            tests_triangle: self.tests_triangle,
            scaled: self.formula.is_some(),
            stored: self.layers[0]
                .keys
                .as_ref()
                .map(|keys| u64::from(keys.count) * u64::from(keys.block_size)),
            bits: self.dtype.bits().min(32) as u64,
            pitch: placement.pitch,
            tile_words: gpu.tile_words(),
            is_cuda: gpu.is_cuda(),
            by_rows: false,
        }
    }
}

impl Launch {
    /// The launches that write elements of `shape` to a buffer of shape `padded`. `inputs` gives
    /// what a region reads, unless that is too much for one launch; a scalar's region has one axis.
    pub fn covering(
        gpu: &Gpu,
        (shape, padded): (&[u64], &[u64]),
        dtype: DType,
        inputs: impl Fn(&Region) -> Result<Option<Inputs>>,
    ) -> Result<Vec<Self>> {
        let mut launches = Vec::new();
        split(if shape.is_empty() { &[1] } else { shape }, &mut |region| {
            if count(extents(region)) * u128::from(dtype.words()) > LAUNCH_LIMIT.into() {
                return Ok(false);
            }
            let Some(inputs) = inputs(region)? else { return Ok(false) };
            let placement = Placement::new(&corner(region), shape, padded, dtype.words());
            launches.push(Self::new(gpu, inputs, placement));
            Ok(true)
        })?;
        Ok(launches)
    }

    pub fn new(gpu: &Gpu, mut inputs: Inputs, placement: Placement) -> Self {
        if inputs.boxes(placement.start).is_none() {
            inputs.turn_codes(gpu);
        }
        let job = inputs.job(gpu, placement);
        match inputs.suit_overlay(gpu, placement) {
            true => Self::doing(gpu, Work::Overlay, inputs, placement, job.bits),
            false => Self::of(gpu, job.kernel(), inputs, placement, job.bits),
        }
    }

    /// A launch of a chosen kernel, whose output has elements of `bits`.
    pub fn of(gpu: &Gpu, kernel: Kernel, inputs: Inputs, placement: Placement, bits: u64) -> Self {
        let work = match kernel {
            Kernel::Gather => Work::Gather(Programs::new(gpu, &inputs, placement, bits)),
            Kernel::Scatter(plan) => Work::Scatter(plan, OnceLock::new()),
            Kernel::Transpose(plan) => Work::Transpose(plan),
        };
        Self::doing(gpu, work, inputs, placement, bits)
    }

    fn doing(gpu: &Gpu, work: Work, inputs: Inputs, placement: Placement, bits: u64) -> Self {
        let shape = inputs.layers[0].layout.shape();
        // A low buffer limit shrinks the tiles. What counts as a large launch shrinks far faster, so
        // that even the small tensors of tests reach the kernels that have their numbers compiled in.
        let scale = (TILE_WORDS / gpu.tile_words().min(TILE_WORDS)).pow(4);
        let fixed = Fixed::within_tiles(count(shape) * u128::from(bits * scale));
        Self { inputs, preparations: Vec::new(), placement, bits, fixed, work }
    }

    /// The same launch, with others that write some of its inputs first.
    pub fn after(self, preparations: Vec<(Self, Handle)>) -> Self {
        Self { preparations, ..self }
    }

    pub fn dequantizes(&self) -> bool {
        self.inputs.formula.is_some()
    }

    pub fn prepare(&self, gpu: &Gpu, faults: Option<&Handle>) {
        self.preparations
            .iter()
            .for_each(|(preparation, output)| preparation.run(gpu, output, faults));
    }

    /// Queues the kernel. Only one that dequantizes needs `faults`.
    pub fn run(&self, gpu: &Gpu, output: &Handle, faults: Option<&Handle>) {
        self.prepare(gpu, faults);
        match &self.work {
            Work::Overlay => self.overlay(gpu, output),
            Work::Gather(programs) => self.gather(gpu, programs, output, faults),
            Work::Scatter(plan, _) => {
                let (codec, passes) = self.placing(gpu, plan, faults);
                self.scatter(gpu, codec, passes, output);
            }
            Work::Transpose(plan) => self.transpose(gpu, plan, output),
        }
    }
}

/// The words that a unit can store at once. A caller's buffer need not be whole vectors.
fn widest_chunk(output: &Handle) -> u32 {
    if output.size_in_used().is_multiple_of((4 * VECTOR_WORDS).into()) { VECTOR_WORDS } else { 1 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_example() {
        let placement = Placement::new(&[2, 0], &[5, 10], &[5, 16], 1);
        assert_eq!((placement.start, placement.pitch), (32, Some(16)));
    }
}
