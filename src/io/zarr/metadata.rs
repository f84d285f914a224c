//! What Zarr's JSON files say about groups and 1-D arrays, in versions 2 and 3.

use std::{collections::BTreeMap, path::Path};

use serde::de::DeserializeOwned;
use serde_json::{Value, value::RawValue};

use crate::{
    DType, Result,
    format::diagnostic::shortened,
    io::{
        codec::Codec,
        directory,
        fault::{bad_array, damaged},
        json,
        members::DESCRIPTOR,
        npy,
    },
};

fn read<T: DeserializeOwned>(place: &Path, file: &str) -> Result<Option<T>> {
    let parse = |text: String| {
        serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|cause| damaged(format_args!("{:?}", place.join(file)), cause))
    };
    directory::text(place, file)?.map(parse).transpose()
}

#[derive(Default, serde::Deserialize)]
#[serde(default)]
pub(super) struct Group {
    pub zarr_format: u8,
    node_type: String,
    /// Kept as text, so that a repeated key in the descriptor is still seen.
    pub attributes: BTreeMap<String, Box<RawValue>>,
    pub consolidated_metadata: Option<serde::de::IgnoredAny>,
}

impl Group {
    pub(super) fn read(place: &Path) -> Result<Option<Self>> {
        if let Some(node) = read::<Self>(place, "zarr.json")? {
            return Ok((node.node_type == "group").then_some(node));
        }
        let Some(group) = read(place, ".zgroup")? else { return Ok(None) };
        Ok(Some(Self { attributes: read(place, ".zattrs")?.unwrap_or_default(), ..group }))
    }

    pub(super) fn descriptor(&self) -> Option<String> {
        let text = self.attributes.get(DESCRIPTOR)?.get();
        // Code that serves HDF5 too leaves the JSON in a string.
        Some(serde_json::from_str(text).unwrap_or_else(|_| text.into()))
    }
}

/// The attributes of an array.
pub(super) fn attributes(place: &Path) -> Result<BTreeMap<String, Box<RawValue>>> {
    match read::<Group>(place, "zarr.json")? {
        Some(node) => Ok(node.attributes),
        None => Ok(read(place, ".zattrs")?.unwrap_or_default()),
    }
}

/// How an array is stored.
pub(super) struct Metadata {
    /// The name of the metadata file.
    pub file: &'static str,
    pub dtype: DType,
    pub len: u64,
    /// The elements in one chunk.
    pub chunk: u64,
    /// What comes before a chunk's or shard's number in its path.
    pub prefix: &'static str,
    /// The bits of each element of a chunk that is absent.
    pub fill: u128,
    pub encoding: Encoding,
    pub shard: Option<Shard>,
}

/// How a chunk becomes bytes.
#[derive(Default)]
pub(super) struct Encoding {
    pub big_endian: bool,
    pub codec: Option<Codec>,
    /// Whether a CRC-32C comes last.
    pub checksum: bool,
}

/// Several chunks in one file, with an index of their offsets and sizes.
pub(super) struct Shard {
    pub chunks: u64,
    pub index_first: bool,
    pub index_checksum: bool,
}

impl Metadata {
    pub(super) fn read(place: &Path, name: &str) -> Result<Self> {
        let metadata = match (read(place, "zarr.json")?, read(place, ".zarray")?) {
            (Some(metadata), _) => Self::version_3(&metadata),
            (_, Some(metadata)) => Self::version_2(&metadata),
            _ => Err("has no zarr.json or .zarray".into()),
        };
        metadata.map_err(|fault| bad_array(name, fault))
    }

    fn version_2(metadata: &Value) -> Result<Self, String> {
        let descr = metadata["dtype"].as_str().unwrap_or_default();
        let dtype = real_type(npy::parse_type(descr), &metadata["dtype"])?;
        if let Some(filter) = metadata["filters"].get(0) {
            return Err(unsupported("filter", &filter["id"]));
        }
        let codec = metadata["compressor"].get("id").map(compressor).transpose()?;
        Ok(Self {
            file: ".zarray",
            dtype,
            len: extent(&metadata["shape"], 0)?,
            chunk: extent(&metadata["chunks"], 1)?,
            prefix: "",
            fill: fill(&metadata["fill_value"], dtype)?,
            encoding: Encoding { big_endian: descr.starts_with('>'), codec, checksum: false },
            shard: None,
        })
    }

