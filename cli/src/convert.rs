use std::path::PathBuf;

use binsparse::{
    CheckpointPacking, Detail, Error, Format, Library, Result, SaveOptions, Stamp, Tensor, Tensors,
};

use crate::{
    options::{Input, Views, has_extension, of_output, unnamed},
    signals, terminal,
    values::Values,
};

/// Store a tensor, or all of a file's, in another container, layout or type
#[derive(clap::Args)]
#[command(
    mut_arg("file", |file| file.value_name("IN").index(1)),
    mut_arg("group", |group| group.help(
        "The one tensor to convert, by its name in IN and in OUT, which keeps its others [default: all]"
    )),
    after_help = "\
Examples:
  binsparse convert scipy_bsr.npz matrix.bsp.h5
  binsparse convert matrix.mtx.gz matrix.bsp.h5 --format CSR --compress 4
  binsparse convert tensor.npy tensor.zarr --permute 2,0,1 --format gcxs:0,2
  binsparse convert weights.npy weights.h5 --format bsr:32x32 --quantize q4_0
  binsparse convert layer.npz model.h5 --group layers/0
  binsparse convert model.gguf model.safetensors --dtype bfloat16
  binsparse convert awq/ shard0/ --match '*down_proj.weight' --slice :,:2752 --packing compressed-tensors
  binsparse convert unsorted.h5 unsorted.h5 --repair"
)]
pub struct Convert {
    #[command(flatten)]
    input: Input,
    /// .h5, .hdf5, .npz, .zarr, .bspnpy, .json, .safetensors, .gguf, .mtx, .mtx.gz, dense .npy, or a checkpoint's folder/; it may be IN
    #[arg(value_name = "OUT", index = 2)]
    output: PathBuf,
    /// A name such as CSR or dense, bsr:RxC, gcxs:AXES, or DESCRIPTOR.json for its levels, reshaping keys
    /// and index types [default: keep the layout]
    #[arg(long, value_parser = FormatChoice::parse)]
    format: Option<FormatChoice>,
    /// Write the .npz file that this library's load_npz reads: scipy or pydata
    #[arg(long = "as", value_name = "LIBRARY")]
    library: Option<Library>,
    /// Give the views, the format and the values' options only to the tensors whose whole name
    /// matches; the others pass through (repeatable)
    #[arg(long = "match", value_name = "GLOB")]
    matching: Vec<String>,
    /// Write a checkpoint's folder, with its layers packed for this tool: compressed-tensors
    #[arg(long, value_name = "TOOL")]
    packing: Option<CheckpointPacking>,
    /// Another group for OUT; / is the root
    #[arg(long, value_name = "NAME")]
    out_group: Option<String>,
    /// The deflate level of an HDF5, NPZ or Zarr output, from 0 to 9
    #[arg(long, value_name = "LEVEL", value_parser = clap::value_parser!(u8).range(..=9))]
    compress: Option<u8>,
    /// Leave stored values that equal the fill out of sparse levels
    #[arg(long)]
    drop_zeros: bool,
    /// Store a symmetric matrix in full, for readers that ignore `structure`
    #[arg(long)]
    both_triangles: bool,
    /// Write the version as 0.1, which Finch.jl needs
    #[arg(long, value_name = "0.1")]
    stamp: Option<Stamp>,
    /// Add a user's key to the descriptor, such as epoch=12 or 'source="lab 3"' (repeatable)
    #[arg(long = "key", value_name = "NAME=JSON", value_parser = user_key)]
    user_keys: Vec<(String, String)>,
    #[command(flatten)]
    views: Views,
    #[command(flatten)]
    values: Values,
}

#[derive(Clone)]
enum FormatChoice {
    Spelt(Format),
    File(PathBuf),
}

impl FormatChoice {
    fn parse(text: &str) -> Result<Self> {
        match has_extension(text.as_ref(), &["json"]) {
            true => Ok(Self::File(text.into())),
            false => text.parse().map(Self::Spelt),
        }
    }

    fn read(&self) -> Result<Format> {
        match self {
            Self::Spelt(format) => Ok(format.clone()),
            Self::File(path) => Format::of_file(path),
        }
    }
}

