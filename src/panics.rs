//! Other crates panic over a damaged file or a failed GPU. Here that becomes an error.

use std::{
    panic::{self, AssertUnwindSafe, PanicHookInfo},
    sync::{Mutex, PoisonError},
};

/// Keeps the panics that are `expected` off the terminal. All others are reported as before.
pub(crate) fn silence(expected: fn(&PanicHookInfo) -> bool) {
    static REPLACING: Mutex<()> = Mutex::new(());
    let _alone = REPLACING.lock().unwrap_or_else(PoisonError::into_inner);
    if !std::thread::panicking() {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !expected(info) {
                report(info);
            }
        }));
    }
}

/// What `work` gives, or the message of its panic.
pub(crate) fn catch<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    panic::catch_unwind(AssertUnwindSafe(work)).map_err(|payload| {
        let literal = payload.downcast_ref::<&str>().map(|&message| message.into());
        literal.or_else(|| payload.downcast_ref().cloned()).unwrap_or_default()
    })
}
