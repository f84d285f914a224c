//! The process that we run in: its memory, its threads and its panics.

pub(crate) mod memory;
pub(crate) mod panics;
pub(crate) mod parallel;
pub(crate) mod recycle;
pub(crate) mod simd;
pub(crate) mod watch;
