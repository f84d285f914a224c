//! Tensors as GGUF has them: plain, or as the records of the type whose formula they have.

use std::io::Write;

use super::save::Job;
use crate::{
    Buffer, DType, Device, Error, Member, Quantization, Record, Result, Role, SaveOptions, Tensor,
    cpu,
    io::{
        Outgoing, Shipment,
        catalog::ROOT,
        gguf::{
            self,
            types::{TYPES, Type},
        },
        put,
    },
    layout::{bands, count},
    system::watch,
    tensor::save::Output,
};

/// The values that are packed at a time.
const BAND: u64 = 1 << 22;
/// GGUF's number for `float32`.
const F32: u32 = 0;

pub(super) fn write(job: &Job, shipment: Shipment) -> Result<()> {
    let (mut pieces, mut has_blocks) = (Vec::new(), false);
    for slot in &job.tensors.slots {
        if let Some(parts) = slot.copied_to(Output::Gguf) {
            pieces.extend(parts.iter().map(|part| (part.name.clone(), part.shape.clone())));
            continue;
        }
        let (tensor, name) = (slot.open()?, if slot.name == ROOT { "values" } else { &slot.name });
        pieces.push((name.into(), tensor.shape().into()));
        has_blocks |= tensor.is_quantized();
        if let Some((name, block)) = factor(name, &tensor)? {
            let factors = tensor.shape()[0].div_ceil(block[0]);
            pieces.push((name, vec![factors]));
        }
    }
    let mut names = shipment.names.clone();
    names.extend(pieces.iter().map(|(name, _)| name.clone()));
    let shipment = Shipment { names, ..shipment };
    gguf::write(job.path, &shipment, (&pieces, has_blocks), |sink| {
        for (index, slot) in job.tensors.slots.iter().enumerate() {
            let Some(parts) = slot.copied_to(Output::Gguf) else {
                job.with_tensor(index, |tensor| send(&slot.name, tensor, job, sink))?;
                continue;
            };
            job.begin(index);
            for (part, number) in parts.iter().filter_map(|part| Some((part, part.ggml?))) {
                sink(
                    number,
                    Outgoing::from_array(&part.name, DType::U8, part.size, part.array(DType::U8)),
                )?;
            }
        }
        Ok(())
    })
}

/// The name and the block of the tensor's scale of scales, if GGUF can have that in a tensor of its
/// own: one `float32` for all, or one for each expert. Only NVFP4 may have it.
fn factor(name: &str, tensor: &Tensor) -> Result<Option<(String, Vec<u64>)>> {
    let (shape, formula) = (tensor.shape(), tensor.formula()?);
    let operand = formula.as_ref().and_then(|formula| formula.get(Role::ScaleScales));
    let found = operand.filter(|operand| operand.dtype == DType::F32 && count(shape) > 1).and_then(
        |operand| {
            let mut block = operand.block.clone().unwrap_or(shape.into());
            let is_whole = |dim: usize| block[dim] >= shape[dim];
            let fits = (1..shape.len()).all(is_whole) && (shape.len() == 3 || is_whole(0));
            block[0] = if is_whole(0) { block[0] } else { 1 };
            Some((format!("{}.scale", name.strip_suffix(".weight")?), block)).filter(|_| fits)
        },
    );
    Ok(found)
}

/// Gives `sink` the number of the tensor's type, and its bytes; and then the same for its factor.
fn send(
    name: &str,
    tensor: &Tensor,
    job: &Job,
    sink: &mut dyn FnMut(u32, Outgoing) -> Result<()>,
) -> Result<()> {
    let Some(formula) = tensor.formula()? else {
        let dtype = tensor.dtype();
        let plain = TYPES.iter().find(|entry| matches!(entry.2, Type::Plain(own) if own == dtype));
        let &(number, ..) = plain.ok_or_else(|| {
            Error::request(format!("GGUF has no type {dtype}; convert to a float of 16 bits or more, or a signed integer"))
        })?;
        return tensor.dense_parcel(job.path, &SaveOptions::new(), &mut |mut parcel| {
            sink(number, parcel.arrays.remove(0))
        });
    };
    let factor = factor(name, tensor)?;
    let (number, record) = record_of(tensor, &formula, factor.is_some())?;
    let size = count(tensor.shape()) / u128::from(record.elements) * u128::from(record.bytes);
    crate::io::reserve_disk(size, job.path)?;
    let write = Box::new(|file: &mut dyn Write| write_records(tensor, record, file));
    sink(number, Outgoing { name: "values".into(), dtype: DType::U8, count: size as u64, write })?;
    let Some((name, block)) = factor else { return Ok(()) };
    let operands = tensor.parts(&Device::Cpu, true)?.formula.unwrap_or_default();
    let all = operands.get(Role::ScaleScales).expect("the factor is an operand");
    let factors = cpu::to_buffer(&all.sampled(&block))?;
    let (count, write) =
        (factors.len() as u64, Box::new(|file: &mut dyn Write| put(file, &factors)));
    sink(F32, Outgoing { name, dtype: DType::U8, count, write })
}

