//! Makes a view dense on the CPU, in parallel.
//!
//! There are two directions. [`dense`] goes from the output to the storage: each thread looks up the
//! elements of its part of the output. [`scatter`] goes from the storage to the output: each thread
//! reads some stored elements, and works out where they belong.

mod dense;
mod output;
mod quantize;
mod scatter;
mod transpose;

pub(crate) use output::SharedOutput;
pub(crate) use quantize::quantize;

use crate::{
    Buffer, Result,
    format::bits,
    layout::{bands, bytes},
    plan::Gather,
    system::{memory, parallel, recycle::Block, watch::checkpoint},
};

/// A band that stays in the cache between being built and being written.
const BAND_BYTES: u64 = 4 << 20;
/// A band that needs no building. The system writes fewer, larger ones a little faster.
const STORED_BAND_BYTES: usize = 16 << 20;
/// Large results lie in huge pages of this size.
const HUGE_PAGE_BYTES: usize = 2 << 20;
/// With one entry in so many bytes, 32 to a huge page, hardly any page of a result stays untouched.
const BYTES_PER_ENTRY: u64 = 64 << 10;

/// Writes the view, row-major, to `out`, which holds zeros if `zeroed`.
pub(crate) fn materialize(gather: &Gather, out: &mut [u8], zeroed: bool) -> Result<()> {
    let width = gather.dtype().bits();
    let used_bits = (gather.count() * width as u128 % 8) as u8;
    if gather.count() == 0 {
        return Ok(());
    }
    if gather.storage.is_sparse() {
        let fill = gather.fill()?;
        if let Some(rows) = gather.as_dense_rows() {
            let fill = (fill != 0 || !zeroed).then_some(fill);
            return rows.write_dense(&SharedOutput::new(out, width), fill);
        } else if fill != 0 || !zeroed {
            parallel::try_for_each(out.chunks_mut(HUGE_PAGE_BYTES / 2), |part| {
                checkpoint().map(|()| bits::fill(part, fill, width))
            })?;
        } else {
            share_out_page_faults(gather, out)?;
        }
        scatter::scatter(gather, &SharedOutput::new(out, width))?;
    } else if dense::is_one_run(gather) && !gather.layers()[0].converts() {
        gather.layers()[0].slices()?.read_all_into(out)?;
    } else if dense::reads_in_vain(gather) {
        scatter::scatter(gather, &SharedOutput::new(out, width))?;
    } else {
        share_out_page_faults(gather, out)?;
        dense::gather(gather, &SharedOutput::new(out, width))?;
    }
    if let Some(last) = out.last_mut().filter(|_| used_bits > 0) {
        *last &= (1 << used_bits) - 1;
    }
    Ok(())
}

/// Threads that fault on the same huge page would each clear one. So the pages are touched first, if
/// each thread's entries are spread over all of a large output, and many enough to fill it.
fn share_out_page_faults(gather: &Gather, out: &mut [u8]) -> Result<()> {
    let band = gather.elements_in(BAND_BYTES);
    let many = gather.storage.values().len() >= out.len() as u64 / BYTES_PER_ENTRY;
    if !many || gather.count() <= band.into() || gather.follows_stored_order(band) {
        return Ok(());
    }
    parallel::try_for_each(out.chunks_mut(HUGE_PAGE_BYTES), |part| {
        checkpoint().map(|()| *std::hint::black_box(&mut part[0]) = 0)
    })
}

pub(crate) fn to_buffer(gather: &Gather) -> Result<Buffer> {
    let bytes = bytes(&gather.shape(), gather.dtype());
    memory::reserve(bytes, "the dense tensor")?;
    let (bytes, what) = (bytes as u64, "the dense tensor");
    match Block::take(bytes, what)? {
        Some(block @ Block { is_new, .. }) => {
            Buffer::within(block, bytes, |out| materialize(gather, out, is_new))
        }
        None => Buffer::build(bytes, what, |out| materialize(gather, out, true)),
    }
}

/// Whether [`stream`] would scan the same stored data more than twice.
pub(crate) fn rescans(gather: &Gather) -> bool {
    gather.count() > u128::from(2 * gather.across_band())
        && !gather.follows_stored_order(gather.elements_in(BAND_BYTES))
}

/// Gives `sink` the view's bytes and their number of elements, a band at a time. The next band is
/// built meanwhile.
pub(crate) fn stream(
    gather: &Gather,
    sink: &mut dyn FnMut(&[u8], usize) -> Result<()>,
) -> Result<()> {
    let dtype = gather.dtype();
    if let Some(stored) = dense::as_stored(gather)? {
        let mut bands = stored.chunks(STORED_BAND_BYTES);
        return bands.try_for_each(|band| sink(band, band.len() / dtype.bytes(1)));
    }
    let most = gather.band(BAND_BYTES);
    if gather.count() <= most.into() {
        return sink(&to_buffer(gather)?, gather.count() as usize);
    }
    let band = || memory::zeroed::<u8>(dtype.bytes(most as usize) as u64, "a band of the tensor");
    let (mut ready, mut next, mut len) = (band()?, band()?, 0);
    for (number, region) in bands(&gather.shape(), most, &[]).enumerate() {
        let (window, mut built) = (gather.window(&region), Ok(()));
        // Each of the two buffers holds zeros until its first band.
        let (out, zeroed) = (&mut next[..dtype.bytes(window.count() as usize)], number < 2);
        rayon::in_place_scope(|scope| {
            scope.spawn(|_| built = materialize(&window, out, zeroed));
            sink(&ready[..dtype.bytes(len)], len)
        })?;
        built?;
        (ready, next, len) = (next, ready, window.count() as usize);
    }
    sink(&ready[..dtype.bytes(len)], len)
}
