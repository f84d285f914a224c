//! What a tensor is and how it would be loaded, without reading its data.

use std::{collections::BTreeMap, fmt, path::Path};

use super::{Origin, Tensor};
use crate::{
    DType, Descriptor, OpenOptions, Operand, Plan, Result, Role, ViewOp, human_size,
    io::Opened,
    layout::{Step, bytes, count, grid_shape},
};

/// The shape after one key of the descriptor or one view operation.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct ShapeStep {
    /// The key or the operation.
    pub step: String,
    /// The shape after it.
    pub shape: Vec<u64>,
}

/// One of the arrays that a descriptor implies.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct ArrayInspection {
    /// Its name, such as `indices_1`.
    pub name: String,
    /// The declared type of its elements.
    pub dtype: &'static str,
    /// Its bytes, uncompressed; `None` for a descriptor alone.
    pub bytes: Option<u128>,
    /// The bytes of one chunk, uncompressed, unless the array is in one piece.
    pub chunk_bytes: Option<u128>,
    /// The container's filters and codecs, in the order in which a writer applies them.
    pub codecs: Vec<String>,
}

/// One of the arrays that give the codes of a quantized tensor their values.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct OperandInspection {
    /// The name of its array, such as `scales`.
    pub name: &'static str,
    /// The type of its elements.
    pub dtype: &'static str,
    /// The codes along each dimension that share an element, or `None` for one in all.
    pub block: Option<Vec<u64>>,
}

/// A tensor's shapes, sizes and plan. Sizes saturate, because a sparse tensor's have no bound.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Inspection {
    /// The named format, or `custom`.
    pub format: &'static str,
    /// The levels, outermost first.
    pub levels: Vec<String>,
    /// The logical shape.
    pub shape: Vec<u64>,
    /// The type of the values, or of the codes.
    pub dtype: &'static str,
    /// Whether one value serves all stored positions.
    pub iso: bool,
    /// The value of what is not stored; `None` if it is in an array that the file lacks.
    pub fill: Option<String>,
    /// The structure of a matrix that stores one triangle.
    pub structure: Option<String>,
    /// The shape after each step.
    pub steps: Vec<ShapeStep>,
    /// The positions in the element level.
    pub stored_values: u64,
    /// The bytes of all arrays, uncompressed; `None` for a descriptor alone.
    pub stored_bytes: Option<u128>,
    /// The stored arrays.
    pub arrays: Vec<ArrayInspection>,
    /// The operands of a quantized tensor's [`Formula`](crate::Formula), over the stored dimensions.
    pub operands: Vec<OperandInspection>,
    /// The arrays whose elements index a table of the formula, with that table.
    pub tables: BTreeMap<&'static str, Vec<f32>>,
    /// The operands of the dense result, over its axes.
    pub exported: Vec<OperandInspection>,
    /// The bytes of the dense result, with its operands.
    pub dense_bytes: u128,
    /// The block of the grid that scales are exported on.
    pub scale_block: Option<Vec<u64>>,
    /// How the tensor becomes dense.
    pub plan: Plan,
}

