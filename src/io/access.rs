//! Who may write an output: its protection, its owner, and locks.

use std::{
    fs::{self, File, Metadata},
    io,
    path::{Path, PathBuf},
};

use same_file::Handle;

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

/// Gives each part of `new` the permissions of that part of `old`, and the owner and group of `old`
/// as far as the system lets us.
pub(super) fn inherit(new: &Path, old: &Path) -> io::Result<()> {
    #[cfg_attr(not(unix), expect(unused_variables))]
    let Ok(top) = fs::metadata(old) else { return Ok(()) };
    walk(new, &|path, found| {
        let before = old.iter().chain(path.iter().skip(new.iter().count())).collect::<PathBuf>();
        match fs::symlink_metadata(before) {
            Ok(before) if before.file_type() == found.file_type() => {
                fs::set_permissions(path, before.permissions())?;
            }
            _ => {}
        }
        #[cfg(unix)]
        {
            use std::os::unix::fs::{MetadataExt, lchown};
            _ = lchown(path, Some(top.uid()), Some(top.gid()))
                .or_else(|_| lchown(path, None, Some(top.gid())));
        }
        Ok(())
    })
}

/// Locks the file at `path`, if its file system has locks. Its holder removes it before letting go.
pub(super) fn lock(path: &Path) -> io::Result<Handle> {
    // The bound is for file systems whose files have no lasting identity.
    let mut attempts = 1000;
    loop {
        attempts -= 1;
        let held = match open_for_all(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && attempts > 0 => continue,
            file => Handle::from_file(file?)?,
        };
        while held.as_file().lock().is_err_and(|e| e.kind() == io::ErrorKind::Interrupted) {}
        if attempts == 0 || Handle::from_path(path).is_ok_and(|named| named == held) {
            return Ok(held);
        }
    }
}

/// Opens or makes a file that every user can write, which NFS asks of those who lock it.
fn open_for_all(path: &Path) -> io::Result<File> {
    match File::create_new(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            File::options().read(true).write(true).open(path).or_else(|_| File::open(path))
        }
        #[cfg(unix)]
        Ok(file) => {
            _ = file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
            Ok(file)
        }
        other => other,
    }
}
