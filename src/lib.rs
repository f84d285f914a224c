//! Validates, converts and loads Binsparse sparse tensors, on the CPU and on CubeCL devices.
//!
//! ```
//! let tensor = binsparse::open("fixtures/bsr_11x37.bsp.h5")?; // reads no data yet
//! let corner = tensor.permute([1, 0])?.slice([0..8, 0..4])?.to_ndarray::<f32>()?;
//! assert_eq!(corner.shape(), [8, 4]);
//! # Ok::<(), binsparse::Error>(())
//! ```
//!
//! Start from [`open`] and [`Tensor`], or from [`open_all`] for a model.

#![deny(missing_docs)]
#![cfg_attr(not(feature = "containers"), allow(dead_code, reason = "the containers share helpers"))]

mod cpu;
mod encode;
mod format;
mod gpu;
mod io;
mod layout;
mod plan;
mod rows;
mod storage;
mod system;
mod tensor;
mod tensors;
mod values;

#[cfg(feature = "cubecl")]
pub use cubecl;
pub use encode::{EncodeOptions, Format};
pub use format::{
    array::Buffer,
    descriptor::{Descriptor, Groups, Level, Structure},
    diagnostic::{Diagnostic, Diagnostics, Severity},
    dtype::DType,
    element::Element,
    error::{Detail, Error, Reason, Result},
    formula::{Formula, Operand, Quantization, Role},
    number::Number,
    symmetry::Symmetry,
};
#[cfg(feature = "cuda")]
pub use gpu::CudaLoan;
#[cfg(feature = "cubecl")]
pub use gpu::{Gpu, GpuCsr, GpuTensor, Resident, Shard};
pub use half;
pub use io::saved::Library;
pub use layout::{
    Integer, Span, Strided, ViewOp,
    packing::{Packing, Unit},
};
pub use ndarray;
pub use num_complex;
pub use plan::{Plan, Strategy};
pub use storage::{fields::Field, import::Part};
pub use system::{
    memory::human_size,
    panics::catches_panic,
    watch::{Progress, Watcher},
};
pub use tensor::{
    ArrayInspection, BatchOptions, Batches, Device, DeviceName, HostView, Inspection, Minibatch,
    OperandInspection, ShapeStep, StoredArray, Tensor,
    open::{OpenOptions, Validation, open, open_group, validate},
    pattern::{Pattern, PatternCell},
    save::{CheckpointPacking, SaveOptions, Stamp, write_file},
};
pub use tensors::{Listing, Tensors, open_all};
pub use values::{
    dense::{Dense, Grid},
    meter::Meter,
    records::{Member, Record},
    scheme::{Codes, Scheme},
};

/// Runs the examples of the manual.
#[cfg(all(doctest, feature = "cubecl"))]
#[doc = concat!(
    include_str!("../README.md"),
    include_str!("../docs/library.md"),
    include_str!("../docs/packed.md")
)]
struct Manual;
