use std::{collections::BTreeMap, fs};

use proptest::prelude::*;
use serde_json::json;
use tempfile::tempdir;

use super::*;
use crate::{
    DType, Descriptor, Level, Quantization, Symmetry,
    format::array::MemoryArray,
    io::tests::{elements, npy_bytes, open, refused, write_npz},
    storage::Contents,
};
use crate::{
    Part,
    storage::import::{integer, parts, repair},
};

fn from_bytes(bytes: impl AsRef<[u8]>) -> Result<Contents> {
    let directory = tempdir().unwrap();
    let path = directory.path().join("input");
    fs::write(&path, bytes).unwrap();
    open(&path, None)
}

fn from_npz(members: &[(&str, Vec<u8>)]) -> Result<Contents> {
    let directory = tempdir().unwrap();
    let path = directory.path().join("input");
    write_npz(&path, members);
    open(&path, None)
}

fn list(entries: &[i64]) -> Vec<u8> {
    npy_bytes("<i8", false, &[entries.len() as u64], entries)
}

fn scipy(format: &str, shape: &[i64], rest: &[(&str, Vec<u8>)]) -> Result<Contents> {
    let format = npy_bytes("|S3", false, &[], format.as_bytes());
    from_npz(&[&[("format", format), ("shape", list(shape))], rest].concat())
}

fn market(kind: &str, body: &str) -> Result<Contents> {
    from_bytes(format!("%%MatrixMarket matrix {kind}\n{body}"))
}

fn integers(contents: &Contents, name: &str) -> Vec<i64> {
    let array = &contents.arrays[name];
    let bytes = array.read(0..array.len()).unwrap();
    (0..array.len() as usize).map(|k| integer(&bytes, array.dtype(), k) as i64).collect()
}

/// All the arrays, in level order.
fn arrays(contents: &Contents) -> Vec<Vec<i64>> {
    contents.descriptor.array_types().iter().map(|(name, _)| integers(contents, name)).collect()
}

#[test]
fn unsorted_blocks_are_sorted_in_either_memory_order() {
    for (fortran, data) in [(false, [0i64, 1, 0, 0, 0, 0, 2, 0]), (true, [0, 0, 0, 2, 1, 0, 0, 0])]
    {
        let data = ("data", npy_bytes("<i8", fortran, &[2, 2, 2], &data));
        let read =
            scipy("bsr", &[2, 4], &[("indptr", list(&[0, 2])), ("indices", list(&[1, 0])), data]);
        assert_eq!(arrays(&read.unwrap()), [&[0, 2][..], &[0, 1], &[0, 0, 2, 0, 0, 1, 0, 0]]);
    }
}

#[test]
fn pointers_count_block_rows_and_sorted_values_stay_unread() {
    let data = ("data", npy_bytes("<i8", false, &[1, 2, 3], &[1i64, 2, 3, 4, 5, 6]));
    let read =
        scipy("bsr", &[2, 6], &[("indptr", list(&[0, 1])), ("indices", list(&[1])), data]).unwrap();
    assert_eq!(read.descriptor.storage_shape, [1, 2, 2, 3]);
    assert_eq!(read.descriptor.combine_dims, Some(vec![vec![0, 2], vec![1, 3]]));
    assert!(read.arrays["values"].in_memory().is_none());
    assert_eq!(integers(&read, "values"), [1, 2, 3, 4, 5, 6]);
}

#[test]
fn gcxs_keeps_its_axes_and_fill_without_a_format() {
    let read = from_npz(&[
        ("shape", list(&[2, 3, 4])),
        ("compressed_axes", list(&[1])),
        ("indptr", list(&[0, 0, 1, 1])),
        ("indices", list(&[7])),
        ("data", list(&[5])),
        ("fill_value", npy_bytes("<i8", false, &[], &[7i64])),
    ]);
    let Contents { descriptor, .. } = read.as_ref().unwrap();
    assert_eq!(descriptor.split_dims, Some(vec![vec![3], vec![2, 4]]));
    assert_eq!(descriptor.transpose, Some(vec![1, 0, 2]));
    assert_eq!(integers(&read.unwrap(), "fill_value"), [7]);
}

