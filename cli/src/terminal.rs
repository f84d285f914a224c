//! Results on standard output; messages and progress on standard error.

use std::{
    fmt::Display,
    io::{ErrorKind, IsTerminal, Write},
    sync::mpsc::{RecvTimeoutError, channel},
    time::Duration,
};

use binsparse::{Error, Result};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

/// Unlike `println!`, takes a closed pipe quietly: the exit status still tells the outcome.
pub fn print(line: impl Display) -> Result<()> {
    match writeln!(std::io::stdout(), "{line}") {
        Err(source) if source.kind() != ErrorKind::BrokenPipe => {
            Err(Error::Io { path: "standard output".into(), source })
        }
        _ => Ok(()),
    }
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    let json = serde_json::to_string_pretty(value);
    // JSON itself escapes only some of what a terminal obeys.
    let escape = |c: char| match c {
        '\n' | ' '..='~' => c.to_string(),
        _ => c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect(),
    };
    let json = json.map_err(|error| Error::request(error.to_string()))?;
    print(json.chars().map(escape).collect::<String>())
}

pub fn message(line: impl Display) {
    // There is nowhere left to report that standard error is closed.
    let _ = writeln!(std::io::stderr(), "{line}");
}

pub fn report(error: &Error) {
    match error {
        Error::Invalid(diagnostics) => message(diagnostics),
        error => message(format_args!("error: {error}")),
    }
}

/// Runs `work`, with a progress bar on a terminal once it has taken a second. `work` may report how
/// much of a total it has done.
pub fn with_progress<T>(label: &'static str, work: impl FnOnce(&dyn Fn(u64, u64)) -> T) -> T {
    if !std::io::stderr().is_terminal() {
        return work(&|_, _| ());
    }
    let style = |template| ProgressStyle::with_template(template).expect("the template is valid");
    let bar =
        ProgressBar::hidden().with_message(label).with_style(style("{spinner} {msg} {elapsed}"));
    let (finished, wait) = channel::<()>();
    std::thread::scope(|scope| {
        let bar = &bar;
        scope.spawn(move || {
            if wait.recv_timeout(Duration::from_secs(1)) == Err(RecvTimeoutError::Timeout) {
                bar.set_draw_target(ProgressDrawTarget::stderr());
                bar.enable_steady_tick(Duration::from_millis(100));
            }
        });
        let result = work(&|done, total| {
            if bar.length().is_none() {
                bar.set_style(style("{msg} {wide_bar} {percent}% {eta} left"));
                bar.set_length(total);
            }
            bar.set_position(done);
        });
        drop(finished);
        bar.finish_and_clear();
        result
    })
}
