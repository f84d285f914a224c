"""PyTorch, CuPy and JAX on a real GPU. `scripts/test-cuda` runs these."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import binsparse_rs as bsp
import cupy
import jax
import numpy as np
import pytest
import scipy.sparse
import torch

FIXTURES = Path(__file__).parents[3] / "fixtures"
GiB = 1 << 30
A_SECOND = 2_000_000_000
"""About so many of the device's cycles."""


def matrix(rows, columns, density=0.01, seed=0):
    random = np.random.default_rng(seed)
    return scipy.sparse.random_array(
        (rows, columns), density=density, format="csr", dtype=np.float32, rng=random
    )


def free_memory():
    torch.cuda.synchronize()
    return torch.cuda.mem_get_info()[0]


def test_every_fixture_equals_the_cpus():
    for path in sorted((FIXTURES / "valid").glob("*.json")):
        tensor = bsp.open(path)
        found, expected = tensor.to_torch("cuda").cpu(), tensor.to_torch()
        if expected.element_size() == 1:
            found, expected = found.view(torch.uint8), expected.view(torch.uint8)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True, msg=path.name)


def test_all_three_share_one_buffer():
    source = matrix(300, 500)
    tensor = bsp.from_array(source).to_device()
    pytorch, cu, jx = (
        torch.from_dlpack(tensor),
        cupy.from_dlpack(tensor),
        jax.dlpack.from_dlpack(tensor),
    )
    assert pytorch.data_ptr() == cu.data.ptr == jx.unsafe_buffer_pointer()
    assert np.array_equal(jx, source.toarray())
    window = torch.from_dlpack(tensor.T[7:, 3::2])
    assert window.data_ptr() == pytorch.T[7:, 3::2].data_ptr()
    assert torch.equal(window, pytorch.T[7:, 3::2])

    del tensor, jx, pytorch, window
    gc.collect()
    bsp.empty_cache()
    bsp.from_array(np.ones((300, 500), np.float32)).to_device()
    assert np.array_equal(cu.get(), source.toarray())


def test_views_that_dlpack_lacks_are_copied_unless_that_is_forbidden():
    values = np.arange(60, dtype=np.float32).reshape(6, 10)
    tensor = bsp.from_array(values).to_device()
    for key in (np.s_[::-1], np.s_[[4, 0, 4], 2:]):
        assert np.array_equal(tensor[key].to_torch().cpu(), values[key])
        with pytest.raises(BufferError):
            tensor[key].__dlpack__(copy=False)
    assert (
        torch.from_dlpack(tensor.__dlpack__(copy=True)).data_ptr() != tensor.to_torch().data_ptr()
    )


@pytest.mark.parametrize("shape", [(4, 1), (1, 4), (1,), (), (0, 3), (3, 1, 2)])
def test_strides_are_those_of_a_new_tensor(shape):
    tensor = bsp.from_array(np.ones(shape, np.float32)).to_device()
    assert tensor.to_torch().stride() == torch.empty(shape).stride()
    assert np.array_equal(jax.dlpack.from_dlpack(tensor), np.ones(shape))


def test_the_operands_of_a_quantized_tensor():
    lazy = bsp.from_array(matrix(64, 96, 0.9).toarray()).quantize("q4_1")
    tensor = lazy.to_device()
    assert tensor.operands == {"scales": ("float16", (1, 32)), "offsets": ("float16", (1, 32))}
    assert tensor.zeros is None and tensor.tables == {}
    packed = torch.from_dlpack(tensor.codes)
    codes = torch.stack([packed & 15, packed >> 4], -1).reshape(64, 3, 32)
    scales, offsets = (
        part.to_torch().float()[..., None] for part in (tensor.scales, tensor.offsets)
    )
    values = (codes * scales + offsets).reshape(64, 96)
    assert torch.equal(torch.from_dlpack(tensor), values)
    assert torch.equal(tensor.T[5:].dequantize(torch.bfloat16).to_torch(), values.T[5:].bfloat16())
    assert np.array_equal(tensor.to_numpy(), values.cpu())


