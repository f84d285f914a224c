//! The rules on counts, and on the types and lengths of the arrays.

use super::{
    Groups, Level,
    draft::{Count, Draft, Key},
    indices_name, pointers_name, product,
    quantization::Grid,
    report::{Path, Place, Report},
    sparse_dims, tail_start,
    types::Declared,
};
use crate::{DType, Diagnostic, Formula, Severity, format::array::Arrays};

const COUNT: &str = "number_of_stored_values";

/// Gives the number of stored values. `storage_shape` is given only if the levels fit it.
pub(super) fn check(
    draft: &Draft,
    storage_shape: Option<&[u64]>,
    declared: &Declared,
    count: Count,
    arrays: Option<&Arrays>,
    report: &mut Report,
) -> Option<u64> {
    let mut check = Check { declared, arrays, report };
    for (name, dtype) in &declared.types {
        check.presence_and_type(name, *dtype);
    }
    check.length("fill_value", 1, "the fill");
    if declared.iso {
        check.length("values", 1, "an iso value");
    }
    let (levels, shape) = (draft.levels.as_deref()?, storage_shape?);
    let tail = tail_start(levels);
    let mut operands: Vec<_> =
        draft.quantization.given().into_iter().flat_map(Formula::operands).collect();
    operands.retain(|(_, grid)| check.block(grid, shape, tail));

    let listed = check.levels(levels, shape);
    if let Some(mend) = arrays.and_then(|arrays| other_orientation(draft, shape, arrays)) {
        check.report.suggest("array-length", mend);
    }
    let stated = draft.stored_values.given().copied();
    let places = product(shape.iter().copied()).filter(|_| count != Count::OfListedArrays);
    let most = places.unwrap_or(u64::MAX);
    let listed = listed.or_else(|| check.listed_from_count(stated?, most, &shape[tail..]))?;
    let count = check.positions(listed, &shape[tail..])?;
    if let Key::Given(stated) = draft.stored_values
        && stated != count
    {
        let source = match tail {
            0 => "the dense levels hold".into(),
            _ => format!("the length of `indices_{}` implies", tail - 1),
        };
        let fault = Diagnostic::error("stored-count", format!("`{COUNT}` is not what {source}"));
        check.report.at(Path::of(COUNT), fault.expected(count, stated));
        // Either could be the wrong one, so there is nothing to hold `values` to.
        return None;
    }
    if !declared.iso {
        check.length("values", count, "the stored values");
    }
    let mut grouped = shape.to_vec();
    match draft.groups {
        Key::Absent => {}
        Key::Faulty => return None,
        Key::Given((dim, groups)) => {
            let blocks = operands.iter().filter_map(|(_, grid)| grid.block.as_deref());
            check.groups(dim, shape, tail, blocks)?;
            grouped[dim] = groups;
        }
    }
    for (role, Grid { block, .. }) in operands {
        match block {
            Some(block) => {
                let grid = grouped.iter().zip(block).skip(tail).map(|(n, b)| n.div_ceil(*b));
                check.length(role.name(), product(grid.chain([listed]))?, "the blocks");
            }
            None => check.length(role.name(), 1, "an operand without a `block`"),
        }
    }
    Some(count)
}

/// The mend for a CSR matrix with as many pointers as its CSC form has, or the other way round.
fn other_orientation(draft: &Draft, shape: &[u64], arrays: &Arrays) -> Option<String> {
    let (other, axis) = match draft.format?.name {
        "CSR" => ("CSC", "column"),
        "CSC" => ("CSR", "row"),
        _ => return None,
    };
    (shape[0] != shape[1] && arrays.get("pointers_to_1")?.len() == shape[1] + 1)
        .then(|| format!("there is a pointer for each {axis}: is the format \"{other}\"?"))
}

struct Check<'a> {
    declared: &'a Declared,
    arrays: Option<&'a Arrays>,
    report: &'a mut Report,
}

