//! Random tensors with their dense meaning, and random view operations.

use binsparse::{Buffer, DType, Descriptor, Level, Part, Structure, Symmetry, Tensor, ViewOp};
use fastrand::Rng;
use ndarray::{ArrayD, Dimension, IxDyn, indices};

use crate::{
    formulas,
    oracle::{self, Cell, sizes},
};

const MOST_ELEMENTS: u64 = 24_000;

pub fn pick<T: Copy>(rng: &mut Rng, items: &[T]) -> T {
    items[rng.usize(..items.len())]
}

pub fn chance(rng: &mut Rng, percent: u32) -> bool {
    rng.u32(..100) < percent
}

pub fn shape(rng: &mut Rng, rank: usize) -> Vec<u64> {
    let mut room = MOST_ELEMENTS;
    let mut extent = |_| {
        let extent = if chance(rng, 2) {
            0
        } else {
            pick(rng, &[1, 2, 3, 4, 4, 5, 6, 7, 8, 8, 12, 16, 32, 33, 64, 70, 131, 300]).min(room)
        };
        room /= extent.max(1);
        extent
    };
    let mut shape: Vec<u64> = (0..rank).map(&mut extent).collect();
    rng.shuffle(&mut shape);
    shape
}

pub fn factors(rng: &mut Rng, mut size: u64, parts: usize) -> Vec<u64> {
    let mut factors = Vec::new();
    for _ in 1..parts {
        let divisors: Vec<u64> = (1..=size.max(3)).filter(|&d| size.is_multiple_of(d)).collect();
        factors.push(pick(rng, &divisors));
        size /= factors[factors.len() - 1];
    }
    factors.push(size);
    rng.shuffle(&mut factors);
    factors
}

pub fn permutation(rng: &mut Rng, rank: usize) -> Vec<usize> {
    let mut order: Vec<usize> = (0..rank).collect();
    rng.shuffle(&mut order);
    order
}

fn range(rng: &mut Rng, extent: u64) -> [u64; 2] {
    let start = if chance(rng, 50) { 0 } else { rng.u64(..=extent / 2) };
    let end = if chance(rng, 40) { extent } else { rng.u64((start + 1).min(extent)..=extent) };
    [start, if chance(rng, 1) { start } else { end }]
}

pub fn cut<T: Clone>(rng: &mut Rng, mut items: &[T]) -> Vec<Vec<T>> {
    let mut groups = Vec::new();
    while !items.is_empty() {
        let (group, rest) = items.split_at(rng.usize(1..=items.len().min(2)));
        groups.push(group.to_vec());
        items = rest;
    }
    groups
}

/// A slice with a step, forward or backward.
fn stepped(rng: &mut Rng, extent: usize) -> binsparse::Span {
    let [low, high] = range(rng, extent as u64).map(|bound| bound as i64);
    let step = pick(rng, &[1, 1, 2, 2, 3, 4, 8, 16, 50]);
    let (start, end, step) = match rng.bool() && high > 0 {
        true => (Some(high - 1), (low > 0).then(|| low - 1), -step),
        false => (Some(low), Some(high), step),
    };
    binsparse::Span { start, end, step: Some(step) }
}

/// A list of stretches that repeat an index or count on from it, or a shuffle of the axis.
fn take(rng: &mut Rng, shape: &[usize]) -> ViewOp {
    let axis = rng.usize(..shape.len());
    let extent = shape[axis] as i64;
    let room = 2 * MOST_ELEMENTS as usize * shape[axis] / shape.iter().product::<usize>().max(1);
    let len = if chance(rng, 2) { 0 } else { pick(rng, &[1, 3, 4, 7, 16, 40, 130]).min(room) };
    let (stretch, stride) = (pick(rng, &[1, 1, 1, 2, 8]), pick(rng, &[0, 1, 1]));
    let mut indices = Vec::new();
    while indices.len() < len {
        let first = rng.i64(-extent..extent) / stretch * stretch;
        indices.extend((0..stretch).map(|k| (first + k * stride).min(extent - 1)));
    }
    indices.truncate(len);
    if chance(rng, 15) {
        indices = permutation(rng, shape[axis]).into_iter().map(|index| index as i64).collect();
    }
    ViewOp::Take { axis: axis as i64, indices }
}

