use std::path::{Path, PathBuf};

use binsparse::ndarray::Dimension;
use binsparse::{
    DType, Dense, Descriptor, Device, Error, Format, Part, Result, SaveOptions, Stamp, StoredArray,
    Structure, Symmetry, Tensor,
};
use serde_json::{Map, Value};

/// The three programs that the official test suite runs
#[derive(clap::Subcommand)]
#[command(
    rename_all = "snake_case",
    after_help = "\
Examples:
  binsparse compliance npy_to_binsparse tensor.npy pattern.npy fill.npy header.json out.h5
  binsparse compliance binsparse_to_npy in.h5 tensor.npy pattern.npy fill.npy
  binsparse compliance binsparse_to_binsparse in.h5 out.zarr"
)]
pub enum Compliance {
    /// Store the elements that a pattern marks, under a given descriptor
    NpyToBinsparse {
        /// The dense values, as .npy
        tensor: PathBuf,
        /// Booleans of the same shape, as .npy
        pattern: PathBuf,
        /// The value of what is not stored, as .npy
        fill: PathBuf,
        /// The descriptor without its wrapper, as JSON
        header: PathBuf,
        /// The container to write
        output: PathBuf,
    },
    /// Write a tensor's dense values, its pattern of stored elements, and its fill
    BinsparseToNpy {
        /// The container to read
        input: PathBuf,
        /// The .npy file for the dense values
        tensor: PathBuf,
        /// The .npy file for the pattern
        pattern: PathBuf,
        /// The .npy file for the fill
        fill: PathBuf,
    },
    /// Read a tensor and write it again
    BinsparseToBinsparse {
        /// The container to read
        input: PathBuf,
        /// The container to write
        output: PathBuf,
    },
}

impl Compliance {
    pub fn run(&self) -> Result<()> {
        use binsparse::open;
        match self {
            Self::NpyToBinsparse { tensor, pattern, fill, header, output } => {
                let (tensor, pattern, fill) = (open(tensor)?, open(pattern)?, open(fill)?);
                let header = completed(read_header(header)?, &tensor, &pattern)?;
                let wrapper = serde_json::json!({"binsparse": header});
                let (target, _) = Descriptor::from_json(&format!("{wrapper:#}"))?;
                let entries = marked_entries(&tensor, &pattern, &fill, &target)?;
                let options = SaveOptions::new().with_format(Format::Like(target.into()));
                entries.save(output, &options.with_stamp(Stamp::Verbatim(header)))
            }
            Self::BinsparseToNpy { input, tensor, pattern, fill } => {
                let source = open(input)?;
                let arrays = source.arrays()?;
                source.save_dense(tensor, &Default::default())?;
                pattern_of(&source, &arrays)?.save_dense(pattern, &Default::default())?;
                fill_of(&source, &arrays)?.save_dense(fill, &Default::default())
            }
            Self::BinsparseToBinsparse { input, output } => {
                open(input)?.save(output, &Default::default())
            }
        }
    }
}

fn read_header(path: &Path) -> Result<Map<String, Value>> {
    let text = std::fs::read(path).map_err(|source| Error::Io { path: path.into(), source })?;
    serde_json::from_slice(&text)
        .map_err(|error| Error::request(format!("{path:?} is not a JSON object: {error}")))
}

/// The header as given, with the fill and what else it leaves to the arrays.
fn completed(mut header: Map<String, Value>, tensor: &Tensor, pattern: &Tensor) -> Result<Value> {
    let marked = marks(pattern)?.iter().filter(|&&marked| marked).count();
    header.entry("version").or_insert("0.1.0".into());
    header.entry("shape").or_insert(tensor.shape().into());
    header.entry("number_of_stored_values").or_insert(marked.into());
    header.insert("fill".into(), true.into());
    if let Some(Value::Object(types)) = header.get_mut("data_types")
        && let Some(values) = types.get("values").and_then(Value::as_str)
    {
        let inner = values.strip_prefix("iso[").and_then(|inner| inner.strip_suffix(']'));
        let fill_type = Value::from(inner.unwrap_or(values));
        types.entry("fill_value").or_insert(fill_type);
    }
    Ok(header.into())
}

fn marks(pattern: &Tensor) -> Result<binsparse::ndarray::ArrayD<bool>> {
    pattern.astype(DType::Bool)?.to_ndarray()
}

/// The marked elements as a list of coordinates, with the target's types.
fn marked_entries(
    tensor: &Tensor,
    pattern: &Tensor,
    fill: &Tensor,
    target: &Descriptor,
) -> Result<Tensor> {
    let (shape, dtype) = (tensor.shape(), target.value_type);
    let refuse = |why: &str| Err(Error::request(why));
    if pattern.shape() != shape || dtype.is_packed() {
        return refuse(
            "the pattern needs the tensor's shape, and the values a type of whole bytes",
        );
    }
    let bytes_of =
        |tensor: &Tensor| Ok::<_, Error>(tensor.astype(dtype)?.to_dense(&Device::Cpu)?.values);
    let (dense, fill, size) = (bytes_of(tensor)?, bytes_of(fill)?, dtype.bits() / 8);
    if fill.len() != size {
        return refuse("the fill must be one value");
    }
    let (mut columns, mut values) = (vec![Vec::new(); shape.len()], Vec::new());
    let marks = marks(pattern)?;
    for ((index, _), value) in marks.indexed_iter().zip(dense.chunks(size)).filter(|(m, _)| *m.1) {
        columns.iter_mut().zip(index.slice()).for_each(|(column, &x)| column.push(x as u64));
        values.push(value);
    }
    let mut list = Descriptor::coo(shape, dtype, values.len() as u64);
    (list.iso, list.fill, list.structure) = (target.iso, Some(dtype), target.structure);
    if target.iso {
        values.dedup();
        if values.len() > 1 {
            return refuse("the header's values are iso, and the marked values differ");
        }
        values.resize(1, &fill);
    }
    let names = list.array_types().into_iter().map(|(name, _)| name);
    let values = [Part::new(dtype, values.concat().into())?, Part::new(dtype, fill.clone())?];
    Tensor::from_parts(list, names.zip(columns.into_iter().map(Part::from).chain(values)))
}

/// The same levels, over the one value `true`.
fn pattern_of(source: &Tensor, arrays: &[StoredArray]) -> Result<Tensor> {
    let stored = source.descriptor();
    let mut descriptor = stored.clone();
    (descriptor.value_type, descriptor.iso) = (DType::Bool, true);
    (descriptor.fill, descriptor.quantization) = (None, None);
    descriptor.structure =
        stored.structure.map(|one| Structure { symmetry: Symmetry::Symmetric, ..one });
    let mut parts = vec![("values".into(), vec![true].into())];
    for StoredArray { name, dtype, data, .. } in &arrays[..stored.index_types.len()] {
        parts.push((name.clone(), Part::new(*dtype, data.clone())?));
    }
    Tensor::from_parts(descriptor, parts)
}

fn fill_of(source: &Tensor, arrays: &[StoredArray]) -> Result<Tensor> {
    let scalar = |dtype, values| Tensor::from_dense(Dense::new([], dtype, values));
    match arrays.iter().find(|array| array.name == "fill_value") {
        Some(fill) => scalar(fill.dtype, fill.data.clone()),
        None => scalar(DType::U8, vec![0_u8].into())?.astype(source.dtype()),
    }
}
