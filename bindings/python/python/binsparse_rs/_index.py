"""NumPy's basic indexing, resolved against a shape."""

from operator import index
from types import EllipsisType
from typing import SupportsIndex, TypeAlias

Item: TypeAlias = SupportsIndex | slice | EllipsisType | None
Key: TypeAlias = Item | tuple[Item, ...]


def resolve(key: Key, shape: tuple[int, ...]) -> tuple[list[range], list[int]]:
    """The coordinates taken along each axis, and the result's shape."""
    items = list(key) if isinstance(key, tuple) else [key]
    ellipses = [k for k, item in enumerate(items) if item is Ellipsis]
    indexed = sum(item is not None for item in items) - len(ellipses)
    if len(ellipses) > 1:
        raise IndexError("an index can have only one ellipsis")
    if indexed > len(shape):
        raise IndexError(f"{indexed} indices are too many for the shape {shape}")
    at = ellipses[0] if ellipses else len(items)
    items[at : at + 1] = [slice(None)] * (len(shape) - indexed)

    ranges: list[range] = []
    result: list[int] = []
    for item in items:
        axis = len(ranges)
        if item is None:
            result.append(1)
        elif isinstance(item, slice):
            taken = range(shape[axis])[item]
            ranges.append(taken)
            result.append(len(taken))
        else:
            low = _position(item, axis, shape[axis])
            ranges.append(range(low, low + 1))
    return ranges, result


def _position(item: object, axis: int, extent: int) -> int:
    is_array = getattr(item, "ndim", 0) > 0
    if isinstance(item, bool) or not isinstance(item, SupportsIndex) or is_array:
        raise IndexError(
            f"a tensor takes integers, slices, ... and None as indices, not {type(item).__name__}"
        )
    position = index(item)
    if not -extent <= position < extent:
        raise IndexError(f"the index {position} is outside axis {axis}, of extent {extent}")
    return position % extent
