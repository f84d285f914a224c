//! The scales that go with a batch of codes.

use std::{ops::Range, sync::Arc};

use super::{Batch, Storage};
use crate::layout::Layout;

/// The scales of a quantized storage: the same levels, over a grid of its tail.
#[derive(Clone)]
pub(crate) struct Scales {
    pub storage: Arc<Storage>,
    pub block: Vec<u64>,
}

impl Scales {
    /// Maps a coordinate within `tail`, a part of a block of `storage`, to its place in the block's
    /// grid of scales.
    pub fn of_tail(&self, storage: &Storage, tail: &[Range<u64>]) -> Layout {
        Layout::blocks(&storage.shape[storage.tail..], &self.block[storage.tail..]).window(tail)
    }

    /// The scales of a batch of `storage`.
    pub fn batch(&self, storage: &Storage, batch: &Batch) -> Batch {
        let tail = self.of_tail(storage, &batch.tail).bounds();
        Batch { columns: Vec::new(), positions: batch.positions.clone(), tail }
    }
}
