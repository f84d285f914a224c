use std::path::PathBuf;

use binsparse::{Inspection, Result};

use crate::{
    options::{Input, Views},
    picture, signals, terminal,
};

/// Show the shape after each step, the stored arrays, and how the tensor would be loaded
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  binsparse inspect matrix.bsp.h5\n  binsparse inspect matrix.bsp.h5 --permute 1,0 --json\n  binsparse inspect matrix.bsp.h5 --spy pattern.png"
)]
pub struct Inspect {
    #[command(flatten)]
    input: Input,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Draw the stored pattern, and say what its colours mean
    #[arg(long, value_name = "OUT.png")]
    spy: Option<PathBuf>,
    #[command(flatten)]
    views: Views,
}

impl Inspect {
    pub fn run(&self) -> Result<()> {
        let inspection =
            Inspection::of_file(&self.input.file, &self.input.options(), &self.views.0)?;
        if let Some(path) = &self.spy {
            terminal::with_progress("drawing", || {
                let tensor = self.views.apply(self.input.open()?)?;
                signals::defer();
                picture::write(&tensor, path)
            })?;
        }
        if self.json {
            terminal::print_json(&inspection)?
        } else {
            terminal::print(inspection)?
        }
        if let Some(path) = &self.spy {
            terminal::message(format_args!("\nThe colours in {path:?}:\n{}", picture::LEGEND));
        }
        Ok(())
    }
}
