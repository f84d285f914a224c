//! Compressed rows or columns whose indices may be in any order, and are sorted as they are read.
//!
//! With the pointers `[0, 2, 5]` and the indices `[1, 4, 9, 3, 6]`, a read of the positions 3 and 4
//! takes the whole second fibre, sorts it to `[3, 6, 9]`, and gives `[6, 9]`. Values move alike.

use std::{
    ops::Range,
    sync::{
        Arc, Mutex, OnceLock, PoisonError,
        atomic::{AtomicU8, Ordering::Relaxed},
    },
};

use crate::{
    Buffer, DType, Result,
    format::{
        array::{Array, Chunking},
        bits,
    },
    storage::{Contents, indices::IndexArray},
    system::simd::vectorized,
};

/// What is known of a fibre's indices. It spares a read of the values a second look at most of them.
const UNSEEN: u8 = 0;
const RISING: u8 = 1;
const FALLING: u8 = 2;
const MIXED: u8 = 3;

/// The same CSR or CSC matrix, with each fibre in order. Nothing is read yet. Duplicates stay, and
/// are found like any others.
pub(crate) fn sorted_on_reading(mut contents: Contents) -> Contents {
    let stored = contents.arrays["pointers_to_1"].clone();
    let kept: Arc<dyn Array> = Arc::new(Kept { stored, bytes: OnceLock::new() });
    let pointers = IndexArray::new(kept.clone(), "pointers_to_1".into());
    let indices = IndexArray::new(contents.arrays["indices_1"].clone(), "indices_1".into());
    let fibres = Arc::new(Fibres { pointers, indices, known: OnceLock::new() });
    contents.arrays.insert("pointers_to_1".into(), kept);
    for name in ["indices_1", "values"] {
        let (fibres, stored) = (fibres.clone(), contents.arrays[name].clone());
        let sorted = Sorted { fibres, stored, last: Mutex::default() };
        contents.arrays.insert(name.into(), Arc::new(sorted));
    }
    contents
}

/// An array that is read whole when it is first needed, and then kept.
struct Kept {
    stored: Arc<dyn Array>,
    bytes: OnceLock<Buffer>,
}

impl Array for Kept {
    fn dtype(&self) -> DType {
        self.stored.dtype()
    }

    fn len(&self) -> u64 {
        self.stored.len()
    }

    fn chunking(&self) -> Chunking {
        self.stored.chunking()
    }

    fn read_into(&self, start: u64, out: &mut [u8]) -> Result<()> {
        if self.bytes.get().is_none() {
            _ = self.bytes.set(self.stored.read(0..self.len())?);
        }
        let bytes = self.bytes.get().expect("they were just read");
        out.copy_from_slice(&bytes[self.dtype().bytes(start as usize)..][..out.len()]);
        Ok(())
    }
}

struct Fibres {
    pointers: IndexArray,
    indices: IndexArray,
    /// The checked pointers, and each fibre's order.
    known: OnceLock<(Vec<u64>, Vec<AtomicU8>)>,
}

impl Fibres {
    /// The pointers and the orders of the fibres that have any of these `positions`.
    fn around(&self, positions: &Range<u64>) -> Result<(&[u64], &[AtomicU8])> {
        let (bounds, orders) = match self.known.get() {
            Some(known) => known,
            None => {
                let all = 0..self.pointers.len();
                let bounds = self.pointers.read_pointers(all, self.indices.len(), true)?;
                let orders = bounds.iter().map(|_| AtomicU8::new(UNSEEN)).collect();
                self.known.get_or_init(|| (bounds, orders))
            }
        };
        let first = bounds.partition_point(|&bound| bound <= positions.start) - 1;
        let end = bounds.partition_point(|&bound| bound < positions.end);
        Ok((&bounds[first..=end], &orders[first..end]))
    }
}

/// The indices or the values.
struct Sorted {
    fibres: Arc<Fibres>,
    stored: Arc<dyn Array>,
    /// The first position and the bytes of the fibres that were last sorted. A search, or a long
    /// fibre that is read in pieces, would sort the same ones again and again.
    last: Mutex<Option<(u64, Buffer)>>,
}

impl Sorted {
    /// The array's elements at each position: two for a complex number.
    fn parts(&self) -> u64 {
        self.stored.len() / self.fibres.indices.len()
    }

