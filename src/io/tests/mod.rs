mod cancelling;
mod imports;
mod replacing;
mod snapshots;

use std::{fs, io, path::Path};

use serde_json::json;
use tempfile::tempdir;

use super::*;
use crate::{DType, Element, format::array::MemoryArray, storage::import::parts};

const EXTENSIONS: [&str; 5] = ["h5", "npz", "zarr", "bspnpy", "json"];

pub(crate) fn open(path: &Path, group: Option<&str>) -> Result<Contents> {
    super::open(path, &crate::OpenOptions::for_group(group)).map(|opened| match opened {
        Opened::Tensor { contents, .. } => contents,
        Opened::DescriptorOnly(..) => panic!("{path:?} has no arrays"),
    })
}

pub(crate) fn elements<T: bytemuck::Pod>(contents: &Contents, name: &str) -> Result<Vec<T>> {
    let array = &contents.arrays[name];
    array.read(0..array.len()).map(|bytes| bytemuck::pod_collect_to_vec(&bytes))
}

/// Asserts that `outcome` is an error that mentions `words`.
#[track_caller]
pub(crate) fn refused<T>(outcome: Result<T>, words: &str) {
    let message = outcome.err().expect("an error").to_string();
    assert!(message.contains(words), "{words:?} is not in: {message}");
}

fn vector<T: Element>(values: Vec<T>) -> Contents {
    parts::dense(&[values.len() as u64], values.into(), false).unwrap()
}

fn save(path: &Path, contents: &Contents, group: Option<&str>, level: u8) -> Result<()> {
    let options = WriteOptions { group: group.map(Into::into), compress: Some(level) };
    write(path, &contents.descriptor.to_text(), contents.outgoing(), &options)
}

fn values(path: &Path, group: Option<&str>) -> Result<Vec<u32>> {
    elements(&open(path, group)?, "values")
}

fn edit(path: &Path, change: impl FnOnce(&mut serde_json::Value)) {
    let mut json = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    change(&mut json);
    fs::write(path, json.to_string()).unwrap();
}

#[test]
fn every_type_and_the_users_keys_survive_every_container() {
    let directory = tempdir().unwrap();
    for &dtype in DType::ALL.iter().filter(|dtype| dtype.is_value()) {
        for count in [0, 12] {
            let bytes: Vec<u8> =
                (0..dtype.bytes(count)).map(|k| (k * 7 % 61) as u8 | 128).collect();
            let mut descriptor =
                Descriptor::named("DVEC", vec![count as u64], dtype, count as u64).unwrap();
            descriptor.user_keys.insert("née".into(), json!({"by": ["é\u{1f600}", 1]}));
            let arrays = [("values".into(), MemoryArray::shared(dtype, bytes.clone()))].into();
            let contents = Contents { descriptor, arrays, warnings: Default::default() };
            let compressed = EXTENSIONS[..3].iter().map(|extension| (extension, 1));
            for (extension, level) in EXTENSIONS.iter().zip([0; 5]).chain(compressed) {
                let path = directory.path().join(format!("a.{extension}"));
                save(&path, &contents, None, level).unwrap();
                let read = open(&path, None).unwrap();
                assert_eq!(elements::<u8>(&read, "values").unwrap(), bytes, "{dtype} {extension}");
                assert_eq!(read.descriptor.to_json(), contents.descriptor.to_json());
            }
        }
    }
}

#[test]
fn pieces_of_any_size_are_written_and_any_range_is_read() {
    let (directory, all): (_, Vec<u32>) = (tempdir().unwrap(), (0..1_300_003).collect());
    let descriptor = vector(all.clone()).descriptor.to_json();
    for (extension, level) in
        [("h5", 0), ("h5", 1), ("npz", 0), ("npz", 1), ("zarr", 0), ("zarr", 1)]
    {
        let path = directory.path().join(format!("a.{extension}"));
        let produce = |sink: &mut dyn io::Write| {
            let pieces = bytemuck::cast_slice::<_, u8>(&all).chunks(2_500_001);
            pieces
                .flat_map(|piece| [&piece[..3], &piece[3..]])
                .for_each(|p| sink.write_all(p).unwrap());
            Ok(())
        };
        let (name, count) = ("values".into(), all.len() as u64);
        let array = Outgoing { name, dtype: DType::U32, count, write: Box::new(produce) };
        let options = WriteOptions { group: None, compress: Some(level) };
        write(&path, &descriptor.to_string(), vec![array], &options).unwrap();
        let array = open(&path, None).unwrap().arrays["values"].clone();
        for range in [5..6, 65_535..600_000, 1_300_002..count, count..count, 0..count] {
            let expected = &all[range.start as usize..range.end as usize];
            assert!(*array.read(range).unwrap() == *bytemuck::cast_slice::<_, u8>(expected));
        }
    }
}

