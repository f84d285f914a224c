//! How a written descriptor is spelt.

use std::str::FromStr;

use serde_json::Value;

use crate::{Descriptor, Error, Result, format::descriptor::Provenance};

/// How a written descriptor is spelt. It parses from `0.1`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stamp {
    /// As [`Descriptor::to_json`] gives it: version `0.1.0`, or `0.2.0-reshape` if it goes beyond that.
    #[default]
    Standard,
    /// Version `0.1`, the only one that Finch.jl reads. A tensor that it would misread is refused.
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
    pub(super) fn text(&self, descriptor: &Descriptor) -> Result<String> {
        match self {
            Self::Standard => Ok(descriptor.to_text()),
            Self::Short => {
                let refuse =
                    |why: &str| Error::request(format!("cannot stamp the version 0.1: {why}"));
                let mut object = descriptor.to_json()["binsparse"].take();
                if std::mem::replace(&mut object["version"], "0.1".into()) != "0.1.0" {
                    return Err(refuse(
                        "its readers would misread reshaping keys, narrow types and quantized values",
                    ));
                }
                match &descriptor.transpose {
                    Some(order) if !finch_reads_alike(order) => Err(refuse(&format!(
                        "Finch.jl would take the `transpose` {order:?} for another; store the \
                         tensor without one, as in the format COO"
                    ))),
                    _ => Ok(descriptor.to_text_with(object)),
                }
            }
            Self::Verbatim(object) => {
                let text = descriptor.to_text_with(object.clone());
                let (read, _) = Descriptor::parse(&text, Provenance::Written, None)?;
                match read.to_json() == descriptor.to_json() {
                    true => Ok(text),
                    false => Err(Error::request("the given descriptor is not the tensor's")),
                }
            }
        }
    }
}

/// Whether Finch.jl means by `order` what the specification means.
///
/// Under the version 0.1 it lists the inverse permutation, counted from the other end. So its
/// `[0, 2, 1]` is our `[1, 0, 2]`, while `[2, 1, 0]` and `[1, 2, 0]` are the same for both.
fn finch_reads_alike(order: &[usize]) -> bool {
    let from_end = |dim: usize| order.len() - 1 - dim;
    order.iter().enumerate().all(|(place, &dim)| order[from_end(dim)] == from_end(place))
}
