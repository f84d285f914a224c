//! Which members of a container belong to its tensor.

use std::{path::Path, sync::Arc};

use serde_json::Value;

use super::{
    Contents,
    fault::{check_expansion, least_stored},
    replace::is_staged,
};
use crate::{
    Descriptor, Diagnostic, Error, Result,
    format::{
        array::{Array, Arrays},
        descriptor::Provenance,
    },
};

/// The name of the attribute or member that holds the descriptor.
pub(super) const DESCRIPTOR: &str = "binsparse";

fn is_array_name(name: &str) -> bool {
    match name.strip_prefix("indices_").or(name.strip_prefix("pointers_to_")) {
        Some(dimension) => dimension.parse::<u8>().is_ok_and(|n| n.to_string() == dimension),
        None => name == "fill_value" || crate::Role::ALL.iter().any(|role| role.name() == name),
    }
}

/// The arrays that a descriptor lists, even if it is not valid.
pub(super) fn listed(text: &str) -> Vec<String> {
    let json: Value = serde_json::from_str(text.trim_start_matches('\u{feff}')).unwrap_or_default();
    let types = json.get(DESCRIPTOR).unwrap_or(&json)["data_types"].as_object();
    types.into_iter().flat_map(|types| types.keys()).filter(|n| is_array_name(n)).cloned().collect()
}

/// Checks a descriptor against the members of its container. A member that cannot be opened is a
/// fault only if the descriptor lists it. `size` counts the container's bytes until they are enough.
pub(super) fn assemble(
    text: &str,
    members: impl IntoIterator<Item = String>,
    size: impl FnOnce(u128) -> u64,
    mut open: impl FnMut(&str) -> Result<Arc<dyn Array>>,
) -> Result<Contents> {
    let (mut arrays, mut faults) = (Arrays::new(), Vec::new());
    for name in members.into_iter().filter(|name| is_array_name(name)) {
        match open(&name) {
            Ok(array) => drop(arrays.insert(name, array)),
            Err(_) if !listed(text).contains(&name) => {}
            Err(Error::Invalid(found)) => faults.extend_from_slice(&found),
            Err(other) => return Err(other),
        }
    }
    if !faults.is_empty() {
        return Err(Error::Invalid(faults.into()));
    }
    let (descriptor, warnings) = Descriptor::parse(text, Provenance::Written, Some(&arrays))?;
    let implied = descriptor.array_types();
    arrays.retain(|name, _| implied.iter().any(|(needed, _)| needed == name));
    let bytes = |array: &Arc<dyn Array>| u128::from(array.len()) * array.dtype().bytes(1) as u128;
    let total = arrays.values().map(bytes).sum();
    check_expansion("the tensor", total, size(least_stored(total)))?;
    Ok(Contents { descriptor, arrays, warnings })
}

/// The steps from the root to a group.
pub(super) fn group_steps(group: Option<&str>) -> Result<Vec<&str>> {
    let group = group.unwrap_or_default();
    let steps: Vec<_> = group.split('/').filter(|step| !matches!(*step, "" | ".")).collect();
    if steps.iter().any(|step| *step == ".." || step.contains(['\\', '\0'])) {
        return Err(Error::request(format!("{group:?} is not the name of a group")));
    }
    Ok(steps)
}

/// The most groups that are searched for tensors, for the sake of a message.
pub(super) const MAX_SEARCHED: usize = 1000;

/// There is no descriptor in `group`; there is one in each of `tensors`.
pub(super) fn no_descriptor(group: &[&str], tensors: &[String]) -> Error {
    let place = match group {
        [] => "at the root".into(),
        steps => format!("in the group {:?}", steps.join("/")),
    };
    let fault = Diagnostic::error("container-descriptor", format!("there is no tensor {place}"));
    match tensors {
        [] => fault.help("no group has the attribute \"binsparse\""),
        [root] if root == "/" => fault.help("the only tensor is at the root: leave out --group"),
        _ => fault.help(format!("pick one of the groups {} with --group", quoted(tensors))),
    }
    .with_groups(tensors)
    .into()
}

/// Refuses to replace `path` if that would drop `others`.
pub(super) fn keep_others(path: &Path, others: &[String], mend: &str) -> Result<()> {
    match others {
        [] => Ok(()),
        _ if others.iter().all(|name| is_staged(name)) => Err(Error::request(format!(
            "{path:?} holds the unfinished write {}; remove it if no program is writing there",
            quoted(others)
        ))),
        _ => Err(Error::request(format!(
            "to write {path:?} would drop {}, which it holds too; {mend}",
            quoted(others)
        ))),
    }
}

fn quoted(names: &[String]) -> String {
    const SHOWN: usize = 20;
    let list: Vec<_> = names.iter().take(SHOWN).map(|name| format!("{name:?}")).collect();
    match names.len().saturating_sub(SHOWN) {
        0 => list.join(", "),
        more => format!("{} and {more} more", list.join(", ")),
    }
}

/// For `map_err`: a container that cannot be read may hold anything, so it is not replaced.
pub(super) fn unreadable(path: &Path) -> impl Fn(Error) -> Error {
    move |error| match error {
        Error::Invalid(faults) if !faults.is_empty() => Error::request(format!(
            "cannot tell what {path:?} holds, so it is not replaced; remove it first ({:?})",
            faults[0].message
        )),
        other => other,
    }
}
