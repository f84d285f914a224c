"""The format's element types, beside those of NumPy, `ml_dtypes` and PyTorch."""

from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from ._errors import RequestError

NARROW_FLOATS = {
    "bfloat16": "bfloat16",
    "float8_e4m3": "float8_e4m3fn",
    "float8_e5m2": "float8_e5m2",
    "float8_e8m0": "float8_e8m0fnu",
}
"""The types of whole bytes that NumPy lacks, with their names in `ml_dtypes` and PyTorch."""

_NUMPY_NAMES = {"bint8": "bool", "complex[float32]": "complex64", "complex[float64]": "complex128"}


def type_name(dtype: Any) -> str:
    """Takes the types of NumPy, `ml_dtypes` and PyTorch, and the format's own names."""
    name = None
    # NumPy is slow to refuse a type of PyTorch's.
    if type(dtype).__module__ != "torch":
        with suppress(TypeError):
            name = np.dtype(dtype).name
    if name == "float8_e4m3" and not isinstance(dtype, str):
        raise RequestError("ml_dtypes' float8_e4m3 has infinities; ours is its float8_e4m3fn")
    return name or str(dtype).removeprefix("torch.")


@cache
def carrier(name: str) -> np.dtype[Any]:
    """NumPy's type for one of the format's, or else the integers that hold its bits."""
    if name in NARROW_FLOATS:
        return np.dtype(np.uint16 if name == "bfloat16" else np.uint8)
    return np.dtype(np.uint8 if name.startswith("packed") else _NUMPY_NAMES.get(name, name))
