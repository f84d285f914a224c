//! The encoder: any tensor, in any layout, is the same tensor.

use binsparse::{
    Codes, DType, Descriptor, Device, EncodeOptions, Error, Format, Level, Part, SaveOptions,
    Scheme, Stamp, Tensor, ViewOp,
};
use fastrand::Rng;
use ndarray::{ArrayD, array};
use serde_json::{Value, json};

use crate::{
    for_seeds, formulas,
    oracle::{self, Cell},
    random::{self, Kind, any_bits, pick},
    rules,
};

/// Random levels under random reshaping keys that give `shape`.
fn custom_layout(rng: &mut Rng, shape: &[u64]) -> Descriptor {
    let transpose = rng.bool().then(|| random::permutation(rng, shape.len()));
    let mut stored: Vec<u64> = match &transpose {
        Some(order) => order.iter().map(|&axis| shape[axis]).collect(),
        None => shape.into(),
    };
    let pad = |extent: &mut u64, rng: &mut Rng| {
        let (start, length) = (pick(rng, &[0, 0, 1, 2]), *extent);
        *extent += start + pick(rng, &[0, 0, 1, 3]);
        [start, start + length]
    };
    let slice = rng.bool().then(|| stored.iter_mut().map(|extent| pad(extent, rng)).collect());
    let combine_dims = rng.bool().then(|| {
        let mut split = |&extent: &u64| {
            let parts = rng.usize(1..=2);
            random::factors(rng, extent, parts)
        };
        let parts: Vec<Vec<u64>> = stored.iter().map(&mut split).collect();
        stored = parts.concat();
        let mut dims = random::permutation(rng, stored.len()).into_iter();
        let mut place = |&extent: &u64| dims.next().inspect(|&dim| stored[dim] = extent).unwrap();
        parts.iter().map(|parts| parts.iter().map(&mut place).collect()).collect()
    });
    let split_dims = rng.bool().then(|| random::cut(rng, &stored));
    if let Some(groups) = &split_dims {
        stored = groups.iter().map(|group| group.iter().product()).collect();
    }
    let mut layout =
        Descriptor::new(shape.into(), random::levels(rng, stored.len()), DType::F32, 0);
    (layout.storage_shape, layout.split_dims, layout.combine_dims) =
        (stored, split_dims, combine_dims);
    (layout.slice, layout.transpose) = (slice, transpose);
    layout
}

fn format(rng: &mut Rng, shape: &[u64]) -> Option<Format> {
    const NAMES: [&str; 8] = ["DMATR", "DMATC", "CSR", "CSC", "DCSR", "DCSC", "COOR", "COOC"];
    Some(match (rng.u32(..8), shape.len()) {
        (0, _) => return None,
        (1 | 2, 2) => Format::Named(pick(rng, &NAMES)),
        (3, 2) => Format::Bsr([rng.u64(1..9), rng.u64(1..9)]),
        (1, rank @ 2..) => {
            Format::Gcxs(random::permutation(rng, rank)[..rng.usize(1..rank)].into())
        }
        _ => Format::Like(custom_layout(rng, shape).into()),
    })
}

fn viewed(rng: &mut Rng, kind: Kind) -> (Tensor, ArrayD<Cell>) {
    let (tensor, mut expected) = random::tensor(rng, kind);
    let most = pick(rng, &[0, 1, 3]);
    let ops = random::ops(rng, &mut expected, most);
    (ops.iter().fold(tensor, |view, op| view.view(op).unwrap()), expected)
}

fn encoded(tensor: &Tensor, options: &EncodeOptions) -> Tensor {
    let encoded = tensor.encode(options).unwrap_or_else(|error| panic!("{error} for {options:?}"));
    assert_sound(tensor, options, &encoded);
    encoded
}

