"""From other libraries' arrays to the core, which shares their memory."""

import sys
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _core, _from_torch
from ._bytes import flat, from_host
from ._cuda import on_device
from ._errors import RequestError

_DLPACK_HOST, _DLPACK_CUDA = (1, 3), (2, 13)
"""DLPack's devices: plain and pinned memory, and CUDA's plain and managed memory."""

_ONE_TO_A_BYTE = {
    "int4": np.int8,
    "uint4": np.uint8,
    "int2": np.int8,
    "uint2": np.uint8,
    "float4_e2m1fn": np.float32,
}
"""The packed types, which `ml_dtypes` does not pack, each with a type that holds its values."""


def to_handle(x: Any) -> _core.Handle | _core.DeviceHandle:
    """The array as a tensor of the core, in the same layout."""
    # Whoever has such an array has imported its library.
    scipy, sparse = sys.modules.get("scipy.sparse"), sys.modules.get("sparse")
    if scipy and scipy.issparse(x):
        return _from_scipy(x)
    if sparse and isinstance(x, sparse.SparseArray):
        return _from_sparse(x)
    if isinstance(x, np.ma.MaskedArray):
        raise RequestError("a tensor cannot hold a mask; use `x.filled(value)`")
    if isinstance(x, np.ndarray | np.generic):
        if wider := _ONE_TO_A_BYTE.get(x.dtype.name):
            return _from_numpy(x.astype(wider)).astype(x.dtype.name)
        return _from_numpy(x)
    if (torch := sys.modules.get("torch")) and isinstance(x, torch.Tensor):
        if x.is_quantized or x.is_nested or x.is_meta:
            raise RequestError(
                "a quantized, nested or meta tensor of PyTorch's has no plain values"
            )
        if x.layout != torch.strided:
            return _from_torch.from_sparse(x.detach())
        x = x.detach().resolve_conj().resolve_neg()
        if x.is_cuda:
            with torch.cuda.device(x.device):  # PyTorch exports only from its current device.
                return _from_dlpack(x)
        x = x.cpu()
    if hasattr(x, "__dlpack__"):
        try:
            return _from_dlpack(x)
        except TypeError:
            # Before DLPack 1.0, a producer takes no keyword but the stream.
            return _from_dlpack(
                SimpleNamespace(
                    __dlpack__=lambda stream=None, **_: x.__dlpack__(stream=stream),
                    __dlpack_device__=x.__dlpack_device__,
                )
            )
    known = "NumPy, SciPy, PyData/Sparse, PyTorch or DLPack"
    raise TypeError(f"expected an array of {known}, not {type(x).__name__}")


def shares_memory(x: object, array: NDArray[Any]) -> bool:
    """Whether writing to `array` might change a tensor that was made from `x`."""
    parts = [x, *(getattr(x, name, None) for name in ("data", "indices", "indptr", "coords"))]
    ones = [one for part in parts for one in (part if isinstance(part, tuple) else [part])]
    arrays = [one for one in ones if isinstance(one, np.ndarray)]
    # Only a path, and NumPy's arrays, tell where their memory is.
    is_unknown = not arrays and not isinstance(x, str)
    return is_unknown or any(np.may_share_memory(one, array) for one in arrays)


def _from_numpy(x: Any, dtype: str | None = None) -> _core.Handle:
    if dtype == "float8_e8m0" or x.dtype.name == "float8_e8m0fnu":
        # That type is for scales only, so a tensor gets its values.
        powers = np.append(np.exp2(np.arange(-127, 128)), np.nan).astype(np.float32)
        x, dtype = powers[x.view(np.uint8)], None
    fortran = x.flags.f_contiguous and not x.flags.c_contiguous
    return _core.from_dense(x.shape, flat(x.T if fortran else x, dtype), fortran)


def _from_dlpack(x: Any) -> _core.Handle | _core.DeviceHandle:
    kind, index = x.__dlpack_device__()
    if kind in _DLPACK_CUDA:
        return on_device(index, lambda: _core.cuda_from_dlpack(x, index))
    if kind not in _DLPACK_HOST:
        raise RequestError(f"the array is on DLPack's device {kind}; move it to the CPU or to CUDA")
    dtype, bits = from_host(x)
    return _from_numpy(bits, dtype)


def _from_scipy(x: Any) -> _core.Handle:
    if x.format == "lil":
        x = x.tocsr()
    if x.format not in ("csr", "csc", "bsr") or x.ndim == 1:
        x = x.tocoo()
        return _core.from_coo(x.shape, [flat(axis) for axis in x.coords], flat(x.data), None)
    used = x.indptr[-1]  # SciPy may keep spare room after the entries.
    parts = flat(x.indptr), flat(x.indices[:used]), flat(x.data[:used])
    if x.format == "bsr":
        return _core.from_bsr(x.shape, x.blocksize, *parts)
    return _core.from_gcxs(x.shape, (0,) if x.format == "csr" else (1,), *parts, None)


def _from_sparse(x: Any) -> _core.Handle:
    fill = flat(np.asarray(x.fill_value, x.dtype))
    stated = fill if fill[1].any() else None
    if hasattr(x, "compressed_axes") and x.ndim > 1:
        parts = flat(x.indptr), flat(x.indices), flat(x.data)
        return _core.from_gcxs(x.shape, tuple(x.compressed_axes), *parts, stated)
    x = x.asformat("coo")
    return _core.from_coo(x.shape, [flat(axis) for axis in x.coords], flat(x.data), stated)
