//! What `inspect --spy` draws.

use binsparse::{
    Format, SaveOptions, Tensor,
    ndarray::{Array2, array},
};

use crate::said;

/// The picture of a view of `tensor`, with a colour for each pixel.
fn spied(tensor: &Tensor, options: &SaveOptions, view: &str) -> Array2<[u8; 3]> {
    let folder = tempfile::tempdir().unwrap();
    let [input, picture] = ["a.h5", "a.png"].map(|name| folder.path().join(name));
    tensor.save(&input, options).unwrap();
    assert!(said(1, &format!("inspect {input:?} --spy {input:?}")).contains(".png"));
    assert!(said(0, &format!("inspect {input:?} {view} --spy {picture:?}")).contains("dark blue"));
    let file = std::io::Cursor::new(std::fs::read(picture).unwrap());
    let mut reader = png::Decoder::new(file).read_info().unwrap();
    let mut bytes = vec![0; reader.output_buffer_size().unwrap()];
    let frame = reader.next_frame(&mut bytes).unwrap();
    let shape = (frame.height as usize, frame.width as usize);
    Array2::from_shape_vec(shape, bytes.as_chunks().0.to_vec()).unwrap()
}

#[test]
fn pictures_show_values_blocks_and_padding_through_a_view() {
    let matrix = Tensor::from_ndarray(array![[0_u8, 0, 0], [0, 0, 0], [0, 0, 9]]).unwrap();
    let picture = spied(&matrix, &SaveOptions::new().with_format(Format::Bsr([2, 2])), "--flip 1");
    let letter = |[red, _, blue]: [u8; 3]| match (red, blue) {
        (255, 255) => '.',
        (..50, ..50) => '|',
        (..50, _) => '#',
        (_, ..150) => 'P',
        _ => 'p',
    };
    let row = |y: usize| String::from_iter([16, 48, 65, 112].map(|x| letter(picture[[y, x]])));
    assert_eq!([48, 80, 112].map(row), ["p.p.", "P#|.", "PP|p"]);
}

#[test]
fn a_lone_entry_of_a_huge_matrix_can_be_seen() {
    let side = 10_000_000;
    let huge = Tensor::from_coo([side; 2], [vec![side - 1], vec![0]], vec![1_u8], None).unwrap();
    let picture = spied(&huge, &SaveOptions::new(), "");
    let dark = picture.indexed_iter().filter(|(_, colour)| colour[0] < 50).map(|(at, _)| at);
    assert_eq!(Vec::from_iter(dark), [(1023, 1), (1023, 2), (1024, 1), (1024, 2)]);
}

#[test]
fn a_scalar_a_vector_and_an_empty_tensor_have_pictures() {
    let vector = Tensor::from_ndarray(array![1_u8, 0, 2]).unwrap();
    for view in ["--slice :1 --reshape ''", "--expand 900,3", "--slice :0"] {
        let picture = spied(&vector, &SaveOptions::new(), view);
        assert!(picture.shape().iter().all(|side| (24..1100).contains(side)), "{view}");
    }
}
