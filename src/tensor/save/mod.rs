//! Writes a tensor to a file: as it is stored, or made dense.

mod dense;
mod library;
mod options;
mod stamp;
mod stored;

use std::{io::Write, path::Path};

pub(crate) use options::Output;
pub use options::{CheckpointPacking, SaveOptions};
pub use stamp::Stamp;

use crate::{
    Result, Tensor, Tensors,
    io::{fault::at, replace_file},
};

impl Tensor {
    /// Checks the tensor and writes it, whole or not at all. The extension picks the file.
    ///
    /// A container, `.mtx` or `.mtx.gz` gets the stored layout, or the one that `options` name, in
    /// time and memory that follow the stored values. `.npy` and `.gguf` can only be dense,
    /// and are written as [`save_dense`](Self::save_dense) writes them.
    pub fn save(&self, path: impl AsRef<Path>, options: &SaveOptions) -> Result<()> {
        let path = path.as_ref();
        options.check(path)?;
        options.check_one(path)?;
        match Output::of(path, options) {
            Output::Array => self.write_dense(path, options),
            Output::MatrixMarket | Output::Container => self.write_stored(path, options),
            Output::Safetensors | Output::Gguf | Output::Folder => {
                Tensors::save_one(self, path, options, false)
            }
        }
    }

    /// Writes the dense tensor in bounded memory, whole or not at all. The extension picks the file:
    /// `.npy` gets plain values; `.gguf` and the containers keep codes and scales.
    pub fn save_dense(&self, path: impl AsRef<Path>, options: &SaveOptions) -> Result<()> {
        let path = path.as_ref();
        options.check_dense(path)?;
        options.check_one(path)?;
        match Output::of(path, options) {
            Output::Safetensors | Output::Gguf | Output::Folder => {
                Tensors::save_one(self, path, options, true)
            }
            _ => self.write_dense(path, options),
        }
    }
}

/// Writes any bytes as [`Tensor::save`] writes a tensor: whole or not at all, with the permissions
/// of the file that they replace.
pub fn write_file(path: impl AsRef<Path>, bytes: &[u8]) -> Result<()> {
    let path = path.as_ref();
    replace_file(path, |file| file.write_all(bytes).map_err(at(path)))
}
