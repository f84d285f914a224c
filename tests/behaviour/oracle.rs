//! What every operation means, in plain `ndarray`. It shares no code with the library.

use binsparse::{DType, Dense, Descriptor, Formula, Role, Span, ViewOp};
use half::{bf16, f16};
use ndarray::{ArrayD, Axis, Dimension, IxDyn, Slice};

/// An element's bits, and its value if it is a code.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cell {
    pub bits: u128,
    pub value: f32,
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
        _ if dtype.is_unsigned_integer() => bits as f32,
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

/// `(table[code] - zero) * scale + offset`. `stored` gives the number that a part stores for the
/// code, if the formula has that part.
pub fn evaluate<T>(formula: &Formula<T>, stored: &dyn Fn(Role) -> Option<f32>) -> f32 {
    let level = |role, zero: Option<f32>, scale: Option<f32>, offset: Option<f32>| {
        let mut number = stored(role)?;
        if let Some(table) = formula.table(role) {
            number = table[number as usize];
        }
        number = zero.map_or(number, |zero| number - zero);
        number = scale.map_or(number, |scale| number * scale);
        Some(offset.map_or(number, |offset| number + offset))
    };
    use Role::*;
    let scale = level(Scales, stored(ScaleZeros), stored(ScaleScales), stored(ScaleOffsets));
    let offset = level(Offsets, stored(OffsetZeros), stored(OffsetScales), stored(OffsetOffsets));
    level(Codes, stored(Zeros), scale, offset).unwrap()
}

/// The number that an operand of a result stores for each element.
pub fn operand(dense: &Dense, role: Role) -> Option<ArrayD<f32>> {
    let grid = dense.operand(role)?;
    let elements = unpack(&grid.data, grid.dtype.bits(), sizes(&grid.shape).iter().product());
    assert_eq!(pack(&elements, grid.dtype.bits()), &grid.data[..], "the length, or spare bits");
    let numbers = ArrayD::from_shape_vec(sizes(&grid.shape), elements)
        .unwrap()
        .mapv(|bits| value(grid.dtype, bits));
    Some(ArrayD::from_shape_fn(sizes(&dense.shape), |index| numbers[block_of(&index, &grid.block)]))
}

/// A result's elements, each with its value if it is a code.
pub fn cells(dense: &Dense) -> ArrayD<(u128, f32)> {
    let (shape, dtype) = (sizes(&dense.shape), dense.element_type);
    let bits = unpack(&dense.values, dtype.bits(), shape.iter().product());
    assert_eq!(pack(&bits, dtype.bits()), &dense.values[..], "the length, or spare bits");
    let spread = |formula: &Formula<_>| {
        formula.map(|role, _| operand(dense, role).unwrap().into_raw_vec_and_offset().0)
    };
    let formula = dense.formula.as_ref().map(spread);
    let cells = bits.iter().enumerate().map(|(k, &bits)| {
        let evaluate = |formula: &Formula<Vec<f32>>| {
            evaluate(formula, &|role| match role {
                Role::Codes => Some(value(dtype, bits)),
                _ => formula.get(role).map(|numbers| numbers[k]),
            })
        };
        (bits, formula.as_ref().map_or(0.0, evaluate))
    });
    ArrayD::from_shape_vec(shape, cells.collect()).unwrap()
}

pub fn block_of(index: &IxDyn, block: &[u64]) -> IxDyn {
    IxDyn(
        &index.slice().iter().zip(block).map(|(&x, &block)| x / block as usize).collect::<Vec<_>>(),
    )
}

/// The bits of a value, with one pattern for all NaNs.
pub fn canonical(x: f32) -> u32 {
    if x.is_nan() { f32::NAN } else { x }.to_bits()
}
