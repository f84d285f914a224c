//! The options that several commands share.

use std::{
    path::{Path, PathBuf},
    str::FromStr,
};

use binsparse::{Detail, Device, DeviceName, Error, OpenOptions, Result, Tensor, Tensors, ViewOp};
use clap::{Arg, ArgAction, ArgMatches, Args, FromArgMatches};

/// Where a file has its tensor.
#[derive(Args)]
pub struct Location {
    /// The one tensor to take from a file that has many: its group, in HDF5 and Zarr
    #[arg(long, visible_alias = "tensor", value_name = "NAME")]
    pub group: Option<String>,
    /// Take the parts of a checkpoint's packed layers as tensors, and GGUF's blocks as bytes
    #[arg(long)]
    raw: bool,
    /// Read a .zarr or .bspnpy directory whose files are symbolic links, as DVC makes them
    #[arg(long)]
    follow_links: bool,
    /// Read arrays that have no descriptor under this one
    #[arg(long, value_name = "FILE.json", value_parser = descriptor_text)]
    descriptor: Option<String>,
    /// The file's name for one of that descriptor's arrays, such as values=data
    #[arg(long = "array", value_name = "OURS=THEIRS", value_parser = array_names, requires = "descriptor")]
    arrays: Vec<(String, String)>,
}

fn descriptor_text(path: &str) -> std::io::Result<String> {
    /// More than the library takes, so that it can say so of a large file that was named by mistake.
    const MOST: u64 = 1 << 27;
    std::io::read_to_string(std::io::Read::take(std::fs::File::open(path)?, MOST))
}

fn array_names(text: &str) -> Result<(String, String), &'static str> {
    let (ours, theirs) = text.split_once('=').ok_or("it needs our name, = and the file's")?;
    Ok((ours.into(), theirs.into()))
}

impl Location {
    pub fn options(&self) -> Result<OpenOptions> {
        let mut options =
            OpenOptions::new().with_follow_links(self.follow_links).with_raw(self.raw);
        options.descriptor = self.descriptor.clone();
        for (ours, theirs) in &self.arrays {
            if options.arrays.insert(ours.clone(), theirs.clone()).is_some() {
                return Err(Error::request(format!("--array names {ours:?} more than once")));
            }
        }
        Ok(self.group.iter().fold(options, OpenOptions::with_group))
    }
}

/// A tensor in a file.
#[derive(Args)]
pub struct Input {
    /// A binsparse container, a checkpoint's folder, or a safetensors, GGUF, AnnData, 10x, SciPy, PyData/Sparse, Matrix Market, FROSTT or NumPy file
    pub file: PathBuf,
    #[command(flatten)]
    pub location: Location,
    /// Sort unsorted indices and sum duplicates, in memory
    #[arg(long)]
    repair: bool,
}

impl Input {
    pub fn options(&self) -> Result<OpenOptions> {
        Ok(self.location.options()?.with_repair(self.repair))
    }

    pub fn open(&self) -> Result<Tensor> {
        self.options()?.open(&self.file)
    }

    pub fn open_all(&self) -> Result<Tensors> {
        self.options()?.open_all(&self.file)
    }
}

/// The tensor of a file that has one, without a name.
pub fn unnamed(all: &Tensors) -> Option<Result<Tensor>> {
    all.names().eq(["/"]).then(|| all.get("/"))
}

/// For `map_err` around an output, whose group has a flag of its own.
pub fn of_output(error: Error) -> Error {
    match error.detail() {
        Some(Detail::Option { name: "group" }) => error.with(Detail::Option { name: "out_group" }),
        _ => error,
    }
}

pub fn has_extension(path: &Path, known: &[&str]) -> bool {
    path.extension().is_some_and(|found| known.iter().any(|name| found.eq_ignore_ascii_case(name)))
}

/// The view operations, in the order typed.
#[derive(Clone)]
pub struct Views(pub Vec<ViewOp>);

type Parse = fn(&str) -> Result<ViewOp, String>;

const VIEWS: [(&str, &str, &str, Parse); 6] = [
    ("reshape", "SHAPE", "A new shape, such as 8,-1", |text| list(text).map(ViewOp::Reshape)),
    ("permute", "AXES", "A new order of the axes, such as 2,0,1", |text| {
        list(text).map(ViewOp::Permute)
    }),
    ("slice", "RANGES", "Python's slices along the first axes, such as 0:4,:,::-2", |text| {
        list(text).map(ViewOp::Slice)
    }),
    ("take", "AXIS:I,J,K", "These positions along an axis, such as 0:7,2,2,-1", |text| {
        let (axis, indices) = text.split_once(':').ok_or("it needs an axis first, as in 0:7,2")?;
        let axis = axis.trim().parse().map_err(|error| format!("the axis: {error}"))?;
        Ok(ViewOp::Take { axis, indices: list(indices)? })
    }),
    ("flip", "AXES", "Axes to reverse, such as 0,-1", |text| list(text).map(ViewOp::Flip)),
    ("expand", "SHAPE", "A shape to broadcast to, such as 4,8,16", |text| {
        list(text).map(ViewOp::Expand)
    }),
];

fn list<T: FromStr<Err: ToString>>(text: &str) -> Result<Vec<T>, String> {
    let items = text.trim().split_terminator(',');
    items.map(|item| item.trim().parse().map_err(|error: T::Err| error.to_string())).collect()
}

impl Args for Views {
    fn augment_args(command: clap::Command) -> clap::Command {
        command.args(VIEWS.map(|(name, value, help, parse)| {
            let arg = Arg::new(name).long(name).value_name(value).help(help).value_parser(parse);
            arg.action(ArgAction::Append)
                .allow_hyphen_values(true)
                .help_heading("View operations (repeatable, applied in order)")
        }))
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Views {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |name| Some(matches.indices_of(name)?.zip(matches.get_many::<ViewOp>(name)?));
        let mut ops: Vec<_> = VIEWS.iter().filter_map(|(name, ..)| given(name)).flatten().collect();
        ops.sort_by_key(|&(index, _)| index);
        Ok(Self(ops.into_iter().map(|(_, op)| op.clone()).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|views| *self = views)
    }
}

impl Views {
    pub fn apply(&self, tensor: Tensor) -> Result<Tensor> {
        self.0.iter().try_fold(tensor, |view, op| view.view(op))
    }
}

pub const DEVICE_HELP: &str = "Where the work is done: cpu, cuda, cuda:N, wgpu (any adapter, a \
    software one too), or gpu for the best of those. auto is the CPU, which is the fastest way to a \
    result on the host";

pub fn parse_device(name: &str) -> Result<DeviceName> {
    if name == "auto" { Ok(DeviceName::Cpu) } else { name.parse() }
}

pub fn device_name(device: &Device) -> &str {
    match device {
        #[cfg(feature = "cubecl")]
        Device::Gpu(gpu) => gpu.name(),
        _ => "the CPU",
    }
}
