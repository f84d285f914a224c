//! The errors and limits that all containers share.

use std::{fmt::Display, io, path::Path};

use crate::{
    Descriptor, Diagnostic, Error, Result, format::diagnostic::shortened, human_size,
    system::panics,
};

/// The most text that is read for a descriptor or a container's own metadata.
const MAX_METADATA: u64 = 2 * Descriptor::MAX_BYTES as u64;

/// An array of this many bytes is read however small its container is.
const ALWAYS_PLAUSIBLE: u128 = 256 << 20;

/// The bytes of an array for each byte of its container. Deflate reaches 1032.
const MAX_EXPANSION: u128 = 2048;

/// The bytes that a container must have for an array of `declared` bytes to be plausible.
pub(super) fn least_stored(declared: u128) -> u128 {
    declared.saturating_sub(ALWAYS_PLAUSIBLE).div_ceil(MAX_EXPANSION)
}

/// Refuses data that is out of all proportion to the `stored` bytes of its container.
pub(super) fn check_expansion(what: impl Display, declared: u128, stored: u64) -> Result<()> {
    if u128::from(stored) >= least_stored(declared) {
        return Ok(());
    }
    let (declared, stored) = (human_size(declared), human_size(stored.into()));
    let message = format!("{what} declares {declared}, in a container of only {stored}");
    let allowed = human_size(ALWAYS_PLAUSIBLE);
    let limit = format!("at most {allowed} plus {MAX_EXPANSION} times the container's size");
    Err(Diagnostic::error("limit", message).expected(limit, declared).into())
}

/// Refuses a descriptor or metadata of more than [`MAX_METADATA`].
pub(super) fn check_metadata_size(what: &str, bytes: u64) -> Result<()> {
    if bytes <= MAX_METADATA {
        return Ok(());
    }
    let (found, limit) = (human_size(bytes.into()), human_size(MAX_METADATA.into()));
    Err(broken("limit", format!("{what} takes {found}, and the limit is {limit}")))
}

pub(crate) fn broken(rule: &'static str, message: impl Into<String>) -> Error {
    Diagnostic::error(rule, message).into()
}

/// `cause` may quote the file, so it is cut short.
pub(crate) fn damaged(what: impl Display, cause: impl Display) -> Error {
    broken("container-damaged", format!("{what} is damaged: {}", shortened(&cause.to_string())))
}

pub(super) fn bad_array(name: &str, fault: impl Display) -> Error {
    broken("container-array", format!("the array {name:?} {fault}"))
}

pub(super) fn external(name: &str, what: &str) -> Error {
    let message = format!("{name:?} is {what}; nothing outside a container is read");
    Diagnostic::error("container-external", message).help("copy the data into the container").into()
}

/// For `map_err`: the system cannot open or write `path`.
pub(crate) fn at(path: &Path) -> impl Fn(io::Error) -> Error {
    move |source| Error::Io { path: path.into(), source }
}

/// For `map_err`: a read failed, through the system's fault or through the file's.
pub(crate) fn reading(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| match (error.kind(), error.raw_os_error()) {
        (io::ErrorKind::UnexpectedEof, _) => damaged(format_args!("{path:?}"), "it ends too soon"),
        (io::ErrorKind::InvalidInput, _) | (_, None) => damaged(format_args!("{path:?}"), error),
        _ => at(path)(error),
    }
}

/// Runs another crate's parser, and reports its panic as damage in `path`, without a backtrace.
pub(super) fn guard<T>(path: &Path, parse: impl FnOnce() -> Result<T>) -> Result<T> {
    let outcome = panics::catch_expected(parse);
    outcome.unwrap_or_else(|_| Err(damaged(format_args!("{path:?}"), "it cannot be decoded")))
}
