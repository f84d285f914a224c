//! Zarr: a group with the attribute `binsparse`, and an array for each of the tensor's.

mod array;
mod many;
mod metadata;
mod node;
mod write;

use std::{collections::VecDeque, path::Path};

pub(super) use many::{list, write_all};
use node::Node;
pub(super) use write::write;

use super::{
    Contents,
    directory::{self, Directory},
    members,
};
use crate::Result;

pub(super) fn open(store: &Directory, root: &Path, group: Option<&str>) -> Result<Contents> {
    let steps = members::group_steps(group)?;
    if let Some(place) = store.entry(root, &steps)?.filter(|place| place.is_dir())
        && let Some(text) = Node::group(store, &place)?.and_then(|group| group.descriptor())
    {
        let array = |name: &str| array::open(store, &place, name);
        return members::assemble(&text, &directory::names(&place)?, || store.bytes(), array);
    }
    Err(members::no_descriptor(&steps, &tensors(store, root)))
}

/// The groups that hold a descriptor.
fn tensors(store: &Directory, root: &Path) -> Vec<String> {
    let (mut found, mut pending) = (Vec::new(), VecDeque::from([(root.to_owned(), String::new())]));
    let mut budget = members::MAX_SEARCHED;
    while let Some((place, name)) = pending.pop_front() {
        let Ok(Some(group)) = Node::group(store, &place) else { continue };
        if group.descriptor().is_some() {
            found.push(name.strip_prefix('/').unwrap_or("/").into());
        }
        for child in directory::names(&place).unwrap_or_default().iter().take(budget) {
            budget -= 1;
            if let Ok(Some(place)) = store.entry(&place, &[child]) {
                pending.push_back((place, format!("{name}/{child}")));
            }
        }
    }
    found
}
