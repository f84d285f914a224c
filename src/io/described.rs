//! Arrays that have no descriptor, read under one that the caller wrote.

use std::sync::Arc;

use super::{Contents, members};
use crate::{Detail, Error, OpenOptions, Result, format::array::Array};

/// `open` gives the array at the end of some steps from the root. After that, `size` gives the bytes
/// that the container takes.
pub(super) fn assemble(
    options: &OpenOptions,
    size: impl FnOnce() -> u64,
    mut open: impl FnMut(&[&str]) -> Result<Arc<dyn Array>>,
) -> Result<Contents> {
    let text = options.descriptor.as_deref().unwrap_or_default().trim_start_matches('\u{feff}');
    let (names, group) = (members::listed(text), members::group_steps(options.group.as_deref())?);
    // A descriptor that lists no array has a fault of its own to show.
    if let Some(stray) =
        options.arrays.keys().find(|ours| !names.is_empty() && !names.contains(*ours))
    {
        let why = format!("the descriptor has no array {stray:?}; it has {names:?}");
        return Err(Error::request(why).with(Detail::Option { name: "arrays" }));
    }
    members::assemble(text, &Vec::from_iter(names), size, |ours| {
        let theirs = options.arrays.get(ours).map_or(ours, String::as_str);
        open(&[&group[..], &members::group_steps(Some(theirs))?].concat())
    })
}
