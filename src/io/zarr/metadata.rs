//! What Zarr's metadata says about an array, in versions 2 and 3.

use std::path::Path;

use serde_json::Value;

use super::node::Node;
use crate::{
    DType, Descriptor, Result,
    format::diagnostic::shortened,
    io::{codec::Codec, directory::Directory, fault::bad_array, json, npy},
    layout::grid_shape,
};

/// The fields of version 3 that only an array has.
const ARRAY_FIELDS: [&str; 8] = [
    "shape",
    "data_type",
    "chunk_grid",
    "chunk_key_encoding",
    "fill_value",
    "codecs",
    "storage_transformers",
    "dimension_names",
];

/// The attribute of an array whose chunks were all written, so that an absent one has been lost.
pub(super) const COMPLETE: &str = "binsparse_complete";

/// How an array is stored.
pub(super) struct Metadata {
    pub dtype: DType,
    pub shape: Vec<u64>,
    /// The shape of one chunk.
    pub chunk: Vec<u64>,
    /// What comes before a chunk's or shard's numbers in its path, and what between them.
    pub prefix: &'static str,
    pub separator: char,
    /// The bits of each element of a chunk that is absent.
    pub fill: u128,
    /// Whether it has the attribute [`COMPLETE`].
    pub is_complete: bool,
    pub encoding: Encoding,
    pub shard: Option<Shard>,
}

/// How a chunk becomes bytes.
#[derive(Default)]
pub(super) struct Encoding {
    /// The axes in the order in which a chunk has them, unless that is the array's own.
    pub order: Option<Vec<usize>>,
    pub big_endian: bool,
    pub codec: Option<Codec>,
    /// Whether a CRC-32C comes last.
    pub checksum: bool,
}

/// Several chunks in one file, with an index of their offsets and sizes.
pub(super) struct Shard {
    /// Its chunks along each axis.
    pub chunks: Vec<u64>,
    pub index_first: bool,
    pub index_checksum: bool,
}

impl Metadata {
    pub(super) fn read(store: &Directory, place: &Path, name: &str) -> Result<Self> {
        let metadata = match Node::read(store, place, "zarr.json")? {
            Some(node) => node.check_fields(&ARRAY_FIELDS).and_then(|()| Self::version_3(&node)),
            None => match Node::read(store, place, ".zarray")? {
                Some(node) => Self::version_2(&node.fields),
                None => Err("has no zarr.json or .zarray".into()),
            },
        };
        metadata.map_err(|fault| bad_array(name, fault))
    }

    fn version_2(metadata: &Value) -> Result<Self, String> {
        let descr = metadata["dtype"].as_str().unwrap_or_default();
        let dtype = element_type(npy::parse_type(descr), &metadata["dtype"])?;
        if let Some(filter) = metadata["filters"].get(0) {
            return Err(unsupported("filter", &filter["id"]));
        }
        let settings = &metadata["compressor"];
        let codec = settings.get("id").map(|name| compressor(name, settings)).transpose()?;
        let shape = shape(&metadata["shape"])?;
        let order = match metadata["order"].as_str() {
            Some("F") => Some((0..shape.len()).rev().collect()),
            name if name == Some("C") || shape.len() == 1 => None,
            _ => return Err(unsupported("order", &metadata["order"])),
        };
        Ok(Self {
            dtype,
            chunk: chunk_shape(&metadata["chunks"], &shape)?,
            shape,
            prefix: "",
            separator: if metadata["dimension_separator"] == "/" { '/' } else { '.' },
            fill: fill(&metadata["fill_value"], dtype)?,
            encoding: Encoding {
                order,
                big_endian: descr.starts_with('>'),
                codec,
                checksum: false,
            },
            shard: None,
            is_complete: false,
        })
    }

    fn version_3(Node { fields: metadata, attributes }: &Node) -> Result<Self, String> {
        if metadata["node_type"] != "array" {
            return Err("is a group".into());
        }
        if let Some(transformer) = metadata["storage_transformers"].get(0) {
            return Err(unsupported("storage transformer", name_of(transformer)));
        }
        let named = metadata["data_type"].as_str().and_then(|name| name.parse().ok());
        let dtype = element_type(named, &metadata["data_type"])?;
        let shape = shape(&metadata["shape"])?;
        let (grid, keys) = (&metadata["chunk_grid"], &metadata["chunk_key_encoding"]);
        if name_of(grid) != "regular" {
            return Err(unsupported("chunk grid", name_of(grid)));
        }
        let separator = keys["configuration"]["separator"].as_str();
        let (prefix, separator) = match (name_of(keys).as_str(), separator) {
            (Some("v2"), Some("/")) => ("", '/'),
            (Some("v2"), _) => ("", '.'),
            (Some("default"), Some(".")) => ("c.", '.'),
            (Some("default"), Some("/") | None) => ("c/", '/'),
            _ => return Err(unsupported("chunk key encoding", keys)),
        };
        let mut chunk = chunk_shape(&grid["configuration"]["chunk_shape"], &shape)?;
        let (mut codecs, mut shard) = (&metadata["codecs"], None);
        if name_of(&codecs[0]) == "sharding_indexed" && codecs[1].is_null() {
            let sharding = &codecs[0]["configuration"];
            let inner = chunk_shape(&sharding["chunk_shape"], &shape)?;
            let index = encoding(&sharding["index_codecs"], shape.len() + 1)?;
            let divides = chunk.iter().zip(&inner).all(|(outer, inner)| outer % inner == 0);
            if !divides || index.big_endian || index.codec.is_some() || index.order.is_some() {
                return Err(unsupported("sharding", sharding));
            }
            let index_first = sharding["index_location"] == "start";
            shard = Some(Shard {
                chunks: grid_shape(&chunk, &inner),
                index_first,
                index_checksum: index.checksum,
            });
            (chunk, codecs) = (inner, &sharding["codecs"]);
        }
        let (fill, encoding) =
            (fill(&metadata["fill_value"], dtype)?, encoding(codecs, shape.len())?);
        // A program that copies the attributes to an array of its own leaves out chunks of zeros.
        let is_complete = attributes.contains_key(COMPLETE) && fill != 0;
        Ok(Self { dtype, shape, chunk, prefix, separator, fill, is_complete, encoding, shard })
    }
}

