"""Tests against the real Python packages.

BINSPARSE is the path of the command. BINSPARSE_INTEROP, if set, is a folder of files from other
implementations, which its index.json lists.
"""

import os
import subprocess

import numpy as np
import pytest

COMMAND = os.path.abspath(os.environ["BINSPARSE"])
INTEROP = os.environ.get("BINSPARSE_INTEROP")
collect_ignore = [] if INTEROP else ["test_index.py"]


def pytest_terminal_summary(terminalreporter):
    """Unlike a header, this is printed under --quiet too."""
    if not INTEROP:
        message = "NOT RUN: the files of other implementations, as BINSPARSE_INTEROP is not set"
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
