"""From the core to PyTorch's tensors, dense or sparse, on the CPU or a CUDA device."""

import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _core
from ._bytes import flat
from ._cuda import index_of, on_device
from ._device import DeviceTensor
from ._errors import DeviceError, RequestError
from ._export import CSR, Encoded, Layout, dense_bits
from ._types import NARROW_FLOATS


def to_device(handle: _core.Handle, device: object, for_lending: bool = False) -> DeviceTensor:
    """See `Tensor.to_device`."""
    index = index_of(device)
    return DeviceTensor(on_device(index, lambda: handle.to_device(index, for_lending)))


def to_torch(handle: _core.Handle, device: object, sparse: object) -> Any:
    """See `Tensor.to_torch`."""
    import torch

    if not is_cpu(device):
        check_cuda(device)
    handle = handle.for_torch(None)
    if sparse:
        is_named = isinstance(sparse, str | torch.layout)
        format = str(sparse).removeprefix("torch.sparse_") if is_named else None
        return _sparse(Encoded(handle, format), device, may_choose=not is_named)
    if not is_cpu(device):
        return to_device(handle, device, for_lending=True).to_torch()
    return _on_cpu(dense_bits(handle), handle.element_type)


def check_cuda(device: object) -> None:
    """Fails unless PyTorch can have a tensor on this CUDA device."""
    import torch

    index_of(device)
    if not torch.backends.cuda.is_built():
        raise DeviceError('this PyTorch is built without CUDA; install one with it, or say "cpu"')


def is_cpu(device: object) -> bool:
    """Whether a name or a `torch.device` means the CPU."""
    return str(device) in ("cpu", "cpu:0")


def _on_cpu(array: NDArray[Any], dtype: str) -> Any:
    import torch

    tensor = torch.from_numpy(array)
    return tensor.view(getattr(torch, NARROW_FLOATS[dtype])) if dtype in NARROW_FLOATS else tensor


def _moved(array: NDArray[Any], device: object, dtype: str | None = None) -> Any:
    """The array as a tensor on the device. `dtype` is the type whose bits it holds."""
    dtype = dtype or array.dtype.name
    if is_cpu(device):
        return _on_cpu(array, dtype)
    handle = _core.from_dense(array.shape, flat(array, dtype), False)
    return to_device(handle, device, for_lending=True).to_torch()


def _sparse(encoded: Encoded, device: object, may_choose: bool) -> Any:
    shape, layout = encoded.shape, encoded.nearest
    encoded.check_zero_fill("PyTorch's sparse tensors cannot hold the fill {}")
    if len(shape) != 2:
        layout = Layout("coo")
    elif layout.overhangs(shape):
        if not may_choose:
            raise RequestError(
                f"PyTorch's BSR cannot hold the shape {shape} in blocks of {layout.numbers}, "
                'which overhang it; use `sparse="csr"`'
            )
        layout = CSR
    if not shape:
        raise RequestError("a sparse tensor needs an axis; reshape this one to (1,)")
    indices, bits = encoded.arrays(layout, copy=is_cpu(device))
    if layout.kind == "bsr":
        bits = bits.reshape(-1, *layout.numbers)
    values = _moved(bits, device, encoded.handle.element_type)
    if layout.kind == "coo":
        coordinates = _moved(np.stack(indices, dtype=np.int64), device)
        return checked_sparse("coo", coordinates, values, shape, is_coalesced=True)
    parts = *(_moved(array, device) for array in indices), values
    return checked_sparse(layout.matrix_format, *parts, shape, device=values.device)


_SETTING = threading.Lock()
"""PyTorch's setting is the process's, so two threads could each restore the other's value."""


def checked_sparse(layout: str, *parts: Any, **options: Any) -> Any:
    """A sparse tensor of parts that the core has checked, which PyTorch would warn about."""
    import torch

    with _SETTING, torch.sparse.check_sparse_tensor_invariants(False):
        return getattr(torch, f"sparse_{layout}_tensor")(*parts, **options)