impl Inspection {
    /// Inspects a view of the tensor in a file, which may be a JSON descriptor without arrays.
    pub fn of_file(path: impl AsRef<Path>, options: &OpenOptions, ops: &[ViewOp]) -> Result<Self> {
        let inspect =
            |tensor| ops.iter().try_fold(tensor, |view: Tensor, op| view.view(op))?.inspect();
        match crate::io::open(path.as_ref(), options)? {
            Opened::DescriptorOnly(descriptor, _) => {
                let has_fill = descriptor.fill.is_some();
                let mut inspection = inspect(Tensor::without_data(descriptor)?)?;
                inspection.stored_bytes = None;
                inspection.fill.take_if(|_| has_fill);
                inspection.arrays.iter_mut().for_each(|array| array.bytes = None);
                Ok(inspection)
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
        let (descriptor, dtype) = (self.descriptor(), self.element_type());
        let exported = self.formula()?.unwrap_or_default();
        let scale_block = exported.get(Role::Scales).and_then(|scales| scales.block.clone());
        let grids = exported.operands().map(|(_, Operand { dtype, block })| {
            bytes(&grid_shape(&self.shape, block.as_ref().unwrap_or(&self.shape)), *dtype)
        });
        let scale_bytes = grids.fold(0, u128::saturating_add);
        let arrays: Vec<_> =
            descriptor.array_types().into_iter().map(|array| self.inspect_array(array)).collect();
        let formula = descriptor.quantization.clone().unwrap_or_default();
        let inspect_operand = |(role, operand): (Role, &Operand)| OperandInspection {
            name: role.name(),
            dtype: operand.dtype.name(),
            block: operand.block.clone(),
        };
        let level = |level: &crate::Level| match level {
            crate::Level::Dense(rank) => format!("dense {rank}"),
            crate::Level::Sparse(rank) => format!("sparse {rank}"),
        };
        Ok(Inspection {
            format: descriptor.format.unwrap_or("custom"),
            levels: descriptor.levels.iter().map(level).collect(),
            shape: self.shape.clone(),
            dtype: dtype.name(),
            iso: descriptor.iso,
            fill: Some(self.fill_value()?.to_string()),
            structure: descriptor.structure.map(|structure| structure.to_string()),
            steps: self.shape_steps(),
            stored_values: descriptor.stored_values,
            stored_bytes: arrays.iter().map(|array| array.bytes).sum(),
            arrays,
            operands: formula.operands().map(inspect_operand).collect(),
            exported: exported.operands().map(inspect_operand).collect(),
            tables: formula.tables().map(|(role, table)| (role.name(), table.into())).collect(),
            dense_bytes: bytes(&self.shape, dtype).saturating_add(scale_bytes),
            scale_block,
            plan: self.plan(),
        })
    }

    fn inspect_array(&self, (name, dtype): (String, DType)) -> ArrayInspection {
        let array = &self.stored().contents.arrays[&name];
        let (chunking, size) = (array.chunking(), |elements| bytes(&[elements], array.dtype()));
        ArrayInspection {
            name,
            dtype: dtype.name(),
            bytes: Some(size(array.len())),
            chunk_bytes: chunking.elements.map(size),
            codecs: chunking.codecs,
        }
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

impl Inspection {
    /// A line for each array, and one for each table.
    fn write_arrays(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let widest = |width: fn(&ArrayInspection) -> usize| self.arrays.iter().map(width).max();
        let names = widest(|array| array.name.len()).unwrap_or(0);
        let types = widest(|array| array.dtype.len()).unwrap_or(0);
        for ArrayInspection { name, dtype, bytes, chunk_bytes, codecs } in &self.arrays {
            let mut facts = Vec::from_iter(bytes.map(human_size));
            let operand = self.operands.iter().find(|operand| operand.name == name);
            facts.extend(operand.map(|operand| match &operand.block {
                Some(block) => format!("one for each stored block of {block:?}"),
                None => "one for all".into(),
            }));
            facts.extend(chunk_bytes.map(|bytes| format!("chunks of {}", human_size(bytes))));
            // A codec's name may come from the file, and must not steer the terminal.
            facts.extend(codecs.iter().map(|codec| codec.escape_debug().to_string()));
            let line = format!("  {name:names$}  {dtype:types$}  {}", facts.join(", "));
            writeln!(f, "{}", line.trim_end())?;
        }
        self.tables
            .iter()
            .try_for_each(|(name, table)| writeln!(f, "table      for {name}: {table:?}"))
    }
}

impl fmt::Display for Inspection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let levels: Vec<&str> = self.levels.iter().map(String::as_str).chain(["element"]).collect();
        writeln!(f, "format     {} ({})", self.format, levels.join(", "))?;
        let iso = if self.iso { ", iso: one value for all that is stored" } else { "" };
        writeln!(f, "type       {}{iso}", self.dtype)?;
        writeln!(f, "fill       {}", self.fill.as_deref().unwrap_or("in the array fill_value"))?;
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
        self.write_arrays(f)?;
        writeln!(f, "dense      {}", human_size(self.dense_bytes))?;
        for OperandInspection { name, block, .. } in &self.exported {
            let block = block.as_ref().unwrap_or(&self.shape);
            let last_resort = count(block) == 1 && count(&self.shape) > 1;
            let note = if last_resort { ": one for each element, the last resort" } else { "" };
            writeln!(f, "{name:10} exported in blocks of {block:?}{note}")?;
        }
        write!(f, "plan       {}", self.plan)
    }
}
