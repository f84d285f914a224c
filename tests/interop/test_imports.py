"""Imports whose arithmetic or spelling is in doubt, against SciPy."""

import bz2
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import stored


def test_a_sum_that_its_type_cannot_hold(cli, device):
    ones, cell = np.ones(200, "int8"), np.zeros(200, "int32")
    scipy.sparse.save_npz("a.npz", scipy.sparse.coo_array((ones, (cell, cell)), shape=(1, 2)))
    stored.write("a.h5", "COO", [1, 2], indices_0=cell, indices_1=cell, values=ones)
    assert "add up to 200" in cli("load", "a.npz", device, status=1)
    assert cli.load("a.npz", "--dtype=int32", device).tolist() == [[200, 0]]
    for source in [["a.npz"], ["a.h5", "--repair"]]:
        assert "add up to 200" in cli("convert", *source, "b.h5", status=1)
        assert not Path("b.h5").exists()
        cli("convert", *source, "c.h5", "--dtype=int32")
        assert cli.load("c.h5", device).tolist() == [[200, 0]]


def test_half_floats_are_summed_in_float64(cli):
    cell = np.zeros(5000, "int32")
    stored.write("a.h5", "CVEC", [1], indices_0=cell, values=np.ones(5000, "float16"))
    cli("convert", "a.h5", "b.h5", "--repair")
    assert cli.load("b.h5").tolist() == [5000]


@pytest.mark.parametrize(
    "text",
    [
        "coordinate integer general\n2 2 2\n1 1 7.0\n2 1 -3.\n",
        "coordinate pattern general\n2 2 2\n1 2 1\n2 2 4.5\n",
        "coordinate real symmetric\n2 2 3\n1 2 0.5\n1 2 1\n2 2 3\n",
    ],
)
def test_bzip2_is_read_as_mmread_does(cli, text):
    Path("a.mtx.bz2").write_bytes(bz2.compress(f"%%MatrixMarket matrix {text}".encode()))
    assert cli.load("a.mtx.bz2").tolist() == scipy.io.mmread("a.mtx.bz2").toarray().tolist()
