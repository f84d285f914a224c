"""The lazy tensor against NumPy, and the errors."""

import importlib.metadata
import json
import pickle
import re
from pathlib import Path

import binsparse_rs as bsp
import h5py
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

ROOT = Path(__file__).parents[3]
FIXTURES = ROOT / "fixtures"
CUBE = np.load(FIXTURES / "gcxs_10x20x30.npy")
S = np.s_


@pytest.fixture
def cube():
    return bsp.open(FIXTURES / "gcxs_10x20x30.bsp.h5")


@pytest.mark.parametrize("page", ["python", "models", "containers", "data-sets"])
def test_the_manual_runs(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)
    assert examples
    exec("\n".join(examples), {})  # noqa: S102


@pytest.mark.parametrize("case", sorted(FIXTURES.glob("valid/*.json")), ids=lambda path: path.stem)
def test_every_valid_case_reads_densely_and_sparsely(case):
    expect, tensor = json.loads(case.read_text())["expect"], bsp.open(case)
    dense = np.asarray(tensor)
    parts = dense.reshape(-1).view(dense.real.dtype)
    assert (dense.shape, dense.dtype) == (tensor.shape, tensor.dtype)
    assert list(dense.shape) == expect["shape"]
    assert_array_equal(parts, np.array(expect["values"], parts.dtype))
    if dense.dtype == np.float16:
        tensor, dense = tensor.astype(np.float32), dense.astype(np.float32)
    assert_array_equal(tensor.to_sparse().todense(), dense, strict=True)
    if dense.ndim == 2 and "fill" not in tensor.descriptor["binsparse"]:
        assert_array_equal(tensor.to_scipy("csr").toarray(), dense, strict=True)


@pytest.mark.parametrize(
    "key",
    [
        *(S[3], S[-1, 2, -30], S[np.int64(2), 5:], S[...], S[()], S[..., 4], S[2, ..., None, -7:]),
        *(S[None, :, None], S[::-1], S[7:2:-1, :, 40::-1], S[5:2], S[-99:99, 3:4:5], S[:, 2:5:-1]),
        *(S[::2], S[::-3, 1::7, 4::25], S[1, 18:0:-4, ::2], S[5:2, ::9], S[:: 2**70], S[-99::-1]),
        *(S[[7, -1, 7]], S[:, np.array([3, 1], np.uint64)], S[[]], S[..., CUBE[0, 0] == 0]),
        *(S[1, :, [4, 0]], S[:, 1, [4, 0]], S[[1], None, 2], S[None, [[1, 2], [3, 1]], ::-2]),
        *(S[:, [1, 2], ..., [3]], S[[1, 2], :, [3, 4]], S[CUBE != 0], S[CUBE.any(axis=2), 5:]),
        *(np.ix_([3, 1], [0], [9, 8, 9]), S[:, (1, 2)], S[np.array(3), range(4)]),
    ],
    ids=lambda key: str(key)[:60],
)
def test_indexing_is_numpys(cube, key):
    assert_array_equal(np.asarray(cube[key]), CUBE[key], strict=True)
    assert_array_equal(cube[key].to_sparse("coo").todense(), CUBE[key])


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        (S[10], "outside axis 0"),
        (S[0, -21], "outside axis 1"),
        (S[0, 0, 0, 0], "too many"),
        (S[..., ...], "one ellipsis"),
        ([0, 10], "10 is outside axis 0"),
        (S[:, np.array([2**64 - 1], np.uint64)], "outside axis 1"),
        ([True, False], "does not fit"),
        (S[[0, 1], [0, 1, 2]], "do not broadcast"),
        (np.ones(2), "not float64"),
        (True, "not bool"),
        (1.0, "not float"),
    ],
)
def test_other_indices_are_refused(cube, key, cause):
    with pytest.raises(IndexError, match=cause):
        cube[key]


def test_views_compose_and_pickle_as_a_path(cube, monkeypatch):
    bsp.save("groups.h5", cube, group="a/b")
    view = bsp.open("groups.h5", "a/b").permute(2, 0, 1).reshape((-1, 20)).flip(0).T[3:9]
    view = view.expand(2, 6, 300).astype(np.float32)
    expected = CUBE.transpose(2, 0, 1).reshape(-1, 20)[::-1].T[3:9].astype(np.float32)
    pickled = pickle.dumps(view)
    monkeypatch.chdir(ROOT)
    assert len(pickled) < 1000
    assert_array_equal(np.asarray(pickle.loads(pickled)), np.stack([expected] * 2), strict=True)
    assert_array_equal(pickle.loads(pickle.dumps(bsp.from_array(CUBE).flip())), np.flip(CUBE))


