"""Tensors on a CUDA device."""

from typing import TYPE_CHECKING, Any, Self

from numpy.typing import NDArray

from . import _core
from ._cuda import DLPACK_CUDA, on_device
from ._errors import RequestError
from ._types import type_name
from ._views import Views

if TYPE_CHECKING:
    from ._tensor import Tensor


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

    def astype(self, dtype: Any) -> "DeviceTensor":
        """The values in another type. Unless `dequantize` gives it, they pass through the host."""
        floats = ("float32", "float16", "bfloat16")
        if type_name(dtype) in floats and (
            self._handle.is_quantized or self.element_type in floats
        ):
            return self.dequantize(dtype)
        return self.to_host().astype(dtype).to_device(self.device)

    def quantize(self, *arguments: Any, **options: Any) -> "DeviceTensor":
        """As `Tensor.quantize`, with the values passing through the host."""
        return self.to_host().quantize(*arguments, **options).to_device(self.device)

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
        raise RequestError(f"the tensor is on {self.device}; use `to_torch()` or `to_numpy()`")

    # Python's own answers to these would be wrong without a word.
    __bool__ = __contains__ = __eq__ = __array__

    def to_torch(self, device: object = None) -> Any:
        """The values as a `torch.Tensor`, which on this device shares their memory if it can."""
        import torch

        # All work on the tensor has ended, so PyTorch need not be asked for its stream.
        shared = torch.from_dlpack(self.__dlpack__())
        return shared if device is None else shared.to(device)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Shares the values. Packed ones, and a view without rising strides, are copied."""
        handle = self._handle
        if handle.element_type.startswith("packed") and not (handle.is_quantized or copy is False):
            handle, copy = self.astype(self.dtype)._handle, None
        return on_device(handle.index, lambda: handle.dlpack(stream, max_version, dl_device, copy))

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CUDA, self._handle.index
