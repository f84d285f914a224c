//! One quantized matrix, as the parts and the scheme that compressed-tensors has for it.
//!
//! That library has a scale, and perhaps a zero, for each group of a row, and its groups divide the
//! row. A cut through a group leaves smaller ones: 96 columns in groups of 64 become three groups of
//! 32, of which the first two have the same scale. So no value changes.

use num_integer::gcd;
use serde_json::{Value, json};

use super::{inexact, no_layer};
use crate::{
    Buffer, DType, Dense, Device, Error, Formula, Grid, Result, Role, Tensor, Unit, cpu,
    format::bits,
    io::{Outgoing, checkpoint, put, safetensors::Writer},
    layout::grid_shape,
    plan::Gather,
    tensor::Parts,
};

const LONGEST_USUAL_GROUP: u64 = 128;

/// A quantized matrix on its way to the file.
pub(super) struct Layer<'a, 'b> {
    name: &'a str,
    writer: &'a mut Writer<'b>,
    shape: [u64; 2],
    dtype: DType,
    codes: Buffer,
    /// If the codes are half of what their table has: the size of a group, and each scale doubled.
    doubled: Option<(u64, Buffer)>,
    formula: Formula<Gather>,
    /// The largest block in which no operand changes.
    grain: [u64; 2],
}

impl<'a, 'b> Layer<'a, 'b> {
    pub fn new(tensor: &Tensor, name: &'a str, writer: &'a mut Writer<'b>) -> Result<Self> {
        let &[rows @ 1..=u64::MAX, columns @ 1..=u64::MAX] = tensor.shape() else {
            return Err(no_layer("it is no matrix with elements"));
        };
        let Parts { elements: codes, formula } = tensor.parts(&Device::Cpu, true)?;
        let (formula, shape) = (formula.unwrap_or_default(), [rows, columns]);
        let grains = formula.operands().map(|(_, operand)| operand.layout.grain());
        let grain = grains.fold(shape.to_vec(), |all, own| {
            crate::values::dequantize::common_group(&all, &own, &shape)
        });
        let refusal = match () {
            () if formula.get(Role::Offsets).is_some() => Some("it has offsets"),
            () if formula.get(Role::Scales).is_none() => Some("it has no scales"),
            () if grain[1] == 1 && tensor.is_in_act_order() => Some("its columns are in act-order"),
            () => None,
        };
        refusal.map_or(Ok(()), |why| Err(inexact(why)))?;
        let (dtype, codes, grain) = (codes.dtype(), cpu::to_buffer(&codes)?, [grain[0], grain[1]]);
        Self { name, writer, shape, dtype, codes, doubled: None, formula, grain }.without_table()
    }

    /// The library has no tables, so the codes become their entries, if some type of its holds those.
    fn without_table(self) -> Result<Self> {
        let Some(table) = self.formula.table(Role::Codes) else { return Ok(self) };
        // GGUF has floats of 4 bits doubled, and their scales halved.
        let doubled = self.doubled_scales()?;
        let floats = doubled.as_ref().map(|_| (DType::F4E2M1, 0.5));
        let integers = [DType::I2, DType::I4, DType::I8].map(|dtype| (dtype, 1.0));
        let len = (self.shape[0] * self.shape[1]) as usize;
        let recoded = |(dtype, factor): (DType, f32)| {
            Some((dtype, entries((self.dtype, &self.codes, len), table, factor, dtype)?))
        };
        let found = floats.into_iter().chain(integers).find_map(recoded);
        let (dtype, codes) = found
            .ok_or_else(|| inexact("its codes go through a table, and not to small integers"))?;
        Ok(Self { dtype, codes, doubled: doubled.filter(|_| dtype == DType::F4E2M1), ..self })
    }

    /// Twice the entries of the scales' table, as those of MXFP4 or else of NVFP4, with their group.
    fn doubled_scales(&self) -> Result<Option<(u64, Buffer)>> {
        let is_alone = self.formula.operands().count() == 1;
        let Some(table) = self.formula.table(Role::Scales).filter(|_| is_alone) else {
            return Ok(None);
        };
        for (size, dtype) in [(32, DType::F8E8M0), (16, DType::F8E4M3)] {
            if self.row_groups().0[1].is_multiple_of(size)
                && let Some((stored, scales)) = self.grid(Role::Scales, &[1, size])?
                && let len = (self.shape[0] * self.shape[1] / size) as usize
                && let Some(doubled) = entries((stored, &scales, len), table, 2.0, dtype)
            {
                return Ok(Some((size, doubled)));
            }
        }
        Ok(None)
    }

    /// Writes the parts, and gives their scheme.
    pub fn write(self) -> Result<Value> {
        match self.dtype {
            DType::F4E2M1 | DType::F8E4M3 if self.formula.get(Role::Zeros).is_some() => {
                Err(inexact("its float codes have zeros"))
            }
            DType::F4E2M1 => self.floats_of_4_bits(),
            DType::F8E4M3 => self.floats_of_8_bits(),
            DType::F8E5M2 => Err(inexact("its codes are float8_e5m2")),
            _ => self.integers(),
        }
    }

