//! What the fuzz targets share: all that a user would go on to do with a tensor.

pub mod built;
pub mod layers;
pub mod saved;

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    io::Write,
};

use binsparse::{
    Codes, DType, Dense, Descriptor, Device, EncodeOptions, Format, Level, Result, SaveOptions,
    Scheme, Tensor, ViewOp,
};
use fastrand::Rng;
use libfuzzer_sys::arbitrary::{self, Unstructured};
use tempfile::NamedTempFile;

/// Small extents, and those at which arithmetic overflows.
const EXTENTS: [u64; 16] = {
    const MOST: u64 = i64::MAX as u64;
    [1, 2, 3, 4, 0, 1, 2, 6, 255, 1 << 21, 1 << 31, (1 << 32) + 1, 1 << 61, 1 << 62, MOST - 1, MOST]
};

const SMALL: u64 = 1 << 12;

fn extent(input: &mut Unstructured) -> arbitrary::Result<u64> {
    input.choose(&EXTENTS).copied()
}

/// Keeps all work on the fuzzer's thread, where it is repeatable.
pub fn init() {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(1).use_current_thread();
    pool.build_global().expect("this is the first pool");
}

/// A temporary file that holds `bytes`.
pub fn file(bytes: &[u8]) -> NamedTempFile {
    let mut file = NamedTempFile::new().expect("a temporary file");
    file.write_all(bytes).expect("room for the input");
    file
}

/// Prints the error, or else uses the tensor in ways that `input` picks.
pub fn exercise(opened: Result<Tensor>, input: &[u8]) {
    let mut hasher = DefaultHasher::new();
    input.hash(&mut hasher);
    let rng = &mut Rng::with_seed(hasher.finish());
    let Some(tensor) = shown(opened) else { return };
    let valid = shown(tensor.validate()).is_some();
    if !valid {
        shown(tensor.repaired().and_then(|repaired| repaired.validate()));
    }
    // The most entries that the view can have, and whether it may have far fewer.
    let source = tensor.descriptor();
    let (mut entries, mut cut) = (source.stored_values, source.slice.is_some());
    let mut view = tensor;
    for _ in 0..rng.usize(..4) {
        let operation = operation(rng, view.shape());
        match &operation {
            ViewOp::Expand(shape) => entries = entries.saturating_mul(shape[0] as u64),
            other => cut |= matches!(other, ViewOp::Slice(_)),
        }
        view = shown(view.view(&operation)).unwrap_or(view);
    }
    let entries = entries.min(count(view.shape()));
    let quick = entries < SMALL || is_quick(entries) && !cut;
    let window = window(rng, &view);
    for tensor in [&view, &window] {
        shown(tensor.inspect().map(|inspection| inspection.to_string()));
        load(rng, tensor);
        encode(rng, tensor, valid, quick);
    }
}

/// Lists the tensors at `path`, uses each, and writes them to `output` in a new folder.
pub fn exercise_all(path: &std::path::Path, output: &str, options: &SaveOptions, input: &[u8]) {
    let Some(all) = shown(binsparse::open_all(path)) else { return };
    let listings = shown(all.list()).unwrap_or_default();
    all.names().for_each(|name| exercise(all.get(name), input));
    if listings.iter().all(|listing| count(&listing.shape) < SMALL) {
        let folder = tempfile::tempdir().expect("a temporary folder");
        shown(all.save(folder.path().join("a.safetensors"), &SaveOptions::new()));
        shown(all.save(folder.path().join(output), options));
    }
}

/// The value, unless there is an error. That must say something, and nothing that a terminal obeys.
pub fn shown<T>(outcome: Result<T>) -> Option<T> {
    let check = |error: &binsparse::Error| {
        let text = error.to_string();
        assert!(!text.is_empty() && text.chars().all(|c| c == '\n' || !c.is_control()), "{text:?}");
    };
    outcome.inspect_err(check).ok()
}

fn count(shape: &[u64]) -> u64 {
    shape.iter().copied().fold(1, u64::saturating_mul)
}

/// Work of this size is either quick, or refused on any machine.
fn is_quick(elements: u64) -> bool {
    !(SMALL..1 << 44).contains(&elements)
}

