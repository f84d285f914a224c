//! What stored elements mean, and how values become codes.

pub(crate) mod dense;
pub(crate) mod scheme;
