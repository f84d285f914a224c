//! What the manual promises. The Rust examples run as doc tests.

/// The commands in a page's `sh` blocks run in order, in a folder that has the fixtures.
#[cfg(all(unix, feature = "gpu"))]
#[test]
fn the_commands_of_each_page_run() {
    let pages = crate::root().join("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let pages = pages.filter(|path| path.extension().is_some_and(|extension| extension == "md"));
    let mut commands = 0;
    for page in pages.chain([crate::root().join("README.md")]) {
        let (text, folder) =
            (std::fs::read_to_string(&page).unwrap(), tempfile::tempdir().unwrap());
        std::os::unix::fs::symlink(crate::root().join("fixtures"), folder.path().join("fixtures"))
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
