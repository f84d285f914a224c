//! What differs between CubeCL's runtimes: how a device starts, and how bytes reach it.

#[cfg(feature = "cuda")]
pub(super) mod cuda;
#[cfg(feature = "gpu")]
mod wgpu;

use cubecl::{client::Client, server::Handle};

use crate::{Detail, Error, Gpu, Result, storage::JoinedSlices};

/// A buffer, and the bytes that it is to get.
pub(super) type Transfer<'a> = (Handle, &'a JoinedSlices);

#[derive(Clone)]
pub(super) enum Runtime {
    /// A caller's client, of which nothing more is known.
    Other,
    #[cfg(feature = "gpu")]
    Wgpu(std::sync::Arc<wgpu::Staging>),
    /// With the pool of [`Gpu::cuda`], or without if the client is a caller's.
    #[cfg(feature = "cuda")]
    Cuda(&'static cuda::Context, Option<&'static cuda::Pool>),
}

impl Runtime {
    pub fn of(client: &Client) -> Self {
        match client.name() {
            #[cfg(feature = "cuda")]
            "cuda" => cuda::Context::get(client.service_id().device.index_id.into())
                .map_or(Self::Other, |context| Self::Cuda(context, None)),
            _ => Self::Other,
        }
    }

    /// Whether kernels may use the inline PTX of Ampere.
    pub fn takes_ptx(&self) -> bool {
        match self {
            #[cfg(feature = "cuda")]
            Self::Cuda(context, _) => context.takes_ptx,
            _ => false,
        }
    }

    /// Whether an upload has CUDA's link, which then serves no copy of the client's until it is idle.
    pub fn is_uploading(&self) -> bool {
        match self {
            #[cfg(feature = "cuda")]
            Self::Cuda(context, _) => context.is_uploading(),
            _ => false,
        }
    }

    pub fn allocate(&self, client: &Client, bytes: u64) -> Handle {
        match self {
            #[cfg(feature = "cuda")]
            Self::Cuda(_, Some(pool)) => pool.allocate(bytes),
            _ => client.empty(bytes as usize),
        }
    }

    /// Fills the buffers ahead of any later launch, on all cores if the runtime allows.
    pub fn write(&self, client: &Client, transfers: &[Transfer]) -> Result<()> {
        let each = |write: &dyn Fn(&Handle, &JoinedSlices) -> Result<()>| {
            transfers.iter().try_for_each(|(handle, slices)| write(handle, slices))
        };
        match self {
            #[cfg(feature = "gpu")]
            Self::Wgpu(staging) => each(&|handle, slices| staging.write(client, handle, slices)),
            #[cfg(feature = "cuda")]
            Self::Cuda(context, _) => context.write(client, transfers),
            Self::Other => each(&|handle, slices| write_by_client(client, handle, slices)),
        }
    }
}

/// The client's own upload, which copies on one thread.
pub(super) fn write_by_client(client: &Client, to: &Handle, slices: &JoinedSlices) -> Result<()> {
    let mut words = crate::system::memory::zeroed::<u32>(to.size_in_used() / 4, "an upload")?;
    slices.read_all_into(&mut bytemuck::cast_slice_mut(&mut words)[..slices.len()])?;
    client.write(to, cubecl::bytes::Bytes::from_elems(words));
    Ok(())
}

impl Gpu {
    /// Whether the work of all threads goes to one stream, and their uploads through one line.
    pub(crate) fn has_one_stream(&self) -> bool {
        match self.runtime {
            #[cfg(feature = "cuda")]
            Runtime::Cuda(_, pool) => pool.is_some(),
            _ => false,
        }
    }

    /// The best GPU that is built and present: the first CUDA device, or else wgpu's default adapter.
    pub fn new() -> Result<Self> {
        let starts: &[fn() -> Result<Self>] = &[
            #[cfg(feature = "cuda")]
            || Self::cuda(0),
            #[cfg(feature = "gpu")]
            Self::wgpu,
        ];
        let is_absence = |error: &Error| {
            matches!(error.detail(), Some(Detail::NoDevice | Detail::NoCompiler { .. }))
        };
        let mut causes = Vec::new();
        for start in starts {
            match start() {
                Err(error) if is_absence(&error) => causes.push(error.to_string()),
                outcome => return outcome,
            }
        }
        if causes.is_empty() {
            causes.push("this build has no runtime; add the feature `gpu` or `cuda`".into());
        }
        Err(Error::device(causes.join(". Also, ")).with(Detail::NoDevice))
    }
}