pub fn op(rng: &mut Rng, shape: &[usize]) -> ViewOp {
    let signed = |list: Vec<u64>| list.into_iter().map(|n| n as i64).collect();
    let size = shape.iter().product::<usize>() as u64;
    match rng.u32(..13) {
        9 | 10 if !shape.is_empty() => take(rng, shape),
        9..=12 => ViewOp::Slice(shape.iter().map(|&extent| stepped(rng, extent)).collect()),
        0 if size == 1 => ViewOp::Reshape(Vec::new()),
        0..=2 => {
            let rank = rng.usize(1..=4);
            ViewOp::Reshape(signed(factors(rng, size, rank)))
        }
        3 | 4 => ViewOp::Permute(
            permutation(rng, shape.len()).into_iter().map(|axis| axis as i64).collect(),
        ),
        5 | 6 => ViewOp::Slice(
            shape
                .iter()
                .map(|&n| range(rng, n as u64))
                .map(|[a, b]| (a as i64..b as i64).into())
                .collect(),
        ),
        7 => ViewOp::Flip((0..shape.len() as i64).filter(|_| rng.bool()).collect()),
        _ => {
            let mut room = 2 * MOST_ELEMENTS / size.max(1);
            let leading = vec![1; rng.usize(..2)];
            let grown = leading.iter().chain(shape).map(|&extent| {
                let times =
                    if extent == 1 { pick(rng, &[1, 2, 11, 32]).min(room.max(1)) } else { 1 };
                room /= times;
                extent as u64 * times
            });
            ViewOp::Expand(signed(grown.collect()))
        }
    }
}

/// Applies up to `most` random operations to the array, and lists them.
pub fn ops<T: Clone>(rng: &mut Rng, array: &mut ArrayD<T>, most: usize) -> Vec<ViewOp> {
    let count = rng.usize(..=most);
    let apply = |_| {
        let op = op(rng, array.shape());
        *array = oracle::apply_op(array.clone(), &op);
        op
    };
    (0..count).map(apply).collect()
}

pub fn part(dtype: DType, elements: &[u128]) -> Part {
    let bytes = oracle::pack(elements, dtype.bits());
    let buffer = match dtype.bits().min(64) {
        ..=8 => Buffer::from(bytes),
        16 => bytemuck::pod_collect_to_vec::<u8, u16>(&bytes).into(),
        32 => bytemuck::pod_collect_to_vec::<u8, u32>(&bytes).into(),
        _ => bytemuck::pod_collect_to_vec::<u8, u64>(&bytes).into(),
    };
    Part::new(dtype, buffer).unwrap()
}

fn keys(rng: &mut Rng, levels: Vec<Level>, stored: Vec<u64>, dtype: DType) -> Descriptor {
    let mut descriptor = Descriptor::new(stored.clone(), levels, dtype, 0);
    let shape_now = |descriptor: &Descriptor| -> Vec<u64> {
        oracle::apply_keys(ArrayD::from_elem(sizes(&stored), ()), descriptor)
            .shape()
            .iter()
            .map(|&n| n as u64)
            .collect()
    };
    if chance(rng, 30) {
        let split = |&extent| {
            let parts = rng.usize(1..=2);
            factors(rng, extent, parts)
        };
        descriptor.split_dims = Some(stored.iter().map(split).collect());
    }
    if chance(rng, 40) {
        let order = permutation(rng, shape_now(&descriptor).len());
        descriptor.combine_dims = Some(cut(rng, &order));
    }
    if chance(rng, 30) {
        descriptor.slice =
            Some(shape_now(&descriptor).iter().map(|&extent| range(rng, extent)).collect());
    }
    descriptor.transpose = chance(rng, 40).then(|| permutation(rng, shape_now(&descriptor).len()));
    descriptor.shape = shape_now(&descriptor);
    descriptor
}

