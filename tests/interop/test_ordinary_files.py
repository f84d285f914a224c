"""What other programs ordinarily write is read, or named for what it is."""

import gzip
import json
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import binsparse
import h5py
import hdf5plugin
import netCDF4
import numpy as np
import pytest
import scipy.io
import scipy.sparse
import stored
import zarr
from binsparse.conversions import from_numpy

# Chunks of 1000 leave a partial one at the end.
VALUES = (np.arange(2500) // 7).astype("float32")


def wrapper(values: np.ndarray, dtype: str = "", **keys: object) -> dict[str, object]:
    """The descriptor of a dense vector."""
    descriptor = {
        "version": "0.1.0",
        "format": "DVEC",
        "shape": [len(values)],
        "number_of_stored_values": len(values),
        "data_types": {"values": dtype or values.dtype.name},
    }
    return {"binsparse": descriptor, **keys}


def write_hdf5(values: np.ndarray, dtype: str = "", **options: object) -> None:
    with h5py.File("a.h5", "w") as file:
        file.attrs["binsparse"] = json.dumps(wrapper(values, dtype))
        file.create_dataset("values", data=values, **options)


def write_zarr(
    values: np.ndarray, version: int = 3, dtype: str = "", **options: object
) -> zarr.Group:
    group = zarr.open_group("a.zarr", mode="w", zarr_format=version)
    group.attrs["binsparse"] = wrapper(values, dtype)
    group.create_array("values", data=values, **options)
    return group


def edit(path: str, **fields: object) -> None:
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | fields))


@pytest.mark.parametrize(
    "plugin",
    [
        hdf5plugin.Zstd(),
        hdf5plugin.LZ4(),
        hdf5plugin.BZip2(),
        hdf5plugin.Blosc2(),
        hdf5plugin.Blosc(shuffle=hdf5plugin.Blosc.BITSHUFFLE),
        *(hdf5plugin.Blosc(cname=name) for name in ["blosclz", "lz4hc", "snappy", "zlib", "zstd"]),
        *(hdf5plugin.Bitshuffle(cname=name) for name in ["none", "lz4", "zstd"]),
    ],
    ids=lambda plugin: f"{plugin.filter_name}{plugin.filter_options}",
)
def test_hdf5_filters(cli, plugin):
    write_hdf5(VALUES, chunks=(1000,), **plugin)
    with h5py.File("a.h5") as file:
        assert file["values"].id.read_direct_chunk((0,))[0] == 0, "the filter was skipped"
    stored.assert_same(cli.load("a.h5"), VALUES)


@pytest.mark.parametrize("length", [2500, 600])
@pytest.mark.parametrize(
    ("plugin", "name"),
    [(hdf5plugin.Zfp(reversible=True), "ZFP"), (hdf5plugin.SZ(absolute=1), "SZ")],
)
def test_a_filter_that_is_not_read_is_named(cli, plugin, name, length):
    write_hdf5(VALUES[:length], chunks=(1000,), maxshape=(None,), **plugin)
    message = cli("validate", "a.h5", status=1)
    assert name in message
    assert str(plugin.filter_id) in message
    assert "damaged" not in message


@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF4_CLASSIC"])
@pytest.mark.parametrize("compression", [None, "zlib", "zstd", "blosc_lz4", "bzip2"])
def test_netcdf(cli, kind, compression):
    with netCDF4.Dataset("a.nc", "w", format=kind) as file:
        file.binsparse = json.dumps(wrapper(VALUES, author="Gaël"), ensure_ascii=False)
        file.createDimension("n", len(VALUES))
        options = {"compression": compression, "chunksizes": [1000]}
        file.createVariable("values", "f4", ["n"], **options)[:] = VALUES
    cli("convert", "a.nc", "a.json")
    assert json.loads(Path("a.json").read_text())["author"] == "Gaël"
    stored.assert_same(cli.load("a.json"), VALUES)


