//! Tensors from arrays in memory.

use std::sync::Arc;

use ndarray::{Array, Dimension};

use super::Tensor;
use crate::{
    Buffer, DType, Dense, Descriptor, Element, Error, Packing, Part, Quantization, Result,
    ScaleGrid, cpu,
    format::array::{Arrays, MemoryArray},
    io,
    layout::count,
    plan::Gather,
    storage::{Contents, Storage, import::parts},
};

/// The descriptor of a row-major dense tensor, with the block and the type of its scales.
pub(crate) fn dense_descriptor(
    shape: &[u64],
    dtype: DType,
    scales: Option<(Vec<u64>, DType)>,
) -> Result<Descriptor> {
    if count(shape) >= 1 << 63 {
        let message = format!("a dense tensor of shape {shape:?} has 2^63 elements or more");
        return Err(Error::too_large(message));
    }
    let mut descriptor = Descriptor::dense(shape, dtype, false);
    descriptor.quantization = scales.map(|(block, scale_type)| {
        let several =
            shape.contains(&0) || block.iter().zip(shape).any(|(block, extent)| block < extent);
        Quantization::scaled(crate::Operand { block: several.then_some(block), dtype: scale_type })
    });
    Ok(descriptor)
}

/// Sparse constructors take SciPy's and PyData/Sparse's arrays. Like those libraries, they sort
/// unsorted indices and sum duplicates.
impl Tensor {
    /// A matrix of compressed rows.
    pub fn from_csr(
        shape: [u64; 2],
        pointers: impl Into<Part>,
        indices: impl Into<Part>,
        values: impl Into<Part>,
    ) -> Result<Self> {
        Self::from_contents(parts::csr(&shape, pointers.into(), indices.into(), values.into())?)
    }

    /// A matrix of compressed columns.
    pub fn from_csc(
        shape: [u64; 2],
        pointers: impl Into<Part>,
        indices: impl Into<Part>,
        values: impl Into<Part>,
    ) -> Result<Self> {
        Self::from_contents(parts::csc(&shape, pointers.into(), indices.into(), values.into())?)
    }

    /// A matrix of compressed rows of row-major blocks. Blocks that overhang `shape` are cut.
    pub fn from_bsr(
        shape: [u64; 2],
        block: [u64; 2],
        pointers: impl Into<Part>,
        indices: impl Into<Part>,
        values: impl Into<Part>,
    ) -> Result<Self> {
        Self::from_contents(parts::bsr(
            &shape,
            block,
            pointers.into(),
            indices.into(),
            values.into(),
        )?)
    }

    /// The CSR of a tensor whose rows run over `compressed_axes`, and whose columns over the other axes.
    pub fn from_gcxs(
        shape: &[u64],
        compressed_axes: &[usize],
        pointers: impl Into<Part>,
        indices: impl Into<Part>,
        values: impl Into<Part>,
        fill: Option<Part>,
    ) -> Result<Self> {
        Self::from_contents(parts::gcxs(
            shape,
            compressed_axes,
            pointers.into(),
            indices.into(),
            values.into(),
            fill,
        )?)
    }

    /// A list of entries, with one array of coordinates for each axis.
    pub fn from_coo(
        shape: &[u64],
        coordinates: impl IntoIterator<Item: Into<Part>>,
        values: impl Into<Part>,
        fill: Option<Part>,
    ) -> Result<Self> {
        let coordinates = coordinates.into_iter().map(Into::into).collect();
        Self::from_contents(parts::coo(shape, coordinates, values.into(), fill)?)
    }

    /// A dense array. One in standard layout is not copied.
    pub fn from_ndarray<T: Element, D: Dimension>(array: Array<T, D>) -> Result<Self> {
        let (shape, len) =
            (array.shape().iter().map(|&extent| extent as u64).collect(), array.len());
        let array = if array.is_standard_layout() {
            array
        } else {
            array.as_standard_layout().into_owned()
        };
        let (values, offset) = array.into_raw_vec_and_offset();
        let start = offset.unwrap_or(0) * size_of::<T>();
        let values = Buffer::from(values).slice(start..start + len * size_of::<T>());
        Self::from_dense(Dense { shape, dtype: T::DTYPE, values, scales: None })
    }

    /// A dense tensor of any type, without a copy.
    pub fn from_dense(Dense { shape, dtype, values, scales }: Dense) -> Result<Self> {
        let mut arrays = Arrays::from([(
            "values".into(),
            MemoryArray::shared(dtype, values.aligned_for(dtype)?),
        )]);
        if let Some(scales) = &scales {
            scales.check(dtype, &shape, scales.data.len() as u64)?;
            arrays.insert(
                "scales".into(),
                MemoryArray::shared(scales.dtype, scales.data.clone().aligned_for(scales.dtype)?),
            );
        }
        let descriptor =
            dense_descriptor(&shape, dtype, scales.map(|scales| (scales.block, scales.dtype)))?;
        Self::from_arrays(descriptor, arrays)
    }

    /// Wraps a packed buffer. A compact one is shared, and any other is repacked once.
    pub fn from_packed(
        buffer: impl Into<Buffer>,
        packing: &Packing,
        scales: Option<ScaleGrid<Buffer>>,
    ) -> Result<Self> {
        let (buffer, dtype) = (buffer.into(), packing.dtype);
        let layout = packing.layout(buffer.len() as u64)?;
        let (shape, bounds) = (layout.shape(), layout.bounds());
        let (start, end) =
            (bounds[0].start as usize * dtype.bits(), dtype.bytes(bounds[0].end as usize));
        let values = match layout.is_contiguous() && dtype != DType::Bool {
            true => buffer.slice(start / 8..end),
            false => {
                let array = MemoryArray::shared(dtype, buffer.slice(0..end).aligned_for(dtype)?);
                cpu::to_buffer(&Gather::new(
                    Arc::new(Storage::dense(vec![bounds[0].end], dtype, array)),
                    layout,
                ))?
            }
        };
        Self::from_dense(Dense { shape, dtype, values, scales })
    }

    /// A descriptor and its named arrays, each as a container would hold it.
    pub fn from_parts(
        descriptor: Descriptor,
        arrays: impl IntoIterator<Item = (String, Part)>,
    ) -> Result<Self> {
        Self::from_arrays(
            descriptor,
            arrays.into_iter().map(|(name, part)| (name, part.array)).collect(),
        )
    }

    /// The tensor in the text of a JSON container.
    pub fn from_json(text: &str) -> Result<Self> {
        Self::opened(io::json::parse(text)?)
    }

    pub(crate) fn from_arrays(descriptor: Descriptor, arrays: Arrays) -> Result<Self> {
        descriptor.check(&arrays)?;
        Self::from_contents(Contents { descriptor, arrays, warnings: Default::default() })
    }
}
