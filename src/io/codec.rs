//! Compression of one chunk in memory. A chunk never grows past its declared size.

use std::io;

use libdeflater::{CompressionLvl, Compressor, Decompressor};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Codec {
    Deflate,
    Zlib,
    Gzip,
    #[cfg(feature = "zarr")]
    Zstd,
    #[cfg(feature = "zarr")]
    Blosc,
}

impl Codec {
    /// Fills `out` exactly, or says what is wrong with `stored`.
    pub(super) fn decompress(self, stored: &[u8], out: &mut [u8]) -> Result<(), String> {
        // Or else many small chunks could each make us read the same large stretch of a file.
        if stored.len() > 2 * out.len() + 4096 {
            return Err(format!("it takes {} bytes to store {}", stored.len(), out.len()));
        }
        let inflate = match self {
            Self::Deflate => Decompressor::deflate_decompress,
            Self::Zlib => Decompressor::zlib_decompress,
            Self::Gzip => Decompressor::gzip_decompress,
            #[cfg(feature = "zarr")]
            Self::Zstd => {
                let size = zstd::bulk::decompress_to_buffer(stored, out);
                return exactly(size.map_err(|error| format!("zstd: {error}"))?, out);
            }
            #[cfg(feature = "zarr")]
            Self::Blosc => return exactly(blosc(stored, out).ok_or("its Blosc data is bad")?, out),
        };
        match inflate(&mut Decompressor::new(), stored, out) {
            Ok(size) => exactly(size, out),
            Err(libdeflater::DecompressionError::BadData) => Err("its deflate data is bad".into()),
            Err(_) => Err(format!("it inflates to more than its {} bytes", out.len())),
        }
    }
}

fn exactly(size: usize, out: &[u8]) -> Result<(), String> {
    if size == out.len() { Ok(()) } else { Err(format!("it holds {size} bytes of {}", out.len())) }
}

#[cfg(feature = "zarr")]
fn blosc(stored: &[u8], out: &mut [u8]) -> Option<usize> {
    let (source, mut size) = (stored.as_ptr().cast(), 0);
    // SAFETY: the call reads at most `stored.len()` bytes, and writes only `size`.
    let valid = unsafe { blosc_src::blosc_cbuffer_validate(source, stored.len(), &mut size) } == 0;
    if !valid || size != out.len() {
        return valid.then_some(size);
    }
    // SAFETY: Blosc stays inside a buffer that it has validated, and writes at most `size` bytes.
    let written =
        unsafe { blosc_src::blosc_decompress_ctx(source, out.as_mut_ptr().cast(), size, 1) };
    written.try_into().ok()
}

/// Deflates `bytes`, padded with zeros to a whole chunk, in a gzip frame or else a zlib one.
pub(super) fn deflate(bytes: &[u8], chunk: usize, level: u8, gzip: bool) -> io::Result<Vec<u8>> {
    if bytes.len() < chunk {
        return deflate(&[bytes, &vec![0; chunk - bytes.len()]].concat(), chunk, level, gzip);
    }
    super::fault::checkpoint()?;
    let level = CompressionLvl::new(level.into()).map_err(|_| io::ErrorKind::InvalidInput)?;
    let mut compressor = Compressor::new(level);
    let mut stored = vec![0; compressor.gzip_compress_bound(bytes.len())];
    let compress = if gzip { Compressor::gzip_compress } else { Compressor::zlib_compress };
    let size = compress(&mut compressor, bytes, &mut stored).map_err(io::Error::other)?;
    stored.truncate(size);
    Ok(stored)
}
