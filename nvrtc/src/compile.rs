//! From a kernel's definition, through C++, to code that the driver loads.

use std::{
    env,
    ffi::{CStr, CString, c_char},
    path::PathBuf,
};

use cubecl_core::{
    CompilationError, Compiler, environment::backtrace::BackTrace, hash::StableHasher,
    prelude::KernelDefinition,
};
use cubecl_cpp::{
    shared::{CompilationOptions, CppCompiler, CppSupportedFeatures},
    target::Cuda,
};
use cudarc::nvrtc::{result as nvrtc, sys};

use crate::{NvptxModule, PlironOptions};

/// CubeCL prints an atomic store as an exchange, which takes several times as long. In a kernel that
/// asks for no exchange and includes no header, this turns those of words back into stores. A volatile
/// one is atomic.
const PLAIN_STORES: &str = "
template <typename T> __device__ T store(T* to, T value) { return atomicExch(to, value); }
__device__ unsigned store(unsigned* to, unsigned value) { *(volatile unsigned*)to = value; return 0; }
#define atomicExch store
";

fn failed(reason: impl ToString) -> CompilationError {
    CompilationError::Generic { reason: reason.to_string(), backtrace: BackTrace::capture() }
}

/// The device's compute capability, such as 86 for 8.6.
fn capability(options: &PlironOptions) -> Result<u32, CompilationError> {
    options.sm_arch.map(|arch| arch.version()).ok_or_else(|| failed("the device is not NVIDIA's"))
}

/// A hash of all that the compiled code depends on.
pub fn key(kernel: &KernelDefinition, options: &PlironOptions) -> Result<u128, CompilationError> {
    let mut version = (0, 0);
    // SAFETY: the call only writes the two numbers.
    unsafe { sys::nvrtcVersion(&mut version.0, &mut version.1) }.result().map_err(failed)?;
    let target = (version, capability(options)?, options.grid_constants);
    Ok(StableHasher::hash_one(&(kernel.body.to_string(), &kernel.info, &kernel.settings, target)))
}

pub fn compile(
    kernel: KernelDefinition,
    options: &PlironOptions,
) -> Result<NvptxModule, CompilationError> {
    // These follow what the runtime tells kernels about the device.
    let capability = capability(options)?;
    let supports_features = CppSupportedFeatures {
        grid_constants: options.grid_constants,
        fast_math: true,
        dp4a: capability >= 61,
        fast_tanh: false,
        clusters: capability >= 90,
        elect_sync: capability >= 90,
    };
    let options = CompilationOptions { supports_features, ..Default::default() };
    let exchanges = kernel.body.to_string().contains("atomic.exchange");
    let printed = CppCompiler::<Cuda>::default().compile(kernel, &options)?;
    let prelude = if exchanges || printed.source.contains("#include") { "" } else { PLAIN_STORES };
    let source = format!("{prelude}{}", printed.source);
    Ok(NvptxModule {
        ptx: Program::new(&source)?.compile(capability)?,
        ir: source,
        shared_memory_size: printed.shared_memory_size,
        io: printed.io,
    })
}

/// The newest capability that NVRTC knows, up to the device's.
fn nearest_known(capability: u32) -> Result<u32, CompilationError> {
    let mut count = 0;
    // SAFETY: the second call writes as many numbers as the first has told.
    let known = unsafe {
        sys::nvrtcGetNumSupportedArchs(&mut count).result().map_err(failed)?;
        let mut known = vec![0; count as usize];
        sys::nvrtcGetSupportedArchs(known.as_mut_ptr()).result().map_err(failed)?;
        known
    };
    let usable = known.into_iter().map(|known| known as u32).filter(|&known| known <= capability);
    usable.max().ok_or_else(|| failed("this NVRTC is too new for the GPU; install CUDA 12's"))
}

struct Program {
    raw: sys::nvrtcProgram,
    /// NVRTC makes no copy of it.
    _source: CString,
}

impl Program {
    fn new(source: &str) -> Result<Self, CompilationError> {
        let source = CString::new(source).map_err(failed)?;
        Ok(Self { raw: nvrtc::create_program(&source, None).map_err(failed)?, _source: source })
    }

    /// The device's own code. For a device newer than NVRTC it is PTX, which the driver finishes.
    fn compile(&self, capability: u32) -> Result<Vec<c_char>, CompilationError> {
        let known = nearest_known(capability)?;
        let target = match capability {
            _ if known < capability => format!("compute_{known}"),
            // From Hopper on, the tensor cores' instructions need the device's exact name.
            90.. => format!("sm_{capability}a"),
            _ => format!("sm_{capability}"),
        };
        // Our kernels include nothing, but Burn's need a toolkit's headers.
        let toolkit = PathBuf::from(env::var_os("CUDA_PATH").unwrap_or("/usr/local/cuda".into()));
        let include = |folder| format!("--include-path={}", toolkit.join(folder).display());
        let flags =
            [format!("--gpu-architecture={target}"), include("include"), include("include/cccl")];
        // SAFETY: the program lives until `self` is dropped, its log ends with a zero, and the code
        // is as long as NVRTC has told.
        unsafe {
            if let Err(error) = nvrtc::compile_program(self.raw, &flags) {
                let log = nvrtc::get_program_log(self.raw).map_err(failed)?;
                let log = CStr::from_ptr(log.as_ptr()).to_string_lossy();
                return Err(failed(format!("{error}: {log}")));
            } else if known < capability {
                return nvrtc::get_ptx(self.raw).map_err(failed);
            }
            let mut size = 0;
            sys::nvrtcGetCUBINSize(self.raw, &mut size).result().map_err(failed)?;
            let mut code = vec![0; size];
            sys::nvrtcGetCUBIN(self.raw, code.as_mut_ptr()).result().map_err(failed)?;
            Ok(code)
        }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: nothing uses the program after this.
        _ = unsafe { nvrtc::destroy_program(self.raw) };
    }
}
