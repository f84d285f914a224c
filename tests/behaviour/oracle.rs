//! What every operation means, in plain `ndarray`. It shares no code with the library.

use binsparse::{Codes, DType, Dense, Descriptor, Span, ViewOp};
use half::{bf16, f16};
use ndarray::{ArrayD, Axis, Dimension, IxDyn, Slice};

/// An element's bits, and its scale if it has one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cell {
    pub bits: u128,
    pub scale: f32,
    pub stored: bool,
}

pub fn reshape<T: Clone>(array: &ArrayD<T>, shape: &[usize]) -> ArrayD<T> {
    ArrayD::from_shape_vec(shape, array.iter().cloned().collect()).unwrap()
}

pub fn sizes(shape: &[u64]) -> Vec<usize> {
    shape.iter().map(|&extent| extent as usize).collect()
}

pub fn apply_keys<T: Clone>(mut array: ArrayD<T>, descriptor: &Descriptor) -> ArrayD<T> {
    if let Some(split) = &descriptor.split_dims {
        array = reshape(&array, &sizes(&split.concat()));
    }
    if let Some(groups) = &descriptor.combine_dims {
        let shape: Vec<usize> = groups
            .iter()
            .map(|group| group.iter().map(|&dim| array.shape()[dim]).product())
            .collect();
        array = reshape(&array.permuted_axes(groups.concat()), &shape);
    }
    for (axis, &[start, end]) in descriptor.slice.iter().flatten().enumerate() {
        array.slice_axis_inplace(Axis(axis), Slice::from(start as usize..end as usize));
    }
    if let Some(transpose) = &descriptor.transpose {
        let inverse =
            (0..transpose.len()).map(|axis| transpose.iter().position(|&to| to == axis).unwrap());
        array = array.permuted_axes(inverse.collect::<Vec<_>>());
    }
    array
}

/// The coordinates of a slice, by walking from its start. Bounds must lie on the axis.
fn coordinates(Span { start, end, step }: Span, extent: usize) -> Vec<usize> {
    let (step, last) = (step.unwrap_or(1), extent as i64 - 1);
    let start = start.unwrap_or(if step > 0 { 0 } else { last });
    let goes_on = |&x: &i64| (0..=last).contains(&x) && end.is_none_or(|end| (end - x) * step > 0);
    (0..).map(|k| start + k * step).take_while(goes_on).map(|x| x as usize).collect()
}

fn select<T: Clone>(array: &ArrayD<T>, axis: usize, indices: &[usize]) -> ArrayD<T> {
    let mut shape = array.shape().to_vec();
    shape[axis] = indices.len();
    ArrayD::from_shape_fn(shape, |mut index| {
        index[axis] = indices[index[axis]];
        array[index].clone()
    })
}

/// Takes negative numbers only as steps and as indices.
pub fn apply_op<T: Clone>(mut array: ArrayD<T>, op: &ViewOp) -> ArrayD<T> {
    let numbers = |list: &[i64]| list.iter().map(|&n| n as usize).collect::<Vec<_>>();
    match op {
        ViewOp::Reshape(shape) => array = reshape(&array, &numbers(shape)),
        ViewOp::Permute(order) => array = array.permuted_axes(numbers(order)),
        ViewOp::Flip(axes) => axes.iter().for_each(|&axis| array.invert_axis(Axis(axis as usize))),
        ViewOp::Expand(shape) => array = array.broadcast(numbers(shape)).unwrap().to_owned(),
        ViewOp::Slice(spans) => {
            for (axis, &span) in spans.iter().enumerate() {
                array = select(&array, axis, &coordinates(span, array.shape()[axis]));
            }
        }
        ViewOp::Take { axis, indices } => {
            let extent = array.shape()[*axis as usize] as i64;
            let indices: Vec<_> = indices.iter().map(|i| i.rem_euclid(extent) as usize).collect();
            array = select(&array, *axis as usize, &indices);
        }
        other => panic!("the oracle does not know {other:?}"),
    }
    array
}

