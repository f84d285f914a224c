//! A signal in the middle of a write leaves the old output, and nothing beside it.

use std::{os::unix::process::ExitStatusExt, path::Path, time::Duration};

use crate::{command, said};

/// The number of entries in `folder`, and the shape of the tensor at `output`.
fn state(folder: &Path, output: &Path) -> (usize, Vec<u64>) {
    (folder.read_dir().unwrap().count(), binsparse::open(output).unwrap().shape().into())
}

#[test]
fn a_signal_leaves_the_old_output_and_nothing_else() {
    const INPUT: &str = "fixtures/bsr_11x37.npy";
    for (signal, name, job) in [
        (libc::SIGINT, "a.npy", "load INPUT --expand 1000000,11,37 -o"),
        (libc::SIGTERM, "a.h5", "load INPUT --expand 1000000,11,37 -o"),
        (libc::SIGHUP, "a.bspnpy", "load INPUT --expand 1000000,11,37 -o"),
        (libc::SIGINT, "a.zarr", "convert INPUT --expand 200000,11,37 --compress 9"),
        (libc::SIGTERM, "a.npz", "convert INPUT --expand 200000,11,37 --compress 9"),
        (libc::SIGINT, "a.json", "convert INPUT --expand 100000,11,37"),
        (libc::SIGTERM, "a.mtx.gz", "convert INPUT --expand 100000,11,37 --reshape 100000,-1"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let output = folder.path().join(name);
        said(0, &format!("convert {INPUT} {output:?}"));
        let mut job = command(&format!("{} {output:?}", job.replace("INPUT", INPUT)));
        // SAFETY: `signal` may be called between `fork` and `exec`. A test that runs in the
        // background has inherited an order to ignore some signals.
        unsafe {
            std::os::unix::process::CommandExt::pre_exec(&mut job, move || {
                libc::signal(signal, libc::SIG_DFL);
                Ok(())
            })
        };
        let mut child = job.spawn().unwrap();
        let is_partial = |entry: std::io::Result<std::fs::DirEntry>| {
            entry.unwrap().file_name().to_string_lossy().ends_with(".partial")
        };
        while !folder.path().read_dir().unwrap().any(is_partial) {
            assert_eq!(child.try_wait().unwrap(), None, "{name} was never seen unfinished");
            std::thread::sleep(Duration::from_millis(1));
        }
        // SAFETY: the call touches no memory, and the process is our own child.
        unsafe { libc::kill(child.id() as _, signal) };
        assert_eq!(child.wait().unwrap().signal(), Some(signal), "{name}");
        assert_eq!(state(folder.path(), &output), (1, vec![11, 37]), "{name}");
    }
}
