"""The presets against the quantizers of the `gguf` package."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType, quants

RANDOM = np.random.default_rng(0)
LAYERS = {
    "normal": RANDOM.normal(0, 0.02, (128, 512)),
    "outliers": RANDOM.standard_t(3, (128, 512)) * RANDOM.lognormal(-4, 1, (128, 1)),
}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("preset", ["q4_0", "q4_1", "q8_0", "mxfp4"])
def test_the_error_is_no_larger_than_ggufs(cli, device, preset, layer):
    values, kind = LAYERS[layer].astype(np.float32), GGMLQuantizationType[preset.upper()]
    np.save("layer.npy", values)
    said = cli("load", "layer.npy", device, "--quantize", preset, "-o", "codes.h5")
    ours, theirs = (
        np.linalg.norm(restored - values.astype(float)) / np.linalg.norm(values.astype(float))
        for restored in (
            cli.load("codes.h5"),
            quants.dequantize(quants.quantize(values, kind), kind),
        )
    )
    assert ours <= theirs
    assert f"in blocks of [1, 32]; relative error {ours:.2%}" in said
