//! A dataset as an array.

use std::sync::Arc;

use rust_hdf5::{
    FillTime, FillValue, FilterPipeline, H5Dataset, Hdf5Error, StorageLayout,
    format::messages::filter::{FILTER_DEFLATE, FILTER_SHUFFLE, reverse_filters_masked_into},
};

use super::{element, filter, part_error, read_error};
use crate::{
    DType, Error, Result,
    format::array::Chunking,
    io::{
        chunks::{Chunked, Decoder},
        codec::Codec,
        fault::{bad_array, damaged, external, guard},
        limits::{check_chunks, check_written},
        source::{Bytes, FileArray, Shaped, Source, swap_bytes},
    },
    layout::{boxes, corner, count, extents},
    system::memory,
};

pub(super) fn open(source: &Arc<Source>, name: &str, data: H5Dataset) -> Result<Shaped> {
    let fail = read_error(&source.path);
    if data.storage_layout().map_err(&fail)? == StorageLayout::Virtual {
        return Err(external(name, "a virtual dataset"));
    }
    if !data.external_files().map_err(&fail)?.is_empty() {
        return Err(external(name, "stored in another file"));
    }
    let shape = data.shape().map_err(&fail)?;
    let len = u64::try_from(count(&shape)).unwrap_or(u64::MAX);
    let datatype = data.datatype().map_err(&fail)?;
    let (dtype, big_endian) = element::recognize(&datatype).ok_or_else(|| {
        bad_array(
            name,
            format_args!("has the type {}, which no tensor has", element::name(&datatype)),
        )
    })?;
    let size = dtype.bytes(1) as u128;
    let total = u128::from(len) * size;
    let fills_holes = !matches!(data.fill_time(), Ok(FillTime::Never))
        && !matches!(data.fill_value(), Ok(FillValue::Undefined));
    let dataset = Dataset {
        source: source.clone(),
        name: name.into(),
        data,
        dtype,
        shape: shape.clone(),
        fills_holes,
    };
    let bytes: Arc<dyn Bytes> = match dataset.data.chunk_dims().as_deref() {
        None => {
            check_written(format_args!("{name:?}"), total, source.len)?;
            Arc::new(dataset)
        }
        Some(extents) if extents.len() == shape.len() && count(extents) > 0 => {
            // What is inflated at once is all the chunks that have the same rows.
            let rows = if shape.len() > 1 { extents[0].min(shape[0]) } else { extents[0] };
            check_chunks(name, total, count(extents).saturating_mul(size), source.len)?;
            let chunk =
                (count(&shape[1..]).saturating_mul(rows.into())).max(1).saturating_mul(size);
            check_chunks(name, total, chunk, source.len)?;
            let pipeline = FilterPipeline { filters: dataset.data.filters().map_err(&fail)? };
            if pipeline.filters.is_empty() {
                Arc::new(dataset)
            } else {
                let filtered = Filtered { dataset, pipeline, chunk: chunk as u64, big_endian };
                Arc::new(Chunked::new(filtered, total as u64, chunk as u64))
            }
        }
        Some(_) => return Err(damaged(format_args!("{name:?}"), "its chunks do not fit it")),
    };
    let array = Arc::new(FileArray { bytes, offset: 0, dtype, len, big_endian: false });
    Ok(Shaped { array, shape })
}

/// A dataset without filters, of which the library reads only the bytes that are asked for.
struct Dataset {
    source: Arc<Source>,
    name: String,
    data: H5Dataset,
    dtype: DType,
    shape: Vec<u64>,
    /// Whether the library gives a value to what was never written. If not, it leaves the caller's
    /// memory as it was.
    fills_holes: bool,
}

impl Dataset {
    fn read<T>(&self, read: impl FnOnce(&H5Dataset) -> rust_hdf5::Result<T>) -> Result<T> {
        let (path, name) = (&self.source.path, &self.name);
        self.source.vouch(guard(path, || {
            read(&self.data).map_err(|error| part_error(path, format_args!("{name:?}"), error))
        }))
    }
}

