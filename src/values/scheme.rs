//! How a tensor is to be quantized: the table of schemes, and the user's choices beside one.

use std::{fmt, str::FromStr};

use crate::{DType, Detail, Error, Integer, Meter, Result, layout::count};

/// All that the quantizers of both devices know of a scheme.
#[derive(Debug)]
pub(crate) struct Recipe {
    pub dtype: DType,
    /// The least and the greatest number that a code means.
    pub range: (i32, i32),
    /// What each code means, in rising order, or nothing if it means itself.
    pub table: &'static [f32],
    pub fit: Fit,
    /// Twice the number that a block's peak, or its span, is divided by to give its scale. The
    /// GPU's exact division needs the odd part of it to be below 256.
    pub twice_divisor: u32,
    pub rounding: Rounding,
    /// The block of a standard, along the last axis.
    pub block: Option<u64>,
    pub scale_type: DType,
}

/// What a block's scale comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fit {
    /// The largest magnitude.
    Magnitude,
    /// The value of that magnitude, negated. The peak then gets the least code, which has no
    /// positive counterpart and would otherwise be wasted half of the time.
    SignedPeak,
    /// The span from the least value, which becomes the offset, to the greatest.
    Span,
}

/// How a scale gets its type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rounding {
    /// So that no value is clamped.
    Up,
    Nearest,
    /// To a power of two.
    Down,
}

impl Recipe {
    /// CubeCL's and Burn's schemes: the range of the codes spans that of the values.
    const fn spanning(dtype: DType, low: i32, high: i32) -> Self {
        Self {
            dtype,
            range: (low, high),
            table: &[],
            fit: Fit::Magnitude,
            twice_divisor: (high - low) as u32,
            rounding: Rounding::Up,
            block: None,
            scale_type: DType::F32,
        }
    }

    /// Another tool's scheme, with its block and its type of scale.
    const fn preset(dtype: DType, low: i32, high: i32, block: u64, scale_type: DType) -> Self {
        let rounding = Rounding::Nearest;
        Self { block: Some(block), scale_type, rounding, ..Self::spanning(dtype, low, high) }
    }
}

/// QLoRA's NormalFloat: quantiles of the normal distribution, scaled to end at 1, with an exact 0.
#[rustfmt::skip]
const NORMAL_FLOAT: [f32; 16] = [
    -1.0, -0.696_192_8, -0.525_073_05, -0.394_917_5, -0.284_441_38, -0.184_773_43, -0.091_050_036, 0.0,
    0.079_580_3, 0.160_930_2, 0.246_112_3, 0.337_915_24, 0.440_709_83, 0.562_617, 0.722_956_84, 1.0,
];

