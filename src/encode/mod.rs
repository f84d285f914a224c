//! The encoder: from any view of any tensor to any layout.
//!
//! Each stored element becomes an entry whose key orders as its place in the target does. The
//! sorted entries give the blocks of values, and the blocks' keys give the levels. All that goes a band
//! at a time if the result is for a file. Compressed rows have a quicker way, in `rows`.

mod blocks;
mod columns;
mod dense;
mod entries;
mod format;
mod indices;
mod levels;
mod parts;
mod quantize;
mod rows;
mod runs;
mod structure;

pub use format::Format;

use crate::{
    Buffer, DType, Descriptor, Device, Groups, Result, Tensor,
    format::{
        array::{Array, Arrays, MemoryArray},
        bits,
    },
    io::{Scratch, Spool, for_each_piece},
    layout::{Step, count},
    plan::Gather,
    storage::{Contents, first_element, keys::Keys, sort::Entry},
    system::memory,
    tensor::{Origin, Parts},
};
use blocks::Blocks;
use entries::Elements;
use levels::Levels;
use parts::{PartSpools, StoredBlocks};

/// What [`Tensor::encode`] makes.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct EncodeOptions {
    /// The new layout. With `None` it is kept, as far as the view's rank allows.
    pub format: Option<Format>,
    /// Whether sparse levels leave out stored values that equal the fill. From a dense tensor, they
    /// always do. -0 equals 0, and NaN equals NaN.
    pub drop_zeros: bool,
    /// Whether a matrix with a `structure` is stored in full, without that key.
    pub both_triangles: bool,
}

impl EncodeOptions {
    /// The same with [`drop_zeros`](Self::drop_zeros) set.
    pub fn with_drop_zeros(self, drop_zeros: bool) -> Self {
        Self { drop_zeros, ..self }
    }

    /// The same with [`both_triangles`](Self::both_triangles) set.
    pub fn with_both_triangles(self, both_triangles: bool) -> Self {
        Self { both_triangles, ..self }
    }
}

impl From<Option<Format>> for EncodeOptions {
    fn from(format: Option<Format>) -> Self {
        Self { format, ..Self::default() }
    }
}

impl From<Format> for EncodeOptions {
    fn from(format: Format) -> Self {
        Some(format).into()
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
        self.encode_in(options, &Scratch::default())
    }

    /// The same, with arrays in files where `scratch` has no room for them.
    pub(crate) fn encode_in(&self, options: &EncodeOptions, scratch: &Scratch) -> Result<Self> {
        let (source, target) = (self.descriptor(), format::layout(self, &options.format)?);
        let drops = options.drop_zeros && target.tail_start() > 0;
        let index_types = match &options.format {
            Some(Format::Like(model)) => &model.index_types,
            _ => &source.index_types,
        };
        let same = format::same_layout(source, &target) && *index_types == source.index_types;
        let unfolds = options.both_triangles && source.structure.is_some();
        if same && self.is_as_stored() && !drops && !unfolds {
            return Ok(self.clone());
        }
        let keeps_form = Some(Form { same_layout: same, structure: !unfolds });
        let job = Job { target, index_types, drops, keeps_form, scratch };
        let mut encoded = match &*self.origin {
            Origin::Quantized(pending) if self.is_quantized() && job.target.tail_start() > 0 => {
                quantize::encode(self, pending, job)?
            }
            _ if self.is_quantized() => job.store_codes(&self.settled(&Device::Cpu)?, self)?,
            _ => job.store_values(&self.settled(&Device::Cpu)?)?,
        };
        encoded.descriptor.user_keys = source.user_keys.clone();
        encoded.descriptor.user_key_text = source.user_key_text.clone();
        encoded.finish()
    }

    /// Whether the descriptor and the arrays are this tensor, with nothing left to apply.
    pub(crate) fn is_as_stored(&self) -> bool {
        matches!(*self.origin, Origin::Stored(_)) && self.steps.is_empty() && self.casts.is_empty()
    }
}

