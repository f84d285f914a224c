//! A large sparse tensor that is loaded once, in bands of rows.
//!
//! Its kernel could start only when all its data has arrived, and the link would then idle. In four bands,
//! the kernels of three run while later bands are still on their way. That needs CUDA's uploads, which
//! arrive in turn.

use super::{Gpu, GpuTensor, array::DeviceArray};
use crate::{
    Formula, Result,
    layout::{Region, bands, bytes, count, extents, whole},
    plan::Gather,
    system::parallel,
};

/// More would hide only a little more of the kernels, and each has a launch and waits of its own.
const BANDS: u64 = 4;
/// Any band then starts at a multiple of 512 bytes, as a kernel's buffer must.
const ROWS_APART: u64 = 512;
/// Less than this is on its way for too short a time to hide much.
const LEAST_STORED_BYTES: u64 = 16 << 20;

impl Gather {
    /// The bands of a tensor that is worth cutting, and of whose stored rows each band has its own.
    fn load_bands(&self) -> Option<Vec<Region>> {
        let (shape, storage) = (self.shape(), &self.storage);
        let is_plain = self.mirror.is_none() && !self.declared().is_packed() && self.count() > 0;
        if !is_plain || !storage.has_pointers_to_rows() {
            return None;
        }
        let stored_rows = |region: &Region| extents(&self.layout.window(region).bounds())[0];
        let all = stored_rows(&whole(&shape));
        let size = bytes(&[storage.stored_elements()], storage.dtype) * u128::from(all)
            / u128::from(storage.shape[0]);
        if size < LEAST_STORED_BYTES.into() {
            return None;
        }
        let height = shape.first()?.div_ceil(BANDS).next_multiple_of(ROWS_APART);
        let most = u64::try_from(count(&shape[1..]) * u128::from(height)).ok()?;
        let bands = Vec::from_iter(bands(&shape, most, &[ROWS_APART]));
        // Two bands may share the row of blocks between them.
        let are_apart = bands.iter().map(stored_rows).sum::<u64>() < all + bands.len() as u64;
        (are_apart && all >= BANDS).then_some(bands)
    }
}

impl Gpu {
    /// Queues the work that makes a tensor's elements dense once, and its operands on their grids.
    pub(crate) fn load(
        &self,
        elements: &Gather,
        formula: Option<&Formula<Gather>>,
    ) -> Result<GpuTensor> {
        let (shape, dtype) = (elements.shape(), elements.declared());
        let suits = self.has_one_stream()
            && formula.is_none()
            && bytes(&shape, dtype.lane()) <= self.limit.into();
        let Some(bands) = suits.then(|| elements.load_bands()).flatten() else {
            let resident = self.upload_parts(elements, formula)?;
            return self.together(|| resident.enqueue());
        };
        let mut dense = GpuTensor::single(self, DeviceArray::allocate(self, dtype, &shape), None);
        let faults = elements.kernels_convert().then(|| dense.faults());
        let (output, row) = (dense.shards[0].handle(), bytes(&shape[1..], dtype.lane()) as u64);
        let load = |band: &Region| {
            let launches = self.launches(&elements.window(band), &extents(band))?;
            let output = output.clone().offset_start(band[0].start * row);
            self.together(|| {
                self.check(&output)?;
                launches.iter().for_each(|launch| launch.run(self, &output, faults.as_ref()));
                Ok(())
            })
        };
        // All bands are loaded, so that a damaged file always has the same fault reported.
        parallel::map(&bands, load).into_iter().collect::<Result<()>>().map(|()| dense)
    }
}

#[cfg(test)]
mod tests {
    use crate::{Device, Format, Result, Tensor};

    #[test]
    fn only_large_tensors_are_cut_and_only_along_their_stored_rows() -> Result<()> {
        let ones = Tensor::from_ndarray(ndarray::Array2::<f64>::ones((2100, 1024)))?;
        let blocks = ones.encode(&"bsr:5x4".parse::<Format>()?.into())?;
        let starts = |tensor: Tensor| -> Result<Option<Vec<u64>>> {
            let bands = tensor.values(&Device::Cpu)?.load_bands();
            Ok(bands.map(|bands| bands.iter().map(|band| band[0].start).collect()))
        };
        assert_eq!(starts(blocks.clone())?, Some(vec![0, 1024, 2048]));
        assert_eq!(starts(blocks.permute([1, 0])?)?, None);
        assert_eq!(starts(blocks.slice([..1500])?)?, None);
        assert_eq!(starts(ones)?, None);
        Ok(())
    }
}
