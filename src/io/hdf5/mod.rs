//! HDF5 and NetCDF-4: a group with the attribute `binsparse`, and a dataset for each array.

mod dataset;
mod element;
mod write;

use std::{collections::VecDeque, path::Path, sync::Arc};

use rust_hdf5::{H5File, H5Group, Hdf5Error, LinkClass};
pub(super) use write::write;

use super::{
    Contents,
    fault::{damaged, external, guard, reading},
    members::{self, DESCRIPTOR},
    source::Source,
};
use crate::{Diagnostic, Error, Result};

pub(crate) fn open(source: Source, group: Option<&str>) -> Result<Contents> {
    let (source, steps) = (Arc::new(source), members::group_steps(group)?);
    let (file, text, names) = guard(&source.path, || {
        let file = Reader::open(&source.path)?;
        let Some(group) = file.group(&steps)? else {
            return Err(members::no_descriptor(&steps, &file.tensors()));
        };
        let names = file.check(group.link_names())?;
        match file.descriptor(&group)? {
            Some(text) => Ok((file, text, names)),
            None if group.dataset_names().is_ok_and(|all| all.iter().any(|n| n == DESCRIPTOR)) => {
                let message =
                    "the descriptor is a dataset, so the file is older than Binsparse 0.1";
                let fault = Diagnostic::error("container-obsolete", message);
                Err(fault.help("write it again with a current release of its writer").into())
            }
            None => Err(members::no_descriptor(&steps, &file.tensors())),
        }
    })?;
    members::assemble(
        &text,
        names,
        |_| source.len,
        |name| {
            guard(&source.path, || {
                let place = file.resolve(&[&steps[..], &[name]].concat())?;
                let place =
                    place.ok_or_else(|| damaged(format_args!("{name:?}"), "its link dangles"))?;
                dataset::open(&source, name, file.check(file.file.dataset(&place))?)
            })
        },
    )
}

/// An open file, in which no link to another file is followed.
struct Reader<'a> {
    file: H5File,
    path: &'a Path,
}

impl<'a> Reader<'a> {
    fn open(path: &'a Path) -> Result<Self> {
        // A lock would keep other programs from the file for as long as a lazy tensor lives.
        let file = H5File::options().no_locking().open(path).map_err(read_error(path))?;
        Ok(Self { file, path })
    }

    fn check<T>(&self, outcome: rust_hdf5::Result<T>) -> Result<T> {
        outcome.map_err(read_error(self.path))
    }

    /// The path of hard links to what `steps` name. Soft links are resolved here, as the library
    /// would follow one on through an external link.
    fn resolve(&self, steps: &[&str]) -> Result<Option<String>> {
        const MAX_SOFT_LINKS: usize = 16;
        let mut pending: Vec<String> = steps.iter().rev().map(|&step| step.into()).collect();
        let (mut place, mut followed) = (String::new(), 0);
        while let Some(step) = pending.pop() {
            let next = format!("{place}/{step}");
            match self.file.root_group().link_class(&next) {
                Ok(LinkClass::Hard) => place = next,
                Ok(LinkClass::Soft { path }) if followed < MAX_SOFT_LINKS => {
                    if path.starts_with('/') {
                        place.clear();
                    }
                    let steps = path.rsplit('/').filter(|step| !matches!(*step, "" | "."));
                    pending.extend(steps.map(String::from));
                    followed += 1;
                }
                Ok(LinkClass::Soft { .. }) => {
                    return Err(damaged(
                        format_args!("{next:?}"),
                        "its links go round in a circle",
                    ));
                }
                Ok(_) => return Err(external(&next, "a link to another file")),
                Err(Hdf5Error::NotFound(_)) => return Ok(None),
                Err(error) => return self.check(Err(error)),
            }
        }
        Ok(Some(place))
    }

    fn group(&self, steps: &[&str]) -> Result<Option<H5Group>> {
        match self.resolve(steps)? {
            None => Ok(None),
            Some(place) if place.is_empty() => Ok(Some(self.file.root_group())),
            Some(place) => match self.file.root_group().group(&place) {
                Err(Hdf5Error::NotFound(_)) => Ok(None),
                group => self.check(group).map(Some),
            },
        }
    }

    fn descriptor(&self, group: &H5Group) -> Result<Option<String>> {
        if !self.check(group.attr_names())?.iter().any(|name| name == DESCRIPTOR) {
            return Ok(None);
        }
        // Some writers make the attribute a list of one string.
        let strings = group.attr(DESCRIPTOR).and_then(|attribute| attribute.read_strings());
        match strings.map(<[String; 1]>::try_from) {
            Ok(Ok([text])) => Ok(Some(text)),
            Ok(Err(_)) => Err(damaged("the attribute \"binsparse\"", "it is not one string")),
            Err(cause) => Err(damaged("the attribute \"binsparse\"", cause)),
        }
    }

    /// The groups that hold a descriptor.
    fn tensors(&self) -> Vec<String> {
        let (mut found, mut pending) = (Vec::new(), VecDeque::from([self.file.root_group()]));
        let mut budget = members::MAX_SEARCHED;
        while let Some(group) = pending.pop_front() {
            if group.attr_names().is_ok_and(|all| all.iter().any(|name| name == DESCRIPTOR)) {
                let name = group.name().strip_prefix('/').filter(|name| !name.is_empty());
                found.push(name.unwrap_or("/").into());
            }
            for name in group.link_names().unwrap_or_default().iter().take(budget) {
                budget -= 1;
                if matches!(group.link_class(name), Ok(LinkClass::Hard)) {
                    pending.extend(group.group(name));
                }
            }
        }
        found
    }
}

fn read_error(path: &Path) -> impl Fn(Hdf5Error) -> Error {
    move |error| match error {
        Hdf5Error::Io(error) => reading(path)(error),
        other => damaged(format_args!("{path:?}"), other),
    }
}