/// The type whose records hold the tensor's codes and operands just as they are.
fn record_of(
    tensor: &Tensor,
    formula: &Quantization,
    has_factor: bool,
) -> Result<(u32, &'static Record<'static>)> {
    let has_member = |member: &Member| {
        let dtype = formula.get(member.role).map(|operand| operand.dtype);
        let dtype = if member.role == Role::Codes { Some(tensor.element_type()) } else { dtype };
        dtype == Some(member.dtype)
            && formula.table(member.role).unwrap_or_default() == member.table
    };
    let alike = TYPES.iter().find_map(|&(number, name, found)| match found {
        Type::Blocks(record) => {
            let beside = usize::from(has_factor && name == "NVFP4");
            let has_all = record.members.len() + beside == 1 + formula.operands().count()
                && has_factor == (beside == 1);
            (has_all && record.members.iter().all(has_member)).then_some((number, name, record))
        }
        _ => None,
    });
    let mend = "convert it to a float type, or quantize it anew to q4_0, q4_1, q8_0 or mxfp4";
    let Some((number, name, record)) = alike else {
        let dtype = tensor.element_type();
        return Err(Error::request(format!(
            "no type of GGUF's holds these codes of {dtype} with their operands; {mend}"
        )));
    };
    let shape = tensor.shape();
    let is_shared = |member: &Member| {
        let block = formula.get(member.role).and_then(|operand| operand.block.as_ref());
        let (Some(&along), Some(&row)) = (block.and_then(|block| block.last()), shape.last())
        else {
            return true;
        };
        along >= row || along.is_multiple_of(record.block_of(member, 1)[0])
    };
    let elements = record.elements;
    if shape.last().is_some_and(|row| row.is_multiple_of(elements))
        && record.members.iter().all(is_shared)
    {
        return Ok((number, record));
    }
    // The presets have blocks of 32 too.
    let fits_preset = shape.last().is_some_and(|row| row.is_multiple_of(Record::Q4_0.elements));
    let mend = if fits_preset { mend } else { "keep it in a float type" };
    Err(Error::request(format!(
        "{name} needs whole blocks of {elements} along the last axis of {shape:?}; cut that axis at \
         multiples of {elements}, write to .safetensors, or {mend}"
    )))
}

fn write_records(tensor: &Tensor, record: &Record, file: &mut dyn Write) -> Result<()> {
    let (rank, total, mut done) = (tensor.shape().len(), count(tensor.shape()) as u64, 0);
    let whole_records = [vec![1; rank - 1], vec![record.elements]].concat();
    tensor.for_each_part(&Device::Cpu, |part| {
        let parts = part.parts(&Device::Cpu, true)?;
        for band in bands(part.shape(), BAND, &whole_records).filter(|_| total > 0) {
            let values = count(crate::layout::extents(&band)) as u64;
            let records = Buffer::build(
                values / record.elements * record.bytes,
                "a band of blocks",
                |out| {
                    record.members.iter().try_for_each(|member| {
                        let operand =
                            parts.formula.as_ref().and_then(|formula| formula.get(member.role));
                        let all = operand.unwrap_or(&parts.elements).window(&band);
                        cpu::to_buffer(&all.sampled(&record.block_of(member, rank)))
                            .map(|lanes| record.pack(member, &lanes, out))
                    })
                },
            )?;
            put(file, &records)?;
            done += values;
            watch::report(done, total);
        }
        Ok(())
    })
}
