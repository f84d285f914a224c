//! A dense tensor in memory.

use crate::{
    Buffer, DType, Descriptor, Detail, Error, Formula, Number, Operand, Packing, Quantization,
    Result, Role, Unit,
    format::{array::MemoryArray, bits},
    layout::{bytes, count, grid_shape, position},
    storage::fields,
};

/// A dense tensor in memory, of any type. Packed and quantized values are kept as they are.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Dense {
    /// The logical shape.
    pub shape: Vec<u64>,
    /// The type of the elements in `values`: of the codes, if there is a formula.
    pub element_type: DType,
    /// The elements in row-major order, without padding between rows.
    pub values: Buffer,
    /// What gives the values of a quantized tensor, with its scales and other operands.
    pub formula: Option<Formula<Grid<Buffer>>>,
}

/// The elements of an operand, row-major, in a buffer of some kind.
#[derive(Clone, Debug)]
pub struct Grid<B> {
    /// The codes along each axis that share an element.
    pub block: Vec<u64>,
    /// The elements along each axis: `ceil(extent / block)`.
    pub shape: Vec<u64>,
    /// The type of an element.
    pub dtype: DType,
    /// The elements.
    pub data: B,
}

impl<B> Grid<B> {
    /// One element for each `block` of a tensor of shape `codes`.
    pub fn new(codes: &[u64], block: &[u64], dtype: DType, data: B) -> Self {
        let along = |(extent, &block): (&u64, &u64)| extent.div_ceil(block.max(1));
        Self {
            shape: codes.iter().zip(block).map(along).collect(),
            block: block.into(),
            dtype,
            data,
        }
    }

    pub(crate) fn declared(&self) -> Operand {
        Operand { dtype: self.dtype, block: Some(self.block.clone()) }
    }
}

impl<B> Formula<Grid<B>> {
    /// Checks that a caller's formula suits `codes` of this shape. `size` gives a buffer's bytes.
    pub(crate) fn check(
        &self,
        codes: DType,
        shape: &[u64],
        size: impl Fn(&B) -> Result<u64>,
    ) -> Result<()> {
        for (role, Grid { block, shape: grid, dtype, data }) in self.operands() {
            let (name, needed, held) = (role.name(), bytes(grid, *dtype), size(data)?);
            let why = if block.len() != shape.len() || block.contains(&0) {
                format!(
                    "the block {block:?} needs one extent of 1 or more for each axis of {shape:?}"
                )
            } else if *grid != grid_shape(shape, block) {
                let wanted = grid_shape(shape, block);
                format!(
                    "blocks of {block:?} in {shape:?} need a grid of {wanted:?} {name}, not {grid:?}"
                )
            } else if needed > held.into() {
                format!("the {name} need {needed} bytes, and their buffer has {held}")
            } else {
                continue;
            };
            return Err(Error::request(why).with(Detail::Shape { shape: shape.into() }));
        }
        // The specification's rules on types and tables are the same for a tensor of one element.
        let formula = self.map(|_, grid| Operand { dtype: grid.dtype, block: None });
        let scalar = dense_descriptor(&[], codes, Some(formula))?;
        let zero = |dtype: DType| Buffer::from(vec![0_u128]).slice(0..dtype.bytes(1));
        let array = |(name, dtype)| (name, MemoryArray::shared(dtype, zero(dtype)));
        scalar.check(&scalar.array_types().into_iter().map(array).collect())?;
        Ok(())
    }
}

/// The descriptor of a row-major dense tensor. An operand with one element in all gets no block.
pub(crate) fn dense_descriptor(
    shape: &[u64],
    element_type: DType,
    formula: Option<Quantization>,
) -> Result<Descriptor> {
    if count(shape) >= 1 << 63 {
        let message = format!("a dense tensor of shape {shape:?} has 2^63 elements or more");
        return Err(Error::too_large(message).with(Detail::Shape { shape: shape.into() }));
    }
    let declare = |_: Role, Operand { dtype, block }: &Operand| Operand {
        dtype: *dtype,
        block: block.clone().filter(|block| count(grid_shape(shape, block)) != 1),
    };
    let mut descriptor = Descriptor::dense(shape, element_type, false);
    descriptor.quantization = formula.map(|formula| formula.map(declare));
    Ok(descriptor)
}

