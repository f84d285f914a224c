//! A CubeCL client, and moving bytes to and from it.

use std::{
    fmt,
    sync::{Arc, OnceLock},
};

use cubecl::{Device, client::Client, server::Handle};
use cubecl_wgpu::{AutoGraphicsApi, RuntimeOptions, WgpuDevice, WgpuInitError, wgpu};

use super::staging::Staging;
use crate::{Error, Result, plan::TILE_WORDS, storage::Chain};

/// A device that runs the kernels. Clones share it, and so can threads.
#[derive(Clone)]
pub struct Gpu {
    client: Client,
    staging: Option<Arc<Staging>>,
    software: bool,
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
                    software: setup.adapter.get_info().device_type == wgpu::DeviceType::Cpu,
                    staging: Some(Arc::new(Staging::new(setup.device, setup.queue))),
                    ..gpu()
                }),
                // The program has started this device itself.
                Err(WgpuInitError::Registration { .. }) => Ok(gpu()),
                Err(error) => Err(format!("no GPU can be used: {error}")),
            }
        };
        DEFAULT.get_or_init(start).clone().map_err(Error::Device)
    }

    /// The caller's client, of any runtime. Uploads then go through the client's own, slower, path.
    pub fn from_client(client: Client) -> Self {
        let limit = client.properties().memory.max_page_size.min(1 << 32);
        Self { client, staging: None, software: false, limit: limit - limit % 256 }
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

    /// A buffer of whole vectors. If there is no memory for it, waiting for it fails.
    pub(super) fn allocate(&self, bytes: u64) -> Handle {
        self.client.empty(bytes.max(1).next_multiple_of(16) as usize)
    }

    pub(super) fn upload(&self, chain: &Chain) -> Result<Handle> {
        const SMALL: usize = 1 << 18;
        if let Some(staging) = self.staging.as_ref().filter(|_| chain.len() > SMALL) {
            let handle = self.allocate(chain.len() as u64);
            return staging.write(&self.client, &handle, chain).map(|()| handle);
        }
        let mut words =
            crate::memory::zeroed::<u32>(chain.len().max(1).div_ceil(16) as u64 * 4, "an upload")?;
        chain.read_all_into(&mut bytemuck::cast_slice_mut(&mut words)[..chain.len()])?;
        Ok(self.client.create(cubecl::bytes::Bytes::from_elems(words)))
    }

    pub(super) fn download(&self, handle: &Handle) -> Result<cubecl::bytes::Bytes> {
        self.client.read_one(handle.clone()).map_err(failed)
    }

    /// Fails if the buffer could not be allocated, or belongs to another device.
    pub(super) fn check(&self, handle: &Handle) -> Result<()> {
        self.client.check([handle]).map_err(failed)
    }

    /// Waits for the work on these buffers. Plain `sync` would hide a failed allocation or launch.
    pub(super) fn wait<'a>(&self, handles: impl IntoIterator<Item = &'a Handle>) -> Result<()> {
        cubecl::future::block_on(self.client.sync_buffers(handles)).map_err(failed)
    }
}

pub(super) fn failed(error: impl fmt::Display) -> Error {
    let text = error.to_string();
    let cause: Vec<_> =
        text.lines().take_while(|line| !line.contains("acktrace")).map(str::trim).collect();
    Error::Device(format!("the GPU failed: {}", cause.join(" ")))
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Gpu").field(&self.name()).finish()
    }
}
