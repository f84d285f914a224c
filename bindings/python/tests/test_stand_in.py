"""The CUDA side on a machine without a GPU: real NVRTC, and a driver whose kernels do nothing.

Each test runs in a new process, since the driver is loaded only once.
"""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

HERE = Path(__file__).parent
PRELUDE = f"""
import ctypes, gc, os, pickle, sys
from pathlib import Path
import binsparse_rs as bsp, numpy as np, pytest, scipy.sparse
FIXTURES = Path({str(HERE.parents[2] / "fixtures")!r})
MiB = 1 << 20
def counter(name):
    return ctypes.c_size_t.in_dll(ctypes.CDLL("libcuda.so.1"), name).value
def on_device(size):
    return bsp.from_array(np.zeros(size, np.uint8)).to_device()
"""


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    build = ["rustc", "--edition=2024", "--crate-type=cdylib", "-Clink-arg=-Wl,-z,nodelete"]
    build += [HERE / "stand_in_driver.rs", "-o", folder / "libcuda.so.1"]
    subprocess.run(build, check=True)
    (folder / "libcuda.so").symlink_to("libcuda.so.1")
    return folder


def start(driver, code, **settings):
    env = os.environ | {"LD_LIBRARY_PATH": str(driver), "BINSPARSE_CACHE": "cache"}
    env |= {name: str(value) for name, value in settings.items()}
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
    return subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True)


def finish(process):
    _, complaints = process.communicate(timeout=900)
    assert process.returncode == 0 and not complaints, complaints


def run(driver, code, **settings):
    finish(start(driver, code, **settings))


def test_a_new_list_of_rows_compiles_nothing(driver):
    run(
        driver,
        """
        matrix = scipy.sparse.random_array((900, 5000), density=0.03, format="csr", rng=0)
        resident = bsp.from_array(matrix).astype("float32").upload()
        assert resident[[5, 1, 7]].to_device().shape == (3, 5000)
        compiled = counter("MODULES")
        for rows in ([0], [3, 3], np.arange(800), np.arange(900) % 2 == 0, [-1, 0, 1, 9], 4):
            assert resident[rows].to_device().shape == (*np.arange(900)[rows].shape, 5000)
        assert counter("MODULES") == compiled
        resident._upload.handle.sparse(np.arange(3))
        assert counter("MODULES") > compiled
        pytest.raises(IndexError, resident.__getitem__, [900])
        pytest.raises(IndexError, resident.__getitem__, (0, 1))
        """,
    )


def test_every_kind_of_kernel_compiles(driver):
    run(
        driver,
        """
        cases = sorted((FIXTURES / "valid").glob("*.json"))
        assert len(cases) > 100
        for path in cases:
            tensor = bsp.open(path)
            assert tensor.to_device().shape == tensor.shape
            if tensor.scale_block:
                tensor.astype("float16").to_device()

        # Large launches have their numbers compiled in, and the sparsest store directly.
        random = np.random.default_rng(0)
        dense = bsp.from_array(random.random((2048, 2048), np.float32))
        for density in (0.001, 0.05):
            matrix = scipy.sparse.random_array((2048, 2047), density=density, rng=random)
            for format in ("csr", "csc"):
                tensor = bsp.from_array(matrix.astype(np.float32).asformat(format))
                for view in (tensor, tensor.astype("bfloat16"), tensor[[5, 1]]):
                    view.to_device()
        for scheme in ("q4_0", "q4_1", "q8_0", "mxfp4", "nvfp4", "nf4"):
            tensor.quantize(scheme).to_device()
            codes = dense.quantize(scheme).to_device()
            codes.T.contiguous(), codes.dequantize("bfloat16"), codes.T.dequantize("float16")
        codes[:2045].T.dequantize("float16")
        bsp.from_array(scipy.sparse.eye_array(4096, dtype=np.float32, format="csr")).to_device()
        assert counter("MODULES") > 100
        """,
    )


LOAD = """
    bsp.open(FIXTURES / "bsr_11x37.bsp.h5").to_device()
    assert counter("MODULES") == 2
"""


def test_kernels_are_compiled_once_for_all_processes(driver):
    for process in [start(driver, LOAD) for _ in range(3)]:
        finish(process)
    kernels = {path: path.stat().st_mtime_ns for path in Path("cache").glob("*/*")}
    assert len(kernels) == 2
    run(driver, LOAD)
    assert kernels == {path: path.stat().st_mtime_ns for path in Path("cache").glob("*/*")}

    damaged = next(iter(kernels))
    whole = damaged.read_bytes()
    damaged.write_bytes(whole[:-100])
    run(driver, LOAD)
    assert len(damaged.read_bytes()) == len(whole)
    run(driver, LOAD, BINSPARSE_CACHE=damaged / "no folder")


def test_bytes_reach_the_device_and_come_back(driver):
    run(
        driver,
        """
        for size in (0, 5, MiB, 9 * MiB + 3):
            values = np.random.default_rng(0).integers(256, size=size, dtype=np.uint8)
            there = bsp.from_array(values).to_device("cuda:1")
            assert (there.device, there.__dlpack_device__()) == ("cuda:1", (2, 1))
            assert np.array_equal(pickle.loads(pickle.dumps(there)).to_numpy(), values)

        class Foreign:
            __dlpack__, __dlpack_device__ = there.__dlpack__, there.__dlpack_device__
        copy = bsp.from_array(Foreign())
        bsp.save("copy.npy", copy)
        assert copy.device == "cuda:1" and np.array_equal(np.load("copy.npy"), values)
        """,
    )