fn operation(rng: &mut Rng, shape: &[u64]) -> ViewOp {
    let mut extents: Vec<i64> = shape.iter().map(|&extent| extent as i64).collect();
    let mut axes: Vec<i64> = (0..shape.len() as i64).collect();
    rng.shuffle(&mut axes);
    let any = EXTENTS[rng.usize(..EXTENTS.len())] as i64;
    match rng.u8(..6) {
        0 => ViewOp::Permute(axes),
        1 => ViewOp::Flip(axes.split_off(rng.usize(..=shape.len()))),
        2 => ViewOp::Expand([&[any], &extents[..]].concat()),
        3 => ViewOp::Slice(extents.iter().map(|_| (rng.i64(..3).max(0)..any).into()).collect()),
        4 => ViewOp::Reshape(if rng.bool() { vec![any, -1] } else { vec![-1, any] }),
        _ => {
            rng.shuffle(&mut extents);
            ViewOp::Reshape(extents)
        }
    }
}

/// A few elements from the start, the middle or the end of each axis.
fn window(rng: &mut Rng, tensor: &Tensor) -> Tensor {
    let span = |(axis, &extent): (usize, &u64)| {
        let start = [0, extent / 2, extent][rng.usize(..3)].saturating_sub(2) as i64;
        start..start.saturating_add(if axis < 4 { 4 } else { 1 })
    };
    let spans: Vec<_> = tensor.shape().iter().enumerate().map(span).collect();
    tensor.slice(spans).expect("bounds are clamped")
}

fn scheme(rng: &mut Rng) -> Scheme {
    let scheme = Scheme::new(Codes::ALL[rng.usize(..Codes::ALL.len())]);
    if rng.bool() { scheme.with_block([EXTENTS[rng.usize(..EXTENTS.len())]]) } else { scheme }
}

fn load(rng: &mut Rng, tensor: &Tensor) {
    let changed = match rng.u8(..4) {
        0 => tensor.astype(DType::ALL[rng.usize(..DType::ALL.len())]),
        1 => tensor.quantize(scheme(rng)),
        _ => Ok(tensor.clone()),
    };
    if is_quick(count(tensor.shape())) {
        shown(changed.and_then(|tensor| tensor.inspect().and(tensor.to_dense(&Device::Cpu))));
    }
}

fn encode(rng: &mut Rng, tensor: &Tensor, valid: bool, quick: bool) {
    let shape = tensor.shape();
    let small = count(shape) < SMALL && shape.iter().all(|&extent| extent < SMALL);
    let coordinates =
        Descriptor::new(shape.into(), vec![Level::Sparse(shape.len())], DType::F32, 0);
    let formats = ["CSR", "DCSC", "DMATC", "bsr:2x3", "gcxs:0"];
    // A layout that is kept keeps its padding, which can be far larger than the tensor.
    let source = tensor.descriptor();
    let format = match rng.u8(..3) {
        0 if small && is_quick(count(&source.storage_shape[source.tail_start()..])) => None,
        1 if small => formats[rng.usize(..formats.len())].parse().ok(),
        _ if small || quick => Some(Format::Like(coordinates.into())),
        _ => return,
    };
    let quantized = if rng.u8(..8) == 0 { shown(tensor.quantize(scheme(rng))) } else { None };
    let tensor = quantized.as_ref().unwrap_or(tensor);
    let drop_zeros = rng.bool();
    // A zero that is left out takes its mirror, -0, with it.
    let keeps_mirrors = source.structure.is_none() || !drop_zeros && source.tail_start() > 0;
    let exact = valid && small && keeps_mirrors && !tensor.is_quantized();
    let options = EncodeOptions::from(format).with_drop_zeros(drop_zeros);
    let Some(encoded) = shown(tensor.encode(&options)) else { return };
    if exact {
        encoded.validate().expect("what is encoded is valid");
        let dense = |tensor: &Tensor| tensor.to_dense(&Device::Cpu).expect("it is valid");
        let (found, expected) = (dense(&encoded), dense(tensor));
        // What equals the fill may be left out, and so lose the sign of a zero or a NaN's payload.
        let spelt = |dense: &Dense, k| format!("{:?}", dense.get(k)).replace("-0.0", "0.0");
        assert!((0..count(shape) as usize).all(|k| spelt(&found, k) == spelt(&expected, k)));
    }
}
