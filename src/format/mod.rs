//! What the specification defines: the descriptor, the element types, and the faults of a file.

pub(crate) mod array;
pub(crate) mod bits;
pub(crate) mod decimal;
pub(crate) mod descriptor;
pub(crate) mod diagnostic;
pub(crate) mod dtype;
pub(crate) mod element;
pub(crate) mod error;
pub(crate) mod formula;
pub(crate) mod json;
pub(crate) mod number;
pub(crate) mod symmetry;
