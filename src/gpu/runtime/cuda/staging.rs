//! Uploads through pinned memory, which many threads fill at once.
//!
//! An upload is cut into parts. A thread reads a part straight into a *slot* of pinned memory and queues
//! its copy, while the device still copies from other slots. So the file is read, its indices are
//! checked and the link is busy all at the same time.
//!
//! The parts of all uploads wait in one line. Of ten tensors that are loaded at once, the first thus
//! arrives after a tenth of the time, and its kernels run while the others are still on their way.

use std::{
    collections::VecDeque,
    ops::Range,
    sync::{
        Mutex, MutexGuard,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
        mpsc::channel,
    },
    thread,
    time::Duration,
};

use cubecl::client::Client;
use cudarc::driver::{
    DriverError, result as driver,
    sys::{CUevent, CUevent_flags, CUresult, CUstream},
};
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::{Context, address, failure, lock};
use crate::{
    Error, Result,
    gpu::{
        fault::{finish, guard, together},
        runtime::Transfer,
    },
    storage::JoinedSlices,
    system::watch::{Watch, checkpoint},
};

/// Each copy costs the link a few microseconds, so parts of a quarter of this lose a tenth of its speed.
const SLOT_BYTES: usize = 2 << 20;
/// One is filled while the other waits for its copy.
const SLOTS_PER_THREAD: usize = 2;
/// Below this, the calls to the driver take longer than the copy.
const LEAST_PART: usize = 256 << 10;
/// So many threads fill the link, even if they check or inflate what they read.
const MOST_READERS: usize = 32;
/// How long a thread sleeps before it asks again whether a copy has ended.
const NAP: Duration = Duration::from_micros(30);

/// The way from the host to one device. It is never freed.
pub(super) struct Link {
    /// They do nothing else. A thread of the caller's pool could take on a whole other tensor while it
    /// waits, and hold up its own. They leave one core in eight to the threads that queue kernels.
    readers: ThreadPool,
    /// Held while an upload's parts join the line, so that they stay together.
    joining: Mutex<()>,
    /// The parts in the line, and the uploads that are under way.
    waiting: AtomicUsize,
    uploads: AtomicUsize,
    /// One thread at a time queues a copy. Calls that overlap would hold a lock of the driver's without
    /// a break, and CubeCL would wait milliseconds for it at each launch and each allocation.
    stream: Mutex<CUstream>,
    /// Those that no thread is filling, with the oldest copy first.
    slots: Mutex<VecDeque<Slot>>,
    /// Events that no upload is waiting for. To make or to destroy one takes the driver's lock too.
    events: Mutex<Vec<CUevent>>,
}

struct Slot {
    memory: *mut u8,
    /// Recorded after the last copy from it.
    copied: CUevent,
}

/// At most a slot of the bytes of `slices`, and their address on the device.
struct Part<'a> {
    slices: &'a JoinedSlices,
    bytes: Range<usize>,
    address: u64,
}

/// Cuts uploads into parts of a slot, unless that would leave `threads` without a part. An idle link
/// waits for the first parts to be read, so those then start small and grow.
fn cut<'a>(uploads: &[(&'a JoinedSlices, u64)], threads: usize, is_idle: bool) -> Vec<Part<'a>> {
    let share = uploads.iter().map(|(slices, _)| slices.len()).sum::<usize>() / threads;
    let mut parts = Vec::new();
    for &(slices, address) in uploads {
        let mut first = 0;
        while first < slices.len() {
            let grown = SLOT_BYTES * (1 + parts.len()) / (2 * threads);
            let size = if is_idle { share.min(grown) } else { share };
            let end = first + size.clamp(1, SLOT_BYTES).next_multiple_of(LEAST_PART);
            let bytes = first..end.min(slices.len());
            parts.push(Part { slices, address: address + first as u64, bytes });
            first = end;
        }
    }
    parts
}

fn new_event() -> Result<CUevent, DriverError> {
    driver::event::create(CUevent_flags::CU_EVENT_DISABLE_TIMING)
}

