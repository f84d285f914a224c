//! Dense results that stay on the GPU.

use super::{Device, Origin, Tensor};
use crate::{DType, Error, Gpu, GpuTensor, Plan, Resident, Result, gpu::stream::name_the_value};

impl Tensor {
    /// Makes the tensor dense on the GPU, where it stays. A plan that is a view gives strides over
    /// the uploaded values; packed values get rows of whole words; codes keep their operands.
    pub fn to_gpu(&self, gpu: &Gpu) -> Result<GpuTensor> {
        self.queue_on(gpu)?.finished().map_err(|error| self.explain(error))
    }

    /// The same, without the wait for its last kernels.
    pub(crate) fn queue_on(&self, gpu: &Gpu) -> Result<GpuTensor> {
        if let Origin::Quantized(pending) = &*self.origin {
            let codes = pending.upload(gpu)?.materialize()?;
            let view = self.steps.iter().try_fold(codes.clone(), |view, step| view.then(step));
            return match (view, &self.casts[..]) {
                (Ok(view), []) => view.contiguous(),
                (Ok(view), &[dtype @ (DType::F32 | DType::F16 | DType::BF16)]) => {
                    view.dequantize(dtype)
                }
                // Views of several shards, and other casts, start from the codes on the host.
                _ => self.over(Self::from_dense(codes.to_dense()?)?).to_gpu(gpu),
            };
        }
        let plain = !self.is_quantized() && !self.dtype().is_packed();
        if plain
            && let Plan::View { .. } = self.plan()
            && let Some(view) = gpu.upload_view(&self.values(&Device::Cpu)?)?
        {
            return Ok(view);
        }
        gpu.reserve_dense(self.shape(), self.element_type())?;
        let parts = self.parts(&Device::Gpu(gpu.clone()), true)?;
        gpu.load(&parts.elements, parts.formula.as_ref()).map_err(|error| self.explain(error))
    }

    /// The error of a kernel, with the value that it could not convert.
    pub(crate) fn explain(&self, error: Error) -> Error {
        match self.casts.is_empty() {
            true => error,
            false => {
                self.values(&Device::Cpu).map_or_else(|own| own, |all| name_the_value(&all, error))
            }
        }
    }

    /// Reads and checks the stored data that the view needs, and uploads it as it is, still sparse.
    pub fn upload(&self, gpu: &Gpu) -> Result<Resident> {
        match &*self.origin {
            Origin::Quantized(pending) if self.steps.is_empty() && self.casts.is_empty() => {
                pending.upload(gpu)
            }
            _ => {
                let parts = self.parts(&Device::Gpu(gpu.clone()), true)?;
                gpu.upload_parts(&parts.elements, parts.formula.as_ref())
            }
        }
    }
}
