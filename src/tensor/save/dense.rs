//! Writes a tensor's dense form to a file, a band at a time.

use std::{cell::RefCell, io::Write, path::Path};

use super::{Output, SaveOptions};
use crate::{
    Codes, DType, Device, Format, Formula, Operand, Result, Role, Tensor, cpu,
    format::{array::Chunking, bits},
    io::{self, DenseForm, Outgoing, Parcel, ParcelSink, Scratch, Spool, put},
    layout::{Layout, Step, bytes, count, extents, grid_shape},
    plan::Gather,
    storage::{Storage, fields},
    system::{memory, watch},
    tensor::{Origin, Parts},
    values::dense::dense_descriptor,
};

/// The elements of a pending quantization that are held at once, unless one block has more.
const QUANTIZED_BAND: u64 = 1 << 24;

/// An operand's grid, which waits in memory until all codes are written.
struct Held {
    dtype: DType,
    shape: Vec<u64>,
    data: RefCell<Vec<u8>>,
}

impl Held {
    fn new(shape: Vec<u64>, dtype: DType) -> Result<Self> {
        let size = bytes(&shape, dtype).try_into().unwrap_or(u64::MAX);
        let mut data = memory::zeroed(size, "the grid of scales")?;
        data.clear();
        Ok(Self { dtype, shape, data: data.into() })
    }

    fn bytes(&self) -> u128 {
        bytes(&self.shape, self.dtype)
    }

    /// Each band brings an operand that serves the whole tensor, so only its first copy is written.
    fn outgoing(&self, role: Role) -> (Outgoing<'_>, Vec<u64>) {
        let write = Box::new(|sink: &mut dyn Write| {
            put(sink, &self.data.borrow()[..self.bytes() as usize])
        });
        let (name, count) = (role.name().into(), count(&self.shape) as u64);
        (Outgoing { name, dtype: self.dtype, count, write }, in_bytes(&self.shape, self.dtype))
    }
}

impl Tensor {
    /// Does the work of [`save_dense`](Self::save_dense), with options that were checked.
    pub(super) fn write_dense(&self, path: &Path, options: &SaveOptions) -> Result<()> {
        let is_npy = Output::of(path, options) == Output::Array;
        if is_npy && (self.is_quantized() || self.dtype() != self.dtype().numpy()) {
            return self.astype(self.dtype().numpy())?.write_dense(path, options);
        }
        self.dense_parcel(path, options, &mut |Parcel { text, mut arrays, .. }| match is_npy {
            true => io::npy::write(path, self.shape(), arrays.remove(0)),
            false => io::write(path, &text, arrays, &options.container()),
        })
    }

    /// Gives `sink` the dense tensor, whose arrays are made as they are written to `path`.
    pub(crate) fn dense_parcel(
        &self,
        path: &Path,
        options: &SaveOptions,
        sink: ParcelSink,
    ) -> Result<()> {
        let (shape, dtype, formula) = (self.shape(), self.element_type(), self.formula()?);
        let operands = formula.clone().unwrap_or_default();
        let grid =
            |Operand { block, .. }: &Operand| grid_shape(shape, block.as_deref().unwrap_or(shape));
        if options.compress.is_none_or(|level| level == 0) {
            let sizes =
                operands.operands().map(|(_, operand)| bytes(&grid(operand), operand.dtype));
            io::reserve_disk(sizes.fold(bytes(shape, dtype), u128::saturating_add), path)?;
        }
        let held = operands.try_map(|_, operand| Held::new(grid(operand), operand.dtype))?;

        let mut descriptor = dense_descriptor(shape, dtype, formula.clone())?;
        let write =
            Box::new(|sink: &mut dyn Write| self.write_elements(sink, &held, (path, options)));
        let values =
            Outgoing { name: "values".into(), dtype, count: descriptor.stored_values, write };

        let operands = held.operands().map(|(role, operand)| operand.outgoing(role));
        let arrays = [(values, in_bytes(shape, dtype))].into_iter().chain(operands);
        let (arrays, shapes) = arrays.unzip();
        let dense = DenseForm { shapes, keys: self.dense_keys(formula) };
        descriptor.user_keys = self.descriptor().user_keys.clone();
        descriptor.user_key_text = self.descriptor().user_key_text.clone();
        sink(options.parcel(descriptor, arrays, Some(dense))?)
    }