#[test]
fn broken_pointers_and_indices_are_errors() {
    let csr = |pointers: &[i64], indices: &[i64]| {
        let rest =
            [("indptr", list(pointers)), ("indices", list(indices)), ("data", list(indices))];
        scipy("csr", &[pointers.len() as i64 - 1, 1000], &rest)
    };
    refused(csr(&[0, 1, 2], &[1001, 555]), "indices_1[0]");
    refused(csr(&[0, 2], &[3, -1]), "indices_1[1]");
    refused(csr(&[0, 1], &[0, 1]), "pointers-end");
    refused(csr(&[0, 3, 1, 3], &[0, 1, 2]), "pointers-order");
    refused(csr(&[0, -1, 1], &[0]), "pointers-order");
    refused(csr(&[1, 1], &[0]), "pointers-start");
    refused(scipy("csr", &[1, 1], &[("data", list(&[]))]), "indptr");
    refused(scipy("lil", &[1, 1], &[("data", list(&[]))]), "lil");
}

#[test]
fn diagonals_lose_their_padding() {
    let data = npy_bytes("<i8", false, &[2, 3], &[1i64, 2, 3, 4, 5, 6]);
    let read = scipy("dia", &[2, 3], &[("offsets", list(&[1, -1])), ("data", data)]);
    assert_eq!(arrays(&read.unwrap()), [[0, 1, 1], [1, 0, 2], [2, 4, 3]]);
}

#[test]
fn npy_is_read_in_any_order() {
    let read = from_bytes(npy_bytes(">i2", true, &[1, 2, 1], &[1u8, 0, 0, 2])).unwrap();
    assert_eq!(read.descriptor.transpose, Some(vec![2, 1, 0]));
    assert_eq!(integers(&read, "values"), [256, 2]);
    refused(from_bytes(npy_bytes("<f8", false, &[1 << 62, 1 << 62], &[0u8])), "do not fit");
    refused(from_bytes(npy_bytes("|u1", false, &[1], &[0u8; 2])), "do not fit");
    refused(from_bytes(npy_bytes("|O", false, &[1], &[0u8])), "container-array");
}

#[test]
fn npy_from_python_2_is_read() {
    let header = b"{'descr': '|u1', 'fortran_order': False, 'shape': (1L, 2L), }\n";
    let read =
        from_bytes([b"\x93NUMPY\x01\0", &[header.len() as u8, 0][..], header, &[5, 6]].concat());
    let read = read.unwrap();
    assert_eq!((&read.descriptor.shape, integers(&read, "values")), (&vec![1, 2], vec![5, 6]));
}

#[test]
fn repair_moves_scales_with_packed_codes_and_expands_iso() {
    let indices = |indices: Vec<u64>| vec![Part::from(indices)];
    let levels = vec![Level::Sparse(1), Level::Dense(1)];
    let codes = Part::new(DType::I4, vec![0x21u8, 0x43, 0x65].into()).unwrap();
    let plain = Descriptor::new(vec![4, 3], levels, DType::I4, 6);
    let mut contents = parts::assemble(plain, indices(vec![3, 1]), codes, None).unwrap();
    contents.descriptor.quantization =
        Some(Quantization::scaled(crate::Operand { block: Some(vec![1, 3]), dtype: DType::F32 }));
    contents.arrays.insert("scales".into(), MemoryArray::shared(DType::F32, vec![1f32, 2.0]));
    let repaired = repair(&contents).unwrap();
    assert_eq!(elements::<u8>(&repaired, "values").unwrap(), [0x54, 0x16, 0x32]);
    assert_eq!(elements::<f32>(&repaired, "scales").unwrap(), [2.0, 1.0]);

    let iso =
        Descriptor { iso: true, ..Descriptor::named("CVEC", vec![4], DType::I64, 3).unwrap() };
    let contents = parts::assemble(iso, indices(vec![2, 0, 2]), vec![5i64].into(), None).unwrap();
    assert_eq!(arrays(&repair(&contents).unwrap()), [[0, 2], [5, 10]]);
}

