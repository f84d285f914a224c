//! The lazy tensor that users hold.

mod arrays;
mod batches;
mod build;
mod dense;
mod device;
mod gathers;
#[cfg(feature = "cubecl")]
mod gpu;
mod inspect;
mod into;
pub(crate) mod open;
pub(crate) mod pattern;
mod quantizer;
mod regroup;
pub(crate) mod save;
mod summary;
mod survey;

use std::sync::Arc;

pub use arrays::StoredArray;

pub use batches::{BatchOptions, Batches, Minibatch};
pub use dense::HostView;
pub use device::{Device, DeviceName};
pub(crate) use gathers::Parts;
pub use inspect::{ArrayInspection, Inspection, OperandInspection, ShapeStep};
pub(crate) use quantizer::Quantizer;

use crate::{
    DType, Descriptor, Diagnostics, Error, Plan, Result, Scheme, Symmetry, ViewOp,
    layout::{Layout, Step, count, view_methods},
    plan::Gather,
    storage::{Contents, Storage, gather_faults},
    system::recycle::Reuse,
};

/// A tensor in a file or in memory, seen through any number of view operations.
///
/// Clones and views are cheap and read nothing. Data is checked when it is read, so a window of a
/// file costs, and vouches for, only that window.
#[derive(Clone)]
pub struct Tensor {
    pub(crate) origin: Arc<Origin>,
    pub(crate) steps: Vec<Step>,
    shape: Vec<u64>,
    pub(crate) casts: Vec<DType>,
}

#[expect(clippy::large_enum_variant, reason = "each is alone in an allocation")]
pub(crate) enum Origin {
    Stored(Stored),
    Quantized(Quantizer),
}

pub(crate) struct Stored {
    pub contents: Contents,
    pub storage: Arc<Storage>,
    pub layout: Layout,
    /// The version of the file that it was opened from.
    pub file_version: Option<String>,
    /// Whether the encoder has made the arrays, so that they need no check.
    pub is_encoded: bool,
    reuse: Reuse,
}

impl Tensor {
    pub(crate) fn from_contents(contents: Contents) -> Result<Self> {
        Self::of_arrays(contents, false)
    }

    pub(crate) fn of_arrays(contents: Contents, is_encoded: bool) -> Result<Self> {
        let (storage, layout) = Storage::new(&contents)?;
        let shape = contents.descriptor.shape.clone();
        Ok(Self::new(
            Origin::Stored(Stored {
                contents,
                storage: Arc::new(storage),
                layout,
                file_version: None,
                is_encoded,
                reuse: Reuse::default(),
            }),
            shape,
        ))
    }

    fn new(origin: Origin, shape: Vec<u64>) -> Self {
        Self { origin: Arc::new(origin), steps: Vec::new(), shape, casts: Vec::new() }
    }

    /// The logical shape.
    pub fn shape(&self) -> &[u64] {
        &self.shape
    }

    /// The logical type, which is `float32` if the tensor is quantized.
    pub fn dtype(&self) -> DType {
        if self.is_quantized() { DType::F32 } else { self.element_type() }
    }

    /// The type that the elements are kept in: that of the codes, if the tensor is quantized.
    pub fn element_type(&self) -> DType {
        match (self.casts.last(), &*self.origin) {
            (Some(&dtype), _) => dtype,
            (None, Origin::Stored(stored)) => stored.storage.declared,
            (None, Origin::Quantized(pending)) => pending.scheme.codes.dtype(),
        }
    }

    /// Whether the elements are codes, whose values come from a [`formula`](Self::formula).
    pub fn is_quantized(&self) -> bool {
        match &*self.origin {
            _ if !self.casts.is_empty() => false,
            Origin::Stored(stored) => stored.storage.formula.is_some(),
            Origin::Quantized(_) => true,
        }
    }

    pub(crate) fn stored(&self) -> &Stored {
        match &*self.origin {
            Origin::Stored(stored) => stored,
            Origin::Quantized(quantized) => quantized.input.stored(),
        }
    }

    fn is_in_memory(&self) -> bool {
        matches!(&*self.origin, Origin::Stored(stored)
            if stored.contents.arrays.values().all(|array| array.in_memory().is_some()))
    }

