//! How each tool's parts are the codes and the operands of the one formula.
//!
//! A layer has `outputs` rows and `inputs` columns. Widths and groups can differ from layer to layer,
//! so they come from the parts' shapes where those tell, and the config must only allow them.

use serde_json::Value;

use super::{
    config::Quantization,
    layers::Layer,
    packed::{Packed, down_columns, elements, fields, unsigned},
};
use crate::{
    DType::{self, *},
    Descriptor, Field, Result,
    Role::{Codes, Offsets, ScaleOffsets, ScaleScales, Scales, Zeros},
    format::array::MemoryArray,
    io::catalog::{Raw, not_read},
    layout::{count, grid_shape},
    storage::Contents,
};

type Reader = fn(&Layer) -> Result<Packed>;

const METHODS: &[(&str, Reader)] = &[
    ("gptq", gptq),
    ("awq", awq),
    ("compressed-tensors", compressed_tensors),
    ("modelopt", modelopt),
    ("mxfp4", gpt_oss),
    ("fp8", scaled_bytes),
    ("fbgemm_fp8", scaled_bytes),
    ("bitsandbytes", bitsandbytes),
    ("mlx", mlx),
];

/// The formats of compressed-tensors that are read.
const FORMATS: [&str; 9] = [
    "dense",
    "mixed-precision",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "naive-quantized",
    "int-quantized",
    "float-quantized",
];

const WORDS: &[DType] = &[I32, U32];
const FLOATS: &[DType] = &[F16, BF16, F32];
/// The widest layer that has one record for a row of words. That record has a table of places.
const MOST_COLUMNS: u64 = 1 << 21;

/// The reader for a config, or what the config names that has none.
pub(super) fn find(config: &Quantization) -> Result<Reader, String> {
    let Quantization { method, keys, .. } = config;
    let known = METHODS.iter().find(|(name, _)| name == method);
    let &(_, reader) = known.ok_or_else(|| format!("the method {method:?}"))?;
    if method == "compressed-tensors" {
        let levels = config.schemes().chain([keys, &keys["sparsity_config"]]);
        let mut formats = levels.filter_map(|level| level["format"].as_str());
        if let Some(other) = formats.find(|format| !FORMATS.contains(format)) {
            return Err(format!("compressed-tensors in the format {other:?}"));
        } else if keys["transform_config"].as_object().is_some_and(|all| !all.is_empty()) {
            return Err("compressed-tensors after the rotations of a transform_config".into());
        }
    }
    Ok(reader)
}

pub(super) fn read(layer: &Layer) -> Result<Contents> {
    let unknown = |what| not_read(format_args!("{:?} is packed by {what}", layer.name));
    find(&layer.config).map_err(unknown)?(layer)?.finish()
}

/// The `inputs` in each of so many `groups`: the one `stated` size that fits, or else an equal share.
/// Two sizes can fit, as 192 inputs are two groups of 96 and two of 128. Then nothing tells which it is.
fn group_size(inputs: u64, groups: u64, stated: impl IntoIterator<Item = u64>) -> Option<u64> {
    let mut fits = stated.into_iter().filter(|&size| size > 0 && inputs.div_ceil(size) == groups);
    match fits.next() {
        Some(size) => (groups == 1 || fits.all(|other| other == size)).then_some(size),
        None => inputs.is_multiple_of(groups).then_some(inputs / groups),
    }
}

