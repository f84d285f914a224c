//! The library as users see it. One binary, because each takes seconds to link.

mod batches;
mod convert;
mod damage;
mod dialects;
mod formulas;
mod frozen;
#[cfg(feature = "cubecl")]
mod gpu;
mod limits;
mod oracle;
mod packed;
mod properties;
mod quantizing;
mod random;
mod records;
#[cfg(feature = "cubecl")]
mod resident_rows;
mod rows;
mod rules;
mod save;
mod selections;
mod summary;
mod views;
mod windows;

use binsparse::Device;

/// The CPU and the GPU. A machine without an adapter fails here; it does not skip.
fn devices() -> Vec<Device> {
    #[cfg(feature = "cubecl")]
    return vec![Device::Cpu, Device::Gpu(gpu())];
    #[cfg(not(feature = "cubecl"))]
    vec![Device::Cpu]
}

#[cfg(feature = "cubecl")]
fn gpu() -> binsparse::Gpu {
    binsparse::Gpu::new().expect("the tests need an adapter; scripts/test installs Mesa's")
}

/// Runs `check` on `cases` seeds. `BINSPARSE_SEEDS=100..200` picks others.
fn for_seeds(cases: u64, check: impl Fn(&mut fastrand::Rng)) {
    let chosen = std::env::var("BINSPARSE_SEEDS").ok().map(|range| {
        let (start, end) = range.split_once("..").expect("a range such as 100..200");
        start.parse().unwrap()..end.parse().unwrap()
    });
    /// With this seed, sparse codes and their operands once got different blocks on the GPU.
    const ONCE_FAILED: u64 = 1069;
    for seed in chosen.unwrap_or(0..cases).chain([ONCE_FAILED]) {
        let run = std::panic::AssertUnwindSafe(|| check(&mut fastrand::Rng::with_seed(seed)));
        assert!(std::panic::catch_unwind(run).is_ok(), "seed {seed} fails");
    }
}
