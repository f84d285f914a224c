//! Open files, and arrays that are read from them range by range.

use std::{
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{
    fault::{at, broken, changed, reading},
    revision::Revision,
};
use crate::{
    DType, Result,
    format::array::{Array, Chunking},
    system::{memory, watch::checkpoint},
};

/// Bytes that many threads read at once.
pub(super) trait Bytes: Send + Sync {
    /// Fills `out` with the bytes from `offset` on.
    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()>;

    /// How they are stored, if they are elements of `size` bytes.
    fn chunking(&self, _size: u64) -> Chunking {
        Chunking::default()
    }
}

/// An open file, whose reads give the bytes that it had when it was opened, or fail. It is never
/// mapped: a map of a file that shrinks kills the process.
pub(crate) struct Source {
    pub file: File,
    pub path: PathBuf,
    pub len: u64,
    pub(super) revision: Revision,
}

impl Source {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        // To open a pipe would wait for its writer.
        if !fs::metadata(path).map_err(at(path))?.is_file() {
            return Err(at(path)(io::Error::other("not a regular file")));
        }
        let file = File::open(path).map_err(at(path))?;
        #[cfg(target_os = "linux")]
        super::revision::expose_mapped_writes(&file);
        let revision = Revision::of(&file.metadata().map_err(at(path))?).settled();
        Ok(Self { file, path: path.into(), len: revision.len, revision })
    }

    /// Opens the file at `path`, if that still has the data of `revision`.
    pub(super) fn reopen(path: &Path, revision: &Revision) -> Result<Self> {
        let is_same = |now: Revision| revision.has_same_data(&now, path);
        match Self::open(path) {
            Ok(source) if is_same(source.revision) => Ok(source),
            Err(error) if Revision::at(path).is_some_and(is_same) => Err(error),
            _ => Err(changed(path)),
        }
    }

    /// The `outcome` of a read that has ended, unless the file has changed. A write stamps the file
    /// before it moves any data, so a read that met new data finds a new revision here.
    pub(super) fn vouch<T>(&self, outcome: Result<T>) -> Result<T> {
        match self.file.metadata() {
            Ok(now) if self.revision.has_same_data(&Revision::of(&now), &self.path) => outcome,
            Err(error) if error.kind() != io::ErrorKind::StaleNetworkFileHandle => {
                Err(at(&self.path)(error))
            }
            _ => Err(changed(&self.path)),
        }
    }

    /// The file that an output would replace. One that cannot be read may hold anything.
    pub(super) fn existing(path: &Path) -> Result<Option<Self>> {
        path.try_exists().map_err(at(path))?.then(|| Self::open(path)).transpose()
    }

    /// A reader from `offset` on, whose user must [`vouch`](Self::vouch) for what it read. It goes
    /// by the file's cursor, so there is one at a time, and on Windows no other read meanwhile.
    pub(crate) fn reader(&self, offset: u64) -> Result<impl Read + Seek + Send> {
        (&self.file).seek(SeekFrom::Start(offset)).map_err(reading(&self.path))?;
        Ok(&self.file)
    }

    pub(super) fn bytes(&self, offset: u64, len: u64) -> Result<Vec<u8>> {
        if offset.checked_add(len).is_none_or(|end| end > self.len) {
            return Err(reading(&self.path)(io::ErrorKind::UnexpectedEof.into()));
        }
        let mut bytes = memory::zeroed(len, "a part of the file")?;
        self.read_at(offset, &mut bytes)?;
        Ok(bytes)
    }

    pub(crate) fn text(&self) -> Result<String> {
        String::from_utf8(self.bytes(0, self.len)?).map_err(|error| {
            let (path, position) = (&self.path, error.utf8_error().valid_up_to());
            let message = format!("{path:?} is not UTF-8 at byte {position}; save it as UTF-8");
            broken("container-format", message)
        })
    }
}

impl Bytes for Source {
    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        /// What is read between two checkpoints.
        const STEP: usize = 32 << 20;
        self.vouch(out.chunks_mut(STEP).zip((offset..).step_by(STEP)).try_for_each(|(out, at)| {
            checkpoint()?;
            read_exact_at(&self.file, out, at).map_err(reading(&self.path))
        }))
    }
}

#[cfg(unix)]
fn read_exact_at(file: &File, out: &mut [u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, out, offset)
}

#[cfg(windows)]
fn read_exact_at(file: &File, out: &mut [u8], offset: u64) -> io::Result<()> {
    struct At<'a>(&'a File, u64);
    impl Read for At<'_> {
        fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
            std::os::windows::fs::FileExt::seek_read(self.0, out, self.1)
                .inspect(|&count| self.1 += count as u64)
        }
    }
    At(file, offset).read_exact(out)
}

/// An array of any rank, as its elements in row-major order.
#[cfg(any(feature = "hdf5", feature = "zarr"))]
pub(super) struct Shaped {
    pub array: Arc<dyn Array>,
    pub shape: Vec<u64>,
}

#[cfg(any(feature = "hdf5", feature = "zarr"))]
impl Shaped {
    /// The array, which must be 1-D, as all in a container of ours are.
    pub fn into_1d(self, name: &str) -> Result<Arc<dyn Array>> {
        let refusal =
            || super::fault::bad_array(name, format_args!("is not 1-D: {:?}", self.shape));
        (self.shape.len() == 1).then(|| self.array.clone()).ok_or_else(refusal)
    }
}

/// An array that lies in `bytes` from `offset` on.
#[derive(Clone)]
pub(super) struct FileArray {
    pub bytes: Arc<dyn Bytes>,
    pub offset: u64,
    pub dtype: DType,
    pub len: u64,
    pub big_endian: bool,
}

impl Array for FileArray {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn len(&self) -> u64 {
        self.len
    }

    fn read_into(&self, start: u64, out: &mut [u8]) -> Result<()> {
        if out.is_empty() {
            return Ok(());
        }
        checkpoint()?;
        self.bytes.read_at(self.offset + start * self.dtype.bytes(1) as u64, out)?;
        if self.big_endian {
            swap_bytes(out, self.dtype);
        }
        Ok(())
    }

    fn chunking(&self) -> Chunking {
        self.bytes.chunking(self.dtype.bytes(1) as u64)
    }
}

/// Reverses the bytes of each element, or of each part of a complex one.
pub(super) fn swap_bytes(elements: &mut [u8], dtype: DType) {
    fn reverse<const N: usize>(elements: &mut [u8]) {
        elements.as_chunks_mut::<N>().0.iter_mut().for_each(|element| element.reverse());
    }
    match dtype.carrier().bits() {
        16 => reverse::<2>(elements),
        32 => reverse::<4>(elements),
        64 => reverse::<8>(elements),
        _ => {}
    }
}
