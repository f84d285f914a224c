"""Writes the CPU benchmark's inputs to FOLDER, times SciPy, PyData/Sparse and h5py, and times the command.

Usage: python benches/cpu_peers.py FOLDER BINSPARSE [inputs|peers|command]...
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import scipy.io
import scipy.sparse as sp
import sparse

N = 16384
CUBE = (512, 512, 1024)

# What a user would write: read the arrays, build the library's type, and save it dense.
SCRIPT = """
import sys, h5py, numpy as np
with h5py.File(sys.argv[1]) as file:
    parts = [file[name][:] for name in ("values", "indices_1", "pointers_to_1")]
if "bsr" in sys.argv[1]:
    import scipy.sparse
    dense = scipy.sparse.bsr_array((parts[0].reshape(-1, 16, 16), *parts[1:]), shape=(16384, 16384)).toarray()
else:
    import sparse
    dense = sparse.GCXS(tuple(parts), shape=(512, 512, 1024), compressed_axes=(1,)).todense()
np.save(sys.argv[2], dense)
"""


def report(job: str, who: str, run: Callable[[], object], runs: int = 5) -> None:
    """Prints the least time of several runs."""
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        result = run()
        times.append(time.perf_counter() - start)
        del result
    print(f"{job:28} {min(times) * 1e3:9.1f} ms  {who}", flush=True)


def random(rows: int, columns: int, density: float) -> Any:
    """A CSR matrix with uniformly placed entries."""
    return sp.random_array((rows, columns), density=density, format="csr", dtype=np.float32, rng=0)


def bsr(side: int) -> Any:
    """A tenth of the blocks."""
    blocks = random(N // side, N // side, 0.1)
    values = np.random.default_rng(0).random((blocks.nnz, side, side), np.float32)
    return sp.bsr_array((values, blocks.indices, blocks.indptr), shape=(N // side * side,) * 2)


def gcxs() -> Any:
    """Compressed along its middle axis."""
    rows = random(CUBE[1], CUBE[0] * CUBE[2], 0.01)
    return sparse.GCXS((rows.data, rows.indices, rows.indptr), shape=CUBE, compressed_axes=(1,))


def dense(tensor: Any) -> Any:
    """Row-major, as our result is."""
    return tensor.todense() if isinstance(tensor, sparse.GCXS) else tensor.toarray(order="C")


def write_inputs(folder: Path, command: str) -> None:
    """Saves each tensor as its library does, and converts it."""
    csr = random(N, N, 0.01)
    tensors = {"bsr_16x16": bsr(16), "bsr_3x3": bsr(3), "csr_1": csr, "csr_10": random(N, N, 0.1)}
    tensors |= {"csc_1": csr.tocsc(), "coo_1": csr.tocoo(), "gcxs_1": gcxs()}
    for name, tensor in tensors.items():
        flat = dense(tensor).ravel()
        np.save(
            folder / f"{name}.checksum.npy",
            [k * flat[k::251].sum(dtype=np.float64) for k in range(251)],
        )
    tensors |= {"thin_small": random(2**24 // 10, 32, 0.01), "thin": random(2**24, 32, 0.01)}
    for name, tensor in tensors.items():
        (sparse if name == "gcxs_1" else sp).save_npz(
            folder / f"{name}.npz", tensor, compressed=False
        )
        subprocess.run(
            [command, "convert", folder / f"{name}.npz", folder / f"{name}.h5"], check=True
        )
    scipy.io.mmwrite(folder / "csr_1.mtx", csr)
    with (
        h5py.File(folder / "bsr_16x16.h5") as plain,
        h5py.File(folder / "bsr_16x16.gzip.h5", "w") as file,
    ):
        file.attrs["binsparse"] = plain.attrs["binsparse"]
        for name, array in plain.items():
            file.create_dataset(name, data=array[:], compression="gzip")


def read(path: Path) -> list[Any]:
    """All the arrays of a file."""
    with h5py.File(path) as file:
        return [array[:] for array in file.values()]


def time_peers(folder: Path, _: str) -> None:
    """In process, from arrays in memory."""
    for name in ["bsr_16x16", "bsr_3x3", "csr_1", "csr_10", "csc_1", "coo_1", "gcxs_1"]:
        tensor = (sparse if name == "gcxs_1" else sp).load_npz(folder / f"{name}.npz")
        report(f"{name} to dense", type(tensor).__name__, partial(dense, tensor))
    csr = sp.load_npz(folder / "csr_1.npz")
    report("gzip read", "h5py", partial(read, folder / "bsr_16x16.gzip.h5"))
    report("mmread", "SciPy", partial(scipy.io.mmread, folder / "csr_1.mtx"))
    report("tocsc", "SciPy", csr.tocsc)
    report("tobsr", "SciPy, 2x2", partial(csr.tobsr, (2, 2)))
    full, rows = sp.load_npz(folder / "csr_10.npz"), np.arange(1024) * 7919 % N
    report("csr_10, every 150th row", "SciPy", lambda: full[::150].toarray())
    report("csr_10, 1024 listed rows", "SciPy", lambda: full[rows].toarray())
    report("dense transpose", "NumPy", csr.toarray().T.copy, runs=2)


def time_command(folder: Path, command: str) -> None:
    """Whole processes, each of which writes a new file."""
    ours, theirs = folder / "ours.npy", folder / "theirs.npy"

    def fresh(job: str, who: str, line: list[Any], output: Path) -> None:
        times = []
        for _ in range(3):
            output.unlink(missing_ok=True)
            start = time.perf_counter()
            subprocess.run([*line, output], check=True)
            times.append(time.perf_counter() - start)
        print(f"{job:28} {min(times) * 1e3:9.1f} ms  {who}", flush=True)

    for name in ["bsr_16x16.h5", "bsr_16x16.gzip.h5", "gcxs_1.h5"]:
        fresh(f"{name} to .npy", "Python", [sys.executable, "-c", SCRIPT, folder / name], theirs)
        fresh(f"{name} to .npy", "binsparse", [command, "load", folder / name, "-o"], ours)
        assert np.array_equal(np.load(ours, mmap_mode="r"), np.load(theirs, mmap_mode="r"))
    os.remove(theirs)
    for name, views in [
        ("thin_small", []),
        ("thin", []),
        ("thin_small", ["--permute", "1,0"]),
        ("thin", ["--permute", "1,0"]),
    ]:
        line = [
            "/usr/bin/time",
            "-f",
            "  peak %M KiB",
            command,
            "load",
            folder / f"{name}.h5",
            *views,
            "-o",
        ]
        fresh(" ".join([name, *views]), "binsparse", line, ours)
    os.remove(ours)
    for arguments in (
        ["--version"],
        ["validate", "fixtures/descriptor.json"],
        ["validate", "fixtures/bsr_11x37.bsp.h5"],
    ):
        report(
            " ".join(arguments),
            "binsparse",
            partial(subprocess.run, [command, *arguments], check=True, capture_output=True),
            runs=200,
        )


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    steps = {"inputs": write_inputs, "peers": time_peers, "command": time_command}
    for step in sys.argv[3:] or steps:
        steps[step](Path(sys.argv[1]), sys.argv[2])
