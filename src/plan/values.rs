//! What happens to stored elements before they are placed: mirroring, the formula, and casts.
//!
//! They happen in that order, to one batch at a time, on the thread that has read it. The code 3
//! with the scale 0.5 becomes the `float32` 1.5, and `astype(int8)` then makes that 1.

use super::{Gather, Layer, gather::MOST_WINDOWS};
use crate::{
    Buffer, DType, Detail, Diagnostic, Error, Number, Operand, Result, Symmetry,
    format::bits,
    layout::{Layout, Points, count},
    storage::{ArraySlice, Batch, JoinedSlices, Storage},
    system::memory,
    values::{
        cast::{cast, map_by_table},
        dequantize::dequantize,
    },
};

impl Gather {
    /// The type of a result on the host. [`dtype`](Self::dtype) is its [lane](DType::lane).
    pub fn declared(&self) -> DType {
        if self.dequantizes || !self.casts.is_empty() {
            self.dtype()
        } else {
            self.storage.declared
        }
    }
    /// The view as an operand, with the block within which its element does not change.
    pub fn as_operand(&self) -> Operand {
        Operand { dtype: self.declared(), block: Some(self.layout.grain()) }
    }

    /// The bits of what is not stored. A fill that a cast cannot hold is an error only if the view
    /// shows it.
    pub fn fill(&self) -> Result<u128> {
        let (mut bits, mut dtype) =
            (self.storage.fill, Self { casts: Vec::new(), ..self.clone() }.dtype());
        for &cast in &self.casts {
            let number = Number::decode(dtype, bits);
            match number.encode(cast) {
                Some(converted) => (bits, dtype) = (converted, cast),
                None if self.shows_fill()? => return Err(out_of_range("the fill", number, cast)),
                None => return Ok(0),
            }
        }
        Ok(bits)
    }

    /// Whether any element of the view is not stored. This counts all those that are.
    fn shows_fill(&self) -> Result<bool> {
        if !self.storage.is_sparse() {
            return Ok(false);
        }
        memory::reserve(self.repeated()?.saturating_mul(size_of::<u128>() as u128), "the entries")?;
        let counts = self.entries(&|found, _| Ok(found.sources.len() as u128))?;
        Ok(counts.into_iter().sum::<u128>() < self.count())
    }
}

pub(crate) fn out_of_range(what: &str, number: Number, dtype: DType) -> Error {
    let why = match number {
        Number::Complex(_, part) if part != 0.0 && !dtype.is_complex() => {
            "its imaginary part would be dropped"
        }
        _ => "it is out of range",
    };
    Error::request(format!("cannot convert {what} {number} to {dtype}: {why}"))
        .with(Detail::Value { value: number, dtype })
}

/// So many elements that `write` fills. Only packed ones may leave some bits as they are.
fn new_batch(
    dtype: DType,
    len: usize,
    write: impl FnOnce(&mut [u8]) -> Result<()>,
) -> Result<Buffer> {
    let build = if dtype.is_packed() { Buffer::build } else { Buffer::overwrite };
    build(dtype.bytes(len) as u64, "a batch of values", write)
}

