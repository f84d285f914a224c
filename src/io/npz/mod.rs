//! NumPy's `.npz`: a zip archive of `.npy` arrays.

mod many;

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufReader, BufWriter, Seek, SeekFrom, Write},
    path::Path,
    sync::Arc,
};

use flate2::read::DeflateDecoder;
pub(super) use many::write_all;
use zip::{CompressionMethod, ZipArchive, ZipWriter, result::ZipError, write::SimpleFileOptions};

use super::{
    Contents, Listed, Outgoing,
    chunks::{Chunked, Decoder},
    codec::Codec,
    crc::Coverage,
    described,
    fault::{at, bad_array, broken, damaged, guard, reading},
    identify::{self, BSPNPY_DESCRIPTOR, Found, ZARR_GROUP_FILES},
    members::{self, DESCRIPTOR},
    npy::{self, Npy},
    outgoing::total_bytes,
    replace_file, reserve_disk, saved,
    source::{Bytes, Source},
};
use crate::{
    DType, Descriptor, Detail, Error, Library, OpenOptions, Result, format::descriptor::Provenance,
};

/// The most bytes that deflate can make of one.
const DEFLATE_RATIO: u64 = 1032;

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

/// Opens a binsparse container, or what SciPy, PyData/Sparse or NumPy saved.
pub(super) fn open(source: &Arc<Source>) -> Result<Listed> {
    let (mut archive, path) = (Npz::open(source.clone())?, &source.path);
    let holds =
        |file: &str| archive.members.keys().any(|name| name.rsplit('/').next() == Some(file));
    let zipped = |what| identify::unknown(path, &format!("is a zipped {what}; unzip it first"));
    if archive.described().next().is_some() {
        archive.catalog().map(Listed::Many)
    } else if archive.has(DESCRIPTOR) {
        archive.tensor("").map(Into::into)
    } else if archive.has("shape") && archive.has("data") {
        saved::open(archive).map(Into::into)
    } else if ZARR_GROUP_FILES.into_iter().any(holds) {
        Err(zipped("Zarr store"))
    } else if holds(BSPNPY_DESCRIPTOR) {
        Err(zipped(".bspnpy directory"))
    } else if holds("data.pkl") {
        let what = "is a pickle of PyTorch's, which only Python can load; save it as .safetensors";
        Err(identify::unknown(path, what))
    } else if archive.holds_only_arrays {
        archive.catalog().map(Listed::Many)
    } else {
        let why = "has no binsparse.npy, and is not from NumPy, SciPy or PyData/Sparse";
        Err(broken("container-descriptor", format!("{path:?} {why}")))
    }
}

pub(super) fn open_described(source: &Arc<Source>, options: &OpenOptions) -> Result<Contents> {
    let mut archive = Npz::open(source.clone())?;
    described::assemble(options, || source.len, |steps| archive.member(&steps.join("/"))?.rows())
}

/// An archive whose directory has been read. Its names are only keys, never paths.
pub(super) struct Npz {
    source: Arc<Source>,
    archive: ZipArchive<BufReader<File>>,
    /// Each member's index, by its name without `.npy`.
    members: BTreeMap<String, usize>,
    holds_only_arrays: bool,
}

impl Npz {
    fn open(source: Arc<Source>) -> Result<Self> {
        let file = BufReader::new(source.file.try_clone().map_err(at(&source.path))?);
        let fail = zip_error(&source.path);
        let archive = guard(&source.path, || ZipArchive::new(file).map_err(&fail))?;
        let (mut members, mut holds_only_arrays) = (BTreeMap::new(), true);
        for (index, name) in archive.file_names().enumerate() {
            let name = name.map_err(&fail)?;
            holds_only_arrays &= name.ends_with(".npy");
            members.insert(name.strip_suffix(".npy").unwrap_or(&name).into(), index);
        }
        drop(fail);
        Ok(Self { source, archive, members, holds_only_arrays })
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.members.contains_key(name)
    }

