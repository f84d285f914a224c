//! One buffer of elements that a kernel reads, with the layout that finds them in it.

use cubecl::server::Handle;

use super::Gpu;
use crate::{
    DType,
    gpu::choice::LAUNCH_LIMIT,
    layout::{Layout, whole},
};

/// A kernel's view of a buffer must start at a multiple of 256 bytes, or more on some devices.
pub(super) const ALIGNMENT_BITS: u64 = 8 * 512;

/// Elements of at most 32 bits, and the layout from the output to a key and an offset among them.
#[derive(Clone)]
pub(super) struct Input {
    pub data: Handle,
    pub bits: u32,
    pub layout: Layout,
    /// Dense elements are one block, and have no keys.
    pub keys: Option<BlockKeys>,
}

/// The rising keys of the stored blocks. The block of the `k`th starts at element `k * block_size`.
#[derive(Clone)]
pub(super) struct BlockKeys {
    pub handle: Handle,
    pub count: u32,
    pub block_size: u32,
}

impl Input {
    /// The keys, if each is the row-major position in `shape` of one element of so many `words`.
    pub fn positions(&self, shape: &[u64], words: u64) -> Option<&BlockKeys> {
        let in_order = || Layout::identity(shape).addressed(&whole(shape), shape.len(), words);
        let keys = self.keys.as_ref();
        keys.filter(|keys| u64::from(keys.block_size) == words && self.layout == in_order())
    }
}

/// The part of a buffer that a kernel gets if it is to start at element `first`, and the *margin*:
/// the elements of that part before `first`. For `float32` element 130, the part starts at byte 512,
/// which is element 128, so the margin is 2.
pub(super) fn bind(handle: &Handle, first: u64, bits: u64) -> (Handle, u64) {
    let margin = first % (ALIGNMENT_BITS / bits);
    (handle.clone().offset_start((first - margin) * bits / 8), margin)
}

/// Whether one buffer holds so many elements, and one launch can number them.
pub(super) fn fits(gpu: &Gpu, elements: u128, dtype: DType) -> bool {
    let bits = elements.saturating_mul(dtype.bits() as u128);
    bits <= u128::from(gpu.limit) * 8 && bits / dtype.bits().min(32) as u128 <= LAUNCH_LIMIT.into()
}
