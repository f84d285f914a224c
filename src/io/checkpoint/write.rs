//! Writes a checkpoint's folder: the weights, the config, and the model's other files.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use serde_json::Value;

use super::{
    WEIGHTS,
    config::{CONFIG, QUANTIZATION_KEYS, SEPARATE_CONFIGS},
    open_folder,
};
use crate::{
    Diagnostic, Error, OpenOptions, Result,
    format::json,
    io::{
        Shipment,
        catalog::{Key, Model},
        directory,
        fault::{at, damaged},
        members,
        replace::{Vacancy, is_staged, parent, replace_directory},
        safetensors::Writer,
        source::Source,
    },
};

/// Files with these endings hold weights, in this form or another, so they are not copied.
const WEIGHT_ENDINGS: [&str; 9] =
    [".safetensors", ".index.json", ".bin", ".pt", ".pth", ".gguf", ".h5", ".msgpack", ".onnx"];

/// Where sentence-transformers lists the subfolders that are parts of the model.
const MODULES: &str = "modules.json";

/// `fill` writes the tensors, and gives their `quantization_config` if they have one.
pub(crate) fn write(
    path: &Path,
    shipment: &Shipment,
    model: Option<&Model>,
    fill: impl FnOnce(&mut Writer) -> Result<Option<Value>>,
) -> Result<()> {
    let others = model.map(other_files).transpose()?.unwrap_or_default();
    let survey = || survey(path, shipment, &others, model.is_some_and(|own| own.config.is_some()));
    replace_directory(path, &[], survey()?, survey, |staged| {
        // transformers refuses a file whose metadata does not name its framework.
        let keys = shipment.keys.iter().filter(|key| key.name != "format").cloned();
        let keys = Vec::from_iter(keys.chain([Key::text("format", "pt")]));
        let mut file = File::create_new(staged.join(WEIGHTS)).map_err(at(path))?;
        let mut writer = Writer::new(&mut file, path, &shipment.names, &keys)?;
        let quantization = fill(&mut writer)?;
        writer.finish()?;
        let config = match model.and_then(|model| Some((model, model.config.as_deref()?))) {
            // The parts are as they were, and so is what describes them.
            Some((model, text)) if model.is_raw && quantization.is_none() => Some(text.into()),
            Some((_, text)) => Some(edited(text, quantization, true)?),
            None => quantization.map(|keys| edited("{}", Some(keys), true)).transpose()?,
        };
        config.map(|text| fs::write(staged.join(CONFIG), text)).transpose().map_err(at(path))?;
        others.iter().try_for_each(|(name, source)| {
            if name.ends_with('/') {
                return fs::create_dir(staged.join(name)).map_err(at(path));
            }
            // A cache's files are read-only, which a copy should not be.
            let mut from = File::open(source).map_err(at(source))?;
            let copy = File::create(staged.join(name))
                .and_then(|mut to| std::io::copy(&mut from, &mut to));
            copy.map(drop).map_err(at(path))
        })
    })
}

/// The text of a config with another `quantization`, or none. All else stays as it is spelt.
fn edited(config: &str, quantization: Option<Value>, is_top: bool) -> Result<String> {
    let mut lines = Vec::new();
    for json::Member { name, key, value } in
        json::members(config).map_err(|cause| damaged(CONFIG, cause))?
    {
        match &*name {
            name if QUANTIZATION_KEYS.contains(&name) => {}
            "text_config" if is_top && QUANTIZATION_KEYS.iter().any(|key| value.contains(key)) => {
                lines.push(format!("  {key}: {}", edited(value, None, false)?.trim_end()));
            }
            _ => lines.push(format!("  {key}: {value}")),
        }
    }
    let indented = |keys: Value| format!("{keys:#}").replace('\n', "\n  ");
    lines.extend(
        quantization.map(|keys| format!("  {:?}: {}", QUANTIZATION_KEYS[0], indented(keys))),
    );
    Ok(format!("{{\n{}\n}}\n", lines.join(",\n")))
}

