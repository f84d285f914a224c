"""Times rows, epochs and conversions of a sparse matrix on the CPU, beside SciPy and AnnData.

Usage: python benches/rows.py FOLDER [FILTER...]. The shuffled epoch needs the `annbatch` package.
"""

import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import median
from typing import Any, cast

import anndata
import binsparse_rs as bsp
import numpy as np
import scipy.io
import scipy.sparse

Work = Callable[[], Any]
Job = tuple[str, Work, Work]
SHAPE, DENSITY = (30_000, 19_998), 0.05
TURNS, TURN_SECONDS = 7, 0.15
random = np.random.default_rng(0)


def timed(*works: Work) -> list[float]:
    """The median times in ms. They take turns, so that a slow spell of the machine strikes each."""
    times: list[list[float]] = [[] for _ in works]
    for work, own in list(zip(works, times, strict=True)) * TURNS:
        end = time.perf_counter() + TURN_SECONDS
        while (start := time.perf_counter()) < end:
            work()
            own.append((time.perf_counter() - start) * 1e3)
    return [median(own) for own in times]


def counts(shape: tuple[int, int], density: float) -> Any:
    """Small whole numbers as `float32`, as single-cell data has them."""
    bands = (random.random((1000, shape[1]), np.float32) for _ in range(shape[0] // 1000))
    return scipy.sparse.vstack(
        [scipy.sparse.csr_array(np.ceil(x * 9 / density) * (x < density)) for x in bands]
    )


def tensor(x: object) -> bsp.Tensor:
    """Of an array on the host."""
    return cast(bsp.Tensor, bsp.from_array(x))


def by_lists(size: int, take: Callable[[Any], Any]) -> Work:
    """Each call takes the next of the same random lists of rows."""
    choose = np.random.default_rng(size).choice
    lists = cycle([choose(SHAPE[0], size, replace=False) for _ in range(64)])
    return lambda: take(next(lists))


def random_rows(name: str, ours: bsp.Tensor, theirs: Any) -> Iterator[Job]:
    """To NumPy and to SciPy."""
    for size in (128, 1024, 8192):
        each = partial(by_lists, size)
        dense = each(lambda rows: ours[rows].to_numpy()), each(lambda rows: theirs[rows].toarray())
        yield f"{size} rows {name}, dense", *dense
        sparse = each(lambda rows: ours[rows].to_scipy()), each(theirs.__getitem__)
        yield f"{size} rows {name}, sparse", *sparse


def sorted_blocks(matrix: Any) -> Any:
    """SciPy leaves them in the order in which it met them."""
    blocks = matrix.tobsr((3, 3))
    blocks.sort_indices()
    return blocks


def conversions(matrix: Any) -> Iterator[Job]:
    """Sparse to sparse, in memory."""
    ours, genes = tensor(matrix), np.random.default_rng(1).choice(SHAPE[1], 2000, replace=False)
    keys: dict[str, Any] = {
        "a window of rows": np.s_[5000:25000],
        "a window of rows and columns": np.s_[5000:25000, 3000:15000],
        "every third row": np.s_[::3],
        "every third column": np.s_[:, ::3],
        "2000 columns in order": np.s_[:, np.sort(genes)],
        "2000 columns, shuffled": np.s_[:, genes],
    }
    for name, key in keys.items():
        yield name, ours[key].to_scipy, partial(matrix.__getitem__, key)
    yield "CSR to CSC", partial(ours.to_scipy, "csc"), matrix.tocsc
    yield "CSR to COO", partial(ours.to_scipy, "coo"), matrix.tocoo
    entries = matrix.tocoo()
    yield "COO to CSR", partial(tensor(entries).to_scipy, "csr"), entries.tocsr
    yield "CSR to float64", ours.astype("float64").to_scipy, partial(matrix.astype, "float64")
    pattern = counts((10_000, 6666), 0.035)
    blocks = scipy.sparse.kron(pattern, np.ones((3, 3), np.float32), "bsr")
    for name, source in [("whole blocks", blocks.tocsr()), ("single entries", matrix[:9000])]:
        convert = partial(tensor(source).to_scipy, "bsr:3x3")
        yield f"CSR to BSR 3x3, {name}", convert, partial(sorted_blocks, source)
    yield "BSR 3x3 to CSR", partial(tensor(blocks).to_scipy, "csr"), blocks.tocsr


def text(matrix: Any, folder: Path) -> Iterator[Job]:
    """We also sort the entries, which `mmread` leaves to its caller."""
    entries = matrix[:10_000].tocoo()
    orders = {
        "by rows": np.arange(entries.nnz),
        "by columns": np.argsort(entries.col, kind="stable"),
        "shuffled": random.permutation(entries.nnz),
    }
    for name, order in orders.items():
        if not (path := folder / f"{name}.mtx").exists():
            parts = entries.data[order] / 7, (entries.row[order], entries.col[order])
            scipy.io.mmwrite(path, scipy.sparse.coo_array(parts, entries.shape))
        yield (
            f"Matrix Market {name}",
            partial(bsp.open, path),
            partial(scipy.io.mmread, path, spmatrix=False),
        )


def total(batches: Callable[[], Any]) -> int:
    """The rows of an epoch."""
    return sum(batch.shape[0] for batch in batches())


def epochs(path: Path, collection: Path) -> Iterator[Job]:
    """Both read the store that annbatch has written, in runs and buffers of about as many rows."""
    import annbatch
    import zarr

    zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})
    if not collection.exists():
        annbatch.DatasetCollection(collection).add_adatas([path])
    store = zarr.open_group(collection, mode="r")
    name = f"{next(iter(store.group_keys()))}/X"
    settings = {"chunk_size": 256, "preload_nchunks": 32, "preload_to_gpu": False, "to": None}
    loader = annbatch.Loader(batch_size=1024, shuffle=True, **settings)
    loader.add_datasets([anndata.io.sparse_dataset(store[name])])
    ours = partial(bsp.open(collection, name).batches, 1024, shuffle=True, buffer=64 << 20)
    sparse = lambda: (x for x, _ in ours(sparse=True)), lambda: (b["X"] for b in loader)
    dense = lambda: (x for x, _ in ours()), lambda: (b["X"].toarray() for b in loader)
    for kind, (own, theirs) in [("sparse", sparse), ("dense", dense)]:
        yield f"a shuffled epoch, {kind}", partial(total, own), partial(total, theirs)


