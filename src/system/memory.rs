//! Allocation that checks sizes first and fails with an error.

use std::sync::LazyLock;

use bytemuck::Zeroable;

use crate::{Detail, Error, Result};

/// The memory that this process may use: the least of the machine's, its control group's and
/// its address space's.
static LIMIT: LazyLock<u64> = LazyLock::new(|| {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    let total = system.cgroup_limits().map_or(system.total_memory(), |group| group.total_memory);
    address_space().min(if total == 0 { u64::MAX } else { total })
});

/// What `ulimit -v` allows.
fn address_space() -> u64 {
    #[cfg(any(target_os = "linux", target_vendor = "apple"))]
    {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: the call writes only `limit`.
        if unsafe { libc::getrlimit(libc::RLIMIT_AS, &mut limit) } == 0 {
            return limit.rlim_cur as _;
        }
    }
    u64::MAX
}

/// Asking the system costs more than a small job does.
pub(crate) const ALWAYS_FITS: u128 = 64 << 20;

/// Whether this process may use so many bytes.
pub(crate) fn fits(bytes: u128) -> bool {
    bytes <= ALWAYS_FITS || bytes <= u128::from(*LIMIT)
}

/// Refuses to go on if `what` needs more bytes than this process may use.
pub(crate) fn reserve(bytes: u128, what: &str) -> Result<()> {
    if !fits(bytes) {
        let (needed, limit) = (human_size(bytes), human_size(u128::from(*LIMIT)));
        return Err(Error::too_large(format!(
            "{what} needs {needed} of memory, and this process may use {limit}"
        ))
        .with(Detail::Space { needed: bytes, available: Some(u128::from(*LIMIT)) }));
    }
    Ok(())
}

/// `count` zeros, on huge pages if they are many: page faults are most of a large output's cost.
pub(crate) fn zeroed<T: Zeroable>(count: u64, what: &str) -> Result<Vec<T>> {
    let bytes = u128::from(count) * size_of::<T>() as u128;
    reserve(bytes, what)?;
    let allocated = usize::try_from(count).ok().and_then(|n| bytemuck::try_zeroed_vec(n).ok());
    let mut zeros = allocated.ok_or_else(|| not_free(bytes, what))?;
    advise_huge_pages(&mut zeros);
    Ok(zeros)
}

/// The same room, with nothing in it yet.
pub(crate) fn with_capacity<T>(count: u64, what: &str) -> Result<Vec<T>> {
    let (bytes, mut room) = (u128::from(count) * size_of::<T>() as u128, Vec::new());
    reserve(bytes, what)?;
    let count = usize::try_from(count).map_err(|_| not_free(bytes, what))?;
    room.try_reserve_exact(count).map_err(|_| not_free(bytes, what))?;
    advise_huge_pages(room.spare_capacity_mut());
    Ok(room)
}

/// From this size on, the allocator takes fresh pages, which are zeros at no further cost.
pub(crate) const ALWAYS_FRESH: u128 = 32 << 20;

fn not_free(bytes: u128, what: &str) -> Error {
    Error::too_large(format!("{what} needs {} of memory, which is not free", human_size(bytes)))
        .with(Detail::Space { needed: bytes, available: None })
}

pub(crate) fn advise_huge_pages<T>(memory: &mut [T]) {
    const HUGE_PAGE: usize = 2 << 20;
    if size_of_val(memory) >= 2 * HUGE_PAGE {
        #[cfg(target_os = "linux")]
        {
            let start = memory.as_mut_ptr().cast::<u8>();
            let skip = start.align_offset(HUGE_PAGE);
            // SAFETY: the range lies inside `memory`, and the advice does not change its contents.
            unsafe {
                let length = size_of_val(memory) - skip;
                libc::madvise(start.add(skip).cast(), length, libc::MADV_HUGEPAGE);
            }
        }
    }
}

/// A number of bytes as people read it, such as `1.5 GiB`.
pub fn human_size(bytes: u128) -> String {
    const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    match bytes.max(1).ilog2() as usize / 10 {
        0 => format!("{bytes} B"),
        // Sizes this large may have saturated.
        7.. => "1024 EiB or more".into(),
        unit => format!("{:.1} {}", bytes as f64 / 1024f64.powi(unit as i32), UNITS[unit]),
    }
}
