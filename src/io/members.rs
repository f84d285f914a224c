//! Which members of a container belong to its tensor.

use std::{collections::BTreeSet, path::Path, sync::Arc};

use super::{Contents, limits::check_written, replace::is_staged};
use crate::{
    Descriptor, Detail, Diagnostic, Error, Result,
    format::{
        array::{Array, Arrays},
        descriptor::{Provenance, explain_missing},
        json::members,
    },
};

/// The name of the attribute or member that holds the descriptor.
pub(super) const DESCRIPTOR: &str = "binsparse";

/// The arrays that a descriptor lists, even if it is not valid.
pub(super) fn listed(text: &str) -> BTreeSet<String> {
    fn value<'a>(object: &'a str, key: &str) -> Option<&'a str> {
        Some(members(object).ok()?.into_iter().rfind(|member| member.name == key)?.value)
    }
    let text = text.trim_start_matches('\u{feff}');
    let types = value(value(text, DESCRIPTOR).unwrap_or(text), "data_types");
    let types = types.and_then(|types| members(types).ok()).unwrap_or_default();
    types.into_iter().take(Descriptor::MAX_VALUES).map(|member| member.name).collect()
}

/// Checks a descriptor against the members of its container. Only those that it lists are opened.
/// After that, `size` gives the bytes that the container takes.
pub(super) fn assemble(
    text: &str,
    members: &[String],
    size: impl FnOnce() -> u64,
    mut open: impl FnMut(&str) -> Result<Arc<dyn Array>>,
) -> Result<Contents> {
    let (listed, mut arrays, mut faults) = (listed(text), Arrays::new(), Vec::new());
    for name in members.iter().filter(|&name| listed.contains(name)) {
        match open(name) {
            Ok(array) => drop(arrays.insert(name.clone(), array)),
            Err(Error::Invalid(found)) => faults.extend_from_slice(&found),
            Err(other) => return Err(other),
        }
    }
    if !faults.is_empty() {
        return Err(Error::Invalid(faults.into()));
    }
    let (descriptor, warnings) = Descriptor::parse(text, Provenance::Written, Some(&arrays))
        .map_err(|faults| explain_missing(faults, members))?;
    let implied = descriptor.array_types();
    arrays.retain(|name, _| implied.iter().any(|(needed, _)| needed == name));
    let bytes = |array: &Arc<dyn Array>| u128::from(array.len()) * array.dtype().bytes(1) as u128;
    check_written("the tensor", arrays.values().map(bytes).sum(), size())?;
    descriptor.adapt(&mut arrays);
    Ok(Contents { descriptor, arrays, warnings })
}

/// The steps from the root to a group.
pub(super) fn group_steps(group: Option<&str>) -> Result<Vec<&str>> {
    let group = group.unwrap_or_default();
    let steps: Vec<_> = group.split('/').filter(|step| !matches!(*step, "" | ".")).collect();
    if steps.iter().any(|step| *step == ".." || step.contains(['\\', '\0'])) {
        let refusal = Error::request(format!("{group:?} is not the name of a group"));
        return Err(refusal.with(Detail::Option { name: "group" }));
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
    let fault = match tensors {
        [] => fault.help("no group has the attribute \"binsparse\""),
        [root] if root == "/" => fault.help("the only tensor is at the root, so name no group"),
        _ => fault.help(format!("pick one of the groups {}", quoted(tensors))),
    }
    .with_groups(tensors);
    if tensors.is_empty() { fault } else { fault.with_option("group") }.into()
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

/// For `map_err`: the choice of a group for the output would mend this.
pub(super) fn about_group(error: Error) -> Error {
    error.with(Detail::Option { name: "group" })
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
