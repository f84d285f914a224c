//! Dense results in the caller's own memory.

use super::{Device, Tensor};
use crate::{Detail, Element, Error, Result, cpu, layout::bytes};

impl Tensor {
    /// Like [`to_ndarray`](Self::to_ndarray), into a slice with one place for each element. After
    /// an error, some of it may have been written.
    pub fn read_into<T: Element>(&self, out: &mut [T]) -> Result<()> {
        let gather = self.gather_of::<T>()?;
        if gather.count() != out.len() as u128 {
            let (shape, len) = (self.shape().to_vec(), out.len());
            let message = format!("a tensor of shape {shape:?} does not fill {len} elements");
            return Err(Error::request(message).with(Detail::Shape { shape }));
        }
        // SAFETY: `T` has no padding, and any bits are a `T` but for `bool`, of which a gather
        // writes only 0 and 1.
        let bytes =
            unsafe { std::slice::from_raw_parts_mut(out.as_mut_ptr().cast(), size_of_val(out)) };
        cpu::materialize(&gather, bytes, false)
    }

    /// Like [`read_into`](Self::read_into), for the bytes of the tensor's own type, which Rust may lack.
    pub fn read_bytes_into(&self, out: &mut [u8]) -> Result<()> {
        let gather = self.values(&Device::Cpu)?;
        if bytes(self.shape(), self.dtype()) != out.len() as u128 {
            let (shape, dtype, len) = (self.shape().to_vec(), self.dtype(), out.len());
            let message = format!("{dtype} of shape {shape:?} does not fill {len} bytes");
            return Err(Error::request(message).with(Detail::Shape { shape }));
        }
        cpu::materialize(&gather, out, false)
    }
}
