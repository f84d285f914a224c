//! Writes a tensor as a Zarr group of version 3.

use std::{
    fmt::Display,
    fs::{self, File},
    io::{self, Write},
    path::Path,
};

use serde_json::{Value, json};

use super::{metadata::COMPLETE, node::Node};
use crate::{
    DType, Error, Result,
    io::{
        Outgoing, WriteOptions, cells, codec,
        directory::{self, Directory},
        fault::at,
        identify::ZARR_GROUP_FILES,
        members::{self, DESCRIPTOR},
        replace::{Vacancy, changed_meanwhile, replace_directory},
    },
    system::parallel,
};

/// The bytes in a chunk, and so in a file.
const CHUNK: usize = 1 << 20;

pub(in crate::io) fn write(
    path: &Path,
    descriptor: &str,
    arrays: Vec<Outgoing>,
    options: &WriteOptions,
) -> Result<()> {
    let steps = members::group_steps(options.group.as_deref())?;
    let survey = || survey(path, &steps).map_err(members::unreadable(path));
    let (first, old) = survey()?;
    let kept = foreign_attributes(&old);
    let mut attributes = old.attributes;
    attributes.insert(DESCRIPTOR.into(), descriptor.into());
    let vacancy = || match survey()? {
        (vacancy, now) if foreign_attributes(&now) == kept => Ok(vacancy),
        _ => Err(changed_meanwhile(path)),
    };
    replace_directory(path, &steps, first, vacancy, |staged| {
        let mut place = staged.to_owned();
        for step in &steps[first.depth..] {
            describe(&place, &group_metadata([])).map_err(at(path))?;
            place.push(step);
            fs::create_dir(&place).map_err(at(path))?;
        }
        describe(&place, &group_metadata(attributes)).map_err(at(path))?;
        arrays.into_iter().try_for_each(|array| write_array(path, &place, array, options.level()))
    })
}

