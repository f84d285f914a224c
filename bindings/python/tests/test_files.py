"""The options of `open` and `save`, and a file that changes under its tensor."""

import copy
import json
import os
import pickle
import sys
import tempfile
from pathlib import Path

import binsparse_rs as bsp
import dask.array
import h5py
import numpy as np
import pytest
import scipy.sparse
import sparse
from numpy.testing import assert_array_equal

MATRIX = scipy.sparse.csr_array(([5.0, 0.0, 6.0], [1, 0, 2], [0, 1, 3]), shape=(2, 3))


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("a.gguf", "format", "bsr:32x32"),
        ("a.npy", "format", "csr"),
        ("a.npy", "drop_zeros", True),
        ("a.npy", "user_keys", {"epoch": 1}),
        ("a.h5", "user_keys", {"binsparse": 1}),
        ("a.h5", "user_keys", {"loss": float("nan")}),
        ("a.npz", "group", "g"),
        ("a.mtx", "compress", 1),
        ("a.h5", "compress", -1),
        ("a.mtx", "stamp", "0.1"),
        ("a.h5", "library", "scipy"),
    ],
)
def test_an_option_that_the_file_cannot_follow_is_named(name, option, value):
    with pytest.raises(bsp.RequestError, match=f"`{option}=`") as caught:
        bsp.save(name, MATRIX, **{option: value})
    assert caught.value.details == {"option": option}
    assert "--" not in str(caught.value)
    assert not list(Path().iterdir())


def test_the_options_of_save_are_followed():
    keys = {"source": "lab é", "seed": 2**70, "mean": np.float32(0.5), "axes": np.arange(2)}
    bsp.save("a.h5", MATRIX, drop_zeros=True, stamp="0.1", user_keys=keys)
    with h5py.File("a.h5") as file:
        written = json.loads(file.attrs["binsparse"])
    descriptor = written.pop("binsparse")
    assert (descriptor["version"], descriptor["number_of_stored_values"]) == ("0.1", 2)
    assert written == {"source": "lab é", "seed": 2**70, "mean": 0.5, "axes": [0, 1]}
    bsp.save("model.json", MATRIX, format="dcsc")
    bsp.save("b.h5", MATRIX, format=Path("model.json"))
    assert bsp.open("b.h5").descriptor["binsparse"]["format"] == "DCSC"


def test_both_triangles_are_stored_on_request():
    Path("a.mtx").write_text("%%MatrixMarket matrix coordinate real symmetric\n2 2 1\n2 1 5\n")
    bsp.save("a.h5", bsp.open("a.mtx"), both_triangles=True)
    with h5py.File("a.h5") as file:
        assert "structure" not in file.attrs["binsparse"]
        assert list(file["values"]) == [5, 5]


def test_other_libraries_read_their_own_layouts():
    bsp.save("scipy.npz", MATRIX, library="scipy")
    bsp.save("pydata.npz", MATRIX, library="pydata")
    assert_array_equal(scipy.sparse.load_npz("scipy.npz").toarray(), MATRIX.toarray())
    assert_array_equal(sparse.load_npz("pydata.npz").todense(), MATRIX.toarray())
    with pytest.raises(bsp.RequestError, match="`library=`"):
        bsp.save("scipy.npz", MATRIX)


def test_open_repairs_on_request():
    bsp.save("a.h5", MATRIX)
    with h5py.File("a.h5", "r+") as file:
        file["indices_1"][1:] = [2, 0]
    with pytest.raises(bsp.InvalidError, match="`repair=`"):
        bsp.open("a.h5").to_numpy()
    assert [fault.option for fault in bsp.validate("a.h5")] == ["repair"]
    repaired = pickle.loads(pickle.dumps(bsp.open("a.h5", repair=True)))
    assert_array_equal(repaired, [[0, 5, 0], [6, 0, 0]])


def test_links_are_followed_on_request():
    bsp.save("a.bspnpy", MATRIX)
    cached = Path("a.bspnpy/values.npy").rename("cached")
    Path("a.bspnpy/values.npy").symlink_to(cached.absolute())
    with pytest.raises(bsp.InvalidError, match="`follow_links=`"):
        bsp.open("a.bspnpy")
    assert bsp.validate("a.bspnpy", follow_links=True) == []
    assert_array_equal(bsp.open("a.bspnpy", follow_links=True), MATRIX.toarray())


@pytest.mark.parametrize("name", ["a.h5", "a.npz", "a.zarr", "a.bspnpy", "a.json", "a.npy"])
def test_pickles_and_dask_names_know_the_files_version(name):
    def lazy(tensor):
        return dask.array.from_array(tensor, chunks=1)

    bsp.save(name, MATRIX)
    old = bsp.open(name)
    pickled, old_name = pickle.dumps(old.T), lazy(old).name
    assert lazy(bsp.open(name)).name == old_name != lazy(old.flip()).name
    bsp.save(name, MATRIX * 2)
    assert lazy(old).name == old_name != lazy(bsp.open(name)).name
    with pytest.raises(bsp.ChangedError, match="has changed") as caught:
        pickle.loads(pickled)
    assert caught.value.details == {"path": str(Path(name).absolute())}


def test_a_deep_copy_keeps_the_values():
    values = np.arange(3)
    bsp.save("a.h5", values)
    opened, copied = bsp.open("a.h5"), copy.deepcopy(bsp.from_array(values).flip())
    values += 1
    bsp.save("a.h5", values)
    assert (copy.deepcopy(opened).tolist(), copied.tolist()) == ([0, 1, 2], [2, 1, 0])


def test_a_file_that_is_overwritten_in_place_is_not_read():
    np.save("a.npy", np.ones(100_000, np.float32))
    tensor = bsp.open("a.npy")
    np.save("a.npy", np.zeros(100_000))
    with pytest.raises(bsp.ChangedError):
        tensor.to_numpy()


def test_a_write_through_a_map_that_was_never_flushed_is_noticed():
    mapped = np.lib.format.open_memmap("a.npy", "w+", np.float32, (100_000,))
    mapped[:] = 1
    tensor = bsp.open("a.npy")
    assert tensor[-1] == 1
    mapped[50_000:] = 2
    with pytest.raises(bsp.ChangedError):
        tensor.to_numpy()


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="it needs two users")
def test_so_is_one_in_the_file_of_another_user():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        Path(folder).chmod(0o755)
        mapped = np.lib.format.open_memmap(f"{folder}/a.npy", "w+", np.float32, (100_000,))
        mapped[:] = 1
        os.seteuid(65534)
        try:
            tensor = bsp.open(f"{folder}/a.npy")
        finally:
            os.seteuid(0)
        mapped[50_000:] = 2
        with pytest.raises(bsp.ChangedError):
            tensor.to_numpy()


def test_the_users_keys_are_not_lost_to_a_file_for_scipy():
    bsp.save("a.npz", MATRIX, format="csr", user_keys={"epoch": 12})
    with pytest.raises(bsp.RequestError, match='would drop "epoch"'):
        bsp.save("a.npz", bsp.open("a.npz"), library="scipy")
    assert bsp.open("a.npz").descriptor["epoch"] == 12


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_chunks_that_were_never_written_are_zeros(compression):
    expected = np.zeros((40, 50), np.float32)
    expected[:10] = 7
    with h5py.File("holes.h5", "w") as file:
        options = {"chunks": (10, 50), "fill_time": "never", "compression": compression}
        file.create_dataset("values", expected.shape, np.float32, **options)[:10] = 7
    t = bsp.open("holes.h5", descriptor=bsp.from_array(expected).descriptor)
    assert_array_equal(t.to_numpy(out=np.ones_like(expected)), expected)
