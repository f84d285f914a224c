//! The command as users see it. One binary, because each takes seconds to link.

mod basics;
#[cfg(all(feature = "gpu", target_os = "linux"))]
mod device_faults;
// It is a library of its own, named here only for the lints.
#[cfg(all(clippy, target_os = "linux"))]
mod failing_driver;
#[cfg(unix)]
mod limits;
mod manual;

/// The repository's root, from which the manual's commands are run.
fn root() -> &'static std::path::Path {
    std::path::Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}
