//! Reads the chunks of a Zarr array. One of several dimensions is read as its row-major elements, for
//! which all the chunks that have the same rows are inflated together.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
};

use super::metadata::{Metadata, Shard};
use crate::{
    Error, Result,
    cpu::SharedOutput,
    format::bits,
    io::{
        chunks::{Chunked, Decoder},
        directory::Directory,
        fault::{bad_array, damaged},
        limits::check_chunks,
        revision::Revision,
        source::{Bytes, FileArray, Shaped, Source, swap_bytes},
    },
    layout::{bands, bytes, corner, count, grid_shape, position},
    system::{memory, watch::checkpoint},
};

pub(super) fn open(store: &Directory, group: &Path, name: &str) -> Result<Shaped> {
    let place = store.entry(group, &[name])?.ok_or_else(|| bad_array(name, "is missing"))?;
    let metadata = Metadata::read(store, &place, name)?;
    let (shape, form) = (metadata.shape.clone(), (metadata.separator, metadata.shape.len()));
    let revisions = match metadata.prefix.strip_suffix('/') {
        None => store.numbered(&place, metadata.prefix, form)?,
        Some(inner) => match store.entry(&place, &[inner])? {
            Some(inner) => store.numbered(&inner, "", form)?,
            None => BTreeMap::new(),
        },
    };
    let (dtype, big_endian) = (metadata.dtype, metadata.encoding.big_endian);
    let slab = [&metadata.chunk[..1], &shape[1..]].concat();
    let [total, chunk, slab] = [&shape, &metadata.chunk, &slab].map(|shape| bytes(shape, dtype));
    let stored = revisions.values().fold(0u64, |all, file| all.saturating_add(file.len));
    check_chunks(name, total, chunk, stored)?;
    check_chunks(name, total, slab.max(1), stored)?;
    let checked_shards = Mutex::default();
    let files = Files { name: name.into(), place, metadata, revisions, checked_shards };
    let (bytes, len) =
        (Arc::new(Chunked::new(files, total as u64, slab.max(1) as u64)), count(&shape) as u64);
    Ok(Shaped { array: Arc::new(FileArray { bytes, offset: 0, dtype, len, big_endian }), shape })
}

struct Files {
    name: String,
    place: PathBuf,
    metadata: Metadata,
    /// The files of chunks or shards that the array had when it was opened, by their numbers. One
    /// that is removed later does not read as the fill, and one that is added is not seen.
    revisions: BTreeMap<Vec<u64>, Revision>,
    checked_shards: Mutex<BTreeSet<PathBuf>>,
}

impl Files {
    fn damaged(&self, index: &[u64], cause: &str) -> Error {
        damaged(format_args!("chunk {} of {:?}", self.joined(index), self.name), cause)
    }

    fn joined(&self, numbers: &[u64]) -> String {
        Vec::from_iter(numbers.iter().map(u64::to_string))
            .join(&self.metadata.separator.to_string())
    }

    /// The file and the bytes in it that hold a chunk, unless it is absent.
    fn locate(&self, index: &[u64]) -> Result<Option<(Source, Range<u64>)>> {
        let per_file =
            |axis: usize| self.metadata.shard.as_ref().map_or(1, |shard| shard.chunks[axis]);
        let number = Vec::from_iter(index.iter().enumerate().map(|(axis, k)| k / per_file(axis)));
        let Some(revision) = self.revisions.get(&number) else { return Ok(None) };
        let path = self.place.join(format!("{}{}", self.metadata.prefix, self.joined(&number)));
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
        index: &[u64],
    ) -> Result<Option<Range<u64>>> {
        let chunks = u64::try_from(count(&shard.chunks)).unwrap_or(u64::MAX);
        let size = chunks.saturating_mul(16).saturating_add(4 * u64::from(shard.index_checksum));
        let last =
            file.len.checked_sub(size).ok_or_else(|| self.damaged(index, "it has no index"))?;
        let start = if shard.index_first { 0 } else { last };
        let checked = || self.checked_shards.lock().unwrap_or_else(PoisonError::into_inner);
        if shard.index_checksum && !checked().contains(&file.path) {
            self.strip_checksum(index, &file.bytes(start, size)?)?;
            checked().insert(file.path.clone());
        }
        let mut entry = [0u64; 2];
        let within = index.iter().zip(&shard.chunks).map(|(k, chunks)| k % chunks);
        file.read_at(
            start + position(within, &shard.chunks) * 16,
            bytemuck::bytes_of_mut(&mut entry),
        )?;
        Ok((entry != [u64::MAX; 2]).then(|| entry[0]..entry[0].saturating_add(entry[1])))
    }

