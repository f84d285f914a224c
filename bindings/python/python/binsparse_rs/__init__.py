"""Validate, convert and load Binsparse sparse tensors. Start from `open` and `save`."""

from os import PathLike

from . import _core
from ._errors import Diagnostic, Error, InvalidError, RequestError, TooLargeError, parse_diagnostics
from ._tensor import Tensor, from_array, open

__all__ = [
    "Diagnostic",
    "Error",
    "InvalidError",
    "RequestError",
    "Tensor",
    "TooLargeError",
    "from_array",
    "open",
    "save",
    "validate",
]


def save(
    path: str | PathLike[str],
    x: object,
    *,
    format: str | None = None,
    group: str | None = None,
    compress: int | None = None,
) -> None:
    """Writes a `Tensor` or a SciPy, PyData/Sparse or NumPy array, whole or not at all.

    The extension picks the kind of file. The layout is kept unless `format` names another, such
    as `"csr"`, `"coo"`, `"bsr:4x4"` or `"gcxs:0,2"`. `compress` is a deflate level.
    """
    if compress is not None and compress not in range(10):
        raise RequestError(f"the compression level goes from 0 to 9, and is not {compress!r}")
    handle = from_array(x)._handle
    (handle if format is None else handle.encode(format.upper())).save(path, group, compress)


def validate(path: str | PathLike[str], group: str | None = None) -> list[Diagnostic]:
    """Checks a file's descriptor and all its data. A clean file gives an empty list."""
    return parse_diagnostics(_core.validate(path, group))
