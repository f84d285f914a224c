//! Checkpoints whose one layer is sound, or nearly so.

use libfuzzer_sys::arbitrary::{Result, Unstructured};

use crate::extent;

/// A part's name, its type, the bytes of that type, and its shape.
type Part = (&'static str, &'static str, u64, Vec<u64>);

/// The text of a config, and a safetensors file.
pub fn checkpoint(input: &mut Unstructured) -> Result<(String, Vec<u8>)> {
    let (rows, columns) = (8 * input.int_in_range(1..=3)?, 32 * input.int_in_range(1..=3)?);
    let (bits, size) = (input.int_in_range(1..=8)?, *input.choose(&[1, 16, 32, 64])?);
    let (method, mut parts) = layer(input.int_in_range(0..=8)?, [rows, columns], bits, size);
    let mut numbers = [bits, size, rows, columns];
    for _ in 0..input.int_in_range(0..=2)? {
        let (which, place) = (input.choose_index(parts.len())?, input.choose_index(2)?);
        match input.int_in_range(0..=4)? {
            0 => *input.choose(&[0, 1, 2, 3]).map(|&k| &mut numbers[k])? = extent(input)?,
            1 if parts.len() > 1 => drop(parts.remove(which)),
            2 => {
                (parts[which].1, parts[which].2) =
                    *input.choose(&[("U8", 1), ("F32", 4), ("I32", 4)])?
            }
            3 => parts[which].3.truncate(place),
            _ => parts[which].3.iter_mut().skip(place).take(1).for_each(|n| *n = *n * 3 / 4),
        }
    }
    let [bits, size, rows, columns] = numbers;
    let format = input.choose(&["gptq", "gptq_v2"])?;
    let config = format!(
        r#"{{"quantization_config": {{"quant_method": "{method}", "bits": {bits}, "group_size": {size},
            "checkpoint_format": "{format}", "weight_block_size": [{size}, {size}],
            "config_groups": {{"a": {{"weights": {{"num_bits": {bits}, "group_size": {size}}}}}}}}}}}"#
    );
    let (mut entries, mut data) = (Vec::new(), Vec::new());
    for (name, dtype, width, mut shape) in parts {
        let (start, len) = (data.len(), (shape.iter().product::<u64>() * width) as usize);
        let mut bytes = match name {
            "weight_shape" => [rows, columns].map(u64::to_le_bytes).concat(),
            "g_idx" => (0..len).map(|k| (k % 12 == 0).into()).collect(),
            _ => input.bytes(input.len().min(len).min(16))?.repeat(len),
        };
        bytes.resize(len, 1);
        if name.contains("quant_state") && dtype == "U8" {
            bytes = format!(r#"{{"shape": [{rows}, {columns}], "blocksize": {size}}}"#).into();
            shape = vec![bytes.len() as u64];
        }
        data.extend(bytes);
        let offsets = [start, data.len()];
        entries.push(format!(
            r#""a.{name}":{{"dtype":"{dtype}","shape":{shape:?},"data_offsets":{offsets:?}}}"#
        ));
    }
    let header = format!("{{{}}}", entries.join(","));
    Ok((config, [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()))
}

/// A method, and the parts of a layer of this shape with codes of `bits` in groups of `size`.
fn layer(choice: u8, [rows, columns]: [u64; 2], bits: u64, size: u64) -> (&'static str, Vec<Part>) {
    let (groups, words) = (columns.div_ceil(size), columns * bits / 32);
    let part = |name, dtype, width, shape: &[u64]| (name, dtype, width, shape.to_vec());
    let (int, half) = (
        |name, shape: &[u64]| part(name, "I32", 4, shape),
        |name, shape: &[u64]| part(name, "F16", 2, shape),
    );
    let (byte, float) = (
        |name, shape: &[u64]| part(name, "U8", 1, shape),
        |name, shape: &[u64]| part(name, "F32", 4, shape),
    );
    let grouped = [int("qzeros", &[groups, rows * bits / 32]), half("scales", &[groups, rows])];
    let narrow_scales = part("weight_scale", "F8_E4M3", 1, &[rows, columns / 16]);
    match choice {
        0 => (
            "gptq",
            [&grouped[..], &[int("qweight", &[words, rows]), int("g_idx", &[columns])]].concat(),
        ),
        1 => ("awq", [&grouped[..], &[int("qweight", &[columns, rows / 8])]].concat()),
        2 => (
            "compressed-tensors",
            vec![
                int("weight_packed", &[rows, words]),
                part("weight_shape", "I64", 8, &[2]),
                half("weight_scale", &[rows, groups]),
                int("weight_zero_point", &[(rows * bits).div_ceil(32), groups]),
            ],
        ),
        3 => (
            "compressed-tensors",
            vec![
                byte("weight_packed", &[rows, columns / 2]),
                narrow_scales,
                float("weight_global_scale", &[1]),
            ],
        ),
        4 => (
            "modelopt",
            vec![byte("weight", &[rows, columns / 2]), narrow_scales, float("weight_scale_2", &[])],
        ),
        5 => (
            "mxfp4",
            vec![
                byte("w_blocks", &[rows, columns / 32, 16]),
                byte("w_scales", &[rows, columns / 32]),
            ],
        ),
        6 => (
            "fp8",
            vec![
                part("weight", "F8_E4M3", 1, &[rows, columns]),
                float("weight_scale_inv", &[rows.div_ceil(size), groups]),
            ],
        ),
        7 => (
            "mlx",
            vec![
                int("weight", &[rows, words]),
                half("scales", &[rows, groups]),
                half("biases", &[rows, groups]),
            ],
        ),
        _ => (
            "bitsandbytes",
            vec![
                byte("weight", &[rows * columns / 2, 1]),
                float("weight.absmax", &[(rows * columns).div_ceil(size)]),
                float("weight.quant_map", &[16]),
                byte("weight.quant_state.bitsandbytes__nf4", &[1]),
            ],
        ),
    }
}
