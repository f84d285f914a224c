//! The lazy tensor that users hold.

mod arrays;
mod build;
mod dense;
mod device;
#[cfg(feature = "gpu")]
mod gpu;
mod inspect;
mod into;
pub(crate) mod open;
pub(crate) mod pattern;
pub(crate) mod save;
mod summary;

use std::sync::{Arc, OnceLock};

pub use arrays::StoredArray;
pub(crate) use build::dense_descriptor;
pub use dense::HostView;
pub use device::Device;
pub use inspect::{ArrayInspection, Inspection, OperandInspection, ShapeStep};

use crate::{
    DType, Descriptor, Diagnostics, Error, Number, Plan, Result, Scheme, Symmetry, ViewOp,
    layout::{Layout, Step, view_methods, whole},
    plan::Gather,
    storage::{Contents, Storage, gather_faults},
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

#[expect(clippy::large_enum_variant, reason = "it lives behind an `Arc`")]
pub(crate) enum Origin {
    Stored(Stored),
    Quantized(Quantized),
}

pub(crate) struct Stored {
    pub contents: Contents,
    pub storage: Arc<Storage>,
    pub layout: Layout,
    /// The version of the file that it was opened from.
    pub file_version: Option<String>,
}

/// A quantization that runs on whichever device the tensor is materialized on.
pub(crate) struct Quantized {
    pub input: Tensor,
    pub scheme: Scheme,
    pub block: Vec<u64>,
    on_cpu: OnceLock<Tensor>,
}

impl Tensor {
    pub(crate) fn from_contents(contents: Contents) -> Result<Self> {
        let (storage, layout) = Storage::new(&contents)?;
        let shape = contents.descriptor.shape.clone();
        Ok(Self::new(
            Origin::Stored(Stored {
                contents,
                storage: Arc::new(storage),
                layout,
                file_version: None,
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
        match (self.casts.last(), self.quantization()) {
            (Some(&dtype), _) => dtype,
            (None, Some(_)) => DType::F32,
            (None, None) => self.descriptor().value_type,
        }
    }

    /// The types of the codes and of the scales, if the tensor is quantized.
    pub fn quantization(&self) -> Option<(DType, DType)> {
        match &*self.origin {
            _ if !self.casts.is_empty() => None,
            Origin::Stored(Stored { storage, .. }) => {
                storage.scales.as_ref().map(|scales| (storage.dtype, scales.storage.dtype))
            }
            Origin::Quantized(Quantized { scheme, .. }) => {
                Some((scheme.codes.dtype(), scheme.scale_type))
            }
        }
    }

    pub(crate) fn stored(&self) -> &Stored {
        match &*self.origin {
            Origin::Stored(stored) => stored,
            Origin::Quantized(quantized) => quantized.input.stored(),
        }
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
        Ok(self.then(Step::check(op, &self.shape)?))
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
        let changes = dtype != converted.dtype() || self.quantization().is_some();
        converted.casts.extend(changes.then_some(dtype));
        Ok(converted)
    }

    /// The tensor as codes and scales. This is the only operation that rounds a quantized value again.
    pub fn quantize(&self, scheme: Scheme) -> Result<Self> {
        let (block, input) = (scheme.block_for(&self.shape)?, self.astype(DType::F32)?);
        let quantized = Quantized { input, scheme, block, on_cpu: OnceLock::new() };
        Ok(Self::new(Origin::Quantized(quantized), self.shape.clone()))
    }

    /// Checks all the stored data, whatever part of it the view shows.
    pub fn validate(&self) -> Result<()> {
        let Stored { storage, layout, .. } = self.stored();
        gather_faults(vec![storage.check_levels(), storage.check_readable()])?;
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
            Origin::Stored(stored) => self.viewed(stored, self.quantization().is_none()).lower(),
            Origin::Quantized(Quantized { input, .. }) => {
                let strategy = input.viewed(input.stored(), true).strategy();
                Plan::Gather { reason: "the values are quantized", strategy }
            }
        }
    }

    fn viewed(&self, stored: &Stored, dequantizes: bool) -> Gather {
        let mut gather = Gather::new(stored.storage.clone(), stored.layout.clone());
        gather.dequantizes &= dequantizes;
        let gather = self.steps.iter().fold(gather, Gather::then);
        self.casts.iter().fold(gather, |gather, &dtype| gather.cast(dtype))
    }

    /// The same tensor, with any pending quantization done on `device`.
    pub(crate) fn settled(&self, device: &Device) -> Result<Self> {
        let Origin::Quantized(quantized) = &*self.origin else { return Ok(self.clone()) };
        let compute =
            || Self::from_dense(quantized.run(&whole(quantized.input.shape()), 0.0, device)?);
        let settled = match (device, quantized.on_cpu.get()) {
            (Device::Cpu, Some(settled)) => settled.clone(),
            (Device::Cpu, None) => {
                compute().map(|settled| quantized.on_cpu.get_or_init(|| settled).clone())?
            }
            #[cfg(feature = "gpu")]
            _ => compute()?,
        };
        Ok(Self { origin: settled.origin, ..self.clone() })
    }

    /// The gather of the logical values.
    pub(crate) fn values(&self, device: &Device) -> Result<Gather> {
        self.gather(device, true)
    }

    /// The gather of the codes if the tensor is quantized, and of its values otherwise.
    pub(crate) fn elements(&self, device: &Device) -> Result<Gather> {
        self.gather(device, self.quantization().is_none())
    }

    fn gather(&self, device: &Device, dequantizes: bool) -> Result<Gather> {
        let settled = self.settled(device)?;
        let stored = settled.stored();
        // Whoever asks for no window expects all indices checked, those of the padding too.
        let is_window = self.steps.iter().any(Step::selects);
        if !is_window
            && (stored.layout.is_empty() || stored.layout.bounds() != whole(&stored.storage.shape))
        {
            stored.storage.check_levels()?;
        }
        Ok(settled.viewed(stored, dequantizes).tightened())
    }

    /// The gather of each element's scale, for a quantized tensor that is settled.
    pub(crate) fn scales(&self) -> Result<Option<Gather>> {
        let Stored { contents, storage, .. } = self.stored();
        let Some(scales) = storage.scales.as_ref().filter(|_| self.casts.is_empty()) else {
            return Ok(None);
        };
        let (mut storage, mut layout) =
            (scales.storage.clone(), Layout::blocks(&storage.shape, &scales.block));
        if storage.iso && storage.is_sparse() {
            // One scale can cover what is not stored, unless code 0 would then not give 0.
            if Number::decode(storage.dtype, storage.first_value()?).keeps_zero() {
                layout = Layout::identity(&[]).then(&Step::Expand(layout.shape()));
                storage =
                    Arc::new(Storage::dense(Vec::new(), storage.dtype, storage.values().clone()));
            }
        }
        let gather = Gather::new(storage, layout.described_by(&contents.descriptor));
        Ok(Some(self.steps.iter().fold(gather, Gather::then)))
    }

    /// The block of the grid that the scales are exported on, if the tensor is quantized.
    pub fn scale_block(&self) -> Result<Option<Vec<u64>>> {
        Ok(match &*self.origin {
            Origin::Quantized(Quantized { input, block, .. }) if self.casts.is_empty() => Some(
                self.steps.iter().fold(Layout::blocks(input.shape(), block), Layout::then).grain(),
            ),
            _ => self.scales()?.map(|scales| scales.layout.grain()),
        })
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
