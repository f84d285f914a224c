//! Many elements at once, from one type to another.

use crate::{Buffer, DType, Number, format::bits};

/// The converted elements, and the indices of those that could not be converted.
#[inline(always)]
fn map(
    values: &[u8],
    len: usize,
    from: DType,
    to: DType,
    convert: impl Fn(u128) -> Option<u128>,
) -> (Buffer, Vec<usize>) {
    let (mut words, mut failed) = (vec![0_u64; to.bytes(len).div_ceil(8)], Vec::new());
    let out: &mut [u8] = bytemuck::cast_slice_mut(&mut words);
    for index in 0..len {
        match convert(bits::get(values, from.bits(), index)) {
            Some(converted) => bits::set(out, to.bits(), index, converted),
            None => failed.push(index),
        }
    }
    (Buffer::from(words).slice(0..to.bytes(len)), failed)
}

/// [`map`], which converts each bit pattern of a narrow type only once.
#[inline(always)]
pub(crate) fn map_by_table(
    values: &[u8],
    len: usize,
    from: DType,
    to: DType,
    convert: impl Fn(u128) -> Option<u128>,
) -> (Buffer, Vec<usize>) {
    if from.bits() > 8 {
        return map(values, len, from, to, convert);
    }
    let table: Vec<_> = (0..1 << from.bits()).map(convert).collect();
    map(values, len, from, to, |bits| table[bits as usize])
}

/// `len` elements in another type, and the indices of those that it cannot hold.
pub(crate) fn cast(values: &[u8], len: usize, from: DType, to: DType) -> (Buffer, Vec<usize>) {
    // The common pairs get loops with their types compiled in.
    macro_rules! specialized {
        ($($from:ident $to:ident),*) => {
            match (from, to) {
                $((DType::$from, DType::$to) => map(values, len, DType::$from, DType::$to, |bits| {
                    Number::decode(DType::$from, bits).encode(DType::$to)
                }),)*
                _ => map_by_table(values, len, from, to, |bits| Number::decode(from, bits).encode(to)),
            }
        };
    }
    specialized!(F64 F32, F32 F64, F32 F16, F32 BF16, F16 F32, BF16 F32)
}

/// Codes or operands as the `float32`s that they mean, after `look_up` if they have at most 8 bits.
pub(crate) fn singles(
    bytes: &[u8],
    len: usize,
    dtype: DType,
    look_up: impl Fn(f32) -> f32,
) -> Vec<f32> {
    /// Converts all the elements of a byte at once.
    fn by_bytes<const PER_BYTE: usize>(bytes: &[u8], numbers: &[f32]) -> Vec<f32> {
        let number = |byte: usize, k| numbers[bits::get(&[byte as u8], 8 / PER_BYTE, k) as usize];
        let table: [[f32; PER_BYTE]; 256] =
            std::array::from_fn(|byte| std::array::from_fn(|k| number(byte, k)));
        bytes.iter().map(|&byte| table[usize::from(byte)]).collect::<Vec<_>>().into_flattened()
    }
    let numbers = || Vec::from_iter((0..1 << dtype.bits()).map(|bits| look_up(dtype.single(bits))));
    let mut values = match dtype.bits() {
        2 => by_bytes::<4>(bytes, &numbers()),
        4 => by_bytes::<2>(bytes, &numbers()),
        8 => by_bytes::<1>(bytes, &numbers()),
        16 => bytemuck::pod_collect_to_vec(&cast(bytes, len, dtype, DType::F32).0),
        _ => bytemuck::pod_collect_to_vec(bytes),
    };
    values.truncate(len);
    values
}