    /// Reads the indices at `positions` as they are stored, if those are whole fibres that may be in
    /// order. Says whether they are. Nearly all are, and are thus read only once.
    fn read_if_rising(&self, positions: &Range<u64>, out: &mut [u8]) -> Result<bool> {
        let (bounds, orders) = self.fibres.around(positions)?;
        let is_whole = *positions == (bounds[0]..bounds[orders.len()]);
        let may_rise = orders.iter().all(|order| matches!(order.load(Relaxed), UNSEEN | RISING));
        if !(is_whole && may_rise && Arc::ptr_eq(&self.stored, &self.fibres.indices.array)) {
            return Ok(false);
        }
        self.stored.read_into(positions.start, out)?;
        let mut fibres = bounds.windows(2).zip(orders);
        Ok(fibres.all(|(pair, order)| {
            let [start, end] =
                [0, 1].map(|k| self.dtype().bytes((pair[k] - positions.start) as usize));
            let rises = order.load(Relaxed) == RISING || is_sorted(&out[start..end], self.dtype());
            order.store(if rises { RISING } else { UNSEEN }, Relaxed);
            rises
        }))
    }

    /// The whole fibres around `positions`, unless they are known to be in order.
    fn sort(&self, positions: &Range<u64>) -> Result<Option<(u64, Buffer)>> {
        let (bounds, orders) = self.fibres.around(positions)?;
        let span = bounds[0]..bounds[orders.len()];
        let fibres = || {
            let own =
                |pair: &[u64]| (pair[0] - span.start) as usize..(pair[1] - span.start) as usize;
            bounds.windows(2).map(own).zip(orders)
        };
        let mut indices = Vec::new();
        if orders.iter().any(|order| matches!(order.load(Relaxed), UNSEEN | MIXED)) {
            indices = self.fibres.indices.read(span.clone())?.widen(0);
            fibres().for_each(|(fibre, order)| order.store(order_of(&indices[fibre]), Relaxed));
        }
        if orders.iter().all(|order| order.load(Relaxed) == RISING) {
            return Ok(None);
        }
        let (parts, mut places) = (self.parts(), Vec::new());
        let size = self.dtype().bytes(parts as usize);
        let stored = self.stored.read(span.start * parts..span.end * parts)?;
        let sorted = Buffer::build(stored.len() as u64, "sorting the indices", |out| {
            for (fibre, order) in fibres() {
                places.clear();
                places.extend(fibre.clone());
                match order.load(Relaxed) {
                    FALLING => places.reverse(),
                    MIXED => places.sort_by_key(|&place| indices[place]),
                    _ => {}
                }
                for (to, from) in out[fibre.start * size..].chunks_exact_mut(size).zip(&places) {
                    to.copy_from_slice(&stored[from * size..][..size]);
                }
            }
            Ok(())
        })?;
        Ok(Some((span.start, sorted)))
    }
}

fn is_sorted(indices: &[u8], dtype: DType) -> bool {
    bits::with_bytes!(dtype.bits(), N => {
        let index = |bytes: &[u8; N]| bits::get(bytes, 8 * N, 0) as u64;
        let indices = indices.as_chunks::<N>().0;
        let pairs = indices.iter().zip(indices.iter().skip(1));
        vectorized(#[inline(always)] || pairs.fold(true, |all, (a, b)| all & (index(a) <= index(b))))
    })
}

fn order_of(indices: &[u64]) -> u8 {
    match () {
        () if indices.is_sorted() => RISING,
        () if indices.is_sorted_by(|before, index| before > index) => FALLING,
        () => MIXED,
    }
}

impl Array for Sorted {
    fn dtype(&self) -> DType {
        self.stored.dtype()
    }

    fn len(&self) -> u64 {
        self.stored.len()
    }

    fn chunking(&self) -> Chunking {
        self.stored.chunking()
    }

    fn read_into(&self, start: u64, out: &mut [u8]) -> Result<()> {
        if out.is_empty() {
            return Ok(());
        }
        let (parts, size) = (self.parts(), self.dtype().bytes(1));
        let mut copy = |(first, sorted): &(u64, Buffer)| {
            let skipped = start.checked_sub(first * parts)? as usize * size;
            sorted.get(skipped..skipped + out.len()).map(|bytes| out.copy_from_slice(bytes))
        };
        let last = || self.last.lock().unwrap_or_else(PoisonError::into_inner);
        let kept = last().clone();
        if kept.as_ref().and_then(&mut copy).is_some() {
            return Ok(());
        }
        let end = start + (out.len() / size) as u64;
        let positions = start / parts..end.div_ceil(parts);
        if self.read_if_rising(&positions, out)? {
            return Ok(());
        }
        let Some((first, sorted)) = self.sort(&positions)? else {
            return self.stored.read_into(start, out);
        };
        out.copy_from_slice(&sorted[(start - first * parts) as usize * size..][..out.len()]);
        *last() = Some((first, sorted));
        Ok(())
    }
}
