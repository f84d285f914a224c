//! The JSON descriptor, checked.

use crate::DType;

/// What a tensor's descriptor says. Extents and counts are below 2^63.
#[derive(Clone, Debug, PartialEq)]
pub struct Descriptor {
    /// The named format, such as `CSR`, or `None` for `custom`. `levels` and `transpose` hold its meaning.
    pub format: Option<&'static str>,
    /// The logical shape.
    pub shape: Vec<u64>,
    /// The shape that the levels describe, in stored order, whether or not the key was given.
    pub storage_shape: Vec<u64>,
    /// The levels above the element level, outermost first.
    pub levels: Vec<Level>,
    /// The extents that each stored dimension is split into.
    pub split_dims: Option<Vec<Vec<u64>>>,
    /// The groups of dimensions that are then combined.
    pub combine_dims: Option<Vec<Vec<usize>>>,
    /// The `[start, end]` that each dimension is then cut to.
    pub slice: Option<Vec<[u64; 2]>>,
    /// The logical dimension that each dimension then becomes.
    pub transpose: Option<Vec<usize>>,
    /// The positions in the element level, padding included.
    pub stored_values: u64,
    /// The type of the values; of the codes, if the tensor is quantized.
    pub value_type: DType,
    /// Whether one value serves all stored positions.
    pub iso: bool,
    /// The type of each array of pointers and indices, by name.
    pub index_types: Vec<(String, DType)>,
    /// The type of `fill_value`, if there is one.
    pub fill: Option<DType>,
    /// How one triangle of a matrix gives the other.
    pub structure: Option<Structure>,
    /// How codes and scales give values.
    pub quantization: Option<Quantization>,
    /// The user's own keys, beside `binsparse`.
    pub user_keys: serde_json::Map<String, serde_json::Value>,
}

/// One level of storage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    /// Every coordinate of this many dimensions.
    Dense(usize),
    /// Listed coordinates of this many dimensions.
    Sparse(usize),
}

/// A matrix of which one triangle is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Structure {
    /// What an entry's mirror is.
    pub symmetry: Symmetry,
    /// Whether the lower triangle is the stored one.
    pub lower: bool,
}

/// What the mirror of an entry is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Symmetry {
    /// Equal.
    Symmetric,
    /// Conjugated.
    Hermitian,
    /// Negated.
    Skew,
}

/// The scales of a quantized tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Quantization {
    /// The elements along each stored dimension that share a scale, or `None` for one scale in all.
    pub block: Option<Vec<u64>>,
    /// The type of the scales.
    pub scale_type: DType,
}
