//! Sorts the indices of any levels, and sums duplicates.

use super::{level::RawLevel, moves::Moves, sums::Terms};
use crate::{
    Buffer, DType, Descriptor, Error, Level, Result,
    format::{array::MemoryArray, bits},
    layout::{count, grid_shape},
    storage::{Contents, indices::IndexArray},
};

/// The same tensor with sorted, unique indices. If they were so already, the values stay unread.
/// Pointers that break the rules, and indices out of range, are errors.
pub(crate) fn repair(contents: &Contents) -> Result<Contents> {
    let mut repaired = contents.clone();
    // None while every position is where it was.
    let mut moves: Option<Moves> = None;
    // The positions that the dense levels since the last sparse one make of each of its own.
    let (mut dim, mut block) = (0, 1);
    for level in &contents.descriptor.levels {
        let dims = dim..dim + level.rank();
        dim = dims.end;
        if let Level::Dense(_) = level {
            let extents = &contents.descriptor.storage_shape[dims];
            block = extents
                .iter()
                .fold(block, |all, &extent| usize::saturating_mul(all, extent as usize));
            continue;
        }
        let level = RawLevel::read(contents, dims)?;
        let mut keep = |index: &IndexArray, bytes| {
            let array = MemoryArray::shared(index.array.dtype(), bytes);
            repaired.arrays.insert(index.name.clone(), array);
        };
        if moves.is_none() && level.is_sorted {
            for index in level.pointers.iter().chain(&level.indices) {
                keep(index, index.array.read_all()?);
            }
        } else {
            let (sorted, bounds) = Moves::sort(&level, moves.as_ref(), block)?;
            if let Some(pointers) = &level.pointers {
                keep(pointers, narrow(&bounds, pointers.array.dtype())?);
            }
            for index in &level.indices {
                keep(index, sorted.pick(&index.array.read_all()?, index.array.dtype().bits(), 1)?);
            }
            moves = Some(sorted);
        }
        block = 1;
    }
    if let Some(moves) = moves {
        move_values(&mut repaired, &moves, block)?;
    }
    Ok(repaired)
}

fn narrow(bounds: &[usize], dtype: DType) -> Result<Buffer> {
    Buffer::build(dtype.bytes(bounds.len()) as u64, "the pointers", |out| {
        bounds.iter().enumerate().for_each(|(k, &at)| bits::set(out, dtype.bits(), k, at as u128));
        Ok(())
    })
}

/// Moves the `block` values, and the operands, of each of the last sparse level's positions.
fn move_values(contents: &mut Contents, moves: &Moves, block: usize) -> Result<()> {
    let Contents { descriptor, arrays, .. } = contents;
    let Descriptor { value_type: dtype, iso, .. } = *descriptor;
    descriptor.stored_values = (moves.len() * block) as u64;
    if let Some(quantization) = &descriptor.quantization {
        if moves.has_duplicates() {
            return Err(Error::request("duplicates of quantized values cannot be summed exactly"));
        }
        for (role, operand) in quantization.operands() {
            let Some(shared) = &operand.block else { continue };
            let (array, dtype) = (&*arrays[role.name()], operand.dtype);
            let grid = grid_shape(&descriptor.storage_shape, shared);
            let each = count(&grid[descriptor.tail_start()..]) as usize;
            let moved = moves.pick(&array.read_all()?, dtype.bits(), each)?;
            arrays.insert(role.name().into(), MemoryArray::shared(dtype, moved));
        }
    }
    if iso && (!moves.has_duplicates() || dtype == DType::Bool) {
        return Ok(());
    }
    let old = arrays["values"].read_all()?;
    let values = match moves.has_duplicates() {
        false => MemoryArray::shared(dtype, moves.pick(&old, dtype.bits(), block)?),
        true => Terms { values: &old, dtype, iso, block, moves }.summed()?,
    };
    descriptor.iso = false;
    arrays.insert("values".into(), values);
    Ok(())
}
