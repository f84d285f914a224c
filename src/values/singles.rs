//! Codes or operands as the `float32`s that they mean.

use super::cast::cast;
use crate::{DType, format::bits};

/// Converts elements of one type, by their table if they have one.
pub(crate) struct Singles {
    dtype: DType,
    /// For a narrow type that is no plain integer: the numbers of each byte's elements.
    by_byte: Vec<f32>,
}

impl Singles {
    pub fn new(dtype: DType, table: Option<&[f32]>) -> Self {
        if dtype.bits() > 8 || dtype.is_whole() && table.is_none() {
            return Self { dtype, by_byte: Vec::new() };
        }
        let number = |bits: usize| match table {
            // The lane of an odd width has more patterns than its table has entries.
            Some(table) => table.get(bits).copied().unwrap_or(f32::NAN),
            None => dtype.single(bits as u128),
        };
        let (numbers, width) = (Vec::from_iter((0..1 << dtype.bits()).map(number)), dtype.bits());
        let of_byte = |byte: u8| (0..8 / width).map(move |k| bits::get(&[byte], width, k) as usize);
        Self { dtype, by_byte: (0..=255).flat_map(of_byte).map(|bits| numbers[bits]).collect() }
    }

    /// Fills `out` from the first elements of `bytes`.
    #[inline(always)]
    pub fn fill(&self, bytes: &[u8], out: &mut [f32]) {
        let (dtype, is_looked_up) = (self.dtype, !self.by_byte.is_empty());
        match (dtype, dtype.bits()) {
            (_, 2) if is_looked_up => self.look_up::<4>(bytes, out),
            (_, 4) if is_looked_up => self.look_up::<2>(bytes, out),
            (_, 8) if is_looked_up => self.look_up::<1>(bytes, out),
            (DType::I8, _) => {
                out.iter_mut().zip(bytes).for_each(|(x, &byte)| *x = (byte as i8).into())
            }
            (DType::U8, _) => out.iter_mut().zip(bytes).for_each(|(x, &byte)| *x = byte.into()),
            (_, 2) => integers::<2>(bytes, dtype.is_signed_integer(), out),
            (_, 4) => integers::<4>(bytes, dtype.is_signed_integer(), out),
            (_, 16) => {
                _ = cast(bytes, out.len(), [dtype, DType::F32], bytemuck::cast_slice_mut(out))
            }
            _ => {
                let out: &mut [u8] = bytemuck::cast_slice_mut(out);
                out.copy_from_slice(&bytes[..out.len()]);
            }
        }
    }

    #[inline(always)]
    fn look_up<const PER_BYTE: usize>(&self, bytes: &[u8], out: &mut [f32]) {
        let table = &self.by_byte.as_chunks::<PER_BYTE>().0[..256];
        let (whole, rest) = out.as_chunks_mut::<PER_BYTE>();
        whole.iter_mut().zip(bytes).for_each(|(some, &byte)| *some = table[usize::from(byte)]);
        rest.iter_mut().zip(0..).for_each(|(x, k)| *x = table[usize::from(bytes[whole.len()])][k]);
    }
}

/// Integers of `BITS`. They are first spread to bytes, of which a vector converts many at once.
#[inline(always)]
fn integers<const BITS: usize>(bytes: &[u8], is_signed: bool, out: &mut [f32]) {
    const AT_ONCE: usize = 512;
    // With its top bit turned, a signed integer is unsigned, and too large by that bit.
    let (top, mut spread) = (u8::from(is_signed) << (BITS - 1), [0; AT_ONCE]);
    for (out, bytes) in out.chunks_mut(AT_ONCE).zip(bytes.chunks(AT_ONCE * BITS / 8)) {
        bits::spread(bytes, BITS, &mut spread);
        let number = |element: u8| f32::from((element ^ top).wrapping_sub(top) as i8);
        out.iter_mut().zip(&spread).for_each(|(x, &element)| *x = number(element));
    }
}
