//! Reads the chunks of a Zarr array.

use std::{
    collections::BTreeSet,
    ops::Range,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
};

use super::metadata::{Metadata, Shard};
use crate::{
    Error, Result,
    format::{array::Array, bits},
    io::{
        chunks::{self, Chunked, Decoder},
        directory,
        fault::{bad_array, check_expansion, damaged, least_stored},
        replace::Revision,
        source::{Bytes, FileArray, Source, swap_bytes},
    },
    system::memory,
};

pub(super) fn open(group: &Path, name: &str) -> Result<Arc<dyn Array>> {
    let place = directory::entry(group, &[name])?.ok_or_else(|| bad_array(name, "is missing"))?;
    let metadata = Metadata::read(&place, name)?;
    let (dtype, len, big_endian) = (metadata.dtype, metadata.len, metadata.encoding.big_endian);
    let [total, chunk] = [len, metadata.chunk].map(|n| u128::from(n) * dtype.bytes(1) as u128);
    let cost = chunks::cost(total, chunk);
    check_expansion(format_args!("{name:?}"), cost, directory::size(group, least_stored(cost)))?;
    let files = Files {
        revision: Revision::of(&place.join(metadata.file)),
        name: name.into(),
        place,
        metadata,
        checked_shards: Mutex::default(),
    };
    let bytes = Arc::new(Chunked::new(files, total as u64, chunk as u64));
    Ok(Arc::new(FileArray { bytes, offset: 0, dtype, len, big_endian }))
}

struct Files {
    name: String,
    place: PathBuf,
    metadata: Metadata,
    /// Of the metadata, when the array was opened.
    revision: Revision,
    checked_shards: Mutex<BTreeSet<u64>>,
}

impl Files {
    fn damaged(&self, index: u64, cause: &str) -> Error {
        damaged(format_args!("chunk {index} of {:?}", self.name), cause)
    }

    /// The file and the bytes in it that hold a chunk, unless it is absent.
    fn locate(&self, index: u64) -> Result<Option<(Source, Range<u64>)>> {
        let number = index / self.metadata.shard.as_ref().map_or(1, |shard| shard.chunks);
        let key = format!("{}{number}", self.metadata.prefix);
        let file = directory::file(&self.place, &key.split('/').collect::<Vec<_>>())?;
        // Otherwise a removed array would read as its fill, and a replaced one as a mixture.
        if Revision::of(&self.place.join(self.metadata.file)) != self.revision {
            return Err(self.damaged(index, "the array has changed since it was opened"));
        }
        let Some(file) = file else { return Ok(None) };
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
        match bytes.split_last_chunk() {
            Some((rest, &crc)) if crc32c::crc32c(rest) == u32::from_le_bytes(crc) => Ok(rest),
            _ => Err(self.damaged(index, "its checksum is wrong")),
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
        if encoding.codec.is_none() && !encoding.checksum && size == out.len() as u64 {
            return file.read_at(range.start, out);
        }
        let stored = file.bytes(range.start, size)?;
        let stored = if encoding.checksum { self.strip_checksum(index, &stored)? } else { &stored };
        match encoding.codec {
            Some(codec) => codec.decompress(stored, out).map_err(|why| self.damaged(index, &why)),
            None if stored.len() == out.len() => {
                out.copy_from_slice(stored);
                Ok(())
            }
            None => Err(self.damaged(index, "its size is wrong")),
        }
    }
}

impl Decoder for Files {
    fn decode(&self, index: u64, out: &mut [u8]) -> Result<()> {
        let size = self.metadata.dtype.bytes(1);
        let Some((file, range)) = self.locate(index)? else {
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
}
