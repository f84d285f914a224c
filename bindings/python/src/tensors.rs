//! Many named tensors.

use std::path::PathBuf;

use binsparse::{Gpu, Tensors};
use pyo3::prelude::*;
use serde_json::json;

use crate::{
    Handle,
    device::DeviceHandle,
    errors::raise,
    for_torch,
    options::{OpenKeywords, SaveKeywords},
    runtime::run,
};

#[pyclass(frozen, module = "binsparse_rs._core")]
pub struct ManyHandle(Tensors);

#[pymethods]
impl ManyHandle {
    #[new]
    fn new() -> Self {
        Self(Tensors::new())
    }

    fn names(&self) -> Vec<&str> {
        self.0.names().collect()
    }

    #[getter]
    fn file_version(&self) -> Option<&str> {
        self.0.file_version()
    }

    fn metadata(&self) -> Vec<(String, String)> {
        self.0.metadata()
    }

    fn get(&self, py: Python<'_>, name: &str) -> PyResult<Handle> {
        run(py, || self.0.get(name)).map(Handle)
    }

    /// The listings, as JSON.
    fn describe(&self, py: Python<'_>) -> PyResult<String> {
        run(py, || Ok(json!(self.0.list()?).to_string()))
    }

    fn filter(&self, globs: Vec<String>) -> PyResult<Self> {
        self.0.filter(&globs).map(Self).map_err(raise)
    }

    /// The same file's tensors with these in their places, or after them.
    fn with_tensors(&self, tensors: Vec<(String, PyRef<'_, Handle>)>) -> Self {
        let mut all = self.0.clone();
        tensors.into_iter().for_each(|(name, handle)| all.insert(name, handle.0.clone()));
        Self(all)
    }

    /// Each tensor as [`Handle::for_torch`] gives it, on a device and ready to be lent.
    fn to_torch(
        &self,
        py: Python<'_>,
        index: usize,
        floats: Option<&str>,
    ) -> PyResult<Vec<DeviceHandle>> {
        run(py, || {
            let (gpu, floats) = (Gpu::cuda(index)?, floats.map(str::parse).transpose()?);
            let all =
                self.0.map(&[""; 0], move |_, tensor| for_torch(tensor, floats))?.to_gpu(&gpu)?;
            gpu.together(|| all.into_iter().map(|one| DeviceHandle::new(one, true)).collect())
        })
    }

    fn save(&self, py: Python<'_>, path: PathBuf, options: SaveKeywords) -> PyResult<()> {
        run(py, || self.0.save(&path, &options.parse()?))
    }
}

#[pyfunction]
pub fn open_all(py: Python<'_>, path: PathBuf, options: OpenKeywords) -> PyResult<ManyHandle> {
    run(py, || options.parse().open_all(path)).map(ManyHandle)
}