/// The arrays follow the rules, and a file gets the same ones however little memory its writing has.
pub fn assert_sound(tensor: &Tensor, options: &EncodeOptions, encoded: &Tensor) {
    let arrays = |tensor: &Tensor| {
        let all = tensor.arrays().unwrap().into_iter();
        Vec::from_iter(all.map(|array| (array.name, array.dtype, array.data.to_vec())))
    };
    let part =
        |(name, dtype, data): (_, _, Vec<u8>)| (name, Part::new(dtype, data.into()).unwrap());
    let parts = arrays(encoded).into_iter().map(part);
    Tensor::from_parts(encoded.descriptor().clone(), parts).unwrap().validate().unwrap();

    let (folder, is_sparse) = (tempfile::tempdir().unwrap(), encoded.descriptor().tail_start() > 0);
    let memory = [64, 1000, 20_000][encoded.descriptor().stored_values as usize % 3];
    let mut saving = SaveOptions::new().with_memory(memory);
    (saving.format, saving.drop_zeros) = (options.format.clone(), options.drop_zeros && is_sparse);
    let path = folder.path().join("bands.npz");
    if options.format.is_some() || !options.drop_zeros {
        tensor.save(&path, &saving).unwrap();
        let saved = binsparse::open(&path).unwrap();
        let context =
            format!("{} to {}", tensor.descriptor().to_json(), encoded.descriptor().to_json());
        assert_eq!(saved.descriptor().quantization, encoded.descriptor().quantization, "{context}");
        assert!(arrays(&saved) == arrays(encoded), "{context}");
        assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    }
}

fn cells(tensor: &Tensor) -> ArrayD<(u128, f32)> {
    oracle::cells(&tensor.to_dense(&Device::Cpu).unwrap())
}

/// Whether two elements are equal as numbers, where NaN equals NaN.
fn equal(dtype: DType, a: u128, b: u128) -> bool {
    let parts = |bits: u128| match dtype {
        DType::F64 => vec![f64::from_bits(bits as u64)],
        DType::C128 => vec![f64::from_bits(bits as u64), f64::from_bits((bits >> 64) as u64)],
        DType::C64 => [bits, bits >> 32].map(|bits| f32::from_bits(bits as u32).into()).into(),
        _ => vec![oracle::value(dtype, bits).into()],
    };
    let is_float =
        !(dtype.is_signed_integer() || dtype.is_unsigned_integer() || dtype == DType::Bool);
    a == b
        || is_float
            && parts(a).into_iter().zip(parts(b)).all(|(a, b)| a == b || a.is_nan() && b.is_nan())
}

/// Which elements the levels store, or mirror.
fn pattern(tensor: &Tensor) -> ArrayD<bool> {
    let mut descriptor = tensor.descriptor().clone();
    (descriptor.value_type, descriptor.iso) = (DType::Bool, true);
    (descriptor.fill, descriptor.quantization) = (None, None);
    descriptor.structure.iter_mut().for_each(|one| one.symmetry = binsparse::Symmetry::Symmetric);
    let indices = tensor.arrays().unwrap().into_iter().take(descriptor.index_types.len());
    let parts =
        indices.map(|array| (array.name, binsparse::Part::new(array.dtype, array.data).unwrap()));
    let parts = parts.chain([("values".into(), vec![true].into())]);
    Tensor::from_parts(descriptor, parts).unwrap().to_ndarray().unwrap()
}

