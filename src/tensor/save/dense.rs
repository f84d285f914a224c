//! Writes a tensor's dense form to a file, a band at a time.

use std::{cell::RefCell, collections::BTreeMap, io::Write, path::Path};

use super::SaveOptions;
use crate::{
    Codes, DType, Device, Format, Result, Tensor, cpu,
    format::bits,
    io::{self, Outgoing, put},
    layout::{Step, bands, bytes, count, grid_shape},
    plan::Gather,
    system::memory,
    tensor::{Origin, dense_descriptor},
};

/// The elements of a pending quantization that are held at once, unless one block has more.
const QUANTIZED_BAND: u64 = 1 << 26;

impl Tensor {
    /// Does the work of [`save_dense`](Self::save_dense), with options that were checked.
    pub(super) fn write_dense(&self, path: &Path, options: &SaveOptions) -> Result<()> {
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        if extension == "npy"
            && (self.quantization().is_some() || self.dtype() != self.dtype().numpy())
        {
            return self.astype(self.dtype().numpy())?.write_dense(path, options);
        }
        let quantization = self.scale_block()?.zip(self.quantization());
        let dtype = quantization.as_ref().map_or(self.dtype(), |(_, (codes, _))| *codes);
        let grid = quantization.map(|(block, (_, scale_type))| (block, scale_type));
        let held_scales = grid
            .as_ref()
            .map_or(0, |(block, scale_type)| bytes(&grid_shape(self.shape(), block), *scale_type));
        if options.compress.is_none_or(|level| level == 0) {
            io::reserve_disk(bytes(self.shape(), dtype).saturating_add(held_scales), path)?;
        }
        let mut descriptor = dense_descriptor(self.shape(), dtype, grid.clone())?;
        // The scales wait in memory until all codes are written.
        let scale_bytes =
            RefCell::new(memory::zeroed(held_scales.try_into().unwrap_or(u64::MAX), "the scales")?);
        scale_bytes.borrow_mut().clear();
        let write = Box::new(|sink: &mut dyn Write| {
            self.write_elements(sink, &mut scale_bytes.borrow_mut(), options)
        });
        let values =
            Outgoing { name: "values".into(), dtype, count: descriptor.stored_values, write };
        let scales = grid.as_ref().map(|(block, dtype)| {
            let write = Box::new(|sink: &mut dyn Write| put(sink, &scale_bytes.borrow()));
            let shape = grid_shape(self.shape(), block);
            (
                Outgoing {
                    name: "scales".into(),
                    dtype: *dtype,
                    count: count(&shape) as u64,
                    write,
                },
                shape,
            )
        });
        if extension == "npy" {
            return io::npy::write(path, self.shape(), values);
        }
        if extension == "safetensors" {
            let tensors = [(values, self.stored_shape(dtype))].into_iter().chain(scales).collect();
            return io::safetensors::write(path, tensors, self.metadata(dtype, grid));
        }
        descriptor.user_keys = self.descriptor().user_keys.clone();
        descriptor.user_key_text = self.descriptor().user_key_text.clone();
        let arrays = [values].into_iter().chain(scales.map(|(scales, _)| scales)).collect();
        io::write(path, &options.descriptor_text(descriptor)?, arrays, &options.container())
    }

    fn write_elements(
        &self,
        sink: &mut dyn Write,
        scales: &mut Vec<u8>,
        options: &SaveOptions,
    ) -> Result<()> {
        let device = &options.device;
        let (total, mut done) = (count(self.shape()) as u64, 0);
        let mut writer = BitWriter { sink, partial: 0, used: 0 };
        let mut write = |part: Self| -> Result<()> {
            let gather = part.in_output_order(device)?;
            device.stream(&gather, &mut |bytes, len| {
                done += len as u64;
                crate::system::watch::report(done, total);
                writer.write(bytes, len * gather.dtype().bits())
            })?;
            scales.extend(part.scale_grid(device)?.iter().flat_map(|grid| grid.data.iter()));
            Ok(())
        };
        match &*self.origin {
            Origin::Quantized(pending) if self.steps.is_empty() => {
                // One scale for more than a band takes a pass of its own.
                let measured = total > QUANTIZED_BAND && pending.block == self.shape();
                let least = if measured { pending.input.largest_magnitude(device)? } else { 0.0 };
                for band in
                    bands(self.shape(), QUANTIZED_BAND, if measured { &[] } else { &pending.block })
                {
                    let part = Self::from_dense(pending.run(&band, least, device)?)?;
                    write(part.with_casts(&self.casts))?;
                }
                if let Some((_, scale_type)) = self.quantization().filter(|_| measured) {
                    scales.truncate(scale_type.bytes(1));
                }
            }
            _ => write(self.settled(device)?)?,
        }
        writer.finish()
    }

