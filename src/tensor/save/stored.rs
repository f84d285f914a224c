//! Writes a tensor in a sparse layout, or in the one that it is stored in.

use std::{cell::Cell, io::Write, path::Path};

use super::{
    SaveOptions,
    options::{NO_SPARSE_LEVEL, Output, refuse_any},
};
use crate::{
    EncodeOptions, Format, Result, Tensor,
    io::{self, Outgoing, mtx},
    system::watch,
};

impl Tensor {
    pub(super) fn write_stored(&self, path: &Path, options: &SaveOptions) -> Result<()> {
        let is_mtx = Output::of(path) == Output::MatrixMarket;
        let is_sparse = match &options.format {
            Some(format) => format.for_shape(self.shape())?.tail_start() > 0,
            None => self.descriptor().tail_start() > 0,
        };
        refuse_any(path, [("drop_zeros", options.drop_zeros && !is_sparse, NO_SPARSE_LEVEL)])?;
        let format = match is_mtx && self.shape().len() == 2 {
            true => Some(Format::Named(if is_sparse { "COOR" } else { "DMATC" })),
            false => options.format.clone(),
        };
        let SaveOptions { drop_zeros, both_triangles, .. } = *options;
        let tensor =
            self.encode(&EncodeOptions { format, drop_zeros, both_triangles, quantize: None })?;
        tensor.validate()?;
        let mut contents = tensor.stored().contents.clone();
        if is_mtx {
            options.add_user_keys(&mut contents.descriptor)?;
            return mtx::write(path, &contents);
        }
        let arrays = contents.outgoing();
        let bytes = |array: &Outgoing| array.dtype.checked_bytes(array.count).unwrap_or(u64::MAX);
        let (total, done) = (arrays.iter().map(bytes).fold(0, u64::saturating_add), &Cell::new(0));
        let watched = arrays.into_iter().map(|array| {
            let write = array.write;
            let write = move |sink: &mut dyn Write| write(&mut Watched { sink, done, total });
            Outgoing { write: Box::new(write), ..array }
        });
        let text = options.descriptor_text(contents.descriptor)?;
        io::write(path, &text, watched.collect(), &options.container())
    }
}

/// A sink that tells the watcher how many of all the arrays' bytes it has taken.
struct Watched<'a> {
    sink: &'a mut dyn Write,
    done: &'a Cell<u64>,
    total: u64,
}

impl Write for Watched<'_> {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        watch::checkpoint().map_err(std::io::Error::other)?;
        let written = self.sink.write(bytes)?;
        self.done.set(self.done.get() + written as u64);
        watch::report(self.done.get(), self.total);
        Ok(written)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        self.sink.flush()
    }
}
