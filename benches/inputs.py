"""The benchmarks' sparse inputs: patterns drawn with PyTorch on the GPU, saved as binsparse files."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any

import h5py
import torch

N = 16384


@dataclass
class Sparse:
    """A tensor in stored order: `levels` list its blocks, and `keys` are its reshaping keys."""

    shape: list[int]
    stored_shape: list[int]
    levels: list[tuple[str, int]]
    coordinates: torch.Tensor
    values: torch.Tensor
    keys: dict[str, Any] = field(default_factory=dict)
    index_type: torch.dtype = torch.int32

    def arrays(self) -> dict[str, torch.Tensor]:
        """The named arrays of the levels."""
        arrays, dim, parents = {}, 0, 1
        position = torch.zeros_like(self.coordinates[0])
        for kind, rank in self.levels:
            if dim == len(self.coordinates):
                break
            extents = self.stored_shape[dim : dim + rank]
            child = position
            for k, extent in enumerate(extents):
                child = child * extent + self.coordinates[dim + k]
            if kind == "dense":
                position, parents = child, parents * prod(extents)
            else:
                listed, position = torch.unique_consecutive(child, return_inverse=True)
                if dim > 0:
                    edges = torch.arange(parents + 1, device="cuda") * prod(extents)
                    arrays[f"pointers_to_{dim}"] = torch.searchsorted(listed, edges)
                for k, extent in enumerate(extents):
                    arrays[f"indices_{dim + k}"] = listed // prod(extents[k + 1 :]) % extent
                parents = len(listed)
            dim += rank
        arrays = {name: array.to(self.index_type) for name, array in arrays.items()}
        return arrays | {"values": self.values.reshape(-1)}

    def save(self, path: Path, **options: Any) -> None:
        """Writes an HDF5 container; `options` go to h5py's `create_dataset`."""
        level: dict[str, Any] = {"level_desc": "element"}
        for kind, rank in reversed(self.levels):
            level = {"level_desc": kind, "rank": rank, "level": level}
        arrays = {name: array.cpu().numpy() for name, array in self.arrays().items()}
        descriptor = {
            "version": "0.2.0-reshape",
            "format": "custom",
            "shape": self.shape,
            "storage_shape": self.stored_shape,
            "custom": {"level": level},
            "number_of_stored_values": self.values.numel(),
            "data_types": {name: array.dtype.name for name, array in arrays.items()},
        }
        with h5py.File(path, "w") as file:
            file.attrs["binsparse"] = json.dumps({"binsparse": descriptor | self.keys})
            for name, array in arrays.items():
                file.create_dataset(name, data=array, **options)


def draw(shape: list[int], density: float | torch.Tensor) -> torch.Tensor:
    """The sorted coordinates of a random pattern."""
    return (torch.rand(shape, device="cuda") < density).nonzero().T.contiguous()


