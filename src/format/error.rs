//! What can go wrong.

use std::{fmt, io, path::PathBuf};

use crate::{DType, Diagnostic, Diagnostics, Number};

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
    Request(Reason),
    /// The work needs more memory or disk than there is.
    #[error("{0}")]
    TooLarge(Reason),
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
    Device(Reason),
    /// The file is no longer the one that the tensor was opened from.
    #[error("{path:?} has changed since it was opened; open it again")]
    Changed {
        /// The file that changed.
        path: PathBuf,
    },
    /// A [`Watcher`](crate::Watcher) stopped the work.
    #[error("the work was cancelled")]
    Cancelled,
}

/// A message for people, and the values in it for programs.
#[derive(Clone, Debug, PartialEq)]
pub struct Reason {
    message: String,
    detail: Option<Box<Detail>>,
}

/// The values that an error is about.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's comment names its fields")]
pub enum Detail {
    /// The work `needed` more bytes of memory or disk than the `available` ones.
    Space { needed: u128, available: Option<u128> },
    /// What was `found` is past a stated `limit`.
    Limit { found: u128, limit: u128 },
    /// `dtype` cannot hold `value`.
    Value { value: Number, dtype: DType },
    /// The call needs the type `expected`, and got `found`.
    Type { expected: DType, found: DType },
    /// A tensor of `rank` axes has no such `axis`.
    Axis { axis: i64, rank: usize },
    /// An `axis` of this `extent` has no such `index`.
    Index { axis: usize, index: i64, extent: u64 },
    /// The operation does not fit a tensor of this `shape`.
    Shape { shape: Vec<u64> },
    /// The name that was `given` is none of the `known` ones.
    Name { given: String, known: Vec<String> },
    /// The option with this field's `name` is at fault, or would mend the fault.
    Option { name: &'static str },
    /// No GPU can be used.
    NoDevice,
    /// There is a CUDA device, but not the NVRTC of this major version of `cuda`.
    NoCompiler { cuda: u32 },
    /// The result `needed` more bytes than all the GPU's `memory`.
    DeviceTooSmall { needed: u128, memory: u64 },
    /// The GPU is out of memory. It works again once there is some.
    DeviceFull,
    /// The GPU was lost, until the program ends.
    DeviceLost,
}

impl Error {
    /// The values that the message is about. [`Invalid`](Self::Invalid) has them in its diagnostics.
    pub fn detail(&self) -> Option<&Detail> {
        match self {
            Self::Request(reason) | Self::TooLarge(reason) | Self::Device(reason) => {
                reason.detail.as_deref()
            }
            _ => None,
        }
    }

    /// The message, with each option that it speaks of as `spell` writes that field's name. A
    /// command gives its flag there, and a binding its keyword.
    pub fn describe(&self, spell: impl Fn(&str) -> String) -> String {
        let named = |text: &dyn fmt::Display, option: Option<&str>| match option {
            Some(name) => format!("{text} ({})", spell(name)),
            None => text.to_string(),
        };
        match (self, self.detail()) {
            (Self::Invalid(faults), _) => {
                Vec::from_iter(faults.iter().map(|fault| named(fault, fault.option()))).join("\n\n")
            }
            (_, Some(Detail::Option { name })) => named(self, Some(name)),
            _ => self.to_string(),
        }
    }

    /// A [`Request`](Self::Request) with this message.
    pub fn request(message: impl Into<String>) -> Self {
        Self::Request(message.into().into())
    }

    /// A [`TooLarge`](Self::TooLarge) with this message.
    pub fn too_large(message: impl Into<String>) -> Self {
        Self::TooLarge(message.into().into())
    }

    pub(crate) fn no_thread(cause: impl std::fmt::Display) -> Self {
        Self::too_large(format!("cannot start a thread: {cause}"))
    }

    /// A [`Device`](Self::Device) with this message.
    pub fn device(message: impl Into<String>) -> Self {
        Self::Device(message.into().into())
    }

    /// The same error with its values, if it is of a kind that has a [`Reason`].
    pub fn with(mut self, detail: Detail) -> Self {
        if let Self::Request(reason) | Self::TooLarge(reason) | Self::Device(reason) = &mut self {
            reason.detail = Some(Box::new(detail));
        }
        self
    }

    /// Refuses a name that is not among the `known` ones of its `kind`, such as "type".
    pub(crate) fn unknown_name<'a>(
        kind: &str,
        given: &str,
        known: impl IntoIterator<Item = &'a str>,
    ) -> Self {
        let known: Vec<String> = known.into_iter().map(Into::into).collect();
        Self::request(format!("{given:?} is not a {kind}; the {kind}s are {}", known.join(", ")))
            .with(Detail::Name { given: given.into(), known })
    }
}

impl From<String> for Reason {
    fn from(message: String) -> Self {
        Self { message, detail: None }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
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
