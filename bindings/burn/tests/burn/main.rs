//! Burn's own kernels on the tensors that it is handed, on the machine's default adapter.

mod dense;
mod quantized;
mod refusals;

use binsparse::{DType, Dense, Element, Formula, GpuTensor, Grid, Tensor as Ours};
use burn_tensor::{Device, Tensor, TensorData};
use ndarray::ArrayD;

fn device() -> Device {
    binsparse_burn::device().unwrap()
}

fn array<T: Element>(shape: &[usize], values: impl IntoIterator<Item = T>) -> Ours {
    let values = values.into_iter().take(shape.iter().product()).collect();
    Ours::from_ndarray(ArrayD::from_shape_vec(shape, values).unwrap()).unwrap()
}

/// Values whose size varies, so that neighbouring blocks get different scales.
fn random(shape: &[usize]) -> Ours {
    let mut rng = fastrand::Rng::with_seed(shape.iter().sum::<usize>() as u64);
    array(shape, std::iter::repeat_with(|| (rng.f32() - 0.5) * (0.1 + 8.0 * rng.f32().powi(4))))
}

fn with_scales(shape: &[u64], dtype: DType, bytes: &[u8], block: &[u64], scales: &[f32]) -> Ours {
    let formula = Formula::scaled(Grid::new(shape, block, DType::F32, scales.to_vec().into()));
    Ours::from_dense(Dense::new(shape, dtype, bytes.to_vec()).with_formula(formula)).unwrap()
}

fn on_gpu(tensor: &Ours) -> GpuTensor {
    tensor.to_gpu(&binsparse_burn::gpu(&device()).unwrap()).unwrap()
}

fn on_host(tensor: &GpuTensor) -> Ours {
    Ours::from_dense(tensor.to_dense().unwrap()).unwrap()
}

fn values(tensor: &Ours) -> Vec<f32> {
    tensor.astype(DType::F32).unwrap().to_ndarray().unwrap().into_iter().collect()
}

/// The same values, uploaded by Burn.
fn uploaded<const D: usize>(tensor: &Ours) -> Tensor<D> {
    let shape: Vec<usize> = tensor.shape().iter().map(|&extent| extent as usize).collect();
    Tensor::from_data(TensorData::new(values(tensor), shape), &device())
}

fn read<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.dequantize().into_data().try_into_vec_as().unwrap()
}

/// Checks Burn's `matmul` with `tensor` on either side against sums on the host.
fn check_matmul(tensor: &Tensor<2>, expected: &Ours, case: &str) {
    let matrix = |tensor: &Ours| {
        let shape = (tensor.shape()[0] as usize, tensor.shape()[1] as usize);
        ndarray::Array2::from_shape_vec(shape, values(tensor)).unwrap()
    };
    let [rows, columns] = tensor.dims();
    let (left, right) = (random(&[5, rows]), random(&[columns, 3]));
    for (side, product, expected) in [
        ("right", uploaded(&left).matmul(tensor.clone()), matrix(&left).dot(&matrix(expected))),
        ("left", tensor.clone().matmul(uploaded(&right)), matrix(expected).dot(&matrix(&right))),
    ] {
        // Some GPUs multiply at reduced precision.
        let tolerance = 2e-3 * expected.iter().fold(0f32, |largest, x| largest.max(x.abs()));
        let product = read(product);
        assert_eq!(product.len(), expected.len());
        let close = product.iter().zip(&expected).all(|(x, y)| (x - y).abs() <= tolerance);
        assert!(close, "{case}, on the {side}: {product:?} is not {expected}");
    }
}
