//! Between Burn's tensors and the CubeCL primitives under them, with or without fusion.

use binsparse::Result;
use burn_backend::{Backend, DType, TensorMetadata};
use burn_cubecl::{Cube, CubeBackend, CubeDevice, tensor::CubeTensor};
use burn_dispatch::{BackendTensor, DispatchKindConversion, DispatchTensor};
use burn_fusion::{Fusion, FusionBackend, FusionRuntime, NoOp, get_client, stream::StreamId};
use burn_ir::{InitOperationIr, OperationIr, OperationOutput};

use crate::refuse;

/// What [`Cube`] can be. Another crate can turn fusion on, so no feature of this one can tell which.
/// Both use one type of primitive for all kinds of tensor.
trait OverCubeCl: Backend {
    fn wrap(tensor: CubeTensor) -> Self::FloatTensorPrimitive;
    fn unwrap(tensor: Self::FloatTensorPrimitive) -> CubeTensor;
}

impl OverCubeCl for CubeBackend {
    fn wrap(tensor: CubeTensor) -> CubeTensor {
        tensor
    }

    fn unwrap(tensor: CubeTensor) -> CubeTensor {
        tensor
    }
}

impl<B> OverCubeCl for Fusion<B>
where
    B: FusionBackend<FloatTensorPrimitive = CubeTensor>,
    B::FusionRuntime: FusionRuntime<FusionDevice = CubeDevice>,
{
    fn wrap(tensor: CubeTensor) -> Self::FloatTensorPrimitive {
        let client = get_client::<B>(&tensor.device);
        let init = InitOperationIr::create(tensor.shape(), tensor.dtype, || {
            client.register_tensor_handle(B::float_tensor_handle(tensor))
        });
        client.register(StreamId::current(), OperationIr::Init(init), NoOp::<B>::new()).output()
    }

    fn unwrap(tensor: Self::FloatTensorPrimitive) -> CubeTensor {
        tensor.client.clone().resolve_tensor_float::<B>(tensor)
    }
}

pub fn wrap(tensor: CubeTensor) -> DispatchTensor {
    let kind: fn(_) -> BackendTensor<Cube> = match tensor.dtype {
        DType::QFloat(_) => BackendTensor::Quantized,
        DType::Bool(_) => BackendTensor::Bool,
        dtype if dtype.is_float() => BackendTensor::Float,
        _ => BackendTensor::Int,
    };
    DispatchTensor::from_backend(kind(Cube::wrap(tensor)))
}

pub fn unwrap(tensor: DispatchTensor) -> Result<CubeTensor> {
    let tensor: Result<BackendTensor<Cube>, _> = DispatchTensor::try_into_backend(tensor);
    match tensor {
        Ok(
            BackendTensor::Float(tensor)
            | BackendTensor::Int(tensor)
            | BackendTensor::Bool(tensor)
            | BackendTensor::Quantized(tensor),
        ) => Ok(Cube::unwrap(tensor)),
        _ => Err(refuse(
            "the tensor must be on one of Burn's CubeCL devices, and `without_autodiff`",
        )),
    }
}