#[test]
fn plain_values_and_their_pattern_survive_any_layout() {
    for_seeds(2500, |rng| {
        let dtype =
            Some(pick(rng, DType::ALL)).filter(|dtype| dtype.is_value()).unwrap_or(DType::F32);
        let value = |rng: &mut Rng| if rng.u32(..6) == 0 { 0 } else { any_bits(rng, dtype) };
        let (tensor, expected) = viewed(rng, Kind { dtype, quantized: false, value: &value });
        let options =
            EncodeOptions::from(format(rng, tensor.shape())).with_drop_zeros(rng.u32(..4) == 0);
        let result = encoded(&tensor, &options);
        let (source, target) = (tensor.descriptor(), result.descriptor());
        let context = format!("{} to {}", source.to_json(), target.to_json());
        let drops = options.drop_zeros || source.tail_start() == 0;
        let fill = tensor.arrays().unwrap().into_iter().find(|array| array.name == "fill_value");
        let fill = fill.map_or(0, |fill| oracle::unpack(&fill.data, dtype.bits(), 1)[0]);
        let fill = if dtype == DType::Bool { fill.min(1) } else { fill };
        let (found, stored) = (cells(&result), pattern(&result));
        let lists_elements = matches!(target.levels.last(), Some(Level::Sparse(_)));
        assert_eq!(found.shape(), expected.shape(), "{context}");
        for ((&(bits, _), cell), &stored) in found.iter().zip(&expected).zip(&stored) {
            // The mirror of a zero that was left out is the fill, whatever sign it had.
            if drops && !stored && target.structure.is_some() && cell.bits.count_ones() <= 2 {
                continue;
            }
            let equals_fill = equal(dtype, cell.bits, fill);
            assert!(bits == cell.bits || drops && equals_fill && bits == fill, "{context}");
            let wanted = cell.stored && !(drops && equals_fill);
            let exact = lists_elements && !(drops && target.structure.is_some());
            assert!(stored == wanted || stored && !exact, "{context}");
        }
    });
}

#[test]
fn codes_and_their_values_survive_any_layout() {
    for_seeds(800, |rng| {
        let dtype = formulas::code_type(rng);
        let (tensor, mut expected) =
            viewed(rng, Kind { dtype, quantized: true, value: &|rng| any_bits(rng, dtype) });
        let options = EncodeOptions::from(format(rng, tensor.shape())).with_drop_zeros(rng.bool());
        let result = match tensor.encode(&options) {
            Err(error) if formulas::lacks_blank(&tensor, &error) => return,
            result => result.unwrap(),
        };
        assert_sound(&tensor, &options, &result);
        let types =
            |tensor: &Tensor| tensor.formula().unwrap().unwrap().map(|_, operand| operand.dtype);
        assert_eq!((result.element_type(), types(&result)), (dtype, types(&tensor)));

        // A zero that was left out loses its code and its sign.
        let drops = options.drop_zeros || tensor.descriptor().tail_start() == 0;
        for (cell, &stored) in expected.iter_mut().zip(&pattern(&result)) {
            assert!(stored || !cell.stored || drops && cell.value == 0.0);
            *cell = if stored { *cell } else { Cell { stored, value: 0.0, ..*cell } };
        }
        let context =
            format!("{} to {}", tensor.descriptor().to_json(), result.descriptor().to_json());
        let values = result.to_ndarray::<f32>().unwrap().mapv(oracle::canonical);
        assert!(values == expected.mapv(|cell| oracle::canonical(cell.value)), "{context}");
        match result.to_dense(&Device::Cpu) {
            Err(error) if formulas::lacks_blank(&result, &error) => {}
            dense => formulas::assert_codes(&dense.unwrap(), &expected, &context),
        }
    });
}

#[test]
fn quantized_values_do_not_depend_on_the_layout() {
    let refused = std::cell::Cell::new(0);
    for_seeds(600, |rng| {
        let value = |rng: &mut Rng| (rng.i32(-4096..4096) as f32 / 512.0).to_bits().into();
        let (tensor, mut input) =
            viewed(rng, Kind { dtype: DType::F32, quantized: false, value: &value });
        let (codes, scale_type) = rules::choose(rng);
        let mut scheme = Scheme::new(codes).with_scale_type(scale_type).with_one_scale();
        if rng.u32(..4) > 0 {
            scheme = scheme.with_block(Vec::from_iter(
                tensor.shape().iter().map(|_| pick(rng, &[1, 2, 3, 8])),
            ));
        }
        let most = pick(rng, &[0, 0, 1]);
        let ops = random::ops(rng, &mut input, most);
        let quantized =
            ops.iter().fold(tensor.quantize(scheme).unwrap(), |view, op| view.view(op).unwrap());
        let options = EncodeOptions::from(format(rng, quantized.shape()));
        let result = match quantized.encode(&options).map_err(|error| error.to_string()) {
            Err(error)
                if tensor.descriptor().fill.is_some() && error.contains("the fill is not 0") =>
            {
                return;
            }
            Err(error) if error.contains("a scale of its own") => {
                return refused.set(refused.get() + 1);
            }
            result => result.unwrap(),
        };
        assert_sound(&quantized, &options, &result);
        let (found, dense) =
            (result.to_ndarray::<f32>().unwrap(), quantized.to_ndarray::<f32>().unwrap());
        assert_eq!(found.shape(), dense.shape());
        for (((found, dense), cell), stored) in
            found.iter().zip(&dense).zip(&input).zip(&pattern(&result))
        {
            // With an offset, a zero that is stored is only near 0.
            assert!(
                if *stored { found == dense } else { f32::from_bits(cell.bits as u32) == 0.0 },
                "{found} for {dense}"
            );
        }
    });
    assert!(refused.get() < 300, "{} cases tested too little", refused.get());
}