pub fn levels(rng: &mut Rng, rank: usize) -> Vec<Level> {
    let groups = cut(rng, &vec![(); rank]);
    groups
        .iter()
        .map(
            |group| {
                if chance(rng, 45) { Level::Sparse(group.len()) } else { Level::Dense(group.len()) }
            },
        )
        .collect()
}

fn triangular(rng: &mut Rng, dtype: DType) -> Descriptor {
    let (n, blocks) = (pick(rng, &[1_u64, 2, 5, 16, 33, 70, 131]), [rng.u64(1..5), rng.u64(1..5)]);
    let mut descriptor = Descriptor::new(vec![n, n], levels(rng, 2), dtype, 0);
    if chance(rng, 35) {
        descriptor = Descriptor::new(vec![n, n], levels(rng, 4), dtype, 0);
        descriptor.storage_shape =
            vec![n.div_ceil(blocks[0]), n.div_ceil(blocks[1]), blocks[0], blocks[1]];
        (descriptor.combine_dims, descriptor.slice) =
            (Some(vec![vec![0, 2], vec![1, 3]]), Some(vec![[0, n]; 2]));
    }
    descriptor.transpose = rng.bool().then(|| vec![1, 0]);
    let mut symmetries = vec![Symmetry::Symmetric];
    symmetries.extend(dtype.is_complex().then_some(Symmetry::Hermitian));
    symmetries
        .extend((!dtype.is_unsigned_integer() && dtype != DType::Bool).then_some(Symmetry::Skew));
    descriptor.structure = Some(Structure { symmetry: pick(rng, &symmetries), lower: rng.bool() });
    descriptor
}

/// Builds the levels. Gives the arrays, and the stored coordinates of each value.
fn positions(
    rng: &mut Rng,
    descriptor: &mut Descriptor,
    allowed: &dyn Fn(&[usize]) -> bool,
) -> (Vec<(String, Part)>, Vec<Vec<usize>>) {
    let (mut arrays, mut positions, mut dim) = (Vec::new(), vec![Vec::new()], 0);
    let density = pick(rng, &[3, 20, 60, 100]);
    for &level in &descriptor.levels {
        let (sparse, rank) = (matches!(level, Level::Sparse(_)), level.rank());
        let (mut children, mut pointers) = (Vec::new(), vec![0]);
        for parent in &positions {
            let all = indices(sizes(&descriptor.storage_shape[dim..dim + rank])).into_iter();
            let kept = all
                .map(|index| [parent, index.slice()].concat())
                .filter(|child| !sparse || chance(rng, density) && allowed(child));
            children.extend(kept);
            pointers.push(children.len() as u128);
        }
        if sparse {
            arrays.extend((dim > 0).then(|| (format!("pointers_to_{dim}"), pointers)));
            arrays.extend((dim..dim + rank).map(|d| {
                (format!("indices_{d}"), children.iter().map(|child| child[d] as u128).collect())
            }));
        }
        (positions, dim) = (children, dim + rank);
    }
    let mut typed = |numbers: &[u128]| {
        let fits = |dtype: &DType| {
            dtype.is_index()
                && numbers
                    .iter()
                    .all(|&n| n < 1 << (dtype.bits() - usize::from(dtype.is_signed_integer())))
        };
        pick(rng, &DType::ALL.iter().copied().filter(fits).collect::<Vec<_>>())
    };
    descriptor.index_types =
        arrays.iter().map(|(name, numbers)| (name.clone(), typed(numbers))).collect();
    descriptor.stored_values = positions.len() as u64;
    (
        arrays
            .iter()
            .zip(&descriptor.index_types)
            .map(|((name, numbers), (_, dtype))| (name.clone(), part(*dtype, numbers)))
            .collect(),
        positions,
    )
}

