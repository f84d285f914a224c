//! The native half of `binsparse_rs`: the core's calls, on NumPy's arrays and JSON text.

mod arrays;
mod batches;
mod device;
mod dlpack;
mod errors;
mod options;
mod packed;
mod quantizing;
mod runtime;
mod tensors;

use std::path::PathBuf;

use binsparse::{
    DType, Descriptor, Device, EncodeOptions, Error, Gpu, Level, Role, Tensor, ViewOp,
};
use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;
use serde_json::json;

use arrays::Flat;
use device::{DeviceHandle, ResidentHandle};
use errors::raise;
use options::{OpenKeywords, SaveKeywords};
use quantizing::{Block, Meter, scheme};
use runtime::{run, run_for};

/// A tensor of the core.
#[pyclass(frozen, module = "binsparse_rs._core")]
struct Handle(Tensor);

/// The keys that an export needs, spelt the same for named and custom formats. To write and parse the
/// descriptor's JSON would be a tenth of a minibatch's time.
#[derive(IntoPyObject)]
struct StoredLayout {
    levels: Vec<String>,
    storage_shape: Vec<u64>,
    split_dims: Option<Vec<Vec<u64>>>,
    combine_dims: Option<Vec<Vec<usize>>>,
    transpose: Option<Vec<usize>>,
    reshapes: bool,
    stored_values: u64,
    has_fill: bool,
}

fn handle(tensor: binsparse::Result<Tensor>) -> PyResult<Handle> {
    tensor.map(Handle).map_err(raise)
}

fn for_torch(tensor: Tensor, floats: Option<DType>) -> binsparse::Result<Tensor> {
    let own = tensor.dtype();
    let tensor = match floats.filter(|_| !own.is_whole() && !own.is_complex()) {
        Some(dtype) => tensor.astype(dtype)?,
        None => tensor,
    };
    // A needless cast would hide that the values are sums that overflow.
    match tensor.dtype() {
        dtype if dtype.is_packed() || tensor.is_quantized() => tensor.astype(dtype.numpy()),
        _ => Ok(tensor),
    }
}

fn view_op(json: &str) -> binsparse::Result<ViewOp> {
    serde_json::from_str(json)
        .map_err(|_| Error::request(format!("{json} needs integers that fit in 64 bits")))
}

#[pymethods]
impl Handle {
    #[getter]
    fn shape(&self) -> Vec<u64> {
        self.0.shape().into()
    }

