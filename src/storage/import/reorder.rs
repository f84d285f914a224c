//! Copies items of any width in a new order.

use crate::{
    Buffer, Result,
    format::bits,
    system::{parallel, watch::checkpoint},
};

/// `count` items of `bits` each, of which item `k` is item `from(k)` of `source`.
pub(crate) fn reorder(
    source: &[u8],
    bits: usize,
    count: usize,
    from: impl Fn(usize) -> usize + Sync,
) -> Result<Buffer> {
    /// A thread copies so many elements at once, or about so many bytes of longer items.
    const TASK: usize = 1 << 14;
    fn fixed<const N: usize>(
        source: &[u8],
        out: &mut [u8],
        from: impl Fn(usize) -> usize + Sync,
    ) -> Result<()> {
        const RUN: usize = 256;
        let (source, out) = (source.as_chunks::<N>().0, out.as_chunks_mut::<N>().0);
        parallel::try_for_each(out.chunks_mut(TASK).enumerate(), |(task, out)| {
            for (out, first) in out.chunks_mut(RUN).zip((task * TASK..).step_by(RUN)) {
                // With the places known first, the cache misses of the copies overlap.
                let mut places = [0; RUN];
                places.iter_mut().zip(first..).take(out.len()).for_each(|(at, k)| *at = from(k));
                out.iter_mut().zip(places).for_each(|(item, at)| *item = source[at]);
            }
            checkpoint()
        })
    }
    Buffer::build((count * bits).div_ceil(8) as u64, "a reordered array", |out| match bits {
        0 => Ok(()),
        8 => fixed::<1>(source, out, from),
        16 => fixed::<2>(source, out, from),
        32 => fixed::<4>(source, out, from),
        64 => fixed::<8>(source, out, from),
        128 => fixed::<16>(source, out, from),
        _ if bits.is_multiple_of(8) => {
            let size = bits / 8;
            let each = (TASK / size).max(1);
            parallel::try_for_each(out.chunks_mut(each * size).enumerate(), |(task, out)| {
                for (item, k) in out.chunks_mut(size).zip(task * each..) {
                    item.copy_from_slice(&source[from(k) * size..][..size]);
                }
                checkpoint()
            })
        }
        _ => {
            // The item is copied as elements of the widest packed type that divides it.
            let unit = 1 << bits.trailing_zeros();
            let each = bits / unit;
            (0..count).try_for_each(|k| {
                bits::copy(source, from(k) * each, out, k * each, each, unit);
                checkpoint()
            })
        }
    })
}
