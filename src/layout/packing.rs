//! A caller's packed buffer: from its physical shape to the logical one, and back.
//!
//! The physical shape counts bytes or words, and the logical one counts elements. So 3 x 2 words of
//! 4-bit codes are 3 x 16 codes, and a pitch of 3 words is a stride of 24 codes.

use crate::{
    DType, Descriptor, Detail, Error, Result,
    layout::{Layout, Step, Strided, count, row_major, whole},
};

/// What a packed buffer's physical shape counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Unit {
    /// Bytes.
    U8,
    /// 32-bit words, as CubeCL and Burn use.
    U32,
}

impl Unit {
    const fn bits(self) -> usize {
        match self {
            Self::U8 => 8,
            Self::U32 => 32,
        }
    }
}

/// Where elements lie in a buffer, counted in units that each hold several along one axis, low bits first.
///
/// ```
/// use binsparse::{DType, Packing, Unit};
///
/// // Three rows of 16 codes, each in two words, and a word of padding after each row.
/// let packing = Packing::new(DType::I4, Unit::U32, [3, 2]).with_strides([3, 1]);
/// let logical = packing.logical()?;
/// assert_eq!((&logical.shape[..], &logical.strides[..]), (&[3, 16][..], &[24, 1][..]));
/// assert_eq!(Packing::from_logical(DType::I4, Unit::U32, &logical)?, packing);
/// # Ok::<(), binsparse::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Packing {
    /// The type of an element.
    pub dtype: DType,
    /// What `shape`, `strides` and `offset` count.
    pub unit: Unit,
    /// The physical shape.
    pub shape: Vec<u64>,
    /// The units from one coordinate to the next along each axis.
    pub strides: Vec<i64>,
    /// The units before the first one.
    pub offset: u64,
    /// The axis along which a unit's elements lie.
    pub axis: usize,
    /// The unused elements in the last unit along that axis.
    pub padding: u64,
    /// Whether the caller declares the units to be row-major, without gaps. That is checked.
    pub compact: bool,
}

impl Packing {
    /// A compact buffer of this physical shape, packed along the last axis.
    pub fn new(dtype: DType, unit: Unit, shape: impl IntoIterator<Item = u64>) -> Self {
        let shape: Vec<u64> = shape.into_iter().collect();
        let strides = row_major(&shape).into_iter().map(|stride| stride as i64).collect();
        let axis = shape.len().saturating_sub(1);
        Self { dtype, unit, shape, strides, offset: 0, axis, padding: 0, compact: true }
    }

    /// The same with other strides, such as a row pitch.
    pub fn with_strides(self, strides: impl IntoIterator<Item = i64>) -> Self {
        Self { strides: strides.into_iter().collect(), compact: false, ..self }
    }

    /// A compact buffer for a logical shape, with each row padded to whole units.
    pub fn padded_rows(dtype: DType, unit: Unit, shape: &[u64]) -> Result<Self> {
        let factor = Self::new(dtype, unit, []).factor()?;
        let (&row, rows) = shape
            .split_last()
            .ok_or_else(|| Error::request("a tensor of rank 0 has no rows to pack"))?;
        let physical = rows.iter().copied().chain([row.div_ceil(factor)]);
        Ok(Self { padding: (factor - row % factor) % factor, ..Self::new(dtype, unit, physical) })
    }

    /// The physical description of elements that lie side by side along some axis.
    pub fn from_logical(dtype: DType, unit: Unit, logical: &Strided) -> Result<Self> {
        let Strided { shape, strides, offset } = logical;
        let factor = Self::new(dtype, unit, []).factor()?;
        let aligned = |axis: usize| shape[axis] <= 1 || strides[axis] % factor as i64 == 0;
        let packable = |&axis: &usize| {
            (factor == 1 || shape[axis] <= 1 || strides[axis] == 1)
                && (0..shape.len()).all(|other| other == axis || aligned(other))
        };
        let found =
            (0..shape.len()).take_while(|_| strides.len() == shape.len()).filter(packable).last();
        let Some(axis) = found.filter(|_| offset.is_multiple_of(factor)) else {
            return Err(Error::request(format!(
                "shape {shape:?} with strides {strides:?} and offset {offset} does not lie in whole units of {factor} elements"
            ))
            .with(Detail::Shape { shape: shape.clone() }));
        };
        let mut physical = shape.clone();
        physical[axis] = shape[axis].div_ceil(factor);
        let strides = strides
            .iter()
            .enumerate()
            .map(|(i, &stride)| if i == axis && factor > 1 { 1 } else { stride / factor as i64 });
        let padding = shape[axis].next_multiple_of(factor) - shape[axis];
        let packing = Self {
            offset: offset / factor,
            axis,
            padding,
            ..Self::new(dtype, unit, physical).with_strides(strides)
        };
        Ok(Self { compact: packing.is_compact(), ..packing })
    }

