//! Results that are made on the device and wanted on the host, a band at a time.

use super::{Gpu, GpuTensor, array::DeviceArray};
use crate::{
    Buffer, Error, Result, cpu,
    format::bits,
    layout::{bands, bytes, count, extents},
    plan::Gather,
    system::{memory, watch},
};

/// A kernel can only tell that some value is out of range. The host finds out which.
pub(crate) fn name_the_value(gather: &Gather, error: Error) -> Error {
    match error {
        Error::Request(_) => cpu::stream(gather, &mut |_, _| Ok(())).err().unwrap_or(error),
        _ => error,
    }
}

impl Gpu {
    /// Gives `sink` the view's bytes and their number of elements, a band at a time.
    pub(crate) fn stream(
        &self,
        gather: &Gather,
        sink: &mut dyn FnMut(&[u8], usize) -> Result<()>,
    ) -> Result<()> {
        /// Large enough that the wait for a band is little beside its download.
        const BAND_BYTES: u64 = 64 << 20;
        let dtype = gather.dtype();
        for region in
            bands(&gather.shape(), gather.band(BAND_BYTES).min(gather.elements_in(self.limit)), &[])
        {
            watch::checkpoint()?;
            let flat = [count(extents(&region)) as u64];
            let array = DeviceArray::allocate(self, dtype, &flat);
            let mut band = GpuTensor::single(self, array.clone(), None);
            band.run(
                &array.handle,
                &self.for_one_upload().launches(&gather.window(&region), &extents(&region))?,
            );
            band.wait().map_err(|error| name_the_value(&gather.window(&region), error))?;
            sink(&self.download(&array.handle)?, flat[0] as usize)?;
        }
        Ok(())
    }

    pub(crate) fn to_buffer(&self, gather: &Gather) -> Result<Buffer> {
        let (size, width) = (bytes(&gather.shape(), gather.dtype()), gather.dtype().bits());
        memory::reserve(size, "the dense tensor")?;
        Buffer::build(size as u64, "the dense tensor", |out| {
            let mut done = 0;
            self.stream(gather, &mut |band, len| {
                bits::copy(band, 0, out, done, len, width);
                done += len;
                Ok(())
            })
        })
    }
}
