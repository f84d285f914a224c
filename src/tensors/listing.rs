//! A line on each of many tensors, without reading their data.

use super::{Slot, Tensors};
use crate::{Error, Level, Result, Tensor, layout::bytes};

/// What one of many tensors is.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Listing {
    /// Its name.
    pub name: String,
    /// Its logical shape; if it cannot be read, that of its codes in the file.
    pub shape: Vec<u64>,
    /// How it is stored, such as `bfloat16`, `Q4_K`, `gptq packed[uint4]` or `CSR float32`.
    pub packing: String,
    /// The bytes of its arrays, uncompressed.
    pub bytes: u128,
    /// Why it cannot be read.
    pub error: Option<String>,
}

impl Tensors {
    /// Describes each tensor, also those that cannot be read.
    pub fn list(&self) -> Result<Vec<Listing>> {
        self.slots.iter().map(Slot::listing).collect()
    }
}

impl Slot {
    fn listing(&self) -> Result<Listing> {
        let parts = self.entry.as_ref().map_or(&[][..], |entry| &entry.parts);
        let mut listing = Listing {
            name: self.name.clone(),
            shape: parts.first().map(|codes| codes.shape.clone()).unwrap_or_default(),
            packing: self
                .entry
                .as_ref()
                .and_then(|entry| entry.packing.clone())
                .unwrap_or_default(),
            bytes: parts.iter().map(|part| u128::from(part.size)).sum(),
            error: None,
        };
        match self.open() {
            Err(Error::Invalid(faults)) => listing.error = Some(faults[0].message.clone()),
            Err(Error::Request(why)) => listing.error = Some(why.to_string()),
            Err(other) => return Err(other),
            Ok(tensor) => {
                listing.shape = tensor.shape().into();
                if parts.is_empty() {
                    let arrays = tensor.stored().contents.arrays.values();
                    listing.bytes = arrays.map(|array| bytes(&[array.len()], array.dtype())).sum();
                }
                listing.packing = match parts.first().and_then(|codes| codes.ggml) {
                    _ if listing.packing.is_empty() => packing_of(&tensor),
                    Some(_) => listing.packing,
                    None => format!("{} {}", listing.packing, tensor.element_type()),
                };
            }
        }
        Ok(listing)
    }
}

fn packing_of(tensor: &Tensor) -> String {
    let (stored, dtype) = (tensor.descriptor(), tensor.element_type());
    let layout = match (&stored.levels[..], &stored.storage_shape[..]) {
        _ if stored.tail_start() == 0 => String::new(),
        ([Level::Dense(1), Level::Sparse(1), Level::Dense(2)], [_, _, rows, columns]) => {
            format!("BSR {rows}x{columns} ")
        }
        _ => format!("{} ", stored.format.unwrap_or("sparse")),
    };
    format!("{layout}{}{dtype}", if tensor.is_quantized() { "quantized " } else { "" })
}
