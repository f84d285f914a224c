//! Results that stay on the device: buffers, shards, threads and failures.

use binsparse::{
    Codes, DType, Dense, Device, Error, Gpu, GpuTensor, Plan, Result, Scheme, Strategy, Tensor,
};

use crate::gpu;

fn bsr() -> Tensor {
    binsparse::open("fixtures/bsr_11x37.bsp.h5").unwrap()
}

fn assert_holds(result: &GpuTensor, tensor: &Tensor) {
    let (found, expected) = (result.to_dense().unwrap(), tensor.to_dense(&Device::Cpu).unwrap());
    assert!(found.shape == expected.shape && found.values[..] == expected.values[..]);
    let bytes =
        |dense: Dense| dense.formula.map(|formula| formula.map(|_, grid| grid.data.to_vec()));
    assert!(bytes(found) == bytes(expected));
}

#[test]
fn one_upload_fills_the_callers_buffer_and_nothing_around_it() -> Result<()> {
    let gpu = Gpu::from_client(gpu().client().clone());
    let (resident, size) = (bsr().upload(&gpu)?, 11 * 37 * 4);
    for poison in [0xAB, 0xCD] {
        let buffer = gpu.client().create_from_slice(&vec![poison; 512 + size + 64]);
        let mut target =
            GpuTensor::from_handle(&gpu, buffer.clone().offset_start(512), DType::F32, [11, 37])?;
        resident.materialize_into(&mut target)?;
        assert_holds(&target, &bsr());
        let bytes = gpu.client().read_one(buffer).unwrap();
        assert!(bytes[..512].iter().chain(&bytes[512 + size..]).all(|&byte| byte == poison));
    }
    let mut other = GpuTensor::from_handle(&gpu, gpu.client().empty(size), DType::F32, [37, 11])?;
    assert!(
        resident
            .materialize_into(&mut other)
            .unwrap_err()
            .to_string()
            .contains("float32 of shape [11, 37]")
    );
    let short = GpuTensor::from_handle(&gpu, gpu.client().empty(size - 4), DType::F32, [11, 37]);
    assert!(short.unwrap_err().to_string().contains("needs 1628 bytes"));
    let askew =
        GpuTensor::from_handle(&gpu, gpu.client().empty(64).offset_start(4), DType::U8, [8]);
    assert!(askew.unwrap_err().to_string().contains("starts at byte 4"));
    Ok(())
}

#[test]
fn a_large_result_is_shards_along_its_outer_axes() -> Result<()> {
    let corners = |dense: &GpuTensor| {
        dense.shards().iter().map(|shard| shard.corner().to_vec()).collect::<Vec<_>>()
    };
    let by_rows = bsr().to_gpu(&gpu().with_buffer_limit(4 * 37 * 4))?;
    assert_eq!(corners(&by_rows), [[0, 0], [4, 0], [8, 0]]);
    assert_holds(&by_rows, &bsr());
    assert_holds(&by_rows.shard(1).unwrap().flip([0])?, &bsr().slice([(4, 8)])?.flip([0])?);
    assert!(by_rows.flip([0]).unwrap_err().to_string().contains("3 buffers"));
    let within_rows = bsr().to_gpu(&gpu().with_buffer_limit(128))?;
    assert_eq!(corners(&within_rows)[..3], [[0, 0], [0, 32], [1, 0]]);
    assert_holds(&within_rows, &bsr());
    let one_scale = bsr().quantize(Scheme::new(Codes::Q8S))?;
    assert_holds(&one_scale.to_gpu(&gpu().with_buffer_limit(64))?, &one_scale);
    Ok(())
}

#[test]
fn a_failed_allocation_is_an_error() -> Result<()> {
    let gpu = gpu();
    let missing = gpu.client().empty(1 << 44);
    let filled = GpuTensor::from_handle(&gpu, missing, DType::F32, [11, 37])
        .and_then(|mut target| bsr().upload(&gpu)?.materialize_into(&mut target));
    assert!(matches!(filled, Err(Error::Device(_))), "{filled:?}");
    assert!(matches!(bsr().expand([1_u64 << 40, 11, 37])?.to_gpu(&gpu), Err(Error::TooLarge(_))));
    assert_holds(&bsr().to_gpu(&gpu)?, &bsr());
    Ok(())
}

