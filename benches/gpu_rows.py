"""Times random rows of a matrix that is resident on the GPU, to a dense `torch.Tensor`, beside CuPy.

Usage: python benches/gpu_rows.py
"""

import time
from collections.abc import Callable
from statistics import median
from typing import Any, cast

import binsparse_rs as bsp
import cupy
import numpy as np
import torch
from cupyx.scipy import sparse
from inputs import matrix

SHAPES = [([100_000, 20_000], 0.05), ([41_017, 33_538], 0.02), ([500_000, 2_000], 0.1)]


def timed(take: Callable[[Any], object], lists: list[Any]) -> float:
    """The median time, in ms, until a new list's rows can be used."""
    times = []
    for rows in lists:
        torch.cuda.synchronize()
        start = time.perf_counter()
        take(rows)
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e3)
    return median(times[3:])


def compare(shape: list[int], density: float) -> None:
    """CuPy's lists are on the device already. Ours are timed from both sides."""
    pointers, indices, values = matrix(density, shape).arrays().values()
    theirs = sparse.csr_matrix(tuple(map(cupy.asarray, (values, indices, pointers))), tuple(shape))
    theirs.has_canonical_format = True
    ours, random = cast(bsp.Tensor, bsp.from_array(theirs.get())).upload(), np.random.default_rng(0)
    for size in (128, 1024, 8192):
        lists = [random.choice(shape[0], size, replace=False) for _ in range(200)]
        expected = torch.from_dlpack(theirs[lists[0]].toarray())
        assert torch.equal(ours[lists[0]].to_torch(), expected)
        assert torch.equal(ours[lists[0]].to_torch(sparse=True).to_dense(), expected)
        on_device = [cupy.asarray(rows) for rows in lists]
        peer = timed(lambda rows: theirs[rows].toarray(), on_device)
        own = timed(lambda rows: ours[rows].to_torch(), lists)
        listed_there = timed(
            lambda rows: ours[rows].to_torch(), list(map(torch.from_dlpack, on_device))
        )
        own_sparse = timed(lambda rows: ours[rows].to_torch(sparse=True), lists)
        peer_sparse = timed(theirs.__getitem__, on_device)
        print(
            f"{shape} {size:5} rows: ours {own:.3f} ({listed_there:.3f} by a CUDA list)  CuPy "
            f"{peer:.3f} {peer / own:4.1f}x;  sparse {own_sparse:.3f}  CuPy {peer_sparse:.3f}",
            flush=True,
        )


if __name__ == "__main__":
    for case in SHAPES:
        compare(*case)
