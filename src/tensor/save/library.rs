//! Writes a tensor as SciPy or PyData/Sparse would save it.

use std::path::Path;

use crate::{
    DType, Descriptor, EncodeOptions, Format, Library, Result, SaveOptions, Tensor,
    io::{Scratch, saved},
};

impl Tensor {
    /// Writes the `.npz` that `load_npz` of the `library` reads. Unless the `options` name a
    /// layout, the tensor keeps its own if the library has that, and otherwise becomes COO.
    pub(crate) fn save_as(
        &self,
        path: &Path,
        library: Library,
        options: &SaveOptions,
    ) -> Result<()> {
        let scratch = &Scratch::beside(path, options.memory);
        let (encoding, options) = (options.encoding(), &options.container());
        saved::check(path, options)?;
        if self.shape().is_empty() {
            return Err(library.refusal(path, "library", "a scalar has no sparse layout"));
        }
        // Neither library computes with `float16`, or with a type that NumPy lacks.
        let plain = self.astype(match self.dtype().numpy() {
            DType::F16 => DType::F32,
            dtype => dtype,
        })?;
        let encoding = &EncodeOptions { both_triangles: true, ..encoding };
        let coordinates = Format::Like(Descriptor::coo(self.shape(), plain.dtype(), 0).into());
        let as_coordinates = EncodeOptions { format: Some(coordinates), ..encoding.clone() };
        let must_change = |tensor: &Self| {
            encoding.format.is_none() && library.form_of(tensor.descriptor()).is_none()
        };
        let mut tensor =
            plain.encode_in(if must_change(self) { &as_coordinates } else { encoding }, scratch)?;
        // A view can lose the layout too: a slice of BSR may need padding.
        if must_change(&tensor) {
            tensor = plain.encode_in(&as_coordinates, scratch)?;
        }
        tensor.validate()?;
        let stored = tensor.stored();
        saved::write(path, library, &stored.contents, stored.storage.fill, options)
    }
}
