//! The operands of a launch that dequantizes: uploaded, and described to the kernels.
//!
//! A kernel gets the formula as a list of parts that name each other by their places. `Q4_1` is
//! `[codes, scales, offsets]`, where the codes have the scale 1 and the offset 2. All tables share one
//! buffer: if codes of 4 bits have one, that of the scales starts at entry 16.

use std::ops::Range;

use binsparse_kernels::{
    codec::{BlockOperandLaunch, BlockOperandsLaunch},
    formula::{DecoderLaunch, Formula as KernelFormula, Part},
    number::Number,
    source::{OperandLaunch, OperandsLaunch},
};
use cubecl::server::Handle;

use super::{
    Gpu,
    arguments::{Fixed, GIVEN, buffer, format},
    array::DeviceArray,
    input::{Input, fits},
};
use crate::{
    DType, Detail, Error, Formula, Result, Role,
    layout::{Layout, Program, count, extents},
    plan::Layer,
    storage::{ArraySlice, JoinedSlices, StoredOperand},
};

/// What a launch needs to turn its input, which is codes, into values.
#[derive(Clone)]
pub(super) struct FormulaInput {
    pub codes: DType,
    pub operands: Formula<OperandInput>,
    /// All tables, one after the other, each with an entry for every pattern of its lane.
    tables: Option<Handle>,
    /// Whether the device takes inline PTX.
    ptx: bool,
}

#[derive(Clone)]
pub(super) struct OperandInput {
    /// It has no keys: its blocks are found through those of the codes.
    pub input: Input,
    pub dtype: DType,
    /// Its elements in each stored block of a sparse tensor.
    per_block: u64,
    /// From a code's offset in such a block to its element among them.
    in_block: Option<Layout>,
}

/// The buffers that a kernel binds to evaluate `formula`: the codes, at most two more to find them,
/// the operands, the tables, the faults and the output.
pub(super) fn bindings<T>(formula: &Formula<T>, is_sparse: bool) -> usize {
    let to_find_codes = if is_sparse { 2 } else { 1 };
    1 + to_find_codes + formula.operands().count() + formula.tables().count().min(1) + 2
}

impl FormulaInput {
    fn new(gpu: &Gpu, codes: DType, operands: Formula<OperandInput>) -> Self {
        let mut input = Self { codes, operands, tables: None, ptx: gpu.runtime.takes_ptx() };
        let mut entries = Vec::<f32>::new();
        for (role, table) in input.operands.tables() {
            let end = entries.len() + input.table_len(role);
            entries.extend(table);
            entries.resize(end, 0.0);
        }
        input.tables =
            (!entries.is_empty()).then(|| gpu.send_words(bytemuck::cast_slice(&entries)));
        input
    }

    /// For operands that are on the device. `None` if a launch cannot address them.
    pub fn resident(
        gpu: &Gpu,
        codes: DType,
        formula: &Formula<DeviceArray>,
    ) -> Result<Option<Self>> {
        let (found, limit) = (bindings(formula, false), gpu.bindings());
        if found > limit {
            let why = format!(
                "this formula needs {found} buffers at once, and the GPU binds {limit}; \
                 convert the values with `astype` before they go to the GPU"
            );
            return Err(Error::request(why)
                .with(Detail::Limit { found: found as u128, limit: limit as u128 }));
        }
        let operand = |_, array: &DeviceArray| {
            let input = array.input().ok_or(())?;
            Ok::<_, ()>(OperandInput { input, dtype: array.dtype, per_block: 0, in_block: None })
        };
        Ok(formula.try_map(operand).ok().map(|operands| Self::new(gpu, codes, operands)))
    }

    /// Reads and uploads the operands of `codes`, of which so many `blocks` were uploaded. `None` if
    /// one is too much for a launch.
    pub fn upload(
        gpu: &Gpu,
        codes: Layer,
        formula: &Formula<StoredOperand>,
        blocks: u64,
    ) -> Result<Option<Self>> {
        let operands = formula.try_map(|_, operand| {
            // `Err(None)` ends the loop without an error.
            OperandInput::upload(gpu, codes, operand, blocks).map_err(Some)?.ok_or(None)
        });
        match operands {
            Ok(operands) => Ok(Some(Self::new(gpu, codes.gather.storage.dtype, operands))),
            Err(error) => error.map_or(Ok(None), Err),
        }
    }

    fn dtype(&self, role: Role) -> DType {
        self.operands.get(role).map_or(self.codes, |operand| operand.dtype)
    }

