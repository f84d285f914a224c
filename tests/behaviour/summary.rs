//! The entries, the fill and the chunks of a view, and reading into the caller's memory.

use binsparse::{DType, EncodeOptions, Number, Result, Tensor, ndarray::array};

fn stored(format: &str) -> Result<Tensor> {
    let values = array![[0.0_f32, 5.0, 0.0], [-0.0, 0.0, 0.0], [0.0, 0.0, 7.0], [1.0, 0.0, 0.0]];
    Tensor::from_ndarray(values)?.encode(&format.parse::<binsparse::Format>()?.into())
}

#[test]
fn nnz_is_the_length_of_the_list_of_coordinates() -> Result<()> {
    let text = r#"{"binsparse": {"version": "0.1.0", "format": "COOR", "shape": [3, 3],
        "number_of_stored_values": 2, "structure": "symmetric_lower",
        "data_types": {"indices_0": "int8", "indices_1": "int8", "values": "int8"}},
        "arrays": {"indices_0": [1, 2], "indices_1": [0, 2], "values": [0, 4]}}"#;
    let symmetric = Tensor::from_json(text)?;
    assert_eq!((symmetric.nnz()?, stored("DMATR")?.nnz()?), (3, 3));
    let list = EncodeOptions::from(binsparse::Format::Named("COO")).with_both_triangles(true);
    for tensor in [symmetric, stored("CSR")?, stored("bsr:2x2")?] {
        let (rows, columns) = (tensor.shape()[0] as i64, tensor.shape()[1] as i64);
        for view in [tensor.slice([1..])?, tensor.expand([2, rows, columns])?, tensor] {
            assert_eq!(view.nnz()?, view.encode(&list)?.descriptor().stored_values.into());
        }
    }
    Ok(())
}

#[test]
fn chunks_follow_the_stored_order_through_views() -> Result<()> {
    for (format, chunks) in
        [("CSR", [1, 3]), ("CSC", [4, 1]), ("bsr:2x2", [2, 3]), ("DMATC", [4, 1])]
    {
        let tensor = stored(format)?;
        assert_eq!(tensor.chunks(), chunks, "{format}");
        assert_eq!(tensor.permute([1, 0])?.chunks(), [chunks[1], chunks[0]], "{format}");
    }
    assert_eq!(stored("CSR")?.reshape([-1])?.chunks(), [3]);
    assert_eq!(stored("CSR")?.slice([(0, 0)])?.chunks(), [1, 3]);
    Ok(())
}

#[test]
fn the_fill_is_cast_and_overwrites_what_the_caller_had() -> Result<()> {
    let filled = Tensor::from_coo([3], [vec![1]], vec![4.0_f64], Some(vec![2.5_f64].into()))?;
    assert_eq!(filled.fill_value()?, Number::Real(2.5));
    assert_eq!(filled.astype(DType::I8)?.fill_value()?, Number::Integer(2));
    let mut out = [9.0_f64; 3];
    filled.read_into(&mut out)?;
    assert_eq!(out, [2.5, 4.0, 2.5]);
    Tensor::from_coo([3], [vec![2]], vec![1.0_f64], None)?.read_into(&mut out)?;
    assert_eq!(out, [0.0, 0.0, 1.0]);
    assert!(filled.read_into(&mut out[..2]).is_err());
    Ok(())
}
