"""The jobs of `table.py`: inputs drawn from a seed, what we do with each, and how others do it."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import binsparse_rs as bsp
import gguf
import h5py
import numpy as np
import scipy.io
import scipy.sparse
import sparse
import torch

Step = Callable[[Any], Any]
ARRAYS = ("values", "indices_1", "pointers_to_1")
SIZES = {"small": (400, 600), "large": (12_000, 5_000)}


@dataclass(frozen=True)
class Job:
    """One operation. Its fields from `transpose` on are steps, in that order."""

    operation: str
    subject: str
    source: Path
    peers: dict[str, Step]
    """Each takes what `read` gives, and gives what `write` takes."""
    is_held: bool = True
    """Whether the source is read into memory before the clock starts."""
    transpose: bool = False
    rows: list[int] | None = field(default=None, repr=False)
    dtype: str | None = None
    quantize: str | None = None
    format: str | None = None
    output: Path | None = None
    """Without it the result is for memory, and dense unless there is a `format`."""
    compress: int | None = None


def read(path: Path) -> Any:
    """An input, as it is read without us."""
    match path.suffix:
        case ".npy":
            return np.load(path)
        case ".mtx":
            return scipy.io.mmread(path, spmatrix=False)
        case ".gguf":
            return gguf.GGUFReader(path).tensors[0]
    with h5py.File(path) as file:
        keys = json.loads(file.attrs["binsparse"])["binsparse"]
        values, *indices = (file[name][:] for name in ARRAYS)
    if path.name.startswith("GCXS"):
        return sparse.GCXS((values, *indices), tuple(keys["shape"]), compressed_axes=(1,))
    if path.name.startswith("BSR"):
        values = values.reshape(-1, *keys["storage_shape"][2:])
    return getattr(scipy.sparse, f"{path.name[:3].lower()}_array")(
        (values, *indices), keys["shape"]
    )


def write(job: Job, result: Any) -> None:
    """A result, as it is saved without us."""
    assert job.output
    if job.quantize:
        result.tofile(job.output)
    elif job.output.suffix == ".npy":
        np.save(job.output, result)
    elif job.output.suffix == ".mtx":
        scipy.io.mmwrite(job.output, result)
    elif job.output.suffix == ".npz":
        scipy.sparse.save_npz(job.output, result, compressed=False)
    else:
        with h5py.File(job.output, "w") as file:
            for name, array in zip(
                ARRAYS, (result.data, result.indices, result.indptr), strict=True
            ):
                file.create_dataset(name, data=array, compression=job.compress)


def dense(tensor: Any) -> Any:
    """Row-major, as our result is."""
    return tensor.todense() if isinstance(tensor, sparse.GCXS) else tensor.toarray(order="C")


def dequantized(tensor: Any) -> Any:
    """Of GGUF's."""
    return gguf.dequantize(tensor.data, tensor.tensor_type)


def sorted_blocks(matrix: Any) -> Any:
    """SciPy leaves them in the order in which it met them."""
    blocks = matrix.tobsr((2, 2))
    blocks.sort_indices()
    return blocks


