//! Runs gathers on a CubeCL device, and keeps their results there.

mod arguments;
mod copy;
mod device;
mod fault;
mod inputs;
mod launch;
mod plane;
mod quantize;
mod resident;
mod staging;
mod stream;
mod tensor;
mod wrap;

pub use device::Gpu;
pub use resident::Resident;
pub use tensor::{GpuTensor, Shard};