fn to(tensor: &Tensor, format: &str) -> Tensor {
    encoded(tensor, &format.parse::<Format>().unwrap().into())
}

fn array<T: bytemuck::Pod>(tensor: &Tensor, name: &str) -> Vec<T> {
    let found = tensor.arrays().unwrap().into_iter().find(|array| array.name == name);
    bytemuck::pod_collect_to_vec(&found.unwrap().data)
}

/// A COO matrix with these keys beside the required ones.
fn coo(side: u64, keys: Value, dtype: &str, arrays: Value) -> Tensor {
    let mut file = json!({
        "binsparse": {
            "version": "0.1.0", "format": "COO", "shape": [side, side],
            "number_of_stored_values": arrays["indices_0"].as_array().unwrap().len(),
            "data_types": {"indices_0": "uint8", "indices_1": "uint8", "values": dtype},
        },
        "author": {"name": "Zoë"},
        "arrays": arrays,
    });
    file["binsparse"].as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    if keys["fill"] == true {
        file["binsparse"]["data_types"]["fill_value"] = dtype.into();
    }
    Tensor::from_json(&file.to_string()).unwrap()
}

fn through_file(tensor: &Tensor, name: &str) -> binsparse::Result<Tensor> {
    let folder = tempfile::tempdir().unwrap();
    tensor.save(folder.path().join(name), &Default::default())?;
    let read = binsparse::open(folder.path().join(name))?;
    let parts = read.arrays()?.into_iter();
    let parts =
        parts.map(|array| (array.name, binsparse::Part::new(array.dtype, array.data).unwrap()));
    Tensor::from_parts(read.descriptor().clone(), parts)
}

const FILES: [&str; 7] = ["a.h5", "a.npz", "a.zarr", "a.bspnpy", "a.json", "a.mtx", "a.mtx.gz"];

#[test]
fn round_trips_keep_zeros_nan_structure_and_the_users_keys() {
    let arrays = json!({"indices_0": [0, 1, 2, 2], "indices_1": [0, 0, 1, 2], "values": [0.0, -0.0, "NaN", 4.5]});
    let source = coo(3, json!({"structure": "symmetric_lower"}), "float64", arrays);
    for name in FILES {
        for format in ["CSR", "CSC", "DCSR", "DCSC", "COOC"] {
            let back = to(&through_file(&to(&source, format), name).unwrap(), "COO");
            assert_eq!(
                array::<u64>(&back, "values"),
                array::<u64>(&source, "values"),
                "{name} {format}"
            );
            assert_eq!(back.descriptor().structure, source.descriptor().structure);
            assert_eq!(back.descriptor().user_keys, source.descriptor().user_keys);
        }
    }
}

#[test]
fn the_fill_fills_blocks_but_not_padding_and_no_matrix_market_file_holds_it() {
    let arrays = json!({"indices_0": [1], "indices_1": [2], "values": [2], "fill_value": [7]});
    let blocks = to(&coo(3, json!({"fill": true}), "int32", arrays), "bsr:2x2");
    assert_eq!(array::<i32>(&blocks, "values"), [7, 0, 2, 0]);
    for name in FILES {
        match through_file(&blocks, name) {
            Err(error) => {
                assert!(name.contains("mtx") && error.to_string().contains("fill value 7"))
            }
            Ok(back) => assert_eq!(
                back.to_ndarray::<i32>().unwrap(),
                array![[7, 7, 7], [7, 7, 2], [7, 7, 7]].into_dyn()
            ),
        }
    }
}

