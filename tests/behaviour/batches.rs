//! Epochs of minibatches, from memory and from files.

use binsparse::{BatchOptions, Format, Result, SaveOptions, Tensor};
use ndarray::{Array2, Axis};

/// Row `k` has `k + 1` in a few columns.
fn numbered() -> Array2<f32> {
    Array2::from_shape_fn((1001, 30), |(row, column)| {
        (row + 1) as f32 * f32::from((row + column) % 7 == 0)
    })
}

/// The rows of each batch, whose values are checked.
fn epoch(tensor: &Tensor, options: &BatchOptions) -> Result<Vec<Vec<u64>>> {
    let (batches, expected) = (tensor.batches(options)?, numbered());
    let len = batches.len();
    let check = |batch: Result<binsparse::Minibatch>| {
        let batch = batch?;
        let rows = Vec::from_iter(batch.rows.iter().map(|&row| row as usize));
        assert_eq!(batch.values.to_ndarray::<f32>()?, expected.select(Axis(0), &rows).into_dyn());
        Ok(batch.rows)
    };
    batches.map(check).collect::<Result<Vec<_>>>().inspect(|all| assert_eq!(all.len(), len))
}

#[test]
fn each_row_comes_once_from_any_layout_in_memory_or_in_a_file() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    for (format, name) in
        [("CSR", "a.h5"), ("CSC", "b.zarr"), ("bsr:3x3", "c.npz"), ("dense", "d.h5")]
    {
        let in_memory =
            Tensor::from_ndarray(numbered())?.encode(&format.parse::<Format>()?.into())?;
        in_memory.save(folder.path().join(name), &SaveOptions::new().with_compress(1))?;
        for tensor in [binsparse::open(folder.path().join(name))?, in_memory] {
            let options = BatchOptions::new(50).with_buffer(8000);
            assert!(epoch(&tensor, &options)?.concat().into_iter().eq(0..1001));
            let of_rank =
                |seed, rank| epoch(&tensor, &options.clone().with_shuffle(seed).with_rank(rank, 2));
            let (first, second) = (of_rank(1, 0)?, of_rank(1, 1)?);
            assert_eq!((first.len(), second.len()), (11, 11));
            assert!(first == of_rank(1, 0)? && first != of_rank(2, 0)? && !first[0].is_sorted());
            let mut rows = [first.concat(), second.concat()].concat();
            rows.sort_unstable();
            assert!(rows.into_iter().eq(0..1001), "{format}");
        }
    }
    Ok(())
}

#[test]
fn columns_in_memory_are_shuffled_row_by_row_whatever_the_buffer() -> Result<()> {
    let rows = Tensor::from_ndarray(numbered())?.encode(&Format::Named("CSR").into())?;
    let columns = rows.encode(&Format::Named("CSC").into())?;
    let options = BatchOptions::new(50).with_shuffle(1).with_buffer(800);
    assert_eq!(epoch(&columns, &options)?, epoch(&rows, &options)?);
    Ok(())
}

#[test]
fn a_file_that_changes_ends_the_epoch_with_an_error() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("m.npy");
    Tensor::from_ndarray(numbered())?.save(&path, &SaveOptions::new())?;
    let mut batches = binsparse::open(&path)?.batches(&BatchOptions::new(10).with_buffer(1200))?;
    assert!(batches.next().is_some_and(|batch| batch.is_ok()));
    std::fs::write(&path, b"something else").unwrap();
    let last = batches.last().unwrap().unwrap_err().to_string();
    assert!(last.contains("changed"), "{last}");
    Ok(())
}

#[test]
fn options_that_make_no_epoch_are_named() -> Result<()> {
    let tensor = Tensor::from_ndarray(numbered())?;
    let refusal = |tensor: &Tensor, options| tensor.batches(&options).err().unwrap().to_string();
    assert!(refusal(&tensor, BatchOptions::new(0)).contains("one row at least"));
    assert!(refusal(&tensor, BatchOptions::new(1).with_rank(2, 2)).contains("no rank 2"));
    assert!(
        refusal(&Tensor::from_ndarray(ndarray::arr0(1))?, BatchOptions::new(1)).contains("rank 0")
    );
    assert_eq!(tensor.slice([..0])?.batches(&BatchOptions::new(3))?.count(), 0);
    Ok(())
}
