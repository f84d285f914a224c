//! Memory that serves again, while minibatches of like sizes are made again and again.
//!
//! The allocator gives large blocks back to the system, which must then clear them and map them anew.
//! That would be up to half of a batch's time. Large blocks are kept only during an epoch, or while a tensor
//! lives that has given batches before.
//!
//! Each thread also keeps its last few small blocks, so that it need not clear one for each read.

use std::{
    cell::RefCell,
    ops::RangeInclusive,
    sync::{
        Mutex, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use super::memory;
use crate::Result;

/// The memory of finished batches that is kept for the next ones.
pub(crate) const BATCHES_BYTES: u64 = 256 << 20;
/// The allocator itself recycles smaller blocks.
const LEAST_BYTES: u64 = 64 << 10;
/// The oldest block goes when there are more.
const MOST_BLOCKS: usize = 64;

/// The sizes of the blocks that a thread keeps for itself.
const SMALL_BYTES: RangeInclusive<u64> = 16 << 10..=2 << 20;
/// The most that it keeps in all.
const OWN_BYTES: u64 = 4 << 20;

thread_local!(static OWN: RefCell<Vec<Vec<u64>>> = const { RefCell::new(Vec::new()) });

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

/// Recycling for as long as a tensor lives, from its second list of rows or its second epoch on.
#[derive(Default)]
pub(crate) struct Reuse {
    has_begun: AtomicBool,
    recycling: OnceLock<Recycling>,
}

impl Reuse {
    /// Notes a list or an epoch. Any recycling that is under way serves this tensor too, so many
    /// tensors keep no more than one does.
    pub fn note_batches(&self) {
        if ALLOWED.load(Relaxed) == 0 && self.has_begun.swap(true, Relaxed) {
            self.recycling.get_or_init(|| Recycling::new(BATCHES_BYTES));
        }
    }
}

/// Bytes that are aligned for any element, and hold whatever their last user left.
pub(crate) struct Block {
    words: Vec<u64>,
    /// Whether it has had no user yet, and so holds zeros.
    pub is_new: bool,
    /// Whether the thread that drops it keeps it.
    is_small: bool,
}

impl Block {
    /// At least so many `bytes` for a result, unless such a block would not be recycled.
    pub fn take(bytes: u64, what: &str) -> Result<Option<Self>> {
        if bytes < LEAST_BYTES || with_slack(bytes) > ALLOWED.load(Relaxed) {
            return Ok(None);
        }
        let spare = SPARE.try_lock().ok().and_then(|mut all| suited(&mut all, bytes));
        Self::or_new(spare, (bytes, what), false).map(Some)
    }

    /// The same for bytes that stay inside the library, such as those of a read.
    pub fn for_work(bytes: u64, what: &str) -> Result<Option<Self>> {
        if !SMALL_BYTES.contains(&bytes) {
            return Self::take(bytes, what);
        }
        let spare = OWN.with_borrow_mut(|own| suited(own, bytes));
        Self::or_new(spare, (bytes, what), true).map(Some)
    }

    fn or_new(spare: Option<Vec<u64>>, (bytes, what): (u64, &str), is_small: bool) -> Result<Self> {
        let (is_new, new) = (spare.is_none(), || memory::zeroed(with_slack(bytes) / 8, what));
        Ok(Self { words: spare.map_or_else(new, Ok)?, is_new, is_small })
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.words)
    }
}

impl AsRef<[u8]> for Block {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.words)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let block = Some(std::mem::take(&mut self.words));
        match self.is_small {
            // A thread that is ending has no list any more.
            true => _ = OWN.try_with(|own| add(&mut own.borrow_mut(), block, OWN_BYTES)),
            false => keep(block),
        }
    }
}

/// The size of a new block. The next request may be a little larger.
fn with_slack(bytes: u64) -> u64 {
    bytes.saturating_add(bytes / 8)
}

/// The newest of the blocks that have about so many `bytes`. It is the likeliest to be in a cache still.
fn suited(all: &mut Vec<Vec<u64>>, bytes: u64) -> Option<Vec<u64>> {
    let words = bytes.div_ceil(8);
    let suits = |block: &Vec<u64>| (words..=words + words / 2).contains(&(block.len() as u64));
    all.iter().rposition(suits).map(|newest| all.remove(newest))
}

/// Adds a block to `all`, and takes out the oldest until the rest are within the limits.
fn add(all: &mut Vec<Vec<u64>>, block: Option<Vec<u64>>, mut room: u64) -> Vec<Vec<u64>> {
    all.extend(block);
    let fits = |block: &&Vec<u64>| {
        room.checked_sub(size_of_val(&block[..]) as u64).map(|left| room = left).is_some()
    };
    let oldest = all.len() - all.iter().rev().take(MOST_BLOCKS).take_while(fits).count();
    all.drain(..oldest).collect()
}

/// [`add`] for the blocks of all threads. Those that go are freed outside the lock.
fn keep(block: Option<Vec<u64>>) {
    let Ok(mut all) = SPARE.try_lock() else { return };
    let freed = add(&mut all, block, ALLOWED.load(Relaxed));
    drop((all, freed));
}
