//! Elements of 2 to 128 bits in a byte slice, low bits first.

#[cfg(target_endian = "big")]
compile_error!("elements are moved as little-endian bytes");

/// The bits of element `index`.
#[inline(always)]
pub(crate) fn get(bytes: &[u8], bits: usize, index: usize) -> u128 {
    #[inline(always)]
    fn load<const N: usize>(bytes: &[u8], index: usize) -> u128 {
        let mut wide = [0; 16];
        wide[..N].copy_from_slice(&bytes.as_chunks::<N>().0[index]);
        u128::from_le_bytes(wide)
    }
    match bits {
        8 => load::<1>(bytes, index),
        16 => load::<2>(bytes, index),
        32 => load::<4>(bytes, index),
        64 => load::<8>(bytes, index),
        128 => load::<16>(bytes, index),
        _ => (bytes[index * bits / 8] >> (index * bits % 8) & ((1 << bits) - 1)).into(),
    }
}

/// Replaces element `index`.
#[inline(always)]
pub(crate) fn set(bytes: &mut [u8], bits: usize, index: usize, value: u128) {
    #[inline(always)]
    fn store<const N: usize>(bytes: &mut [u8], index: usize, value: u128) {
        bytes.as_chunks_mut::<N>().0[index].copy_from_slice(&value.to_le_bytes()[..N]);
    }
    match bits {
        8 => store::<1>(bytes, index, value),
        16 => store::<2>(bytes, index, value),
        32 => store::<4>(bytes, index, value),
        64 => store::<8>(bytes, index, value),
        128 => store::<16>(bytes, index, value),
        _ => {
            let (byte, shift) = (&mut bytes[index * bits / 8], index * bits % 8);
            *byte = *byte & !(((1 << bits) - 1) << shift) | (value as u8) << shift;
        }
    }
}

/// Runs `$body` with the constant `$bytes`, for a width of whole bytes, so that its loops do not
/// branch on the width.
macro_rules! with_bytes {
    ($bits:expr, $bytes:ident => $body:expr) => {
        $crate::format::bits::with_bytes!($bits, $bytes => $body, 8 16 32 64)
    };
    ($bits:expr, $bytes:ident => $body:expr, $($width:literal)*) => {
        match $bits {
            $($width => {
                const $bytes: usize = $width / 8;
                $body
            })*
            _ => {
                const $bytes: usize = 16;
                $body
            }
        }
    };
}
pub(crate) use with_bytes;

/// Copies `count` elements from index `from` of `source` to index `to` of `target`.
#[inline]
pub(crate) fn copy(
    source: &[u8],
    from: usize,
    target: &mut [u8],
    to: usize,
    count: usize,
    bits: usize,
) {
    let per_byte = (8 / bits).max(1);
    let head = (to.next_multiple_of(per_byte) - to).min(count);
    let whole = (count - head) * bits / 8;
    let (start, shift) = ((from + head) * bits / 8, (from + head) * bits % 8);
    let body = &mut target[(to + head) * bits / 8..][..whole];
    if shift == 0 {
        body.copy_from_slice(&source[start..][..whole]);
    } else if whole > 0 {
        let pairs = source[start..].iter().zip(&source[start + 1..=start + whole]);
        for (byte, (low, high)) in body.iter_mut().zip(pairs) {
            *byte = low >> shift | high << (8 - shift);
        }
    }
    if bits < 8 {
        for k in (0..head).chain(head + whole * per_byte..count) {
            set(target, bits, to + k, get(source, bits, from + k));
        }
    }
}

/// Joins bands of packed elements, which may end inside a byte.
#[derive(Default)]
pub(crate) struct Joiner {
    partial: u8,
    used: usize,
}

impl Joiner {
    /// The whole bytes that the first `bits` of `bytes` complete, unless those are just these bits.
    pub fn shifted(&mut self, bytes: &[u8], bits: usize) -> Option<Vec<u8>> {
        if self.used == 0 && bits.is_multiple_of(8) {
            return None;
        }
        let total = self.used + bits;
        let mut joined = vec![0; total / 8 + 1];
        joined[0] = self.partial;
        copy(bytes, 0, &mut joined, self.used, bits, 1);
        (self.partial, self.used) = (joined.pop()?, total % 8);
        Some(joined)
    }

    /// The last byte, if it is not full.
    pub fn rest(&self) -> Option<u8> {
        (self.used > 0).then_some(self.partial)
    }
}

/// Fills `out` with the low `bits` of each of the `elements`, side by side.
#[inline(always)]
pub(crate) fn pack(elements: &[u8], bits: usize, out: &mut [u8]) {
    // Neighbours are joined within one wider integer, which vector instructions can do.
    let done = match bits {
        2 => {
            let join = |word: u32| {
                let pairs = word & 0x0303_0303;
                let nibbles = pairs | pairs >> 6;
                (nibbles & 15 | nibbles >> 12 & 0xf0) as u8
            };
            let whole = elements.as_chunks().0;
            out.iter_mut()
                .zip(whole)
                .for_each(|(byte, &four)| *byte = join(u32::from_le_bytes(four)));
            whole.len()
        }
        4 => {
            let (join, whole) =
                (|word: u16| (word & 15 | word >> 4 & 0xf0) as u8, elements.as_chunks().0);
            out.iter_mut()
                .zip(whole)
                .for_each(|(byte, &two)| *byte = join(u16::from_le_bytes(two)));
            whole.len()
        }
        _ => return out.copy_from_slice(elements),
    };
    let rest = elements[done * 8 / bits..].iter();
    out[done..].fill(rest.rfold(0, |higher, element| higher << bits | element & ((1 << bits) - 1)));
}

/// The way back, for elements of 2 or 4 `bits`: a byte for each, as far as `out` has room.
#[inline(always)]
pub(crate) fn spread(bytes: &[u8], bits: usize, out: &mut [u8]) {
    if bits == 4 {
        let part = |byte: u16| ((byte | byte << 4) & 0x0f0f).to_le_bytes();
        out.as_chunks_mut()
            .0
            .iter_mut()
            .zip(bytes)
            .for_each(|(two, &byte)| *two = part(byte.into()));
    } else {
        let part =
            |byte: u32| ((byte | byte << 6 | byte << 12 | byte << 18) & 0x0303_0303).to_le_bytes();
        out.as_chunks_mut()
            .0
            .iter_mut()
            .zip(bytes)
            .for_each(|(four, &byte)| *four = part(byte.into()));
    }
}

/// `value` repeated to fill 128 bits.
pub(crate) fn repeat(value: u128, bits: usize) -> u128 {
    (0..128).step_by(bits).fold(0, |pattern, shift| pattern | value << shift)
}

/// Sets every element to `value`.
pub(crate) fn fill(bytes: &mut [u8], value: u128, bits: usize) {
    let pattern = repeat(value, bits).to_le_bytes();
    let (whole, rest) = bytes.as_chunks_mut();
    whole.fill(pattern);
    rest.copy_from_slice(&pattern[..rest.len()]);
}

/// The bits that tell `count` things apart.
pub(crate) fn to_count(count: u64) -> u32 {
    u64::BITS - count.saturating_sub(1).leading_zeros()
}