    fn largest_magnitude(&self, device: &Device) -> Result<f32> {
        let mut largest = 0;
        device.stream(&self.values(device)?, &mut |bytes, len| {
            let magnitudes = bytes[..4 * len]
                .as_chunks()
                .0
                .iter()
                .map(|&value| u32::from_le_bytes(value) << 1 >> 1);
            largest = magnitudes.fold(largest, u32::max);
            Ok(())
        })?;
        Ok(f32::from_bits(largest))
    }

    /// The gather of the elements. Across the stored order each band would scan all the indices, so
    /// the CPU sorts the entries once if there are several bands and the entries fit in one.
    fn in_output_order(&self, device: &Device) -> Result<Gather> {
        const MOST_ENTRIES: u128 = 1 << 23;
        let gather = self.elements(device)?;
        let layers = gather.layers();
        let entries = layers.iter().map(|layer| {
            layer.layout.repeats().saturating_mul(self.descriptor().stored_values.into())
        });
        let few = entries.fold(0, u128::saturating_add).saturating_mul(gather.words().into())
            <= MOST_ENTRIES;
        let listed = gather.storage.is_sparse() && gather.storage.scales.is_none();
        if !(matches!(device, Device::Cpu) && listed && few && cpu::rescans(&gather)) {
            return Ok(gather);
        }
        let rows = self.then(Step::Reshape(vec![gather.count() as u64]));
        rows.encode(&Format::Named("CVEC").into())?.elements(device)
    }

    /// Packed codes are bytes: in rows if rows are whole bytes, and flat otherwise.
    fn stored_shape(&self, dtype: DType) -> Vec<u64> {
        let per_byte = (8 / dtype.bits()) as u64;
        match self.shape().split_last() {
            _ if !dtype.is_packed() => self.shape().to_vec(),
            Some((last, rows)) if last.is_multiple_of(per_byte) => {
                [rows, &[last / per_byte]].concat()
            }
            _ => vec![(count(self.shape()) as u64).div_ceil(per_byte)],
        }
    }

    fn metadata(&self, dtype: DType, grid: Option<(Vec<u64>, DType)>) -> BTreeMap<String, String> {
        let mut entries =
            vec![("shape", format!("{:?}", self.shape())), ("dtype", dtype.to_string())];
        if let Some((block, scale_type)) = grid {
            // A file does not say how its codes were chosen, so it gets the scheme that spans their type.
            let codes = match &*self.origin {
                Origin::Quantized(pending) => Some(pending.scheme.codes),
                Origin::Stored(_) => {
                    Codes::ALL.iter().copied().rfind(|codes| codes.dtype() == dtype)
                }
            };
            entries.extend(codes.map(|codes| ("scheme", codes.to_string())));
            entries
                .extend([("block", format!("{block:?}")), ("scale_type", scale_type.to_string())]);
        }
        entries.into_iter().map(|(key, value)| (key.into(), value)).collect()
    }
}

/// Joins bands of packed elements, which may end inside a byte.
struct BitWriter<'a> {
    sink: &'a mut dyn Write,
    partial: u8,
    used: usize,
}

impl BitWriter<'_> {
    fn write(&mut self, bytes: &[u8], bits: usize) -> Result<()> {
        if self.used == 0 && bits.is_multiple_of(8) {
            return put(self.sink, &bytes[..bits / 8]);
        }
        let total = self.used + bits;
        let mut joined = vec![0; total / 8 + 1];
        joined[0] = self.partial;
        bits::copy(bytes, 0, &mut joined, self.used / 2, bits / 2, 2);
        (self.partial, self.used) = (joined[total / 8], total % 8);
        put(self.sink, &joined[..total / 8])
    }

    fn finish(self) -> Result<()> {
        put(self.sink, &[self.partial][..self.used.div_ceil(8)])
    }
}
