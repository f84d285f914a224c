//! The filters of a chunked dataset: those that are read, and the names of all.

use rust_hdf5::{
    FilterPipeline,
    format::messages::filter::{self as id, Filter},
};

use crate::{Diagnostic, Error, format::diagnostic::shortened};

const READ: [(u16, &str); 15] = [
    (id::FILTER_DEFLATE, "deflate"),
    (id::FILTER_SHUFFLE, "shuffle"),
    (id::FILTER_FLETCHER32, "fletcher32"),
    (id::FILTER_SZIP, "szip"),
    (id::FILTER_NBIT, "nbit"),
    (id::FILTER_SCALEOFFSET, "scale-offset"),
    (id::FILTER_BZIP2, "bzip2"),
    (id::FILTER_LZF, "lzf"),
    (id::FILTER_BLOSC, "blosc"),
    (id::FILTER_BLOSC2, "blosc2"),
    (id::FILTER_LZ4, "lz4"),
    (id::FILTER_BSHUF, "bitshuffle"),
    (id::FILTER_ZSTD, "zstd"),
    (id::FILTER_BITGROOM, "bitgroom"),
    (id::FILTER_BITROUND, "bitround"),
];

/// Our name for a filter that is read. Any other goes by its number, and by the file's name for it.
pub(super) fn name(filter: &Filter) -> String {
    match (READ.iter().find(|(id, _)| *id == filter.id), &filter.name) {
        (Some(&(_, name)), _) => name.into(),
        (None, Some(name)) => format!("filter {} {:?}", filter.id, shortened(name)),
        (None, None) => format!("filter {}", filter.id),
    }
}

/// The first filter that is not read.
pub(super) fn unread(pipeline: &FilterPipeline) -> Option<&Filter> {
    pipeline.filters.iter().find(|filter| READ.iter().all(|(id, _)| *id != filter.id))
}

pub(super) fn refusal(array: &str, filter: &Filter) -> Error {
    let message = format!("the array {array:?} uses HDF5's {}, which is not read", name(filter));
    let mend =
        "store it with another filter, as `h5repack -f GZIP=4` does with that plugin installed";
    Diagnostic::error("container-array", message).help(mend).into()
}
