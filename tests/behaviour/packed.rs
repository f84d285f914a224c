//! Packed and quantized tensors: cases that other libraries got wrong, codecs, and wrapped buffers.

use binsparse::{
    Buffer, Codes, DType, Dense, Formula, Grid, Packing, Result, Role, Scheme, Span, Tensor, Unit,
    ViewOp,
};

use crate::{devices, oracle};

fn codes(dtype: DType, shape: &[u64], codes: &[u128], scales: Option<(&[u64], &[f32])>) -> Tensor {
    let mut dense = Dense::new(shape, dtype, oracle::pack(codes, dtype.bits()));
    dense.formula = scales.map(|(block, scales)| {
        Formula::scaled(Grid::new(shape, block, DType::F32, scales.to_vec().into()))
    });
    Tensor::from_dense(dense).unwrap()
}

fn counting(shape: &[u64]) -> Tensor {
    codes(DType::U4, shape, &(0..shape.iter().product::<u64>().into()).collect::<Vec<_>>(), None)
}

/// The result on each device, and with the operations done on the GPU itself.
fn results(tensor: &Tensor, ops: &[ViewOp]) -> Vec<Dense> {
    let view = ops.iter().fold(tensor.clone(), |view, op| view.view(op).unwrap());
    let results = devices().into_iter().map(|device| view.to_dense(&device).unwrap());
    #[cfg(feature = "cubecl")]
    let results = results.chain([resident(tensor, ops).to_dense().unwrap()]);
    results.collect()
}

#[cfg(feature = "cubecl")]
fn resident(tensor: &Tensor, ops: &[ViewOp]) -> binsparse::GpuTensor {
    ops.iter().fold(tensor.to_gpu(&crate::gpu()).unwrap(), |view, op| view.view(op).unwrap())
}

fn assert_bytes(tensor: &Tensor, ops: &[ViewOp], bytes: &[u8]) {
    results(tensor, ops).iter().for_each(|dense| assert_eq!(&dense.values[..], bytes));
}

fn assert_scaled(tensor: &Tensor, ops: &[ViewOp], values: &[f32], block: &[u64], scales: &[f32]) {
    for dense in results(tensor, ops) {
        let found: Vec<f32> = oracle::cells(&dense).iter().map(|&(_, value)| value).collect();
        let grid = dense.operand(Role::Scales).unwrap();
        assert_eq!(
            (&found[..], &grid.block[..], bytemuck::cast_slice(&grid.data)),
            (values, block, scales)
        );
    }
}

fn transpose() -> ViewOp {
    ViewOp::Permute(vec![1, 0])
}

fn flatten() -> ViewOp {
    ViewOp::Reshape(vec![-1])
}

fn slice<const N: usize>(spans: [impl Into<Span>; N]) -> ViewOp {
    ViewOp::Slice(spans.map(Into::into).into())
}

#[test]
fn nibbles_move_and_bytes_do_not() {
    assert_bytes(
        &counting(&[2, 8]),
        &[transpose(), flatten()],
        bytemuck::cast_slice(&[0xB3A2_9180_u32, 0xF7E6_D5C4]),
    );
    assert_bytes(&counting(&[2, 4]), &[transpose()], &[0x40, 0x51, 0x62, 0x73]);
    assert_bytes(&counting(&[2, 8]), &[slice([0..2, 1..5])], &[0x21, 0x43, 0xA9, 0xCB]);
    let padded = codes(DType::U4, &[2, 4], &[1, 2, 3, 0, 4, 5, 6, 0], None);
    assert_bytes(&padded, &[slice([0..2, 0..3]), flatten()], &[0x21, 0x43, 0x65]);
}

