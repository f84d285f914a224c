"""Times `binsparse_rs` against SciPy, PyData/Sparse, h5py and the reference package.

Both sides run in this process, in turn, on the same float32 input. Files are in the page cache.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import binsparse
import binsparse_rs as bsp
import h5py
import numpy as np
import scipy.sparse
import sparse
from binsparse.conversions import from_scipy, to_scipy


@dataclass
class Job:
    """Two ways to the same arrays, and how many times faster ours should be."""

    name: str
    target: float
    ours: Callable[[], list[Any]]
    peer: Callable[[], list[Any]]


def random_csr(side: int, density: float) -> Any:
    """A square matrix with a uniformly random pattern."""
    shape = (side, side)
    return scipy.sparse.random_array(shape, density=density, format="csr", dtype="f4", rng=0)


def random_bsr(side: int, block: int, density: float) -> Any:
    """A square matrix with a uniformly random pattern of full blocks."""
    pattern = random_csr(side // block, density)
    values = np.random.default_rng(0).random((pattern.nnz, block, block), np.float32)
    return scipy.sparse.bsr_array((values, pattern.indices, pattern.indptr), shape=(side, side))


def jobs(side: int, folder: Path) -> Iterator[Job]:
    """Every comparison, with its inputs."""
    bsr, csr = random_bsr(side, 16, 0.1), random_csr(side, 0.01)
    cube = sparse.COO.from_scipy_sparse(csr).reshape((side // 32, side // 32, 1024))
    gcxs = sparse.GCXS.from_coo(cube, compressed_axes=(1,))

    def densify(name: str, target: float, array: Any, peer: Callable[[], Any]) -> Job:
        tensor = bsp.from_array(array)
        return Job(name, target, lambda: [tensor.to_numpy()], lambda: [peer()])

    yield densify("BSR 16x16 10%, SciPy toarray", 2, bsr, bsr.toarray)
    yield densify("CSR 1%, SciPy toarray", 1.3, csr, csr.toarray)
    yield densify("GCXS 1%, PyData todense", 5, gcxs, gcxs.todense)

    gzipped, plain = folder / "bsr.h5", folder / "csr.h5"
    bsp.save(gzipped, bsr, compress=4)
    binsparse.save_binsparse(from_scipy(csr), str(plain))

    def read_ours() -> list[Any]:
        read = bsp.open(gzipped).to_scipy(copy=False)
        return [read.indptr, read.indices, read.data.reshape(-1)]

    def read_h5py() -> list[Any]:
        with h5py.File(gzipped) as file:
            return [file[name][:] for name in ("pointers_to_1", "indices_1", "values")]

    yield Job("gzip HDF5 BSR arrays, h5py", 3, read_ours, read_h5py)
    yield Job(
        "CSR 1% file to dense, reference",
        2,
        lambda: [bsp.open(plain).to_numpy()],
        lambda: [to_scipy(binsparse.load_binsparse(str(plain))).toarray()],
    )


def milliseconds(work: Callable[[], object]) -> float:
    """The time of one call, without that of freeing its result."""
    start = time.perf_counter()
    result = work()
    elapsed = time.perf_counter() - start
    del result
    return 1000 * elapsed


def main() -> None:
    """Prints a table of the best times."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=16384, help="a multiple of 32")
    parser.add_argument("--runs", type=int, default=7)
    options = parser.parse_args()
    print("| Job, peer | Ours, ms | Peer, ms | Ratio | Target |\n| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        for job in jobs(options.side, Path(folder)):
            if not all(np.array_equal(*pair) for pair in zip(job.ours(), job.peer(), strict=True)):
                raise SystemExit(f"{job.name}: the results differ")
            times = [(milliseconds(job.ours), milliseconds(job.peer)) for _ in range(options.runs)]
            ours, peer = np.min(times, axis=0)
            print(f"| {job.name} | {ours:.1f} | {peer:.1f} | {peer / ours:.2f}x | {job.target}x |")


if __name__ == "__main__":
    main()
