//! HDF5's types, and elements moved as bytes that need no alignment.

use bytemuck::{Pod, Zeroable};
use rust_hdf5::{
    ByteOrder, DatatypeMessage, H5Dataset, H5Type, format::messages::datatype::CompoundMember,
};

use crate::DType;

/// An element of `N` bytes, of the type whose discriminant is `TYPE`. The library converts
/// between an element's type and its dataset's, so the two must be the same.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Raw<const TYPE: usize, const N: usize>([u8; N]);

// SAFETY: it is an array of bytes.
unsafe impl<const TYPE: usize, const N: usize> Zeroable for Raw<TYPE, N> {}
// SAFETY: it is an array of bytes.
unsafe impl<const TYPE: usize, const N: usize> Pod for Raw<TYPE, N> {}

// SAFETY: it has no padding, any bits are valid, and its datatype is `N` bytes wide.
unsafe impl<const TYPE: usize, const N: usize> H5Type for Raw<TYPE, N> {
    fn hdf5_type() -> DatatypeMessage {
        let dtype = DType::ALL[TYPE];
        if !dtype.is_complex() {
            return datatype(dtype);
        }
        let part = |name: &str, offset| CompoundMember {
            name: name.into(),
            offset,
            datatype: datatype(dtype),
        };
        let members = vec![part("r", 0), part("i", N as u32 / 2)];
        DatatypeMessage::Compound { size: N as u32, members }
    }

    fn element_size() -> usize {
        N
    }
}

macro_rules! carriers {
    ($($dtype:ident $datatype:ident,)*) => {
        const CARRIERS: &[DType] = &[$(DType::$dtype),*];

        /// The little-endian datatype that holds `dtype`.
        pub(super) fn datatype(dtype: DType) -> DatatypeMessage {
            match dtype.carrier() {
                $(DType::$dtype => DatatypeMessage::$datatype(),)*
                other => unreachable!("{other} is no carrier"),
            }
        }

        /// Reads the box with this `start` and `count`, in the machine's byte order.
        pub(super) fn read(
            dataset: &H5Dataset,
            dtype: DType,
            [start, count]: [&[u64]; 2],
            out: &mut [u8],
        ) -> rust_hdf5::Result<()> {
            match dtype.carrier() {
                _ if dtype == DType::C64 => dataset.read_slice_into::<raw!(C64)>(
                    bytemuck::cast_slice_mut(out), start, count),
                _ if dtype == DType::C128 => dataset.read_slice_into::<raw!(C128)>(
                    bytemuck::cast_slice_mut(out), start, count),
                $(DType::$dtype => dataset.read_slice_into::<raw!($dtype)>(
                    bytemuck::cast_slice_mut(out), start, count),)*
                other => unreachable!("{other} is no carrier"),
            }
        }

        /// Writes elements of the carrier of `dtype`, from element `start` on.
        pub(super) fn write(
            dataset: &H5Dataset,
            dtype: DType,
            start: u64,
            bytes: &[u8],
        ) -> rust_hdf5::Result<()> {
            let count = [(bytes.len() / dtype.carrier().bytes(1)) as u64];
            match dtype.carrier() {
                $(DType::$dtype => dataset.write_slice::<raw!($dtype)>(
                    &[start], &count, bytemuck::cast_slice(bytes)),)*
                other => unreachable!("{other} is no carrier"),
            }
        }
    };
}

macro_rules! raw {
    ($dtype:ident) => { Raw<{ DType::$dtype as usize }, { DType::$dtype.bytes(1) }> };
}

carriers! {
    I8 i8_type,
    I16 i16_type,
    I32 i32_type,
    I64 i64_type,
    U8 u8_type,
    U16 u16_type,
    U32 u32_type,
    U64 u64_type,
    F16 f16_type,
    F32 f32_type,
    F64 f64_type,
}

/// The type of a dataset's elements, and whether they are big-endian.
pub(super) fn recognize(found: &DatatypeMessage) -> Option<(DType, bool)> {
    let mut little = found.clone();
    let order = match &mut little {
        DatatypeMessage::FixedPoint { byte_order, .. }
        | DatatypeMessage::FloatingPoint { byte_order, .. } => {
            std::mem::replace(byte_order, ByteOrder::LittleEndian)
        }
        DatatypeMessage::BitField { size: 1, .. } => return Some((DType::Bool, false)),
        DatatypeMessage::Enum { base, members } if base.element_size() == 1 => {
            let mut named: Vec<_> =
                members.iter().map(|m| (m.name.to_ascii_uppercase(), &m.value[..])).collect();
            named.sort();
            let boolean = named == [("FALSE".into(), &[0][..]), ("TRUE".into(), &[1][..])];
            return boolean.then_some((DType::Bool, false));
        }
        DatatypeMessage::Compound { size, members } => return complex(*size, members),
        _ => return None,
    };
    let dtype = CARRIERS.iter().find(|&&dtype| datatype(dtype) == little)?;
    (order != ByteOrder::Vax).then_some((*dtype, order == ByteOrder::BigEndian))
}

/// A record of a real part and then an imaginary one, as h5py and others store a complex number.
fn complex(size: u32, members: &[CompoundMember]) -> Option<(DType, bool)> {
    let [real, imaginary] = members else { return None };
    let names = [real, imaginary].map(|member| member.name.to_ascii_lowercase());
    let is_named = [["r", "i"], ["re", "im"], ["real", "imag"]].iter().any(|pair| names == *pair);
    let (part, big_endian) = recognize(&real.datatype)?;
    let dtype = [DType::C64, DType::C128].into_iter().find(|dtype| dtype.carrier() == part)?;
    let is_compact = [real.offset, imaginary.offset] == [0, size / 2]
        && size as usize == dtype.bytes(1)
        && real.datatype == imaginary.datatype;
    (is_named && is_compact).then_some((dtype, big_endian))
}

/// The library names a number by its size alone, which can be that of a type that we do read.
pub(super) fn name(found: &DatatypeMessage) -> String {
    match found {
        DatatypeMessage::FixedPoint { bit_precision, .. } => {
            format!("{found} with a precision of {bit_precision} bits")
        }
        DatatypeMessage::FloatingPoint { exponent_size, mantissa_size, .. } => {
            format!("{found} with {exponent_size} exponent and {mantissa_size} mantissa bits")
        }
        _ => found.to_string(),
    }
}