#[test]
fn bad_paths_and_options_are_told_apart() {
    let (directory, contents) = (tempdir().unwrap(), vector(vec![1u32]));
    for extension in EXTENSIONS {
        let path = directory.path().join(format!("absent/a.{extension}"));
        assert!(matches!(save(&path, &contents, None, 0), Err(Error::Io { .. })));
        assert!(matches!(open(&path, None), Err(Error::Io { .. })));
    }
    refused(save(&directory.path().join("a.txt"), &contents, None, 0), "extension");
    refused(save(&directory.path().join("a.h5"), &contents, None, 10), "0 to 9");
    refused(save(&directory.path().join("a.npz"), &contents, Some("g"), 0), "take a group");
    refused(open(directory.path(), None), "container-format");
}

#[test]
fn hdf5_follows_links_only_inside_the_file() {
    let directory = tempdir().unwrap();
    let (other, path) = (directory.path().join("other.h5"), directory.path().join("a.h5"));
    let contents = vector(vec![7u32]);
    save(&other, &contents, None, 0).unwrap();
    let file = rust_hdf5::H5File::create(&path).unwrap();
    let group = |name| {
        let group = file.create_group(name).unwrap();
        group.set_attr_string("binsparse", &contents.descriptor.to_text()).unwrap();
        group
    };
    file.new_dataset::<u32>().shape([1]).create("data").unwrap().write_raw(&[8u32]).unwrap();
    file.create_external_link("away", "other.h5", "/").unwrap();
    group("soft").create_soft_link("values", "/data").unwrap();
    group("through").create_soft_link("values", "/away/values").unwrap();
    group("link").create_external_link("values", "other.h5", "/values").unwrap();
    let stored = group("stored").new_dataset::<u32>().shape([1]).external(&[("other.h5", 0, 4)]);
    stored.create("values").unwrap();
    let vast = group("vast").new_dataset::<u32>().shape([1 << 40]).chunk(&[1 << 20]).resizable();
    vast.create("values").unwrap();
    file.close().unwrap();
    assert_eq!(values(&path, Some("soft")).unwrap(), [8]);
    for group in ["away", "through", "link", "stored"] {
        refused(open(&path, Some(group)), "container-external");
    }
    refused(open(&path, Some("vast")), "error[limit]");
}

#[test]
fn a_flipped_bit_in_npz_or_zarr_is_found() {
    let directory = tempdir().unwrap();
    let chunk = "a.zarr/values/c/0";
    for (name, inner, level) in [("a.npz", "a.npz", 0), ("a.zarr", chunk, 0), ("a.zarr", chunk, 1)]
    {
        let (path, inner) = (directory.path().join(name), directory.path().join(inner));
        save(&path, &vector(vec![1u32; 50_000]), None, level).unwrap();
        let mut bytes = fs::read(&inner).unwrap();
        let middle = bytes.len() / 2;
        bytes[middle] ^= 4;
        fs::write(&inner, bytes).unwrap();
        refused(crate::validate(&path, None), "checksum");
    }
}

#[test]
fn any_array_that_a_descriptor_declares_survives_every_container() {
    let directory = tempdir().unwrap();
    let operands = || crate::Role::ALL.iter().copied().skip(1);
    for dtype in [DType::U1, DType::I3, DType::U5, DType::I6, DType::U7] {
        let operand = crate::Operand { dtype, block: Some(vec![1]) };
        let formula = operands().fold(crate::Formula::new(), |all, r| all.with(r, operand.clone()));
        let plain = Descriptor::dense(&[13], dtype, false);
        let descriptor = Descriptor { quantization: Some(formula), ..plain };
        let bytes = |k: usize| vec![k as u8 + 1; dtype.bytes(13)];
        let names = || descriptor.array_types().into_iter().map(|(name, _)| name).enumerate();
        let arrays =
            names().map(|(k, name)| (name, MemoryArray::shared(dtype, bytes(k)))).collect();
        let contents =
            Contents { descriptor: descriptor.clone(), arrays, warnings: Default::default() };
        assert_eq!(contents.arrays.len(), 10);
        for extension in EXTENSIONS {
            let path = directory.path().join(format!("a.{extension}"));
            save(&path, &contents, None, 0).unwrap();
            let read = open(&path, None).unwrap();
            names()
                .for_each(|(k, name)| assert_eq!(elements::<u8>(&read, &name).unwrap(), bytes(k)));
        }
    }
}