/// Each stored coordinate and its value, in stored order.
fn walk(contents: &Contents) -> Vec<(Vec<i64>, i64)> {
    let (mut places, mut dim) = (vec![Vec::new()], 0);
    for &level in &contents.descriptor.levels {
        let (extent, mut next) = (contents.descriptor.storage_shape[dim] as i64, Vec::new());
        let all = |name: &str, dim| integers(contents, &format!("{name}{dim}"));
        for (parent, place) in places.iter().enumerate() {
            let Level::Sparse(rank) = level else {
                next.extend((0..extent).map(|k| [&place[..], &[k]].concat()));
                continue;
            };
            let columns: Vec<_> = (dim..dim + rank).map(|dim| all("indices_", dim)).collect();
            let bounds =
                if dim == 0 { vec![0, columns[0].len() as i64] } else { all("pointers_to_", dim) };
            for k in bounds[parent] as usize..bounds[parent + 1] as usize {
                next.push(place.iter().copied().chain(columns.iter().map(|c| c[k])).collect());
            }
        }
        (places, dim) = (next, dim + level.rank());
    }
    places.into_iter().zip(integers(contents, "values")).collect()
}

fn assert_repairs(contents: &Contents) {
    let mut expected = BTreeMap::new();
    walk(contents)
        .into_iter()
        .for_each(|(place, value)| *expected.entry(place).or_default() += value);
    let repaired = repair(contents).unwrap();
    repaired.descriptor.check(&repaired.arrays).unwrap();
    assert!(walk(&repaired) == Vec::from_iter(expected));
}

proptest! {
    #[test]
    fn repair_equals_summing_by_coordinate(
        kinds in prop::collection::vec(0..3usize, 1..5),
        extent in prop_oneof![Just(3u64), Just(1 << 40)],
        random in prop::collection::vec(0..6u64, 97),
    ) {
        let mut random = random.into_iter().cycle();
        let mut draw = |below: u64| random.next().unwrap() % below;
        let (mut shape, mut levels, mut indices, mut count) = (vec![], vec![], vec![], 1);
        for rank in kinds {
            if rank == 0 {
                shape.push(2);
                levels.push(Level::Dense(1));
                count *= 2;
                continue;
            }
            let mut pointers = vec![0];
            (0..count).for_each(|k| pointers.push(pointers[k as usize] + draw(5)));
            count = pointers[count as usize];
            indices.extend((!shape.is_empty()).then(|| Part::from(pointers)));
            for _ in 0..rank {
                indices.push(Vec::from_iter((0..count).map(|_| draw(3) * (extent / 3))).into());
                shape.push(extent);
            }
            levels.push(Level::Sparse(rank));
        }
        let descriptor = Descriptor::new(shape, levels, DType::I64, count);
        let values = Vec::from_iter(1..=count as i64).into();
        assert_repairs(&parts::assemble(descriptor, indices, values, None).unwrap());
    }
}

#[test]
fn one_fall_is_found_wherever_it_lies_in_many_entries() {
    for fall in [1, 2047, 2048, 2049, 39_999] {
        let mut indices: Vec<u32> = (0..40_000).collect();
        indices.swap(fall - 1, fall);
        let descriptor = Descriptor::named("CVEC", vec![1 << 30], DType::U32, 40_000).unwrap();
        let indices = Part::from(indices);
        assert_repairs(&parts::assemble(descriptor, vec![indices.clone()], indices, None).unwrap());
    }
}

#[test]
fn market_symmetry_keeps_one_triangle_and_one_diagonal() {
    let read = market("coordinate integer symmetric", "2 2 2\n1 1 5\n2 1 3\n").unwrap();
    assert_eq!(arrays(&read), [[0, 1], [0, 0], [5, 3]]);
    assert_eq!(read.descriptor.structure.unwrap().symmetry, Symmetry::Symmetric);
    let read = market("coordinate integer skew-symmetric", "2 2 1\n1 2 3\n").unwrap();
    assert_eq!(arrays(&read), [[1], [0], [-3]]);
    let read = market("array integer skew-symmetric", "3 3\n1\n2\n3\n").unwrap();
    assert_eq!(read.descriptor.format, Some("DMATC"));
    assert_eq!(integers(&read, "values"), [0, 1, 2, 0, 0, 3, 0, 0, 0]);
}