    #[getter]
    fn dtype(&self) -> &'static str {
        arrays::numpy_name(self.0.dtype())
    }

    #[getter]
    fn element_type(&self) -> &'static str {
        self.0.element_type().name()
    }

    #[getter]
    fn is_quantized(&self) -> bool {
        self.0.is_quantized()
    }

    #[getter]
    fn descriptor(&self) -> String {
        self.0.descriptor().to_text()
    }

    #[getter]
    fn layout(&self) -> StoredLayout {
        let own = self.0.descriptor();
        StoredLayout {
            levels: own.levels.iter().map(|level| format!("{level:?}")).collect(),
            storage_shape: own.storage_shape.clone(),
            split_dims: own.split_dims.clone(),
            combine_dims: own.combine_dims.clone(),
            transpose: own.transpose.clone(),
            reshapes: own.reshapes(),
            stored_values: own.stored_values,
            has_fill: own.fill.is_some(),
        }
    }

    #[getter]
    fn file_version(&self) -> Option<&str> {
        self.0.file_version()
    }

    #[getter]
    fn holds_whole_arrays(&self) -> bool {
        self.0.holds_whole_arrays()
    }

    fn nnz(&self, py: Python<'_>) -> PyResult<u128> {
        run(py, || self.0.nnz())
    }

    fn fill_value<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        errors::number(py, run(py, || self.0.fill_value())?)
    }

    fn chunks(&self) -> Vec<u64> {
        self.0.chunks()
    }

    fn take(&self, axis: i64, positions: PyReadonlyArray1<'_, i64>) -> PyResult<Self> {
        handle(self.0.take(axis, positions.as_array().iter().copied()))
    }

    fn view(&self, op: &str) -> PyResult<Self> {
        handle(view_op(op).and_then(|op| self.0.view(&op)))
    }

    fn astype(&self, dtype: &str) -> PyResult<Self> {
        handle(dtype.parse().and_then(|dtype| self.0.astype(dtype)))
    }

    #[pyo3(signature = (codes, block, scale_type, meter=None))]
    fn quantize(
        &self,
        codes: &str,
        block: Option<Block>,
        scale_type: Option<&str>,
        meter: Option<&Meter>,
    ) -> PyResult<Self> {
        handle(scheme(codes, block, scale_type, meter).and_then(|scheme| self.0.quantize(scheme)))
    }

    fn scale_block(&self, py: Python<'_>) -> PyResult<Option<Vec<u64>>> {
        let formula = run(py, || self.0.formula())?.unwrap_or_default();
        Ok(formula.get(Role::Scales).map(|scales| scales.block.clone().unwrap_or(self.shape())))
    }

    /// The values in a type that PyTorch has. Floats and codes become `floats`, if that is given.
    fn for_torch(&self, floats: Option<&str>) -> PyResult<Self> {
        handle(
            floats.map(str::parse).transpose().and_then(|floats| for_torch(self.0.clone(), floats)),
        )
    }

    /// With both triangles, since no other library has a `structure`. Also says whether the arrays are
    /// new, so that no other tensor has them.
    fn encode(&self, py: Python<'_>, format: Option<&str>) -> PyResult<(Self, bool)> {
        let encode = || {
            let format = format.map(options::format).transpose()?;
            self.0.encode(&EncodeOptions::from(format).with_both_triangles(true))
        };
        let encoded = run_for(py, &self.0, encode)?;
        let is_new = !std::ptr::eq(encoded.descriptor(), self.0.descriptor());
        Ok((Self(encoded), is_new))
    }

    /// The new pointers, indices and values of a view of CSR, if SciPy can take them just as they are.
    /// An export that decides this in Python takes a quarter longer for a small batch of rows.
    fn scipy_csr<'py>(&self, py: Python<'py>) -> PyResult<Option<Vec<Stored<'py>>>> {
        let suits = |tensor: &Tensor| {
            let own = tensor.descriptor();
            (own.format, own.iso, own.fill) == (Some("CSR"), false, None)
                && own.index_types.iter().all(|(_, dtype)| *dtype == DType::I32)
                && matches!(tensor.shape(), [..=0x7fff_ffff, ..=0x7fff_ffff])
                && matches!(tensor.dtype(), DType::F32 | DType::F64 | DType::I32 | DType::I64)
                && !tensor.is_quantized()
        };
        let encoded = suits(&self.0).then(|| self.encode(py, None)).transpose()?;
        let new = encoded.filter(|(encoded, is_new)| *is_new && suits(&encoded.0));
        new.map(|(encoded, _)| encoded.arrays(py, true)).transpose()
    }

    fn dense<'py>(
        &self,
        py: Python<'py>,
        out: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        arrays::dense(py, &self.0, out)
    }

    /// The elements' bytes, in a new array.
    fn dense_bytes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyArray1<u8>>> {
        arrays::lend(py, run_for(py, &self.0, || self.0.to_dense(&Device::Cpu))?.values, true)
    }

    fn to_device(&self, py: Python<'_>, index: usize, for_lending: bool) -> PyResult<DeviceHandle> {
        run(py, || DeviceHandle::new(self.0.to_gpu(&Gpu::cuda(index)?)?.contiguous()?, for_lending))
    }

    fn batches(&self, options: batches::Keywords) -> PyResult<batches::BatchesHandle> {
        self.0.batches(&options.parse()).map(Into::into).map_err(raise)
    }

    fn upload(&self, py: Python<'_>, index: usize) -> PyResult<ResidentHandle> {
        run(py, || ResidentHandle::new(&self.0, Gpu::cuda(index)?))
    }

    /// They are `writable` only for a caller who has the last use of this handle.
    fn arrays<'py>(&self, py: Python<'py>, writable: bool) -> PyResult<Vec<Stored<'py>>> {
        let lend = |array: binsparse::StoredArray| {
            Ok((array.name, array.dtype.name(), arrays::lend(py, array.data, writable)?))
        };
        // Such arrays are new, and so in memory and checked.
        let arrays =
            if writable { self.0.arrays().map_err(raise) } else { run(py, || self.0.arrays()) };
        arrays?.into_iter().map(lend).collect()
    }

    fn save(&self, py: Python<'_>, path: PathBuf, options: SaveKeywords) -> PyResult<()> {
        run(py, || self.0.save(&path, &options.parse()?))
    }
}

/// An array's name, its type and its bytes.
type Stored<'py> = (String, &'static str, Bound<'py, PyArray1<u8>>);

