//! Starting a CUDA device, and the calls to its driver that CubeCL does not make for us.

mod pool;
mod sharing;
mod staging;

use std::{
    collections::BTreeMap,
    sync::{Mutex, MutexGuard, PoisonError},
};

use cubecl::{
    Compiler, Device,
    client::Client,
    cuda::{CudaCompiler, CudaDevice, CudaRuntime},
    server::Handle,
};
use cudarc::{
    driver::{
        DriverError, result as driver,
        sys::{self, CUresult},
    },
    nvrtc::sys as nvrtc,
};
pub(in crate::gpu) use pool::Pool;
pub use sharing::CudaLoan;

use super::Runtime;
use crate::{
    Detail, Error, Gpu, Result,
    gpu::fault::{self, explain},
    system::panics,
};

impl Gpu {
    /// The CUDA device with this index, in its primary context, as PyTorch's is. It is started once,
    /// and needs only the driver and NVRTC, of CUDA 12 or 13.
    pub fn cuda(index: usize) -> Result<Self> {
        static STARTED: Mutex<BTreeMap<usize, Gpu>> = Mutex::new(BTreeMap::new());
        fault::check_not_forked()?;
        let mut started = lock(&STARTED);
        if let Some(gpu) = started.get(&index) {
            return Ok(gpu.clone());
        }
        let context = Context::get(index)?;
        let client = panics::catch_expected(|| Device::Cuda(CudaDevice::new(index)).client());
        let pool = &*Box::leak(Box::new(Pool::new(context, client.map_err(fault::failed)?)));
        let gpu = Self::from_client(pool.client.clone());
        // Each buffer of the pool is an allocation of its own, so only the memory limits it.
        let limit = gpu.memory.map_or(gpu.limit, |memory| memory - memory % 256);
        let gpu = Self { runtime: Runtime::Cuda(context, Some(pool)), limit, ..gpu };
        Ok(started.entry(index).or_insert(gpu).clone())
    }
}

fn lock<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A device's primary context, which lives as long as the process.
pub(in crate::gpu) struct Context {
    index: usize,
    raw: sys::CUcontext,
    pub takes_ptx: bool,
    link: staging::Link,
}

// SAFETY: the driver lets any thread use a context, a stream or an event, and only the thread that has
// taken a slot of the link writes to it.
unsafe impl Send for Context {}
// SAFETY: as for `Send`.
unsafe impl Sync for Context {}

impl Context {
    pub fn get(index: usize) -> Result<&'static Self> {
        static RETAINED: Mutex<BTreeMap<usize, &Context>> = Mutex::new(BTreeMap::new());
        let mut retained = lock(&RETAINED);
        if let Some(context) = retained.get(&index) {
            return Ok(context);
        }
        check_present(index)?;
        let device = driver::device::get(index as i32).map_err(failure)?;
        // SAFETY: the driver has just given us the device.
        let raw = unsafe { driver::primary_ctx::retain(device) }.map_err(failure)?;
        let major = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
        // SAFETY: as above.
        let major = unsafe { driver::device::get_attribute(device, major) }.map_err(failure)?;
        // CubeCL's LLVM backend has no inline assembly. Ampere has the capability 8.
        let takes_ptx = major >= 8 && CudaCompiler::default().lang_tag() == "cuda";
        let context = Self { index, raw, takes_ptx, link: enter(raw, staging::Link::new)? };
        Ok(retained.entry(index).or_insert(Box::leak(Box::new(context))))
    }

    fn enter<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        enter(self.raw, calls)
    }

    /// Waits for all work on the device, that of other libraries too.
    fn synchronize(&self) -> Result<()> {
        self.enter(|| driver::ctx::synchronize().map_err(failure))
    }
}

/// Makes `calls` in a context. The thread then gets its own back, since other libraries take that for
/// their current device.
fn enter<T>(context: sys::CUcontext, calls: impl FnOnce() -> Result<T>) -> Result<T> {
    // SAFETY: a context is never released.
    unsafe { sys::cuCtxPushCurrent_v2(context) }.result().map_err(failure)?;
    let outcome = calls();
    // SAFETY: this undoes the push.
    let popped = unsafe { sys::cuCtxPopCurrent_v2(&mut std::ptr::null_mut()) }.result();
    outcome.and_then(|value| popped.map(|()| value).map_err(failure))
}

/// The address of a buffer, and what keeps it there.
fn address(client: &Client, handle: &Handle) -> Result<(u64, Box<dyn Send>)> {
    type Server = <CudaRuntime as cubecl_runtime::runtime::Runtime>::Server;
    let resource = fault::together(client, || {
        // This names a failed allocation as one, where the next call would only miss the buffer.
        client.check([handle]).map_err(explain)?;
        client.get_resource::<Server>(handle.clone()).map_err(explain)
    })?;
    Ok((resource.resource().ptr, Box::new((resource, handle.clone()))))
}

/// CubeCL panics if any of this is missing, so it is looked for first.
fn check_present(index: usize) -> Result<()> {
    let missing = |why: String| Err(Error::device(why).with(Detail::NoDevice));
    // SAFETY: this loads NVIDIA's library, which is made for that.
    if !unsafe { sys::is_culib_present() } {
        return missing("there is no CUDA driver; install NVIDIA's, or use the CPU".into());
    }
    let count = match driver::init().and_then(|()| driver::device::get_count()) {
        Ok(count) => count as usize,
        Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => 0,
        // That is the driver's answer in the child of a process in which any library has used it.
        Err(DriverError(CUresult::CUDA_ERROR_NOT_INITIALIZED)) => return Err(fault::forked()),
        Err(DriverError(code)) => {
            return missing(format!("the CUDA driver does not start ({code:?}); see `nvidia-smi`"));
        }
    };
    if index >= count {
        return missing(format!(
            "there is no device cuda:{index}, as the driver shows {count}; see `nvidia-smi` and \
             CUDA_VISIBLE_DEVICES"
        ));
    }
    let (mut driver, mut compiler) = (0, 0);
    // SAFETY: each call only writes its numbers, and NVRTC is only called if it is there.
    unsafe {
        sys::cuDriverGetVersion(&mut driver).result().map_err(failure)?;
        if nvrtc::is_culib_present() {
            nvrtc::nvrtcVersion(&mut compiler, &mut 0);
        }
    }
    // The driver counts 12.4 as 12040.
    match (driver / 1000, compiler) {
        (driver @ ..12, _) => {
            missing(format!("the driver is for CUDA {driver}; install one for CUDA 12 or later"))
        }
        (driver, compiler) if compiler < 12 || compiler > driver => {
            let cuda = driver.min(13) as u32;
            let why = format!(
                "CUDA's kernels need NVRTC; install libnvrtc.so.{cuda}, and put its folder on the \
                 library path"
            );
            Err(Error::device(why).with(Detail::NoCompiler { cuda }))
        }
        _ => Ok(()),
    }
}

/// Only a [`guard`] around the call can tell whether the device was lost.
fn failure(DriverError(code): DriverError) -> Error {
    match code {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => fault::out_of_memory(),
        code => fault::failed(format!("{code:?}")),
    }
}
