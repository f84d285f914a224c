"""Files that other implementations wrote give the results that their index lists."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

FOLDER = Path(os.environ["BINSPARSE_INTEROP"]).resolve()
ENTRIES = json.loads((FOLDER / "index.json").read_text())
MESSAGES = {
    "no tensor at the root; lists the groups": '"real"',
    "unsorted; suggests convert --repair": "(--repair)",
    "older than Binsparse 0.1": "older than Binsparse 0.1",
    "refused at once, with little memory": "error",
}


def source(entry):
    return [FOLDER / entry["file"], *(["--group", entry["group"]] if "group" in entry else [])]


def entries_with(key):
    entries = [entry for entry in ENTRIES if key in entry]
    return pytest.mark.parametrize("entry", entries, ids=lambda entry: entry["file"])


@entries_with("dense")
def test_loads(cli, entry, device):
    np.testing.assert_array_equal(
        cli.load(*source(entry), device), np.load(FOLDER / entry["dense"])
    )


@entries_with("dense")
def test_converts_to_a_file_with_no_dialect(cli, entry):
    cli("convert", *source(entry), "clean.npz")
    cli("validate", "--strict", "clean.npz")
    np.testing.assert_array_equal(cli.load("clean.npz"), np.load(FOLDER / entry["dense"]))


@entries_with("error")
def test_is_refused(cli, entry, device):
    assert MESSAGES[entry["error"]] in cli("load", *source(entry), device, "-o", "a.npy", status=1)
    assert MESSAGES[entry["error"]] in cli("convert", *source(entry), "a.bspnpy", status=1)
    assert not os.listdir()
