//! Files that we write, damaged at random: each gives a tensor or an error, and never a panic.

use std::{
    fs,
    path::{Path, PathBuf},
};

use binsparse::{Device, Error, Format, Result, SaveOptions, Tensor};
use fastrand::Rng;

use crate::{for_seeds, random::pick};

const SEEDS: u64 = 1000;

fn blocks() -> Tensor {
    let (rows, columns): (Vec<i32>, Vec<i32>) = (0..40).map(|k| (k * 7 % 11, k * 5 % 37)).unzip();
    let values: Vec<f32> = (1..=40_u8).map(f32::from).collect();
    let entries = Tensor::from_coo([11, 37], [rows, columns], values, None).unwrap();
    entries.encode(&Format::Bsr([2, 3]).into()).unwrap()
}

fn files(path: &Path) -> Vec<PathBuf> {
    let Ok(entries) = fs::read_dir(path) else { return vec![path.into()] };
    let mut all: Vec<_> = entries.flat_map(|entry| files(&entry.unwrap().path())).collect();
    all.sort();
    all
}

fn damage(rng: &mut Rng, bytes: &mut Vec<u8>) {
    // HDF5 has long stretches of unused zeros.
    let used: Vec<usize> = (0..bytes.len()).filter(|&k| bytes[k] != 0).collect();
    let Some(near) = rng.choice(used) else { return };
    let at = (near + pick(rng, &[0, 0, 1, 4])).min(bytes.len() - 1);
    match rng.u8(..8) {
        0 => bytes.truncate(at),
        1 => drop(bytes.remove(at)),
        2 => drop(bytes.splice(at..at, pick(rng, &["000000000", "999999999999999999"]).bytes())),
        3 | 4 => {
            let number = pick(rng, &[0, 1, 1 << 31, 1 << 40, 1 << 63, u64::MAX]).to_le_bytes();
            bytes[at..].iter_mut().zip(number).for_each(|(byte, new)| *byte = new);
        }
        5 => bytes[at] = rng.u8(..),
        _ => bytes[at] ^= 1 << rng.u8(..8),
    }
}

fn load(path: &Path) -> Result<Vec<u8>> {
    let window = binsparse::open(path)?.slice([0..64, 0..64])?;
    Ok(window.to_dense(&Device::Cpu)?.values.to_vec())
}

fn survives_damage(name: &str, compress: u8) {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join(name);
    blocks().save(&path, &SaveOptions::new().with_compress(compress)).unwrap();
    let (files, sound) = (files(&path), load(&path).unwrap());
    for_seeds(SEEDS, |rng| {
        let file = &files[rng.usize(..files.len())];
        let original = fs::read(file).unwrap();
        let mut bytes = original.clone();
        (0..pick(rng, &[1, 1, 2, 8])).for_each(|_| damage(rng, &mut bytes));
        fs::write(file, bytes).unwrap();
        match (binsparse::validate(&path, None), load(&path)) {
            // Only in NPZ does a checksum cover all that is read.
            (Ok(_), loaded) => assert!(loaded.unwrap() == sound || !name.ends_with(".npz")),
            (Err(Error::Invalid(faults)), _) => {
                assert!(faults.to_string().chars().all(|c| c == '\n' || !c.is_control()));
            }
            (Err(other), _) => panic!("damage is not reported as a fault of the file: {other}"),
        }
        fs::write(file, original).unwrap();
    });
}

#[test]
fn hdf5() {
    survives_damage("plain.h5", 0);
    survives_damage("compressed.h5", 4);
}

#[test]
fn npz() {
    survives_damage("plain.npz", 0);
    survives_damage("compressed.npz", 4);
}

#[test]
fn zarr() {
    survives_damage("plain.zarr", 0);
    survives_damage("compressed.zarr", 4);
}
