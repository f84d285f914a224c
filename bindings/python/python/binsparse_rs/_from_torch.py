"""From PyTorch's sparse tensors to the core, in the same layout.

A compressed tensor has batch axes, two sparse axes, and dense axes. Here that is a dense level over
the batches and the compressed axis, a sparse level, and a dense level over each block and the dense
axes. PyTorch counts each batch's pointers from 0, so `[[0, 1, 2], [0, 0, 2]]` becomes
`[0, 1, 2, 2, 4]`.
"""

from math import prod
from typing import Any

import numpy as np

from . import _core
from ._bytes import Flat, flat, from_host
from ._errors import RequestError


def _flat(part: Any) -> Flat:
    dtype, bits = from_host(part.resolve_conj().resolve_neg().cpu())
    return flat(bits, dtype)


def from_sparse(x: Any) -> _core.Handle:
    """Unsorted indices are sorted, and duplicates summed."""
    layout, shape = str(x.layout).removeprefix("torch.sparse_"), tuple(x.shape)
    if layout == "coo":
        coordinates, values = [_flat(axis) for axis in x._indices()], _flat(x._values())
        if not coordinates:
            return _core.from_dense(shape, _flat(x.to_dense()), False)
        if not x.dense_dim():
            return _core.from_coo(shape, coordinates, values, None)
        ranks = 0, x.sparse_dim(), x.dense_dim()
        return _core.from_levels((shape, shape), ranks, None, coordinates, values)
    if layout not in ("csr", "csc", "bsr", "bsc"):
        raise RequestError(f"a tensor cannot hold the layout {x.layout}; use `to_dense()`")

    by_rows, batches = layout.endswith("r"), x.ndim - 2 - x.dense_dim()
    pointers = x.crow_indices() if by_rows else x.ccol_indices()
    indices = x.col_indices() if by_rows else x.row_indices()
    block = tuple(x.values().shape[batches + 1 : batches + 3]) if layout[0] == "b" else ()
    parts = _flat(indices), _flat(x.values())
    if x.ndim == 2 and layout == "bsr":
        return _core.from_bsr(shape, block, _flat(pointers), *parts)
    if x.ndim == 2 and not block:
        return _core.from_gcxs(shape, (0,) if by_rows else (1,), _flat(pointers), *parts, None)

    # The stored dimensions that make up the rows, and those of the columns.
    rows, columns = [batches + (not by_rows)], [batches + by_rows]
    grid = list(shape[batches : batches + 2])
    if block:
        grid = [extent // side for extent, side in zip(grid, block, strict=True)]
        rows, columns = [*rows, batches + 2], [*columns, batches + 3]
    stored = (*shape[:batches], *grid[:: 1 if by_rows else -1], *block, *shape[batches + 2 :])
    singles = [[dim] for dim in range(len(stored))]
    combine = [*singles[:batches], rows, columns, *singles[batches + 2 + len(block) :]]
    return _core.from_levels(
        (shape, stored),
        (batches + 1, 1, len(stored) - batches - 2),
        None if combine == singles else combine,
        [_joined(pointers, indices.shape[-1]), parts[0]],
        parts[1],
    )


def _joined(pointers: Any, entries: int) -> Flat:
    """The pointers of all batches, each of which has so many `entries`, as one array."""
    each = pointers.cpu().numpy().reshape(prod(pointers.shape[:-1]), pointers.shape[-1])
    if each[:, 0].any() or (each[:, -1] != entries).any():
        raise RequestError(f"each batch's pointers must run from 0 to its {entries} entries")
    firsts = np.arange(len(each), dtype=np.int64)[:, None] * entries
    return flat(np.append(0, each[:, 1:] + firsts))
