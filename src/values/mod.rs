//! What stored elements mean, and how values become codes.

pub(crate) mod blank;
pub(crate) mod cast;
pub(crate) mod dense;
pub(crate) mod dequantize;
pub(crate) mod meter;
mod packings;
mod quick_cast;
pub(crate) mod records;
pub(crate) mod rule;
pub(crate) mod scheme;
mod singles;
