//! The layouts that can be asked for, and the one that a view keeps.

use std::{path::Path, str::FromStr};

use crate::{
    DType, Descriptor, Detail, Error, Result, Tensor,
    format::descriptor::Provenance,
    io::Opened,
    layout::{Step, count, inverse},
};

/// A layout to store a tensor in. It parses from `CSR`, `bsr:4x4` or `gcxs:0,2`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Format {
    /// A named format, such as `CSR`. At any rank, `COO` is a list of entries, and `DENSE` is
    /// row-major.
    Named(&'static str),
    /// Compressed rows of row-major blocks of this height and width, padded where they overhang.
    Bsr([u64; 2]),
    /// The CSR whose rows run over these axes, and whose columns over the others.
    Gcxs(Vec<usize>),
    /// The levels, reshaping keys and index types of a descriptor; all else comes from the tensor.
    /// Unless `transpose` is its only reshaping key, it must have the tensor's shape.
    Like(Box<Descriptor>),
}

impl Format {
    /// The layout of the descriptor in a file, which needs no arrays if it is JSON.
    pub fn of_file(path: impl AsRef<Path>) -> Result<Self> {
        Ok(Self::Like(Box::new(match crate::io::open(path.as_ref(), &Default::default())? {
            Opened::Tensor { contents, .. } => contents.descriptor,
            Opened::DescriptorOnly(descriptor, _) => descriptor,
        })))
    }

    pub(crate) fn for_shape(&self, shape: &[u64]) -> Result<Descriptor> {
        let descriptor = match self {
            Self::Named("COO") => Ok(Descriptor::coo(shape, ANY, 0)),
            Self::Named("DENSE") => Ok(Descriptor::dense(shape, ANY, false)),
            Self::Named(name) => Descriptor::named(name, shape.into(), ANY, 0),
            Self::Bsr(block) => Descriptor::bsr(shape, *block, ANY, 0).map_err(Error::request),
            Self::Gcxs(axes) => Descriptor::gcxs(shape, axes, ANY, 0).map_err(Error::request),
            Self::Like(model) => refitted(model, shape).ok_or_else(|| {
                Error::request(format!(
                    "the descriptor lays out the shape {:?}, and the tensor has {shape:?}",
                    model.shape
                ))
            }),
        };
        descriptor.map_err(|error| error.with(crate::Detail::Shape { shape: shape.into() }))
    }
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        fn numbers<T: FromStr>(list: &str, separator: char) -> Option<Vec<T>> {
            list.split_terminator(separator).map(|number| number.trim().parse().ok()).collect()
        }
        let lower = text.to_ascii_lowercase();
        let (format, form) = match lower.split_once(':').unwrap_or((&lower, "")) {
            ("bsr", block) => {
                let block = numbers(block, 'x').filter(|block| !block.contains(&0));
                let block = block.and_then(|block| block.try_into().ok());
                (block.map(Self::Bsr), "a block's height and width, as in bsr:4x4")
            }
            ("coo", "") => return Ok(Self::Named("COO")),
            ("dense", "") => return Ok(Self::Named("DENSE")),
            ("gcxs", axes) => {
                (numbers(axes, ',').map(Self::Gcxs), "the compressed axes, as in gcxs:0,2")
            }
            _ => {
                let named =
                    |rank| Descriptor::named(&text.to_ascii_uppercase(), vec![0; rank], ANY, 0);
                (named(1).or_else(|_| named(2))?.format.map(Self::Named), "a name")
            }
        };
        format.ok_or_else(|| Error::request(format!("the format {text:?} needs {form}")))
    }
}

/// Stands in for the type of the values, on which no layout depends.
const ANY: DType = DType::F32;

/// The checked levels and reshaping keys that `tensor` gets, with no other optional key.
pub(super) fn layout(tensor: &Tensor, format: &Option<Format>) -> Result<Descriptor> {
    checked(match format {
        Some(format) => format.for_shape(tensor.shape())?,
        None => kept(tensor)?,
    })
}

