//! Copies items of any width in a new order.

use rayon::prelude::*;

use crate::{Buffer, Result, format::bits, system::watch::checkpoint};

/// `count` items of `bits` each, of which item `k` is item `from(k)` of `source`.
pub(crate) fn reorder(
    source: &[u8],
    bits: usize,
    count: usize,
    from: impl Fn(usize) -> usize + Sync,
) -> Result<Buffer> {
    fn fixed<const N: usize>(
        source: &[u8],
        out: &mut [u8],
        from: impl Fn(usize) -> usize + Sync,
    ) -> Result<()> {
        const RUN: usize = 256;
        let (source, out) = (source.as_chunks::<N>().0, out.as_chunks_mut::<N>().0);
        out.par_chunks_mut(RUN).with_min_len(16).enumerate().try_for_each(|(run, out)| {
            // With the places known first, the cache misses of the copies overlap.
            let mut places = [0; RUN];
            places.iter_mut().zip(run * RUN..).take(out.len()).for_each(|(at, k)| *at = from(k));
            out.iter_mut().zip(places).for_each(|(item, at)| *item = source[at]);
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
            out.par_chunks_mut(bits / 8).enumerate().try_for_each(|(k, item)| {
                item.copy_from_slice(&source[from(k) * (bits / 8)..][..bits / 8]);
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
