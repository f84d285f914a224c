use std::path::PathBuf;

use binsparse::{Error, Result};
use serde_json::json;

use crate::{Status, options::Location, terminal};

/// Check descriptors and all their arrays
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  binsparse validate descriptor.json\n  binsparse validate --strict --json *.bsp.h5"
)]
pub struct Validate {
    /// Containers, models, or JSON descriptors
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    location: Location,
    /// Fail on a dialect too
    #[arg(long)]
    strict: bool,
    /// Print a JSON list with one report for each file
    #[arg(long)]
    json: bool,
}

impl Validate {
    pub fn run(&self) -> Result<Status> {
        let (mut worst, mut reports) = (Status::Fine, Vec::new());
        for file in &self.files {
            let result =
                terminal::with_progress("validating", || self.location.options()?.validate(file));
            let (status, diagnostics, failure) = match &result {
                Ok(valid) if self.strict && !valid.warnings.is_empty() => {
                    (Status::Refused, &valid.warnings, None)
                }
                Ok(valid) => (Status::Fine, &valid.warnings, None),
                Err(Error::Invalid(diagnostics)) => (Status::Refused, diagnostics, None),
                Err(error) => (error.into(), &Default::default(), Some(error)),
            };
            worst = worst.max(status);
            let has_arrays = result.as_ref().ok().map(|valid| valid.has_arrays);
            let tensors = result.as_ref().map_or(0, |valid| valid.tensors);
            let name = file.to_string_lossy();
            if self.json {
                let (valid, error) = (status == Status::Fine, failure.map(Error::to_string));
                reports.push(json!({"file": name, "valid": valid, "has_arrays": has_arrays, "diagnostics": diagnostics, "error": error}));
                continue;
            }
            if !diagnostics.is_empty() {
                terminal::message(Error::Invalid(diagnostics.clone()).describe(
                    |name| match name {
                        "repair" => "convert --repair".into(),
                        name => terminal::flag(name),
                    },
                ));
            }
            let name = name.escape_debug();
            match (status, has_arrays) {
                _ if let Some(error) = failure => terminal::report(error),
                (Status::Fine, Some(false)) => terminal::print(format_args!(
                    "{name}: valid descriptor; it has no arrays to check"
                ))?,
                (Status::Fine, _) if tensors > 1 => {
                    terminal::print(format_args!("{name}: valid, all {tensors} tensors"))?
                }
                (Status::Fine, _) => terminal::print(format_args!("{name}: valid"))?,
                (_, Some(_)) => terminal::message(format_args!("{name}: invalid with --strict")),
                (_, None) => terminal::message(format_args!("{name}: invalid")),
            }
        }
        if self.json {
            terminal::print_json(&reports)?;
        }
        Ok(worst)
    }
}
