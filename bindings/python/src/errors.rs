//! The core's errors as exceptions, with their values.

use binsparse::{Detail, Error, Number};
use pyo3::{
    IntoPyObjectExt,
    exceptions::PyOSError,
    import_exception,
    prelude::*,
    types::{PyComplex, PyDict},
};
use serde_json::json;

import_exception!(binsparse_rs._errors, ChangedError);
import_exception!(binsparse_rs._errors, DeviceError);
import_exception!(binsparse_rs._errors, InvalidError);
import_exception!(binsparse_rs._errors, RequestError);
import_exception!(binsparse_rs._errors, TooLargeError);

/// The exception for an error of the core.
pub fn raise(error: Error) -> PyErr {
    Python::attach(|py| exception(py, error).unwrap_or_else(|failure| failure))
}

fn exception(py: Python<'_>, error: Error) -> PyResult<PyErr> {
    // A keyword has the name of the core's field.
    let message = error.describe(|name| format!("`{name}=`"));
    let details = details(py, &error)?.unbind();
    let is_of_device = matches!(error.detail(), Some(Detail::DeviceTooSmall { .. }));
    Ok(match error {
        _ if is_of_device => DeviceError::new_err((message, details)),
        Error::Invalid(faults) => InvalidError::new_err((message, json!(*faults).to_string())),
        Error::TooLarge(_) => TooLargeError::new_err((message, details)),
        Error::Device(_) => DeviceError::new_err((message, details)),
        Error::Changed { .. } => ChangedError::new_err((message, details)),
        Error::Io { path, source } => match source.raw_os_error() {
            // From the number, Python picks the subclass, such as `FileNotFoundError`.
            Some(code) if cfg!(unix) => {
                PyOSError::new_err((code, source.kind().to_string(), path.into_os_string()))
            }
            _ => std::io::Error::new(source.kind(), message).into(),
        },
        _ => RequestError::new_err((message, details)),
    })
}

fn details<'py>(py: Python<'py>, error: &Error) -> PyResult<Bound<'py, PyDict>> {
    let details = PyDict::new(py);
    macro_rules! set {
        ($($key:ident = $value:expr),*) => {{ $(details.set_item(stringify!($key), $value)?;)* }};
    }
    if let Error::Changed { path } = error {
        set!(path = path.as_os_str());
    }
    match error.detail() {
        Some(Detail::Space { needed, available }) => set!(needed = needed, available = available),
        Some(Detail::Limit { found, limit }) => set!(found = found, limit = limit),
        Some(Detail::Value { value, dtype }) => {
            set!(value = number(py, *value)?, dtype = dtype.name())
        }
        Some(Detail::Type { expected, found }) => {
            set!(expected = expected.name(), found = found.name())
        }
        Some(Detail::Axis { axis, rank }) => set!(axis = axis, rank = rank),
        Some(Detail::Index { axis, index, extent }) => {
            set!(axis = axis, index = index, extent = extent)
        }
        Some(Detail::Shape { shape }) => set!(shape = shape),
        Some(Detail::Name { given, known }) => set!(given = given, known = known),
        Some(Detail::Option { name }) => set!(option = name),
        Some(Detail::NoDevice) => set!(cause = "absent"),
        Some(Detail::NoCompiler { cuda }) => set!(cause = "nvrtc", cuda = cuda),
        Some(Detail::DeviceTooSmall { needed, memory }) => {
            set!(needed = needed, available = memory)
        }
        Some(Detail::DeviceFull) => set!(cause = "memory"),
        Some(Detail::DeviceLost) => set!(cause = "lost"),
        _ => {}
    }
    Ok(details)
}

/// The number as Python's `int`, `float` or `complex`.
pub fn number(py: Python<'_>, number: Number) -> PyResult<Bound<'_, PyAny>> {
    match number {
        Number::Integer(integer) => integer.into_bound_py_any(py),
        Number::Real(real) => real.into_bound_py_any(py),
        Number::Complex(real, imaginary) => {
            Ok(PyComplex::from_doubles(py, real, imaginary).into_any())
        }
    }
}
