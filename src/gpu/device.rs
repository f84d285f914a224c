//! A CubeCL client, and moving bytes to and from it.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use binsparse_kernels::output::write_words;
use cubecl::{CubeDim, client::Client, server::Handle};

use super::{
    arguments::{buffer, cubes},
    fault::{self, check_not_forked, explain, finish, guard},
    records::SentRecords,
    runtime::{Runtime, write_by_client},
};
use crate::{Detail, Error, Result, gpu::choice::TILE_WORDS, human_size, storage::JoinedSlices};

/// A device that runs the kernels. Clones share it, and so can threads.
#[derive(Clone)]
pub struct Gpu {
    pub(super) client: Client,
    pub(super) runtime: Runtime,
    pub(super) software: bool,
    /// The device's own memory, if it has any and says how much.
    pub(super) memory: Option<u64>,
    /// The jobs that were queued since the last wait.
    pub(super) queued: Arc<AtomicU64>,
    /// The bytes of the largest buffer, a multiple of 16.
    pub(super) limit: u64,
    /// Only during the upload of one tensor.
    pub(super) sent: Option<Arc<SentRecords>>,
}

impl Gpu {
    /// The caller's client, of any runtime. Unless that is CUDA, uploads then go through the client's
    /// own, slower, path.
    pub fn from_client(client: Client) -> Self {
        let memory = client.properties().memory.max_memory();
        // A shader counts a buffer's bytes in 32 bits.
        let addressable = if client.name() == "cuda" { u64::MAX } else { 1 << 32 };
        let limit = client.properties().memory.max_page_size.min(addressable);
        Self {
            runtime: Runtime::of(&client),
            client,
            memory,
            software: false,
            queued: Arc::default(),
            sent: None,
            limit: limit - limit % 256,
        }
    }

    /// The same device, with results cut into shards of at most `bytes`, or of 64 if that is more.
    pub fn with_buffer_limit(self, bytes: u64) -> Self {
        Self { limit: self.limit.min(bytes.max(64) / 16 * 16), ..self }
    }

    /// The bytes of the largest buffer.
    pub fn buffer_limit(&self) -> u64 {
        self.limit
    }

    /// The client that owns the handles.
    pub fn client(&self) -> &Client {
        &self.client
    }

    /// The adapter's name.
    pub fn name(&self) -> &str {
        &self.client.properties().identity.name
    }

    /// Whether [`Gpu::new`] found only an adapter that runs on the CPU.
    pub fn is_software(&self) -> bool {
        self.software
    }

    /// Whether the kernels run as CUDA, whose costs differ from those of a shader.
    pub(super) fn is_cuda(&self) -> bool {
        self.client.name() == "cuda"
    }

    /// The words of a tile. A low buffer limit shrinks it, so that small tensors have many tiles too.
    pub(super) fn tile_words(&self) -> u64 {
        TILE_WORDS.min(1 << (self.limit / 16).max(32).ilog2())
    }

    /// The storage buffers that one kernel can bind. A low buffer limit also lowers this to what
    /// WebGPU promises, so that any device can take the paths of a modest one.
    pub(super) fn bindings(&self) -> usize {
        const PROMISED: usize = 8;
        let own = self.client.properties().hardware.max_bindings as usize;
        if self.tile_words() < TILE_WORDS { own.min(PROMISED) } else { own }
    }

    /// Refuses a result that the device cannot hold, before any work is done.
    pub(super) fn reserve(&self, bytes: u128) -> Result<()> {
        check_not_forked()?;
        match self.memory {
            // Integrated and software adapters use the host's memory, and Metal and DX12 back even
            // a card's own with it.
            None => crate::system::memory::reserve(bytes, "the dense tensor"),
            Some(memory) if bytes <= memory.into() => Ok(()),
            Some(memory) => {
                let (needed, has) = (human_size(bytes), human_size(memory.into()));
                let why = format!(
                    "the dense tensor needs {needed} of memory, and the GPU has {has}; \
                     load a slice or a narrower type"
                );
                Err(Error::too_large(why).with(Detail::DeviceTooSmall { needed: bytes, memory }))
            }
        }
    }

    /// A buffer of whole vectors. If there is no memory for it, waiting for it fails.
    pub(super) fn allocate(&self, bytes: u64) -> Handle {
        self.runtime.allocate(&self.client, bytes.max(1).next_multiple_of(16))
    }

    /// A buffer with a few numbers of the host's own, such as a table.
    pub(super) fn send<T: bytemuck::NoUninit>(&self, numbers: &[T]) -> Handle {
        self.client.create_from_slice(bytemuck::cast_slice(numbers))
    }

