//! Files that hold a descriptor and its arrays.

use crate::{Descriptor, Diagnostics, array::Arrays};

/// A checked descriptor and arrays of the right types and lengths, whose data is not checked yet.
#[derive(Clone)]
pub(crate) struct Contents {
    pub descriptor: Descriptor,
    pub arrays: Arrays,
    /// The dialects that the file uses.
    pub warnings: Diagnostics,
}
