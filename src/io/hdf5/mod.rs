//! HDF5 and NetCDF-4: a group with the attribute `binsparse`, and a dataset for each array.

mod dataset;
mod element;
mod filter;
mod many;
mod write;

use std::{
    collections::VecDeque,
    fmt::Display,
    fs::TryLockError,
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

pub(super) use many::{list, write_all};
use rust_hdf5::{H5File, H5Group, Hdf5Error, LinkClass, format::FormatError};
use serde_json::Value;
pub(super) use write::write;

use super::{
    Contents,
    cells::{self, Matrix},
    described,
    fault::{at, bad_array, broken, damaged, external, guard, reading},
    identify::hdf5_start,
    members::{self, DESCRIPTOR},
    source::{Shaped, Source},
};
use crate::{Diagnostic, Error, OpenOptions, Result, system::watch::checkpoint};

pub(super) fn open(source: &Arc<Source>, group: Option<&str>) -> Result<Contents> {
    Reader::of(source)?.tensor(source, group)
}

pub(super) fn open_described(source: &Arc<Source>, options: &OpenOptions) -> Result<Contents> {
    let file = Reader::of(source)?;
    described::assemble(
        options,
        || source.len,
        |steps| match guard(&source.path, || file.resolve(steps))? {
            Some(_) if guard(&source.path, || file.group(steps))?.is_some() => {
                Err(bad_array(&steps.join("/"), "is a group"))
            }
            Some(_) => file.array(source, steps).map(|shaped| shaped.array),
            None => Err(bad_array(&steps.join("/"), "is missing")),
        },
    )
}

/// Takes the lock of HDF5's readers. Like libhdf5, it fails if a program is writing the file or was
/// killed while it did: data that is not flushed yet would read as zeros.
fn lock_out_writers(source: &Source, superblock: u64) -> Result<()> {
    /// The flags of a superblock of version 3 for a plain writer, and for one in SWMR mode.
    const WRITING: u8 = 0b101;
    let refuse = |why| Err(at(&source.path)(io::Error::new(io::ErrorKind::ResourceBusy, why)));
    if let Err(TryLockError::WouldBlock) = source.file.try_lock_shared() {
        return refuse("another program has it locked or open for writing");
    }
    // A writer that was killed, or that is in SWMR mode, holds no lock.
    match source.bytes(superblock + 8, 4).as_deref() {
        Ok(&[3, _, _, flags]) if flags & WRITING != 0 => refuse(
            "it is marked as open for writing, so data may be missing; if its writer has ended, \
             `h5clear -s` removes the mark",
        ),
        _ => Ok(()),
    }
}

/// An open file, in which no link to another file is followed.
struct Reader {
    file: H5File,
    path: PathBuf,
}

impl Reader {
    /// Hard links can go round in a circle, and the library does not say where they do.
    const MAX_DEPTH: usize = 32;

    fn open(path: &Path) -> Result<Self> {
        let file = H5File::options().no_locking().open(path).map_err(read_error(path))?;
        Ok(Self { file, path: path.into() })
    }

    /// The file of `source`, unless it is being written.
    fn of(source: &Source) -> Result<Self> {
        let closed = lock_out_writers(source, hdf5_start(source)?.unwrap_or(0));
        // A lock would keep other programs from the file for as long as a lazy tensor lives.
        _ = source.file.unlock();
        closed?;
        guard(&source.path, || {
            let file = Self::open(&source.path);
            // The library opens the path anew, and must have found the same file there.
            Source::reopen(&source.path, &source.revision).and(file)
        })
    }

    fn tensor(&self, source: &Arc<Source>, group: Option<&str>) -> Result<Contents> {
        let steps = members::group_steps(group)?;
        let array = |name: &str| self.array(source, &[&steps[..], &[name]].concat())?.into_1d(name);
        guard(&self.path, || {
            let Some(group) = self.group(&steps)? else {
                return match self.resolve(&steps)? {
                    Some(_) if self.is_anndata() => {
                        cells::dense(&steps.join("/"), self.array(source, &steps)?, source.len)
                    }
                    _ => Err(members::no_descriptor(&steps, &self.tensors())),
                };
            };
            let names = self.check(group.link_names())?;
            match self.descriptor(&group)? {
                Some(text) => members::assemble(&text, &names, || source.len, array),
                None if let Some(matrix) = matrix(&group) => matrix.open(|| source.len, array),
                None if steps.is_empty() && self.is_anndata() => {
                    self.resolve(&[cells::USUAL])?.ok_or_else(cells::no_usual)?;
                    self.tensor(source, Some(cells::USUAL))
                }
                None if group
                    .dataset_names()
                    .is_ok_and(|all| all.iter().any(|n| n == DESCRIPTOR)) =>
                {
                    let message =
                        "the descriptor is a dataset, so the file is older than Binsparse 0.1";
                    let fault = Diagnostic::error("container-obsolete", message);
                    Err(fault.help("write it again with a current release of its writer").into())
                }
                None => Err(members::no_descriptor(&steps, &self.tensors())),
            }
        })
    }

    fn array(&self, source: &Arc<Source>, steps: &[&str]) -> Result<Shaped> {
        let name = steps.last().unwrap_or(&"/");
        guard(&self.path, || {
            let missing = || damaged(format_args!("{name:?}"), "its link dangles");
            let place = self.resolve(steps)?.ok_or_else(missing)?;
            dataset::open(source, name, self.check(self.file.dataset(&place))?)
        })
    }

    fn is_anndata(&self) -> bool {
        cells::is_anndata(|name| attribute(&self.file.root_group(), name))
            || self.has_matrix(&[cells::USUAL])
    }

    /// Whether a matrix of AnnData or 10x is there.
    fn has_matrix(&self, steps: &[&str]) -> bool {
        self.group(steps).is_ok_and(|group| group.as_ref().and_then(matrix).is_some())
    }

    fn check<T>(&self, outcome: rust_hdf5::Result<T>) -> Result<T> {
        outcome.map_err(read_error(&self.path))
    }

    /// The path of hard links to what `steps` name. Soft links are resolved here, as the library
    /// would follow one on through an external link.
    fn resolve(&self, steps: &[&str]) -> Result<Option<String>> {
        self.resolve_and_visit(steps, |_| {})
    }

    /// Like [`resolve`](Self::resolve), and shows `visit` the path of each link on the way.
    fn resolve_and_visit(
        &self,
        steps: &[&str],
        mut visit: impl FnMut(&str),
    ) -> Result<Option<String>> {
        const MAX_SOFT_LINKS: usize = 16;
        let mut pending: Vec<String> = steps.iter().rev().map(|&step| step.into()).collect();
        let (mut place, mut followed) = (String::new(), 0);
        while let Some(step) = pending.pop() {
            let next = format!("{place}/{step}");
            visit(&next);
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
        // h5py's `bytes` and classic NetCDF tag UTF-8 as ASCII, and only the lossy call reads that.
        // Some writers make the attribute a list of one string.
        let what = "the attribute \"binsparse\"";
        let attribute = group.attr(DESCRIPTOR).map_err(|cause| damaged(what, cause))?;
        let strings = attribute.read_strings_lossy().map_err(|cause| damaged(what, cause))?;
        let [text]: [String; 1] =
            strings.try_into().map_err(|_| damaged(what, "it is not one string"))?;
        if text.contains(char::REPLACEMENT_CHARACTER) && attribute.read_strings().is_err() {
            return Err(broken("container-format", format!("{what} is not UTF-8")));
        }
        Ok(Some(text))
    }

    /// The soft links, anywhere in the file, that lead to one of the links at the paths `targets`.
    fn links_to(&self, targets: &[String]) -> Result<Vec<String>> {
        const MAX_LINKS: usize = 1 << 22;
        let (mut found, mut seen) = (Vec::new(), 0);
        let mut pending = vec![(self.file.root_group(), String::new(), 0)];
        while let Some((group, place, depth)) = pending.pop() {
            for name in self.check(group.link_names())? {
                checkpoint()?;
                seen += 1;
                if seen > MAX_LINKS {
                    return Err(broken("limit", format!("it has more than {MAX_LINKS} links")));
                }
                let path = format!("{place}/{name}");
                match self.check(group.link_class(&name))? {
                    LinkClass::Hard if depth < Self::MAX_DEPTH => {
                        pending.extend(group.group(&name).map(|inner| (inner, path, depth + 1)));
                    }
                    LinkClass::Soft { .. } if !targets.contains(&path) => {
                        let (steps, mut leads_there) =
                            (Vec::from_iter(path.split('/').skip(1)), false);
                        // A link that dangles further on still counts.
                        _ = self.resolve_and_visit(&steps, |link| {
                            leads_there |= targets.iter().any(|target| target == link);
                        });
                        found.extend(leads_there.then_some(path));
                    }
                    _ => {}
                }
            }
        }
        Ok(found)
    }

    /// The groups that hold a tensor.
    fn tensors(&self) -> Vec<String> {
        let (mut found, mut pending) = (Vec::new(), VecDeque::from([self.file.root_group()]));
        let mut budget = members::MAX_SEARCHED;
        while let Some(group) = pending.pop_front() {
            if is_tensor(&group) {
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

fn is_tensor(group: &H5Group) -> bool {
    group.attr_names().is_ok_and(|all| all.iter().any(|name| name == DESCRIPTOR))
        || matrix(group).is_some()
}

fn matrix(group: &H5Group) -> Option<Matrix> {
    Matrix::of(&group.link_names().ok()?, |name| attribute(group, name))
}

/// An attribute that is one string or some integers, or else null.
fn attribute(group: &H5Group, name: &str) -> Value {
    let Ok(attribute) = group.attr(name) else { return Value::Null };
    match attribute.read_numeric_as::<i64>() {
        Ok(integers) => integers.into(),
        Err(_) => attribute.read_string().ok().into(),
    }
}

fn read_error(path: &Path) -> impl Fn(Hdf5Error) -> Error {
    move |error| part_error(path, format_args!("{path:?}"), error)
}

/// The library could not read `part` of the file at `path`.
fn part_error(path: &Path, part: impl Display, error: Hdf5Error) -> Error {
    match error {
        Hdf5Error::Io(error) => reading(path)(error),
        Hdf5Error::Unsupported(what) | Hdf5Error::Format(FormatError::UnsupportedFeature(what)) => {
            let what: String = what.chars().take(200).collect();
            broken(
                "container-format",
                format!("{part} uses a part of HDF5 that is not read: {what}"),
            )
        }
        other => damaged(part, other),
    }
}
