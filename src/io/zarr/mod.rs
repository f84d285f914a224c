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
    Contents, cells, described,
    directory::{self, Directory},
    fault::bad_array,
    members,
};
use crate::{OpenOptions, Result};

pub(super) fn open(store: &Directory, root: &Path, group: Option<&str>) -> Result<Contents> {
    let steps = members::group_steps(group)?;
    if let Some(place) = store.entry(root, &steps)?.filter(|place| place.is_dir()) {
        let (names, array) = (directory::names(&place)?, |name: &str| {
            array::open(store, &place, name)?.into_1d(name)
        });
        match Node::group(store, &place)? {
            Some(node) if let Some(text) = node.descriptor() => {
                return members::assemble(&text, &names, || store.bytes(), array);
            }
            Some(node) if let Some(matrix) = node.matrix(&place) => {
                return matrix.open(|| store.bytes(), array);
            }
            Some(_) if steps.is_empty() && is_anndata(store, root) => {
                store.entry(root, &[cells::USUAL])?.ok_or_else(cells::no_usual)?;
                return open(store, root, Some(cells::USUAL));
            }
            None if let Some(name) = steps.last().filter(|_| is_anndata(store, root)) => {
                let array = array::open(store, place.parent().unwrap_or(root), name)?;
                return cells::dense(&steps.join("/"), array, store.bytes());
            }
            _ => {}
        }
    }
    Err(members::no_descriptor(&steps, &tensors(store, root)))
}

pub(super) fn open_described(
    store: &Directory,
    root: &Path,
    options: &OpenOptions,
) -> Result<Contents> {
    described::assemble(
        options,
        || store.bytes(),
        |steps| {
            let missing = || bad_array(&steps.join("/"), "is missing");
            let (name, group) = steps.split_last().ok_or_else(missing)?;
            array::open(store, &store.entry(root, group)?.ok_or_else(missing)?, name)
                .map(|shaped| shaped.array)
        },
    )
}

fn is_anndata(store: &Directory, root: &Path) -> bool {
    let group = |place: &Path| Node::group(store, place).ok().flatten();
    let usual = store.entry(root, &[cells::USUAL]).ok().flatten();
    group(root).is_some_and(|node| cells::is_anndata(|name| node.attribute(name)))
        || usual.and_then(|place| group(&place)?.matrix(&place)).is_some()
}

/// The groups that hold a tensor.
fn tensors(store: &Directory, root: &Path) -> Vec<String> {
    let (mut found, mut pending) = (Vec::new(), VecDeque::from([(root.to_owned(), String::new())]));
    let mut budget = members::MAX_SEARCHED;
    while let Some((place, name)) = pending.pop_front() {
        let Ok(Some(group)) = Node::group(store, &place) else { continue };
        if group.is_tensor(&place) {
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
