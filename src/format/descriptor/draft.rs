//! A descriptor while it is checked: each rule runs if the keys that it needs are sound.

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{
    Descriptor, Groups, Level, Structure, arrays,
    names::NamedFormat,
    quantization::{self, Grid},
    report::{Path, Place, Report},
    reshape::{self, Reshaping},
    schema, total_rank, types,
};
use crate::{Diagnostic, Formula, format::array::Arrays};

/// What is known of a key.
#[derive(Clone, Debug)]
pub(super) enum Key<T> {
    Absent,
    /// It is at fault, and that has been reported.
    Faulty,
    Given(T),
}

impl<T> Key<T> {
    pub fn given(&self) -> Option<&T> {
        if let Self::Given(value) = self { Some(value) } else { None }
    }

    pub fn is_absent(&self) -> bool {
        matches!(self, Self::Absent)
    }

    fn into_option(self) -> Option<T> {
        if let Self::Given(value) = self { Some(value) } else { None }
    }
}

impl<T> From<Option<T>> for Key<T> {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Absent, Self::Given)
    }
}

/// What `number_of_stored_values` is worth.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Count {
    Stated,
    /// It counts a JSON file's arrays, which are read after the descriptor. If it is more than the
    /// tensor has places, they have duplicates, and those can be repaired.
    OfListedArrays,
    /// It is a stand-in for the count that the arrays give.
    Implied,
}

/// The keys in their Rust types. `None` stands for one that is missing or at fault.
pub(super) struct Draft {
    pub format: Option<&'static NamedFormat>,
    pub levels: Option<Vec<Level>>,
    pub shape: Option<Vec<u64>>,
    pub storage_shape: Key<Vec<u64>>,
    pub reshaping: Reshaping,
    pub stored_values: Key<u64>,
    pub fill: Key<bool>,
    pub structure: Option<Structure>,
    pub quantization: Key<Formula<Grid>>,
    /// The dimension and the count of its `groups`.
    pub groups: Key<(usize, u64)>,
}

impl Draft {
    /// Runs every rule on a wrapper in the standard form. Gives no user's keys, and nothing if
    /// `report` has an error.
    pub fn check(
        wrapper: &Value,
        count: Count,
        arrays: Option<&Arrays>,
        report: &mut Report,
    ) -> Option<Descriptor> {
        if count_values(&wrapper["binsparse"]) > Descriptor::MAX_VALUES {
            let message = format!("`binsparse` holds more than {} values", Descriptor::MAX_VALUES);
            report.add(Place::Key(Path::descriptor()), Diagnostic::error("limit", message));
            return None;
        }
        schema::check(wrapper, report);
        let keys = wrapper.get("binsparse").filter(|keys| keys.is_object())?;
        let mut draft = Reader { wrapper, report }.draft();
        if count == Count::Implied {
            draft.stored_values = Key::Absent;
        }

        let storage_shape = reshape::check(&draft, report);
        let declared = types::check(&draft, &keys["data_types"], report);
        let formula = draft.quantization.given();
        let quantization =
            formula.and_then(|formula| quantization::check(formula, &declared, report));
        let stored_values =
            arrays::check(&draft, storage_shape.as_deref(), &declared, count, arrays, report);
        if report.failed() {
            return None;
        }

        let Reshaping { split_dims, combine_dims, slice, transpose, .. } = draft.reshaping;

        let levels = draft.levels?;
        Some(Descriptor {
            format: draft.format.map(|format| format.name),
            storage_shape: storage_shape?,
            split_dims: split_dims.into_option(),
            combine_dims: combine_dims.into_option(),
            slice: slice.into_option(),
            transpose: transpose.into_option(),
            iso: declared.iso,
            index_types: declared.indices(&levels),
            fill: declared.get("fill_value"),
            structure: draft.structure,
            quantization,
            groups: (draft.groups.given().zip(declared.get(Groups::ARRAY)))
                .map(|(&(dim, count), dtype)| Groups { dim, count, dtype }),
            ..Descriptor::new(draft.shape?, levels, declared.get("values")?, stored_values?)
        })
    }
}

struct Reader<'a> {
    wrapper: &'a Value,
    report: &'a mut Report,
}

