//! Loads a BSR weight and runs a linear layer in Burn, dense and 4-bit.

use binsparse::{Codes, DType, Scheme};
use burn_tensor::{Tensor, TensorData, module::linear};
use ndarray::{Array2, Ix2};

const WEIGHT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/weight.bsp.h5");

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = binsparse_burn::device()?;

    // 11 outputs by 32 inputs: Burn needs an extent that fills words of eight 4-bit codes.
    let dense = binsparse::open(WEIGHT)?.slice([0..11, 0..32])?.astype(DType::F32)?;
    let packed = dense.quantize(Scheme::new(Codes::Q4S).with_block([16]))?;

    let input = Array2::from_shape_fn((4, 32), |(row, column)| (row as f32 - column as f32) / 16.0);
    let data = TensorData::new(input.iter().copied().collect(), [4, 32]);
    let x = Tensor::<2>::from_data(data, &device);

    for (name, weight) in [("dense", dense), ("4-bit", packed)] {
        // Burn's layers take inputs by outputs. Transposing codes rounds nothing.
        let weight = weight.permute([1, 0])?;
        let loaded: Tensor<2> = binsparse_burn::load(&weight, &device)?;
        // Without `autotune`, Burn's own 4-bit matmul needs more shared memory than some GPUs have.
        let y = linear(x.clone(), loaded.dequantize(), None);
        let y: Vec<f32> = y.into_data().try_into_vec()?;

        let expected = input.dot(&weight.to_ndarray::<f32>()?.into_dimensionality::<Ix2>()?);
        let largest = expected.iter().fold(0f32, |largest, value| largest.max(value.abs()));
        let close = y.iter().zip(&expected).all(|(y, e)| (y - e).abs() <= 1e-3 * largest);
        assert!(close && largest > 0.0, "{name}: Burn gave {y:?}, and the CPU {expected}");
        println!("{name}: the first row is {:.2?}, as on the CPU", &y[..11]);
    }
    Ok(())
}
