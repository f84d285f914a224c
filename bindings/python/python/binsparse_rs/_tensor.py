"""The lazy tensor."""

import json
from collections.abc import Callable, Iterable, Iterator
from math import prod
from operator import index
from os import PathLike
from pathlib import Path
from typing import Any, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from . import _core, _export, _index
from ._errors import RequestError
from ._import import to_handle

Integers: TypeAlias = SupportsIndex | Iterable[SupportsIndex]
Call: TypeAlias = tuple[str, tuple[Any, ...]]
"""A method of the core's tensor, and its arguments."""
Source: TypeAlias = tuple[Callable[..., "Tensor"], tuple[Any, ...]]
"""`open` or `from_array`, and its arguments."""


def open(path: str | PathLike[str], group: str | None = None) -> "Tensor":
    """The tensor in a file, or in a `group` of it. A container's data is not read yet."""
    path = str(Path(path).absolute())
    return Tensor(_core.open(path, group), (open, (path, group)), ())


def from_array(x: object) -> "Tensor":
    """A SciPy, PyData/Sparse or NumPy array as a tensor in the same layout.

    It shares the array's memory where it can, so leave the array unchanged while it is in use.
    """
    return x if isinstance(x, Tensor) else Tensor(to_handle(x), (from_array, (x,)), ())


def _rebuild(source: Source, calls: tuple[Call, ...]) -> "Tensor":
    function, arguments = source
    tensor = function(*arguments)
    for method, arguments in calls:
        tensor = tensor._then(method, *arguments)
    return tensor


def _integers(*values: Integers) -> list[int]:
    """Takes `2, 3` and `(2, 3)` alike."""
    groups = (value if isinstance(value, Iterable) else [value] for value in values)
    return [index(number) for group in groups for number in group]


def _type_name(dtype: DTypeLike) -> str:
    """Takes NumPy's types, and the format's names for those that NumPy lacks."""
    try:
        return np.dtype(dtype).name
    except TypeError:
        return str(dtype)


class Tensor:
    """A tensor from `open` or `from_array`, seen through any number of operations.

    Operations read nothing and give a new tensor. Data is checked when it is read.
    """

    __slots__ = ("_calls", "_handle", "_source")

    def __init__(self, handle: _core.Handle, source: Source, calls: tuple[Call, ...]) -> None:
        self._handle, self._source, self._calls = handle, source, calls

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self._source, self._calls)

    def __repr__(self) -> str:
        return f"<binsparse_rs.Tensor {self.shape} {self.dtype}>"

    @property
    def shape(self) -> tuple[int, ...]:
        """The extent of each axis."""
        return tuple(self._handle.shape)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements, stored or not."""
        return prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the dense result: the narrowest of NumPy's that holds the values."""
        return np.dtype(self._handle.dtype)

    @property
    def descriptor(self) -> dict[str, Any]:
        """The stored tensor's descriptor with the user's keys, before any operation."""
        descriptor: dict[str, Any] = json.loads(self._handle.descriptor)
        return descriptor

    def _then(self, method: str, *arguments: Any) -> "Tensor":
        handle = getattr(self._handle, method)(*arguments)
        return Tensor(handle, self._source, (*self._calls, (method, arguments)))

    def _view(self, **op: object) -> "Tensor":
        return self._then("view", json.dumps(op))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor of rank 0 has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[k] for k in range(len(self)))

    def __bool__(self) -> bool:
        if self.size != 1:
            raise RequestError(f"a tensor of shape {self.shape} is neither true nor false")
        return bool(self.to_numpy())

    def __getitem__(self, key: _index.Key) -> "Tensor":
        """NumPy's basic indexing: integers, slices, `...` and `None`."""
        ranges, shape = _index.resolve(key, self.shape)
        view = self
        if tuple(map(len, ranges)) != self.shape:
            ends = [sorted((taken[0], taken[-1])) if taken else (0, -1) for taken in ranges]
            view = view._view(slice=[{"start": low, "end": high + 1} for low, high in ends])
        for axis, taken in enumerate(ranges):
            if len(taken) > 1 and abs(taken.step) > 1:
                view = view._every(abs(taken.step), axis)
            if len(taken) > 1 and taken.step < 0:
                view = view.flip(axis)
        return view if view.shape == tuple(shape) else view.reshape(shape)

    def _every(self, step: int, axis: int) -> "Tensor":
        """The first column of `axis` folded into rows of `step`. Its last row has one element."""
        before, extent, after = self.shape[:axis], self.shape[axis], self.shape[axis + 1 :]
        rows, skip = extent // step + 1, (slice(None),) * axis
        # A second copy of the axis fills up the last row.
        twice = (
            self[*skip, None].expand(before, 2, extent, after).reshape(before, 2 * extent, after)
        )
        return twice[*skip, : rows * step].reshape(before, rows, step, after)[*skip, :, 0]

    def reshape(self, *shape: Integers) -> "Tensor":
        """The same elements in row-major order, in a new shape. One extent may be -1."""
        return self._view(reshape=_integers(*shape))

    def permute(self, *axes: Integers) -> "Tensor":
        """Reorders the axes: new axis `k` is old axis `axes[k]`."""
        return self._view(permute=_integers(*axes))

    @property
    def T(self) -> "Tensor":
        """The axes in reverse order."""
        return self.permute(reversed(range(self.ndim)))

    def flip(self, *axes: Integers) -> "Tensor":
        """Reverses these axes, or all if none is given."""
        return self._view(flip=_integers(*axes or range(self.ndim)))

    def expand(self, *shape: Integers) -> "Tensor":
        """Repeats axes of extent 1 and adds leading ones, as `numpy.broadcast_to` does."""
        return self._view(expand=_integers(*shape))

    def astype(self, dtype: DTypeLike) -> "Tensor":
        """The values in a type of NumPy's, or one such as `"bfloat16"` or `"int4"`.

        Reading a value that is out of the type's range is an error.
        """
        return self._then("astype", _type_name(dtype))

    def quantize(
        self, scheme: str, block: Integers | None = None, scale_type: DTypeLike = "float32"
    ) -> "Tensor":
        """The tensor as codes of a `scheme` such as `"q4s"`, with a scale for each `block`.

        The block is aligned to the last axes; without it there is one scale. `save` writes the
        codes and scales, and reading gives their products.
        """
        extents = None if block is None else tuple(_integers(block))
        if extents and min(extents) < 0:
            raise RequestError(f"the block {extents} has a negative extent")
        return self._then("quantize", scheme, extents, _type_name(scale_type))

    def to_numpy(self) -> NDArray[Any]:
        """Reads the values into a new array, in C order."""
        return self._handle.dense()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise RequestError("a tensor has no array to share: reading it makes a new one")
        return np.asarray(self.to_numpy(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        """Reads the values into host memory, which the consumer takes over."""
        return self.to_numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return np.empty(0).__dlpack_device__()

    def to_scipy(self, format: str | None = None, *, copy: bool = True) -> Any:
        """A SciPy sparse array. CSR, CSC and BSR stay what they are; all else becomes COO.

        `format`, such as `"csr"` or `"bsr:4x4"`, converts first. With `copy=False` the result
        keeps the arrays as they were read, and those are read-only.
        """
        return _export.to_scipy(self._handle, format, copy)

    def to_sparse(self, format: str | None = None, *, copy: bool = True) -> Any:
        """A PyData/Sparse array with its fill. GCXS, CSR, CSC and BSR become GCXS; all else COO.

        `format` and `copy` are as for `to_scipy`.
        """
        return _export.to_sparse(self._handle, format, copy)
