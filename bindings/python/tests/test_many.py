import pickle
from pathlib import Path

import binsparse_rs as bsp
import numpy as np
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_array_equal

WEIGHT = np.arange(64, dtype=np.float32).reshape(2, 32)
FILES = ["a.safetensors", "a.h5", "a.zarr", "a.npz"]


def model():
    return {
        "sparse": scipy.sparse.csr_array(np.eye(3)),
        "packed[0]": bsp.from_array(WEIGHT).quantize("q8_0"),
        "half": torch.ones(2, dtype=torch.bfloat16),
        "steps": np.array([1 << 40]),
    }


@pytest.mark.parametrize("name", FILES)
def test_a_dict_comes_back_as_a_lazy_mapping(name):
    bsp.save(name, model())
    tensors = bsp.open_all(name)
    assert set(tensors) == set(model()) and "half" in tensors and tensors.get("other") is None
    assert tensors["sparse"].to_scipy().format == "csr"
    assert bsp.validate(name) == []
    with pytest.raises(KeyError, match='did you mean "sparse"'):
        tensors["spars"]
    for copy in (pickle.loads(pickle.dumps(tensors)), {"packed[0]": bsp.open(name, "packed[0]")}):
        assert_array_equal(pickle.loads(pickle.dumps(copy["packed[0]"])), model()["packed[0]"])

    state = tensors.to_torch(dtype=torch.float16)
    assert {key: x.dtype for key, x in state.items()} == {
        key: torch.int64 if key == "steps" else torch.float16 for key in tensors
    }
    assert tensors.to_torch()["half"].dtype == torch.bfloat16


def test_a_folder_holds_only_what_transformers_can_load():
    with pytest.raises(bsp.RequestError, match=r'"sparse".*a \.safetensors file'):
        bsp.save("folder/", model())
    assert not Path("folder").exists()


@pytest.mark.parametrize("name", [*FILES, "folder/"])
def test_a_mapping_is_a_snapshot(name):
    bsp.save(name, {"a": WEIGHT, "b": WEIGHT})
    tensors = bsp.open_all(name)
    pickled = pickle.dumps(tensors)
    bsp.save(name, {"a": WEIGHT + 1, "b": WEIGHT + 1})
    try:
        assert_array_equal(tensors["b"].to_numpy(), WEIGHT)
    except bsp.ChangedError:
        assert name == "a.zarr"
    with pytest.raises(bsp.ChangedError):
        pickle.loads(pickled)


def test_some_tensors_change_and_the_others_pass_through():
    bsp.save("a.gguf", {"a.weight": bsp.from_array(WEIGHT).quantize("q4_0"), "b": WEIGHT})
    tensors = bsp.open_all("a.gguf")
    assert [one["packing"] for one in tensors.describe()] == ["Q4_0", "float32"]
    assert list(tensors.filter("*.weight")) == ["a.weight"]
    bsp.save("b.safetensors", tensors | {"b": tensors["b"][:1]}, format="csr", matching="b")
    saved = bsp.open_all("b.safetensors")
    assert [one["packing"] for one in saved.describe()] == ["quantized packed[int4]", "CSR float32"]
    assert saved.metadata["general.quantization_version"] == "2"
    assert bsp.open_all("a.gguf", raw=True)["a.weight"].shape == (2, 18)


def test_a_file_for_one_tensor_refuses_many():
    with pytest.raises(bsp.RequestError, match="holds one tensor"):
        bsp.save("a.npy", {"a": WEIGHT})
    bsp.save("a.npy", scipy.sparse.dok_array(WEIGHT))
    assert_array_equal(np.load("a.npy"), WEIGHT)


def test_what_is_no_tensor_is_named():
    with pytest.raises(TypeError, match="'epoch'"):
        bsp.save("m.safetensors", {"weight": np.ones(2), "epoch": 3})
