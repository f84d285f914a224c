//! A dense tensor in memory.

use crate::{
    Buffer, DType, Error, Number, Packing, Result, ScaleGrid, Unit,
    format::bits,
    layout::{bytes, count},
};

/// A dense tensor in memory, of any type. Packed and quantized values are kept as they are.
#[derive(Clone, Debug)]
pub struct Dense {
    /// The logical shape.
    pub shape: Vec<u64>,
    /// The type of the values, or of the codes if there are scales.
    pub dtype: DType,
    /// The elements in row-major order, without padding between rows.
    pub values: Buffer,
    /// The scales of a quantized tensor.
    pub scales: Option<ScaleGrid<Buffer>>,
}

impl Dense {
    /// The element at a row-major position, without its scale.
    pub fn get(&self, position: usize) -> Option<Number> {
        let width = self.dtype.bits();
        let held =
            (position as u128) < count(&self.shape) && position < self.values.len() * 8 / width;
        held.then(|| Number::decode(self.dtype, bits::get(&self.values, width, position)))
    }

    /// The logical value at these coordinates: a code is multiplied by its scale.
    pub fn value(&self, coordinates: &[u64]) -> Option<Number> {
        let position = |coordinates: &mut dyn Iterator<Item = u64>, shape: &[u64]| {
            shape.iter().try_fold(0, |outer, &extent| {
                Some(outer * extent + coordinates.next().filter(|&x| x < extent)?)
            })
        };
        let element = self.get(position(&mut coordinates.iter().copied(), &self.shape)? as usize)?;
        let Some(ScaleGrid { block, shape, dtype, data }) = self.scales.clone() else {
            return Some(element);
        };
        let place = position(
            &mut coordinates.iter().zip(block).filter_map(|(x, block)| x.checked_div(block)),
            &shape,
        )?;
        let scale = Self { shape, dtype, values: data, scales: None }.get(place as usize)?;
        Some(Number::Real((element.real() as f32 * scale.real() as f32).into()))
    }

    /// The values with each row padded by zeros to whole units, and their description.
    pub fn to_packed(&self, unit: Unit) -> Result<(Buffer, Packing)> {
        if bytes(&self.shape, self.dtype) > self.values.len() as u128 {
            return Err(Error::request(format!(
                "{} bytes are too few for the shape {:?}",
                self.values.len(),
                self.shape
            )));
        }
        let packing = Packing::padded_rows(self.dtype, unit, &self.shape)?;
        let (width, columns) = (self.dtype.bits(), self.shape[packing.axis] as usize);
        let (rows, pitch) =
            (count(&self.shape[..packing.axis]) as usize, columns + packing.padding as usize);
        let padded =
            Buffer::build(self.dtype.bytes(rows * pitch) as u64, "the packed rows", |out| {
                for row in (0..rows).take_while(|_| columns > 0) {
                    bits::copy(&self.values, row * columns, out, row * pitch, columns, width);
                }
                Ok(())
            })?;
        Ok((padded, packing))
    }
}
