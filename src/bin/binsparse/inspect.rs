use binsparse::{Inspection, Result};

use crate::{
    options::{Input, Views},
    terminal,
};

/// Show the shape after each step, the sizes, and how the tensor would be loaded
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  binsparse inspect matrix.bsp.h5\n  binsparse inspect matrix.bsp.h5 --permute 1,0 --json"
)]
pub struct Inspect {
    #[command(flatten)]
    input: Input,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    views: Views,
}

impl Inspect {
    pub fn run(&self) -> Result<()> {
        let inspection =
            Inspection::of_file(&self.input.file, self.input.group.as_deref(), &self.views.0)?;
        if self.json { terminal::print_json(&inspection) } else { terminal::print(inspection) }
    }
}
