//! Tensors on a CUDA device.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use binsparse::{
    CudaLoan, DType, Detail, Error, Gpu, GpuTensor, Resident, Result, Role, Strided, Tensor,
};
use numpy::PyReadonlyArray1;
use pyo3::prelude::*;

use crate::{Handle, arrays::numpy_name, dlpack, errors::raise, runtime::run, view_op};

/// A dense tensor on a device.
#[pyclass(frozen, module = "binsparse_rs._core")]
pub struct DeviceHandle {
    pub tensor: GpuTensor,
    /// Dropped after the tensor, so that its memory is then free.
    buffer: Arc<SharedBuffer>,
    /// Whether another library has been given any of its buffers, and so may write to them.
    is_lent: Arc<AtomicBool>,
}

/// What the views of one buffer have in common.
struct SharedBuffer {
    /// One loan serves all consumers, so the buffer comes back only once.
    loan: OnceLock<Arc<CudaLoan>>,
    /// Set if the buffer is large. One that was lent comes back by itself, and needs no trim.
    large_on: Option<Gpu>,
}

impl Drop for SharedBuffer {
    fn drop(&mut self) {
        drop(self.large_on.take().filter(|_| self.loan.get().is_none()).map(TrimOnDrop));
    }
}

/// Python may make no more tensors for a long time, while PyTorch needs the memory.
struct TrimOnDrop(Gpu);

impl Drop for TrimOnDrop {
    fn drop(&mut self) {
        // A device that fails here also fails the next call, which can report it.
        _ = self.0.trim_cache();
    }
}

impl From<GpuTensor> for DeviceHandle {
    fn from(tensor: GpuTensor) -> Self {
        /// Beside making so many bytes, a look at the pool costs little.
        const LARGE: u64 = 64 << 20;
        let is_large = tensor.shards().iter().any(|shard| shard.handle().size() >= LARGE);
        let large_on = is_large.then(|| tensor.gpu().clone());
        let buffer = Arc::new(SharedBuffer { loan: OnceLock::new(), large_on });
        Self { tensor, buffer, is_lent: Arc::default() }
    }
}

impl DeviceHandle {
    /// If it is `for_lending`, the loan is made now, while CubeCL's thread is awake. Codes are not lent.
    pub fn new(tensor: GpuTensor, for_lending: bool) -> Result<Self> {
        let handle = Self::from(tensor);
        if for_lending && !handle.tensor.is_quantized() {
            handle.lend()?;
        }
        Ok(handle)
    }

    /// A view of the same buffer.
    fn viewed(&self, view: Result<GpuTensor>) -> PyResult<Self> {
        let (buffer, is_lent) = (self.buffer.clone(), self.is_lent.clone());
        Ok(Self { tensor: view.map_err(raise)?, buffer, is_lent })
    }

    /// A tensor that may share some of this one's buffers.
    fn related(&self, tensor: GpuTensor) -> Self {
        Self { is_lent: self.is_lent.clone(), ..tensor.into() }
    }

    /// The buffer of the values, for another library.
    pub fn lend(&self) -> Result<Arc<CudaLoan>> {
        self.is_lent.store(true, Relaxed);
        if let Some(loan) = self.buffer.loan.get() {
            // This fails in a forked process, where the loan means nothing.
            return Gpu::cuda(self.index()).map(|_| loan.clone());
        }
        let loan = self.tensor.gpu().lend(self.tensor.only_shard()?.handle())?;
        Ok(self.buffer.loan.get_or_init(|| Arc::new(loan)).clone())
    }

    /// Does `work` with the tensor's elements, after any writes that another library has queued.
    pub fn read<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&GpuTensor) -> Result<T> + Send,
    ) -> PyResult<T> {
        py.detach(|| self.after_writes().and_then(work)).map_err(raise)
    }

    fn after_writes(&self) -> Result<&GpuTensor> {
        if self.is_lent.load(Relaxed) {
            self.tensor.gpu().synchronize()?;
        }
        Ok(&self.tensor)
    }
}

pub fn role(name: &str) -> Result<Role> {
    let known = Role::ALL.iter().copied().filter(|&role| role != Role::Codes);
    known.clone().find(|role| role.name() == name).ok_or_else(|| {
        let known: Vec<String> = known.map(|role| role.name().into()).collect();
        Error::request(format!("{name:?} is not an operand; they are {}", known.join(", ")))
            .with(Detail::Name { given: name.into(), known })
    })
}

/// The elements, or if several share a byte, the bytes of each row.
fn in_whole_bytes(tensor: &GpuTensor) -> Result<GpuTensor> {
    let per_byte = 8 / tensor.element_type().lane().bits() as u64;
    if per_byte < 2 {
        return Ok(tensor.clone());
    }
    let rows = if tensor.shape().is_empty() { tensor.reshape([1])? } else { tensor.clone() };
    let rows = rows.contiguous()?;
    let shard = rows.only_shard()?;
    let Strided { mut shape, mut strides, offset } = shard.strided().expect("rows have strides");
    let last = shape.len() - 1;
    shape[last] = shape[last].div_ceil(per_byte);
    strides[..last].iter_mut().for_each(|stride| *stride /= per_byte as i64);
    let bytes = Strided { shape, strides, offset };
    GpuTensor::from_strided(rows.gpu(), shard.handle().clone(), DType::U8, &bytes)
}

