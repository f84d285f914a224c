"""Tensors that stay sparse or packed on a CUDA device, and rows of them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _core
from ._cuda import on_device, on_host
from ._device import DeviceTensor
from ._errors import RequestError
from ._to_torch import checked_sparse


@dataclass(frozen=True)
class Upload:
    """What a resident tensor shares with all the rows that are taken from it."""

    handle: _core.ResidentHandle
    index: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    element_type: str

    @cached_property
    def all_rows(self) -> NDArray[np.int64]:
        """Indexing this gives NumPy's rules and errors, faster than any check of our own."""
        return np.arange(self.shape[0], dtype=np.int64)


class ResidentTensor:
    """A tensor on a CUDA device that is still sparse or packed. See `Tensor.upload`."""

    __slots__ = ("_rows", "_upload")

    def __init__(self, upload: Upload, rows: NDArray[np.int64] | None = None) -> None:
        self._upload, self._rows = upload, rows

    def __repr__(self) -> str:
        return f"<binsparse_rs.ResidentTensor {self.shape} on {self.device}>"

    @property
    def shape(self) -> tuple[int, ...]:
        """The extent of each axis."""
        whole = self._upload.shape
        return whole if self._rows is None else (*self._rows.shape, *whole[1:])

    @property
    def dtype(self) -> np.dtype[Any]:
        """As for `Tensor`."""
        return self._upload.dtype

    @property
    def element_type(self) -> str:
        """As for `Tensor`."""
        return self._upload.element_type

    @property
    def device(self) -> str:
        """The device, such as `"cuda:0"`."""
        return f"cuda:{self._upload.index}"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor of rank 0 has no length")
        return self.shape[0]

    def __getitem__(self, rows: Any) -> "ResidentTensor":
        """Some rows, by an integer, a slice, a list, or an array or a mask, which may be on a GPU."""
        if isinstance(rows, tuple) or not self._upload.shape:
            raise IndexError("only rows can be taken here; index other axes before `upload`")
        if type(rows) is not np.ndarray:
            rows = on_host(rows)
            # NumPy would take a tensor of one index for that integer.
            rows = np.asarray(rows) if hasattr(rows, "__array__") else rows
        return ResidentTensor(self._upload, np.asarray(self._listed()[rows]))

    def _listed(self) -> NDArray[np.int64]:
        return self._upload.all_rows if self._rows is None else self._rows

    def _dense(self, for_lending: bool) -> DeviceTensor:
        upload, rows = self._upload, self._rows
        flat = None if rows is None else rows.reshape(-1)
        dense = DeviceTensor(
            on_device(upload.index, lambda: upload.handle.dense(flat, for_lending))
        )
        return dense if rows is None or rows.ndim == 1 else dense.reshape(self.shape)

    def to_device(self) -> DeviceTensor:
        """Makes the tensor dense in new memory. Only a list of rows is sent to the device."""
        return self._dense(False)

    def to_torch(self, sparse: bool = False) -> Any:
        """`to_device().to_torch()`, or with `sparse` PyTorch's CSR."""
        if not sparse:
            return self._dense(True).to_torch()
        if len(self.shape) != 2:
            raise RequestError(f"CSR holds a matrix, and not the shape {self.shape}")
        parts = on_device(self._upload.index, lambda: self._upload.handle.sparse(self._listed()))
        arrays = (DeviceTensor(part).to_torch() for part in parts)
        return checked_sparse("csr", *arrays, self.shape, device=self.device)
