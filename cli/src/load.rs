use std::path::{Path, PathBuf};

use binsparse::{Dense, Formula, Result, SaveOptions, Tensor, human_size};

use crate::{
    options::{DEVICE_HELP, Input, Views, device_name, of_output, parse_device},
    signals, terminal,
    values::Values,
};

/// Make a tensor dense
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  binsparse load matrix.bsp.h5 --device gpu -o dense.npy
  binsparse load matrix.bsp.h5 --slice 0:4,: --dtype float16
  binsparse load weights.bsp.h5 --quantize q4s --block 32 -o packed.h5")]
pub struct Load {
    #[command(flatten)]
    input: Input,
    /// .npy for plain values; .safetensors or a container to keep codes packed [default: print a summary]
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
    /// The tensor's name in an HDF5, Zarr, safetensors or GGUF output; others are kept, and / is the root
    #[arg(long, value_name = "NAME", requires = "output")]
    out_group: Option<String>,
    #[arg(long, default_value = "auto", value_parser = parse_device, help = DEVICE_HELP)]
    device: binsparse::DeviceName,
    #[command(flatten)]
    views: Views,
    #[command(flatten)]
    values: Values,
}

impl Load {
    pub fn run(&self) -> Result<()> {
        match &self.output {
            Some(path) => self.save(path)?,
            None => self.summarize()?,
        }
        self.values.report();
        Ok(())
    }

    fn save(&self, path: &Path) -> Result<()> {
        let mut options = SaveOptions::new();
        options.group = self.out_group.clone();
        options.check_dense(path).map_err(of_output)?;
        terminal::with_progress("loading", || {
            let (tensor, device) = (self.tensor()?, self.device.start()?);
            signals::defer();
            tensor.save_dense(path, &options.with_device(device)).map_err(of_output)
        })
    }

    fn tensor(&self) -> Result<Tensor> {
        self.values.apply("", self.views.apply(self.input.open()?)?)
    }

    fn summarize(&self) -> Result<()> {
        let (dense, device) = terminal::with_progress("loading", || {
            let (tensor, device) = (self.tensor()?, self.device.start()?);
            Ok((tensor.to_dense(&device)?, device))
        })?;
        let operands = dense.formula.iter().flat_map(Formula::operands).map(|(role, grid)| {
            format!("{} {} in blocks of {:?}", grid.dtype, role.name(), grid.block)
        });
        let tables = dense.formula.iter().flat_map(Formula::tables);
        let tables = tables.map(|(role, _)| format!("a table for the {}", role.name()));
        let parts = Vec::from_iter(operands.chain(tables)).join(" and ");
        let with = if parts.is_empty() { "" } else { " with " };
        let size = human_size(dense.bytes() as u128);
        let (shape, dtype, device) = (&dense.shape, dense.element_type, device_name(&device));
        terminal::print(format_args!(
            "{shape:?} {dtype}{with}{parts}, {size}, loaded on {device}"
        ))?;
        terminal::print(corners(&dense, &mut Vec::new()))
    }
}

/// The first and last few elements along each axis after those in `coordinates`, as nested lists.
fn corners(dense: &Dense, coordinates: &mut Vec<u64>) -> String {
    let Some(&extent) = dense.shape.get(coordinates.len()) else {
        return format!("{:>11}", dense.value(coordinates).map(short).unwrap_or_default());
    };
    let inner_axes = dense.shape.len() - coordinates.len() - 1;
    let (head, tail) = match inner_axes {
        0 | 1 => (3, 3),
        2 | 3 => (1, 1),
        _ => (1, 0),
    };
    let mut items = Vec::new();
    for index in (0..extent.min(head)).chain(extent.saturating_sub(tail).max(head)..extent) {
        coordinates.push(index);
        items.push(corners(dense, coordinates));
        coordinates.pop();
    }
    if extent > head + tail {
        items.insert(head as usize, "...".into());
    }
    let separator = if inner_axes == 0 {
        " ".into()
    } else {
        format!("\n{}", " ".repeat(coordinates.len() + 1))
    };
    format!("[{}]", items.join(&separator))
}

/// At most five significant digits of a float.
fn short(number: binsparse::Number) -> String {
    use binsparse::Number::{Complex, Real};
    let round = |x: f64| format!("{x:.4e}").parse().unwrap_or(x);
    match number {
        Real(x) => Real(round(x)).to_string(),
        Complex(x, y) => Complex(round(x), round(y)).to_string(),
        integer => integer.to_string(),
    }
}