impl Dense {
    /// A tensor of plain elements, which [`Tensor::from_dense`](crate::Tensor::from_dense) checks.
    pub fn new(shape: impl Into<Vec<u64>>, element_type: DType, values: impl Into<Buffer>) -> Self {
        Self { shape: shape.into(), element_type, values: values.into(), formula: None }
    }

    /// A tensor of elements that were moved in the [lane](DType::lane) of their type.
    pub(crate) fn from_lanes(shape: Vec<u64>, element_type: DType, lanes: Buffer) -> Result<Self> {
        let values = match element_type.lane() == element_type {
            true => lanes,
            false => fields::from_lanes(&lanes, element_type, count(&shape) as usize)?,
        };
        Ok(Self::new(shape, element_type, values))
    }

    /// These plain elements as an operand with one of them for each `block` of codes.
    pub(crate) fn into_grid(self, block: Vec<u64>) -> Grid<Buffer> {
        Grid { block, shape: self.shape, dtype: self.element_type, data: self.values }
    }

    /// The same elements as the codes of `formula`.
    pub fn with_formula(self, formula: Formula<Grid<Buffer>>) -> Self {
        Self { formula: Some(formula), ..self }
    }

    /// The logical type, which is `float32` if the tensor is quantized.
    pub fn dtype(&self) -> DType {
        if self.formula.is_some() { DType::F32 } else { self.element_type }
    }

    /// The operand in this role.
    pub fn operand(&self, role: Role) -> Option<&Grid<Buffer>> {
        self.formula.as_ref()?.get(role)
    }

    /// The bytes of the elements and of all operands.
    pub fn bytes(&self) -> usize {
        let operands = self.formula.iter().flat_map(Formula::operands);
        self.values.len() + operands.map(|(_, grid)| grid.data.len()).sum::<usize>()
    }

    /// The element at a row-major position: the code, if the tensor is quantized.
    pub fn get(&self, position: usize) -> Option<Number> {
        let inside = (position as u128) < count(&self.shape);
        element(&self.values, self.element_type, position).filter(|_| inside)
    }

    /// The logical value at these coordinates.
    pub fn value(&self, coordinates: &[u64]) -> Option<Number> {
        let inside = coordinates.len() == self.shape.len()
            && coordinates.iter().zip(&self.shape).all(|(x, extent)| x < extent);
        let place = inside.then(|| position(coordinates.iter().copied(), &self.shape))?;
        let code = self.get(place as usize)?;
        let Some(formula) = &self.formula else { return Some(code) };
        let operands = formula.try_map(|_, Grid { block, shape, dtype, data }| {
            let group = coordinates.iter().zip(block).map(|(x, &block)| x / block.max(1));
            element(data, *dtype, position(group, shape) as usize).ok_or(())
        });
        let value = operands.ok()?.value(code.real() as f32, |operand| operand.real() as f32);
        Some(Number::Real(value.into()))
    }

    /// The elements with each row padded by zeros to whole units, and their description.
    pub fn to_packed(&self, unit: Unit) -> Result<(Buffer, Packing)> {
        let dtype = self.element_type;
        if bytes(&self.shape, dtype) > self.values.len() as u128 {
            return Err(Error::request(format!(
                "{} bytes are too few for the shape {:?}",
                self.values.len(),
                self.shape
            )));
        }
        let packing = Packing::padded_rows(dtype, unit, &self.shape)?;
        let (width, columns) = (dtype.bits(), self.shape[packing.axis] as usize);
        let (rows, pitch) =
            (count(&self.shape[..packing.axis]) as usize, columns + packing.padding as usize);
        let padded = Buffer::build(dtype.bytes(rows * pitch) as u64, "the packed rows", |out| {
            for row in (0..rows).take_while(|_| columns > 0) {
                bits::copy(&self.values, row * columns, out, row * pitch, columns, width);
            }
            Ok(())
        })?;
        Ok((padded, packing))
    }
}

/// One element of a flat array, of any width, if the array is that long.
fn element(array: &[u8], dtype: DType, index: usize) -> Option<Number> {
    let width = dtype.bits();
    let bit = |place| bits::get(array, 1, index * width + place) << place;
    (index < array.len() * 8 / width).then(|| Number::decode(dtype, (0..width).map(bit).sum()))
}
