//! What a tensor is and how it would be loaded, without reading its data.

use std::{fmt, path::Path};

use super::{Origin, Tensor};
use crate::{
    Descriptor, Plan, Result, ViewOp, human_size,
    io::Opened,
    layout::{Step, bytes, count, grid_shape},
};

/// The shape after one key of the descriptor or one view operation.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct ShapeStep {
    /// The key or the operation.
    pub step: String,
    /// The shape after it.
    pub shape: Vec<u64>,
}

/// A tensor's shapes, sizes and plan. Sizes saturate, because a sparse tensor's have no bound.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct Inspection {
    /// The named format, or `custom`.
    pub format: &'static str,
    /// The levels, outermost first.
    pub levels: Vec<String>,
    /// The logical shape.
    pub shape: Vec<u64>,
    /// The type of the values, or of the codes.
    pub dtype: &'static str,
    /// The structure of a matrix that stores one triangle.
    pub structure: Option<String>,
    /// The shape after each step.
    pub steps: Vec<ShapeStep>,
    /// The positions in the element level.
    pub stored_values: u64,
    /// The bytes of all arrays, uncompressed; `None` for a descriptor alone.
    pub stored_bytes: Option<u128>,
    /// The bytes of the dense result, with its scales.
    pub dense_bytes: u128,
    /// The block of the grid that scales are exported on.
    pub scale_block: Option<Vec<u64>>,
    /// How the tensor becomes dense.
    pub plan: Plan,
}

impl Inspection {
    /// Inspects a view of the tensor in a file, which may be a JSON descriptor without arrays.
    pub fn of_file(path: impl AsRef<Path>, group: Option<&str>, ops: &[ViewOp]) -> Result<Self> {
        let inspect =
            |tensor| ops.iter().try_fold(tensor, |view: Tensor, op| view.view(op))?.inspect();
        match crate::io::open(path.as_ref(), &crate::OpenOptions::for_group(group))? {
            Opened::DescriptorOnly(descriptor, _) => {
                Ok(Self { stored_bytes: None, ..inspect(Tensor::without_data(descriptor)?)? })
            }
            opened => inspect(Tensor::opened(opened)?),
        }
    }
}

impl Tensor {
    /// A stand-in whose arrays are zeros, which is all that a plan needs.
    fn without_data(descriptor: Descriptor) -> Result<Self> {
        let zeros = |(name, dtype)| {
            (name, crate::format::array::MemoryArray::shared(dtype, vec![0_u64; 2]))
        };
        let arrays = descriptor.array_types().into_iter().map(zeros).collect();
        Self::from_contents(crate::storage::Contents {
            descriptor,
            arrays,
            warnings: Default::default(),
        })
    }

    /// Describes the tensor and its plan.
    pub fn inspect(&self) -> Result<Inspection> {
        let (descriptor, scale_block) = (self.descriptor(), self.scale_block()?);
        let (dtype, scale_bytes) = match self.quantization().zip(scale_block.as_ref()) {
            Some(((codes, scales), block)) => {
                (codes, bytes(&grid_shape(&self.shape, block), scales))
            }
            None => (self.dtype(), 0),
        };
        let arrays = self.stored().contents.arrays.values();
        let level = |level: &crate::Level| match level {
            crate::Level::Dense(rank) => format!("dense {rank}"),
            crate::Level::Sparse(rank) => format!("sparse {rank}"),
        };
        Ok(Inspection {
            format: descriptor.format.unwrap_or("custom"),
            levels: descriptor.levels.iter().map(level).collect(),
            shape: self.shape.clone(),
            dtype: dtype.name(),
            structure: descriptor.structure.map(|structure| structure.to_string()),
            steps: self.shape_steps(),
            stored_values: descriptor.stored_values,
            stored_bytes: Some(arrays.map(|array| bytes(&[array.len()], array.dtype())).sum()),
            dense_bytes: bytes(&self.shape, dtype).saturating_add(scale_bytes),
            scale_block,
            plan: self.plan(),
        })
    }

    fn shape_steps(&self) -> Vec<ShapeStep> {
        let (mut steps, mut shape) = match &*self.origin {
            Origin::Stored(_) => {
                let keys = self.descriptor().shape_steps().into_iter();
                (
                    keys.map(|(key, shape)| ShapeStep { step: key.into(), shape }).collect(),
                    self.descriptor().shape.clone(),
                )
            }
            Origin::Quantized(pending) => {
                (pending.input.shape_steps(), pending.input.shape.clone())
            }
        };
        steps.extend(self.steps.iter().map(|step: &Step| {
            shape = step.shape_after(&shape);
            ShapeStep { step: step.to_string(), shape: shape.clone() }
        }));
        steps
    }
}

impl fmt::Display for Inspection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let levels: Vec<&str> = self.levels.iter().map(String::as_str).chain(["element"]).collect();
        writeln!(f, "format     {} ({})", self.format, levels.join(", "))?;
        writeln!(f, "type       {}", self.dtype)?;
        if let Some(structure) = &self.structure {
            writeln!(f, "structure  {structure}")?;
        }
        writeln!(f, "shape      {:?}", self.shape)?;
        let width = self.steps.iter().map(|step| step.step.len()).max().unwrap_or(0);
        for ShapeStep { step, shape } in &self.steps {
            writeln!(f, "  {step:width$}  {shape:?}")?;
        }
        write!(f, "stored     {} values", self.stored_values)?;
        match self.stored_bytes {
            Some(bytes) => writeln!(f, ", {}", human_size(bytes))?,
            None => writeln!(f, " (the file has no arrays)")?,
        }
        writeln!(f, "dense      {}", human_size(self.dense_bytes))?;
        if let Some(block) = &self.scale_block {
            let last_resort = count(block) == 1 && count(&self.shape) > 1;
            let note = if last_resort { ": one for each element, the last resort" } else { "" };
            writeln!(f, "scales     exported in blocks of {block:?}{note}")?;
        }
        write!(f, "plan       {}", self.plan)
    }
}
