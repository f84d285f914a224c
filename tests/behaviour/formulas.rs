//! Random formulas, with the value that each stored code has under them.

use std::collections::{BTreeMap, BTreeSet};

use binsparse::{DType, Dense, Descriptor, Error, Formula, Operand, Part, Role, Tensor};
use fastrand::Rng;
use ndarray::ArrayD;

use crate::{
    oracle::{self, Cell, canonical},
    random::{any_bits, chance, part, pick},
};

fn any_type(rng: &mut Rng, suits: fn(DType) -> bool) -> DType {
    pick(rng, &Vec::from_iter(DType::ALL.iter().copied().filter(|&dtype| suits(dtype))))
}

pub fn code_type(rng: &mut Rng) -> DType {
    any_type(rng, DType::is_code)
}

/// The bits of a finite element. Floats are of any size, or all near one `size`, so that sums of
/// them round and cancel.
fn finite(rng: &mut Rng, dtype: DType, size: Option<f32>) -> u128 {
    let is_near = |x: f32| {
        size.is_none_or(|size| x == 0.0 || (size / 300.0..size * 300.0).contains(&x.abs()))
    };
    let has_wide_range = matches!(dtype, DType::F32 | DType::BF16 | DType::F8E8M0);
    let suits = |x: f32| x.is_finite() && (!has_wide_range || is_near(x));
    let mut all = std::iter::repeat_with(|| {
        if chance(rng, 1) && !has_wide_range { 0 } else { any_bits(rng, dtype) }
    });
    all.find(|&bits| suits(oracle::value(dtype, bits))).unwrap()
}

/// Which operands there are: most often the few that real packings have.
fn roles(rng: &mut Rng) -> Vec<Role> {
    if chance(rng, 20) {
        return vec![Role::Scales];
    }
    let mut roles = Vec::new();
    for (role, percent) in Role::Codes.operands().unwrap().into_iter().zip([40, 85, 45]) {
        if chance(rng, percent) {
            roles.push(role);
            let nests = chance(rng, 40);
            roles.extend(role.operands().into_iter().flatten().filter(|_| nests && rng.bool()));
        }
    }
    if roles.is_empty() { vec![Role::Zeros] } else { roles }
}

/// Gives a descriptor a formula, and `arrays` its operands. The `codes` are stored at these
/// `positions`, and their values are returned.
pub fn add(
    rng: &mut Rng,
    descriptor: &mut Descriptor,
    arrays: &mut Vec<(String, Part)>,
    positions: &[Vec<usize>],
    codes: &[u128],
) -> Vec<f32> {
    let (rank, tail) = (descriptor.storage_shape.len(), descriptor.tail_start());
    let size = pick(rng, &[Some(1.0), Some(1.0), Some(1.0), Some(1e-19), Some(1e-38), None]);
    let (mut formula, mut stored) = (Formula::new(), BTreeMap::new());
    stored.insert(
        Role::Codes,
        Vec::from_iter(codes.iter().map(|&bits| oracle::value(descriptor.value_type, bits))),
    );
    for role in roles(rng) {
        let dtype =
            if rng.bool() { pick(rng, DType::SCALES) } else { any_type(rng, DType::is_operand) };
        let extent = |dim| if dim < tail { 1 } else { pick(rng, &[1, 1, 2, 3, 4, 8, 16, 32]) };
        let block = Some(Vec::from_iter((0..rank).map(extent))).filter(|_| chance(rng, 80));
        let group = |position: &Vec<usize>| {
            Vec::from_iter(
                block.iter().flatten().zip(position).map(|(&block, x)| x / block as usize),
            )
        };
        let groups: BTreeSet<_> =
            positions.iter().map(group).chain(block.is_none().then(Vec::new)).collect();
        let grid: BTreeMap<_, _> =
            groups.into_iter().map(|group| (group, finite(rng, dtype, size))).collect();
        stored.insert(
            role,
            positions.iter().map(|at| oracle::value(dtype, grid[&group(at)])).collect(),
        );
        arrays.push((role.name().into(), part(dtype, &Vec::from_iter(grid.into_values()))));
        formula = formula.with(role, Operand { dtype, block });
    }
    for role in [Role::Codes, Role::Scales, Role::Offsets] {
        let own = formula.get(role).map(|operand| operand.dtype);
        let dtype = if role == Role::Codes { Some(descriptor.value_type) } else { own };
        if let Some(dtype) = dtype.filter(|dtype| dtype.is_unsigned_integer() && rng.bool()) {
            let mut table = Vec::from_iter(
                (0..1 << dtype.bits())
                    .map(|_| f32::from_bits(finite(rng, DType::F32, size) as u32)),
            );
            let zero = rng.usize(..table.len());
            table[zero] *= pick(rng, &[0.0, 0.0, 0.0, 1.0]);
            formula = formula.with_table(role, table);
        }
    }
    let value = |k: usize| {
        oracle::evaluate(&formula, &|role| stored.get(&role).map(|numbers: &Vec<f32>| numbers[k]))
    };
    let values = (0..positions.len()).map(value).collect();
    descriptor.quantization = Some(formula);
    values
}

/// Whether the error is that no code means 0, and the formula has a part that may have no 0.
pub fn lacks_blank(tensor: &Tensor, error: &Error) -> bool {
    let formula = tensor.descriptor().quantization.as_ref().unwrap();
    let may_lack = formula.tables().count() > 0
        || formula.operands().any(|(_, operand)| operand.dtype == DType::F8E8M0);
    may_lack && error.to_string().contains("no code of this formula means 0")
}

/// Checks that each stored code is where it should be, and that every element has its value.
pub fn assert_codes(dense: &Dense, expected: &ArrayD<Cell>, context: &str) {
    let found = oracle::cells(dense);
    assert_eq!(found.shape(), expected.shape(), "{context}");
    for ((index, &(bits, value)), cell) in found.indexed_iter().zip(expected) {
        let is_right =
            canonical(value) == canonical(cell.value) && (bits == cell.bits || !cell.stored);
        assert!(is_right, "code {bits} means {value:e} at {index:?}, not {cell:?}, in {context}");
    }
}
