//! A tensor gives the values that its file had when it was opened, or says that the file changed.

use std::{
    fs::File,
    io::{Seek, Write},
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use ndarray::Array1;

use super::*;
use crate::{OpenOptions, SaveOptions, Tensor};

/// Each kind of file that is read lazily, its level of compression, and the file with its values.
const LAZY: [(&str, u8, &str); 8] = [
    ("a.npy", 0, "a.npy"),
    ("a.h5", 0, "a.h5"),
    ("a.h5", 1, "a.h5"),
    ("a.npz", 0, "a.npz"),
    ("a.npz", 1, "a.npz"),
    ("a.zarr", 0, "a.zarr/values/c/0"),
    ("a.zarr", 1, "a.zarr/values/c/0"),
    ("a.bspnpy", 0, "a.bspnpy/values.npy"),
];

const LEN: usize = 5000;

fn save_all(path: &Path, value: u32, level: u8) {
    let tensor = Tensor::from_ndarray(Array1::from_elem(LEN, value)).unwrap();
    tensor.save(path, &SaveOptions::new().with_compress(level)).unwrap();
}

/// The one value that all elements have.
fn only_value(tensor: &Tensor) -> Result<u32> {
    let all = tensor.to_ndarray::<u32>()?;
    assert!(all.iter().all(|&value| value == all[0]), "old and new values are mixed");
    Ok(all[0])
}

#[track_caller]
fn assert_changed<T: std::fmt::Debug>(outcome: Result<T>, name: &str) {
    assert!(matches!(outcome, Err(Error::Changed { .. })), "{name}: {outcome:?}");
}

/// Opens a file of ones, and calls `check` with the path of its values and a file of twos for it.
fn for_each_lazy(check: impl Fn(&str, Tensor, &Path, PathBuf, Vec<u8>)) {
    for (name, level, inner) in LAZY {
        let (old, new) = (tempdir().unwrap(), tempdir().unwrap());
        save_all(&new.path().join(name), 2, level);
        let (path, twos) = (old.path().join(name), fs::read(new.path().join(inner)).unwrap());
        save_all(&path, 1, level);
        check(name, crate::open(&path).unwrap(), &path, old.path().join(inner), twos);
    }
}

#[test]
fn a_write_in_place_is_noticed_however_soon_it_comes() {
    for_each_lazy(|name, tensor, _, inner, twos| {
        fs::write(inner, twos).unwrap();
        assert_changed(only_value(&tensor), name);
        assert_changed(tensor.validate(), name);
    });
}

#[cfg(unix)]
#[test]
fn a_write_is_noticed_even_if_its_time_is_set_back() {
    for_each_lazy(|name, tensor, _, inner, twos| {
        let before = fs::metadata(&inner).unwrap().modified().unwrap();
        fs::write(&inner, twos).unwrap();
        File::options().write(true).open(&inner).unwrap().set_modified(before).unwrap();
        assert_changed(only_value(&tensor), name);
    });
}

#[test]
fn a_file_that_shrinks_gives_no_zeros() {
    for_each_lazy(|name, tensor, _, inner, _| {
        File::options().write(true).open(inner).unwrap().set_len(10).unwrap();
        assert_changed(only_value(&tensor), name);
    });
}

#[cfg(unix)]
#[test]
fn an_open_file_outlives_its_name_and_a_chunk_is_missed() {
    for_each_lazy(|name, tensor, path, _, _| {
        save_all(path, 2, 0);
        match name {
            "a.zarr" => assert_changed(only_value(&tensor), name),
            _ => assert_eq!(only_value(&tensor).unwrap(), 1),
        }
    });
    for_each_lazy(|name, tensor, _, inner, _| {
        fs::rename(&inner, inner.with_file_name("moved")).unwrap();
        match name {
            "a.zarr" => assert_changed(only_value(&tensor), name),
            _ => assert_eq!(only_value(&tensor).unwrap(), 1),
        }
    });
}

#[cfg(unix)]
#[test]
fn a_new_link_or_other_permissions_change_no_data() {
    use std::os::unix::fs::PermissionsExt;
    for_each_lazy(|_, tensor, path, inner, _| {
        fs::hard_link(&inner, path.with_file_name("link")).unwrap();
        fs::set_permissions(inner, PermissionsExt::from_mode(0o400)).unwrap();
        assert_eq!(only_value(&tensor).unwrap(), 1);
    });
}

#[test]
fn a_chunk_that_appears_later_is_not_seen() {
    let directory = tempdir().unwrap();
    let path = directory.path().join("a.zarr");
    let (chunk, aside) = (path.join("values/c/0"), directory.path().join("aside"));
    save_all(&path, 1, 0);
    fs::rename(&chunk, &aside).unwrap();
    let before = crate::open(&path).unwrap();
    fs::rename(&aside, &chunk).unwrap();
    let after = crate::open(&path).unwrap();
    refused(only_value(&before), "its file is missing");
    assert_eq!(only_value(&after).unwrap(), 1);
    assert_ne!(before.file_version(), after.file_version());
}

#[test]
fn a_read_during_a_write_is_no_mix() {
    let directory = tempdir().unwrap();
    let path = directory.path().join("a.npy");
    for _ in 0..20 {
        save_all(&path, 1, 0);
        let (tensor, is_written) = (crate::open(&path).unwrap(), AtomicBool::new(false));
        thread::scope(|scope| {
            scope.spawn(|| {
                let mut file = File::options().write(true).open(&path).unwrap();
                file.seek(io::SeekFrom::End(-4 * LEN as i64)).unwrap();
                (0..LEN).for_each(|_| file.write_all(&2u32.to_le_bytes()).unwrap());
                is_written.store(true, Relaxed);
            });
            while !is_written.load(Relaxed) {
                assert!(matches!(only_value(&tensor), Ok(1) | Err(Error::Changed { .. })));
            }
        });
    }
}

#[test]
fn reopening_can_insist_on_the_version() {
    let reopen = |path: &Path, tensor: &Tensor| {
        let version = Some(tensor.file_version().unwrap().into());
        OpenOptions { version, ..Default::default() }.open(path)
    };
    for_each_lazy(|name, tensor, path, inner, twos| {
        assert_eq!(only_value(&reopen(path, &tensor.flip([0]).unwrap()).unwrap()).unwrap(), 1);
        fs::write(inner, twos).unwrap();
        assert_changed(reopen(path, &tensor), name);
    });
    let (directory, matrix) = (tempdir().unwrap(), Tensor::from_ndarray(ndarray::array![[1u32]]));
    let matrix = matrix.unwrap();
    assert_eq!(matrix.file_version(), None);
    for extension in EXTENSIONS.into_iter().chain(["mtx", "npy"]) {
        let path = directory.path().join(format!("a.{extension}"));
        matrix.save(&path, &Default::default()).unwrap();
        let tensor = crate::open(&path).unwrap();
        reopen(&path, &tensor).unwrap();
        matrix.save(&path, &Default::default()).unwrap();
        assert_changed(reopen(&path, &tensor), extension);
    }
}

#[test]
fn a_repaired_tensor_knows_its_version_too() {
    let directory = tempdir().unwrap();
    let descriptor = Descriptor::coo(&[3], DType::U32, 3);
    let (indices, values) = (vec![2u64, 0, 2].into(), vec![1u32, 2, 4].into());
    let unsorted = parts::assemble(descriptor, vec![indices], values, None).unwrap();
    let options = OpenOptions { repair: true, ..Default::default() };
    for extension in EXTENSIONS {
        let path = directory.path().join(format!("a.{extension}"));
        save(&path, &unsorted, None, 0).unwrap();
        refused(crate::validate(&path, None), "index-order");
        options.validate(&path).unwrap();
        let repaired = options.open(&path).unwrap();
        assert_eq!(repaired.to_ndarray::<u32>().unwrap().as_slice().unwrap(), [2, 0, 5]);
        assert_eq!(repaired.file_version(), crate::open(&path).unwrap().file_version());
    }
}

#[cfg(unix)]
#[test]
fn links_are_followed_on_request_and_never_stand_for_the_fill() {
    let follow = OpenOptions { follow_links: true, ..Default::default() };
    for inner in [
        "a.zarr/values/c/0",
        "a.zarr/values/c",
        "a.zarr/values/zarr.json",
        "a.zarr/values",
        "a.zarr/zarr.json",
        "a.bspnpy/values.npy",
        "a.bspnpy/binsparse.json",
    ] {
        let directory = tempdir().unwrap();
        let at = |name: &str| directory.path().join(name);
        let path = at(inner.split('/').next().unwrap());
        save_all(&path, 1, 0);
        fs::rename(at(inner), at("cache")).unwrap();
        std::os::unix::fs::symlink(at("cache"), at(inner)).unwrap();
        let Err(Error::Invalid(faults)) = crate::open(&path) else { panic!("{inner} is followed") };
        assert_eq!(
            (faults[0].rule, faults[0].option()),
            ("container-external", Some("follow_links"))
        );
        assert_eq!(only_value(&follow.open(&path).unwrap()).unwrap(), 1);
        fs::rename(at("cache"), at("gone")).unwrap();
        refused(follow.open(&path), "cannot be followed");
    }
}
