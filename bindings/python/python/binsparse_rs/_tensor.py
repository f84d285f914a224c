"""The lazy tensor."""

import json
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from math import prod
from operator import index
from os import PathLike
from pathlib import Path
from typing import Any, Literal, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from . import _core, _export, _index
from ._errors import RequestError
from ._import import shares_memory, to_handle
from ._numpy import ArrayBehaviour

Integers: TypeAlias = SupportsIndex | Iterable[SupportsIndex]
Call: TypeAlias = tuple[str, tuple[Any, ...]]
"""A method of the core's tensor, and its arguments."""
Source: TypeAlias = tuple[Callable[..., "Tensor"], tuple[Any, ...]]
"""`_open` or `from_array`, and its arguments."""


def open(
    path: str | PathLike[str],
    group: str | None = None,
    *,
    repair: bool = False,
    follow_links: bool = False,
) -> "Tensor":
    """The tensor in a file, or in a `group` of it. A container's data is not read yet.

    `repair` reads it at once, sorts unsorted indices and sums duplicates. `follow_links` reads a
    `.zarr` or `.bspnpy` directory whose files are symbolic links.
    """
    return _open(str(Path(path).absolute()), group, repair, follow_links, None)


def _open(
    path: str, group: str | None, repair: bool, follow_links: bool, version: str | None
) -> "Tensor":
    """Opens only this `version` of the file, if one is given."""
    handle = _core.open(path, group, repair, follow_links, version)
    return Tensor(handle, (_open, (path, group, repair, follow_links, handle.file_version)), ())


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
    groups: Iterable[Any] = (value if np.iterable(value) else [value] for value in values)
    return [index(number) for group in groups for number in group]


def _span(taken: range) -> dict[str, int | None]:
    """A range as the core's slice, in which a negative end would count from the axis's end."""
    if len(taken) < 2:
        start = max(taken.start, 0)
        return {"start": start, "end": start + len(taken)}
    end = taken[-1] + (1 if taken.step > 0 else -1)
    return {"start": taken.start, "end": end if end >= 0 else None, "step": taken.step}


def _type_name(dtype: DTypeLike) -> str:
    """Takes NumPy's types, and the format's names for those that NumPy lacks."""
    try:
        return np.dtype(dtype).name
    except TypeError:
        return str(dtype)


