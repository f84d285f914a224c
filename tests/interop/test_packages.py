"""They read what we write, and we read what they write."""

import json
from pathlib import Path

import binsparse
import h5py
import numpy as np
import pytest
import safetensors.numpy
import scipy.io
import scipy.sparse
import sparse
import stored
import zarr
from binsparse.conversions import from_scipy, from_sparse, to_scipy, to_sparse

RNG = np.random.default_rng(0)
MATRIX = np.where(RNG.random((12, 20)) < 0.2, RNG.normal(size=(12, 20)), 0).astype("float32")
CUBE = np.where(RNG.random((3, 4, 5)) < 0.3, RNG.integers(1, 9, (3, 4, 5)), 0)
containers = pytest.mark.parametrize("kind", stored.CONTAINERS)


@pytest.fixture(autouse=True)
def inputs(cli):
    np.save("matrix.npy", MATRIX)
    np.save("cube.npy", CUBE)


@containers
@pytest.mark.parametrize("name", ["CSR", "CSC", "COO"])
@pytest.mark.parametrize("level", [0, 6])
def test_the_reference_and_scipy(cli, kind, name, level):
    cli("convert", "matrix.npy", f"ours.{kind}", "--format", name, "--compress", level)
    matrix = to_scipy(binsparse.load_binsparse(f"ours.{kind}"))
    assert (matrix.format, matrix.nnz) == (name.lower(), np.count_nonzero(MATRIX))
    stored.assert_same(matrix.toarray(), MATRIX)
    binsparse.save_binsparse(from_scipy(matrix), f"theirs.{kind}")
    stored.assert_same(cli.load(f"theirs.{kind}"), MATRIX)


@containers
def test_the_reference_and_pydata(cli, kind):
    cube = sparse.COO.from_numpy(CUBE + 7, fill_value=7)
    binsparse.save_binsparse(from_sparse(cube), f"theirs.{kind}")
    cli("convert", f"theirs.{kind}", f"ours.{kind}", "--permute", "2,0,1")
    turned = to_sparse(binsparse.load_binsparse(f"ours.{kind}"))
    assert (turned.fill_value, turned.nnz) == (7, cube.nnz)
    stored.assert_same(turned.todense(), cube.todense().transpose(2, 0, 1))


@containers
@pytest.mark.parametrize(
    "options",
    [
        ["matrix.npy", "--format=bsr:5x3"],
        ["cube.npy", "--format=gcxs:1"],
        ["cube.npy", "--quantize=q8s"],
    ],
)
def test_the_reference_refuses_what_it_would_misread(cli, kind, options):
    cli("convert", options[0], f"ours.{kind}", options[1])
    with pytest.raises(binsparse.BinsparseParseError, match="version"):
        binsparse.load_binsparse(f"ours.{kind}")


@pytest.mark.parametrize("name", ["csr", "csc", "coo", "bsr", "dia"])
def test_scipy_files(cli, name):
    scipy.sparse.save_npz("theirs.npz", scipy.sparse.coo_array(MATRIX).asformat(name))
    cli("convert", "theirs.npz", "ours.h5")
    stored.assert_same(cli.load("ours.h5"), MATRIX)


def assert_same_arrays(path, theirs):
    arrays = stored.read(path)[1]
    ours = [arrays[name].tolist() for name in ["pointers_to_1", "indices_1", "values"]]
    assert ours == [theirs.indptr.tolist(), theirs.indices.tolist(), theirs.data.ravel().tolist()]


@containers
def test_bsr_has_scipys_arrays(cli, kind):
    theirs = scipy.sparse.bsr_array(MATRIX, blocksize=(3, 4)).sorted_indices()
    scipy.sparse.save_npz("theirs.npz", theirs)
    for source in [["theirs.npz"], ["matrix.npy", "--format=bsr:3x4"]]:
        cli("convert", *source, f"ours.{kind}")
        assert_same_arrays(f"ours.{kind}", theirs)