def jobs(folder: Path) -> Iterator[Job]:
    """Each with our call and its peer's."""
    if not (folder / "plain.h5ad").exists():
        cells = anndata.AnnData(counts(SHAPE, DENSITY))
        cells.write_h5ad(folder / "gzip.h5ad", compression="gzip")
        cells.write_h5ad(folder / "plain.h5ad")
    matrix = scipy.sparse.csr_array(anndata.read_h5ad(folder / "plain.h5ad").X)
    yield from random_rows("from memory", tensor(matrix), matrix)
    for path in (folder / "plain.h5ad", folder / "gzip.h5ad"):
        yield from random_rows(f"from {path.name}", bsp.open(path), anndata.read_h5ad(path, "r").X)
    yield from conversions(matrix)
    yield from text(matrix, folder)
    yield from epochs(folder / "plain.h5ad", folder / "collection.zarr")


def main(folder: Path, filters: list[str]) -> None:
    """Prints a line for each job, after checking that both sides agree."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, ours, theirs in jobs(folder):
        if filters and not any(part in name for part in filters):
            continue
        found, expected = ours(), theirs()
        found = found.to_scipy() if isinstance(found, bsp.Tensor) else found
        assert np.sum(found != expected) == 0, name
        own, peer = timed(ours, theirs)
        print(f"{name:44} ours {own:8.2f}  peer {peer:8.2f} {peer / own:5.2f}x", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
