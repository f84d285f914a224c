"""An output takes another's place only if that loses nothing."""

import os
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse
import sparse
import stored
import zarr

RNG = np.random.default_rng(0)
MATRIX = np.where(RNG.random((12, 20)) < 0.2, RNG.normal(size=(12, 20)), 0).astype("float32")
CUBE = np.where(RNG.random((3, 4, 5)) < 0.3, RNG.integers(1, 9, (3, 4, 5)), 0)
READERS = {
    "scipy": lambda: scipy.sparse.load_npz("a.npz").toarray(),
    "pydata": lambda: sparse.load_npz("a.npz").todense(),
}


def members(path: str) -> dict[str, tuple[object, ...]]:
    with np.load(path) as archive:
        # SciPy's releases differ in the width that they give these.
        arrays = {name: np.int64(a) if name == "coords" else a for name, a in archive.items()}
    return {name: (a.dtype, a.shape, a.tobytes()) for name, a in arrays.items()}


@pytest.mark.parametrize(
    "array",
    [
        *(scipy.sparse.coo_array(MATRIX).asformat(name) for name in ["csr", "csc", "coo"]),
        scipy.sparse.bsr_array(MATRIX, blocksize=(3, 4)).sorted_indices(),
        scipy.sparse.csr_matrix(MATRIX * 1j),
        scipy.sparse.csr_array(MATRIX > 0),
        scipy.sparse.csr_array((3, 4)),
        scipy.sparse.coo_array((CUBE[CUBE > 0], tuple(np.int32(CUBE.nonzero()))), shape=CUBE.shape),
        scipy.sparse.coo_array(MATRIX[0]),
        scipy.sparse.coo_array(([1.5], ([1 << 40], [3])), shape=(1 << 41, 9)),
    ],
    ids=repr,
)
def test_scipys_file_is_replaced_only_by_what_scipy_would_write(cli, array):
    scipy.sparse.save_npz("a.npz", array)
    theirs = members("a.npz")
    for options in [[], ["--as=pydata"]]:
        assert "SciPy" in cli("convert", "a.npz", "a.npz", *options, status=1)
    cli("convert", "a.npz", "a.npz", "--as=scipy", "--compress=1")
    assert members("a.npz") == theirs
    assert type(scipy.sparse.load_npz("a.npz")) is type(array)


@pytest.mark.parametrize(
    "array",
    [
        sparse.COO.from_numpy(CUBE + 7, fill_value=7),
        sparse.COO.from_numpy(MATRIX[0]),
        sparse.COO.from_numpy(np.where(MATRIX, MATRIX, np.nan), fill_value=np.nan),
        *(sparse.GCXS.from_numpy(CUBE, compressed_axes=axes) for axes in [(0,), (1,), (0, 2)]),
        *(sparse.GCXS.from_numpy(MATRIX, compressed_axes=axes) for axes in [(0,), (1,)]),
    ],
    ids=repr,
)
def test_pydatas_file_is_replaced_only_by_what_pydata_would_write(cli, array):
    sparse.save_npz("a.npz", array)
    theirs = members("a.npz")
    for options in [[], ["--as=scipy"]]:
        refusal = cli("convert", "a.npz", "a.npz", *options, status=1)
        assert "saved by PyData/Sparse" in refusal or "the fill is not 0" in refusal
    cli("convert", "a.npz", "a.npz", "--as=pydata")
    assert members("a.npz") == theirs
    stored.assert_same(READERS["pydata"](), array.todense())


@pytest.mark.parametrize("library", READERS)
@pytest.mark.parametrize(
    "options",
    [
        [],
        ["--format=DCSC"],
        ["--format=bsr:5x3"],
        ["--format=bsr:4x4", "--quantize=q8s"],
        ["--format=CSR", "--dtype=bfloat16"],
        ["--format=CSC", "--dtype=float16"],
    ],
)
def test_any_tensor_reaches_either_library(cli, library, options):
    np.save("a.npy", MATRIX)
    cli("convert", "a.npy", "a.h5", *options)
    for view in [[], ["--slice=1:,2:"], ["--permute=1,0"]]:
        cli("convert", "a.h5", "a.npz", f"--as={library}", *view)
        np.testing.assert_array_equal(READERS[library](), cli.load("a.h5", *view))