macro_rules! schemes {
    ($($(#[$doc:meta])* $variant:ident $name:literal = $recipe:expr;)*) => {
        /// A scheme's codes, with the way in which they and their scales are chosen.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Codes {
            $(#[doc = concat!("`", $name, "`:")] $(#[$doc])* $variant,)*
        }

        impl Codes {
            /// Every kind of codes.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name that the command takes.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            pub(crate) const fn recipe(self) -> &'static Recipe {
                use DType::*;
                match self { $(Self::$variant => &const { $recipe },)* }
            }
        }
    };
}

schemes! {
    /// from -127 to 127.
    Q8S "q8s" = Recipe::spanning(I8, -127, 127);
    /// from -128 to 127.
    Q8F "q8f" = Recipe::spanning(I8, -128, 127);
    /// from -7 to 7.
    Q4S "q4s" = Recipe::spanning(I4, -7, 7);
    /// from -8 to 7.
    Q4F "q4f" = Recipe::spanning(I4, -8, 7);
    /// from -1 to 1.
    Q2S "q2s" = Recipe::spanning(I2, -1, 1);
    /// from -2 to 1.
    Q2F "q2f" = Recipe::spanning(I2, -2, 1);
    /// floats of 4 bits.
    E2M1 "e2m1" = Recipe::spanning(F4E2M1, -6, 6);
    /// floats of 8 bits, up to 448.
    E4M3 "e4m3" = Recipe::spanning(F8E4M3, -448, 448);
    /// floats of 8 bits, up to 57344.
    E5M2 "e5m2" = Recipe::spanning(F8E5M2, -57344, 57344);
    /// GGUF's 4 bits with a signed scale.
    Q4_0 "q4_0" = Recipe { fit: Fit::SignedPeak, twice_divisor: 16, ..Recipe::preset(I4, -8, 7, 32, F16) };
    /// GGUF's 4 bits with a scale and an offset.
    Q4_1 "q4_1" = Recipe { fit: Fit::Span, twice_divisor: 30, ..Recipe::preset(U4, 0, 15, 32, F16) };
    /// GGUF's 8 bits.
    Q8_0 "q8_0" = Recipe::preset(I8, -127, 127, 32, F16);
    /// OCP's floats of 4 bits, with a power of two for a scale.
    Mxfp4 "mxfp4" = Recipe { rounding: Rounding::Down, twice_divisor: 8, ..Recipe::preset(F4E2M1, -6, 6, 32, F8E8M0) };
    /// NVIDIA's floats of 4 bits, with scales of 8 bits and one scale of those.
    Nvfp4 "nvfp4" = Recipe::preset(F4E2M1, -6, 6, 16, F8E4M3);
    /// QLoRA's table of 16 values.
    Nf4 "nf4" = Recipe { table: &NORMAL_FLOAT, ..Recipe::preset(U4, -1, 1, 64, F32) };
}

impl Codes {
    /// The type of a code.
    pub const fn dtype(self) -> DType {
        self.recipe().dtype
    }

    /// The least and the greatest number that a code means.
    pub const fn range(self) -> (i32, i32) {
        self.recipe().range
    }
}

impl fmt::Display for Codes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Codes {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = Self::ALL.iter().copied().find(|codes| codes.name().eq_ignore_ascii_case(name));
        let names = Self::ALL.iter().map(|codes| codes.name());
        known.ok_or_else(|| Error::unknown_name("scheme", name, names))
    }
}

/// Codes, the blocks of elements that share a scale, and the type of the scales.
#[derive(Clone, Debug)]
pub struct Scheme {
    pub(crate) codes: Codes,
    pub(crate) block: Block,
    pub(crate) scale_type: DType,
    pub(crate) meter: Option<Meter>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Block {
    /// As many elements as suit narrow codes, within what the layout stores together.
    Fitted,
    /// A preset's own number of elements.
    Standard(u64),
    All,
    /// Aligned to the last axes.
    Extents(Vec<u64>),
}

/// One scale for a whole layer would round most of it to zero in this many bits or fewer.
const NARROW_BITS: usize = 4;

/// The elements that narrow codes share a scale among by default, as in GGUF and in OCP's formats.
const FITTED_ELEMENTS: u64 = 32;

impl Scheme {
    /// These codes, with the defaults. A preset has its standard's block and type of scale. The
    /// others have `float32` scales: one for every 32 elements if the codes have 4 bits or fewer
    /// and the layout can hold blocks, and otherwise one in all.
    pub fn new(codes: Codes) -> Self {
        let Recipe { block, scale_type, dtype, .. } = *codes.recipe();
        let block = match block {
            Some(standard) => Block::Standard(standard),
            None if dtype.bits() <= NARROW_BITS => Block::Fitted,
            None => Block::All,
        };
        Self { codes, block, scale_type, meter: None }
    }

    /// One scale for each block of the logical tensor. The extents are aligned to the last axes.
    pub fn with_block(self, block: impl IntoIterator<Item: Integer>) -> Self {
        // A negative extent is refused with those of 0.
        let extents = block.into_iter().map(|extent| extent.to_extent().unwrap_or(0));
        Self { block: Block::Extents(extents.collect()), ..self }
    }

