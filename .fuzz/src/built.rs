//! Descriptors that are built in code. Mutated text seldom keeps vast extents consistent.

use binsparse::{Buffer, DType, Descriptor, Level, Part, Quantization, Structure, Symmetry};
use libfuzzer_sys::arbitrary::{Result, Unstructured};

use crate::{count, extent};

const MOST_ELEMENTS: u64 = 512;

/// A descriptor and its arrays, which are valid more often than not.
pub fn parts(input: &mut Unstructured) -> Result<(Descriptor, Vec<(String, Part)>)> {
    let mut levels = Vec::new();
    for _ in 0..input.int_in_range(0..=4)? {
        levels.push(input.choose(&[Level::Dense, Level::Sparse])?(input.int_in_range(1..=2)?));
    }
    let rank = levels.iter().map(|level| level.rank()).sum();
    let stored = (0..rank).map(|_| extent(input)).collect::<Result<_>>()?;
    let mut descriptor = Descriptor::new(stored, levels, *input.choose(DType::ALL)?, 0);
    reshape(input, &mut descriptor)?;
    let (mut arrays, blocks) = indices(input, &descriptor)?;
    let tail = descriptor.tail_start();
    descriptor.stored_values = count(&descriptor.storage_shape[tail..]).saturating_mul(blocks);
    descriptor.iso = descriptor.stored_values > MOST_ELEMENTS || input.ratio(1, 8)?;
    let values = if descriptor.iso { 1 } else { descriptor.stored_values };
    arrays.push(("values".into(), any_part(input, descriptor.value_type, values)?));
    match input.int_in_range(0..=3)? {
        0 => {}
        1 => {
            descriptor.fill = Some(descriptor.value_type);
            arrays.push(("fill_value".into(), any_part(input, descriptor.value_type, 1)?));
        }
        2 => {
            let symmetry = [Symmetry::Symmetric, Symmetry::Hermitian, Symmetry::Skew];
            let (symmetry, lower) = (*input.choose(&symmetry)?, input.arbitrary()?);
            descriptor.structure = Some(Structure { symmetry, lower });
        }
        _ => {
            let along = |dim| Ok(if dim < tail { 1 } else { extent(input)?.max(1) });
            let block = (0..rank).map(along).collect::<Result<Vec<_>>>()?;
            let grid = (tail..rank).map(|dim| descriptor.storage_shape[dim].div_ceil(block[dim]));
            let scales = count(&grid.collect::<Vec<_>>()).saturating_mul(blocks);
            let (block, scale_type) = (input.arbitrary::<bool>()?.then_some(block), DType::F16);
            let scales = if block.is_some() { scales } else { 1 };
            arrays.push(("scales".into(), any_part(input, scale_type, scales)?));
            descriptor.quantization =
                Some(Quantization::scaled(binsparse::Operand { block, dtype: scale_type }));
        }
    }
    spoil(input, &mut descriptor)?;
    Ok((descriptor, arrays))
}

fn permutation(input: &mut Unstructured, rank: usize) -> Result<Vec<usize>> {
    let mut rest: Vec<_> = (0..rank).collect();
    (0..rank).map(|_| Ok(rest.remove(input.choose_index(rest.len())?))).collect()
}

