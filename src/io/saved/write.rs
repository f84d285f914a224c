//! Writes the arrays that a library's own `save_npz` would write.

use std::{io::Write, path::Path, sync::Arc};

use super::{Form, Library};
use crate::{
    DType, Result,
    format::{
        array::Array,
        descriptor::{indices_name, pointers_name},
    },
    io::{
        Outgoing, WriteOptions,
        npz::{self, NewMember},
        outgoing::{for_each_piece, put, reported},
    },
    storage::Contents,
};

/// Writes a checked tensor with both its triangles, whose values and `fill` have a type that the
/// library has.
pub(crate) fn write(
    path: &Path,
    library: Library,
    contents: &Contents,
    fill: u128,
    options: &WriteOptions,
) -> Result<()> {
    let Contents { descriptor, arrays, .. } = contents;
    let (shape, dtype, stored) =
        (&descriptor.shape, descriptor.value_type, descriptor.stored_values);
    let Some(form) = library.form_of(descriptor) else {
        let why = match library {
            Library::Scipy => "it has CSR, CSC, COO, and BSR whose blocks divide the shape",
            Library::Pydata => "it has COO, CSR, CSC, and GCXS whose axes are in rising order",
        };
        return Err(library.refusal(path, "format", why));
    };
    if library == Library::Scipy && fill != 0 {
        return Err(library.refusal(path, "library", "the fill is not 0, and SciPy has no other"));
    }
    let old = npz::survey(path, Some(library))?;

    // These are the types that each library gives its own indices.
    let is_small = shape.iter().chain([&stored]).all(|&extent| extent <= i32::MAX as u64);
    let index_type = if library == Library::Scipy && is_small { DType::I32 } else { DType::I64 };
    let indices = |name: &str, shape: &[u64], sources: &[String]| {
        let sources = sources.iter().map(|source| arrays[source].clone()).collect();
        NewMember::array(joined(name, index_type, sources), shape)
    };
    let vector = |name: &str, source: String| indices(name, &[arrays[&source].len()], &[source]);
    let mut members = match form {
        Form::Coo if library == Library::Scipy && shape.len() == 2 => {
            vec![vector("row", indices_name(0))?, vector("col", indices_name(1))?]
        }
        Form::Coo => {
            let axes: Vec<_> = (0..shape.len()).map(indices_name).collect();
            vec![indices("coords", &[shape.len() as u64, stored], &axes)?]
        }
        _ => {
            let pointers = pointers_name(1).expect("only the root has no pointers");
            vec![vector("indices", indices_name(1))?, vector("indptr", pointers)?]
        }
    };

    let (format, data_shape) = match &form {
        Form::Csr => ("csr", vec![stored]),
        Form::Csc => ("csc", vec![stored]),
        &Form::Bsr([height, width]) => ("bsr", vec![stored / height / width, height, width]),
        Form::Gcxs(_) => ("gcxs", vec![stored]),
        Form::Coo => ("coo", vec![stored]),
    };
    members.push(NewMember::array(values(contents), &data_shape)?);
    members.push(list("shape", shape.clone())?);
    if let Form::Gcxs(axes) = &form {
        members.push(list("compressed_axes", axes.iter().map(|&axis| axis as u64).collect())?);
    }
    if library == Library::Pydata {
        members.extend([NewMember::text("format", format), scalar("fill_value", dtype, fill)?]);
    } else {
        members.push(NewMember::ascii("format", format));
        // A file without this member loads as a `csr_matrix`, whose `*` multiplies matrices. One
        // that is replaced keeps its class.
        if shape.len() != 2 || old.is_none_or(|old| old.has("_is_array")) {
            members.push(scalar("_is_array", DType::Bool, 1)?);
        }
    }
    let (headers, arrays): (Vec<_>, _) = members.into_iter().map(|m| (m.header, m.array)).unzip();
    let members = headers.into_iter().zip(reported(arrays));
    let members = members.map(|(header, array)| NewMember { header, array }).collect();
    npz::write_members(path, members, options.level())
}

fn list(name: &str, numbers: Vec<u64>) -> Result<NewMember<'static>> {
    let bytes = bytemuck::cast_slice(&numbers).to_vec();
    NewMember::array(Outgoing::from_bytes(name, DType::I64, bytes), &[numbers.len() as u64])
}

fn scalar(name: &str, dtype: DType, bits: u128) -> Result<NewMember<'static>> {
    let bytes = bits.to_le_bytes()[..dtype.bytes(1)].to_vec();
    NewMember::array(Outgoing::from_bytes(name, dtype, bytes), &[])
}

/// Arrays of checked indices, one after the other, in a type that holds them all.
fn joined(name: &str, dtype: DType, sources: Vec<Arc<dyn Array>>) -> Outgoing<'static> {
    let count = sources.iter().map(|source| source.len()).sum();
    let write = Box::new(move |sink: &mut dyn Write| {
        sources.iter().try_for_each(|source| {
            let (from, to) = (source.dtype().bytes(1), dtype.bytes(1));
            for_each_piece(&**source, |piece| match from == to {
                true => put(sink, piece),
                false => put(sink, &resized(piece, from, to)),
            })
        })
    });
    Outgoing { name: name.into(), dtype, count, write }
}

/// Little-endian integers that are not negative, with zero bytes added or taken away at the top.
fn resized(integers: &[u8], from: usize, to: usize) -> Vec<u8> {
    let (mut resized, kept) = (vec![0; integers.len() / from * to], from.min(to));
    for (new, old) in resized.chunks_exact_mut(to).zip(integers.chunks_exact(from)) {
        new[..kept].copy_from_slice(&old[..kept]);
    }
    resized
}

/// One value for each stored position, since neither library has `iso`.
fn values(Contents { descriptor, arrays, .. }: &Contents) -> Outgoing<'static> {
    const REPEATS: u64 = 1 << 16;
    let (dtype, count, iso) = (descriptor.value_type, descriptor.stored_values, descriptor.iso);
    let array = arrays["values"].clone();
    let write = Box::new(move |sink: &mut dyn Write| {
        // Any byte but 0 is true here, and NumPy knows only 1.
        let mut put_values = |bytes: &[u8]| match dtype {
            DType::Bool => put(sink, &Vec::from_iter(bytes.iter().map(|&byte| byte.min(1)))),
            _ => put(sink, bytes),
        };
        if !iso {
            return for_each_piece(&*array, put_values);
        }
        let repeated = array.read_all()?.repeat(REPEATS.min(count) as usize);
        (0..count).step_by(REPEATS as usize).try_for_each(|done| {
            put_values(&repeated[..dtype.bytes(REPEATS.min(count - done) as usize)])
        })
    });
    Outgoing { name: "data".into(), dtype, count, write }
}
