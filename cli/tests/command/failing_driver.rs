//! A stand-in for `libvulkan.so.1` that passes calls on to the real one until it is told to fail.
//! The test in `device_faults.rs` compiles it.
//!
//! `REAL_VULKAN` is the real library. `ALLOCATIONS` and `SUBMISSIONS` are how many of each succeed:
//! after those, the device has no memory, or is lost.

use std::{
    env,
    ffi::{CStr, CString, c_char, c_int},
    mem::transmute,
    sync::{
        OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

const OUT_OF_DEVICE_MEMORY: i32 = -2;
const DEVICE_LOST: i32 = -4;

/// Finds a function's address by its name.
type Lookup = unsafe extern "C" fn(usize, *const c_char) -> usize;
/// Each call that can fail has up to four arguments, which all travel in integer registers.
type Call = unsafe extern "C" fn(usize, usize, usize, usize) -> i32;

unsafe extern "C" {
    fn dlopen(path: *const c_char, flags: c_int) -> usize;
    fn dlsym(library: usize, name: *const c_char) -> Lookup;
}

static DEVICE_LOOKUP: OnceLock<Lookup> = OnceLock::new();
static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
static SUBMISSIONS: AtomicUsize = AtomicUsize::new(0);

fn allowed(variable: &str) -> usize {
    env::var(variable).map_or(usize::MAX, |count| count.parse().unwrap())
}

fn is_lost() -> bool {
    SUBMISSIONS.load(Relaxed) > allowed("SUBMISSIONS")
}

/// The address of a function that gives `$error` if `$fails`, and otherwise calls `$real`.
macro_rules! failing {
    ($real:expr, $fails:expr, $error:expr) => {{
        static REAL: AtomicUsize = AtomicUsize::new(0);
        extern "C" fn call(a: usize, b: usize, c: usize, d: usize) -> i32 {
            // SAFETY: the caller's arguments go to the function that it asked for.
            let real = || unsafe { transmute::<usize, Call>(REAL.load(Relaxed))(a, b, c, d) };
            if $fails { $error } else { real() }
        }
        REAL.store($real, Relaxed);
        call as Call as usize
    }};
}

extern "C" fn device_lookup(device: usize, name: *const c_char) -> usize {
    // SAFETY: Vulkan's callers pass a device and a C string.
    let (real, name) = unsafe { (DEVICE_LOOKUP.wait()(device, name), CStr::from_ptr(name)) };
    match name.to_bytes() {
        _ if real == 0 => 0,
        b"vkAllocateMemory" => failing!(
            real,
            ALLOCATIONS.fetch_add(1, Relaxed) >= allowed("ALLOCATIONS"),
            OUT_OF_DEVICE_MEMORY
        ),
        b"vkQueueSubmit" => {
            failing!(real, SUBMISSIONS.fetch_add(1, Relaxed) >= allowed("SUBMISSIONS"), DEVICE_LOST)
        }
        b"vkWaitSemaphores" => failing!(real, is_lost(), DEVICE_LOST),
        b"vkGetSemaphoreCounterValue" => failing!(real, is_lost(), DEVICE_LOST),
        _ => real,
    }
}

#[unsafe(export_name = "vkGetInstanceProcAddr")]
extern "C" fn instance_lookup(instance: usize, name: *const c_char) -> usize {
    const NOW: c_int = 2;
    let library = CString::new(env::var("REAL_VULKAN").unwrap()).unwrap();
    // SAFETY: both lookups have the type `Lookup`, and Vulkan's callers pass a C string.
    unsafe {
        let lookup = dlsym(dlopen(library.as_ptr(), NOW), c"vkGetInstanceProcAddr".as_ptr());
        let real = lookup(instance, name);
        if real == 0 || CStr::from_ptr(name) != c"vkGetDeviceProcAddr" {
            return real;
        }
        DEVICE_LOOKUP.get_or_init(|| transmute::<usize, Lookup>(real));
    }
    device_lookup as Lookup as usize
}
