//! The entries of a directory container, reached without following a symbolic link.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use super::{
    fault::{at, check_metadata_size, damaged, external},
    source::Source,
};
use crate::Result;

/// The entry that `steps` lead to from `root`, if there is one.
pub(super) fn entry(root: &Path, steps: &[&str]) -> Result<Option<PathBuf>> {
    let mut path = root.to_path_buf();
    for step in steps {
        path.push(step);
        match path.symlink_metadata() {
            Ok(found) if found.is_symlink() => {
                return Err(external(&path.to_string_lossy(), "a symbolic link"));
            }
            Ok(_) => {}
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            Err(error) if error.kind() == io::ErrorKind::NotADirectory => {
                return Err(damaged(format_args!("{root:?}"), "it has a file for a directory"));
            }
            Err(error) => return Err(at(&path)(error)),
        }
    }
    Ok(Some(path))
}

pub(super) fn file(root: &Path, steps: &[&str]) -> Result<Option<Source>> {
    match entry(root, steps)? {
        Some(path) if !path.is_file() => Err(damaged(format_args!("{path:?}"), "it is no file")),
        path => path.map(|path| Source::open(&path)).transpose(),
    }
}

/// The text of a metadata file.
pub(super) fn text(root: &Path, name: &str) -> Result<Option<String>> {
    let read = |source: Source| check_metadata_size(name, source.len).and_then(|()| source.text());
    file(root, &[name])?.map(read).transpose()
}

/// The names in a directory, in order; none if it does not exist.
pub(super) fn names(directory: &Path) -> Result<Vec<String>> {
    let entries = match fs::read_dir(directory) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.map_err(at(directory))?,
    };
    let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
    let names: io::Result<Vec<_>> = entries.map(|entry| entry.map(name)).collect();
    let mut names = names.map_err(at(directory))?;
    names.sort_unstable();
    Ok(names)
}

/// The bytes of the files under `root`, counted only until they are `enough`.
pub(super) fn size(root: &Path, enough: u128) -> u64 {
    let (mut total, mut pending) = (0u64, vec![root.to_path_buf()]);
    while let Some(directory) = pending.pop() {
        for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
            match entry.metadata() {
                _ if u128::from(total) >= enough => return total,
                Ok(found) if found.is_dir() => pending.push(entry.path()),
                found => total = total.saturating_add(found.map_or(0, |file| file.len())),
            }
        }
    }
    total
}
