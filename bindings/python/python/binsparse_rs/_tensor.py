"""The lazy tensor."""

import json
import operator
from collections.abc import Callable, Mapping
from copy import deepcopy
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from . import _core, _export, _index, _to_torch
from ._batches import Batches, BatchOptions
from ._cuda import index_of, on_device
from ._device import DeviceTensor
from ._errors import RequestError
from ._import import shares_memory, to_handle
from ._numpy import ArrayBehaviour
from ._resident import ResidentTensor, Upload
from ._types import type_name
from ._views import Integers, Views, integers

GivenDescriptor: TypeAlias = Mapping[str, Any] | str | PathLike[str] | None
"""A descriptor for arrays that have none, or the path of its JSON."""
Call: TypeAlias = tuple[str, tuple[Any, ...]]
"""A method of the core's tensor, and its arguments."""
Source: TypeAlias = tuple[Callable[..., "Tensor"], tuple[Any, ...]]
"""The function that made a tensor, such as `_reopen`, and its arguments."""


class Opening(NamedTuple):
    """All that it takes to open a file again, and find the same `version` of it."""

    path: str
    group: str | None
    repair: bool
    follow_links: bool
    raw: bool
    descriptor: str | None = None
    arrays: tuple[tuple[str, str], ...] = ()
    version: str | None = None

    @classmethod
    def of(cls, path: str | PathLike[str], group: str | None, *flags: bool) -> "Opening":
        repair, follow_links, raw = flags
        return cls(str(Path(path).absolute()), group, repair, follow_links, raw)

    def under(self, descriptor: GivenDescriptor, arrays: Mapping[str, str] | None) -> "Opening":
        """The text is kept, so a pickle does not depend on the descriptor's file."""
        if descriptor is None and not arrays:
            return self
        text = None
        if isinstance(descriptor, Mapping):
            text = json.dumps(descriptor, default=operator.index)
        elif descriptor is not None:
            text = Path(descriptor).read_text(encoding="utf-8")
        return self._replace(descriptor=text, arrays=tuple((arrays or {}).items()))


def open(
    path: str | PathLike[str],
    group: str | None = None,
    *,
    repair: bool = False,
    follow_links: bool = False,
    raw: bool = False,
    descriptor: GivenDescriptor = None,
    arrays: Mapping[str, str] | None = None,
) -> "Tensor":
    """The tensor in a file, or the one of many that `group` names. Its data is not read yet.

    `repair` reads it at once, sorts unsorted indices and sums duplicates. `follow_links` reads a
    `.zarr` or `.bspnpy` directory whose files are symbolic links. `raw` opens a part of a packed
    layer. `descriptor` describes arrays that have none, and `arrays` maps its names to the file's.
    """
    return _open(Opening.of(path, group, repair, follow_links, raw).under(descriptor, arrays))


def _open(opening: Opening) -> "Tensor":
    handle = _core.open(opening.path, opening)
    return Tensor(handle, (_reopen, (opening._replace(version=handle.file_version),)), ())


_kept: dict[object, "Tensor"] = {}
"""The last tensor that was dear to open, by its opening and the state of its file."""


def _reopen(opening: Opening) -> "Tensor":
    """Unpickles a tensor. A worker does so for each task, and would parse or inflate it each time."""
    file = Path(opening.path).stat()
    key = opening, file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns
    if (tensor := _kept.get(key)) is None:
        tensor = _open(opening)
        if tensor._handle.holds_whole_arrays:
            _kept.clear()
            _kept[key] = tensor
    return tensor


def from_array(x: object) -> "Tensor | DeviceTensor":
    """An array of NumPy, SciPy, PyData/Sparse, PyTorch or DLPack as a tensor in the same layout.

    It shares the array's memory where it can, so leave the array unchanged while it is in use. A
    dense array on a CUDA device is copied there, and gives a `DeviceTensor`.
    """
    if isinstance(x, Tensor | DeviceTensor):
        return x
    handle = to_handle(x)
    if isinstance(handle, _core.DeviceHandle):
        return DeviceTensor(handle)
    # What came by DLPack may be impossible to copy or to pickle.
    if hasattr(x, "__dlpack__") and not isinstance(x, np.ndarray):
        return from_own_handle(handle)
    return Tensor(handle, (_from_host_array, (x,)), ())


def _from_host_array(x: object) -> "Tensor":
    tensor = from_array(x)
    assert isinstance(tensor, Tensor)
    return tensor


class _Parts:
    """A tensor's own handle as its source. Only a copy or a pickle takes its arrays out."""

    def __init__(self, handle: _core.Handle) -> None:
        self.handle = handle

    def __getstate__(self) -> Any:
        arrays = [(name, (dtype, data)) for name, dtype, data in self.handle.arrays(False)]
        return self.handle.descriptor, arrays

    def __setstate__(self, state: Any) -> None:
        self.handle = _core.from_parts(*state)

    def tensor(self) -> "Tensor":
        return Tensor(self.handle, (_Parts.tensor, (self,)), ())


