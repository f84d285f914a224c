//! GGUF: typed keys, a list of tensors, and then their bytes. A model may be split over many files.

pub(super) mod keys;
pub(crate) mod types;
mod write;

use std::{collections::BTreeMap, path::Path, sync::Arc};

use keys::{Cursor, Fault};
use types::Type;
pub(crate) use write::write;

use super::{
    catalog::{Catalog, Entry, Key, Raw, check_arrays, not_read},
    fault::{broken, damaged},
    identify::GGUF_MAGIC,
    limits::{MAX_HEADER, check_header_size},
    revision::Version,
    source::Source,
};
use crate::{
    DType, Descriptor, Operand, Part, Record, Result, Role,
    layout::count,
    storage::{Contents, import::parts},
};

const ALIGNMENT_KEY: &str = "general.alignment";
const DEFAULT_ALIGNMENT: u64 = 32;
/// A page of memory is enough for any reader, and a writer pads each tensor by as much.
const GREATEST_ALIGNMENT: u64 = 1 << 21;

/// Lists the tensors of a file, with those of the other files of its model. With `raw`, a tensor of
/// blocks is its bytes.
pub(super) fn open(source: &Arc<Source>, raw: bool) -> Result<Catalog> {
    let (mut arrays, mut keys) = read(source)?;
    let mut version = None;
    if let Some(files @ 2..) = keys::integer(&keys, "split.count") {
        let mut all = Version::default();
        (arrays, keys) = read_split(&source.path, files, &mut all)?;
        version = Some(all.token());
    }
    keys.retain(|key| !key.name.starts_with("split."));
    let mut factors = BTreeMap::new();
    if !raw {
        let is_nvfp4 = |raw: &&Raw| raw.type_name == "NVFP4";
        let weights = arrays.iter().filter(is_nvfp4).map(|raw| &raw.name);
        let wanted = weights.filter_map(|name| {
            Some((format!("{}.scale", name.strip_suffix(".weight")?), name.clone()))
        });
        let wanted = BTreeMap::from_iter(wanted);
        for factor in arrays.extract_if(.., |raw| wanted.contains_key(&raw.name)) {
            factors.insert(wanted[&factor.name].clone(), factor);
        }
    }
    let entry = |array: Raw| match array.ggml.and_then(Type::of) {
        Some((_, Type::Blocks(record))) if !raw => {
            let factor = factors.remove(&array.name);
            let parts = Vec::from_iter([array.clone()].into_iter().chain(factor.clone()));
            let entry = Entry { parts, ..array.clone().into_entry() };
            Entry { open: Arc::new(move || blocks(&array, record, factor.as_ref())), ..entry }
        }
        Some((_, kind)) if raw && array.dtype.is_none() => {
            let entry = array.clone().into_entry();
            Entry { open: Arc::new(move || bytes_of_rows(&array, kind)), ..entry }
        }
        _ => array.into_entry(),
    };
    Ok(Catalog { entries: arrays.into_iter().map(entry).collect(), keys, model: None, version })
}

/// The values of an array of `record`s. NVFP4 may have a `factor` for all of them, or one for each
/// expert, in a tensor of its own.
fn blocks(array: &Raw, record: &Record, factor: Option<&Raw>) -> Result<Contents> {
    let (mut descriptor, mut arrays) = record.unpack(array.array(DType::U8), &array.shape)?;
    if let Some(factor) = factor {
        let mut block = Vec::from_iter(array.shape.iter().map(|&extent| extent.max(1)));
        block[0] = if count(&factor.shape) > 1 { 1 } else { block[0] };
        let operand = Operand { dtype: factor.known_type()?, block: Some(block) };
        arrays.insert(Role::ScaleScales.name().into(), factor.array(operand.dtype));
        descriptor.quantization =
            descriptor.quantization.map(|all| all.with(Role::ScaleScales, operand));
    }
    descriptor.check(&arrays)?;
    Ok(Contents { descriptor, arrays, warnings: Default::default() })
}

fn bytes_of_rows(array: &Raw, kind: Type) -> Result<Contents> {
    let (mut shape, (elements, bytes)) = (array.shape.clone(), kind.block());
    shape.last_mut().into_iter().for_each(|row| *row = (*row / elements).saturating_mul(bytes));
    parts::dense(&shape, Part { dtype: DType::U8, array: array.array(DType::U8) }, false)
}

