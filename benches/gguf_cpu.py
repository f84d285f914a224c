"""Times each of GGUF's types to `float32` on the CPU, beside the gguf package and ggml itself.

Usage: python benches/gguf_cpu.py FOLDER LIBGGML_BASE [TYPE...]. The library is llama.cpp's.
"""

import ctypes
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import binsparse_rs as bsp
import gguf
import numpy as np
from numpy.typing import NDArray

SHAPE = 14336, 4096
TYPES = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS TQ2_0 MXFP4 NVFP4"


def least(work: Callable[[], object], runs: int = 9) -> float:
    """The least time of several runs, in ms."""
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        work()
        times.append((time.perf_counter() - start) * 1e3)
    return min(times)


def random_rows(kind: gguf.GGMLQuantizationType, shape: tuple[int, int]) -> NDArray[np.uint8]:
    """Rows of random blocks, among those whose values have the size of a model's weights."""
    elements, size = gguf.GGML_QUANT_SIZES[kind]
    random = np.random.default_rng(0)
    blocks = random.integers(0, 256, (1 << 14, size), np.uint8)
    with np.errstate(all="ignore"):
        peaks = abs(gguf.dequantize(blocks, kind)).max(axis=1)
    usual = blocks[(peaks > 1e-3) & (peaks < 100)]
    rows: NDArray[np.uint8] = usual[random.integers(len(usual), size=np.prod(shape) // elements)]
    return rows.reshape(shape[0], -1)


def write(path: Path, tensors: dict[str, NDArray[np.uint8]], kind: Any) -> None:
    """A GGUF file of tensors that are all of one `kind`."""
    writer = gguf.GGUFWriter(path, "benchmark")
    for name, rows in tensors.items():
        writer.add_tensor(name, rows, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def by_ggml(library: ctypes.CDLL, name: str, rows: NDArray[np.uint8]) -> NDArray[np.float32]:
    """ggml's own loop, on one core, from memory into a new array."""
    out = np.empty(SHAPE, np.float32)
    pointers = (ctypes.c_void_p(array.ctypes.data) for array in (rows, out))
    library[f"dequantize_row_{name.lower().replace('_k', '_K')}"](
        *pointers, ctypes.c_int64(out.size)
    )
    return out


def main(folder: Path, library: ctypes.CDLL, names: list[str]) -> None:
    """Prints a line for each type, after checking that all three agree."""
    folder.mkdir(parents=True, exist_ok=True)
    print(f"filling a new array {least(lambda: np.full(SHAPE, 1, np.float32)):.1f}")
    for name in names:
        kind = gguf.GGMLQuantizationType[name]
        rows = random_rows(kind, SHAPE)
        write(folder / "one.gguf", {"w": rows}, kind)
        tensor = bsp.open(folder / "one.gguf")
        peers = partial(by_ggml, library, name, rows), partial(gguf.dequantize, rows, kind)
        assert all(np.array_equal(tensor.to_numpy(), peer()) for peer in peers)
        ours, ggml, package = least(tensor.to_numpy), least(peers[0]), least(peers[1], 2)
        print(
            f"{name:7} ours {ours:5.1f}  ggml {ggml:5.1f} {ggml / ours:4.2f}x  "
            f"gguf {package:4.0f} {package / ours:4.1f}x  "
            f"to float16 {least(tensor.astype('float16').to_numpy):5.1f}",
            flush=True,
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), ctypes.CDLL(sys.argv[2]), sys.argv[3:] or TYPES.split())