fn user_key(text: &str) -> Result<(String, String), &'static str> {
    let (name, json) = text.split_once('=').ok_or("it needs a name, = and a value")?;
    Ok((name.into(), json.into()))
}

/// Whether a file could not be opened as one tensor because it has several.
fn has_many(error: &Error) -> bool {
    matches!(error, Error::Invalid(faults) if faults.iter().any(|fault| fault.groups().len() > 1))
}

impl Convert {
    pub fn run(&self) -> Result<()> {
        let has_groups =
            has_extension(&self.output, &["h5", "hdf5", "zarr", "safetensors", "gguf"])
                || self.packing.is_some();
        let shared_group =
            self.input.location.group.clone().filter(|_| has_groups && self.out_group.is_none());
        let mut options = SaveOptions::new()
            .with_drop_zeros(self.drop_zeros)
            .with_both_triangles(self.both_triangles)
            .with_stamp(self.stamp.clone().unwrap_or_default());
        options.format = self.format.as_ref().map(FormatChoice::read).transpose()?;
        options.group = self.out_group.clone().or(shared_group.clone());
        options.compress = self.compress;
        options.library = self.library;
        options.user_keys = self.user_keys.clone();
        options.packing = self.packing;
        options.matching = self.matching.clone();
        options.check(&self.output).map_err(of_output)?;

        let names_one = options.group.is_some() || self.input.location.group.is_some();
        terminal::with_progress("converting", || {
            let tensor = if names_one || !options.holds_many(&self.output) {
                self.open(shared_group.is_some()).inspect_err(|error| {
                    if !names_one && has_many(error) {
                        terminal::message(
                            "note: the output holds one tensor; all of a file's go into \
                             .safetensors, .gguf, .h5, .zarr or .npz",
                        );
                    }
                })?
            } else {
                let all = self.input.open_all()?;
                let Some(tensor) = unnamed(&all).filter(|_| all.metadata().is_empty()) else {
                    return self.convert_all(all, &options);
                };
                tensor?
            };
            let tensor = self.values.apply("", self.views.apply(tensor)?)?;
            signals::defer();
            tensor.save(&self.output, &options).map_err(of_output)
        })?;
        self.values.report();
        Ok(())
    }

    fn convert_all(&self, mut all: Tensors, options: &SaveOptions) -> Result<()> {
        let is_unchosen = self.matching.is_empty() && all.len() > 1;
        // A tensor that nothing changes may be copied as it is, even if its type is not read.
        if self.values.changes_any() || !self.views.0.is_empty() {
            let (views, values) = (self.views.clone(), self.values.clone());
            let is_for_gguf = has_extension(&self.output, &["gguf"]);
            all = all.map(&self.matching, move |name, tensor| {
                let tensor = views.apply(tensor)?;
                let is_spared = is_unchosen && values.spares(&tensor, is_for_gguf);
                if is_spared { Ok(tensor) } else { values.apply(name, tensor) }
            })?;
        }
        signals::defer();
        all.save(&self.output, options).map_err(|error| match error.detail() {
            // What fits a model's matrices seldom fits all its tensors.
            Some(Detail::Shape { .. } | Detail::Axis { .. }) if is_unchosen => {
                error.with(Detail::Option { name: "matching" })
            }
            _ => error,
        })
    }

    /// A group that serves the output need not exist in an input whose only tensor is at the root.
    fn open(&self, group_serves_output: bool) -> Result<Tensor> {
        let opened = self.input.open();
        let open_root = || {
            let mut options = self.input.options()?;
            options.group = None;
            options.open(&self.input.file)
        };
        match &opened {
            _ if !group_serves_output => opened,
            // The input is of a kind that has no groups.
            Err(error) if error.detail() == Some(&Detail::Option { name: "group" }) => open_root(),
            Err(Error::Invalid(faults))
                if faults.iter().any(|fault| fault.groups() == ["/"])
                    && let Ok(root) = open_root() =>
            {
                terminal::message("note: the input has no tensor in that group; taking its root's");
                Ok(root)
            }
            _ => opened,
        }
    }
}