/// The tensors of all `files` of the model that `path` is one of, and the keys of the first.
fn read_split(path: &Path, files: u64, version: &mut Version) -> Result<(Vec<Raw>, Vec<Key>)> {
    let ending = |number: u64| format!("-{number:05}-of-{files:05}.gguf");
    let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    let stem = name.get(..name.len().saturating_sub(ending(1).len()));
    let Some(stem) = stem.filter(|_| name.ends_with(&ending(1)["-00001".len()..])) else {
        let why =
            format!("{path:?} is one of {files} files, whose names must end as in {}", ending(1));
        return Err(broken("container-format", why));
    };
    let (mut arrays, mut first) = (Vec::new(), Vec::new());
    for number in 0..files {
        let source =
            Arc::new(Source::open(&path.with_file_name(format!("{stem}{}", ending(number + 1))))?);
        let (own, keys) = source.vouch(read(&source))?;
        if ["split.no", "split.count"].map(|key| keys::integer(&keys, key))
            != [number, files].map(Some)
        {
            return Err(damaged(
                format_args!("{:?}", source.path),
                "its keys give it another number",
            ));
        }
        version.add(&source.revision);
        arrays.extend(own);
        first = if number == 0 { keys } else { first };
    }
    let names = std::collections::BTreeSet::from_iter(arrays.iter().map(|raw| &raw.name));
    let stated = keys::integer(&first, "split.tensors.count").unwrap_or(names.len() as u64);
    if [names.len(), arrays.len()] != [stated as usize; 2] {
        return Err(damaged(
            format_args!("the model of {path:?}"),
            "tensors are missing or repeated",
        ));
    }
    Ok((arrays, first))
}

/// The tensors and the keys of one file. Nothing says how long its header is, so ever more is read.
fn read(source: &Arc<Source>) -> Result<(Vec<Raw>, Vec<Key>)> {
    let path = &source.path;
    match Cursor(&source.bytes(GGUF_MAGIC.len() as u64, 4)?).u32() {
        Ok(2 | 3) => {}
        Ok(version) if matches!(version.swap_bytes(), 1..=3) => {
            return Err(not_read(format_args!("{path:?} is big-endian GGUF")));
        }
        version => {
            return Err(not_read(format_args!("{path:?} is GGUF {}", version.unwrap_or(0))));
        }
    }
    let mut wanted = 1 << 16;
    loop {
        match parse(source, &source.bytes(0, source.len.min(wanted))?) {
            Ok((arrays, keys)) => return check_arrays(path, &arrays).map(|()| (arrays, keys)),
            Err(Fault::Wrong(why)) => return Err(damaged(format_args!("{path:?}"), why)),
            Err(Fault::Short) if wanted >= source.len => {
                return Err(damaged(format_args!("{path:?}"), "it ends too soon"));
            }
            Err(Fault::Short) => check_header_size(path, wanted + 1)?,
        }
        wanted = (4 * wanted).min(MAX_HEADER);
    }
}

fn parse(source: &Arc<Source>, head: &[u8]) -> Result<(Vec<Raw>, Vec<Key>), Fault> {
    let mut cursor = Cursor(&head[GGUF_MAGIC.len() + 4..]);
    let (tensors, keys) = (cursor.u64()?, cursor.u64()?);
    if tensors.max(keys) > super::limits::MAX_TENSORS {
        return Err(Fault::Wrong("it counts over a million tensors or keys"));
    }
    let key = |_| Ok(Key { name: cursor.name()?, value: cursor.value()? });
    let keys: Vec<Key> = (0..keys).map(key).collect::<Result<_, _>>()?;
    let mut arrays: Vec<Raw> =
        (0..tensors).map(|_| parse_tensor(source, &mut cursor)).collect::<Result<_, _>>()?;
    let alignment =
        alignment(&keys).ok_or(Fault::Wrong("its alignment is no small power of two"))?;
    let start = ((head.len() - cursor.0.len()) as u64).next_multiple_of(alignment);
    arrays.iter_mut().for_each(|raw| raw.offset = raw.offset.saturating_add(start));
    Ok((arrays, keys))
}

fn alignment(keys: &[Key]) -> Option<u64> {
    let stated = keys::integer(keys, ALIGNMENT_KEY).unwrap_or(DEFAULT_ALIGNMENT);
    (stated.is_power_of_two() && stated <= GREATEST_ALIGNMENT).then_some(stated)
}

fn parse_tensor(source: &Arc<Source>, cursor: &mut Cursor) -> Result<Raw, Fault> {
    let (name, rank) = (cursor.name()?, cursor.u32()?);
    if rank as usize > Descriptor::MAX_RANK {
        return Err(Fault::Wrong("a tensor has too many axes"));
    }
    let mut shape = (0..rank).map(|_| cursor.u64()).collect::<Result<Vec<_>, _>>()?;
    shape.reverse();
    let (number, offset) = (cursor.u32()?, cursor.u64()?);
    let known = Type::of(number);
    let (elements, bytes) = known.map_or((1, 0), |(_, kind)| kind.block());
    if !shape.last().unwrap_or(&1).is_multiple_of(elements) {
        return Err(Fault::Wrong("a tensor's rows are not whole blocks"));
    }
    let size = (count(&shape) / u128::from(elements)).saturating_mul(bytes.into());
    Ok(Raw {
        type_name: known.map_or(format!("number {number}"), |(name, _)| name.into()),
        dtype: if let Some((_, Type::Plain(dtype))) = known { Some(dtype) } else { None },
        ggml: known.map(|_| number),
        source: source.clone(),
        size: size.try_into().unwrap_or(u64::MAX),
        name,
        shape,
        offset,
    })
}