    /// The logical shape and strides. They exist if the packed axis has stride 1.
    pub fn logical(&self) -> Result<Strided> {
        let layout = self.layout(u64::MAX)?;
        layout.strided_view().ok_or_else(|| {
            Error::request(format!(
                "the packed axis has stride {}, so no logical strides describe it",
                self.strides[self.axis]
            ))
        })
    }

    /// The elements in one unit.
    fn factor(&self) -> Result<u64> {
        match self.unit.bits() / self.dtype.bits() {
            _ if self.dtype.lane() != self.dtype => Err(Error::request(format!(
                "{} cannot be wrapped in units; that takes elements of 2, 4 or 8 bits",
                self.dtype
            ))),
            0 => Err(Error::request(format!(
                "a unit of {} bits cannot hold a {}",
                self.unit.bits(),
                self.dtype
            ))),
            factor => Ok(factor as u64),
        }
    }

    fn is_compact(&self) -> bool {
        let axes = self.shape.iter().zip(&self.strides).zip(row_major(&self.shape));
        axes.into_iter()
            .all(|((&extent, &stride), compact)| extent <= 1 || stride == compact as i64)
    }

    /// Maps logical coordinates to elements of a buffer of `bytes`, after checking that it holds them.
    pub(crate) fn layout(&self, bytes: u64) -> Result<Layout> {
        let Self { shape, strides, axis, .. } = self;
        let (factor, rank) = (self.factor()?, shape.len());
        let refuse = |why: String| {
            Err(Error::request(format!(
                "cannot wrap a buffer of shape {shape:?} and strides {strides:?}: {why}"
            ))
            .with(Detail::Shape { shape: shape.clone() }))
        };
        if strides.len() != rank || *axis >= rank || rank > Descriptor::MAX_RANK {
            return refuse(format!(
                "it needs one stride for each axis, and a packed axis, which {axis} is not"
            ));
        }
        if self.compact && !self.is_compact() {
            return refuse(format!(
                "it is declared compact, which needs the strides {:?}",
                row_major(shape)
            ));
        }
        if self.padding >= factor || self.padding > 0 && shape[*axis] == 0 {
            return refuse(format!(
                "the padding of {} elements is not less than its last unit",
                self.padding
            ));
        }
        let spans = shape
            .iter()
            .zip(strides)
            .map(|(&extent, &stride)| i128::from(extent.max(1) - 1) * i128::from(stride));
        let reach = |part: fn(i128, i128) -> i128| {
            spans
                .clone()
                .fold(self.offset.into(), |sum: i128, span| sum.saturating_add(part(span, 0)))
        };
        let (first, last, held) =
            (reach(i128::min), reach(i128::max), bytes / (self.unit.bits() / 8) as u64);
        // With up to 16 elements in a unit, the elements of fewer units than this fit in an `i64`.
        const TOO_MANY_UNITS: u128 = 1 << 58;
        let units = count(shape.iter().map(|&extent| extent.max(1)));
        if last >= TOO_MANY_UNITS as i128 || units >= TOO_MANY_UNITS {
            return refuse("it is too large".into());
        }
        if !shape.contains(&0) && (first < 0 || last >= held.into()) {
            return refuse(format!(
                "it reaches from unit {first} to unit {last}, and the buffer has {held}"
            ));
        }
        // The elements of a unit become an axis of their own, which is then merged with the packed one.
        let mut extents = shape.clone();
        let mut steps: Vec<i64> =
            strides.iter().map(|stride| stride.wrapping_mul(factor as i64)).collect();
        extents.insert(axis + 1, factor);
        steps.insert(axis + 1, 1);
        let mut logical = shape.clone();
        logical[*axis] *= factor;
        let layout = Layout::strided(&extents, &steps, (self.offset * factor) as i64)
            .then(&Step::Reshape(logical.clone()));
        logical[*axis] -= self.padding;
        Ok(layout.window(&whole(&logical)))
    }
}
