"""Arrays that others saved without a descriptor, and FROSTT's lists of entries."""

import gzip
import json
from pathlib import Path

import h5py
import numpy as np
import pytest
import safetensors.numpy
import scipy.sparse
import zarr

MATRIX = scipy.sparse.random_array((9, 7), density=0.3, format="csr", rng=0)
ARRAYS = {"m/start": MATRIX.indptr, "m/indices_1": MATRIX.indices, "m/data": MATRIX.data}


def save(path):
    if path.endswith(".h5"):
        with h5py.File(path, "w") as file:
            file.update(ARRAYS)
    elif path.endswith(".zarr"):
        store = zarr.open_group(path, mode="w")
        for name, array in ARRAYS.items():
            store.create_array(name, data=array)
    elif path.endswith(".npz"):
        np.savez(path, **ARRAYS)
    else:
        safetensors.numpy.save_file(ARRAYS, path)


def describe(shape):
    types = {"pointers_to_1": "int32", "indices_1": "int32", "values": "float64"}
    keys = {"version": "0.1.0", "format": "CSR", "shape": shape, "data_types": types}
    text = json.dumps({"binsparse": keys | {"number_of_stored_values": MATRIX.nnz}})
    Path("d.json").write_text(text, encoding="utf-8-sig")


@pytest.mark.parametrize("path", ["a.h5", "a.zarr", "a.npz", "a.safetensors"])
def test_a_descriptor_of_the_users(cli, path):
    save(path)
    describe([9, 7])
    some = path, "--group", "m", "--descriptor", "d.json", "--array", "pointers_to_1=start"
    pair = *some, "--array", "values=data"
    assert np.array_equal(cli.load(*pair), MATRIX.toarray())
    cli("validate", *pair)
    cli("convert", *pair, "b.mtx")
    assert np.array_equal(cli.load("b.mtx"), MATRIX.toarray())
    assert "missing" in cli("validate", *some, status=1)
    assert "more than once" in cli("load", *pair, "--array", "values=start", status=1)
    assert 'no array "value"' in cli("load", *some, "--array", "value=data", status=1)
    describe([9, 2])
    assert "out of range" in cli("validate", *pair, status=1)


@pytest.mark.parametrize("shape", [(50,), (60, 70), (40, 50, 60)])
def test_frostt_in_any_order(cli, shape):
    random = np.random.default_rng(0)
    dense = random.normal(size=shape) * (random.random(shape) < 0.5)
    dense.flat[-1] = 1
    places = random.permutation(np.argwhere(dense))
    text = "".join(f"{' '.join(map(str, at + 1))} {dense[*at].item()!r}\r\n" for at in places)
    Path("a.tns").write_text("# a comment\n\n" + text.strip(), encoding="utf-8-sig")
    assert np.array_equal(cli.load("a.tns"), dense)
    head = f"{len(shape)} {len(places)}\n{' '.join(str(extent + 1) for extent in shape)}\n"
    Path("b.tns.gz").write_bytes(gzip.compress((head + text).encode()))
    assert np.array_equal(cli.load("b.tns.gz"), np.pad(dense, (0, 1)))
    Path("a.tns").write_text(text + "0 " * len(shape) + "1.5\n")
    assert f"line {len(places) + 1} is no entry" in cli("load", "a.tns", status=1)
    Path("a.tns").write_text(head + text + text)
    assert f"states {len(places)} entries" in cli("load", "a.tns", status=1)