    /// Writes the values or the codes, and keeps the operands in `held`.
    fn write_elements(
        &self,
        sink: &mut dyn Write,
        held: &Formula<Held>,
        (path, options): (&Path, &SaveOptions),
    ) -> Result<()> {
        let (device, scratch) = (&options.device, Scratch::beside(path, options.memory));
        let (total, mut done) = (count(self.shape()) as u64, 0);
        let mut joiner = bits::Joiner::default();
        let mut write = |bytes: &[u8], bits| {
            put(sink, joiner.shifted(bytes, bits).as_deref().unwrap_or(&bytes[..bits / 8]))
        };
        self.for_each_part(device, |part| {
            let Parts { elements, formula } = part.parts(device, true)?;
            let dtype = elements.declared();
            let mut elements = part.in_output_order(elements, device)?;
            if cpu::rescans(&elements) {
                elements = inflated_once(elements, &scratch)?;
            }
            device.stream(&elements, &mut |lanes, len| {
                done += len as u64;
                watch::report(done, total);
                watch::checkpoint()?;
                match dtype.lane() == dtype {
                    true => write(lanes, len * dtype.bits()),
                    false => write(&fields::from_lanes(lanes, dtype, len)?, len * dtype.bits()),
                }
            })?;
            let grids = device.to_grids(&formula.unwrap_or_default())?;
            for ((_, held), (_, grid)) in held.operands().zip(grids.operands()) {
                held.data.borrow_mut().extend_from_slice(&grid.data);
            }
            Ok(())
        })?;
        put(sink, joiner.rest().as_slice())
    }

    /// Gives `visit` the settled tensor: in bands of its row-major order if it is being quantized, and
    /// otherwise whole.
    pub(crate) fn for_each_part(
        &self,
        device: &Device,
        mut visit: impl FnMut(Self) -> Result<()>,
    ) -> Result<()> {
        match &*self.origin {
            Origin::Quantized(pending) if self.steps.is_empty() => {
                pending.for_each_band(QUANTIZED_BAND, device, |band| {
                    visit(band.with_casts(&self.casts))
                })
            }
            _ => visit(self.settled(device)?),
        }
    }

    /// The tensor's `gather`, or a quicker one. Across the stored order each band would scan all the
    /// indices, so the CPU puts the entries in order once, if they fit in one band. Compressed columns
    /// need only be counted for that, which pays even for a single band.
    fn in_output_order(&self, gather: Gather, device: &Device) -> Result<Gather> {
        /// About as many 32-bit entries as can be sorted in the memory of one band.
        const MOST_ENTRIES: u128 = 1 << 23;
        /// So many stay in the cache, in whatever order they are written.
        const FEW_ELEMENTS: u128 = 1 << 20;
        let layers = gather.layers();
        let entries = layers.iter().map(|layer| {
            layer.layout.repeats().saturating_mul(self.descriptor().stored_values.into())
        });
        let few = entries.fold(0, u128::saturating_add).saturating_mul(gather.words().into())
            <= MOST_ENTRIES;
        let listed = gather.storage.is_sparse() && gather.storage.formula.is_none();
        if !(matches!(device, Device::Cpu) && listed && few) {
            return Ok(gather);
        }
        let stored = self.descriptor().stored_values;
        let columns = (gather.count() > FEW_ELEMENTS).then(|| gather.as_rows()).flatten();
        if columns.is_some_and(|columns| columns.is_turned && columns.shape()[1] <= stored) {
            return self.encode(&Format::Named("CSR").into())?.elements(device);
        } else if !cpu::rescans(&gather) {
            return Ok(gather);
        }
        let rows = self.then(Step::Reshape(vec![gather.count() as u64]));
        rows.encode(&Format::Named("CVEC").into())?.elements(device)
    }