    fn table_len(&self, role: Role) -> usize {
        1 << self.dtype(role).bits()
    }

    /// The formula as a list of parts, with the codes first.
    fn shape(&self, values: DType) -> KernelFormula {
        let roles = [Role::Codes].into_iter().chain(self.operands.operands().map(|(role, _)| role));
        let roles: Vec<Role> = roles.collect();
        let part = |&role: &Role| {
            let before = self.operands.tables().take_while(|&(other, _)| other != role);
            let start: usize = before.map(|(other, _)| self.table_len(other)).sum();
            let place = |operand| roles.iter().position(|&role| role == operand);
            let [zero, scale, offset] = role.operands().map_or([None; 3], |roles| roles.map(place));
            let table = self.operands.table(role).map(|_| start as u32);
            Part { format: format(self.dtype(role)), table, zero, scale, offset }
        };
        KernelFormula::new(&Vec::from_iter(roles.iter().map(part)), format(values), self.ptx)
    }

    fn decoder(&self, values: DType, faults: &Handle) -> DecoderLaunch {
        let (formula, tables) =
            (self.shape(values), self.tables.as_ref().map(|all| buffer(all, 1)));
        let opaque_zero = Number::argument(0, !formula.chains_operations());
        DecoderLaunch::new(tables.into(), buffer(faults, 1), opaque_zero, formula)
    }

    /// The operands for the gather kernel, which finds them by these `programs`. They are `shared` if
    /// all values of a run have the same.
    pub fn for_gather(
        &self,
        fixed: Fixed,
        programs: &[Program],
        shared: bool,
        values: DType,
        faults: &Handle,
    ) -> OperandsLaunch {
        let operands = self.operands.operands().zip(programs).map(|((_, operand), program)| {
            OperandLaunch::new(
                fixed.source(&operand.input, program),
                GIVEN.number(operand.per_block),
            )
        });
        OperandsLaunch::new(operands.collect(), self.decoder(values, faults), shared)
    }

    /// The operands for the scatter kernel, which knows each code's block and its offset there.
    pub fn for_scatter(&self, fixed: Fixed, values: DType, faults: &Handle) -> BlockOperandsLaunch {
        let operands = self.operands.operands().map(|(_, operand)| {
            let in_block = operand.in_block.as_ref().expect("only sparse codes are scattered");
            let layout = fixed.program(&in_block.flattened(1).program());
            BlockOperandLaunch::new(
                buffer(&operand.input.data, 1),
                layout,
                GIVEN.number(operand.per_block),
            )
        });
        BlockOperandsLaunch::new(operands.collect(), self.decoder(values, faults))
    }
}

impl OperandInput {
    fn upload(
        gpu: &Gpu,
        codes: Layer,
        operand: &StoredOperand,
        blocks: u64,
    ) -> Result<Option<Self>> {
        let (storage, region) = (&operand.storage, codes.layout.bounds());
        let (tail, dtype) = (storage.tail, storage.dtype);
        let in_block = operand.layout_in_block(&region[tail..]);
        let grid: Vec<Range<u64>> = [&region[..tail], &in_block.bounds()].concat();
        let layout =
            codes.layout.clone().relative_to(&region).over(&operand.layout().window(&region));
        let each = count(extents(&grid[tail..]));
        if !layout.fits_launch()
            || !in_block.fits_launch()
            || !fits(gpu, each * u128::from(blocks), dtype)
        {
            return Ok(None);
        }
        let (per_block, slices) = match operand.is_single() {
            true => (0, vec![ArraySlice::of(vec![storage.first_value()?], dtype.bits())]),
            false => {
                let read = |batch| match storage.array_slice(&batch) {
                    Some(slice) => Ok(slice),
                    None => {
                        Ok(ArraySlice::of(storage.read(&batch)?, batch.elements() * dtype.bits()))
                    }
                };
                (
                    if storage.is_sparse() { each as u64 } else { 0 },
                    storage.walk_selection(&codes.select().with_block(&grid[tail..]), read)?,
                )
            }
        };
        let (data, layout) =
            (gpu.upload(&JoinedSlices::new(slices)?)?, layout.addressed(&grid, tail, 1));
        let input = Input { data, bits: dtype.bits() as u32, layout, keys: None };
        let in_block = storage.is_sparse().then(|| in_block.addressed(&grid[tail..], 0, 1));
        Ok(Some(Self { input, dtype, per_block, in_block }))
    }
}
