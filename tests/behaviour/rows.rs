//! Views of compressed rows take a quicker way, which must give what the general one does. A matrix
//! that is stored as DCSR takes the general one.

use binsparse::{
    Codes, DType, Descriptor, Device, Format, Part, Result, SaveOptions, Scheme, Span, Tensor,
    ViewOp,
};
use fastrand::Rng;
use ndarray::{Array2, Axis};

use crate::{
    convert::assert_sound,
    for_seeds,
    random::{self, pick},
};

fn matrix(rng: &mut Rng, shape: [usize; 2]) -> Result<Tensor> {
    let percent = pick(rng, &[0, 2, 30, 100]);
    let dtype =
        pick(rng, &[DType::Bool, DType::I8, DType::F16, DType::F32, DType::I64, DType::C128]);
    let value = |_| if random::chance(rng, percent) { rng.i16(1..100) } else { 0 };
    Tensor::from_ndarray(Array2::from_shape_fn(shape, value))?.astype(dtype)
}

fn compressed(rng: &mut Rng, shape: &[u64]) -> Result<Format> {
    if random::chance(rng, 30) {
        return Ok(Format::Bsr([rng.u64(1..6), rng.u64(1..6)]));
    }
    let mut model = Descriptor::named(
        pick(rng, &["CSR", "CSR", "CSC", "COOR", "COOC"]),
        shape.into(),
        DType::F32,
        0,
    )?;
    let types = [DType::U8, DType::I16, DType::I32, DType::U32, DType::I64];
    model.index_types.iter_mut().for_each(|(_, dtype)| *dtype = pick(rng, &types));
    Ok(Format::Like(model.into()))
}

fn op(rng: &mut Rng, shape: &[u64]) -> ViewOp {
    let mut span = |&extent: &u64| match rng.u32(..3) {
        0 => Span::from(..),
        _ => {
            let start = rng.u64(..extent);
            Span::from(start..rng.u64(start + 1..=extent)).with_step(pick(rng, &[1, 1, 2, 7]))
        }
    };
    let spans = shape.iter().map(&mut span).collect();
    let indices = (0..rng.usize(1..90)).map(|_| rng.i64(0..shape[0] as i64)).collect();
    let mut columns = Vec::from_iter((0..shape[1] as i64).filter(|&k| k == 0 || rng.bool()));
    if rng.bool() {
        rng.shuffle(&mut columns);
    }
    let all = [
        ViewOp::Slice(spans),
        ViewOp::Take { axis: 0, indices },
        ViewOp::Permute(vec![1, 0]),
        ViewOp::Flip(vec![rng.i64(0..2)]),
        ViewOp::Take { axis: 1, indices: columns },
    ];
    all[pick(rng, &[0, 0, 1, 1, 2, 3, 4, 4])].clone()
}

fn arrays(tensor: &Tensor) -> Result<Vec<Vec<u8>>> {
    Ok(tensor.arrays()?.iter().map(|array| array.data.to_vec()).collect())
}

fn both_ways_agree(rng: &mut Rng) -> Result<()> {
    let shape = [rng.usize(1..300), pick(rng, &[1, 7, 70, 700])];
    let matrix = matrix(rng, shape)?;
    let mut quick = matrix.encode(&compressed(rng, matrix.shape())?.into())?;
    let folder = tempfile::tempdir().unwrap();
    if random::chance(rng, 30) {
        quick.save(folder.path().join("m.npz"), &SaveOptions::new())?;
        quick = binsparse::open(folder.path().join("m.npz"))?;
    }
    let mut general = quick.encode(&Format::Named("DCSR").into())?;
    for _ in 0..rng.usize(..3) {
        let op = op(rng, quick.shape());
        (quick, general) = (quick.view(&op)?, general.view(&op)?);
    }
    if random::chance(rng, 30) {
        let dtype = pick(rng, &[DType::U8, DType::BF16, DType::F64]);
        (quick, general) = (quick.astype(dtype)?, general.astype(dtype)?);
    }
    assert!(*quick.to_dense(&Device::Cpu)?.values == *general.to_dense(&Device::Cpu)?.values);

    let named = Format::Named(pick(rng, &["COOR", "COOC", "DCSR", "DCSC"]));
    let format = if random::chance(rng, 20) { named } else { compressed(rng, quick.shape())? };
    let (found, expected) =
        (quick.encode(&format.clone().into())?, general.encode(&format.clone().into())?);
    assert_sound(&quick, &format.into(), &found);
    let alike = Format::Like(found.descriptor().clone().into()).into();
    assert!(arrays(&found)? == arrays(&expected.encode(&alike)?)?);
    Ok(())
}

