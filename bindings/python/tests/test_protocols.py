"""The tensor as NumPy, xarray and Dask see it: an array, and lazy wherever it can be."""

import operator

import binsparse_rs as bsp
import dask.array
import numpy as np
import pytest
import scipy.sparse
import sparse
import xarray
from numpy.testing import assert_array_equal

MATRIX = np.array([[0, 5.0, 0], [6, 0, -2]])


@pytest.fixture
def t():
    return bsp.from_array(scipy.sparse.csr_array(MATRIX))


@pytest.fixture
def huge():
    """Any read of the whole of it fails for want of memory."""
    return bsp.from_array(scipy.sparse.coo_array(([7.0], ([1], [2])), shape=(2**25, 2**26)))


def test_comparisons_give_numpys_answers(t):
    assert (t[0, 1] == 5) is np.True_
    assert (t[0, 0] != 0) is np.False_
    assert np.sum(t == 0) == 3
    assert 5 in t[0] and 6 not in t[0] and -2 in t
    assert sorted(t[1]) == [-2, 0, 6]


@pytest.mark.parametrize(
    "name",
    [
        "eq",
        "ne",
        "lt",
        "le",
        "gt",
        "ge",
        "add",
        "sub",
        "mul",
        "matmul",
        "truediv",
        "floordiv",
        "mod",
        "pow",
        "lshift",
        "and_",
        "xor",
    ],
)
def test_operators_are_numpys_from_either_side(name):
    function, a, b = getattr(operator, name), np.array([[1, 2], [3, 4]]), np.array([[4, 2], [1, 1]])
    x, y = bsp.from_array(a), bsp.from_array(b)
    for result in (function(x, y), function(x, b), function(a, y), function(a.tolist(), y)):
        assert type(result) is np.ndarray
        assert_array_equal(result, function(a, b), strict=True)


def test_one_element_is_a_scalar(t, huge):
    one = t[1, 2]
    assert (float(one), int(one), complex(one), one.item(), round(one)) == (-2,) * 5
    assert (-one, abs(one), bool(one), bool(t[0, 0])) == (2, 2, True, False)
    assert (str(one), f"{one:.2f}") == ("-2.0", "-2.00")
    assert (t.item(1), t.item(1, 0), t.item((1, 0)), t.tolist()) == (5, 6, 6, MATRIX.tolist())
    assert "abc"[one.astype(int)] == "b"
    assert t.reshape(one.astype(int)[None] + 5, 2).shape == (3, 2)
    for convert, error in ((float, TypeError), (bool, ValueError), (bsp.Tensor.item, ValueError)):
        with pytest.raises(error, match="one element"):
            convert(huge)


def test_numpys_view_functions_stay_lazy(t, huge):
    for view in (
        np.transpose,
        np.flip,
        lambda x: np.transpose(x, (1, 0)),
        lambda x: np.flip(x, 1),
        lambda x: np.reshape(x, -1),
        lambda x: np.reshape(x, (-1, 2), order="F"),
        lambda x: np.moveaxis(x, 0, 1),
        lambda x: np.take(x, [1, 1, 0], axis=-1),
        lambda x: np.take(x, [[4], [1]]),
        lambda x: x.transpose(1, 0),
    ):
        assert isinstance(view(huge), bsp.Tensor)
        assert_array_equal(view(t).to_numpy(), view(MATRIX), strict=True)


def test_numpys_other_functions_read_it(t):
    for function in (
        *(np.sum, np.mean, np.max, np.exp, np.sort, np.count_nonzero, np.argmax, np.zeros_like),
        *(lambda x: np.concatenate([x, x]), lambda x: np.where(x, x, 9), np.linalg.norm, np.shape),
        *(lambda x: np.take(x, [7], mode="wrap"), lambda x: np.dot(x, x.T), np.ravel, np.copy),
    ):
        assert_array_equal(function(t), function(MATRIX), strict=True)


def test_the_attributes_of_a_sparse_array(t):
    assert (t.nnz, t[:, 1:].nnz, bsp.from_array(MATRIX).nnz, t.fill_value) == (3, 2, 3, 0)
    filled = bsp.from_array(sparse.COO.from_numpy(MATRIX.astype("f4"), fill_value=5))
    assert (filled.nnz, filled.fill_value, filled.fill_value.dtype) == (5, 5, np.float32)
    assert filled.astype(bool).fill_value is np.True_
    assert_array_equal(t.toarray(), MATRIX, strict=True)


def test_out_is_filled_whatever_it_held(t):
    for out in (np.ones((2, 3)), np.ones((3, 2)).T, np.ones((2, 6))[:, ::2]):
        assert t.to_numpy(out=out) is out
        assert_array_equal(out, MATRIX)
    square = np.arange(10_000).reshape(100, 100)
    bsp.from_array(square).T.to_numpy(out=square)
    assert_array_equal(square.T.ravel(), np.arange(10_000))
    for out in (np.ones((3, 2)), np.ones((2, 3), "f4")):
        with pytest.raises(bsp.RequestError, match="must be"):
            t.to_numpy(out=out)
    with pytest.raises(ValueError, match="read-only"):
        t.to_numpy(out=np.broadcast_to(0.0, (2, 3)))


def test_xarray_reads_only_what_it_computes_with(t, huge):
    labelled = xarray.DataArray(huge, dims=("cell", "gene"))
    assert "gene" in repr(labelled)
    assert labelled.T.isel(cell=[1, 0], gene=[2, 3]).sum("gene").values.tolist() == [7, 0]
    assert float(labelled.isel(cell=1, gene=slice(4)).mean()) == 1.75
    ours, theirs = (xarray.DataArray(x, dims=("y", "x"), name="v") for x in (t, MATRIX))
    for work in (
        *(lambda a: a + 1, lambda a: a.where(a > 0), lambda a: a.compute(), lambda a: a.copy()),
        *(lambda a: a.chunk(x=2).sum("y").compute(), lambda a: a.to_dataset().mean()["v"]),
        *(lambda a: a.astype(int), np.exp, lambda a: a.rolling(x=2).sum(), lambda a: a.dot(a)),
    ):
        xarray.testing.assert_identical(work(ours), work(theirs))


@pytest.mark.parametrize(("format", "whole_axis"), [("csr", 1), ("csc", 0), ("bsr:8x8", 1)])
def test_dasks_default_chunks_follow_the_stored_order(format, whole_axis):
    side = 2**16
    bsp.save("a.h5", scipy.sparse.eye_array(side), format=format)
    for tensor, axis in ((bsp.open("a.h5"), whole_axis), (bsp.open("a.h5").T, 1 - whole_axis)):
        lazy = dask.array.from_array(tensor)
        assert lazy.chunks[axis] == (side,)
        assert 8 <= lazy.chunks[1 - axis][0] <= 512


def test_dasks_chunks_are_numpy_arrays(t):
    for chunks in (-1, 2):
        lazy = dask.array.from_array(t, chunks=chunks)
        assert type(lazy.compute()) is np.ndarray
        assert {type(block.compute()) for block in lazy.to_delayed().ravel()} == {np.ndarray}
