"""Ctrl-C stops a long call, and the old file stays."""

import _thread
import signal
import threading
import time
from pathlib import Path

import binsparse_rs as bsp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

NOISE = np.random.default_rng(0).integers(0, 9, (64, 1024)).astype(np.float32)


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    """A test that runs in the background has inherited an order to ignore it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def interrupt_when(condition):
    def wait():
        while not condition():
            time.sleep(0.001)
        _thread.interrupt_main()

    threading.Thread(target=wait, daemon=True).start()


@pytest.mark.parametrize(
    ("name", "compress"), [("a.h5", 9), ("a.npz", 6), ("a.zarr", 9), ("a.json", 0), ("a.mtx.gz", 0)]
)
def test_the_old_file_stays(name, compress):
    bsp.save(name, NOISE)
    large = bsp.from_array(np.tile(NOISE, (1024, 1)).T)
    interrupt_when(lambda: any(Path().glob("*.partial")))
    with pytest.raises(KeyboardInterrupt):
        bsp.save(name, large, compress=compress)
    assert list(Path().iterdir()) == [Path(name)]
    assert_array_equal(bsp.open(name), NOISE)


def test_a_count_that_would_take_many_minutes_is_stopped():
    calls = []

    def handler(*_):
        calls.append(bsp.from_array(NOISE).nnz)  # A handler may use the module itself.
        raise TimeoutError

    endless = bsp.from_array(NOISE).expand(2**19, 64, 1024)
    signal.signal(signal.SIGINT, handler)
    with pytest.raises(TimeoutError):
        threading.Timer(0.2, _thread.interrupt_main).start()
        calls.append(endless.nnz)
    assert calls == [np.count_nonzero(NOISE)]