@pytest.mark.parametrize("form", [bytes, np.bytes_, lambda text: np.array([text])])
def test_utf8_in_an_attribute_that_is_tagged_ascii(cli, form):
    write_hdf5(VALUES)
    text = json.dumps(wrapper(VALUES, author="Gaël"), ensure_ascii=False)
    with h5py.File("a.h5", "a") as file:
        file.attrs["binsparse"] = form(text.encode())
    cli("convert", "a.h5", "a.json")
    assert json.loads(Path("a.json").read_text())["author"] == "Gaël"
    with h5py.File("a.h5", "a") as file:
        file.attrs["binsparse"] = form(text.encode("latin-1"))
    assert "UTF-8" in cli("convert", "a.h5", "a.json", status=1)


@pytest.mark.parametrize("dtype", ["<c8", ">c8", "<c16", ">c16"])
@pytest.mark.parametrize("container", ["plain.h5", "chunked.h5", "2.zarr", "3.zarr"])
def test_a_containers_own_complex_type(cli, container, dtype):
    values = (VALUES - 0.5j * VALUES[::-1]).astype(dtype)
    values[1000:2000] = 1 + 2j
    declared = f"complex[{values.real.dtype.name}]"
    match container.split("."):
        case ["plain", kind]:
            write_hdf5(values, declared)
        case ["chunked", kind]:
            write_hdf5(values, declared, chunks=(1000,), compression="gzip", shuffle=True)
        case [version, kind]:
            write_zarr(values, int(version), declared, chunks=(1000,), fill_value=1 + 2j)
    assert "warning[array-type]" in cli("validate", f"a.{kind}")
    native = values.astype(dtype[1:])
    stored.assert_same(cli.load(f"a.{kind}"), native)
    stored.assert_same(cli.load(f"a.{kind}", "--slice=999:2002"), native[999:2002])
    cli("convert", f"a.{kind}", "ours.npz")
    cli("validate", "--strict", "ours.npz")
    stored.assert_same(cli.load("ours.npz"), native)


def test_a_record_that_is_no_complex_number_is_refused(cli):
    write_hdf5(np.zeros(3, [("i", "f4"), ("r", "f4")]), "complex[float32]")
    assert "which no tensor has" in cli("validate", "a.h5", status=1)


@pytest.mark.parametrize("version", [2, 3])
def test_bare_nan_in_zarr_attributes(cli, version):
    group = write_zarr(VALUES, version)
    group.attrs.update(missing=np.nan, binsparse=wrapper(VALUES, top=np.inf))
    group["values"].attrs["range"] = [-np.inf, np.nan]
    stored.assert_same(cli.load("a.zarr"), VALUES)
    del group["values"].attrs["range"]
    cli("convert", "a.zarr", "a.zarr")
    attributes = zarr.open_group("a.zarr").attrs
    assert np.isnan(attributes["missing"])
    assert attributes["binsparse"]["top"] == np.inf


@pytest.mark.parametrize("value", [0, 1])
def test_a_large_matrix_of_one_value_from_the_reference(cli, value):
    binsparse.save_binsparse(from_numpy(np.full((8192, 8192), value, "float64")), "a.zarr")
    cli("validate", "a.zarr")
    assert (cli.load("a.zarr", "--slice=-3:") == np.full((3, 8192), value)).all()


def test_a_large_vector_of_ones_in_hdf5_with_zstd(cli):
    write_hdf5(np.ones(1 << 26), chunks=(1 << 20,), **hdf5plugin.Zstd())
    assert cli.load("a.h5", "--slice=-3:").tolist() == [1, 1, 1]


@pytest.mark.parametrize("node", ["a.zarr/zarr.json", "a.zarr/values/zarr.json"])
def test_zarr_fields_that_must_be_understood(cli, node):
    write_zarr(VALUES, dimension_names=["n"])
    edit(node, rescale={"must_understand": False})
    stored.assert_same(cli.load("a.zarr"), VALUES)
    for field in [{"must_understand": True}, {"factor": 2}, 2]:
        edit(node, rescale=field)
        assert '"rescale"' in cli("validate", "a.zarr", status=1)


