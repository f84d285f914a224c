//! The choice between the CPU and a GPU, for a result that is wanted on the host.

use crate::{Buffer, Dense, Formula, Grid, Result, cpu, plan::Gather};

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

    /// The view's elements, without their formula.
    pub(crate) fn to_dense(&self, gather: &Gather) -> Result<Dense> {
        let lanes = match self {
            Self::Cpu => cpu::to_buffer(gather)?,
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu) => gpu.to_buffer(gather)?,
        };
        Dense::from_lanes(gather.shape(), gather.declared(), lanes)
    }

    /// Each operand on the coarsest grid that the rules give for it.
    pub(crate) fn to_grids(&self, operands: &Formula<Gather>) -> Result<Formula<Grid<Buffer>>> {
        operands.try_map(|_, operand| {
            let block = operand.layout.grain();
            let grid = Gather { layout: operand.layout.sampled(&block), ..operand.clone() };
            Ok(self.to_dense(&grid)?.into_grid(block))
        })
    }
}
