//! Writes a tensor as SciPy or PyData/Sparse would save it.

use std::path::Path;

use crate::{
    DType, Descriptor, EncodeOptions, Format, Library, Result, Tensor,
    io::{WriteOptions, saved},
};

impl Tensor {
    /// Writes the `.npz` that `load_npz` of the `library` reads. Unless the `encoding` names a
    /// layout, the tensor keeps its own if the library has that, and otherwise becomes COO.
    pub(crate) fn save_as(
        &self,
        path: &Path,
        library: Library,
        encoding: &EncodeOptions,
        options: &WriteOptions,
    ) -> Result<()> {
        saved::check(path, options)?;
        if self.shape().is_empty() {
            return Err(library.refusal(path, "library", "a scalar has no sparse layout"));
        }
        // Neither library computes with `float16`, or with a type that NumPy lacks.
        let plain = self.astype(match self.dtype().numpy() {
            DType::F16 => DType::F32,
            dtype => dtype,
        })?;
        let encoding = &EncodeOptions { both_triangles: true, ..encoding.clone() };
        let coordinates = Format::Like(Descriptor::coo(self.shape(), plain.dtype(), 0).into());
        let as_coordinates = EncodeOptions { format: Some(coordinates), ..encoding.clone() };
        let must_change = |tensor: &Self| {
            encoding.format.is_none() && library.form_of(tensor.descriptor()).is_none()
        };
        let mut tensor =
            plain.encode(if must_change(self) { &as_coordinates } else { encoding })?;
        // A view can lose the layout too: a slice of BSR may need padding.
        if must_change(&tensor) {
            tensor = plain.encode(&as_coordinates)?;
        }
        tensor.validate()?;
        let stored = tensor.stored();
        saved::write(path, library, &stored.contents, stored.storage.fill, options)
    }
}
