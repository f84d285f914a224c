//! The CubeCL kernels that materialize Binsparse tensors, on any runtime.
//!
//! They know no format by name. Their input is *blocks* of values with, for a sparse tensor, one
//! sorted `u32` *key* for each block. Elements have at most 32 bits and move inside `u32` words, so
//! no optional device feature is needed. Structure selects a variant. Sizes are arguments, but a
//! launch may ask for any number to be compiled in.
//!
//! The `binsparse` crate plans the launches, and is the interface to use.

// `missing_docs` cannot be denied here: CubeCL's macros add public items without documentation.

pub mod across;
mod aligned;
pub mod codec;
mod fields;
pub mod float;
pub mod formula;
pub mod gather;
pub mod index;
pub mod number;
pub mod output;
pub mod overlay;
mod ptx;
pub mod quantize;
pub mod rows;
pub mod scatter;
pub mod source;
pub mod tile;
pub mod transpose;
pub mod unpack;

/// The units of a cube. Only a scatter into small tiles has fewer.
pub const CUBE_UNITS: u32 = 256;
