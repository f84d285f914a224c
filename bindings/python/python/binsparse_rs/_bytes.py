"""Other libraries' dense arrays, as the bytes that the core takes."""

import sys
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _core
from ._errors import RequestError
from ._types import NARROW_FLOATS, carrier, type_name

Flat: TypeAlias = tuple[str, NDArray[np.uint8]]
"""The name of a type, and the bytes of its elements."""


def flat(values: ArrayLike, dtype: str | None = None) -> Flat:
    """The bytes, copied only if they are strided, unaligned or swapped.

    `dtype` is the type whose bits the array holds, if that is not its own.
    """
    array = np.asarray(values)
    if array.dtype.kind not in "biufc" and array.dtype.name not in NARROW_FLOATS.values():
        raise RequestError(f"a tensor cannot hold elements of NumPy's type {array.dtype}")
    array = np.require(array, array.dtype.newbyteorder("="), ["C_CONTIGUOUS", "ALIGNED"])
    return dtype or type_name(array.dtype), array.reshape(-1).view(np.uint8)


def from_host(x: object) -> tuple[str, NDArray[Any]]:
    """The type of a DLPack array in the host's memory, and a view of its bits."""
    if (torch := sys.modules.get("torch")) and isinstance(x, torch.Tensor):
        # Asked by the protocol, it names one device for pinned memory and then gives another.
        x = torch.utils.dlpack.to_dlpack(x)
    dtype, span, shape, strides, offset = _core.host_from_dlpack(x)
    bits = carrier(dtype)
    steps = [stride * bits.itemsize for stride in strides]
    if not span.size:
        return dtype, np.empty(shape, bits)
    return dtype, np.ndarray(shape, bits, span, offset * bits.itemsize, steps)
