//! Writes a tensor in a sparse layout, or in the one that it is stored in.

use std::path::Path;

use super::{
    SaveOptions,
    options::{NO_SPARSE_LEVEL, Output, refuse_any},
};
use crate::{
    EncodeOptions, Format, Result, Tensor,
    io::{self, mtx},
};

impl Tensor {
    pub(super) fn write_stored(&self, path: &Path, options: &SaveOptions) -> Result<()> {
        let SaveOptions { drop_zeros, both_triangles, ref format, .. } = *options;
        let mut encoding = EncodeOptions { format: format.clone(), drop_zeros, both_triangles };
        if let Some(library) = options.library {
            return self.save_as(path, library, &encoding, &options.container());
        }
        let is_sparse = match format {
            Some(format) => format.for_shape(self.shape())?.tail_start() > 0,
            None => self.descriptor().tail_start() > 0,
        };
        refuse_any(path, [("drop_zeros", drop_zeros && !is_sparse, NO_SPARSE_LEVEL)])?;
        let is_mtx = Output::of(path) == Output::MatrixMarket;
        if is_mtx && self.shape().len() == 2 {
            encoding.format = Some(Format::Named(if is_sparse { "COOR" } else { "DMATC" }));
        }
        let tensor = self.encode(&encoding)?;
        tensor.validate()?;
        let mut contents = tensor.stored().contents.clone();
        if is_mtx {
            options.add_user_keys(&mut contents.descriptor)?;
            return mtx::write(path, &contents);
        }
        let arrays = contents.outgoing();
        io::write(
            path,
            &options.descriptor_text(contents.descriptor)?,
            arrays,
            &options.container(),
        )
    }
}
