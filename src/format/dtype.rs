//! The element types of the format.

use std::{fmt, str::FromStr};

use crate::Error;

macro_rules! dtypes {
    ($($(#[$doc:meta])* $variant:ident $name:literal $bits:literal,)*) => {
        /// The type of one element.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`", $name, "`")] $(#[$doc])* $variant,)*
        }

        impl DType {
            /// Every type.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name that a descriptor gives the type.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// The width of one element, from 1 to 128.
            pub const fn bits(self) -> usize {
                match self { $(Self::$variant => $bits,)* }
            }
        }
    };
}

dtypes! {
    Bool "bint8" 8,
    I8 "int8" 8,
    I16 "int16" 16,
    I32 "int32" 32,
    I64 "int64" 64,
    U8 "uint8" 8,
    U16 "uint16" 16,
    U32 "uint32" 32,
    U64 "uint64" 64,
    F16 "float16" 16,
    BF16 "bfloat16" 16,
    F32 "float32" 32,
    F64 "float64" 64,
    C64 "complex[float32]" 64,
    C128 "complex[float64]" 128,
    F8E4M3 "float8_e4m3" 8,
    F8E5M2 "float8_e5m2" 8,
    /// (for scales only)
    F8E8M0 "float8_e8m0" 8,
    I4 "packed[int4]" 4,
    U4 "packed[uint4]" 4,
    I2 "packed[int2]" 2,
    U2 "packed[uint2]" 2,
    F4E2M1 "packed[float4_e2m1]" 4,
    /// (for codes and operands only)
    I1 "packed[int1]" 1,
    /// (for codes and operands only)
    U1 "packed[uint1]" 1,
    /// (for codes and operands only)
    I3 "packed[int3]" 3,
    /// (for codes and operands only)
    U3 "packed[uint3]" 3,
    /// (for codes and operands only)
    I5 "packed[int5]" 5,
    /// (for codes and operands only)
    U5 "packed[uint5]" 5,
    /// (for codes and operands only)
    I6 "packed[int6]" 6,
    /// (for codes and operands only)
    U6 "packed[uint6]" 6,
    /// (for codes and operands only)
    I7 "packed[int7]" 7,
    /// (for codes and operands only)
    U7 "packed[uint7]" 7,
}

impl DType {
    /// The types that [`Scheme`](crate::Scheme) can give its scales.
    pub const SCALES: &[Self] = &[Self::F32, Self::F16, Self::BF16, Self::F8E4M3, Self::F8E8M0];

    /// Whether the codes of a quantized tensor can have this type.
    pub const fn is_code(self) -> bool {
        self.bits() <= 8 && !matches!(self, Self::Bool | Self::F8E8M0)
    }

    /// Whether zeros, scales and offsets can have this type.
    pub const fn is_operand(self) -> bool {
        self.is_code() || matches!(self, Self::F32 | Self::F16 | Self::BF16 | Self::F8E8M0)
    }

    /// Whether the values of a tensor that is not quantized can have this type.
    pub const fn is_value(self) -> bool {
        !matches!(self, Self::F8E8M0) && self.lane().bits() == self.bits()
    }

    /// The type that elements are moved in: the narrowest of 2, 4 and 8 bits that holds a code of
    /// another width, so that none lies across two bytes. Other types are their own.
    pub const fn lane(self) -> Self {
        match self {
            Self::I1 => Self::I2,
            Self::U1 => Self::U2,
            Self::I3 => Self::I4,
            Self::U3 => Self::U4,
            Self::I5 | Self::I6 | Self::I7 => Self::I8,
            Self::U5 | Self::U6 | Self::U7 => Self::U8,
            _ => self,
        }
    }

    /// Whether several elements share a byte.
    pub const fn is_packed(self) -> bool {
        self.bits() < 8
    }

    /// Whether this is a signed integer, packed or not.
    pub const fn is_signed_integer(self) -> bool {
        matches!(self.lane(), Self::I8 | Self::I16 | Self::I32 | Self::I64 | Self::I4 | Self::I2)
    }

    /// Whether this is an unsigned integer, packed or not.
    pub const fn is_unsigned_integer(self) -> bool {
        matches!(self.lane(), Self::U8 | Self::U16 | Self::U32 | Self::U64 | Self::U4 | Self::U2)
    }

    /// Whether pointers and indices can have this type.
    pub const fn is_index(self) -> bool {
        (self.is_signed_integer() || self.is_unsigned_integer()) && !self.is_packed()
    }

    /// Whether an element has a real and an imaginary part.
    pub const fn is_complex(self) -> bool {
        matches!(self, Self::C64 | Self::C128)
    }

    /// Whether this type of indices has that number. The bits of a negative one do not count as it.
    pub(crate) fn holds_index(self, number: u64) -> bool {
        u128::from(number) >> (self.bits() - usize::from(self.is_signed_integer())) == 0
    }

    /// Whether it has only whole numbers: an integer or the boolean.
    pub const fn is_whole(self) -> bool {
        self.is_signed_integer() || self.is_unsigned_integer() || matches!(self, Self::Bool)
    }

    /// The type of the array that holds such elements in a container.
    pub const fn carrier(self) -> Self {
        match self {
            Self::C64 => Self::F32,
            Self::C128 => Self::F64,
            Self::BF16 => Self::U16,
            Self::I8 => Self::I8,
            _ if self.bits() <= 8 => Self::U8,
            _ => self,
        }
    }

    /// The narrowest type of NumPy's that holds every value of this one.
    pub const fn numpy(self) -> Self {
        match self.lane() {
            Self::I4 | Self::I2 => Self::I8,
            Self::U4 | Self::U2 => Self::U8,
            Self::BF16 | Self::F8E4M3 | Self::F8E5M2 | Self::F8E8M0 | Self::F4E2M1 => Self::F32,
            other => other,
        }
    }

    /// The 32-bit words that one element is moved in.
    pub(crate) const fn words(self) -> u64 {
        self.bits().div_ceil(32) as u64
    }

    /// The bytes that `count` elements take, or `None` past 64 bits.
    pub fn checked_bytes(self, count: u64) -> Option<u64> {
        u64::try_from((u128::from(count) * self.bits() as u128).div_ceil(8)).ok()
    }

    /// The bytes of `count` elements that are known to fit in memory.
    pub(crate) const fn bytes(self, count: usize) -> usize {
        (count * self.bits()).div_ceil(8)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    /// Takes a descriptor's names, NumPy's, PyTorch's, and `int4` for `packed[int4]`.
    fn from_str(name: &str) -> Result<Self, Error> {
        let packed = format!("packed[{name}]");
        let wanted = match name {
            "bool" => "bint8",
            "complex64" => "complex[float32]",
            "complex128" => "complex[float64]",
            "bf16" => "bfloat16",
            "f16" | "fp16" => "float16",
            "f32" | "fp32" => "float32",
            "f64" | "fp64" => "float64",
            "float8_e4m3fn" => "float8_e4m3",
            "float8_e8m0fnu" => "float8_e8m0",
            "float4_e2m1fn" => "packed[float4_e2m1]",
            name => name,
        };
        let known = Self::ALL.iter().find(|dtype| [wanted, &packed].contains(&dtype.name()));
        let names = Self::ALL.iter().map(|dtype| dtype.name());
        known.copied().ok_or_else(|| Error::unknown_name("type", name, names))
    }
}
