"""The checkpoints that the real tools wrote, against the values that they gave back."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

FOLDER = Path(os.environ["BINSPARSE_CHECKPOINTS"])
NAMES = sorted(path.name.split(".")[0] for path in FOLDER.glob("*.expected.npz"))
FOLDERS = [name for name in NAMES if (FOLDER / name).is_dir()]
# What compressed-tensors has no form for.
NOT_HELD = {"bnb": "table", "mlx": "offsets", "gptq_v1_actorder": "act-order", "gptoss": ".weight"}


def source(name):
    return FOLDER / name if name in FOLDERS else FOLDER / f"{name}.gguf"


def expected(name):
    return dict(np.load(FOLDER / f"{name}.expected.npz"))


def assert_bits(found, wanted):
    found, wanted = (np.ascontiguousarray(array, np.float32) for array in (found, wanted))
    np.testing.assert_array_equal(found.view(np.uint32), wanted.view(np.uint32))


@pytest.mark.parametrize("name", NAMES)
def test_values_are_exact_under_views(cli, device, name):
    listed = json.loads(cli("inspect", source(name), "--json"))
    assert {one["name"]: one["shape"] for one in listed} == {
        key: list(values.shape) for key, values in expected(name).items()
    }
    random = np.random.default_rng(len(name))
    for key, values in expected(name).items():
        assert_bits(cli.load(source(name), "--tensor", key, device), values)
        cuts = [slice(random.integers(n // 2), None, random.integers(1, 3)) for n in values.shape]
        spans = ",".join(f"{cut.start}::{cut.step}" for cut in cuts)
        axes = ",".join(map(str, range(values.ndim)[::-1]))
        view = "--slice", spans, "--permute", axes, "--flip", "0"
        assert_bits(cli.load(source(name), "--tensor", key, device, *view), values[*cuts].T[::-1])


@pytest.mark.parametrize("container", ["safetensors", "h5"])
@pytest.mark.parametrize("name", FOLDERS)
def test_a_layer_stays_packed_in_our_containers(cli, name, container):
    def size(path):
        return sum(one["bytes"] for one in json.loads(cli("inspect", path, "--json")))

    [(key, values)], output = expected(name).items(), f"a.{container}"
    cli("convert", source(name), output)
    assert_bits(cli.load(output, "--tensor", key), values)
    assert size(output) < 1.03 * size(source(name))
    cli("convert", source(name), output, "--slice", ":," * (values.ndim - 1) + "128:")
    assert_bits(cli.load(output, "--tensor", key), values[..., 128:])
    assert size(output) < 0.9 * size(source(name))


@pytest.mark.parametrize("name", FOLDERS)
def test_the_way_back_is_exact_or_says_what_would_do(cli, name):
    [(key, values)] = expected(name).items()
    convert = "convert", source(name), "out/", "--packing", "compressed-tensors"
    if why := next((why for start, why in NOT_HELD.items() if name.startswith(start)), None):
        refusal = cli(*convert, status=1)
        assert why in refusal and "a .safetensors file can" in refusal and not Path("out").exists()
        return
    cli(*convert)
    assert_bits(cli.load("out", "--tensor", key), values)
    cli(*convert, "--slice", "3:,32:192")
    assert_bits(cli.load("out", "--tensor", key), values[3:, 32:192])


@pytest.mark.parametrize("name", FOLDERS)
def test_codes_are_never_weights(cli, name):
    [key] = expected(name)
    shutil.copytree(source(name), "copy", copy_function=shutil.copyfile)
    Path("copy/config.json").unlink()
    assert "no config.json" in cli("load", "copy", "--tensor", key, status=1)
    Path("copy/config.json").write_text('{"quantization_config": {"quant_method": "novel"}}')
    assert '"novel"' in cli("convert", "copy", "a.safetensors", status=1)
    assert len(json.loads(cli("inspect", "copy", "--raw", "--json"))) > 1
