//! A `.json` file: the descriptor, with the arrays under its key `"arrays"`.

use std::{
    fmt,
    io::{self, BufWriter, Write},
    path::Path,
};

use serde::de::{Deserializer, Error as _, SeqAccess, Visitor};
use serde_json::{Value, value::RawValue};

use super::{
    Contents, Opened, Outgoing,
    fault::{at, checkpoint},
    replace_file,
};
use crate::{
    Buffer, DType, Descriptor, Diagnostic, Error, Number, Result,
    format::{
        array::{Arrays, MemoryArray},
        bits,
        decimal::whole_number,
        descriptor::{Provenance, explain_missing},
        diagnostic::shortened,
        json::{Member, members, quote_non_finite},
    },
    system::watch,
};

const ARRAYS: &str = "arrays";

/// The text of each value under `name`.
fn values_of<'a>(members: &[Member<'a>], name: &str) -> Vec<&'a str> {
    members.iter().filter(|member| member.name == name).map(|member| member.value).collect()
}

/// Visits the text of each entry of a list. It stops early if the work is cancelled.
struct Entries<F>(F);

impl<'a, F: FnMut(&str)> Visitor<'a> for Entries<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'a>>(mut self, mut list: A) -> Result<(), A::Error> {
        while let Some(entry) = list.next_element::<&RawValue>()? {
            watch::checkpoint().map_err(A::Error::custom)?;
            self.0(entry.get());
        }
        Ok(())
    }
}

/// Checks the text of a `.json` file.
pub(crate) fn parse(text: &str) -> Result<Opened> {
    let (declared, warnings) = Descriptor::parse(text, Provenance::Typed, None)?;
    let top = members(text.trim_start_matches('\u{feff}')).unwrap_or_default();
    let Some(&listed) = values_of(&top, ARRAYS).first() else {
        return Ok(Opened::DescriptorOnly(declared, warnings));
    };
    let listed = members(listed).map_err(|_| {
        Diagnostic::error("json-arrays", "\"arrays\" is not an object")
            .help("write it as {\"values\": [...], ...}; a key of your own needs another name")
    })?;
    let (mut arrays, mut faults) = (Arrays::new(), Vec::new());
    for (name, dtype) in declared.array_types() {
        match values_of(&listed, &name)[..] {
            [] => {}
            [list] => match parse_array(&name, &quote_non_finite(list), dtype)? {
                Ok(bytes) => drop(arrays.insert(name, MemoryArray::shared(dtype, bytes))),
                Err(fault) => faults.push(fault),
            },
            _ => faults.push(entry_fault(&name, None, "is given more than once")),
        }
    }
    if !faults.is_empty() {
        return Err(Error::Invalid(faults.into()));
    }
    let (descriptor, warnings) = Descriptor::parse(text, Provenance::Typed, Some(&arrays))
        .map_err(|faults| {
            explain_missing(faults, &Vec::from_iter(listed.into_iter().map(|member| member.name)))
        })?;
    Ok(Opened::Tensor { contents: Contents { descriptor, arrays, warnings }, version: None })
}

fn entry_fault(name: &str, position: Option<u64>, fault: &str) -> Diagnostic {
    let place = position.map_or(name.into(), |position| format!("{name}[{position}]"));
    Diagnostic::error("json-arrays", format!("{place} {fault}")).in_array(name, position)
}

/// The bytes of a list, or its first fault.
fn parse_array(name: &str, list: &str, dtype: DType) -> Result<Result<Buffer, Diagnostic>> {
    let (carrier, mut count, mut fault) = (dtype.carrier(), 0, None);
    let most = list.bytes().filter(|&byte| byte == b',').count() + 1;
    let bytes = Buffer::build(carrier.bytes(most) as u64, "an array", |out| {
        let entries = Entries(|text: &str| {
            match element(text, dtype) {
                Some(bits) => bits::set(out, carrier.bits(), count, bits),
                None if fault.is_some() => {}
                None => {
                    let found = entry_fault(name, Some(count as u64), &format!("is no {carrier}"));
                    fault = Some(found.expected(expected(dtype), shortened(text)));
                }
            }
            count += 1;
        });
        if serde_json::Deserializer::from_str(list).deserialize_seq(entries).is_err() {
            fault = Some(entry_fault(name, None, "is not a list"));
        }
        watch::checkpoint()
    })?;
    Ok(fault.map_or_else(|| Ok(bytes.slice(0..carrier.bytes(count))), Err))
}

