//! The choice between the CPU and a GPU, for a result that is wanted on the host.

use std::ops::Range;

use super::Quantized;
use crate::{
    Buffer, Dense, Result, ScaleGrid, cpu,
    layout::{extents, grid_shape},
    plan::Gather,
};

/// Where a tensor is made dense.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub enum Device {
    /// All cores.
    #[default]
    Cpu,
    /// A GPU, from which the result is read back.
    #[cfg(feature = "gpu")]
    Gpu(crate::Gpu),
}

impl Device {
    /// Gives `sink` the view's bytes and their number of elements, a band at a time.
    pub(crate) fn stream(
        &self,
        gather: &Gather,
        sink: &mut dyn FnMut(&[u8], usize) -> Result<()>,
    ) -> Result<()> {
        match self {
            Self::Cpu => cpu::stream(gather, sink),
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu) => gpu.stream(gather, sink),
        }
    }

    pub(crate) fn to_buffer(&self, gather: &Gather) -> Result<Buffer> {
        match self {
            Self::Cpu => cpu::to_buffer(gather),
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu) => gpu.to_buffer(gather),
        }
    }
}

impl Quantized {
    /// Quantizes a region of whole blocks, or a part of one block whose largest magnitude is `least`.
    pub fn run(&self, region: &[Range<u64>], least: f32, device: &Device) -> Result<Dense> {
        let (gather, shape) = (self.input.values(device)?.window(region), extents(region));
        let (values, data) = match device {
            Device::Cpu => cpu::quantize(&gather, &self.scheme, &self.block, least)?,
            #[cfg(feature = "gpu")]
            Device::Gpu(gpu) => {
                return gpu
                    .upload_quantized(&gather, &self.scheme, &self.block, least)?
                    .materialize()?
                    .to_dense();
            }
        };
        let (block, dtype) = (self.block.clone(), self.scheme.scale_type);
        let scales = ScaleGrid { shape: grid_shape(&shape, &block), block, dtype, data };
        Ok(Dense { shape, dtype: self.scheme.codes.dtype(), values, scales: Some(scales) })
    }
}
