//! A CubeCL client, and moving bytes to and from it.

use std::{
    fmt,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use cubecl::{Device, client::Client, server::Handle};
use cubecl_wgpu::{AutoGraphicsApi, RuntimeOptions, WgpuDevice, WgpuInitError, wgpu};

use super::{
    fault::{explain, finish, guard},
    staging::Staging,
};
use crate::{Detail, Error, Result, gpu::choice::TILE_WORDS, human_size, storage::JoinedSlices};

/// A device that runs the kernels. Clones share it, and so can threads.
#[derive(Clone)]
pub struct Gpu {
    client: Client,
    staging: Option<Arc<Staging>>,
    software: bool,
    /// The device's own memory, if it has any and says how much.
    memory: Option<u64>,
    /// The jobs that were queued since the last wait.
    queued: Arc<AtomicU64>,
    /// The bytes of the largest buffer, a multiple of 16.
    pub(super) limit: u64,
}

impl Gpu {
    /// The machine's default wgpu adapter, which may be a software one. It is started once, and is
    /// the same device as CubeCL's and Burn's default.
    pub fn new() -> Result<Self> {
        static DEFAULT: OnceLock<Result<Gpu, String>> = OnceLock::new();
        let start = || {
            let device = WgpuDevice::default();
            let options = RuntimeOptions::try_default().map_err(|error| error.to_string())?;
            let gpu = || Self::from_client(Device::Wgpu(device.clone()).client());
            match cubecl_wgpu::try_init_setup::<AutoGraphicsApi>(&device, options) {
                Ok(setup) => Ok(Self {
                    memory: vulkan_memory(&setup.adapter).or(gpu().memory),
                    software: setup.adapter.get_info().device_type == wgpu::DeviceType::Cpu,
                    staging: Some(Arc::new(Staging::new(setup.device, setup.queue))),
                    ..gpu()
                }),
                // The program has started this device itself.
                Err(WgpuInitError::Registration { .. }) => Ok(gpu()),
                Err(error) => Err(format!("no GPU can be used: {error}")),
            }
        };
        DEFAULT.get_or_init(start).clone().map_err(|why| Error::device(why).with(Detail::NoDevice))
    }

    /// The caller's client, of any runtime. Uploads then go through the client's own, slower, path.
    pub fn from_client(client: Client) -> Self {
        let limit = client.properties().memory.max_page_size.min(1 << 32);
        let memory = client.properties().memory.max_memory();
        Self {
            client,
            memory,
            staging: None,
            software: false,
            queued: Arc::default(),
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
        match self.memory {
            // Integrated and software adapters use the host's memory, and Metal and DX12 back even
            // a card's own with it.
            None => crate::system::memory::reserve(bytes, "the dense tensor"),
            Some(memory) if bytes <= memory.into() => Ok(()),
            Some(memory) => {
                let (needed, has) = (human_size(bytes), human_size(memory.into()));
                let why =
                    format!("the dense tensor needs {needed} of memory, and the GPU has {has}");
                Err(Error::too_large(why)
                    .with(Detail::Space { needed: bytes, available: Some(memory.into()) }))
            }
        }
    }

    /// A buffer of whole vectors. If there is no memory for it, waiting for it fails.
    pub(super) fn allocate(&self, bytes: u64) -> Handle {
        self.client.empty(bytes.max(1).next_multiple_of(16) as usize)
    }

    pub(super) fn upload(&self, slices: &JoinedSlices) -> Result<Handle> {
        /// Up to 256 KiB, the client's own copy costs less than flushing its queue for the ring.
        const SMALL: usize = 1 << 18;
        if let Some(staging) = self.staging.as_ref().filter(|_| slices.len() > SMALL) {
            let handle = self.allocate(slices.len() as u64);
            return staging.write(&self.client, &handle, slices).map(|()| handle);
        }
        let mut words = crate::system::memory::zeroed::<u32>(
            slices.len().max(1).div_ceil(16) as u64 * 4,
            "an upload",
        )?;
        slices.read_all_into(&mut bytemuck::cast_slice_mut(&mut words)[..slices.len()])?;
        Ok(self.client.create(cubecl::bytes::Bytes::from_elems(words)))
    }

    pub(super) fn download(&self, handle: &Handle) -> Result<cubecl::bytes::Bytes> {
        Ok(finish(&self.client, || self.client.read_async(vec![handle.clone()]))?.remove(0))
    }

    /// Fails if the buffer could not be allocated, or belongs to another device.
    pub(super) fn check(&self, handle: &Handle) -> Result<()> {
        guard(&self.client, || self.client.check([handle]).map_err(explain))
    }

    /// Starts the queued work, which the client would hold back until much more has joined it. Each
    /// start costs as much as a small launch. So only the first and the fourth job after a wait are
    /// started: by then the device is busy, and the client's own batches keep it so.
    pub(super) fn start(&self) -> Result<()> {
        match self.queued.fetch_add(1, Relaxed) {
            0 | 3 => guard(&self.client, || self.client.flush().map_err(explain)),
            _ => Ok(()),
        }
    }

    /// Waits for the work on these buffers. Plain `sync` would hide a failed allocation or launch.
    pub(super) fn wait<'a>(&self, handles: impl IntoIterator<Item = &'a Handle>) -> Result<()> {
        self.queued.store(0, Relaxed);
        finish(&self.client, || self.client.sync_buffers(handles))
    }
}

/// The largest heap that belongs to the device. CubeCL asks for it only when it compiles to SPIR-V.
#[cfg(any(target_os = "linux", windows))]
fn vulkan_memory(adapter: &wgpu::Adapter) -> Option<u64> {
    const DEVICE_LOCAL: u32 = 1;
    // SAFETY: the handles are only read, while `adapter` keeps them alive.
    let memory = unsafe {
        let vulkan = adapter.as_hal::<wgpu::hal::api::Vulkan>()?;
        vulkan
            .shared_instance()
            .raw_instance()
            .get_physical_device_memory_properties(vulkan.raw_physical_device())
    };
    let heaps = memory.memory_heaps_as_slice().iter();
    // An integrated or a software adapter may show a small heap, and then use the host's memory.
    let discrete = adapter.get_info().device_type == wgpu::DeviceType::DiscreteGpu;
    heaps
        .filter(|heap| discrete && heap.flags.as_raw() & DEVICE_LOCAL != 0)
        .map(|heap| heap.size)
        .max()
}

#[cfg(not(any(target_os = "linux", windows)))]
fn vulkan_memory(_: &wgpu::Adapter) -> Option<u64> {
    None
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Gpu").field(&self.name()).finish()
    }
}
