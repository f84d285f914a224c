//! Ctrl-C and SIGTERM wait until an unfinished output has been removed.
//!
//! Until [`defer`] they end the process at once, as they would any other. From then on a signal is
//! only noted. The watcher sees that and stops the work, and [`obey`] then raises it again, so that
//! the shell gets the usual exit status.

use std::{
    ffi::c_int,
    sync::atomic::{AtomicI32, Ordering::Relaxed},
};

const SIGNALS: &[c_int] = &[
    libc::SIGINT,
    libc::SIGTERM,
    #[cfg(unix)]
    libc::SIGHUP,
];

/// The signal that came, or 0.
static RECEIVED: AtomicI32 = AtomicI32::new(0);

extern "C" fn note(signal: c_int) {
    RECEIVED.store(signal, Relaxed);
}

/// Call this before anything is written.
pub fn defer() {
    for &signal in SIGNALS {
        // SAFETY: the handler only stores to an atomic.
        unsafe {
            // `nohup`, and a shell that starts a job in the background, ask us to ignore a signal.
            if libc::signal(signal, note as *const () as libc::sighandler_t) == libc::SIG_IGN {
                libc::signal(signal, libc::SIG_IGN);
            }
        }
    }
}

pub fn is_pending() -> bool {
    RECEIVED.load(Relaxed) != 0
}

/// Ends the process by the signal that came, if one did.
pub fn obey() {
    if let signal @ 1.. = RECEIVED.load(Relaxed) {
        // SAFETY: neither call touches our memory.
        unsafe {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
        // The first process of a container is not ended by its own signals.
        std::process::exit(128 + signal);
    }
}
