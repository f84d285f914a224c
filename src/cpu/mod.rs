//! Runs a gather on the CPU, in parallel.

mod dense;
mod output;
mod quantize;
mod scatter;
mod transpose;

use rayon::prelude::*;

use output::Output;
pub(crate) use quantize::quantize;

use crate::{
    Buffer, Result,
    format::bits,
    layout::{bands, bytes},
    plan::Gather,
    system::memory,
};

/// A band that stays in the cache between being built and being written.
const BAND_BITS: u64 = 8 * (4 << 20);
/// A band across the stored order scans all the indices, so such bands are few and large.
const ACROSS_BAND_BITS: u64 = 8 * (192 << 20);

/// Writes the view, row-major, to `out`, which holds zeros if `zeroed`.
pub(crate) fn materialize(gather: &Gather, out: &mut [u8], zeroed: bool) -> Result<()> {
    let width = gather.dtype().bits();
    let used_bits = (gather.count() * width as u128 % 8) as u8;
    if gather.count() == 0 {
        return Ok(());
    }
    if gather.storage.is_sparse() {
        let fill = gather.fill()?;
        if fill != 0 || !zeroed {
            out.par_chunks_mut(1 << 20).for_each(|part| bits::fill(part, fill, width));
        } else if touches_every_page_early(gather, out.len()) {
            // Threads that fault on the same huge page would each clear one.
            out.par_chunks_mut(2 << 20).for_each(|part| *std::hint::black_box(&mut part[0]) = 0);
        }
        scatter::scatter(gather, &Output::new(out, width))?;
    } else if gather.is_whole_box() && !gather.layers()[0].converts() {
        gather.layers()[0].chain()?.read_all_into(out)?;
    } else {
        dense::gather(gather, &Output::new(out, width))?;
    }
    if let Some(last) = out.last_mut().filter(|_| used_bits > 0) {
        *last &= (1 << used_bits) - 1;
    }
    Ok(())
}

/// Whether each thread's entries are spread over all of a large output, and many enough to fill it.
fn touches_every_page_early(gather: &Gather, bytes: usize) -> bool {
    let band = BAND_BITS / gather.dtype().bits() as u64;
    let many = gather.storage.values().len() >= bytes as u64 >> 16;
    many && gather.count() > band.into() && !gather.follows_stored_order(band)
}

pub(crate) fn to_buffer(gather: &Gather) -> Result<Buffer> {
    let bytes = bytes(&gather.shape(), gather.dtype());
    memory::reserve(bytes, "the dense tensor")?;
    Buffer::build(bytes as u64, "the dense tensor", |out| materialize(gather, out, true))
}

/// Whether [`stream`] would scan the same stored data more than twice.
pub(crate) fn rescans(gather: &Gather) -> bool {
    let bits = gather.dtype().bits() as u64;
    gather.count() > u128::from(2 * ACROSS_BAND_BITS / bits)
        && !gather.follows_stored_order(BAND_BITS / bits)
}

/// Gives `sink` the view's bytes and their number of elements, a band at a time. The next band is
/// built meanwhile.
pub(crate) fn stream(
    gather: &Gather,
    sink: &mut dyn FnMut(&[u8], usize) -> Result<()>,
) -> Result<()> {
    let dtype = gather.dtype();
    let mut most = BAND_BITS / dtype.bits() as u64;
    if !gather.follows_stored_order(most) {
        most = ACROSS_BAND_BITS / dtype.bits() as u64;
    }
    if gather.count() <= most.into() {
        return sink(&to_buffer(gather)?, gather.count() as usize);
    }
    let band = || memory::zeroed::<u8>(dtype.bytes(most as usize) as u64, "a band of the tensor");
    let (mut ready, mut next, mut len) = (band()?, band()?, 0);
    for region in bands(&gather.shape(), most, &[]) {
        let (window, mut built) = (gather.window(&region), Ok(()));
        rayon::in_place_scope(|scope| {
            scope.spawn(|_| {
                built =
                    materialize(&window, &mut next[..dtype.bytes(window.count() as usize)], false)
            });
            sink(&ready[..dtype.bytes(len)], len)
        })?;
        built?;
        (ready, next, len) = (next, ready, window.count() as usize);
    }
    sink(&ready[..dtype.bytes(len)], len)
}