#[test]
fn market_as_people_save_it_equals_a_clean_file() {
    let text = "\u{feff}%%matrixmarket MATRIX Coordinate Real General \r\n\r\n% note\r\n 2\t3 3\r\n\r\n\
                +2 1\t+1.5D+00 \r\n% more\r\n1 3 -.5e1\r\n1 3 1.";
    let read = from_bytes(text).unwrap();
    assert_eq!([integers(&read, "indices_0"), integers(&read, "indices_1")], [[0, 1], [2, 0]]);
    assert_eq!(elements::<f64>(&read, "values").unwrap(), [-4.0, 1.5]);
    assert_eq!(read.descriptor.user_keys["comment"], "% note");
    let by_column = market("coordinate pattern general", "2 2 2\n2 1\n1 2\n").unwrap();
    assert_eq!((by_column.descriptor.format, by_column.descriptor.iso), (Some("COOC"), true));
}

#[test]
fn market_faults_name_their_line() {
    let integer = |body: &str| market("coordinate integer general", body);
    for line in ["0 1 1", "1 3 1", "1 1", "1 1 1.5", "1 1 1 1", "1 1 9223372036854775808"] {
        refused(integer(&format!("2 2 2\n\n1 1 1\n{line}\n")), "line 5");
    }
    refused(integer(&format!("2 2 99999\n{}x\n", "1 1 1\n".repeat(99_998))), "line 100001");
    refused(integer("2 2 1\n1 1 1\n2 2 2\n"), "more than its 1 entries");
    refused(integer("2 2 999999999999999\n1 1 1\n"), "ends after 1 of");
    refused(integer(&format!("2 2 1\n{}", "\n".repeat(1 << 20))), "error[limit]");
    refused(integer(&"%\n".repeat(2 << 20)), "error[limit]");
    refused(market("array real symmetric", "2 3\n"), "square");
    refused(integer("2 2 1\r1 1 1\r"), "carriage return");
    refused(market("coordinate real", "1 1 0\n"), "line 1");
}

#[test]
fn market_round_trips_exactly() {
    let directory = tempdir().unwrap();
    let special = [-0.0, f64::INFINITY, f64::NAN, 5e-324, f64::from(0.1f32)];
    let values: Vec<_> =
        special.into_iter().chain((5..200_000).map(|k| 1.0 / f64::from(k))).collect();
    let coords = || Vec::from_iter(0..200_000i32).into();
    let mut sparse =
        parts::coo(&[200_000; 2], vec![coords(), coords()], values.clone().into(), None).unwrap();
    sparse
        .descriptor
        .user_keys
        .extend([("comment".into(), json!("%a\n% b")), ("k".into(), json!([1]))]);
    let dense = parts::dense(&[400, 500], values.into(), true).unwrap();
    let hermitian = market("array complex hermitian", "2 2\n1 0\n2 3\n4 0\n").unwrap();
    for (contents, name) in [(&sparse, "a.mtx.gz"), (&dense, "a.mtx"), (&hermitian, "b.mtx")] {
        let path = directory.path().join(name);
        mtx::write(&path, contents).unwrap();
        let read = open(&path, None).unwrap();
        assert_eq!(read.descriptor.to_json(), contents.descriptor.to_json());
        for name in contents.arrays.keys() {
            assert!(
                elements::<u8>(&read, name).unwrap() == elements::<u8>(contents, name).unwrap()
            );
        }
    }
}

#[test]
fn market_output_mirrors_an_upper_triangle_and_refuses_a_fill() {
    let directory = tempdir().unwrap();
    let path = directory.path().join("a.mtx");
    let one = |index: u8| Part::from(vec![index]);
    let coo = |fill: i8| {
        parts::coo(&[2, 2], vec![one(0), one(1)], vec![3i8].into(), Some(vec![fill].into()))
    };
    let dense = |diagonal: i8| parts::dense(&[2, 2], vec![diagonal, 9, 3, 0].into(), true);
    for (contents, expected) in [
        (coo(0), "coordinate integer skew-symmetric\n2 2 1\n2 1 -3\n"),
        (dense(0), "array integer skew-symmetric\n2 2\n-3\n"),
        (dense(1), "array integer general\n2 2\n1\n-3\n3\n0\n"),
    ] {
        let mut contents = contents.unwrap();
        contents.descriptor.structure =
            Some(crate::Structure { symmetry: Symmetry::Skew, lower: false });
        mtx::write(&path, &contents).unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), format!("%%MatrixMarket matrix {expected}"));
    }
    refused(mtx::write(&path, &coo(7).unwrap()), "the fill value 7");
}
