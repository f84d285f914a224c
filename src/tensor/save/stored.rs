//! Writes a tensor in the layout that it is stored in.

use std::{cell::Cell, io::Write, path::Path, str::FromStr};

use serde_json::Value;

use crate::{
    Descriptor, EncodeOptions, Error, Format, Result, Tensor, WriteOptions,
    format::descriptor::Provenance,
    io::{self, Kind, Outgoing, mtx},
    storage::Contents,
};

/// How [`Tensor::save`] works.
#[derive(Clone, Default)]
pub struct StoreOptions<'a> {
    /// How a container is written.
    pub container: WriteOptions,
    /// How the descriptor is spelt.
    pub stamp: Stamp,
    /// Called with the bytes of a container's arrays that are written so far, and their total.
    pub progress: Option<&'a dyn Fn(u64, u64)>,
}

/// How a written descriptor is spelt. It parses from `0.1`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Stamp {
    /// As [`Descriptor::to_json`] gives it: version `0.1.0`, or `0.2.0-reshape` if it goes beyond that.
    #[default]
    Standard,
    /// Version `0.1`, the only one that Finch.jl reads. A tensor that goes beyond it is refused.
    Short,
    /// This `binsparse` object, which must mean what the tensor's descriptor means.
    Verbatim(Value),
}

impl FromStr for Stamp {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "0.1" => Ok(Self::Short),
            _ => Err(Error::request(format!("the only other version is 0.1, not {text:?}"))),
        }
    }
}

impl Stamp {
    fn text(&self, Contents { descriptor, arrays, .. }: &Contents) -> Result<String> {
        match self {
            Self::Standard => Ok(descriptor.to_text()),
            Self::Short => {
                let mut object = descriptor.to_json()["binsparse"].take();
                if std::mem::replace(&mut object["version"], "0.1".into()) != "0.1.0" {
                    return Err(Error::request(
                        "cannot stamp the version 0.1: its readers would misread reshaping keys, \
                         narrow types and quantized values",
                    ));
                }
                Ok(descriptor.to_text_with(object))
            }
            Self::Verbatim(object) => {
                let text = descriptor.to_text_with(object.clone());
                let (read, _) = Descriptor::parse(&text, Provenance::Written, Some(arrays))?;
                match read.to_json() == descriptor.to_json() {
                    true => Ok(text),
                    false => Err(Error::request("the given descriptor is not the tensor's")),
                }
            }
        }
    }
}

impl StoreOptions<'_> {
    /// Checks that the extension of `path` names a file that can be written with these options.
    pub fn check(&self, path: &Path) -> Result<()> {
        let WriteOptions { group, compress } = &self.container;
        let plain = group.is_none() && compress.unwrap_or(0) == 0 && self.stamp == Stamp::Standard;
        match mtx::is_named(path) {
            false => Kind::for_output(path, &self.container).map(drop),
            true if plain => Ok(()),
            true => Err(Error::request(format!(
                "cannot write {path:?}: Matrix Market has no groups, versions or compression \
                 levels; a name that ends in .mtx.gz is compressed"
            ))),
        }
    }
}

impl Tensor {
    /// Checks the tensor and writes it as it is stored, whole or not at all; a view is
    /// [`encode`](Self::encode)d first. The extension picks a container, `.mtx` or `.mtx.gz`.
    pub fn save(&self, path: impl AsRef<Path>, options: &StoreOptions) -> Result<()> {
        let path = path.as_ref();
        options.check(path)?;
        let is_mtx = mtx::is_named(path);
        let format = (is_mtx && self.shape().len() == 2).then(|| {
            Format::Named(if self.descriptor().tail_start() > 0 { "COOR" } else { "DMATC" })
        });
        let tensor = self.encode(&EncodeOptions { format, ..Default::default() })?;
        tensor.validate()?;
        let contents = &tensor.stored().contents;
        if is_mtx {
            return mtx::write(path, contents);
        }
        let arrays = contents.outgoing();
        let bytes = |array: &Outgoing| array.dtype.checked_bytes(array.count).unwrap_or(u64::MAX);
        let (total, done) = (arrays.iter().map(bytes).fold(0, u64::saturating_add), Cell::new(0));
        let report = &|bytes: usize| {
            done.set(done.get() + bytes as u64);
            options.progress.inspect(|report| report(done.get(), total));
        };
        let reported = arrays.into_iter().map(|Outgoing { name, dtype, count, write }| {
            let write = Box::new(move |sink: &mut dyn Write| write(&mut Reported { sink, report }));
            Outgoing { name, dtype, count, write }
        });
        let text = options.stamp.text(contents)?;
        io::write(path, &text, reported.collect(), &options.container)
    }
}

struct Reported<'a> {
    sink: &'a mut dyn Write,
    report: &'a dyn Fn(usize),
}

impl Write for Reported<'_> {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.sink.write(bytes).inspect(|&written| (self.report)(written))
    }

    fn flush(&mut self) -> std::io::Result<()> {
        self.sink.flush()
    }
}
