//! Small windows of huge tensors, and what a window reads.

use binsparse::{DType, Descriptor, Level, Part, Result, Span, Structure, Symmetry, Tensor};
use fastrand::Rng;

use crate::{devices, for_seeds, random::pick};

fn values(view: &Tensor) -> Vec<i32> {
    let load = |device| bytemuck::pod_collect_to_vec(&view.to_dense(&device).unwrap().values);
    let mut results: Vec<Vec<i32>> = devices().into_iter().map(load).collect();
    results.dedup();
    assert_eq!(results.len(), 1, "the devices differ");
    results.remove(0)
}

#[test]
fn the_last_corner_of_ten_billion_elements() -> Result<()> {
    let matrix = Tensor::from_coo([100_000; 2], [vec![99_999_u32], vec![99_999]], vec![7], None)?;
    let row = values(&matrix.reshape([20_000, 500_000])?.slice([-1..])?);
    assert_eq!((row.len(), row[499_999], row.iter().sum()), (500_000, 7, 7));
    Ok(())
}

/// A window around `at`, with the coordinates that it has.
fn around(rng: &mut Rng, at: u64, extent: u64) -> std::ops::Range<i64> {
    at.saturating_sub(rng.u64(..5)) as i64..(at + rng.u64(1..6)).min(extent) as i64
}

#[test]
fn windows_of_reshaped_hypersparse_matrices() {
    for_seeds(60, |rng| {
        let [a, b, c] = [(); 3].map(|()| pick(rng, &[3, 1 << 16, 100_003, (1 << 20) + 1]));
        let (shape, flips, transposes) = ([a * b, c], rng.bool(), rng.bool());
        let near = |rng: &mut Rng, extent: u64| {
            (pick(rng, &[0, 1 << 31, 1 << 32, extent - 2]) + rng.u64(..4)) % extent
        };
        let entries: std::collections::BTreeSet<[u64; 2]> =
            (0..30).map(|_| shape.map(|extent| near(rng, extent))).collect();
        let coordinates =
            [0, 1].map(|axis| entries.iter().map(|entry| entry[axis]).collect::<Vec<_>>());
        let mut view = Tensor::from_coo(
            shape,
            coordinates,
            (1..=entries.len() as i32).collect::<Vec<_>>(),
            None,
        )
        .unwrap();
        view = view
            .flip(flips.then_some(0))
            .unwrap()
            .permute(if transposes { [1, 0] } else { [0, 1] })
            .unwrap();
        let flat = |&[row, column]: &[u64; 2]| {
            let row = if flips { shape[0] - 1 - row } else { row };
            if transposes { column * shape[0] + row } else { row * c + column }
        };
        let (rows, columns) = (a, b * c);
        let centre = flat(entries.iter().nth(rng.usize(..entries.len())).unwrap());
        let window = [around(rng, centre / columns, rows), around(rng, centre % columns, columns)];
        let value = |at: u64| {
            entries.iter().position(|entry| flat(entry) == at).map_or(0, |index| index as i32 + 1)
        };
        let places = window[0].clone().flat_map(|row| {
            window[1].clone().map(move |column| row as u64 * columns + column as u64)
        });
        let expected: Vec<i32> = places.map(value).collect();
        assert_eq!(
            values(&view.reshape([rows as i64, -1]).unwrap().slice(window).unwrap()),
            expected
        );
    });
}

/// The window's rows are far apart in one stored dimension, which lies in the blocks or around them.
#[test]
fn a_window_across_the_seam_of_vast_merged_axes() -> Result<()> {
    for (long, sparse) in [1_u64 << 31, 1 << 61].into_iter().flat_map(|n| [(n, 1), (n, 2)]) {
        let levels = vec![Level::Sparse(sparse), Level::Dense(3 - sparse)];
        let indices: &[Vec<u64>] = match sparse {
            1 => &[vec![0, long - 1]],
            _ => &[vec![0, 0, long - 1, long - 1], vec![0, 1, 0, 1]],
        };
        let named =
            |(dim, list): (_, &Vec<_>)| (format!("indices_{dim}"), Part::from(list.clone()));
        let stored = ("values".into(), Vec::from_iter(0..64_i32).into());
        let arrays = indices.iter().enumerate().map(named).chain([stored]);
        let tensor =
            Tensor::from_parts(Descriptor::new(vec![long, 2, 16], levels, DType::I32, 64), arrays)?;
        let merged = tensor.permute([1, 0, 2])?.reshape([2 * long as i64, 16])?;
        let window = merged.slice([Span::from(long as i64 - 1..long as i64 + 1)])?;
        let mut expected = Vec::from_iter((32..48).chain(16..32));
        assert_eq!(values(&window), expected);
        expected.reverse();
        assert_eq!(values(&window.flip([0, 1])?), expected);
    }
    Ok(())
}

