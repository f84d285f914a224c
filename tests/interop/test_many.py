"""Files with many tensors, and checkpoints' folders, against safetensors, h5py, Zarr and NumPy."""

import json
import os
import struct
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.sparse
import zarr
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

RANDOM = np.random.default_rng(0)
PRUNED = np.kron(RANDOM.random((4, 6)) < 0.4, np.ones((4, 4))) * RANDOM.normal(size=(16, 24))
MODEL = {
    "a.weight": PRUNED.astype(np.float32),
    "a.bias": np.arange(16, dtype=np.float16),
    "steps": np.array(7),
    "empty": np.zeros((0, 3), bool),
}


def listed(cli, *arguments):
    return {one.pop("name"): one for one in json.loads(cli("inspect", *arguments, "--json"))}


def assert_model(path, model=MODEL):
    found = load_file(path)
    assert found.keys() == model.keys()
    assert all(found[k].dtype == v.dtype and np.array_equal(found[k], v) for k, v in model.items())


def checkpoint(parts, **config):
    os.makedirs("model", exist_ok=True)
    save_file(parts, "model/model.safetensors")
    Path("model/config.json").write_text(json.dumps({"width": 8, "quantization_config": config}))


def words(codes, bits):
    """Packs the last axis into 32-bit words."""
    shifted = codes.reshape(*codes.shape[:-1], -1, 32 // bits) << np.arange(0, 32, bits)
    return np.ascontiguousarray(shifted.sum(axis=-1).astype(np.uint32).view(np.int32))


@pytest.mark.parametrize("container", ["safetensors", "h5", "zarr", "npz"])
def test_a_pruned_model_is_one_file_and_comes_back(cli, container):
    save_file(MODEL, "model.safetensors", {"format": "pt", "note": "é"})
    pruned = f"pruned.{container}"
    cli("convert", "model.safetensors", pruned, "--match", "*.weight", "--format", "bsr:4x4")
    packings = {name: one["packing"] for name, one in listed(cli, pruned).items()}
    assert packings["a.weight"] == "BSR 4x4 float32" and packings["a.bias"] == "float16"
    assert "all 4 tensors" in cli("validate", pruned)
    cli("convert", pruned, pruned)
    cli("convert", pruned, "back.safetensors", "--match", "a.weight", "--format", "dense")
    assert_model("back.safetensors")
    with safe_open("back.safetensors", "np") as back:
        assert back.metadata() == {"format": "pt", "note": "é"}


def test_others_read_the_groups(cli):
    np.savez("model.npz", **{"layers/0": MODEL["a.bias"], "layers/1": MODEL["steps"]})
    cli("convert", "model.npz", "a.h5")
    cli("convert", "model.npz", "a.zarr")
    with h5py.File("a.h5") as file:
        for root in (file, zarr.open_group("a.zarr")):
            assert np.array_equal(root["layers/0/values"], MODEL["a.bias"])


@pytest.mark.parametrize("container", ["safetensors", "gguf", "h5", "zarr", "npz"])
def test_a_tensor_that_the_output_lacks_is_not_dropped(cli, container):
    save_file({"a": np.ones(2), "b": np.ones(2)}, "two.safetensors")
    save_file({"a": np.zeros(2), "c": np.ones(2)}, "other.safetensors")
    cli("convert", "two.safetensors", f"x.{container}")
    assert 'would drop "b"' in cli("convert", "other.safetensors", f"x.{container}", status=1)
    if container != "npz":
        cli("convert", "other.safetensors", f"x.{container}", "--tensor", "c")
        assert sorted(listed(cli, f"x.{container}")) == ["a", "b", "c"]
    assert cli.load(f"x.{container}", "--tensor", "a").tolist() == [1, 1]


def test_what_is_no_tensor_is_not_dropped_in_place(cli):
    save_file(MODEL, "model.safetensors")
    cli("convert", "model.safetensors", "a.h5")
    cli("convert", "model.safetensors", "a.zarr")
    with h5py.File("a.h5", "a") as file:
        file["a.bias"]["labels"] = [1]
    zarr.open_group("a.zarr")["a.bias"].attrs["labels"] = [1]
    for name in ("a.h5", "a.zarr"):
        assert '"a.bias/labels"' in cli("convert", name, name, status=1)


def test_each_fault_names_its_tensor(cli):
    scipy.sparse.save_npz("a.npz", scipy.sparse.csr_array(PRUNED))
    for name in "xyz":
        cli("convert", "a.npz", "a.h5", "--group", name)
    with h5py.File("a.h5", "a") as file:
        file["x/indices_1"][0] = file["z/indices_1"][0] = 99
    report = cli("validate", "a.h5", status=1)
    assert '"x": ' in report and '"z": ' in report and '"y"' not in report
    assert 'did you mean "y"' in cli("load", "a.h5", "--tensor", "yy", status=1)
    assert '"x": ' in cli("convert", "a.h5", "b.h5", "--flip", "7", status=1)
    assert "(--match)" in cli("convert", "a.h5", "b.h5", "--match", "w*", status=1)


def test_a_header_that_outgrows_its_gap(cli):
    save_file({"w": np.arange(3_000_000, dtype=np.float32)}, "a.safetensors")
    cli("convert", "a.safetensors", "b.safetensors", "--key", f'note="{"x" * 5000}"')
    assert_model("b.safetensors", load_file("a.safetensors"))


def test_shards_in_a_cache_of_links(cli):
    os.makedirs("blobs")
    os.makedirs("snapshot")
    shards = {"one.safetensors": ["a.weight", "steps"], "two.safetensors": ["a.bias", "empty"]}
    index = {"weight_map": {name: shard for shard, names in shards.items() for name in names}}
    for number, (shard, names) in enumerate(shards.items()):
        save_file({name: MODEL[name] for name in names}, f"blobs/{number}")
        os.symlink(f"../blobs/{number}", f"snapshot/{shard}")
    texts = {"model.safetensors.index.json": json.dumps(index), "config.json": '{"eps": 1e-05}'}
    for name, text in (texts | {"tokenizer.json": "words"}).items():
        Path(f"blobs/{len(name)}").write_text(text)
        os.symlink(f"../blobs/{len(name)}", f"snapshot/{name}")
    cli("convert", "snapshot", "copy/")
    assert_model("copy/model.safetensors")
    assert sorted(os.listdir("copy")) == ["config.json", "model.safetensors", "tokenizer.json"]
    assert '"eps": 1e-05' in Path("copy/config.json").read_text()

    Path("private").write_text("not the model's")
    os.symlink("../private", "snapshot/notes.txt")
    assert "(--follow-links)" in cli("convert", "snapshot", "copy/", status=1)
    for outside in ("../blobs/0", os.path.abspath("blobs/0")):
        Path("snapshot/model.safetensors.index.json").write_text(
            json.dumps({"weight_map": {"steps": outside}})
        )
        assert "outside the folder" in cli("inspect", "snapshot", status=1)


def test_damage_is_named(cli):
    def entry(start, end, shape=(1,), dtype="F32"):
        return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}

    for header, words in [
        ({"a": entry(0, 4), "b": entry(2, 6)}, "overlaps"),
        ({"a": entry(8, 12)}, "ends too soon"),
        ({"a": entry(0, 4, [1 << 62, 4])}, "do not fit its shape"),
        ({"a": entry(4, 0)}, "ends before it starts"),
        ({"a": entry(0, 3, [4], "F6_E2M3")}, "F6_E2M3, which is not read"),
    ]:
        text = json.dumps(header).encode()
        Path("a.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + bytes(8))
        assert words in cli("validate", "a.safetensors", status=1)
    Path("a.safetensors").write_bytes(struct.pack("<Q", 1 << 31) + b"{}")
    assert "limit of 100 MB" in cli("validate", "a.safetensors", status=1)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("writer", ["auto-gptq", "gptqmodel:2.0"])
def test_gptq_zeros_at_the_ends_of_their_range(cli, device, bits, writer):
    codes, zeros = (RANDOM.integers(1 << bits, size=(rows, 16)) for rows in (96, 2))
    zeros[0, :2] = 0, (1 << bits) - 1
    stored = words(zeros, bits)
    if writer == "auto-gptq":
        zeros += 1
    else:
        stored = (stored.view(np.uint32) - 0xFFFFFFFF // ((1 << bits) - 1)).view(np.int32)
    scales = RANDOM.random((2, 16)).astype(np.float16)
    parts = {"a.qweight": words(codes.T, bits).T.copy(), "a.qzeros": stored, "a.scales": scales}
    checkpoint(parts, quant_method="gptq", group_size=64, meta={"quantizer": [writer]})
    group = np.arange(96) // 64
    expected = (codes - zeros[group]).astype(np.float32) * scales[group]
    assert np.array_equal(cli.load("model", device), expected.T)


def test_a_layer_that_is_not_read_keeps_no_other_from_loading(cli):
    ints = np.zeros((3, 32), np.int32)
    parts = {"a.qweight": ints, "a.qzeros": ints[:1, :3], "a.scales": np.ones((1, 32), np.float16)}
    checkpoint(parts | {"a.bias": MODEL["a.bias"]}, quant_method="gptq", bits=3)
    assert "3 bits" in listed(cli, "model")["a.weight"]["error"]
    assert np.array_equal(cli.load("model", "--tensor", "a.bias"), MODEL["a.bias"])

    parts = {"a.codes": ints.astype(np.int16), "a.codebooks": np.ones((4, 8), np.float16)}
    checkpoint(parts | {"a.bias": MODEL["a.bias"]}, quant_method="aqlm")
    found = listed(cli, "model")
    assert found.keys() == {"a.weight", "a.bias"} and '"aqlm"' in found["a.weight"]["error"]


def test_an_ordinary_checkpoint_has_no_quantization_config(cli):
    codes, scales = RANDOM.integers(-128, 128, (8, 8), np.int8), RANDOM.random((8, 1), np.float32)
    checkpoint({"a.weight": codes, "a.weight_scale": scales}, quant_method="compressed-tensors")
    cli("convert", "model", "plain/", "--dtype", "float32")
    assert_model("plain/model.safetensors", {"a.weight": codes * scales})
    assert json.loads(Path("plain/config.json").read_text()) == {"width": 8}
    Path("plain/notes.txt").write_text("mine")
    assert '"notes.txt"' in cli("convert", "model", "plain/", status=1)


def test_a_layer_takes_the_group_size_of_its_own_scheme(cli):
    codes, scales = RANDOM.integers(-128, 128, (2, 192), np.int8), RANDOM.random((2, 2), np.float32)
    parts = {"b.weight": codes, "b.weight_scale": scales}
    groups = {
        name: {"targets": [name], "weights": {"group_size": size}}
        for name, size in (("a", 128), ("b", 96))
    }
    checkpoint(parts, quant_method="compressed-tensors", config_groups=groups)
    assert np.array_equal(cli.load("model"), codes * scales.repeat(96, axis=1))
    groups["b"]["targets"] = ["Linear"]
    checkpoint(parts, quant_method="compressed-tensors", config_groups=groups)
    assert "more than one" in listed(cli, "model")["b.weight"]["error"]
    file = "model/model.safetensors"
    np.save("new.npy", scales)
    assert "several parts" in cli("convert", "new.npy", file, "--out-group", "b.weight", status=1)


@pytest.mark.parametrize("names", [("a.weight", "a.scale_weight"), ("a._data", "a._scale")])
def test_codes_beside_a_scale_of_another_name_are_no_weights(cli, names):
    save_file({names[0]: np.ones((2, 2), np.int8), names[1]: np.ones(1)}, "a.safetensors")
    assert "is packed" in listed(cli, "a.safetensors")[names[0]]["error"]


def test_a_float_type_spares_integers_unless_they_are_named(cli):
    save_file(MODEL, "a.safetensors")
    cli("convert", "a.safetensors", "b.safetensors", "--dtype", "float16")
    assert_model("b.safetensors", MODEL | {"a.weight": MODEL["a.weight"].astype(np.float16)})
    cli("convert", "a.safetensors", "b.safetensors", "--dtype", "float16", "--match", "steps")
    assert_model("b.safetensors", MODEL | {"steps": np.array(7, np.float16)})


def test_quantizing_spares_vectors_unless_they_are_named(cli):
    save_file(MODEL, "a.safetensors")
    convert = "convert", "a.safetensors", "b.safetensors"
    cli(*convert, "--quantize", "q8_0")
    before, after = listed(cli, "a.safetensors"), listed(cli, "b.safetensors")
    assert [name for name in MODEL if before[name] != after[name]] == ["a.weight"]
    cli(*convert, "--quantize", "q8_0", "--match", "*.bias")
    assert listed(cli, "b.safetensors")["a.bias"] != before["a.bias"]
    for misfit in (["--format", "bsr:4x4"], ["--format", "csr"], ["--slice", ":,:8"]):
        assert "(--match)" in cli(*convert, *misfit, status=1)


def test_a_config_is_not_dropped_with_the_old_weights(cli):
    checkpoint(MODEL)
    save_file(MODEL, "a.safetensors")
    assert '"config.json"' in cli("convert", "a.safetensors", "model/", status=1)


def test_the_subfolders_of_sentence_transformers_are_copied(cli):
    checkpoint(MODEL)
    Path("model/config.json").write_text("{}")
    modules = [{"path": path} for path in ("", "1_Pooling", "2_Router/", "3_Empty", "../private")]
    os.mkdir("model/3_Empty")
    Path("model/modules.json").write_text(json.dumps(modules))
    parts = ["1_Pooling/config.json", "2_Router/dense/model.safetensors"]
    for name in [*parts, "onnx/config.json", "../private/notes.txt"]:
        Path("model", name).parent.mkdir(parents=True)
        Path("model", name).write_text(name)
    for _ in range(2):
        cli("convert", "model", "copy/")
    assert {path.name for path in Path("copy").glob("*/")} == {"1_Pooling", "2_Router", "3_Empty"}
    assert [Path("copy", name).read_text() for name in parts] == parts

    Path("copy/1_Pooling/mine.txt").touch()
    assert "1_Pooling/mine.txt" in cli("convert", "model", "copy/", status=1)
    os.symlink("../../private/notes.txt", "model/3_Empty/notes.txt")
    assert "(--follow-links)" in cli("convert", "model", "other/", status=1)
    os.symlink("..", "model/1_Pooling/loop")
    assert "cannot copy" in cli("convert", "model", "other/", "--follow-links", status=1)


def test_gguf_keeps_in_floats_the_rows_that_are_no_whole_blocks(cli):
    save_file({"fc": np.ones((4, 64), "f4"), "conv": np.ones((4, 32, 3), "f4")}, "m.safetensors")
    cli("convert", "m.safetensors", "m.gguf", "--quantize", "q8_0")
    packings = {name: one["packing"] for name, one in listed(cli, "m.gguf").items()}
    assert packings == {"fc": "Q8_0", "conv": "float32"}


def test_a_wrong_name_suggests_one_that_ends_so(cli):
    save_file({"X": np.ones(2), "layers.counts": np.ones(2)}, "m.safetensors")
    assert 'mean "layers.counts"' in cli("load", "m.safetensors", "--tensor", "counts", status=1)
