//! Zarr: a group with the attribute `binsparse`, and an array for each of the tensor's.

mod array;
mod metadata;
mod write;

use std::{collections::VecDeque, path::Path};

use metadata::Group;
pub(super) use write::write;

use super::{Contents, directory, fault::at, members};
use crate::Result;

/// The files that describe a group, in version 3 and in version 2.
pub(super) const GROUP_FILES: [&str; 3] = ["zarr.json", ".zgroup", ".zattrs"];

pub(crate) fn open(path: &Path, group: Option<&str>) -> Result<Contents> {
    // Chunks are opened later, when the working directory may be another.
    let root = std::path::absolute(path).map_err(at(path))?;
    let steps = members::group_steps(group)?;
    if let Some(place) = directory::entry(&root, &steps)?.filter(|place| place.is_dir())
        && let Some(text) = Group::read(&place)?.and_then(|group| group.descriptor())
    {
        let names = directory::names(&place)?;
        return members::assemble(
            &text,
            names,
            |enough| directory::size(&place, enough),
            |name| array::open(&place, name),
        );
    }
    Err(members::no_descriptor(&steps, &tensors(&root)))
}

/// The groups that hold a descriptor.
fn tensors(root: &Path) -> Vec<String> {
    let (mut found, mut pending) = (Vec::new(), VecDeque::from([(root.to_owned(), String::new())]));
    let mut budget = members::MAX_SEARCHED;
    while let Some((place, name)) = pending.pop_front() {
        let Ok(Some(group)) = Group::read(&place) else { continue };
        if group.descriptor().is_some() {
            found.push(name.strip_prefix('/').unwrap_or("/").into());
        }
        for child in directory::names(&place).unwrap_or_default().iter().take(budget) {
            budget -= 1;
            if let Ok(Some(place)) = directory::entry(&place, &[child]) {
                pending.push_back((place, format!("{name}/{child}")));
            }
        }
    }
    found
}
