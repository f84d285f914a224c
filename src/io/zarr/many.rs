//! All the tensors of a Zarr store: each group with a descriptor is one, named by its path.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use serde_json::Value;

use super::{
    is_anndata,
    node::Node,
    open,
    write::{describe, group_metadata, others, write_array},
};
use crate::{
    Error, Result,
    io::{
        Listed, Shipment,
        catalog::{Catalog, Entry, Key, ROOT},
        cells,
        directory::{self, Directory},
        fault::{at, broken},
        limits::MAX_TENSORS,
        members::{self, DESCRIPTOR},
        outgoing::total_bytes,
        replace::{Vacancy, is_staged, replace_directory},
        reserve_disk,
    },
    system::watch::checkpoint,
};

/// Each group of a store, with its path in the store and on the disk.
fn groups(store: &Directory, root: &Path) -> Result<Vec<(String, PathBuf, Node)>> {
    let (mut found, mut pending) = (Vec::new(), vec![(String::new(), root.to_owned())]);
    while let Some((name, place)) = pending.pop() {
        checkpoint()?;
        let Some(group) = Node::group(store, &place)? else { continue };
        let own = members::listed(&group.descriptor().unwrap_or_default());
        for child in directory::names(&place)?.iter().rev() {
            if !own.contains(child) && !is_staged(child) && place.join(child).is_dir() {
                pending.extend(
                    store.entry(&place, &[child])?.map(|inner| (format!("{name}/{child}"), inner)),
                );
            }
        }
        found.push((name.strip_prefix('/').unwrap_or(ROOT).into(), place, group));
        if found.len() as u64 > MAX_TENSORS {
            return Err(broken("limit", format!("{root:?} has over a million groups; name one")));
        }
    }
    Ok(found)
}

/// Opens every tensor at once, so that all are of one version. The root's attributes are the keys.
pub(in crate::io) fn list(store: &Directory, root: &Path) -> Result<Listed> {
    let groups = groups(store, root)?;
    let is_anndata = is_anndata(store, root);
    let names = Vec::from_iter(groups.iter().flat_map(|(name, place, group)| {
        let is_array = |child: &String| {
            let inner = place.join(child);
            is_anndata && inner.is_dir() && matches!(Node::group(store, &inner), Ok(None))
        };
        let arrays = directory::names(place).unwrap_or_default().into_iter().filter(is_array);
        group
            .is_tensor(place)
            .then(|| name.clone())
            .into_iter()
            .chain(cells::matrices(name, arrays))
    }));
    if names.iter().all(|name| name == ROOT) {
        return open(store, root, None).map(Into::into);
    }
    let entry = |name: String| {
        let opened = match open(store, root, Some(&name)) {
            Err(Error::Invalid(faults)) => Err(faults),
            other => Ok(other?),
        };
        let open = Arc::new(move || Ok(opened.clone()?));
        Ok(Entry { name, packing: None, parts: Vec::new(), open })
    };
    let key = |(name, json): (&String, &String)| {
        Key::text(name, serde_json::from_str(json).unwrap_or(json.clone()))
    };
    // AnnData's attributes say that the store is its own, which a copy would not be.
    let has_keys =
        !is_anndata && groups.iter().all(|(_, place, group)| group.matrix(place).is_none());
    let attributes = groups[0].2.attributes.iter();
    let keys = attributes.filter(|(name, _)| has_keys && *name != DESCRIPTOR).map(key).collect();
    let entries = names.into_iter().map(entry).collect::<Result<_>>()?;
    Ok(Listed::Many(Catalog { entries, keys, ..Catalog::default() }))
}

/// Writes a new store with a group for each tensor.
pub(in crate::io) fn write_all(path: &Path, shipment: &Shipment, level: Option<u8>) -> Result<()> {
    shipment.names.iter().try_for_each(|name| members::steps_of(name).map(drop))?;
    let keys = shipment.attributes()?;
    let survey = || survey(path, shipment, &keys).map_err(members::unreadable(path));
    let of_root = Vec::from_iter(
        keys.iter().map(|(name, text)| (name.clone(), Value::from(&**text).to_string())),
    );
    replace_directory(path, &[], survey()?, survey, |staged| {
        describe(staged, &group_metadata(of_root.clone())).map_err(at(path))?;
        let mut made = BTreeSet::new();
        shipment.for_each(|name, parcel| {
            reserve_disk(level.map_or(total_bytes(&parcel.arrays), |_| 0), path)?;
            let mut place = staged.to_owned();
            for step in members::steps_of(name)? {
                place.push(step);
                if made.insert(place.clone()) {
                    fs::create_dir(&place)
                        .and_then(|()| describe(&place, &group_metadata([])))
                        .map_err(at(path))?;
                }
            }
            let attributes = of_root.iter().filter(|_| name == ROOT).cloned();
            let attributes = attributes.chain([(DESCRIPTOR.into(), parcel.text)]);
            describe(&place, &group_metadata(attributes)).map_err(at(path))?;
            parcel.arrays.into_iter().try_for_each(|array| write_array(path, &place, array, level))
        })
    })
}

/// Fails if the old store holds anything that the new one lacks.
fn survey(path: &Path, shipment: &Shipment, keys: &[(String, String)]) -> Result<Vacancy> {
    let (store, kept) = (Directory::default(), BTreeSet::from_iter(&shipment.names));
    let groups = if path.exists() { groups(&store, path)? } else { Vec::new() };
    let places = BTreeSet::from_iter(groups.iter().map(|(_, place, _)| place));
    let mut lost = if groups.is_empty() { directory::names(path)? } else { Vec::new() };
    for (name, place, group) in &groups {
        lost.extend(group.descriptor().filter(|_| !kept.contains(name)).map(|_| name.clone()));
        // Keys are written as text, so an attribute of another type would not come back as it is.
        let is_kept = |key: &String, json: &String| {
            key == DESCRIPTOR
                || name == ROOT && json.starts_with('"') && keys.iter().any(|own| own.0 == *key)
        };
        let attributes = group.attributes.iter().filter(|(key, json)| !is_kept(key, json));
        let mut members = others(&store, place, group, directory::names(place)?)?;
        members.retain(|member| !places.contains(&place.join(member)));
        let own = attributes.map(|(key, _)| key).chain(&members);
        lost.extend(own.map(|member| format!("{}/{member}", name.trim_start_matches(ROOT))));
    }
    members::keep_others(path, &lost, "write to a new directory")?;
    Ok(Vacancy { depth: 0, is_taken: !groups.is_empty() })
}
