"""Threads, forked children and Dask's workers."""

import multiprocessing
import sys
import threading

import binsparse_rs as bsp
import dask.array
import distributed
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal


def random_matrix(side, density):
    matrix = scipy.sparse.random_array((side, side), density=density, format="csr", rng=0)
    return (matrix * 100).astype(np.int64)


def test_other_threads_run_during_a_read():
    tensor, go, ran = bsp.from_array(random_matrix(2048, 0.05)), threading.Event(), []
    thread = threading.Thread(target=lambda: ran.append(go.wait()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # The other thread now runs only if the GIL is given up.
    try:
        thread.start()
        go.set()
        assert any(tensor.to_numpy().size and ran for _ in range(100))
    finally:
        sys.setswitchinterval(interval)
        thread.join()


def total(path):
    bsp.save("again.h5", bsp.open(path).T, compress=1)
    return bsp.open("again.h5").to_numpy().sum()


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_forked_child_starts_its_own_threads():
    matrix = random_matrix(2048, 0.1)
    bsp.save("matrix.h5", matrix, compress=1)
    assert total("matrix.h5") == matrix.sum()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(total, ["matrix.h5"]).get(timeout=60) == matrix.sum()


def test_dask_operations_match_numpy():
    matrix = random_matrix(60, 0.2)
    bsp.save("matrix.h5", matrix)
    lazy = dask.array.from_array(bsp.open("matrix.h5"), chunks=(25, 40))
    for work in (
        *(lambda x: x, lambda x: x.T @ x + 1, lambda x: x.mean(axis=0), lambda x: x[3, ::-1]),
        *(lambda x: x[::2, 1::3], lambda x: x[[5, 1, 40]], lambda x: x.reshape(-1).astype("f4")),
        *(lambda x: np.concatenate([x, x]), lambda x: x[x > 50], lambda x: x.max(), np.cumsum),
    ):
        assert_array_equal(work(lazy).compute(), work(matrix.toarray()), strict=True)


def test_workers_sum_a_tensor_that_none_could_hold():
    side, limit = 16384, 600 << 20
    matrix = random_matrix(side, 0.001)
    bsp.save("large.h5", matrix)
    lazy = dask.array.from_array(bsp.open("large.h5").flip(1), chunks=(512, 8192))
    assert lazy.nbytes > 3 * limit
    cluster = distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        memory_limit=limit,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
    )
    with cluster, distributed.Client(cluster) as client:
        workers = set(client.nthreads())
        assert_array_equal(lazy.sum(axis=0).compute(), matrix.sum(axis=0)[::-1])
        assert set(client.nthreads()) == workers  # One that passes its limit is replaced.
