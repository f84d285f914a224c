//! NumPy's `.npz`: a zip archive of `.npy` arrays.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufReader, BufWriter, Seek, SeekFrom, Write},
    path::Path,
    sync::Arc,
};

use flate2::read::DeflateDecoder;
use zip::{CompressionMethod, ZipArchive, ZipWriter, result::ZipError, write::SimpleFileOptions};

use super::{
    Contents, Found, Outgoing,
    chunks::{Chunked, Decoder},
    codec::Codec,
    crc::Coverage,
    fault::{at, bad_array, check_expansion, damaged, guard, reading},
    identify,
    members::{self, DESCRIPTOR},
    npy::{self, Npy},
    replace_file,
    source::{Bytes, Source},
};
use crate::Result;

/// The arrays that SciPy and PyData/Sparse save for one sparse array.
const SAVED_SPARSE: [&str; 12] = [
    "format",
    "shape",
    "data",
    "indices",
    "indptr",
    "row",
    "col",
    "coords",
    "offsets",
    "compressed_axes",
    "fill_value",
    "_is_array",
];

/// An archive whose directory has been read. Its names are only keys, never paths.
pub(crate) struct Npz {
    source: Arc<Source>,
    archive: ZipArchive<BufReader<File>>,
    /// Each member's index, by its name without `.npy`.
    members: BTreeMap<String, usize>,
}

impl Npz {
    pub(crate) fn open(source: Source) -> Result<Self> {
        let file = BufReader::new(source.file.try_clone().map_err(at(&source.path))?);
        let fail = zip_error(&source.path);
        let archive = guard(&source.path, || ZipArchive::new(file).map_err(&fail))?;
        let mut members = BTreeMap::new();
        for (index, name) in archive.file_names().enumerate() {
            let name = name.map_err(&fail)?;
            members.insert(name.strip_suffix(".npy").unwrap_or(&name).into(), index);
        }
        drop(fail);
        Ok(Self { source: Arc::new(source), archive, members })
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.members.contains_key(name)
    }

    /// Whether this is a binsparse container.
    pub(crate) fn has_descriptor(&self) -> bool {
        self.has(DESCRIPTOR)
    }

    /// Whether SciPy or PyData/Sparse saved this.
    pub(crate) fn is_saved_sparse(&self) -> bool {
        self.has("shape") && self.has("data")
    }

    /// Reads the header of a member.
    pub(crate) fn member(&mut self, name: &str) -> Result<Npy> {
        let index = *self.members.get(name).ok_or_else(|| bad_array(name, "is missing"))?;
        let source = self.source.clone();
        guard(&source.path, || {
            let raw = self.archive.by_index_raw(index).map_err(zip_error(&source.path))?;
            let member = Member {
                source: source.clone(),
                name: name.into(),
                start: raw.data_start().unwrap_or(u64::MAX),
                stored: raw.compressed_size(),
                crc: raw.crc32(),
                coverage: Coverage::default(),
            };
            let len = raw.size();
            if member.start.checked_add(member.stored).is_none_or(|end| end > source.len) {
                return Err(member.damaged("it lies past the end of the file"));
            }
            check_expansion(format_args!("{name:?}"), len.into(), source.len)?;
            match raw.compression() {
                _ if raw.encrypted() => Err(bad_array(name, "is encrypted")),
                CompressionMethod::Stored if len == member.stored => {
                    // The header counts towards the checksum.
                    let head = source.bytes(member.start, len.min(npy::MAX_HEAD))?;
                    member.note(0, &head)?;
                    Npy::parse(&source.path, name, &head[..], Arc::new(member), len)
                }
                CompressionMethod::Stored => Err(member.damaged("its two sizes differ")),
                CompressionMethod::Deflated => {
                    let bytes = Arc::new(Chunked::new(member, len, len));
                    Npy::parse(&source.path, name, DeflateDecoder::new(raw), bytes, len)
                }
                _ => Err(bad_array(name, "is compressed, but not with deflate")),
            }
        })
    }

    pub(crate) fn tensor(mut self) -> Result<Contents> {
        let text = self.member(DESCRIPTOR)?.text()?;
        let names: Vec<_> = self.members.keys().cloned().collect();
        let size = self.source.len;
        members::assemble(&text, names, |_| size, |name| self.member(name)?.vector())
    }