@pytest.mark.parametrize("level", [0, 1])
def test_zarr_python_checks_our_checksums(cli, level):
    np.save("a.npy", VALUES)
    cli("convert", "a.npy", "a.zarr", "--compress", level)
    stored.assert_same(zarr.open_group("a.zarr")["values"][...], VALUES)
    chunk = bytearray(Path("a.zarr/values/c/0").read_bytes())
    chunk[5] ^= 1
    Path("a.zarr/values/c/0").write_bytes(chunk)
    assert "checksum" in cli("validate", "a.zarr", status=1)
    with pytest.raises(ValueError, match="checksum"):
        zarr.open_group("a.zarr")["values"][...]


@pytest.mark.parametrize(
    "options",
    [
        {"shards": (2000,)},
        {"shards": (2000,), "compressors": None},
        {"chunk_key_encoding": {"name": "default", "separator": "."}},
        {"chunk_key_encoding": {"name": "v2"}},
        {"compressors": [zarr.codecs.BloscCodec(cname="lz4"), zarr.codecs.Crc32cCodec()]},
    ],
)
def test_zarr_chunks_wherever_they_lie(cli, options):
    write_zarr(VALUES, chunks=(1000,), **options)
    stored.assert_same(cli.load("a.zarr"), VALUES)


def test_archives_and_other_formats_are_named(cli):
    matrix = scipy.sparse.csc_array(np.eye(3))
    scipy.io.mmwrite("a.mtx", matrix)
    scipy.io.hb_write("a.rua", matrix)
    for name, mode in [("a.tar", "w"), ("a.tar.gz", "w:gz"), ("a.tar.bz2", "w:bz2")]:
        with tarfile.open(name, mode) as archive:
            archive.add("a.mtx", "a/a.mtx")
    write_zarr(VALUES)
    write_hdf5(VALUES)
    shutil.make_archive("root", "zip", "a.zarr")
    shutil.make_archive("nested", "zip", ".", "a.zarr")
    for name in ["a.rua", "a.h5"]:
        Path(f"{name}.gz").write_bytes(gzip.compress(Path(name).read_bytes()))
    for names, words in [
        (["a.tar", "a.tar.gz", "a.tar.bz2"], "is a tar archive; unpack it"),
        (["root.zip", "nested.zip"], "is a zipped Zarr store; unzip it"),
        (["a.rua", "a.rua.gz"], "is Harwell-Boeing"),
        (["a.h5.gz"], "decompress it first"),
    ]:
        for name in names:
            assert words in cli("validate", name, status=1)


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_hdf5_that_is_being_written_is_not_read(cli, libver):
    with h5py.File("a.h5", "w", libver=libver) as file:
        file.attrs["binsparse"] = json.dumps(wrapper(VALUES))
        values = file.create_dataset("values", VALUES.shape, VALUES.dtype)
        file.flush()
        assert "open for writing" in cli("validate", "a.h5", status=2)
        values[:] = VALUES
    with h5py.File("a.h5", "r"):
        stored.assert_same(cli.load("a.h5"), VALUES)


def test_hdf5_whose_writer_was_killed_is_not_read(cli):
    writer = f"""
import h5py, os
file = h5py.File("a.h5", "w", libver="latest")
file.attrs["binsparse"] = {json.dumps(wrapper(VALUES))!r}
values = file.create_dataset("values", (2500,), "f4", chunks=(1000,))
file.flush()
values[:] = 1
os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", writer], check=False).returncode == -signal.SIGKILL
    with pytest.raises(OSError, match="already open for write"):
        h5py.File("a.h5")
    assert "h5clear" in cli("validate", "--strict", "a.h5", status=2)


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_hdf5_that_is_cut_short_gives_no_zeros(cli, libver):
    with h5py.File("a.h5", "w", libver=libver) as file:
        file.attrs["binsparse"] = json.dumps(wrapper(VALUES))
        file["values"] = VALUES
    Path("a.h5").write_bytes(Path("a.h5").read_bytes()[:-100])
    assert "damaged" in cli("validate", "a.h5", status=1)