/// The value of a code or a scale, by the definition of its type.
pub fn value(dtype: DType, bits: u128) -> f32 {
    let minifloat = |exponent_bits: u32, mantissa_bits: u32| {
        let (bits, bias) = (bits as i32, (1 << (exponent_bits - 1)) - 1);
        let (exponent, fraction) = (
            bits >> mantissa_bits & ((1 << exponent_bits) - 1),
            (bits & ((1 << mantissa_bits) - 1)) as f32 / (1 << mantissa_bits) as f32,
        );
        let magnitude = if exponent == 0 {
            fraction * 2f32.powi(1 - bias)
        } else {
            (1.0 + fraction) * 2f32.powi(exponent - bias)
        };
        if bits >> (exponent_bits + mantissa_bits) == 1 { -magnitude } else { magnitude }
    };
    match dtype {
        DType::F32 => f32::from_bits(bits as u32),
        DType::F16 => f16::from_bits(bits as u16).to_f32(),
        DType::BF16 => bf16::from_bits(bits as u16).to_f32(),
        DType::F8E5M2 => f16::from_bits((bits as u16) << 8).to_f32(),
        DType::F8E4M3 if bits & 0x7f == 0x7f => f32::NAN,
        DType::F8E4M3 => minifloat(4, 3),
        DType::F4E2M1 => minifloat(2, 1),
        DType::F8E8M0 if bits == 255 => f32::NAN,
        DType::F8E8M0 => 2f64.powi(bits as i32 - 127) as f32,
        _ => (bits as i32 - ((bits as i32 >> (dtype.bits() - 1)) << dtype.bits())) as f32,
    }
}

pub fn unpack(bytes: &[u8], width: usize, count: usize) -> Vec<u128> {
    let bit = |at: usize| u128::from(bytes[at / 8] >> (at % 8) & 1);
    (0..count)
        .map(|index| (0..width).map(|place| bit(index * width + place) << place).sum())
        .collect()
}

pub fn pack(elements: &[u128], width: usize) -> Vec<u8> {
    let mut bytes = vec![0; (elements.len() * width).div_ceil(8)];
    for at in 0..elements.len() * width {
        bytes[at / 8] |= ((elements[at / width] >> (at % width) & 1) as u8) << (at % 8);
    }
    bytes
}

/// A result's elements, each with the scale that its grid gives it.
pub fn cells(dense: &Dense) -> ArrayD<(u128, f32)> {
    let shape = sizes(&dense.shape);
    let bits = unpack(&dense.values, dense.dtype.bits(), shape.iter().product());
    assert_eq!(pack(&bits, dense.dtype.bits()), &dense.values[..], "the length, or spare bits");
    let grid = dense.scales.as_ref().map(|grid| {
        let scales = unpack(&grid.data, grid.dtype.bits(), sizes(&grid.shape).iter().product());
        (ArrayD::from_shape_vec(sizes(&grid.shape), scales).unwrap(), grid)
    });
    let mut bits = bits.into_iter();
    ArrayD::from_shape_fn(shape, |index| {
        let scale = grid
            .as_ref()
            .map_or(1.0, |(scales, grid)| value(grid.dtype, scales[block_of(&index, &grid.block)]));
        (bits.next().unwrap(), scale)
    })
}

fn block_of(index: &IxDyn, block: &[u64]) -> IxDyn {
    IxDyn(
        &index.slice().iter().zip(block).map(|(&x, &block)| x / block as usize).collect::<Vec<_>>(),
    )
}

/// Each element's scale, found by trying every value of the scale's type.
pub fn scales(values: &ArrayD<f32>, codes: Codes, block: &[u64], scale_type: DType) -> ArrayD<f32> {
    let mut largest = ArrayD::<f32>::zeros(
        values.shape().iter().zip(block).map(|(n, &b)| n.div_ceil(b as usize)).collect::<Vec<_>>(),
    );
    for (index, x) in values.indexed_iter() {
        largest[block_of(&index, block)] = largest[block_of(&index, block)].max(x.abs());
    }
    let candidates: Vec<f32> = (0..1 << scale_type.bits().min(16))
        .map(|bits| value(scale_type, bits))
        .take_while(|x| x.is_finite())
        .collect();
    let grid =
        largest.mapv(|largest| match 2.0 * largest / (codes.range().1 - codes.range().0) as f32 {
            exact if scale_type == DType::F32 => exact,
            exact => candidates
                .get(candidates.partition_point(|&scale| scale < exact))
                .copied()
                .unwrap_or(f32::INFINITY),
        });
    ArrayD::from_shape_fn(values.shape(), |index| grid[block_of(&index, block)])
}

/// The value of the code nearest to `ratio`, found by trying every code. Ties go to even bits.
pub fn nearest_code(ratio: f32, codes: Codes) -> f32 {
    let (dtype, (low, high)) = (codes.dtype(), codes.range());
    let ratio = f64::from(ratio.clamp(low as f32, high as f32));
    let all = (0..1 << dtype.bits())
        .map(|bits| (value(dtype, bits), bits % 2))
        .filter(|(x, _)| (low as f32..=high as f32).contains(x));
    let distance = |&(x, odd): &(f32, u128)| ((f64::from(x) - ratio).abs(), odd);
    all.min_by(|a, b| distance(a).partial_cmp(&distance(b)).unwrap()).unwrap().0
}
