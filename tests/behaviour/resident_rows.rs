//! Rows by index from a tensor on the device, which must be those that the CPU takes.

use binsparse::{Codes, DType, Device, Format, GpuTensor, Result, Scheme, Tensor};
use fastrand::Rng;
use ndarray::Array2;

use crate::{gpu, oracle};

/// About a twentieth is 1 to 7, and every ninth row is empty.
fn counts(shape: [usize; 2], format: &str) -> Result<Tensor> {
    let mut rng = Rng::with_seed(1);
    let count =
        |(row, _)| f32::from(if row % 9 > 0 && rng.u8(..20) == 0 { rng.u8(1..8) } else { 0 });
    let dense = Tensor::from_ndarray(Array2::from_shape_fn(shape, count))?;
    dense.encode(&format.parse::<Format>()?.into())
}

fn lists(rows: i64) -> [Vec<i64>; 4] {
    let mut rng = Rng::with_seed(2);
    [Vec::from_iter((0..11).map(|_| rng.i64(-rows..rows))), vec![rows - 1], vec![5, 5, 0], vec![]]
}

fn assert_holds(found: &GpuTensor, expected: &Tensor, case: &str) -> Result<()> {
    let (found, expected) = (found.to_dense()?, expected.to_dense(&Device::Cpu)?);
    assert!(oracle::cells(&found) == oracle::cells(&expected), "{case}");
    Ok(())
}

#[test]
fn dense_rows_on_the_gpu_come_from_any_layout_and_any_number_of_windows() -> Result<()> {
    let types = [DType::F32, DType::BF16, DType::F64, DType::I4];
    let formats = ["CSR", "COO", "bsr:3x4", "CSC", "dense"];
    for (shift, (limit, columns)) in [(1 << 30, 5003), (1 << 16, 333)].into_iter().enumerate() {
        let gpu = gpu().with_buffer_limit(limit);
        let every_type = types.iter().map(|dtype| (&formats[0], dtype));
        for (format, &dtype) in
            formats.iter().zip(types.iter().cycle().skip(shift)).chain(every_type)
        {
            let matrix = counts([200, columns], format)?.slice([1..])?.astype(dtype)?;
            let resident = matrix.upload(&gpu)?;
            for rows in lists(199) {
                let case = format!("{rows:?} of {format} {dtype} in buffers of {limit}");
                assert_holds(&resident.take(rows.clone())?, &matrix.take(0, rows)?, &case)?;
            }
        }
    }
    Ok(())
}

#[test]
fn rows_of_codes_on_the_gpu_keep_their_scales() -> Result<()> {
    let pending = counts([40, 64], "dense")?.quantize(Scheme::new(Codes::Q4_1))?;
    for tensor in [Tensor::from_dense(pending.to_dense(&Device::Cpu)?)?, pending] {
        let rows = tensor.upload(&gpu())?.take([7, 2, -1, 7])?;
        assert!(rows.is_quantized());
        assert_holds(&rows, &tensor.take(0, [7, 2, -1, 7])?, "q4_1")?;
    }
    Ok(())
}

#[test]
fn sparse_rows_on_the_gpu_are_those_of_csr() -> Result<()> {
    let gpu = gpu().with_buffer_limit(1 << 16);
    let cases =
        [("CSR", DType::F32), ("COO", DType::F64), ("DCSR", DType::F16), ("CSR", DType::I4)];
    for (format, dtype) in cases {
        let matrix = counts([200, 333], format)?.astype(dtype)?;
        let resident = matrix.upload(&gpu)?;
        for rows in lists(200) {
            let found = resident.take_sparse(rows.clone())?;
            let expected = matrix.take(0, rows)?.encode(&Format::Named("CSR").into())?.arrays()?;
            for (found, expected) in
                [found.pointers, found.indices, found.values].iter().zip(expected)
            {
                assert_eq!(*found.to_dense()?.values, *expected.data, "{format} {}", expected.name);
            }
        }
    }
    let refusal = counts([9, 9], "CSC")?.upload(&gpu)?.take_sparse([0]).unwrap_err();
    assert!(refusal.to_string().contains("convert it to CSR"), "{refusal}");
    Ok(())
}

/// Mesa's largest buffer has no room for 8 bytes for each of these rows.
#[test]
fn rows_may_be_shorter_than_their_entries_in_a_table() -> Result<()> {
    let coordinates = [vec![3_u32, 16_999_999], vec![0, 1]];
    let matrix = Tensor::from_coo([17_000_000, 2], coordinates, vec![1_u8, 2], None)?;
    let resident = matrix.upload(&gpu())?;
    assert_holds(&resident.take([-1, 3, 0])?, &matrix.take(0, [-1, 3, 0])?, "tall")?;
    assert_eq!(*resident.take_sparse([-1, 0, 3])?.values.to_dense()?.values, [2, 1]);
    Ok(())
}

#[test]
fn a_matrix_that_no_gpu_holds_dense_still_gives_its_rows() -> Result<()> {
    let coordinates = [vec![3_u32, 999_999], vec![70_000, 5]];
    let matrix = Tensor::from_coo([1_000_000, 200_000], coordinates, vec![1.5_f32, 2.5], None)?;
    let resident = matrix.upload(&gpu())?;
    assert_holds(&resident.take([-1, 3, 0])?, &matrix.take(0, [-1, 3, 0])?, "vast")?;
    assert!(resident.materialize().unwrap_err().to_string().contains("needs 745.1 GiB"));
    assert!(resident.take([1_000_000]).unwrap_err().to_string().contains("out of range"));
    let too_many = matrix.expand([1000, 1_000_000, 200_000])?.upload(&gpu()).err().unwrap();
    assert!(too_many.to_string().contains("upload a slice"), "{too_many}");
    Ok(())
}