/// Stored as `[inputs, outputs]`, with the codes packed down the columns and the zeros along the rows.
fn gptq(layer: &Layer) -> Result<Packed> {
    let config = &layer.config;
    let format = config.any(&["checkpoint_format", "format"]).as_str().unwrap_or("gptq");
    if !matches!(format, "gptq" | "gptq_v2") || config.keys["is_marlin_format"] == true {
        return Err(layer.unread(format_args!("the format {format:?} or Marlin's")));
    }
    let (codes, [words, outputs]) = layer.shaped("qweight", WORDS)?;
    let (zeros, [groups, zero_words]) = layer.shaped("qzeros", WORDS)?;
    let (scales, grid) = layer.shaped("scales", FLOATS)?;
    let bits = 32 * zero_words / outputs;
    if grid != [groups, outputs] || bits * outputs != 32 * zero_words || outputs > MOST_COLUMNS {
        return Err(layer.misfit(zeros));
    }
    let dtype = unsigned(bits).filter(|_| matches!(bits, 2 | 4 | 8));
    let dtype = dtype.ok_or_else(|| layer.unread(format_args!("{bits} bits")))?;
    let inputs = 32 * words / bits;
    let list = layer.part("g_idx").map(|_| elements(layer.typed("g_idx", WORDS)?)).transpose()?;
    if list.is_none()
        && config.keys["desc_act"] == true
        && config.keys["static_groups"] != true
        && groups > 1
    {
        layer.needs("g_idx")?;
    }
    let exceptions = config.keys["dynamic"].as_object().into_iter().flat_map(|all| all.values());
    let sizes = exceptions.chain([&config.keys]).filter_map(|keys| keys["group_size"].as_u64());
    let size = group_size(inputs, groups, sizes);
    let descriptor = Descriptor::dense(&[outputs, inputs], dtype, true);
    let (packed, block) = grouped(
        layer,
        Packed::new(descriptor, down_columns(codes, dtype, inputs)),
        0,
        size,
        groups,
        list,
    )?;
    let packed = packed.with_raw(Scales, &block, scales)?;
    if format == "gptq_v2" {
        return Ok(packed.with(Zeros, dtype, &block, zeros.array(dtype)));
    }
    // The file holds each zero less 1. GPTQModel has taken that from whole words, with a borrow.
    if config.keys["meta"]["quantizer"].to_string().contains("gptqmodel") {
        let ones = u32::MAX / ((1 << bits) - 1);
        let words = elements::<u32>(zeros)?.into_iter().map(|word| word.wrapping_add(ones));
        return Ok(packed.with(
            Zeros,
            dtype,
            &block,
            MemoryArray::shared(dtype, Vec::from_iter(words)),
        ));
    }
    // Otherwise a zero may be `2^bits`, so it needs a wider type.
    Ok(match unsigned(bits + 1) {
        Some(wider) => {
            let steps = [(32 / bits, bits as i64)];
            let field = Field::new(bits as u32, 0, &steps);
            packed.with(Zeros, wider, &block, fields(zeros, 4, field, (wider, 1), groups * outputs))
        }
        None => {
            let halves = elements::<u8>(zeros)?
                .into_iter()
                .map(|less| half::f16::from_f32(f32::from(less) + 1.0));
            packed.with(Zeros, F16, &block, MemoryArray::shared(F16, Vec::from_iter(halves)))
        }
    })
}

/// The codes and the block of their operands, for groups of a `size` along `dim` of a stored matrix.
/// A `list` that says anything else takes its place.
fn grouped(
    layer: &Layer,
    packed: Packed,
    dim: usize,
    size: Option<u64>,
    groups: u64,
    list: Option<Vec<i32>>,
) -> Result<(Packed, [u64; 2])> {
    let is_even = |list: &Vec<i32>| {
        let is_whole = list.len() as u64 == packed.descriptor.shape[1];
        is_whole
            && size.is_some_and(|size| {
                list.iter().zip(0..).all(|(&group, k)| group as u64 == k / size)
            })
    };
    let mut block = [1; 2];
    match list.filter(|list| !is_even(list)) {
        Some(list) => Ok((packed.with_groups(dim, groups, list), block)),
        None => {
            block[dim] = size
                .ok_or_else(|| layer.fault("not just one of the config's group sizes fits it"))?;
            Ok((packed, block))
        }
    }
}

/// Stored as `[inputs, outputs]`. A word's nibbles are the columns 0, 2, 4, 6, 1, 3, 5 and 7.
fn awq(layer: &Layer) -> Result<Packed> {
    let config = &layer.config;
    let version = config.any(&["version", "format"]).as_str().unwrap_or("gemm");
    let bits = config.any(&["bits", "w_bit"]).as_u64().unwrap_or(4);
    if !version.eq_ignore_ascii_case("gemm") || bits != 4 || config.keys["backend"] == "llm-awq" {
        return Err(
            layer.unread(format_args!("the version {version:?} and {bits} bits, or by llm-awq"))
        );
    }
    let (codes, [inputs, words]) = layer.shaped("qweight", WORDS)?;
    let (zeros, [groups, zero_words]) = layer.shaped("qzeros", WORDS)?;
    let (scales, grid) = layer.shaped("scales", FLOATS)?;
    let size = group_size(inputs, groups, config.any(&["group_size", "q_group_size"]).as_u64());
    let size = size.filter(|_| grid == [groups, 8 * words] && zero_words == words);
    let block = [size.ok_or_else(|| layer.misfit(scales))?, 1];
    let in_order =
        |raw: &Raw| fields(raw, 4, Field::new(4, 0, &[(4, 4), (2, 16)]), (U4, 0), 2 * raw.size);
    let packed = Packed::new(Descriptor::dense(&[8 * words, inputs], U4, true), in_order(codes));
    packed.with(Zeros, U4, &block, in_order(zeros)).with_raw(Scales, &block, scales)
}