#[test]
fn windows_of_flattened_broadcasts() {
    for_seeds(40, |rng| {
        let row = match rng.bool() {
            true => Tensor::from_ndarray(ndarray::arr1(&[1, 0, 3])),
            false => Tensor::from_coo([3], [vec![0_u8, 2]], vec![1, 3], None),
        };
        let [outer, inner] = [(); 2].map(|()| pick(rng, &[1, 5, (1 << 28) + 1]));
        let inner = if outer < 9 { inner * 4099 } else { inner };
        let flat = row
            .unwrap()
            .reshape([3, 1])
            .unwrap()
            .expand([outer, 3, inner])
            .unwrap()
            .reshape([-1])
            .unwrap();
        let edge = inner * rng.i64(..3 * outer).rem_euclid(3 * outer);
        let window = around(rng, edge as u64, flat.shape()[0]);
        let expected: Vec<i32> =
            window.clone().map(|at| [1, 0, 3][(at / inner % 3) as usize]).collect();
        assert_eq!(values(&flat.slice([window]).unwrap()), expected);
    });
}

#[test]
fn a_tensor_of_more_than_2_to_the_64_elements() -> Result<()> {
    let far = (1_u64 << 40) + 5;
    let tensor = Tensor::from_coo(
        [1_u64 << 41; 3],
        [vec![5, far], vec![5, far], vec![5, far]],
        vec![1, 2],
        None,
    )?;
    tensor.validate()?;
    assert_eq!(
        values(&tensor.slice([(); 3].map(|()| far as i64 - 1..far as i64 + 1))?),
        [0, 0, 0, 0, 0, 0, 0, 2]
    );
    for device in devices() {
        assert!(
            tensor.to_dense(&device).unwrap_err().to_string().contains("the dense tensor needs")
        );
    }
    Ok(())
}

#[test]
fn a_window_far_from_the_diagonal_has_its_mirrored_entries() -> Result<()> {
    let far = (1_u64 << 33) + 1;
    let mut descriptor = Descriptor::named("COO", vec![far + 1; 2], DType::I32, 2)?;
    descriptor.structure = Some(Structure { symmetry: Symmetry::Skew, lower: true });
    let arrays = [
        ("indices_0", vec![far, far].into()),
        ("indices_1", vec![1, far].into()),
        ("values", vec![4, 9].into()),
    ];
    let matrix = Tensor::from_parts(descriptor, arrays.map(|(name, part)| (name.into(), part)))?;
    assert_eq!(values(&matrix.slice([Span::from(0..2), (-2..).into()])?), [0, 0, 0, -4]);
    assert_eq!(values(&matrix.slice([-2.., -2..])?), [0, 0, 0, 9]);
    Ok(())
}

#[test]
fn a_window_reads_and_checks_only_its_own_rows() -> Result<()> {
    let rows = 1000_u64;
    let mut indices: Vec<u64> = (0..rows).collect();
    indices[900] = rows;
    let arrays = [
        ("pointers_to_1", (0..=rows).collect::<Vec<_>>().into()),
        ("indices_1", indices.into()),
        ("values", vec![1; 1000].into()),
    ];
    let matrix = Tensor::from_parts(
        Descriptor::named("CSR", vec![rows; 2], DType::I32, rows)?,
        arrays.map(|(name, part)| (name.into(), part)),
    )?;
    assert_eq!(values(&matrix.slice([..900])?).iter().sum::<i32>(), 900);
    for device in devices() {
        for view in [matrix.clone(), matrix.slice([900..])?] {
            assert!(view.to_dense(&device).unwrap_err().to_string().contains("indices_1[900]"));
        }
    }
    Ok(())
}