#[test]
fn iso_and_structure_stay_where_they_can() {
    let arrays = json!({"indices_0": [1, 3], "indices_1": [0, 1], "values": [5]});
    let source = coo(4, json!({"structure": "skew_symmetric_lower"}), "iso[int16]", arrays);
    let kept = |tensor: Tensor| (tensor.descriptor().iso, tensor.descriptor().structure.is_some());
    assert_eq!(kept(to(&source, "CSC")), (true, true));
    assert_eq!(kept(to(&source.permute([1, 0]).unwrap(), "CSR")), (true, true));
    assert_eq!(kept(to(&source, "bsr:2x2")), (false, true));
    assert_eq!(kept(to(&source.slice([0..3, 0..4]).unwrap(), "CSR")), (false, false));
    assert_eq!(kept(to(&source.astype(DType::F32).unwrap(), "CSR")), (false, false));
}

#[test]
fn index_types_are_kept_where_they_fit() {
    let source =
        coo(200, json!({}), "int8", json!({"indices_0": [199], "indices_1": [3], "values": [1]}));
    let types = |tensor: Tensor| {
        Vec::from_iter(tensor.descriptor().index_types.iter().map(|(_, dtype)| *dtype))
    };
    assert_eq!(types(to(&source, "CSC")), [DType::U8; 2]);
    assert_eq!(types(to(&source.reshape([-1]).unwrap(), "CVEC")), [DType::I32]);
}

#[test]
fn views_keep_the_kind_of_layout() {
    let dense = Tensor::from_ndarray(ArrayD::from_elem(vec![6, 8], 1_u8)).unwrap();
    let after = |tensor: &Tensor, op| {
        encoded(&tensor.view(&op).unwrap(), &Default::default()).descriptor().clone()
    };
    let (turn, blocks) = (ViewOp::Permute(vec![1, 0]), to(&dense, "bsr:3x4"));
    assert_eq!(after(&to(&dense, "CSR"), turn.clone()).format, Some("CSR"));
    assert_eq!(after(&blocks, turn).storage_shape, [2, 2, 4, 3]);
    assert_eq!(
        after(&blocks, ViewOp::Slice(vec![(0..4).into()])).slice,
        Some(vec![[0, 4], [0, 8]])
    );
    assert_eq!(after(&blocks, ViewOp::Reshape(vec![2, 3, 8])).levels, [Level::Sparse(3)]);
    let gcxs = to(&dense.reshape([2, 3, 8]).unwrap(), "gcxs:2,0");
    assert_eq!(
        after(&gcxs, ViewOp::Permute(vec![2, 1, 0])).split_dims,
        Some(vec![vec![2, 8], vec![3]])
    );
    let shared = |tensor: &Tensor| tensor.arrays().unwrap()[2].data.as_ptr();
    assert_eq!(shared(&to(&blocks, "bsr:3x4")), shared(&blocks));
}

#[test]
fn scale_blocks_stay_coarse() {
    let values = ArrayD::from_shape_fn(vec![32, 64], |index| (index[0] * 64 + index[1]) as f32);
    let quantize = |scheme| {
        to(&Tensor::from_ndarray(values.clone()).unwrap().quantize(scheme).unwrap(), "bsr:16x16")
    };
    let block = |tensor: Tensor| {
        tensor
            .descriptor()
            .quantization
            .clone()
            .unwrap()
            .get(binsparse::Role::Scales)
            .unwrap()
            .block
            .clone()
    };
    let rows = quantize(Scheme::new(Codes::Q4S).with_block([8]));
    assert_eq!(block(to(&rows, "bsr:4x32")), Some(vec![1, 1, 1, 8]));
    assert_eq!(block(to(&rows.permute([1, 0]).unwrap(), "bsr:5x5")), Some(vec![1, 1, 1, 1]));
    assert_eq!(block(to(&rows, "DMATC")), Some(vec![8, 1]));
    assert_eq!(block(to(&quantize(Scheme::new(Codes::Q4S).with_one_scale()), "CSR")), None);
}