@pytest.mark.parametrize("axes", [(0,), (1,), (0, 2)])
def test_gcxs_has_pydatas_arrays(cli, axes):
    theirs = sparse.GCXS.from_numpy(CUBE, compressed_axes=axes)
    sparse.save_npz("theirs.npz", theirs)
    for source in [["theirs.npz"], ["cube.npy", "--format=gcxs:" + ",".join(map(str, axes))]]:
        cli("convert", *source, "ours.h5")
        assert_same_arrays("ours.h5", theirs)


@pytest.mark.parametrize("name", ["ours.mtx", "ours.mtx.gz"])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.coo_array])
@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric", "hermitian"])
def test_matrix_market(cli, name, form, symmetry):
    half = MATRIX[:, :12] + 1j * MATRIX[:, 8:].astype("float64")
    other = {
        "general": 0,
        "symmetric": half.T,
        "skew-symmetric": -half.T,
        "hermitian": half.T.conj(),
    }
    matrix = half + other[symmetry]
    scipy.io.mmwrite("theirs.mtx", form(matrix), symmetry=symmetry, precision=17)
    cli("convert", "theirs.mtx", "ours.h5", "--format", "CSC")
    for source in ["theirs.mtx", "ours.h5"]:
        cli("convert", source, name)
        assert scipy.io.mminfo(name)[5] == symmetry
        np.testing.assert_array_equal(
            scipy.sparse.coo_array(scipy.io.mmread(name)).toarray(), matrix
        )


def test_safetensors(cli):
    cli("convert", "matrix.npy", "q.h5", "--format=bsr:4x4", "--quantize=q8s", "--block=4")
    assert "indices_1" in stored.read("q.h5")[1]
    cli("load", "q.h5", "-o", "q.safetensors")
    tensors = safetensors.numpy.load_file("q.safetensors")
    values = tensors["values"] * tensors["scales"].repeat(4, axis=1)
    stored.assert_same(values, cli.load("q.h5"))
    np.testing.assert_allclose(values, MATRIX, atol=np.abs(MATRIX).max() / 254)


@pytest.mark.parametrize(
    ("name", "open_group"), [("all.h5", h5py.File), ("all.zarr", zarr.open_group)]
)
def test_groups_keep_their_neighbours(cli, name, open_group):
    open_group(name, mode="w")["notes"] = np.arange(3)
    cli("convert", "matrix.npy", name, "--group", "layers/0", "--format", "CSR")
    cli("convert", name, name, "--group", "layers/0", "--out-group", "turned", "--permute", "1,0")
    cli("convert", name, name, "--group", "layers/0", "--format", "bsr:5x5")
    cli("convert", name, "root.h5", "--group", "turned", "--out-group", "/")
    cli("convert", "root.h5", name, "--group", "again")
    for group, expected in [("layers/0", MATRIX), ("turned", MATRIX.T), ("again", MATRIX.T)]:
        stored.assert_same(cli.load(name, "--group", group), expected)
    assert open_group(name, mode="r")["notes"][...].tolist() == [0, 1, 2]
    assert "layers/0" in cli("convert", name, "other.h5", "--group", "missing", status=1)


@containers
def test_a_file_is_repaired_and_converted_in_place(cli, kind):
    stored.write("a.h5", "CVEC", [3], indices_0=[2, 0, 2], values=[1, 2, 4])
    cli("convert", "a.h5", "a.h5", "--repair")
    for source, options in [("a.h5", []), (f"a.{kind}", []), (f"a.{kind}", ["--flip=0"])]:
        cli("convert", source, f"a.{kind}", *options)
    assert cli.load(f"a.{kind}").tolist() == [5, 0, 2]


@pytest.mark.parametrize(("name", "open_group"), [("a.h5", h5py.File), ("a.zarr", zarr.open_group)])
@pytest.mark.parametrize("options", [[], ["--out-group", "/"]])
def test_an_arrays_attributes_are_not_dropped(cli, name, open_group, options):
    cli("convert", "matrix.npy", name)
    open_group(name, mode="a")["values"].attrs["units"] = "m"
    assert "values/units" in cli("convert", name, name, *options, status=1)
    assert open_group(name, mode="r")["values"].attrs["units"] == "m"


