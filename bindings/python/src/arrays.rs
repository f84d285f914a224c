//! Memory that passes between NumPy and the core without a copy.

use binsparse::{Buffer, DType, Element, Part, Tensor};
use numpy::{
    Complex32, Complex64, PyArray, PyArray1, PyArrayMethods, PyReadonlyArray1, ndarray::ArrayView1,
};
use pyo3::prelude::*;

use crate::{errors::raise, runtime::run_for};

/// The name of the NumPy type that holds elements of `dtype`.
pub fn numpy_name(dtype: DType) -> &'static str {
    match dtype.numpy() {
        DType::Bool => "bool",
        DType::C64 => "complex64",
        DType::C128 => "complex128",
        dtype => dtype.name(),
    }
}

/// The tensor's values in the flat array `out`, or in a new one, which NumPy takes over.
pub fn dense<'py>(
    py: Python<'py>,
    tensor: &Tensor,
    out: Option<Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    fn of<'py, T: Element + numpy::Element>(
        py: Python<'py>,
        tensor: &Tensor,
        out: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let Some(out) = out else {
            let values = run_for(py, tensor, || tensor.to_ndarray::<T>())?;
            return Ok(PyArray::from_owned_array(py, values).into_any());
        };
        let mut borrowed = out.cast::<PyArray1<T>>()?.try_readwrite()?;
        let elements = borrowed.as_slice_mut()?;
        run_for(py, tensor, || tensor.read_into(elements)).map(|()| out)
    }
    let typed = match tensor.dtype().numpy() {
        DType::Bool => of::<bool>,
        DType::I8 => of::<i8>,
        DType::I16 => of::<i16>,
        DType::I32 => of::<i32>,
        DType::I64 => of::<i64>,
        DType::U8 => of::<u8>,
        DType::U16 => of::<u16>,
        DType::U32 => of::<u32>,
        DType::U64 => of::<u64>,
        DType::F16 => of::<half::f16>,
        DType::F64 => of::<f64>,
        DType::C64 => of::<Complex32>,
        DType::C128 => of::<Complex64>,
        _ => of::<f32>,
    };
    typed(py, tensor, out)
}

/// The base of an array that shows the core's bytes.
#[pyclass(frozen, module = "binsparse_rs._core")]
struct Lent(Buffer);

/// The bytes as an array. It must not be `writable` if a tensor may still read them.
pub fn lend(py: Python<'_>, bytes: Buffer, writable: bool) -> PyResult<Bound<'_, PyArray1<u8>>> {
    let base = Bound::new(py, Lent(bytes))?;
    let view = ArrayView1::from(&base.get().0[..]);
    // SAFETY: the array keeps `base` alive, and a buffer's bytes never move.
    let array = unsafe { PyArray1::borrow_from_array(&view, base.clone().into_any()) };
    if !writable {
        array.readwrite().make_nonwriteable();
    }
    Ok(array)
}

/// The bytes of a NumPy array.
struct Shared {
    bytes: *const [u8],
    _array: Py<PyArray1<u8>>,
}

// SAFETY: the bytes are only read, and any thread may drop a `Py`.
unsafe impl Send for Shared {}
// SAFETY: as for `Send`.
unsafe impl Sync for Shared {}

impl AsRef<[u8]> for Shared {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: NumPy neither frees nor resizes an array that is referred to. As with NumPy's own
        // functions, the caller must not write to it while it is read.
        unsafe { &*self.bytes }
    }
}

/// A flat array from Python, given as the name of its type and its bytes.
pub struct Flat {
    /// The type of its elements.
    pub dtype: DType,
    /// How many there are.
    pub len: u64,
    part: Part,
}

impl<'py> FromPyObject<'_, 'py> for Flat {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let (name, array): (String, PyReadonlyArray1<'py, u8>) = object.extract()?;
        let shared = Shared { bytes: array.as_slice()?, _array: (*array).clone().unbind() };
        let dtype: DType = name.parse().map_err(raise)?;
        let len = (shared.bytes.len() * 8 / dtype.bits()) as u64;
        Ok(Self { dtype, len, part: Part::new(dtype, Buffer::from_owner(shared)).map_err(raise)? })
    }
}

impl From<Flat> for Part {
    fn from(flat: Flat) -> Self {
        flat.part
    }
}
