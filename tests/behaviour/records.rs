//! Packings that keep a block's codes and operands together, against their definitions.

use binsparse::{DType, Field, Member, Record, Result, Role, Tensor, half::f16};
use ndarray::Array2;

use crate::{
    devices,
    oracle::{self, canonical},
};

fn half(record: &[u8], byte: usize) -> f32 {
    f16::from_le_bytes([record[byte], record[byte + 1]]).to_f32()
}

/// Element `k` of 16 bytes whose low halves come first.
fn nibble(bytes: &[u8], k: usize) -> u8 {
    bytes[k % 16] >> (k / 16 * 4) & 15
}

/// Checks random records against `value`, which gives element `k` of one: whole and through a view,
/// on each device, and after a trip through a file.
fn assert_packing(record: &Record, value: impl Fn(&[u8], usize) -> f32) -> Result<()> {
    let (elements, size) = (record.elements as usize, record.bytes as usize);
    let mut bytes = vec![0; 15 * size];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    let values = bytes.chunks(size).flat_map(|one| (0..elements).map(|k| canonical(value(one, k))));
    let expected = Array2::from_shape_vec((5, 3 * elements), values.collect()).unwrap().into_dyn();

    let tensor = Tensor::from_records(bytes, [5, 3 * record.elements], record)?;
    let folder = tempfile::tempdir().unwrap();
    tensor.save(folder.path().join("a.h5"), &Default::default())?;
    assert_eq!(
        binsparse::open(folder.path().join("a.h5"))?.to_ndarray::<f32>()?.mapv(canonical),
        expected
    );
    for device in devices() {
        let view = tensor.slice([1..5, 3..i64::MAX])?.permute([1, 0])?.astype(DType::F32)?;
        let found = Tensor::from_dense(view.to_dense(&device)?)?.to_ndarray::<f32>()?;
        assert_eq!(found.mapv(canonical), expected.slice(ndarray::s![1.., 3..]).t().into_dyn());
    }
    Ok(())
}

#[test]
fn the_named_packings() -> Result<()> {
    assert_packing(&Record::Q4_0, |one, k| (f32::from(nibble(&one[2..], k)) - 8.0) * half(one, 0))?;
    assert_packing(&Record::Q4_1, |one, k| {
        f32::from(nibble(&one[4..], k)) * half(one, 0) + half(one, 2)
    })?;
    assert_packing(&Record::Q5_0, |one, k| {
        let code = nibble(&one[6..], k) + 16 * (one[2 + k / 8] >> (k % 8) & 1);
        (f32::from(code) - 16.0) * half(one, 0)
    })?;
    assert_packing(&Record::Q8_0, |one, k| f32::from(one[2 + k] as i8) * half(one, 0))
}

#[test]
fn the_packing_that_the_architecture_page_makes_up() -> Result<()> {
    const MEMBERS: &[Member] = &[
        Member::new(Role::Codes, DType::I3, &[Field::new(3, 0, &[(8, 3)])]).with_bias(-4),
        Member::new(Role::Scales, DType::F16, &[Field::new(16, 24, &[(2, 16)])]),
    ];
    assert_packing(&Record { elements: 8, bytes: 7, members: MEMBERS }, |record, k| {
        let code = u32::from_le_bytes([record[0], record[1], record[2], 0]) >> (3 * k) & 7;
        (code as f32 - 4.0) * half(record, 3 + k / 4 * 2)
    })
}

#[test]
fn a_callers_own_packing_with_a_table_and_nested_scales() -> Result<()> {
    const TABLE: [f32; 8] = [-4.0, -2.5, -1.0, 0.0, 0.5, 1.0, 2.0, 3.5];
    const MEMBERS: &[Member] = &[
        Member::new(Role::Codes, DType::U3, &[Field::new(3, 0, &[(16, 3)])]).with_table(&TABLE),
        Member::new(Role::Scales, DType::I4, &[Field::new(4, 52, &[(2, -4)])]).with_bias(-8),
        Member::new(Role::ScaleScales, DType::F16, &[Field::new(16, 56, &[])]),
    ];
    assert_packing(&Record { elements: 16, bytes: 9, members: MEMBERS }, |one, k| {
        let code = u64::from_le_bytes(one[..8].try_into().unwrap()) >> (3 * k) & 7;
        let scale = f32::from(if k < 8 { one[6] >> 4 } else { one[6] & 15 }) - 8.0;
        TABLE[code as usize] * (scale * half(one, 7))
    })
}

