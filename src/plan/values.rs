//! What happens to stored values before they are placed: mirroring, scaling and casts.

use super::{Gather, Layer, gather::MOST_WINDOWS};
use crate::{
    Buffer, DType, Diagnostic, Error, Number, Result, Symmetry,
    format::bits,
    layout::{Layout, Preimages, count},
    storage::{Batch, Chain, Piece, Scales, Storage},
    system::memory,
};

impl Gather {
    /// The bits of what is not stored.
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

    fn shows_fill(&self) -> Result<bool> {
        if !self.storage.is_sparse() {
            return Ok(false);
        }
        memory::reserve(self.repeated()?.saturating_mul(size_of::<u128>() as u128), "the entries")?;
        let counts = self.entries(|found, _| Ok(found.sources.len() as u128))?;
        Ok(counts.into_iter().sum::<u128>() < self.count())
    }
}

fn out_of_range(what: &str, number: Number, dtype: DType) -> Error {
    let why = match number {
        Number::Complex(_, part) if part != 0.0 && !dtype.is_complex() => {
            "its imaginary part would be dropped"
        }
        _ => "it is out of range",
    };
    Error::request(format!("cannot convert {what} {number} to {dtype}: {why}"))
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
    pub fn piece(&self, batch: &Batch) -> Result<Piece> {
        match self.gather.storage.piece(batch).filter(|_| !self.converts()) {
            Some(piece) => Ok(piece),
            None => {
                Ok(Piece::of(self.values(batch)?, batch.elements() * self.gather.dtype().bits()))
            }
        }
    }

    /// All values within the bounds of the layout.
    pub fn chain(&self) -> Result<Chain> {
        Chain::new(self.walk(|batch| self.piece(&batch))?)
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
            None => Ok((self.chain()?.read()?, self.layout.positions_in_bounds())),
        }
    }

    /// The batch's values in the gather's type. One that cannot be converted is an error only if
    /// the view shows it: padding may hold anything.
    pub fn values(&self, batch: &Batch) -> Result<Buffer> {
        let storage = &self.gather.storage;
        let (mut values, mut dtype, len) = (storage.read(batch)?, storage.dtype, batch.elements());
        if dtype == DType::Bool {
            values = values.iter().map(|&byte| byte != 0).collect::<Vec<_>>().into();
        }
        if self.symmetry() != Symmetry::Symmetric {
            let symmetry = self.symmetry();
            let (mirrored, failed) =
                map_by_table(&values, len, dtype, dtype, |bits| symmetry.mirror_bits(dtype, bits));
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
        if let Some(scales) = storage.scales.as_ref().filter(|_| self.gather.dequantizes) {
            (values, dtype) = (dequantize(&values, storage, scales, batch)?, DType::F32);
        }
        for &to in &self.gather.casts {
            let (converted, failed) = cast(&values, len, dtype, to);
            if let Some(index) = self.first_shown(batch, failed)? {
                let number = Number::decode(dtype, bits::get(&values, dtype.bits(), index));
                return Err(out_of_range("the value", number, to));
            }
            (values, dtype) = (converted, to);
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
            let stored = Preimages::of_blocks(&batch.columns, &batch.tail, elements);
            let Preimages { columns, sources } =
                stage.corner_preimages(stored, &structure.deepest().map(|last| !last));
            let mirrored = |&k: &usize| !structure.stores(columns[0][k], columns[1][k]);
            return Ok((0..sources.len()).find(mirrored).map(|k| sources[k]));
        }
        let mut shown = None;
        self.gather.for_each_invertible(MOST_WINDOWS, |window| {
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

/// The converted elements, and the indices of those that could not be converted.
#[inline(always)]
fn map(
    values: &[u8],
    len: usize,
    from: DType,
    to: DType,
    convert: impl Fn(u128) -> Option<u128>,
) -> (Buffer, Vec<usize>) {
    let (mut words, mut failed) = (vec![0_u64; to.bytes(len).div_ceil(8)], Vec::new());
    let out: &mut [u8] = bytemuck::cast_slice_mut(&mut words);
    for index in 0..len {
        match convert(bits::get(values, from.bits(), index)) {
            Some(converted) => bits::set(out, to.bits(), index, converted),
            None => failed.push(index),
        }
    }
    (Buffer::from(words).slice(0..to.bytes(len)), failed)
}

/// [`map`], which converts each bit pattern of a narrow type only once.
#[inline(always)]
fn map_by_table(
    values: &[u8],
    len: usize,
    from: DType,
    to: DType,
    convert: impl Fn(u128) -> Option<u128>,
) -> (Buffer, Vec<usize>) {
    if from.bits() > 8 {
        return map(values, len, from, to, convert);
    }
    let table: Vec<_> = (0..1 << from.bits()).map(convert).collect();
    map(values, len, from, to, |bits| table[bits as usize])
}

fn cast(values: &[u8], len: usize, from: DType, to: DType) -> (Buffer, Vec<usize>) {
    // The common pairs get loops with their types compiled in.
    macro_rules! specialized {
        ($($from:ident $to:ident),*) => {
            match (from, to) {
                $((DType::$from, DType::$to) => map(values, len, DType::$from, DType::$to, |bits| {
                    Number::decode(DType::$from, bits).encode(DType::$to)
                }),)*
                _ => map_by_table(values, len, from, to, |bits| Number::decode(from, bits).encode(to)),
            }
        };
    }
    specialized!(F64 F32, F32 F64, F32 F16, F32 BF16, F16 F32, BF16 F32)
}

/// Codes or scales as the `float32`s that they mean.
fn singles(bytes: &[u8], len: usize, dtype: DType) -> Vec<f32> {
    /// Looks up all the elements of a byte at once.
    fn by_bytes<const PER_BYTE: usize>(bytes: &[u8], dtype: DType) -> Vec<f32> {
        let value = |byte: usize, k| {
            Number::decode(dtype, bits::get(&[byte as u8], dtype.bits(), k)).real() as f32
        };
        let table: [[f32; PER_BYTE]; 256] =
            std::array::from_fn(|byte| std::array::from_fn(|k| value(byte, k)));
        bytes.iter().map(|&byte| table[usize::from(byte)]).collect::<Vec<_>>().into_flattened()
    }
    let mut values = match dtype.bits() {
        2 => by_bytes::<4>(bytes, dtype),
        4 => by_bytes::<2>(bytes, dtype),
        8 => by_bytes::<1>(bytes, dtype),
        16 => bytemuck::pod_collect_to_vec(&cast(bytes, len, dtype, DType::F32).0),
        _ => bytemuck::pod_collect_to_vec(bytes),
    };
    values.truncate(len);
    values
}

fn dequantize(codes: &[u8], storage: &Storage, scales: &Scales, batch: &Batch) -> Result<Buffer> {
    let grid = scales.batch(storage, batch);
    let factors = singles(&scales.storage.read(&grid)?, grid.elements(), scales.storage.dtype);
    let mut values = singles(codes, batch.elements(), storage.dtype);
    let places = scales.of_tail(storage, &batch.tail).positions_in_bounds();
    let program = places.flattened(1).program();
    let stride = program.step.map_or(0, |(_, stride)| stride as usize);
    let mut registers = Vec::new();
    for (block, factors) in
        values.chunks_mut(batch.block_size()).zip(factors.chunks(grid.block_size()))
    {
        let mut done = 0;
        while done < block.len() {
            let (place, run) = program.run(&[0, done as u64], &mut registers);
            let end = done + run.min((block.len() - done) as u64) as usize;
            let (values, factors) = (block[done..end].iter_mut(), &factors[place as usize..]);
            match (stride, factors[0]) {
                (0, factor) => values.for_each(|value| *value *= factor),
                _ => values
                    .zip(factors.iter().step_by(stride))
                    .for_each(|(value, factor)| *value *= factor),
            }
            done = end;
        }
    }
    Ok(values.into())
}
