//! Which arrays of a checkpoint are the parts of one packed layer.
//!
//! That shows in their names and types alone, so codes are known for what they are even if the
//! config is missing. `a.qweight`, `a.qzeros` and `a.scales` become the one tensor `a.weight`.

use std::{collections::BTreeMap, fmt::Display, sync::Arc};

use serde_json::Value;

use super::{
    config::{Config, Quantization},
    methods,
};
use crate::{
    DType, Error, Result,
    io::{
        catalog::{Entry, Raw, not_read},
        fault::broken,
    },
};

/// The parts that stand beside a module's `weight`, or in its place.
const OF_MODULE: [&str; 7] =
    ["qweight", "qzeros", "scales", "biases", "g_idx", "SCB", "weight_format"];
/// The parts whose names go on from the tensor's own. Those of bitsandbytes go on with a dot.
const OF_TENSOR: [&str; 11] = [
    "",
    "_packed",
    "_shape",
    "_scale",
    "_scale_2",
    "_scale_inv",
    "_global_scale",
    "_zero_point",
    "_g_idx",
    "_blocks",
    "_scales",
];

/// A packed tensor's parts, by what is their own in their names: `qweight`, `_scale` or `.absmax`.
pub(super) struct Layer {
    pub name: String,
    pub parts: BTreeMap<String, Raw>,
    pub config: Arc<Quantization>,
}

/// Takes the parts of each packed layer out of `arrays`.
pub(super) fn fold(arrays: &mut BTreeMap<String, Raw>, config: &Config) -> Vec<Entry> {
    let config = config.quantization.clone().map(Arc::new);
    let known = config.as_ref().ok().map(|config| methods::find(config).is_ok());
    let names = Vec::from_iter(arrays.values().filter_map(|raw| tensor_of(raw, arrays, known)));
    let entry = |name: String| {
        let mut parts = take_parts(&name, arrays, known == Some(false));
        // The codes come first, so that a layer which cannot be read shows their shape.
        let mut listed = Vec::from_iter(parts.values().cloned());
        listed.sort_by_key(|part| std::cmp::Reverse(part.size));
        let packing = config.as_ref().map_or("unknown", |config| &config.method).to_string();
        let open: Arc<dyn Fn() -> _ + Send + Sync> = match config.clone() {
            Ok(config) => {
                let layer = Layer { name: name.clone(), parts: std::mem::take(&mut parts), config };
                Arc::new(move || methods::read(&layer))
            }
            Err(why) => {
                let why = format!("{name:?} is packed, and its config is needed to read it: {why}");
                Arc::new(move || Err(broken("container-format", &why)))
            }
        };
        (!listed.is_empty()).then_some(Entry { name, packing: Some(packing), parts: listed, open })
    };
    names.into_iter().filter_map(entry).collect()
}

/// The name of the tensor whose codes `raw` holds, if it does. `known` is whether the config's method
/// is one that is read, if there is a config.
fn tensor_of(raw: &Raw, all: &BTreeMap<String, Raw>, known: Option<bool>) -> Option<String> {
    use DType::*;
    let name = raw.name.as_str();
    let has = |stem: &str, ending: &str| all.contains_key(&format!("{stem}{ending}"));
    let module = name.strip_suffix("weight").filter(|stem| stem.is_empty() || stem.ends_with('.'));
    // bitsandbytes can keep its bytes in any type.
    if has(name, ".absmax") && has(name, ".quant_map") {
        return Some(name.into());
    } else if matches!(raw.dtype, Some(F16 | BF16 | F32 | F64 | C64 | I64 | Bool)) {
        return None;
    } else if let Some(stem) = name.strip_suffix("qweight") {
        return Some(format!("{stem}weight"));
    }
    let pairs = [("_packed", "_scale"), ("_blocks", "_scales"), (".blocks", ".scales")];
    for (codes, scales) in pairs {
        let is_weight = |stem: &&str| has(stem, scales) || stem.ends_with("weight");
        if let Some(stem) = name.strip_suffix(codes).filter(is_weight) {
            return Some(stem.into());
        }
    }
    let is_scaled = ["_scale", "_scale_inv"].iter().any(|scales| has(name, scales))
        || module.is_some_and(|stem| ["scales", "SCB"].iter().any(|scales| has(stem, scales)));
    // Other tools have other names, such as `a.scale_weight` or `a.weight._scale`.
    let stem = module.or(name.strip_suffix("_data")).unwrap_or(name);
    let mut beside = all.range(stem.to_string()..).map_while(|(full, _)| full.strip_prefix(stem));
    let is_matrix = raw.shape.len() > 1 && !name.rsplit('.').next()?.contains("scale");
    let is_float8 = is_matrix && matches!(raw.dtype, Some(F8E4M3 | F8E5M2));
    let is_scaled = is_scaled
        || (is_float8 || is_matrix && matches!(raw.dtype, Some(I8 | U8)))
            && beside.any(|rest| rest.contains("scale") && !rest.contains('.'));
    match (known, module) {
        _ if is_scaled => Some(name.into()),
        (Some(true), _) if is_float8 => Some(name.into()),
        // The config promises codes, so these are some even if their scales are in another file.
        (Some(_), Some(_)) => Some(name.into()),
        (Some(false), None) if raw.shape.len() > 1 => {
            let stem = name.rsplit_once('.').map_or(name, |(stem, _)| stem);
            Some(if stem.ends_with(".weight") { stem.into() } else { format!("{stem}.weight") })
        }
        _ => None,
    }
}

