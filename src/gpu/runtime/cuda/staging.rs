//! Uploads through pinned memory, which many threads fill at once.
//!
//! Each thread has two slots and a stream. It reads a part of the data straight into one slot, while
//! the device still copies from the other. So the file is read, its indices are checked and the link is
//! busy all at the same time, and the slots stay in the processor's cache.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use cubecl::client::Client;
use cudarc::driver::{
    DriverError, result as driver,
    sys::{CUevent, CUevent_flags, CUstream},
};
use rayon::prelude::*;

use super::{Context, address, failure, lock};
use crate::{
    Result,
    gpu::{
        fault::{finish, guard, together},
        runtime::Transfer,
    },
    storage::JoinedSlices,
    system::watch::checkpoint,
};

/// Enough for a copy to run near the link's speed. The link idles while the first slots are filled,
/// so more would be slower.
const SLOT_BYTES: usize = 1 << 20;
/// The threads of one upload. Half as many fill the link, unless they inflate what they read.
const MOST_THREADS: usize = 32;

/// One thread's way to the device. It is never freed.
pub(super) struct Uploader {
    stream: CUstream,
    /// Each slot's memory, and an event after the last copy from it.
    slots: [(*mut u8, CUevent); 2],
}

// SAFETY: the driver lets any thread use a stream or an event, and the slots are the uploader's own.
unsafe impl Send for Uploader {}

/// At most a slot of the bytes of `slices`, from `offset` on, and their address on the device.
struct Part<'a> {
    slices: &'a JoinedSlices,
    offset: usize,
    address: u64,
}

impl Uploader {
    fn new() -> Result<Self, DriverError> {
        // SAFETY: the memory is zeroed before it is lent as bytes.
        let memory = unsafe {
            let memory = driver::malloc_host(2 * SLOT_BYTES, 0)?.cast::<u8>();
            memory.write_bytes(0, 2 * SLOT_BYTES);
            memory
        };
        let event = || driver::event::create(CUevent_flags::CU_EVENT_DISABLE_TIMING);
        Ok(Self {
            stream: driver::stream::create(driver::stream::StreamKind::NonBlocking)?,
            slots: [(memory, event()?), (memory.wrapping_add(SLOT_BYTES), event()?)],
        })
    }

    fn send(&mut self, Part { slices, offset, address }: &Part) -> Result<()> {
        checkpoint()?;
        self.slots.swap(0, 1);
        let ((memory, copied), len) = (self.slots[0], (slices.len() - offset).min(SLOT_BYTES));
        // SAFETY: once its last copy has ended, nothing else reads the slot. The part lies within
        // its buffer, which the caller keeps until the stream has ended.
        unsafe {
            driver::event::synchronize(copied).map_err(failure)?;
            let slot = std::slice::from_raw_parts_mut(memory, len);
            slices.read_into(*offset, slot)?;
            driver::memcpy_htod_async(*address, slot, self.stream).map_err(failure)?;
            driver::event::record(copied, self.stream).map_err(failure)
        }
    }
}

fn threads() -> usize {
    rayon::current_num_threads().min(MOST_THREADS)
}

impl Context {
    /// Pinning memory is slow, so it is done as the device starts.
    pub(super) fn prepare_uploaders(&self) -> Result<()> {
        let new = |_| Uploader::new().map_err(failure);
        *lock(&self.uploaders) = self.enter(|| (0..threads()).map(new).collect())?;
        Ok(())
    }

    /// Fills the buffers, and returns when the device has all the bytes.
    pub(in crate::gpu) fn write(&self, client: &Client, transfers: &[Transfer]) -> Result<()> {
        let (mut parts, mut held) = (Vec::new(), Vec::new());
        let earlier_work = together(client, || {
            for (handle, slices) in transfers {
                let (start, hold) = address(client, handle)?;
                let part = |offset| Part { slices, offset, address: start + offset as u64 };
                parts.extend((0..slices.len()).step_by(SLOT_BYTES).map(part));
                held.push(hold);
            }
            Ok(client.sync())
        })?;
        // Queued launches may still use this memory under its last owner.
        finish(client, || earlier_work)?;
        let next = AtomicUsize::new(0);
        let work = |_| {
            let idle = lock(&self.uploaders).pop();
            self.enter(|| {
                let mut uploader = idle.map_or_else(Uploader::new, Ok).map_err(failure)?;
                let sent = std::iter::from_fn(|| parts.get(next.fetch_add(1, Relaxed)))
                    .try_for_each(|part| uploader.send(part));
                // After an error this stops the other threads. Otherwise no part is left anyway.
                next.fetch_max(parts.len(), Relaxed);
                // SAFETY: the stream is the uploader's own.
                let ended = unsafe { driver::stream::synchronize(uploader.stream) };
                lock(&self.uploaders).push(uploader);
                sent.and(ended.map_err(failure))
            })
        };
        let threads = (0..threads().min(parts.len())).into_par_iter().with_max_len(1);
        guard(client, || threads.try_for_each(work))
    }
}
