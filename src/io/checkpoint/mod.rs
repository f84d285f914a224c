//! A model's checkpoint: safetensors files, perhaps with an index, and a config that says how its
//! layers are packed.

mod config;
mod layers;
mod methods;
mod packed;
mod write;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Component, Path},
    sync::Arc,
};

pub(crate) use methods::quotients;
pub(crate) use write::write;

use super::{
    catalog::{Catalog, Key, Model, Raw},
    directory,
    fault::{at, broken, damaged, external},
    identify::{self, SAFETENSORS_ENDING as ENDING, SAFETENSORS_INDEX_ENDING as INDEX_ENDING},
    limits::check_header_size,
    replace::parent,
    revision::Version,
    safetensors,
    source::Source,
};
use crate::{OpenOptions, Result};

const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// The files of one checkpoint, while they are opened.
#[derive(Default)]
struct Files {
    arrays: Vec<Raw>,
    keys: Vec<Key>,
    version: Version,
}

/// Lists the tensors of one safetensors file, which may have a config beside it.
pub(super) fn open_file(source: &Arc<Source>, options: &OpenOptions) -> Result<Catalog> {
    let mut files = Files::default();
    files.arrays = files.read(source)?;
    files.catalog(parent(&source.path), &source.path, options)
}

/// Lists the tensors of a folder.
pub(super) fn open_folder(folder: &Path, options: &OpenOptions) -> Result<Catalog> {
    let names = directory::names(folder)?;
    let ending_in = |ending| Vec::from_iter(names.iter().filter(|name| name.ends_with(ending)));
    let usual = [WEIGHTS, INDEX].into_iter().find(|usual| names.iter().any(|name| name == usual));
    let chosen = match (usual, &ending_in(INDEX_ENDING)[..], &ending_in(ENDING)[..]) {
        (Some(usual), ..) => usual,
        (_, [only], _) | (_, [], [only]) => only,
        _ => {
            let why = format!("has several safetensors files, and no {INDEX}; open one of them");
            return Err(identify::unknown(folder, &why));
        }
    };
    let source = Arc::new(Source::open(&folder.join(chosen))?);
    if chosen.ends_with(ENDING) {
        open_file(&source, options)
    } else {
        open_index(&source, options)
    }
}

/// Lists the tensors of all the shards that an index names.
pub(super) fn open_index(index: &Source, options: &OpenOptions) -> Result<Catalog> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let (path, mut files) = (&index.path, Files::default());
    check_header_size(path, index.len)?;
    let Index { weight_map } = serde_json::from_str(index.text()?.trim_start_matches('\u{feff}'))
        .map_err(|cause| damaged(format_args!("{path:?}"), cause))?;
    files.version.add(&index.revision);
    let (shards, mut seen) = (BTreeSet::from_iter(weight_map.values()), BTreeSet::new());
    for &shard in &shards {
        let is_below = |step| matches!(step, Component::Normal(_) | Component::CurDir);
        if !Path::new(shard).components().all(is_below) || shard.contains('\\') {
            return Err(external(shard, "outside the folder of the index that names it"));
        }
        for raw in files.read(&Arc::new(Source::open(&parent(path).join(shard))?))? {
            // A tensor that stands in two shards counts where the index has it.
            let is_here = weight_map.get(&raw.name).is_none_or(|listed| listed == shard);
            files.arrays.extend((is_here && seen.insert(raw.name.clone())).then_some(raw));
        }
    }
    if let Some((name, shard)) = weight_map.iter().find(|(name, _)| !seen.contains(*name)) {
        let why = format!("{path:?} lists {name:?} in {shard:?}, which has no such tensor");
        return Err(broken("container-damaged", why));
    }
    let first = shards.first().map_or(path.clone(), |shard| parent(path).join(shard));
    files.catalog(parent(path), &first, options)
}

impl Files {
    fn read(&mut self, source: &Arc<Source>) -> Result<Vec<Raw>> {
        // This names a Git LFS pointer, or another kind of file, for what it is.
        identify::file(source)?;
        let (arrays, mut keys) = source.vouch(safetensors::read(source))?;
        self.version.add(&source.revision);
        let known = BTreeSet::from_iter(self.keys.iter().map(|key| &key.name));
        keys.retain(|key| !known.contains(&key.name));
        self.keys.extend(keys);
        Ok(arrays)
    }

    /// `weights` is one of the files.
    fn catalog(mut self, folder: &Path, weights: &Path, options: &OpenOptions) -> Result<Catalog> {
        let order = self.arrays.iter().map(|raw| raw.name.clone()).zip(0..);
        let order: BTreeMap<String, usize> = order.collect();
        let mut arrays =
            BTreeMap::from_iter(self.arrays.into_iter().map(|raw| (raw.name.clone(), raw)));
        let config = config::Config::read(folder, &mut self.version);
        let mut entries = safetensors::described(&mut arrays, &mut self.keys);
        if !options.raw {
            entries.extend(layers::fold(&mut arrays, &config));
        }
        entries.extend(arrays.into_values().map(Raw::into_entry));
        entries.sort_by_cached_key(|entry| entry.parts.iter().map(|part| order[&part.name]).min());
        let model = Model {
            config: config.text,
            quantization: config.quantization.map(|found| found.keys).unwrap_or_default(),
            folder: std::path::absolute(folder).map_err(at(folder))?,
            store: parent(&weights.canonicalize().map_err(at(weights))?).into(),
            follow_links: options.follow_links,
            is_raw: options.raw,
        };
        let (model, version) = (Some(Arc::new(model)), Some(self.version.token()));
        Ok(Catalog { entries, keys: self.keys, model, version })
    }
}
