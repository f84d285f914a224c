//! How much a container may declare.
//!
//! HDF5 and Zarr leave out chunks that were never written, so a file of a few bytes can declare
//! any amount of data, and to check it would never end. Only that unwritten part has a limit. Data
//! that the file does hold is read however well it is compressed, as far as memory and disk allow.

use std::fmt::Display;

use super::fault::broken;
use crate::{Descriptor, Diagnostic, Result, human_size};

/// The most text that is read for a descriptor or a container's own metadata.
const MAX_METADATA: u64 = 2 * Descriptor::MAX_BYTES as u64;

/// The header of a safetensors or GGUF file, or an index of shards. It is safetensors' own limit.
pub(super) const MAX_HEADER: u64 = 100_000_000;
/// The tensors or the keys of a GGUF file, and the links of an HDF5 file that is listed.
pub(super) const MAX_TENSORS: u64 = 1 << 20;

/// What a tensor may declare without holding it: in all, in one chunk, and in chunks of one array.
const MAX_UNWRITTEN_BYTES: u128 = 16 << 30;
const MAX_UNWRITTEN_CHUNK: u128 = 2 << 30;
const MAX_UNWRITTEN_CHUNKS: u128 = 1 << 20;

/// The bytes that one stored byte is taken to hold. On one repeated value, zstd reaches half of it.
const BEYOND_COMPRESSION: u128 = 1 << 16;

/// Refuses the `declared` bytes of `what` if too many of them cannot be in its `stored` bytes.
pub(super) fn check_written(what: impl Display, declared: u128, stored: u64) -> Result<()> {
    check_unwritten(what, declared, stored, MAX_UNWRITTEN_BYTES)
}

/// Like [`check_written`], for an array that is cut into chunks of `chunk` bytes.
pub(super) fn check_chunks(name: &str, declared: u128, chunk: u128, stored: u64) -> Result<()> {
    check_written(format_args!("{name:?}"), declared, stored)?;
    check_unwritten(format_args!("a chunk of {name:?}"), chunk, stored, MAX_UNWRITTEN_CHUNK)?;
    // A chunk that was written takes at least one byte.
    let (chunks, size) = (declared.div_ceil(chunk), human_size(stored.into()));
    if chunks <= MAX_UNWRITTEN_CHUNKS + u128::from(stored) {
        return Ok(());
    }
    let message = format!("{name:?} declares {chunks} chunks, in a container of only {size}");
    let limit = format!("at most {MAX_UNWRITTEN_CHUNKS} chunks that were never written");
    Err(Diagnostic::error("limit", message).expected(limit, chunks).into())
}

fn check_unwritten(what: impl Display, declared: u128, stored: u64, most: u128) -> Result<()> {
    if declared <= most + u128::from(stored) * BEYOND_COMPRESSION {
        return Ok(());
    }
    let (declared, stored) = (human_size(declared), human_size(stored.into()));
    let message = format!("{what} declares {declared}, in a container of only {stored}");
    let limit = format!("at most {} that were never written", human_size(most));
    Err(Diagnostic::error("limit", message).expected(limit, declared).into())
}

/// Refuses a header of more than [`MAX_HEADER`].
pub(super) fn check_header_size(path: &std::path::Path, bytes: u64) -> Result<()> {
    let refusal = || broken("limit", format!("the header of {path:?} is over the limit of 100 MB"));
    (bytes <= MAX_HEADER).then_some(()).ok_or_else(refusal)
}

/// Refuses a descriptor or metadata of more than [`MAX_METADATA`].
pub(super) fn check_metadata_size(what: &str, bytes: u64) -> Result<()> {
    if bytes <= MAX_METADATA {
        return Ok(());
    }
    let (found, limit) = (human_size(bytes.into()), human_size(MAX_METADATA.into()));
    Err(broken("limit", format!("{what} takes {found}, and the limit is {limit}")))
}
