"""The three programs give what the Python reference's give."""

import json
from pathlib import Path

import numpy as np
import pytest
import stored
from reference_cli import converters

INTEGERS = [f"{sign}int{bits}" for sign in ["", "u"] for bits in [8, 16, 32, 64]]
TYPES = {name: name for name in [*INTEGERS, "float32", "float64"]} | {
    "bint8": "bool",
    "complex[float32]": "complex64",
    "complex[float64]": "complex128",
}
D, S = ("dense", 1), ("sparse", 1)
NAMED = {
    "DVEC": ([D], None),
    "CVEC": ([S], None),
    "DMAT": ([D, D], None),
    "DMATR": ([D, D], None),
    "DMATC": ([D, D], [1, 0]),
    "CSR": ([D, S], None),
    "CSC": ([D, S], [1, 0]),
    "DCSR": ([S, S], None),
    "DCSC": ([S, S], [1, 0]),
    "COO": ([("sparse", 2)], None),
    "COOR": ([("sparse", 2)], None),
    "COOC": ([("sparse", 2)], [1, 0]),
}


def random_format(rng):
    if rng.random() < 0.3:
        name = str(rng.choice(list(NAMED)))
        return {"format": name}, *NAMED[name]
    rank, levels = int(rng.integers(7)), []
    while left := rank - sum(size for _, size in levels):
        levels.append(
            (str(rng.choice(["dense", "sparse"])), int(rng.integers(1, min(left, 3) + 1)))
        )
    custom = {"level": {"level_desc": "element"}}
    for kind, size in reversed(levels):
        custom["level"] = {"level_desc": kind, "rank": size, "level": custom["level"]}
    if rng.random() < 0.6:
        custom["transpose"] = rng.permutation(rank).tolist()
    return {"format": "custom", "custom": custom}, levels, custom.get("transpose")


def write_case(rng):
    header, levels, transpose = random_format(rng)
    rank = sum(size for _, size in levels)
    extents = rng.choice(5, rank, p=[0.05, 0.2, 0.3, 0.25, 0.2]).tolist()
    types, dim, tail = {}, 0, 0
    for kind, size in levels:
        if kind == "sparse":
            if dim:
                types[f"pointers_to_{dim}"] = str(rng.choice([t for t in INTEGERS if "8" not in t]))
            types |= {f"indices_{d}": str(rng.choice(INTEGERS)) for d in range(dim, dim + size)}
            tail = dim + size
        dim += size
    density = rng.choice([0, 0.1, 0.5, 0.5, 1]) if tail else 1
    pattern = np.broadcast_to(rng.random(extents[:tail] + [1] * (rank - tail)) < density, extents)
    pattern = pattern.transpose(np.argsort(transpose or range(rank)).astype(int))

    name = str(rng.choice(list(TYPES)))

    def draw(shape):
        numbers = rng.integers(0, 4, shape) * (0.25 + 0.5j if "complex" in name else 1)
        return np.asarray(numbers).astype(TYPES[name])

    # With nothing stored, the reference writes an iso array that it cannot read back.
    iso, fill = rng.random() < 0.3 and pattern.any(), draw(())
    types["values"] = f"iso[{name}]" if iso else name
    header |= {
        "version": "0.1.0",
        "shape": list(pattern.shape),
        "number_of_stored_values": int(pattern.sum()),
        "data_types": types,
    }
    np.save("tensor.npy", np.where(pattern, draw(() if iso else pattern.shape), fill))
    np.save("pattern.npy", np.array(pattern, order=rng.choice(["C", "F"])))
    np.save("fill.npy", fill)
    Path("header.json").write_text(json.dumps(header))


def assert_same_file(ours, theirs):
    (descriptor, arrays), (expected, expected_arrays) = stored.read(ours), stored.read(theirs)
    assert descriptor == expected
    assert arrays.keys() == expected_arrays.keys()
    for name, array in arrays.items():
        stored.assert_same(array, expected_arrays[name])


@pytest.mark.parametrize("seed", range(240))
def test_equals_the_reference(cli, seed):
    write_case(np.random.default_rng(seed))
    first, second = (stored.CONTAINERS[k % 3] for k in (seed, seed // 3))
    inputs = ["tensor.npy", "pattern.npy", "fill.npy"]

    cli("compliance", "npy_to_binsparse", *inputs, "header.json", f"ours.{first}")
    converters.npy_to_binsparse_main([*inputs, "header.json", f"theirs.{first}"])
    assert_same_file(f"ours.{first}", f"theirs.{first}")

    cli("compliance", "binsparse_to_npy", f"theirs.{first}", *(f"our_{n}" for n in inputs))
    converters.binsparse_to_npy_main([f"ours.{first}", *(f"their_{n}" for n in inputs)])
    for name in inputs:
        stored.assert_same(np.load(f"our_{name}"), np.load(f"their_{name}"))

    cli("compliance", "binsparse_to_binsparse", f"theirs.{first}", f"our_copy.{second}")
    converters.binsparse_to_binsparse_main([f"ours.{first}", f"their_copy.{second}"])
    assert_same_file(f"our_copy.{second}", f"their_copy.{second}")
