//! The worked examples of the kernels, run on a device, and the strategy that `inspect` prints.

use binsparse_kernels::scatter::find_ranges;

use super::{
    Gpu,
    arguments::{GIVEN, buffer, cube, units},
    array::padded,
    choice::{TileSource, tile_axes},
    launch::Placement,
    upload::Inputs,
};
use crate::{
    Codes, DType, Device, Format, Plan, Result, Scheme, Strategy, Tensor, ViewOp,
    layout::{
        Layout,
        tests::{slice, take, viewed},
    },
};

#[test]
fn the_example_of_key_ranges() -> Result<()> {
    let (gpu, csr) = (Gpu::new()?, Layout::identity(&[8, 8]).addressed(&[0..8, 0..8], 2, 1));
    let ranges = GIVEN.ranges(&TileSource::new(&csr.stages()[0], &[2, 4]).unwrap());
    let keys = gpu.client().create_from_slice(bytemuck::cast_slice(&[3_u32, 20, 22, 29, 40]));
    // Each of 8 tiles has 2 ranges, and each range 2 entries.
    let table = gpu.allocate(4 * 32);
    let (keys, entries) = (buffer(&keys, 1), buffer(&table, 1));
    // SAFETY: there are 5 keys, and the table has room for 32 entries.
    unsafe {
        find_ranges::launch_unchecked(
            gpu.client(),
            units(32),
            cube(),
            keys,
            5,
            ranges,
            4,
            entries,
            32,
        )
    };
    let table: Vec<u32> = bytemuck::pod_collect_to_vec(&gpu.download(&table)?);
    assert_eq!(table[3 * 4..][..4], [1, 3, 3, 4]);
    Ok(())
}

#[test]
fn the_example_of_tiles_that_hang_over() {
    let cut =
        viewed(&[8, 2], &[ViewOp::Permute(vec![1, 0]), ViewOp::Reshape(vec![16]), slice("3:13")]);
    let axis = tile_axes(&cut.stages()[0], &[8], &[1])[0];
    assert_eq!((axis.tiles, axis.offset, axis.extent), (2, 3, 10));
}

#[test]
fn the_example_of_digits() -> Result<()> {
    let counting = Tensor::from_ndarray(ndarray::Array2::from_shape_fn((3, 100), |(i, j)| {
        (100 * i + j) as u32
    }))?;
    let flat = counting.to_gpu(&Gpu::new()?)?.slice([0..3, 0..4])?.reshape([12])?.to_dense()?;
    assert_eq!(bytemuck::pod_collect_to_vec::<u8, u32>(&flat.values)[9], 201);
    Ok(())
}

#[test]
fn the_example_of_runs() -> Result<()> {
    let counting = Tensor::from_ndarray(ndarray::Array1::from_iter(0..20_u32))?.reshape([2, 10])?;
    let cut = counting.to_gpu(&Gpu::new()?)?.slice([0..2, 0..6])?.to_dense()?;
    assert_eq!(bytemuck::pod_collect_to_vec::<u8, u32>(&cut.values)[4..8], [4, 5, 10, 11]);
    Ok(())
}

#[test]
fn the_example_of_a_transpose() -> Result<()> {
    let letters = ndarray::Array2::from_shape_vec((4, 4), b"abcdefghijklmnop".to_vec()).unwrap();
    let turned = Tensor::from_ndarray(letters)?.permute([1, 0])?;
    assert_eq!(turned.values(&Device::Cpu)?.strategy(), Strategy::TransposingTiles);
    assert_eq!(
        &turned.upload(&Gpu::new()?)?.materialize()?.to_dense()?.values[..],
        b"aeimbfjncgkodhlp"
    );
    Ok(())
}

#[test]
fn the_planned_strategy_is_that_of_the_upload() -> Result<()> {
    let value = |(row, column)| f32::from(u8::from((row * 7 + column) % 97 == 0));
    let dense = Tensor::from_ndarray(ndarray::Array2::from_shape_fn((300, 250), value))?;
    let codes = dense.quantize(Scheme::new(Codes::Q4S).with_block([32]))?.to_dense(&Device::Cpu)?;
    let vast = Tensor::from_coo([1_u64 << 40, 250], [vec![0_u8], vec![3]], vec![1.0_f32], None)?;
    let mut tensors = vec![
        Tensor::from_dense(codes)?,
        vast.slice([crate::Span::from(..).with_step(1_u64 << 32)])?,
    ];
    for format in ["CSR", "CSC", "bsr:4x8"] {
        tensors.push(dense.encode(&format.parse::<Format>()?.into())?);
    }
    tensors.push(dense);
    let views = [
        slice(":"),
        slice("::-100"),
        slice(":,1:"),
        take(0, &[255, 0, 9]),
        ViewOp::Permute(vec![1, 0]),
    ];
    let (gpu, mut seen) = (Gpu::new()?, Vec::new());
    for (tensor, op) in tensors.iter().flat_map(|tensor| views.iter().map(move |op| (tensor, op))) {
        for dtype in [DType::F16, DType::F64, DType::I4] {
            let view = tensor.view(op)?.astype(dtype)?;
            let (gather, shape) = (view.values(&Device::Cpu)?, view.shape());
            let placement = Placement::new(&[0, 0], shape, &padded(shape, dtype), dtype.words());
            let job = Inputs::upload(&gpu, &gather)?.unwrap().job(&gpu, placement);
            let launched = job.strategy(dtype.words(), gather.storage.dtype);
            assert!(
                matches!(view.plan(), Plan::Gather { strategy, .. } if strategy == launched),
                "{op:?} {dtype}"
            );
            seen.extend((!seen.contains(&launched)).then_some(launched));
        }
    }
    assert_eq!(seen.len(), 4);
    Ok(())
}

#[test]
fn the_example_of_keys() -> Result<()> {
    let (gpu, coordinates) = (Gpu::new()?, [vec![3_u8, 10, 11], vec![5, 5, 4]]);
    let matrix = Tensor::from_coo([20, 20], coordinates, vec![1.0_f32; 3], None)?;
    let csr = matrix.encode(&Format::Named("CSR").into())?;
    let window = csr.slice([10..12, 4..8])?.values(&Device::Cpu)?;
    let keys = Inputs::upload(&gpu, &window)?.unwrap().layers.remove(0).keys.unwrap();
    let found: Vec<u32> = bytemuck::pod_collect_to_vec(&gpu.download(&keys.handle)?);
    assert_eq!(found[..keys.count as usize], [1, 4]);
    Ok(())
}
