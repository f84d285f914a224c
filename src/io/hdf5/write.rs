//! Writes a tensor to a new HDF5 file, or to a group in a copy of the old one.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use rust_hdf5::{H5File, H5Group, Hdf5Error, LibverBound, LinkClass};

use super::{Reader, attribute, element, lock_out_writers};
use crate::{
    Error, Result,
    io::{
        Outgoing, WriteOptions, cells, codec,
        fault::{at, guard},
        identify::hdf5_start,
        members::{self, DESCRIPTOR},
        outgoing::total_bytes,
        replace::{changed_meanwhile, preallocate, stage},
        revision::Revision,
        source::Source,
    },
    system::{parallel, watch::checkpoint},
};

/// The bytes in a compressed chunk: few enough for small windows, and for all cores to share.
const CHUNK: usize = 256 << 10;

pub(in crate::io) fn write(
    path: &Path,
    descriptor: &str,
    arrays: Vec<Outgoing>,
    options: &WriteOptions,
) -> Result<()> {
    let (steps, revision) = (members::group_steps(options.group.as_deref())?, Revision::at(path));
    let names: Vec<_> = arrays.iter().map(|array| array.name.clone()).collect();
    let (old, replaced) = survey(path, &steps, &names, options)?;
    let kept = old.as_ref().filter(|_| options.group.is_some());
    let staged = stage(path, |staged| {
        let settings = H5File::options().no_locking();
        if let Some(old) = kept {
            copy(old, staged.as_file_mut())?;
        }
        let file = call(path, || match kept {
            Some(_) => settings.open_rw(staged.path()),
            None => settings.libver(LibverBound::V18).create(staged.path()),
        })?;
        preallocate(staged.as_file(), options.level().map_or(total_bytes(&arrays), |_| 0));
        let written =
            call(path, || describe(&file, &steps, &replaced, descriptor)).and_then(|group| {
                arrays
                    .into_iter()
                    .try_for_each(|array| write_array(path, &group, array, options.level()))
            });
        // After a failure too: a file that is only dropped syncs, and prints its errors.
        written.and(call(path, || file.close_no_sync()))
    })?;
    // Some file systems of Windows replace no file that is open.
    let _locked = old.filter(|_| !cfg!(windows));
    staged.commit_if(|| match options.group {
        _ if Revision::at(path) == revision => Ok(()),
        Some(_) => Err(changed_meanwhile(path)),
        None => survey(path, &steps, &names, options).map(drop),
    })
}

/// Copies all of `old`, wherever earlier reads have left its cursor.
fn copy(old: &Source, new: &mut File) -> Result<()> {
    /// What is copied between two checkpoints.
    const STEP: u64 = 32 << 20;
    let mut reader = old.reader(0)?;
    while io::copy(&mut reader.by_ref().take(STEP), new).map_err(at(&old.path))? > 0 {
        checkpoint()?;
    }
    old.vouch(Ok(()))
}

/// The old file, locked against HDF5's own writers, and the datasets to remove from a copy of it.
fn survey(
    path: &Path,
    steps: &[&str],
    arrays: &[String],
    options: &WriteOptions,
) -> Result<(Option<Source>, Vec<String>)> {
    let Some(old) = Source::existing(path)? else { return Ok((None, Vec::new())) };
    match hdf5_start(&old)? {
        Some(start) => lock_out_writers(&old, start)?,
        None if old.len > 0 && options.group.is_some() => {
            return Err(Error::request(format!("{path:?} is not HDF5, so it cannot get a group")));
        }
        None => return Ok((None, Vec::new())),
    }
    let replaced = guard(path, || replaced(path, steps, arrays, options));
    Ok((Some(old), replaced.map_err(members::unreadable(path))?))
}