/// So many slots, in one allocation.
fn new_slots(count: usize) -> Result<VecDeque<Slot>, DriverError> {
    // SAFETY: the memory is zeroed before it is lent as bytes.
    let memory = unsafe {
        let memory = driver::malloc_host(count * SLOT_BYTES, 0)?.cast::<u8>();
        memory.write_bytes(0, count * SLOT_BYTES);
        memory
    };
    let slot = |k| Ok(Slot { memory: memory.wrapping_add(k * SLOT_BYTES), copied: new_event()? });
    (0..count).map(slot).collect()
}

/// Moves `bytes` from this core's own cache to the one that all share. It is for a thread's last part:
/// once the core has gone to sleep, the device reads its cache at a tenth of the link's speed.
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
fn leave_core(bytes: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    for line in bytes.chunks(crate::system::simd::LINE_BYTES) {
        // SAFETY: the instruction is a hint, which processors that lack it skip.
        unsafe {
            std::arch::asm!("cldemote [{}]", in(reg) line.as_ptr(), options(nostack, readonly));
        }
    }
}

impl Link {
    /// For the current context. Pinning memory is slow, so it is done as the device starts.
    pub fn new() -> Result<Self> {
        let cores = rayon::current_num_threads();
        let threads = MOST_READERS.min(cores - cores / 8);
        let readers = ThreadPoolBuilder::new().num_threads(threads).build();
        Ok(Self {
            readers: readers.map_err(Error::no_thread)?,
            joining: Mutex::default(),
            waiting: AtomicUsize::new(0),
            uploads: AtomicUsize::new(0),
            stream: driver::stream::create(driver::stream::StreamKind::NonBlocking)
                .map_err(failure)?
                .into(),
            slots: new_slots(threads * SLOTS_PER_THREAD).map_err(failure)?.into(),
            events: Mutex::default(),
        })
    }

    /// Reads a part, and queues its copy.
    fn send(&self, Part { slices, bytes, address }: &Part) -> Result<()> {
        checkpoint()?;
        let slot = {
            let mut slots = lock(&self.slots);
            // Small uploads, which their own threads send, take slots too.
            if slots.is_empty() {
                *slots = new_slots(1).map_err(failure)?;
            }
            slots.pop_front().expect("there is a slot")
        };
        // SAFETY: once its last copy has ended, nothing else reads the slot. The part lies within
        // its buffer, which the caller keeps until the copy has ended.
        let fill = || unsafe {
            self.wait_for(slot.copied).map_err(failure)?;
            let memory = std::slice::from_raw_parts_mut(slot.memory, bytes.len());
            slices.read_into(bytes.start, memory)?;
            if self.waiting.load(Relaxed) < rayon::current_num_threads() {
                leave_core(memory);
            }
            let stream = lock(&self.stream);
            driver::memcpy_htod_async(*address, memory, *stream).map_err(failure)?;
            driver::event::record(slot.copied, *stream).map_err(failure)
        };
        let sent = fill();
        lock(&self.slots).push_back(slot);
        if self.is_shared() {
            thread::yield_now();
        }
        sent
    }

    /// Whether several uploads are under way. Their threads then outnumber the cores, and one that is
    /// woken on a busy core waits up to 4 ms for it. So no thread here keeps its core for long.
    fn is_shared(&self) -> bool {
        self.uploads.load(Relaxed) > 1
    }

    /// The driver's own wait spins, which is quickest for an upload that is alone.
    ///
    /// # Safety
    ///
    /// The event must exist.
    unsafe fn wait_for(&self, event: CUevent) -> Result<(), DriverError> {
        let pending = Err(DriverError(CUresult::CUDA_ERROR_NOT_READY));
        // SAFETY: the caller vouches for the event.
        unsafe {
            while self.is_shared() && driver::event::query(event) == pending {
                thread::sleep(NAP);
            }
            driver::event::synchronize(event)
        }
    }

