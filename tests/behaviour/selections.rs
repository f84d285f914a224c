//! Steps and index lists that skip much of a tensor, so that only parts of its storage are read.

use binsparse::{
    Codes, DType, Descriptor, Device, Format, Result, Scheme, Span, Structure, Symmetry, Tensor,
    ViewOp,
};
use ndarray::{ArrayD, Dimension};

use crate::{
    devices, for_seeds, oracle,
    random::{self, pick},
};

fn values<T: bytemuck::Pod>(view: &Tensor, device: &Device) -> Result<Vec<T>> {
    Ok(bytemuck::pod_collect_to_vec(&view.to_dense(device)?.values))
}

/// The random tensors of the other tests are too small for most gaps to be worth skipping.
#[test]
fn views_with_long_gaps_give_the_oracles_result() {
    let folder = tempfile::tempdir().unwrap();
    let mut cases = Vec::new();
    for shape in [&[300, 300][..], &[3, 40, 700], &[2, 40_000], &[60_000, 2]] {
        let value = |index: ndarray::IxDyn| {
            let mixed = index.slice().iter().fold(7, |mixed, x| (mixed * 31 + x * x) % 1009);
            (mixed % 23).saturating_sub(8) as f32
        };
        let dense = Tensor::from_ndarray(ArrayD::from_shape_fn(shape, value)).unwrap();
        let packed = dense.quantize(Scheme::new(Codes::Q4S).with_block([2, 32])).unwrap();
        let mut tensors = vec![Tensor::from_dense(packed.to_dense(&Device::Cpu).unwrap()).unwrap()];
        let formats = if shape.len() == 2 { &["CSR", "DCSC", "bsr:3x2"][..] } else { &["gcxs:0"] };
        for format in formats.iter().chain(&["COO"]) {
            tensors.push(dense.encode(&format.parse::<Format>().unwrap().into()).unwrap());
        }
        let path = folder.path().join(format!("{}.npy", cases.len()));
        dense.save_dense(&path, &Default::default()).unwrap();
        tensors.push(binsparse::open(&path).unwrap());
        for tensor in tensors {
            let tensor = tensor.astype(DType::F32).unwrap();
            cases.push((tensor.to_ndarray::<f32>().unwrap(), tensor));
        }
    }
    for_seeds(200, |rng| {
        let (array, tensor) = &cases[rng.usize(..cases.len())];
        let longest = (0..array.ndim()).max_by_key(|&axis| array.shape()[axis]).unwrap();
        let axis = if rng.bool() { longest } else { rng.usize(..array.ndim()) };
        let extent = array.shape()[axis] as i64;
        let first = if rng.bool() {
            let len = pick(rng, &[3, 10, 2000]).min(extent / 8 + 3);
            ViewOp::Take {
                axis: axis as i64,
                indices: (0..len).map(|_| rng.i64(0..extent)).collect(),
            }
        } else {
            let mut spans = vec![Span::default(); axis + 1];
            spans[axis].step = Some(pick(rng, &[17, -40, 150, 9001]));
            ViewOp::Slice(spans)
        };
        let mut expected = oracle::apply_op(array.clone(), &first);
        let ops = [vec![first], random::ops(rng, &mut expected, 2)].concat();
        let view = ops.iter().fold(tensor.clone(), |view, op| view.view(op).unwrap());
        let expected: Vec<f32> = expected.iter().copied().collect();
        for device in devices() {
            assert!(values::<f32>(&view, &device).unwrap() == expected, "{ops:?} on {device:?}");
        }
        if !view.shape().is_empty() {
            let entries = view.encode(&Format::Named("COO").into()).unwrap();
            assert!(values::<f32>(&entries, &Device::Cpu).unwrap() == expected, "{ops:?} as COO");
        }
    });
}

fn csr(pointers: Vec<u64>, indices: Vec<u64>) -> Result<Tensor> {
    let (rows, len) = (pointers.len() as u64 - 1, indices.len());
    let arrays = [
        ("pointers_to_1", pointers.into()),
        ("indices_1", indices.into()),
        ("values", Vec::from_iter(1..=len as i32).into()),
    ];
    Tensor::from_parts(
        Descriptor::named("CSR", vec![rows, 2], DType::I32, len as u64)?,
        arrays.map(|(name, part)| (name.into(), part)),
    )
}

#[test]
fn a_fault_matters_only_in_a_row_that_is_named() -> Result<()> {
    let matrix = csr((0..=6).collect(), vec![0, 1, 0, 9, 0, 1])?;
    let step = |start: i32| matrix.slice([Span::from(start..).with_step(2)]);
    for device in devices() {
        assert_eq!(values::<i32>(&step(0)?, &device)?, [1, 0, 3, 0, 5, 0]);
        assert_eq!(values::<i32>(&matrix.take(0, [5, 1, 2])?, &device)?, [0, 6, 0, 2, 3, 0]);
        for view in [step(1)?, matrix.take(0, [5, 0, 3])?] {
            assert!(view.to_dense(&device).unwrap_err().to_string().contains("indices_1[3]"));
        }
    }
    Ok(())
}

#[test]
fn pointers_that_fall_between_the_named_rows_cause_no_panic() -> Result<()> {
    let pointers = (0..100).flat_map(|pair| [99 - pair, 100 - pair]).chain([100]);
    let matrix = csr([0].into_iter().chain(pointers).collect(), vec![0; 100])?;
    let expected: Vec<i32> = (1..=100).rev().flat_map(|value| [value, 0]).collect();
    for device in devices() {
        let rows = matrix.slice([Span::from(1..).with_step(2)])?;
        assert_eq!(values::<i32>(&rows, &device)?, expected);
    }
    assert!(matrix.validate().is_err());
    Ok(())
}

#[test]
fn steps_and_lists_reach_across_a_vast_symmetric_matrix() -> Result<()> {
    let (extent, far) = (1_u64 << 62, 1_u64 << 61);
    let mut descriptor = Descriptor::named("COO", vec![extent; 2], DType::I32, 2)?;
    descriptor.structure = Some(Structure { symmetry: Symmetry::Skew, lower: true });
    let arrays = [
        ("indices_0", vec![far, far + 1].into()),
        ("indices_1", vec![0_u64, 6].into()),
        ("values", vec![4, 9].into()),
    ];
    let matrix = Tensor::from_parts(descriptor, arrays.map(|(name, part)| (name.into(), part)))?;
    let corners = matrix.slice([Span::from(..).with_step(far); 2])?;
    let listed = matrix.take(0, [far + 1, 0, 6])?.take(1, [6, far, far + 1])?;
    for device in devices() {
        assert_eq!(values::<i32>(&corners, &device)?, [0, -4, 4, 0]);
        assert_eq!(values::<i32>(&listed, &device)?, [9, 0, 0, 0, -4, 0, 0, 0, -9]);
    }
    let even = matrix.slice([Span::from(..).with_step(2); 2])?.encode(&Default::default())?;
    assert_eq!((even.shape(), even.descriptor().stored_values), (&[far; 2][..], 1));
    Ok(())
}
