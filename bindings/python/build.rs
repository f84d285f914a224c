//! Lets macOS link the module without Python's library when Cargo builds it alone.

fn main() {
    pyo3_build_config::add_extension_module_link_args();
}