@pytest.mark.parametrize("size", [1 << 20, 1 << 27])
def test_memory_is_not_reused_while_a_side_stream_reads_it(size):
    ones, twos = (bsp.from_array(np.float32([k])).expand(size).upload() for k in (1, 2))
    side, least = torch.cuda.Stream(), []
    for _ in range(3):
        with torch.cuda.stream(side):
            lent = ones.to_torch()
            torch.cuda._sleep(A_SECOND // 5)
            least.append(lent.max())
            del lent
        for _ in range(100):
            twos.to_torch()
    torch.cuda.synchronize()
    assert [float(value) for value in least] == [1, 1, 1]


def test_queued_writes_are_waited_for():
    side = torch.cuda.Stream()
    source = torch.zeros(1 << 20, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(A_SECOND // 5)
        tensor = bsp.from_array(source.fill_(3))
        shared = tensor.to_torch()
        torch.cuda._sleep(A_SECOND // 5)
        shared += 1
    assert shared.data_ptr() != source.data_ptr()
    assert (tensor.flip().to_numpy() == 4).all()


def test_arrays_of_cupy_and_jax_come_in():
    values = np.arange(24, dtype=np.float32).reshape(4, 6)
    assert np.array_equal(
        bsp.from_array(cupy.asarray(values)[::-1, 1::2]).to_numpy(), values[::-1, 1::2]
    )
    narrow = bsp.from_array(jax.numpy.asarray(values, "bfloat16"))
    assert narrow.element_type == "bfloat16" and np.array_equal(narrow.to_numpy(), values)


@pytest.mark.parametrize(("dtype", "columns"), [("float32", 40960), ("int8", 163840)])
def test_a_result_of_10_gib(dtype, columns):
    source = (matrix(65536, columns, 1e-4) * 100).astype(dtype)
    source.eliminate_zeros()
    bsp.empty_cache()
    before, entries = free_memory(), source.tocoo()
    rows, places, values = (
        torch.from_numpy(part).cuda() for part in (*entries.coords, entries.data)
    )
    tensor = bsp.from_array(source).to_device()
    for dense in (tensor.to_torch(), tensor.flip(0).to_torch().flip(0)):
        assert dense.nbytes == 10 * GiB and torch.equal(dense[rows, places], values)
        assert sum(int(band.count_nonzero()) for band in dense.split(4096)) == source.nnz
    del tensor, dense
    torch.cuda.empty_cache()
    bsp.empty_cache()
    assert free_memory() > before - GiB // 4


def test_a_thousand_loads_keep_memory_flat():
    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    source = matrix(4096, 4096)
    bsp.save("matrix.bsp.h5", source)
    used = []
    for load in range(1000):
        rows = 3000 + load * 37 % 1000
        dense = bsp.open("matrix.bsp.h5")[:rows].to_torch("cuda")
        assert int(dense.count_nonzero()) == source.indptr[rows]
        used.append((-free_memory(), resident_bytes()))
    early, late = np.max(used[100:500], 0), np.max(used[500:], 0)
    assert (late - early < 128 << 20).all(), (early, late)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64"])
def test_rows_of_a_resident_matrix(dtype):
    source = matrix(3000, 5000) * 100
    tensor = bsp.from_array(source).astype(dtype)
    resident, expected = tensor.upload(), tensor.to_torch()
    rows = np.random.default_rng(0).integers(-3000, 3000, 200)
    for key in (rows, rows.tolist(), torch.tensor(rows).cuda(), cupy.asarray(rows)):
        assert torch.equal(resident[key].to_torch().cpu(), expected[rows])
        assert torch.equal(tensor[key].to_torch("cuda").cpu(), expected[rows])
    sparse = resident[rows].to_torch(sparse=True)
    assert sparse.layout == torch.sparse_csr and torch.equal(
        sparse.to_dense().cpu(), expected[rows]
    )
    for key in (7, np.s_[5::9], rows.reshape(10, 20), np.arange(3000) % 7 == 0, []):
        assert torch.equal(resident[key].to_torch().cpu(), expected[key])
    assert torch.equal(resident[rows][::-1].to_torch().cpu(), expected[rows].flip(0))
    with pytest.raises(IndexError):
        resident[torch.tensor([3000]).cuda()]


def test_threads_take_rows_at_once():
    source = matrix(2000, 3000, 0.1)
    resident = bsp.from_array(source).upload()

    def take(seed):
        rows = np.random.default_rng(seed).integers(0, 2000, 64)
        return np.array_equal(resident[rows].to_torch().cpu(), source[rows].toarray())

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(take, range(200)))


def test_threads_load_at_once():
    def load(seed):
        source = matrix(2000, 3000, 0.1, seed)
        tensor = bsp.from_array(source)
        return all(
            np.array_equal(tensor.to_torch("cuda").cpu(), source.toarray()) for _ in range(5)
        )

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(load, range(16)))


def test_a_full_device_is_an_error_until_pytorch_can_spare_memory():
    resident = bsp.from_array(np.ones(1, np.uint8)).expand(4 * GiB).upload()
    bsp.empty_cache()
    hog = torch.empty(free_memory() - GiB, dtype=torch.uint8, device="cuda")
    with pytest.raises(bsp.DeviceError, match="out of memory"):
        resident.to_device()
    del hog
    assert int(resident.to_torch()[-1]) == 1
    with pytest.raises(bsp.DeviceError, match="the GPU has"):
        bsp.from_array(np.ones(1)).expand(1 << 40).to_device()


LOSE = """
import cupy
try:
    cupy.RawKernel('extern "C" __global__ void k() { __trap(); }', "k")((1,), (1,), ())
    cupy.cuda.Device().synchronize()
except Exception:
    pass
"""
FORK = "if os.fork(): os._exit(os.wait()[1] != 0)"


@pytest.mark.parametrize(
    ("code", "words"),
    [
        (f"tensor.to_device()\n{LOSE}", "lost"),
        (f"tensor.to_device()\n{FORK}", "spawn"),
        (f"import torch; torch.ones(1).cuda()\n{FORK}", "spawn"),
    ],
)
def test_a_lost_device_and_a_fork_are_errors(code, words):
    program = f"""
import os, pytest, binsparse_rs as bsp
tensor = bsp.open({str(FIXTURES / "bsr_11x37.bsp.h5")!r})
{code}
pytest.raises(bsp.DeviceError, tensor.to_device).match({words!r})
"""
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=120, check=False
    )
    assert done.returncode == 0 and "panic" not in done.stderr, done.stderr


@pytest.mark.parametrize("name", ["model.gguf", "model/"])
def test_all_of_a_model_equals_the_cpus(name):
    layers = (bsp.from_array(matrix(96, 512, 0.9, seed).toarray()) for seed in range(12))
    model = {f"{k}.weight": layer.quantize("q4_0") for k, layer in enumerate(layers)}
    packing = "compressed-tensors" if name == "model/" else None
    bsp.save(name, model | {"steps": np.arange(3)}, packing=packing)
    found, expected = (bsp.open_all(name).to_torch(on, "bfloat16") for on in ("cuda", "cpu"))
    assert all(torch.equal(found[key].cpu(), values) for key, values in expected.items())


def test_large_layers_arrive_whole_and_one_that_overflows_is_named():
    random = np.random.default_rng(0)
    weights = [random.normal(size=(2048 + 32 * k, 4096)).astype("f4") for k in range(9)]
    weights[7][5, 6] = 1e5
    model = {f"{k}.weight": bsp.from_array(x).quantize("q8_0") for k, x in enumerate(weights)}
    bsp.save("model.gguf", model | {"norm": weights[0][0]})
    model = bsp.open_all("model.gguf")
    found, expected = (model.to_torch(on, "bfloat16") for on in ("cuda", "cpu"))
    assert all(torch.equal(found[key].cpu(), values) for key, values in expected.items())
    with pytest.raises(bsp.RequestError, match=r'"7.weight".*float16'):
        model.to_torch("cuda", "float16")
