"""The matrices that the anndata package writes, against its own reading."""

import json
from pathlib import Path

import anndata
import h5py
import numpy as np
import pytest
import scipy.sparse
import zarr

RANDOM = np.random.default_rng(0)


def counts(rows, columns, dtype=np.float32):
    """A third of its rows rise, a third fall, and the rest are shuffled."""
    matrix = scipy.sparse.csr_matrix(RANDOM.poisson(0.4, (rows, columns)).astype(dtype))
    for row, (start, end) in enumerate(zip(matrix.indptr, matrix.indptr[1:], strict=False)):
        places = np.arange(start, end)
        order = [places, places[::-1], RANDOM.permutation(places)][row % 3]
        matrix.indices[places], matrix.data[places] = matrix.indices[order], matrix.data[order]
    matrix.has_sorted_indices = False
    return matrix


@pytest.mark.parametrize("path", ["plain.h5ad", "gzip.h5ad", "cells.zarr"])
def test_each_matrix_equals_the_packages(cli, device, path):
    cells = anndata.AnnData(counts(700, 400), obsp={"near": counts(700, 700, bool)})
    cells.layers["columns"] = counts(400, 700, np.int64).T
    cells.layers["complex"] = counts(700, 400, np.complex64)
    cells.raw = anndata.AnnData(counts(700, 500, np.uint16))
    if path.endswith(".zarr"):
        cells.write_zarr(path)
        cells = anndata.read_zarr(path)
    else:
        cells.write_h5ad(path, compression="gzip" if "gzip" in path else None)
        cells = anndata.read_h5ad(path)
    matrices = {f"layers/{name}": cells.layers[name] for name in ("columns", "complex")}
    matrices |= {"X": cells.X, "raw/X": cells.raw.X, "obsp/near": cells.obsp["near"]}
    assert not cells.X.has_sorted_indices
    assert {one["name"] for one in json.loads(cli("inspect", path, "--json"))} == matrices.keys()
    assert np.array_equal(cli.load(path, device), cells.X.toarray())
    cli("convert", path, "copy.h5")
    for name, matrix in matrices.items():
        assert np.array_equal(cli.load("copy.h5", "--group", name), matrix.toarray())
        view = "--group", name, "--slice", ":,100:130", "--take", "0:650,2,2,31"
        assert np.array_equal(cli.load(path, *view), matrix.toarray()[[650, 2, 2, 31], 100:130])
    renamed = Path(path).rename(path.removesuffix("ad"))
    assert "AnnData" in cli("convert", "loaded.npy", renamed, "--out-group", "mine", status=1)


def test_the_older_attributes_and_faults_in_the_indices(cli):
    def write(indices, pointers=(0, 3, 3)):
        with h5py.File("old.h5ad", "w") as file:
            group = file.create_group("X")
            group.attrs.update(h5sparse_format="csr", h5sparse_shape=(2, 3))
            group.update(data=[1, 2, 4], indices=indices, indptr=pointers)

    write([2, 0, 1])
    assert cli.load("old.h5ad").tolist() == [[2, 4, 1], [0, 0, 0]]
    Path("old.h5ad").rename("old.h5")
    assert "AnnData" in cli("convert", "loaded.npy", "old.h5", "--out-group", "X", status=1)
    write([2, 0, 2])
    assert "duplicate" in cli("validate", "old.h5ad", status=1)
    assert cli.load("old.h5ad", "--repair").tolist() == [[2, 0, 5], [0, 0, 0]]
    write([2, -1, 0])
    assert "out of range" in cli("validate", "old.h5ad", status=1)
    write([2, 0, 1], (0, 9, 3))
    assert "pointer" in cli("validate", "old.h5ad", status=1)


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("cells.h5ad", {}),
        ("cells.h5ad", {"compression": "gzip"}),
        ("cells.zarr", {}),
        ("cells.zarr", {"chunks": (64, 50)}),
    ],
)
def test_dense_matrices_equal_the_packages(cli, device, path, options):
    cells = anndata.AnnData(
        counts(700, 130).toarray(), layers={"odd": counts(700, 130).toarray() > 0}
    )
    cells.obsm["places"], cells.obs["depth"] = RANDOM.random((700, 2)), RANDOM.random(700)
    (cells.write_zarr if path.endswith(".zarr") else cells.write_h5ad)(path, **options)
    listed = {one["name"] for one in json.loads(cli("inspect", path, "--json"))}
    assert listed == {"X", "layers/odd"}
    assert np.array_equal(cli.load(path, device), cells.X)
    assert np.array_equal(cli.load(path, "--group", "obsm/places"), cells.obsm["places"])
    view = "--group", "layers/odd", "--slice", ":,45:120", "--take", "0:699,2,2,64"
    assert np.array_equal(cli.load(path, *view), cells.layers["odd"][[699, 2, 2, 64], 45:120])
    assert "no matrix" in cli("load", path, "--group", "obs/depth", status=1)


@pytest.mark.parametrize(
    "options",
    [
        {"zarr_format": 2},
        {"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
        {"chunk_key_encoding": {"name": "default", "separator": "."}},
        {"shards": (4, 6, 8)},
        {"zarr_format": 2, "order": "F"},
        {"filters": [zarr.codecs.TransposeCodec(order=(1, 2, 0))]},
        {"filters": [zarr.codecs.TransposeCodec(order=(2, 0, 1))], "shards": (4, 6, 8)},
    ],
)
def test_chunks_of_several_dimensions(cli, options):
    values = RANDOM.integers(1, 99, (7, 8, 9), np.int16)
    values[:2, :3] = 0
    root = zarr.open_group("a.zarr", mode="w", zarr_format=options.get("zarr_format", 3))
    settings = {name: value for name, value in options.items() if name != "zarr_format"}
    root.create_array("values", data=values, chunks=(2, 3, 4), **settings)
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("values", data=values, chunks=(2, 3, 4), compression="gzip")
    keys = {"version": "0.1.0", "format": "DVEC", "shape": [504], "number_of_stored_values": 504}
    Path("d.json").write_text(json.dumps({"binsparse": keys | {"data_types": {"values": "int16"}}}))
    view = "--descriptor", "d.json", "--slice", "5:431"
    assert np.array_equal(cli.load("a.h5", *view), values.reshape(-1)[5:431])
    assert np.array_equal(cli.load("a.zarr", *view), values.reshape(-1)[5:431])


@pytest.mark.parametrize("container", ["h5", "zarr"])
def test_only_anndata_has_a_usual_matrix(cli, container):
    cells = anndata.AnnData(shape=(3, 2), obsp={"near": counts(3, 3)})
    (cells.write_zarr if container == "zarr" else cells.write_h5ad)(f"cells.{container}")
    assert 'has no "X"' in cli("load", f"cells.{container}", status=1)
    np.savez("ours.npz", X=np.eye(2), y=np.ones(2))
    cli("convert", "ours.npz", f"ours.{container}")
    assert "pick one" in cli("load", f"ours.{container}", status=1)
