//! Makes views dense on a CubeCL device, and keeps the results there.
//!
//! A load goes through these modules in turn:
//!
//! | Module | Job |
//! | --- | --- |
//! | `resident` | Cuts the result into shards that each fit in a buffer |
//! | `launch` | Halves each shard into windows, until one launch can take a window |
//! | `upload` | Reads and checks what a window needs, and sends it to the device |
//! | `choice` | Picks the window's kernel and its tiles |
//! | `arguments` | Turns that choice into the kernel's arguments |
//! | `tensor` | Holds the result |
//!
//! `bands` overlaps the uploads and the kernels of one large load. `rows` takes minibatches from what was
//! uploaded. `runtime` starts wgpu or CUDA, and has each one's way to allocate and upload.

#[cfg(feature = "cubecl")]
mod arguments;
#[cfg(feature = "cubecl")]
mod array;
#[cfg(feature = "cubecl")]
mod bands;
// Without a device, a kernel is still chosen and printed, but nothing reads its details.
#[cfg_attr(not(feature = "cubecl"), expect(dead_code, unused_imports))]
pub(crate) mod choice;
#[cfg(feature = "cubecl")]
mod codes;
#[cfg(feature = "cubecl")]
mod copy;
#[cfg(feature = "cubecl")]
mod device;
#[cfg(feature = "cubecl")]
pub(crate) mod fault;
#[cfg(feature = "cubecl")]
mod formula;
#[cfg(feature = "cubecl")]
mod input;
#[cfg(feature = "cubecl")]
mod launch;
#[cfg(feature = "cubecl")]
mod operands;
#[cfg(feature = "cubecl")]
mod quantize;
#[cfg(feature = "cubecl")]
mod records;
#[cfg(feature = "cubecl")]
mod resident;
#[cfg(feature = "cubecl")]
mod rows;
#[cfg(feature = "cubecl")]
mod runtime;
#[cfg(feature = "cubecl")]
pub(crate) mod stream;
#[cfg(feature = "cubecl")]
mod tensor;
#[cfg(all(test, feature = "cubecl"))]
mod tests;
#[cfg(feature = "cubecl")]
mod upload;
#[cfg(feature = "cubecl")]
mod wrap;

#[cfg(feature = "cubecl")]
pub use device::Gpu;
#[cfg(feature = "cubecl")]
pub use resident::Resident;
#[cfg(feature = "cubecl")]
pub use rows::GpuCsr;
#[cfg(feature = "cuda")]
pub use runtime::cuda::CudaLoan;
#[cfg(feature = "cubecl")]
pub use tensor::{GpuTensor, Shard};
