//! A checkpoint's folder, whose quantized layers are packed as compressed-tensors has them.

mod layer;

use layer::Layer;
use serde_json::{Value, json};

use super::save::Job;
use crate::{
    CheckpointPacking, Detail, Error, Result, SaveOptions,
    io::{Shipment, checkpoint},
};

/// How the names of embeddings end in transformers, which would make up random weights for a packed one.
const EMBEDDINGS: [&str; 9] = [
    "embed_tokens",
    "embed_positions",
    "embed_in",
    "embedding",
    "embeddings",
    ".wte",
    ".wpe",
    ".shared",
    ".relative_attention_bias",
];
/// It would do the same for the class `Conv1D`, which layers of these names have in these models.
const CONV1D_LAYERS: [&str; 4] = [".c_attn", ".q_attn", ".c_proj", ".c_fc"];
const CONV1D_MODELS: [&str; 5] = ["gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp"];

pub(super) fn write_folder(
    job: &Job,
    shipment: Shipment,
    packing: Option<CheckpointPacking>,
) -> Result<()> {
    let model = job.tensors.model.as_deref();
    if packing.is_some() && model.is_some_and(|model| model.is_raw) {
        return Err(Error::request(
            "the parts of layers cannot be packed; open them whole, not raw",
        ));
    }
    let keys = model.and_then(|model| model.config.as_deref()?.parse::<Value>().ok());
    let mut parts = keys.iter().flat_map(|keys| [keys, &keys["decoder"]]);
    let has_conv1d = parts.any(|part| CONV1D_MODELS.iter().any(|name| part["model_type"] == *name));
    checkpoint::write(job.path, &shipment, model, |writer| {
        let (mut schemes, mut plain) = (Vec::<(Value, Vec<&str>)>::new(), Vec::new());
        for (index, name) in job.tensors.names().enumerate() {
            let module = name.strip_suffix(".weight");
            job.with_tensor(index, |tensor| {
                // transformers would not know the arrays of any other, and make up random weights.
                let mut add = |parcel: crate::io::Parcel| match parcel.dense {
                    Some(_) if !tensor.is_quantized() => writer.add_tensor(name, parcel),
                    _ if !tensor.is_quantized() => Err(Error::request(
                        "a folder holds no sparse tensor; ask for the format dense, or write to a \
                         .safetensors file",
                    ).with(Detail::Option { name: "format" })),
                    _ => Err(Error::request(
                        "a folder holds plain tensors, or those of the packing compressed-tensors; ask \
                         for that, convert to a dense float type, or write to a .safetensors file",
                    ).with(Detail::Option { name: "packing" })),
                };
                match packing {
                    None => return job.parcel(index, tensor, &mut add),
                    Some(_) if !tensor.is_quantized() => {
                        plain.extend(module.filter(|_| tensor.shape().len() == 2));
                        return tensor.dense_parcel(job.path, &SaveOptions::new(), &mut add);
                    }
                    Some(CheckpointPacking::CompressedTensors) => {}
                }
                let module = module.ok_or_else(|| no_layer("its name does not end in .weight"))?;
                check_linear(module, has_conv1d)?;
                let scheme = Layer::new(tensor, name, writer)?.write()?;
                match schemes.iter_mut().find(|(known, _)| *known == scheme) {
                    Some((_, modules)) => modules.push(module),
                    None => schemes.push((scheme, vec![module])),
                }
                Ok(())
            })?;
        }
        let old = model.map_or(&Value::Null, |model| &model.quantization);
        (!schemes.is_empty()).then(|| config(schemes, plain, old)).transpose()
    })
}

/// Refuses a module that is known by its name to be no linear layer.
fn check_linear(module: &str, has_conv1d: bool) -> Result<()> {
    let dotted = format!(".{module}");
    let is_among = |endings: &[&str]| endings.iter().any(|end| dotted.ends_with(end));
    if is_among(&EMBEDDINGS) {
        Err(no_layer("it is an embedding"))
    } else if has_conv1d && is_among(&CONV1D_LAYERS) {
        Err(Error::request(
            "this model's layers are of the class Conv1D, which transformers does not load packed; \
             convert them to a float type, or write to a .safetensors file",
        ))
    } else {
        Ok(())
    }
}

/// The `quantization_config` for these schemes, each with its modules. What an `old` one of the same
/// library says of activations stays, since their scales are among the tensors.
fn config(schemes: Vec<(Value, Vec<&str>)>, plain: Vec<&str>, old: &Value) -> Result<Value> {
    let groups = old["config_groups"].as_object().into_iter().flat_map(|groups| groups.values());
    let mut activations = Vec::from_iter(
        groups.map(|group| [&group["input_activations"], &group["output_activations"]]),
    );
    activations.dedup();
    if activations.len() > 1 {
        return Err(Error::request(
            "the activations of the layers are quantized in different ways, and one way is written; \
             a .safetensors file holds these tensors",
        ));
    }
    let [inputs, outputs] = activations.pop().unwrap_or([&Value::Null; 2]);
    let is_uniform = schemes.iter().all(|(scheme, _)| scheme["format"] == schemes[0].0["format"]);
    let format = if is_uniform { schemes[0].0["format"].clone() } else { "mixed-precision".into() };
    let is_expert = |module: &&&str| module.contains(".experts.");
    if schemes.iter().filter(|(_, modules)| modules.iter().any(|own| is_expert(&own))).count() > 1 {
        return Err(inexact("its readers give all experts one width and one group size"));
    }
    let group = |(number, (mut scheme, modules)): (usize, (Value, Vec<&str>))| {
        // transformers knows the experts' scheme by a pattern among its targets.
        let expert = modules.iter().find(is_expert);
        let pattern = expert.map(|module| format!("re:{}$", module.replace('.', r"\.")));
        (scheme["input_activations"], scheme["output_activations"]) =
            (inputs.clone(), outputs.clone());
        scheme["targets"] = modules.into_iter().map(String::from).chain(pattern).collect();
        (format!("group_{number}"), scheme)
    };
    // An output layer that shares the embedding's weights has no tensor of its own.
    let has_head = schemes
        .iter()
        .flat_map(|(_, modules)| modules)
        .chain(&plain)
        .any(|name| *name == "lm_head");
    let ignore = Vec::from_iter(plain.into_iter().chain((!has_head).then_some("lm_head")));
    Ok(json!({
        "quant_method": "compressed-tensors",
        "format": format,
        "quantization_status": "compressed",
        "config_groups": Value::from_iter(schemes.into_iter().enumerate().map(group)),
        "ignore": ignore,
        "kv_cache_scheme": old["kv_cache_scheme"],
    }))
}

fn inexact(why: impl std::fmt::Display) -> Error {
    Error::request(format!(
        "compressed-tensors cannot hold this exactly, as {why}; a .safetensors file can, or convert \
         it to a float type, or quantize it anew to q4_0, q8_0 or mxfp4"
    ))
}

/// Refuses a tensor that no way of quantizing would help.
fn no_layer(why: &str) -> Error {
    Error::request(format!(
        "only linear layers are packed as compressed-tensors, and {why}; quantize only those, by a \
         glob such as '*_proj.weight', or convert this to a float type; a .safetensors file can hold it"
    ))
}
