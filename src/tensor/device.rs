//! The choice between the CPU and a GPU, for a result that is wanted on the host.

use std::str::FromStr;

use crate::{Buffer, Dense, Error, Formula, Grid, Result, cpu, plan::Gather};

/// Where a tensor is made dense.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub enum Device {
    /// All cores.
    #[default]
    Cpu,
    /// A GPU, from which the result is read back.
    #[cfg(feature = "cubecl")]
    Gpu(crate::Gpu),
}

/// A device that has not been started, as people name it: `cpu`, `gpu`, `wgpu`, `cuda` or `cuda:1`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceName {
    /// All cores.
    Cpu,
    /// The best GPU that is built and present.
    Gpu,
    /// The default wgpu adapter.
    Wgpu,
    /// The CUDA device with this index.
    Cuda(usize),
}

impl FromStr for DeviceName {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "cpu" => Ok(Self::Cpu),
            "gpu" => Ok(Self::Gpu),
            "wgpu" => Ok(Self::Wgpu),
            "cuda" => Ok(Self::Cuda(0)),
            _ => (name.strip_prefix("cuda:").and_then(|index| index.parse().ok()).map(Self::Cuda))
                .ok_or_else(|| {
                    Error::unknown_name("device", name, ["cpu", "gpu", "wgpu", "cuda", "cuda:N"])
                }),
        }
    }
}

impl DeviceName {
    /// Starts the device, unless it is running.
    pub fn start(self) -> Result<Device> {
        match self {
            Self::Cpu => Ok(Device::Cpu),
            #[cfg(feature = "cubecl")]
            Self::Gpu => crate::Gpu::new().map(Device::Gpu),
            #[cfg(feature = "gpu")]
            Self::Wgpu => crate::Gpu::wgpu().map(Device::Gpu),
            #[cfg(feature = "cuda")]
            Self::Cuda(index) => crate::Gpu::cuda(index).map(Device::Gpu),
            #[cfg(not(all(feature = "gpu", feature = "cuda")))]
            _ => {
                let feature = if matches!(self, Self::Cuda(_)) { "cuda" } else { "gpu" };
                let why =
                    format!("this build lacks the `{feature}` feature, which that device needs");
                Err(Error::device(why).with(crate::Detail::NoDevice))
            }
        }
    }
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
            #[cfg(feature = "cubecl")]
            Self::Gpu(gpu) => gpu.stream(gather, sink),
        }
    }

    /// The view's elements, without their formula.
    pub(crate) fn to_dense(&self, gather: &Gather) -> Result<Dense> {
        let lanes = match self {
            Self::Cpu => cpu::to_buffer(gather)?,
            #[cfg(feature = "cubecl")]
            Self::Gpu(gpu) => gpu.to_buffer(gather)?,
        };
        Dense::from_lanes(gather.shape(), gather.declared(), lanes)
    }

    /// Each operand on the coarsest grid that the rules give for it.
    pub(crate) fn to_grids(&self, operands: &Formula<Gather>) -> Result<Formula<Grid<Buffer>>> {
        operands.try_map(|_, operand| {
            let block = operand.layout.grain();
            let grid = operand.sampled(&block);
            Ok(self.to_dense(&grid)?.into_grid(block))
        })
    }
}
