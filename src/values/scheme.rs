//! How a tensor is to be quantized.

use std::{fmt, str::FromStr};

use crate::{DType, Error, Result};

macro_rules! codes {
    ($($variant:ident $name:literal $dtype:ident $low:literal $high:literal,)*) => {
        /// The type and range of a scheme's codes.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Codes {
            $(#[doc = concat!("`", $name, "`: from ", $low, " to ", $high, ".")] $variant,)*
        }

        impl Codes {
            /// Every kind of codes.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name that the command takes.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// The type of a code.
            pub const fn dtype(self) -> DType {
                match self { $(Self::$variant => DType::$dtype,)* }
            }

            /// The least and the greatest code.
            pub const fn range(self) -> (i32, i32) {
                match self { $(Self::$variant => ($low, $high),)* }
            }
        }
    };
}

codes! {
    Q8S "q8s" I8 -127 127,
    Q8F "q8f" I8 -128 127,
    Q4S "q4s" I4 -7 7,
    Q4F "q4f" I4 -8 7,
    Q2S "q2s" I2 -1 1,
    Q2F "q2f" I2 -2 1,
    E2M1 "e2m1" F4E2M1 -6 6,
    E4M3 "e4m3" F8E4M3 -448 448,
    E5M2 "e5m2" F8E5M2 -57344 57344,
}

impl fmt::Display for Codes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Codes {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.iter().copied().find(|codes| codes.name().eq_ignore_ascii_case(name)).ok_or_else(
            || {
                let names: Vec<_> = Self::ALL.iter().map(|codes| codes.name()).collect();
                Error::request(format!(
                    "{name:?} is not a scheme; the schemes are {}",
                    names.join(", ")
                ))
            },
        )
    }
}

/// Codes, and the blocks of elements that share a scale.
///
/// A block's scale is `2 * max|x| / (high - low)`, rounded up to its type, and a code is the
/// nearest one to `x / scale`, with ties to even.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Scheme {
    /// The codes.
    pub codes: Codes,
    /// The extents of a block along the last axes, or `None` for one scale in all.
    pub block: Option<Vec<u64>>,
    /// The type of the scales, one of [`DType::SCALES`].
    pub scale_type: DType,
}

impl Scheme {
    /// One `float32` scale for the whole tensor.
    pub fn new(codes: Codes) -> Self {
        Self { codes, block: None, scale_type: DType::F32 }
    }

    /// One scale for each block, whose extents are aligned to the last axes.
    pub fn with_block(self, block: impl IntoIterator<Item = u64>) -> Self {
        Self { block: Some(block.into_iter().collect()), ..self }
    }

    /// Scales of another type.
    pub fn with_scale_type(self, scale_type: DType) -> Self {
        Self { scale_type, ..self }
    }

    /// The block's extent along every axis of `shape`.
    pub(crate) fn block_for(&self, shape: &[u64]) -> Result<Vec<u64>> {
        if !DType::SCALES.contains(&self.scale_type) {
            let names: Vec<_> = DType::SCALES.iter().map(|dtype| dtype.name()).collect();
            return Err(Error::request(format!(
                "scales cannot be {}; they can be {}",
                self.scale_type,
                names.join(", ")
            )));
        }
        let Some(block) = &self.block else {
            return Ok(shape.iter().map(|&extent| extent.max(1)).collect());
        };
        match shape.len().checked_sub(block.len()) {
            _ if block.contains(&0) => {
                Err(Error::request(format!("the block {block:?} has an extent of 0")))
            }
            None => Err(Error::request(format!(
                "the block {block:?} has more axes than the shape {shape:?}"
            ))),
            Some(missing) => {
                let block = std::iter::repeat_n(&1, missing).chain(block);
                Ok(block.zip(shape).map(|(&block, &extent)| block.min(extent.max(1))).collect())
            }
        }
    }
}

pub(crate) fn not_finite() -> Error {
    Error::request("cannot quantize: a value is not finite (infinity or NaN)")
}

pub(crate) fn scale_out_of_range(scale_type: DType) -> Error {
    Error::request(format!(
        "cannot quantize: a scale is too large for {scale_type}; choose a wider scale type"
    ))
}