impl Check<'_> {
    fn fault(&mut self, name: &str, fault: Diagnostic) {
        self.report.add(Place::Array, fault.in_array(name, None));
    }

    fn presence_and_type(&mut self, name: &str, declared: DType) {
        let Some(arrays) = self.arrays else { return };
        let Some(real) = arrays.get(name).map(|array| array.dtype()) else {
            let message = format!("the array `{name}` is missing");
            return self.fault(name, Diagnostic::error("array-missing", message));
        };
        let carrier = declared.carrier();
        let fault = match holds(real, declared) {
            true if real == declared && real != carrier => {
                let message = format!("`{name}` has the container's own type for {declared}");
                Diagnostic::error("array-type", message)
                    .with_severity(Severity::Warning)
                    .help(format!("store it as {carrier}"))
            }
            true => return,
            false => {
                let message = format!("`{name}` is declared as {declared}, but holds another type");
                Diagnostic::error("array-type", message).expected(carrier, real)
            }
        };
        self.fault(name, fault);
    }

    /// Checks that an array holds `count` elements of its declared type, which are for `purpose`.
    fn length(&mut self, name: &str, count: u64, purpose: &str) {
        let array = self.arrays.and_then(|arrays| arrays.get(name));
        let Some((array, declared)) = array.zip(self.declared.get(name)) else { return };
        let real = array.dtype();
        let expected = (u128::from(count) * declared.bits() as u128).div_ceil(real.bits() as u128);
        if holds(real, declared) && u128::from(array.len()) != expected {
            let message = format!("`{name}` has the wrong length for {purpose}");
            let mut expected = expected.to_string();
            if real.bits() != declared.bits() {
                expected += &format!(" ({count} of {declared}, as {real})");
            }
            let fault = Diagnostic::error("array-length", message).expected(expected, array.len());
            self.fault(name, fault);
        }
    }

    /// Checks pointers and indices. Gives the positions of the last sparse level if they are known,
    /// or the root's one if there is no such level.
    fn levels(&mut self, levels: &[Level], shape: &[u64]) -> Option<u64> {
        let (mut listed, mut dense_start) = (Some(1), 0);
        for dims in sparse_dims(levels) {
            let parents = listed.and_then(|n| self.positions(n, &shape[dense_start..dims.start]));
            if let Some((parents, name)) = parents.zip(pointers_name(dims.start)) {
                let purpose = format!("{parents} positions in the level above, plus one");
                self.length(&name, parents + 1, &purpose);
            }
            let first = indices_name(dims.start);
            listed = self.arrays.and_then(|arrays| arrays.get(&first)).map(|array| array.len());
            for (dim, listed) in dims.clone().skip(1).filter_map(|dim| Some((dim, listed?))) {
                self.length(&indices_name(dim), listed, &format!("a level with `{first}`"));
            }
            dense_start = dims.end;
        }
        listed
    }

    /// The positions that dense dimensions make of `parents`.
    fn positions(&mut self, parents: u64, dense: &[u64]) -> Option<u64> {
        let positions = product(dense.iter().copied().chain([parents]));
        if positions.is_none() {
            let message = format!("the dense extents {dense:?} give 2^63 positions or more");
            self.report.at(Path::of(COUNT), Diagnostic::error("stored-count", message));
        }
        positions
    }

    /// The positions of the last sparse level, from the count alone.
    fn listed_from_count(&mut self, count: u64, most: u64, tail: &[u64]) -> Option<u64> {
        let each = product(tail.iter().copied()).unwrap_or(u64::MAX);
        let (message, expected) = if count > most {
            ("more values are stored than the tensor has places", format!("at most {most}"))
        } else if !count.is_multiple_of(each) {
            (
                "the count must cover whole blocks, with their padding",
                format!("a multiple of {each}"),
            )
        } else {
            return Some(count.checked_div(each).unwrap_or(0));
        };
        let fault = Diagnostic::error("stored-count", message).expected(expected, count);
        self.report.at(Path::of(COUNT), fault);
        None
    }

    /// Checks a list of groups along `dim`, for operands with these `blocks`.
    fn groups<'b>(
        &mut self,
        dim: usize,
        shape: &[u64],
        tail: usize,
        mut blocks: impl Iterator<Item = &'b [u64]>,
    ) -> Option<()> {
        let message = match shape.get(dim) {
            _ if tail > 0 => "only a tensor without sparse levels can have `groups`".into(),
            None => format!("there is no stored dimension {dim}"),
            Some(_) if blocks.any(|block| block[dim] != 1) => {
                format!("with `groups`, each `block` has the extent 1 along dimension {dim}")
            }
            Some(&extent) => {
                self.length(Groups::ARRAY, extent, "its dimension");
                return Some(());
            }
        };
        let path = Path::of("quantization").join(Groups::ARRAY);
        self.report.at(path, Diagnostic::error("quantization-groups", message));
        None
    }

    /// Whether an operand's block fits the stored dimensions.
    fn block(&mut self, grid: &Grid, shape: &[u64], tail: usize) -> bool {
        let Some(block) = &grid.block else { return true };
        let path = grid.path.join("block");
        if block.len() != shape.len() {
            let message = "`block` needs one extent for each stored dimension";
            let fault = Diagnostic::error("quantization-block", message);
            self.report.at(path, fault.expected(shape.len(), block.len()));
            return false;
        }
        for dim in (0..tail).filter(|&dim| block[dim] != 1) {
            let message = format!("a block cannot span dimension {dim}, outside the dense tail");
            let fault = Diagnostic::error("quantization-block", message);
            self.report.at(path.join(dim), fault.expected(1, block[dim]));
        }
        block[..tail].iter().all(|&extent| extent == 1)
    }
}

/// Whether an array of the type `real` has the bytes of `declared` elements.
fn holds(real: DType, declared: DType) -> bool {
    real == declared
        || real == declared.carrier()
        || matches!((declared, real), (DType::Bool, DType::I8) | (DType::F16, DType::U16))
}
