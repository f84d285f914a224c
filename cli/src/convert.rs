use std::path::{Path, PathBuf};

use binsparse::{EncodeOptions, Error, Format, Result, Stamp, StoreOptions, Tensor, WriteOptions};

use crate::{
    options::{Values, Views},
    terminal,
};

/// Store a tensor in another container or layout, without making it dense
#[derive(clap::Args)]
#[command(
    mut_arg("block", |block| block.help(
        "The elements along the last stored dimensions that share a scale, such as 1,32 [default: all]"
    )),
    after_help = "\
Examples:
  binsparse convert scipy_bsr.npz matrix.bsp.h5
  binsparse convert matrix.mtx.gz matrix.bsp.h5 --format CSR --compress 4
  binsparse convert tensor.npy tensor.zarr --permute 2,0,1 --format gcxs:0,2
  binsparse convert weights.npy weights.h5 --format bsr:32x32 --quantize q4s --block 32
  binsparse convert layer.npz model.h5 --group layers/0
  binsparse convert unsorted.h5 unsorted.h5 --repair"
)]
pub struct Convert {
    /// A binsparse container, or a SciPy, PyData/Sparse, Matrix Market or NumPy file
    #[arg(value_name = "IN")]
    input: PathBuf,
    /// .h5, .hdf5, .npz, .zarr, .bspnpy, .json, .mtx or .mtx.gz; it may be IN
    #[arg(value_name = "OUT")]
    output: PathBuf,
    /// A name such as CSR, bsr:RxC, gcxs:AXES, or DESCRIPTOR.json for its levels, reshaping keys
    /// and index types [default: keep the layout]
    #[arg(long, value_parser = FormatChoice::parse)]
    format: Option<FormatChoice>,
    /// The tensor's group in IN and in OUT, where they are HDF5 or Zarr; other groups are kept
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    /// Another group for OUT; / is the root
    #[arg(long, value_name = "NAME")]
    out_group: Option<String>,
    /// The deflate level of an HDF5, NPZ or Zarr output, from 0 to 9
    #[arg(long, value_name = "LEVEL", value_parser = clap::value_parser!(u8).range(..=9))]
    compress: Option<u8>,
    /// Leave stored values that equal the fill out of sparse levels
    #[arg(long)]
    drop_zeros: bool,
    /// Sort unsorted indices and sum duplicates
    #[arg(long)]
    repair: bool,
    /// Write the version as 0.1, which Finch.jl needs
    #[arg(long, value_name = "0.1")]
    stamp: Option<Stamp>,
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

fn has_extension(path: &Path, known: &[&str]) -> bool {
    path.extension().is_some_and(|found| known.iter().any(|name| found.eq_ignore_ascii_case(name)))
}

impl Convert {
    pub fn run(&self) -> Result<()> {
        let has_groups = has_extension(&self.output, &["h5", "hdf5", "zarr"]);
        let shared_group = self.group.clone().filter(|_| has_groups && self.out_group.is_none());
        let group = self.out_group.clone().or(shared_group.clone());
        let store = StoreOptions {
            container: WriteOptions { group, compress: self.compress },
            stamp: self.stamp.clone().unwrap_or_default(),
            progress: None,
        };
        store.check(&self.output)?;
        let encode = EncodeOptions {
            format: self.format.as_ref().map(FormatChoice::read).transpose()?,
            drop_zeros: self.drop_zeros,
            quantize: self.values.scheme(),
        };
        terminal::with_progress("converting", |progress| {
            let mut tensor = self.views.apply(self.open(shared_group.is_some())?)?;
            if self.repair {
                tensor = tensor.repaired()?;
            }
            if let Some(dtype) = self.values.dtype {
                tensor = tensor.astype(dtype)?;
            }
            let store = StoreOptions { progress: Some(progress), ..store };
            tensor.encode(&encode)?.save(&self.output, &store)
        })
    }

    /// A group that serves the output need not exist in an input whose only tensor is at the root.
    fn open(&self, group_serves_output: bool) -> Result<Tensor> {
        let opened = binsparse::open_group(&self.input, self.group.as_deref());
        match &opened {
            _ if !group_serves_output => opened,
            // Only HDF5 and Zarr have groups.
            Err(Error::Request(_)) => binsparse::open(&self.input),
            Err(Error::Invalid(faults))
                if faults.iter().any(|fault| fault.groups() == ["/"])
                    && let Ok(root) = binsparse::open(&self.input) =>
            {
                terminal::message("note: the input has no tensor in that group; taking its root's");
                Ok(root)
            }
            _ => opened,
        }
    }
}
