//! Burn's buffers, shapes and strides in this library's terms, and the reverse.

use binsparse::{DType, Gpu, GpuTensor, Result, Strided, cubecl::server::Handle};
use burn_backend::Shape;
use burn_cubecl::tensor::CubeTensor;

pub fn burn_shape(shape: &[u64]) -> Shape {
    shape.iter().map(|&extent| extent as usize).collect::<Vec<_>>().into()
}

pub fn strided(tensor: &CubeTensor) -> Strided {
    Strided {
        shape: tensor.meta.shape().iter().map(|&extent| extent as u64).collect(),
        strides: tensor.meta.strides().iter().map(|&stride| stride as i64).collect(),
        offset: 0,
    }
}

/// The tensor's buffer up to the end of its last word, as kernels read and write whole words.
/// CubeCL pads every part of an allocation further than that.
pub fn words(tensor: &CubeTensor) -> Handle {
    let (mut handle, used) = (tensor.handle.clone(), tensor.handle.size_in_used());
    if used == 0 {
        return tensor.client.empty(4);
    }
    let missing = used.next_multiple_of(4) - used;
    handle.offset_end = handle.offset_end.map(|spare| spare.saturating_sub(missing));
    handle
}

/// The tensor's elements, read as `dtype`.
pub fn view(gpu: &Gpu, tensor: &CubeTensor, dtype: DType) -> Result<GpuTensor> {
    GpuTensor::from_strided(gpu, words(tensor), dtype, &strided(tensor))
}
