//! The one rule for how much of a large result is built at a time.
//!
//! A *band* is a stretch of the result's rows. If the rows follow the stored order, as CSR's do, a
//! band reads only its own share of the arrays, so it can be as small as suits its user. If they run
//! across it, as CSC's do, every band scans all the indices, so bands are few and large.

use super::Gather;
use crate::layout::{Layout, Region, bands, count, extents, whole};

/// The bytes of a band across the stored order. Two such bands still fit in a small machine.
const ACROSS_BAND_BYTES: u64 = 192 << 20;
/// A band may scan this many times its share, since it must read whole the rows that it cuts.
const SCAN_ALLOWANCE: u128 = 4;

impl Gather {
    /// The elements of a band, for a user who would like bands of `bytes`.
    pub fn band(&self, bytes: u64) -> u64 {
        match self.follows_stored_order(self.elements_in(bytes)) {
            true => self.elements_in(bytes),
            false => self.across_band(),
        }
    }

    /// The elements of a band across the stored order.
    pub fn across_band(&self) -> u64 {
        self.elements_in(ACROSS_BAND_BYTES)
    }

    /// The elements of the result that fit in `bytes`.
    pub fn elements_in(&self, bytes: u64) -> u64 {
        bytes * 8 / self.dtype().bits() as u64
    }

    /// Whether bands of `most` elements each read only their own share of the stored arrays.
    pub fn follows_stored_order(&self, most: u64) -> bool {
        // A walk scans everything under the outermost stored dimension in which it moves.
        let scanned = |layout: &Layout| {
            let bounds = extents(&layout.bounds());
            let outer = bounds.iter().position(|&extent| extent > 1);
            outer.map_or(1, |dim| {
                count(&self.storage.shape[dim + 1..]).saturating_mul(bounds[dim].into())
            })
        };
        let band: Region =
            bands(&self.shape(), most, &[]).next().unwrap_or_else(|| whole(&self.shape()));
        let bands = (self.count() / count(extents(&band)).max(1)).max(1);
        self.layers().iter().all(|layer| {
            scanned(&layer.layout.window(&band)) / SCAN_ALLOWANCE <= scanned(layer.layout) / bands
        })
    }
}