impl Reader<'_> {
    fn draft(&mut self) -> Draft {
        let name = self.key::<String>("format").into_option();
        let format = name.as_deref().and_then(NamedFormat::find);
        let (level, inner) =
            (Path::of("custom").join("level"), Path::of("custom").join("transpose"));
        let levels = match format {
            Some(format) => Some(format.levels.to_vec()),
            None => self.read(&level, levels_of).into_option(),
        };
        let implied = match format {
            Some(format) => format.transpose().into(),
            // Without sound levels or a sound name, there is no telling.
            None if levels.is_none() && self.value(&level).is_none() => Key::Faulty,
            None => self.read(&inner, typed),
        };
        let (transpose, transpose_path) = match (self.key("transpose"), implied) {
            (Key::Absent, implied) => (implied, format.is_none().then_some(inner)),
            (beside, Key::Absent) => (beside, Some(Path::of("transpose"))),
            _ => (Key::Faulty, Some(Path::of("transpose"))),
        };

        Draft {
            format,
            levels: levels.filter(|levels| self.within_rank(&level, total_rank(levels))),
            shape: self.shape("shape").into_option(),
            storage_shape: self.shape("storage_shape"),
            reshaping: Reshaping {
                split_dims: self.key("split_dims"),
                combine_dims: self.key("combine_dims"),
                slice: self.key("slice"),
                transpose,
                transpose_path,
            },
            stored_values: self.key("number_of_stored_values"),
            fill: self.key("fill"),
            structure: self.key::<String>("structure").given().and_then(|s| Structure::find(s)),
            quantization: self.read(&Path::of("quantization"), quantization::read),
            groups: self
                .read(&Path::of("quantization").join(Groups::ARRAY), quantization::read_groups),
        }
    }

    fn value(&self, path: &Path) -> Option<&Value> {
        path.0.iter().try_fold(self.wrapper, |value, step| value.get(step))
    }

    fn read<T>(&mut self, path: &Path, convert: impl Fn(&Value) -> Option<T>) -> Key<T> {
        if self.report.is_set_aside(path) {
            return Key::Faulty;
        }
        match self.value(path).map(convert) {
            None => Key::Absent,
            Some(Some(value)) => Key::Given(value),
            // The schema takes 1e18 for an integer, but its digits may have been rounded.
            Some(None) => {
                let message = format!("`{}` holds a number that is not exact", path.name());
                // Of what `quantization` holds, only a block has counts.
                let counts = if *path == Path::of("quantization") {
                    path.join("block")
                } else {
                    path.clone()
                };
                let fault = Diagnostic::error(schema::rule_of(&counts), message);
                self.report.at(path.clone(), fault.help("write all its digits, with no point"));
                Key::Faulty
            }
        }
    }

    fn key<T: DeserializeOwned>(&mut self, name: &str) -> Key<T> {
        self.read(&Path::of(name), typed)
    }

    fn shape(&mut self, name: &str) -> Key<Vec<u64>> {
        match self.key::<Vec<u64>>(name) {
            Key::Given(shape) if !self.within_rank(&Path::of(name), shape.len()) => Key::Faulty,
            key => key,
        }
    }

    fn within_rank(&mut self, path: &Path, rank: usize) -> bool {
        reshape::within_rank(path, rank, self.report)
    }
}

pub(super) fn typed<T: DeserializeOwned>(value: &Value) -> Option<T> {
    T::deserialize(value).ok()
}

/// The chain of levels that starts at `level`, if it is well formed.
pub(super) fn levels_of(mut level: &Value) -> Option<Vec<Level>> {
    let mut levels = Vec::new();
    loop {
        match level["level_desc"].as_str()? {
            "dense" => levels.push(Level::Dense(typed(&level["rank"])?)),
            "sparse" => levels.push(Level::Sparse(typed(&level["rank"])?)),
            "element" => return Some(levels),
            _ => return None,
        }
        level = &level["level"];
    }
}

fn count_values(value: &Value) -> usize {
    1 + match value {
        Value::Array(items) => items.iter().map(count_values).sum(),
        Value::Object(members) => members.values().map(count_values).sum(),
        _ => 0,
    }
}
