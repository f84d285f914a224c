//! The `.npz` files that `save_npz` of SciPy and of PyData/Sparse write.

#[cfg(feature = "npz")]
mod read;
#[cfg(feature = "npz")]
mod write;

use std::{fmt, path::Path, str::FromStr};

#[cfg(feature = "npz")]
pub(super) use read::open;
#[cfg(feature = "npz")]
pub(crate) use write::write;

use super::{Kind, WriteOptions};
use crate::{Descriptor, Detail, Error, Result};

/// A library whose own `.npz` layout is written in place of a Binsparse container.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Library {
    /// For `scipy.sparse.load_npz`: CSR, CSC, BSR without padding, or COO. It parses from `scipy`.
    Scipy,
    /// For `sparse.load_npz` of PyData/Sparse: GCXS or COO. It parses from `pydata`.
    Pydata,
}

/// The layouts that the libraries have.
pub(crate) enum Form {
    Csr,
    Csc,
    Bsr([u64; 2]),
    Gcxs(Vec<usize>),
    Coo,
}

impl Library {
    const ALL: [(Self, &str); 2] = [(Self::Scipy, "scipy"), (Self::Pydata, "pydata")];

    pub(crate) fn title(self) -> &'static str {
        match self {
            Self::Scipy => "SciPy",
            Self::Pydata => "PyData/Sparse",
        }
    }

    /// The library's layout that has the same arrays as the `stored` one, if there is one.
    pub(crate) fn form_of(self, stored: &Descriptor) -> Option<Form> {
        let Descriptor { shape, storage_shape, split_dims, transpose, value_type, .. } = stored;
        let is = |model: Descriptor| {
            (&model.levels, &model.storage_shape) == (&stored.levels, storage_shape)
                && (&model.split_dims, &model.combine_dims) == (split_dims, &stored.combine_dims)
                && (&model.transpose, &None) == (transpose, &stored.slice)
        };
        if !shape.is_empty() && is(Descriptor::coo(shape, *value_type, 0)) {
            return Some(Form::Coo);
        }
        if let (Self::Scipy, &[_, _, height, width]) = (self, &storage_shape[..]) {
            let model = Descriptor::bsr(shape, [height, width], *value_type, 0).ok()?;
            return is(model).then_some(Form::Bsr([height, width]));
        }
        // CSR and CSC are the two cases of GCXS that have rank 2.
        let order = transpose.clone().unwrap_or_else(|| (0..shape.len()).collect());
        let rows = split_dims.as_ref().and_then(|split| split.first()).map_or(1, Vec::len);
        let axes = order.get(..rows).filter(|axes| axes.is_sorted())?;
        match (self, shape.len(), axes) {
            _ if !Descriptor::gcxs(shape, axes, *value_type, 0).is_ok_and(is) => None,
            (Self::Pydata, ..) => Some(Form::Gcxs(axes.into())),
            (Self::Scipy, 2, [0]) => Some(Form::Csr),
            (Self::Scipy, 2, _) => Some(Form::Csc),
            (Self::Scipy, ..) => None,
        }
    }

    /// Refuses to write `path` for this library, because of the `option` with this name.
    pub(crate) fn refusal(self, path: &Path, option: &'static str, why: &str) -> Error {
        Error::request(format!("cannot write {path:?} for {}: {why}", self.title()))
            .with(Detail::Option { name: option })
    }
}

impl FromStr for Library {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let known = Self::ALL.into_iter().find(|(_, name)| name.eq_ignore_ascii_case(text));
        let unknown = || Error::unknown_name("layout", text, Self::ALL.map(|(_, name)| name));
        known.map(|(library, _)| library).ok_or_else(unknown)
    }
}

impl fmt::Display for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::ALL[*self as usize].1)
    }
}

/// Checks that `path` names a file that can hold a library's own layout.
pub(crate) fn check(path: &Path, options: &WriteOptions) -> Result<()> {
    if !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("npz")) {
        let message = format!("cannot write {path:?}: only .npz holds another library's layout");
        return Err(Error::request(message).with(Detail::Option { name: "library" }));
    }
    Kind::for_output(path, options).map(drop)
}

#[cfg(not(feature = "npz"))]
pub(crate) fn write(
    path: &Path,
    _: Library,
    _: &crate::storage::Contents,
    _: u128,
    _: &WriteOptions,
) -> Result<()> {
    Err(super::feature::NPZ.missing(path))
}
