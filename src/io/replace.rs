//! Outputs that appear whole or not at all: they are built beside their place, then renamed.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use same_file::Handle;
use tempfile::{Builder, NamedTempFile, TempDir};

use super::{
    access::{check_unprotected, inherit, lock},
    fault::at,
    sync,
};
use crate::{
    Detail, Error, Result, human_size,
    system::{memory::ALWAYS_FITS, watch::checkpoint},
};

/// How the name of an unfinished output starts and ends.
const STAGED: [&str; 2] = ["binsparse-", ".partial"];

/// Refuses to go on if a file of `bytes` has no room at `path`.
pub(crate) fn reserve_disk(bytes: u128, path: &Path) -> Result<()> {
    // A folder that cannot be asked cannot be written either, and the writer says why.
    match fs4::available_space(parent(path)) {
        Ok(free) if bytes > ALWAYS_FITS && bytes > free.into() => {
            let (needed, left) = (human_size(bytes), human_size(free.into()));
            let message = format!("{path:?} needs {needed}, and its disk has {left} free");
            let space = Detail::Space { needed: bytes, available: Some(free.into()) };
            Err(Error::too_large(message).with(space))
        }
        _ => Ok(()),
    }
}

/// Asks for the blocks of a file that will have at least so many `bytes`. Writing is then a fifth
/// faster on ext4. If it fails, the writes get their blocks as usual, or report why not.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
pub(super) fn preallocate(file: &File, bytes: u128) {
    // Less gains nothing. On tmpfs more would take seconds, which nothing could interrupt.
    #[cfg(target_os = "linux")]
    if bytes >= 4 << 20 {
        let keep_size = rustix::fs::FallocateFlags::KEEP_SIZE;
        _ = rustix::fs::fallocate(file, keep_size, 0, bytes.min(2 << 30) as u64);
    }
}

/// Lets `write` fill a new file, which then takes the place of `path`.
pub(crate) fn replace_file(path: &Path, write: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
    stage(path, |staged| write(staged.as_file_mut()))?.commit()
}

/// A finished file that has yet to take its place.
pub(super) struct Staged<'a> {
    file: NamedTempFile,
    path: &'a Path,
    target: PathBuf,
}

/// Lets `write` fill a new file for `path`. It may open that file by its name.
pub(super) fn stage(
    path: &Path,
    write: impl FnOnce(&mut NamedTempFile) -> Result<()>,
) -> Result<Staged<'_>> {
    let target = resolve(path).map_err(at(path))?;
    let mut file = stage_file(&target).map_err(at(path))?;
    write(&mut file)?;
    target.exists().then(|| sync::file(file.as_file())).transpose().map_err(at(path))?;
    Ok(Staged { file, path, target })
}

impl Staged<'_> {
    fn commit(mut self) -> Result<()> {
        checkpoint()?;
        inherit(self.file.path(), &self.target).map_err(at(self.path))?;
        // Unlike `persist`, this replaces a file that is open on Windows too, such as the input.
        let renamed = fs::rename(self.file.path(), &self.target).map_err(at(self.path));
        renamed.map(|()| self.file.disable_cleanup(true))
    }

    /// Takes the place if `check` agrees. No other caller gets between the two.
    pub(super) fn commit_if(self, check: impl FnOnce() -> Result<()>) -> Result<()> {
        let _turn = take_turn(&self.target);
        check().and_then(|()| self.commit())
    }
}

/// Waits until no other writer of ours is replacing `target`, and keeps them out until the result is
/// dropped. The lock is on a file of its own, since HDF5's readers lock the output itself.
pub(super) fn take_turn(target: &Path) -> Option<NamedTempFile<Handle>> {
    let name = crc32fast::hash(target.file_name().unwrap_or_default().as_encoded_bytes());
    let name = format!("{}lock-{name:08x}", STAGED[0]);
    let lock_in = |folder| staging().prefix(&name).rand_bytes(0).make_in(folder, lock).ok();
    // A store may be writable where the folder around it is not.
    lock_in(parent(target)).or_else(|| lock_in(target))
}

fn stage_file(target: &Path) -> io::Result<NamedTempFile> {
    let old = fs::metadata(target).ok();
    if let Some(old) = &old {
        if !old.is_file() {
            return Err(io::Error::other("not a regular file"));
        }
        check_unprotected(target)?;
    }
    let create = |name: &Path| File::options().read(true).write(true).create_new(true).open(name);
    let staged = staging().make_in(parent(target), create)?;
    // From the start, so that private data is never open to others.
    old.map(|old| staged.as_file().set_permissions(old.permissions())).transpose()?;
    Ok(staged)
}

