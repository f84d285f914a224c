//! What a launch reads, and so which kernel runs. The upload and `inspect` both ask here.

use super::{Job, Kernel, LAUNCH_LIMIT, Scatter, TILE_WORDS, size};
use crate::{
    DType, Strategy,
    layout::{Cut, Layout, Step, count, extents, whole},
    plan::{Gather, Layer},
    rows::Rows,
};

/// The form in which the values of a window go to the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    /// As they are stored, with a key for each block if they are sparse. Nearly all windows go so.
    Stored,
    /// As entries that the host has keyed by their place in the window. This is for sparse storage
    /// over which the window is spread too far for keys of 32 bits, and for rows that are picked.
    Entries,
    /// Made dense by the host. This is for dense storage of which the window skips long stretches,
    /// since uploading those would take far longer than the host takes to pick the rest.
    Picked,
}

impl Gather {
    /// `None` if the window is too large for one launch.
    pub fn route(&self) -> Option<Route> {
        let is_sparse = self.storage.is_sparse();
        let block_fits = |layer: &Layer| {
            let block = count(extents(&layer.layout.bounds()[self.storage.tail..]));
            block.saturating_mul(self.words().into()) <= LAUNCH_LIMIT.into()
        };
        if self.count().saturating_mul(self.words().into()) > LAUNCH_LIMIT.into() {
            None
        } else if !is_sparse && self.layers().iter().any(|layer| layer.select().skips()) {
            Some(Route::Picked)
        } else if !self.is_addressable() || self.picked_rows().is_some() {
            is_sparse.then_some(Route::Entries)
        } else {
            self.layers().iter().all(block_fits).then_some(Route::Stored)
        }
    }

    /// The view as rows of a sparse matrix, if it picks them by a list or a step.
    pub fn picked_rows(&self) -> Option<Rows<'_>> {
        self.as_rows().filter(|rows| !rows.is_turned && rows.skips() && !self.dtype().is_packed())
    }

    /// Whether kernels apply the formula and the cast. A cast is a formula without operands, so they
    /// take the types that codes and operands can have, and give the float types of up to 32 bits.
    /// The host does all else.
    pub fn kernels_convert(&self) -> bool {
        match self.casts[..] {
            [] => self.dequantizes,
            [DType::F32 | DType::F16 | DType::BF16] => {
                self.storage.dtype.is_operand() && self.mirror.is_none()
            }
            _ => false,
        }
    }

    /// The layout of values that the host has put in the window's own order.
    pub fn own_order(&self, route: Route) -> Layout {
        let shape = self.shape();
        let keyed_axes = if route == Route::Entries { shape.len() } else { 0 };
        Layout::identity(&shape).addressed(&whole(&shape), keyed_axes, self.words())
    }

    /// The strategy of the first launch, on a device whose buffers hold the result.
    pub fn strategy(&self) -> Strategy {
        let mut window = self.clone().tightened();
        if window.count() == 0 {
            return Strategy::General;
        } else if window.shape().is_empty() {
            window = window.then(&Step::Reshape(vec![1]));
        }
        let row = window.shape()[window.shape().len() - 1];
        let pitch = row.next_multiple_of((32 / self.dtype().bits() as u64).max(1));
        // The first launch is the first half of the first half, and so on, that has a route.
        loop {
            if let Some(route) = window.route() {
                let job = Job { pitch: (pitch != row).then_some(pitch), ..window.job(route) };
                return job.strategy(self.words(), self.storage.dtype);
            }
            let (mut half, Cut { axis, before }) =
                (whole(&window.shape()), Cut::middle(&window.shape()));
            half[axis].end = before;
            window = window.window(&half);
        }
    }

    /// The job that the upload by `route` makes of a window, before any data is read.
    pub fn job(&self, route: Route) -> Job {
        let as_stored = route == Route::Stored;
        let address = |layer: &Layer| {
            layer.layout.addressed(&layer.layout.bounds(), self.storage.tail, self.words())
        };
        Job {
            layers: match as_stored {
                true => self.layers().iter().map(address).collect(),
                false => vec![self.own_order(route)],
            },
            sparse: self.storage.is_sparse(),
            tests_triangle: as_stored && self.tests_triangle(),
            scaled: as_stored && self.kernels_convert(),
            stored: None,
            bits: self.dtype().bits().min(32) as u64,
            pitch: None,
            tile_words: TILE_WORDS,
            is_cuda: false,
            by_rows: false,
        }
    }
}

impl Job {
    /// The name of the job's kernel for people. Each element of the result is `words` of the job's,
    /// and `codes` is the stored type.
    pub fn strategy(&self, words: u64, codes: DType) -> Strategy {
        // Dense codes that lie across the output's rows are transposed before they are dequantized.
        let copy = Self { scaled: false, bits: codes.bits() as u64, pitch: None, ..self.clone() };
        if self.scaled && matches!(copy.kernel(), Kernel::Transpose(_)) {
            return Strategy::TransposingTiles;
        }
        // The number of stored elements may change the size of the tiles, but never the kernel.
        match (Self { stored: None, ..self.clone() }).kernel() {
            Kernel::Transpose(_) => Strategy::TransposingTiles,
            Kernel::Scatter(_) if !self.sparse => Strategy::TransposingTiles,
            Kernel::Scatter(Scatter { sources, .. }) => {
                let (source, run) = &sources[sources.len() - 1];
                let goes_down = |key: &super::TileDigit| key.adds[1].unsigned_abs() > words;
                if size(&source.in_block) * run > words {
                    Strategy::ContiguousRuns
                } else if source.places.first().is_some_and(goes_down) {
                    Strategy::TransposingTiles
                } else {
                    Strategy::SparseFibres
                }
            }
            Kernel::Gather => match self.layers[0].clone().coalesced(false).program().step {
                Some((_, -1..=1)) if !self.sparse && !self.tests_triangle => {
                    Strategy::ContiguousRuns
                }
                _ => Strategy::General,
            },
        }
    }
}
