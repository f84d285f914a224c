"""The view operations, which a tensor has on the host and on a device alike."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from math import prod
from operator import index
from typing import Any, Literal, Self, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from . import _core, _index
from ._cuda import on_host
from ._errors import RequestError

Integers: TypeAlias = SupportsIndex | Iterable[SupportsIndex]


def integers(*values: Integers) -> list[int]:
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


class Views:
    """A shape and a type, and the operations that only change how the elements are found."""

    __slots__ = ()
    _handle: _core.Handle | _core.DeviceHandle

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
    def element_type(self) -> str:
        """The format's name for the type that the elements, or the codes, are kept in."""
        return self._handle.element_type

    def _then(self, method: str, *arguments: Any) -> Self:
        """The tensor after a method of its handle."""
        raise NotImplementedError

    def _view(self, **op: object) -> Self:
        return self._then("view", json.dumps(op))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor of rank 0 has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        return (self[k] for k in range(len(self)))

    def __getitem__(self, key: _index.Key) -> Self:
        """NumPy's indexing, as a view: integers, slices, lists, arrays, masks, `...` and `None`."""
        if type(key) is np.ndarray and key.dtype == np.int64 and key.ndim == 1:
            # A minibatch takes little longer than the lines below. They still name any fault.
            with suppress(RequestError):
                return self._then("take", 0, key.copy())
        ranges, picks, shape = _index.resolve(key, self.shape)
        view = self
        if ranges != list(map(range, self.shape)):
            view = view._view(slice=list(map(_span, ranges)))
        if picks:
            view = view._merge(picks.axes, picks.place)
            view = view._then("take", picks.place, picks.positions.reshape(-1))
        return view if view.shape == tuple(shape) else view.reshape(shape)

    def _merge(self, axes: list[int], place: int) -> Self:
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
    ) -> Self:
        """The elements at `indices` along `axis`, or of the flat tensor, as `numpy.take` gives."""
        if out is not None or mode != "raise":
            # On a TypeError, `numpy.take` reads the tensor and does the work itself.
            raise TypeError("a view takes neither `out` nor another `mode`")
        positions = np.asarray(on_host(indices))
        if positions.dtype == bool or positions.size == 0:
            positions = positions.astype(np.int64)
        if axis is None:
            return self.reshape(-1)[positions]
        before = (slice(None),) * np.lib.array_utils.normalize_axis_index(axis, self.ndim)
        return self[*before, positions]

    def reshape(self, *shape: Integers, order: Literal["C", "F"] = "C") -> Self:
        """The same elements in a new shape. One extent may be -1."""
        if order == "F":
            return self.T.reshape(integers(*shape)[::-1]).T
        if order != "C":
            raise TypeError(f'the order of a view is "C" or "F", not {order!r}')
        return self._view(reshape=integers(*shape))

    def permute(self, *axes: Integers) -> Self:
        """Reorders the axes: new axis `k` is old axis `axes[k]`."""
        return self._view(permute=integers(*axes))

    def transpose(self, *axes: Integers | None) -> Self:
        """`permute`, or `T` if no axes are given."""
        given = [axis for axis in axes if axis is not None]
        return self.permute(*given) if given else self.T

    @property
    def T(self) -> Self:
        """The axes in reverse order."""
        return self.permute(reversed(range(self.ndim)))

    def flip(self, *axes: Integers) -> Self:
        """Reverses these axes, or all if none is given."""
        return self._view(flip=integers(*axes or range(self.ndim)))

    def expand(self, *shape: Integers) -> Self:
        """Repeats axes of extent 1 and adds leading ones, as `numpy.broadcast_to` does."""
        return self._view(expand=integers(*shape))
