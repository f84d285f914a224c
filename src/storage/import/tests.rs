//! Sums of duplicates, and the order of entries and operands after a repair.

use std::collections::BTreeMap;

use half::f16;
use num_complex::Complex;
use serde_json::{Value, json};

use crate::{DType, Detail, Element, Error, Number, Part, Result, Tensor};

/// A vector of two elements, of which the second is the sum of `terms`.
fn summed<T: Element>(terms: Vec<T>) -> Result<Tensor> {
    Tensor::from_coo([2], [vec![1_u8; terms.len()]], terms, None)
}

fn values<T: Element>(tensor: Result<Tensor>) -> Result<Vec<T>> {
    Ok(tensor?.to_ndarray::<T>()?.into_iter().collect())
}

#[test]
fn sums_are_exact_or_in_float64() {
    assert_eq!(values::<f16>(summed(vec![f16::ONE; 5000])).unwrap()[1].to_f32(), 5000.0);
    assert_eq!(values::<f32>(summed(vec![1e8_f32, 1.0, -1e8])).unwrap(), [0.0, 1.0]);
    assert_eq!(values::<f32>(summed(vec![f32::MAX, f32::MAX, -f32::MAX])).unwrap()[1], f32::MAX);
    assert_eq!(values::<f32>(summed(vec![f32::INFINITY, 1.0])).unwrap()[1], f32::INFINITY);
    assert_eq!(values::<i8>(summed(vec![100_i8, 100, -90])).unwrap(), [0, 110]);
    assert_eq!(values::<i64>(summed(vec![i64::MAX, 5, -6])).unwrap(), [0, i64::MAX - 1]);
    assert_eq!(values::<bool>(summed(vec![true; 256])).unwrap(), [false, true]);
    let terms = [1e8_f32, 1.0, -1e8].map(|x| Complex::new(x, -2.0 * x));
    assert_eq!(values::<Complex<f32>>(summed(terms.into())).unwrap()[1], Complex::new(1.0, -2.0));
}

#[test]
fn a_sum_that_its_type_cannot_hold_is_an_error_until_it_is_cast() {
    let ones = summed(vec![1_i8; 200]).unwrap();
    let refusal = values::<i8>(Ok(ones.clone())).unwrap_err();
    let unfit = Detail::Value { value: Number::Integer(200), dtype: DType::I8 };
    assert_eq!(refusal.detail(), Some(&unfit));
    assert!(ones.validate().is_err() && ones.arrays().is_err());
    assert!(values::<i8>(ones.astype(DType::I8)).is_err());
    assert_eq!(values::<i32>(ones.astype(DType::I32)).unwrap(), [0, 200]);
    assert_eq!(values::<i64>(ones.astype(DType::I64)).unwrap(), [0, 200]);
    assert_eq!(values::<u8>(ones.flip([0]).unwrap().astype(DType::U8)).unwrap(), [200, 0]);

    let large = summed(vec![f16::MAX; 2]).unwrap();
    assert!(values::<f16>(Ok(large.clone())).is_err());
    assert_eq!(values::<f32>(large.astype(DType::F32)).unwrap(), [0.0, 131_008.0]);

    // No type is wider than these.
    for beyond in [summed(vec![u64::MAX, 1]), summed(vec![i64::MIN, -1]), summed(vec![f64::MAX; 2])]
    {
        assert!(matches!(beyond.unwrap_err().detail(), Some(Detail::Value { .. })));
    }
}

/// Rows of three values, listed as `rows`.
fn sparse_rows(rows: &[u8], mut keys: Value, mut arrays: Value) -> Tensor {
    let dense = json!({"level_desc": "dense", "rank": 1, "level": {"level_desc": "element"}});
    keys["custom"] = json!({"level": {"level_desc": "sparse", "rank": 1, "level": dense}});
    (keys["version"], keys["format"], keys["shape"]) =
        (json!("0.1.0"), json!("custom"), json!([4, 3]));
    (keys["number_of_stored_values"], arrays["indices_0"]) = (json!(3 * rows.len()), json!(rows));
    keys["data_types"]["indices_0"] = json!("uint8");
    Tensor::from_json(&json!({"binsparse": keys, "arrays": arrays}).to_string()).unwrap()
}

