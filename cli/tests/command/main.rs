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
mod options;
mod picture;
mod quantizing;
#[cfg(unix)]
mod signals;

use std::process::{Command, Output};

/// The repository's root, from which the manual's commands are run.
fn root() -> &'static std::path::Path {
    std::path::Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn command(line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_binsparse"));
    command.args(shlex::split(line).unwrap()).current_dir(root());
    command
}

fn run(line: &str) -> Output {
    command(line).output().unwrap()
}

/// Standard output, and then standard error, of a run that ends with `status`.
fn said(status: i32, line: &str) -> String {
    let Output { status: ended, stdout, stderr } = run(line);
    let text = String::from_utf8([stdout, stderr].concat()).unwrap();
    assert_eq!(ended.code(), Some(status), "binsparse {line}\n{text}");
    text
}