/// The `zarr.json` of a group. Each attribute's value is JSON.
pub(super) fn group_metadata(attributes: impl IntoIterator<Item = (String, String)>) -> String {
    let pairs = attributes.into_iter().map(|(key, text)| format!("{}:{text}", Value::from(key)));
    let attributes = Vec::from_iter(pairs).join(",");
    format!(r#"{{"zarr_format": 3, "node_type": "group", "attributes": {{{attributes}}}}}"#)
}

fn foreign_attributes(group: &Node) -> Vec<(String, String)> {
    let foreign = group.attributes.iter().filter(|(key, _)| *key != DESCRIPTOR);
    foreign.map(|(key, value)| (key.clone(), value.clone())).collect()
}

/// The directory to replace, and the group that is there now. Fails if anything but the old tensor
/// would be lost.
fn survey(root: &Path, steps: &[&str]) -> Result<(Vacancy, Node)> {
    let (store, mut depth) = (Directory::default(), 0);
    loop {
        let Some(place) = store.entry(root, &steps[..depth])? else {
            return Ok((Vacancy { depth, is_taken: false }, Node::default()));
        };
        // Listed first: a group that appears between the two reads is then still seen as one.
        let names = directory::names(&place)?;
        let Some(group) = Node::group(&store, &place)? else {
            members::keep_others(&place, &names, "write to a new directory")?;
            return Ok((Vacancy { depth, is_taken: false }, Node::default()));
        };
        cells::leave_alone(root, cells::is_anndata(|name| group.attribute(name)))?;
        if depth == steps.len() {
            let mend = "write to a new directory, or name a new group for the output";
            let others = others(&store, &place, &group, names)?;
            members::keep_others(&place, &others, mend).map_err(members::about_group)?;
            return Ok((Vacancy { depth, is_taken: true }, group));
        }
        if group.fields["zarr_format"] != 3 || !group.fields["consolidated_metadata"].is_null() {
            return Err(Error::request(format!(
                "cannot write a group into {place:?}: it is Zarr 2, or has consolidated metadata"
            )));
        }
        depth += 1;
    }
}

/// The entries of a group that are no part of its tensor.
pub(super) fn others(
    store: &Directory,
    place: &Path,
    group: &Node,
    names: Vec<String>,
) -> Result<Vec<String>> {
    let own = members::listed(&group.descriptor().unwrap_or_default());
    let mut others: Vec<_> = group.optional_fields().cloned().collect();
    for name in names.into_iter().filter(|name| name != ".zmetadata") {
        if !own.contains(&name) {
            others.extend((!ZARR_GROUP_FILES.contains(&&*name)).then_some(name));
            continue;
        }
        let array = Node::array(store, &place.join(&name))?.unwrap_or_default();
        let notes =
            array.attributes.keys().filter(|key| *key != COMPLETE).chain(array.optional_fields());
        others.extend(notes.map(|key| format!("{name}/{key}")));
        let is_chunk = |file: &str| file.trim_start_matches("c.").parse::<u64>().is_ok();
        for inner in [name.clone(), format!("{name}/c")] {
            let mut files = directory::names(&place.join(&inner))?;
            files.retain(|file| {
                !is_chunk(file) && !["zarr.json", ".zarray", ".zattrs", "c"].contains(&&**file)
            });
            others.extend(files.iter().map(|file| format!("{inner}/{file}")));
        }
    }
    Ok(others)
}

pub(super) fn describe(place: &Path, metadata: &impl Display) -> io::Result<()> {
    fs::write(place.join("zarr.json"), format!("{metadata:#}\n"))
}

/// A value that no chunk is likely to be full of, since zarr-python removes such a chunk on an edit.
fn unlikely_fill(dtype: DType) -> Value {
    match dtype {
        DType::F16 | DType::F32 | DType::F64 => json!("NaN"),
        _ => json!(101),
    }
}

/// Every chunk is written, so that a reader can tell when one is lost.
pub(super) fn write_array(
    path: &Path,
    group: &Path,
    array: Outgoing,
    level: Option<u8>,
) -> Result<()> {
    let (place, carrier) = (group.join(&array.name), array.dtype.carrier());
    let chunk = array.bytes()?.clamp(carrier.bytes(1) as u64, CHUNK as u64) as usize;
    let mut codecs = vec![json!({"name": "bytes", "configuration": {"endian": "little"}})];
    codecs.extend(level.map(|level| json!({"name": "gzip", "configuration": {"level": level}})));
    codecs.push(json!({"name": "crc32c"}));
    let metadata = json!({
        "zarr_format": 3,
        "node_type": "array",
        "shape": [array.carried()?],
        "data_type": carrier.name(),
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [chunk / carrier.bytes(1)]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": unlikely_fill(carrier),
        "attributes": {COMPLETE: true},
        "codecs": codecs,
    });
    // Not `create_dir_all`, which would hide that the group has been taken away.
    [&place, &place.join("c")].iter().try_for_each(fs::create_dir).map_err(at(path))?;
    describe(&place, &metadata).map_err(at(path))?;
    let batch = level.map_or(1, |_| rayon::current_num_threads());
    array.stream_units(path, batch * chunk, |offset, bytes| {
        parallel::try_for_each(bytes.chunks(chunk).enumerate(), |(k, bytes)| {
            let file = place.join(format!("c/{}", offset / chunk as u64 + k as u64));
            match level {
                Some(level) => write_chunk(&file, &codec::deflate(bytes, chunk, level, true)?),
                None if bytes.len() == chunk => write_chunk(&file, bytes),
                None => write_chunk(&file, &[bytes, &vec![0; chunk - bytes.len()]].concat()),
            }
        })
    })
}

fn write_chunk(path: &Path, stored: &[u8]) -> io::Result<()> {
    let mut file = File::create(path)?;
    file.write_all(stored)?;
    file.write_all(&crc32c::crc32c(stored).to_le_bytes())
}