#[test]
fn a_repair_sums_in_the_same_way_before_or_after_a_cast() {
    let keys = json!({"data_types": {"values": "iso[int8]"}});
    let broken = sparse_rows(&[0; 200], keys, json!({"values": [1]}));
    let Err(Error::Invalid(faults)) = broken.validate() else { panic!("duplicates pass") };
    assert_eq!(faults[0].option(), Some("repair"));
    assert!(values::<i8>(broken.repaired()).is_err());
    let cast_first = broken.astype(DType::I32).unwrap().repaired();
    for repaired in [cast_first, broken.repaired().unwrap().astype(DType::I32)] {
        assert_eq!(values::<i32>(repaired).unwrap()[..4], [200, 200, 200, 0]);
    }
}

#[test]
fn a_repair_moves_codes_and_operands_of_any_width() {
    let keys = json!({
        "quantization": {"zeros": {"block": [1, 2]}, "scales": {"block": [1, 3], "scales": {}}},
        "data_types": {"values": "packed[uint3]", "zeros": "packed[uint5]",
            "scales": "packed[uint1]", "scales_scales": "uint8"},
    });
    // The codes are 1 to 6, the zeros 1, 2, 3 and 31, and the scales 1 and 0.
    let arrays = json!({"values": [0b1101_0001, 0b0101_1000, 0b11], "scales": [0b01],
        "zeros": [0b0100_0001, 0b1000_1100, 0b1111], "scales_scales": [7]});
    let repaired = sparse_rows(&[3, 1], keys, arrays).repaired().unwrap();
    let arrays: Vec<_> =
        repaired.arrays().unwrap().iter().map(|array| array.data.to_vec()).collect();
    let codes = [0b1010_1100, 0b1010_0011, 0b01];
    assert_eq!(arrays, [&[1, 3][..], &codes, &[0b1110_0011, 0b0000_0111, 0b0001], &[0b10], &[7]]);
}

#[test]
fn entries_are_sorted_whatever_the_width_of_their_keys_and_the_length_of_their_rows() {
    let mut random = fastrand::Rng::with_seed(1);
    let stored = |tensor: Tensor| -> Vec<Vec<u64>> {
        tensor
            .arrays()
            .unwrap()
            .iter()
            .map(|array| bytemuck::pod_collect_to_vec(&array.data))
            .collect()
    };
    for shape in [[300, 1000], [1 << 32, 1 << 32], [1 << 62, 1 << 40]] {
        let coordinates = [0, 1].map(|axis| {
            Vec::from_iter((0..20_000).map(|_| random.u64(..200) * (shape[axis] / 200)))
        });
        let mut expected = BTreeMap::new();
        (0..20_000).for_each(|k| {
            *expected.entry([coordinates[0][k], coordinates[1][k]]).or_insert(0) += k as u64
        });
        let found = stored(
            Tensor::from_coo(shape, coordinates, Vec::from_iter(0..20_000_u64), None).unwrap(),
        );
        let found = (0..found[2].len()).map(|k| ([found[0][k], found[1][k]], found[2][k]));
        assert!(found.eq(expected), "{shape:?}");
    }
    // The rows are sorted by comparing, by counting, and on all cores.
    let pointers = vec![0_u64, 100, 1100, 1100, 80_000];
    let mut indices = Vec::from_iter((0..80_000_u64).map(|k| k * 12_345));
    let in_order = indices.clone();
    pointers
        .windows(2)
        .for_each(|row| random.shuffle(&mut indices[row[0] as usize..row[1] as usize]));
    let indices = Part::from(indices);
    let rows = Tensor::from_csr([4, 1 << 30], pointers.clone(), indices.clone(), indices).unwrap();
    assert!(stored(rows) == [pointers, in_order.clone(), in_order]);
}

#[test]
fn pointers_from_one_get_their_likely_cause() {
    let refusal = |pointers: Vec<u8>| {
        Tensor::from_csr([2, 2], pointers, vec![1_u8, 2], vec![5_u8, 6]).unwrap_err()
    };
    assert!(refusal(vec![1, 2, 3]).to_string().contains("subtract 1 from both"));
    assert!(!refusal(vec![2, 2, 2]).to_string().contains("subtract"));
}