impl Bytes for Dataset {
    fn read_at(&self, offset: u64, mut out: &mut [u8]) -> Result<()> {
        if !self.fills_holes {
            out.fill(0);
        }
        let size = self.dtype.bytes(1) as u64;
        boxes(offset / size..(offset + out.len() as u64) / size, &self.shape).try_for_each(
            |region| {
                let (start, extents) = (corner(&region), extents(&region));
                let part = out.split_off_mut(..self.dtype.bytes(count(&extents) as usize));
                let part = part.expect("the boxes add up to the range");
                self.read(|data| element::read(data, self.dtype, [&start, &extents], part))
            },
        )
    }

    fn chunking(&self, _: u64) -> Chunking {
        let chunk = self.data.chunk_dims().filter(|chunk| *chunk != self.shape);
        Chunking { elements: chunk.map(|chunk| count(chunk) as u64), codecs: Vec::new() }
    }
}

/// A dataset with filters, whose chunks are inflated on the caller's thread.
struct Filtered {
    dataset: Dataset,
    pipeline: FilterPipeline,
    chunk: u64,
    big_endian: bool,
}

impl Filtered {
    /// Undoes the filters that `mask` does not skip.
    fn unfilter(&self, index: u64, stored: &[u8], mask: u32, out: &mut [u8]) -> Result<()> {
        let Dataset { name, source, .. } = &self.dataset;
        let fail = |cause: String| damaged(format_args!("chunk {index} of {name:?}"), cause);
        let ids: Vec<_> = self.pipeline.filters.iter().map(|filter| filter.id).collect();
        // Our inflate is the faster one.
        match (&ids[..], mask) {
            ([FILTER_DEFLATE], 0) => Codec::Zlib.decompress(stored, out).map_err(fail),
            ([FILTER_SHUFFLE, FILTER_DEFLATE], 0) => {
                let mut shuffled = memory::zeroed(self.chunk, "a compressed chunk")?;
                Codec::Zlib.decompress(stored, &mut shuffled).map_err(fail)?;
                self.unfilter(index, &shuffled, 0b10, out)
            }
            _ => guard(&source.path, || {
                let undone = reverse_filters_masked_into(&self.pipeline, stored, mask, out);
                undone.map(drop).map_err(|cause| fail(cause.to_string()))
            }),
        }
    }
}

impl Decoder for Filtered {
    fn decode(&self, index: u64, out: &mut [u8]) -> Result<()> {
        // A filter that is not read matters only now, since a writer may have skipped it.
        self.read_chunk(index, out).map_err(|error| {
            match (&error, filter::unread(&self.pipeline)) {
                (Error::Invalid(_), Some(filter)) => filter::refusal(&self.dataset.name, filter),
                _ => error,
            }
        })
    }

    fn codecs(&self) -> Vec<String> {
        self.pipeline.filters.iter().map(filter::name).collect()
    }
}

impl Filtered {
    fn read_chunk(&self, index: u64, out: &mut [u8]) -> Result<()> {
        // Only the library knows whether a partial last chunk is filtered, and what a chunk holds
        // that was never written. It also puts chunks of several dimensions together.
        let whole = out.len() as u64 == self.chunk && self.dataset.shape.len() == 1;
        let raw =
            self.dataset.read(|data| match whole.then(|| data.read_chunk_raw_at(&[index])) {
                Some(Err(Hdf5Error::InvalidState(_))) => Ok(None),
                raw => raw.transpose(),
            })?;
        let Some((stored, mask)) = raw else {
            return self.dataset.read_at(index * self.chunk, out);
        };
        self.unfilter(index, &stored, mask, out)?;
        if self.big_endian {
            swap_bytes(out, self.dataset.dtype);
        }
        Ok(())
    }
}
