"""Jobs that could read the same part of a file many times."""

import pickle
import sys
from pathlib import Path

import anndata
import binsparse_rs as bsp
import h5py
import numpy as np
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts these bytes")


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


@pytest.mark.parametrize("format", ["csr", "csc", "bsr:2x2"])
def test_the_rows_of_a_block_share_its_read(format):
    ones = np.ones((64, 20_000), np.float32)
    bsp.save("blocks.h5", ones, format="bsr:16x16")
    blocks, before = bsp.open("blocks.h5"), bytes_read()
    assert blocks.to_scipy(format).sum() == ones.size
    assert bytes_read() - before < 3 * ones.nbytes


@pytest.mark.parametrize("path", ["deflated.npz", "text.mtx", "text.json"])
def test_a_worker_reads_a_whole_file_once_for_all_its_tasks(path):
    values = np.random.default_rng(0).random((100, 2000))
    options = {"format": "csr", "compress": 1 if "deflated" in path else None}
    bsp.save(path, values, **options)
    bsp.save("other.npy", np.ones(3))
    other = pickle.dumps(bsp.open("other.npy"))
    task, before = pickle.dumps(bsp.open(path)), bytes_read()
    for row in range(20):
        assert pickle.loads(other).shape == (3,)
        assert (pickle.loads(task)[row].to_numpy() == values[row]).all()
    assert bytes_read() - before < 3 * Path(path).stat().st_size
    bsp.save(path, -values, **options)
    with pytest.raises(bsp.ChangedError):
        pickle.loads(task).to_numpy()


def test_a_small_buffer_inflates_each_chunk_only_a_few_times():
    values = np.random.default_rng(0).random((4096, 64), np.float32)
    anndata.AnnData(values).write_h5ad("cells.h5ad")
    with h5py.File("cells.h5ad", "r+") as file:
        del file["X"]
        file.create_dataset("X", data=values, chunks=(32, 64), compression="gzip")
    batches, before = bsp.open("cells.h5ad").batches(4, shuffle=True, buffer=1), bytes_read()
    assert sum(len(rows) for _, rows in batches) == len(values)
    assert bytes_read() - before < 6 * values.nbytes
