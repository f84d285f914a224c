//! An archive of many tensors. The members of the tensor `w` are `w/binsparse`, `w/values` and so on,
//! and any other member is a dense tensor, as `numpy.savez` writes it.

use std::{
    collections::BTreeSet,
    path::Path,
    sync::{Arc, Mutex, PoisonError},
};

use super::{Archive, NewMember, Npz};
use crate::{
    Part, Result,
    io::{
        Shipment,
        catalog::{Catalog, Entry, Key, ROOT},
        members::{self, DESCRIPTOR},
        npy,
        shipment::replace_archive,
    },
    storage::import::parts,
};

/// The member that holds the file's keys, as a JSON object.
const KEYS: &str = "__metadata__";

fn prefix(tensor: &str) -> String {
    if tensor == ROOT { String::new() } else { format!("{tensor}/") }
}

impl Npz {
    /// The names of the tensors that have a descriptor, but for the root's.
    pub(super) fn described(&self) -> impl Iterator<Item = &str> {
        self.members.keys().filter_map(|name| name.strip_suffix(DESCRIPTOR)?.strip_suffix('/'))
    }

    pub(super) fn catalog(mut self) -> Result<Catalog> {
        let mut described = Vec::from_iter(self.described().map(String::from));
        described.extend(self.has(DESCRIPTOR).then(|| ROOT.into()));
        let mut plain = BTreeSet::from_iter(self.members.keys().cloned());
        let mut keys = Vec::new();
        if plain.remove(KEYS) {
            let all: serde_json::Map<_, _> =
                serde_json::from_str(&self.member(KEYS)?.text()?).unwrap_or_default();
            keys.extend(
                all.iter().filter_map(|(name, text)| Some(Key::text(name, text.as_str()?))),
            );
        }
        let mut tensors = Vec::new();
        for name in described {
            let (prefix, own) = (prefix(&name), format!("{}{DESCRIPTOR}", prefix(&name)));
            let listed = members::listed(&self.member(&own)?.text()?);
            listed.iter().for_each(|array| _ = plain.remove(&format!("{prefix}{array}")));
            plain.remove(&own);
            tensors.push((self.members[&own], name, Some(prefix)));
        }
        tensors.extend(plain.into_iter().map(|name| (self.members[&name], name, None)));
        tensors.sort();
        let archive = Arc::new(Mutex::new(self));
        let entry = |(_, name, prefix): (usize, String, Option<String>)| {
            let (archive, member) = (archive.clone(), name.clone());
            let open = move || {
                let mut archive = archive.lock().unwrap_or_else(PoisonError::into_inner);
                let contents = match &prefix {
                    Some(prefix) => archive.tensor(prefix),
                    None => (archive.member(&member)).and_then(|array| {
                        parts::dense(&array.shape, Part::lazy(&array)?, array.fortran)
                    }),
                };
                archive.source.vouch(contents)
            };
            Entry { name, packing: None, parts: Vec::new(), open: Arc::new(open) }
        };
        Ok(Catalog {
            entries: tensors.into_iter().map(entry).collect(),
            keys,
            ..Catalog::default()
        })
    }
}

pub(in crate::io) fn write_all(path: &Path, shipment: &Shipment, level: Option<u8>) -> Result<()> {
    shipment.names.iter().try_for_each(|name| members::steps_of(name).map(drop))?;
    let keys = Key::texts(shipment.keys).into_iter().map(|(name, text)| (name, text.into()));
    let keys = serde_json::Map::from_iter(keys);
    replace_archive(path, shipment, |file| {
        let mut archive = Archive::new(file, path, level);
        if !keys.is_empty() {
            archive.add(vec![NewMember::text(KEYS, &serde_json::Value::from(keys).to_string())])?;
        }
        shipment.for_each(|name, parcel| {
            let mut members = vec![NewMember::text(DESCRIPTOR, &parcel.text)];
            for array in parcel.arrays {
                members.push(NewMember { header: npy::vector_header(&array)?, array });
            }
            members.iter_mut().for_each(|member| member.array.name.insert_str(0, &prefix(name)));
            archive.add(members)
        })?;
        archive.finish()
    })
}
