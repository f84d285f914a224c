"""Tensors on a CUDA device."""

from typing import TYPE_CHECKING, Any, Self

from numpy.typing import NDArray

from . import _core
from ._cuda import on_device
from ._errors import RequestError
from ._types import type_name
from ._views import Views

if TYPE_CHECKING:
    from ._tensor import Tensor

DLPACK_CUDA = 2


class DeviceTensor(Views):
    """A dense tensor on a CUDA device, whose memory PyTorch, CuPy and JAX can share by DLPack.

    Views copy nothing. A quantized tensor stays codes and operands until it is dequantized.
    """

    __slots__ = ("_handle",)
    _handle: _core.DeviceHandle

    def __init__(self, handle: _core.DeviceHandle) -> None:
        self._handle = handle

    def __repr__(self) -> str:
        kind = f"{self.element_type} codes" if self._handle.is_quantized else self.element_type
        return f"<binsparse_rs.DeviceTensor {self.shape} {kind} on {self.device}>"

    def __reduce__(self) -> tuple[Any, ...]:
        host = self.to_host()
        return type(host).to_device, (host, self.device)

    def _then(self, method: str, *arguments: Any) -> Self:
        return type(self)(self._call(method, *arguments))

    def _call(self, method: str, *arguments: Any) -> Any:
        return on_device(self._handle.index, lambda: getattr(self._handle, method)(*arguments))

    @property
    def device(self) -> str:
        """The device, such as `"cuda:0"`."""
        return f"cuda:{self._handle.index}"

    def contiguous(self) -> Self:
        """The tensor in row-major order: itself, or a copy. Codes stay codes."""
        return self._then("contiguous")

    def dequantize(self, dtype: Any = "float32") -> Self:
        """The values, in a new tensor of `float32`, `float16` or `bfloat16`."""
        return self._then("dequantize", type_name(dtype))

    @property
    def operands(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """Each operand's type, and the block of codes that share one of its elements."""
        listed = self._handle.operands()
        return {name: (dtype, tuple(block or self.shape)) for name, dtype, block in listed}

    @property
    def tables(self) -> dict[str, list[float]]:
        """The lookup tables, by the name of what they apply to. That of the codes is `"values"`."""
        return dict(self._handle.tables())

    def operand(self, name: str) -> Self:
        """An operand as it is stored, with one element for each block. See `codes`."""
        return self._then("operand", name)

    @property
    def codes(self) -> Self:
        """The elements as they are stored.

        Those narrower than a byte come as `uint8`, packed along the last axis from the low bits on.
        """
        return self._then("operand", None)

    def _operand_if_any(self, name: str) -> Self | None:
        return self.operand(name) if name in self.operands else None

    @property
    def scales(self) -> Self | None:
        """`operand("scales")`, if there are any."""
        return self._operand_if_any("scales")

    @property
    def zeros(self) -> Self | None:
        """`operand("zeros")`, if there are zero points."""
        return self._operand_if_any("zeros")

    @property
    def offsets(self) -> Self | None:
        """`operand("offsets")`, if there are any."""
        return self._operand_if_any("offsets")

    def to_host(self) -> "Tensor":
        """A copy in the host's memory. Codes stay codes."""
        from ._tensor import from_own_handle

        return from_own_handle(self._call("to_host"))

    def to_numpy(self) -> NDArray[Any]:
        """Copies the values to a new array."""
        return self.to_host().to_numpy()

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise RequestError(f"the tensor is on {self.device}; `to_numpy()` copies it to the host")

    def to_torch(self) -> Any:
        """The values as a `torch.Tensor`, which shares their memory where DLPack can."""
        import torch

        return torch.from_dlpack(self)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Shares the values. Quantized ones, and a view without rising strides, are copied."""
        return self._call("dlpack", stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CUDA, self._handle.index


class ResidentTensor:
    """A tensor on a CUDA device that is still sparse or packed. See `Tensor.upload`."""

    __slots__ = ("_handle", "_index", "shape")

    def __init__(self, handle: _core.ResidentHandle, index: int, shape: tuple[int, ...]) -> None:
        self._handle, self._index, self.shape = handle, index, shape

    def __repr__(self) -> str:
        return f"<binsparse_rs.ResidentTensor {self.shape} on {self.device}>"

    @property
    def device(self) -> str:
        """The device, such as `"cuda:0"`."""
        return f"cuda:{self._index}"

    def to_device(self) -> DeviceTensor:
        """Makes the tensor dense in new memory, and sends nothing more to the device."""
        return DeviceTensor(on_device(self._index, self._handle.materialize))

    def to_torch(self) -> Any:
        """`to_device().to_torch()`."""
        return self.to_device().to_torch()
