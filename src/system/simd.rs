//! Vector instructions, chosen when the program runs, and those that steer the cache.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64 as arch;
use std::{mem::MaybeUninit, ops::Range};

use half::{f16, slice::HalfFloatSliceExt};

/// Does `work` with the widest vectors that the processor has. The compiler turns plain loops into
/// those, but only in code that is inlined here, so mark the closure and what it calls
/// `#[inline(always)]`. It never fuses or reorders arithmetic, so results are the same everywhere.
#[inline(always)]
pub(crate) fn vectorized<T>(work: impl FnOnce() -> T) -> T {
    pulp::Arch::new().dispatch(work)
}

/// Rounds `singles` to `halves`. For each eight, the library's own loop makes a call, which takes
/// twice as long as their instruction does.
pub(crate) fn to_halves(singles: &[f32], halves: &mut [f16]) {
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "f16c")]
    fn by_eights(singles: &[f32], halves: &mut [f16]) {
        let ((singles, rest), (halves, end)) =
            (singles.as_chunks::<8>(), halves.as_chunks_mut::<8>());
        for (to, &from) in halves.iter_mut().zip(singles) {
            let rounded =
                arch::_mm256_cvtps_ph::<{ arch::_MM_FROUND_TO_NEAREST_INT }>(bytemuck::cast(from));
            *to = bytemuck::cast(rounded);
        }
        end.convert_from_f32_slice(rest);
    }
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("f16c") && is_x86_feature_detected!("avx") {
        // SAFETY: the processor has those instructions.
        return unsafe { by_eights(singles, halves) };
    }
    halves.convert_from_f32_slice(singles);
}

/// The bytes that the processor fetches at once.
pub(crate) const LINE_BYTES: usize = 64;

/// Starts to fetch the memory lines of these `bytes`, counted from `start`. Any address is harmless.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub(crate) fn prefetch(start: *const u8, bytes: Range<usize>) {
    #[cfg(target_arch = "x86_64")]
    for line in 0..(bytes.end - bytes.start).div_ceil(LINE_BYTES) {
        let place = start.wrapping_add(bytes.start + line * LINE_BYTES);
        // SAFETY: every processor of this kind has the instruction, and it is only a hint.
        unsafe { arch::_mm_prefetch::<{ arch::_MM_HINT_T0 }>(place.cast()) }
    }
}

/// Writes all of `out`, from tiles that `make` fills, given the element at which each starts.
///
/// A plain store first reads its line into the cache. These stores do not, which is twice as fast for
/// an output that is too large to stay there. They are quickest if each tile is whole lines.
#[inline(always)]
pub(crate) fn write_past_cache<const N: usize>(
    out: &mut [MaybeUninit<[u8; N]>],
    mut make: impl FnMut(usize, &mut [[u8; N]]),
) {
    #[repr(align(64))]
    struct Tile([u8; 8 << 10]);
    let mut tile = Tile([0; _]);
    let tile = tile.0.as_chunks_mut::<N>().0;
    let before_line = out.as_ptr().addr().wrapping_neg() % LINE_BYTES / N;
    let (head, rest) = out.split_at_mut(before_line.min(out.len()));
    let mut start = 0;
    for out in [head].into_iter().chain(rest.chunks_mut(tile.len())) {
        let tile = &mut tile[..out.len()];
        make(start, tile);
        copy_past_cache(tile, out);
        start += out.len();
    }
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every processor of this kind has the instruction.
    unsafe {
        arch::_mm_sfence()
    };
}

/// Other threads may see the copy only after a fence.
fn copy_past_cache<const N: usize>(from: &[[u8; N]], to: &mut [MaybeUninit<[u8; N]>]) {
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx")]
    fn stream(bytes: &[u8], vectors: &mut [MaybeUninit<arch::__m256i>]) {
        for (to, &from) in vectors.iter_mut().zip(bytes.as_chunks::<32>().0) {
            // SAFETY: the place is aligned and ours, and the caller's fence comes before its next use.
            unsafe { arch::_mm256_stream_si256(to.as_mut_ptr(), bytemuck::cast(from)) };
        }
    }
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx") {
        // SAFETY: any bytes may be taken for vectors, whose instructions the processor has.
        unsafe {
            let (head, vectors, tail) = to.align_to_mut();
            stream(from[head.len()..].as_flattened(), vectors);
            head.write_copy_of_slice(&from[..head.len()]);
            tail.write_copy_of_slice(&from[from.len() - tail.len()..]);
        }
        return;
    }
    to.write_copy_of_slice(from);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_singles_round_as_each_does_alone() {
        // Every second one is a tie between two halves, and the count is no multiple of eight.
        let singles = Vec::from_iter((3..1 << 20).map(|k| f32::from_bits(k << 12)));
        let mut halves = vec![f16::ZERO; singles.len()];
        to_halves(&singles, &mut halves);
        let alone = singles.iter().map(|&x| f16::from_f32_const(x).to_bits());
        assert!(halves.iter().map(|half| half.to_bits()).eq(alone));
    }

    #[test]
    fn tiles_fill_an_output_at_any_address() {
        for (skip, len) in [(0, 0), (1, 7), (4, 20_004), (16, 16_384)] {
            let mut all = vec![MaybeUninit::new([255]); skip + len + 1];
            write_past_cache(&mut all[skip..][..len], |start, tile| {
                tile.iter_mut().zip(start..).for_each(|(byte, k)| *byte = [(k % 251) as u8]);
            });
            let expected = (0..len).map(|k| (k % 251) as u8);
            let expected = std::iter::repeat_n(255, skip).chain(expected).chain([255]);
            // SAFETY: all bytes had a value from the start.
            assert!(all.iter().map(|byte| unsafe { byte.assume_init()[0] }).eq(expected));
        }
    }
}
