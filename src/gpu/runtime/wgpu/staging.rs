//! Uploads through a ring of mapped buffers, which many threads fill at once.
//!
//! CubeCL's own upload copies on one thread, and would decide the time of a load. Here each thread
//! reads a part of the data, copies it into a free buffer of the ring, and queues a copy from there to
//! the target. When the device has made that copy, the buffer is mapped again and returns to the ring.

use std::{
    cell::RefCell,
    sync::{Arc, Mutex, PoisonError},
};

use cubecl::{client::Client, server::Handle};
use cubecl_wgpu::{AutoCompiler, WgpuServer, wgpu};

use crate::{
    Result,
    gpu::fault::{explain, failed, guard, out_of_memory},
    storage::JoinedSlices,
    system::parallel,
};

/// The bytes of one buffer: enough to be worth a submission, and few enough to stay in the cache.
const SLOT_BYTES: usize = 2 << 20;
/// Each thread may fill one buffer while another is copied, up to 64 MiB in all.
const MOST_SLOTS: usize = 32;

/// How long a thread waits before it looks for a free buffer again: less than copying one takes.
const PAUSE: std::time::Duration = std::time::Duration::from_micros(20);

pub(in crate::gpu) struct Staging {
    device: wgpu::Device,
    queue: wgpu::Queue,
    ring: Arc<Mutex<Ring>>,
}

#[derive(Default)]
struct Ring {
    /// The buffers that are free to be filled.
    mapped: Vec<wgpu::Buffer>,
    /// How many buffers there are, with those in use.
    slots: usize,
}

fn lock(ring: &Mutex<Ring>) -> std::sync::MutexGuard<'_, Ring> {
    ring.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Staging {
    pub fn new(device: wgpu::Device, queue: wgpu::Queue) -> Self {
        Self { device, queue, ring: Arc::default() }
    }

    /// Queues the bytes of the slices for `handle`, ahead of any later launch.
    pub fn write(&self, client: &Client, handle: &Handle, slices: &JoinedSlices) -> Result<()> {
        let target = guard(client, || {
            // Launches that the client still holds back may use this memory under its last owner.
            client.flush().map_err(explain)?;
            client.get_resource::<WgpuServer<AutoCompiler>>(handle.clone()).map_err(explain)
        })?;
        let (buffer, start) = (&target.resource().buffer, target.resource().offset);
        parallel::try_for_each(0..slices.len().div_ceil(SLOT_BYTES), |index| {
            // Mapped memory is slow to read, and inflating reads what it writes.
            thread_local!(static SCRATCH: RefCell<Vec<u8>> = RefCell::default());
            let (offset, mut scratch) = (index * SLOT_BYTES, SCRATCH.take());
            let len = (slices.len() - offset).min(SLOT_BYTES);
            scratch.resize(SLOT_BYTES, 0);
            slices.read_into(offset, &mut scratch[..len])?;
            let send =
                || self.send(&scratch[..len.next_multiple_of(4)], buffer, start + offset as u64);
            let sent = guard(client, || self.in_error_scopes(send));
            SCRATCH.set(scratch);
            sent
        })
    }

    fn send(&self, bytes: &[u8], target: &wgpu::Buffer, offset: u64) -> Result<()> {
        let (slot, len) = (self.take_slot()?, bytes.len() as u64);
        let filled = slot.get_mapped_range_mut(..len).map(|mut view| view.copy_from_slice(bytes));
        filled.inspect_err(|_| lock(&self.ring).slots -= 1).map_err(failed)?;
        slot.unmap();
        let mut encoder = self.device.create_command_encoder(&Default::default());
        encoder.copy_buffer_to_buffer(&slot, 0, target, offset, len);
        self.queue.submit([encoder.finish()]);
        let ring = self.ring.clone();
        slot.clone().map_async(wgpu::MapMode::Write, .., move |mapped| match mapped {
            Ok(()) => lock(&ring).mapped.push(slot),
            Err(_) => lock(&ring).slots -= 1,
        });
        Ok(())
    }

    fn take_slot(&self) -> Result<wgpu::Buffer> {
        loop {
            if let Some(slot) = lock(&self.ring).mapped.pop() {
                return Ok(slot);
            }
            self.device.poll(wgpu::PollType::Poll).map_err(failed)?;
            let mut ring = lock(&self.ring);
            if ring.mapped.is_empty()
                && ring.slots < MOST_SLOTS.min(2 * rayon::current_num_threads())
            {
                ring.slots += 1;
                drop(ring);
                return Ok(self.device.create_buffer(&wgpu::BufferDescriptor {
                    label: Some("binsparse staging"),
                    size: SLOT_BYTES as u64,
                    usage: wgpu::BufferUsages::MAP_WRITE | wgpu::BufferUsages::COPY_SRC,
                    mapped_at_creation: true,
                }));
            }
            drop(ring);
            std::thread::sleep(PAUSE);
        }
    }

    /// Without error scopes, wgpu would panic in the middle of `work`, and the ring would lose a slot.
    fn in_error_scopes(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
        let scopes =
            [Validation, Internal, OutOfMemory].map(|filter| self.device.push_error_scope(filter));
        let result = work();
        let errors: Vec<_> = scopes
            .into_iter()
            .rev()
            .filter_map(|scope| cubecl::future::block_on(scope.pop()))
            .collect();
        match &errors[..] {
            [] => result,
            // What follows a failed allocation is invalid too, so this filter's error comes first.
            [wgpu::Error::OutOfMemory { .. }, ..] => Err(out_of_memory()),
            [error, ..] => Err(failed(error)),
        }
    }
}
