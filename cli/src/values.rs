//! What the values become, after the view operations.

use std::{
    collections::BTreeMap,
    num::ParseIntError,
    sync::{Arc, Mutex, PoisonError},
};

use binsparse::{Codes, DType, Meter, Record, Result, Scheme, Tensor};

use crate::terminal;

#[derive(Clone, clap::Args)]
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
    meters: Arc<Mutex<BTreeMap<String, Measured>>>,
}

/// The shape of a tensor that is quantized, and its meter.
type Measured = (Vec<u64>, Meter);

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
    pub fn changes_any(&self) -> bool {
        self.dtype.is_some() || self.quantize.is_some()
    }

    /// Whether this tensor of a model stays as it is, unless it is asked for by name. Positions and
    /// masks would be rounded by a narrow float. Norms and biases are small, and nobody quantizes them.
    /// GGUF has no quantized type for rows that are not whole blocks, such as a convolution's.
    pub fn spares(&self, tensor: &Tensor, is_for_gguf: bool) -> bool {
        let is_quantizable = match *tensor.shape() {
            [_, .., row] => !is_for_gguf || row.is_multiple_of(Record::Q4_0.elements),
            _ => false,
        };
        let is_whole = !tensor.is_quantized() && tensor.dtype().is_whole();
        is_whole && !self.dtype.is_some_and(DType::is_whole)
            || self.quantize.is_some() && !is_quantizable
    }

    /// `name` tells the tensor from others in the report.
    pub fn apply(&self, name: &str, tensor: Tensor) -> Result<Tensor> {
        let Some(codes) = self.quantize else {
            return self.dtype.into_iter().try_fold(tensor, |tensor, dtype| tensor.astype(dtype));
        };
        let meter = Meter::new();
        let scheme = Scheme::new(codes).with_meter(&meter);
        let scheme = match &self.block {
            None => scheme,
            Some(Block::All) => scheme.with_one_scale(),
            Some(Block::Extents(extents)) => scheme.with_block(extents.clone()),
        };
        let measured = (tensor.shape().into(), meter);
        self.meters.lock().unwrap_or_else(PoisonError::into_inner).insert(name.into(), measured);
        tensor.quantize(self.scale_type.into_iter().fold(scheme, Scheme::with_scale_type))
    }

    /// Says what quantizing did, once the result is made.
    pub fn report(&self) {
        let meters = self.meters.lock().unwrap_or_else(PoisonError::into_inner);
        let percent = |(_, meter): &Measured| 100.0 * meter.relative_error();
        let worst = meters.iter().max_by(|a, b| percent(a.1).total_cmp(&percent(b.1)));
        let Some(codes) = self.quantize else { return };
        let Some((name, measured @ (shape, meter))) = worst else {
            return terminal::message(
                "note: nothing was quantized, as vectors, integers and what the output cannot pack \
                 are spared (--match)",
            );
        };
        let blocks = match meter.block() {
            None => return,
            Some(block) if block == *shape => "with one scale".into(),
            Some(block) => format!("in blocks of {block:?}"),
        };
        let (most, count) = (percent(measured), meters.len());
        let mean = meters.values().map(percent).sum::<f64>() / count as f64;
        terminal::message(match count {
            1 => format!("quantized to {codes} {blocks}; relative error {most:.2}%"),
            _ => format!(
                "quantized {count} tensors to {codes}; relative error {mean:.2}% on average, and \
                 at most {most:.2}%, for {name:?} {blocks}"
            ),
        });
    }
}