    fn strip_checksum<'a>(&self, index: &[u64], bytes: &'a [u8]) -> Result<&'a [u8]> {
        let (rest, &crc) =
            bytes.split_last_chunk().ok_or_else(|| self.damaged(index, "it is cut short"))?;
        self.check(index, rest, crc).map(|()| rest)
    }

    fn check(&self, index: &[u64], bytes: &[u8], crc: [u8; 4]) -> Result<()> {
        match crc32c::crc32c(bytes) == u32::from_le_bytes(crc) {
            true => Ok(()),
            false => Err(self.damaged(index, "its checksum is wrong")),
        }
    }

    fn decode_whole(
        &self,
        index: &[u64],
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
    /// Fills `out` with a whole chunk, which at the array's edge has padding.
    fn chunk(&self, index: &[u64], out: &mut [u8]) -> Result<()> {
        if let Some((file, range)) = self.locate(index)? {
            return self.decode_whole(index, &file, range, out);
        } else if self.metadata.is_complete {
            return Err(self.damaged(index, "its file is missing"));
        }
        bits::fill(out, self.metadata.fill, self.metadata.dtype.bits());
        if self.metadata.encoding.big_endian {
            swap_bytes(out, self.metadata.dtype);
        }
        Ok(())
    }
}

impl Decoder for Files {
    fn decode(&self, index: u64, out: &mut [u8]) -> Result<()> {
        let Metadata { dtype, shape, chunk, encoding, .. } = &self.metadata;
        let size = bytes(chunk, *dtype) as u64;
        if shape.len() == 1 && out.len() as u64 == size {
            return self.chunk(&[index], out);
        }
        let slab = [&[chunk[0].min(shape[0] - index * chunk[0])], &shape[1..]].concat();
        let (mut padded, last) = (memory::zeroed(size, "a compressed chunk")?, shape.len() - 1);
        let (order, mut strides) = (encoding.order.clone(), vec![0; shape.len()]);
        order.unwrap_or_else(|| (0..=last).collect()).into_iter().rfold(1, |stride, axis| {
            strides[axis] = stride;
            stride * chunk[axis]
        });
        let output = SharedOutput::new(out, dtype.bits());
        for place in bands(&grid_shape(&slab, chunk), 1, &[]) {
            checkpoint()?;
            let left = Vec::from_iter(place.iter().zip(chunk).map(|(at, side)| at.start * side));
            self.chunk(&[&[index], &corner(&place)[1..]].concat(), &mut padded)?;
            let inside = Vec::from_iter((0..=last).map(|k| chunk[k].min(slab[k] - left[k])));
            let (len, stride) = (inside[last] as usize, strides[last] as isize);
            for row in bands(&inside[..last], 1, &[]) {
                let row = [corner(&row), vec![0]].concat();
                let from = row.iter().zip(&strides).map(|(x, stride)| (x * stride) as usize).sum();
                let to = position(row.iter().zip(&left).map(|(x, left)| x + left), &slab) as usize;
                // SAFETY: this thread alone has the output.
                unsafe { output.copy_strided(&padded, from, stride, to, len) };
            }
        }
        Ok(())
    }

    fn codecs(&self) -> Vec<String> {
        let Metadata { encoding, shard, .. } = &self.metadata;
        let codec = encoding.codec.map(|codec| format!("{codec:?}").to_ascii_lowercase());
        let checksum = encoding.checksum.then(|| "crc32c".into());
        [codec, checksum, shard.as_ref().map(|_| "shards".into())].into_iter().flatten().collect()
    }
}