/// Of a method that is not known, `takes_module` takes all that the module has but its bias.
fn take_parts(
    name: &str,
    arrays: &mut BTreeMap<String, Raw>,
    takes_module: bool,
) -> BTreeMap<String, Raw> {
    let module = name.strip_suffix("weight");
    let mut wanted =
        Vec::from_iter(OF_TENSOR.map(|part| (part.to_string(), format!("{name}{part}"))));
    wanted.extend(
        module.iter().flat_map(|stem| OF_MODULE.map(|part| (part.into(), format!("{stem}{part}")))),
    );
    let (stem, prefix) = match module.filter(|_| takes_module) {
        Some(stem) => (stem, stem.to_string()),
        None => (name, format!("{name}.")),
    };
    let below = arrays.range(prefix.clone()..).take_while(|(full, _)| full.starts_with(&prefix));
    let below = below.map(|(full, _)| (full[stem.len()..].to_string(), full.clone()));
    // In a module, a further dot leads to another module.
    let is_own =
        |part: &str| part != "bias" && (!part.contains('.') || part.starts_with("weight."));
    wanted.extend(below.filter(|(part, _)| stem == name || is_own(part)));
    wanted.into_iter().filter_map(|(part, full)| Some((part, arrays.remove(&full)?))).collect()
}

impl Layer {
    /// What compressed-tensors says of its weights: the scheme that has its name, or else all.
    pub fn schemes(&self) -> impl Iterator<Item = &Value> {
        let module = self.name.trim_end_matches(".weight");
        let named = self.config.targets.get(module);
        let all = self.config.schemes().enumerate();
        let own = all.filter(move |(number, _)| named.is_none_or(|named| named == number));
        own.map(|(_, scheme)| &scheme["weights"])
    }

    pub fn part(&self, name: &str) -> Option<&Raw> {
        self.parts.get(name)
    }

    pub fn needs(&self, name: &str) -> Result<&Raw> {
        self.part(name).ok_or_else(|| self.fault(format_args!("its part {name:?} is missing")))
    }

    /// The part with this name, which has one of these `types`, and its extents.
    pub fn shaped<const RANK: usize>(
        &self,
        name: &str,
        types: &[DType],
    ) -> Result<(&Raw, [u64; RANK])> {
        let raw = self.typed(name, types)?;
        // With this bound, no product of an extent and a few widths overflows.
        let extents = raw.shape[..].try_into().ok().filter(|_| raw.size > 0);
        Ok((raw, extents.ok_or_else(|| self.misfit(raw))?))
    }

    pub fn typed(&self, name: &str, types: &[DType]) -> Result<&Raw> {
        let raw @ Raw { name, type_name, .. } = self.needs(name)?;
        let wrong = || self.unread(format_args!("{name:?} of the type {type_name}"));
        raw.dtype.filter(|dtype| types.contains(dtype)).map(|_| raw).ok_or_else(wrong)
    }

    pub fn misfit(&self, Raw { name, shape, .. }: &Raw) -> Error {
        self.fault(format_args!(
            "the shape {shape:?} of {name:?} fits neither its other parts nor the config"
        ))
    }

    pub fn fault(&self, why: impl Display) -> Error {
        let Self { name, config, .. } = self;
        broken("container-array", format!("{name:?} is no sound layer of {}: {why}", config.method))
    }

    /// The error for a variant of the method that is not read.
    pub fn unread(&self, what: impl Display) -> Error {
        not_read(format_args!("{:?} is packed by {} with {what}", self.name, self.config.method))
    }
}
