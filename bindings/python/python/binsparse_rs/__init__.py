"""Validate, convert and load Binsparse sparse tensors. Start from `open` and `save`."""

import json
from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from typing import Any, Literal

import numpy as np

from . import _core
from ._batches import Batches
from ._core import Meter, __version__
from ._cuda import empty_cache
from ._device import DeviceTensor
from ._errors import (
    ChangedError,
    DeviceError,
    Diagnostic,
    Error,
    InvalidError,
    RequestError,
    TooLargeError,
    parse_diagnostics,
)
from ._packed import from_packed
from ._resident import ResidentTensor
from ._tensor import GivenDescriptor, Opening, Tensor, from_array, open
from ._tensors import Listing, Tensors, handle_of, host_tensor, host_tensors, open_all

__all__ = [
    "Batches",
    "ChangedError",
    "DeviceError",
    "DeviceTensor",
    "Diagnostic",
    "Error",
    "InvalidError",
    "Listing",
    "Meter",
    "RequestError",
    "ResidentTensor",
    "Tensor",
    "Tensors",
    "TooLargeError",
    "__version__",
    "empty_cache",
    "from_array",
    "from_packed",
    "open",
    "open_all",
    "save",
    "validate",
]


def save(
    path: str | PathLike[str],
    x: object,
    *,
    format: str | PathLike[str] | None = None,
    drop_zeros: bool = False,
    both_triangles: bool = False,
    group: str | None = None,
    compress: int | None = None,
    stamp: Literal["0.1"] | None = None,
    library: Literal["scipy", "pydata"] | None = None,
    user_keys: Mapping[str, Any] | None = None,
    packing: Literal["compressed-tensors"] | None = None,
    matching: str | Sequence[str] = (),
) -> None:
    """Writes a tensor, any array that `from_array` takes, or a dict of those, whole or not at all.

    The extension picks the kind of file, and an option that it cannot follow is an error.

    - `format`: a new layout, such as `"csr"`, `"coo"`, `"bsr:4x4"`, `"gcxs:0,2"`, or that of the
      descriptor in a `.json` file.
    - `drop_zeros`: leave out stored values that equal the fill.
    - `both_triangles`: store a symmetric matrix in full.
    - `group`: the one tensor's name in an HDF5, Zarr, safetensors or GGUF file.
    - `compress`: a deflate level.
    - `stamp`: the version that Finch.jl needs.
    - `library`: write the `.npz` file that this library's `load_npz` reads.
    - `user_keys`: what `json.dumps` can write, for the descriptor.
    - `packing`: write a checkpoint's folder, with its layers packed for this tool.
    - `matching`: globs for those of many tensors that get the layout and the user's keys.
    """
    options: _core._SaveOptions = {
        "format": None if format is None else fspath(format),
        "drop_zeros": drop_zeros,
        "both_triangles": both_triangles,
        "group": group,
        "compress": compress,
        "stamp": stamp,
        "library": library,
        "user_keys": [(name, _json(value)) for name, value in (user_keys or {}).items()],
        "packing": packing,
        "matching": [matching] if isinstance(matching, str) else list(matching),
    }
    if isinstance(x, Tensors):
        x._handle.save(path, options)
    # SciPy's DOK array is a dict too.
    elif isinstance(x, Mapping) and not hasattr(x, "shape"):
        handle_of((name, one._handle) for name, one in host_tensors(x).items()).save(path, options)
    else:
        host_tensor(x)._handle.save(path, options)


def _json(value: object) -> str:
    def plain(unknown: object) -> Any:
        if isinstance(unknown, np.generic | np.ndarray):
            return unknown.tolist()
        raise TypeError(f"a user's key cannot hold {type(unknown).__name__}, which JSON lacks")

    return json.dumps(value, default=plain)


def validate(
    path: str | PathLike[str],
    group: str | None = None,
    *,
    follow_links: bool = False,
    descriptor: GivenDescriptor = None,
    arrays: Mapping[str, str] | None = None,
) -> list[Diagnostic]:
    """Checks all of a file's tensors, or one. A clean file gives an empty list."""
    opening = Opening.of(path, group, False, follow_links, False).under(descriptor, arrays)
    return parse_diagnostics(_core.validate(path, opening))
