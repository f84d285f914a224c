//! An epoch of minibatches.

use std::sync::{Mutex, MutexGuard};

use binsparse::{BatchOptions, Batches};
use numpy::PyArray1;
use pyo3::prelude::*;

use crate::{Handle, errors::raise};

/// Python's `BatchOptions`.
#[derive(FromPyObject)]
pub struct Keywords {
    size: u64,
    seed: Option<u64>,
    rank: u64,
    world_size: u64,
    buffer: Option<u64>,
}

impl Keywords {
    pub fn parse(&self) -> BatchOptions {
        let mut options = BatchOptions::new(self.size).with_rank(self.rank, self.world_size);
        (options.seed, options.buffer) = (self.seed, self.buffer.unwrap_or(options.buffer));
        options
    }
}

#[pyclass(frozen, module = "binsparse_rs._core")]
pub struct BatchesHandle(Mutex<Batches>);

impl From<Batches> for BatchesHandle {
    fn from(batches: Batches) -> Self {
        Self(batches.into())
    }
}

impl BatchesHandle {
    fn batches(&self) -> MutexGuard<'_, Batches> {
        self.0.lock().expect("an earlier batch has panicked")
    }
}

#[pymethods]
impl BatchesHandle {
    fn __len__(&self, py: Python<'_>) -> usize {
        py.detach(|| self.batches().len())
    }

    fn next<'py>(&self, py: Python<'py>) -> PyResult<Option<(Handle, Bound<'py, PyArray1<i64>>)>> {
        let batch = py.detach(|| self.batches().next()).transpose().map_err(raise)?;
        Ok(batch.map(|batch| {
            (
                Handle(batch.values),
                PyArray1::from_iter(py, batch.rows.iter().map(|&row| row as i64)),
            )
        }))
    }
}
