//! Stride views, and the view operations' own rules.

use binsparse::{DType, Dense, Detail, Device, Plan, Span, Tensor, ViewOp};
use ndarray::{ArrayD, Dimension};

use crate::{devices, for_seeds, oracle, random};

fn counting(shape: &[usize]) -> ArrayD<i32> {
    ArrayD::from_shape_vec(shape, (0..shape.iter().product::<usize>() as i32).collect()).unwrap()
}

fn tensor(shape: &[usize]) -> Tensor {
    Tensor::from_ndarray(counting(shape)).unwrap()
}

/// The strides of the axes that are longer than 1, on the host and on the device.
fn strides(view: &Tensor) -> Vec<i64> {
    let Plan::View { strides, .. } = view.plan() else { panic!("{} for {view:?}", view.plan()) };
    #[cfg(feature = "cubecl")]
    assert!(view.to_gpu(&crate::gpu()).unwrap().shards()[0].strided().is_some());
    strides
        .into_iter()
        .zip(view.shape())
        .filter(|(_, extent)| **extent > 1)
        .map(|(stride, _)| stride)
        .collect()
}

#[test]
fn reshapes_that_numpy_does_not_copy() -> binsparse::Result<()> {
    let pitched = tensor(&[2, 3, 8]).slice([0..2, 0..3, 0..4])?;
    assert_eq!(strides(&pitched.reshape([6, 4])?), [8, 1]);
    assert_eq!(strides(&pitched.reshape([3, 2, 4])?), [16, 8, 1]);
    assert_eq!(strides(&tensor(&[2, 1, 3]).permute([2, 1, 0])?.reshape([3, 2])?), [1, 3]);
    assert_eq!(strides(&tensor(&[]).expand([2, 3])?.reshape([6])?), [0]);
    assert_eq!(strides(&tensor(&[26, 1]).reshape([26, 1, 1])?), [1]);
    assert_eq!(strides(&tensor(&[1, 4]).permute([1, 0])?.reshape([2, 2, 1])?), [2, 1]);
    let empty = tensor(&[0, 2]).permute([1, 0])?.reshape([2, 0, 3])?;
    assert_eq!(
        (strides(&empty).len(), empty.to_view::<i32>()?.view().shape()),
        (2, &[2, 0, 3][..])
    );
    Ok(())
}

fn has_strides(positions: &ArrayD<i32>) -> bool {
    let Some(&first) = positions.first() else { return true };
    let stride = |axis: usize| {
        let next: Vec<usize> =
            (0..positions.ndim()).map(|other| usize::from(other == axis)).collect();
        positions.get(&next[..]).map_or(0, |next| next - first)
    };
    let strides: Vec<i32> = (0..positions.ndim()).map(stride).collect();
    positions.indexed_iter().all(|(index, &at)| {
        at == first + index.slice().iter().zip(&strides).map(|(&x, s)| x as i32 * s).sum::<i32>()
    })
}

#[test]
fn a_chain_of_views_is_a_view_of_the_same_memory() {
    for_seeds(2000, |rng| {
        let rank = rng.usize(..5);
        let mut positions = counting(&oracle::sizes(&random::shape(rng, rank)));
        let memory = positions.clone();
        let start = memory.as_ptr();
        let (mut view, mut always_strided) = (Tensor::from_ndarray(memory).unwrap(), true);
        for _ in 0..5 {
            let op = random::op(rng, positions.shape());
            (view, positions) = (view.view(&op).unwrap(), oracle::apply_op(positions, &op));
            always_strided &= has_strides(&positions);
            let host = view.to_view::<i32>().unwrap();
            assert_eq!(host.view(), positions);
            if always_strided {
                assert!(matches!(view.plan(), Plan::View { .. }), "after {op:?}");
                assert!(
                    positions
                        .first()
                        .is_none_or(|&at| host.view().as_ptr() == start.wrapping_add(at as usize))
                );
            }
        }
    });
}

#[test]
fn large_transposes_are_exact_at_every_width() {
    let dtypes = [DType::U2, DType::U4, DType::U8, DType::U16, DType::U32, DType::U64, DType::C128];
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("dense.h5");
    for_seeds(140, |rng| {
        let dtype = rng.choice(dtypes).unwrap();
        let mut shape = vec![rng.u64(9..600), rng.u64(9..300), rng.u64(1..5)];
        rng.shuffle(&mut shape);
        let cells = |_| rng.u128(..) >> (128 - dtype.bits());
        let mut expected = ArrayD::from_shape_fn(oracle::sizes(&shape), cells);
        let packed = |array: &ArrayD<u128>| {
            oracle::pack(&array.iter().copied().collect::<Vec<_>>(), dtype.bits())
        };
        let mut trim = |&extent| Span::from(rng.i64(0..=i64::from(extent > 2))..extent as i64);
        let spans = shape.iter().map(&mut trim).collect();
        let dense = Dense::new(shape, dtype, packed(&expected));
        let mut view = Tensor::from_dense(dense).unwrap();
        if rng.bool() {
            view.save(&path, &Default::default()).unwrap();
            view = binsparse::open(&path).unwrap();
        }
        let (flipped, mut order) = ((0..3).filter(|_| rng.bool()).collect(), vec![0, 1, 2]);
        rng.shuffle(&mut order);
        for op in [ViewOp::Slice(spans), ViewOp::Flip(flipped), ViewOp::Permute(order)] {
            (view, expected) = (view.view(&op).unwrap(), oracle::apply_op(expected, &op));
        }
        assert!(view.to_dense(&Device::Cpu).unwrap().values[..] == packed(&expected));
    });
}

