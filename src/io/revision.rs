//! Which version of a file was opened, told from what the file system says about it.

use std::{
    fs::{self, Metadata},
    hash::{DefaultHasher, Hash, Hasher},
    path::Path,
    thread,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

/// One version of a file. Every write to the file gives it another.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Revision {
    pub len: u64,
    modified: Option<SystemTime>,
    inode: u64,
    /// When the data or the inode last changed. Unlike `modified`, no program can set it back.
    touched: Option<SystemTime>,
    /// The number of links, the permissions, the owner and the group.
    standing: [u64; 4],
}

impl Revision {
    #[cfg(unix)]
    pub(super) fn of(file: &Metadata) -> Self {
        use std::os::unix::fs::MetadataExt;
        let since_epoch = Duration::new(file.ctime() as u64, file.ctime_nsec() as u32);
        Self {
            len: file.len(),
            modified: file.modified().ok(),
            inode: file.ino(),
            touched: UNIX_EPOCH.checked_add(since_epoch),
            standing: [file.nlink(), file.mode().into(), file.uid().into(), file.gid().into()],
        }
    }

    #[cfg(not(unix))]
    pub(super) fn of(file: &Metadata) -> Self {
        let modified = file.modified().ok();
        Self { len: file.len(), modified, inode: 0, touched: modified, standing: [0; 4] }
    }

    /// The revision of whatever is at `path` now.
    pub(crate) fn at(path: &Path) -> Option<Self> {
        fs::metadata(path).ok().as_ref().map(Self::of)
    }

    /// Returns once any further write would get a later time than this revision's.
    ///
    /// Files are stamped by a clock that ticks only every few milliseconds. A file that is written,
    /// opened and written again within one tick would keep its revision, so a file that is this
    /// fresh is read only after the tick is over.
    pub(super) fn settled(self) -> Self {
        /// A time that is further ahead comes from another machine's clock, and waiting is no use.
        const LONGEST_TICK: Duration = Duration::from_millis(20);
        let Some(touched) = self.touched.filter(|_| !cfg!(fuzzing)) else { return self };
        // Some file systems keep whole seconds only, and FAT keeps every other one.
        let is_whole = touched.duration_since(UNIX_EPOCH).is_ok_and(|t| t.subsec_nanos() == 0);
        let grain = Duration::from_secs(if is_whole { 2 } else { 0 });
        let left = || touched.checked_add(grain)?.duration_since(file_clock()).ok();
        while left().is_some_and(|left| left <= grain + LONGEST_TICK) {
            thread::sleep(Duration::from_micros(250));
        }
        self
    }

    /// Whether the file that was opened at `path` still holds the same data `now`.
    ///
    /// `touched` catches a write whose time was set back, as by `cp -p`. But it also moves when a
    /// file is renamed, linked, unlinked or given other permissions, which leaves its data alone.
    pub(super) fn has_same_data(&self, now: &Self, path: &Path) -> bool {
        let has_moved = || Self::at(path).is_none_or(|there| there.inode != self.inode);
        (self.len, self.modified, self.inode) == (now.len, now.modified, now.inode)
            && (self.touched == now.touched || self.standing != now.standing || has_moved())
    }
}

/// Makes the next write through a memory map, such as `np.memmap`'s, give the file a new revision.
///
/// Only the first write to a page since it was last sent to the disk does so. So the pages are sent,
/// unless a lease shows that no program has the file open for writing. Only its owner can ask for one.
#[cfg(target_os = "linux")]
pub(super) fn expose_mapped_writes(file: &fs::File) {
    /// Chooses the signal for a writer that comes during the lease. The usual one would end us.
    const F_SETSIG: libc::c_int = 10;
    let descriptor = std::os::fd::AsRawFd::as_raw_fd(file);
    // SAFETY: these commands take integers, and the file is open.
    let control =
        |command, argument: libc::c_int| unsafe { libc::fcntl(descriptor, command, argument) };
    if control(F_SETSIG, libc::SIGURG) == 0 && control(libc::F_SETLEASE, libc::F_RDLCK) == 0 {
        control(libc::F_SETLEASE, libc::F_UNLCK);
    } else if std::io::Error::last_os_error().kind() == std::io::ErrorKind::WouldBlock {
        _ = file.sync_data();
    } else {
        // Unlike a sync, this costs nothing if no page has changed, as in most files of other users.
        let flags = libc::SYNC_FILE_RANGE_WAIT_BEFORE | libc::SYNC_FILE_RANGE_WRITE;
        // SAFETY: as above.
        unsafe { libc::sync_file_range(descriptor, 0, 0, flags) };
    }
}

/// A time that is no later than the one that a write would get now.
fn file_clock() -> SystemTime {
    #[cfg(target_os = "linux")]
    {
        // SAFETY: a `timespec` is integers, for which zero is a value.
        let mut now: libc::timespec = unsafe { std::mem::zeroed() };
        // SAFETY: the call writes only `now`.
        if unsafe { libc::clock_gettime(libc::CLOCK_REALTIME_COARSE, &mut now) } == 0 {
            return UNIX_EPOCH + Duration::new(now.tv_sec as u64, now.tv_nsec as u32);
        }
    }
    SystemTime::now() - Duration::from_millis(if cfg!(windows) { 16 } else { 0 })
}

/// Sums up the revisions of a tensor's files in one token, which every process spells alike.
#[derive(Default)]
pub(super) struct Version(DefaultHasher);

impl Version {
    pub(super) fn add(&mut self, revisions: &impl Hash) {
        revisions.hash(&mut self.0);
    }

    pub(super) fn token(&self) -> String {
        format!("{:016x}", self.0.finish())
    }
}