    /// The same for a few words that a load needs. Under CUDA a kernel writes them. A copy would wait
    /// for as long as other tensors keep the link busy, and all later kernels with it.
    pub(super) fn send_words(&self, words: &[u32]) -> Handle {
        /// Each number of arguments is a kernel of its own, and tables have 4, 16 or 256 entries.
        const AT_ONCE: usize = 64;
        if !self.is_cuda() {
            return self.send(words);
        }
        let handle = self.allocate(size_of_val(words) as u64);
        for (part, first) in words.chunks(AT_ONCE).zip((0..).step_by(AT_ONCE)) {
            let (one, output) = (CubeDim::new_1d(1), buffer(&handle, 1));
            // SAFETY: the buffer has room for all the words.
            unsafe {
                let words = part.iter().copied().collect();
                write_words::launch_unchecked(&self.client, cubes(1), one, output, first, words);
            }
        }
        handle
    }

    /// Makes several `calls` to the device for the price of one. Their results are ready
    /// when this returns, and not before. They must start no upload, whose threads use the device too.
    ///
    /// Under CUDA they run on CubeCL's own thread. Each call that waits for that thread would otherwise
    /// take longer than a small kernel does.
    pub fn together<T: Send>(&self, calls: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        if self.is_cuda() { fault::together(&self.client, calls) } else { calls() }
    }

    pub(super) fn upload(&self, slices: &JoinedSlices) -> Result<Handle> {
        check_not_forked()?;
        self.unpacked(slices)?.map_or_else(|| self.upload_all([slices]).map(|[handle]| handle), Ok)
    }

    /// A buffer for each of `all`, which are read and sent side by side.
    pub(super) fn upload_all<const N: usize>(
        &self,
        all: [&JoinedSlices; N],
    ) -> Result<[Handle; N]> {
        /// Up to 256 KiB, the client's own copy costs less than the wait for its queue that ours needs,
        /// unless it must wait for other uploads of ours.
        const SMALL: usize = 1 << 18;
        check_not_forked()?;
        let handles = all.map(|slices| self.allocate(slices.len() as u64));
        let transfers = Vec::from_iter(handles.iter().cloned().zip(all));
        if self.runtime.is_uploading() || all.iter().any(|slices| slices.len() > SMALL) {
            self.runtime.write(&self.client, &transfers)?;
        } else {
            transfers.iter().try_for_each(|(to, from)| write_by_client(&self.client, to, from))?;
        }
        Ok(handles)
    }

    pub(super) fn download(&self, handle: &Handle) -> Result<cubecl::bytes::Bytes> {
        self.start_download(handle)?()
    }

    /// Queues the copy behind the queued work, and gives the wait for it.
    pub(super) fn start_download(
        &self,
        handle: &Handle,
    ) -> Result<impl FnOnce() -> Result<cubecl::bytes::Bytes>> {
        let copy = guard(&self.client, || Ok(self.client.read_async(vec![handle.clone()])))?;
        Ok(|| Ok(finish(&self.client, || copy)?.remove(0)))
    }

    /// Fails if the buffer could not be allocated, or belongs to another device.
    pub(super) fn check(&self, handle: &Handle) -> Result<()> {
        guard(&self.client, || self.client.check([handle]).map_err(explain))
    }

    /// Starts the queued work, which the client would hold back until much more has joined it. Each
    /// start costs as much as a small launch. So after a wait only the first and the fourth job are
    /// started, and the tenth if it writes many `bytes`: by then the device is busy, and the client's own
    /// batches keep it so. Under CUDA a start costs the device nothing, so every such job gets one.
    pub(super) fn start(&self, bytes: u64) -> Result<()> {
        const LARGE: u64 = 16 << 20;
        let is_due = match self.queued.fetch_add(1, Relaxed) {
            0 | 3 => true,
            earlier => bytes >= LARGE && (earlier == 9 || self.is_cuda()),
        };
        match is_due {
            true => guard(&self.client, || self.client.flush().map_err(explain)),
            false => Ok(()),
        }
    }

    /// Waits for the work on these buffers. Plain `sync` would hide a failed allocation or launch.
    pub(super) fn wait<'a>(&self, handles: impl IntoIterator<Item = &'a Handle>) -> Result<()> {
        self.queued.store(0, Relaxed);
        fault::finish_soon(&self.client, || self.client.sync_buffers(handles))
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Gpu").field(&self.name()).finish()
    }
}