def write_inputs(folder: Path, random: np.random.Generator, shape: tuple[int, int]) -> None:
    """A tenth of each sparse tensor is stored."""

    def pattern(rows: int, columns: int) -> Any:
        values = random.random((rows, columns), np.float32)
        return scipy.sparse.csr_array(values * (values < 0.1))

    folder.mkdir(parents=True)
    weights = random.standard_normal(shape, np.float32)
    np.save(folder / "float32.npy", weights)
    np.save(folder / "int32.npy", (weights * 100).astype(np.int32))
    for codes in ("q4_0", "q8_0"):
        bsp.save(folder / f"{codes}.gguf", {"weight": bsp.from_array(weights).quantize(codes)})
    csr, blocks = pattern(*shape), pattern(shape[0] // 16, shape[1] // 16)
    bsr = scipy.sparse.kron(blocks, weights[:16, :16], "bsr")
    cube = sparse.COO.from_scipy_sparse(csr).reshape((shape[0] // 16, 16, shape[1]))
    gcxs = sparse.GCXS.from_coo(cube, compressed_axes=(1,))
    for name, tensor in {"CSR": csr, "CSC": csr.tocsc(), "BSR": bsr, "GCXS": gcxs}.items():
        bsp.save(folder / f"{name}.h5", tensor)
    bsp.save(folder / "BSR.gzip.h5", bsr, compress=4)
    scipy.io.mmwrite(folder / "CSR.mtx", csr)


def on_dense(folder: Path, rows: list[int]) -> Iterator[Job]:
    """Casts, quantizing and its inverse, transposes and rows."""
    weights = folder / "float32.npy"
    casts = [("float32", "float16"), ("float32", "bfloat16"), ("int32", "float32")]
    for name, to in [*casts, ("int32", "float16")]:
        peers: dict[str, Step] = {
            "PyTorch": partial(lambda to, x: torch.from_numpy(x).to(getattr(torch, to)), to)
        }
        if to != "bfloat16":
            peers["NumPy"] = partial(np.ndarray.astype, dtype=to)
        yield Job("cast", f"{name} to {to}", folder / f"{name}.npy", peers, dtype=to)
    for codes in ("q4_0", "q8_0"):
        quantize = partial(gguf.quantize, qtype=gguf.GGMLQuantizationType[codes.upper()])
        yield Job("quantize", codes, weights, {"gguf": quantize}, quantize=codes)
        packed = partial(Job, "dequantize", source=folder / f"{codes}.gguf", is_held=False)
        yield packed(f"{codes} file", peers={"gguf": dequantized}, dtype="float32")
    turned: Step = lambda x: torch.from_numpy(x).T.contiguous().numpy()
    peers = {"gguf": lambda x: turned(dequantized(x))}
    packed = partial(Job, "dequantize", source=folder / "q4_0.gguf", is_held=False)
    yield packed("q4_0 file, transposed", peers=peers, dtype="float32", transpose=True)
    peers = {"gguf": lambda x: torch.from_numpy(dequantized(x)).bfloat16()}
    yield packed("q4_0 file to bfloat16", peers=peers, dtype="bfloat16")
    peers = {"NumPy": lambda x: x.T.copy(), "PyTorch": turned}
    yield Job("transpose", "float32", weights, peers, transpose=True)
    yield Job("take", "dense rows", weights, {"NumPy": lambda x: x.take(rows, 0)}, rows=rows)


def on_sparse(folder: Path, rows: list[int]) -> Iterator[Job]:
    """Loading, rows and conversions."""
    for name in ("CSR", "CSC", "BSR", "GCXS"):
        peer = "PyData/Sparse" if name == "GCXS" else "SciPy"
        yield Job("load", name, folder / f"{name}.h5", {peer: dense})
    for name in ("BSR.h5", "BSR.gzip.h5", "CSR.mtx"):
        yield Job("load", name, folder / name, {"SciPy": dense}, is_held=False)
    csr = partial(Job, source=folder / "CSR.h5")
    yield csr("take", "CSR rows", peers={"SciPy": lambda x: x[rows].toarray()}, rows=rows)
    yield csr("convert", "CSR to CSC", peers={"SciPy": lambda x: x.tocsc()}, format="csc")
    yield csr("convert", "CSR to BSR", peers={"SciPy": sorted_blocks}, format="bsr:2x2")


def jobs(folder: Path, size: str, seed: int) -> Iterator[Job]:
    """Each job with its result in memory, and then from file to file."""
    random = np.random.default_rng(seed)
    shape = tuple(int(n * random.uniform(0.8, 1.2)) // 32 * 32 for n in SIZES[size])
    rows = random.choice(shape[0], shape[0] // 4).tolist()
    folder /= f"{shape[0]}x{shape[1]}"
    if not folder.exists():
        write_inputs(folder, random, (shape[0], shape[1]))
    for job in (*on_dense(folder, rows), *on_sparse(folder, rows)):
        yield job
        suffix = ".gguf" if job.quantize else ".h5" if job.format else ".npy"
        if job.dtype != "bfloat16" and (job.is_held or job.subject != "BSR.h5"):
            subject = f"{job.subject}, file to {suffix}"
            yield replace(job, subject=subject, is_held=False, output=folder / f"out{suffix}")
    check = {"SciPy": lambda x: x.check_format(full_check=True)}
    yield Job("validate", "CSR.h5", folder / "CSR.h5", check, is_held=False)
    for source, suffix, peer, compress in [
        ("float32.npy", ".npy", "NumPy", None),
        ("CSR.h5", ".h5", "h5py", None),
        ("CSR.h5", ".h5", "h5py", 4),
        ("CSR.h5", ".npz", "SciPy", None),
        ("CSR.h5", ".mtx", "SciPy", None),
    ]:
        subject, output = f"{Path(source).stem} to {suffix}", folder / f"out{suffix}"
        subject += ", gzip" if compress else ""
        same: dict[str, Step] = {peer: lambda x: x}
        yield Job("save", subject, folder / source, same, output=output, compress=compress)