#[test]
fn scales_follow_their_codes() {
    let bytes: Vec<u128> = (0..32).collect();
    let one_block = codes(DType::I8, &[32], &bytes, Some((&[32], &[2.0])));
    let doubled: Vec<f32> = bytes.iter().map(|&code| 2.0 * code as f32).collect();
    assert_scaled(&one_block, &[ViewOp::Reshape(vec![2, 16])], &doubled, &[2, 16], &[2.0]);
    let rows = codes(DType::I4, &[2, 32], &[1; 64], Some((&[1, 32], &[1.0, 2.0])));
    assert_scaled(&rows, &[transpose()], &[1.0, 2.0].repeat(32), &[32, 1], &[1.0, 2.0]);
    let small = codes(
        DType::I4,
        &[16],
        &[7, 0, 0, 0, 0, 0, 0, 0, 1, 2, 3, 0, 0, 0, 0, 0],
        Some((&[16], &[1.0])),
    );
    assert_scaled(&small, &[slice([8..])], &[1.0, 2.0, 3.0, 0.0, 0.0, 0.0, 0.0, 0.0], &[8], &[1.0]);
    let ones = codes(DType::I4, &[48], &[1; 48], Some((&[16], &[1.0, 2.0, 4.0])));
    assert_scaled(
        &ones,
        &[slice([24..])],
        &[[2.0; 8], [4.0; 8], [4.0; 8]].concat(),
        &[8],
        &[2.0, 4.0, 4.0],
    );
    let all = [[1.0; 16], [2.0; 16], [4.0; 16]].concat();
    assert_scaled(
        &ones,
        &[ViewOp::Reshape(vec![2, 24])],
        &all,
        &[1, 8],
        &[1.0, 1.0, 2.0, 2.0, 4.0, 4.0],
    );
    assert_scaled(&ones, &[ViewOp::Reshape(vec![6, 8])], &all, &[2, 8], &[1.0, 2.0, 4.0]);
}

#[cfg(feature = "cubecl")]
#[test]
fn rows_on_the_device_are_padded_with_zeros() {
    let words = |view: binsparse::GpuTensor, len: usize| {
        let bytes = crate::gpu()
            .client()
            .read_one(view.contiguous().unwrap().shards()[0].handle().clone())
            .unwrap();
        bytemuck::pod_collect_to_vec::<u8, u32>(&bytes[..4 * len])
    };
    let (column, expand) = (codes(DType::U4, &[2, 1], &[3, 5], None), ViewOp::Expand(vec![2, 11]));
    for view in [
        resident(&column, std::slice::from_ref(&expand)),
        resident(&column.view(&expand).unwrap(), &[]),
    ] {
        assert_eq!(words(view, 4), [0x3333_3333, 0x333, 0x5555_5555, 0x555]);
    }
    assert_eq!(
        words(resident(&counting(&[2, 8]), &[slice([0..2, 0..5])]), 2),
        [0x4_3210, 0xC_BA98]
    );
    assert_eq!(words(resident(&counting(&[2, 3]), &[transpose()]), 3), [0x30, 0x41, 0x52]);
}

#[cfg(feature = "cubecl")]
#[test]
fn views_on_the_device_share_their_buffers() {
    let tensor = resident(
        &codes(DType::I4, &[4, 32], &[1; 128], Some((&[1, 32], &[1.0, 2.0, 3.0, 4.0]))),
        &[],
    );
    let place = |handle: &binsparse::cubecl::server::Handle| handle.clone().binding().claim_key();
    let buffers = |view: binsparse::GpuTensor| {
        (
            place(view.shards()[0].handle()),
            place(view.shards()[0].operand_handle(Role::Scales).unwrap()),
        )
    };
    let (codes, scales) = buffers(tensor.clone());
    assert_eq!(buffers(tensor.reshape([8, 16]).unwrap().contiguous().unwrap()), (codes, scales));
    let moved =
        buffers(tensor.permute([1, 0]).unwrap().reshape([-1]).unwrap().contiguous().unwrap());
    assert!(moved.0 != codes && moved.1 == scales);
}

