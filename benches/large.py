"""Converts a CSR file of 2 GiB, and one of a tenth of that, with 512 MiB of address space.

Usage: python benches/large.py FOLDER BINSPARSE. It needs Linux, and about 20 GiB of disk.
"""

import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np

CAP = 512 << 20
COLUMNS, PER_ROW, BAND = 1 << 15, 1 << 10, 1 << 10
JOBS = [
    ["--format", "CSC"],
    ["--format", "bsr:2x2"],
    ["--dtype", "float16"],
    ["--format", "DCSR"],
    ["--format", "bsr:2x2", "--quantize", "q8s"],
]


def write(path: Path, rows: int) -> None:
    """Each row has one entry in every 32 columns."""
    random, entries = np.random.default_rng(0), rows * PER_ROW
    types = {"pointers_to_1": "int64", "indices_1": "int32", "values": "float32"}
    keys = {"version": "0.1.0", "format": "CSR", "shape": [rows, COLUMNS], "data_types": types}
    with h5py.File(path, "w") as file:
        file.attrs["binsparse"] = json.dumps(
            {"binsparse": keys | {"number_of_stored_values": entries}}
        )
        file["pointers_to_1"] = np.arange(rows + 1) * PER_ROW
        indices, values = (
            file.create_dataset(name, entries, types[name]) for name in list(types)[1:]
        )
        for start in range(0, entries, BAND * PER_ROW):
            part = slice(start, start + BAND * PER_ROW)
            indices[part] = (
                random.integers(0, 32, (BAND, PER_ROW)) + np.arange(0, COLUMNS, 32)
            ).ravel()
            values[part] = random.integers(1, 100, BAND * PER_ROW)


def capped(command: list[str | Path]) -> tuple[float, float, int]:
    """Its seconds by the clock, those in its own code, and its peak memory in MiB."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, preexec_fn=set_cap)  # noqa: PLW1509
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return time.perf_counter() - start, usage.ru_utime, usage.ru_maxrss >> 10


def set_cap() -> None:
    """As `ulimit -v` does."""
    resource.setrlimit(resource.RLIMIT_AS, (CAP, CAP))


def main(folder: Path, binsparse: str) -> None:
    """Prints a line for each job, after checking some rows of its result."""
    folder.mkdir(parents=True, exist_ok=True)
    sources = {folder / f"{bands}.h5": bands * BAND for bands in (26, 260)}
    for path, rows in sources.items():
        if not path.exists():
            write(path, rows)
    for job in JOBS:
        figures = []
        for path in sources:
            figures.append(capped([binsparse, "convert", path, result := folder / "out.h5", *job]))
            for name in (path, result):
                window = (
                    "--slice",
                    "20000:20009",
                    "--dtype",
                    "float32",
                    "-o",
                    name.with_suffix(".npy"),
                )
                subprocess.run([binsparse, "load", name, *window], check=True, capture_output=True)
            found, expected = (np.load(name.with_suffix(".npy")) for name in (result, path))
            assert np.allclose(found, expected, rtol=0, atol=0.5 * ("--quantize" in job))
            result.unlink()
        times = "; ".join(f"{wall:5.2f} s ({user:5.2f} user)" for wall, user, _ in figures)
        print(f"{' '.join(job):34} {times}; {figures[-1][-1]} MiB")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
