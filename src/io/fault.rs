//! The errors that all containers share.

use std::{fmt::Display, io, path::Path};

use crate::{
    Diagnostic, Error, Result,
    format::diagnostic::shortened,
    system::{panics, watch},
};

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

pub(super) fn changed(path: &Path) -> Error {
    Error::Changed { path: path.into() }
}

/// A checkpoint for code that fails with the system's errors. [`at`] unwraps the cancellation.
pub(super) fn checkpoint() -> io::Result<()> {
    watch::checkpoint().map_err(io::Error::other)
}

/// For `map_err`: the system cannot open or write `path`.
pub(crate) fn at(path: &Path) -> impl Fn(io::Error) -> Error {
    move |source| source.downcast().unwrap_or_else(|source| Error::Io { path: path.into(), source })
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