/// The layout, if a descriptor can have it.
pub(super) fn checked(mut layout: Descriptor) -> Result<Descriptor> {
    let shape = layout.shape.clone();
    let refuse = |why: &str| {
        let refusal =
            Error::too_large(format!("this layout cannot hold the shape {shape:?}: {why}"));
        refusal.with(Detail::Shape { shape: shape.clone() })
    };
    let (stored, tail) = (&layout.storage_shape, layout.tail_start());
    let block = count(stored.iter().skip(tail));
    if block >= 1 << 63 || stored.iter().any(|&extent| extent >= 1 << 63) {
        return Err(refuse("a level would have 2^63 positions or more; COO has no such limit"));
    }
    layout.stored_values = if tail == 0 { block as u64 } else { 0 };
    // The commonest layouts hold any shape, and this check would be much of a small job's time.
    if matches!(layout.format, Some("CSR" | "CSC")) {
        return Ok(layout);
    }
    match Descriptor::parse(&layout.to_text(), Provenance::Written, None) {
        Ok(_) => Ok(layout),
        Err(faults) => Err(refuse(faults.iter().next().map_or("", |fault| &fault.message))),
    }
}

/// The layout that is most like the stored one, for the shape of the view.
fn kept(tensor: &Tensor) -> Result<Descriptor> {
    let (source, shape) = (tensor.descriptor(), tensor.shape());
    let turns = tensor.steps.iter().filter(|step| **step == Step::Permute(vec![1, 0])).count();
    let bsr = || {
        let &[_, _, height, width] = &source.storage_shape[..] else { return None };
        let tiles = source.combine_dims.as_deref()? == [[0, 2], [1, 3]];
        let turned = (turns % 2 == 1) != (source.transpose == Some(vec![1, 0]));
        let format = Format::Bsr(if turned { [width, height] } else { [height, width] });
        let layout =
            format.for_shape(shape).ok().filter(|_| tiles && source.split_dims.is_none())?;
        refitted(&Descriptor { levels: source.levels.clone(), ..layout }, shape)
    };
    let gcxs = || {
        let [rows, _] = source.split_dims.as_deref()? else { return None };
        let order = source.transpose.clone().unwrap_or_else(|| (0..source.shape.len()).collect());
        let format = Format::Gcxs(order.get(..rows.len())?.to_vec());
        let fits = |layout: &Descriptor| {
            layout.levels == source.levels && layout.storage_shape.iter().all(|&n| n < 1 << 63)
        };
        format.for_shape(shape).ok().filter(|layout| fits(layout) && shape.len() == order.len())
    };
    let unturned = || refitted(source, shape).filter(|_| turns % 2 == 0);
    if let Some(layout) = unturned().or_else(bsr).or_else(|| refitted(source, shape)).or_else(gcxs)
    {
        return Ok(layout);
    }
    Ok(match source.tail_start() {
        0 => Descriptor::dense(shape, ANY, false),
        _ => Descriptor::coo(shape, ANY, 0),
    })
}

/// The model's layout for `shape`, if its reshaping keys do not tie it to another.
fn refitted(model: &Descriptor, shape: &[u64]) -> Option<Descriptor> {
    let Descriptor { format, levels, split_dims, combine_dims, slice, transpose, .. } =
        model.clone();
    let reshapes = split_dims.is_some() || combine_dims.is_some() || slice.is_some();
    let storage_shape = match &transpose {
        _ if model.shape == shape => model.storage_shape.clone(),
        _ if reshapes || model.shape.len() != shape.len() => return None,
        Some(order) => order.iter().map(|&dim| shape.get(dim).copied()).collect::<Option<_>>()?,
        None => shape.into(),
    };
    let plain = Descriptor::new(shape.into(), levels, ANY, 0);
    Some(Descriptor { format, storage_shape, split_dims, combine_dims, slice, transpose, ..plain })
}

/// Whether `source` has the layout `target`, which [`layout`] gave.
pub(super) fn same_layout(source: &Descriptor, target: &Descriptor) -> bool {
    refitted(source, &source.shape).is_some_and(|layout| {
        Descriptor { stored_values: target.stored_values, ..layout } == *target
    })
}

/// The steps that undo the reshaping keys, from a logical tensor that still has its padding.
pub(super) fn to_stored_order(target: &Descriptor) -> Vec<Step> {
    let mut steps = Vec::from_iter(target.transpose.clone().map(Step::Permute));
    if let Some(order) = target.combine_dims.as_ref().map(|groups| groups.concat()) {
        let split = target.split_dims.as_ref().map_or(target.storage_shape.clone(), |s| s.concat());
        steps.push(Step::Reshape(order.iter().map(|&dim| split[dim]).collect()));
        steps.push(Step::Permute(inverse(&order)));
    }
    steps.extend(target.split_dims.as_ref().map(|_| Step::Reshape(target.storage_shape.clone())));
    steps
}