@pytest.mark.parametrize("library", READERS)
def test_a_triangle_and_a_pattern_are_written_out(cli, library):
    Path("a.mtx").write_text(
        "%%MatrixMarket matrix coordinate pattern symmetric\n3 3 2\n2 1\n3 3\n"
    )
    cli("convert", "a.mtx", "a.npz", f"--as={library}")
    stored.assert_same(READERS[library](), scipy.io.mmread("a.mtx").toarray() != 0)


def test_what_a_library_cannot_hold_is_refused(cli):
    np.save("a.npy", MATRIX)
    sparse.save_npz("fill.npz", sparse.COO.from_numpy(CUBE + 7, fill_value=7))
    for arguments, words in [
        ("a.npy a.npz --as=scipy --format=DCSR", "it has CSR"),
        ("a.npy a.npz --as=scipy --format=bsr:5x5", "divide the shape"),
        ("a.npy a.npz --as=pydata --format=bsr:4x4", "it has COO"),
        ("fill.npz a.npz --as=pydata --format=gcxs:2,0", "rising order"),
        ("fill.npz a.npz --as=scipy", "the fill is not 0"),
        ("a.npy a.h5 --as=scipy", "only .npz"),
    ]:
        assert words in cli("convert", *arguments.split(), status=1)
    assert sorted(os.listdir()) == ["a.npy", "fill.npz"]


def test_a_tensor_that_shares_an_array_by_a_soft_link_is_not_changed(cli):
    np.save("a.npy", MATRIX)
    for group in ["a", "deep/b"]:
        cli("convert", "a.npy", "a.h5", "--group", group, "--format=CSR")
    with h5py.File("a.h5", "a") as file:
        del file["deep/b/indices_1"]
        file["latest"] = h5py.SoftLink("/a")
        file["deep/b/indices_1"] = h5py.SoftLink("/latest/indices_1")
        file["deep/circle"] = file["deep"]
    flip = ["convert", "a.h5", "a.h5", "--flip=1", "--group"]
    assert "b/indices_1" in cli(*flip, "a", status=1)
    with h5py.File("a.h5", "a") as file:
        del file["deep/b/indices_1"]
        file["deep/b/indices_1"] = file["a/indices_1"]
    cli(*flip, "a")
    stored.assert_same(cli.load("a.h5", "--group=latest"), MATRIX[:, ::-1])
    stored.assert_same(cli.load("a.h5", "--group=deep/b"), MATRIX)


def test_the_dimension_names_of_a_zarr_array_are_not_dropped(cli):
    np.save("a.npy", MATRIX)
    cli("convert", "a.npy", "a.zarr")
    group = zarr.open_group("a.zarr")
    group.create_array("values", data=MATRIX.ravel(), dimension_names=["n"], overwrite=True)
    assert "values/dimension_names" in cli("convert", "a.zarr", "a.zarr", status=1)


@pytest.mark.skipif(sys.platform != "linux", reason="LD_PRELOAD stands in for a failing disk")
@pytest.mark.parametrize("kind", ["h5", "npz", "zarr", "bspnpy", "json", "mtx", "npy"])
def test_an_old_output_stays_unless_the_new_one_is_synced(cli, monkeypatch, tmp_path_factory, kind):
    failing = tmp_path_factory.mktemp("disk") / "failing.so"
    source = "#include <errno.h>\nint fsync(int file) { errno = EIO; return -1; }"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", failing], input=source.encode(), check=True
    )
    np.save("in.npy", MATRIX)
    monkeypatch.setenv("LD_PRELOAD", str(failing))
    cli("convert", "in.npy", f"a.{kind}")
    assert "Input/output error" in cli("convert", f"a.{kind}", f"a.{kind}", "--flip=0", status=2)
    assert sorted(os.listdir()) == [f"a.{kind}", "in.npy"]
    np.testing.assert_array_equal(cli.load(f"a.{kind}").astype("float32"), MATRIX)
