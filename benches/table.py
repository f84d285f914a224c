"""Times each operation on the CPU through each interface, beside its best peer and its floor.

Usage: python benches/table.py FOLDER [FILTER...] [--seed N] [--chart FILE.svg]
"""

import argparse
import json
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import binsparse_rs as bsp
import numpy as np
from chart import draw
from jobs import SIZES, Job, Step, jobs, read, write

BUDGET = 350
"""A job is repeated for so many ms, and at least three times. The system does not always have huge
pages ready, and the first few runs then take several times as long."""
CORES = os.cpu_count() or 1
THREADS = ThreadPoolExecutor(CORES)


class Row(NamedTuple):
    """Times are in ms."""

    job: str
    size: str
    interface: str
    ours: float
    peer: float
    peer_name: str
    floor: float

    @property
    def gap(self) -> float:
        """Over 1, we are behind the peer, or under half the floor's speed."""
        return self.ours / min(self.peer, 2 * self.floor)

    def least(self, other: "Row") -> "Row":
        """Each time from whichever of the two has the lesser."""
        row = min(self, other, key=lambda row: row.peer)
        return row._replace(ours=min(self.ours, other.ours), floor=min(self.floor, other.floor))


def timed(work: Callable[[], Any], output: Path | None = None) -> tuple[float, Any]:
    """The least time, without that of freeing a result, and the last result."""
    times: list[float] = []
    end = time.perf_counter() + BUDGET / 1e3
    while len(times) < 3 or time.perf_counter() < end:
        result = None
        if output:
            output.unlink(missing_ok=True)
        start = time.perf_counter()
        result = work()
        times.append((time.perf_counter() - start) * 1e3)
    return min(times), result


def on_cores(work: Step, words: Any) -> None:
    """On one core, where starting the others would take longer."""
    if words.nbytes < 8 << 20:
        work(words)
    else:
        list(THREADS.map(work, np.array_split(words, CORES)))


