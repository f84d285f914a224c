//! Puts a new output on the disk before it takes the place of an old one. Otherwise a crash soon
//! after the rename could leave neither.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    path::Path,
};

use super::fault::checkpoint;
use crate::system::parallel;

pub(super) fn file(file: &File) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    write_back_in_steps(file)?;
    checkpoint()?;
    where_supported(file.sync_all())
}

/// Syncs all that is under `path`, in parallel, since files that wait together share one commit.
pub(super) fn tree(path: &Path) -> io::Result<()> {
    if !path.is_dir() {
        return file(&File::options().write(true).open(path)?);
    }
    let entries = fs::read_dir(path)?.collect::<io::Result<Vec<_>>>()?;
    parallel::try_for_each(entries, |entry| tree(&entry.path()))?;
    if cfg!(unix) { where_supported(File::open(path)?.sync_all()) } else { Ok(()) }
}

/// One sync of many gigabytes could not be cancelled, so most of its work is done here first.
#[cfg(target_os = "linux")]
fn write_back_in_steps(file: &File) -> io::Result<()> {
    use std::os::fd::AsRawFd;
    const STEP: u64 = 32 << 20;
    const WAIT: u32 = libc::SYNC_FILE_RANGE_WRITE | libc::SYNC_FILE_RANGE_WAIT_AFTER;
    let write_back = |step: u64, flags| {
        // SAFETY: the call touches no memory of ours.
        match unsafe {
            libc::sync_file_range(file.as_raw_fd(), (step * STEP) as _, STEP as _, flags)
        } {
            0 => Ok(()),
            _ => where_supported(Err(io::Error::last_os_error())),
        }
    };
    (0..file.metadata()?.len() / STEP).try_for_each(|step| {
        checkpoint()?;
        // The next step starts before this one is awaited, so that the disk never idles.
        write_back(step + 1, libc::SYNC_FILE_RANGE_WRITE)?;
        write_back(step, WAIT)
    })
}

/// A file system that cannot sync can still be written.
fn where_supported(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| match error.kind() {
        ErrorKind::Unsupported | ErrorKind::InvalidInput => Ok(()),
        _ => Err(error),
    })
}