#[pymethods]
impl DeviceHandle {
    #[getter]
    fn shape(&self) -> Vec<u64> {
        self.tensor.shape().into()
    }

    #[getter]
    fn dtype(&self) -> &'static str {
        numpy_name(self.tensor.dtype())
    }

    #[getter]
    fn element_type(&self) -> &'static str {
        self.tensor.element_type().name()
    }

    #[getter]
    pub fn index(&self) -> usize {
        self.tensor.gpu().cuda_index().expect("the module has no other runtime")
    }

    #[getter]
    fn is_quantized(&self) -> bool {
        self.tensor.is_quantized()
    }

    /// Each operand's name, with its type and its block.
    fn operands(&self) -> Vec<(&'static str, &'static str, Option<Vec<u64>>)> {
        let formula = self.tensor.formula().unwrap_or_default();
        formula
            .operands()
            .map(|(role, it)| (role.name(), it.dtype.name(), it.block.clone()))
            .collect()
    }

    fn tables(&self) -> Vec<(&'static str, Vec<f32>)> {
        let formula = self.tensor.formula().unwrap_or_default();
        formula.tables().map(|(role, table)| (role.name(), table.into())).collect()
    }

    /// The codes, if there is no `name`.
    fn operand(&self, py: Python<'_>, name: Option<&str>) -> PyResult<Self> {
        let role = name.map_or(Ok(Role::Codes), role).map_err(raise)?;
        Ok(self.related(self.read(py, |tensor| in_whole_bytes(&tensor.operand(role)?))?))
    }

    fn view(&self, op: &str) -> PyResult<Self> {
        self.viewed(view_op(op).and_then(|op| self.tensor.view(&op)))
    }

    fn take(&self, axis: i64, positions: PyReadonlyArray1<'_, i64>) -> PyResult<Self> {
        self.viewed(self.tensor.take(axis, positions.as_array().iter().copied()))
    }

    fn contiguous(&self, py: Python<'_>) -> PyResult<Self> {
        Ok(self.related(self.read(py, GpuTensor::contiguous)?))
    }

    fn dequantize(&self, py: Python<'_>, dtype: &str) -> PyResult<Self> {
        self.read(py, |tensor| tensor.dequantize(dtype.parse()?)).map(Self::from)
    }

    fn to_host(&self, py: Python<'_>) -> PyResult<Handle> {
        let download = |tensor: &GpuTensor| match tensor.element_type() {
            // On the host that type is for scales only, so their values come instead.
            DType::F8E8M0 => tensor.dequantize(DType::F32)?.to_dense(),
            _ => tensor.to_dense(),
        };
        run(py, || Tensor::from_dense(download(self.after_writes()?)?)).map(Handle)
    }

    fn dlpack<'py>(
        &self,
        py: Python<'py>,
        stream: Option<&Bound<'py, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(u32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Py<PyAny>> {
        dlpack::export(py, self, (stream, max_version, dl_device), copy)
    }
}

/// A tensor on a device that is still as it was stored.
#[pyclass(frozen, module = "binsparse_rs._core")]
pub struct ResidentHandle {
    resident: Resident,
    _trim: TrimOnDrop,
}

impl ResidentHandle {
    pub fn new(tensor: &Tensor, gpu: Gpu) -> Result<Self> {
        Ok(Self { resident: tensor.upload(&gpu)?, _trim: TrimOnDrop(gpu) })
    }
}

#[pymethods]
impl ResidentHandle {
    /// All rows, or the listed ones. This takes less time than waking another thread would, so it stays on this one.
    fn dense(
        &self,
        py: Python<'_>,
        rows: Option<PyReadonlyArray1<'_, i64>>,
        for_lending: bool,
    ) -> PyResult<DeviceHandle> {
        let (resident, rows) = (&self.resident, rows.map(|rows| rows.as_array().to_vec()));
        let calls = || {
            let dense = rows.map_or_else(|| resident.materialize(), |rows| resident.take(rows))?;
            DeviceHandle::new(dense, for_lending)
        };
        py.detach(|| resident.gpu().together(calls)).map_err(raise)
    }

    /// The pointers, the indices and the values of these rows.
    fn sparse(
        &self,
        py: Python<'_>,
        rows: PyReadonlyArray1<'_, i64>,
    ) -> PyResult<Vec<DeviceHandle>> {
        let rows = rows.as_array().to_vec();
        let calls = || {
            let csr = self.resident.take_sparse(rows)?;
            [csr.pointers, csr.indices, csr.values]
                .map(|array| DeviceHandle::new(array, true))
                .into_iter()
                .collect()
        };
        py.detach(|| self.resident.gpu().together(calls)).map_err(raise)
    }
}

/// Starts a device, unless it is running.
#[pyfunction]
pub fn start_cuda(py: Python<'_>, index: usize) -> PyResult<()> {
    run(py, || Gpu::cuda(index).map(drop))
}

#[pyfunction]
pub fn empty_cache(py: Python<'_>, index: usize) -> PyResult<()> {
    run(py, || Gpu::cuda(index)?.empty_cache())
}
