//! A write loses nothing that was there, or that comes meanwhile.

use std::{sync::Barrier, thread, time::Duration};

use super::*;

#[test]
fn a_failed_write_leaves_the_old_output_and_nothing_else() {
    let old = vector(vec![1u32, 2]);
    for extension in EXTENSIONS {
        let directory = tempdir().unwrap();
        let path = directory.path().join(format!("a.{extension}"));
        save(&path, &old, None, 0).unwrap();
        for (bytes, fails, words) in
            [(8, true, "a."), (4, false, "too soon"), (12, false, "longer")]
        {
            let produce = move |sink: &mut dyn io::Write| {
                let full = if fails { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) };
                sink.write_all(&vec![9; bytes]).and(full).map_err(fault::at(Path::new("")))
            };
            let array = Outgoing {
                name: "values".into(),
                dtype: DType::U32,
                count: 2,
                write: Box::new(produce),
            };
            refused(
                write(&path, &old.descriptor.to_text(), vec![array], &Default::default()),
                words,
            );
            assert_eq!(values(&path, None).unwrap(), [1, 2]);
            assert_eq!(directory::names(directory.path()).unwrap(), [format!("a.{extension}")]);
        }
    }
}

#[test]
fn a_container_can_be_rewritten_from_itself() {
    let directory = tempdir().unwrap();
    for extension in EXTENSIONS {
        let path = directory.path().join(format!("a.{extension}"));
        save(&path, &vector(vec![1u32, 2]), None, 0).unwrap();
        save(&path, &open(&path, None).unwrap(), None, 0).unwrap();
        assert_eq!(values(&path, None).unwrap(), [1, 2]);
    }
}

