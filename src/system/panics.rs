//! Other crates panic over a damaged file or a failed GPU. Here that becomes an error.

use std::{
    panic::{self, AssertUnwindSafe, PanicHookInfo},
    sync::{Mutex, Once, PoisonError},
};

/// Keeps the panics that are `expected` off the terminal, from the first call with this `once` on.
/// All others are reported as before.
pub(crate) fn silence(once: &Once, expected: fn(&PanicHookInfo) -> bool) {
    static REPLACING: Mutex<()> = Mutex::new(());
    // A thread that is unwinding may not change the hook.
    if std::thread::panicking() {
        return;
    }
    once.call_once(|| {
        let _alone = REPLACING.lock().unwrap_or_else(PoisonError::into_inner);
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !expected(info) {
                report(info);
            }
        }));
    });
}

/// What `work` gives, or the message of its panic.
pub(crate) fn catch<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    panic::catch_unwind(AssertUnwindSafe(work)).map_err(|payload| {
        let literal = payload.downcast_ref::<&str>().map(|&message| message.into());
        literal.or_else(|| payload.downcast_ref().cloned()).unwrap_or_default()
    })
}