def test_no_kernel_meets_an_unchecked_index(driver):
    run(
        driver,
        """
        import h5py
        matrix = scipy.sparse.random_array((3000, 3000), density=0.1, format="csr", rng=0)
        for position, index, rule in [(1 << 18, 3000, "index-range"), (1 << 16, 0, "index-order")]:
            bsp.save("matrix.h5", matrix)
            with h5py.File("matrix.h5", "r+") as file:
                file["indices_1"][position] = index
            with pytest.raises(bsp.InvalidError) as error:
                bsp.open("matrix.h5").to_device()
            assert error.value.diagnostics == bsp.validate("matrix.h5")
            assert (error.value.diagnostics[0].rule, counter("MODULES")) == (rule, 0)
        """,
    )


def test_lent_memory_outlives_its_tensor_and_is_reused_only_after_a_wait(driver):
    run(
        driver,
        """
        capsule = on_device(100 * MiB).__dlpack__()
        bsp.empty_cache()
        assert counter("ALLOCATED") >= 100 * MiB
        del capsule
        waits, second = counter("DEVICE_WAITS"), on_device(100 * MiB)
        assert counter("ALLOCATED") >= 200 * MiB and counter("DEVICE_WAITS") == waits
        del second
        bsp.empty_cache()
        assert counter("ALLOCATED") == 0 and counter("DEVICE_WAITS") > waits
        """,
    )


def test_free_memory_is_bounded(driver):
    run(
        driver,
        """
        peak = 0
        for size in np.random.default_rng(0).integers(1, 40 * MiB, 150):
            on_device(size).__dlpack__()
            peak = max(peak, counter("ALLOCATED"))
        assert peak < 400 * MiB
        on_device(500 * MiB).__dlpack__()
        assert counter("ALLOCATED") < MiB
        on_device(500 * MiB)
        assert counter("ALLOCATED") < MiB

        rows, waits = on_device((100, 3 * MiB)), counter("DEVICE_WAITS")
        for row in rows:
            row.__dlpack__()
        assert counter("DEVICE_WAITS") == waits
        for ask in (bool, np.asarray, lambda rows: rows == 1, lambda rows: 1 in rows):
            pytest.raises(bsp.RequestError, ask, rows)
        """,
        MEMORY=2 << 30,
    )


@pytest.mark.parametrize(
    ("settings", "code", "words"),
    [
        ({"LD_LIBRARY_PATH": "", "CUDA_VISIBLE_DEVICES": ""}, "on_device(1)", "driver"),
        ({"DEVICES": 0}, "on_device(1)", "no device cuda:0"),
        ({}, "bsp.from_array(np.ones(1)).upload(2)", "no device cuda:2"),
        ({}, "sys.path[:] = []; site.getsitepackages = list; on_device(1)", r"\[cuda\]"),
        ({"MEMORY": 64 << 20}, "on_device(65 * MiB)", "the GPU has 64.0 MiB"),
        ({"MEMORY": 64 << 20}, "on_device(40 * MiB), on_device(40 * MiB)", "out of memory"),
        ({"LAUNCHES": 0}, "on_device(64).flip().contiguous()", "lost"),
        ({"LAUNCHES": 1}, 'bsp.open(FIXTURES / "bsr_11x37.bsp.h5").to_device()', "lost"),
    ],
)
def test_a_missing_or_failing_device_is_an_error(driver, settings, code, words):
    expect = f"with pytest.raises(bsp.DeviceError, match={words!r}):\n    {code}"
    run(driver, f"import cuda.pathfinder, site\n{expect}", **settings)


def test_a_full_device_works_again_and_a_lost_one_stays_an_error(driver):
    run(
        driver,
        """
        first = on_device(40 * MiB)
        pytest.raises(bsp.DeviceError, on_device, 40 * MiB)
        del first
        gc.collect()
        capsule = on_device(41 * MiB).__dlpack__()
        pytest.raises(bsp.DeviceError, on_device(64).flip().contiguous)
        for size in (1, MiB):
            pytest.raises(bsp.DeviceError, on_device, size).match("lost")
        del capsule
        """,
        MEMORY=64 << 20,
        LAUNCHES=0,
    )


def test_a_forked_child_gets_an_error_and_keeps_the_cpu(driver):
    run(
        driver,
        """
        import warnings
        warnings.simplefilter("ignore")
        tensor = bsp.open(FIXTURES / "bsr_11x37.bsp.h5")
        there, resident = tensor.to_device(), tensor.upload()
        capsule = there.__dlpack__()
        if not os.fork():
            calls = there.to_numpy, there.T.contiguous, there.__dlpack__, resident.to_device
            for call in (*calls, tensor.to_device, bsp.empty_cache):
                pytest.raises(bsp.DeviceError, call).match("spawn")
            del capsule, there
            os._exit(tensor.to_numpy().shape != (11, 37))
        assert os.wait()[1] == 0
        """,
    )


def test_a_whole_gguf_file_goes_to_the_device(driver):
    run(
        driver,
        """
        weight = bsp.from_array(np.ones((512, 1024), np.float32))
        bsp.save("model.gguf", {name: weight.quantize(name) for name in ("q4_1", "q8_0", "mxfp4")})
        # `to_torch` does this much without PyTorch, which has no CUDA here.
        many = bsp.open_all("model.gguf")._handle
        results = bsp._cuda.on_device(0, lambda: many.to_torch(0, None))
        assert [bsp.DeviceTensor(one).shape for one in results] == [(512, 1024)] * 3
        """,
    )
