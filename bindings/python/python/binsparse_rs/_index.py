"""NumPy's indexing, resolved against a shape into the core's view operations.

`x[1, :, [4, 0]]` of a `(5, 6, 7)` tensor is a slice to `(1, 6, 7)`, a `take` of 4 and 0 along
the last axis, and a reshape that drops the first. As in NumPy the list's axis comes first, since a
slice stands between it and the integer, so the result has the shape `(2, 6)`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from operator import index
from types import EllipsisType
from typing import Any, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ._cuda import on_host

Item: TypeAlias = SupportsIndex | slice | EllipsisType | Sequence[Any] | NDArray[Any] | None
Key: TypeAlias = Item | tuple[Item, ...]
_Parsed: TypeAlias = int | slice | EllipsisType | NDArray[Any] | None


@dataclass
class Picks:
    """The elements that lists, arrays and masks name."""

    axes: list[int]
    """The axes that they index. Several are first merged into one."""
    positions: NDArray[np.int64]
    """The positions along the merged axis, in the shape that the result gives them."""
    place: int
    """Where the merged axis goes among the other axes."""


def resolve(key: Key, shape: tuple[int, ...]) -> tuple[list[range], Picks | None, list[int]]:
    """The range that is cut from each axis, what is then picked, and the result's shape."""
    items = [_parse(item) for item in (key if isinstance(key, tuple) else [key])]
    ellipses = sum(item is Ellipsis for item in items)
    indexed = sum(map(_axes_indexed, items))
    if ellipses > 1:
        raise IndexError("an index can have only one ellipsis")
    if indexed > len(shape):
        raise IndexError(f"{indexed} indices are too many for the shape {shape}")

    ranges: list[range] = []
    result: list[int] = []
    arrays: dict[int, NDArray[Any]] = {}
    # For each integer or array: its place in the key, in the tensor's axes and in the result's.
    places: list[tuple[int, int, int]] = []
    for place, item in enumerate(items if ellipses else [*items, ...]):
        axis = len(ranges)
        if item is None:
            result.append(1)
        elif item is Ellipsis:
            skipped = shape[axis : axis + len(shape) - indexed]
            ranges.extend(map(range, skipped))
            result.extend(skipped)
        elif isinstance(item, slice):
            ranges.append(range(shape[axis])[item])
            result.append(len(ranges[axis]))
        elif isinstance(item, int):
            _check_position(item, axis, shape[axis])
            ranges.append(range(item % shape[axis], item % shape[axis] + 1))
            places.append((place, axis, len(result)))
        else:
            extents = shape[axis : axis + _axes_indexed(item)]
            if item.dtype == bool and item.shape != extents:
                raise IndexError(f"a mask of shape {item.shape} does not fit axes of {extents}")
            arrays.update(enumerate(item.nonzero() if item.dtype == bool else [item], axis))
            ranges.extend(map(range, extents))
            places.append((place, axis, len(result)))
    if not arrays:
        return ranges, None, result
    are_neighbours = places[-1][0] - places[0][0] == len(places) - 1
    _, place, at = places[0] if are_neighbours else (0, 0, 0)
    positions = _merged(arrays, shape)
    result[at:at] = positions.shape
    return ranges, Picks(list(arrays), positions, place), result


def _parse(item: Item) -> _Parsed:
    if item is None or item is Ellipsis or isinstance(item, slice) or type(item) is int:
        return item
    if getattr(item, "ndim", 0) > 0 or isinstance(item, Sequence):
        array = np.asarray(on_host(item))
        # NumPy makes floats of an empty list.
        if array.size == 0 and isinstance(item, Sequence):
            return array.astype(np.int64)
        if array.dtype.kind in "biu":
            return array
        raise IndexError(f"an array of indices holds integers or booleans, not {array.dtype}")
    if isinstance(item, SupportsIndex) and not isinstance(item, bool):
        return index(item)
    raise IndexError(
        "a tensor takes integers, slices, lists, arrays, masks, ... and None as indices, "
        f"not {type(item).__name__}"
    )


def _axes_indexed(item: _Parsed) -> int:
    if isinstance(item, np.ndarray) and item.dtype == bool:
        return item.ndim
    return item is not None and item is not Ellipsis


def _check_position(position: int, axis: int, extent: int) -> None:
    if not -extent <= position < extent:
        raise IndexError(f"the index {position} is outside axis {axis}, of extent {extent}")


def _merged(arrays: dict[int, NDArray[Any]], shape: tuple[int, ...]) -> NDArray[np.int64]:
    """The row-major positions, among the indexed axes, of the elements that the arrays name."""
    try:
        columns = np.broadcast_arrays(*arrays.values())
    except ValueError:
        shapes = [array.shape for array in arrays.values()]
        raise IndexError(f"arrays of indices of the shapes {shapes} do not broadcast") from None
    if prod(shape[axis] for axis in arrays) >= 2**63:
        raise IndexError("the axes that arrays index have 2^63 elements or more together")
    positions = np.zeros(columns[0].shape, np.int64)
    for axis, column in zip(arrays, columns, strict=True):
        if column.size:
            for extreme in (column.min(), column.max()):
                _check_position(int(extreme), axis, shape[axis])
            positions = positions * shape[axis] + column.astype(np.int64) % shape[axis]
    return positions
