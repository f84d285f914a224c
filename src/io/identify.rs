//! What kind of file a path holds, by its content.

use std::{io::Read, path::Path};

use super::{
    directory,
    fault::broken,
    feature::{self, Feature},
    npy,
    source::Source,
};
use crate::{Error, Result};

/// The files that describe a Zarr group, in version 3 and in version 2.
pub(super) const ZARR_GROUP_FILES: [&str; 3] = ["zarr.json", ".zgroup", ".zattrs"];
/// The file that holds the descriptor of a `.bspnpy` directory.
pub(super) const BSPNPY_DESCRIPTOR: &str = "binsparse.json";

pub(super) const SAFETENSORS_ENDING: &str = ".safetensors";
pub(super) const SAFETENSORS_INDEX_ENDING: &str = ".safetensors.index.json";
pub(super) const GGUF_MAGIC: &[u8] = b"GGUF";

const FROSTT_ENDINGS: [&str; 3] = [".tns", ".tns.gz", ".tns.bz2"];
const HDF5_MAGIC: &[u8] = b"\x89HDF\r\n\x1a\n";
/// The bytes at the start of a file that tell its kind.
const HEAD: u64 = 4096;

/// A file of a known kind.
pub(super) enum Found {
    Hdf5,
    Zip,
    Npy,
    Json,
    /// Plain, or in gzip or bzip2.
    MatrixMarket,
    /// It has no signature, so its name must tell.
    Frostt,
    Gguf,
    Safetensors,
    SafetensorsIndex,
}

/// A directory of a known kind.
pub(super) enum Folder {
    Zarr,
    Bspnpy,
    Checkpoint,
}

impl Found {
    pub fn feature(&self) -> Option<Feature> {
        match self {
            Self::Hdf5 => Some(feature::HDF5),
            Self::Zip => Some(feature::NPZ),
            Self::MatrixMarket | Self::Frostt => Some(feature::MATRIX_MARKET),
            Self::Gguf => Some(feature::GGUF),
            Self::Safetensors | Self::SafetensorsIndex => Some(feature::SAFETENSORS),
            Self::Npy | Self::Json => None,
        }
    }
}

pub(super) fn unknown(path: &Path, why: &str) -> Error {
    broken("container-format", format!("{path:?} {why}"))
}

pub(super) fn folder(path: &Path) -> Result<Folder> {
    let holds = |name: &&str| path.join(name).symlink_metadata().is_ok();
    let has_weights = |name: &String| {
        name.ends_with(SAFETENSORS_ENDING) || name.ends_with(SAFETENSORS_INDEX_ENDING)
    };
    Ok(match () {
        () if ZARR_GROUP_FILES.iter().any(holds) => Folder::Zarr,
        () if holds(&BSPNPY_DESCRIPTOR) => Folder::Bspnpy,
        () if directory::names(path)?.iter().any(has_weights) => Folder::Checkpoint,
        () => {
            let why =
                "is a directory with no zarr.json, .zgroup, binsparse.json or safetensors file";
            return Err(unknown(path, why));
        }
    })
}

/// Safetensors has no signature. It starts with the size of its header, which is a JSON object.
fn is_safetensors(head: &[u8]) -> bool {
    matches!(head, [_, _, _, _, 0, 0, 0, 0, b'{', ..])
}