fn compressed_tensors(layer: &Layer) -> Result<Packed> {
    let Some(codes) = layer.part("_packed") else { return scaled_bytes(layer) };
    if codes.dtype != Some(U8) {
        return packed_integers(layer);
    }
    let scales = layer.typed("_scale", &[F8E4M3, U8, F8E8M0])?;
    if scales.dtype != Some(F8E4M3) {
        return floats_of_4_bits(layer, codes, scales, (F8E8M0, 32));
    }
    let [global] = elements(layer.typed("_global_scale", &[F32])?)?[..] else {
        return Err(layer.misfit(layer.needs("_global_scale")?));
    };
    Ok(floats_of_4_bits(layer, codes, scales, (U8, 16))?.with_table(Scales, quotients(global)))
}

/// Each `float8_e4m3` over `global`. A product with the reciprocal would often differ in its last bit.
/// A table holds no NaN, so those two bytes, which no quantizer writes, give 0.
pub(crate) fn quotients(global: f32) -> Vec<f32> {
    let scales = (0..256).map(|bits| F8E4M3.single(bits));
    scales.map(|scale| if scale.is_nan() { 0.0 } else { scale / global }).collect()
}

/// Two `float4_e2m1`s in each byte, and a scale of this type for each `size` of them.
fn floats_of_4_bits(
    layer: &Layer,
    codes: &Raw,
    scales: &Raw,
    (dtype, size): (DType, u64),
) -> Result<Packed> {
    let (mut shape, mut block) = (codes.shape.clone(), vec![1; codes.shape.len()]);
    let (Some(inputs), Some(last)) = (shape.last_mut(), block.last_mut()) else {
        return Err(layer.misfit(codes));
    };
    (*inputs, *last) = (inputs.saturating_mul(2), size);
    if scales.shape != grid_shape(&shape, &block) {
        return Err(layer.misfit(scales));
    }
    Ok(Packed::rows(&shape, F4E2M1, codes).with(Scales, dtype, &block, scales.array(dtype)))
}

/// Rows of codes, padded to whole words. Codes and zeros are stored with half their range added.
fn packed_integers(layer: &Layer) -> Result<Packed> {
    let (codes, [outputs, words]) = layer.shaped("_packed", WORDS)?;
    let stated = layer.typed("_shape", &[I64, I32])?;
    let shape: Vec<u64> = match stated.dtype {
        Some(I64) => elements(stated)?,
        _ => elements::<u32>(stated)?.into_iter().map(u64::from).collect(),
    };
    let inputs =
        shape.get(1).copied().filter(|&inputs| shape == [outputs, inputs] && inputs <= 32 * words);
    let inputs = inputs.ok_or_else(|| layer.misfit(codes))?;
    let schemes = Vec::from_iter(layer.schemes().filter(|scheme| {
        scheme["num_bits"]
            .as_u64()
            .is_some_and(|bits| bits <= 8 && (inputs * bits).div_ceil(32) == words)
    }));
    let bits = schemes.first().and_then(|scheme| scheme["num_bits"].as_u64());
    let bits = bits.filter(|&bits| schemes.iter().all(|scheme| scheme["num_bits"] == bits));
    let (bits, dtype) =
        bits.and_then(|bits| Some((bits, unsigned(bits)?))).ok_or_else(|| layer.misfit(codes))?;
    let zeros = layer.part("_zero_point").map(|_| layer.typed("_zero_point", WORDS)).transpose()?;
    if schemes.iter().all(|scheme| scheme["strategy"] == "block") {
        return Err(layer.unread("packed integers in blocks of several rows"));
    }
    if !(32 * words).is_multiple_of(bits) || zeros.is_some() && !bits.is_power_of_two() {
        return Err(layer.unread(format_args!("{bits} bits that lie across words")));
    } else if schemes.iter().all(|scheme| scheme["symmetric"] == false) {
        layer.needs("_zero_point")?;
    }
    let padded = 32 * words / bits;
    let mut packed = Packed::rows(&[outputs, padded], dtype, codes);
    packed.descriptor.shape = shape;
    packed.descriptor.slice = (padded != inputs).then(|| vec![[0, outputs], [0, inputs]]);

    let scales = layer.typed("_scale", FLOATS)?;
    let (packed, block) = match scales.shape[..] {
        _ if count(&scales.shape) == 1 => (packed, Vec::new()),
        [rows, groups @ 1..=MOST_COLUMNS] if rows == outputs => {
            let sizes = schemes.iter().filter_map(|scheme| scheme["group_size"].as_u64());
            let size = if groups == 1 { Some(padded) } else { group_size(inputs, groups, sizes) };
            // A group that lay wholly in a row's padding would have no scale, so that is then left out.
            if size.is_some_and(|size| padded.div_ceil(size) > groups) && inputs <= MOST_COLUMNS {
                let (steps, shape) = ([(inputs, bits as i64)], [outputs, inputs]);
                let field = Field::new(bits as u32, 0, &steps);
                let unpadded = fields(codes, 4 * words, field, (dtype, 0), outputs * inputs);
                packed = Packed::new(Descriptor::dense(&shape, dtype, false), unpadded);
            }
            let list = layer
                .part("_g_idx")
                .map(|_| elements(layer.typed("_g_idx", WORDS)?))
                .transpose()?;
            // A list that was never filled in is all -1.
            let list = list.filter(|list: &Vec<i32>| list.iter().any(|&group| group != -1));
            let (packed, block) = grouped(layer, packed, 1, size, groups, list)?;
            (packed, block.to_vec())
        }
        _ => return Err(layer.misfit(scales)),
    };
    let packed = packed.with_raw(Scales, &block, scales)?;
    Ok(match zeros {
        None => packed.with_number(Zeros, (1 << (bits - 1)) as f32),
        Some(zeros)
            if block.len() == 2
                && zeros.shape == [(outputs * bits).div_ceil(32), scales.shape[1]] =>
        {
            packed.with(Zeros, dtype, &block, down_columns(zeros, dtype, outputs))
        }
        Some(zeros) => return Err(layer.misfit(zeros)),
    })
}