#[test]
fn negative_numbers_mean_what_they_do_in_numpy() -> binsparse::Result<()> {
    let view = tensor(&[2, 3, 4]).permute([-1, 0, -2])?.flip([-1])?.slice([
        Span::from(-2..),
        (..-1).into(),
        (1..99).into(),
    ])?;
    assert_eq!(view.reshape([-1])?.to_ndarray::<i32>()?.as_slice().unwrap(), [6, 2, 7, 3]);
    assert_eq!(view.slice([(2, 1)])?.shape(), [0, 1, 2]);
    Ok(())
}

#[test]
fn an_operation_that_does_not_fit_says_why() {
    let matrix = tensor(&[2, 3]);
    let errors = [
        matrix.reshape([4, -1]),
        matrix.reshape([5]),
        matrix.reshape([-1, -1]),
        matrix.reshape([1; 32].into_iter().chain([6])),
        matrix.permute([0, 0]),
        matrix.permute([0]),
        matrix.flip([2]),
        matrix.slice([.., .., ..]),
        matrix.expand([4, 3]),
        matrix.expand([3]),
        matrix.slice([Span::from(..).with_step(0)]),
        matrix.take(2, [0]),
        matrix.take(-1, [0, -4]),
    ];
    insta::assert_snapshot!(errors.map(|result| result.unwrap_err().to_string()).join("\n"));
}

#[test]
fn errors_carry_the_axis_the_index_or_the_shape() {
    let matrix = tensor(&[2, 3]);
    let detail = |result: binsparse::Result<Tensor>| result.unwrap_err().detail().cloned().unwrap();
    assert_eq!(detail(matrix.flip([-3])), Detail::Axis { axis: -3, rank: 2 });
    assert_eq!(detail(matrix.take(-1, [3])), Detail::Index { axis: 1, index: 3, extent: 3 });
    assert_eq!(detail(matrix.reshape([5])), Detail::Shape { shape: vec![2, 3] });
    let huge = Detail::Index { axis: 0, index: i64::MAX, extent: 2 };
    assert_eq!(detail(matrix.take(0, [u64::MAX])), huge);
}

#[test]
fn steps_mean_what_they_do_in_python() -> binsparse::Result<()> {
    let cases: [(&str, &[i32]); 10] = [
        ("::3", &[0, 3, 6]),
        ("::-3", &[6, 3, 0]),
        ("-2::-4", &[5, 1]),
        ("99:2:-2", &[6, 4]),
        (":-99:-5", &[6, 1]),
        ("-99::-1", &[]),
        ("2:5:-1", &[]),
        ("1:4:", &[1, 2, 3]),
        ("::-9223372036854775808", &[6]),
        ("1::9223372036854775807", &[1]),
    ];
    for (text, expected) in cases {
        let found = tensor(&[7]).slice([text.parse::<Span>()?])?.to_ndarray::<i32>()?;
        assert_eq!(found.as_slice(), Some(expected), "{text}");
    }
    assert!(["3", "1:2:3:4", "a:"].iter().all(|text| text.parse::<Span>().is_err()));
    assert_eq!(strides(&tensor(&[7, 4]).slice([Span::from(..).with_step(-3)])?), [-12, 1]);
    assert_eq!(strides(&tensor(&[7, 4]).take(0, [1, 3, 5])?), [8, 1]);
    Ok(())
}

#[test]
fn any_integers_name_shapes_axes_and_ranges() -> binsparse::Result<()> {
    let (array, rows) = (counting(&[4, 6]), vec![3_u32, 0, 3]);
    let flat = tensor(&[24]);
    let view = flat.reshape(array.shape())?.slice([0..array.shape()[0], 1..usize::MAX])?;
    let view = view.take(0_usize, &rows)?.permute((0..array.ndim()).rev())?.flip([0_u8])?;
    assert_eq!(view.expand(view.shape())?.to_ndarray::<i32>()?[[0, 2]], 23);
    assert_eq!(flat.take(0, Vec::<usize>::new())?.shape(), [0]);
    Ok(())
}

#[test]
fn a_cast_fails_only_for_values_that_the_view_shows() -> binsparse::Result<()> {
    let values = vec![1.9_f64, f64::NAN, -128.5, 128.0];
    let sparse =
        Tensor::from_coo([6], [vec![0_u8, 1, 3, 4]], values, Some(vec![f64::INFINITY].into()))?;
    for device in devices() {
        let cast = |start, end| {
            sparse.slice([Span::from(start..end)])?.astype(DType::I8)?.to_dense(&device)
        };
        assert_eq!((cast(0, 1)?.values[0], cast(3, 4)?.values[0] as i8), (1, -128));
        for (start, what) in [(1, "the value NaN"), (2, "the fill inf"), (4, "the value 128.0")] {
            assert_eq!(
                cast(start, start + 1).unwrap_err().to_string(),
                format!("cannot convert {what} to int8: it is out of range")
            );
        }
    }
    let complex = Tensor::from_ndarray(ndarray::arr1(&[num_complex::Complex::new(1.0_f32, 2.0)]))?;
    assert!(
        complex
            .astype(DType::F32)?
            .to_ndarray::<f32>()
            .unwrap_err()
            .to_string()
            .contains("imaginary")
    );
    Ok(())
}
