//! The `binsparse` command.

mod compliance;
mod conformance;
mod convert;
mod inspect;
mod load;
mod options;
mod picture;
mod signals;
mod terminal;
mod validate;
mod values;

use std::process::ExitCode;

use binsparse::{Error, Result};
use clap::{CommandFactory, Parser};

/// Validate, convert and load Binsparse sparse tensors.
#[derive(Parser)]
#[command(name = "binsparse", version, after_help = AFTER_HELP)]
enum Command {
    Validate(validate::Validate),
    Inspect(inspect::Inspect),
    Load(load::Load),
    Convert(convert::Convert),
    Conformance(conformance::Conformance),
    #[command(subcommand)]
    Compliance(compliance::Compliance),
    /// Print a completion script for a shell
    #[command(
        after_help = "Example:\n  binsparse completions bash > ~/.local/share/bash-completion/completions/binsparse"
    )]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

const AFTER_HELP: &str = "\
Examples:
  binsparse validate descriptor.json
  binsparse convert scipy_bsr.npz matrix.bsp.h5
  binsparse load matrix.bsp.h5 --device gpu -o dense.npy

Exit status:
  0  fine
  1  the input is invalid or damaged, or the request cannot be met
  2  wrong usage, or a path that cannot be opened or written";

/// The exit status.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Status {
    Fine = 0,
    Refused = 1,
    BadPath = 2,
}

impl From<&Error> for Status {
    fn from(error: &Error) -> Self {
        if matches!(error, Error::Io { .. }) { Self::BadPath } else { Self::Refused }
    }
}

fn run(command: Command) -> Result<Status> {
    let fine = |()| Status::Fine;
    match command {
        Command::Validate(validate) => validate.run(),
        Command::Inspect(inspect) => inspect.run().map(fine),
        Command::Load(load) => load.run().map(fine),
        Command::Convert(convert) => convert.run().map(fine),
        Command::Conformance(conformance) => conformance.run(),
        Command::Compliance(program) => terminal::with_progress("converting", || {
            signals::defer();
            program.run().map(fine)
        }),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "binsparse", &mut script);
            terminal::print(String::from_utf8_lossy(&script)).map(fine)
        }
    }
}

/// A fresh process of glibc's gives freed memory back so eagerly that each band of a conversion must
/// have its pages cleared and mapped again. These are the limits that it grows into by itself.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn keep_freed_memory() {
    // SAFETY: this only tunes the allocator, and no other thread has started yet.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 32 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 64 << 20);
    }
}

fn main() -> ExitCode {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    keep_freed_memory();
    // Without a desktop, Mesa's layer that orders the adapters prints errors although all is well.
    if cfg!(target_os = "linux") && std::env::var_os("XDG_RUNTIME_DIR").is_none() {
        // SAFETY: no other thread has started yet.
        unsafe { std::env::set_var("NODEVICE_SELECT", "1") };
    }
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if !binsparse::catches_panic(panic) {
            report(panic);
        }
    }));
    let outcome = run(Command::parse());
    signals::obey();
    let status = outcome.unwrap_or_else(|error| {
        terminal::report(&error);
        Status::from(&error)
    });
    ExitCode::from(status as u8)
}