    fn version_3(metadata: &Value) -> Result<Self, String> {
        if metadata["node_type"] != "array" {
            return Err("is a group".into());
        }
        if let Some(transformer) = metadata["storage_transformers"].get(0) {
            return Err(unsupported("storage transformer", name_of(transformer)));
        }
        let named = metadata["data_type"].as_str().and_then(|name| name.parse().ok());
        let dtype = real_type(named, &metadata["data_type"])?;
        let len = extent(&metadata["shape"], 0)?;
        let (grid, keys) = (&metadata["chunk_grid"], &metadata["chunk_key_encoding"]);
        if name_of(grid) != "regular" {
            return Err(unsupported("chunk grid", name_of(grid)));
        }
        let prefix = match (name_of(keys).as_str(), keys["configuration"]["separator"].as_str()) {
            (Some("v2"), _) => "",
            (Some("default"), Some(".")) => "c.",
            (Some("default"), Some("/") | None) => "c/",
            _ => return Err(unsupported("chunk key encoding", keys)),
        };
        let mut chunk = extent(&grid["configuration"]["chunk_shape"], 1)?;
        let (mut codecs, mut shard) = (&metadata["codecs"], None);
        if name_of(&codecs[0]) == "sharding_indexed" && codecs[1].is_null() {
            let sharding = &codecs[0]["configuration"];
            let inner = extent(&sharding["chunk_shape"], 1)?;
            let index = encoding(&sharding["index_codecs"])?;
            if chunk % inner != 0 || index.big_endian || index.codec.is_some() {
                return Err(unsupported("sharding", sharding));
            }
            let index_first = sharding["index_location"] == "start";
            shard =
                Some(Shard { chunks: chunk / inner, index_first, index_checksum: index.checksum });
            (chunk, codecs) = (inner, &sharding["codecs"]);
        }
        let (fill, encoding) = (fill(&metadata["fill_value"], dtype)?, encoding(codecs)?);
        Ok(Self { file: "zarr.json", dtype, len, chunk, prefix, fill, encoding, shard })
    }
}

fn unsupported(what: &str, found: &Value) -> String {
    format!("uses the {what} {}, which is not supported", shortened(&found.to_string()))
}

fn name_of(extension: &Value) -> &Value {
    extension.get("name").unwrap_or(extension)
}

fn real_type(dtype: Option<DType>, spelled: &Value) -> Result<DType, String> {
    let real = dtype.filter(|&dtype| dtype == dtype.carrier() || dtype == DType::Bool);
    real.ok_or_else(|| format!("has the type {spelled}, which no array of a tensor has"))
}

fn extent(shape: &Value, least: u64) -> Result<u64, String> {
    let extent = shape[0].as_u64().filter(|&extent| extent >= least && shape[1].is_null());
    extent.ok_or_else(|| format!("is not 1-D, or its chunks are not: {shape}"))
}

fn fill(value: &Value, dtype: DType) -> Result<u128, String> {
    let bits = match value.as_str().and_then(|text| text.strip_prefix("0x")) {
        Some(digits) => u128::from_str_radix(digits, 16).ok(),
        None if value.is_null() => Some(0),
        None => json::element(&value.to_string(), dtype),
    };
    bits.ok_or_else(|| format!("has the fill value {value}, which is no {dtype}"))
}

fn compressor(name: &Value) -> Result<Codec, String> {
    match name.as_str().map(|name| name.trim_start_matches("numcodecs.")) {
        Some("zstd") => Ok(Codec::Zstd),
        Some("blosc") => Ok(Codec::Blosc),
        Some("gzip") => Ok(Codec::Gzip),
        Some("zlib") => Ok(Codec::Zlib),
        _ => Err(unsupported("codec", name)),
    }
}

fn encoding(codecs: &Value) -> Result<Encoding, String> {
    let mut found = Encoding::default();
    for codec in codecs.as_array().ok_or("has no list of codecs")? {
        match name_of(codec).as_str() {
            // It leaves a 1-D array as it is.
            Some("transpose") => {}
            Some("bytes") => found.big_endian = codec["configuration"]["endian"] == "big",
            Some("crc32c") if !found.checksum => found.checksum = true,
            _ if found.checksum || found.codec.is_some() => {
                return Err(unsupported("chain of codecs", codecs));
            }
            _ => found.codec = Some(compressor(name_of(codec))?),
        }
    }
    Ok(found)
}
