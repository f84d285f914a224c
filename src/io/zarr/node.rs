//! The JSON files that describe a group or an array.

use std::{collections::BTreeMap, path::Path};

use serde_json::Value;

use crate::{
    Result,
    format::{
        diagnostic::shortened,
        json::{self, Member, members},
    },
    io::{
        cells::Matrix,
        directory::{self, Directory},
        fault::damaged,
        identify::unknown,
        members::DESCRIPTOR,
    },
};

/// The attributes of a group or an array, each as its text. So a repeated key in the descriptor is
/// still seen, and what is written back is what was there.
type Attributes = BTreeMap<String, String>;

#[derive(Default)]
pub(super) struct Node {
    /// All fields but the attributes.
    pub fields: Value,
    pub attributes: Attributes,
}

impl Node {
    /// The node that `file` in `place` describes, if that file is there.
    pub(super) fn read(store: &Directory, place: &Path, file: &str) -> Result<Option<Self>> {
        read_object(store, place, file, |all| {
            let mut node = Self::default();
            for Member { name, value, .. } in all {
                match (&*name, value) {
                    ("attributes", "null") => {}
                    ("attributes", _) => node.attributes = texts(members(value)?),
                    _ => node.fields[name] = json::value(value)?,
                }
            }
            Ok(node)
        })
    }

    /// The group in `place`, in version 3 or 2, if there is one.
    pub(super) fn group(store: &Directory, place: &Path) -> Result<Option<Self>> {
        match Self::read(store, place, "zarr.json")? {
            Some(node) if node.fields["node_type"] != "group" => Ok(None),
            Some(node) => match node.check_fields(&["consolidated_metadata"]) {
                Ok(()) => Ok(Some(node)),
                Err(fault) => Err(unknown(place, &fault)),
            },
            None => Self::version_2(store, place, ".zgroup"),
        }
    }

    /// The array in `place`, in version 3 or 2, if there is one.
    pub(super) fn array(store: &Directory, place: &Path) -> Result<Option<Self>> {
        match Self::read(store, place, "zarr.json")? {
            None => Self::version_2(store, place, ".zarray"),
            node => Ok(node),
        }
    }

    /// Version 2 has the attributes in a file of their own.
    fn version_2(store: &Directory, place: &Path, file: &str) -> Result<Option<Self>> {
        let Some(node) = Self::read(store, place, file)? else { return Ok(None) };
        let attributes = read_object(store, place, ".zattrs", |all| Ok(texts(all)))?;
        Ok(Some(Self { attributes: attributes.unwrap_or_default(), ..node }))
    }

    pub(super) fn descriptor(&self) -> Option<String> {
        let text = self.attributes.get(DESCRIPTOR)?;
        // Code that serves HDF5 too leaves the JSON in a string.
        Some(serde_json::from_str(text).unwrap_or_else(|_| text.clone()))
    }

    /// Null if it has no such attribute.
    pub(super) fn attribute(&self, name: &str) -> Value {
        self.attributes.get(name).and_then(|text| json::value(text).ok()).unwrap_or_default()
    }

    pub(super) fn matrix(&self, place: &Path) -> Option<Matrix> {
        Matrix::of(&directory::names(place).ok()?, |name| self.attribute(name))
    }

    pub(super) fn is_tensor(&self, place: &Path) -> bool {
        self.descriptor().is_some() || self.matrix(place).is_some()
    }

    /// The fields of version 3 that hold someone's own notes, as attributes do.
    pub(super) fn optional_fields(&self) -> impl Iterator<Item = &String> {
        let is_optional = |(name, value): &(&String, &Value)| match name.as_str() {
            "dimension_names" => !value.is_null(),
            // It only repeats what the files of the arrays say.
            "consolidated_metadata" => false,
            _ => value["must_understand"] == false,
        };
        self.fields.as_object().into_iter().flatten().filter(is_optional).map(|(name, _)| name)
    }

    /// In version 3, a field that is not `known` may change what the data means. It can be passed
    /// over only if it says so itself.
    pub(super) fn check_fields(&self, known: &[&str]) -> Result<(), String> {
        let is_known = |name| matches!(name, "zarr_format" | "node_type") || known.contains(&name);
        let mut fields = self.fields.as_object().into_iter().flatten();
        match fields.find(|(name, value)| !is_known(name) && value["must_understand"] != false) {
            None => Ok(()),
            Some((name, _)) => Err(format!(
                "has the field {:?}, which a reader must understand and this one does not",
                shortened(name)
            )),
        }
    }
}

fn texts(all: Vec<Member>) -> Attributes {
    all.into_iter().map(|member| (member.name, member.value.into())).collect()
}

/// What `take` makes of the members of the JSON object in `file`, if that file is there.
fn read_object<T>(
    store: &Directory,
    place: &Path,
    file: &str,
    take: impl FnOnce(Vec<Member>) -> serde_json::Result<T>,
) -> Result<Option<T>> {
    let Some(text) = store.text(place, file)? else { return Ok(None) };
    let taken = members(text.trim_start_matches('\u{feff}')).and_then(take);
    taken.map(Some).map_err(|cause| damaged(format_args!("{:?}", place.join(file)), cause))
}