def test_results_are_writable_and_pass_through_dlpack(cube):
    first, second = np.from_dlpack(cube[2]), np.asarray(cube[2], np.float32)
    assert_array_equal(first, CUBE[2], strict=True)
    assert_array_equal(second, CUBE[2].astype(np.float32), strict=True)
    first += 1
    assert_array_equal(cube[2], CUBE[2])
    assert cube.__dlpack_device__() == (1, 0)


def test_quantized_codes_are_saved():
    values = np.array([[7, -3.4, 0, 1], [14, 2, -14, 6.9]], np.float32)
    quantized = bsp.from_array(values).quantize("q4s", block=4, scale_type=np.float16)
    bsp.save("codes.h5", quantized)
    bsp.save("values.npy", quantized)
    saved = bsp.open("codes.h5")
    assert saved.descriptor["binsparse"]["data_types"]["values"] == "packed[int4]"
    for result in (quantized, saved, np.load("values.npy")):
        assert_array_equal(result, [[7, -3, 0, 1], [14, 2, -14, 6]])


def test_bad_data_is_found_only_where_it_is_read():
    bsp.save("eye.h5", scipy.sparse.eye_array(8, format="csr"))
    assert bsp.validate("eye.h5") == []
    with h5py.File("eye.h5", "r+") as file:
        file["indices_1"][7] = 8
    assert_array_equal(bsp.open("eye.h5")[:2], np.eye(2, 8))
    with pytest.raises(bsp.InvalidError, match="indices_1") as caught:
        bsp.open("eye.h5").to_numpy()
    [fault] = pickle.loads(pickle.dumps(caught.value)).diagnostics
    assert (fault.rule, fault.array, fault.position) == ("index-range", "indices_1", 7)
    assert bsp.validate("eye.h5") == [fault]


def test_every_invalid_case_names_its_rule():
    cases = [json.loads(path.read_text()) for path in FIXTURES.glob("invalid/*.json")]
    assert cases
    for case in cases:
        Path("case.json").write_text(case.get("text", json.dumps(case)))
        assert case["expect"]["refused"] in [fault.rule for fault in bsp.validate("case.json")]


def test_errors_carry_their_values(cube):
    for details, call in [
        ({"axis": 3, "rank": 3}, lambda: cube.flip(3)),
        ({"shape": [10, 20, 30]}, lambda: cube.reshape(7)),
        (
            {"value": 300, "dtype": "int8"},
            lambda: bsp.from_array(np.array([300])).astype("int8").to_numpy(),
        ),
    ]:
        with pytest.raises(bsp.RequestError) as caught:
            call()
        assert pickle.loads(pickle.dumps(caught.value)).details == details
    with pytest.raises(bsp.TooLargeError) as caught:
        cube.expand(2**40, 10, 20, 30).to_numpy()
    assert caught.value.details["needed"] == 2**40 * CUBE.nbytes


def test_errors_have_types(cube):
    for call in (bsp.open, bsp.validate):
        with pytest.raises(FileNotFoundError, match="absent"):
            call("absent.h5")
    with pytest.raises(bsp.TooLargeError, match="memory"):
        cube.expand(2**40, 10, 20, 30).to_numpy()
    for cause, call in {
        "cannot reshape": lambda: cube.reshape(7),
        "64 bits": lambda: cube.reshape(2**70),
        "not a type": lambda: cube.astype("float7"),
        "not a scheme": lambda: cube.quantize("q3"),
        "negative": lambda: cube.quantize("q4s", -1),
        "int8": lambda: bsp.from_array(np.array([300])).astype("int8").to_numpy(),
        "no array to share": lambda: np.asarray(cube, copy=False),
        "extension": lambda: bsp.save("cube.txt", cube),
        "0 to 9": lambda: bsp.save("cube.h5", cube, compress=-1),
        "mask": lambda: bsp.save("cube.h5", np.ma.masked_equal(CUBE, 0)),
        "object": lambda: bsp.save("cube.h5", np.array([None])),
    }.items():
        with pytest.raises(bsp.RequestError, match=cause):
            call()
    with pytest.raises(TypeError, match="not list"):
        bsp.save("cube.h5", [1])
    assert not list(Path().iterdir())


def test_the_module_has_its_packages_version():
    assert bsp.__version__ == importlib.metadata.version("binsparse-rs")
