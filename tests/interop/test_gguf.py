"""GGUF, against the gguf package."""

import json
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest
import safetensors.numpy
from gguf import GGMLQuantizationType as Type

BLOCKS = [
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "Q8_0",
    "Q2_K",
    "Q3_K",
    "Q4_K",
    "Q5_K",
    "Q6_K",
    "IQ4_NL",
    "IQ4_XS",
    "TQ2_0",
    "MXFP4",
    "NVFP4",
]


def random_blocks(name, rows=6, columns=768):
    """Random bytes, without the blocks that have a value that is not finite."""
    elements, size = gguf.GGML_QUANT_SIZES[Type[name]]
    blocks = np.random.default_rng(size).integers(0, 256, (4 * rows * columns // elements, size))
    blocks = blocks.astype(np.uint8)
    with np.errstate(all="ignore"):
        finite = np.isfinite(gguf.dequantize(blocks, Type[name])).all(axis=1)
    return blocks[finite][: rows * columns // elements].reshape(rows, -1)


def write(path, tensors, **options):
    writer = gguf.GGUFWriter(path, "made-up", **options)
    writer.add_uint32("count", 7)
    writer.add_float32("epsilon", 1e-5)
    writer.add_float64("third", 1 / 3)
    writer.add_bool("flag", True)
    writer.add_array("tokens", ["a", 'quoted "b"', "é\n"])
    writer.add_array("scores", [0.1, -2.5])
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind and Type[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def read(path):
    reader = gguf.GGUFReader(path)
    keys = {name: (key.types, key.contents()) for name, key in reader.fields.items()}
    keys = {name: key for name, key in keys.items() if not name.startswith("GGUF.")}
    keys.pop("general.quantization_version", None)
    return {t.name: (np.array(t.data), t.tensor_type.name) for t in reader.tensors}, keys


def values(data, kind):
    return gguf.dequantize(data, Type[kind])


def assert_bits(found, expected):
    np.testing.assert_array_equal(
        found.view(np.uint32), np.ascontiguousarray(expected).view(np.uint32)
    )


@pytest.fixture
def model(cli):
    tensors = {name: (random_blocks(name), name) for name in BLOCKS}
    write("model.gguf", tensors)
    return tensors


@pytest.mark.parametrize("name", BLOCKS)
def test_random_blocks_are_exact_under_views(cli, device, name):
    data = random_blocks(name)
    write("a.gguf", {"w": (data, name)})
    expected = values(data, name)
    assert_bits(cli.load("a.gguf", device), expected)
    assert_bits(cli.load("a.gguf", device, "--slice", "1:5", "--permute", "1,0"), expected[1:5].T)
    view = "--slice", "::-2,37:700", "--take", "1:9,600,9", "--reshape", "-1"
    assert_bits(cli.load("a.gguf", device, *view), expected[::-2, 37:700][:, [9, 600, 9]].ravel())
    random = np.random.default_rng(BLOCKS.index(name))
    cuts = [slice(random.integers(n // 2), None, random.integers(1, 4)) for n in expected.shape]
    view = "--slice", ",".join(f"{cut.start}::{cut.step}" for cut in cuts), "--flip", "1"
    assert_bits(cli.load("a.gguf", device, *view), expected[*cuts][:, ::-1])


@pytest.mark.parametrize("name", BLOCKS)
def test_a_cut_through_all_groups_stays_about_as_large(cli, name):
    data = random_blocks(name, 128, 1024)
    write("a.gguf", {"w": (data, name)})
    picks = np.random.default_rng(0).permutation(1024)
    for output, view, columns in [
        ("a.safetensors", ["--slice", ":,1:"], slice(1, None)),
        ("a.h5", ["--take", "1:" + ",".join(map(str, picks))], picks),
    ]:
        cli("convert", "a.gguf", output, *view)
        assert_bits(cli.load(output), values(data, name)[:, columns])
        assert Path(output).stat().st_size < 2 * data.size


@pytest.mark.parametrize("name", ["Q4_0", "Q8_0", "TQ2_0"])
@pytest.mark.parametrize("start", [1, 2, 4, 6])
def test_groups_smaller_than_a_word_come_back_from_compressed_tensors(cli, device, name, start):
    data = random_blocks(name, 9, 256)
    write("a.gguf", {"a.weight": (data, name)})
    cli("convert", "a.gguf", "out/", "--slice", f":,{start}:", "--packing", "compressed-tensors")
    assert_bits(cli.load("out", device), values(data, name)[:, start:])
    assert_bits(cli.load("out", device, "--slice", "3:8,5:"), values(data, name)[3:8, start + 5 :])


def test_a_saved_cut_through_all_groups_is_not_taken_for_act_order(cli):
    data = random_blocks("Q4_0", 128, 1024)
    write("a.gguf", {"a.weight": (data, "Q4_0")})
    cli("convert", "a.gguf", "a.safetensors", "--slice", ":,1:")
    cli("convert", "a.safetensors", "out/", "--packing", "compressed-tensors")
    assert_bits(cli.load("out"), values(data, "Q4_0")[:, 1:])


@pytest.mark.parametrize(
    ("name", "packed", "growth"),
    [("MXFP4", "mxfp4", 1), ("NVFP4", "nvfp4", 1), ("IQ4_NL", "", 2), ("TQ2_0", "", 2)],
)
def test_codes_with_a_table_go_to_compressed_tensors(cli, name, packed, growth):
    data = random_blocks(name, 64)
    if name == "NVFP4":
        data.reshape(-1, 36)[:, :4] &= 0x7F  # No quantizer sets the top bit of a scale.
    write("a.gguf", {"a.weight": (data, name)})
    convert = "convert", "a.gguf", "out/", "--packing", "compressed-tensors"
    cli(*convert)
    assert_bits(cli.load("out"), values(data, name))
    config = json.loads(Path("out/config.json").read_text())["quantization_config"]
    assert config["format"] == f"{packed}-pack-quantized".strip("-")
    assert Path("out/model.safetensors").stat().st_size < 1.05 * growth * data.size
    cli(*convert, "--slice", "3:,8:200")
    assert_bits(cli.load("out"), values(data, name)[3:, 8:200])


@pytest.mark.parametrize("container", ["safetensors", "h5", "zarr", "npz"])
def test_types_and_keys_come_back_from_every_container(cli, model, container):
    cli("convert", "model.gguf", f"between.{container}")
    assert "all 15 tensors" in cli("validate", f"between.{container}")
    sizes = json.loads(cli("inspect", f"between.{container}", "--json"))
    assert {one["name"]: one["bytes"] for one in sizes} == {
        k: v.size for k, (v, _) in model.items()
    }
    cli("convert", f"between.{container}", "back.gguf")
    (tensors, keys), (_, old_keys) = read("back.gguf"), read("model.gguf")
    assert keys == old_keys
    for name, (data, kind) in model.items():
        assert tensors[name][1] == kind and np.array_equal(tensors[name][0], data)


def test_whole_blocks_keep_their_type_and_a_cut_one_says_what_would_do(cli, model):
    cli("convert", "model.gguf", "cut.gguf", "--slice", "::-1,256:")
    for name, (data, kind) in read("cut.gguf")[0].items():
        assert kind == name
        assert_bits(values(data, kind), values(*model[name])[::-1, 256:])
    refusal = cli("convert", "model.gguf", "cut.gguf", "--slice", ":,32:288", status=1)
    assert '"Q2_K"' in refusal and "multiples of 256" in refusal


@pytest.mark.parametrize("preset", ["q4_0", "q4_1", "q8_0", "mxfp4"])
def test_the_presets_are_written(cli, preset):
    weight = np.random.default_rng(0).normal(size=(8, 96)).astype(np.float32)
    write("a.gguf", {"a.weight": (weight, None), "norm": (weight[0, :5], None)})
    cli("convert", "a.gguf", "b.gguf", "--match", "*.weight", "--quantize", preset)
    tensors, _ = read("b.gguf")
    assert [kind for _, kind in tensors.values()] == [preset.upper(), "F32"]
    expected = cli.load("a.gguf", "--tensor", "a.weight", "--quantize", preset)
    assert np.array_equal(values(*tensors["a.weight"]), expected)


def test_plain_types_and_an_ordinary_checkpoint(cli):
    types = [np.float16, np.float32, np.float64, np.int8, np.int16, np.int32, np.int64]
    plain = {np.dtype(kind).name: np.arange(24).astype(kind).reshape(2, 3, 4) for kind in types}
    write("a.gguf", {name: (array, None) for name, array in plain.items()})
    cli("convert", "a.gguf", "a.safetensors")
    found = safetensors.numpy.load_file("a.safetensors")
    assert all(found[k].dtype == v.dtype and np.array_equal(found[k], v) for k, v in plain.items())
    cli("convert", "a.safetensors", "b.gguf")
    assert all(np.array_equal(read("b.gguf")[0][name][0], plain[name]) for name in plain)


def test_a_type_that_is_not_read_is_named_and_copied(cli):
    unread = np.arange(2 * 66, dtype=np.uint8).reshape(2, 66)
    write("a.gguf", {"hard": (unread, "IQ2_XXS"), "easy": (np.ones(32, np.float32), None)})
    assert "IQ2_XXS, which is not read" in cli("inspect", "a.gguf")
    assert "IQ2_XXS" in cli("load", "a.gguf", "--tensor", "hard", status=1)
    assert "IQ2_XXS" in cli("convert", "a.gguf", "a.safetensors", status=1)
    assert np.array_equal(cli.load("a.gguf", "--tensor", "hard", "--raw"), unread)
    cli("convert", "a.gguf", "a.gguf", "--match", "easy", "--dtype", "float16")
    tensors, _ = read("a.gguf")
    assert np.array_equal(tensors["hard"][0], unread) and tensors["easy"][1] == "F16"


def test_the_factor_of_nvfp4_is_applied(cli):
    data, factors = random_blocks("NVFP4").reshape(2, 3, -1), np.float32([0.3, 7])
    write("a.gguf", {"e.weight": (data, "NVFP4"), "e.scale": (factors, None)})
    expected = values(data, "NVFP4") * factors[:, None, None]
    np.testing.assert_allclose(cli.load("a.gguf"), expected, rtol=2e-7)
    cli("convert", "a.gguf", "b.gguf")
    assert list(read("b.gguf")[0]) == ["e.weight", "e.scale"]
    for cut, kept in (("1:", np.s_[1:]), (":,1:", np.s_[:, 1:])):
        cli("convert", "a.gguf", "b.gguf", "--slice", cut)
        assert_bits(cli.load("b.gguf"), cli.load("a.gguf")[kept])


def test_split_files_are_one_model(cli, model):
    write("split.gguf", model, split_max_tensors=6, small_first_shard=True)
    files = sorted(Path().glob("split-*"))
    assert len(files) == 4
    cli("convert", files[2], "joined.gguf")
    assert read("joined.gguf")[1] == read("model.gguf")[1]
    assert all(np.array_equal(read("joined.gguf")[0][name][0], model[name][0]) for name in model)
    assert "split model" in cli("convert", files[2], files[2], "--tensor", "Q4_0", status=1)
    files[3].unlink()
    assert files[3].name in cli("inspect", files[0], status=2)


def test_damage_is_named(cli, model):
    whole = Path("model.gguf").read_bytes()
    vast_string = b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1 << 60)
    for damaged, words in [
        (whole[:-2000], "ends too soon"),
        (whole[:100], "ends too soon"),
        (vast_string, "ends too soon"),
        (b"GGUF" + struct.pack("<IQQ", 3, 1 << 50, 0), "over a million"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 1, 0, 0), "GGUF 1"),
    ]:
        Path("a.gguf").write_bytes(damaged)
        assert words in cli("validate", "a.gguf", status=1)
    assert 'did you mean "Q4_K"' in cli("load", "model.gguf", "--tensor", "Q4-K", status=1)
