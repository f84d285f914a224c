//! The entries of a container that is a directory.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    fs::{self, Metadata},
    io,
    path::{Path, PathBuf},
};

use super::{
    fault::{at, changed, damaged},
    limits::check_metadata_size,
    revision::{Revision, Version},
    source::Source,
};
use crate::{Diagnostic, Result, system::watch::checkpoint};

/// One visit to a directory container. It notes the revision of each file that it meets, and by
/// default follows no symbolic link.
#[derive(Default)]
pub(super) struct Directory {
    follow_links: bool,
    opened: RefCell<Vec<(PathBuf, Revision)>>,
    version: RefCell<Version>,
    bytes: Cell<u64>,
}

impl Directory {
    pub(super) fn new(follow_links: bool) -> Self {
        Self { follow_links, ..Self::default() }
    }

    /// The entry that `steps` lead to from `root`, if there is one.
    pub(super) fn entry(&self, root: &Path, steps: &[&str]) -> Result<Option<PathBuf>> {
        let mut path = root.to_path_buf();
        for step in steps {
            path.push(step);
            match path.symlink_metadata() {
                Ok(found) if found.is_symlink() => _ = self.follow(&path)?,
                Ok(_) => {}
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
                Err(error) => return Err(unreachable(&path, error)),
            }
        }
        Ok(Some(path))
    }

    /// What the link at `path` leads to. One that leads nowhere is never taken for an absent chunk.
    fn follow(&self, path: &Path) -> Result<Metadata> {
        if !self.follow_links {
            let message =
                format!("{path:?} is a symbolic link, which may lead out of the container");
            let mend = "if you trust the container, open it with the option to follow links";
            let fault = Diagnostic::error("container-external", message).help(mend);
            return Err(fault.with_option("follow_links").into());
        }
        fs::metadata(path).map_err(|error| {
            let cause = format!("this symbolic link cannot be followed: {error}");
            at(path)(io::Error::new(error.kind(), cause))
        })
    }

    pub(super) fn file(&self, place: &Path, name: &str) -> Result<Option<Source>> {
        let Some(path) = self.entry(place, &[name])? else { return Ok(None) };
        if !path.is_file() {
            return Err(no_file(&path));
        }
        let source = Source::open(&path)?;
        self.version.borrow_mut().add(&source.revision);
        self.bytes.set(self.bytes.get().saturating_add(source.len));
        self.opened.borrow_mut().push((path, source.revision));
        Ok(Some(source))
    }

    /// The text of a metadata file.
    pub(super) fn text(&self, place: &Path, name: &str) -> Result<Option<String>> {
        let read = |file: Source| check_metadata_size(name, file.len).and_then(|()| file.text());
        self.file(place, name)?.map(read).transpose()
    }

    /// The revisions of the files in `place` whose name is `prefix` and a number, by that number.
    /// They are too many to keep open, so a later read must find the revision that is noted here.
    /// A name has `rank` numbers with the `separator` between them, which for `/` are folders.
    pub(super) fn numbered(
        &self,
        place: &Path,
        prefix: &str,
        (separator, rank): (char, usize),
    ) -> Result<BTreeMap<Vec<u64>, Revision>> {
        let here = if separator == '/' { 1 } else { rank };
        let one = |digits: &str| digits.parse::<u64>().ok().filter(|n| n.to_string() == digits);
        let number = |name: &str| {
            let all: Option<Vec<_>> =
                name.strip_prefix(prefix)?.split(separator).map(one).collect();
            all.filter(|all| all.len() == here)
        };
        let mut files = BTreeMap::new();
        for entry in fs::read_dir(place).map_err(|error| unreachable(place, error))? {
            checkpoint()?;
            let entry = entry.map_err(at(place))?;
            let Some(number) = entry.file_name().to_str().and_then(number) else { continue };
            let found = match entry.metadata() {
                Ok(found) if found.is_symlink() => self.follow(&entry.path())?,
                Ok(found) => found,
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    return Err(changed(place));
                }
                Err(error) => return Err(at(&entry.path())(error)),
            };
            if rank > here {
                let inner = self.numbered(&entry.path(), "", (separator, rank - 1))?.into_iter();
                files.extend(inner.map(|(rest, file)| ([&number[..], &rest].concat(), file)));
                continue;
            } else if !found.is_file() {
                return Err(no_file(&entry.path()));
            }
            self.bytes.set(self.bytes.get().saturating_add(found.len()));
            files.insert(number, Revision::of(&found).settled());
        }
        self.version.borrow_mut().add(&files);
        Ok(files)
    }

    /// The bytes of all the files that were met.
    pub(super) fn bytes(&self) -> u64 {
        self.bytes.get()
    }

    /// The version of all the files that were met. Fails if one that was opened has been replaced
    /// since, because those after it may then belong to another tensor.
    pub(super) fn version(&self) -> Result<String> {
        for (path, revision) in &*self.opened.borrow() {
            if !Revision::at(path).is_some_and(|now| revision.has_same_data(&now, path)) {
                return Err(changed(path));
            }
        }
        Ok(self.version.borrow().token())
    }
}

fn no_file(path: &Path) -> crate::Error {
    damaged(format_args!("{path:?}"), "it is no file")
}

fn unreachable(path: &Path, error: io::Error) -> crate::Error {
    match error.kind() {
        io::ErrorKind::NotADirectory => {
            damaged(format_args!("{path:?}"), "it has a file for a directory")
        }
        _ => at(path)(error),
    }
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
