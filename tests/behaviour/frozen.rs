//! The files that earlier releases wrote.

use binsparse::DType;

#[test]
fn files_that_a_release_wrote_still_open_whole() {
    let expected = binsparse::open("fixtures/bsr_11x37.npy").unwrap().slice([0..6, 0..7]).unwrap();
    let quantized = [-7.0_f32, 0.0, 3.0, 7.0, 0.0, 0.0, 0.0, 0.0, 1.0, -3.5, 0.5, 2.0];
    for extension in ["h5", "npz", "zarr", "bspnpy", "json"] {
        let open = |name: &str| {
            let tensor = binsparse::open(format!("fixtures/frozen/{name}.{extension}")).unwrap();
            tensor.validate().unwrap();
            tensor
        };
        for name in ["csr-0.1", "csr-0.1.0", "bsr-0.2.0-reshape"] {
            assert_eq!(
                open(name).to_ndarray::<f32>().unwrap(),
                expected.to_ndarray::<f32>().unwrap()
            );
        }
        let packed = open("q4s-0.2.0-reshape");
        assert_eq!(packed.to_ndarray::<f32>().unwrap().as_slice().unwrap(), quantized);
        let scales = packed.formula().unwrap().unwrap().get(binsparse::Role::Scales).unwrap().dtype;
        assert_eq!((packed.element_type(), scales), (DType::I4, DType::F16));
        assert_eq!(packed.descriptor().user_keys["note"], "kept");
    }
    let values = |name: &str| {
        let tensor = binsparse::open(format!("fixtures/frozen/{name}-0.1.0.safetensors"));
        tensor.unwrap().to_ndarray::<f32>().unwrap()
    };
    assert_eq!(values("dense"), expected.to_ndarray::<f32>().unwrap());
    assert_eq!(values("q4s").as_slice().unwrap(), quantized);
}

/// A plain tensor and a packed one, each with the values of the `.npy` file beside them.
#[test]
fn files_of_many_tensors_still_open_whole() {
    let expected = binsparse::open("fixtures/frozen/many-0.2.0-reshape.npy").unwrap();
    for extension in ["gguf", "safetensors", "h5", "npz", "zarr"] {
        let all = binsparse::open_all(format!("fixtures/frozen/many-0.2.0-reshape.{extension}"));
        let [packed, plain] =
            ["packed", "plain"].map(|name| all.as_ref().unwrap().get(name).unwrap());
        assert!(packed.is_quantized() && !plain.is_quantized());
        for tensor in [packed, plain] {
            assert_eq!(tensor.to_ndarray::<f32>().unwrap(), expected.to_ndarray::<f32>().unwrap());
        }
    }
}

/// Offsets, nested scales, a table and an odd width. The `.npy` file beside each has its values.
#[test]
fn files_with_the_whole_formula_still_open_whole() {
    for name in ["q4_1", "nvfp4", "nf4", "int3"] {
        let open = |extension| {
            binsparse::open(format!("fixtures/frozen/{name}-0.2.0-reshape.{extension}")).unwrap()
        };
        let expected = open("npy").to_ndarray::<f32>().unwrap();
        for tensor in ["h5", "npz", "zarr", "bspnpy", "json"].map(open) {
            tensor.validate().unwrap();
            assert!(tensor.is_quantized() && tensor.to_ndarray::<f32>().unwrap() == expected);
        }
    }
}