#[test]
fn every_bit_pattern_of_the_narrow_floats() -> Result<()> {
    let same = |a: f32, b: f32| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
    for dtype in
        [DType::F16, DType::BF16, DType::F8E4M3, DType::F8E5M2, DType::F8E8M0, DType::F4E2M1]
    {
        let all: Vec<u128> = (0..1 << dtype.bits()).collect();
        let (shape, bytes) =
            (vec![all.len() as u64], Buffer::from(oracle::pack(&all, dtype.bits())));
        let dense = |dtype, values: Buffer, scales: Option<_>| {
            let mut dense = Dense::new(shape.clone(), dtype, values);
            dense.formula = scales.map(Formula::scaled);
            Tensor::from_dense(dense)
        };
        let as_scales = Grid::new(&shape, &[1], dtype, bytes.clone());
        let mut roles = Vec::new();
        roles.extend(
            DType::SCALES
                .contains(&dtype)
                .then(|| dense(DType::I8, vec![1_u8; all.len()].into(), Some(as_scales))),
        );
        roles.extend(
            dtype.is_code().then(|| Ok(codes(dtype, &shape, &all, Some((&shape, &[1.0]))))),
        );
        for (role, device) in
            roles.iter().flat_map(|role| devices().into_iter().map(move |device| (role, device)))
        {
            let wide = role.as_ref().unwrap().astype(DType::F32)?.to_dense(&device)?;
            let wide: &[f32] = bytemuck::cast_slice(&wide.values);
            assert!(
                all.iter().all(|&bits| same(wide[bits as usize], oracle::value(dtype, bits))),
                "{dtype} on {device:?}"
            );
        }
        if dtype != DType::F8E8M0 {
            let back = dense(dtype, bytes, None)?
                .astype(DType::F32)?
                .astype(dtype)?
                .to_dense(&Default::default())?;
            let back = oracle::unpack(&back.values, dtype.bits(), all.len());
            assert!(all.iter().all(|&bits| same(
                oracle::value(dtype, back[bits as usize]),
                oracle::value(dtype, bits)
            )));
        }
    }
    Ok(())
}

#[test]
fn every_code_is_its_own_nearest() -> Result<()> {
    // The presets, which come after these, clamp or shift their codes.
    for (codes, device) in Codes::ALL
        .iter()
        .take_while(|&&codes| codes != Codes::Q4_0)
        .flat_map(|&codes| devices().into_iter().map(move |device| (codes, device)))
    {
        let (dtype, high) = (codes.dtype(), codes.range().1 as f32);
        let all: Vec<u128> = (0..1 << dtype.bits())
            .filter(|&bits| oracle::value(dtype, bits).abs() <= high)
            .collect();
        let values = ndarray::Array1::from_iter(all.iter().map(|&bits| oracle::value(dtype, bits)));
        let dense = Tensor::from_ndarray(values)?
            .quantize(Scheme::new(codes).with_one_scale().with_scale_type(DType::F8E8M0))?
            .to_dense(&device)?;
        assert_eq!(
            oracle::cells(&dense).as_slice().unwrap(),
            all.iter().map(|&bits| (bits, oracle::value(dtype, bits))).collect::<Vec<_>>(),
            "{codes}"
        );
    }
    Ok(())
}

#[test]
fn blocks_of_zeros_get_zero_codes_and_the_least_scale() -> Result<()> {
    let zeros = Tensor::from_coo([2, 8], [vec![0_u8, 0], vec![1, 2]], vec![0.0_f32, -0.0], None)?;
    for (&scale_type, device) in DType::SCALES
        .iter()
        .flat_map(|dtype| devices().into_iter().map(move |device| (dtype, device)))
    {
        for codes in [Codes::Q4S, Codes::E4M3] {
            let dense = zeros
                .quantize(Scheme::new(codes).with_block([4]).with_scale_type(scale_type))?
                .to_dense(&device)?;
            assert!(
                dense
                    .values
                    .iter()
                    .chain(&dense.operand(Role::Scales).unwrap().data[..])
                    .all(|&byte| byte == 0)
            );
        }
    }
    Ok(())
}