#[test]
fn a_value_beside_a_view_is_not_at_fault() -> Result<()> {
    let row = Tensor::from_ndarray(ndarray::arr1(&[1.0_f32, 2.0, 1e9]))?.to_gpu(&gpu())?;
    assert!(row.dequantize(DType::F16).is_err());
    let halves = row.slice([..2])?.dequantize(DType::F16)?.to_dense()?;
    assert_eq!(*halves.values, [0x00, 0x3c, 0x00, 0x40]);
    Ok(())
}

#[test]
fn the_diagonal_of_a_skew_matrix_keeps_its_sign_in_a_scale() -> Result<()> {
    let mut descriptor = binsparse::Descriptor::named("COO", vec![2, 2], DType::F32, 1)?;
    let symmetry = binsparse::Symmetry::Skew;
    descriptor.structure = Some(binsparse::Structure { symmetry, lower: true });
    let index = |name: &str| (name.into(), vec![0_u64].into());
    let arrays = [index("indices_0"), index("indices_1"), ("values".into(), vec![8.0_f32].into())];
    let codes = Tensor::from_parts(descriptor, arrays)?.quantize(Scheme::new(Codes::Q4_0))?;
    assert_holds(&codes.to_gpu(&gpu())?, &codes);
    Ok(())
}

/// Entries on a pattern that repeats in no tile.
fn scattered(shape: [u64; 2], count: u64) -> Tensor {
    let coordinates = [(shape[0], 7919), (shape[1], 104_729)].map(|(extent, prime)| {
        (0..count).map(|k| (k * k / 3 + k * prime) % extent).collect::<Vec<_>>()
    });
    Tensor::from_coo(
        shape,
        coordinates,
        (0..count).map(|k| (k % 17) as f32 - 8.0).collect::<Vec<_>>(),
        None,
    )
    .unwrap()
}

#[test]
fn threads_share_a_device_and_each_others_results() {
    let tensor = scattered([700, 900], 200_000);
    let load = |flips: i64| {
        tensor.flip(0..flips % 3).and_then(|view| Ok((view.to_gpu(&gpu())?, view))).unwrap()
    };
    let results: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..4)
            .map(|thread| scope.spawn(move || (thread..thread + 3).map(load).collect::<Vec<_>>()))
            .collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    results.iter().for_each(|(result, view)| assert_holds(result, view));
}

/// Large enough for whole tiles, the staging ring, and kernels with their tile's numbers compiled in.
#[test]
fn each_strategy_at_full_tile_size() -> Result<()> {
    for shape in [[1536, 2048], [1531, 2053]] {
        let entries = scattered(shape, 150_000);
        let blocks = entries.encode(&binsparse::Format::Bsr([5, 8]).into())?;
        let dense = Tensor::from_dense(entries.to_dense(&Device::Cpu)?)?;
        let codes = Tensor::from_dense(
            dense.quantize(Scheme::new(Codes::Q4S).with_block([32]))?.to_dense(&Device::Cpu)?,
        )?;
        let turned = |tensor: &Tensor| tensor.permute([1, 0]);
        // One row that ends inside a word cannot be taken for many shorter ones.
        let flat = match (shape[0] * shape[1]).is_multiple_of(8) {
            true => Strategy::TransposingTiles,
            false => Strategy::General,
        };
        let cases = [
            (entries.clone(), Strategy::SparseFibres),
            (turned(&entries)?, Strategy::TransposingTiles),
            (turned(&entries)?.astype(DType::I8)?, Strategy::TransposingTiles),
            (blocks.astype(DType::F16)?, Strategy::ContiguousRuns),
            (turned(&dense)?.astype(DType::F64)?, Strategy::TransposingTiles),
            (turned(&codes)?.flip([0])?.reshape([-1])?, flat),
            (turned(&codes)?.astype(DType::F16)?, Strategy::TransposingTiles),
            (
                turned(&entries)?
                    .reshape(shape.map(|extent| extent as i64))?
                    .slice([(1, -1); 2])?,
                Strategy::General,
            ),
        ];
        for (tensor, expected) in cases {
            assert!(
                matches!(tensor.plan(), Plan::Gather { strategy, .. } if strategy == expected),
                "{}, not {expected:?}",
                tensor.plan()
            );
            assert_holds(&tensor.to_gpu(&gpu())?, &tensor);
        }
        // Powers of two divide exactly on any device.
        for block in [[1, 32], [128, 128]] {
            let quantized = blocks.quantize(
                Scheme::new(Codes::Q4F).with_block(block).with_scale_type(DType::F8E8M0),
            )?;
            assert_holds(&quantized.to_gpu(&gpu())?, &quantized);
        }
    }
    Ok(())
}

