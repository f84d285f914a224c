//! Validates, converts and loads Binsparse sparse tensors, on the CPU and on CubeCL devices.
//!
//! ```
//! let tensor = binsparse::open("fixtures/bsr_11x37.bsp.h5")?; // reads no data yet
//! let corner = tensor.permute([1, 0])?.slice([0..8, 0..4])?.to_ndarray::<f32>()?;
//! assert_eq!(corner.shape(), [8, 4]);
//! # Ok::<(), binsparse::Error>(())
//! ```
//!
//! Start from [`open`] and [`Tensor`].

#![deny(missing_docs)]

mod array;
mod bits;
mod container;
mod cpu;
mod dense;
mod descriptor;
mod diagnostic;
mod dtype;
mod element;
mod encode;
mod error;
#[cfg(feature = "gpu")]
mod gpu;
mod import;
mod indices;
mod json;
mod layout;
mod memory;
mod packing;
mod panics;
// Without a device, a plan is still chosen and printed, but nothing reads its details.
#[cfg_attr(not(feature = "gpu"), expect(dead_code, unused_imports))]
mod plan;
mod save;
mod scalar;
mod scheme;
mod spy;
mod storage;
mod symmetry;
mod tensor;

pub use array::Buffer;
pub use container::WriteOptions;
#[cfg(feature = "gpu")]
pub use cubecl;
pub use dense::Dense;
pub use descriptor::{Descriptor, Level, Quantization, Structure};
pub use diagnostic::{Diagnostic, Diagnostics, Severity};
pub use dtype::DType;
pub use element::Element;
pub use encode::{EncodeOptions, Format};
pub use error::{Error, Result};
#[cfg(feature = "gpu")]
pub use gpu::{Gpu, GpuTensor, Resident, Shard};
pub use import::Part;
pub use layout::{Span, Strided, ViewOp};
pub use memory::human_size;
pub use packing::{Packing, ScaleGrid, Unit};
pub use plan::{Plan, Strategy};
pub use save::{SaveOptions, Stamp, StoreOptions};
pub use scalar::Number;
pub use scheme::{Codes, Scheme};
pub use symmetry::Symmetry;
pub use tensor::{
    Device, HostView, Inspection, ShapeStep, StoredArray, Tensor, Validation, open, open_group,
    validate,
};

/// Runs the examples of the manual.
#[cfg(all(doctest, feature = "gpu"))]
#[doc = concat!(
    include_str!("../README.md"),
    include_str!("../docs/library.md"),
    include_str!("../docs/packed.md")
)]
struct Manual;
