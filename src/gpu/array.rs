//! Dense elements in one buffer of the device, with the layout that finds them there.
//!
//! A view operation only changes the layout. Results are row-major, except that each row of a packed
//! type is padded to whole words: 3 rows of 10 four-bit codes lie 16 codes apart, in 6 words.

use cubecl::server::Handle;

use super::{
    Gpu,
    input::{Input, bind},
};
use crate::{
    DType, Operand,
    layout::{Layout, Step, bytes},
};

/// Positions in an input are `u32`s. The margin is for kernels that look a tile past their last
/// element, whose positions must not wrap around.
const MOST_INPUT_ELEMENTS: u64 = (1 << 32) - (1 << 20);

#[derive(Clone, Debug)]
pub(super) struct DeviceArray {
    pub handle: Handle,
    /// The type of the elements in the buffer: the lane of the `declared` one.
    pub dtype: DType,
    pub declared: DType,
    /// From a coordinate to an element of the buffer.
    pub layout: Layout,
    /// Whether the layout is that of [`Self::rows`] and has the buffer to itself. All else in the
    /// buffer is then padding, which is zero and may be overwritten.
    pub is_whole: bool,
}

/// `shape` with its rows padded to whole words, if elements of `dtype` are packed.
pub(super) fn padded(shape: &[u64], dtype: DType) -> Vec<u64> {
    let (mut padded, dtype) = (shape.to_vec(), dtype.lane());
    if let Some(row) = padded.last_mut().filter(|_| dtype.is_packed()) {
        *row = row.next_multiple_of(32 / dtype.bits() as u64);
    }
    padded
}

impl DeviceArray {
    pub fn new(handle: Handle, dtype: DType, layout: Layout) -> Self {
        Self { handle, dtype: dtype.lane(), declared: dtype, layout, is_whole: false }
    }

    /// Row-major elements, with packed rows padded: the form of every result.
    pub fn rows(handle: Handle, dtype: DType, shape: &[u64]) -> Self {
        Self::new(handle, dtype, Layout::identity(shape).positions_in(&padded(shape, dtype)))
    }

    pub fn allocate(gpu: &Gpu, dtype: DType, shape: &[u64]) -> Self {
        let handle = gpu.allocate(bytes(&padded(shape, dtype), dtype.lane()) as u64);
        Self { is_whole: true, ..Self::rows(handle, dtype, shape) }
    }

    /// An operand on a row-major grid, seen from the elements of `shape`.
    pub fn grid(handle: Handle, dtype: DType, shape: &[u64], block: &[u64]) -> Self {
        let layout =
            Layout::blocks(shape, block).positions_in(&crate::layout::grid_shape(shape, block));
        Self::new(handle, dtype, layout)
    }

    /// The array as an operand, with the block within which its element does not change.
    pub fn declared(&self) -> Operand {
        Operand { dtype: self.declared, block: Some(self.layout.grain()) }
    }

    pub fn is_rows(&self) -> bool {
        self.layout == Self::rows(self.handle.clone(), self.dtype, &self.layout.shape()).layout
    }

    pub fn then(&self, step: &Step) -> Self {
        Self::new(self.handle.clone(), self.declared, self.layout.clone().then(step))
    }

    /// The buffer for a kernel to write a result to, cut to what it may overwrite. `None` if the
    /// elements are not row-major, or share a word with others.
    pub fn output(&self) -> Option<Handle> {
        if self.is_whole {
            return Some(self.handle.clone());
        }
        let shape = self.layout.shape();
        let size = bytes(&shape, self.dtype) as u64;
        let whole_words = size.is_multiple_of(4) && padded(&shape, self.dtype) == shape;
        (whole_words && self.is_rows())
            .then(|| self.handle.clone().offset_end(self.handle.size_in_used() - size))
    }

    /// The part of the buffer that the layout reaches, as a kernel's input; `None` if that is more
    /// than a launch can address.
    pub fn input(&self) -> Option<Input> {
        let (reach, words) = (self.layout.bounds().remove(0), self.dtype.words());
        let (data, margin) = bind(&self.handle, reach.start, self.dtype.bits() as u64);
        let bound = reach.start - margin..reach.end;
        let fits =
            (bound.end - bound.start) * words < MOST_INPUT_ELEMENTS && self.layout.fits_launch();
        let layout = fits.then(|| self.layout.addressed(std::slice::from_ref(&bound), 0, words))?;
        Some(Input { data, bits: self.dtype.bits().min(32) as u32, layout, keys: None })
    }

    /// The same elements in a shape that a kernel can take.
    pub fn at_least_1d(&self) -> Self {
        if self.layout.shape().is_empty() {
            self.then(&Step::Reshape(vec![1]))
        } else {
            self.clone()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_example() {
        assert_eq!(padded(&[3, 10], DType::I4), [3, 16]);
        assert_eq!(padded(&[3, 10], DType::I8), [3, 10]);
    }
}
