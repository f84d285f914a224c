"""Containers as their own libraries see them."""

import json

import h5py
import numpy as np
import zarr

CONTAINERS = ["h5", "npz", "zarr"]


def read(path):
    """The descriptor without its wrapper, and the arrays."""
    if path.endswith(".h5"):
        with h5py.File(path) as file:
            return json.loads(file.attrs["binsparse"])["binsparse"], {k: file[k][()] for k in file}
    if path.endswith(".npz"):
        arrays = dict(np.load(path))
        return json.loads(arrays.pop("binsparse").item())["binsparse"], arrays
    group = zarr.open_group(path, mode="r")
    return group.attrs["binsparse"]["binsparse"], {k: array[...] for k, array in group.arrays()}


def write(path, name, shape, types=None, **arrays):
    """An HDF5 file with no checks. `types` overrides the declared types."""
    arrays = {key: np.asarray(array) for key, array in arrays.items()}
    descriptor = {
        "version": "0.1.0",
        "format": name,
        "shape": shape,
        "number_of_stored_values": len(arrays["values"]),
        "data_types": {key: array.dtype.name for key, array in arrays.items()} | (types or {}),
    }
    with h5py.File(path, "w") as file:
        file.attrs["binsparse"] = json.dumps({"binsparse": descriptor})
        file.update(arrays)


def assert_same(found, expected):
    """The same type, shape and bits."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes(), f"{found} is not {expected}"
