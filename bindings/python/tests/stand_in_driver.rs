//! A stand-in for `libcuda.so.1`, whose device memory is the host's and whose kernels do nothing.
//! Only the word of faults is cleared. With it NVRTC compiles every kernel on a machine without a GPU.
//! `test_stand_in.py` builds it.
//!
//! `DEVICES` and `MEMORY` say how many devices there are, and their bytes. After as many launches as
//! `LAUNCHES` allows, the device is lost. Tests read the counters.

#![allow(non_snake_case)]

use std::{
    collections::BTreeMap,
    env,
    ffi::{CStr, c_char},
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

const OUT_OF_MEMORY: i32 = 2;
const NO_DEVICE: i32 = 100;
const INVALID_IMAGE: i32 = 200;
const ILLEGAL_ADDRESS: i32 = 700;
/// The handle of the kernel that clears the word of faults, which the host reads back.
const WRITE_WORDS: usize = 16;

#[unsafe(no_mangle)]
static ALLOCATED: AtomicUsize = AtomicUsize::new(0);
#[unsafe(no_mangle)]
static MODULES: AtomicUsize = AtomicUsize::new(0);
#[unsafe(no_mangle)]
static DEVICE_WAITS: AtomicUsize = AtomicUsize::new(0);
static LAUNCHED: AtomicUsize = AtomicUsize::new(0);
static SIZES: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

unsafe extern "C" {
    fn calloc(count: usize, size: usize) -> usize;
    fn free(address: usize);
}

fn setting(name: &str, default: usize) -> usize {
    env::var(name).map_or(default, |number| number.parse().unwrap())
}

fn memory() -> usize {
    setting("MEMORY", 16 << 30)
}

/// Functions whose body gives their status, unless the device is lost.
macro_rules! calls {
    ($($($name:ident)|+: $arguments:tt $body:block)*) => {$($(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe)]
        extern "C" fn $name $arguments -> i32 {
            if LAUNCHED.load(Relaxed) > setting("LAUNCHES", usize::MAX) {
                return ILLEGAL_ADDRESS;
            }
            // SAFETY: the pointers are those that the driver's manual asks for.
            unsafe { $body }
        }
    )+)*};
}

fn set<T>(place: &mut T, value: T) -> i32 {
    *place = value;
    0
}

calls! {
    cuCtxSetCurrent | cuCtxPushCurrent_v2 | cuCtxPopCurrent_v2 | cuFuncSetAttribute
    | cuEventRecord | cuEventQuery | cuEventSynchronize | cuEventDestroy_v2 | cuStreamWaitEvent
    | cuStreamSynchronize | cuStreamDestroy_v2: () { 0 }
    cuDevicePrimaryCtxRetain | cuStreamCreate | cuEventCreate:
    (handle: &mut usize) { set(handle, 8) }
    cuModuleGetFunction: (handle: &mut usize, _module: usize, name: *const c_char) {
        let writes_words = CStr::from_ptr(name).to_bytes().starts_with(b"write_words");
        set(handle, if writes_words { WRITE_WORDS } else { 8 })
    }
    cuInit: () { if setting("DEVICES", 2) == 0 { NO_DEVICE } else { 0 } }
    // NVRTC asks for the driver's private functions, and does without if their table is empty.
    cuGetExportTable: (table: &mut &[usize; 16]) { set(table, &[0; 16]) }
    cuDriverGetVersion: (version: &mut i32) { set(version, 13_000) }
    cuDeviceGetCount: (count: &mut i32) { set(count, setting("DEVICES", 2) as i32) }
    cuDeviceGet: (device: &mut i32, index: i32) { set(device, index) }
    cuDeviceGetName | cuDeviceGetPCIBusId: (text: &mut [u8; 2]) { set(text, *b"S\0") }
    cuDeviceTotalMem_v2: (bytes: &mut usize) { set(bytes, memory()) }
    cuDeviceGetAttribute: (value: &mut i32, attribute: i32) {
        // The sizes of a block and of a grid, the warp, the capability 8.0, and shared memory.
        let answer = match attribute {
            1..=4 => 1024,
            5..=7 => 65_535,
            10 => 32,
            75 => 8,
            76 => 0,
            97 => 96 << 10,
            _ => 1,
        };
        set(value, answer)
    }
    cuCtxSynchronize: () {
        DEVICE_WAITS.fetch_add(1, Relaxed);
        0
    }
    cuMemAlloc_v2: (address: &mut usize, bytes: usize) {
        if ALLOCATED.load(Relaxed) + bytes > memory() {
            return OUT_OF_MEMORY;
        }
        ALLOCATED.fetch_add(bytes, Relaxed);
        *address = calloc(bytes, 1);
        SIZES.lock().unwrap().insert(*address, bytes);
        0
    }
    cuMemAllocHost_v2 | cuMemHostAlloc: (address: &mut usize, bytes: usize) {
        // Pinned memory starts on a page. It is never given back here.
        set(address, calloc(bytes + 4096, 1).next_multiple_of(4096))
    }
    cuMemFreeHost: () { 0 }
    cuMemFree_v2: (address: usize) {
        ALLOCATED.fetch_sub(SIZES.lock().unwrap().remove(&address).unwrap(), Relaxed);
        free(address);
        0
    }
    cuMemcpyHtoDAsync_v2 | cuMemcpyDtoHAsync_v2 | cuMemcpyDtoDAsync_v2:
    (to: *mut u8, from: *const u8, bytes: usize) {
        to.copy_from(from, bytes);
        0
    }
    cuModuleLoadData: (module: &mut usize, image: &[u8; 4]) {
        MODULES.fetch_add(1, Relaxed);
        if image == b"\x7fELF" { set(module, 8) } else { INVALID_IMAGE }
    }
    cuLaunchKernel: (
        kernel: usize, _gx: u32, _gy: u32, _gz: u32, _bx: u32, _by: u32, _bz: u32, _shared: u32,
        _stream: usize, arguments: &&*mut u32
    ) {
        if kernel == WRITE_WORDS {
            arguments.write(0);
        }
        LAUNCHED.fetch_add(1, Relaxed);
        0
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(_: i32, text: &mut *const c_char) -> i32 {
    set(text, c"a fault".as_ptr())
}