    /// The keys of a `.safetensors` file. Only `code * scale` has a block and a scheme there, so that
    /// no program takes another formula for that one.
    fn dense_keys(&self, formula: Option<Formula<Operand>>) -> Vec<(String, String)> {
        let dtype = self.element_type();
        let mut entries =
            vec![("shape", format!("{:?}", self.shape())), ("dtype", dtype.to_string())];
        match formula
            .as_ref()
            .map(|formula| formula.get(Role::Scales).filter(|_| formula.is_scaled()))
        {
            None | Some(None) => {}
            Some(Some(scales)) => {
                // A file does not say how its codes were chosen, so it gets the scheme that spans their type.
                let spans =
                    |codes: &Codes| codes.dtype() == dtype && codes.recipe().block.is_none();
                let codes = match &*self.origin {
                    Origin::Quantized(pending) => Some(pending.scheme.codes),
                    Origin::Stored(_) => Codes::ALL.iter().copied().rfind(spans),
                };
                entries.extend(codes.map(|codes| ("scheme", codes.to_string())));
                entries.extend(scales.block.iter().map(|block| ("block", format!("{block:?}"))));
                entries.push(("scale_type", scales.dtype.to_string()));
            }
        }
        entries.into_iter().map(|(key, value)| (key.into(), value)).collect()
    }
}

/// The same view, with its part of a compressed dense storage in a plain file. Across the stored order,
/// each band of the output would inflate all of that again; from there, it reads only its own bytes.
fn inflated_once(gather: Gather, scratch: &Scratch) -> Result<Gather> {
    let storage = &gather.storage;
    let Chunking { elements, codecs } = storage.values().chunking();
    let is_plain = !storage.is_sparse() && storage.formula.is_none() && gather.mirror.is_none();
    if !is_plain || elements.is_none() || codecs.is_empty() {
        return Ok(gather);
    }
    let bounds = gather.layout.bounds();
    if count(extents(&bounds)) > 2 * gather.count() || storage.declared != storage.dtype {
        return Ok(gather);
    }
    let layout = Layout::identity(&storage.shape).window(&bounds);
    let (part, mut spool) =
        (Gather { layout, casts: Vec::new(), ..gather.clone() }, Spool::new(scratch));
    cpu::stream(&part, &mut |bytes, len| {
        spool.push(bytes.to_vec().into(), len * storage.dtype.bits())
    })?;
    let plain = Storage::dense(extents(&bounds), storage.dtype, spool.finish(storage.dtype)?);
    Ok(Gather { storage: plain.into(), layout: gather.layout.relative_to(&bounds), ..gather })
}

/// The shape of an array in a `.safetensors` file, where packed elements are bytes: in rows if rows
/// are whole bytes, and flat otherwise.
fn in_bytes(shape: &[u64], dtype: DType) -> Vec<u64> {
    let bits = dtype.bits() as u128;
    match shape.split_last() {
        _ if !dtype.is_packed() => shape.to_vec(),
        Some((&last, rows)) if (u128::from(last) * bits).is_multiple_of(8) => {
            [rows, &[bytes(&[last], dtype) as u64]].concat()
        }
        _ => vec![bytes(shape, dtype) as u64],
    }
}

#[cfg(all(test, feature = "hdf5"))]
mod tests {
    use super::*;

    #[test]
    fn a_compressed_transpose_is_the_same_from_its_plain_copy() -> Result<()> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("counting.h5");
        let counting = Tensor::from_ndarray(ndarray::Array1::from_iter(0..300_000))?;
        counting.reshape([500, 600])?.save(&path, &SaveOptions::new().with_compress(1))?;
        let view = crate::open(&path)?.slice([7..450, 9..590])?.permute([1, 0])?;
        let gather = view.astype(DType::F32)?.values(&Device::Cpu)?;
        let plain = inflated_once(gather.clone(), &Scratch::beside(&path, Some(1 << 16)))?;
        assert!(plain.storage.values().chunking().codecs.is_empty());
        assert!(*cpu::to_buffer(&plain)? == *cpu::to_buffer(&gather)?);
        Ok(())
    }
}
