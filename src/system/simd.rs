//! Vector instructions, chosen when the program runs, and those that steer the cache.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64 as arch;
use std::mem::MaybeUninit;

/// Does `work` with the widest vectors that the processor has. The compiler turns plain loops into
/// those, but only in code that is inlined here, so mark the closure and what it calls
/// `#[inline(always)]`. It never fuses or reorders arithmetic, so results are the same everywhere.
#[inline(always)]
pub(crate) fn vectorized<T>(work: impl FnOnce() -> T) -> T {
    pulp::Arch::new().dispatch(work)
}

/// Starts to fetch the first few memory lines of `bytes`, which are soon to be read. The processor
/// fetches the later ones by itself.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub(crate) fn prefetch(bytes: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    for line in bytes.chunks(64).take(3) {
        // SAFETY: every processor of this kind has the instruction, and it is only a hint.
        unsafe { arch::_mm_prefetch::<{ arch::_MM_HINT_T0 }>(line.as_ptr().cast()) }
    }
}

/// Writes all of `out`, from tiles that `make` fills, given the byte at which each starts.
///
/// A plain store first reads its line into the cache. These stores do not, which is nearly twice as
/// fast for an output that is too large to stay there.
#[inline(always)]
pub(crate) fn write_past_cache(
    out: &mut [MaybeUninit<[u8; 1]>],
    mut make: impl FnMut(usize, &mut [u8]),
) {
    const TILE: usize = 8 << 10;
    let mut tile = [0; TILE];
    for (out, start) in out.chunks_mut(TILE).zip((0..).step_by(TILE)) {
        let tile = &mut tile[..out.len()];
        make(start, tile);
        let bytes = tile.as_chunks().0;
        #[cfg(target_arch = "x86_64")]
        // SAFETY: any bytes may be taken for a vector, each load lies within the tile, and the fence
        // below comes before anything else uses the output.
        unsafe {
            let (head, vectors, tail) = out.align_to_mut::<MaybeUninit<arch::__m128i>>();
            head.write_copy_of_slice(&bytes[..head.len()]);
            tail.write_copy_of_slice(&bytes[bytes.len() - tail.len()..]);
            for (to, from) in vectors.iter_mut().zip(tile[head.len()..].as_chunks::<16>().0) {
                arch::_mm_stream_si128(
                    to.as_mut_ptr(),
                    arch::_mm_loadu_si128(from.as_ptr().cast()),
                );
            }
        }
        #[cfg(not(target_arch = "x86_64"))]
        out.write_copy_of_slice(bytes);
    }
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every processor of this kind has the instruction.
    unsafe {
        arch::_mm_sfence()
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tiles_fill_an_output_at_any_address() {
        for (skip, len) in [(0, 0), (1, 7), (4, 20_004), (16, 16_384)] {
            let mut all = vec![MaybeUninit::new([255]); skip + len + 1];
            write_past_cache(&mut all[skip..][..len], |start, tile| {
                tile.iter_mut().zip(start..).for_each(|(byte, k)| *byte = (k % 251) as u8);
            });
            let expected = (0..len).map(|k| (k % 251) as u8);
            let expected = std::iter::repeat_n(255, skip).chain(expected).chain([255]);
            // SAFETY: all bytes had a value from the start.
            assert!(all.iter().map(|byte| unsafe { byte.assume_init()[0] }).eq(expected));
        }
    }
}
