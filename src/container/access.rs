//! Who may write an output: its protection, its owner, and whose turn it is.

use std::{
    fs::{self, File, Metadata},
    io,
    path::Path,
};

use same_file::Handle;
use tempfile::{Builder, NamedTempFile};

/// Visits all that is under `path` and then `path`, without following a link.
fn walk(path: &Path, visit: &dyn Fn(&Path, &Metadata) -> io::Result<()>) -> io::Result<()> {
    let found = fs::symlink_metadata(path)?;
    if found.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| walk(&entry?.path(), visit))?;
    }
    visit(path, &found)
}

/// Fails if any part of `old` is write-protected, which a rename would not notice.
pub(super) fn check_unprotected(old: &Path) -> io::Result<()> {
    walk(old, &|path, found| {
        if found.permissions().readonly() {
            let message = format!("{path:?} is write-protected");
            Err(io::Error::new(io::ErrorKind::PermissionDenied, message))
        } else if found.is_dir() {
            tempfile::tempfile_in(path).map(drop)
        } else if path == old {
            File::options().write(true).open(path).map(drop)
        } else {
            Ok(())
        }
    })
}

/// Gives `new` the permissions of `old`, and its owner and group as far as the system lets us.
pub(super) fn inherit(new: &Path, old: &Metadata) -> io::Result<()> {
    walk(new, &|path, _| {
        if path == new {
            fs::set_permissions(new, old.permissions())?;
        }
        #[cfg(unix)]
        {
            use std::os::unix::fs::{MetadataExt, lchown};
            _ = lchown(path, Some(old.uid()), Some(old.gid()))
                .or_else(|_| lchown(path, None, Some(old.gid())));
        }
        Ok(())
    })
}

/// While it lives, no other writer of ours replaces the same output.
pub(super) type Turn = NamedTempFile<Handle>;

/// Waits for the turn to replace `target`. The lock is on a file of its own, since HDF5's readers
/// and users' scripts lock the output itself.
pub(super) fn take_turn(target: &Path) -> Option<Turn> {
    let name = crc32fast::hash(target.file_name().unwrap_or_default().as_encoded_bytes());
    let name = format!("binsparse-{name:08x}.lock");
    // A store may be writable where the folder around it is not.
    let mut folders = target.parent().into_iter().chain([target]);
    folders.find_map(|folder| Builder::new().prefix(&name).rand_bytes(0).make_in(folder, lock).ok())
}

/// Locks the file at `path`, if its file system has locks.
fn lock(path: &Path) -> io::Result<Handle> {
    let attempt = || -> io::Result<Handle> {
        // Another user's file can only be read, which is enough.
        let file = File::options().append(true).create(true).open(path);
        let held = Handle::from_file(file.or_else(|_| File::open(path))?)?;
        _ = held.as_file().lock();
        Ok(held)
    };
    // Each holder removes the file before it lets go. The bound is for file systems without inodes.
    for _ in 0..1000 {
        let held = attempt()?;
        if Handle::from_path(path).is_ok_and(|named| named == held) {
            return Ok(held);
        }
    }
    attempt()
}
