//! Device memory that other libraries can share, and get back.
//!
//! CubeCL's usual pool cuts buffers from pages as large as the largest so far, so a small tensor that
//! PyTorch keeps could hold gigabytes. Here each buffer is an allocation of its own. Once it is free it
//! waits for the next request of its size, until too much memory is waiting.

use std::sync::{
    Mutex,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use cubecl::{MemoryAllocationMode, MemoryScope, client::Client, server::Handle};
use cubecl_environment::stream::StreamId;

use super::{Context, lock};
use crate::{
    Result,
    gpu::fault::{self, explain, guard},
};

/// Free buffers may keep one part in this many of the device's memory.
const IDLE_SHARE: u64 = 16;
/// Looking at the pool costs a call to CubeCL's thread, and taking buffers back a wait for the whole
/// device. So each is done only once for this many bytes.
const WORTH_A_WAIT: u64 = 256 << 20;
/// Or for this many buffers, however small.
const MOST_RETURNED: usize = 1024;

pub(in crate::gpu) struct Pool {
    context: &'static Context,
    pub client: Client,
    /// The bytes that were asked for since the last look at the free ones.
    requested: AtomicU64,
    returned: Mutex<Returned>,
}

/// Buffers that another library has let go of. Kernels that it has queued may still read them.
#[derive(Default)]
struct Returned {
    buffers: Vec<Box<dyn Send>>,
    bytes: u64,
}

/// Requests of nearly the same size share buffers: 1,100 KiB gets 1,152. That wastes at most an
/// eighth, and at most 64 MiB.
fn size_class(bytes: u64) -> u64 {
    bytes.next_multiple_of((bytes.next_power_of_two() / 16).clamp(512, 64 << 20))
}

impl Pool {
    pub(super) fn new(context: &'static Context, mut client: Client) -> Self {
        // CubeCL keeps a pool for each stream, and would give each thread a stream of its own.
        // SAFETY: all work on one stream runs in order, whichever thread has queued it. Buffers of
        // this mode are only freed on request, which `trim` makes.
        unsafe {
            client.set_stream(StreamId { value: u64::MAX });
            client.allocation_mode(MemoryAllocationMode::Persistent);
        }
        // CubeCL's own small copies go through a page of pinned memory, which takes some milliseconds to
        // get and holds up all uploads meanwhile. Bytes that are never dropped keep that page for good.
        std::mem::forget(guard(&client, || Ok(client.read_one(client.empty(4)))));
        Self { context, client, requested: AtomicU64::new(0), returned: Mutex::default() }
    }

    pub fn allocate(&self, bytes: u64) -> Handle {
        // A failure of the device shows again when the buffer is used.
        _ = self.take_back(WORTH_A_WAIT);
        let size = size_class(bytes);
        let handle = self.client.empty(size as usize).offset_end(size - bytes);
        if self.requested.fetch_add(size, Relaxed) + size >= WORTH_A_WAIT {
            self.requested.store(0, Relaxed);
            _ = self.trim_to_share();
        }
        handle
    }

    /// Takes a buffer that was lent. If much is waiting, the driver gets it back at once.
    pub(super) fn give_back(&self, buffer: Box<dyn Send>, bytes: u64) -> Result<()> {
        fault::check_not_forked()?;
        let waiting = {
            let mut returned = lock(&self.returned);
            returned.buffers.push(buffer);
            returned.bytes += bytes;
            returned.bytes
        };
        if waiting > self.most_idle() { self.empty() } else { Ok(()) }
    }

    /// Gives the driver all the memory that no tensor holds.
    pub(super) fn empty(&self) -> Result<()> {
        self.take_back(0).and_then(|()| self.trim(0))
    }

    /// Gives the driver the free buffers, if they have more than their share.
    pub(super) fn trim_to_share(&self) -> Result<()> {
        self.trim(self.most_idle())
    }

    fn most_idle(&self) -> u64 {
        self.client.properties().memory.max_memory().unwrap_or(0) / IDLE_SHARE
    }

    /// Frees the returned buffers, if they have `least` bytes. A library may have used them on any
    /// stream, so only a wait for the whole device shows that its work has ended.
    fn take_back(&self, least: u64) -> Result<()> {
        let mut returned = lock(&self.returned);
        if returned.bytes < least && returned.buffers.len() < MOST_RETURNED {
            return Ok(());
        }
        let taken = std::mem::take(&mut *returned);
        drop(returned);
        let ended = guard(&self.client, || self.context.synchronize());
        // The driver refuses the wait while a stream is being captured, and then they wait on.
        if ended.is_err() {
            let mut returned = lock(&self.returned);
            returned.buffers.extend(taken.buffers);
            returned.bytes += taken.bytes;
        }
        ended
    }

    /// Gives the free buffers to the driver, if they have more than `most` bytes.
    fn trim(&self, most: u64) -> Result<()> {
        guard(&self.client, || {
            let usage = self.client.memory_report(MemoryScope::CurrentStream).usage();
            match usage.bytes_reserved - usage.bytes_in_use > most {
                true => self.client.memory_cleanup().map_err(explain),
                false => Ok(()),
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_rounded_up_a_little() {
        assert_eq!([16, 1100 << 10, 1 << 30].map(size_class), [512, 1152 << 10, 1 << 30]);
        assert_eq!(size_class((10 << 30) + 16), (10 << 30) + (64 << 20));
    }
}