def test_a_user_block_is_not_dropped(cli):
    h5py.File("a.h5", "w", userblock_size=512).close()
    assert "a user block" in cli("convert", "matrix.npy", "a.h5", status=1)
    cli("convert", "matrix.npy", "a.h5", "--out-group", "/")
    assert h5py.File("a.h5").userblock_size == 512
    stored.assert_same(cli.load("a.h5"), MATRIX)


def test_other_tensors_of_a_safetensors_file_are_not_dropped(cli):
    for _ in range(2):
        cli("load", "matrix.npy", "-o", "ours.safetensors")
    safetensors.numpy.save_file({"bias": np.ones(3)}, "model.safetensors")
    assert '"bias"' in cli("load", "matrix.npy", "-o", "model.safetensors", status=1)
    assert list(safetensors.numpy.load_file("model.safetensors")) == ["bias"]
    safetensors.numpy.save_file({"zeros": np.ones(3)}, "model.safetensors")
    assert '"zeros"' in cli("load", "matrix.npy", "-o", "model.safetensors", status=1)


@pytest.mark.parametrize("options", [[], ["--group", "b"]])
def test_a_file_that_h5py_is_writing_is_not_replaced(cli, options):
    cli("convert", "matrix.npy", "a.h5")
    with h5py.File("a.h5", "r"):
        cli("convert", "matrix.npy", "a.h5", *options)
    with h5py.File("a.h5", "a") as file:
        assert "open for writing" in cli("convert", "matrix.npy", "a.h5", *options, status=2)
        file["later"] = [3]
    assert "later" in h5py.File("a.h5")


def test_a_file_with_a_swmr_writer_is_not_replaced(cli):
    with h5py.File("a.h5", "w", libver="latest") as file:
        file["notes"] = [1]
        file.swmr_mode = True
        assert "h5clear" in cli("convert", "matrix.npy", "a.h5", "--group", "a", status=2)
    for group in "ab":
        cli("convert", "matrix.npy", "a.h5", "--group", group)
    assert list(h5py.File("a.h5")) == ["a", "b", "notes"]


def test_an_integer_of_odd_precision_is_named_as_that(cli):
    stored.write("a.h5", "DVEC", [3], values=[1, 2, 4])
    narrow = h5py.h5t.STD_I32LE.copy()
    narrow.set_precision(24)
    with h5py.File("a.h5", "a") as file:
        del file["values"]
        h5py.h5d.create(file.id, b"values", narrow, h5py.h5s.create_simple((3,)))
    assert "a precision of 24 bits" in cli("validate", "a.h5", status=1)


def test_matrix_market_keeps_every_digit_of_a_key(cli):
    cli("convert", "matrix.npy", "a.json")
    key = '"id": [\n123456789012345678901234567890],'
    Path("a.json").write_text(Path("a.json").read_text().replace("{", "{" + key, 1))
    cli("convert", "a.json", "a.mtx")
    cli("convert", "a.mtx", "b.json")
    assert json.loads(Path("b.json").read_text())["id"] == [123456789012345678901234567890]
    stored.assert_same(scipy.io.mmread("a.mtx").astype("float32"), MATRIX)


def test_a_descriptor_gives_the_layout(cli):
    cli("convert", "matrix.npy", "model.h5", "--format=bsr:5x3")
    model = stored.read("model.h5")[0]
    model["data_types"]["indices_1"] = "uint8"
    Path("model.json").write_text(json.dumps({"binsparse": model}))
    cli("convert", "matrix.npy", "ours.h5", "--format=model.json")
    assert stored.read("ours.h5")[0] == model
    assert "[12, 20]" in cli("convert", "cube.npy", "ours.h5", "--format=model.json", status=1)
    assert "CSR" in cli("convert", "cube.npy", "ours.h5", "--format=crs", status=2)
