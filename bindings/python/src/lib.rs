//! The native half of `binsparse_rs`: the core's calls, on NumPy's arrays and JSON text.

mod arrays;
mod runtime;

use std::path::PathBuf;

use binsparse::{
    DType, Descriptor, EncodeOptions, Error, Format, SaveOptions, Scheme, StoreOptions, Tensor,
    WriteOptions,
};
use numpy::PyArray1;
use pyo3::prelude::*;
use serde_json::json;

use arrays::Flat;
use runtime::{raise, run};

/// A tensor of the core.
#[pyclass(frozen, module = "binsparse_rs._core")]
struct Handle(Tensor);

fn handle(tensor: binsparse::Result<Tensor>) -> PyResult<Handle> {
    tensor.map(Handle).map_err(raise)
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
    fn descriptor(&self) -> String {
        self.0.descriptor().to_text()
    }

    /// The stored layout, spelt the same for named and custom formats.
    #[getter]
    fn layout(&self) -> String {
        let Descriptor { levels, storage_shape, split_dims, combine_dims, transpose, .. } =
            self.0.descriptor();
        let levels: Vec<_> = levels.iter().map(|level| format!("{level:?}")).collect();
        json!({
            "levels": levels,
            "storage_shape": storage_shape,
            "split_dims": split_dims,
            "combine_dims": combine_dims,
            "transpose": transpose,
        })
        .to_string()
    }

    fn view(&self, op: &str) -> PyResult<Self> {
        let op = serde_json::from_str(op)
            .map_err(|_| Error::request(format!("{op} needs integers that fit in 64 bits")));
        handle(op.and_then(|op| self.0.view(&op)))
    }

    fn astype(&self, dtype: &str) -> PyResult<Self> {
        handle(dtype.parse().and_then(|dtype| self.0.astype(dtype)))
    }

    fn quantize(&self, codes: &str, block: Option<Vec<u64>>, scale_type: &str) -> PyResult<Self> {
        let scheme =
            || Ok(Scheme { codes: codes.parse()?, block, scale_type: scale_type.parse()? });
        handle(scheme().and_then(|scheme| self.0.quantize(scheme)))
    }

    /// Here `coo` is a list of entries at any rank.
    fn encode(&self, py: Python<'_>, format: Option<&str>) -> PyResult<Self> {
        let format = match format {
            Some(name) if name.eq_ignore_ascii_case("coo") => Some(self.entry_list()),
            name => name.map(str::parse).transpose().map_err(raise)?,
        };
        run(py, || self.0.encode(&EncodeOptions { format, ..Default::default() })).map(Self)
    }

    fn dense<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        arrays::dense(py, &self.0)
    }

    fn arrays<'py>(&self, py: Python<'py>) -> PyResult<Vec<Stored<'py>>> {
        let lend = |array: binsparse::StoredArray| {
            Ok((array.name, arrays::numpy_name(array.dtype), arrays::lend(py, array.data)?))
        };
        run(py, || self.0.arrays())?.into_iter().map(lend).collect()
    }

    fn save(
        &self,
        py: Python<'_>,
        path: PathBuf,
        group: Option<String>,
        compress: Option<u8>,
    ) -> PyResult<()> {
        let container = WriteOptions { group, compress };
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        let plain = container == WriteOptions::default();
        run(py, || match plain && (extension == "npy" || extension == "safetensors") {
            true => self.0.save_dense(&path, &SaveOptions::default()),
            false => self.0.save(&path, &StoreOptions { container, ..Default::default() }),
        })
    }
}

/// An array's name, its NumPy type and its bytes.
type Stored<'py> = (String, &'static str, Bound<'py, PyArray1<u8>>);

impl Handle {
    fn entry_list(&self) -> Format {
        let (shape, source) = (self.0.shape(), self.0.descriptor());
        let mut model = Descriptor::coo(shape, DType::F32, 0);
        if let Some(name) = model.format {
            return Format::Named(name);
        }
        if model.levels == source.levels && model.storage_shape == source.storage_shape {
            model.index_types = source.index_types.clone();
        }
        Format::Like(Box::new(model))
    }
}

#[pyfunction]
fn open(py: Python<'_>, path: PathBuf, group: Option<&str>) -> PyResult<Handle> {
    run(py, || binsparse::open_group(path, group)).map(Handle)
}

/// The diagnostics, as JSON.
#[pyfunction]
fn validate(py: Python<'_>, path: PathBuf, group: Option<&str>) -> PyResult<String> {
    run(py, || match binsparse::validate(path, group).map(|valid| valid.warnings) {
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

#[pyfunction]
fn from_dense(shape: Vec<u64>, values: Flat, fortran: bool) -> PyResult<Handle> {
    let descriptor = Descriptor::dense(&shape, values.dtype, fortran);
    handle(Tensor::from_parts(descriptor, [("values".into(), values.into())]))
}

#[pymodule(gil_used = true)]
mod _core {
    #[pymodule_export]
    use super::{Handle, from_bsr, from_coo, from_dense, from_gcxs, open, validate};
}
