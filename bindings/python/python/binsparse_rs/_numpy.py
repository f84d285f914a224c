"""What makes a lazy tensor behave as an array: each of these reads it, and asks NumPy."""

import operator
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ._errors import RequestError


def _forward(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: function(self.to_numpy(), *others)


def _both_ways(function: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _forward(function), lambda self, other: function(other, self.to_numpy())


class ArrayBehaviour:
    """NumPy's operators, conversions and protocols, for a class with `size` and `to_numpy`.

    There is no `__array_ufunc__`: ufuncs read a tensor through `__array__` anyway, and with it
    xarray would take `chunks` for those of a Dask array.
    """

    __slots__ = ()

    @property
    def size(self) -> int:
        raise NotImplementedError

    def to_numpy(self) -> NDArray[Any]:
        raise NotImplementedError

    __eq__, __ne__ = _forward(operator.eq), _forward(operator.ne)
    __lt__, __le__ = _forward(operator.lt), _forward(operator.le)
    __gt__, __ge__ = _forward(operator.gt), _forward(operator.ge)
    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __matmul__, __rmatmul__ = _both_ways(operator.matmul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __divmod__, __rdivmod__ = _both_ways(divmod)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __lshift__, __rlshift__ = _both_ways(operator.lshift)
    __rshift__, __rrshift__ = _both_ways(operator.rshift)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __xor__, __rxor__ = _both_ways(operator.xor)
    __neg__, __pos__ = _forward(operator.neg), _forward(operator.pos)
    __abs__, __invert__ = _forward(operator.abs), _forward(operator.invert)
    __contains__ = _forward(operator.contains)

    def _only(self, error: type[Exception]) -> NDArray[Any]:
        """The array, if it has one element. Any other is refused before it is read."""
        if self.size != 1:
            raise error(f"only a tensor of one element is a scalar, and this one has {self.size}")
        return self.to_numpy()

    def __bool__(self) -> bool:
        return bool(self._only(RequestError))

    def __int__(self) -> int:
        return int(self._only(TypeError))

    def __float__(self) -> float:
        return float(self._only(TypeError))

    def __complex__(self) -> complex:
        return complex(self._only(TypeError))

    def __index__(self) -> int:
        return operator.index(self._only(TypeError))

    def __round__(self, digits: int | None = None) -> Any:
        return round(self._only(TypeError).flat[0], digits)

    def __format__(self, spec: str) -> str:
        return format(self._only(TypeError), spec) if spec else str(self)

    def tolist(self) -> Any:
        """Reads the values into nested lists."""
        return self.to_numpy().tolist()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise RequestError("a tensor has no array to share: reading it makes a new one")
        return np.asarray(self.to_numpy(), dtype)

    def __array_function__(
        self, function: Callable[..., Any], types: Collection[type], args: Any, kwargs: Any
    ) -> Any:
        """Lets NumPy's own code run. It calls a tensor's lazy methods, or else reads it.

        That changes nothing for NumPy, but xarray keeps only such objects unread.
        """
        if not all(issubclass(kind, np.ndarray | ArrayBehaviour) for kind in types):
            return NotImplemented
        return np.empty(0).__array_function__(function, (np.ndarray,), args, kwargs)

    def __dlpack__(self, **options: Any) -> Any:
        """Reads the values into host memory, which the consumer takes over."""
        return self.to_numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return np.empty(0).__dlpack_device__()