def floor(job: Job, result_bytes: int) -> float:
    """The time to read the source's bytes from memory, and to fill a new array or file."""
    source = np.ones(job.source.stat().st_size // (32 if job.rows else 8), np.int64)
    reading = timed(partial(on_cores, np.max, source))[0]
    if job.output:
        zeros = bytes(result_bytes)
        return reading + timed(partial(job.output.write_bytes, zeros), job.output)[0]

    def filled() -> Any:
        on_cores(lambda part: part.fill(1), words := np.empty(result_bytes // 8, np.int64))
        return words

    return reading + timed(filled)[0]


def by_peer(job: Job, step: Step, held: Any) -> Any:
    """Does the job once without us."""
    result = step(read(job.source) if held is None else held)
    if job.output:
        write(job, result)
    return result


def by_python(job: Job, held: bsp.Tensor | None) -> Any:
    """Does the job once through the module."""
    if job.operation == "validate":
        return bsp.validate(job.source)
    tensor = bsp.open(job.source) if held is None else held
    tensor = tensor.T if job.transpose else tensor
    tensor = tensor[job.rows] if job.rows else tensor
    tensor = tensor.astype(job.dtype) if job.dtype else tensor
    tensor = tensor.quantize(job.quantize) if job.quantize else tensor
    if job.output:
        return bsp.save(job.output, tensor, format=job.format, compress=job.compress)
    if job.format:
        return tensor.to_scipy(job.format)
    return tensor.to_torch() if job.dtype == "bfloat16" else tensor.to_numpy()


def arguments(job: Job) -> list[str]:
    """Those of the command."""
    if not job.output:
        return ["validate", str(job.source)]
    flags = {"--dtype": job.dtype, "--quantize": job.quantize, "--format": job.format}
    flags["--permute"] = "1,0" if job.transpose else None
    flags["--take"] = f"0:{','.join(map(str, job.rows))}" if job.rows else None
    given = (f"{flag}={value}" for flag, value in flags.items() if value)
    return ["convert", str(job.source), str(job.output), *given]


def assert_same(job: Job, found: Any, expected: Any) -> None:
    """Our result, or our file, against the peer's."""
    if job.operation == "validate":
        assert not found, job
        return
    if job.quantize:
        expected = np.load(job.source)
    ours = bsp.open(found) if isinstance(found, Path) else bsp.from_array(found)
    # Some rows are enough to show that the job was done. The tests check all of them.
    own, theirs = (np.asarray(x[::97]) for x in (ours, bsp.from_array(expected)))
    np.testing.assert_allclose(
        own, theirs, rtol=1e-6, atol=0.8 * bool(job.quantize), err_msg=str(job)
    )


class Bench:
    """The built command, and a process that times the Rust interface."""

    def __init__(self, command: str, rust: str) -> None:
        self.command = command
        self.rust = subprocess.Popen(rust, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.start_up = timed(partial(self.run, ["--version"]))[0]

    def run(self, arguments: list[str]) -> None:
        """Runs the command."""
        subprocess.run([self.command, *arguments], check=True, capture_output=True)

    def by_rust(self, job: Job) -> tuple[float, Path | None]:
        """Like `timed`."""
        assert self.rust.stdin and self.rust.stdout
        (result := job.source.with_name("result.h5")).unlink(missing_ok=True)
        line = vars(job) | {"peers": None, "budget": BUDGET, "result": result}
        print(json.dumps(line, default=str), file=self.rust.stdin, flush=True)
        return float(self.rust.stdout.readline()), result if result.exists() else None

    def rows(self, job: Job, size: str) -> Iterator[Row]:
        """One for each interface that has the job."""
        held = read(job.source) if job.is_held else None
        peers = {
            name: timed(partial(by_peer, job, step, held), job.output)
            for name, step in job.peers.items()
        }
        name = min(peers, key=lambda name: peers[name][0])
        peer, expected = peers[name]
        parts = [expected.data, expected.indices] if job.format else [expected]
        in_memory = sum(getattr(part, "nbytes", 0) for part in parts)
        least = floor(job, job.output.stat().st_size if job.output else in_memory)

        ways: dict[str, Callable[[], tuple[float, Any]]] = {"Rust": partial(self.by_rust, job)}
        # Python gives codes only to a file or a GPU.
        if job.output or not job.quantize:
            tensor = cast(bsp.Tensor, bsp.from_array(held)) if job.is_held else None
            ways["Python"] = partial(timed, partial(by_python, job, tensor), job.output)
        if not job.is_held and (job.output or job.operation == "validate"):
            ways["command"] = partial(timed, partial(self.run, arguments(job)), job.output)
        for interface, way in ways.items():
            ours, found = way()
            assert_same(job, job.output or found, expected)
            # Python's start is not counted for the peer, and so neither is the command's.
            ours -= self.start_up * (interface == "command")
            yield Row(f"{job.operation}: {job.subject}", size, interface, ours, peer, name, least)


def built(*target: str) -> str:
    """Builds it, and gives its path."""
    line = ["cargo", "build", "--release", "--message-format=json", *target]
    messages = map(json.loads, subprocess.check_output(line).splitlines())
    return str([path for message in messages if (path := message.get("executable"))][-1])


def main() -> None:
    """Prints the table, with the worst gap first."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the inputs")
    parser.add_argument(
        "filters", nargs="*", help="parts of the names of jobs, such as 'large cast'"
    )
    parser.add_argument("--seed", type=int, default=0, help="for the shapes and the values")
    parser.add_argument("--chart", type=Path, help="draws Python's large jobs")
    parser.add_argument("--built", nargs=2, metavar=("COMMAND", "CPU_BENCH"))
    options = parser.parse_args()
    bench = Bench(*options.built or [built("--bin=binsparse"), built("--bench=cpu")])

    def one_pass() -> Iterator[Row]:
        for size in SIZES:
            for job in jobs(options.folder, size, options.seed):
                name = f"{size} {job.operation}: {job.subject}"
                if any(part in name for part in options.filters or [""]):
                    yield from bench.rows(job, size)

    # A slow spell of the machine can outlast a job, but seldom strikes it in both passes.
    rows = list(map(Row.least, list(one_pass()), one_pass()))
    print(
        "| Job | Size | Interface | Ours | Best peer | Ratio | Floor | Gap |\n" + "| --- " * 8 + "|"
    )
    for row in sorted(rows, key=lambda row: -row.gap):
        print(
            f"| {row.job} | {row.size} | {row.interface} | {row.ours:.3g} | {row.peer:.3g} "
            f"{row.peer_name} | {row.peer / row.ours:.2f}x | {row.floor:.3g} | {row.gap:.2f} |"
        )
    if options.chart:
        shown = (
            row for row in rows if row[1:3] == ("large", "Python") and "file to ." not in row.job
        )
        options.chart.write_text(
            draw([(row.job, row.peer / row.ours, row.peer_name) for row in shown])
        )


if __name__ == "__main__":
    main()
