//! Memory that serves again, while an epoch makes buffers of like sizes again and again.
//!
//! The allocator gives large blocks back to the system, which must then clear them and map them anew.
//! That would be a third of an epoch's time. Outside an epoch, nothing is kept.

use std::sync::{
    Mutex,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use super::memory;
use crate::Result;

/// The allocator itself recycles smaller blocks.
const LEAST_BYTES: u64 = 64 << 10;
/// The oldest block goes when there are more.
const MOST_BLOCKS: usize = 64;

/// The bytes that may be kept, which is what all [`Recycling`]s allow together.
static ALLOWED: AtomicU64 = AtomicU64::new(0);
/// Nobody waits for this lock, since a forked child may find it held for ever.
static SPARE: Mutex<Vec<Vec<u64>>> = Mutex::new(Vec::new());

/// While this lives, so many more bytes of blocks are kept when they are dropped.
pub(crate) struct Recycling(u64);

impl Recycling {
    pub fn new(bytes: u64) -> Self {
        /// No machine has more, and the sum of all cannot overflow.
        const MOST: u64 = 1 << 44;
        ALLOWED.fetch_add(bytes.min(MOST), Relaxed);
        Self(bytes.min(MOST))
    }
}

impl Drop for Recycling {
    fn drop(&mut self) {
        ALLOWED.fetch_sub(self.0, Relaxed);
        keep(None);
    }
}

/// Bytes that are aligned for any element, and hold whatever their last user left.
pub(crate) struct Block(Vec<u64>);

impl Block {
    /// At least so many `bytes`, unless such a block would not be recycled.
    pub fn take(bytes: u64, what: &str) -> Result<Option<Self>> {
        if !(LEAST_BYTES..=ALLOWED.load(Relaxed)).contains(&bytes) {
            return Ok(None);
        }
        let words = bytes.div_ceil(8);
        let suits = |block: &Vec<u64>| (words..=words + words / 2).contains(&(block.len() as u64));
        // The newest is the likeliest to be in a cache still.
        let spare = SPARE.try_lock().ok().and_then(|mut all| {
            let newest = all.iter().rposition(suits)?;
            Some(all.remove(newest))
        });
        // The next request may be a little larger.
        let words = spare.map_or_else(|| memory::zeroed(words + words / 8, what), Ok)?;
        Ok(Some(Self(words)))
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}

impl AsRef<[u8]> for Block {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        keep(Some(std::mem::take(&mut self.0)));
    }
}

/// Adds a block to the spare ones, and frees the oldest of those until they are within the limits.
fn keep(block: Option<Vec<u64>>) {
    let Ok(mut all) = SPARE.try_lock() else { return };
    all.extend(block);
    let mut room = ALLOWED.load(Relaxed);
    let fits = |block: &&Vec<u64>| {
        room.checked_sub(size_of_val(&block[..]) as u64).map(|left| room = left).is_some()
    };
    let oldest = all.len() - all.iter().rev().take(MOST_BLOCKS).take_while(fits).count();
    let freed = Vec::from_iter(all.drain(..oldest));
    drop((all, freed));
}
