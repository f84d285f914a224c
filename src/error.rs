//! What can go wrong.

use std::{io, path::PathBuf};

use crate::{Diagnostic, Diagnostics};

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The input breaks rules of the format, or is damaged.
    #[error("{0}")]
    Invalid(Diagnostics),
    /// The input is valid, but what was asked of it cannot be done.
    #[error("{0}")]
    Request(String),
    /// The work needs more memory than there is.
    #[error("{0}")]
    TooLarge(String),
    /// A path cannot be opened, read or written.
    #[error("{path:?}: {source}")]
    Io {
        /// The path at fault.
        path: PathBuf,
        /// What the system reported.
        source: io::Error,
    },
    /// There is no GPU, or it failed.
    #[error("{0}")]
    Device(String),
}

impl Error {
    pub(crate) fn request(message: impl Into<String>) -> Self {
        Self::Request(message.into())
    }
}

impl From<Diagnostics> for Error {
    fn from(diagnostics: Diagnostics) -> Self {
        Self::Invalid(diagnostics)
    }
}

impl From<Diagnostic> for Error {
    fn from(diagnostic: Diagnostic) -> Self {
        Self::Invalid(vec![diagnostic].into())
    }
}
