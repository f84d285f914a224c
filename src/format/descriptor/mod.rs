//! The JSON descriptor, checked.

mod arrays;
mod dialect;
mod draft;
mod keywords;
mod layouts;
mod names;
mod quantization;
mod report;
mod reshape;
mod schema;
#[cfg(test)]
mod tests;
mod text;
mod tree;
mod types;
mod unsigned_skew;
mod write;

use std::{collections::BTreeMap, ops::Range};

use serde_json::Value;

use crate::{
    DType, Diagnostic, Diagnostics, Quantization, Result, Symmetry, format::array::Arrays,
};
use draft::{Count, Draft};
pub(crate) use names::explain_missing;
use report::Report;
use text::Text;

/// Where a descriptor's text comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Provenance {
    /// A `.json` file, which people type: dialects are errors, and `arrays` is not a user's key.
    Typed,
    /// Any other container: dialects are warnings.
    Written,
}

/// What a tensor's descriptor says. Extents and counts are below 2^63.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Descriptor {
    /// The named format, such as `CSR`, or `None` for `custom`. `levels` and `transpose` hold its meaning.
    pub format: Option<&'static str>,
    /// The logical shape.
    pub shape: Vec<u64>,
    /// The shape that the levels describe, in stored order, whether or not the key was given.
    pub storage_shape: Vec<u64>,
    /// The levels above the element level, outermost first.
    pub levels: Vec<Level>,
    /// The extents that each stored dimension is split into.
    pub split_dims: Option<Vec<Vec<u64>>>,
    /// The groups of dimensions that are then combined.
    pub combine_dims: Option<Vec<Vec<usize>>>,
    /// The `[start, end]` that each dimension is then cut to.
    pub slice: Option<Vec<[u64; 2]>>,
    /// The logical dimension that each dimension then becomes.
    pub transpose: Option<Vec<usize>>,
    /// The positions in the element level, padding included.
    pub stored_values: u64,
    /// The type of the values; of the codes, if the tensor is quantized.
    pub value_type: DType,
    /// Whether one value serves all stored positions.
    pub iso: bool,
    /// The type of each array of pointers and indices, by name.
    pub index_types: Vec<(String, DType)>,
    /// The type of `fill_value`, if there is one.
    pub fill: Option<DType>,
    /// How one triangle of a matrix gives the other.
    pub structure: Option<Structure>,
    /// How codes and their operands give values.
    pub quantization: Option<Quantization>,
    /// The list through which codes find their operands along one stored dimension.
    pub groups: Option<Groups>,
    /// The user's own keys, beside `binsparse`. An unquoted `NaN` or `Infinity` is a string here.
    pub user_keys: serde_json::Map<String, Value>,
    /// The source text of each user's key that a [`Value`] would respell or round, such as an
    /// integer past 64 bits. [`to_text`](Self::to_text) uses it while the key is unchanged.
    pub user_key_text: BTreeMap<String, String>,
}

impl Descriptor {
    /// The most dimensions that a shape can have, at any step.
    pub const MAX_RANK: usize = 32;
    /// The longest text, with the user's keys but without a JSON file's `arrays`.
    pub const MAX_BYTES: usize = 16 << 20;
    /// The most JSON values in the `binsparse` object. Rank 32 with every key needs about 1,600.
    pub const MAX_VALUES: usize = 4096;
    /// The deepest nesting of JSON lists and objects. A chain of 32 levels needs 36.
    pub const MAX_NESTING: usize = 100;

    /// A custom format with no reshaping, `uint64` indices and no optional keys.
    pub fn new(shape: Vec<u64>, levels: Vec<Level>, value_type: DType, stored_values: u64) -> Self {
        Self {
            format: None,
            storage_shape: shape.clone(),
            shape,
            index_types: index_names(&levels).into_iter().map(|name| (name, DType::U64)).collect(),
            levels,
            split_dims: None,
            combine_dims: None,
            slice: None,
            transpose: None,
            stored_values,
            value_type,
            iso: false,
            fill: None,
            structure: None,
            quantization: None,
            groups: None,
            user_keys: serde_json::Map::new(),
            user_key_text: BTreeMap::new(),
        }
    }