fn expected(dtype: DType) -> String {
    let carrier = dtype.carrier();
    let (signed, bits) = (carrier.is_signed_integer(), carrier.bits());
    if !carrier.is_index() {
        let pairs = if dtype.is_complex() { ", real and imaginary parts in turn" } else { "" };
        return format!("a number in range, \"NaN\", \"Infinity\" or \"-Infinity\"{pairs}");
    }
    let least = if signed { -1i128 << (bits - 1) } else { 0 };
    let meaning = if carrier == dtype { String::new() } else { format!(" (the bits of {dtype})") };
    format!("a whole number from {least} to {}{meaning}", least + (1 << bits) - 1)
}

/// The bits of the JSON value `text` in the carrier of `dtype`.
pub(super) fn element(text: &str, dtype: DType) -> Option<u128> {
    let carrier = dtype.carrier();
    let number = match text {
        "true" | "false" if dtype == DType::Bool => Number::Integer((text == "true").into()),
        _ if carrier.is_index() => {
            Number::Integer(text.parse().ok().or_else(|| whole_number(text))?)
        }
        "\"NaN\"" => Number::Real(f64::NAN),
        "\"Infinity\"" => Number::Real(f64::INFINITY),
        "\"-Infinity\"" => Number::Real(f64::NEG_INFINITY),
        // Through `f64`, the digits would be rounded twice.
        _ if carrier == DType::F32 => {
            Number::Real(text.parse::<f32>().ok().filter(|x| x.is_finite())?.into())
        }
        _ => Number::Real(text.parse::<f64>().ok().filter(|x| x.is_finite())?),
    };
    number.encode(carrier)
}

fn write_element(sink: &mut impl Write, carrier: DType, bits: u128) -> io::Result<()> {
    let number = Number::decode(carrier, bits);
    match (number, number.real()) {
        (Number::Integer(n), _) => write!(sink, "{n}"),
        (_, x) if x.is_nan() => write!(sink, "\"NaN\""),
        (_, f64::INFINITY) => write!(sink, "\"Infinity\""),
        (_, f64::NEG_INFINITY) => write!(sink, "\"-Infinity\""),
        (_, x) if carrier == DType::F32 => write!(sink, "{:?}", x as f32),
        (_, x) => write!(sink, "{x:?}"),
    }
}

pub(super) fn write(path: &Path, descriptor: &str, arrays: Vec<Outgoing>) -> Result<()> {
    let top = members(descriptor).map_err(|e| at(path)(e.into()))?;
    if !values_of(&top, ARRAYS).is_empty() {
        return Err(Error::request(format!(
            "cannot write {path:?}: the tensor has a key \"arrays\", where a .json file holds the \
             arrays; choose another container"
        )));
    }
    replace_file(path, |file| {
        let mut sink = BufWriter::new(file);
        let line = |member: &Member| format!("  {}: {},\n", member.key, member.value);
        let keys: String = top.iter().map(line).collect();
        write!(sink, "{{\n{keys}  \"{ARRAYS}\": {{").map_err(at(path))?;
        for (k, array) in arrays.into_iter().enumerate() {
            let (carrier, comma) = (array.dtype.carrier(), if k == 0 { "" } else { "," });
            write!(sink, "{comma}\n    {}: [", Value::from(&*array.name)).map_err(at(path))?;
            array.stream_units(path, carrier.bytes(1), |offset, bytes| {
                (0..bytes.len() / carrier.bytes(1)).try_for_each(|k| {
                    checkpoint()?;
                    sink.write_all(if offset == 0 && k == 0 { b"" } else { b", " })?;
                    write_element(&mut sink, carrier, bits::get(bytes, carrier.bits(), k))
                })
            })?;
            write!(sink, "]").map_err(at(path))?;
        }
        write!(sink, "\n  }}\n}}\n").and_then(|()| sink.flush()).map_err(at(path))
    })
}