#[test]
fn groups_keep_each_other_and_are_not_dropped() {
    let directory = tempdir().unwrap();
    for extension in ["h5", "zarr"] {
        let path = directory.path().join(format!("a.{extension}"));
        for (group, value) in [("x", 1u32), ("deep/y", 2), ("x", 3)] {
            save(&path, &vector(vec![value; value as usize]), Some(group), 1).unwrap();
        }
        refused(save(&path, &vector(vec![4u32]), None, 0), r#"would drop "deep", "x""#);
        refused(open(&path, None), r#""x", "deep/y""#);
        refused(open(&path, Some("z")), "container-descriptor");
        refused(open(&path, Some("../a")), "not the name of a group");
        assert!(save(&path, &vector(vec![4u32]), Some("x/values"), 0).is_err());
        assert_eq!(values(&path, Some("x")).unwrap(), [3; 3]);
        assert_eq!(values(&path, Some("/deep/y/")).unwrap(), [2; 2]);
    }
}

/// Saves `[7]`, and runs `meanwhile` in the middle of that.
fn save_around(path: &Path, group: Option<&str>, meanwhile: impl FnOnce()) -> Result<()> {
    let produce = |sink: &mut dyn io::Write| {
        meanwhile();
        put(sink, &7u32.to_le_bytes())
    };
    let array =
        Outgoing { name: "values".into(), dtype: DType::U32, count: 1, write: Box::new(produce) };
    let options = WriteOptions { group: group.map(String::from), compress: None };
    write(path, &vector(vec![7u32]).descriptor.to_text(), vec![array], &options)
}

#[test]
fn what_is_added_during_a_write_is_kept() {
    let directory = tempdir().unwrap();
    let place = |name: &str| directory.path().join(name);
    let add = |path: &Path, group| save(path, &vector(vec![1u32]), Some(group), 0).unwrap();
    for (name, ours, theirs) in
        [("a.zarr", "x", "y"), ("b.zarr", "l/m/x", "l/y"), ("b.zarr", "k/x", "k/y")]
    {
        save_around(&place(name), Some(ours), || add(&place(name), theirs)).unwrap();
        assert_eq!(values(&place(name), Some(ours)).unwrap(), [7]);
        assert_eq!(values(&place(name), Some(theirs)).unwrap(), [1]);
    }
    refused(save_around(&place("c.h5"), Some("x"), || add(&place("c.h5"), "y")), "meanwhile");
    refused(save_around(&place("f.h5"), None, || add(&place("f.h5"), "y")), r#"would drop "y""#);
    for name in ["c.h5", "f.h5"] {
        assert_eq!(values(&place(name), Some("y")).unwrap(), [1]);
    }
    for path in ["d.zarr", "e.bspnpy"].map(place) {
        let note = || fs::create_dir(&path).and_then(|()| fs::write(path.join("note"), "mine"));
        refused(save_around(&path, None, || note().unwrap()), r#"would drop "note""#);
        assert_eq!(directory::names(&path).unwrap(), ["note"]);
    }
}

#[test]
fn every_group_that_racing_writers_report_is_in_the_file() {
    let directory = tempdir().unwrap();
    let path = directory.path().join("a.h5");
    // All of a round's writers finish at the same moment.
    let (together, mut written) = (Barrier::new(4), Vec::new());
    for round in 0..25 {
        let add = |writer| {
            let group = format!("{round}-{writer}");
            save_around(&path, Some(&group), || _ = together.wait()).ok().map(|()| group)
        };
        thread::scope(|scope| {
            let writers = [0, 1, 2, 3].map(|writer| scope.spawn(move || add(writer)));
            written.extend(writers.into_iter().filter_map(|writer| writer.join().unwrap()));
        });
    }
    written.iter().for_each(|group| assert_eq!(values(&path, Some(group)).unwrap(), [7]));
    assert_eq!(written.len(), 25);
    assert_eq!(directory::names(directory.path()).unwrap(), ["a.h5"]);
}

#[test]
fn a_group_is_not_lost_to_a_writer_that_replaces_its_parent() {
    let (directory, together) = (tempdir().unwrap(), Barrier::new(2));
    for round in 0..200 {
        let path = directory.path().join(format!("{round}.zarr"));
        save(&path, &vector(vec![1u32]), Some("a"), 0).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| save_around(&path, Some("a"), || _ = together.wait()));
            together.wait();
            save(&path, &vector(vec![2u32]), Some("a/b"), 0).unwrap();
        });
        assert_eq!(values(&path, Some("a/b")).unwrap(), [2]);
    }
}

#[test]
fn an_attribute_that_is_set_during_a_write_is_kept() {
    let directory = tempdir().unwrap();
    let path = directory.path().join("a.zarr");
    save(&path, &vector(vec![1u32]), None, 0).unwrap();
    let note = || edit(&path.join("zarr.json"), |group| group["attributes"]["note"] = json!(1));
    refused(save_around(&path, None, note), "meanwhile");
    save(&path, &vector(vec![2u32]), None, 0).unwrap();
    assert!(fs::read_to_string(path.join("zarr.json")).unwrap().contains(r#""note":1"#));
}

#[test]
fn a_slash_after_a_file_does_not_hide_it() {
    let directory = tempdir().unwrap();
    for name in ["a.h5", "a.npz", "a.json"] {
        let path = directory.path().join(name);
        save(&path, &vector(vec![1u32]), None, 0).unwrap();
        assert!(save(&path.join(""), &vector(vec![2u32]), None, 0).is_err());
        assert_eq!(values(&path, None).unwrap(), [1]);
    }
}

#[test]
fn a_writer_waits_for_its_turn() {
    let directory = tempdir().unwrap();
    for name in ["a.h5", "a.zarr", "a.bspnpy"] {
        let path = directory.path().canonicalize().unwrap().join(name);
        let turn = replace::take_turn(&path).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| save(&path, &vector(vec![1u32]), None, 0).unwrap());
            thread::sleep(Duration::from_millis(100));
            assert!(!path.exists());
            drop(turn);
        });
        assert_eq!(values(&path, None).unwrap(), [1]);
    }
}

#[test]
fn what_a_killed_writer_left_is_named_as_that() {
    let directory = tempdir().unwrap();
    let path = directory.path().join("a.zarr");
    save(&path, &vector(vec![1u32]), None, 0).unwrap();
    fs::create_dir(path.join("binsparse-x.partial")).unwrap();
    refused(save(&path, &vector(vec![2u32]), None, 0), "unfinished write");
}