/// The directory that a new one is to replace.
#[derive(Clone, Copy)]
pub(super) struct Vacancy {
    /// How many steps lead to it from the root.
    pub depth: usize,
    /// Whether it holds a tensor. If not, it is absent or empty.
    pub is_taken: bool,
}

/// Lets `write` fill a new directory for the `first` vacancy that `survey` found on the `steps` from
/// `root`. That fails if anything but an old tensor would be lost, and is asked again at the end,
/// since other programs may have added to the tree meanwhile.
pub(super) fn replace_directory(
    root: &Path,
    steps: &[&str],
    first: Vacancy,
    survey: impl Fn() -> Result<Vacancy>,
    write: impl FnOnce(&Path) -> Result<()>,
) -> Result<()> {
    // With a slash at its end, a link that leads nowhere yet would not be seen as one.
    let resolved = resolve(root.components().as_path()).map_err(at(root))?;
    let down = |from: &Path, steps: &[&str]| {
        steps.iter().fold(from.to_owned(), |path, step| path.join(step))
    };
    // In turn, so that a writer who would replace the directory around the holder sees it.
    let turn = take_turn(&resolved);
    let holder = hold(&down(&resolved, &steps[..first.depth]), first.is_taken).map_err(at(root))?;
    drop(turn);
    let new = holder.path().join("new");
    fs::create_dir(&new).map_err(at(root))?;
    write(&new)?;
    first.is_taken.then(|| sync::tree(&new)).transpose().map_err(at(root))?;
    let _turn = take_turn(&resolved);
    // Each race that is lost to another kind of program has made one more of the directories.
    let mut races = steps.len() + 1;
    loop {
        let Vacancy { depth, is_taken } = survey()?;
        checkpoint()?;
        let made_meanwhile =
            steps.get(first.depth..depth).ok_or_else(|| changed_meanwhile(root))?;
        let (staged, target) = (down(&new, made_meanwhile), down(&resolved, &steps[..depth]));
        inherit(&staged, &target).map_err(at(root))?;
        if is_taken {
            return swap(root, holder, &staged, &target);
        }
        // Neither call takes away a directory that has gained an entry.
        _ = fs::remove_dir(&target);
        match fs::rename(&staged, &target) {
            Err(_) if races > 0 && target.exists() => races -= 1,
            outcome => return outcome.map_err(at(root)),
        }
    }
}

/// A directory beside `target` to build in. It ends up with the old directory, and removes it.
fn hold(target: &Path, is_taken: bool) -> io::Result<TempDir> {
    let holder = staging().tempdir_in(parent(target))?;
    if is_taken {
        check_unprotected(target)?;
        fs::set_permissions(&holder, fs::metadata(target)?.permissions())?;
    }
    Ok(holder)
}

pub(super) fn changed_meanwhile(path: &Path) -> Error {
    at(path)(io::Error::other("another program changed it meanwhile"))
}

fn swap(root: &Path, holder: TempDir, staged: &Path, target: &Path) -> Result<()> {
    if exchange(staged, target).is_ok() {
        return Ok(());
    }
    // This file system cannot exchange two names, so the old directory steps aside first.
    let aside = holder.path().join("old");
    fs::rename(target, &aside).map_err(at(root))?;
    fs::rename(staged, target).map_err(|error| match fs::rename(&aside, target) {
        Ok(()) => at(root)(error),
        Err(_) => {
            let kept = holder.keep().join("old");
            at(root)(io::Error::other(format!("{error}; the old directory is now {kept:?}")))
        }
    })
}

#[cfg(any(target_os = "linux", target_vendor = "apple"))]
fn exchange(a: &Path, b: &Path) -> io::Result<()> {
    use rustix::fs::{CWD, RenameFlags, renameat_with};
    Ok(renameat_with(CWD, a, CWD, b, RenameFlags::EXCHANGE)?)
}

#[cfg(not(any(target_os = "linux", target_vendor = "apple")))]
fn exchange(_: &Path, _: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

/// The name is visible, so that people find what a killed process leaves behind.
fn staging<'a>() -> Builder<'a, 'static> {
    let mut builder = Builder::new();
    builder.prefix(STAGED[0]).suffix(STAGED[1]);
    builder
}

/// Whether `name` is that of an output that is not finished.
pub(super) fn is_staged(name: &str) -> bool {
    name.starts_with(STAGED[0]) && name.ends_with(STAGED[1])
}

/// An output that is a symbolic link stays one.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    match fs::canonicalize(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => match fs::read_link(path) {
            Ok(link) => resolve(&parent(path).join(link)),
            Err(_) => Ok(fs::canonicalize(parent(path))?.join(path.file_name().ok_or(error)?)),
        },
        resolved => resolved,
    }
}

pub(super) fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