fn mirror(bits: u128, dtype: DType, symmetry: Symmetry) -> u128 {
    let top = 1 << (dtype.bits() - 1);
    match symmetry {
        Symmetry::Symmetric => bits,
        Symmetry::Skew if dtype.is_signed_integer() => bits.wrapping_neg() & (2 * top - 1),
        Symmetry::Skew if dtype.is_complex() => bits ^ top ^ 1 << (dtype.bits() / 2 - 1),
        _ => bits ^ top,
    }
}

/// Which tensors to draw, and how to draw the bits of a value.
pub struct Kind<'a> {
    pub dtype: DType,
    pub quantized: bool,
    pub value: &'a dyn Fn(&mut Rng) -> u128,
}

pub fn any_bits(rng: &mut Rng, dtype: DType) -> u128 {
    rng.u128(..) >> (128 - dtype.bits())
}

pub fn tensor(rng: &mut Rng, Kind { dtype, quantized, value }: Kind) -> (Tensor, ArrayD<Cell>) {
    let mut descriptor = if !quantized && chance(rng, 15) {
        triangular(rng, dtype)
    } else {
        let rank = pick(rng, &[0, 1, 2, 2, 2, 2, 3, 3, 3, 4, 4, 4, 5]);
        let (levels, stored) = (levels(rng, rank), shape(rng, rank));
        keys(rng, levels, stored, dtype)
    };
    let (stored_shape, tail, structure) =
        (sizes(&descriptor.storage_shape), descriptor.tail_start(), descriptor.structure);
    let in_triangle = |index: &IxDyn| {
        structure.is_none_or(|structure| {
            index[0] == index[1] || (index[0] > index[1]) == structure.lower
        })
    };
    let origins = oracle::apply_keys(
        ArrayD::from_shape_fn(&stored_shape[..], |index| index.slice()[..tail].to_vec()),
        &descriptor,
    );
    let reaching: std::collections::HashSet<_> = origins
        .indexed_iter()
        .filter(|(index, _)| in_triangle(index))
        .map(|(_, block)| &block[..])
        .collect();
    let (mut arrays, positions) = positions(rng, &mut descriptor, &|block| {
        structure.is_none() || block.len() < tail || reaching.contains(block)
    });

    let skew = structure.is_some_and(|structure| structure.symmetry == Symmetry::Skew);
    let draw = |rng: &mut Rng| {
        Some(value(rng))
            .filter(|&bits| !(skew && dtype.is_signed_integer() && bits == 1 << (dtype.bits() - 1)))
            .unwrap_or(1)
    };
    descriptor.iso = !quantized && !dtype.is_packed() && chance(rng, 10);
    let values: Vec<u128> =
        (0..if descriptor.iso { 1 } else { positions.len() }).map(|_| draw(rng)).collect();
    arrays.push(("values".into(), part(dtype, &values)));
    let mut fill = 0;
    if !quantized
        && structure.is_none_or(|structure| structure.symmetry == Symmetry::Symmetric)
        && chance(rng, 30)
    {
        (fill, descriptor.fill) = (draw(rng), Some(dtype));
        arrays.push(("fill_value".into(), part(dtype, &[fill])));
    }

    let mut meanings = vec![0.0; positions.len()];
    if quantized {
        meanings = formulas::add(rng, &mut descriptor, &mut arrays, &positions, &values);
    }
    let normal = |bits: u128| if dtype == DType::Bool { (bits != 0).into() } else { bits };
    let mut stored =
        ArrayD::from_elem(stored_shape, Cell { bits: normal(fill), value: 0.0, stored: false });
    for (k, position) in positions.iter().enumerate() {
        stored[&position[..]] =
            Cell { bits: normal(values[k % values.len()]), value: meanings[k], stored: true };
    }
    let mut dense = oracle::apply_keys(stored, &descriptor);
    if let Some(structure) = structure {
        dense = ArrayD::from_shape_fn(dense.shape(), |index| match dense[[index[1], index[0]]] {
            _ if in_triangle(&index) => dense[index],
            cell if cell.stored => {
                Cell { bits: mirror(cell.bits, dtype, structure.symmetry), ..cell }
            }
            fill => fill,
        });
    }
    (Tensor::from_parts(descriptor, arrays).unwrap(), dense)
}
