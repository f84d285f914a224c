//! Uploads through pinned memory, which many threads fill at once.
//!
//! Each thread has a few slots and a stream. It reads a part of the data straight into one slot, while
//! the device still copies from the others. So the file is read, its indices are checked and the link is
//! busy all at the same time, and the slots stay in the processor's cache.

use std::{
    ops::Range,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use cubecl::client::Client;
use cudarc::driver::{
    DriverError, result as driver,
    sys::{CUevent, CUevent_flags, CUstream},
};

use super::{Context, address, failure, lock};
use crate::{
    Result,
    gpu::{
        fault::{finish, guard, together},
        runtime::Transfer,
    },
    storage::JoinedSlices,
    system::{parallel, watch::checkpoint},
};

/// Each copy costs the link a few microseconds, so parts of a quarter of this reach only half its
/// speed. Larger parts gain no more than the link idles while the first of them are read.
const SLOT_BYTES: usize = 1 << 20;
/// With fewer, a thread often waits for its copies, which queue behind those of all the others.
const SLOTS: usize = 3;
/// Below this, the calls to the driver take longer than the copy.
const LEAST_PART: usize = 256 << 10;
/// The threads of one upload. Half as many fill the link, unless they inflate what they read.
const MOST_THREADS: usize = 32;

/// One thread's way to the device. It is never freed.
pub(super) struct Uploader {
    stream: CUstream,
    /// Each slot's memory, and an event after the last copy from it.
    slots: Vec<(*mut u8, CUevent)>,
}

// SAFETY: the driver lets any thread use a stream or an event, and the slots are the uploader's own.
unsafe impl Send for Uploader {}

/// At most a slot of the bytes of `slices`, and their address on the device.
struct Part<'a> {
    slices: &'a JoinedSlices,
    bytes: Range<usize>,
    address: u64,
}

impl Uploader {
    fn new() -> Result<Self, DriverError> {
        // SAFETY: the memory is zeroed before it is lent as bytes.
        let memory = unsafe {
            let memory = driver::malloc_host(SLOTS * SLOT_BYTES, 0)?.cast::<u8>();
            memory.write_bytes(0, SLOTS * SLOT_BYTES);
            memory
        };
        let slot = |k: usize| {
            let event = driver::event::create(CUevent_flags::CU_EVENT_DISABLE_TIMING)?;
            Ok((memory.wrapping_add(k * SLOT_BYTES), event))
        };
        Ok(Self {
            stream: driver::stream::create(driver::stream::StreamKind::NonBlocking)?,
            slots: (0..SLOTS).map(slot).collect::<Result<_, _>>()?,
        })
    }

    fn send(&mut self, Part { slices, bytes, address }: &Part) -> Result<()> {
        checkpoint()?;
        self.slots.rotate_left(1);
        let (memory, copied) = self.slots[0];
        // SAFETY: once its last copy has ended, nothing else reads the slot. The part lies within
        // its buffer, which the caller keeps until the stream has ended.
        unsafe {
            driver::event::synchronize(copied).map_err(failure)?;
            let slot = std::slice::from_raw_parts_mut(memory, bytes.len());
            slices.read_into(bytes.start, slot)?;
            driver::memcpy_htod_async(*address, slot, self.stream).map_err(failure)?;
            driver::event::record(copied, self.stream).map_err(failure)
        }
    }
}

fn threads() -> usize {
    rayon::current_num_threads().min(MOST_THREADS)
}

/// The bytes of each part of an upload: a slot, unless that would leave threads without a part.
fn part_size(all: usize) -> usize {
    (all / threads()).next_multiple_of(LEAST_PART).clamp(LEAST_PART, SLOT_BYTES)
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
            for (handle, _) in transfers {
                let (start, hold) = address(client, handle)?;
                held.push((start, hold));
            }
            Ok(client.sync())
        })?;
        let size = part_size(transfers.iter().map(|(_, slices)| slices.len()).sum());
        for ((_, slices), (start, _)) in transfers.iter().zip(&held) {
            for first in (0..slices.len()).step_by(size) {
                let bytes = first..slices.len().min(first + size);
                parts.push(Part { slices, address: start + first as u64, bytes });
            }
        }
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
        guard(client, || parallel::try_for_each(0..threads().min(parts.len()), work))
    }
}
