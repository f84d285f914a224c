//! The command on a GPU that runs out of memory, or is lost, at each point of a load in turn.

use std::{fs, path::Path, process::Command, time::Duration};

use binsparse::Tensor;
use wait_timeout::ChildExt;

/// Puts `failing_driver.rs` in `folder`, and gives the path of the library that it stands in for.
fn install_driver(folder: &Path) -> String {
    let mut rustc = Command::new("rustc");
    // wgpu loads the library twice, and would find the real one under its name the second time.
    rustc.args(["--edition=2024", "--crate-type=cdylib", "-Clink-arg=-Wl,-z,nodelete"]);
    rustc.args(["tests/command/failing_driver.rs", "-o"]).arg(folder.join("libvulkan.so.1"));
    assert!(rustc.status().unwrap().success());
    binsparse::Gpu::new().expect("the tests need an adapter; scripts/test installs Mesa's");
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let real = maps.split_whitespace().find(|path| path.contains("/libvulkan.so"));
    real.expect("the adapter is a Vulkan one").into()
}

/// Lets ever more calls succeed, until the load does.
fn fails_cleanly(calls: &str, cause: &str) {
    let folder = tempfile::tempdir().unwrap();
    let (real, path) = (install_driver(folder.path()), |name| folder.path().join(name));
    // Values for several slots of the staging ring, and few enough indices to go around it.
    let (pointers, indices): (Vec<i32>, Vec<i32>) =
        ((0..=32).step_by(8).collect(), (0..32).map(|k| k % 8).collect());
    let values: Vec<f32> = (0..32 * 256 * 256).map(|k| (k % 251) as f32).collect();
    let tensor = Tensor::from_bsr([1024, 2304], [256, 256], pointers, indices, values).unwrap();
    tensor.save(path("in.h5"), &Default::default()).unwrap();
    tensor.save_dense(path("cpu.npy"), &Default::default()).unwrap();
    fs::write(path("out.npy"), "old").unwrap();

    for allowed in 0.. {
        let mut load = Command::new(env!("CARGO_BIN_EXE_binsparse"));
        load.args("load in.h5 --device gpu -o out.npy".split(' '));
        load.env("LD_LIBRARY_PATH", folder.path()).env("REAL_VULKAN", &real);
        load.env(calls, allowed.to_string()).current_dir(&folder);
        let mut child = load.stderr(fs::File::create(path("log")).unwrap()).spawn().unwrap();
        let status = child.wait_timeout(Duration::from_secs(120)).unwrap();
        child.kill().and_then(|()| child.wait()).unwrap();
        let (log, out) = (fs::read_to_string(path("log")).unwrap(), fs::read(path("out.npy")));
        if status.expect("the load hangs").success() {
            assert!(allowed > 2 && out.unwrap() == fs::read(path("cpu.npy")).unwrap());
            return;
        }
        assert_eq!(status.unwrap().code(), Some(1), "{calls}={allowed}: {log}");
        assert!(log.lines().count() == 1 && log.contains(cause), "{calls}={allowed}: {log}");
        assert_eq!(out.unwrap(), b"old");
    }
}

#[test]
fn a_device_without_memory_gives_an_error() {
    fails_cleanly("ALLOCATIONS", " memory");
}

#[test]
fn a_lost_device_gives_an_error() {
    fails_cleanly("SUBMISSIONS", "the GPU was lost");
}