#[test]
fn large_inputs_are_sorted_in_parallel() {
    let (mut rng, len) = (Rng::with_seed(1), 300_000);
    for side in [1500_u64, 10_000_000, 1 << 40] {
        let mut column = || Vec::from_iter((0..len).map(|_| rng.u64(..side) >> rng.u32(..3)));
        let values = Vec::from_iter((1..=len).map(|k| k as f32));
        let source = Tensor::from_coo([side, side], [column(), column()], values, None).unwrap();
        let formats = ["DCSC", "COOC", "CSC", "bsr:3x2"];
        for format in &formats[..if side < 1 << 40 { 4 } else { 2 }] {
            let options = EncodeOptions::from(Format::Named("COOR")).with_drop_zeros(true);
            let back = encoded(&to(&source, format), &options);
            for name in ["indices_0", "indices_1", "values"] {
                assert!(
                    array::<u32>(&back, name) == array::<u32>(&source, name),
                    "{side} {format}"
                );
            }
        }
    }
}

#[test]
fn what_is_too_large_is_refused_at_once() {
    let side = 1_u64 << 40;
    let source =
        Tensor::from_coo([side; 3], [0, 1, 2].map(|k| vec![side - 1 - k]), vec![1_u8], None)
            .unwrap();
    let turned = encoded(&source.permute([2, 0, 1]).unwrap(), &Default::default());
    assert_eq!(array::<u64>(&turned, "indices_0"), [side - 3]);
    let matrix = Tensor::from_coo([side; 2], [vec![1_u64], vec![2]], vec![1_u8], None).unwrap();
    let broadcast = matrix.expand([1_u64 << 50, 1 << 40, 1 << 40]).unwrap();
    let cases = [
        (&source, "gcxs:0"),
        (&matrix, "CSR"),
        (&matrix, "DMAT"),
        (&matrix, "bsr:1099511627776x99999"),
    ];
    let errors =
        cases.map(|(tensor, format)| tensor.encode(&format.parse::<Format>().unwrap().into()));
    for result in errors.into_iter().chain([broadcast.encode(&Default::default())]) {
        assert!(matches!(result, Err(Error::TooLarge(_))), "{result:?}");
    }
}

#[test]
fn broken_indices_are_repaired_only_on_request() {
    let arrays = json!({"indices_0": [1, 0, 1], "indices_1": [1, 0, 1], "values": [1, 2, 4]});
    let broken = coo(2, json!({}), "int8", arrays);
    assert!(through_file(&broken, "a.h5").unwrap_err().to_string().contains("repair"));
    assert_eq!(
        array::<i8>(&through_file(&broken.repaired().unwrap(), "a.h5").unwrap(), "values"),
        [2, 5]
    );
}

#[test]
fn only_plain_files_get_the_short_stamp() {
    let folder = tempfile::tempdir().unwrap();
    let (path, options) =
        (folder.path().join("a.json"), SaveOptions::new().with_stamp(Stamp::Short));
    let source = Tensor::from_ndarray(array![[1_u8, 0], [0, 2]]).unwrap();
    to(&source, "CSR").save(&path, &options).unwrap();
    assert!(to(&source, "bsr:2x2").save(&path, &options).is_err());
    let written: Value = std::fs::read_to_string(path).unwrap().parse().unwrap();
    assert_eq!(
        (&written["binsparse"]["version"], &written["binsparse"]["format"]),
        (&json!("0.1"), &json!("CSR"))
    );
}

#[test]
fn any_view_has_a_pattern() {
    for_seeds(60, |rng| {
        let (tensor, _) =
            viewed(rng, Kind { dtype: DType::U8, quantized: false, value: &|rng| rng.u128(..3) });
        let pattern = tensor.pattern().unwrap();
        assert_eq!(pattern.cells.len(), pattern.rows * pattern.columns);
        assert!([pattern.rows, pattern.columns].iter().all(|side| (1..=1024).contains(side)));
    });
}
