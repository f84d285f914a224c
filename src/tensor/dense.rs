//! Dense results on the host.

use std::marker::PhantomData;

use ndarray::{ArrayD, ArrayViewD, Axis, IxDyn, ShapeBuilder};

use super::{Device, Parts, Tensor};
use crate::{
    Buffer, Dense, Detail, Element, Error, Plan, Result, Strided, cpu,
    layout::{Layout, count},
    plan::Gather,
    system::memory,
};

/// Values in memory with strides over them. It shares the tensor's own memory where it can.
#[derive(Debug)]
pub struct HostView<T> {
    values: Buffer,
    strided: Strided,
    element: PhantomData<T>,
}

impl<T: Element + bytemuck::CheckedBitPattern> HostView<T> {
    /// The values as an array.
    pub fn view(&self) -> ArrayViewD<'_, T> {
        let Strided { shape, strides, offset } = &self.strided;
        let values: &[T] =
            if self.values.is_empty() { &[] } else { bytemuck::checked::cast_slice(&self.values) };
        let backward = || (0..shape.len()).filter(|&axis| strides[axis] < 0);
        let lowest = backward()
            .fold(*offset as i64, |at, axis| at + strides[axis] * (shape[axis] - 1) as i64);
        let forward: Vec<usize> =
            strides.iter().map(|stride| stride.unsigned_abs() as usize).collect();
        let view = ArrayViewD::from_shape(
            dimensions(shape).strides(IxDyn(&forward)),
            &values[lowest as usize..],
        );
        let mut view = view.expect("the strides lie within the values");
        backward().for_each(|axis| view.invert_axis(Axis(axis)));
        view
    }
}

fn dimensions(shape: &[u64]) -> IxDyn {
    IxDyn(&shape.iter().map(|&extent| extent as usize).collect::<Vec<_>>())
}

impl Tensor {
    /// The tensor made dense on `device`. Codes stay codes, with each operand on a grid.
    pub fn to_dense(&self, device: &Device) -> Result<Dense> {
        let Parts { elements, formula } = self.parts(device, true)?;
        let dense = device.to_dense(&elements)?;
        Ok(Dense {
            formula: formula.map(|operands| device.to_grids(&operands)).transpose()?,
            ..dense
        })
    }

    /// The values as a row-major array. `T` is the tensor's type, or the one that NumPy would hold
    /// it in (see [`DType::numpy`](crate::DType::numpy)); for any other, use [`astype`](Self::astype) first.
    pub fn to_ndarray<T: Element>(&self) -> Result<ArrayD<T>> {
        let gather = self.gather_of::<T>()?;
        let (len, what) = (gather.count() as u64, "the dense tensor");
        let is_small = u128::from(len) * (size_of::<T>() as u128) < memory::ALWAYS_FRESH;
        let values = if let Some(rows) = gather.as_dense_rows().filter(|_| is_small) {
            let write = |output: &cpu::SharedOutput| rows.write_dense(output, Some(gather.fill()?));
            // SAFETY: with a fill, every row is written in full, with elements of the type `T`.
            unsafe { cpu::SharedOutput::written((len, T::DTYPE.bits()), what, write) }?
        } else {
            let mut values = memory::zeroed::<T>(len, what)?;
            // SAFETY: `T` has no padding, and any bits are a `T` but for `bool`, of which a gather
            // writes only 0 and 1.
            let bytes = unsafe {
                std::slice::from_raw_parts_mut(values.as_mut_ptr().cast(), size_of_val(&values[..]))
            };
            cpu::materialize(&gather, bytes, true).map(|()| values)?
        };
        Ok(ArrayD::from_shape_vec(dimensions(&self.shape), values).expect("the shape was checked"))
    }

    /// Like [`to_ndarray`](Self::to_ndarray), but with strides in place of a copy if the
    /// [`plan`](Self::plan) is a view.
    pub fn to_view<T: Element>(&self) -> Result<HostView<T>> {
        let gather = self.gather_of::<T>()?;
        let layer = gather.layers()[0];
        let shared = gather
            .storage
            .values()
            .in_memory()
            .filter(|_| !layer.converts() && !gather.storage.iso);
        let in_bounds = || gather.layout.positions_in_bounds().strided_view();
        let (values, strided) = match (gather.lower(), shared) {
            (Plan::View { offset, strides }, Some(values)) => {
                (values.clone(), Strided { shape: self.shape.clone(), strides, offset })
            }
            (Plan::View { .. }, None) if let Some(strided) = in_bounds() => {
                (layer.slices()?.read()?, strided)
            }
            _ => {
                let compact =
                    Layout::identity(&self.shape).positions_in(&self.shape).strided_view();
                (cpu::to_buffer(&gather)?, compact.expect("a row-major array has strides"))
            }
        };
        Ok(HostView { values, strided, element: PhantomData })
    }

    pub(super) fn gather_of<T: Element>(&self) -> Result<Gather> {
        let (dtype, wanted) = (self.dtype(), T::DTYPE);
        if wanted != dtype && wanted != dtype.numpy() {
            return Err(Error::request(format!(
                "the tensor holds {dtype}, not {wanted}; `astype` converts it"
            ))
            .with(Detail::Type { expected: wanted, found: dtype }));
        }
        if count(self.shape.iter().map(|&extent| extent.max(1))) > isize::MAX as u128 {
            return Err(Error::too_large(format!(
                "no array in memory can have the shape {:?}",
                self.shape
            )));
        }
        Ok(self.values(&Device::Cpu)?.cast(wanted))
    }
}