#[test]
fn a_fault_is_found_wherever_the_batches_are_cut() -> Result<()> {
    let len = 40_000_u64;
    for at in [1, 16_383, 16_384, 16_385, 32_768, len - 1] {
        let mut indices: Vec<u64> = (0..len).collect();
        indices[at as usize] = at - 1;
        let arrays =
            [("indices_0".into(), indices.into()), ("values".into(), vec![1; len as usize].into())];
        let vector =
            Tensor::from_parts(Descriptor::named("CVEC", vec![len], DType::I32, len)?, arrays)?;
        for error in [vector.validate().unwrap_err(), vector.to_ndarray::<i32>().unwrap_err()] {
            assert!(error.to_string().contains(&format!("indices_0[{at}]")), "{error}");
        }
    }
    Ok(())
}

/// Larger than the bands that files are written in, with rows that end inside a byte.
#[test]
fn bands_join_without_a_seam() -> Result<()> {
    let (folder, shape) = (tempfile::tempdir().unwrap(), [4099_u64, 2053]);
    let coordinates = shape.map(|extent| (0..90_000).map(|k| k * k % extent).collect::<Vec<_>>());
    let matrix =
        Tensor::from_coo(shape, coordinates, vec![true; 90_000], None)?.astype(DType::U4)?;
    for (view, device) in [matrix.clone(), matrix.permute([1, 0])?]
        .iter()
        .flat_map(|view| devices().into_iter().map(move |device| (view, device)))
    {
        let path = folder.path().join("dense.h5");
        view.save_dense(&path, &binsparse::SaveOptions::new().with_device(device))?;
        assert!(binsparse::open(&path)?.to_ndarray::<u8>()? == view.to_ndarray::<u8>()?);
    }
    Ok(())
}

#[test]
fn a_column_of_a_reshaped_file_reads_only_its_neighbourhood() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("counting.npy");
    Tensor::from_ndarray(ndarray::Array1::from_iter(0..1 << 20))?
        .save_dense(&path, &Default::default())?;
    let column = binsparse::open(&path)?
        .slice([5..])?
        .slice([..4 * 250_000])?
        .reshape([4, -1])?
        .slice([0..4, 1..2])?;
    assert_eq!(values(&column), [6, 250_006, 500_006, 750_006]);
    assert_eq!(column.to_view::<i32>()?.view().strides()[0], 1, "only the column is held");
    Ok(())
}

#[test]
fn a_transpose_that_is_read_or_computed_goes_in_stripes() -> Result<()> {
    let (folder, options) = (tempfile::tempdir().unwrap(), binsparse::SaveOptions::new());
    let path = folder.path().join("counting.h5");
    let matrix =
        ndarray::Array2::from_shape_fn((1345, 2048), |(i, j)| (i * 31 + j * 7) as f32 % 251.0);
    let held = Tensor::from_ndarray(matrix)?;
    held.save(&path, &options.with_compress(1))?;
    let packed = held.quantize(binsparse::Scheme::new(binsparse::Codes::Q4_0))?;
    for tensor in [binsparse::open(&path)?, held.astype(DType::U8)?, packed] {
        let whole = tensor
            .astype(DType::F32)?
            .to_ndarray::<f32>()?
            .into_dimensionality::<ndarray::Ix2>()
            .unwrap();
        let view = tensor.slice([0..1345, 3..2040])?.flip([1])?.permute([1, 0])?;
        let expected = whole.slice(ndarray::s![.., 3..2040;-1]).reversed_axes();
        assert!(view.astype(DType::F32)?.to_ndarray::<f32>()? == expected.into_dyn());
    }
    Ok(())
}

/// More elements than are quantized at once.
#[test]
fn one_scale_covers_every_band_of_a_file() -> Result<()> {
    let (folder, last) = (tempfile::tempdir().unwrap(), 1_u64 << 26);
    let vector = Tensor::from_coo([last + 1], [vec![0, last]], vec![2.0_f32, -14.0], None)?;
    for device in devices() {
        let (path, options) =
            (folder.path().join("codes.h5"), binsparse::SaveOptions::new().with_device(device));
        vector
            .quantize(binsparse::Scheme::new(binsparse::Codes::Q4S).with_one_scale())?
            .save_dense(&path, &options)?;
        let dense = binsparse::open(&path)?.to_dense(&Default::default())?;
        assert_eq!((dense.values[0], dense.values[last as usize / 2]), (1, 9));
        assert_eq!(dense.operand(binsparse::Role::Scales).unwrap().data[..], 2.0_f32.to_le_bytes());
    }
    Ok(())
}
