//! Writes a tensor in a sparse layout, or in the one that it is stored in.

use std::path::Path;

use super::{
    SaveOptions,
    options::{NO_SPARSE_LEVEL, Output, refuse_any},
};
use crate::{
    Format, Result, Tensor,
    io::{self, ParcelSink, Scratch, mtx},
    storage::Contents,
};

impl Tensor {
    pub(super) fn write_stored(&self, path: &Path, options: &SaveOptions) -> Result<()> {
        if let Some(library) = options.library {
            return self.save_as(path, library, options);
        }
        let mut contents = self.encoded(path, options)?;
        if Output::of(path, options) == Output::MatrixMarket {
            options.add_user_keys(&mut contents.descriptor)?;
            return mtx::write(path, &contents);
        }
        let arrays = contents.outgoing();
        let parcel = options.parcel(contents.descriptor, arrays, None)?;
        io::write(path, &parcel.text, parcel.arrays, &options.container())
    }

    /// Gives `sink` the tensor for a file of many. A dense one is made a band at a time, unless it can
    /// be copied as it is stored, or would lose its form. Safetensors `wants_rows` of every plain one.
    pub(crate) fn parcel(
        &self,
        path: &Path,
        options: &SaveOptions,
        wants_rows: bool,
        sink: ParcelSink,
    ) -> Result<()> {
        let stored = self.descriptor();
        let has_form = stored.iso || stored.structure.is_some() || stored.fill.is_some();
        let has_rows = stored.transpose.is_none() && stored.storage_shape == stored.shape;
        let streams = match &options.format {
            _ if self.has_listed_groups() || self.regrouped().is_some() => false,
            Some(format) => {
                let layout = format.for_shape(self.shape())?;
                let is_rows = layout.transpose.is_none() && layout.storage_shape == layout.shape;
                layout.tail_start() == 0 && is_rows && (wants_rows || !has_form)
            }
            None if has_form || stored.tail_start() > 0 => false,
            None if self.is_as_stored() => wants_rows && (has_rows || !self.is_quantized()),
            None => wants_rows || has_rows || self.is_quantized(),
        };
        if streams && !options.drop_zeros {
            return self.dense_parcel(path, options, sink);
        }
        let contents = self.encoded(path, options)?;
        let (arrays, descriptor) = (contents.outgoing(), contents.descriptor);
        sink(options.parcel(descriptor, arrays, None)?)
    }

    /// The checked tensor in the layout that the file is to have.
    fn encoded(&self, path: &Path, options: &SaveOptions) -> Result<Contents> {
        let (mut encoding, drop_zeros) = (options.encoding(), options.drop_zeros);
        let is_sparse = match &options.format {
            Some(format) => format.for_shape(self.shape())?.tail_start() > 0,
            None => self.descriptor().tail_start() > 0,
        };
        refuse_any(path, [("drop_zeros", drop_zeros && !is_sparse, NO_SPARSE_LEVEL)])?;
        let is_mtx = Output::of(path, options) == Output::MatrixMarket;
        if is_mtx && self.shape().len() == 2 {
            encoding.format = Some(Format::Named(if is_sparse { "COOR" } else { "DMATC" }));
        }
        let tensor = self.encode_in(&encoding, &Scratch::beside(path, options.memory))?;
        tensor.validate()?;
        Ok(tensor.stored().contents.clone())
    }
}
