//! What a quantization did: the block that it used, and how far its values are from the input.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::{
    Result, cpu,
    layout::{Region, bands},
    plan::Gather,
    system::{parallel, simd::vectorized},
};

/// Measures a quantization while it runs, wherever that is. Clones share their reading.
///
/// ```
/// use binsparse::{Codes, Meter, Scheme};
///
/// let meter = Meter::new();
/// let weights = binsparse::open("fixtures/bsr_11x37.bsp.h5")?;
/// weights.quantize(Scheme::new(Codes::Q4_0).with_meter(&meter))?.to_dense(&Default::default())?;
/// assert_eq!(meter.block(), Some(vec![1, 32]));
/// assert!(meter.relative_error() < 0.1);
/// # Ok::<(), binsparse::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Meter(Arc<Mutex<Reading>>);

#[derive(Debug, Default)]
struct Reading {
    block: Option<Vec<u64>>,
    /// The sums of the squares of the errors, and of the input.
    squares: [f64; 2],
}

impl Meter {
    /// A meter that has seen nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// The logical elements along each axis that shared a scale, once there are codes. With one
    /// scale in all, this is the shape.
    pub fn block(&self) -> Option<Vec<u64>> {
        self.reading().block.clone()
    }

    /// The Euclidean norm of the errors so far, over that of the input; 0 for an input of zeros.
    pub fn relative_error(&self) -> f64 {
        let [errors, input] = self.reading().squares;
        if errors == 0.0 { 0.0 } else { (errors / input).sqrt() }
    }

    fn reading(&self) -> MutexGuard<'_, Reading> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Another block is another quantization, whose errors are counted afresh.
    pub(crate) fn set_block(&self, block: &[u64]) {
        let mut reading = self.reading();
        if reading.block.as_deref() != Some(block) {
            *reading = Reading { block: Some(block.into()), squares: [0.0; 2] };
        }
    }

    /// Shows what `other` has measured, as the errors with this `block`.
    pub(crate) fn take_over(&self, other: &Self, block: &[u64]) {
        let squares = other.reading().squares;
        *self.reading() = Reading { block: Some(block.into()), squares };
    }

    /// Takes in two `float32` views of one shape.
    pub(crate) fn compare(&self, input: &Gather, restored: &Gather) -> Result<()> {
        /// A part of each view stays in one core's cache.
        const PART_BYTES: u64 = 256 << 10;
        let most = input.band(PART_BYTES);
        let compare = |part: &Region| -> Result<_> {
            let floats = |view: &Gather| cpu::to_buffer(&view.window(part));
            let (input, restored) = (floats(input)?, floats(restored)?);
            let [input, restored] = [&input, &restored].map(|bytes| bytemuck::cast_slice(bytes));
            Ok(vectorized(
                #[inline(always)]
                || [squares(input, restored, |x, y| x - y), squares(input, restored, |x, _| x)],
            ))
        };
        let parts: Vec<Region> =
            bands(&input.shape(), most, &[]).filter(|_| input.count() > 0).collect();
        // Parts across the stored order are large, so only one is held at a time.
        let sums = match most == input.across_band() {
            true => parts.iter().map(compare).collect(),
            false => parallel::try_map(&parts, compare),
        };
        for [errors, input] in sums? {
            let squares = &mut self.reading().squares;
            *squares = [squares[0] + errors, squares[1] + input];
        }
        Ok(())
    }
}

/// The sum of the squares of a `term` of each pair. Several partial sums let the additions overlap.
#[inline(always)]
fn squares(input: &[f32], restored: &[f32], term: impl Fn(f64, f64) -> f64) -> f64 {
    const PARTIAL: usize = 16;
    let mut sums = [0.0; PARTIAL];
    let mut add = |input: &[f32], restored: &[f32]| {
        for (sum, (&x, &y)) in sums.iter_mut().zip(input.iter().zip(restored)) {
            *sum += term(x.into(), y.into()).powi(2);
        }
    };
    let (input, restored) = (input.as_chunks::<PARTIAL>(), restored.as_chunks::<PARTIAL>());
    for (input, restored) in input.0.iter().zip(restored.0) {
        add(input, restored);
    }
    add(input.1, restored.1);
    sums.iter().sum()
}