class _DefaultBlock:
    """The block that a quantized tensor's first result chooses, which a copy must have too."""

    def __init__(self, handle: _core.Handle) -> None:
        self.handle = handle

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (self.handle.scale_block(),)


def from_own_handle(handle: _core.Handle) -> "Tensor":
    """The tensor of a handle that has no view and no cast."""
    return _Parts(handle).tensor()


def _rebuild(source: Source, calls: tuple[Call, ...]) -> "Tensor":
    function, arguments = source
    tensor = function(*arguments)
    for method, arguments in calls:
        tensor = tensor._then(method, *arguments)
    return tensor


class Tensor(Views, ArrayBehaviour):
    """A tensor from `open` or `from_array`, seen through any number of operations.

    Views read nothing and give a new tensor. Arithmetic and comparisons read it, and give NumPy's
    result. Data is checked when it is read.
    """

    __slots__ = ("_calls", "_handle", "_source")
    _handle: _core.Handle

    def __init__(self, handle: _core.Handle, source: Source, calls: tuple[Call, ...]) -> None:
        self._handle, self._source, self._calls = handle, source, calls

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self._source, self._calls)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Tensor":
        """A file's tensor cannot change, so it is not opened again for each of xarray's copies."""
        if self._handle.file_version:
            return self
        return _rebuild(deepcopy(self._source, memo), deepcopy(self._calls, memo))

    def __dask_tokenize__(self) -> object:
        from dask.base import tokenize

        return tokenize(type(self).__name__, self._source[1], self._calls)

    def __str__(self) -> str:
        return repr(self) if self.shape else str(self.to_numpy())

    def __repr__(self) -> str:
        return f"<binsparse_rs.Tensor {self.shape} {self.dtype}>"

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
        """The elements that share a scale, or None if there are no scales."""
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

    def item(self, *position: Any) -> Any:
        """Reads one element as a Python scalar: the only one, or the one at `position`."""
        key = tuple(integers(*position))
        flat = self.reshape(-1) if len(key) == 1 else self
        return flat[key]._only(RequestError).item()

    def copy(self) -> "Tensor":
        """The same tensor, whose indexing reads at once and gives NumPy arrays.

        Dask copies what it is given, so this is how its chunks become NumPy arrays.
        """
        return _ReadingTensor(self._handle, self._source, self._calls)

    def astype(self, dtype: Any) -> "Tensor":
        """The values in a type of NumPy's or PyTorch's, or one such as `"bfloat16"` or `"int4"`.

        Reading a value that is out of the type's range is an error.
        """
        return self._then("astype", type_name(dtype))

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
        extents = block if block is None or isinstance(block, str) else tuple(integers(block))
        scales = None if scale_type is None else type_name(scale_type)
        handle = self._handle.quantize(scheme, extents, scales, meter)
        # A pickle leaves the meter out, since another process could not report to it.
        arguments = scheme, _DefaultBlock(handle) if block is None else extents, scales
        return Tensor(handle, self._source, (*self._calls, ("quantize", arguments)))

    def to_numpy(self, out: NDArray[Any] | None = None) -> NDArray[Any]:
        """Reads the values into a new array in C order, or into `out`, which is returned.

        `out` must have the tensor's shape and type. After an error it may be partly written.
        """
        # Lists of rows come again and again, and only these results can lie in recycled memory.
        if out is None and any(method == "take" for method, _ in self._calls):
            return _export.dense_bits(_export.as_values(self._handle))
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

    def to_torch(self, device: object = "cpu", sparse: object = False) -> Any:
        """The values as a `torch.Tensor`. On a CUDA device they are made dense there.

        `bfloat16` and the 8-bit floats keep their type. With `sparse=True` CSR, CSC and BSR stay
        what they are, and all else becomes COO. A format, such as `"csr"`, converts first.
        """
        return _to_torch.to_torch(self._handle, device, sparse)

    def to_device(self, device: object = "cuda") -> DeviceTensor:
        """The tensor made dense on a CUDA device. Codes stay codes."""
        return _to_torch.to_device(self._handle, device)

    def upload(self, device: object = "cuda") -> ResidentTensor:
        """Checks the stored data and sends it to a CUDA device, to be made dense many times."""
        index = index_of(device)
        handle = on_device(index, lambda: self._handle.upload(index))
        return ResidentTensor(Upload(handle, index, self.shape, self.dtype, self.element_type))

    def batches(
        self,
        size: int,
        *,
        shuffle: bool = False,
        seed: int | None = None,
        device: object = None,
        sparse: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        buffer: int | None = None,
    ) -> Batches:
        """Minibatches of `size` rows, each with its row numbers. Every loop over them is an epoch.

        They are NumPy's or SciPy's, or with a `device` PyTorch's. Each row comes once in an epoch,
        at one of `world_size` ranks, which are by default those of `torch.distributed`. A file is
        shuffled by chunks, and then within about `buffer` bytes.
        """
        options = BatchOptions.of(size, shuffle, seed, (rank, world_size), buffer)
        return Batches(self, options, device, sparse)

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
