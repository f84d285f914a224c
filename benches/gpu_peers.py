"""Writes the GPU benchmark's inputs to FOLDER, and times PyTorch and cuSPARSE on them.

Usage: python benches/gpu_peers.py FOLDER [--inputs-only]. Prints one line for each job and peer.
"""

import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

import cupy
import h5py
import torch
from cupyx import cusparse
from cupyx.scipy import sparse
from inputs import COMPRESSED, INPUTS, N, Sparse

Peer = tuple[str, Callable[[], torch.Tensor]]


def report(job: str, peer: str, run: Callable[[], object], queued: int = 20) -> None:
    """Prints the median time of one call, out of `queued` that are waited for together."""
    times = []
    for _ in range(6):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(queued):
            run()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / queued * 1e3)
    print(f"{job:32} {median(times[1:]):9.3f} ms  {peer}", flush=True)


def logical_coordinates(tensor: Sparse) -> list[torch.Tensor]:
    """The entries' coordinates after the split and the transpose."""
    split = tensor.keys.get("split_dims", [[extent] for extent in tensor.stored_shape])
    columns = [
        c
        for flat, group in zip(tensor.coordinates, split)
        for c in torch.unravel_index(flat, group)
    ]
    order = tensor.keys.get("transpose", list(range(len(columns))))
    return [columns[order.index(axis)] for axis in range(len(columns))]


def block_peers(tensor: Sparse) -> Iterator[Peer]:
    """Ways to make a BSR matrix dense."""
    grid_rows, grid_columns, rows, columns = tensor.stored_shape
    padded, arrays = (grid_rows * rows, grid_columns * columns), tensor.arrays()
    blocks, cut = tuple(tensor.coordinates), (slice(tensor.shape[0]), slice(tensor.shape[1]))

    def put() -> torch.Tensor:
        dense = torch.zeros(padded, dtype=tensor.values.dtype, device="cuda")
        dense.view(grid_rows, rows, grid_columns, columns).transpose(1, 2).index_put_(
            blocks, tensor.values
        )
        return dense[cut]

    matrix = torch.sparse_bsr_tensor(
        arrays["pointers_to_1"], arrays["indices_1"], tensor.values, padded
    )
    yield "zeros, index_put_", put
    yield "to_dense", lambda: matrix.to_dense()[cut]


def entry_peers(tensor: Sparse) -> Iterator[Peer]:
    """Ways to make a tensor of single entries dense, in row-major order."""
    coordinates, values, arrays = tuple(logical_coordinates(tensor)), tensor.values, tensor.arrays()
    if "structure" in tensor.keys:
        coordinates = (torch.cat(coordinates), torch.cat(coordinates[::-1]))
        values = torch.cat([values, values])
    zeros = partial(torch.zeros, tensor.shape, dtype=values.dtype, device="cuda")
    yield "zeros, index_put_", lambda: zeros().index_put_(coordinates, values)
    if "structure" in tensor.keys:
        return
    if tensor.levels != COMPRESSED:
        yield (
            "to_dense",
            torch.sparse_coo_tensor(
                torch.stack(coordinates), values, tensor.shape, is_coalesced=True
            ).to_dense,
        )
        return
    order = tensor.keys.get("transpose", [0, 1])
    inverse = [order.index(axis) for axis in range(len(order))]

    def logical(stored: torch.Tensor) -> torch.Tensor:
        return stored.view([tensor.shape[axis] for axis in order]).permute(inverse).contiguous()

    parts = arrays["pointers_to_1"], arrays["indices_1"], values
    matrix = torch.sparse_csr_tensor(*parts, tensor.stored_shape)
    yield "to_dense", lambda: logical(matrix.to_dense())
    if values.dtype in (torch.float32, torch.float64):
        rows = sparse.csr_matrix(
            tuple(cupy.from_dlpack(part) for part in parts[::-1]), shape=tuple(tensor.stored_shape)
        )
        rows.has_canonical_format = True
        # cuSPARSE writes column-major results, so it gets the transpose of what is wanted.
        source = rows if order == [1, 0] else rows.T
        source.has_canonical_format = True
        out = cupy.empty(source.shape, rows.dtype, order="F")
        finish = (lambda dense: dense) if order == [1, 0] else logical
        yield "cuSPARSE", lambda: finish(torch.from_dlpack(cusparse.sparseToDense(source, out).T))