#[pyfunction]
fn open(py: Python<'_>, path: PathBuf, options: OpenKeywords) -> PyResult<Handle> {
    run(py, || options.parse().open(path)).map(Handle)
}

/// The diagnostics, as JSON.
#[pyfunction]
fn validate(py: Python<'_>, path: PathBuf, options: OpenKeywords) -> PyResult<String> {
    let options = options.parse();
    run(py, || match options.validate(path).map(|valid| valid.warnings) {
        Ok(diagnostics) | Err(Error::Invalid(diagnostics)) => Ok(json!(*diagnostics).to_string()),
        Err(error) => Err(error),
    })
}

#[pyfunction]
fn from_bsr(
    py: Python<'_>,
    shape: [u64; 2],
    block: [u64; 2],
    pointers: Flat,
    indices: Flat,
    values: Flat,
) -> PyResult<Handle> {
    run(py, || Tensor::from_bsr(shape, block, pointers, indices, values)).map(Handle)
}

#[pyfunction]
fn from_gcxs(
    py: Python<'_>,
    shape: Vec<u64>,
    axes: Vec<usize>,
    pointers: Flat,
    indices: Flat,
    values: Flat,
    fill: Option<Flat>,
) -> PyResult<Handle> {
    let fill = fill.map(Into::into);
    run(py, || Tensor::from_gcxs(&shape, &axes, pointers, indices, values, fill)).map(Handle)
}

#[pyfunction]
fn from_coo(
    py: Python<'_>,
    shape: Vec<u64>,
    coordinates: Vec<Flat>,
    values: Flat,
    fill: Option<Flat>,
) -> PyResult<Handle> {
    run(py, || Tensor::from_coo(&shape, coordinates, values, fill.map(Into::into))).map(Handle)
}

/// One sparse level between two dense ones, each of these `ranks`, and dimensions to `combine`.
#[pyfunction]
fn from_levels(
    py: Python<'_>,
    shapes: [Vec<u64>; 2],
    ranks: [usize; 3],
    combine: Option<Vec<Vec<usize>>>,
    indices: Vec<Flat>,
    values: Flat,
) -> PyResult<Handle> {
    let ([shape, storage_shape], [outer, sparse, inner]) = (shapes, ranks);
    let levels = [Level::Dense(outer), Level::Sparse(sparse), Level::Dense(inner)];
    let levels =
        levels.into_iter().zip(ranks).filter(|(_, rank)| *rank > 0).map(|(level, _)| level);
    let mut descriptor = Descriptor::new(shape, levels.collect(), values.dtype, values.len);
    (descriptor.storage_shape, descriptor.combine_dims) = (storage_shape, combine);
    let mut arrays = vec![("values".into(), values.into())];
    for ((name, dtype), array) in descriptor.index_types.iter_mut().zip(indices) {
        *dtype = array.dtype;
        arrays.push((name.clone(), array.into()));
    }
    run(py, || Tensor::from_parts(descriptor, arrays)?.repaired()).map(Handle)
}

/// The inverse of a handle's `descriptor` and `arrays`.
#[pyfunction]
fn from_parts(descriptor: &str, arrays: Vec<(String, Flat)>) -> PyResult<Handle> {
    let arrays = arrays.into_iter().map(|(name, array)| (name, array.into()));
    handle(Descriptor::from_json(descriptor).and_then(|(read, _)| Tensor::from_parts(read, arrays)))
}

#[pyfunction]
fn from_dense(shape: Vec<u64>, values: Flat, fortran: bool) -> PyResult<Handle> {
    let descriptor = Descriptor::dense(&shape, values.dtype, fortran);
    handle(Tensor::from_parts(descriptor, [("values".into(), values.into())]))
}

#[pymodule(gil_used = true)]
mod _core {
    #[pymodule_export]
    use super::{
        Handle, Meter,
        batches::BatchesHandle,
        device::{DeviceHandle, ResidentHandle, empty_cache, start_cuda},
        dlpack::{cuda_from_dlpack, host_from_dlpack},
        from_bsr, from_coo, from_dense, from_gcxs, from_levels, from_parts, open,
        packed::{cuda_from_packed, host_from_packed},
        tensors::{ManyHandle, open_all},
        validate,
    };

    #[pymodule_init]
    fn init(module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        crate::runtime::quieten_caught_panics();
        pyo3::types::PyModuleMethods::add(module, "__version__", env!("CARGO_PKG_VERSION"))
    }
}
