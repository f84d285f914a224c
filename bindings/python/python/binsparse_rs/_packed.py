"""A caller's codes and operands as one tensor."""

import re
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import _core
from ._cuda import on_device
from ._device import DeviceTensor
from ._errors import RequestError
from ._tensor import Tensor, from_array, from_own_handle
from ._types import type_name
from ._views import Integers, integers


def from_packed(
    codes: object,
    dtype: Any,
    scales: object = None,
    *,
    block: Integers | None = None,
    shape: Integers | None = None,
    axis: int = -1,
    table: Sequence[float] | None = None,
    **operands: object,
) -> Tensor | DeviceTensor:
    """The tensor `(table[code] - zeros) * scales + offsets`, on the device that `codes` is on.

    - `codes`: bytes or 32-bit integers, each with several of `dtype` along `axis`, low bits first.
    - `shape`: the tensor's, if the last of those along `axis` are padding.
    - `scales`, and `zeros`, `offsets`, `scales_scales` and the other operands: arrays or tensors
      with one element for each block, or numbers.
    - `block`: aligned to the last axes. It is needed only if it does not divide the shape.
    """
    units, name = from_array(codes), type_name(dtype)
    if not -units.ndim <= axis < units.ndim:
        raise RequestError(f"codes of shape {units.shape} have no axis {axis}")
    if units._handle.is_quantized:
        raise RequestError("`codes` has scales already; give plain bytes or integers")
    width = re.search(r"[1-9]\d*", name)
    axis, full = axis % units.ndim, list(units.shape)
    full[axis] *= max(units.dtype.itemsize * 8 // int(width[0] if width else 8), 1)
    logical = full if shape is None else integers(shape)
    padding = sum(full) - sum(logical)
    if padding < 0 or logical != [n - padding * (k == axis) for k, n in enumerate(full)]:
        raise RequestError(f"the codes have the shape {tuple(full)}, which cannot be {shape}")

    sides = None if block is None else integers(block)
    if sides is not None:
        if len(sides) > len(full) or min(sides, default=1) < 1:
            raise RequestError(f"the block {block} needs at most {len(full)} extents of 1 or more")
        sides = [1] * (len(full) - len(sides)) + sides
    parts: list[Any] = []
    for role, given in {"scales": scales, **operands}.items():
        if given is not None:
            bits = _bits_of_powers(given)
            operand = _beside(units, _as_operand(role, given if bits is None else bits))
            operand = operand.reshape(*[1] * (len(full) - operand.ndim), *operand.shape)
            own = _block(role, logical, operand.shape, sides)
            # An axis without codes has no blocks, whatever was given for it.
            operand = operand[tuple(slice(None if n else 0) for n in logical)]
            parts.append((role, operand._handle, own, bits is not None))
    entries = None if table is None else [float(entry) for entry in table]
    how: _core._Codes = {"dtype": name, "axis": axis, "padding": padding, "table": entries}
    handle = units._handle
    if isinstance(handle, _core.Handle):
        return from_own_handle(_core.host_from_packed(handle, how, parts))
    return DeviceTensor(on_device(handle.index, lambda: _core.cuda_from_packed(handle, how, parts)))


def _bits_of_powers(given: Any) -> object:
    """The bytes of an array of `float8_e8m0`, which no tensor can hold, or None for any other."""
    if not str(getattr(given, "dtype", "")).endswith("float8_e8m0fnu"):
        return None
    is_torch = str(given.dtype).startswith("torch.")
    return given.view(sys.modules["torch"].uint8 if is_torch else np.uint8)


def _as_operand(role: str, given: object) -> Tensor | DeviceTensor:
    """A number or an array as a tensor of a type that operands can have."""
    operand = from_array(np.float32(given) if isinstance(given, int | float) else given)
    if operand._handle.is_quantized:
        raise RequestError("give a quantized operand's own parts, such as `scales_scales`")
    if operand.dtype.itemsize == 1 or operand.dtype in (np.float16, np.float32):
        return operand
    wide = operand.to_numpy()
    with np.errstate(over="ignore"):
        narrow = wide.real.astype(np.float32)
    if not np.array_equal(narrow, wide, equal_nan=True):
        raise RequestError(f"{role} of {wide.dtype} would be rounded; make them float32 first")
    return from_array(narrow)


def _beside(codes: Tensor | DeviceTensor, operand: Tensor | DeviceTensor) -> Tensor | DeviceTensor:
    """An operand on the same device as the codes."""
    where = getattr(codes, "device", None)
    if isinstance(operand, DeviceTensor):
        if operand.device == where:
            return operand
        operand = operand.to_host()
    return operand.to_device(where) if where else operand


def _block(
    role: str, shape: list[int], grid: tuple[int, ...], given: list[int] | None
) -> list[int]:
    """The block that gives an operand its grid: the caller's, or else one that divides the shape."""
    if len(grid) == len(shape):
        pairs = list(zip(shape, grid, strict=True))
        if given and [-(-n // k) for n, k in zip(shape, given)] == list(grid):
            return given
        # With a block given, only an operand that is coarser along whole axes may differ from it.
        is_coarser = not given or all(
            count == 1 or count * side == n for (n, count), side in zip(pairs, given, strict=True)
        )
        if is_coarser and all(n == 0 or count > 0 and n % count == 0 for n, count in pairs):
            return [n // count if n else 1 for n, count in pairs]
    blocks = f"blocks of {tuple(given)}" if given else "equal blocks; give `block`"
    raise RequestError(f"{role} of shape {grid} do not cut the shape {tuple(shape)} into {blocks}")
