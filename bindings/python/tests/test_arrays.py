"""Arrays of SciPy, PyData/Sparse and NumPy, to a file and back."""

import subprocess
import sys
from types import SimpleNamespace

import binsparse_rs as bsp
import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
import sparse
from numpy.testing import assert_array_equal

MATRIX = np.random.default_rng(0).integers(-20, 5, (8, 12)).clip(0).astype(np.float32)


def saved(x, name="saved.h5", **options):
    bsp.save(name, x, **options)
    assert bsp.validate(name) == []
    return bsp.open(name)


@pytest.mark.parametrize("flavour", ["array", "matrix"])
@pytest.mark.parametrize(
    ("given", "returned"),
    [(name, name) for name in ("csr", "csc", "bsr", "coo")]
    + [("lil", "csr"), ("dok", "coo"), ("dia", "coo")],
)
def test_scipy_keeps_its_format(given, returned, flavour):
    result = saved(getattr(scipy.sparse, f"{given}_{flavour}")(MATRIX)).to_scipy()
    assert result.format == returned
    assert_array_equal(result.toarray(), MATRIX, strict=True)


@pytest.mark.parametrize("name", ["b.h5", "b.npz", "b.zarr", "b.bspnpy", "b.json"])
def test_bsr_keeps_its_blocks(name):
    tensor = saved(scipy.sparse.bsr_array(MATRIX, blocksize=(2, 3)), name)
    assert (tensor.to_scipy().blocksize, tensor.T.to_scipy().blocksize) == ((2, 3), (3, 2))
    assert_array_equal(tensor.T.to_scipy().toarray(), MATRIX.T)
    assert_array_equal(tensor[2:6, 3:].to_scipy().toarray(), MATRIX[2:6, 3:])


def test_unsorted_and_repeated_entries_are_mended_in_the_file_alone():
    matrix = scipy.sparse.csr_array(([1, 2, 4, 0], [2, 0, 2, 1], [0, 3, 4]), shape=(2, 3))
    result = saved(matrix).to_scipy()
    assert (list(result.indices), list(result.data)) == ([0, 2, 1], [2, 5, 0])
    assert list(matrix.indices) == [2, 0, 2, 1]


@pytest.mark.parametrize(("kind", "shape"), [("csr", (96,)), ("coo", (96,)), ("coo", (2, 4, 12))])
def test_scipy_arrays_of_other_ranks(kind, shape):
    array = getattr(scipy.sparse, f"{kind}_array")(MATRIX.reshape(shape))
    assert_array_equal(saved(array).to_scipy().toarray(), MATRIX.reshape(shape))


@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (0, 2)])
@pytest.mark.parametrize("fill", [0, 7, np.nan])
def test_gcxs_keeps_its_axes_and_fill(axes, fill):
    cube = np.where(MATRIX == 0, fill, MATRIX).reshape(2, 4, 12)
    result = saved(sparse.GCXS.from_numpy(cube, axes, fill_value=fill)).to_sparse()
    assert result.compressed_axes == axes
    assert_array_equal(result.fill_value, fill)
    assert_array_equal(result.todense(), cube, strict=True)


@pytest.mark.parametrize("kind", ["coo", "dok", "gcxs"])
@pytest.mark.parametrize("shape", [(96,), (8, 12), (2, 4, 12)])
def test_pydata_arrays(kind, shape):
    array = sparse.COO.from_numpy(MATRIX.reshape(shape) + 1, fill_value=1).asformat(kind)
    result = saved(array).to_sparse()
    assert isinstance(result, sparse.GCXS if kind == "gcxs" and len(shape) > 1 else sparse.COO)
    assert (result.nnz, result.fill_value) == (array.nnz, 1)
    assert_array_equal(result.todense(), array.todense(), strict=True)


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", ">i4", "u8", "f2", ">f8", "c8", "c16"])
def test_numpy_arrays_in_any_order(dtype):
    matrix = MATRIX.astype(dtype)
    for array in (matrix, matrix[::-2, 1::3], matrix.reshape(2, 4, 12).T, matrix[0, 0], matrix[:0]):
        result = saved(array).to_numpy()
        assert (result.dtype.name, result.shape) == (array.dtype.name, array.shape)
        assert_array_equal(result, array)


def test_fortran_order_is_kept():
    assert saved(MATRIX.T).descriptor["binsparse"]["format"] == "DMATC"


def test_memory_is_shared_on_request():
    matrix = scipy.sparse.csr_array(MATRIX)
    shared, own = (bsp.from_array(matrix).to_scipy(copy=copy) for copy in (False, True))
    for name in ("data", "indices", "indptr"):
        assert np.shares_memory(getattr(shared, name), getattr(matrix, name))
        assert not np.shares_memory(getattr(own, name), getattr(matrix, name))
    assert own.data.flags.writeable and not shared.data.flags.writeable
    del matrix
    assert_array_equal(shared.toarray(), MATRIX)


def test_an_index_past_32_bits_is_kept():
    matrix = scipy.sparse.coo_array(([1.5], ([1], [2**32 + 5])), shape=(2, 2**40))
    assert list(saved(matrix, format="csr").to_scipy().indices) == [2**32 + 5]


def test_what_scipy_cannot_hold_is_refused():
    padded = saved(MATRIX, format="bsr:5x5")
    assert_array_equal(padded.to_scipy("csr").toarray(), MATRIX)
    for cause, tensor in {
        "overhang": padded,
        "fill 4": bsp.from_array(sparse.COO.from_numpy(MATRIX, fill_value=4)),
        "float16": padded.astype("float16"),
        "rank 0": padded[0, 0],
    }.items():
        with pytest.raises(bsp.RequestError, match=cause):
            tensor.to_scipy()


def test_numpy_alone_is_imported():
    code = """
import sys, numpy, binsparse_rs as bsp
bsp.save("a.h5", numpy.eye(2))
assert bsp.open("a.h5").to_numpy().sum() == 2
assert not {"scipy", "sparse", "dask"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "int4", "uint2"])
def test_the_types_of_ml_dtypes_are_kept(name):
    x = np.array([[0, 1, 2], [3, 2, 1]]).astype(getattr(ml_dtypes, name)).T
    bsp.save("x.bsp.h5", x)
    saved = bsp.open("x.bsp.h5")
    assert name.removesuffix("fn") in saved.element_type
    assert np.array_equal(saved.to_numpy(), x.astype(np.float32))
    assert saved.astype("float32").astype(x.dtype).element_type == saved.element_type


def test_a_type_that_only_shares_a_name_with_ours_is_refused():
    with pytest.raises(bsp.RequestError, match="float8_e4m3"):
        bsp.from_array(np.zeros(2, ml_dtypes.float8_e4m3))


def test_a_producer_from_before_dlpack_had_versions():
    values = np.arange(6.0).reshape(2, 3)
    producer = SimpleNamespace(
        __dlpack__=lambda stream=None: values.__dlpack__(stream=stream),
        __dlpack_device__=values.__dlpack_device__,
    )
    assert np.array_equal(bsp.from_array(producer).to_numpy(), values)


def test_any_producer_of_dlpack_is_shared():
    values = np.arange(24.0).reshape(4, 6)
    for view in (values, values.T, values[::-1, 1::2]):
        producer = SimpleNamespace(
            __dlpack__=view.__dlpack__, __dlpack_device__=view.__dlpack_device__
        )
        assert np.array_equal(bsp.from_array(producer).to_numpy(), view)