def quantize(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """q4s in blocks of 32 along the last axis: bytes of two codes, and scales."""
    blocks = values.view(*values.shape[:-1], -1, 32)
    scales = blocks.abs().amax(-1, keepdim=True) / 7
    codes = (blocks / scales.clamp_min(1e-38)).round().clamp(-7, 7).to(torch.int8).view(
        torch.uint8
    ) & 15
    return (codes[..., 0::2] | codes[..., 1::2] << 4).flatten(-2), scales.squeeze(-1)


def time_quantizing(name: str, tensor: Sparse) -> None:
    """From the dense matrix, and from the stored blocks alone where they hold whole groups of 32."""
    compiled = torch.compile(quantize, dynamic=False)
    _, put = next(block_peers(tensor))
    report(f"{name} to q4s", "index_put_, then torch.compile", lambda: compiled(put()))
    grid_rows, grid_columns, rows, columns = tensor.stored_shape
    blocks = tuple(tensor.coordinates)

    def stored_only() -> list[torch.Tensor]:
        results = []
        for part in compiled(tensor.values):
            dense = torch.zeros(
                (grid_rows, rows, grid_columns, part.shape[-1]), dtype=part.dtype, device="cuda"
            )
            dense.transpose(1, 2).index_put_(blocks, part)
            results.append(dense)
        return results

    if columns % 32 == 0:
        report(f"{name} to q4s", "torch.compile on the stored blocks", stored_only)


def transpose_nibbles(packed: torch.Tensor) -> torch.Tensor:
    """Each result byte takes one code from an even row and one from the odd row below it."""
    even, odd = packed[0::2].T, packed[1::2].T
    return (
        torch.stack([even & 15 | odd << 4, even >> 4 | odd & 240], 1)
        .reshape(N, N // 2)
        .contiguous()
    )


def load(path: Path) -> torch.Tensor:
    """The obvious road from a BSR file to a dense tensor."""
    with h5py.File(path) as file:
        pointers, indices, values = (
            torch.from_numpy(file[name][:]).cuda()
            for name in ["pointers_to_1", "indices_1", "values"]
        )
    return torch.sparse_bsr_tensor(pointers, indices, values.view(-1, 16, 16), (N, N)).to_dense()


def main(folder: Path, timed: bool) -> None:
    """Writes every input, and times its peers after checking that they agree."""
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    for name, make in INPUTS.items():
        tensor = make()
        tensor.save(folder / f"{name}.h5")
        if name == "bsr_16x16":
            tensor.save(folder / f"{name}.gzip.hdf5", compression="gzip")
        if not timed:
            continue
        peers = list(block_peers(tensor) if tensor.values.ndim > 1 else entry_peers(tensor))
        for peer, run in peers:
            assert torch.equal(run(), peers[0][1]()), (name, peer)
            report(name, peer, run)
        if name in ("bsr_16x16", "bsr_32x32"):
            time_quantizing(name, tensor)
    if timed:
        packed = torch.randint(256, (N, N // 2), dtype=torch.uint8, device="cuda")
        report("int4 transpose", "torch.compile", partial(torch.compile(transpose_nibbles), packed))
        for name in ("bsr_16x16.h5", "bsr_16x16.gzip.hdf5"):
            report(f"load {name}", "h5py, to_dense", partial(load, folder / name), queued=1)
        source = torch.rand(N * N, device="cuda")
        report("copy of 1 GiB", "PyTorch", partial(torch.empty_like(source).copy_, source))


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    main(Path(sys.argv[1]), "--inputs-only" not in sys.argv)
