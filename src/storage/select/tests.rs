//! Counts what steps and index lists read, with arrays that behave as a file's do.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use crate::{
    Codes, DType, Device, Format, Result, Scheme, Tensor, ViewOp,
    format::array::Array,
    layout::tests::{slice, take, viewed},
};

struct Metered(Arc<dyn Array>, Arc<AtomicU64>);

impl Array for Metered {
    fn dtype(&self) -> DType {
        self.0.dtype()
    }

    fn len(&self) -> u64 {
        self.0.len()
    }

    fn read_into(&self, start: u64, out: &mut [u8]) -> Result<()> {
        self.1.fetch_add(out.len() as u64, Relaxed);
        self.0.read_into(start, out)
    }
}

/// A matrix with no zeros.
fn matrix(shape: [usize; 2]) -> Tensor {
    let value = |(row, column)| (1 + row + column % 7) as f32;
    Tensor::from_ndarray(ndarray::Array2::from_shape_fn(shape, value)).unwrap()
}

/// Checks that `ops` give the right result, and read at most a `share`th of the tensor's bytes.
fn assert_reads_little(tensor: &Tensor, ops: &[ViewOp], share: u64) {
    let (contents, read) = (&tensor.stored().contents, Arc::new(AtomicU64::new(0)));
    let arrays = contents.arrays.iter().map(|(name, array)| {
        (name.clone(), Arc::new(Metered(array.clone(), read.clone())) as Arc<dyn Array>)
    });
    let counted = Tensor::from_arrays(contents.descriptor.clone(), arrays.collect()).unwrap();
    let all = contents.arrays.values().map(|array| array.dtype().bytes(array.len() as usize));
    let most = all.sum::<usize>() as u64 / share;

    let values = |tensor: &Tensor| tensor.astype(DType::F32).unwrap();
    let view = |tensor: Tensor| ops.iter().fold(tensor, |view, op| view.view(op).unwrap());
    let dense = Tensor::from_dense(values(tensor).to_dense(&Device::Cpu).unwrap()).unwrap();
    let expected = view(dense).to_dense(&Device::Cpu).unwrap().values;
    let check = |road: &str, load: &dyn Fn(Tensor) -> Result<crate::Dense>| {
        read.store(0, Relaxed);
        assert!(
            load(view(values(&counted))).unwrap().values[..] == expected[..],
            "{road}: {ops:?}"
        );
        let read = read.load(Relaxed);
        assert!((1..=most).contains(&read), "{road}: {ops:?} read {read} bytes, not up to {most}");
    };
    check("dense", &|view| view.to_dense(&Device::Cpu));
    check("sparse", &|view| view.encode(&Format::Named("COO").into())?.to_dense(&Device::Cpu));
    #[cfg(feature = "cubecl")]
    check("GPU", &|view| view.to_gpu(&crate::Gpu::new()?)?.to_dense());
}

fn few_rows() -> Vec<Vec<ViewOp>> {
    let (rows, turn) = (take(0, &[599, 3, -300, 3]), ViewOp::Permute(vec![1, 0]));
    vec![
        vec![slice("::150")],
        vec![slice("::-150,1:")],
        vec![rows.clone()],
        vec![rows.clone(), turn.clone(), slice("::3")],
        vec![turn, take(1, &[599, 3, 200])],
        vec![slice("::2"), take(0, &[299, 0, 1, 100])],
        vec![rows, take(1, &[5, 0, 5, 255])],
    ]
}

#[test]
fn the_example() {
    let storage = matrix([100, 1000]).stored().storage.clone();
    let selection = storage.select(&viewed(&[100, 1000], &[take(0, &[90, 2, 4])]));
    let boxes: Vec<_> = (0..selection.boxes()).map(|number| selection.region(number)).collect();
    assert_eq!(boxes, [[2..5, 0..1000], [90..91, 0..1000]]);
}

#[test]
fn a_few_rows_of_a_sparse_matrix_are_all_that_is_read() {
    for format in ["CSR", "DCSR", "COO", "bsr:2x4"] {
        let format: Format = format.parse().unwrap();
        let tensor = matrix([600, 256]).encode(&format.into()).unwrap();
        few_rows().iter().for_each(|ops| assert_reads_little(&tensor, ops, 40));
    }
}

#[test]
fn a_few_rows_of_a_dense_or_packed_matrix_are_all_that_is_read() {
    let plain = matrix([600, 256]);
    let packed = plain.quantize(Scheme::new(Codes::Q4S).with_block([32])).unwrap();
    for tensor in [plain, Tensor::from_dense(packed.to_dense(&Device::Cpu).unwrap()).unwrap()] {
        few_rows().iter().for_each(|ops| assert_reads_little(&tensor, ops, 40));
    }
}

#[test]
fn a_few_columns_of_long_rows_are_all_that_is_read() {
    let columns = [take(1, &[49_999, 7, 20_000])];
    let dense = matrix([3, 50_000]);
    assert_reads_little(&dense.encode(&Format::Named("CSR").into()).unwrap(), &columns, 100);
    assert_reads_little(&dense, &columns, 100);
}