#[test]
fn a_record_that_cannot_be_right_says_why() {
    let refusal = |bytes: usize, shape: &[u64], members: &[Member]| {
        let record = Record { elements: 2, bytes: 2, members };
        Tensor::from_records(vec![0_u8; bytes], shape, &record).unwrap_err().to_string()
    };
    const SCALE: Member = Member::new(Role::Scales, DType::U8, &[Field::new(8, 8, &[])]);
    const CODES: Member = Member::new(Role::Codes, DType::U4, &[Field::new(4, 0, &[(2, 4)])]);
    const OUTSIDE: Member = Member::new(Role::Codes, DType::U4, &[Field::new(4, 0, &[(2, 13)])]);
    const FEW: Member = Member::new(Role::Codes, DType::U4, &[Field::new(4, 0, &[])]);
    let cases = [
        (refusal(3, &[2], &[SCALE, CODES]), "3 bytes are not the shape [2]"),
        (refusal(2, &[2, 1], &[SCALE, CODES]), "rows of whole records"),
        (refusal(2, &[2], &[SCALE]), "no codes"),
        (refusal(2, &[2], &[SCALE, SCALE, CODES]), "two members"),
        (refusal(2, &[2], &[SCALE, OUTSIDE]), "outside its 2 bytes"),
        (refusal(2, &[2], &[SCALE, FEW]), "1 elements for 2 values"),
        (
            refusal(2, &[2], &[SCALE, Member::new(Role::Codes, DType::U5, CODES.fields)]),
            "have 4 bits",
        ),
        (refusal(2, &[2], &[SCALE, CODES.with_bias(16)]), "the bias 16"),
        (refusal(2, &[2], &[SCALE, CODES.with_table(&[1.0])]), "one entry for each code"),
    ];
    cases.iter().for_each(|(message, part)| assert!(message.contains(part), "{message}"));
}

/// Checks the `views` of 40 x 512 random values against the CPU's.
fn assert_same_on_every_device(
    (record, dtype): (&Record, DType),
    views: impl Fn(Tensor) -> Result<Vec<Tensor>>,
) -> Result<()> {
    let devices = devices();
    // Without a mask, some scales are infinite, NaN or subnormal.
    for mask in [0x37, 0xff] {
        let mut bytes = vec![0; 40 * 512 / record.elements as usize * record.bytes as usize];
        fastrand::Rng::with_seed(3).fill(&mut bytes);
        bytes.iter_mut().for_each(|byte| *byte &= mask);
        for view in views(Tensor::from_records(bytes, [40, 512], record)?.astype(dtype)?)? {
            let value = |(bits, _)| canonical(oracle::value(dtype, bits));
            let on = |device| view.to_dense(device).ok().map(|all| oracle::cells(&all).mapv(value));
            let results = Vec::from_iter(devices.iter().map(on));
            assert!(results.iter().all(|result| *result == results[0]), "{record:?} {dtype}");
            assert!(results[0].is_some() || mask == 0xff);
        }
    }
    Ok(())
}

/// Matrices whose sides are whole chunks take shorter ways on a GPU, also when they are transposed.
#[test]
fn whole_chunks_have_the_same_values_on_every_device() -> Result<()> {
    let packings = [
        (&Record::Q4_0, DType::BF16),
        (&Record::Q4_K, DType::F32),
        (&Record::Q8_0, DType::F32),
        (&Record::TQ2_0, DType::F16),
        (&Record::Q2_K, DType::F32),
        (&Record::IQ4_XS, DType::F32),
    ];
    let views = |matrix: Tensor| {
        // In rows of 160, neighbours down a column share a scale only now and then.
        let ragged = matrix.reshape([128, 160])?.permute([1, 0])?;
        let corner = matrix.slice([8.., 256..])?.permute([1, 0])?;
        Ok(vec![matrix.permute([1, 0])?, corner, ragged, matrix])
    };
    packings.into_iter().try_for_each(|packing| assert_same_on_every_device(packing, views))
}

#[test]
fn transposed_rows_that_end_inside_a_chunk() -> Result<()> {
    let cases = [
        (&Record::Q4_0, DType::BF16, &[37, 21, 13][..]),
        (&Record::Q8_0, DType::F16, &[39]),
        (&Record::Q4_K, DType::F32, &[38]),
        (&Record::TQ2_0, DType::F32, &[19]),
    ];
    for (record, dtype, lengths) in cases {
        assert_same_on_every_device((record, dtype), |matrix| {
            lengths.iter().map(|&rows| matrix.slice([..rows])?.permute([1, 0])).collect()
        })?;
    }
    Ok(())
}