    /// Whether making it dense or storing it anew goes through only a few million elements. A program
    /// can then do without a [`Watcher`](crate::Watcher), whose threads take 0.05 ms to wake.
    pub fn is_quick(&self) -> bool {
        const FEW: u128 = 1 << 22;
        let reads_few = match &*self.origin {
            Origin::Quantized(pending) => pending.input.is_quick(),
            Origin::Stored(Stored { contents, storage, .. }) => {
                let takes_rows = contents.descriptor.format == Some("CSR")
                    && storage.structure.is_none()
                    && self.steps.iter().all(|step| matches!(step, Step::Take(0, _)));
                // Any other view may have to search all the stored elements, or inflate them.
                self.is_in_memory() && (takes_rows || !storage.is_sparse())
                    || contents.arrays.values().map(|it| u128::from(it.len())).sum::<u128>() <= FEW
            }
        };
        // An empty matrix still has a pointer for each row.
        reads_few && count(self.shape.iter().map(|&extent| extent.max(1))) <= FEW
    }

    /// The descriptor of the stored tensor, before any operation.
    pub fn descriptor(&self) -> &Descriptor {
        &self.stored().contents.descriptor
    }

    /// The dialects that the file uses.
    pub fn warnings(&self) -> &Diagnostics {
        &self.stored().contents.warnings
    }

    /// Applies a view operation.
    pub fn view(&self, op: &ViewOp) -> Result<Self> {
        let step = Step::check(op, &self.shape)?;
        if matches!(step, Step::Take(0, _)) {
            self.stored().reuse.note_batches();
        }
        Ok(self.then(step))
    }

    view_methods!();

    pub(crate) fn then(&self, step: Step) -> Self {
        let mut view = self.clone();
        view.shape = step.shape_after(&self.shape);
        view.steps.push(step);
        view
    }

    pub(crate) fn with_casts(self, casts: &[DType]) -> Self {
        Self { casts: casts.into(), ..self }
    }

    /// The values in another type, converted as NumPy's `astype` does; a quantized tensor is
    /// dequantized. Reading a value that is out of the type's range, or whose imaginary part would
    /// be dropped, is an error.
    pub fn astype(&self, dtype: DType) -> Result<Self> {
        if !dtype.is_value() {
            return Err(Error::request(format!("{dtype} is a type for codes or scales only")));
        }
        let mut converted = self.with_wide_sums()?;
        let changes = dtype != converted.dtype() || self.is_quantized();
        converted.casts.extend(changes.then_some(dtype));
        Ok(converted)
    }

    /// The tensor as codes and scales. This is the only operation that rounds a quantized value again.
    ///
    /// The codes are computed when a result needs them. [`encode`](Self::encode) and
    /// [`save`](Self::save) keep a sparse tensor sparse meanwhile.
    pub fn quantize(&self, scheme: Scheme) -> Result<Self> {
        let quantizer = Quantizer::new(self.astype(DType::F32)?, scheme)?;
        Ok(Self::new(Origin::Quantized(quantizer), self.shape.clone()))
    }

    /// Checks all the stored data, whatever part of it the view shows.
    pub fn validate(&self) -> Result<()> {
        let Stored { storage, layout, is_encoded, .. } = self.stored();
        if !is_encoded {
            gather_faults(vec![storage.check_levels(), storage.check_readable()])?;
        }
        let skew = storage
            .structure
            .as_ref()
            .is_some_and(|(structure, _)| structure.symmetry == Symmetry::Skew);
        if skew && storage.dtype.is_signed_integer() {
            let gather = Gather::new(storage.clone(), layout.clone());
            let mirror = gather.layers()[0];
            mirror.walk(|batch| mirror.check_negatable(&batch))?;
        }
        Ok(())
    }

    /// How the tensor becomes dense; for a quantized one, how its codes do. Reads nothing.
    pub fn plan(&self) -> Plan {
        match &*self.origin {
            Origin::Stored(stored) => self.viewed(stored, !self.is_quantized()).lower(),
            Origin::Quantized(Quantizer { input, .. }) => {
                let strategy = input.viewed(input.stored(), true).strategy();
                Plan::Gather { reason: "the values are quantized", strategy }
            }
        }
    }
}

impl std::fmt::Debug for Tensor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Tensor")
            .field("shape", &self.shape)
            .field("dtype", &self.dtype())
            .finish_non_exhaustive()
    }
}
