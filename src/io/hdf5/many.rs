//! All the tensors of an HDF5 file: each group with a descriptor is one, named by its path.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use rust_hdf5::{H5File, H5Group, LibverBound, LinkClass};

use super::{
    Reader, is_tensor, lock_out_writers, matrix, open,
    write::{call, write_array},
};
use crate::{
    Result,
    io::{
        Listed, Shipment,
        catalog::{Catalog, Entry, Key, ROOT},
        cells,
        fault::{broken, guard},
        identify::hdf5_start,
        limits::MAX_TENSORS,
        members::{self, DESCRIPTOR},
        outgoing::total_bytes,
        replace::stage,
        reserve_disk,
        revision::Revision,
        source::Source,
    },
    system::watch::checkpoint,
};

/// Lists the tensors. The root's attributes that are text are the file's keys.
pub(in crate::io) fn list(source: &Arc<Source>) -> Result<Listed> {
    let file = Arc::new(Reader::of(source)?);
    let (names, keys) = guard(&source.path, || {
        let (groups, is_anndata) = (file.groups()?.unwrap_or_default(), file.is_anndata());
        // The attributes of AnnData and 10x say that the file is theirs, which a copy would not be.
        let has_keys = !is_anndata && groups.iter().all(|(_, group)| matrix(group).is_none());
        let names = groups.iter().flat_map(|(name, group)| {
            let arrays = is_anndata.then(|| group.dataset_names().unwrap_or_default());
            let dense = cells::matrices(name, arrays.unwrap_or_default());
            is_tensor(group).then(|| name.clone()).into_iter().chain(dense)
        });
        let root = file.file.root_group();
        let text = |name: String| {
            let [text] = root.attr(&name).ok()?.read_strings_lossy().ok()?.try_into().ok()?;
            (has_keys && name != DESCRIPTOR).then(|| Key::text(name, text))
        };
        Ok((
            Vec::from_iter(names),
            Vec::from_iter(file.check(root.attr_names())?.into_iter().filter_map(text)),
        ))
    })?;
    if names.iter().all(|name| name == ROOT) {
        return open(source, None).map(Into::into);
    }
    let entry = |name: String| {
        let (file, source, group) = (file.clone(), source.clone(), name.clone());
        let open = Arc::new(move || source.vouch(file.tensor(&source, Some(&group))));
        Entry { name, packing: None, parts: Vec::new(), open }
    };
    Ok(Listed::Many(Catalog {
        entries: names.into_iter().map(entry).collect(),
        keys,
        ..Catalog::default()
    }))
}

impl Reader {
    /// Each group that hard links lead to, with its path; or nothing if they go round in a circle.
    fn groups(&self) -> Result<Option<Vec<(String, H5Group)>>> {
        let (mut found, mut links) = (Vec::new(), 0);
        let mut pending = vec![(self.file.root_group(), String::new(), 0)];
        while let Some((group, place, depth)) = pending.pop() {
            checkpoint()?;
            let names = self.check(group.link_names())?;
            links += names.len() as u64;
            if depth > Self::MAX_DEPTH {
                return Ok(None);
            } else if links > MAX_TENSORS {
                return Err(broken(
                    "limit",
                    format!("{:?} has over a million links; name a group", self.path),
                ));
            }
            let hard = names
                .iter()
                .rev()
                .filter(|name| matches!(group.link_class(name), Ok(LinkClass::Hard)));
            pending.extend(hard.filter_map(|name| {
                Some((group.group(name).ok()?, format!("{place}/{name}"), depth + 1))
            }));
            found.push((place.strip_prefix('/').unwrap_or(ROOT).into(), group));
        }
        Ok(Some(found))
    }
}

/// Writes a new file with a group for each tensor.
pub(in crate::io) fn write_all(path: &Path, shipment: &Shipment, level: Option<u8>) -> Result<()> {
    shipment.names.iter().try_for_each(|name| members::steps_of(name).map(drop))?;
    let (revision, keys) = (Revision::at(path), shipment.attributes()?);
    let survey = || survey(path, shipment, &keys).map_err(members::unreadable(path));
    let old = survey()?;
    let staged = stage(path, |staged| {
        let settings = H5File::options().no_locking().libver(LibverBound::V18);
        let file = call(path, || settings.create(staged.path()))?;
        let mut groups = BTreeMap::from([(String::new(), file.root_group())]);
        let set = |(name, text): &(String, String)| file.root_group().set_attr_string(name, text);
        let written = call(path, || keys.iter().try_for_each(set)).and_then(|()| {
            shipment.for_each(|name, parcel| {
                reserve_disk(level.map_or(total_bytes(&parcel.arrays), |_| 0), path)?;
                let mut place = String::new();
                for step in members::steps_of(name)? {
                    let inner = format!("{place}/{step}");
                    if !groups.contains_key(&inner) {
                        let group = call(path, || groups[&place].create_group(step))?;
                        groups.insert(inner.clone(), group);
                    }
                    place = inner;
                }
                let group = &groups[&place];
                call(path, || group.set_attr_string(DESCRIPTOR, &parcel.text))?;
                parcel
                    .arrays
                    .into_iter()
                    .try_for_each(|array| write_array(path, group, array, level))
            })
        });
        drop(groups);
        // After a failure too: a file that is only dropped syncs, and prints its errors.
        written.and(call(path, || file.close_no_sync()))
    })?;
    let _locked = old.filter(|_| !cfg!(windows));
    staged.commit_if(|| if Revision::at(path) == revision { Ok(()) } else { survey().map(drop) })
}

/// The old file, locked against HDF5's own writers. Fails if it holds anything that the new one lacks.
fn survey(path: &Path, shipment: &Shipment, keys: &[(String, String)]) -> Result<Option<Source>> {
    let Some(old) = Source::existing(path)? else { return Ok(None) };
    let Some(start) = hdf5_start(&old)? else { return Ok(None) };
    lock_out_writers(&old, start)?;
    let kept = std::collections::BTreeSet::from_iter(&shipment.names);
    let others = guard(path, || {
        let file = Reader::open(path)?;
        let mut others =
            Vec::from_iter((file.file.userblock_size() > 0).then(|| "a user block".to_string()));
        let groups =
            file.groups()?.ok_or_else(|| broken("limit", "its links go round in a circle"))?;
        for (name, group) in groups {
            let (text, place) = (file.descriptor(&group)?, name.trim_start_matches(ROOT));
            let listed = members::listed(text.as_deref().unwrap_or_default());
            others.extend(text.filter(|_| !kept.contains(&name)).map(|_| name.clone()));
            let is_kept = |key: &String| {
                key == DESCRIPTOR || name == ROOT && keys.iter().any(|own| own.0 == *key)
            };
            let mut own = Vec::from_iter(
                file.check(group.attr_names())?.into_iter().filter(|key| !is_kept(key)),
            );
            for link in file.check(group.link_names())? {
                match group.link_class(&link) {
                    Ok(LinkClass::Hard) if listed.contains(&link) => {
                        let dataset = file.file.dataset(&format!("{place}/{link}"));
                        let keys = file.check(dataset.and_then(|dataset| dataset.attr_names()))?;
                        own.extend(keys.iter().map(|key| format!("{link}/{key}")));
                    }
                    Ok(LinkClass::Hard) if group.group(&link).is_ok() => {}
                    _ => own.push(link),
                }
            }
            others.extend(own.iter().map(|member| format!("{place}/{member}")));
        }
        Ok(others)
    })?;
    members::keep_others(path, &others, "write to a new file").map(|()| Some(old))
}