pub(super) fn file(source: &Source) -> Result<Found> {
    let (path, head) = (&source.path, source.bytes(0, source.len.min(HEAD))?);
    let text = head.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&head).trim_ascii_start();
    let named_json = path.extension().is_some_and(|end| end.eq_ignore_ascii_case("json"));
    let ends_in = |ending| path.to_string_lossy().to_ascii_lowercase().ends_with(ending);
    Ok(match (&head[..], text) {
        _ if is_safetensors(&head) => Found::Safetensors,
        _ if head.starts_with(GGUF_MAGIC) => Found::Gguf,
        ([b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..], _) => Found::Zip,
        _ if head.starts_with(npy::MAGIC) => Found::Npy,
        _ if hdf5_start(source)?.is_some() => Found::Hdf5,
        _ if FROSTT_ENDINGS.into_iter().any(ends_in) && foreign(&head).is_none() => Found::Frostt,
        ([0x1f, 0x8b, ..] | [b'B', b'Z', b'h', ..], _) => Found::MatrixMarket,
        (_, [b'%', b'%', ..] | [b'%', b'M' | b'm', ..]) => Found::MatrixMarket,
        (_, [b'{', ..]) if ends_in(SAFETENSORS_INDEX_ENDING) => Found::SafetensorsIndex,
        (_, [b'{', ..]) => Found::Json,
        _ if let Some(why) = foreign(&head) => return Err(unknown(path, why)),
        _ if ends_in(SAFETENSORS_ENDING) => Found::Safetensors,
        // Broken JSON gets a better message from its parser.
        _ if named_json => Found::Json,
        _ => {
            let why = "is not HDF5, NPZ, NPY, JSON, safetensors, GGUF or Matrix Market (which starts with %%MatrixMarket), and is not named .tns";
            return Err(unknown(path, why));
        }
    })
}

/// What a compressed file is, if its `unpacked` content is of a known kind but not Matrix Market.
pub(super) fn compressed(path: &Path, unpacked: impl Read) -> Option<Error> {
    let mut head = Vec::new();
    unpacked.take(HEAD).read_to_end(&mut head).ok()?;
    let magics = [HDF5_MAGIC, npy::MAGIC, b"PK\x03\x04", b"{"];
    let is_container = magics.iter().any(|magic| head.starts_with(magic));
    let packed = "is compressed, and only Matrix Market is read that way; decompress it first";
    Some(unknown(path, foreign(&head).or(is_container.then_some(packed))?))
}

/// What a file is that is not read, and what to do about it.
fn foreign(head: &[u8]) -> Option<&'static str> {
    Some(match head {
        [] => "is empty",
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => "is UTF-16; save it as UTF-8",
        [b'C', b'D', b'F', 1..=5, ..] => "is NetCDF-3; only NetCDF-4 is read",
        [0x28, 0xb5, 0x2f, 0xfd, ..] => "is compressed with zstd; decompress it first",
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => "is compressed with xz; decompress it first",
        _ if head.starts_with(b"version https://git-lfs") => {
            "is a Git LFS pointer; fetch the file with `git lfs pull`"
        }
        _ if head.get(257..262) == Some(b"ustar") => {
            "is a tar archive; unpack it with `tar -xf`, and open the file inside"
        }
        _ if is_harwell_boeing(head) => {
            "is Harwell-Boeing or Rutherford-Boeing, which is not read; get the matrix as Matrix \
             Market, or convert it with SciPy's hb_read and mmwrite"
        }
        _ => return None,
    })
}

/// After a title come a line of counts, and a line with a type such as `RUA` and the sizes.
fn is_harwell_boeing(head: &[u8]) -> bool {
    let are_numbers = |line: &[u8]| {
        line.iter().any(u8::is_ascii_digit)
            && line.iter().all(|byte| byte.is_ascii_digit() || byte.is_ascii_whitespace())
    };
    let mut lines = head.split(|&byte| byte == b'\n').skip(1);
    let (Some(counts), Some([values, symmetry, assembly, sizes @ ..])) =
        (lines.next(), lines.next())
    else {
        return false;
    };
    let is_one_of = |letter: &u8, all: &[u8]| all.contains(&letter.to_ascii_uppercase());
    (is_one_of(values, b"RCIPQ") && is_one_of(symmetry, b"SUHZR") && is_one_of(assembly, b"AE"))
        && (are_numbers(counts) && are_numbers(sizes))
}

/// Where HDF5's signature is: first, or after a user block of 512 bytes times a power of two.
pub(super) fn hdf5_start(source: &Source) -> Result<Option<u64>> {
    let offsets = [0].into_iter().chain((9..63).map(|power| 1 << power));
    for offset in offsets.take_while(|offset| offset + 8 <= source.len) {
        if source.bytes(offset, 8)? == HDF5_MAGIC {
            return Ok(Some(offset));
        }
    }
    Ok(None)
}