fn unsupported(what: &str, found: &Value) -> String {
    format!("uses the {what} {}, which is not supported", shortened(&found.to_string()))
}

fn name_of(extension: &Value) -> &Value {
    extension.get("name").unwrap_or(extension)
}

fn element_type(dtype: Option<DType>, spelled: &Value) -> Result<DType, String> {
    let is_known =
        |&dtype: &DType| dtype == dtype.carrier() || dtype == DType::Bool || dtype.is_complex();
    dtype
        .filter(is_known)
        .ok_or_else(|| format!("has the type {spelled}, which no array of a tensor has"))
}

fn shape(extents: &Value) -> Result<Vec<u64>, String> {
    let shape = serde_json::from_value::<Vec<u64>>(extents.clone()).ok();
    let shape = shape.filter(|shape| (1..=Descriptor::MAX_RANK).contains(&shape.len()));
    shape.ok_or_else(|| {
        format!("is not 1-D, nor of another shape: {}", shortened(&extents.to_string()))
    })
}

fn chunk_shape(extents: &Value, array: &[u64]) -> Result<Vec<u64>, String> {
    let chunk =
        shape(extents).ok().filter(|chunk| chunk.len() == array.len() && !chunk.contains(&0));
    chunk.ok_or_else(|| {
        format!("has chunks that do not fit it: {}", shortened(&extents.to_string()))
    })
}

fn fill(value: &Value, dtype: DType) -> Result<u128, String> {
    if let (true, Some([real, imaginary])) = (dtype.is_complex(), value.as_array().map(|v| &v[..]))
    {
        let part = dtype.carrier();
        return Ok(fill(real, part)? | fill(imaginary, part)? << part.bits());
    }
    let bits = match value.as_str().and_then(|text| text.strip_prefix("0x")) {
        Some(digits) => u128::from_str_radix(digits, 16).ok(),
        None if value.is_null() => Some(0),
        None => json::element(&value.to_string(), dtype),
    };
    bits.ok_or_else(|| format!("has the fill value {value}, which is no {dtype}"))
}

fn compressor(name: &Value, settings: &Value) -> Result<Codec, String> {
    match name.as_str().map(|name| name.trim_start_matches("numcodecs.")) {
        Some("zstd") => Ok(Codec::Zstd),
        Some("blosc") if settings["cname"] == "snappy" => {
            Err(unsupported("Blosc compressor", &settings["cname"]))
        }
        Some("blosc") => Ok(Codec::Blosc),
        Some("gzip") => Ok(Codec::Gzip),
        Some("zlib") => Ok(Codec::Zlib),
        _ => Err(unsupported("codec", name)),
    }
}

fn encoding(codecs: &Value, rank: usize) -> Result<Encoding, String> {
    let mut found = Encoding::default();
    for codec in codecs.as_array().ok_or("has no list of codecs")? {
        match name_of(codec).as_str() {
            // It leaves a 1-D array as it is.
            Some("transpose") if rank == 1 => {}
            Some("transpose") if found.order.is_none() => {
                let order = &codec["configuration"]["order"];
                let has_all = |axes: &Vec<usize>| {
                    axes.len() == rank && (0..rank).all(|axis| axes.contains(&axis))
                };
                let axes = serde_json::from_value(order.clone()).ok().filter(has_all);
                found.order = Some(axes.ok_or_else(|| unsupported("order", order))?);
            }
            Some("bytes") => found.big_endian = codec["configuration"]["endian"] == "big",
            Some("crc32c") if !found.checksum => found.checksum = true,
            _ if found.checksum || found.codec.is_some() => {
                return Err(unsupported("chain of codecs", codecs));
            }
            _ => found.codec = Some(compressor(name_of(codec), &codec["configuration"])?),
        }
    }
    Ok(found)
}
