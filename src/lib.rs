//! Validate, convert and load [Binsparse](https://github.com/Binsparse) sparse tensors.

mod array;
mod bits;
mod container;
mod descriptor;
mod diagnostic;
mod dtype;
mod element;
mod error;
mod import;
mod memory;
mod scalar;

pub use array::Buffer;
pub use container::WriteOptions;
pub use descriptor::{Descriptor, Level, Quantization, Structure, Symmetry};
pub use diagnostic::{Diagnostic, Diagnostics, Severity};
pub use dtype::DType;
pub use element::Element;
pub use error::{Error, Result};
pub use import::Part;
pub use memory::human_size;
pub use scalar::Number;