    /// The library that saved this as its sparse array. Only PyData/Sparse saves a fill.
    fn library(&self) -> Option<Library> {
        match (self.has("fill_value"), self.has("format")) {
            _ if self.has(DESCRIPTOR) || !self.has("shape") || !self.has("data") => None,
            (true, _) => Some(Library::Pydata),
            (false, has_format) => has_format.then_some(Library::Scipy),
        }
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

            match raw.compression() {
                _ if raw.encrypted() => Err(bad_array(name, "is encrypted")),
                CompressionMethod::Stored if len == member.stored => {
                    // The header counts towards the checksum.
                    let head = source.bytes(member.start, len.min(npy::MAX_HEAD))?;
                    member.note(0, &head)?;
                    Npy::parse(&source.path, name, &head[..], Arc::new(member), len)
                }
                CompressionMethod::Stored => Err(member.damaged("its two sizes differ")),
                CompressionMethod::Deflated if len / DEFLATE_RATIO > member.stored => {
                    Err(member.damaged("it declares more bytes than it can hold"))
                }
                CompressionMethod::Deflated => {
                    let bytes = Arc::new(Chunked::new(member, len, len));
                    Npy::parse(&source.path, name, DeflateDecoder::new(raw), bytes, len)
                }
                _ => Err(bad_array(name, "is compressed, but not with deflate")),
            }
        })
    }

    /// The tensor whose members' names start with `prefix`.
    fn tensor(&mut self, prefix: &str) -> Result<Contents> {
        let text = self.member(&format!("{prefix}{DESCRIPTOR}"))?.text()?;
        let own = self
            .members
            .range(prefix.to_string()..)
            .map_while(|(name, _)| name.strip_prefix(prefix));
        let (names, size) = (Vec::from_iter(own.map(String::from)), self.source.len);
        members::assemble(
            &text,
            &names,
            || size,
            |name| self.member(&format!("{prefix}{name}"))?.vector(),
        )
    }

    /// The keys beside the descriptor, for which another library's file has no place.
    fn user_keys(&mut self) -> Vec<String> {
        let text = self.member(DESCRIPTOR).and_then(|member| member.text()).unwrap_or_default();
        let parsed = Descriptor::parse(&text, Provenance::Written, None);
        parsed.into_iter().flat_map(|(found, _)| found.user_keys).map(|(key, _)| key).collect()
    }

    /// The members that are no part of the archive's tensor.
    fn others(&mut self) -> Vec<String> {
        let own = match self.member(DESCRIPTOR).and_then(|member| member.text()) {
            Ok(text) => members::listed(&text).into_iter().chain([DESCRIPTOR.into()]).collect(),
            Err(_) if self.library().is_some() => SAVED_SPARSE.map(String::from).into(),
            Err(_) => Vec::new(),
        };
        self.members.keys().filter(|name| !own.contains(name)).cloned().collect()
    }
}