    /// The members that are no part of the archive's tensor.
    fn others(mut self) -> Vec<String> {
        let own = match self.member(DESCRIPTOR).and_then(|member| member.text()) {
            Ok(text) => [members::listed(&text), vec![DESCRIPTOR.into()]].concat(),
            Err(_) if self.is_saved_sparse() => SAVED_SPARSE.map(String::from).into(),
            Err(_) => Vec::new(),
        };
        self.members.into_keys().filter(|name| !own.contains(name)).collect()
    }
}

fn zip_error(path: &Path) -> impl Fn(ZipError) -> crate::Error {
    move |error| match error {
        ZipError::Io(error) => reading(path)(error),
        other => damaged(format_args!("{path:?}"), other),
    }
}

/// A member's bytes in the archive: read in ranges if stored, as one chunk if deflated.
struct Member {
    source: Arc<Source>,
    name: String,
    start: u64,
    stored: u64,
    crc: u32,
    coverage: Coverage,
}

impl Member {
    fn damaged(&self, cause: &str) -> crate::Error {
        damaged(format_args!("the member {:?}", self.name), cause)
    }

    fn check(&self, crc: u32) -> Result<()> {
        if crc == self.crc { Ok(()) } else { Err(self.damaged("its checksum is wrong")) }
    }

    fn note(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.coverage.add(offset, bytes, self.stored).map_or(Ok(()), |crc| self.check(crc))
    }
}

impl Bytes for Member {
    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.source.read_at(self.start + offset, out)?;
        self.note(offset, out)
    }
}

impl Decoder for Member {
    fn decode(&self, _: u64, out: &mut [u8]) -> Result<()> {
        let stored = self.source.bytes(self.start, self.stored)?;
        Codec::Deflate.decompress(&stored, out).map_err(|cause| self.damaged(&cause))?;
        self.check(crc32fast::hash(out))
    }
}

/// Discards what follows its first error. A dropped `ZipWriter` tries to finish its archive, and
/// would print the next one.
struct FailsOnce<'a> {
    file: &'a mut File,
    failed: bool,
}

impl Write for FailsOnce<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self.failed {
            true => self.file.seek_relative(bytes.len() as i64),
            false => self.file.write_all(bytes).inspect_err(|_| self.failed = true),
        }
        .map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.failed { Err(io::Error::other("an earlier write failed")) } else { Ok(()) }
    }
}

impl Seek for FailsOnce<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.file.seek(to)
    }
}

pub(super) fn write(
    path: &Path,
    descriptor: &str,
    arrays: Vec<Outgoing>,
    level: Option<u8>,
) -> Result<()> {
    if Source::existing(path)?.is_some()
        && let Ok(Found::Zip(old)) = identify(path)
    {
        let others = Npz::open(old).map_err(members::unreadable(path))?.others();
        members::keep_others(path, &others, "write to a new file")?;
    }
    let method = level.map_or(CompressionMethod::Stored, |_| CompressionMethod::Deflated);
    let options = SimpleFileOptions::default()
        .compression_method(method)
        .compression_level(level.map(i64::from));
    let fail = |error: ZipError| match error {
        ZipError::Io(error) => at(path)(error),
        other => at(path)(other.into()),
    };
    replace_file(path, |file| {
        let mut archive = ZipWriter::new(BufWriter::new(FailsOnce { file, failed: false }));
        let text: Vec<u32> = descriptor.chars().map(u32::from).collect();
        let header = npy::header(&format!("<U{}", text.len()), &[]);
        archive.start_file(format!("{DESCRIPTOR}.npy"), options).map_err(fail)?;
        archive.write_all(&[&header, bytemuck::cast_slice(&text)].concat()).map_err(at(path))?;
        for array in arrays {
            // Well short of 4 GiB, as deflate can make data grow.
            let options = options.large_file(array.bytes()? >= 1 << 31);
            archive.start_file(format!("{}.npy", array.name), options).map_err(fail)?;
            npy::write_vector(path, &mut archive, array)?;
        }
        archive.finish().map_err(fail)?.flush().map_err(at(path))
    })
}
