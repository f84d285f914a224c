//! Memory that passes between libraries by DLPack.

use std::ffi::c_void;

use binsparse::{Buffer, DType, Error, Gpu, GpuTensor, Result, Strided};
use dlpark::{
    DlpackFlags, Managed, ManagedTensorBase,
    ffi::{DLDataType, DLDataTypeCode as Code, DLDevice},
    metadata::Dynamic,
    python::{self, DlpackStream, ExportRequest, ImportedDlpack, StreamArg, consumer::stream},
};
use numpy::PyArray1;
use pyo3::{exceptions::PyBufferError, prelude::*};

use crate::{arrays, device::DeviceHandle, errors::raise, runtime::run};

/// DLPack's name for a type, if each element has bytes of its own.
fn data_type(dtype: DType) -> Option<DLDataType> {
    let code = match dtype {
        _ if dtype.bits() < 8 => return None,
        DType::Bool => Code::BOOL,
        DType::BF16 => Code::BFLOAT,
        DType::F8E4M3 => Code::FLOAT8_E4M3FN,
        DType::F8E5M2 => Code::FLOAT8_E5M2,
        DType::F8E8M0 => Code::FLOAT8_E8M0FNU,
        _ if dtype.is_signed_integer() => Code::INT,
        _ if dtype.is_unsigned_integer() => Code::UINT,
        _ if dtype.is_complex() => Code::COMPLEX,
        _ => Code::FLOAT,
    };
    Some(DLDataType::scalar(code, dtype.bits() as u8))
}

/// Where the values lie, if a consumer can use them there. PyTorch takes no negative stride.
fn shareable(tensor: &GpuTensor) -> Option<Strided> {
    let mut at = tensor.only_shard().ok()?.strided().filter(|_| !tensor.is_quantized())?;
    // A stride that is never taken may be anything, but consumers only accept the row-major one.
    let (is_empty, mut row_major) = (at.shape.contains(&0), 1);
    for (stride, &extent) in at.strides.iter_mut().zip(&at.shape).rev() {
        if is_empty || extent == 1 {
            *stride = row_major;
        }
        row_major = row_major.saturating_mul(extent.max(1) as i64);
    }
    at.strides.iter().all(|&stride| stride >= 0).then_some(at)
}

/// What `__dlpack__` is given besides `copy`.
type Wishes<'a, 'py> = (Option<&'a Bound<'py, PyAny>>, Option<(u32, u32)>, Option<(u32, i32)>);

/// A capsule of the tensor's values. All work on them has ended, so any stream may use them at once.
pub fn export<'py>(
    py: Python<'py>,
    handle: &DeviceHandle,
    (stream, max_version, device): Wishes<'_, 'py>,
    copy: Option<bool>,
) -> PyResult<Py<PyAny>> {
    let own = DLDevice::cuda(handle.index() as i32);
    let request = ExportRequest::parse(stream, max_version, device, None)?;
    request.cuda_stream()?;
    let dtype = handle.tensor.dtype();
    let Some(data_type) = data_type(dtype) else {
        return Err(PyBufferError::new_err(format!(
            "DLPack's consumers have no {dtype}; `codes` has its bytes, and `dequantize` its values"
        )));
    };
    let copies = copy == Some(true) || shareable(&handle.tensor).is_none();
    if copies && copy == Some(false) {
        let why = "a quantized tensor, and a view that reverses or picks elements, need a copy";
        return Err(PyBufferError::new_err(why));
    }
    let copy = |tensor: &GpuTensor| match tensor.is_quantized() {
        true => tensor.dequantize(dtype),
        false => tensor.copy(),
    };
    let copied = copies.then(|| handle.read(py, copy)).transpose()?.map(DeviceHandle::from);
    let flags = DlpackFlags::empty();
    let exported = Exported { handle: copied.as_ref().unwrap_or(handle), data_type, device: own };
    request.export_zero_copy(py, own, flags, || exported.managed(py), || exported.managed(py))
}

struct Exported<'a> {
    handle: &'a DeviceHandle,
    data_type: DLDataType,
    device: DLDevice,
}

impl Exported<'_> {
    fn managed<M: ManagedTensorBase>(&self, py: Python<'_>) -> PyResult<Managed<M>> {
        let Self { handle, data_type, device } = self;
        let loan = py.detach(|| handle.lend()).map_err(raise)?;
        let at = shareable(&handle.tensor).expect("a copy has rows");
        let first = loan.address() + at.offset * data_type.element_size() as u64;
        let shape: Vec<i64> = at.shape.iter().map(|&extent| extent as i64).collect();
        let managed = Dynamic::new(&shape[..], &at.strides[..]).initialize_as::<M>(loan);
        let mut managed = managed.map_err(|error| PyBufferError::new_err(error.to_string()))?;
        managed.set_data(first as *mut c_void).set_dtype(*data_type).set_device(*device);
        // SAFETY: the strides lie within the buffer, which the loan keeps until the deleter runs.
        Ok(unsafe { managed.finish() })
    }
}

