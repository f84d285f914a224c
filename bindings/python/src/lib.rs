//! The native half of `binsparse_rs`: the core's calls, on NumPy's arrays and JSON text.

mod arrays;
mod errors;
mod options;
mod quantizing;
mod runtime;

use std::path::PathBuf;

use binsparse::{Descriptor, EncodeOptions, Error, OpenOptions, Role, Tensor};
use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;
use serde_json::json;

use arrays::Flat;
use errors::raise;
use options::SaveKeywords;
use quantizing::{Block, Meter, scheme};
use runtime::run;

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

    #[getter]
    fn file_version(&self) -> Option<&str> {
        self.0.file_version()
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
        let op = serde_json::from_str(op)
            .map_err(|_| Error::request(format!("{op} needs integers that fit in 64 bits")));
        handle(op.and_then(|op| self.0.view(&op)))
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

    /// With both triangles, since no other library has a `structure`.
    fn encode(&self, py: Python<'_>, format: Option<&str>) -> PyResult<Self> {
        let encode = || {
            let format = format.map(options::format).transpose()?;
            self.0.encode(&EncodeOptions::from(format).with_both_triangles(true))
        };
        run(py, encode).map(Self)
    }

    fn dense<'py>(
        &self,
        py: Python<'py>,
        out: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        arrays::dense(py, &self.0, out)
    }

    fn arrays<'py>(&self, py: Python<'py>) -> PyResult<Vec<Stored<'py>>> {
        let lend = |array: binsparse::StoredArray| {
            Ok((array.name, arrays::numpy_name(array.dtype), arrays::lend(py, array.data)?))
        };
        run(py, || self.0.arrays())?.into_iter().map(lend).collect()
    }

    fn save(&self, py: Python<'_>, path: PathBuf, options: SaveKeywords) -> PyResult<()> {
        run(py, || self.0.save(&path, &options.parse()?))
    }
}

/// An array's name, its NumPy type and its bytes.
type Stored<'py> = (String, &'static str, Bound<'py, PyArray1<u8>>);

#[pyfunction]
fn open(
    py: Python<'_>,
    path: PathBuf,
    group: Option<String>,
    repair: bool,
    follow_links: bool,
    version: Option<String>,
) -> PyResult<Handle> {
    let options = OpenOptions::new().with_follow_links(follow_links).with_repair(repair);
    let options = group.into_iter().fold(options.with_version(version), OpenOptions::with_group);
    run(py, || options.open(path)).map(Handle)
}

/// The diagnostics, as JSON.
#[pyfunction]
fn validate(
    py: Python<'_>,
    path: PathBuf,
    group: Option<String>,
    follow_links: bool,
) -> PyResult<String> {
    let options = OpenOptions::new().with_follow_links(follow_links);
    let options = group.into_iter().fold(options, OpenOptions::with_group);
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

#[pyfunction]
fn from_dense(shape: Vec<u64>, values: Flat, fortran: bool) -> PyResult<Handle> {
    let descriptor = Descriptor::dense(&shape, values.dtype, fortran);
    handle(Tensor::from_parts(descriptor, [("values".into(), values.into())]))
}

#[pymodule(gil_used = true)]
mod _core {
    #[pymodule_export]
    use super::{Handle, Meter, from_bsr, from_coo, from_dense, from_gcxs, open, validate};

    #[pymodule_init]
    fn init(_module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        crate::runtime::quieten_caught_panics();
        Ok(())
    }
}