    /// One scale for the whole tensor.
    pub fn with_one_scale(self) -> Self {
        Self { block: Block::All, ..self }
    }

    /// Scales of another type, one of [`DType::SCALES`]. If its range is too narrow for the tensor,
    /// the scales get a `float32` scale of their own.
    pub fn with_scale_type(self, scale_type: DType) -> Self {
        Self { scale_type, ..self }
    }

    /// Has `meter` told of the block and the error whenever the codes are computed.
    pub fn with_meter(self, meter: &Meter) -> Self {
        Self { meter: Some(meter.clone()), ..self }
    }

    /// The codes.
    pub fn codes(&self) -> Codes {
        self.codes
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Self { codes, scale_type, .. } = self;
        let allowed = |&dtype: &DType| match codes.recipe().rounding {
            Rounding::Up => true,
            Rounding::Nearest => dtype != DType::F8E8M0,
            Rounding::Down => dtype == DType::F8E8M0,
        };
        let allowed: Vec<DType> = DType::SCALES.iter().copied().filter(allowed).collect();
        if allowed.contains(scale_type) {
            return Ok(());
        }
        let names = Vec::from_iter(allowed.iter().map(|dtype| dtype.name())).join(", ");
        let why = format!("the scales of {codes} cannot be {scale_type}; they can be {names}");
        Err(Error::request(why).with(Detail::Option { name: "scale_type" }))
    }

    /// The block's extent along every axis of `shape`, for a layout that stores `together` as one
    /// dense block.
    pub(crate) fn block_for(&self, shape: &[u64], together: &[u64]) -> Result<Vec<u64>> {
        let all = || shape.iter().map(|&extent| extent.max(1)).collect();
        let refuse = |why| Err(Error::request(why).with(Detail::Option { name: "block" }));
        let aligned = |block: &[u64]| {
            let block = std::iter::repeat_n(&1, shape.len() - block.len()).chain(block);
            Ok(block.zip(shape).map(|(&block, &extent)| block.min(extent.max(1))).collect())
        };
        match &self.block {
            Block::All => Ok(all()),
            Block::Fitted if count(together) == 1 => Ok(all()),
            Block::Fitted => Ok(fitted(shape, together, FITTED_ELEMENTS)),
            // A preset's block has one axis, which a scalar lacks.
            _ if shape.is_empty() && self.codes.recipe().block.is_some() => Ok(all()),
            &Block::Standard(elements) => match shape {
                // Along its last axis alone, a 1 x 1 convolution would get a scale for each weight.
                &[_, _, .., last] if last < elements && count(together) > 1 => {
                    Ok(fitted(shape, together, elements))
                }
                _ => aligned(&[elements]),
            },
            Block::Extents(block) if block.contains(&0) => {
                refuse(format!("the block {block:?} has an extent below 1"))
            }
            Block::Extents(block) if block.len() > shape.len() => {
                refuse(format!("the block {block:?} has more axes than the shape {shape:?}"))
            }
            Block::Extents(block) => aligned(block),
        }
    }
}

/// Up to so many `elements` from the last axis outward, in a block that divides `together` or spans
/// its axis. For 32 that is `[1, 32]` in a dense matrix, and `[2, 16]` in stored blocks of 16 x 16.
fn fitted(shape: &[u64], together: &[u64], elements: u64) -> Vec<u64> {
    let (mut block, mut room) = (vec![1; shape.len()], elements);
    for axis in (0..shape.len()).rev() {
        let fits =
            |&extent: &u64| together[axis] >= shape[axis] || together[axis].is_multiple_of(extent);
        block[axis] = (1..=room.min(together[axis])).rfind(fits).unwrap_or(1);
        // A large stored block with no small factor, such as 37, is better whole than in single elements.
        if block[axis] == 1 && room == elements {
            block[axis] = together[axis].max(1);
        }
        room = (room / block[axis]).max(1);
    }
    block
}

pub(crate) fn not_finite() -> Error {
    Error::request("cannot quantize: a value is not finite (infinity or NaN)")
}