    /// Waits for the copies that are queued by now, though other uploads go on.
    fn wait(&self) -> Result<(), DriverError> {
        let spare = lock(&self.events).pop();
        let event = spare.map_or_else(new_event, Ok)?;
        // SAFETY: no other call has the event meanwhile.
        let ended = unsafe {
            let recorded = driver::event::record(event, *lock(&self.stream));
            recorded.and_then(|()| self.wait_for(event))
        };
        lock(&self.events).push(event);
        ended
    }
}

impl Context {
    pub(in crate::gpu) fn is_uploading(&self) -> bool {
        self.link.uploads.load(Relaxed) > 0
    }

    /// Fills the buffers, and returns when the device has all the bytes.
    pub(in crate::gpu) fn write(&self, client: &Client, transfers: &[Transfer]) -> Result<()> {
        let (mut uploads, mut held) = (Vec::new(), Vec::new());
        let earlier_work = together(client, || {
            for &(ref handle, slices) in transfers {
                let (start, hold) = address(client, handle)?;
                uploads.push((slices, start));
                held.push(hold);
            }
            Ok(client.sync())
        })?;
        // Queued launches may still use this memory under its last owner.
        finish(client, || earlier_work)?;
        let turn = lock(&self.link.joining);
        let is_idle = self.link.uploads.fetch_add(1, Relaxed) == 0;
        let queued = guard(client, || self.queue_copies(&uploads, is_idle, turn));
        let arrived = guard(client, || self.enter(|| self.link.wait().map_err(failure)));
        self.link.uploads.fetch_sub(1, Relaxed);
        queued.and(arrived)
    }

    /// Has the readers send the bytes of `uploads` to their addresses. After a failure they skip the rest.
    fn queue_copies(
        &self,
        uploads: &[(&JoinedSlices, u64)],
        is_idle: bool,
        turn: MutexGuard<()>,
    ) -> Result<()> {
        let (has_failed, (report, errors)) = (&AtomicBool::new(false), channel());
        let watch = Watch::current();
        let send = &|part| watch.over(|| self.enter(|| self.link.send(&part)));
        // A layer's scales would wait behind whole layers, and keep its codes from joining the line.
        if !is_idle && uploads.iter().map(|(slices, _)| slices.len()).sum::<usize>() <= SLOT_BYTES {
            drop(turn);
            return cut(uploads, 1, false).into_iter().try_for_each(send);
        }
        let threads = &self.link.readers;
        threads.in_place_scope(|scope| {
            let parts = cut(uploads, threads.current_num_threads(), is_idle);
            self.link.waiting.fetch_add(parts.len(), Relaxed);
            for (report, part) in std::iter::repeat_n(report, parts.len()).zip(parts) {
                scope.spawn(move |_| {
                    self.link.waiting.fetch_sub(1, Relaxed);
                    if !has_failed.load(Relaxed)
                        && let Err(error) = send(part)
                    {
                        has_failed.store(true, Relaxed);
                        _ = report.send(error);
                    }
                });
            }
            drop(turn);
            // The channel closes with the last part. Waiting there, this thread takes on no other work.
            errors.recv().map_or(Ok(()), Err)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::storage::ArraySlice;

    #[test]
    fn parts_cover_an_upload_and_grow_on_an_idle_link() -> Result<()> {
        let slices = JoinedSlices::new(vec![ArraySlice::of(vec![0_u8; 7 << 20], 8 * (7 << 20))])?;
        let kibibytes = |is_idle| {
            let parts = cut(&[(&slices, 4096)], 2, is_idle);
            assert!(parts.iter().all(|part| part.address == 4096 + part.bytes.start as u64));
            Vec::from_iter(parts.iter().map(|part| part.bytes.len() >> 10))
        };
        assert_eq!(kibibytes(true), [512, 1024, 1536, 2048, 2048]);
        assert_eq!(kibibytes(false), [2048, 2048, 2048, 1024]);
        Ok(())
    }
}
