//! Tensors at the edge of what the types can say.

use binsparse::{DType, Descriptor, Level, Number, Part, Tensor};

#[test]
fn a_few_wide_elements_far_apart_have_a_plan() -> binsparse::Result<()> {
    for bits in 30..62 {
        let vector = Tensor::from_coo([2_u64 << bits], [vec![1_i64 << bits]], vec![1.5_f64], None)?;
        let view = vector.reshape([2, -1])?.slice([0..2, 0..4])?.astype(DType::C128)?;
        assert!(view.plan().to_string().starts_with("one gather"));
        for device in crate::devices() {
            assert_eq!(view.to_dense(&device)?.value(&[1, 0]), Some(Number::Complex(1.5, 0.0)));
        }
    }
    Ok(())
}

#[test]
fn fields_that_disagree_make_no_tensor() {
    let changed = |change: fn(&mut Descriptor)| {
        let mut descriptor = Descriptor::new(vec![1], vec![Level::Dense(1)], DType::U8, 1);
        change(&mut descriptor);
        descriptor
    };
    for (descriptor, cause) in [
        (changed(|it| it.format = Some("DCSR")), "format \"DCSR\""),
        (changed(|it| it.levels = vec![Level::Dense(0); 100_000]), "limit"),
        (Descriptor::new(vec![1], vec![Level::Sparse(usize::MAX)], DType::U8, 1), "limit"),
        (changed(|it| it.index_types = vec![("values".into(), DType::U8)]), "more than one"),
    ] {
        let arrays = [("values".to_owned(), Part::from(vec![1_u8]))];
        let message = Tensor::from_parts(descriptor, arrays).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}
