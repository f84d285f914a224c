//! Any build loads JSON and `.npy`, and names the cargo feature that a file needs if it lacks it.

use std::{fs, path::Path};

use binsparse::{Result, Tensor, ndarray::array};

const FEATURES: [(&str, &str, bool); 8] = [
    ("h5", "hdf5", cfg!(feature = "hdf5")),
    ("npz", "npz", cfg!(feature = "npz")),
    ("zarr", "zarr", cfg!(feature = "zarr")),
    ("bspnpy", "bspnpy", cfg!(feature = "bspnpy")),
    ("mtx", "matrix-market", cfg!(feature = "matrix-market")),
    ("mtx.gz", "matrix-market", cfg!(feature = "matrix-market")),
    ("safetensors", "safetensors", cfg!(feature = "safetensors")),
    ("gguf", "gguf", cfg!(feature = "gguf")),
];

#[track_caller]
fn works_or_names<T>(outcome: Result<T>, feature: &str, is_built: bool) {
    match outcome {
        Ok(_) => assert!(is_built),
        Err(error) => {
            assert!(!is_built && error.to_string().contains(&format!("`{feature}`")), "{error}");
        }
    }
}

#[test]
fn json_and_npy_need_no_feature() -> Result<()> {
    let (directory, values) = (tempfile::tempdir().unwrap(), array![[1.5_f32, 0.0]]);
    assert!(!binsparse::validate("fixtures/descriptor.json", None)?.has_arrays);
    for name in ["a.json", "a.npy"] {
        let path = directory.path().join(name);
        Tensor::from_ndarray(values.clone())?.save(&path, &Default::default())?;
        assert_eq!(binsparse::open(path)?.to_ndarray::<f32>()?, values.clone().into_dyn());
    }
    Ok(())
}

#[test]
fn each_container_works_or_names_its_feature() -> Result<()> {
    let (directory, tensor) = (tempfile::tempdir().unwrap(), Tensor::from_ndarray(array![[1.5]])?);
    for (extension, feature, is_built) in FEATURES {
        let path = directory.path().join(format!("a.{extension}"));
        works_or_names(tensor.save(&path, &Default::default()), feature, is_built);
        assert_eq!(path.exists(), is_built);
        let frozen = format!("fixtures/frozen/csr-0.1.0.{extension}");
        let input = match extension {
            "gguf" | "mtx.gz" => continue,
            "safetensors" => Path::new("fixtures/frozen/dense-0.1.0.safetensors"),
            "mtx" => {
                fs::write(&path, "%%MatrixMarket matrix array real general\n1 1\n1\n").unwrap();
                &path
            }
            _ => Path::new(&frozen),
        };
        works_or_names(binsparse::validate(input, None), feature, is_built);
    }
    Ok(())
}
