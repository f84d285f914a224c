//! Writes a tensor to a file: as it is stored, or made dense.

mod dense;
mod stored;

pub use dense::SaveOptions;
pub use stored::{Stamp, StoreOptions};
