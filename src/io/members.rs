//! Which members of a container belong to its tensor.

use std::{collections::BTreeSet, path::Path, sync::Arc};

use super::{Contents, catalog::ROOT, limits::check_written, replace::is_staged};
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
    no_tensor(Some(group.join("/")).filter(|name| !name.is_empty()).as_deref(), tensors)
}

/// No tensor has this `name`, or none is without one. There are these `tensors`.
pub(crate) fn no_tensor(name: Option<&str>, tensors: &[String]) -> Error {
    /// Comparing two names costs the product of their lengths, and no real one is so long.
    const LONGEST_COMPARED: usize = 256;
    let place = name.map_or("at the root".into(), |name| format!("in the group {name:?}"));
    let fault = Diagnostic::error("container-descriptor", format!("there is no tensor {place}"));
    let nearest = name.filter(|name| name.len() <= LONGEST_COMPARED).and_then(|name| {
        let short = tensors.iter().filter(|other| other.len() <= LONGEST_COMPARED);
        // For "counts", "layers/counts" is likelier than "X", however many letters it adds.
        let ends_so =
            |other: &str| other.strip_suffix(name).is_some_and(|it| it.ends_with(['/', '.']));
        let distance =
            |other: &str| strsim::osa_distance(&name.to_lowercase(), &other.to_lowercase());
        short.min_by_key(|other| (!ends_so(other), distance(other)))
    });
    let fault = match (tensors, nearest) {
        ([], _) => fault.help("no group has the attribute \"binsparse\""),
        ([root], _) if root == ROOT => {
            fault.help("the only tensor is at the root, so name no group")
        }
        (_, Some(nearest)) if tensors.len() > SHOWN => {
            fault.help(format!("did you mean {nearest:?}?"))
        }
        (_, Some(nearest)) => fault
            .help(format!("did you mean {nearest:?}? Pick one of the groups {}", quoted(tensors))),
        _ => fault.help(format!("pick one of the groups {}", quoted(tensors))),
    }
    .with_groups(tensors);
    if tensors.is_empty() { fault } else { fault.with_option("group") }.into()
}

/// The steps to the group of a tensor that is to have just this `name`.
pub(super) fn steps_of(name: &str) -> Result<Vec<&str>> {
    let steps = group_steps(Some(name))?;
    let refusal = || Error::request(format!("{name:?} cannot be the name of a group"));
    (name == ROOT || !name.is_empty() && steps.join("/") == name)
        .then_some(steps)
        .ok_or_else(refusal)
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

/// The most names in a message.
const SHOWN: usize = 20;

fn quoted(names: &[String]) -> String {
    let list: Vec<_> = names.iter().take(SHOWN).map(|name| format!("{name:?}")).collect();
    match names.len().saturating_sub(SHOWN) {
        0 => list.join(", "),
        more => format!("{} and {more} more", list.join(", ")),
    }
}

/// For `map_err`: a container that cannot be read may hold anything, so it is not replaced.
pub(crate) fn unreadable(path: &Path) -> impl Fn(Error) -> Error {
    move |error| match error {
        Error::Invalid(faults) if !faults.is_empty() => Error::request(format!(
            "cannot tell what {path:?} holds, so it is not replaced; remove it first ({:?})",
            faults[0].message
        )),
        other => other,
    }
}
