//! Results on standard output; messages and progress on standard error.

use std::{
    cell::Cell,
    fmt::Display,
    io::{ErrorKind, IsTerminal, Write},
    ops::ControlFlow,
    time::Duration,
};

use binsparse::{Error, Progress, Result, Watcher};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use crate::signals;

/// Work that takes less than this gets no progress bar.
const PATIENCE: Duration = Duration::from_secs(1);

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
        Error::Invalid(_) => message(error.describe(flag)),
        _ => message(format_args!("error: {}", error.describe(flag))),
    }
}

/// The flag for the field of the library's options that has this name.
pub fn flag(field: &str) -> String {
    match field {
        "user_keys" => "--key".into(),
        "library" => "--as".into(),
        "matching" => "--match".into(),
        field => format!("--{}", field.replace('_', "-")),
    }
}

/// Runs `work` so that a deferred signal stops it, with a progress bar on a terminal.
pub fn with_progress<T: Send>(
    label: &'static str,
    work: impl FnOnce() -> Result<T> + Send,
) -> Result<T> {
    thread_local! {
        /// One set of threads serves all the files that a command is given. It is never dropped,
        /// since Windows has ended those threads by the time that it would be.
        static IDLE: Cell<Option<&'static mut Watcher>> = const { Cell::new(None) };
    }
    let style = |template| ProgressStyle::with_template(template).expect("the template is valid");
    let bar =
        ProgressBar::hidden().with_message(label).with_style(style("{spinner} {msg} {elapsed}"));
    let is_terminal = std::io::stderr().is_terminal();
    let start = || Watcher::new().map(|watcher| Box::leak(Box::new(watcher)));
    let watcher = IDLE.take().map_or_else(start, Ok)?;
    let result = watcher.run(work, |Progress { done, total, .. }| {
        if is_terminal && bar.is_hidden() && bar.elapsed() >= PATIENCE {
            bar.set_draw_target(ProgressDrawTarget::stderr());
        }
        if total > 0 {
            if bar.length().is_none() {
                bar.set_style(style("{msg} {wide_bar} {percent}% {eta} left"));
            }
            bar.set_length(total);
            bar.set_position(done);
        }
        bar.tick();
        if signals::is_pending() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    bar.finish_and_clear();
    IDLE.set(Some(watcher));
    result
}