/// Floats or integers of 8 bits, with one scale for all, for each row, or for each block.
fn scaled_bytes(layer: &Layer) -> Result<Packed> {
    let is_fp8 = layer.config.method.ends_with("fp8");
    let codes = layer.typed("", if is_fp8 { &[F8E4M3, F8E5M2] } else { &[F8E4M3, F8E5M2, I8] })?;
    let name = if layer.part("_scale_inv").is_some() { "_scale_inv" } else { "_scale" };
    let scales = layer.typed(name, &[F16, BF16, F32, F8E8M0, U8])?;
    let (shape, mut grid) = (&codes.shape, scales.shape.clone());
    if grid.len() < shape.len() || count(&grid) == 1 {
        grid.resize(shape.len(), 1);
    }
    let extents = |list: &Value| serde_json::from_value::<Vec<u64>>(list.clone()).ok();
    let stated = layer
        .schemes()
        .map(|scheme| &scheme["block_structure"])
        .chain([&layer.config.keys["weight_block_size"]]);
    let groups = layer.schemes().filter_map(|scheme| Some(vec![1, scheme["group_size"].as_u64()?]));
    let aligned =
        |last: Vec<u64>| Some([vec![1; shape.len().checked_sub(last.len())?], last].concat());
    let whole_or_single =
        grid.iter().zip(shape).map(|(&count, &extent)| if count == 1 { extent.max(1) } else { 1 });
    let fits = |block: &Vec<u64>| !block.contains(&0) && grid_shape(shape, block) == grid;
    let mut blocks = stated.filter_map(extents).chain(groups).filter_map(aligned).filter(fits);
    let block = blocks.next().or(Some(whole_or_single.collect()).filter(fits));
    let block = block.ok_or_else(|| layer.misfit(scales))?;
    if blocks.any(|other| (0..shape.len()).any(|dim| grid[dim] > 1 && other[dim] != block[dim])) {
        return Err(layer.fault("more than one of the config's blocks fits it"));
    }
    let scale_type = scales.dtype.filter(|&dtype| dtype != U8).unwrap_or(F8E8M0);
    let packed = Packed::rows(shape, codes.known_type()?, codes).with(
        Scales,
        scale_type,
        &block,
        scales.array(scale_type),
    );
    match layer.part("_zero_point") {
        _ if layer.part("_g_idx").is_some() => Err(layer.unread("a g_idx for codes of 8 bits")),
        Some(zeros) => packed.with_raw(Zeros, &block, zeros),
        None => Ok(packed),
    }
}

/// NVIDIA's own NVFP4, whose second scale is a factor; or else FP8.
fn modelopt(layer: &Layer) -> Result<Packed> {
    let config = &layer.config;
    let algorithm = config.keys.get("quantization").unwrap_or(&config.keys)["quant_algo"].as_str();
    // AWQ and SmoothQuant move a factor from the weights to the inputs.
    if let Some(other) = algorithm.filter(|name| name.contains("AWQ") || name.contains("SQ")) {
        return Err(layer.unread(format_args!("the algorithm {other:?}")));
    } else if layer.needs("")?.dtype != Some(U8) {
        return scaled_bytes(layer);
    }
    let packed =
        floats_of_4_bits(layer, layer.needs("")?, layer.typed("_scale", &[F8E4M3])?, (F8E4M3, 16))?;
    packed.with_raw(ScaleScales, &[], layer.typed("_scale_2", &[F32])?)
}