    fn add(&mut self, part: &str, dtype: DType, shape: &[u64], bytes: &[u8]) -> Result<()> {
        let (name, count) = (format!("{}{part}", self.name), shape.iter().product());
        let write = Box::new(|file: &mut dyn std::io::Write| put(file, bytes));
        self.writer.add(Outgoing { name, dtype, count, write }, shape.into())
    }

    /// The elements in this role, one for each `block`, in their lane.
    fn grid(&self, role: Role, block: &[u64]) -> Result<Option<(DType, Buffer)>> {
        let sample = |all: &Gather| cpu::to_buffer(&all.sampled(block));
        self.formula.get(role).map(|all| Ok((all.dtype(), sample(all)?))).transpose()
    }

    /// Writes a scale for each `block`. Those that are no plain floats are worked out in `float32`, which
    /// is just what the formula does with them.
    fn add_scales(&mut self, block: &[u64], shape: &[u64]) -> Result<()> {
        let (grid, nested) = (grid_shape(&self.shape, block), self.formula.nested(Role::Scales));
        let (dtype, scales) = self.grid(Role::Scales, block)?.expect("a layer has scales");
        if nested.is_none() && matches!(dtype, DType::F16 | DType::BF16 | DType::F32) {
            return self.add("_scale", dtype, shape, &scales);
        }
        let sample = |role: Role, _: &Gather| {
            let (dtype, data) = self.grid(role, block)?.expect("it is an operand");
            Ok::<_, Error>(Grid::new(&grid, &[1, 1], dtype, data))
        };
        let (grids, mut values) = (self.formula.try_map(sample)?, Vec::new());
        for place in 0..grid.iter().product::<u64>() as usize {
            let element = |own: &Grid<Buffer>| {
                own.dtype.single(bits::get(&own.data, own.dtype.bits(), place))
            };
            let stored = dtype.single(bits::get(&scales, dtype.bits(), place));
            values.push(grids.decode(Role::Scales, stored, &element));
        }
        self.add("_scale", DType::F32, shape, bytemuck::cast_slice(&values))
    }

    /// The rows of `codes`, padded to whole units.
    fn add_packed(&mut self, codes: Buffer, unit: Unit, dtype: DType) -> Result<()> {
        let (rows, packing) = Dense::new(self.shape, self.dtype, codes).to_packed(unit)?;
        self.add("_packed", dtype, &packing.shape, &rows)
    }

    /// The groups of a row: the longest that divide it.
    fn row_groups(&self) -> ([u64; 2], Value) {
        match gcd(self.grain[1], self.shape[1]) {
            size if size == self.shape[1] => ([1, size], json!({"strategy": "channel"})),
            size => ([1, size], json!({"strategy": "group", "group_size": size})),
        }
    }

    /// Codes and zeros are stored with half their range added, so a signed one has its top bit turned.
    fn integers(mut self) -> Result<Value> {
        let ((block, mut weights), dtype) = (self.row_groups(), self.dtype);
        // A short row is likely one of the groups that other layers have, whose scheme it then shares.
        if block[1] <= LONGEST_USUAL_GROUP {
            weights = json!({"strategy": "group", "group_size": block[1]});
        }
        let (width, grid) = (dtype.bits(), grid_shape(&self.shape, &block));
        let half = 1 << (width - 1);
        let turn = if dtype.is_signed_integer() { half } else { 0 };
        let (zero_type, zeros) = self
            .grid(Role::Zeros, &block)?
            .unwrap_or_else(|| (DType::U8, vec![0_u8; (grid[0] * grid[1]) as usize].into()));
        // Each word holds the zeros of neighbouring rows.
        let (per_word, groups) = (32 / width, grid[1] as usize);
        let (mut words, mut is_symmetric) =
            (vec![0_u32; (grid[0] as usize).div_ceil(per_word) * groups], true);
        for place in 0..grid[0] as usize * groups {
            let zero = zero_type.single(bits::get(&zeros, zero_type.bits(), place)) + turn as f32;
            if zero.fract() != 0.0 || !(0.0..(2 * half) as f32).contains(&zero) {
                return Err(inexact(format_args!(
                    "the zero point {zero} does not fit in {width} bits"
                )));
            }
            let row = place / groups;
            words[row / per_word * groups + place % groups] |=
                (zero as u32) << (row % per_word * width);
            is_symmetric &= zero == half as f32;
        }
        let top_bits = bits::repeat(turn, width) as u8;
        let codes = Vec::from_iter(self.codes.iter().map(|byte| byte ^ top_bits));
        self.add_packed(codes.into(), Unit::U32, DType::I32)?;
        self.add_scales(&block, &grid)?;
        if !is_symmetric {
            self.add(
                "_zero_point",
                DType::I32,
                &[(words.len() / groups) as u64, grid[1]],
                bytemuck::cast_slice(&words),
            )?;
        }
        self.add("_shape", DType::I64, &[2], bytemuck::cast_slice(&self.shape.clone()))?;
        weights["symmetric"] = is_symmetric.into();
        Ok(scheme("pack-quantized", "int", width, weights))
    }

