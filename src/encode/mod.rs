//! The encoder: from any view of any tensor to any layout.
//!
//! Each stored element becomes an entry whose key orders as its place in the target does. The
//! sorted entries give the blocks of values, and the blocks' keys give the levels.

mod blocks;
mod entries;
mod format;

mod levels;
mod scales;

mod structure;

pub use format::Format;

use crate::{
    Buffer, DType, Descriptor, Device, Error, Quantization, Result, Scheme, Tensor,
    format::{
        array::{Arrays, MemoryArray},
        bits,
    },
    layout::{Step, count},
    plan::Gather,
    storage::{
        keys::Keys,
        sort::{self, Entry},
    },
    system::memory,
    tensor::Origin,
};
use blocks::Blocks;
use entries::Elements;

/// What [`Tensor::encode`] makes.
#[derive(Clone, Debug, Default)]
pub struct EncodeOptions {
    /// The new layout. With `None` it is kept, as far as the view's rank allows.
    pub format: Option<Format>,
    /// Whether sparse levels leave out stored values that have the bits of the fill. From a dense
    /// tensor, they always do.
    pub drop_zeros: bool,
    /// Whether a matrix with a `structure` is stored in full, without that key.
    pub both_triangles: bool,
    /// Quantizes the stored values. The block is aligned to the last *stored* dimensions.
    pub quantize: Option<Scheme>,
}

impl From<Format> for EncodeOptions {
    fn from(format: Format) -> Self {
        Self { format: Some(format), ..Self::default() }
    }
}

impl Tensor {
    /// The same tensor, stored anew with its view operations and casts applied. Time and memory
    /// follow the stored values, and if nothing changes, nothing is read.
    ///
    /// Explicit zeros, the fill, the user's keys and quantized codes are kept. So are `iso`,
    /// `structure` and the index types, where the new layout can hold them.
    ///
    /// ```
    /// use binsparse::{Format, Tensor};
    ///
    /// let matrix = Tensor::from_csr([3, 5], vec![0, 1, 1, 2], vec![0, 4], vec![1.5_f32, 2.5])?;
    /// let blocks = matrix.encode(&Format::Bsr([2, 2]).into())?;
    /// assert_eq!(blocks.descriptor().storage_shape, [2, 3, 2, 2]);
    /// assert_eq!(blocks.to_ndarray::<f32>()?, matrix.to_ndarray::<f32>()?);
    /// # Ok::<(), binsparse::Error>(())
    /// ```
    pub fn encode(&self, options: &EncodeOptions) -> Result<Self> {
        let (source, mut target) = (self.descriptor(), format::layout(self, &options.format)?);
        let drops = options.drop_zeros && target.tail_start() > 0;
        let index_types = match &options.format {
            Some(Format::Like(model)) => &model.index_types,
            _ => &source.index_types,
        };
        let same = format::same_layout(source, &target) && *index_types == source.index_types;
        let unfolds = options.both_triangles && source.structure.is_some();
        if same && self.is_as_stored() && !drops && !unfolds && options.quantize.is_none() {
            return Ok(self.clone());
        }
        let tensor = match &options.quantize {
            Some(scheme) => {
                scales::check(scheme, &target).and_then(|()| self.astype(DType::F32))?
            }
            None => self.clone(),
        };
        let tensor = tensor.settled(&Device::Cpu)?;
        let gather = tensor.elements(&Device::Cpu)?;
        let mut fill = gather.fill()?;
        target.value_type = gather.dtype();
        if options.quantize.is_none() {
            target.structure =
                structure::kept(&tensor, &gather, &target, same).filter(|_| !unfolds);
            target.fill = tensor.descriptor().fill.map(|_| gather.dtype());
        } else if !gather.storage.is_sparse() {
            fill = 0;
        } else if fill != 0 && target.tail_start() > 0 {
            return Err(Error::request(
                "cannot quantize to a sparse layout: the fill is not 0, and a quantized tensor has none",
            ));
        }

        let mut encoded = Encoded { descriptor: target, arrays: Arrays::new() };
        let Descriptor { slice, structure, .. } = &encoded.descriptor;
        if encoded.descriptor.tail_start() == 0 && slice.is_none() && structure.is_none() {
            encoded.store_dense(&tensor, options.quantize.as_ref())?;
        } else {
            let source = Elements::new(&tensor, &gather, &encoded.descriptor, fill, drops);
            encoded.store_entries(&source, index_types)?;
            if let Some(scheme) = &options.quantize {
                scales::quantize(&mut encoded, scheme)?;
            }
        }
        if gather.storage.iso && encoded.descriptor.quantization.is_none() {
            encoded.restore_iso(&gather)?;
        }
        if let Some(dtype) = encoded.descriptor.fill {
            encoded.put("fill_value", dtype, single(dtype, fill)?);
        }
        encoded.descriptor.user_keys = source.user_keys.clone();
        encoded.descriptor.user_key_text = source.user_key_text.clone();
        Self::from_arrays(encoded.descriptor, encoded.arrays)
    }