    /// Reads and checks a descriptor alone, as in a `.json` file. Gives the warnings too.
    ///
    /// ```
    /// let (descriptor, warnings) = binsparse::Descriptor::from_json(
    ///     r#"{"binsparse": {"version": "0.1.0", "format": "DMATC", "shape": [2, 3],
    ///         "number_of_stored_values": 6, "data_types": {"values": "float32"}}}"#,
    /// )?;
    /// assert_eq!(descriptor.storage_shape, [3, 2]);
    /// assert!(warnings.is_empty());
    /// # Ok::<(), binsparse::Error>(())
    /// ```
    pub fn from_json(text: &str) -> Result<(Self, Diagnostics)> {
        Ok(Self::parse(text, Provenance::Typed, None)?)
    }

    /// Makes all checks that need no array data: with `arrays`, also that each implied array is
    /// there with the right type and length. Gives the warnings, or all independent faults.
    /// [`adapt`](Self::adapt) the arrays before they are read.
    pub(crate) fn parse(
        text: &str,
        provenance: Provenance,
        arrays: Option<&Arrays>,
    ) -> Result<(Self, Diagnostics), Diagnostics> {
        let mut report = Report::default();
        let (source, mut wrapper) = Text::read(text, provenance, &mut report)?;
        let count =
            match dialect::normalize(&mut wrapper, provenance, arrays.is_some(), &mut report) {
                false => Count::Implied,
                true if provenance == Provenance::Typed && source.has_arrays() => {
                    Count::OfListedArrays
                }
                true => Count::Stated,
            };
        let mut arrays = arrays.cloned();
        if provenance == Provenance::Written && dialect::sign_skew_values(&mut wrapper, &mut report)
        {
            arrays.iter_mut().for_each(unsigned_skew::widen);
        }
        let descriptor = Draft::check(&wrapper, count, arrays.as_ref(), &mut report);
        let diagnostics = report.finish(|fault, path, at_key| source.point(fault, path, at_key));
        let (Some(mut descriptor), Value::Object(mut user_keys)) = (descriptor, wrapper) else {
            return Err(diagnostics);
        };
        user_keys.shift_remove("binsparse");
        descriptor.user_key_text = source.respelled(&user_keys);
        descriptor.user_keys = user_keys;
        Ok((descriptor, diagnostics))
    }

    /// Makes the checks of [`parse`](Self::parse) on a descriptor that was built in code.
    pub(crate) fn check(&self, arrays: &Arrays) -> Result<(), Diagnostics> {
        if let Some(fault) = self.unwritten_fault() {
            return Err(vec![fault].into());
        }
        let mut report = Report::default();
        let wrapper = serde_json::json!({"binsparse": self.binsparse_object()});
        match Draft::check(&wrapper, Count::Stated, Some(arrays), &mut report) {
            Some(_) => Ok(()),
            None => Err(report.finish(|fault, _, _| fault)),
        }
    }

    /// A fault of the fields that their JSON would hide, or that keeps it from being built.
    fn unwritten_fault(&self) -> Option<Diagnostic> {
        if self.levels.len().max(total_rank(&self.levels)) > Self::MAX_RANK {
            let message = format!("the levels have more than {} dimensions", Self::MAX_RANK);
            return Some(Diagnostic::error("limit", message));
        }
        let fits = |format: &names::NamedFormat| {
            format.levels == self.levels
                && format.transpose().is_none_or(|order| Some(order) == self.transpose)
        };
        if let Some(name) =
            self.format.filter(|name| !names::NamedFormat::find(name).is_some_and(fits))
        {
            let message =
                format!("the levels and `transpose` are not those of the format {name:?}");
            return Some(Diagnostic::error("format-custom", message).help("set `format` to None"));
        }
        if let Some(fault) = self.quantization.as_ref().and_then(quantization::unwritten_fault) {
            return Some(fault);
        }
        let types = self.array_types();
        let repeated = (1..types.len()).find(|&k| types[..k].iter().any(|t| t.0 == types[k].0))?;
        let message = format!("{:?} has more than one type", types[repeated].0);
        Some(Diagnostic::error("data-types", message))
    }

