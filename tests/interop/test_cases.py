"""Small inputs that other sparse libraries got wrong."""

from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import sparse
import stored


def save_bsr(shape, pointers, indices, blocks):
    matrix = scipy.sparse.bsr_array((np.array(blocks), indices, pointers), shape=shape)
    scipy.sparse.save_npz("a.npz", matrix)


def test_unsorted_blocks(cli, device):
    save_bsr((2, 4), [0, 2], [1, 0], [[[0, 1], [0, 0]], [[0, 0], [2, 0]]])
    assert cli.load("a.npz", device).tolist() == [[0, 0, 0, 1], [2, 0, 0, 0]]
    cli("convert", "a.npz", "a.h5")
    assert stored.read("a.h5")[1]["indices_1"].tolist() == [0, 1]


def test_pointers_count_block_rows(cli, device):
    save_bsr((2, 6), [0, 1], [1], [[[1, 2, 3], [4, 5, 6]]])
    assert cli.load("a.npz", device).tolist() == [[0, 0, 0, 1, 2, 3], [0, 0, 0, 4, 5, 6]]


def test_two_compressed_axes(cli, device):
    cube = sparse.GCXS.from_numpy(np.arange(27).reshape(3, 3, 3), compressed_axes=(0, 1))
    sparse.save_npz("a.npz", cube)
    cli("convert", "a.npz", "a.h5", "--slice", ":,:,1:2")
    for source in [["a.h5"], ["a.npz", "--slice", ":,:,1:2"]]:
        assert cli.load(*source, device).ravel().tolist() == list(range(1, 26, 3))


def test_fill_survives_a_transpose(cli, device):
    sparse.save_npz("a.npz", sparse.COO.from_numpy(np.array([[7, 1, 7], [7, 7, 2]]), fill_value=7))
    cli("convert", "a.npz", "a.h5", "--permute", "1,0")
    for source in [["a.h5"], ["a.npz", "--permute", "1,0"]]:
        assert cli.load(*source, device).tolist() == [[7, 7], [1, 7], [7, 2]]


def test_index_overflow(cli, device):
    last = np.int32([99999])
    stored.write("a.h5", "COO", [100000] * 2, indices_0=last, indices_1=last, values=np.int8([3]))
    cli("convert", "a.h5", "b.h5", "--reshape", "20000,500000", "--format", "CSR")
    for source in [["b.h5"], ["a.h5", "--reshape", "20000,500000"]]:
        row = cli.load(*source, "--slice", "-1:", device)
        assert (row.shape, np.flatnonzero(row).tolist()) == ((1, 500000), [499999])


def test_index_past_32_bits(cli, device):
    stored.write("a.h5", "CVEC", [2**33], indices_0=[2**32 + 5], values=[9])
    assert cli.load("a.h5", "--slice", f"{2**32 + 4}:{2**32 + 7}", device).tolist() == [0, 9, 0]
    assert not cli.load("a.h5", "--slice", ":8", device).any()
    cli("convert", "a.h5", "b.h5", "--slice", "1:")
    assert stored.read("b.h5")[1]["indices_0"].tolist() == [2**32 + 4]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("coordinate integer symmetric\n2 2 2\n1 1 5\n2 1 3\n", [[5, 3], [3, 0]]),
        ("array integer skew-symmetric\n3 3\n1\n2\n3\n", [[0, -1, -2], [1, 0, -3], [2, 3, 0]]),
    ],
)
def test_mirrors(cli, device, text, expected):
    Path("a.mtx").write_text(f"%%MatrixMarket matrix {text}")
    cli("convert", "a.mtx", "a.h5", "--format", "CSR")
    for source in ["a.mtx", "a.h5"]:
        assert cli.load(source, device).tolist() == expected


@pytest.mark.parametrize(
    ("rows", "pointers", "indices", "types", "named"),
    [
        (2, [0, 1, 2], [1001, 555], {}, "indices_1[0]"),
        (1, [0, 1], [0, 1], {}, "pointers_to_1[1]"),
        (1, [0, 1], [0], {"values": "int8"}, "`values`"),
        (1, [0, 1], [258], {"indices_1": "uint8"}, "`indices_1`"),
        (3, [0, 3, 1, 3], [0, 1, 2], {}, "pointers_to_1[2]"),
    ],
)
def test_broken_files(cli, device, rows, pointers, indices, types, named):
    arrays = {"pointers_to_1": pointers, "indices_1": indices, "values": np.ones(len(indices))}
    stored.write("a.h5", "CSR", [rows, 1000], types, **arrays)
    assert named in cli("validate", "a.h5", status=1)
    assert named in cli("load", "a.h5", device, status=1)
    for options in [[], ["--format=CSC"], ["--repair"]]:
        assert named in cli("convert", "a.h5", "b.h5", *options, status=1)
    assert not Path("b.h5").exists()
