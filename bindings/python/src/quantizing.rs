//! The arguments of `quantize`, as the core's scheme. What is not given keeps the core's default.

use binsparse::{Detail, Error, Result, Scheme};
use pyo3::{prelude::*, types::PyTuple};

/// Measures a quantization: give it to `Tensor.quantize`, and ask it after a read or a save.
#[pyclass(frozen, module = "binsparse_rs")]
pub struct Meter(binsparse::Meter);

#[pymethods]
impl Meter {
    #[new]
    fn new() -> Self {
        Self(binsparse::Meter::new())
    }

    /// The elements that shared a scale, once there are codes. With one scale, this is the shape.
    #[getter]
    fn block<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyTuple>>> {
        self.0.block().map(|block| PyTuple::new(py, block)).transpose()
    }

    /// The Euclidean norm of the errors so far, over that of the values.
    #[getter]
    fn relative_error(&self) -> f64 {
        self.0.relative_error()
    }
}

#[derive(FromPyObject)]
pub enum Block {
    Word(String),
    Extents(Vec<i128>),
}

pub fn scheme(
    codes: &str,
    block: Option<Block>,
    scale_type: Option<&str>,
    meter: Option<&Meter>,
) -> Result<Scheme> {
    let refuse = |why: String| Error::request(why).with(Detail::Option { name: "block" });
    let scheme = Scheme::new(codes.parse()?);
    let mut scheme = match block {
        None => scheme,
        Some(Block::Word(word)) if word == "all" => scheme.with_one_scale(),
        Some(Block::Word(word)) => {
            return Err(refuse(format!("a block is integers or \"all\", not {word:?}")));
        }
        Some(Block::Extents(given)) => {
            let extents: Result<Vec<u64>, _> = given.iter().map(|&n| n.try_into()).collect();
            let unfit = |_| refuse(format!("the block {given:?} has a negative or vast extent"));
            scheme.with_block(extents.map_err(unfit)?)
        }
    };
    if let Some(name) = scale_type {
        scheme = scheme.with_scale_type(name.parse()?);
    }
    Ok(meter.into_iter().fold(scheme, |scheme, meter| scheme.with_meter(&meter.0)))
}
