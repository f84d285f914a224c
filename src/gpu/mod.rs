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

#[cfg(feature = "gpu")]
mod arguments;
#[cfg(feature = "gpu")]
mod array;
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
mod input;
#[cfg(feature = "gpu")]
mod launch;
#[cfg(feature = "gpu")]
mod operands;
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
mod upload;
#[cfg(feature = "gpu")]
mod wrap;

#[cfg(feature = "gpu")]
pub use device::Gpu;
#[cfg(feature = "gpu")]
pub use resident::Resident;
#[cfg(feature = "gpu")]
pub use tensor::{GpuTensor, Shard};
