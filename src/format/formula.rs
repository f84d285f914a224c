//! The one formula that gives the values of every quantized tensor.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc};

use crate::DType;

/// The part that an array plays in the [`Formula`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Role {
    /// The codes, one for each element.
    Codes,
    /// What is subtracted from a code.
    Zeros,
    /// What that difference is multiplied by.
    Scales,
    /// What is added to that product.
    Offsets,
    /// The zeros of scales that are quantized themselves.
    ScaleZeros,
    /// The scales of those scales.
    ScaleScales,
    /// The offsets of those scales.
    ScaleOffsets,
    /// The zeros of offsets that are quantized themselves.
    OffsetZeros,
    /// The scales of those offsets.
    OffsetScales,
    /// The offsets of those offsets.
    OffsetOffsets,
}

impl Role {
    /// Every role, in the order of a file's arrays.
    pub const ALL: &[Self] = &[
        Self::Codes,
        Self::Zeros,
        Self::Scales,
        Self::Offsets,
        Self::ScaleZeros,
        Self::ScaleScales,
        Self::ScaleOffsets,
        Self::OffsetZeros,
        Self::OffsetScales,
        Self::OffsetOffsets,
    ];

    /// The name of the role's array in a file.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Codes => "values",
            Self::Zeros => "zeros",
            Self::Scales => "scales",
            Self::Offsets => "offsets",
            Self::ScaleZeros => "scales_zeros",
            Self::ScaleScales => "scales_scales",
            Self::ScaleOffsets => "scales_offsets",
            Self::OffsetZeros => "offsets_zeros",
            Self::OffsetScales => "offsets_scales",
            Self::OffsetOffsets => "offsets_offsets",
        }
    }

    /// The zeros, scales and offsets that apply to this role's elements, if it can be quantized.
    pub const fn operands(self) -> Option<[Self; 3]> {
        match self {
            Self::Codes => Some([Self::Zeros, Self::Scales, Self::Offsets]),
            Self::Scales => Some([Self::ScaleZeros, Self::ScaleScales, Self::ScaleOffsets]),
            Self::Offsets => Some([Self::OffsetZeros, Self::OffsetScales, Self::OffsetOffsets]),
            _ => None,
        }
    }
}

/// How codes become values: `(table[code] - zero) * scale + offset`.
///
/// Each step is rounded to `float32`, and absent parts are skipped. A scale or an offset may be a
/// code of the same formula, one level deep. `T` is what is known of each operand: its type and
/// block in a descriptor, its data in a tensor. The codes are not among the operands, since a plain
/// tensor has its elements in the same place.
///
/// ```
/// use binsparse::{Formula, Role};
///
/// let formula = Formula::new().with(Role::Zeros, 8.0).with(Role::Scales, 0.5);
/// assert_eq!(formula.value(11.0, |&operand| operand), 1.5);
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Formula<T> {
    operands: BTreeMap<Role, T>,
    tables: BTreeMap<Role, Arc<[f32]>>,
}

impl<T> Default for Formula<T> {
    fn default() -> Self {
        Self { operands: BTreeMap::new(), tables: BTreeMap::new() }
    }
}

impl<T> Formula<T> {
    /// The formula with no parts, in which a code is its own value.
    pub fn new() -> Self {
        Self::default()
    }

    /// The formula `code * scale`.
    pub fn scaled(scales: T) -> Self {
        Self::new().with(Role::Scales, scales)
    }

    /// With one more operand, or another in its place.
    pub fn with(mut self, role: Role, operand: T) -> Self {
        self.operands.insert(role, operand);
        self
    }

    /// With a table for the codes, the scales or the offsets: an entry for each of their codes.
    pub fn with_table(mut self, role: Role, table: impl Into<Arc<[f32]>>) -> Self {
        self.tables.insert(role, table.into());
        self
    }

    /// The operand in this role.
    pub fn get(&self, role: Role) -> Option<&T> {
        self.operands.get(&role)
    }

    /// The table that the elements in this role index.
    pub fn table(&self, role: Role) -> Option<&[f32]> {
        self.tables.get(&role).map(|table| &**table)
    }