    fn floats_of_8_bits(mut self) -> Result<Value> {
        let (block, weights) = match self.grain {
            whole if whole == self.shape => (whole, json!({"strategy": "tensor"})),
            [1, _] => self.row_groups(),
            block => (block, json!({"strategy": "block", "block_structure": block})),
        };
        let grid =
            if weights["strategy"] == "tensor" { vec![1] } else { grid_shape(&self.shape, &block) };
        self.add("", DType::F8E4M3, &self.shape.clone(), &self.codes.clone())?;
        self.add_scales(&block, &grid).map(|()| scheme("float-quantized", "float", 8, weights))
    }

    /// MXFP4 or NVFP4, whose groups have fixed sizes.
    fn floats_of_4_bits(mut self) -> Result<Value> {
        let is_alone = self.formula.operands().count() == 1;
        let scales = self.formula.get(Role::Scales).map(Gather::dtype);
        let doubled = self.doubled.take();
        let (size, global) = match (scales, self.formula.table(Role::Scales)) {
            _ if let Some((size, _)) = doubled => (size, (size == 16).then_some(1.0)),
            (Some(DType::F8E8M0), _) if is_alone => (32, None),
            (Some(DType::F8E4M3), _) if is_alone => (16, Some(1.0)),
            (Some(DType::U8), Some(table)) if is_alone && let Some(global) = divisor_of(table) => {
                (16, Some(global))
            }
            (Some(DType::F8E4M3), _) if self.formula.get(Role::ScaleScales).is_some() => {
                return Err(inexact("its scales have a factor, where that library has a divisor"));
            }
            _ => {
                return Err(inexact(
                    "its scales are neither powers of two, nor float8_e4m3 over one divisor",
                ));
            }
        };
        let (block, grid) = ([1, size], grid_shape(&self.shape, &[1, size]));
        if !self.row_groups().0[1].is_multiple_of(size) {
            return Err(inexact(format_args!(
                "floats of 4 bits need whole groups of {size} along each row"
            )));
        }
        self.add_packed(self.codes.clone(), Unit::U8, DType::U8)?;
        let scales = match doubled {
            Some((_, scales)) => scales,
            None => self.grid(Role::Scales, &block)?.expect("a layer has scales").1,
        };
        let (format, strategy, dtype, torch_type) = match global {
            Some(_) => {
                ("nvfp4-pack-quantized", "tensor_group", DType::F8E4M3, "torch.float8_e4m3fn")
            }
            None => ("mxfp4-pack-quantized", "group", DType::U8, "torch.uint8"),
        };
        self.add("_scale", dtype, &grid, &scales)?;
        global
            .map(|global| self.add("_global_scale", DType::F32, &[1], &global.to_le_bytes()))
            .transpose()?;
        Ok(scheme(
            format,
            "float",
            4,
            json!({"strategy": strategy, "group_size": size, "scale_dtype": torch_type}),
        ))
    }
}

/// The entry of `table` for each of so many codes, times `factor`, as elements of `to`. `None` unless
/// that type holds them all exactly.
fn entries(
    (from, codes, len): (DType, &[u8], usize),
    table: &[f32],
    factor: f32,
    to: DType,
) -> Option<Buffer> {
    let find = |entry: &f32| {
        (0..1 << to.bits()).find(|&bits| to.single(bits).to_bits() == (entry * factor).to_bits())
    };
    let (found, mut out) = (Vec::from_iter(table.iter().map(find)), vec![0_u8; to.bytes(len)]);
    for place in 0..len {
        let code = bits::get(codes, from.bits(), place) as usize;
        bits::set(&mut out, to.bits(), place, (*found.get(code)?)?);
    }
    Some(out.into())
}

/// The number that `table` has each `float8_e4m3` divided by. It lies beside the reciprocal of the
/// entry for 1.
fn divisor_of(table: &[f32]) -> Option<f32> {
    const ONE: usize = 0x38;
    let near = (1.0 / table[ONE]).to_bits();
    let mut candidates =
        [0, -1, 1, -2, 2].map(|step| f32::from_bits(near.wrapping_add_signed(step))).into_iter();
    candidates.find(|&global| checkpoint::quotients(global) == table)
}

fn scheme(format: &str, kind: &str, bits: usize, mut weights: Value) -> Value {
    (weights["type"], weights["num_bits"], weights["dynamic"]) =
        (kind.into(), bits.into(), false.into());
    weights["symmetric"] = weights["symmetric"].as_bool().unwrap_or(true).into();
    json!({"format": format, "weights": weights})
}
