//! Compiles CubeCL's kernels for CUDA with NVRTC, and keeps them on disk.
//!
//! CubeCL's CUDA runtime hands each kernel to the crate `cubecl-llvm`, whose build downloads LLVM. This
//! crate takes that one's name, and has the items that the runtime calls. It lets CubeCL print the
//! kernel as CUDA C++, and NVRTC turn that into the device's own code.
//!
//! The runtime has a road through NVRTC too, but it needs a toolkit's folder, gives PTX that a driver
//! older than NVRTC refuses, and caches in a database that is slow to build.

mod cache;
mod compile;

use std::{ffi::c_char, fmt};

use cubecl_core::{
    CompilationError, Compiler,
    ir::{attributes::BufferIOAttr, nvidia::SmArch},
    prelude::KernelDefinition,
};
use serde::{Deserialize, Serialize};

use crate::{cache::Cache, nvptx::ptx_version::PtxVersion};

#[derive(Clone, Copy, Debug)]
pub enum LlvmTarget {
    Nvptx,
}

#[derive(Clone, Debug)]
pub struct PlironCompiler {
    pub target: LlvmTarget,
}

#[derive(Clone, Debug, Default)]
pub struct PlironOptions {
    /// An AMD device's name, which the CUDA runtime leaves out.
    pub arch: Option<String>,
    pub sm_arch: Option<SmArch>,
    pub ptx_version: Option<PtxVersion>,
    /// Whether a launch passes its scalars as a parameter, and not in a buffer.
    pub grid_constants: bool,
}

#[derive(Debug)]
#[non_exhaustive]
pub enum PlironArtifact {
    NvptxCode(NvptxModule),
}

/// A compiled kernel.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NvptxModule {
    /// What the driver loads. It tells machine code from PTX by itself.
    #[serde(skip)]
    pub ptx: Vec<c_char>,
    /// The C++ source, for CubeCL's log. The cache does not keep it.
    #[serde(skip)]
    pub ir: String,
    pub shared_memory_size: usize,
    pub io: Vec<BufferIOAttr>,
}

impl fmt::Display for PlironArtifact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::NvptxCode(module) = self;
        f.write_str(&module.ir)
    }
}

impl Compiler for PlironCompiler {
    type Representation = PlironArtifact;
    type CompilationOptions = PlironOptions;

    fn compile(
        &mut self,
        kernel: KernelDefinition,
        options: &PlironOptions,
    ) -> Result<PlironArtifact, CompilationError> {
        let (cache, key) = (Cache::of_user(), compile::key(&kernel, options)?);
        if let Some(module) = cache.as_ref().and_then(|cache| cache.get(key)) {
            return Ok(PlironArtifact::NvptxCode(module));
        }
        let module = compile::compile(kernel, options)?;
        // A cache that cannot be written only costs the next process some time.
        _ = cache.map(|cache| cache.put(key, &module));
        Ok(PlironArtifact::NvptxCode(module))
    }

    fn extension(&self) -> &'static str {
        "cpp"
    }

    fn lang_tag(&self) -> &'static str {
        "cuda"
    }
}

pub mod nvptx {
    pub mod ptx_version {
        /// NVRTC chooses the version of PTX itself, so there is never one to ask for.
        pub type PtxVersion = Unasked;

        #[derive(Clone, Copy, Debug)]
        pub enum Unasked {}

        impl Unasked {
            pub fn for_driver(_version: i32) -> Option<Self> {
                None
            }
        }

        impl std::fmt::Display for Unasked {
            fn fmt(&self, _: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                match *self {}
            }
        }
    }
}

pub mod shared {
    pub mod lowered_features {
        pub use crate::LlvmTarget as GpuTarget;

        /// The runtime lists what its C++ can do, and all of that holds here.
        pub fn restrict_features(_: &mut cubecl_core::ir::DeviceProperties, _: GpuTarget) {}
    }
}
