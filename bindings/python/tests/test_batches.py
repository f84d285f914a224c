"""Minibatches, and the example that trains on them."""

import os
import pickle
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import anndata
import binsparse_rs as bsp
import numpy as np
import pytest
import scipy.sparse
import torch

ROOT = Path(__file__).parents[3]
DEVICE = os.environ.get("BINSPARSE_DEVICE", "cpu")


@pytest.fixture
def counts():
    """Cells of four kinds, in `cells.h5ad`."""
    random = np.random.default_rng(0)
    counts = random.poisson(random.gamma(0.3, 4, (4, 60))[random.integers(0, 4, 513)])
    anndata.AnnData(scipy.sparse.csr_matrix(counts)).write_h5ad("cells.h5ad", compression="gzip")
    return counts


@pytest.mark.parametrize(
    ("options", "kind", "dense"),
    [
        ({}, np.ndarray, np.asarray),
        ({"sparse": True}, scipy.sparse.csr_array, scipy.sparse.csr_array.toarray),
        ({"device": DEVICE}, torch.Tensor, torch.Tensor.cpu),
        ({"device": DEVICE, "sparse": True}, torch.Tensor, lambda x: x.to_dense().cpu()),
    ],
)
def test_each_loop_is_another_epoch(counts, options, kind, dense):
    batches = bsp.open("cells.h5ad").batches(100, shuffle=True, seed=3, buffer=30_000, **options)
    epochs = [list(batches) for _ in range(2)]
    orders = [np.concatenate([rows for _, rows in epoch]) for epoch in epochs]
    assert len(batches) == len(epochs[0]) == 6 and not np.array_equal(*orders)
    assert all(np.array_equal(np.sort(order), np.arange(513)) for order in orders)
    for batch, rows in epochs[0]:
        assert type(batch) is kind and np.array_equal(dense(batch), counts[rows])
    batches.epoch = 1
    assert np.array_equal(next(iter(batches))[1], epochs[1][0][1])


def test_views_and_casts_apply(counts):
    view = bsp.open("cells.h5ad")[500:, ::7].astype("float16")
    [(batch, rows)] = view.batches(20)
    assert batch.dtype == np.float16 and rows.tolist() == list(range(13))
    assert np.array_equal(batch, counts[500:, ::7])


def test_a_loop_that_is_left_ends_its_threads(counts):
    tensor, before = bsp.open("cells.h5ad"), threading.active_count()
    for _ in range(20):
        next(iter(tensor.batches(10, buffer=1000)))
    deadline = time.monotonic() + 60
    while threading.active_count() > before and time.monotonic() < deadline:
        time.sleep(0.01)
    assert threading.active_count() <= before


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"size": 0}, "one row"),
        ({"size": -1}, "negative"),
        ({"seed": 1}, "shuffle=True"),
        ({"rank": 1}, "both"),
        ({"rank": 2, "world_size": 2}, "no rank 2"),
        ({"rank": 0, "world_size": 2, "shuffle": True}, "same `seed`"),
    ],
)
def test_what_makes_no_epoch_is_refused_at_once(options, words):
    with pytest.raises(bsp.RequestError, match=words):
        bsp.from_array(np.ones((4, 2))).batches(**{"size": 2} | options)


def test_a_result_of_scipy_is_the_callers_own():
    source = scipy.sparse.csr_array(np.eye(4))
    tensor = bsp.from_array(source)
    for result in (tensor.to_scipy(), tensor[1:].to_scipy(), tensor.to_scipy("csc")):
        result.data[:], result.indices[:] = 7, 0
    assert np.array_equal(tensor, np.eye(4)) and np.array_equal(source.toarray(), np.eye(4))


def test_two_processes_train_the_example(counts):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*launch, ROOT / "examples/train.py", "cells.h5ad"],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    losses = [float(loss) for loss in re.findall(r"loss (\S+), 513 cells seen once", done.stdout)]
    assert done.returncode == 0 and len(losses) == 5 and losses[-1] < losses[0] / 2, done


def test_an_epoch_goes_on_from_a_pickle_and_from_any_integer(counts):
    batches = bsp.open("cells.h5ad").batches(np.int64(100), shuffle=True, seed=3)
    _, expected = (next(iter(batches))[1] for _ in range(2))
    for epoch in (np.int64(1), torch.tensor(1)):
        batches.epoch = epoch
        assert np.array_equal(next(iter(pickle.loads(pickle.dumps(batches))))[1], expected)
    with pytest.raises(TypeError, match="integer"):
        bsp.open("cells.h5ad").batches(4, buffer=1e9)
    with pytest.raises(bsp.RequestError, match="True or False"):
        bsp.open("cells.h5ad").batches(4, sparse="csc")


@pytest.mark.parametrize("dtype", ["float32", "int64", "uint8", "complex128"])
def test_rows_that_are_kept_stay_right_while_memory_serves_again(dtype):
    matrix = scipy.sparse.random_array((400, 3000), density=0.2, format="csr", rng=0) * 99
    matrix = matrix.astype(dtype)
    tensor, kept = bsp.from_array(matrix), []
    for turn in range(12):
        rows = np.random.default_rng(turn).choice(400, 100)
        results = tensor[rows].to_numpy(), tensor[rows].to_scipy()
        kept.append((rows, *results) if turn % 3 == 0 else (rows, *(x.copy() for x in results)))
    for rows, dense, sparse in kept:
        sparse.check_format()
        assert dense.dtype == sparse.dtype == dtype and sparse.format == "csr"
        assert dense.flags.writeable and sparse.data.flags.writeable
        assert np.array_equal(dense, matrix[rows].toarray())
        assert np.array_equal(dense, sparse.toarray())


def test_memory_that_is_kept_for_batches_goes_with_their_tensor():
    program = """
import binsparse_rs as bsp, numpy, psutil, scipy.sparse
mebibytes = lambda: psutil.Process().memory_info().rss >> 20
tensor = bsp.from_array(scipy.sparse.eye_array(10_000, format="csr"))
before = mebibytes()
for size in range(500, 2500, 100):
    assert tensor[numpy.arange(size)].to_numpy().sum() == size
during = mebibytes() - before
del tensor
print(during, mebibytes() - before)
"""
    during, after = map(int, subprocess.check_output([sys.executable, "-c", program]).split())
    assert after < 40 < during < 300
