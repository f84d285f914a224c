"""From the core to the sparse arrays of SciPy and PyData/Sparse."""

from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._core import Handle
from ._errors import RequestError
from ._types import carrier


class Layout(NamedTuple):
    """A layout that one of the libraries has. CSR and CSC are GCXS of rank 2."""

    kind: Literal["coo", "gcxs", "bsr"]
    numbers: tuple[int, ...] = ()
    """The compressed axes, or the block's height and width."""

    @property
    def matrix_format(self) -> str:
        """What SciPy and PyTorch call it."""
        if self.kind != "gcxs":
            return self.kind
        return "csr" if self.numbers == (0,) else "csc"

    def overhangs(self, shape: tuple[int, ...]) -> bool:
        """Whether it has blocks that reach past a matrix of this shape."""
        return self.kind == "bsr" and any(n % k for n, k in zip(shape, self.numbers, strict=True))

    def __str__(self) -> str:
        numbers = ("x" if self.kind == "bsr" else ",").join(map(str, self.numbers))
        return f"{self.kind}:{numbers}" if numbers else self.kind


CSR = Layout("gcxs", (0,))


def _typed(stored: list[tuple[str, str, NDArray[np.uint8]]]) -> dict[str, NDArray[Any]]:
    """SciPy would copy a view whose base has many more elements, as an array of bytes has."""
    return {name: np.frombuffer(data.data, carrier(dtype)) for name, dtype, data in stored}


class Encoded:
    """A tensor with its view applied and both triangles, on its way to another library."""

    def __init__(self, handle: Handle, format: str | None, is_new: bool = False) -> None:
        self.handle, is_newer = handle.encode(format)
        self.is_new = is_new or is_newer
        """Whether nothing else has its arrays, so that they serve as their own copy."""
        self.shape = tuple(self.handle.shape)
        self.keys = self.handle.layout
        self.nearest = self._nearest()
        """The libraries' layout that is most like its own."""

    def _nearest(self) -> Layout:
        keys = self.keys
        levels, split, combine = keys["levels"], keys["split_dims"], keys["combine_dims"]
        order = keys["transpose"] or list(range(len(self.shape)))
        rows, blocks = levels[:2] == ["Dense(1)", "Sparse(1)"], levels[2:]
        if rows and not blocks and not combine:
            return Layout("gcxs", tuple(sorted(order[: len(split[0]) if split else 1])))
        dense_blocks = blocks in (["Dense(2)"], ["Dense(1)", "Dense(1)"])
        if rows and dense_blocks and not split and combine == [[0, 2], [1, 3]]:
            return Layout("bsr", tuple(max(keys["storage_shape"][2 + k], 1) for k in order))
        return Layout("coo")

    def arrays(self, layout: Layout, copy: bool) -> tuple[list[NDArray[Any]], NDArray[Any]]:
        """The signed pointers and indices, and the values, with nothing left implied."""
        is_so = layout.kind == "gcxs" and not self.keys["reshapes"] and self.nearest == layout
        exact = self if is_so else Encoded(self.handle, str(layout), self.is_new)
        stored, copy = exact.handle.arrays(copy and exact.is_new), copy and not exact.is_new
        arrays = _typed(stored)
        values, _ = arrays.pop("values"), arrays.pop("fill_value", None)
        if values.dtype.kind == "b":  # In a file, any byte but 0 is true.
            values = values.view(np.uint8) != 0
        if len(values) != (count := exact.keys["stored_values"]):
            values = np.repeat(values, count)
        elif copy:
            values = values.copy()
        largest = max([count, *exact.keys["storage_shape"], *self.shape])
        wide = largest >= 2**31 or any(array.itemsize == 8 for array in arrays.values())
        signed = np.dtype(np.int64 if wide else np.int32)
        indices = [
            array.view(signed)
            if not copy and array.itemsize == signed.itemsize
            else array.astype(signed)
            for array in arrays.values()
        ]
        return indices, values

    def fill(self) -> Any:
        """The value of what is not stored, as a scalar of NumPy's."""
        fill = self.handle.fill_value() if self.keys["has_fill"] else 0
        return np.dtype(self.handle.dtype).type(fill)

    def check_zero_fill(self, refusal: str) -> None:
        """Fails unless all bits of the fill are 0. `refusal` has `{}` in the fill's place."""
        if self.keys["has_fill"] and any((fill := self.fill()).tobytes()):
            raise RequestError(refusal.format(fill))


