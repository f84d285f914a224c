//! The matrices of AnnData and of 10x Genomics: a group with `indptr`, `indices` and `data`, or an array.
//! Each gets the descriptor that it lacks, and is then read like one of ours.

use std::{path::Path, sync::Arc};

use serde_json::{Value, json};

use super::{
    Contents,
    catalog::{ROOT, not_read},
    fault::broken,
    members,
    source::Shaped,
};
use crate::{
    Error, Result,
    format::array::{Array, Arrays},
    storage::import::{integer, sorted_on_reading},
};

/// The matrix of AnnData's that is read unless another is named.
pub(super) const USUAL: &str = "X";
/// Our arrays' names, and theirs.
const ARRAYS: [(&str, &str); 3] =
    [("pointers_to_1", "indptr"), ("indices_1", "indices"), ("values", "data")];

/// A matrix as its group's attributes and members describe it.
pub(super) struct Matrix {
    format: &'static str,
    /// 10x has it in an array instead.
    shape: Option<Value>,
}

impl Matrix {
    /// `attribute` gives null for one that the group does not have.
    pub fn of(members: &[String], attribute: impl Fn(&str) -> Value) -> Option<Self> {
        let has = |name: &str| members.iter().any(|member| member == name);
        if !has("indptr") {
            return None;
        }
        let stated = [("encoding-type", "shape"), ("h5sparse_format", "h5sparse_shape")];
        let of_anndata = stated.into_iter().find_map(|(format, shape)| {
            let format = match attribute(format).as_str()?.trim_end_matches("_matrix") {
                "csr" => "CSR",
                "csc" => "CSC",
                _ => return None,
            };
            Some(Self { format, shape: Some(attribute(shape)) })
        });
        // Without the barcodes, nothing would tell these columns from someone's rows.
        of_anndata
            .or((has("barcodes") && has("shape")).then_some(Self { format: "CSC", shape: None }))
    }

    /// After the arrays are opened, `size` gives the bytes that the container takes.
    pub fn open(
        self,
        size: impl FnOnce() -> u64,
        open: impl Fn(&str) -> Result<Arc<dyn Array>>,
    ) -> Result<Contents> {
        let shape = self.shape.map_or_else(|| extents(&*open("shape")?), Ok)?;
        let array = |(ours, theirs): (&str, &str)| Ok((ours.into(), open(theirs)?));
        let arrays: Arrays = ARRAYS.into_iter().map(array).collect::<Result<_>>()?;
        described(self.format, shape, arrays, size()).map(sorted_on_reading)
    }
}

/// The `arrays` under a descriptor of this `format`. Their container takes so many `bytes`.
fn described(format: &str, shape: Value, arrays: Arrays, bytes: u64) -> Result<Contents> {
    let types = arrays.iter().map(|(name, array)| (name, array.dtype().to_string()));
    let descriptor = json!({"binsparse": {
        "version": "0.1.0",
        "format": format,
        "shape": shape,
        "number_of_stored_values": arrays.get("indices_1").unwrap_or(&arrays["values"]).len(),
        "data_types": Value::from_iter(types),
    }});
    let names = Vec::from_iter(arrays.keys().cloned());
    let open = |name: &str| Ok(arrays[name].clone());
    let contents = members::assemble(&descriptor.to_string(), &names, || bytes, open)?;
    // The file never claimed to follow the format's conventions, such as that for booleans.
    Ok(Contents { warnings: Default::default(), ..contents })
}

fn extents(shape: &dyn Array) -> Result<Value> {
    if shape.len() != 2 {
        return Err(broken("container-array", "the array \"shape\" does not have two extents"));
    }
    let bytes = shape.read_all()?;
    Ok([0, 1].map(|axis| i64::try_from(integer(&bytes, shape.dtype(), axis)).ok()).into())
}

/// A matrix that is one array, in a container of so many `bytes`.
pub(super) fn dense(name: &str, Shaped { array, shape }: Shaped, bytes: u64) -> Result<Contents> {
    match shape.len() {
        2 => described("DMATR", shape.into(), [("values".into(), array)].into(), bytes),
        _ => Err(not_read(format_args!("{name:?} has the shape {shape:?}, and is no matrix"))),
    }
}

/// Of the `arrays` in one of AnnData's groups, the whole names of those that are its matrices.
pub(super) fn matrices(group: &str, arrays: impl IntoIterator<Item = String>) -> Vec<String> {
    let has_matrices = matches!(group, "layers" | "obsp" | "varp");
    if !has_matrices && !matches!(group, ROOT | "raw") {
        return Vec::new();
    }
    let whole = |name| if group == ROOT { name } else { format!("{group}/{name}") };
    arrays.into_iter().filter(|name| has_matrices || name == USUAL).map(whole).collect()
}

/// The error for AnnData that lacks its usual matrix. Another one has another meaning.
pub(super) fn no_usual() -> Error {
    let why = format!("this AnnData has no {USUAL:?}; name the group of another matrix");
    members::about_group(Error::request(why))
}

/// Whether the root's attributes are AnnData's. Its older files have none.
pub(super) fn is_anndata(attribute: impl Fn(&str) -> Value) -> bool {
    attribute("encoding-type") == "anndata"
}

/// Fails if the file, which is to get a group, `is_theirs`.
pub(super) fn leave_alone(path: &Path, is_theirs: bool) -> Result<()> {
    if is_theirs {
        let why = "it is a file of AnnData or 10x Genomics; write to a new one";
        return Err(Error::request(format!("cannot change {path:?}: {why}")));
    }
    Ok(())
}
