//! Sorts the indices of any levels, and sums duplicates.

use super::{
    level::RawLevel,
    sort::{Moves, sort},
};
use crate::{
    Buffer, DType, Descriptor, Error, Level, Number, Result,
    format::{array::MemoryArray, bits},
    storage::{Contents, indices::IndexArray},
};

/// The same tensor with sorted, unique indices. If they were so already, the values stay unread.
/// Pointers that break the rules, and indices out of range, are errors.
pub(crate) fn repair(contents: &Contents) -> Result<Contents> {
    let mut repaired = contents.clone();
    // None while every position is where it was.
    let mut moves: Option<Moves> = None;
    // The positions that the dense levels since the last sparse one make of each of its own.
    let (mut dim, mut block, mut old_count) = (0, 1, 1);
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
            let (sorted, bounds) = sort(&level, moves.as_ref(), block)?;
            if let Some(pointers) = &level.pointers {
                keep(pointers, narrow(&bounds, pointers.array.dtype())?);
            }
            for index in &level.indices {
                keep(index, sorted.pick(&index.array.read_all()?, index.array.dtype().bits(), 1)?);
            }
            moves = Some(sorted);
        }
        (block, old_count) = (1, level.len());
    }
    if let Some(moves) = moves {
        move_values(&mut repaired, &moves, block, old_count)?;
    }
    Ok(repaired)
}

fn narrow(bounds: &[usize], dtype: DType) -> Result<Buffer> {
    Buffer::build(dtype.bytes(bounds.len()) as u64, "the pointers", |out| {
        bounds.iter().enumerate().for_each(|(k, &at)| bits::set(out, dtype.bits(), k, at as u128));
        Ok(())
    })
}

/// Moves the `block` values, and the scales, of each of the last sparse level's positions.
fn move_values(
    contents: &mut Contents,
    moves: &Moves,
    block: usize,
    old_count: usize,
) -> Result<()> {
    let Contents { descriptor, arrays, .. } = contents;
    let Descriptor { value_type: dtype, iso, .. } = *descriptor;
    descriptor.stored_values = (moves.len() * block) as u64;
    if let Some(quantization) = &descriptor.quantization {
        if moves.has_duplicates() {
            return Err(Error::request("duplicates of quantized values cannot be summed exactly"));
        }
        for (role, operand) in quantization.operands().filter(|(_, one)| one.block.is_some()) {
            let (array, dtype) = (&*arrays[role.name()], operand.dtype);
            let each = array.len() as usize / old_count.max(1);
            let moved = moves.pick(&array.read_all()?, dtype.bits(), each)?;
            arrays.insert(role.name().into(), MemoryArray::shared(dtype, moved));
        }
    }
    if iso && (!moves.has_duplicates() || dtype == DType::Bool) {
        return Ok(());
    }
    let (old, width) = (arrays["values"].read_all()?, dtype.bits());
    let old = &*old;
    let value = |position| bits::get(old, width, if iso { 0 } else { position });
    let sum = |out: &mut [u8]| {
        for position in 0..moves.len() * block {
            let mut terms = moves.sources(position / block).iter();
            let mut term = || terms.next().map(|old| value(old.1 * block + position % block));
            let mut total = term().unwrap_or_default();
            while let Some(next) = term() {
                total = add(dtype, total, next)?;
            }
            bits::set(out, width, position, total);
        }
        Ok(())
    };
    let values = match moves.has_duplicates() {
        false => moves.pick(old, width, block)?,
        true => {
            let bytes = dtype.checked_bytes(descriptor.stored_values).unwrap_or(u64::MAX);
            Buffer::build(bytes, "the summed values", sum)?
        }
    };
    descriptor.iso = false;
    arrays.insert("values".into(), MemoryArray::shared(dtype, values));
    Ok(())
}

/// Adds as NumPy does: integers wrap, floats overflow to infinity, and booleans are or-ed.
fn add(dtype: DType, a: u128, b: u128) -> Result<u128> {
    let sum = match (Number::decode(dtype, a), Number::decode(dtype, b)) {
        _ if dtype == DType::Bool => Some((a != 0 || b != 0).into()),
        (Number::Integer(_), _) => Some((a + b) & ((1 << dtype.bits()) - 1)),
        (Number::Complex(..), _) => {
            let (part, half) = (dtype.carrier(), dtype.bits() / 2);
            Some(add(part, a, b)? | add(part, a >> half, b >> half)? << half)
        }
        (a, b) => {
            let sum = a.real() + b.real();
            let infinity = Number::Real(f64::INFINITY.copysign(sum));
            Number::Real(sum).encode(dtype).or_else(|| infinity.encode(dtype))
        }
    };
    sum.ok_or_else(|| Error::request(format!("the sum of two duplicates is too large for {dtype}")))
}