/// The old tensor's datasets. Fails if anything else would be lost.
fn replaced(
    path: &Path,
    steps: &[&str],
    arrays: &[String],
    options: &WriteOptions,
) -> Result<Vec<String>> {
    let file = Reader::open(path)?;
    let is_10x = attribute(&file.file.root_group(), "filetype") == "matrix";
    cells::leave_alone(path, is_10x || file.is_anndata() || file.has_matrix(steps))?;
    for depth in 1..=steps.len() {
        let exists = file.resolve(&steps[..depth])?.is_some();
        if exists && file.group(&steps[..depth])?.is_none() {
            let name = steps[..depth].join("/");
            return Err(Error::request(format!("{name:?} in {path:?} is not a group")));
        }
    }
    let Some(group) = file.group(steps)? else { return Ok(Vec::new()) };
    let listed = members::listed(&file.descriptor(&group)?.unwrap_or_default());
    let (own, mut others): (Vec<_>, Vec<_>) =
        file.check(group.link_names())?.into_iter().partition(|name| listed.contains(name));
    for name in own.iter().filter(|name| matches!(group.link_class(name), Ok(LinkClass::Hard))) {
        let dataset = file.file.dataset(&format!("{}/{name}", group.name().trim_end_matches('/')));
        let mut attributes = file.check(dataset.and_then(|dataset| dataset.attr_names()))?;
        attributes.iter_mut().for_each(|key| *key = format!("{name}/{key}"));
        members::keep_others(path, &attributes, "write to a new file or group")?;
    }
    if options.group.is_some() {
        others.retain(|name| arrays.contains(name));
        members::keep_others(path, &others, "choose another group")
            .map_err(members::about_group)?;
        return check_unshared(&file, steps, &own).map(|()| own);
    }
    others.extend(file.check(group.attr_names())?.into_iter().filter(|name| name != DESCRIPTOR));
    others.extend((file.file.userblock_size() > 0).then(|| "a user block".into()));
    let mend = "write to a new file, or keep them by naming a group for the output (the root is /)";
    members::keep_others(path, &others, mend).map(|()| Vec::new()).map_err(members::about_group)
}

/// Fails if a soft link leads to one of the `datasets` in the group at `steps`. Whatever shares the
/// dataset through it, such as a tensor with the same indices, would get the new one unasked.
fn check_unshared(file: &Reader, steps: &[&str], datasets: &[String]) -> Result<()> {
    let Some(place) = file.resolve(steps)?.filter(|_| !datasets.is_empty()) else { return Ok(()) };
    let targets: Vec<_> = datasets.iter().map(|name| format!("{place}/{name}")).collect();
    let Some(link) = file.links_to(&targets)?.pop() else { return Ok(()) };
    Err(members::about_group(Error::request(format!(
        "to write {:?} would also change {link:?}, a soft link to one of the old arrays; choose \
         another group, or make that link a hard one",
        file.path
    ))))
}

/// Makes the group if it is new, clears it of the `replaced` datasets, and sets its descriptor.
fn describe(
    file: &H5File,
    steps: &[&str],
    replaced: &[String],
    descriptor: &str,
) -> rust_hdf5::Result<H5Group> {
    let group = steps.iter().try_fold(file.root_group(), |parent, step| {
        match parent.link_names()?.iter().any(|name| name == step) {
            true => parent.group(step),
            false => parent.create_group(step),
        }
    })?;
    replaced.iter().try_for_each(|name| group.delete_link(name))?;
    group.set_attr_string(DESCRIPTOR, descriptor).map(|()| group)
}

pub(super) fn write_array(
    path: &Path,
    group: &H5Group,
    array: Outgoing,
    level: Option<u8>,
) -> Result<()> {
    let (dtype, len) = (array.dtype, array.carried()?);
    let size = dtype.carrier().bytes(1);
    let chunk = array.bytes()?.min(CHUNK as u64) as usize;
    let level = level.filter(|_| len > 0);
    let dataset = call(path, || {
        let plain = group.new_dataset::<u8>().datatype(element::datatype(dtype)).shape([len]);
        match level {
            Some(level) => plain.chunk(&[(chunk / size) as u64]).deflate(level.into()),
            None => plain,
        }
        .create(&array.name)
    })?;
    let Some(level) = level else {
        return array.stream_units(path, size, |offset, bytes| {
            element::write(&dataset, dtype, offset / size as u64, bytes).map_err(io_error)
        });
    };
    array.stream_units(path, 4 * chunk * rayon::current_num_threads(), |offset, bytes| {
        let deflate = |bytes| codec::deflate(bytes, chunk, level, false);
        let stored = parallel::try_map(bytes.chunks(chunk), deflate)?;
        (offset / chunk as u64..).zip(stored).try_for_each(|(index, stored)| {
            dataset.write_chunk_raw(index, &stored, 0).map_err(io_error)
        })
    })
}

pub(super) fn call<T>(path: &Path, library: impl FnOnce() -> rust_hdf5::Result<T>) -> Result<T> {
    guard(path, || library().map_err(|error| at(path)(io_error(error))))
}

fn io_error(error: Hdf5Error) -> io::Error {
    match error {
        Hdf5Error::Io(error) => error,
        other => io::Error::other(other.to_string().escape_debug().to_string()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// On Windows every read of a range moves the cursor.
    #[test]
    fn a_copy_is_whole_wherever_the_cursor_was() -> Result<()> {
        let folder = tempfile::tempdir().unwrap();
        let [old, new] = ["old", "new"].map(|name| folder.path().join(name));
        std::fs::write(&old, b"0123456789").unwrap();
        let source = Source::open(&old)?;
        source.reader(4)?;
        copy(&source, &mut File::create(&new).unwrap())?;
        assert_eq!(std::fs::read(new).unwrap(), b"0123456789");
        Ok(())
    }
}