fn reshape(input: &mut Unstructured, descriptor: &mut Descriptor) -> Result<()> {
    let shape = &mut descriptor.shape;
    if input.arbitrary()? {
        let split = |&whole: &u64| {
            Ok(match extent(input)? {
                part if part > 1 && whole % part == 0 => vec![whole / part, part],
                _ => vec![whole],
            })
        };
        let split = shape.iter().map(split).collect::<Result<Vec<_>>>()?;
        (*shape, descriptor.split_dims) = (split.concat(), Some(split));
    }
    if input.arbitrary()? {
        let order = permutation(input, shape.len())?;
        let groups: Vec<_> = order.chunks(input.int_in_range(1..=4)?).map(Vec::from).collect();
        let combined = |group: &Vec<usize>| count(&Vec::from_iter(group.iter().map(|&d| shape[d])));
        (*shape, descriptor.combine_dims) = (groups.iter().map(combined).collect(), Some(groups));
    }
    if input.arbitrary()? {
        let length = extent(input)?;
        let cut = |whole: &mut u64| {
            let kept = length.min(*whole);
            let start = extent(input)?.saturating_sub(1).min(*whole - kept);
            *whole = kept;
            Ok([start, start + kept])
        };
        descriptor.slice = Some(shape.iter_mut().map(cut).collect::<Result<_>>()?);
    }
    if input.arbitrary()? {
        let (order, before) = (permutation(input, shape.len())?, shape.clone());
        order.iter().zip(before).for_each(|(&dim, extent)| shape[dim] = extent);
        descriptor.transpose = Some(order);
    }
    Ok(())
}

/// Pointers and sorted indices, and the positions of the last sparse level.
fn indices(
    input: &mut Unstructured,
    descriptor: &Descriptor,
) -> Result<(Vec<(String, Part)>, u64)> {
    let (mut arrays, mut parents, mut blocks, mut start) = (Vec::new(), 1_u64, 1, 0);
    for &level in &descriptor.levels {
        let extents = &descriptor.storage_shape[start..][..level.rank()];
        if let Level::Dense(_) = level {
            parents = parents.saturating_mul(count(extents));
        } else {
            let (mut pointers, mut tuples) = (vec![0_u64], Vec::new());
            for _ in 0..parents.min(MOST_ELEMENTS) {
                let mut fibre = std::collections::BTreeSet::<Vec<u64>>::new();
                for _ in 0..input.int_in_range(0..=3.min(count(extents)))? {
                    let index = |&end: &u64| Ok(extent(input)?.min(end - 1));
                    fibre.insert(extents.iter().map(index).collect::<Result<_>>()?);
                }
                tuples.extend(fibre);
                pointers.push(tuples.len() as u64);
            }
            arrays.extend((start > 0).then(|| (format!("pointers_to_{start}"), pointers.into())));
            for k in 0..extents.len() {
                let column: Vec<u64> = tuples.iter().map(|tuple| tuple[k]).collect();
                arrays.push((format!("indices_{}", start + k), column.into()));
            }
            (parents, blocks) = (tuples.len() as u64, tuples.len() as u64);
        }
        start += level.rank();
    }
    Ok((arrays, blocks))
}

fn any_part(input: &mut Unstructured, dtype: DType, elements: u64) -> Result<Part> {
    let bytes = (elements.min(MOST_ELEMENTS) as usize * dtype.bits()).div_ceil(8);
    let [first, step]: [u8; 2] = input.arbitrary()?;
    let bytes = (0..bytes).map(|k| first.wrapping_add(step.wrapping_mul(k as u8)));
    let bytes = Buffer::from(bytes.collect::<Vec<_>>());
    Ok(Part::new(dtype, bytes).expect("whole elements, from an allocator that aligns them"))
}

/// Seldom, makes one field disagree with the others.
fn spoil(input: &mut Unstructured, descriptor: &mut Descriptor) -> Result<()> {
    let number = extent(input)?.saturating_mul(input.int_in_range(1..=3)?);
    match input.int_in_range(0..=63)? {
        1 => descriptor.format = Some(*input.choose(&["DCSR", "CSC", "DVEC", "none"])?),
        2 => descriptor.levels.push(Level::Sparse(number as usize)),
        3 => descriptor.levels.insert(0, Level::Dense(number as usize)),
        4 => descriptor.shape.push(number),
        5 => descriptor.storage_shape.push(number),
        6 => descriptor.transpose.get_or_insert_default().push(number as usize),
        7 => descriptor.index_types.insert(0, ("values".into(), DType::U8)),
        8 => descriptor.index_types.insert(0, ("indices_1".into(), DType::C128)),
        9 => drop(descriptor.index_types.pop()),
        10 => descriptor.stored_values = number,
        _ => {}
    }
    Ok(())
}
