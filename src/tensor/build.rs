//! Tensors from arrays in memory.

use std::sync::Arc;

use ndarray::{Array, Dimension};

use super::Tensor;
use crate::{
    Buffer, DType, Dense, Descriptor, Element, Formula, Grid, Integer, Packing, Part, Record,
    Result, Role, cpu,
    format::array::{Arrays, MemoryArray},
    io,
    layout::to_shape,
    plan::Gather,
    storage::{Contents, Storage, import::parts},
    values::dense::dense_descriptor,
};

/// Sparse constructors take SciPy's and PyData/Sparse's arrays. Like those libraries, they sort
/// unsorted indices and sum duplicates.
impl Tensor {
    /// A matrix of compressed rows.
    pub fn from_csr(
        shape: [impl Integer; 2],
        pointers: impl Into<Part>,
        indices: impl Into<Part>,
        values: impl Into<Part>,
    ) -> Result<Self> {
        Self::from_contents(parts::csr(
            &to_shape(shape)?,
            pointers.into(),
            indices.into(),
            values.into(),
        )?)
    }

    /// A matrix of compressed columns.
    pub fn from_csc(
        shape: [impl Integer; 2],
        pointers: impl Into<Part>,
        indices: impl Into<Part>,
        values: impl Into<Part>,
    ) -> Result<Self> {
        Self::from_contents(parts::csc(
            &to_shape(shape)?,
            pointers.into(),
            indices.into(),
            values.into(),
        )?)
    }

    /// A matrix of compressed rows of row-major blocks. Blocks that overhang `shape` are cut.
    pub fn from_bsr(
        shape: [impl Integer; 2],
        block: [impl Integer; 2],
        pointers: impl Into<Part>,
        indices: impl Into<Part>,
        values: impl Into<Part>,
    ) -> Result<Self> {
        let block = to_shape(block)?;
        Self::from_contents(parts::bsr(
            &to_shape(shape)?,
            [block[0], block[1]],
            pointers.into(),
            indices.into(),
            values.into(),
        )?)
    }

    /// The CSR of a tensor whose rows run over `compressed_axes`, and whose columns over the other axes.
    pub fn from_gcxs(
        shape: impl IntoIterator<Item: Integer>,
        compressed_axes: &[usize],
        pointers: impl Into<Part>,
        indices: impl Into<Part>,
        values: impl Into<Part>,
        fill: Option<Part>,
    ) -> Result<Self> {
        Self::from_contents(parts::gcxs(
            &to_shape(shape)?,
            compressed_axes,
            pointers.into(),
            indices.into(),
            values.into(),
            fill,
        )?)
    }

    /// A list of entries, with one array of coordinates for each axis.
    pub fn from_coo(
        shape: impl IntoIterator<Item: Integer>,
        coordinates: impl IntoIterator<Item: Into<Part>>,
        values: impl Into<Part>,
        fill: Option<Part>,
    ) -> Result<Self> {
        let coordinates = coordinates.into_iter().map(Into::into).collect();
        Self::from_contents(parts::coo(&to_shape(shape)?, coordinates, values.into(), fill)?)
    }

    /// A dense array. One in standard layout is not copied.
    pub fn from_ndarray<T: Element, D: Dimension>(array: Array<T, D>) -> Result<Self> {
        let (shape, len) =
            (Vec::from_iter(array.shape().iter().map(|&extent| extent as u64)), array.len());
        let array = if array.is_standard_layout() {
            array
        } else {
            array.as_standard_layout().into_owned()
        };
        let (values, offset) = array.into_raw_vec_and_offset();
        let start = offset.unwrap_or(0) * size_of::<T>();
        let values = Buffer::from(values).slice(start..start + len * size_of::<T>());
        Self::from_dense(Dense::new(shape, T::DTYPE, values))
    }

    /// A dense tensor of any type, without a copy.
    pub fn from_dense(Dense { shape, element_type, values, formula }: Dense) -> Result<Self> {
        let array = |role: Role, dtype, data: &Buffer| {
            Ok((role.name().into(), MemoryArray::shared(dtype, data.clone().aligned_for(dtype)?)))
        };
        if let Some(formula) = &formula {
            formula.check(element_type, &shape, |data| Ok(data.len() as u64))?;
        }
        let operands = formula.iter().flat_map(Formula::operands);
        let operands = operands.map(|(role, grid)| array(role, grid.dtype, &grid.data));
        let arrays =
            operands.chain([array(Role::Codes, element_type, &values)]).collect::<Result<_>>()?;
        let formula = formula.map(|formula| formula.map(|_, grid| grid.declared()));
        Self::from_arrays(dense_descriptor(&shape, element_type, formula)?, arrays)
    }

    /// Wraps a buffer whose rows are [`Record`]s, without a copy. The tensor stays packed.
    ///
    /// ```
    /// use binsparse::{Record, Tensor, half::f16};
    ///
    /// // One block of GGUF's Q4_0: a scale, and 16 bytes that each hold the codes 9 and 4.
    /// let bytes = [&f16::from_f32(0.5).to_le_bytes()[..], &[0x49; 16]].concat();
    /// let values = Tensor::from_records(bytes, [1, 32], &Record::Q4_0)?.to_ndarray::<f32>()?;
    /// assert_eq!((values[[0, 0]], values[[0, 16]]), (0.5, -2.0));
    /// # Ok::<(), binsparse::Error>(())
    /// ```
    pub fn from_records(
        buffer: impl Into<Buffer>,
        shape: impl IntoIterator<Item: Integer>,
        record: &Record,
    ) -> Result<Self> {
        let (descriptor, arrays) =
            record.unpack(MemoryArray::shared(DType::U8, buffer), &to_shape(shape)?)?;
        Self::from_arrays(descriptor, arrays)
    }

    /// Wraps a packed buffer, whose elements are codes if there is a `formula`. A compact one is
    /// shared, and any other is repacked once.
    pub fn from_packed(
        buffer: impl Into<Buffer>,
        packing: &Packing,
        formula: Option<Formula<Grid<Buffer>>>,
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
        Self::from_dense(Dense { shape, element_type: dtype, values, formula })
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
