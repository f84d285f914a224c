//! A `.bspnpy` directory: `binsparse.json`, and a `.npy` file for each array.

use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{
    Contents, Outgoing,
    directory::{self, Directory},
    fault::{at, bad_array},
    identify::BSPNPY_DESCRIPTOR as DESCRIPTOR,
    members,
    npy::{self, Npy},
    replace::{Vacancy, replace_directory},
    revision::Revision,
    source::{Bytes, Source},
};
use crate::Result;

pub(super) fn open(directory: &Directory, path: &Path) -> Result<Contents> {
    let text = directory.text(path, DESCRIPTOR)?.unwrap_or_default();
    let files = directory::names(path)?;
    let names = files.iter().filter_map(|file| file.strip_suffix(".npy")).map(String::from);
    let names: Vec<_> = names.collect();
    let array = |name: &str| {
        let file = directory.file(path, &format!("{name}.npy"))?;
        let source = Arc::new(file.ok_or_else(|| bad_array(name, "is missing"))?);
        let bytes: Arc<dyn Bytes> = match cfg!(windows) {
            true => Arc::new(Closed(source.path.clone(), source.revision)),
            false => source.clone(),
        };
        Npy::open(&source, bytes)?.vector()
    };
    members::assemble(&text, &names, || directory.bytes(), array)
}

/// A file that is open only while it is read. Windows renames no directory that has an open file,
/// so otherwise a container could not be rewritten from itself there.
struct Closed(PathBuf, Revision);

impl Bytes for Closed {
    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        Source::reopen(&self.0, &self.1)?.read_at(offset, out)
    }
}

/// Fails if the directory holds anything but an old tensor.
fn survey(path: &Path) -> Result<Vacancy> {
    let mut others = directory::names(path)?;
    let old = Directory::default().text(path, DESCRIPTOR).map_err(members::unreadable(path))?;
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
            let file = File::create(staged.join(format!("{}.npy", array.name)));
            let mut file = file.map_err(at(path))?;
            file.write_all(&npy::vector_header(&array)?).map_err(at(path))?;
            array.stream(path, &mut file)
        })
    };
    replace_directory(path, &[], survey(path)?, || survey(path), fill)
}
