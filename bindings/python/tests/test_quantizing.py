"""`quantize` has the defaults and the rules of the command."""

import pickle

import binsparse_rs as bsp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

WEIGHT = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)
PRUNED = WEIGHT * np.kron(np.eye(2, dtype=bool), np.ones((32, 32), bool))


@pytest.mark.parametrize(
    ("scheme", "options", "block", "scale_type"),
    [
        ("q4s", {}, (1, 32), "float32"),
        ("q4s", {"block": "all"}, (64, 64), "float32"),
        ("q8s", {"scale_type": "bf16"}, (64, 64), "bfloat16"),
        ("q4_0", {}, (1, 32), "float16"),
        ("q4_1", {}, (1, 32), "float16"),
        ("q8_0", {"block": (2, 8)}, (2, 8), "float16"),
        ("mxfp4", {}, (1, 32), "float8_e8m0"),
        ("nvfp4", {}, (1, 16), "float8_e4m3"),
        ("nf4", {}, (1, 64), "float32"),
    ],
)
def test_a_meter_has_the_block_and_the_true_error(scheme, options, block, scale_type):
    meter = bsp.Meter()
    quantized = bsp.from_array(WEIGHT).quantize(scheme, meter=meter, **options)
    assert meter.block is None
    bsp.save("a.h5", quantized)
    saved = bsp.open("a.h5")
    assert meter.block == saved.scale_block == quantized.scale_block == block
    assert saved.descriptor["binsparse"]["data_types"]["scales"] == scale_type
    error = np.linalg.norm(saved - WEIGHT) / np.linalg.norm(WEIGHT)
    assert meter.relative_error == pytest.approx(error, rel=1e-4)
    assert_array_equal(pickle.loads(pickle.dumps(quantized)), saved)


def test_a_quantized_csr_has_one_scale_or_is_refused():
    matrix = bsp.from_array(scipy.sparse.csr_array(PRUNED))
    assert matrix.scale_block is None
    bsp.save("a.npz", matrix.quantize("q4s"))
    assert np.load("a.npz")["scales"].size == 1
    with pytest.raises(bsp.RequestError, match="`block=`"):
        bsp.save("a.npz", matrix.quantize("q4s", block=32))
    with pytest.raises(bsp.RequestError, match="`block=`"):
        matrix.quantize("q4s", block="rows")


def test_what_is_saved_is_what_is_read():
    meter = bsp.Meter()
    quantized = bsp.from_array(scipy.sparse.csr_array(PRUNED)).quantize("q4s", meter=meter)
    bsp.save("a.h5", quantized)
    for same in (quantized, pickle.loads(pickle.dumps(quantized))):
        assert_array_equal(same, bsp.open("a.h5"))
    error = np.linalg.norm(quantized - PRUNED) / np.linalg.norm(PRUNED)
    assert meter.relative_error == pytest.approx(error, rel=1e-4)


def test_a_block_gives_the_same_values_in_stored_blocks():
    quantized = bsp.from_array(PRUNED).quantize("q4s", block=32)
    bsp.save("a.h5", quantized, format="bsr:16x16")
    assert_array_equal(bsp.open("a.h5"), quantized)


def test_the_negative_zeros_of_a_pruned_layer_are_not_stored():
    assert np.signbit(PRUNED[PRUNED == 0]).any()
    bsp.save("a.h5", PRUNED, format="bsr:32x32")
    assert bsp.open("a.h5").nnz == 2 * 32 * 32


def test_the_least_float_stays_finite():
    values = np.array([np.finfo(np.float32).min, 1, 2, 3], np.float32)
    assert np.isfinite(bsp.from_array(values).quantize("q8s")).all()


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("bf16", "bfloat16"),
        ("float8_e4m3fn", "float8_e4m3"),
        ("float4_e2m1fn", "packed[float4_e2m1]"),
    ],
)
def test_other_libraries_names_of_types(name, stored):
    bsp.save("a.h5", bsp.from_array(WEIGHT).astype(name))
    assert bsp.open("a.h5").descriptor["binsparse"]["data_types"]["values"] == stored
