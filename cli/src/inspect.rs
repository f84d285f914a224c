use std::path::PathBuf;

use binsparse::{Error, Inspection, Listing, Result, Tensors, human_size};

use crate::{
    options::{Input, Views, unnamed},
    picture, signals, terminal,
};

/// List a file's tensors, or show one's shapes, its stored arrays, and how it would be loaded
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  binsparse inspect model.gguf\n  binsparse inspect matrix.bsp.h5\n  binsparse inspect matrix.bsp.h5 --permute 1,0 --json\n  binsparse inspect matrix.bsp.h5 --spy pattern.png"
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
        let of_file =
            || Inspection::of_file(&self.input.file, &self.input.options()?, &self.views.0);
        let wants_one =
            self.input.location.group.is_some() || self.spy.is_some() || !self.views.0.is_empty();
        let inspection = match (!wants_one).then(|| self.input.open_all()) {
            // A descriptor without arrays is no tensor to list.
            None | Some(Err(Error::Request(_))) => of_file()?,
            Some(all) => {
                let all = all?;
                let Some(tensor) = unnamed(&all) else { return self.list(&all) };
                tensor?.inspect()?
            }
        };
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

    fn list(&self, all: &Tensors) -> Result<()> {
        /// One long name should not push all the other lines apart.
        const WIDEST: usize = 100;
        let listings = all.list()?;
        if self.json {
            return terminal::print_json(&listings);
        }
        // A name comes from the file, and must not steer the terminal.
        let columns = |Listing { name, shape, packing, .. }: &Listing| {
            [
                name.escape_debug().to_string(),
                format!("{shape:?}"),
                packing.escape_debug().to_string(),
            ]
        };
        let rows = Vec::from_iter(listings.iter().map(columns));
        let [names, shapes, packings] = [0, 1, 2].map(|column| {
            rows.iter().map(|row| row[column].chars().count().min(WIDEST)).max().unwrap_or(0)
        });
        for ([name, shape, packing], Listing { bytes, error, .. }) in rows.iter().zip(&listings) {
            let size = human_size(*bytes);
            let why =
                error.as_ref().map(|why| format!("  ({})", why.replace(char::is_control, " ")));
            let why = why.unwrap_or_default();
            terminal::print(format_args!(
                "{name:names$}  {shape:shapes$}  {packing:packings$}  {size:>10}{why}"
            ))?;
        }
        let size = human_size(listings.iter().map(|listing| listing.bytes).sum());
        let plural = if listings.len() == 1 { "" } else { "s" };
        terminal::print(format_args!("{} tensor{plural}, {size}", listings.len()))
    }
}
