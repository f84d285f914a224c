//! Many tensors on their way to a GPU.

use std::{
    collections::BTreeMap,
    iter::repeat_with,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use super::{Slot, Tensors};
use crate::{Gpu, GpuTensor, Result, system::parallel};

/// Enough to keep the link busy. Each holds its packed bytes on the device beside its result.
const AT_ONCE: usize = 12;

impl Tensors {
    /// Makes every tensor dense on the GPU, in order. Several are under way at once, so that one is
    /// read while another's kernels run.
    pub fn to_gpu(&self, gpu: &Gpu) -> Result<Vec<GpuTensor>> {
        let next = AtomicUsize::new(0);
        let load_in_turn = |_| {
            let load = |k| self.slots.get(k).map(|slot: &Slot| Ok((k, slot.queue_on(gpu)?)));
            let own: Result<Vec<_>> =
                repeat_with(|| next.fetch_add(1, Relaxed)).map_while(load).collect();
            // After an error this stops the other threads. Otherwise no tensor is left anyway.
            next.fetch_max(self.len(), Relaxed);
            own
        };
        let queued = parallel::try_map(0..AT_ONCE, load_in_turn)?;
        let in_order = BTreeMap::from_iter(queued.into_iter().flatten()).into_values();
        let ended = gpu.together(|| Ok(Vec::from_iter(in_order.map(GpuTensor::finished))))?;
        let explain = |(outcome, slot): (Result<_>, &Slot)| {
            outcome.or_else(|error| Err(slot.blame(slot.open()?.explain(error))))
        };
        ended.into_iter().zip(&self.slots).map(explain).collect()
    }
}

impl Slot {
    /// In one stream its kernels can be waited for later, so that the next upload begins at once.
    fn queue_on(&self, gpu: &Gpu) -> Result<GpuTensor> {
        let tensor = self.open()?;
        let dense = if gpu.has_one_stream() { tensor.queue_on(gpu) } else { tensor.to_gpu(gpu) };
        dense.and_then(|dense| dense.contiguous()).map_err(|error| self.blame(error))
    }
}
