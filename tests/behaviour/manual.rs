//! What the manual and the changelog promise. The Rust examples run as doc tests.

use binsparse::DType;

/// The commands in a page's `sh` blocks run in order, in a folder that has the fixtures.
#[cfg(all(unix, feature = "gpu"))]
#[test]
fn the_commands_of_each_page_run() {
    use std::path::Path;

    let pages = Path::new("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let mut commands = 0;
    for page in pages.chain(["README.md".into()]) {
        let (text, folder) =
            (std::fs::read_to_string(&page).unwrap(), tempfile::tempdir().unwrap());
        std::os::unix::fs::symlink(
            Path::new("fixtures").canonicalize().unwrap(),
            folder.path().join("fixtures"),
        )
        .unwrap();
        let lines = text
            .split("```sh\n")
            .skip(1)
            .flat_map(|block| block.split("```").next().unwrap().lines());
        for line in lines.filter_map(|line| {
            line.strip_prefix("binsparse ").or(line.strip_prefix("cargo run --release -- "))
        }) {
            let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_binsparse"));
            let output =
                command.args(shlex::split(line).unwrap()).current_dir(&folder).output().unwrap();
            assert!(
                output.status.success(),
                "{page:?}: {line}\n{}",
                String::from_utf8_lossy(&output.stderr)
            );
            commands += 1;
        }
    }
    assert!(commands > 15);
}

#[test]
fn files_that_a_release_wrote_still_open_whole() {
    let expected = binsparse::open("fixtures/bsr_11x37.npy").unwrap().slice([0..6, 0..7]).unwrap();
    let quantized = [-7.0_f32, 0.0, 3.0, 7.0, 0.0, 0.0, 0.0, 0.0, 1.0, -3.5, 0.5, 2.0];
    for extension in ["h5", "npz", "zarr", "bspnpy", "json"] {
        let open = |name: &str| {
            let tensor = binsparse::open(format!("fixtures/frozen/{name}.{extension}")).unwrap();
            tensor.validate().unwrap();
            tensor
        };
        for name in ["csr-0.1", "csr-0.1.0", "bsr-0.2.0-reshape"] {
            assert_eq!(
                open(name).to_ndarray::<f32>().unwrap(),
                expected.to_ndarray::<f32>().unwrap()
            );
        }
        let packed = open("q4s-0.2.0-reshape");
        assert_eq!(packed.to_ndarray::<f32>().unwrap().as_slice().unwrap(), quantized);
        assert_eq!(packed.quantization(), Some((DType::I4, DType::F16)));
        assert_eq!(packed.descriptor().user_keys["note"], "kept");
    }
}