#[test]
fn values_that_are_not_finite_are_refused() -> Result<()> {
    for (value, device) in [f32::NAN, f32::NEG_INFINITY]
        .into_iter()
        .flat_map(|value| devices().into_iter().map(move |device| (value, device)))
    {
        let tensor = Tensor::from_coo([40], [vec![39_u8]], vec![value], None)?;
        assert!(
            tensor
                .quantize(Scheme::new(Codes::Q8S))?
                .to_dense(&device)
                .unwrap_err()
                .to_string()
                .contains("not finite")
        );
        tensor.slice([..39])?.quantize(Scheme::new(Codes::Q8S))?.to_dense(&device)?;
    }
    Ok(())
}

/// The elements of a wrapped buffer, on the host and on the device.
fn wrapped(words: &[u32], packing: &Packing) -> Result<Vec<u8>> {
    let host = Tensor::from_packed(words.to_vec(), packing, None)
        .and_then(|tensor| tensor.to_ndarray::<u8>());
    #[cfg(feature = "cubecl")]
    {
        let handle = crate::gpu().client().create_from_slice(bytemuck::cast_slice(words));
        let device = binsparse::GpuTensor::from_packed(&crate::gpu(), handle, packing, None);
        let device =
            device.and_then(|tensor| Tensor::from_dense(tensor.to_dense()?)?.to_ndarray::<u8>());
        assert_eq!(
            device.as_ref().map_err(ToString::to_string),
            host.as_ref().map_err(ToString::to_string)
        );
    }
    Ok(host?.into_iter().collect())
}

#[test]
fn a_callers_buffer_is_read_by_its_pitch_offset_and_axis() -> Result<()> {
    let words = [0x7654_3210, 0xFEDC_BA98];
    assert_eq!(
        wrapped(&words, &Packing::new(DType::U4, Unit::U32, [2, 1]))?,
        (0..16).collect::<Vec<_>>()
    );
    let pitched = Packing {
        offset: 1,
        padding: 1,
        ..Packing::new(DType::U4, Unit::U8, [2, 2]).with_strides([5, 1])
    };
    assert_eq!(wrapped(&words, &pitched)?, [2, 3, 4, 12, 13, 14]);
    let logical = pitched.logical()?;
    assert_eq!(
        (&logical.shape[..], &logical.strides[..], logical.offset),
        (&[2, 3][..], &[10, 1][..], 2)
    );
    assert_eq!(Packing::from_logical(DType::U4, Unit::U8, &logical)?, pitched);
    let down_columns = Packing { axis: 0, ..Packing::new(DType::U4, Unit::U8, [2, 2]) };
    assert_eq!(wrapped(&words, &down_columns)?, [0, 2, 1, 3, 4, 6, 5, 7]);

    let (rows, packing) = counting(&[2, 3]).to_dense(&Default::default())?.to_packed(Unit::U32)?;
    assert_eq!(
        (bytemuck::cast_slice(&rows), packing.shape, packing.padding),
        (&[0x210_u32, 0x543][..], vec![2, 1], 5)
    );
    Ok(())
}

#[test]
fn a_buffer_that_does_not_match_its_description_is_refused() {
    let compact = Packing::new(DType::I4, Unit::U32, [2, 1]);
    let scaled = |block: [u64; 2], shape: [u64; 2], scales: usize| {
        let grid = Grid {
            block: block.into(),
            shape: shape.into(),
            dtype: DType::F32,
            data: vec![1.0_f32; scales].into(),
        };
        Tensor::from_packed(vec![0_u32; 2], &compact, Some(Formula::scaled(grid)))
            .map(|_| Vec::new())
    };
    let errors = [
        wrapped(&[0], &compact),
        wrapped(&[0; 4], &Packing { strides: vec![2, 1], ..compact.clone() }),
        wrapped(&[0; 4], &compact.clone().with_strides([-1, 1])),
        wrapped(&[0; 4], &Packing { axis: 2, ..compact.clone() }),
        wrapped(&[0; 4], &Packing { padding: 8, ..compact.clone() }),
        scaled([1, 4], [2, 1], 2),
        scaled([1, 4], [2, 2], 3),
        scaled([0, 4], [2, 2], 4),
    ];
    insta::assert_snapshot!(errors.map(|result| result.unwrap_err().to_string()).join("\n"));
}
