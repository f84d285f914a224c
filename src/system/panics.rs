//! Other crates panic over a damaged file or a failed GPU. Here that becomes an error.

use std::{
    cell::Cell,
    panic::{self, AssertUnwindSafe, PanicHookInfo},
};

thread_local! {
    static EXPECTS_ANY: Cell<bool> = const { Cell::new(false) };
}

/// Whether this panic is one that the library turns into an [`Error`](crate::Error).
///
/// Rust prints a panic before anyone can catch it, and only the program should replace the hook
/// that does so. This keeps the caught ones off its terminal:
///
/// ```
/// let report = std::panic::take_hook();
/// std::panic::set_hook(Box::new(move |panic| {
///     if !binsparse::catches_panic(panic) {
///         report(panic);
///     }
/// }));
/// ```
#[cfg_attr(not(feature = "cubecl"), expect(unused_variables))]
pub fn catches_panic(panic: &PanicHookInfo) -> bool {
    #[cfg(feature = "cubecl")]
    if crate::gpu::fault::is_expected(panic) {
        return true;
    }
    EXPECTS_ANY.get()
}

/// What `work` gives, or the message of its panic.
pub(crate) fn catch<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    panic::catch_unwind(AssertUnwindSafe(work)).map_err(|payload| {
        let literal = payload.downcast_ref::<&str>().map(|&message| message.into());
        literal.or_else(|| payload.downcast_ref().cloned()).unwrap_or_default()
    })
}

/// Like [`catch`], where no panic of `work` is worth printing.
pub(crate) fn catch_expected<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    let outer = EXPECTS_ANY.replace(true);
    let outcome = catch(work);
    EXPECTS_ANY.set(outer);
    outcome
}