/// Another library's array, which lives until this is dropped.
struct Foreign {
    _owner: ImportedDlpack,
    dtype: DType,
    /// The bytes from its lowest element to its highest.
    span: *const [u8],
    /// Where its elements lie in those.
    at: Strided,
}

// SAFETY: the memory is only read, and DLPack lets any thread call a deleter.
unsafe impl Send for Foreign {}
// SAFETY: as for `Send`.
unsafe impl Sync for Foreign {}

impl Foreign {
    fn new(owner: ImportedDlpack) -> Result<Self> {
        let array = owner.validate().map_err(|error| Error::request(error.to_string()))?;
        let found = array.dtype();
        let is_found = |dtype: &DType| data_type(*dtype).is_some_and(|own| own.matches(found));
        let dtype = DType::ALL.iter().copied().find(is_found).ok_or_else(|| {
            let DLDataType { code: Code(code), bits, .. } = found;
            Error::request(format!("a tensor cannot hold DLPack's type {code} of {bits} bits"))
        })?;
        let strides = array.strides_or_compact().map_err(|it| Error::request(it.to_string()))?;
        // CuPy divides a negative stride by the element's size as if it were unsigned.
        let size = found.element_size() as i64;
        let strides = Vec::from_iter(strides.iter().map(|stride| stride.wrapping_mul(size) / size));
        let reaches = array.shape().iter().zip(&strides).map(|(n, stride)| (n - 1) * stride);
        let (lowest, highest) = match array.num_elements() {
            0 => (0, -1),
            _ => reaches.fold((0, 0), |(low, high), by| (low + by.min(0), high + by.max(0))),
        };
        let start = array.byte_offset() as i64 + lowest * size;
        let start = array.data_ptr().cast::<u8>().wrapping_offset(start as isize);
        let span = std::ptr::slice_from_raw_parts(start, ((highest - lowest + 1) * size) as usize);
        let shape = array.shape().iter().map(|&extent| extent as u64).collect();
        let at = Strided { shape, strides, offset: -lowest as u64 };
        Ok(Self { _owner: owner, dtype, span, at })
    }
}

/// A [`Foreign`] array in the host's memory.
struct OnHost(Foreign);

impl AsRef<[u8]> for OnHost {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the owner keeps the bytes. As with NumPy's arrays, the caller must not write to
        // them while they are read.
        if self.0.span.is_empty() { &[] } else { unsafe { &*self.0.span } }
    }
}

/// The name of a type, some bytes, and the shape, strides and offset of its elements in them.
type HostArray<'py> = (&'static str, Bound<'py, PyArray1<u8>>, Vec<u64>, Vec<i64>, u64);

/// An array in the host's memory, without a copy.
#[pyfunction]
pub fn host_from_dlpack<'py>(array: Bound<'py, PyAny>) -> PyResult<HostArray<'py>> {
    let foreign = Foreign::new(python::from_dlpack(array.as_borrowed(), None, None)?);
    let foreign = foreign.map_err(raise)?;
    let (name, Strided { shape, strides, offset }) = (foreign.dtype.name(), foreign.at.clone());
    let bytes = arrays::lend(array.py(), Buffer::from_owner(OnHost(foreign)), false)?;
    Ok((name, bytes, shape, strides, offset))
}

/// The stream on which [`Gpu::copy_from_cuda`] reads.
struct LegacyStream;

// SAFETY: the legacy default stream always exists.
unsafe impl DlpackStream for LegacyStream {
    fn as_python_arg(&self, _: Python<'_>, _: DLDevice) -> PyResult<StreamArg> {
        Ok(stream::cuda(std::ptr::null_mut()))
    }
}

/// A copy of an array on the CUDA device with this index.
#[pyfunction]
pub fn cuda_from_dlpack(array: Bound<'_, PyAny>, index: usize) -> PyResult<DeviceHandle> {
    let foreign =
        Foreign::new(python::from_dlpack(array.as_borrowed(), Some(&LegacyStream), None)?);
    let foreign = &foreign.map_err(raise)?;
    let copy = || {
        let (gpu, span) = (Gpu::cuda(index)?, foreign.span);
        // SAFETY: `foreign` keeps the bytes, and its producer has said that they are on this device.
        let handle = unsafe { gpu.copy_from_cuda(span.addr() as u64, span.len() as u64) }?;
        let tensor = GpuTensor::from_strided(&gpu, handle, foreign.dtype, &foreign.at)?;
        // A column of a matrix comes with all that lies between its elements, which is not kept.
        let own = foreign.dtype.checked_bytes(foreign.at.shape.iter().product());
        if own.is_some_and(|own| own < span.len() as u64 / 2) { tensor.copy() } else { Ok(tensor) }
    };
    run(array.py(), copy).map(DeviceHandle::from)
}
