//! Runs gathers on a CubeCL device, and keeps their results there.

#[cfg(feature = "gpu")]
mod arguments;
// Without a device, a kernel is still chosen and printed, but nothing reads its details.
#[cfg_attr(not(feature = "gpu"), expect(dead_code, unused_imports))]
pub(crate) mod choice;
#[cfg(feature = "gpu")]
mod copy;
#[cfg(feature = "gpu")]
mod device;
#[cfg(feature = "gpu")]
pub(crate) mod fault;
#[cfg(feature = "gpu")]
mod formula;
#[cfg(feature = "gpu")]
mod inputs;
#[cfg(feature = "gpu")]
mod launch;
#[cfg(feature = "gpu")]
mod operands;
#[cfg(feature = "gpu")]
mod plane;
#[cfg(feature = "gpu")]
mod quantize;
#[cfg(feature = "gpu")]
mod resident;
#[cfg(feature = "gpu")]
mod staging;
#[cfg(feature = "gpu")]
mod stream;
#[cfg(feature = "gpu")]
mod tensor;
#[cfg(all(test, feature = "gpu"))]
mod tests;
#[cfg(feature = "gpu")]
mod wrap;

#[cfg(feature = "gpu")]
pub use device::Gpu;
#[cfg(feature = "gpu")]
pub use resident::Resident;
#[cfg(feature = "gpu")]
pub use tensor::{GpuTensor, Shard};
