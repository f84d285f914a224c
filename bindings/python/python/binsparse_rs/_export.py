"""From the core to the sparse arrays of SciPy and PyData/Sparse."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ._core import Handle
from ._errors import RequestError
from ._types import carrier


@dataclass(frozen=True)
class Layout:
    """A layout that one of the libraries has. CSR and CSC are GCXS of rank 2."""

    kind: Literal["coo", "gcxs", "bsr"]
    numbers: tuple[int, ...] = ()
    """The compressed axes, or the block's height and width."""

    @classmethod
    def nearest(cls, handle: Handle) -> "Layout":
        stored, rank = handle.layout, len(handle.shape)
        levels, split, combine = stored["levels"], stored["split_dims"], stored["combine_dims"]
        order = stored["transpose"] or list(range(rank))
        rows, blocks = levels[:2] == ["Dense(1)", "Sparse(1)"], levels[2:]
        dense_blocks = blocks in (["Dense(2)"], ["Dense(1)", "Dense(1)"])
        if rows and dense_blocks and not split and combine == [[0, 2], [1, 3]]:
            return cls("bsr", tuple(max(stored["storage_shape"][2 + k], 1) for k in order))
        if rows and not blocks and not combine:
            return cls("gcxs", tuple(sorted(order[: len(split[0]) if split else 1])))
        return cls("coo")

    def overhangs(self, shape: tuple[int, ...]) -> bool:
        """Whether it has blocks that reach past a matrix of this shape."""
        return self.kind == "bsr" and any(n % k for n, k in zip(shape, self.numbers, strict=True))

    def __str__(self) -> str:
        numbers = ("x" if self.kind == "bsr" else ",").join(map(str, self.numbers))
        return f"{self.kind}:{numbers}" if numbers else self.kind


def as_values(handle: Handle) -> Handle:
    """The values, in a type that NumPy has. A needless cast would hide sums that overflow."""
    is_so = handle.element_type == handle.dtype and not handle.is_quantized
    return handle if is_so else handle.astype(handle.dtype)


def dense_bits(handle: Handle) -> NDArray[Any]:
    """Elements of whole bytes, in memory that an epoch of batches can use again."""
    return handle.dense_bytes().view(carrier(handle.element_type)).reshape(handle.shape)


def _encoded(handle: Handle, format: str | None) -> tuple[Handle, bool, Layout]:
    """The tensor with its view applied, both triangles, and values of a type that NumPy has."""
    if handle.dtype == "float16":
        raise RequestError('SciPy and PyData/Sparse lack float16; use `astype("float32")` first')
    handle, is_new = as_values(handle).encode(format)
    return handle, is_new, Layout.nearest(handle)


def stored_arrays(
    handle: Handle, is_new: bool, layout: Layout, copy: bool
) -> tuple[list[NDArray[Any]], NDArray[Any], Any]:
    """The signed pointers and indices, the values and the fill, with nothing left implied.

    If the handle `is_new`, nothing else has its arrays, and they serve as their own copy.
    """
    keys = handle.layout
    if layout.kind != "gcxs" or keys["reshapes"] or Layout.nearest(handle) != layout:
        handle, is_newer = handle.encode(str(layout))
        is_new, keys = is_new or is_newer, handle.layout
    stored, copy = handle.arrays(copy and is_new), copy and not is_new
    count = keys["stored_values"]
    # SciPy copies a view whose base has many more elements, as an array of bytes would.
    arrays = {name: np.frombuffer(data.data, carrier(dtype)) for name, dtype, data in stored}
    values, _ = arrays.pop("values"), arrays.pop("fill_value", None)
    if values.dtype == bool:  # In a file, any byte but 0 is true.
        values = values.view(np.uint8) != 0
    if len(values) != count:
        values = np.repeat(values, count)
    elif copy:
        values = values.copy()
    largest = max([count, *keys["storage_shape"], *handle.shape])
    wide = largest >= 2**31 or any(array.itemsize == 8 for array in arrays.values())
    signed = np.dtype(np.int64 if wide else np.int32)
    indices = [
        array.view(signed)
        if not copy and array.itemsize == signed.itemsize
        else array.astype(signed)
        for array in arrays.values()
    ]
    return (
        indices,
        values,
        np.dtype(handle.dtype).type(handle.fill_value() if keys["has_fill"] else 0),
    )


def to_scipy(handle: Handle, format: str | None, copy: bool) -> Any:
    """See `Tensor.to_scipy`."""
    import scipy.sparse

    shape = tuple(handle.shape)
    if not shape:
        raise RequestError("SciPy has no sparse array of rank 0")
    handle, is_new, layout = _encoded(handle, format)
    if len(shape) != 2:
        layout = Layout("coo")
    if layout.overhangs(shape):
        raise RequestError(
            f"SciPy's BSR cannot hold the shape {shape} in blocks of {layout.numbers}, which "
            'overhang it; use `to_scipy("csr")`'
        )
    indices, values, fill = stored_arrays(handle, is_new, layout, copy)
    if any(fill.tobytes()):
        raise RequestError(f"SciPy cannot hold the fill {fill}; use `to_sparse()`")
    if layout.kind == "coo":
        # Given the arrays, its constructor would check the indices once more.
        array = scipy.sparse.coo_array(shape, dtype=values.dtype)
        array.coords, array.data = tuple(indices), values
    elif layout.kind == "bsr":
        blocks = values.reshape(-1, *layout.numbers)
        array = scipy.sparse.bsr_array((blocks, indices[1], indices[0]), shape=shape)
    else:
        kind = scipy.sparse.csr_array if layout.numbers == (0,) else scipy.sparse.csc_array
        array = kind((values, indices[1], indices[0]), shape=shape)
    array.has_canonical_format = True
    return array


def to_sparse(handle: Handle, format: str | None, copy: bool) -> Any:
    """See `Tensor.to_sparse`."""
    import sparse

    shape = tuple(handle.shape)
    handle, is_new, layout = _encoded(handle, format)
    if layout.kind == "bsr":
        layout = Layout("gcxs", (0,))
    indices, values, fill = stored_arrays(handle, is_new, layout, copy)
    if not shape:
        return sparse.COO.from_numpy(values.reshape(()), fill_value=fill)
    if layout.kind == "coo":
        coords = np.stack(indices)
        return sparse.COO(coords, values, shape, has_duplicates=False, sorted=True, fill_value=fill)
    parts = values, indices[1], indices[0]
    return sparse.GCXS(parts, shape, compressed_axes=layout.numbers, fill_value=fill)
