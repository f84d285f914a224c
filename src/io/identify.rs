//! What kind of file a path holds, by its content.

use std::path::Path;

use super::{bspnpy, fault::broken, npy, source::Source, zarr};
use crate::Result;

/// A file or directory of a known kind.
pub(crate) enum Found {
    Hdf5(Source),
    Zip(Source),
    Npy(Source),
    Json(Source),
    MatrixMarket(Source),
    Gzip(Source),
    Zarr,
    Bspnpy,
}

pub(crate) fn identify(path: &Path) -> Result<Found> {
    let unknown = |why: &str| Err(broken("container-format", format!("{path:?} {why}")));
    if path.is_dir() {
        let holds = |name: &&str| path.join(name).symlink_metadata().is_ok();
        return match (zarr::GROUP_FILES.iter().any(holds), holds(&bspnpy::DESCRIPTOR)) {
            (true, _) => Ok(Found::Zarr),
            (_, true) => Ok(Found::Bspnpy),
            _ => unknown("is a directory with no zarr.json, .zgroup or binsparse.json"),
        };
    }
    let source = Source::open(path)?;
    let head = source.bytes(0, source.len.min(4096))?;
    let text = head.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&head).trim_ascii_start();
    let named_json = path.extension().is_some_and(|end| end.eq_ignore_ascii_case("json"));
    Ok(match (&head[..], text) {
        ([b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..], _) => Found::Zip(source),
        _ if head.starts_with(npy::MAGIC) => Found::Npy(source),
        _ if hdf5_start(&source)?.is_some() => Found::Hdf5(source),
        ([0x1f, 0x8b, ..], _) => Found::Gzip(source),
        ([], _) => return unknown("is empty"),
        ([0xff, 0xfe, ..] | [0xfe, 0xff, ..], _) => return unknown("is UTF-16; save it as UTF-8"),
        ([b'C', b'D', b'F', 1..=5, ..], _) => return unknown("is NetCDF-3; only NetCDF-4 is read"),
        _ if head.starts_with(b"version https://git-lfs") => {
            return unknown("is a Git LFS pointer; fetch the file with `git lfs pull`");
        }
        (_, [b'%', b'%', ..] | [b'%', b'M' | b'm', ..]) => Found::MatrixMarket(source),
        (_, [b'{', ..]) => Found::Json(source),
        // Broken JSON gets a better message from its parser.
        _ if named_json => Found::Json(source),
        _ => {
            return unknown(
                "is not HDF5, NPZ, NPY, JSON or Matrix Market (which starts with %%MatrixMarket)",
            );
        }
    })
}

/// Where HDF5's signature is: first, or after a user block of 512 bytes times a power of two.
pub(super) fn hdf5_start(source: &Source) -> Result<Option<u64>> {
    let offsets = [0].into_iter().chain((9..63).map(|power| 1 << power));
    for offset in offsets.take_while(|offset| offset + 8 <= source.len) {
        if source.bytes(offset, 8)? == b"\x89HDF\r\n\x1a\n" {
            return Ok(Some(offset));
        }
    }
    Ok(None)
}