#[test]
fn a_header_of_npy_is_read_however_it_is_spelt() {
    let directory = tempdir().unwrap();
    let path = directory.path().join("a.npy");
    let with_header = |text: &str| {
        let size = (text.len() as u16).to_le_bytes();
        fs::write(&path, [npy::MAGIC, &[1, 0], &size, text.as_bytes(), &[7, 0, 0, 0]].concat())
            .unwrap();
        values(&path, None)
    };
    for text in [
        "{'descr': '<u4', 'fortran_order': False, 'shape': (), }",
        "{\"shape\":(1,1) ,\"fortran_order\" : True,\"descr\":\"<u4\"}\n",
    ] {
        assert_eq!(with_header(text).unwrap(), [7]);
    }
    refused(
        with_header("{'descr': [('a', '<u4')], 'fortran_order': False, 'shape': ()}"),
        "records",
    );
    refused(with_header("{'descr': '<M8[ns]', 'fortran_order': False, 'shape': ()}"), "<M8[ns]");
    refused(with_header("{'descr': '<u4', 'fortran_order': False, 'shape': (-1,)}"), "damaged");
}

#[test]
fn zarr_chunks_may_be_absent_but_neither_vast_nor_bombs() {
    let directory = tempdir().unwrap();
    let path = directory.path().join("a.zarr");
    let (metadata, chunk) = (path.join("values/zarr.json"), path.join("values/c/0"));
    save(&path, &vector(vec![1u32; 3]), None, 1).unwrap();
    edit(&metadata, |array| drop(array["codecs"].as_array_mut().unwrap().pop()));
    fs::write(&chunk, codec::deflate(&[], 1 << 20, 1, true).unwrap()).unwrap();
    refused(values(&path, None), "more than its 12 bytes");
    fs::remove_file(chunk).unwrap();
    refused(values(&path, None), "its file is missing");
    edit(&metadata, |array| (array["fill_value"], array["attributes"]) = (json!(5), json!({})));
    assert_eq!(values(&path, None).unwrap(), [5; 3]);
    edit(&metadata, |array| array["shape"] = json!([1 << 22]));
    refused(open(&path, None), "error[limit]");
    edit(&metadata, |array| {
        array["chunk_grid"]["configuration"]["chunk_shape"] = json!([u64::MAX])
    });
    refused(open(&path, None), "error[limit]");
}

#[test]
fn a_panic_in_a_dependency_is_damage() {
    refused(fault::guard::<()>(Path::new("a.h5"), || panic!("index")), "container-damaged");
}

#[test]
fn json_entries_are_never_cast() {
    let parse = |dtype: &str, list: &str| {
        json::parse(&format!(
            r#"{{"arrays": {{"values": {list}}}, "binsparse": {{"version": "0.1.0", "format": "DVEC",
            "shape": [2], "number_of_stored_values": 2, "data_types": {{"values": "{dtype}"}}}}}}"#
        ))
    };
    let Ok(Opened::Tensor { contents: read, .. }) = parse("float32", r#"[-0, "-Infinity"]"#) else {
        panic!()
    };
    assert_eq!(elements::<u32>(&read, "values").unwrap(), [0x8000_0000, 0xff80_0000]);
    for (dtype, list) in [("uint8", "[0, 258]"), ("int8", "[0, 1.5]"), ("float32", "[0, 1e39]")] {
        refused(parse(dtype, list), "values[1]");
    }
    let Ok(Opened::Tensor { contents: read, .. }) = parse("float32", "[0, -Infinity]") else {
        panic!()
    };
    assert_eq!(elements::<u32>(&read, "values").unwrap(), [0, 0xff80_0000]);
    refused(parse("int8", "7"), "not a list");
    refused(parse("int8", r#"[1, 2], "values": [3, 4]"#), "more than once");
}

pub(crate) fn npy_bytes<T: bytemuck::Pod>(
    descr: &str,
    fortran: bool,
    shape: &[u64],
    data: &[T],
) -> Vec<u8> {
    let mut bytes = npy::header(descr, shape);
    let order = bytes.windows(5).position(|word| word == b"False").unwrap();
    bytes[order..][..5].copy_from_slice(if fortran { b"True " } else { b"False" });
    [&bytes, bytemuck::cast_slice(data)].concat()
}

pub(crate) fn write_npz(path: &Path, members: &[(&str, Vec<u8>)]) {
    let mut archive = zip::ZipWriter::new(fs::File::create(path).unwrap());
    for (name, bytes) in members {
        archive
            .start_file(format!("{name}.npy"), zip::write::SimpleFileOptions::default())
            .unwrap();
        io::Write::write_all(&mut archive, bytes).unwrap();
    }
    archive.finish().unwrap();
}
