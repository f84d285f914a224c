//! Records go to the device as the file has them, and a kernel takes their fields apart.

use std::{
    ops::Range,
    sync::{Arc, Mutex, PoisonError},
};

use binsparse_kernels::unpack::{Assembly, KernelFieldLaunch, unpack};
use cubecl::server::Handle;

use super::{
    Gpu,
    arguments::{Fixed, buffer, cube, units},
    choice::{LAUNCH_LIMIT, TileDigit},
};
use crate::{
    Result,
    format::array::Array,
    storage::{ArraySlice, JoinedSlices},
};

/// The bytes of records that were sent last, which the next members of the same records need too.
#[derive(Default)]
pub(super) struct SentRecords(Mutex<Option<Sent>>);

struct Sent {
    array: Arc<dyn Array>,
    bytes: Range<u64>,
    handle: Handle,
}

impl Gpu {
    /// The same device for the upload of one tensor, whose records are then sent only once.
    pub(super) fn for_one_upload(&self) -> Self {
        Self { sent: Some(Arc::default()), ..self.clone() }
    }

    /// A buffer with the elements of `slices`, if those are one stretch of fields that a launch can
    /// take apart. Otherwise the host does that as it reads them.
    pub(super) fn unpacked(&self, slices: &JoinedSlices) -> Result<Option<Handle>> {
        let Some((slice, array)) = slices.only().and_then(|one| Some((one, one.array.fields()?)))
        else {
            return Ok(None);
        };
        let lane = array.dtype.bits() as u64;
        let (first, count) = (slice.start * 8 / lane, slice.bits / lane);
        let bytes = array.bytes_of(first..first + count);
        let fits = bytes.end - bytes.start <= self.limit.min(LAUNCH_LIMIT) && count <= LAUNCH_LIMIT;
        if !fits || count == 0 {
            return Ok(None);
        }
        let records = self.send_records(&array.records, bytes)?;
        let fixed = Fixed::within_tiles(slice.bits.into());
        // A record can be a whole row, whose numbers differ from tensor to tensor.
        let fixed = fixed.if_small(array.per_record());
        let fields = array.fields.iter().map(|field| {
            let steps = field.steps.iter().rev().filter(|&&(extent, _)| extent > 1);
            let digits = steps.map(|&(extent, bits)| TileDigit { extent, adds: [0, bits] });
            let steps = fixed.digits(&Vec::from_iter(digits));
            KernelFieldLaunch::new(fixed.number(field.starts[0]), steps, field.bits)
        });
        let assembly = Assembly {
            bias: array.bias as u32,
            bits: array.declared.bits() as u32,
            signed: array.declared.is_signed_integer(),
            lane: lane as u32,
        };
        let output = self.allocate(slices.len() as u64);
        // SAFETY: reads of the records are clamped, and the output has a word for every element.
        unsafe {
            unpack::launch_unchecked(
                &self.client,
                units(slice.bits.div_ceil(32)),
                cube(),
                buffer(&records, 1),
                fields.collect(),
                fixed.divisor(array.per_record()),
                array.record_bytes as u32,
                (first % array.per_record()) as u32,
                count as u32,
                buffer(&output, 1),
                assembly,
            );
        }
        Ok(Some(output))
    }

    fn send_records(&self, array: &Arc<dyn Array>, bytes: Range<u64>) -> Result<Handle> {
        let last = || Some(self.sent.as_ref()?.0.lock().unwrap_or_else(PoisonError::into_inner));
        let is_same = |sent: &&Sent| Arc::ptr_eq(&sent.array, array) && sent.bytes == bytes;
        if let Some(known) =
            last().and_then(|last| Some(last.as_ref().filter(is_same)?.handle.clone()))
        {
            return Ok(known);
        }
        let bits = 8 * (bytes.end - bytes.start);
        let slice = ArraySlice { array: array.clone(), start: bytes.start, bits };
        let handle = self.upload(&JoinedSlices::new(vec![slice])?)?;
        if let Some(mut last) = last() {
            *last = Some(Sent { array: array.clone(), bytes, handle: handle.clone() });
        }
        Ok(handle)
    }
}