    /// The name and declared type, without `iso`, of each array: pointers and indices in level
    /// order, then `values`, `fill_value`, the operands of `quantization` and its `groups`.
    pub fn array_types(&self) -> Vec<(String, DType)> {
        let order = index_names(&self.levels);
        let mut types = self.index_types.clone();
        types.sort_by_key(|(name, _)| order.iter().position(|implied| implied == name));
        types.push(("values".into(), self.value_type));
        types.extend(self.fill.map(|dtype| ("fill_value".into(), dtype)));
        let operands = self.quantization.iter().flat_map(Quantization::operands);
        types.extend(operands.map(|(role, operand)| (role.name().into(), operand.dtype)));
        types.extend(self.groups.map(|groups| (Groups::ARRAY.into(), groups.dtype)));
        types
    }

    /// The first stored dimension after the last sparse level, or 0 if no level is sparse.
    pub fn tail_start(&self) -> usize {
        tail_start(&self.levels)
    }

    /// Whether a position of a sparse level may have nothing stored under it.
    pub(crate) fn allows_empty_fibres(&self) -> bool {
        !matches!(self.format, Some("DCSR" | "DCSC"))
    }

    /// Along each logical axis, the extent before `slice` and the part of it that is no padding.
    pub(crate) fn padded_axes(&self) -> Vec<(u64, Range<u64>)> {
        let mut axes: Vec<_> = self.shape.iter().map(|&extent| (extent, 0..extent)).collect();
        let uncut = self.shape_steps().into_iter().take_while(|(key, _)| *key != "slice").last();
        for (dim, (&[start, end], extent)) in
            self.slice.iter().flatten().zip(uncut.unwrap_or_default().1).enumerate()
        {
            axes[self.transpose.as_ref().map_or(dim, |order| order[dim])] = (extent, start..end);
        }
        axes
    }
}

/// The key `quantization.groups`: along one stored dimension, the array `groups` says which element
/// of each operand a code has. GPTQ's act-order needs this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Groups {
    /// That dimension.
    pub dim: usize,
    /// The elements that an operand has along it.
    pub count: u64,
    /// The type of the array.
    pub dtype: DType,
}

impl Groups {
    pub(crate) const ARRAY: &str = "groups";
}

/// One level of storage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    /// Every coordinate of this many dimensions.
    Dense(usize),
    /// Listed coordinates of this many dimensions.
    Sparse(usize),
}

impl Level {
    /// The stored dimensions that the level takes.
    pub const fn rank(self) -> usize {
        let (Self::Dense(rank) | Self::Sparse(rank)) = self;
        rank
    }
}

fn total_rank(levels: &[Level]) -> usize {
    levels.iter().fold(0, |sum, level| sum.saturating_add(level.rank()))
}

fn tail_start(levels: &[Level]) -> usize {
    let last = levels.iter().rposition(|level| matches!(level, Level::Sparse(_)));
    last.map_or(0, |last| total_rank(&levels[..=last]))
}

/// The stored dimensions of each sparse level.
pub(crate) fn sparse_dims(levels: &[Level]) -> impl Iterator<Item = Range<usize>> {
    let sparse = (0..levels.len()).filter(|&k| matches!(levels[k], Level::Sparse(_)));
    sparse.map(|k| total_rank(&levels[..k])..total_rank(&levels[..=k]))
}

pub(crate) fn indices_name(dim: usize) -> String {
    format!("indices_{dim}")
}

/// The pointers of the sparse level that starts at `dim`. The root has none.
pub(crate) fn pointers_name(dim: usize) -> Option<String> {
    (dim > 0).then(|| format!("pointers_to_{dim}"))
}

/// The arrays of pointers and indices that the levels imply, in order.
fn index_names(levels: &[Level]) -> Vec<String> {
    let names = sparse_dims(levels)
        .flat_map(|dims| pointers_name(dims.start).into_iter().chain(dims.map(indices_name)));
    // Levels that imply more are refused, but not before `Descriptor::new` has come here.
    names.take(2 * Descriptor::MAX_RANK).collect()
}

/// The product, or a number that the descriptor's check refuses.
fn saturating_product(factors: impl IntoIterator<Item = u64>) -> u64 {
    factors.into_iter().fold(1, u64::saturating_mul)
}

/// The product if it is below 2^63, as it is with a factor of 0 however large the others are.
fn product(factors: impl IntoIterator<Item = u64>) -> Option<u64> {
    Some(saturating_product(factors)).filter(|&product| product < 1 << 63)
}

/// A matrix of which one triangle is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Structure {
    /// What an entry's mirror is.
    pub symmetry: Symmetry,
    /// Whether the lower triangle is the stored one.
    pub lower: bool,
}
