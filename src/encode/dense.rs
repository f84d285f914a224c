//! Elements and operands that are already in stored order, as the arrays of a tensor.

use std::sync::Arc;

use super::{Encoded, is_uniform, single};
use crate::{
    Buffer, DType, Dense, Device, Grid, Operand, Result, Role, SaveOptions, Tensor,
    format::array::{Array, MemoryArray},
    io::{Outgoing, Parcel, Scratch, Spool},
    layout::{bytes, count},
};

impl Encoded {
    /// Stores a view made dense, a band at a time if it is more than one. With a `block`, all its
    /// operands are declared to have that.
    pub(super) fn put_view(
        &mut self,
        view: &Tensor,
        block: Option<&[u64]>,
        scratch: &Scratch,
    ) -> Result<()> {
        let is_large = |&(_, band): &(_, u64)| bytes(view.shape(), view.dtype()) > band.into();
        let Some((output, _)) = scratch.band().filter(is_large) else {
            return self.put_dense(view.to_dense(&Device::Cpu)?, block);
        };
        let spooled = |array: Outgoing| {
            let (dtype, mut spool) = (array.dtype, Spool::new(scratch));
            array.stream(output, &mut spool).and_then(|()| spool.finish(dtype))
        };
        view.dense_parcel(
            output,
            &SaveOptions::new(),
            &mut |Parcel { descriptor, arrays, .. }| {
                let mut arrays = arrays.into_iter();
                let mut next = || arrays.next().expect("each part has an array");
                self.descriptor.value_type = descriptor.value_type;
                self.arrays.insert("values".into(), spooled(next())?);
                let put = |role, operand: &Operand| {
                    let (array, block) =
                        (next(), block.or(operand.block.as_deref()).unwrap_or_default());
                    self.put_operand(
                        role,
                        (operand.dtype, array.count.into()),
                        block,
                        spooled(array)?,
                    )
                };
                self.descriptor.quantization =
                    descriptor.quantization.map(|all| all.try_map(put)).transpose()?;
                Ok(())
            },
        )
    }

    /// The same for a tensor that is dense in memory.
    pub(super) fn put_dense(&mut self, dense: Dense, block: Option<&[u64]>) -> Result<()> {
        self.descriptor.value_type = dense.element_type;
        self.put("values", dense.element_type, dense.values);
        let put = |role, grid: &Grid<Buffer>| {
            let array = MemoryArray::shared(grid.dtype, grid.data.clone());
            self.put_operand(
                role,
                (grid.dtype, count(&grid.shape)),
                block.unwrap_or(&grid.block),
                array,
            )
        };
        self.descriptor.quantization = dense.formula.map(|all| all.try_map(put)).transpose()?;
        Ok(())
    }

    /// Stores an operand of `len` elements, one for each `block` of the stored dimensions. If they are
    /// all alike, one serves the whole tensor.
    pub(super) fn put_operand(
        &mut self,
        role: Role,
        (dtype, len): (DType, u128),
        block: &[u64],
        array: Arc<dyn Array>,
    ) -> Result<Operand> {
        let is_single = len <= 1 || !dtype.is_packed() && is_uniform(&*array, dtype)?;
        match (is_single, array.len()) {
            (true, 0) => self.put(role.name(), dtype, single(dtype, 0)?),
            (true, _) => self.put(role.name(), dtype, array.read(0..1)?),
            (false, _) => drop(self.arrays.insert(role.name().into(), array)),
        }
        Ok(Operand { dtype, block: (!is_single).then(|| block.into()) })
    }
}