class Tensor(ArrayBehaviour):
    """A tensor from `open` or `from_array`, seen through any number of operations.

    Views read nothing and give a new tensor. Arithmetic and comparisons read it, and give NumPy's
    result. Data is checked when it is read.
    """

    __slots__ = ("_calls", "_handle", "_source")

    def __init__(self, handle: _core.Handle, source: Source, calls: tuple[Call, ...]) -> None:
        self._handle, self._source, self._calls = handle, source, calls

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self._source, self._calls)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Tensor":
        """A file's tensor cannot change, so it is not opened again for each of xarray's copies."""
        if self._handle.file_version:
            return self
        return _rebuild(deepcopy(self._source, memo), self._calls)

    def __dask_tokenize__(self) -> object:
        from dask.base import tokenize

        return tokenize(type(self).__name__, self._source[1], self._calls)

    def __str__(self) -> str:
        return repr(self) if self.shape else str(self.to_numpy())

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
    def nnz(self) -> int:
        """The entries that `to_scipy()` would give: those stored, or the nonzeros if all are."""
        return self._handle.nnz()

    @property
    def fill_value(self) -> Any:
        """The value of the elements that are not stored."""
        return self.dtype.type(self._handle.fill_value())

    @property
    def chunks(self) -> tuple[int, ...]:
        """The smallest window that is read without waste, such as one row of a CSR matrix.

        Dask's default chunks are multiples of it.
        """
        return tuple(self._handle.chunks())

    @property
    def scale_block(self) -> tuple[int, ...] | None:
        """The elements that share a scale in a dense output, or None if there are no scales."""
        block = self._handle.scale_block()
        return None if block is None else tuple(block)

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

    def __getitem__(self, key: _index.Key) -> "Tensor":
        """NumPy's indexing, as a view: integers, slices, lists, arrays, masks, `...` and `None`."""
        ranges, picks, shape = _index.resolve(key, self.shape)
        view = self
        if ranges != list(map(range, self.shape)):
            view = view._view(slice=list(map(_span, ranges)))
        if picks:
            view = view._merge(picks.axes, picks.place)
            view = view._then("take", picks.place, picks.positions.reshape(-1))
        return view if view.shape == tuple(shape) else view.reshape(shape)

    def _merge(self, axes: list[int], place: int) -> "Tensor":
        """Makes one axis of `axes`, and puts it after `place` of the others."""
        order = [axis for axis in range(self.ndim) if axis not in axes]
        order[place:place] = axes
        view = self if order == sorted(order) else self.permute(order)
        shape, end = view.shape, place + len(axes)
        merged = (*shape[:place], prod(shape[place:end]), *shape[end:])
        return view if merged == shape else view.reshape(merged)

    def take(
        self,
        indices: ArrayLike,
        axis: int | None = None,
        out: None = None,
        mode: Literal["raise"] = "raise",
    ) -> "Tensor":
        """The elements at `indices` along `axis`, or of the flat tensor, as `numpy.take` gives."""
        if out is not None or mode != "raise":
            # On a TypeError, `numpy.take` reads the tensor and does the work itself.
            raise TypeError("a view takes neither `out` nor another `mode`")
        positions = np.asarray(indices)
        if positions.dtype == bool or positions.size == 0:
            positions = positions.astype(np.int64)
        if axis is None:
            return self.reshape(-1)[positions]
        before = (slice(None),) * np.lib.array_utils.normalize_axis_index(axis, self.ndim)
        return self[*before, positions]

    def item(self, *position: Any) -> Any:
        """Reads one element as a Python scalar: the only one, or the one at `position`."""
        key = tuple(_integers(*position))
        flat = self.reshape(-1) if len(key) == 1 else self
        return flat[key]._only(RequestError).item()

    def copy(self) -> "Tensor":
        """The same tensor, whose indexing reads at once and gives NumPy arrays.

        Dask copies what it is given, so this is how its chunks become NumPy arrays.
        """
        return _ReadingTensor(self._handle, self._source, self._calls)

    def reshape(self, *shape: Integers, order: Literal["C", "F"] = "C") -> "Tensor":
        """The same elements in a new shape. One extent may be -1."""
        if order == "F":
            return self.T.reshape(_integers(*shape)[::-1]).T
        if order != "C":
            raise TypeError(f'the order of a view is "C" or "F", not {order!r}')
        return self._view(reshape=_integers(*shape))

    def permute(self, *axes: Integers) -> "Tensor":
        """Reorders the axes: new axis `k` is old axis `axes[k]`."""
        return self._view(permute=_integers(*axes))

    def transpose(self, *axes: Integers | None) -> "Tensor":
        """`permute`, or `T` if no axes are given."""
        given = [axis for axis in axes if axis is not None]
        return self.permute(*given) if given else self.T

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
        self,
        scheme: str,
        block: Integers | Literal["all"] | None = None,
        scale_type: DTypeLike | None = None,
        *,
        meter: _core.Meter | None = None,
    ) -> "Tensor":
        """The tensor as codes of a `scheme` such as `"q4_0"`, with a scale for each `block`.

        The block is aligned to the last axes, and `"all"` gives one scale. Without a `block` or a
        `scale_type`, the scheme's own applies. `save` writes the codes and scales, and reading
        gives their values. A `meter` then has the block that was used, and the error.
        """
        extents = block if block is None or isinstance(block, str) else tuple(_integers(block))
        arguments = scheme, extents, None if scale_type is None else _type_name(scale_type)
        # A pickle leaves the meter out, since another process could not report to it.
        calls = (*self._calls, ("quantize", arguments))
        return Tensor(self._handle.quantize(*arguments, meter), self._source, calls)

    def to_numpy(self, out: NDArray[Any] | None = None) -> NDArray[Any]:
        """Reads the values into a new array in C order, or into `out`, which is returned.

        `out` must have the tensor's shape and type. After an error it may be partly written.
        """
        if out is None:
            return self._handle.dense(None)
        if (out.shape, out.dtype) != (self.shape, self.dtype):
            raise RequestError(
                f"`out` must be {self.shape} {self.dtype}, and is {out.shape} {out.dtype}"
            )
        is_direct = type(out) is np.ndarray and out.flags.carray
        if is_direct and not shares_memory(self._source[1][0], out):
            self._handle.dense(out.reshape(-1))
        else:
            out[...] = self._handle.dense(None)
        return out

    toarray = to_numpy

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


class _ReadingTensor(Tensor):
    """What `Tensor.copy` gives."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor.copy, (Tensor(self._handle, self._source, self._calls),)

    def __getitem__(self, key: _index.Key) -> Any:
        return super().__getitem__(key).to_numpy()