def as_values(handle: Handle) -> Handle:
    """The values, in a type that NumPy has. A needless cast would hide sums that overflow."""
    is_so = handle.element_type == handle.dtype and not handle.is_quantized
    return handle if is_so else handle.astype(handle.dtype)


def dense_bits(handle: Handle) -> NDArray[Any]:
    """Elements of whole bytes, in memory that later batches can use again."""
    return handle.dense_bytes().view(carrier(handle.element_type)).reshape(handle.shape)


def _encoded(handle: Handle, format: str | None) -> Encoded:
    """With values of a type that SciPy and PyData/Sparse have."""
    if handle.dtype == "float16":
        raise RequestError('SciPy and PyData/Sparse lack float16; use `astype("float32")` first')
    return Encoded(as_values(handle), format)


@lru_cache
def _without_arrays(layout: Layout, shape: tuple[int, ...]) -> Any:
    """A SciPy array to copy and fill. Its constructor would check the indices once more."""
    import scipy.sparse

    name = layout.matrix_format
    options = {"blocksize": layout.numbers} if name == "bsr" else {}
    array = getattr(scipy.sparse, f"{name}_array")(shape, **options)
    array.has_canonical_format = True
    if name != "coo":
        array.indptr = None
    return array


def to_scipy(handle: Handle, format: str | None, copy: bool) -> Any:
    """See `Tensor.to_scipy`."""
    shape = tuple(handle.shape)
    if not shape:
        raise RequestError("SciPy has no sparse array of rank 0")
    if copy and format in (None, "csr") and (stored := handle.scipy_csr()):
        *indices, values = _typed(stored).values()
        return _scipy_array(CSR, shape, indices, values)
    encoded = _encoded(handle, format)
    layout = encoded.nearest if len(shape) == 2 else Layout("coo")
    if layout.overhangs(shape):
        raise RequestError(
            f"SciPy's BSR cannot hold the shape {shape} in blocks of {layout.numbers}, which "
            'overhang it; use `to_scipy("csr")`'
        )
    encoded.check_zero_fill("SciPy cannot hold the fill {}; use `to_sparse()`")
    return _scipy_array(layout, shape, *encoded.arrays(layout, copy))


def _scipy_array(
    layout: Layout, shape: tuple[int, ...], indices: list[NDArray[Any]], values: NDArray[Any]
) -> Any:
    # This is `copy.copy` without its detour through the pickling protocol.
    model = _without_arrays(layout, shape)
    array = object.__new__(type(model))
    vars(array).update(vars(model))
    array.data = values.reshape(-1, *layout.numbers) if layout.kind == "bsr" else values
    if layout.kind == "coo":
        array.coords = tuple(indices)
    else:
        array.indptr, array.indices = indices
    return array


def to_sparse(handle: Handle, format: str | None, copy: bool) -> Any:
    """See `Tensor.to_sparse`."""
    import sparse

    encoded = _encoded(handle, format)
    layout = CSR if encoded.nearest.kind == "bsr" else encoded.nearest
    (indices, values), shape, fill = encoded.arrays(layout, copy), encoded.shape, encoded.fill()
    if not shape:
        return sparse.COO.from_numpy(values.reshape(()), fill_value=fill)
    if layout.kind == "coo":
        coords = np.stack(indices)
        return sparse.COO(coords, values, shape, has_duplicates=False, sorted=True, fill_value=fill)
    parts = values, indices[1], indices[0]
    return sparse.GCXS(parts, shape, compressed_axes=layout.numbers, fill_value=fill)
