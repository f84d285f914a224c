//! Starting the default wgpu adapter.

mod staging;

use std::sync::{Arc, OnceLock};

use cubecl::Device;
use cubecl_wgpu::{AutoGraphicsApi, RuntimeOptions, WgpuDevice, WgpuInitError, wgpu};
pub(in crate::gpu) use staging::Staging;

use super::Runtime;
use crate::{Detail, Error, Gpu, Result, gpu::fault};

impl Gpu {
    /// The machine's default wgpu adapter, which may be a software one. It is started once, and is
    /// the same device as CubeCL's and Burn's default.
    pub fn wgpu() -> Result<Self> {
        static DEFAULT: OnceLock<Result<Gpu, String>> = OnceLock::new();
        let start = || {
            let device = WgpuDevice::default();
            let options = RuntimeOptions::try_default().map_err(|error| error.to_string())?;
            let gpu = || Self::from_client(Device::Wgpu(device.clone()).client());
            match cubecl_wgpu::try_init_setup::<AutoGraphicsApi>(&device, options) {
                Ok(setup) => Ok(Self {
                    memory: vulkan_memory(&setup.adapter).or(gpu().memory),
                    software: setup.adapter.get_info().device_type == wgpu::DeviceType::Cpu,
                    runtime: Runtime::Wgpu(Arc::new(Staging::new(setup.device, setup.queue))),
                    ..gpu()
                }),
                // The program has started this device itself.
                Err(WgpuInitError::Registration { .. }) => Ok(gpu()),
                Err(error) => Err(format!("no GPU can be used: {error}")),
            }
        };
        fault::check_not_forked()?;
        DEFAULT.get_or_init(start).clone().map_err(|why| Error::device(why).with(Detail::NoDevice))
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