    /// Whether the descriptor and the arrays are this tensor, with nothing left to apply.
    fn is_as_stored(&self) -> bool {
        matches!(*self.origin, Origin::Stored(_)) && self.steps.is_empty() && self.casts.is_empty()
    }
}

/// A tensor while it is built.
struct Encoded {
    descriptor: Descriptor,
    arrays: Arrays,
}

impl Encoded {
    fn put(&mut self, name: &str, dtype: DType, data: Buffer) {
        self.arrays.insert(name.into(), MemoryArray::shared(dtype, data));
    }

    fn values(&self) -> Result<Buffer> {
        self.arrays["values"].read_all()
    }

    /// The values of a layout with no sparse level and no padding are a view, made dense.
    fn store_dense(&mut self, tensor: &Tensor, scheme: Option<&Scheme>) -> Result<()> {
        let Descriptor { storage_shape, value_type, .. } = &self.descriptor;
        let (steps, rank) = (format::to_stored_order(&self.descriptor), storage_shape.len());
        let mut view = steps.into_iter().fold(tensor.clone(), |view, step| view.then(step));
        let storage = &tensor.stored().storage;
        let uniform = storage.iso && !storage.is_sparse() && storage.structure.is_none();
        if let Some(scheme) = scheme {
            view = view.quantize(scheme.clone())?;
        } else if uniform && !value_type.is_packed() && count(storage_shape) > 0 {
            (view, self.descriptor.iso) = (view.then(Step::Slice(vec![0..1; rank])), true);
        }
        let dense = view.to_dense(&Device::Cpu)?;
        self.descriptor.value_type = dense.dtype;
        self.put("values", dense.dtype, dense.values);
        dense.scales.map_or(Ok(()), |grid| {
            let several = grid.data.len() > grid.dtype.bytes(1);
            self.put_scales(several.then_some(grid.block), grid.dtype, grid.data)
        })
    }

    fn store_entries(&mut self, source: &Elements, index_types: &[(String, DType)]) -> Result<()> {
        levels::reserve(&self.descriptor)?;
        let entry_bytes = size_of::<[u64; 2]>() as u128 + (source.width / 8) as u128;
        memory::reserve(source.gather.repeated()?.saturating_mul(entry_bytes), "the entries")?;
        let keys = source.keys(&self.descriptor)?;
        match source.width {
            ..=32 if keys.bits() <= 32 => self.store_sorted::<u64>(source, &keys, index_types),
            ..=64 => self.store_sorted::<[u64; 2]>(source, &keys, index_types),
            _ => self.store_sorted::<[u64; 3]>(source, &keys, index_types),
        }
    }

    fn store_sorted<E: Entry>(
        &mut self,
        source: &Elements,
        keys: &Keys,
        index_types: &[(String, DType)],
    ) -> Result<()> {
        let entries = sort::sorted(&source.entries::<E>(keys)?.pieces(), keys)?;
        let blocks = Blocks::new(&entries, keys, &self.descriptor)?;
        let values = blocks.values(source, &self.descriptor)?;
        self.descriptor.stored_values = blocks.positions();
        self.put("values", self.descriptor.value_type, values);
        scales::carry(self, source.tensor, &blocks)?;
        levels::store(self, keys, blocks.heads, index_types)
    }

    /// With no block, the first scale serves the whole tensor.
    fn put_scales(&mut self, block: Option<Vec<u64>>, dtype: DType, data: Buffer) -> Result<()> {
        let data = match block {
            Some(_) => data,
            None if data.is_empty() => single(dtype, dtype.one())?,
            None => data.slice(0..dtype.bytes(1)),
        };
        self.descriptor.quantization = Some(Quantization::scaled(crate::Operand { block, dtype }));
        self.put("scales", dtype, data);
        Ok(())
    }

    /// Keeps one value of an `iso` tensor, unless the fill or a mirror has brought in another.
    fn restore_iso(&mut self, gather: &Gather) -> Result<()> {
        let (dtype, values) = (self.descriptor.value_type, self.values()?);
        let value = match values.is_empty() {
            _ if dtype.is_packed() || !is_uniform(&values, dtype) => return Ok(()),
            false => bits::get(&values, dtype.bits(), 0),
            true if gather.casts.is_empty() => gather.storage.first_value()?,
            true => return Ok(()),
        };
        self.descriptor.iso = true;
        self.put("values", dtype, single(dtype, value)?);
        Ok(())
    }
}

fn single(dtype: DType, value: u128) -> Result<Buffer> {
    Buffer::build(dtype.bytes(1) as u64, "one element", |out| {
        bits::set(out, dtype.bits(), 0, value);
        Ok(())
    })
}

/// Whether all elements of a type that is not packed have the same bits.
fn is_uniform(bytes: &[u8], dtype: DType) -> bool {
    bytes.get(dtype.bytes(1)..).is_none_or(|rest| bytes.starts_with(rest))
}