#[test]
fn the_quick_way_gives_what_the_general_one_does() {
    for_seeds(400, |rng| both_ways_agree(rng).unwrap());
}

#[test]
fn the_quick_way_finds_each_fault_in_the_rows_that_it_reads() -> Result<()> {
    let cases: [([i32; 5], [i32; 4], &str); 6] = [
        ([0, 1, 3, 3, 4], [0, 2, 1, 0], "unsorted"),
        ([0, 1, 3, 3, 4], [0, 2, 2, 0], "duplicate"),
        ([0, 1, 3, 3, 4], [0, 2, 5, 0], "out of range"),
        ([0, 1, 3, 3, 4], [0, -1, 2, 0], "out of range"),
        ([0, 3, 1, 3, 4], [0, 1, 2, 0], "the pointers fall"),
        ([0, 1, 9, 3, 4], [0, 1, 2, 0], "past the end"),
    ];
    for (pointers, indices, words) in cases {
        let mut descriptor = Descriptor::named("CSR", vec![4, 5], DType::U8, 4)?;
        descriptor.index_types.iter_mut().for_each(|(_, dtype)| *dtype = DType::I32);
        let parts: [(_, Part); 3] = [
            ("pointers_to_1".into(), pointers.to_vec().into()),
            ("indices_1".into(), indices.to_vec().into()),
            ("values".into(), vec![1_u8; 4].into()),
        ];
        let matrix = Tensor::from_parts(descriptor, parts)?;
        let rows = matrix.take(0, [3, 1, 1])?;
        let sparse = ["CSR", "CSC", "bsr:2x2"]
            .map(|to| rows.encode(&to.parse::<Format>()?.into()).map(drop));
        for outcome in sparse.into_iter().chain([rows.to_dense(&Device::Cpu).map(drop)]) {
            let error = outcome.unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
        assert_eq!(matrix.take(0, [3, 3])?.to_ndarray::<u8>()?.sum(), 2);
    }
    Ok(())
}

#[test]
fn a_list_of_coordinates_has_all_its_rows_checked() -> Result<()> {
    let (rows, columns): (Vec<i32>, Vec<i32>) = (0..120).map(|k| (k / 40, k % 40)).unzip();
    for (place, row, words) in [(0, 1, "unsorted"), (50, 0, "unsorted"), (79, 0, "unsorted")]
        .into_iter()
        .chain([(119, 3, "out of range"), (0, -1, "out of range"), (119, -1, "out of range")])
    {
        let mut descriptor = Descriptor::named("COOR", vec![3, 40], DType::U8, 120)?;
        descriptor.index_types.iter_mut().for_each(|(_, dtype)| *dtype = DType::I32);
        let mut rows = rows.clone();
        rows[place] = row;
        let parts: [(_, Part); 3] = [
            ("indices_0".into(), rows.into()),
            ("indices_1".into(), columns.clone().into()),
            ("values".into(), vec![1_u8; 120].into()),
        ];
        let matrix = Tensor::from_parts(descriptor, parts)?;
        let as_csr = matrix.encode(&Format::Named("CSR").into()).map(drop);
        for outcome in [as_csr, matrix.to_dense(&Device::Cpu).map(drop)] {
            let error = outcome.unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
    }
    Ok(())
}

#[test]
fn any_byte_but_zero_is_true_in_a_row() -> Result<()> {
    let mut descriptor = Descriptor::named("CSR", vec![2, 2], DType::Bool, 2)?;
    descriptor.index_types.iter_mut().for_each(|(_, dtype)| *dtype = DType::I32);
    let parts: [(_, Part); 3] = [
        ("pointers_to_1".into(), vec![0, 1, 2].into()),
        ("indices_1".into(), vec![1, 0].into()),
        ("values".into(), vec![7_u8, 255].into()),
    ];
    let rows = Tensor::from_parts(descriptor, parts)?.take(0, [1, 0])?;
    assert_eq!(*rows.to_dense(&Device::Cpu)?.values, [1, 0, 0, 1]);
    assert_eq!(arrays(&rows.encode(&Format::Named("CSR").into())?)?[2], [1, 1]);
    Ok(())
}

/// 1100 x 4099, with every seventh element stored but in each tenth row, and 3 as the fill.
fn large_matrix() -> Result<(Tensor, Array2<f64>)> {
    let is_stored = |i: usize, j: usize| !i.is_multiple_of(10) && (i + j).is_multiple_of(7);
    let value = |(i, j)| if is_stored(i, j) { (10_000 * i + j) as f64 } else { 3.0 };
    let dense = Array2::from_shape_fn([1100, 4099], value);
    let (mut pointers, mut indices, mut values) = (vec![0_i32], Vec::new(), Vec::new());
    for i in 0..dense.nrows() {
        for j in (0..dense.ncols()).filter(|&j| is_stored(i, j)) {
            indices.push(j as u16);
            values.push(dense[[i, j]]);
        }
        pointers.push(indices.len() as i32);
    }
    let fill = Some(vec![3.0].into());
    Ok((Tensor::from_gcxs([1100, 4099], &[0], pointers, indices, values, fill)?, dense))
}

#[test]
fn rows_too_many_for_the_cache_overwrite_all_of_their_output() -> Result<()> {
    let (matrix, dense) = large_matrix()?;
    let mut out = vec![-1.0; dense.len()];
    matrix.read_into(&mut out)?;
    assert!(dense.iter().eq(&out));
    matrix.flip([0, 1])?.read_into(&mut out)?;
    assert!(dense.iter().eq(out.iter().rev()));
    Ok(())
}

#[test]
fn long_runs_of_rows_come_whole_from_a_compressed_file() -> Result<()> {
    let ((matrix, dense), folder) = (large_matrix()?, tempfile::tempdir().unwrap());
    let path = folder.path().join("m.zarr");
    let rows = Vec::from_iter((600..1100).chain([4, 4, 2]).chain(5..500));
    for index_type in [DType::U16, DType::I32, DType::I64] {
        let mut model = matrix.descriptor().clone();
        model.index_types[1].1 = index_type;
        let stored = matrix.encode(&Format::Like(model.into()).into())?;
        stored.save(&path, &SaveOptions::new().with_compress(1))?;
        let taken = binsparse::open(&path)?.take(0, rows.iter().copied())?;
        assert_eq!(taken.descriptor().index_types[1], ("indices_1".into(), index_type));
        let sparse = taken.encode(&Format::Named("CSR").into())?;
        assert!(sparse.to_ndarray::<f64>()? == dense.select(Axis(0), &rows).into_dyn());
    }
    Ok(())
}

#[test]
fn a_repeated_index_is_found_at_each_place_of_a_long_row() -> Result<()> {
    for (len, place) in [17, 33, 40].into_iter().flat_map(|len| (1..len).map(move |k| (len, k))) {
        let mut indices = Vec::from_iter(0..len);
        indices[place as usize] -= 1;
        let arrays: [(String, Part); 3] = [
            ("pointers_to_1".into(), vec![0, len].into()),
            ("indices_1".into(), indices.into()),
            ("values".into(), vec![1.0_f32; len as usize].into()),
        ];
        let mut descriptor = Descriptor::named("CSR", vec![1, 40], DType::F32, len as u64)?;
        descriptor.index_types.iter_mut().for_each(|(_, dtype)| *dtype = DType::I32);
        let rows = Tensor::from_parts(descriptor, arrays)?.take(0, [0, 0])?;
        let outcome = rows.encode(&Format::Named("CSR").into());
        assert!(matches!(outcome, Err(binsparse::Error::Invalid(_))), "{len} {place}");
    }
    Ok(())
}

#[test]
fn a_result_is_quick_if_little_is_stored_and_shown() -> Result<()> {
    let (matrix, _) = large_matrix()?;
    assert!(matrix.take(0, [5, 1])?.is_quick() && !matrix.is_quick());
    assert!(!matrix.quantize(Scheme::new(Codes::Q4S))?.slice([..1])?.is_quick());
    assert!(!Tensor::from_ndarray(Array2::<f32>::zeros((0, 1 << 28)))?.is_quick());
    Ok(())
}
