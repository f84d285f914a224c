//! A caller's codes and operands as one tensor, on the host or on a device.

use binsparse::{
    DType, Device, Error, Formula, GpuTensor, Grid, Packing, Result, Role, Tensor, Unit,
};
use pyo3::prelude::*;

use crate::{
    Handle,
    device::{DeviceHandle, role},
    runtime::run,
};

/// How the codes lie in their array, and their table.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Codes {
    dtype: String,
    axis: usize,
    padding: u64,
    table: Option<Vec<f32>>,
}

/// An operand's name, its elements and its block, and whether those are the bits of `float8_e8m0`.
type Operand<T> = (String, Py<T>, Vec<u64>, bool);

impl Codes {
    /// For the codes in a row-major array of `units`.
    fn packing(&self, units: DType, shape: &[u64]) -> Result<Packing> {
        let unit = match units.bits() {
            8 => Unit::U8,
            32 if units != DType::F32 => Unit::U32,
            _ => {
                return Err(Error::request(format!(
                    "codes lie in bytes or 32-bit integers, not in {units}"
                )));
            }
        };
        let compact = Packing::new(self.dtype.parse()?, unit, shape.iter().copied());
        Ok(Packing { axis: self.axis, padding: self.padding, ..compact })
    }

    /// `elements` gives an operand's shape, type and buffer.
    fn formula<T, B>(
        &self,
        operands: &[Operand<T>],
        elements: impl Fn(&Py<T>) -> Result<(Vec<u64>, DType, B)>,
    ) -> Result<Option<Formula<Grid<B>>>> {
        let mut formula = Formula::new();
        for (name, operand, block, are_powers) in operands {
            let (shape, dtype, data) = elements(operand)?;
            let dtype = if *are_powers { DType::F8E8M0 } else { dtype };
            formula = formula.with(role(name)?, Grid { block: block.clone(), shape, dtype, data });
        }
        Ok(match &self.table {
            Some(table) => Some(formula.with_table(Role::Codes, &table[..])),
            None => Some(formula).filter(|_| !operands.is_empty()),
        })
    }
}

#[pyfunction]
pub fn host_from_packed(
    py: Python<'_>,
    units: &Handle,
    codes: Codes,
    operands: Vec<Operand<Handle>>,
) -> PyResult<Handle> {
    let elements = |handle: &Handle| {
        let dense = handle.0.to_dense(&Device::Cpu)?;
        Ok((dense.shape, dense.element_type, dense.values))
    };
    run(py, || {
        let (shape, dtype, buffer) = elements(units)?;
        let formula = codes.formula(&operands, |operand| elements(operand.get()))?;
        Tensor::from_packed(buffer, &codes.packing(dtype, &shape)?, formula).map(Handle)
    })
}

#[pyfunction]
pub fn cuda_from_packed(
    py: Python<'_>,
    units: &DeviceHandle,
    codes: Codes,
    operands: Vec<Operand<DeviceHandle>>,
) -> PyResult<DeviceHandle> {
    // A copy has no pitch that the caller's rows lack, and no consumer that could write to it.
    let elements = |handle: &DeviceHandle| {
        let rows = handle.tensor.copy()?;
        Ok((rows.shape().to_vec(), rows.element_type(), rows.only_shard()?.handle().clone()))
    };
    run(py, || {
        // All the parts are on one device, so one wait serves them.
        units.tensor.gpu().synchronize()?;
        let (shape, dtype, buffer) = elements(units)?;
        let formula = codes.formula(&operands, |operand| elements(operand.get()))?;
        let packing = codes.packing(dtype, &shape)?;
        GpuTensor::from_packed(units.tensor.gpu(), buffer, &packing, formula).map(Into::into)
    })
}