    /// The operands, in the order of [`Role::ALL`].
    pub fn operands(&self) -> impl Iterator<Item = (Role, &T)> {
        self.operands.iter().map(|(&role, operand)| (role, operand))
    }

    #[cfg(feature = "cubecl")]
    pub(crate) fn operands_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.operands.values_mut()
    }

    /// The tables, in the same order.
    pub fn tables(&self) -> impl Iterator<Item = (Role, &[f32])> {
        self.tables.iter().map(|(&role, table)| (role, &**table))
    }

    /// The same formula over other operands.
    pub fn map<U>(&self, mut change: impl FnMut(Role, &T) -> U) -> Formula<U> {
        let Ok(changed) = self.try_map(|role, operand| Ok::<U, Infallible>(change(role, operand)));
        changed
    }

    /// Like [`map`](Self::map), up to the first error.
    pub fn try_map<U, E>(
        &self,
        mut change: impl FnMut(Role, &T) -> Result<U, E>,
    ) -> Result<Formula<U>, E> {
        let operands = self.operands().map(|(role, operand)| Ok((role, change(role, operand)?)));
        Ok(Formula { operands: operands.collect::<Result<_, E>>()?, tables: self.tables.clone() })
    }

    /// The value of one `code`, where `element` gives the number that each operand stores for it.
    pub fn value(&self, code: f32, element: impl Fn(&T) -> f32) -> f32 {
        self.decode(Role::Codes, code, &element)
    }

    /// Whether this is `code * scale` and no more, as most formulas are.
    pub fn is_scaled(&self) -> bool {
        self.tables.is_empty() && self.operands.keys().eq([&Role::Scales])
    }

    /// What a number that is `stored` in this role means.
    pub(crate) fn decode(&self, role: Role, stored: f32, element: &impl Fn(&T) -> f32) -> f32 {
        let apply = |number, (operation, role, operand): (Operation, Role, &T)| {
            operation.apply(number, self.decode(role, element(operand), element))
        };
        self.operations(role).fold(self.look_up(role, stored), apply)
    }

    /// The entry of this role's table, or the `stored` number itself if there is no table.
    pub(crate) fn look_up(&self, role: Role, stored: f32) -> f32 {
        let entry = |table: &[f32]| table.get(stored as usize).copied().unwrap_or(f32::NAN);
        self.table(role).map_or(stored, entry)
    }

    /// What is done to a number in this role after its table, in order, and with which operand.
    pub(crate) fn operations(&self, role: Role) -> impl Iterator<Item = (Operation, Role, &T)> {
        let operations = [Operation::Subtract, Operation::Multiply, Operation::Add];
        let roles = role.operands().into_iter().flatten();
        roles
            .zip(operations)
            .filter_map(|(role, operation)| Some((operation, role, self.get(role)?)))
    }

    /// The formula in which the scales or the offsets are the codes, if they are quantized.
    #[cfg(any(feature = "cubecl", feature = "safetensors"))]
    pub(crate) fn nested(&self, role: Role) -> Option<Formula<&T>> {
        let pairs = role.operands()?.into_iter().zip(Role::Codes.operands()?);
        let operands: BTreeMap<_, _> =
            pairs.filter_map(|(inner, outer)| Some((outer, self.get(inner)?))).collect();
        let tables = BTreeMap::from_iter(self.tables.get(&role).map(|t| (Role::Codes, t.clone())));
        (operands.len() + tables.len() > 0).then_some(Formula { operands, tables })
    }
}

/// One step of the formula.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    Subtract,
    Multiply,
    Add,
}

impl Operation {
    #[inline(always)]
    pub fn apply(self, number: f32, operand: f32) -> f32 {
        match self {
            Self::Subtract => number - operand,
            Self::Multiply => number * operand,
            Self::Add => number + operand,
        }
    }
}

/// An operand as a descriptor declares it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Operand {
    /// The type of its elements.
    pub dtype: DType,
    /// The codes along each stored dimension that share an element, or `None` for one in all.
    pub block: Option<Vec<u64>>,
}

/// The key `quantization` of a descriptor, with the types of its operands.
pub type Quantization = Formula<Operand>;
