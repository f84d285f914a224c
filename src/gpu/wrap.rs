//! Tensors over the caller's buffers.

use cubecl::server::Handle;

use super::{
    Gpu, GpuTensor,
    array::{DeviceArray, padded},
};
use crate::{
    DType, Detail, Error, Formula, Grid, Integer, Packing, Result, Strided, Unit,
    layout::{bytes, to_shape},
};

impl Gpu {
    /// Fails unless kernels can use this buffer of the caller's. They load 16 bytes at once, and a
    /// shader binds a buffer only at a multiple of the device's alignment.
    fn admit(&self, handle: &Handle) -> Result<()> {
        let bound = if self.is_cuda() { 1 } else { self.client.properties().memory.alignment };
        let (offset, alignment) = (handle.offset_start.unwrap_or(0), bound.max(16));
        if !offset.is_multiple_of(alignment) {
            return Err(Error::request(format!(
                "the buffer starts at byte {offset} of its memory, and this device needs a multiple \
                 of {alignment}; start it earlier, and give the rest as the offset of a view"
            )));
        }
        self.check(handle)
    }
}

impl GpuTensor {
    /// Wraps the caller's buffer of row-major elements. It is whole words, and so is each row of a
    /// packed type, padded with zeros.
    pub fn from_handle(
        gpu: &Gpu,
        handle: Handle,
        dtype: DType,
        shape: impl IntoIterator<Item: Integer>,
    ) -> Result<Self> {
        let shape = &to_shape(shape)?[..];
        let too_long = shape.len() > crate::Descriptor::MAX_RANK
            || shape.iter().any(|&extent| extent >= 1 << 62);
        let needed = if too_long {
            u128::MAX
        } else {
            bytes(&padded(shape, dtype), dtype.lane()).max(1).div_ceil(4).saturating_mul(4)
        };
        let Some(spare) = u128::from(handle.size_in_used()).checked_sub(needed) else {
            let held = handle.size_in_used();
            return Err(Error::request(format!(
                "{dtype} of shape {shape:?} needs {needed} bytes, and the buffer has {held}"
            ))
            .with(Detail::Space { needed, available: Some(held.into()) }));
        };
        gpu.admit(&handle)?;
        Ok(Self::single(
            gpu,
            DeviceArray {
                is_whole: true,
                ..DeviceArray::rows(handle.offset_end(spare as u64), dtype, shape)
            },
            None,
        ))
    }

    /// Wraps the caller's buffer of elements at any strides: the inverse of [`Shard::strided`].
    ///
    /// ```
    /// use binsparse::{DType, Gpu, GpuTensor, Strided};
    ///
    /// let gpu = Gpu::new()?;
    /// let handle = gpu.client().create_from_slice(&[0, 0, 1, 0, 2, 0, 3, 0]);
    /// let wrap = |offset| {
    ///     let at = Strided { shape: vec![2], strides: vec![-2], offset };
    ///     GpuTensor::from_strided(&gpu, handle.clone(), DType::U16, &at)
    /// };
    /// assert_eq!(*wrap(3)?.to_dense()?.values, [3, 0, 1, 0]);
    /// assert!(wrap(4).is_err() && wrap(1).is_err()); // past either end
    /// # Ok::<(), binsparse::Error>(())
    /// ```
    pub fn from_strided(gpu: &Gpu, handle: Handle, dtype: DType, at: &Strided) -> Result<Self> {
        if at.shape.is_empty() && at.strides.is_empty() {
            let row = Strided { shape: vec![1], strides: vec![1], offset: at.offset };
            return Self::from_strided(gpu, handle, dtype, &row)?.reshape([0; 0]);
        }
        gpu.admit(&handle)?;
        let held = handle.size_in_used() / 4 * 32 / dtype.lane().bits() as u64;
        // With one byte standing for each element, a packing counts elements.
        let bytes = Packing::new(DType::U8, Unit::U8, at.shape.clone());
        let layout = Packing { offset: at.offset, ..bytes.with_strides(at.strides.clone()) };
        Ok(Self::single(gpu, DeviceArray::new(handle, dtype, layout.layout(held)?), None))
    }

    /// Wraps the caller's packed buffer without a copy, and so the operands if it holds the codes of
    /// a `formula`.
    pub fn from_packed(
        gpu: &Gpu,
        handle: Handle,
        packing: &Packing,
        formula: Option<Formula<Grid<Handle>>>,
    ) -> Result<Self> {
        let words = |handle: &Handle| gpu.admit(handle).map(|()| handle.size_in_used() / 4 * 4);
        let layout = packing.layout(words(&handle)?)?;
        let shape = layout.shape();
        let array = |_, Grid { block, dtype, data, .. }: &Grid<Handle>| {
            // This refuses the widths that no kernel reads as they lie.
            Packing::padded_rows(*dtype, Unit::U32, &[0])?;
            Ok::<_, Error>(DeviceArray::grid(data.clone(), *dtype, &shape, block))
        };
        let arrays = formula.map(|formula| {
            formula.check(packing.dtype, &shape, words).and_then(|()| formula.try_map(array))
        });
        Ok(Self::single(gpu, DeviceArray::new(handle, packing.dtype, layout), arrays.transpose()?))
    }
}
