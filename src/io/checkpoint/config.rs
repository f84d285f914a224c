//! What the files beside a checkpoint's weights say about their packing.

use std::{collections::HashMap, path::Path};

use serde_json::Value;

use crate::{
    Result,
    format::json,
    io::{fault::damaged, limits::check_metadata_size, revision::Version, source::Source},
};

pub(super) const CONFIG: &str = "config.json";
/// The keys of `config.json` that can hold the packing, the usual one first.
pub(super) const QUANTIZATION_KEYS: [&str; 3] =
    ["quantization_config", "compression_config", "quantization"];
/// The files in which some methods keep it instead, each with its method.
pub(super) const SEPARATE_CONFIGS: [(&str, &str); 3] = [
    ("quantize_config.json", "gptq"),
    ("quant_config.json", "awq"),
    ("hf_quant_config.json", "modelopt"),
];

pub(super) struct Config {
    /// The text of `config.json`.
    pub text: Option<String>,
    /// The packing, or why it is not known. Only a packed layer needs it.
    pub quantization: Result<Quantization, String>,
}

#[derive(Clone)]
pub(super) struct Quantization {
    pub method: String,
    pub keys: Value,
    /// The number of the scheme that each module is a target of.
    pub targets: HashMap<String, usize>,
}

impl Config {
    pub fn read(folder: &Path, version: &mut Version) -> Self {
        let mut text = None;
        let mut read = |name: &str| -> Result<Option<Value>> {
            let Some(source) = Source::existing(&folder.join(name))? else { return Ok(None) };
            check_metadata_size(name, source.len)?;
            version.add(&source.revision);
            let own = source.text()?.trim_start_matches('\u{feff}').to_string();
            let value = json::value(&own);
            text = text.take().or((name == CONFIG).then_some(own));
            value.map(Some).map_err(|cause| damaged(format_args!("{:?}", source.path), cause))
        };
        let mut find = || -> Result<Result<Quantization, String>> {
            let config = read(CONFIG)?;
            // A model that also takes pictures has the config of its text one level down.
            let levels = config.iter().flat_map(|config| [config, &config["text_config"]]);
            let mut places = levels.flat_map(|level| QUANTIZATION_KEYS.map(|key| &level[key]));
            if let Some(keys) = places.find(|keys| keys.is_object()) {
                let is_mlx = keys.get("bits").is_some() && keys.get("desc_act").is_none();
                return Ok(Ok(Quantization::new(keys, if is_mlx { "mlx" } else { "unnamed" })));
            }
            for (name, method) in SEPARATE_CONFIGS {
                if let Some(keys) = read(name)? {
                    return Ok(Ok(Quantization::new(&keys, method)));
                }
            }
            Ok(Err(match config {
                Some(_) => format!("{:?} has no quantization_config", folder.join(CONFIG)),
                None => format!("there is no {CONFIG} in {folder:?}"),
            }))
        };
        let quantization = find().unwrap_or_else(|error| Err(error.to_string()));
        Self { text, quantization }
    }
}

impl Quantization {
    /// `implied` is the method unless the keys name one.
    fn new(keys: &Value, implied: &str) -> Self {
        let method = keys["quant_method"].as_str().unwrap_or(implied).to_ascii_lowercase();
        let unlisted = Self { method, keys: keys.clone(), targets: HashMap::new() };
        let targets = unlisted.schemes().zip(0..).flat_map(|(scheme, number)| {
            let names = scheme["targets"].as_array().into_iter().flatten();
            names.filter_map(move |name| Some((name.as_str()?.into(), number)))
        });
        Self { targets: targets.collect(), ..unlisted }
    }

    /// The first of these keys that is given.
    pub fn any(&self, names: &[&str]) -> &Value {
        names
            .iter()
            .map(|name| &self.keys[name])
            .find(|value| !value.is_null())
            .unwrap_or(&Value::Null)
    }

    /// The schemes of compressed-tensors, each for some of the layers.
    pub fn schemes(&self) -> impl Iterator<Item = &Value> {
        self.keys["config_groups"].as_object().into_iter().flat_map(|groups| groups.values())
    }
}