fn zip_error(path: &Path) -> impl Fn(ZipError) -> Error {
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
    fn damaged(&self, cause: &str) -> Error {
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

    fn codecs(&self) -> Vec<String> {
        vec!["deflate".into()]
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

/// Fails if the archive at `path` holds more than one tensor, or is the own file of another
/// `library` than the one that is to read the new one. Gives that archive if it is this library's.
pub(super) fn survey(path: &Path, library: Option<Library>) -> Result<Option<Npz>> {
    let is_zip = |old: &Source| matches!(identify::file(old), Ok(Found::Zip));
    let Some(old) = Source::existing(path)?.filter(is_zip) else { return Ok(None) };
    let mut old = Npz::open(Arc::new(old)).map_err(members::unreadable(path))?;
    members::keep_others(path, &old.others(), "write to a new file")?;
    if library.is_some() {
        members::keep_others(path, &old.user_keys(), "write to a new file")?;
    }
    match old.library() {
        Some(owner) if Some(owner) != library => Err(Error::request(format!(
            "{path:?} was saved by {}, which could no longer read it; write to a new file, or \
             convert it to the layout of the library \"{owner}\"",
            owner.title()
        ))
        .with(Detail::Option { name: "library" })),
        owner => Ok(owner.map(|_| old)),
    }
}

/// An array with its `.npy` header.
pub(super) struct NewMember<'a> {
    pub header: Vec<u8>,
    pub array: Outgoing<'a>,
}

impl<'a> NewMember<'a> {
    /// An array of a type that NumPy has.
    pub(super) fn array(array: Outgoing<'a>, shape: &[u64]) -> Result<Self> {
        Ok(Self { header: npy::header(&npy::descr(array.dtype)?, shape), array })
    }

    /// Python's `str`.
    pub(super) fn text(name: &str, text: &str) -> Self {
        let units: Vec<u8> = text.chars().flat_map(|c| u32::from(c).to_le_bytes()).collect();
        let header = npy::header(&format!("<U{}", units.len() / 4), &[]);
        Self { header, array: Outgoing::from_bytes(name, DType::U8, units) }
    }

    /// Python's `bytes`.
    pub(super) fn ascii(name: &str, text: &str) -> Self {
        let header = npy::header(&format!("|S{}", text.len()), &[]);
        Self { header, array: Outgoing::from_bytes(name, DType::U8, text.into()) }
    }
}

pub(super) fn write(
    path: &Path,
    descriptor: &str,
    arrays: Vec<Outgoing>,
    level: Option<u8>,
) -> Result<()> {
    survey(path, None)?;
    let mut members = vec![NewMember::text(DESCRIPTOR, descriptor)];
    for array in arrays {
        members.push(NewMember { header: npy::vector_header(&array)?, array });
    }
    write_members(path, members, level)
}

pub(super) fn write_members(path: &Path, members: Vec<NewMember>, level: Option<u8>) -> Result<()> {
    replace_file(path, |file| {
        let mut archive = Archive::new(file, path, level);
        archive.add(members).and_then(|()| archive.finish())
    })
}

/// An archive that is being written.
struct Archive<'a> {
    zip: ZipWriter<BufWriter<FailsOnce<'a>>>,
    path: &'a Path,
    level: Option<u8>,
}

fn write_error(path: &Path) -> impl Fn(ZipError) -> Error {
    move |error| match error {
        ZipError::Io(error) => at(path)(error),
        other => at(path)(other.into()),
    }
}

impl<'a> Archive<'a> {
    fn new(file: &'a mut File, path: &'a Path, level: Option<u8>) -> Self {
        Self { zip: ZipWriter::new(BufWriter::new(FailsOnce { file, failed: false })), path, level }
    }

    fn add(&mut self, members: Vec<NewMember>) -> Result<()> {
        let (path, level) = (self.path, self.level);
        // An `iso` value can stand for any number of bytes, and deflate shrinks them only so far.
        let bytes = total_bytes(members.iter().map(|member| &member.array));
        reserve_disk(bytes / u128::from(level.map_or(1, |_| DEFLATE_RATIO)), path)?;
        let method = level.map_or(CompressionMethod::Stored, |_| CompressionMethod::Deflated);
        let options = SimpleFileOptions::default()
            .compression_method(method)
            .compression_level(level.map(i64::from));
        for NewMember { header, array } in members {
            // Well short of 4 GiB, as deflate can make data grow.
            let options = options.large_file(array.bytes()? >= 1 << 31);
            self.zip
                .start_file(format!("{}.npy", array.name), options)
                .map_err(write_error(path))?;
            self.zip.write_all(&header).map_err(at(path))?;
            match level {
                // At level 9 a MiB of small numbers takes seconds, too long to wait for a checkpoint.
                Some(_) => array.stream_in_steps(path, &mut self.zip, 32 << 10)?,
                None => array.stream(path, &mut self.zip)?,
            }
        }
        Ok(())
    }

    fn finish(self) -> Result<()> {
        self.zip.finish().map_err(write_error(self.path))?.flush().map_err(at(self.path))
    }
}