/// The names in a folder, and all that lies below those that are `entered`, as in `1_Pooling/` and then
/// `1_Pooling/config.json`. No link is entered.
fn names_in(folder: &Path, entered: &[&str]) -> Result<Vec<String>> {
    let (mut found, mut waiting) = (Vec::new(), directory::names(folder)?);
    while let Some(name) = waiting.pop() {
        let path = folder.join(&name);
        if is_within(&name, entered) && path.is_dir() && !path.is_symlink() {
            waiting.extend(directory::names(&path)?.iter().map(|inner| format!("{name}/{inner}")));
            found.push(name + "/");
        } else {
            found.push(name);
        }
    }
    found.sort_unstable();
    Ok(found)
}

fn is_within(name: &str, subfolders: &[&str]) -> bool {
    name.split('/').next().is_some_and(|first| subfolders.contains(&first))
}

/// The subfolders that [`MODULES`] lists, if the folder has that file.
fn modules(folder: &Path) -> Result<Vec<String>> {
    #[derive(serde::Deserialize)]
    struct Module {
        path: String,
    }
    let path = folder.join(MODULES);
    let text = path.is_file().then(|| Source::open(&path)?.text()).transpose()?;
    // A file of that name that is some other program's lists none.
    let listed = text.and_then(|text| serde_json::from_str::<Vec<Module>>(&text).ok());
    let paths = listed.iter().flatten().filter_map(|module| module.path.split('/').next());
    Ok(paths.filter(|name| folder.join(name).is_dir()).map(Into::into).collect())
}

/// The files beside a model's config that hold no weights, such as its tokenizer's, and all those of
/// its modules.
fn other_files(model: &Model) -> Result<Vec<(String, PathBuf)>> {
    // A lone file without a config may lie among anything.
    if model.config.is_none() {
        return Ok(Vec::new());
    }
    let (modules, mut found) = (modules(&model.folder)?, Vec::new());
    let modules = Vec::from_iter(modules.iter().map(String::as_str));
    for name in names_in(&model.folder, &modules)? {
        let is_config =
            name == CONFIG || !model.is_raw && SEPARATE_CONFIGS.iter().any(|(own, _)| name == *own);
        let has_weights = WEIGHT_ENDINGS.iter().any(|ending| name.ends_with(ending));
        let path = model.folder.join(&name);
        let is_left = is_config || has_weights || name.starts_with('.') || is_staged(&name);
        if !is_within(&name, &modules) {
            if is_left || !path.is_file() {
                continue;
            }
        } else if !name.ends_with('/') && !path.is_file() {
            let why = "it is neither a file nor a folder, nor a link to a file";
            return Err(Error::request(format!("cannot copy {path:?}: {why}")));
        }
        let target = path.canonicalize().map_err(at(&path))?;
        if path.is_symlink() && parent(&target) != model.store && !model.follow_links {
            let message =
                format!("{path:?} is a symbolic link that leads away from the model's files");
            let mend = "if you trust the folder, open it with the option to follow links";
            return Err(Diagnostic::error("container-external", message)
                .help(mend)
                .with_option("follow_links")
                .into());
        }
        found.push((name, target));
    }
    Ok(found)
}

/// Fails if the old folder holds a file or a tensor that the new one will lack.
fn survey(
    path: &Path,
    shipment: &Shipment,
    others: &[(String, PathBuf)],
    has_config: bool,
) -> Result<Vacancy> {
    let subfolders = Vec::from_iter(others.iter().filter_map(|(name, _)| name.strip_suffix('/')));
    let mut names = names_in(path, &subfolders)?;
    let is_taken = !names.is_empty();
    if names.iter().any(|name| name == WEIGHTS) {
        let old = open_folder(path, &OpenOptions::new()).map_err(members::unreadable(path))?;
        old.keep_others(path, &shipment.names)?;
        // A config that says nothing but how the old weights were packed goes with them.
        let config = old.model.as_ref().and_then(|model| model.config.as_deref());
        let is_spent = config
            .and_then(|text| json::members(text).ok())
            .is_some_and(|all| all.iter().all(|member| QUANTIZATION_KEYS.contains(&&*member.name)));
        names.retain(|name| match name.as_str() {
            WEIGHTS => false,
            CONFIG => !has_config && !is_spent,
            _ => others.iter().all(|(own, _)| own != name),
        });
    }
    members::keep_others(path, &names, "write to a new folder")?;
    Ok(Vacancy { depth: 0, is_taken })
}
