//! Chooses a layout of Burn's that holds a quantized tensor exactly.

use binsparse::{DType, Error, Result};
use burn_backend::quantization::BlockSize;
use num_integer::gcd;

use crate::refuse;

pub struct Layout {
    /// The axis along which codes share a word.
    pub packed_axis: usize,
    /// `None` for one scale in all.
    pub block: Option<Vec<u8>>,
}

impl Layout {
    /// Burn reads whole words, with one scale for each. `coarsest` is the tensor's own block.
    pub fn choose(shape: &[u64], coarsest: &[u64], codes: DType) -> Result<Self> {
        let per_word = 32 / codes.bits() as u64;
        let fills_words = |axis: &usize| shape[*axis].is_multiple_of(per_word);
        let mut axes = (0..shape.len()).rev().filter(fills_words).peekable();
        if shape.contains(&0) {
            return Err(no_layout(shape, codes, "it has no elements"));
        }
        let Some(&innermost) = axes.peek() else {
            let why = format!("no extent is a multiple of the {per_word} codes in a word");
            return Err(no_layout(shape, codes, &why));
        };
        if coarsest == shape {
            return Ok(Self { packed_axis: innermost, block: None });
        }
        let blocked = |packed_axis| {
            let extent = |axis: usize| {
                // Burn's blocks divide the shape, and span only its last few axes.
                let spanned = shape.len() - axis <= BlockSize::MAX_DIMS;
                let whole = if spanned { gcd(shape[axis], coarsest[axis]) } else { 1 };
                let step = if axis == packed_axis { per_word } else { 1 };
                (1..=u8::MAX).rfind(|&extent| {
                    whole.is_multiple_of(extent.into()) && u64::from(extent).is_multiple_of(step)
                })
            };
            let block = (0..shape.len()).map(extent).collect::<Option<_>>()?;
            Some(Self { packed_axis, block: Some(block) })
        };
        axes.find_map(blocked).ok_or_else(|| {
            let why = format!(
                "the {per_word} codes in a word must share a scale along one of the last {} axes, \
                 and its scales change between blocks of {coarsest:?}",
                BlockSize::MAX_DIMS
            );
            no_layout(shape, codes, &why)
        })
    }
}

fn no_layout(shape: &[u64], codes: DType, why: &str) -> Error {
    refuse(format!(
        "no quantized layout of Burn's holds {codes} of shape {shape:?}: {why}; \
         `dequantize` it, or choose another view"
    ))
}
