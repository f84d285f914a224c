//! The choice of a kernel and of its tiles. It needs no device, so that `inspect` can print it.

mod kernel;
mod route;
mod tiling;

pub(crate) use kernel::{Job, Kernel, LAUNCH_LIMIT, Nesting, Scatter, Transpose};
pub(crate) use route::Route;
#[cfg(all(test, feature = "cubecl"))]
pub(crate) use tiling::tile_axes;
pub(crate) use tiling::{KEY, TileAxis, TileDigit, TileSource, alignment, size};

/// The shared memory of a tile, in words. Every device has this much.
pub(crate) const TILE_WORDS: u64 = 4096;