/// MXFP4, whose bytes have an axis of their own for each block.
fn gpt_oss(layer: &Layer) -> Result<Packed> {
    let [codes, scales] = if layer.part("_blocks").is_some() {
        ["_blocks", "_scales"]
    } else {
        [".blocks", ".scales"]
    };
    let (codes, scales) = (layer.typed(codes, &[U8])?, layer.typed(scales, &[U8, F8E8M0])?);
    let [outer @ .., blocks, 16] = &codes.shape[..] else { return Err(layer.misfit(codes)) };
    let rows = Raw { shape: [outer, &[blocks.saturating_mul(16)]].concat(), ..codes.clone() };
    floats_of_4_bits(layer, &rows, scales, (F8E8M0, 32))
}

/// The flat matrix, with the first code of each byte in its high half. Blocks run across rows.
fn bitsandbytes(layer: &Layer) -> Result<Packed> {
    #[derive(serde::Deserialize)]
    struct State {
        shape: Vec<u64>,
        blocksize: u64,
        nested_blocksize: Option<u64>,
        nested_offset: Option<f64>,
    }
    if layer.part("SCB").is_some() {
        return Err(layer.unread("8 bits"));
    }
    let state = layer.part(".quant_state.bitsandbytes__fp4");
    let state = state.map_or_else(|| layer.needs(".quant_state.bitsandbytes__nf4"), Ok)?;
    let State { shape, blocksize, nested_blocksize, nested_offset } =
        serde_json::from_slice(&elements(state)?).map_err(|cause| {
            layer.fault(format_args!("its quant_state cannot be read: {cause}"))
        })?;
    let (codes, len) = (layer.needs("")?, count(&shape));
    if len.div_ceil(2) != codes.size.into() {
        return Err(layer.misfit(codes));
    }
    let mut descriptor = Descriptor::dense(&[len as u64], U4, false);
    (descriptor.split_dims, descriptor.shape) = (Some(vec![shape.clone()]), shape);
    let table = |name| elements(layer.typed(name, &[F32])?);
    let packed = Packed::new(
        descriptor,
        fields(codes, 1, Field::new(4, 4, &[(2, -4)]), (U4, 0), len as u64),
    );
    let packed = packed.with_table(Codes, table(".quant_map")?);
    let Some((nested, offset)) = nested_blocksize.zip(nested_offset) else {
        return packed.with_raw(Scales, &[blocksize], layer.typed(".absmax", FLOATS)?);
    };
    packed
        .with_raw(Scales, &[blocksize], layer.typed(".absmax", &[U8])?)?
        .with_table(Scales, table(".nested_quant_map")?)
        .with_number(ScaleOffsets, offset as f32)
        .with_raw(
            ScaleScales,
            &[blocksize.saturating_mul(nested)],
            layer.typed(".nested_absmax", FLOATS)?,
        )
}

/// Each row is a stream of bits. The config has an entry for each layer that differs from the rest.
fn mlx(layer: &Layer) -> Result<Packed> {
    let own = &layer.config.keys[layer.name.trim_end_matches(".weight")];
    let keys = if own.is_object() { own } else { &layer.config.keys };
    if let Some(mode) = keys["mode"].as_str().filter(|&mode| mode != "affine") {
        return Err(layer.unread(format_args!("the mode {mode:?}")));
    }
    let (codes, scales) = (layer.typed("", WORDS)?, layer.typed("scales", FLOATS)?);
    let fitting = || {
        let (bits, size) = (keys["bits"].as_u64()?, keys["group_size"].as_u64()?);
        let (([outer @ .., words], [same @ .., groups]), dtype) =
            ((&codes.shape[..], &scales.shape[..]), unsigned(bits)?)
        else {
            return None;
        };
        let inputs = groups.checked_mul(size)?;
        let block = [vec![1; outer.len()], vec![size]].concat();
        (outer == same && inputs.checked_mul(bits)? == words.checked_mul(32)?)
            .then(|| ([outer, &[inputs]].concat(), block, dtype))
    };
    let (shape, block, dtype) = fitting().ok_or_else(|| layer.misfit(scales))?;
    let packed = Packed::rows(&shape, dtype, codes).with_raw(Scales, &block, scales)?;
    packed.with_raw(Offsets, &block, layer.typed("biases", FLOATS)?)
}
