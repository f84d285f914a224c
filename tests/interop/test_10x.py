"""CellRanger's own files, against h5py and SciPy."""

import json
import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.sparse

FILES = sorted(Path(os.environ["BINSPARSE_CELLS"]).glob("*.h5"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_each_matrix_has_its_stored_shape(cli, device, path):
    with h5py.File(path) as file:
        assert [one["name"] for one in json.loads(cli("inspect", path, "--json"))] == list(file)
        for name, group in file.items():
            arrays = tuple(group[array][:] for array in ("data", "indices", "indptr"))
            expected = scipy.sparse.csc_array(arrays, shape=group["shape"][:]).toarray()
            assert np.array_equal(cli.load(path, "--group", name, device), expected)
            window = cli.load(path, "--group", name, "--slice", "100:300,3:", device)
            assert np.array_equal(window, expected[100:300, 3:])
    cli("validate", "--strict", path)
    shutil.copyfile(path, "copy.h5")
    assert "10x" in cli("convert", "loaded.npy", "copy.h5", "--out-group", "mine", status=1)
