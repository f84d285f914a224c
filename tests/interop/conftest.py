"""Tests against the real Python packages.

BINSPARSE is the path of the command. BINSPARSE_INTEROP, if set, is a folder of files from other
implementations, which its index.json lists. BINSPARSE_CHECKPOINTS is one of quantized checkpoints,
each with its values in NAME.expected.npz. BINSPARSE_CELLS is one of files from 10x Genomics.
"""

import os
import subprocess

import numpy as np
import pytest

COMMAND = os.path.abspath(os.environ["BINSPARSE"])
NEEDS = {
    "test_index.py": "BINSPARSE_INTEROP",
    "test_checkpoints.py": "BINSPARSE_CHECKPOINTS",
    "test_10x.py": "BINSPARSE_CELLS",
}
collect_ignore = [tests for tests, folder in NEEDS.items() if not os.environ.get(folder)]


def pytest_terminal_summary(terminalreporter):
    """Unlike a header, this is printed under --quiet too."""
    for tests in collect_ignore:
        message = f"NOT RUN: {tests}, on the files of other tools, as {NEEDS[tests]} is not set"
        terminalreporter.write_line(message, yellow=True, bold=True)


class Command:
    """Runs binsparse in the test's own folder."""

    def __call__(self, *arguments, status=0):
        command = [COMMAND, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    def load(self, *arguments):
        self("load", *arguments, "-o", "loaded.npy")
        return np.load("loaded.npy")


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Command()


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    return f"--device={request.param}"
