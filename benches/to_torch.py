"""Times a cached file to a `torch.Tensor` on the GPU, beside h5py and a tuned loader.

Usage: python benches/to_torch.py FOLDER [FILTER...]. It writes the inputs that FOLDER lacks.
"""

import json
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import binsparse_rs as bsp
import h5py
import torch
from inputs import INPUTS, bsr, matrix

FILES = {
    "bsr_16x16": INPUTS["bsr_16x16"],
    "csr_10": INPUTS["csr_10"],
    "bsr_1mb": lambda: bsr(16, 16, [1600, 1600]),
    "csr_1mb": lambda: matrix(0.01, [3500, 3500]),
    "bsr_8x8_other": lambda: bsr(8, 8, [9000, 20000]),
    "csr_3_other": lambda: matrix(0.03, [30011, 7001], index_type=torch.int64),
}
NAMES = ["pointers_to_1", "indices_1", "values"]
PIECE = 4 << 20

FIRST_LOAD = """
import sys, time, binsparse_rs as bsp, numpy, torch
torch.zeros(1, device="cuda")
bsp.from_array(numpy.zeros(1)).to_torch("cuda")  # This starts the device, and runs no kernel.
start = time.perf_counter()
bsp.open(sys.argv[1]).to_torch("cuda")
print(f"{(time.perf_counter() - start) * 1e3:.1f}")
"""


def timed(load: Callable[[], torch.Tensor]) -> float:
    """The median time, in ms, until the result can be used."""
    times = []
    for _ in range(16):
        torch.cuda.synchronize()
        start = time.perf_counter()
        load()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e3)
    return median(times[1:])


def to_dense(file: h5py.File, parts: list[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    """What both peers do once the arrays are on the device."""
    keys = json.loads(file.attrs["binsparse"])["binsparse"]
    (pointers, indices, values), block = parts, keys["storage_shape"][2:]
    make = torch.sparse_bsr_tensor if block else torch.sparse_csr_tensor
    return make(pointers, indices, values.to(dtype).view(-1, *block), keys["shape"]).to_dense()


def usual(path: Path, dtype: torch.dtype) -> torch.Tensor:
    """h5py, and a copy of each array."""
    with h5py.File(path) as file:
        return to_dense(file, [torch.from_numpy(file[name][:]).cuda() for name in NAMES], dtype)


class TunedLoader:
    """16 threads read pieces into pinned memory, and each is copied up as it comes. No checks."""

    def __init__(self, size: int) -> None:
        self.pinned = torch.empty(size, dtype=torch.uint8, pin_memory=True)
        self.threads = ThreadPoolExecutor(16)

    def __call__(self, path: Path, dtype: torch.dtype) -> torch.Tensor:
        with h5py.File(path) as file, path.open("rb") as raw:
            there, here = torch.empty_like(self.pinned, device="cuda"), self.pinned.numpy()

            def read(start: int) -> slice:
                piece = slice(start, start + PIECE)
                os.preadv(raw.fileno(), [here[piece].data], start)
                return piece

            for piece in self.threads.map(read, range(0, len(here), PIECE)):
                there[piece].copy_(self.pinned[piece], non_blocking=True)
            parts = []
            for array in (file[name] for name in NAMES):
                span = there[array.id.get_offset() :][: array.nbytes]
                span = span.clone() if array.id.get_offset() % 16 else span
                parts.append(span.view(getattr(torch, array.dtype.name)))
            return to_dense(file, parts, dtype)


def ours(path: Path, dtype: torch.dtype) -> torch.Tensor:
    """With all checks."""
    return bsp.open(path).astype(dtype).to_torch("cuda")


def main(folder: Path, filters: list[str]) -> None:
    """Prints a line for each file and type, after checking that all three agree."""
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    for name, make in FILES.items():
        if filters and not any(part in name for part in filters):
            continue
        if not (path := folder / f"{name}.hdf5").exists():
            make().save(path)
        size = path.stat().st_size
        tuned = TunedLoader(size)
        for dtype in (torch.float32, torch.bfloat16):
            loads = [partial(load, path, dtype) for load in (ours, tuned, usual)]
            assert all(torch.equal(load(), loads[0]()) for load in loads[1:])
            own, best, plain = map(timed, loads)
            print(
                f"{name:14} {size / 1e6:6.1f} MB {dtype!s:15} ours {own:7.2f}  tuned {best:7.2f} "
                f"{best / own:5.2f}x  h5py {plain:7.2f} {plain / own:5.1f}x",
                flush=True,
            )
        if name in ("bsr_16x16", "csr_10"):
            link = timed(partial(tuned.pinned.to, "cuda", non_blocking=True))
            first = subprocess.check_output([sys.executable, "-c", FIRST_LOAD, path], text=True)
            again = timed(bsp.open(path).upload().to_torch)
            print(f"{name:14} link {link:.2f}  first load {first.strip()}  resident {again:.3f}")


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    main(Path(sys.argv[1]), sys.argv[2:])
