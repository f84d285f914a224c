//! Vector instructions, chosen when the program runs.

/// Does `work` with the widest vectors that the processor has. The compiler turns plain loops into
/// those, but only in code that is inlined here, so mark the closure and what it calls
/// `#[inline(always)]`. It never fuses or reorders arithmetic, so results are the same everywhere.
#[inline(always)]
pub(crate) fn vectorized<T>(work: impl FnOnce() -> T) -> T {
    pulp::Arch::new().dispatch(work)
}