#[cfg(unix)]
#[test]
fn an_output_with_a_protected_part_is_not_replaced() {
    use std::os::unix::fs::PermissionsExt;
    for part in ["a.h5", "a.zarr", "a.zarr/values", "a.zarr/values/c/0", "a.bspnpy/values.npy"] {
        let (directory, name) = (tempdir().unwrap(), part.split('/').next().unwrap());
        let path = directory.path().join(name);
        let set = |mode| {
            fs::set_permissions(directory.path().join(part), PermissionsExt::from_mode(mode))
        };
        save(&path, &vector(vec![1u32]), None, 0).unwrap();
        set(0o555).unwrap();
        refused(save(&path, &vector(vec![2u32]), None, 0), "write-protected");
        set(0o755).unwrap();
        assert_eq!(values(&path, None).unwrap(), [1]);
        assert_eq!(directory::names(directory.path()).unwrap(), [name]);
    }
}

#[cfg(unix)]
#[test]
fn an_output_keeps_its_owner() {
    use std::os::unix::fs::{MetadataExt, chown};
    let directory = tempdir().unwrap();
    let owner = |name| fs::metadata(directory.path().join(name)).map(|it| (it.uid(), it.gid()));
    for (name, part) in [("a.h5", "a.h5"), ("a.zarr", "a.zarr/values/c/0")] {
        let path = directory.path().join(name);
        save(&path, &vector(vec![1u32]), None, 0).unwrap();
        // Only root can give a file away; for others it stays their own.
        _ = chown(&path, Some(1234), Some(5678));
        let before = owner(name).unwrap();
        save(&path, &vector(vec![2u32]), None, 0).unwrap();
        assert_eq!([owner(name).unwrap(), owner(part).unwrap()], [before; 2]);
    }
}

#[test]
fn unrelated_files_are_ignored_when_read_and_never_dropped() {
    let directory = tempdir().unwrap();
    for (name, other) in
        [("a.bspnpy", "scales.npy"), ("b.zarr", "scales"), ("c.zarr", "values/note")]
    {
        let path = directory.path().join(name);
        save(&path, &vector(vec![1u32]), None, 0).unwrap();
        fs::write(path.join(other), "mine").unwrap();
        refused(save(&path, &vector(vec![2u32]), None, 0), other);
        assert_eq!(values(&path, None).unwrap(), [1]);
    }
    let path = directory.path().join("d.npz");
    write_npz(&path, &[("weights", npy_bytes("<u4", false, &[1], &[1u32]))]);
    refused(save(&path, &vector(vec![2u32]), None, 0), "weights");
}

#[cfg(unix)]
#[test]
fn outputs_keep_permissions_and_links_and_inputs_follow_no_link() {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let (directory, contents) = (tempdir().unwrap(), vector(vec![1u32]));
    let at = |name: &str| directory.path().join(name);
    let mode = |name: &str| fs::metadata(at(name)).unwrap().permissions().mode();
    fs::write(at("plain"), "").and(fs::create_dir(at("folder"))).unwrap();
    for name in ["a.h5", "a.zarr", "a.bspnpy"] {
        save(&at(name), &contents, None, 0).unwrap();
    }
    assert_eq!([mode("a.h5"), mode("a.zarr")], [mode("plain"), mode("folder")]);
    fs::set_permissions(at("a.h5"), PermissionsExt::from_mode(0o640)).unwrap();
    symlink("a.h5", at("link.h5")).unwrap();
    save(&at("link.h5"), &vector(vec![2u32]), None, 0).unwrap();
    assert_eq!((mode("a.h5") & 0o777, values(&at("a.h5"), None).unwrap()), (0o640, vec![2]));
    fs::set_permissions(at("a.bspnpy/values.npy"), PermissionsExt::from_mode(0o600)).unwrap();
    save(&at("a.bspnpy"), &contents, None, 0).unwrap();
    assert_eq!(mode("a.bspnpy/values.npy") & 0o777, 0o600);
    symlink("folder/new.zarr", at("link.zarr")).unwrap();
    save(&at("link.zarr/"), &contents, None, 0).unwrap();
    assert_eq!(values(&at("folder/new.zarr"), None).unwrap(), [1]);
    for inner in ["a.zarr/values/c/0", "a.zarr/values", "a.bspnpy/values.npy"] {
        let outside = at(&inner.replace('/', "-"));
        fs::rename(at(inner), &outside).and(symlink(&outside, at(inner))).unwrap();
        refused(values(&at(inner.split('/').next().unwrap()), None), "container-external");
    }
}