#[test]
fn a_view_as_the_target_leaves_its_neighbours_alone() -> Result<()> {
    let ones = Tensor::from_ndarray(ndarray::Array2::from_elem((11, 37), 1.0_f32))?;
    let (whole, source) = (bsr().to_gpu(&gpu())?, ones.slice([..3])?.to_gpu(&gpu())?);
    source.enqueue_into(&mut whole.slice([..3])?)?;
    assert_holds(&whole.slice([..3])?, &ones.slice([..3])?);
    assert_holds(&whole.slice([3..])?, &bsr().slice([3..])?);

    let refusal = |source: &GpuTensor, mut target: GpuTensor| {
        source.enqueue_into(&mut target).unwrap_err().to_string()
    };
    assert!(refusal(&whole.flip([0])?, whole.clone()).contains("shares its buffer"));
    let codes = || ones.astype(DType::U4)?.slice([0..2, 0..8])?.to_gpu(&gpu())?.slice([0..2, 0..5]);
    assert!(refusal(&codes()?, codes()?).contains("inside a word"));
    Ok(())
}

#[test]
fn a_fault_follows_the_bad_data_until_it_is_overwritten() -> Result<()> {
    let resident = |value: f32| {
        Tensor::from_ndarray(ndarray::arr1(&[value]))?
            .quantize(Scheme::new(Codes::Q8S))?
            .upload(&gpu())
    };
    let mut target = resident(1.0)?.materialize()?;
    resident(f32::NAN)?.enqueue_into(&mut target)?;
    assert!(target.dequantize(DType::F32).is_err() && target.shard(0).unwrap().to_dense().is_err());
    resident(2.0)?.enqueue_into(&mut target)?;
    target.wait()
}

/// A CSR matrix whose row `i` has so many `entries`, `apart` columns from each other from column `i` on.
fn diagonals(shape: [u64; 2], entries: u64, apart: u64) -> Result<Tensor> {
    let row = |i: u64| (i..shape[1]).step_by(apart as usize).take(entries as usize);
    let (mut pointers, mut indices) = (vec![0], Vec::new());
    for i in 0..shape[0] {
        indices.extend(row(i).map(|column| column as u32));
        pointers.push(indices.len() as u32);
    }
    let values = Vec::from_iter((0..indices.len()).map(|k| (1 + k % 1000) as f32));
    Tensor::from_csr(shape, pointers, indices, values)
}

#[test]
fn large_matrices_with_few_entries_at_full_tile_size() -> Result<()> {
    // Next to none, a band, and as many again that lie apart.
    for (entries, apart) in [(1, 1), (20, 1), (20, 100)] {
        let matrix = diagonals([4099, 4107], entries, apart)?;
        assert_holds(&matrix.to_gpu(&gpu())?, &matrix);
    }
    // A caller's buffer of this shape ends inside a vector.
    let matrix = diagonals([4099, 4107], 1, 1)?;
    let buffer = gpu().client().create_from_slice(&vec![0xAB; 4099 * 4107 * 4]);
    let mut target = GpuTensor::from_handle(&gpu(), buffer, DType::F32, [4099, 4107])?;
    matrix.upload(&gpu())?.materialize_into(&mut target)?;
    assert_holds(&target, &matrix);
    let by_columns = diagonals([1611, 1501], 15, 97)?.permute([1, 0])?;
    assert_holds(&by_columns.to_gpu(&gpu())?, &by_columns);
    Ok(())
}

/// Under CUDA these come in bands of rows.
#[test]
fn a_matrix_with_much_stored_at_full_tile_size() -> Result<()> {
    let matrix = diagonals([2101, 6001], 2100, 1)?;
    for view in [matrix.astype(DType::F16)?, matrix.flip([0])?, matrix.slice([3.., 5..])?, matrix] {
        assert_holds(&view.to_gpu(&gpu())?, &view);
    }
    Ok(())
}