impl Layer<'_> {
    fn symmetry(&self) -> Symmetry {
        let structure = self.gather.storage.structure.as_ref().filter(|_| self.mirrored);
        structure.map_or(Symmetry::Symmetric, |(structure, _)| structure.symmetry)
    }

    /// Whether the values differ from the stored bytes.
    pub fn converts(&self) -> bool {
        let gather = self.gather;
        gather.dequantizes
            || !gather.casts.is_empty()
            || gather.storage.dtype == DType::Bool
            || self.symmetry() != Symmetry::Symmetric
    }

    /// The batch's values, left in their array if they need no work.
    pub fn array_slice(&self, batch: &Batch) -> Result<ArraySlice> {
        match self.gather.storage.array_slice(batch).filter(|_| !self.converts()) {
            Some(slice) => Ok(slice),
            None => Ok(ArraySlice::of(
                self.values(batch)?,
                batch.elements() * self.gather.dtype().bits(),
            )),
        }
    }

    /// All values within the bounds of the layout.
    pub fn slices(&self) -> Result<JoinedSlices> {
        JoinedSlices::new(self.walk(|batch| self.array_slice(&batch))?)
    }

    /// The values of a dense storage, and where the view's are among them. Those in memory stay
    /// there if they need no work.
    pub fn dense_values(&self) -> Result<(Buffer, Layout)> {
        let Storage { shape, first, .. } = &*self.gather.storage;
        match self.gather.storage.values().in_memory().filter(|_| !self.converts()) {
            Some(values) => {
                let block = Layout::strided(&[count(shape) as u64], &[1], *first as i64);
                Ok((values.clone(), self.layout.positions_in(shape).over(&block)))
            }
            None => Ok((self.slices()?.read()?, self.layout.positions_in_bounds())),
        }
    }

    /// The batch's values in the gather's type. One that cannot be converted is an error only if
    /// the view shows it: padding may hold anything.
    pub fn values(&self, batch: &Batch) -> Result<Buffer> {
        let Gather { dequantizes, casts, .. } = self.gather;
        if !dequantizes && casts.is_empty() {
            return self.elements(batch);
        }
        new_batch(self.gather.dtype(), batch.elements(), |out| self.convert_into(batch, out))
    }

    /// Like [`values`](Self::values), where there is a formula or a cast. The last of those writes to
    /// `out`, which is aligned for its type.
    pub fn convert_into(&self, batch: &Batch, out: &mut [u8]) -> Result<()> {
        let (Gather { storage, casts, dequantizes, .. }, len) = (self.gather, batch.elements());
        let formula = storage.formula.as_ref().filter(|_| *dequantizes);
        let types = Vec::from_iter(formula.map(|_| DType::F32).into_iter().chain(casts.clone()));
        let (mut values, mut from) = (self.elements(batch)?, storage.dtype);
        for (step, &to) in types.iter().enumerate() {
            let convert = |out: &mut [u8]| {
                if let Some(formula) = formula.filter(|_| step == 0) {
                    let out = bytemuck::cast_slice_mut(out);
                    return dequantize(&values, storage, formula, batch, out);
                }
                let failed = cast(&values, len, [from, to], out);
                let Some(index) = self.first_shown(batch, failed)? else { return Ok(()) };
                let number = Number::decode(from, bits::get(&values, from.bits(), index));
                Err(out_of_range("the value", number, to))
            };
            if step + 1 == types.len() {
                return convert(out);
            }
            (values, from) = (new_batch(to, len, convert)?, to);
        }
        Ok(())
    }

    /// The batch's stored elements, or their mirrors.
    fn elements(&self, batch: &Batch) -> Result<Buffer> {
        let storage = &self.gather.storage;
        let (mut values, dtype, len) = (storage.read(batch)?, storage.dtype, batch.elements());
        if dtype == DType::Bool {
            values = values.iter().map(|&byte| byte != 0).collect::<Vec<_>>().into();
        }
        if self.symmetry() != Symmetry::Symmetric {
            let symmetry = self.symmetry();
            let (mirror, mut failed) = (|bits| symmetry.mirror_bits(dtype, bits), Vec::new());
            let mirrored = Buffer::build(dtype.bytes(len) as u64, "a batch of values", |out| {
                failed = map_by_table((&values, len), [dtype; 2], out, mirror);
                Ok(())
            })?;
            if let Some(index) = self.first_shown(batch, failed)? {
                let number = Number::decode(dtype, bits::get(&values, dtype.bits(), index));
                let fault = Diagnostic::error(
                    "structure-negation",
                    "a value of a skew matrix has no negative",
                );
                let fault = fault.in_array("values", Some(storage.position(batch, index)));
                return Err(fault.expected(format!("more than the least {dtype}"), number).into());
            }
            values = mirrored;
        }

        Ok(values)
    }

    /// Checks that a batch of a skew matrix of integers has a mirror. Only the least one lacks it.
    pub fn check_negatable(&self, batch: &Batch) -> Result<()> {
        let (values, width) = (self.gather.storage.read(batch)?, self.gather.storage.dtype.bits());
        let is_least = |unit: &[u8], k| bits::get(unit, width, k) == 1 << (width - 1);
        let any = if width <= 8 {
            let holds: [bool; 256] =
                std::array::from_fn(|byte| (0..8 / width).any(|k| is_least(&[byte as u8], k)));
            values.iter().any(|&byte| holds[usize::from(byte)])
        } else {
            (0..batch.elements()).any(|k| is_least(&values, k))
        };
        if any { self.values(batch).map(drop) } else { Ok(()) }
    }

    /// The first of these `elements` of the batch that appears in the view.
    fn first_shown(&self, batch: &Batch, elements: Vec<usize>) -> Result<Option<usize>> {
        if elements.is_empty() {
            return Ok(None);
        }
        // The mirror of a whole `iso` matrix may repeat one value too often to visit each place.
        if let (true, Some(mirror), Some((structure, _)), Some(stage)) = (
            self.mirrored,
            &self.gather.mirror,
            &self.gather.storage.structure,
            self.layout.single_stage(),
        ) && mirror.matrix == Layout::identity(&self.layout.shape())
        {
            let stored = Points::of_blocks(&batch.columns, &batch.tail, elements);
            let Points { columns, sources } =
                stage.locate_corners(stored, &structure.deepest().map(|last| !last));
            let mirrored = |&k: &usize| !structure.stores(columns[0][k], columns[1][k]);
            return Ok((0..sources.len()).find(mirrored).map(|k| sources[k]));
        }
        let mut shown = None;
        self.gather.for_each_invertible(MOST_WINDOWS, &mut |window| {
            for layer in window.gather.layers().iter().filter(|one| one.mirrored == self.mirrored) {
                layer.locate(batch, elements.iter().copied(), &mut |found| {
                    shown = shown.or(found.sources.first().copied());
                    false
                });
            }
            Ok(())
        })?;
        Ok(shown)
    }
}

#[cfg(test)]
mod tests {
    use crate::{DType, Dense, Formula, Grid, Tensor};

    #[test]
    fn the_formula_comes_before_a_cast() {
        let formula = Formula::scaled(Grid::new(&[1], &[1], DType::F32, vec![0.5_f32].into()));
        let codes = Dense::new([1], DType::I8, vec![3_i8]).with_formula(formula);
        let values = Tensor::from_dense(codes).unwrap();
        assert_eq!(values.to_ndarray::<f32>().unwrap()[0], 1.5);
        assert_eq!(values.astype(DType::I8).unwrap().to_ndarray::<i8>().unwrap()[0], 1);
    }
}