def noise(shape: list[int], dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Values of the given type, none of them special."""
    return (torch.rand(shape, device="cuda") * 200 - 100).to(dtype)


COMPRESSED = [("dense", 1), ("sparse", 1)]


def entries(
    stored_shape: list[int],
    coordinates: torch.Tensor,
    levels: list[tuple[str, int]] = COMPRESSED,
    dtype: torch.dtype = torch.float32,
    index_type: torch.dtype = torch.int32,
    **keys: Any,
) -> Sparse:
    """Single entries, whose keys may split and transpose the stored shape."""
    split = [extent for group in keys.get("split_dims", [stored_shape]) for extent in group]
    order = keys.get("transpose", list(range(len(split))))
    shape = [split[order.index(axis)] for axis in range(len(split))]
    values = noise([coordinates.shape[1]], dtype)
    return Sparse(shape, stored_shape, levels, coordinates, values, keys, index_type)


def matrix(density: float | torch.Tensor, shape: list[int] | None = None, **options: Any) -> Sparse:
    """CSR, unless the options say otherwise."""
    return entries(shape or [N, N], draw(shape or [N, N], density), **options)


def bsr(rows: int, columns: int, shape: list[int] | None = None, **options: Any) -> Sparse:
    """A tenth of the blocks."""
    shape = shape or [N, N]
    grid = [-(-shape[0] // rows), -(-shape[1] // columns)]
    blocks = draw(grid, 0.1)
    keys = {"combine_dims": [[0, 2], [1, 3]], "slice": [[0, extent] for extent in shape]}
    values = noise([blocks.shape[1], rows, columns], **options)
    return Sparse(shape, [*grid, rows, columns], [*COMPRESSED, ("dense", 2)], blocks, values, keys)


def gcxs(shape: list[int], compressed: list[int], density: float) -> Sparse:
    """PyData/Sparse's layout."""
    order = compressed + [axis for axis in range(len(shape)) if axis not in compressed]
    extents = [shape[axis] for axis in order]
    split = [extents[: len(compressed)], extents[len(compressed) :]]
    return matrix(density, [prod(group) for group in split], split_dims=split, transpose=order)


def power_law() -> Sparse:
    """Row k of a random order has a density of 20 / k."""
    return matrix(20 / (1 + torch.randperm(N, device="cuda"))[:, None])


def band(low: int, high: int, density: float, **options: Any) -> Sparse:
    """Entries on the diagonals from `low` to `high`."""
    index = torch.arange(N, device="cuda", dtype=torch.int32)
    diagonal = index[None, :] - index[:, None]
    return matrix(((diagonal >= low) & (diagonal <= high)) * density, **options)


CUBE = [512, 512, 1024]

INPUTS: dict[str, Callable[[], Sparse]] = {
    "bsr_16x16": lambda: bsr(16, 16),
    "bsr_4x4": lambda: bsr(4, 4),
    "csr_1": lambda: matrix(0.01),
    "csr_10": lambda: matrix(0.1),
    "csc_1": lambda: matrix(0.01, transpose=[1, 0]),
    "csc_10": lambda: matrix(0.1, transpose=[1, 0]),
    "gcxs_axis1_1": lambda: gcxs(CUBE, [1], 0.01),
    "gcxs_axis2_1": lambda: gcxs(CUBE, [2], 0.01),
    "gcxs_4d_1": lambda: gcxs([100, 120, 140, 160], [1, 3], 0.01),
    "bsr_2x2": lambda: bsr(2, 2),
    "bsr_3x3": lambda: bsr(3, 3),
    "bsr_5x7": lambda: bsr(5, 7),
    "bsr_32x32": lambda: bsr(32, 32),
    "bsr_128x128": lambda: bsr(128, 128),
    "power_law": power_law,
    "banded": lambda: band(-64, 64, 1.0),
    "hypersparse": lambda: matrix(1e-5, levels=[("sparse", 1), ("sparse", 1)]),
    "coo_1": lambda: matrix(0.01, levels=[("sparse", 2)]),
    "csf_1": lambda: matrix(0.01, CUBE, levels=[("sparse", 1)] * 3),
    "symmetric_1": lambda: band(-N, 0, 0.01, structure="symmetric_lower"),
    "csr_1_float64": lambda: matrix(0.01, [N // 2, N], dtype=torch.float64),
    "csr_1_float16": lambda: matrix(0.01, dtype=torch.float16),
    "csr_1_int8": lambda: matrix(0.01, dtype=torch.int8),
    "csr_10_int8": lambda: matrix(0.1, dtype=torch.int8),
    "csc_1_int8": lambda: matrix(0.01, dtype=torch.int8, transpose=[1, 0]),
    "bsr_16x16_float16": lambda: bsr(16, 16, dtype=torch.float16),
    "csr_1_int64_indices": lambda: matrix(0.01, index_type=torch.int64),
    "csr_1_odd": lambda: matrix(0.01, [16381, 16411]),
    "csc_1_odd": lambda: matrix(0.01, [16381, 16411], transpose=[1, 0]),
    "bsr_4x4_odd": lambda: bsr(4, 4, [16381, 16411]),
    "bsr_4x4_odd_float16": lambda: bsr(4, 4, [16381, 16411], dtype=torch.float16),
    "bsr_16x16_small": lambda: bsr(16, 16, [1024, 1024]),
    "csr_1_small": lambda: matrix(0.01, [1024, 1024]),
}
