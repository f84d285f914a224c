"""From the arrays of NumPy, SciPy and PyData/Sparse to the core, which shares their memory."""

import sys
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _core
from ._errors import RequestError


def to_handle(x: object) -> _core.Handle:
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
        fortran = x.flags.f_contiguous and not x.flags.c_contiguous
        return _core.from_dense(x.shape, _flat(x.T if fortran else x), fortran)
    raise TypeError(f"expected an array of NumPy, SciPy or PyData/Sparse, not {type(x).__name__}")


def shares_memory(x: object, array: NDArray[Any]) -> bool:
    """Whether writing to `array` might change a tensor that was made from `x`."""
    parts = [x, *(getattr(x, name, None) for name in ("data", "indices", "indptr", "coords"))]
    flat = (one for part in parts for one in (part if isinstance(part, tuple) else [part]))
    return any(isinstance(one, np.ndarray) and np.may_share_memory(one, array) for one in flat)


def _flat(values: ArrayLike) -> tuple[str, NDArray[np.uint8]]:
    """The type and the bytes, copied only if they are strided, unaligned or swapped."""
    array = np.asarray(values)
    if array.dtype.kind not in "biufc":
        raise RequestError(f"a tensor cannot hold elements of NumPy's type {array.dtype}")
    array = np.require(array, array.dtype.newbyteorder("="), ["C_CONTIGUOUS", "ALIGNED"])
    return array.dtype.name, array.reshape(-1).view(np.uint8)


def _from_scipy(x: Any) -> _core.Handle:
    if x.format == "lil":
        x = x.tocsr()
    if x.format not in ("csr", "csc", "bsr") or x.ndim == 1:
        x = x.tocoo()
        return _core.from_coo(x.shape, [_flat(axis) for axis in x.coords], _flat(x.data), None)
    used = x.indptr[-1]  # SciPy may keep spare room after the entries.
    parts = _flat(x.indptr), _flat(x.indices[:used]), _flat(x.data[:used])
    if x.format == "bsr":
        return _core.from_bsr(x.shape, x.blocksize, *parts)
    return _core.from_gcxs(x.shape, (0,) if x.format == "csr" else (1,), *parts, None)


def _from_sparse(x: Any) -> _core.Handle:
    fill = _flat(np.asarray(x.fill_value, x.dtype))
    stated = fill if fill[1].any() else None
    if hasattr(x, "compressed_axes") and x.ndim > 1:
        parts = _flat(x.indptr), _flat(x.indices), _flat(x.data)
        return _core.from_gcxs(x.shape, tuple(x.compressed_axes), *parts, stated)
    x = x.asformat("coo")
    return _core.from_coo(x.shape, [_flat(axis) for axis in x.coords], _flat(x.data), stated)
