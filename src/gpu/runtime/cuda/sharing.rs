//! Device memory that passes between this library and others in the same process.

use std::sync::Mutex;

use cubecl::server::Handle;
use cudarc::driver::result as driver;

use super::{Context, Pool, address, failure, lock};
use crate::{
    Error, Gpu, Result,
    gpu::{
        fault::{finish, guard},
        runtime::Runtime,
    },
};

/// The address of a buffer, for another library. See [`Gpu::lend`].
pub struct CudaLoan {
    address: u64,
    bytes: u64,
    hold: Mutex<Option<Box<dyn Send>>>,
    pool: &'static Pool,
}

impl CudaLoan {
    /// The device pointer of the buffer's first byte.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for CudaLoan {
    fn drop(&mut self) {
        // A device that fails here also fails the next call, which can report it.
        _ = lock(&self.hold).take().map(|hold| self.pool.give_back(hold, self.bytes));
    }
}

/// For a device from [`Gpu::cuda`].
impl Gpu {
    fn shared(&self) -> Result<(&'static Context, &'static Pool)> {
        crate::gpu::fault::check_not_forked()?;
        match self.runtime {
            Runtime::Cuda(context, Some(pool)) => Ok((context, pool)),
            _ => Err(Error::request("only a device from `Gpu::cuda` shares its memory")),
        }
    }

    /// The device's index, if the runtime is CUDA.
    pub fn cuda_index(&self) -> Option<usize> {
        match self.runtime {
            Runtime::Cuda(context, _) => Some(context.index),
            _ => None,
        }
    }

    /// Lends a buffer whose work has been waited for, so that any stream may use it at once.
    ///
    /// The memory lives as long as the loan. After that it is not used again until all work that was
    /// queued on the device meanwhile has ended.
    pub fn lend(&self, handle: &Handle) -> Result<CudaLoan> {
        let (_, pool) = self.shared()?;
        let (address, hold) = address(self.client(), handle)?;
        Ok(CudaLoan { address, bytes: handle.size(), hold: Some(hold).into(), pool })
    }

    /// Waits for all work on the device, such as another library's writes to a lent buffer.
    pub fn synchronize(&self) -> Result<()> {
        let (context, _) = self.shared()?;
        guard(self.client(), || context.synchronize())
    }

    /// Gives the driver the free memory, if that is more than a sixteenth of the device's. Later
    /// allocations do this too, so it is for a program that has dropped its tensors and makes no more.
    pub fn trim_cache(&self) -> Result<()> {
        self.shared()?.1.trim_to_share()
    }

    /// Gives the driver all the memory that no tensor holds.
    pub fn empty_cache(&self) -> Result<()> {
        self.shared()?.1.empty()
    }

    /// A new buffer with a copy of another library's `bytes` at `source`. The copy is made on the
    /// legacy default stream, after the work that is queued there.
    ///
    /// # Safety
    ///
    /// The bytes must be memory of this device that stays allocated during the call.
    pub unsafe fn copy_from_cuda(&self, source: u64, bytes: u64) -> Result<Handle> {
        let ((context, _), client) = (self.shared()?, self.client());
        self.reserve(bytes.into())?;
        let handle = self.allocate(bytes);
        let (target, _hold) = address(client, &handle)?;
        // Queued launches may still use this memory under its last owner.
        finish(client, || client.sync())?;
        let stream = driver::stream::null();
        // SAFETY: the caller vouches for the source, and the target is as large.
        let copy = || unsafe {
            driver::memcpy_dtod_async(target, source, bytes as usize, stream)
                .and_then(|()| driver::stream::synchronize(stream))
                .map_err(failure)
        };
        if bytes > 0 {
            guard(client, || context.enter(copy))?;
        }
        Ok(handle)
    }
}
