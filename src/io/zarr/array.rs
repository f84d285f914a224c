//! Reads the chunks of a Zarr array.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
};

use super::metadata::{Metadata, Shard};
use crate::{
    Error, Result,
    format::{array::Array, bits},
    io::{
        chunks::{Chunked, Decoder},
        directory::Directory,
        fault::{bad_array, damaged},
        limits::check_chunks,
        revision::Revision,
        source::{Bytes, FileArray, Source, swap_bytes},
    },
    system::memory,
};

pub(super) fn open(store: &Directory, group: &Path, name: &str) -> Result<Arc<dyn Array>> {
    let place = store.entry(group, &[name])?.ok_or_else(|| bad_array(name, "is missing"))?;
    let metadata = Metadata::read(store, &place, name)?;
    let revisions = match metadata.prefix.strip_suffix('/') {
        None => store.numbered(&place, metadata.prefix)?,
        Some(inner) => match store.entry(&place, &[inner])? {
            Some(inner) => store.numbered(&inner, "")?,
            None => BTreeMap::new(),
        },
    };
    let (dtype, len, big_endian) = (metadata.dtype, metadata.len, metadata.encoding.big_endian);
    let [total, chunk] = [len, metadata.chunk].map(|n| u128::from(n) * dtype.bytes(1) as u128);
    let stored = revisions.values().fold(0u64, |all, file| all.saturating_add(file.len));
    check_chunks(name, total, chunk, stored)?;
    let checked_shards = Mutex::default();
    let files = Files { name: name.into(), place, metadata, revisions, checked_shards };
    let bytes = Arc::new(Chunked::new(files, total as u64, chunk as u64));
    Ok(Arc::new(FileArray { bytes, offset: 0, dtype, len, big_endian }))
}

struct Files {
    name: String,
    place: PathBuf,
    metadata: Metadata,
    /// The files of chunks or shards that the array had when it was opened, by their number. One
    /// that is removed later does not read as the fill, and one that is added is not seen.
    revisions: BTreeMap<u64, Revision>,
    checked_shards: Mutex<BTreeSet<u64>>,
}

impl Files {
    fn damaged(&self, index: u64, cause: &str) -> Error {
        damaged(format_args!("chunk {index} of {:?}", self.name), cause)
    }

    /// The file and the bytes in it that hold a chunk, unless it is absent.
    fn locate(&self, index: u64) -> Result<Option<(Source, Range<u64>)>> {
        let number = index / self.metadata.shard.as_ref().map_or(1, |shard| shard.chunks);
        let Some(revision) = self.revisions.get(&number) else { return Ok(None) };
        let path = self.place.join(format!("{}{number}", self.metadata.prefix));
        let file = Source::reopen(&path, revision)?;
        let range = match &self.metadata.shard {
            Some(shard) => self.locate_in_shard(&file, shard, index)?,
            None => Some(0..file.len),
        };
        Ok(range.map(|range| (file, range)))
    }

    fn locate_in_shard(
        &self,
        file: &Source,
        shard: &Shard,
        index: u64,
    ) -> Result<Option<Range<u64>>> {
        let size =
            shard.chunks.saturating_mul(16).saturating_add(4 * u64::from(shard.index_checksum));
        let last =
            file.len.checked_sub(size).ok_or_else(|| self.damaged(index, "it has no index"))?;
        let start = if shard.index_first { 0 } else { last };
        let checked = || self.checked_shards.lock().unwrap_or_else(PoisonError::into_inner);
        if shard.index_checksum && !checked().contains(&(index / shard.chunks)) {
            self.strip_checksum(index, &file.bytes(start, size)?)?;
            checked().insert(index / shard.chunks);
        }
        let mut entry = [0u64; 2];
        file.read_at(start + index % shard.chunks * 16, bytemuck::bytes_of_mut(&mut entry))?;
        Ok((entry != [u64::MAX; 2]).then(|| entry[0]..entry[0].saturating_add(entry[1])))
    }

    fn strip_checksum<'a>(&self, index: u64, bytes: &'a [u8]) -> Result<&'a [u8]> {
        let (rest, &crc) =
            bytes.split_last_chunk().ok_or_else(|| self.damaged(index, "it is cut short"))?;
        self.check(index, rest, crc).map(|()| rest)
    }

    fn check(&self, index: u64, bytes: &[u8], crc: [u8; 4]) -> Result<()> {
        match crc32c::crc32c(bytes) == u32::from_le_bytes(crc) {
            true => Ok(()),
            false => Err(self.damaged(index, "its checksum is wrong")),
        }
    }

    fn decode_whole(
        &self,
        index: u64,
        file: &Source,
        range: Range<u64>,
        out: &mut [u8],
    ) -> Result<()> {
        let (encoding, size) = (&self.metadata.encoding, range.end - range.start);
        let Some(codec) = encoding.codec else {
            let (len, mut crc) = (out.len() as u64, [0; 4]);
            if size != len + 4 * u64::from(encoding.checksum) || range.end > file.len {
                return Err(self.damaged(index, "its size is wrong"));
            }
            file.read_at(range.start, out)?;
            if !encoding.checksum {
                return Ok(());
            }
            file.read_at(range.start + len, &mut crc)?;
            return self.check(index, out, crc);
        };
        let stored = file.bytes(range.start, size)?;
        let stored = if encoding.checksum { self.strip_checksum(index, &stored)? } else { &stored };
        codec.decompress(stored, out).map_err(|why| self.damaged(index, &why))
    }
}

impl Decoder for Files {
    fn decode(&self, index: u64, out: &mut [u8]) -> Result<()> {
        let size = self.metadata.dtype.bytes(1);
        let Some((file, range)) = self.locate(index)? else {
            if self.metadata.is_complete {
                return Err(self.damaged(index, "its file is missing"));
            }
            bits::fill(out, self.metadata.fill, 8 * size);
            if self.metadata.encoding.big_endian {
                swap_bytes(out, self.metadata.dtype);
            }
            return Ok(());
        };
        let chunk = self.metadata.chunk * size as u64;
        if out.len() as u64 == chunk {
            return self.decode_whole(index, &file, range, out);
        }
        let mut padded = memory::zeroed(chunk, "a compressed chunk")?;
        self.decode_whole(index, &file, range, &mut padded)?;
        out.copy_from_slice(&padded[..out.len()]);
        Ok(())
    }

    fn codecs(&self) -> Vec<String> {
        let Metadata { encoding, shard, .. } = &self.metadata;
        let codec = encoding.codec.map(|codec| format!("{codec:?}").to_ascii_lowercase());
        let checksum = encoding.checksum.then(|| "crc32c".into());
        [codec, checksum, shard.as_ref().map(|_| "shards".into())].into_iter().flatten().collect()
    }
}
