//! What the values become, after the view operations.

use std::{num::ParseIntError, sync::OnceLock};

use binsparse::{Codes, DType, Meter, Result, Scheme, Tensor};

use crate::terminal;

#[derive(clap::Args)]
#[command(next_help_heading = "Values")]
pub struct Values {
    /// Convert the values to this type; one that is out of its range is an error
    #[arg(long, value_name = "TYPE", conflicts_with = "quantize")]
    dtype: Option<DType>,
    #[arg(long, value_name = "SCHEME", help = schemes())]
    quantize: Option<Codes>,
    /// The elements along the last axes that share a scale, such as 1,32, or `all` [default: a
    /// preset's own; else 32 for codes of 4 bits or fewer, where the layout can hold that; else all]
    #[arg(long, value_name = "EXTENTS", requires = "quantize", value_parser = Block::parse)]
    block: Option<Block>,
    /// float32, float16, bfloat16, float8_e4m3 or float8_e8m0 [default: a preset's own, or float32]
    #[arg(long, value_name = "TYPE", requires = "quantize")]
    scale_type: Option<DType>,
    #[arg(skip)]
    meter: Meter,
    /// The shape of the tensor that is quantized.
    #[arg(skip)]
    shape: OnceLock<Vec<u64>>,
}

fn schemes() -> String {
    let names: Vec<_> = Codes::ALL.iter().map(|codes| codes.name()).collect();
    format!("Quantize the values, and print the block and the error: {}", names.join(", "))
}

#[derive(Clone)]
enum Block {
    All,
    Extents(Vec<u64>),
}

impl Block {
    fn parse(text: &str) -> Result<Self, ParseIntError> {
        match text {
            "all" => Ok(Self::All),
            _ => text.split(',').map(str::parse).collect::<Result<_, _>>().map(Self::Extents),
        }
    }
}

impl Values {
    pub fn apply(&self, tensor: Tensor) -> Result<Tensor> {
        let Some(codes) = self.quantize else {
            return self.dtype.into_iter().try_fold(tensor, |tensor, dtype| tensor.astype(dtype));
        };
        let scheme = Scheme::new(codes).with_meter(&self.meter);
        let scheme = match &self.block {
            None => scheme,
            Some(Block::All) => scheme.with_one_scale(),
            Some(Block::Extents(extents)) => scheme.with_block(extents.clone()),
        };
        self.shape.get_or_init(|| tensor.shape().into());
        tensor.quantize(self.scale_type.into_iter().fold(scheme, Scheme::with_scale_type))
    }

    /// Says what quantizing did, once the result is made.
    pub fn report(&self) {
        let (Some(codes), Some(block)) = (self.quantize, self.meter.block()) else { return };
        let blocks = match self.shape.get() == Some(&block) {
            true => "with one scale".into(),
            false => format!("in blocks of {block:?}"),
        };
        let percent = 100.0 * self.meter.relative_error();
        terminal::message(format_args!(
            "quantized to {codes} {blocks}; relative error {percent:.2}%"
        ));
    }
}
