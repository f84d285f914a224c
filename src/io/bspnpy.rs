//! A `.bspnpy` directory: `binsparse.json`, and a `.npy` file for each array.

use std::{fs, path::Path};

use super::{
    Contents, Outgoing, directory,
    fault::{at, bad_array},
    members,
    npy::{self, Npy},
    replace::{Vacancy, replace_directory},
};
use crate::Result;

pub(super) const DESCRIPTOR: &str = "binsparse.json";

pub(crate) fn open(path: &Path) -> Result<Contents> {
    let text = directory::text(path, DESCRIPTOR)?.unwrap_or_default();
    let files = directory::names(path)?;
    let names = files.iter().filter_map(|file| file.strip_suffix(".npy")).map(String::from);
    members::assemble(
        &text,
        names,
        |enough| directory::size(path, enough),
        |name| {
            let file = directory::file(path, &[&format!("{name}.npy")])?;
            Npy::open(file.ok_or_else(|| bad_array(name, "is missing"))?)?.vector()
        },
    )
}

/// Fails if the directory holds anything but an old tensor.
fn survey(path: &Path) -> Result<Vacancy> {
    let mut others = directory::names(path)?;
    let old = directory::text(path, DESCRIPTOR).map_err(members::unreadable(path))?;
    if let Some(old) = &old {
        let own: Vec<_> = members::listed(old).iter().map(|name| format!("{name}.npy")).collect();
        others
            .retain(|name| name != DESCRIPTOR && (!own.contains(name) || path.join(name).is_dir()));
    }
    members::keep_others(path, &others, "write to a new directory")?;
    Ok(Vacancy { depth: 0, is_taken: old.is_some() })
}

pub(super) fn write(path: &Path, descriptor: &str, arrays: Vec<Outgoing>) -> Result<()> {
    let fill = |staged: &Path| {
        fs::write(staged.join(DESCRIPTOR), format!("{descriptor}\n")).map_err(at(path))?;
        arrays.into_iter().try_for_each(|array| {
            let file = fs::File::create(staged.join(format!("{}.npy", array.name)));
            npy::write_vector(path, &mut file.map_err(at(path))?, array)
        })
    };
    replace_directory(path, &[], survey(path)?, || survey(path), fill)
}
