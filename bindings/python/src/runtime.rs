//! Runs the core without the GIL, and turns its errors into exceptions.

use std::{process, sync::Mutex};

use binsparse::Error;
use pyo3::{exceptions::PyOSError, import_exception, prelude::*};
use rayon::{ThreadPool, ThreadPoolBuilder};
use serde_json::json;

import_exception!(binsparse_rs._errors, InvalidError);
import_exception!(binsparse_rs._errors, RequestError);
import_exception!(binsparse_rs._errors, TooLargeError);

/// Does `work` on all cores while other Python threads run.
pub fn run<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> binsparse::Result<T> + Send,
) -> PyResult<T> {
    let pool = pool(py)?;
    py.detach(|| pool.install(work)).map_err(raise)
}

/// This process's threads. A forked child has none of its parent's, so it starts its own.
fn pool(_gil: Python<'_>) -> PyResult<&'static ThreadPool> {
    // Locked only under the GIL, which whoever forks holds too.
    static POOL: Mutex<Option<(u32, &ThreadPool)>> = Mutex::new(None);
    let mut current = POOL.lock().expect("nothing panics under this lock");
    if let Some((_, pool)) = current.filter(|&(owner, _)| owner == process::id()) {
        return Ok(pool);
    }
    let pool = ThreadPoolBuilder::new()
        .build()
        .map_err(|error| PyOSError::new_err(format!("cannot start threads: {error}")))?;
    Ok(current.insert((process::id(), Box::leak(Box::new(pool)))).1)
}

/// The exception for an error of the core.
pub fn raise(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::Invalid(faults) => InvalidError::new_err((message, json!(*faults).to_string())),
        Error::TooLarge(_) => TooLargeError::new_err(message),
        Error::Io { path, source } => match source.raw_os_error() {
            // From the number, Python picks the subclass, such as `FileNotFoundError`.
            Some(code) if cfg!(unix) => {
                PyOSError::new_err((code, source.kind().to_string(), path.into_os_string()))
            }
            _ => std::io::Error::new(source.kind(), message).into(),
        },
        _ => RequestError::new_err(message),
    }
}