/// What is asked of one encoding.
struct Job<'a> {
    /// The levels and the reshaping keys.
    target: Descriptor,
    index_types: &'a [(String, DType)],
    /// Whether stored values that equal the fill are left out.
    drops: bool,
    /// With `None`, the result has every value, and neither a fill, `iso` nor a `structure`.
    keeps_form: Option<Form>,
    scratch: &'a Scratch,
}

/// What decides whether the result can have the source's `structure`.
#[derive(Clone, Copy)]
struct Form {
    same_layout: bool,
    structure: bool,
}

impl Job<'_> {
    /// Whether the stored values are simply a view of the tensor, made dense.
    fn is_dense(&self) -> bool {
        self.target.tail_start() == 0
            && self.target.slice.is_none()
            && self.target.structure.is_none()
    }

    fn in_stored_order(&self, tensor: &Tensor) -> Tensor {
        format::to_stored_order(&self.target)
            .into_iter()
            .fold(tensor.clone(), |view, step| view.then(step))
    }

    /// Stores a settled tensor that is not quantized.
    fn store_values(mut self, tensor: &Tensor) -> Result<Encoded> {
        let gather = tensor.values(&Device::Cpu)?;
        let (dtype, storage) = (gather.dtype(), &gather.storage);
        let fill = if self.keeps_form.is_some() { gather.fill()? } else { 0 };
        self.target.value_type = dtype;
        if let Some(Form { same_layout, structure }) = self.keeps_form {
            let kept = structure::kept(tensor, &gather, &self.target, same_layout);
            self.target.structure = kept.filter(|_| structure);
            self.target.fill = tensor.descriptor().fill.map(|_| dtype);
        }
        let keeps_iso = storage.iso && self.keeps_form.is_some();
        let mut encoded = Encoded { descriptor: self.target.clone(), arrays: Arrays::new() };
        if self.is_dense() {
            let (mut view, shape) = (self.in_stored_order(tensor), &self.target.storage_shape);
            let is_uniform = keeps_iso && !storage.is_sparse() && storage.structure.is_none();
            if is_uniform && !dtype.is_packed() && count(shape) > 0 {
                (view, encoded.descriptor.iso) =
                    (view.then(Step::Slice(vec![0..1; shape.len()])), true);
            }
            encoded.put_view(&view, None, self.scratch)?;
        } else if !self.store_rows(&gather, fill, &mut encoded)? {
            let source = Elements::new(&gather, &self.target, fill, self.drops);
            self.store_entries(&source, None, &mut encoded)?;
        }
        if keeps_iso {
            encoded.restore_iso(&gather)?;
        }
        if encoded.descriptor.fill.is_some() {
            encoded.put("fill_value", dtype, single(dtype, fill)?);
        }
        Ok(encoded)
    }

    /// Stores the codes and the operands of a settled tensor, in the blocks where `pattern`, which
    /// has its shape, has entries.
    fn store_codes(self, tensor: &Tensor, pattern: &Tensor) -> Result<Encoded> {
        let mut encoded = Encoded { descriptor: self.target.clone(), arrays: Arrays::new() };
        if self.is_dense() {
            let view = self.in_stored_order(tensor);
            match view.regrouped() {
                None => encoded.put_view(&view, None, self.scratch)?,
                Some(found) => {
                    encoded.put_dense(view.to_dense_in(&found)?, None)?;
                    let (dim, count) = (found.axis, found.firsts.len() as u64);
                    encoded.descriptor.groups = Some(Groups { dim, count, dtype: DType::U32 });
                    encoded.put(Groups::ARRAY, DType::U32, found.groups.into());
                }
            }
        } else {
            // Only a stored block of several elements can take in one that was not stored.
            let tail = self.target.tail_start();
            let needs_blank = tail == 0 || count(&self.target.storage_shape[tail..]) > 1;
            let (parts, pattern) =
                (tensor.parts(&Device::Cpu, needs_blank)?, pattern.values(&Device::Cpu)?);
            let source = Elements::new(&pattern, &self.target, 0, self.drops);
            self.store_entries(&source, Some(&parts), &mut encoded)?;
        }
        Ok(encoded)
    }

    /// Stores the levels for the entries of `source`, with their values or else with these `parts`.
    fn store_entries(
        &self,
        source: &Elements,
        parts: Option<&Parts>,
        encoded: &mut Encoded,
    ) -> Result<()> {
        levels::reserve(&self.target)?;
        let width = source.gather.dtype().bits();
        let entry_bytes = size_of::<[u64; 2]>() as u128 + (width / 8) as u128;
        memory::reserve(source.gather.repeated()?.saturating_mul(entry_bytes), "the entries")?;
        let keys = source.keys(&self.target)?;
        match width {
            ..=32 if keys.bits() <= 32 => self.store_sorted::<u64>(source, parts, &keys, encoded),
            ..=64 => self.store_sorted::<[u64; 2]>(source, parts, &keys, encoded),
            _ => self.store_sorted::<[u64; 3]>(source, parts, &keys, encoded),
        }
    }

    fn store_sorted<E: Entry>(
        &self,
        source: &Elements,
        parts: Option<&Parts>,
        keys: &Keys,
        encoded: &mut Encoded,
    ) -> Result<()> {
        let (target, dtype) = (&self.target, source.gather.dtype());
        // A layout without a sparse level is one block, which no band can cut.
        let whole = &Scratch::default();
        let scratch = if target.tail_start() == 0 { whole } else { self.scratch };
        let entries = source.entries::<E>(keys, scratch)?;
        let (mut levels, mut values) = (Levels::new(self, keys, entries.len), Spool::new(scratch));
        let mut parts = parts.map(|parts| PartSpools::new(parts, target, scratch));
        let size = count(&target.storage_shape[target.tail_start()..]) as u64;
        let most = scratch.band_bytes() / size.saturating_mul(dtype.bytes(1) as u64).max(1);
        encoded.descriptor.stored_values = 0;
        entries.for_each_band(|band| {
            for entries in blocks::at_most(band, keys, most) {
                let blocks = Blocks::new(entries, keys, target)?;
                encoded.descriptor.stored_values += blocks.positions();
                match &mut parts {
                    Some(parts) => {
                        let (columns, len) = (blocks.coordinates(target), blocks.heads.len());
                        parts.push(&StoredBlocks { columns, len })
                    }
                    None => {
                        let bits = blocks.positions() as usize * dtype.bits();
                        values.push(blocks.values(source, target)?, bits)
                    }
                }?;
                levels.push(blocks.heads)?;
            }
            Ok(())
        })?;
        match parts {
            Some(parts) => parts.finish(encoded)?,
            None => drop(encoded.arrays.insert("values".into(), values.finish(dtype)?)),
        }
        levels.finish(encoded)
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

    fn finish(self) -> Result<Tensor> {
        let Self { descriptor, arrays } = self;
        // Plain values fit any named format, and the check would be much of a minibatch's time.
        if cfg!(debug_assertions)
            || descriptor.quantization.is_some()
            || descriptor.format.is_none()
        {
            descriptor.check(&arrays)?;
        }
        Tensor::of_arrays(Contents { descriptor, arrays, warnings: Default::default() }, true)
    }

    /// Keeps one value of an `iso` tensor, unless the fill or a mirror has brought in another.
    fn restore_iso(&mut self, gather: &Gather) -> Result<()> {
        let (dtype, values) = (self.descriptor.value_type, &*self.arrays["values"]);
        let value = match values.len() {
            _ if dtype.is_packed() || !is_uniform(values, dtype)? => return Ok(()),
            0 if gather.casts.is_empty() => gather.storage.first_value()?,
            0 => return Ok(()),
            _ => first_element(values, dtype)?,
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
fn is_uniform(array: &dyn Array, dtype: DType) -> Result<bool> {
    let (size, mut all) = (dtype.bytes(1), true);
    let first = if array.len() > 0 { first_element(array, dtype)? } else { 0 }.to_le_bytes();
    for_each_piece(array, |bytes| {
        all = all && bytes.starts_with(&first[..size]) && bytes.starts_with(&bytes[size..]);
        Ok(())
    })?;
    Ok(all)
}
